import json

import numpy as np
import pyroomacoustics as pra
import pytest

from torchbss.arrays import read_array

TRIANGLE = [[0.025, 0.03, 0], [-0.025, 0.03, 0], [0, -0.03, 0]]
SPELLINGS = {
    "bare.csv": "0.025,0.03,0\n-0.025,0.03,0\n0,-0.03,0",
    "plane.txt": "# x y\n 2.5e-2  3e-2\n-2.5e-2  3e-2\n0 -.03\n",
    "header.CSV": "\ufeffX,Y,Z\r\n0.025,0.03,0\r\n\r\n\N{MINUS SIGN}0.025,0.03,0\r\n0,-0.03,0\r\n,,\r\n",
    "german.csv": "Tisch 2;;\nMikrofon;x [cm];y [cm]\nvorn;2,5;3\nlinks;-2,5;3\nhinten;0;-3\n",
    "columns.tsv": "y_mm\tmake\tx_mm\n30\tDPA\t25\n30\tDPA\t-25\n-30\t\t0\n",
    "spaces.txt": "x (mm) y (mm) z (mm)\n25 30 0\n-25 30 0\n0 -30 0\n",
    "units_row.csv": "#,x,y\n,mm,mm\n1,25,30\n2,-25,30\n3,0,-30\n",
    "counted.csv": "#,x,y,unit\n1,25,30,mm\n2,-25,30,mm\n3,0,-3,cm\n",
    "numpy.txt": "# y_mm x_mm\n30 25\n30 -25\n-30 0\n",
    "prose.txt": "# x and y, 2 m from the wall\n0.025 0.03\n-0.025 0.03\n0 -0.03\n",
    "bare_note.csv": "# all values: millimetres\n25,30\n-25,30\n0,-30\n",
    "note.csv": "# positions in cm\n2.5,3\n-2.5,3 # left\n0,-3\n",
    "cells.csv": "25 mm,3cm\n-25 mm,3cm\n0,-0.03 m\n",
    "mic_number.csv": "Mic #,x,y\nM10,0,-0.03\nM1,0.025,0.03\nM2,-0.025,0.03\n",
    "decimals.csv": "x (mm);y (mm)\n25,000;30\n-25;30\n0,000;-30\n",
    "shuffled.csv": "channel,x,y\n2,0,-0.03\n0,0.025,0.03\n1,-0.025,0.03\n",
    "pandas.csv": ",x,y\n0,0.025,0.03\n1,-0.025,0.03\n2,0,-0.03\n",
    "list.json": json.dumps(TRIANGLE, indent="\t"),
    "info.json": json.dumps({"channels": 3, "mic_positions_m": TRIANGLE, "sources": [{"azimuth": 10}]}),
    "records.json": json.dumps({"microphones": [{"y": y, "x": x} for x, y, _ in TRIANGLE]}),
    "columns.yaml": "units: centimetres\nx: [2.5, -2.5, 0]\ny: [3, 3, -3]\n",
    "octal.yml": "unit: mm\npositions:\n- [025, 030]\n- [-025, 030]\n- [0, -3e1]\n",
    "comment.yaml": "- [2.5, 3]  # cm\n- [-2.5, 3]\n- {name: rear, x: 0, y: -3}\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_every_spelling_gives_the_same_positions(tmp_path, name, encoding):
    text = SPELLINGS[name] if encoding == "utf-8" else SPELLINGS[name].lstrip("\ufeff")
    (tmp_path / name).write_bytes(text.encode(encoding))
    np.testing.assert_allclose(read_array(tmp_path / name), TRIANGLE, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "0,0\n4,0\n", "centimetres"),
        ("a.csv", "0,0\n0.5,0\n1,0\n", "centimetres"),
        ("a.json", "[[0, 0], [0.1, 0], [45, 0]]", "centimetres"),
        ("a.csv", "1,0.02,0\n2,0.04,0\n", "add a header"),
        ("a.csv", "x,y\n0,02,0\n0,04,0\n", "line 2 has more cells"),
        ("a.csv", "x,y,z\n0.02,0,0\n0.04,0\n", "line 3: a number is missing"),
        ("a.csv", "#REF!,0,0\n0.02,0,0\n0.04,0,0\n", "line 1: '#ref!'"),
        ("a.csv", 'x (mm),y (mm)\n"1,250",0\n0,300\n', "'1,250' may part thousands"),
        ("a.csv", "x (mm);y (mm)\n1.250;0\n0;300\n", "'1.250' may part thousands"),
        ("a.csv", "x,y,depth\n0,0,0.1\n0.05,0,0.2\n", "'depth' is not understood"),
        ("a.csv", "id,x,y\n2,0,0\n1,0.05,0\n", "'id' is not understood"),
        ("a.csv", "1,0,0,0\n2,0.05,0,0\n", "or else a header"),
        ("a.csv", "# in feet\n0,0\n0.1,0\n", "not 'feet'"),
        ("a.csv", "# measured in cm\n0,0\n0.05,0\n", "is the unit right"),
        ("a.yaml", "scale: 0.1\nmic_positions: [[0, 0], [0.3, 0]]", "'scale' is not understood"),
        ("a.csv", ",0.03\n0.02,0\n0.04,0\n", "line 1: a number is missing"),
        ("a.csv", "x,y\nnan,0\n0.04,0\n", "line 2: 'nan'"),
        ("a.csv", "radius,angle\n0.04,0\n0.04,0.3\n", "x, y and z"),
        ("a.csv", "x,x,y\n0,0,0\n0.1,0.1,0\n", "twice"),
        ("a.csv", "x (ft),y (ft)\n0,0\n0.1,0\n", "unit must be"),
        ("a.csv", "2cm,0\n4,0\n", "some lengths have a unit"),
        ("a.csv", "mic,x,y\n1,0,0\n1,0.1,0\n", "same number"),
        ("a.csv", "", "no rows"),
        ("a.json", "[[0, 0.1, 0.2, 0.3], [0, 0, 0, 0]]", "one microphone a row"),
        ("a.json", "[[0, 0], [0.1, 0, 0]]", "have a z"),
        ("a.json", "[[0, 0]]", "has 1"),
        ("a.json", "[[0, 0], [0.1", "line 1"),
        ("a.json", "[" * 5000, "recursion"),
        ("a.yaml", "a: [0, 0]\nb: [0.1, 0]\nb: [0.2, 0]\n", "twice"),
        ("a.yaml", "unit: cm\nmic_positions_m: [[0, 0], [0.1, 0]]", "both cm and m"),
        ("a.csv", "0,0\n" * 30_000, "100 kB"),
    ],
    ids=lambda value: value[:20],
)
def test_doubtful_files_are_refused_in_one_line(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=cause) as refusal:
        read_array(tmp_path / name)
    assert name in str(refusal.value) and "\n" not in str(refusal.value)


def test_height_is_z(tmp_path):
    (tmp_path / "a.csv").write_text("height (cm),x (m),y (m)\n10,0,0\n20,0.05,0\n")
    np.testing.assert_allclose(read_array(tmp_path / "a.csv"), [[0, 0, 0.1], [0.05, 0, 0.2]])


def test_shorthands_match_pyroomacoustics():
    np.testing.assert_allclose(read_array("line:4:5cm")[:, :2].T, pra.linear_2D_array([0, 0], 4, 0, 0.05), atol=1e-12)
    circle = pra.circular_2D_array([0, 0], 6, 0, 0.0463)
    np.testing.assert_allclose(read_array("Circle:6:46.3 mm")[:, :2].T, circle, atol=1e-12)


@pytest.mark.parametrize(
    "text", ["line:4", "line:1:5cm", "line:4:0", "line:4:5", "circle:99999999:1cm", "square:4:1cm"]
)
def test_bad_shorthands_are_refused(text):
    with pytest.raises(ValueError, match=text):
        read_array(text)


def test_a_stated_unit_settles_the_doubt():
    assert np.ptp(read_array("line:2:4", unit="cm")) == pytest.approx(0.04)
    assert np.ptp(read_array("line:2:4", unit="m")) == np.ptp(read_array("line:2:4m", unit="cm")) == 4


def test_random_arrays_survive_numpy_exports(tmp_path):
    rng = np.random.default_rng(0)
    for delimiter in " ,;\t" * 5:
        positions = rng.uniform(-0.1, 0.1, (rng.integers(2, 17), 3)) + rng.uniform(0, 5, 3)
        np.savetxt(tmp_path / "a.csv", positions, delimiter=delimiter, header="room coordinates")
        np.testing.assert_allclose(read_array(tmp_path / "a.csv"), positions)
