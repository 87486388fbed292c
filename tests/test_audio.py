import os

import numpy as np
import pytest
import soundfile

from torchbss.io import audio
from torchbss.io.audio import Recording, audio_files, drafts, write_rows

SAMPLES = np.random.default_rng(0).uniform(-0.5, 0.5, (3, 20_000)).astype(np.float32)


@pytest.mark.parametrize(
    ("container", "subtype"),
    [
        ("WAV", "PCM_16"),
        ("WAVEX", "PCM_24"),
        ("RF64", "FLOAT"),
        ("FLAC", "PCM_24"),
        ("AIFF", "PCM_32"),
        ("CAF", "DOUBLE"),
    ],
)
def test_any_span_of_any_format_is_read_whatever_its_name(tmp_path, container, subtype):
    path = tmp_path / "réunion (1).dat"
    soundfile.write(path, SAMPLES.T, 44100, subtype, format=container)
    with Recording([path], channels=[2, 0]) as recording:
        assert (recording.sample_rate, recording.length) == (44100, 20_000)
        for start, stop in [(15_000, 20_000), (0, 1), (4097, 9000)]:
            np.testing.assert_allclose(recording.read(start, stop), SAMPLES[[2, 0], start:stop], atol=2**-14)


def test_an_mp3_is_as_long_as_what_it_holds(tmp_path):
    path = tmp_path / "cut.mp3"
    soundfile.write(path, SAMPLES[:2].T, 16000)
    os.truncate(path, path.stat().st_size // 2)
    held = soundfile.read(path, dtype="float32")[0].T
    with Recording([path]) as recording:
        assert recording.length == held.shape[1] < soundfile.info(path).frames
        np.testing.assert_allclose(recording.read(0, recording.length), held, atol=1e-4)


def test_mono_files_must_agree(tmp_path):
    for name, length, rate in [("a", 100, 8000), ("b", 100, 8000), ("short", 99, 8000), ("fast", 100, 16000)]:
        soundfile.write(tmp_path / f"{name}.wav", SAMPLES[int(name != "a"), :length], rate, "FLOAT")
    with Recording([tmp_path / "a.wav", tmp_path / "b.wav"]) as recording:
        np.testing.assert_array_equal(recording.read(0, 100), SAMPLES[:2, :100])
    for name, cause in [("short", "length of 99"), ("fast", "rate of 16000"), ("absent", "no such file")]:
        with pytest.raises(ValueError, match=f"{name}.wav.*{cause}"):
            Recording([tmp_path / "a.wav", tmp_path / f"{name}.wav"])


def test_damage_is_named_with_its_place(tmp_path):
    path = tmp_path / "cut.flac"
    soundfile.write(path, SAMPLES.T, 8000)
    os.truncate(path, path.stat().st_size // 2)
    with Recording([path]) as recording, pytest.raises(ValueError, match=r"cut\.flac: damaged or cut short"):
        recording.read(0, recording.length)

    samples = SAMPLES.copy()
    samples[1, 12_000] = np.nan
    soundfile.write(tmp_path / "nan.wav", samples.T, 8000, "FLOAT")
    with (
        Recording([tmp_path / "nan.wav"], [2, 1]) as recording,
        pytest.raises(ValueError, match=r"channel 1 .* 1\.500 s"),
    ):
        recording.read(8000, 16_000)
    with Recording([tmp_path / "nan.wav"], [0, 2]) as recording:
        np.testing.assert_array_equal(recording.read(0, 20_000), SAMPLES[[0, 2]])


@pytest.mark.parametrize(("limit", "container"), [(20_000, "WAV"), (19_999, "RF64")])
def test_blocks_are_written_exactly_at_any_level(tmp_path, monkeypatch, limit, container):
    monkeypatch.setattr(audio, "MAX_WAV_SAMPLES", limit)
    paths = [tmp_path / f"{row}.wav" for row in range(3)]
    write_rows(paths, np.array_split(100 * SAMPLES, 7, axis=1), 48000, 20_000)
    np.testing.assert_array_equal([soundfile.read(path)[0] for path in paths], 100 * SAMPLES)
    assert soundfile.info(paths[0]).format == container


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    (tmp_path / "a.wav").write_text("earlier")
    with pytest.raises(ValueError, match="NaN"), drafts(tmp_path) as draft:
        write_rows([draft("a.wav"), draft("b.wav")], [SAMPLES[:2], np.nan * SAMPLES[:2]], 8000, 40_000)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.wav", "earlier")]


def test_folders_list_audio_but_not_hidden_files(tmp_path):
    for name in ["b/ZOOM.WAV", "a.flac", "c.m4a", "notes.txt", "._a.flac", ".trash/old.wav"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert audio_files(tmp_path) == [tmp_path / name for name in ["a.flac", "b/ZOOM.WAV", "c.m4a"]]
