"""Existing mixtures in a sweep, scenes written as a dataset, and `torchbss score`."""

import json
import shutil
from pathlib import Path

import fast_bss_eval
import numpy as np
import pandas as pd
import pytest
import soundfile
from test_sweep import rows

from torchbss.cli import main
from torchbss.data import demo_speech
from torchbss.experiments import report
from torchbss.experiments.datasets import Dataset

LENGTHS = {"a": 8000, "a_1": 9000, "b": 9000}
MIXING = np.array([[1, 1], [0.3, -0.8]])


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "_draw", lambda *_: [])


def write(path, signal):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, signal.T, 8000, "FLOAT")


@pytest.fixture
def sources():
    speech = demo_speech(2, 3)
    takes = {name: speech[:, 9000 * k :][:, :length] for k, (name, length) in enumerate(LENGTHS.items())}
    for name, take in takes.items():
        for folder, signal in (("mix", MIXING @ take), ("s1", take[0]), ("s2", take[1])):
            write(f"set/{folder}/{name}.wav", signal)
    return takes


def test_a_folder_and_its_manifest_score_each_file_at_its_own_length(sources):
    lines = [f"{name},mix/{name}.wav,s1/{name}.wav,s2/{name}.wav,1\n" for name in sources]
    Path("set/list.csv").write_text("mixture_ID,mixture_path,source_1_path,source_2_path,length\n" + "".join(lines))
    assert main(["sweep", "method=mixture", "dataset.path=set,set/list.csv", "batch_size=3", "out=run"]) == 0
    assert sorted(rows().name) == sorted(2 * list(LENGTHS))
    for row in rows().itertuples():
        expected = [fast_bss_eval.sdr(s[None], sources[row.name].sum(0)[None])[0] for s in sources[row.name]]
        assert row.sdr_by_source == pytest.approx(expected, abs=0.01)


def test_written_scenes_give_the_rows_of_the_sweep_with_their_geometry(capsys):
    scenes = ["seconds=1", "sample_rate=8000", "room.rt60=0", "n_scenes=2", "cache=null"]
    assert main(["scenes", "set é", *scenes]) == 0
    method = ["method=fdica_beamformer", "method.n_iter=3"]
    assert main(["sweep", *method, *scenes, "out=a"]) == main(["sweep", *method, "dataset.path=set é", "out=b"]) == 0
    pd.testing.assert_frame_equal(*(rows(run)[["sdr", "sir", "rt60", "azimuths"]] for run in "ab"), atol=1e-3)
    assert main(["scenes", "set é", *scenes]) == 1 and "exists" in capsys.readouterr().err


def test_details_of_format_1_still_open(sources):
    details = {"format": 1, "mic_positions_m": [[0, 0], [0.1, 0]], "azimuths_deg": [9, 99], "rt60_s": 0.3}
    Path("set/mix/a.json").write_text(json.dumps(details | {"turns": [[1, 0, 1]]}))
    first = Dataset("set", channels=[1, 0])[0]
    assert first.mic_positions.tolist() == [[0.1, 0, 0], [0, 0, 0]]
    assert (first.azimuths.tolist(), first.rt60, first.turns) == ([9, 99], 0.3, [(1, 0, 1)])
    np.testing.assert_allclose(first.mixture, MIXING[::-1] @ sources["a"], atol=1e-6)


def test_whamr_has_several_tasks_so_the_choice_is_asked_for(sources):
    for old, new in {
        "mix": "mix_both_reverb mix_single_reverb",
        "s1": "s1_reverb s1_anechoic",
        "s2": "s2_reverb s2_anechoic",
    }.items():
        for name in new.split():
            shutil.copytree(f"set/{old}", f"tt/{name}")
    with pytest.raises(ValueError, match="one of mix_both_reverb, mix_single_reverb"):
        Dataset("tt")[0]
    with pytest.raises(ValueError, match=r"\[s1_anechoic,s2_anechoic\] or \[s1_reverb,s2_reverb\]"):
        Dataset("tt", "mix_both_reverb")[0]
    with pytest.raises(ValueError, match=r"\[s1_anechoic\] or \[s1_reverb\]"):
        Dataset("tt", "mix_single_reverb")[0]
    Path("tt/s2_reverb/b.wav").unlink()
    with pytest.raises(ValueError, match=r"s2_reverb has no file for .*b\.wav"):
        Dataset("tt", "mix_both_reverb", ["s1_reverb", "s2_reverb"])[0]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMixture;Source 1;Source 2;text_1;text_2\r\nmix\\a.wav;s1\\a.wav;s2\\a.wav;yes, no;7\r\n;;;;\r\n",
        'My set\n\ntext2, s2, s1, mix, text1\n7, s2/a.wav , s1/a.wav, mix/a.wav, "yes, no"',
        "mixture\tsource_1\tsource_2\tsource_3\ttext_1\ttext_2\nmix/a.wav\ts1/a.wav\ts2/a.wav\t\tyes, no\t7\n",
    ],
)
def test_a_manifest_is_read_as_people_save_it(sources, text):
    Path("set/list.csv").write_bytes(text.encode())
    paths = [Path("set", folder, "a.wav") for folder in ("mix", "s1", "s2")]
    assert Dataset("set/list.csv").entries == [("a", paths[0], paths[1:], ["yes, no", "7"])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"mixture,source_1,sorce_2\nmix/a.wav,s1/a.wav,s2/a.wav", "'sorce_2' names audio"),
        (b"mixture,source_1,s1\nmix/a.wav,s1/a.wav,s2/a.wav", "source_1 and s1 mean the same"),
        (b"mixture,source_1\nmix/a.wav,s1/a.wav\nmix/c.wav,s1/a.wav", r"line 3: there is no file set/mix/c\.wav"),
        (b"mixture,source_1,text_1\nmix/a.wav,s1/a.wav,yes, no", "more cells than the header"),
        (b"mixture,source_1\nmix/a.wav,s1/b.wav", "has 9000 samples"),
        (b"mix/a.wav,s1/a.wav", "needs a header"),
        (b"mixture,source_1\n\xe9.wav,s1/a.wav", "save it as UTF-8"),
    ],
)
def test_a_manifest_that_is_wrong_or_ambiguous_says_why(sources, text, message):
    Path("set/list.csv").write_bytes(text)
    with pytest.raises(ValueError, match=message):
        Dataset("set/list.csv")[0]


@pytest.mark.parametrize("pattern", ["out/{name}_source{k}.wav", "out/s{k}/{name}.wav"])
def test_files_are_scored_in_any_order_past_a_spare_output_and_a_missing_one(sources, pattern, capsys):
    outputs = {name: take[::-1] + 0.1 * take for name, take in sources.items()}
    for name, signals in outputs.items():
        spare = [np.random.default_rng(0).normal(size=8000)] if name == "a" else []
        for k, signal in enumerate([*spare, *signals[: 1 if name == "b" else 2]], 1):
            write(pattern.format(name=name, k=k), signal)
    write("out/b_background.wav", outputs["b"][1])
    write("out/a_image0.wav", outputs["a"])
    assert main(["score", "out", "set", "--csv", "scores.csv"]) == 1
    assert "b: there are 1 outputs with sound for 2 sources" in capsys.readouterr().err
    scores = pd.read_csv("scores.csv", index_col="name")
    for name in ("a", "a_1"):
        assert scores.sdr[name] == pytest.approx(fast_bss_eval.sdr(sources[name], outputs[name]).mean(), abs=0.01)
    assert np.isnan(scores.sdr["b"]) and scores.sdr_improvement["a"] > 10

    shutil.rmtree("set/mix")
    assert main(["score", "out", "set", "--csv", "scores.csv"]) == 1 and "exists" in capsys.readouterr().err
    main(["score", "out", "set", "--csv", "scores.csv", "--overwrite"])
    pd.testing.assert_series_equal(pd.read_csv("scores.csv", index_col="name").sdr, scores.sdr)
