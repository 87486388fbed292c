import os

import numpy as np
import pytest
import soundfile
from scipy.signal import coherence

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


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "AIFF", "AU"])
def test_a_header_that_disagrees_with_the_data_is_told_in_seconds(tmp_path, container):
    path = tmp_path / "a.dat"
    with soundfile.SoundFile(path, "w", 10_000, 3, "PCM_24", format=container) as file:
        file.write(SAMPLES.T)
    whole = path.read_bytes()
    for data, said in [
        (whole, None),
        (whole + b"id3 " + (9000).to_bytes(4, "little") + bytes(9000), None),
        (whole[:-45_000], "0.50 s of the 2.00 s in its header are missing"),
        (whole + whole[-27_000:], "0.30 s of audio past the 2.00 s"),
    ]:
        path.write_bytes(data)
        with Recording([path]) as recording:
            assert [said in note for note in recording.notes] == ([True] if said else [])


def test_an_unfinished_header_is_not_an_empty_file(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", SAMPLES.T, 10_000, "PCM_16")
    whole = path.read_bytes()
    path.write_bytes(whole[:4] + (36).to_bytes(4, "little") + whole[8:40] + bytes(4) + whole[44:])
    with pytest.raises(ValueError, match=r"holds 2\.00 s of audio, but its header is unfinished"):
        Recording([path])


def tones(seconds):
    """A sound with onsets that is known at any instant, so that no resampler has to make the test's input."""
    rng, total = np.random.default_rng(0), np.zeros(len(seconds))
    for start, hertz in zip(rng.uniform(-3, 75, 6000), rng.uniform(100, 3400, 6000), strict=True):
        span = slice(*np.searchsorted(seconds, [start, start + 0.1]))
        own = seconds[span] - start
        total[span] += 0.05 * np.sin(10 * np.pi * own) ** 2 * np.sin(2 * np.pi * hertz * own)
    return total


@pytest.mark.parametrize(
    ("seconds", "start", "end", "rate", "ppm", "said"),
    [
        (10, 0.4, 10, 8000, 0, "starts 0.400 s later;"),
        (10, -2, 7, 11025, 200, "11025 Hz, starts 2.000 s earlier, ends 3.000 s earlier, runs 200 ppm fast"),
        (70, 21.5, 72, 8000, -7, "starts 21.500 s later, ends 2.000 s later, runs 7"),
    ],
)
def test_another_recorder_is_put_on_the_first_ones_timeline(tmp_path, seconds, start, end, rate, ppm, said):
    paths = [tmp_path / "a.wav", tmp_path / "b.wav"]
    soundfile.write(paths[0], tones(np.arange(0, seconds, 1 / 8000)), 8000, "FLOAT")
    soundfile.write(paths[1], tones(np.arange(start, end, 1 / (rate * (1 + ppm / 1e6)))), rate, "FLOAT")
    with Recording(paths) as recording:
        assert said in recording.notes[0] and not recording.is_synchronous and recording.length == seconds * 8000
        first, last = (round(8000 * time) for time in (max(start, 0) + 0.1, min(end, seconds) - 0.1))
        a, b = recording.read(first, last)
        hertz, alike = coherence(a, b, 8000)  # a steady delay of part of a sample may remain
        assert alike[(hertz > 200) & (hertz < 3300)].min() > 0.99
        np.testing.assert_allclose(recording.read(first + 777, first + 999)[1], b[777:999], atol=1e-4)
        assert not recording.read(0, recording.length)[1, 0 if start > 0 else -1]


def test_files_of_one_recorder_are_left_as_they_are_and_unrelated_ones_refused(tmp_path):
    time = np.arange(0, 5, 1 / 8000)
    signals = {"a": tones(time), "b": tones(time + 3e-4), "other": tones(time + 20)[:30_000], "dead": 0 * time}
    for name, samples in signals.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 8000, "FLOAT")
    with Recording([tmp_path / f"{name}.wav" for name in ("a", "b", "dead")]) as recording:
        np.testing.assert_allclose(recording.read(0, 40_000)[1], signals["b"], atol=1e-7)
        assert recording.is_synchronous and len(recording.notes) == 1 and "dead.wav: has no sound" in recording.notes[0]
    for name, cause in [("other", "no sound in common"), ("absent", "no such file")]:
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
