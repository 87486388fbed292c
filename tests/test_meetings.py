"""Meetings: counting, who talks when, given turns, and the command's files."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from mixtures import room
from pyannote.core import Annotation, Segment, Timeline
from pyannote.database.util import load_rttm
from pyannote.metrics.diarization import DiarizationErrorRate
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.signal import fftconvolve
from scipy.spatial.distance import pdist, squareform

import torchbss
from torchbss import chunks
from torchbss.cli import main
from torchbss.core import turns
from torchbss.data import demo_speech
from torchbss.experiments.rooms import simulate_responses
from torchbss.parts.grouping import average_linkage
from torchbss.pipeline.meeting_chunks import OVERLAP, plan_chunks

RATE, PAIR = 16000, [[-0.05, 0, 0], [0.05, 0, 0]]
TURNS = ((0, 0.5, 4.0), (1, 3.2, 6.5), (0, 7.0, 10.0), (2, 9.5, 12.0), (1, 13.5, 15.5))


@dataclass(frozen=True)
class Meeting:
    mixture: np.ndarray
    references: np.ndarray

    def snr(self, sources):
        return 10 * np.log10(np.square(self.references).sum(1) / np.square(sources - self.references).sum(1))


@cache
def meeting(places=((40, 1.2), (95, 1.5), (145, 1.0)), said=TURNS):
    """Two microphones, and talkers at (azimuth, distance)."""
    centre, (angles, distances) = np.array([2.6, 1.6, 1.3]), np.transpose(places)
    angles = np.radians(angles)
    seats = centre + distances[:, None] * np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
    responses = simulate_responses((5.5, 4.5, 2.7), 0.3, centre + PAIR, seats, RATE)
    speech, dry, used = demo_speech(3, 13), np.zeros((len(places), 16 * RATE)), [0] * len(places)
    for talker, start, end in said:
        first, count = round(start * RATE), round((end - start) * RATE)
        dry[talker, first : first + count] = speech[talker, used[talker] :][:count]
        used[talker] += count
    images = fftconvolve(responses, dry[:, None], axes=-1)[..., : dry.shape[1]]
    images *= 0.05 / images.sum(0).std()
    noise = 0.005 * np.random.default_rng(0).normal(size=images.shape[1:])
    return Meeting(np.float32(images.sum(0) + noise), images[:, 0])


@cache
def found():
    return torchbss.solve(meeting().mixture, RATE, "auto")


def annotation(segments):
    table = Annotation()
    for number, (talker, start, end) in enumerate(segments):
        table[Segment(start, end), number] = str(talker)
    return table


def diarisation_error(segments, truth=TURNS):
    segments = segments if isinstance(segments, Annotation) else annotation(segments)
    return DiarizationErrorRate(collar=0.5)(annotation(truth), segments, uem=Timeline([Segment(0, 1000)]))


def test_more_talkers_than_microphones_are_counted_timed_and_separated():
    assert len(found().sources) == 3 and diarisation_error(found().segments) < 0.05
    assert meeting().snr(found().sources).min() > 11


def test_an_output_is_silent_between_its_turns():
    assert not found().sources[2, : 9 * RATE].any() and not found().sources[0, 11 * RATE :].any()


def test_two_at_one_direction_are_two():
    said = tuple((talker % 2, start, end) for talker, start, end in TURNS[:3] + TURNS[4:])
    segments = torchbss.solve(meeting(((60, 0.8), (60, 1.9)), said).mixture, RATE, "auto").segments
    assert diarisation_error(segments, said) < 0.05


def test_a_noise_that_comes_and_goes_is_no_talker():
    fan = np.random.default_rng(1).normal(0, 0.05, 16 * RATE) * (np.arange(16 * RATE) // RATE % 8 >= 4)
    scene = meeting(((40, 1.2),), ((0, 0.5, 4.0), (0, 8.2, 11.8)))
    assert len(torchbss.separate(scene.mixture + np.float32([fan, np.roll(fan, 3)]), RATE, "auto")) == 1


def test_without_a_count_a_lone_talker_is_whole_and_first():
    x = room((70,)).mixture
    y = torchbss.separate(x, RATE)
    assert y.shape == x.shape and np.array_equal(y[0], torchbss.separate(x, RATE, 1)[0])
    assert np.allclose(y.sum(0), x[0] - x[0].mean(), atol=1e-6) and y[1].std() < 0.1 * y[0].std()


def test_without_a_count_those_who_talk_longest_get_the_rows():
    rows = torchbss.solve(meeting().mixture, RATE)
    assert np.array_equal(rows.sources, found().sources[:2]) and "3 talk" in rows.notes[0]
    assert rows.segments == [turn for turn in found().segments if turn[0] < 2]


def test_a_batch_is_padded_with_silent_rows_and_each_item_is_as_alone():
    two, one = room().mixture, room((70,)).mixture[:, : 3 * RATE]
    batch = np.stack([two, np.pad(one, ((0, 0), (0, RATE)), constant_values=1), 0 * two])
    together = torchbss.solve(batch, RATE, "auto", lengths=[4 * RATE, 3 * RATE, 4 * RATE])
    assert together.sources.any(-1).tolist() == [[True, True], [True, False], [False, False]]
    assert np.allclose(together.sources[1, :1, : 3 * RATE], torchbss.separate(one, RATE, "auto"), atol=1e-6)
    assert [{turn[0] for turn in item} for item in together.segments] == [{0, 1}, {0}, set()]


def test_sound_without_speech_comes_out_as_sources_with_no_turns_and_silence_as_nothing():
    noise = torchbss.solve(np.random.default_rng(0).normal(size=(2, RATE)), RATE, "auto")
    silence = torchbss.solve(np.zeros((2, RATE)), RATE, "auto", mic_positions=PAIR)
    assert (len(noise.sources), noise.segments) == (2, [])
    assert (silence.sources.shape, silence.images.shape, silence.azimuths.shape) == ((0, RATE), (0, 2, RATE), (0,))


def test_a_nan_spoils_only_its_own_item():
    x = torch.tensor(room().mixture[:, : 2 * RATE]).repeat(2, 1, 1)
    x[0, 1, 500] = torch.nan
    y = torchbss.Separator(RATE)(x)
    assert y[0].isnan().any() and torch.equal(y[1], torchbss.separate(x[1], RATE))


def test_given_turns_with_rough_edges_order_the_rows_by_name():
    names, rng = ["zoe", "ann", "max"], np.random.default_rng(0)
    rough = [(names[talker], *(np.array(times) + rng.uniform(-0.25, 0.25, 2))) for talker, *times in TURNS]
    assert meeting().snr(torchbss.separate(meeting().mixture, RATE, activity=rough)[[2, 0, 1]]).min() > 10


def test_given_turns_are_differentiable_and_their_filters_apply():
    x, given = torch.tensor(meeting().mixture[:, : 5 * RATE], requires_grad=True), [(0, 0.5, 4), (1, 3.2, 5)]
    solved = torchbss.solve(x, RATE, activity=given)
    solved.sources.square().sum().backward()
    assert x.grad.isfinite().all() and x.grad.any() and solved.segments == given
    assert torch.allclose(solved.apply(-2 * x), -2 * solved.sources, atol=1e-3)


def test_a_late_talker_gets_a_row_in_a_long_recording_that_is_read_in_pieces(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SECONDS", 10)
    x, sizes = np.concatenate([np.tile(meeting().mixture[:, : 7 * RATE], 3), meeting().mixture], 1), []
    truth = [(k, a + 7 * n, b + 7 * n) for n in range(4) for k, a, b in (TURNS if n == 3 else TURNS[:2])]

    def read(start, stop):
        sizes.append(stop - start)
        return torch.from_numpy(x[:, start:stop])

    y = torch.cat([block.sources for block in torchbss.Separator(RATE, "auto").blocks(read, *x.shape)], 1).numpy()
    assert y.shape == (3, x.shape[1]) and max(sizes) < 0.6 * x.shape[1] and not y[2, : 30 * RATE].any()
    assert meeting().snr(y[:, 21 * RATE :]).min() > 10
    assert diarisation_error(torchbss.solve(x, RATE, 3).segments, truth) < 0.05


@pytest.mark.parametrize("seed", range(20))
def test_chunks_cover_the_recording_and_hold_whoever_talks_in_them(seed):
    rng = np.random.default_rng(seed)
    seconds, most = rng.choice([0.1, 2.3, 7, 31, 120]) * rng.uniform(1, 1.2), rng.integers(2, 5)
    starts = rng.uniform(0, seconds, rng.integers(1, 40))
    given = turns.joined((int(rng.integers(6)), start, min(start + rng.exponential(3), seconds)) for start in starts)
    planned = list(plan_chunks(given, length := int(seconds * 1000), 1000, 30, most))
    starts, stops = zip(*(chunk.spans[0] for chunk in planned), strict=True)
    assert [0, *(stop - 1000 * OVERLAP for stop in stops[:-1]), length] == [*starts, stops[-1]]
    for chunk, start, stop in zip(planned, starts, stops, strict=True):
        assert {turn.talker for turn in turns.within(given, start / 1000, stop / 1000)} <= set(chunk.talkers)
        assert {turn.talker for turn in chunk.activity} == set(range(len(chunk.talkers)))
        assert all(0 <= first < last <= length for first, last in chunk.spans) and stop - start <= 27000
        assert len(planned) == 1 or stop - start > 2000 * OVERLAP


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"activity": [(0, 0, 9)]}, "past the end"),
        ({"activity": [(0, 1, 0.5)]}, "ends before it starts"),
        ({"activity": [(0, 0, np.nan)]}, "a turn must be"),
        ({"activity": []}, "1 to 16 talkers"),
        ({"activity": [(0, 0, 1), ("a", 0, 1)]}, "all names or all numbers"),
        ({"activity": [(0, 0, 1)], "n_sources": 2}, "name 1 talkers"),
        ({"activity": [(0, 0, 1)], "method": "auxiva"}, "can be given the turns"),
        ({"activity": [(0, 0, 1)], "azimuths": [40], "mic_positions": PAIR}, "give one of them"),
        ({"n_sources": "auto", "method": "blind"}, "can count"),
    ],
)
def test_what_cannot_be_done_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        torchbss.separate(room().mixture[:, :RATE], RATE, **options)


LINES = "SPEAKER m 1 0.5 1.5 <NA> <NA> zoë <NA> <NA>\nSPEAKER m 1 2 1 <NA> <NA> B <NA> <NA>\n"


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        LINES.replace("\n", "\r\n").encode("utf-8-sig"),
        LINES.replace(" ", "\t").encode("utf-16"),
        f";; a comment\n\nSPKR-INFO m 1 <NA> <NA> <NA> unknown B <NA> <NA>\n{LINES}".encode(),
        (LINES.replace(" m ", " other ").replace("B", "C") + LINES).encode(),
        LINES.replace(" m ", " m.wav ").replace(" <NA> <NA>\n", " <NA>\n").encode(),
        LINES.replace(" m ", " <NA> ").replace(".5", ",5").encode(),
    ],
)
def test_rttm_reads_as_diarisers_and_editors_write_it(tmp_path, data):
    (tmp_path / "a.rttm").write_bytes(data)
    assert torchbss.read_rttm(tmp_path / "a.rttm", "m.wav") == [("zoë", 0.5, 2), ("B", 2, 3)]


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        (LINES, "n.wav", "no turns for n.wav, only for m"),
        (LINES + LINES.replace(" m ", " n "), None, "several recordings"),
        (LINES + "SPEAKER m 1 x\n", None, "line 3"),
        (LINES.replace("1.5", "-1"), None, "line 1"),
        ("start,end\n", None, "no SPEAKER line"),
    ],
)
def test_a_wrong_rttm_is_refused(tmp_path, text, name, cause):
    (tmp_path / "a.rttm").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=cause):
        torchbss.read_rttm(tmp_path / "a.rttm", name)


def test_the_command_counts_and_writes_turns_that_pyannote_reads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    soundfile.write("my talk.wav", meeting().mixture.T, RATE, "FLOAT")
    assert main(["separate", "my talk.wav", "-o", "out", "--segments", "--array", "line:2:10cm"]) == 0
    assert diarisation_error(load_rttm("out/my talk.rttm")["my_talk"]) < 0.05
    printed = [line.split() for line in capsys.readouterr().out.splitlines() if "talks for" in line]
    assert [float(words[-2]) for words in printed] == pytest.approx([6.5, 5.3, 2.5], abs=0.8)
    assert [float(words[-6]) for words in printed] == pytest.approx([40, 95, 145], abs=8)
    listed = [json.loads(line) for line in Path("out/my talk_segments.jsonl").read_text().splitlines()]
    assert len(listed) == len(found().segments)
    for line, (talker, start, end) in zip(listed, found().segments, strict=True):
        expected = found().sources[talker, round(start * RATE) : round(end * RATE)]
        assert line["speaker"] == f"source{talker}"
        assert np.allclose(soundfile.read(Path("out", line["audio_filepath"]))[0], expected, atol=1e-4)


def test_labels_name_the_files_but_lead_nowhere_and_corrected_turns_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("m.wav", meeting().mixture[:, : 5 * RATE].T, RATE, "FLOAT")
    Path("out").mkdir()
    Path("out/m.rttm").write_text(text := LINES.replace("B", "../../$\\x$"), "utf-8")
    assert main(["separate", "m.wav", "-o", "out", "--rttm", "out/m.rttm", "--plot"]) == 0
    assert sorted(path.name for path in tmp_path.rglob("m_*.wav")) == ["m_________x_.wav", "m_zoë.wav"]
    assert Path("out/m.rttm").read_text("utf-8") == text


def test_the_command_says_when_much_goes_to_the_background(tmp_path, capsys):
    x = room((70,)).mixture + np.random.default_rng(0).normal(0, 0.06, (2, 4 * RATE))
    soundfile.write(tmp_path / "m.wav", x.T, RATE, "FLOAT")
    assert main(["separate", str(tmp_path / "m.wav"), "-o", str(tmp_path / "out")]) == 0
    assert "went to the background" in capsys.readouterr().err and len(list(tmp_path.glob("out/*.wav"))) == 1


@pytest.mark.parametrize("count", [2, 7, 90])
def test_average_linkage_is_scipys(count):
    distances = squareform(pdist(np.random.default_rng(count).normal(size=(count, 3))))
    ours, theirs = average_linkage(distances, 1.5), fcluster(linkage(squareform(distances), "average"), 1.5, "distance")
    assert np.array_equal(ours[:, None] == ours, theirs[:, None] == theirs)
    assert ours.max() + 1 == theirs.max()
