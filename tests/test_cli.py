import hashlib
import json
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import fftconvolve, resample_poly

import torchbss
import torchbss.chunks
from torchbss.arrays import read_array
from torchbss.cli import main
from torchbss.cli.arguments import PASSED_ON
from torchbss.data import demo_speech
from torchbss.experiments.metrics import score
from torchbss.experiments.rooms import simulate_responses
from torchbss.pipeline.recipe import Stage
from torchbss.pipeline.spatial_stages import Wiener

RATE, ARRAY, AZIMUTHS = 8000, "line:2:4cm", [50, 125]
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (4, 1000)).astype(np.float32)
NOISE -= NOISE.mean(1, keepdims=True)


def images_of(speech):
    """Each talker at each microphone, (talker, channel, sample)."""
    centre, angles = np.array([2.4, 1.6, 1.3]), np.radians(AZIMUTHS)
    places = centre + np.stack([np.cos(angles), np.sin(angles), [0, 0]], -1)
    responses = simulate_responses([5, 4, 2.6], 0.15, centre + read_array(ARRAY), places, RATE)
    return fftconvolve(responses, speech[:, None], axes=-1)[..., : speech.shape[-1]]


@pytest.fixture(scope="module")
def speech():
    return resample_poly(demo_speech(2, 12), 1, 2, axis=1)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def instead_of_separating(monkeypatch, action):
    """The recipe's last stage becomes ``action(context)`` and returns the channels; the others do nothing."""
    monkeypatch.setattr(Stage, "around", lambda stage, rest, estimate, context: rest(estimate, context))
    monkeypatch.setattr(Wiener, "around", lambda stage, rest, estimate, context: (action(context), estimate)[1])


@pytest.fixture
def calls(monkeypatch):
    """Lists the context of each separation."""
    seen = []
    instead_of_separating(monkeypatch, seen.append)
    return seen


def save(name, samples=NOISE[:2], rate=RATE):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    soundfile.write(name, samples.T, rate, "PCM_24" if name.endswith("flac") else "FLOAT")


def run(line):
    return main(["separate", *line.split(" ")])


def outputs(stem="out/take", count=2):
    return np.array([soundfile.read(f"{stem}_source{source}.wav")[0] for source in range(count)])


def tree(folder="out"):
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return sorted(os.path.relpath(path, folder) for path in paths if not path.endswith(".torchbss"))


def test_a_stereo_file_becomes_two_talkers_with_directions_and_a_picture(speech, capsys):
    images = images_of(speech[:, : 6 * RATE])
    save("take.flac", images.sum(0))
    assert run(f"take.flac -o out --array {ARRAY} --plot") == 0
    scores = score(outputs(), images[:, 0])
    assert scores["sdr"].min() > 12
    with open("out/take_directions.json") as file:
        found = np.array([source["azimuth_deg"] for source in json.load(file)["sources"]])
    np.testing.assert_allclose(found[scores["order"]], AZIMUTHS, atol=10)
    assert f"take_source1.wav  azimuth {found[1]:.0f} degrees" in capsys.readouterr().out
    with open("out/take_plot.png", "rb") as file:
        assert file.read(4) == b"\x89PNG"


@pytest.mark.parametrize(("azimuths", "order"), [("50 125", [0, 1]), ("125,50", [1, 0])])
def test_outputs_follow_the_azimuths(speech, azimuths, order):
    images = images_of(speech[:, : 4 * RATE])
    save("take.wav", images.sum(0))
    assert run(f"take.wav -o out --array {ARRAY} --azimuths {azimuths}") == 0
    assert score(outputs(), images[:, 0])["order"].tolist() == order


def test_a_long_recording_keeps_its_talkers_when_they_take_turns(speech, capsys):
    script = np.tile(speech, 12)
    script[1, : 60 * RATE] = script[0, 60 * RATE : 132 * RATE] = 0
    images = images_of(script)
    save("take.wav", images.sum(0) + 1e-4 * np.random.default_rng(0).standard_normal(images.shape[1:]))
    assert run("take.wav -o out") == 0
    sources, references = outputs(), images[:, 0]
    sources = sources[(references @ sources.T).argmax(1)]
    errors, signals = (np.square(x).reshape(2, 12, -1).sum((0, 2)) for x in (sources - references, references))
    assert (10 * np.log10(signals / errors)).min() > 10
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("seconds", [4, 12])
def test_background_and_images_are_written_for_short_and_long_recordings(speech, seconds, monkeypatch):
    monkeypatch.setattr(torchbss.chunks, "CHUNK_SECONDS", 5)
    monkeypatch.setattr(torchbss.chunks, "SHORTEST_CHUNK_SECONDS", 5)
    images = images_of(speech[:, : seconds * RATE])
    save("take.wav", images.sum(0))
    assert run("take.wav -o out -n 2 --background --images") == 0
    np.testing.assert_allclose(
        outputs().sum(0) + soundfile.read("out/take_background.wav")[0], images.sum(0)[0], atol=1e-5
    )
    found = np.array([soundfile.read(f"out/take_image{source}.wav")[0].T for source in (0, 1)])
    np.testing.assert_allclose(found[:, 0], outputs(), atol=1e-5)
    assert score(found[:, 1], images[:, 1])["sdr"].min() > 10
    assert run("take.wav -o out -n 2 --overwrite --n-iter 1") == 0 and not any("image" in name for name in tree())


def test_a_dead_microphone_is_named_and_the_rest_separate(speech, capsys):
    images = images_of(speech[:, : 4 * RATE])
    save("take.wav", np.insert(images.sum(0), 0, 0, axis=0))
    assert run("take.wav -o out -n 2") == 0
    assert capsys.readouterr().err.count("channel 0 is dead") == 1
    assert score(outputs(), images[:, 0])["sdr"].min() > 10


def test_dereverberation_matches_the_library(speech):
    mixture = images_of(speech[:, : 2 * RATE]).sum(0).astype(np.float32)
    save("take.wav", mixture)
    assert run("take.wav -o out --dereverberate --method auxiva --n-iter 3 --n-fft 256 --device cpu") == 0
    expected = torchbss.separate(mixture, RATE, method="auxiva", n_iter=3, n_fft=256, dereverberate=True)
    np.testing.assert_allclose(outputs(), expected, atol=1e-5)
    assert np.abs(outputs() - torchbss.separate(mixture, RATE, method="auxiva", n_iter=3, n_fft=256)).max() > 1e-3


def test_faults_are_named_by_the_files_channel_numbers(calls, capsys):
    samples = np.tile(NOISE[[0, 1, 2, 2, 3]], 100)
    samples[1], samples[4, 50_000:] = 0, 0
    save("take.wav", samples, 1000)
    assert run("take.wav -o out --channels 1-4") == 0
    messages = capsys.readouterr().err
    for line in ["1 is dead\n", "3 is a copy of channel 2\n", "4 is absent from 50.00 to 100.00 s"]:
        assert f"take.wav: channel {line}" in messages


def test_one_live_microphone_gives_a_message_and_no_directions(calls, capsys):
    save("take.wav", NOISE[:2] * [[1], [0]])
    assert run(f"take.wav -o out --array {ARRAY}") == 0
    printed = capsys.readouterr()
    assert "only one usable channel" in printed.err and "azimuth" not in printed.out


def test_chosen_channels_take_their_positions_along(calls):
    save("take.wav", NOISE)
    assert run("take.wav -o out --channels 3,0 --array line:4:2cm") == 0
    np.testing.assert_allclose(outputs(), NOISE[[3, 0]], atol=1e-6)
    assert run("take.wav -o other --channels 3,0 --array line:2:2cm") == 0
    np.testing.assert_allclose([call.array.positions[:, 0] for call in calls], [[0.03, -0.03], [-0.01, 0.01]])


def test_mono_files_are_one_recording_in_the_order_given(calls):
    save("take_right.wav", NOISE[0])
    save("take_rear.wav", NOISE[1])
    assert run("take_right.wav take_rear.wav -o out") == 0
    np.testing.assert_allclose(outputs(), NOISE[:2], atol=1e-6)


def test_a_folder_keeps_its_tree_and_namesakes_and_outlives_broken_files(calls, capsys):
    for name in ["in/a/take.wav", "in/b/take.wav", "in/b/take.flac"]:
        save(name)
    save("in/a/mono.wav", NOISE[0])
    with open("in/0\x1b[2J.wav", "w") as file:
        file.write("not audio")
    assert run("in -o out") == 1
    stems = ["a/take", "b/take_flac", "b/take_wav"]
    assert tree() == [stem + ending for stem in stems for ending in (".rttm", "_source0.wav", "_source1.wav")]
    broken, mono = (line for line in capsys.readouterr().err.splitlines() if "no speech" not in line)
    assert r"0\x1b[2J.wav: cannot be read" in broken and "mono.wav: separation needs" in mono

    assert run("in/a/take.wav in/b/take.wav -o flat") == 0
    assert tree("flat")[1::3] == ["a_take_wav_source0.wav", "b_take_wav_source0.wav"]


def test_earlier_results_stay_unless_asked_and_then_go_whole(calls, capsys):
    save("in/take.wav", NOISE[:3])
    assert run("in -o in/out --plot") == 0
    save("in/take.wav", NOISE[2:])
    assert run("in -o in/out") == 1 and "--overwrite" in capsys.readouterr().err and len(calls) == 1
    np.testing.assert_allclose(outputs("in/out/take", 3), NOISE[:3], atol=1e-6)
    assert run("in -o in/out --overwrite") == 0
    assert tree("in") == ["out/take.rttm", "out/take_source0.wav", "out/take_source1.wav", "take.wav"]
    np.testing.assert_allclose(outputs("in/out/take"), NOISE[2:], atol=1e-6)


def test_an_input_is_never_overwritten(calls, capsys):
    save("take.wav")
    save("take_source1.wav", NOISE[2:])
    assert run(". -o . --overwrite") == 1 and "is an input" in capsys.readouterr().err
    np.testing.assert_array_equal(soundfile.read("take_source1.wav")[0].T, NOISE[2:])


@pytest.mark.parametrize("name", ["take_source1.wav", "take_plot.png"])
def test_files_that_no_run_made_are_neither_removed_nor_replaced(calls, capsys, name):
    save("take.wav")
    save("take_source3.wav", NOISE[0])
    assert run("take.wav -o . --overwrite") == 0
    Path(name).write_text("edited")
    assert run("take.wav -o . --overwrite --plot") == 1 and f"{name} is not an unchanged" in capsys.readouterr().err
    assert run("take.wav -o . --overwrite -n 1") == 0
    assert Path(name).read_text() == "edited" and os.path.exists("take_source3.wav")


def test_results_of_a_namesake_stay_and_those_of_a_moved_input_go(calls, capsys):
    save("monday/take.wav")
    save("tuesday/take.wav", NOISE[2:])
    assert run("monday/take.wav -o out") == 0
    assert run("tuesday/take.wav -o out --overwrite") == 1 and "was made from" in capsys.readouterr().err
    np.testing.assert_allclose(outputs(), NOISE[:2], atol=1e-6)
    os.rename("monday", "archive")
    assert run("archive/take.wav -o out --overwrite -n 1") == 0 and tree() == ["take.rttm", "take_source0.wav"]


@pytest.mark.parametrize("has_receipt", [False, True])
def test_results_of_earlier_versions_are_replaced(calls, has_receipt):
    save("take.wav", NOISE[:3])
    assert run("take.wav -o out") == 0
    os.remove("out/.take.torchbss")
    os.remove("out/take.rttm")
    if has_receipt:
        files = {name: hashlib.sha256(Path("out", name).read_bytes()).hexdigest() for name in tree()}
        receipt = {"format": 1, "inputs": {os.path.realpath("take.wav"): ""}, "files": files}
        Path("out/.take.torchbss").write_text(json.dumps(receipt))
        save("take.wav", NOISE[:3, :500])
    assert run("take.wav -o out --overwrite -n 1") == 0 and tree() == ["take.rttm", "take_source0.wav"]


@pytest.mark.parametrize("pattern", ["ZOOM_000{take}Tr{mic}", "rec_mic{mic}_take{take}", "day{take}_{mic}"])
def test_takes_of_mono_files_get_names_of_their_own(calls, pattern):
    for take in (1, 2):
        names = [pattern.format(take=take, mic=mic) + ".wav" for mic in (0, 1)]
        for name, row in zip(names, NOISE[take:], strict=False):
            save(name, row)
        assert run(f"{' '.join(names)} -o out") == 0
    assert len(tree()) == 6


def test_whatever_a_folder_holds_and_gets_no_job_is_named(calls, capsys):
    for name in ["in/take.wav", "in/.old/take.wav", "in/copy.wav", "elsewhere/take.wav"]:
        save(name)
    os.rename("in/copy.wav", "in/take.bak")
    os.symlink("../elsewhere", "in/link")
    for name in ["film.mp4", "dump.raw", "notes.txt", "._take.wav"]:
        Path("in", name).write_text("something")
    assert run("in -o out -n 2") == 0
    named = [line.split(": ")[1] for line in capsys.readouterr().err.splitlines()]
    assert sorted(named) == ["in/.old/take.wav", "in/dump.raw", "in/film.mp4", "in/link", "in/take.bak"]


@pytest.fixture
def handlers():
    """Sets a signal's handler for one test: a background job inherits an ignored SIGINT, and nohup a SIGHUP."""
    previous = {}
    yield lambda number, handler: previous.update({number: signal.signal(number, handler)})
    for number, handler in previous.items():
        signal.signal(number, handler)


def test_a_run_under_nohup_outlives_its_terminal(monkeypatch, handlers):
    handlers(signal.SIGHUP, signal.SIG_IGN)
    instead_of_separating(monkeypatch, lambda _: signal.raise_signal(signal.SIGHUP))
    save("take.wav")
    assert run("take.wav -o out") == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_run_leaves_no_half_written_file(monkeypatch, handlers, number):
    handlers(number, signal.default_int_handler)
    remaining = iter(range(3, -1, -1))

    def separate(_):
        if not next(remaining):
            assert tree(), "writing should have begun"
            signal.raise_signal(number)

    instead_of_separating(monkeypatch, separate)
    save("take.wav", np.tile(NOISE[:2], 200), 1000)
    with pytest.raises(SystemExit, match=str(128 + number)):
        sys.exit(run("take.wav -o out"))
    assert os.listdir("out") == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.wav -o out", "absent.wav: no such file"),
        ("empty.wav -o out", "no samples"),
        ("wide.wav -o out", "limit is 16"),
        ("take.wav -o take.wav", "must be a folder"),
        ("take.wav -o out -n 1000", "number of sources"),
        ("take.wav -o out --channels 1,2", "no channel 2"),
        ("take.wav -o out --channels 1,1", "each once"),
        ("take.wav -o out --channels left", "not a channel"),
        ("take.wav -o out --azimuths -30 40", "needs --array"),
        ("take.wav -o out --array line:3:4cm", "3 positions for 2 channels"),
        ("take.wav -o out --array line:2:4", "centimetres"),
        ("take.wav -o out --method magic", "unknown method"),
        ("take.wav -o out --device cuda:99", "cannot use the device"),
        ("take.wav", "-o/--output"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(line, cause, capsys):
    save("take.wav")
    save("empty.wav", NOISE[:, :0])
    save("wide.wav", np.tile(NOISE, (5, 1)))
    with pytest.raises(SystemExit) as ending:
        sys.exit(run(line))
    (message,) = capsys.readouterr().err.splitlines()
    assert ending.value.code != 0 and cause in message and not os.path.exists("out")


@pytest.mark.parametrize("command", PASSED_ON)
def test_experiment_commands_get_their_arguments_untouched(monkeypatch, command):
    arguments = ["--help", "-m", "a=1,2", "--", "-o"]
    module = types.SimpleNamespace(main=lambda argv: 7 * (argv == arguments))
    monkeypatch.setitem(sys.modules, PASSED_ON[command].module, module)
    assert main([command, *arguments]) == 7


@pytest.mark.parametrize("arguments", [["--help"], ["separate", "--help"]])
def test_help_needs_no_torch(arguments):
    program = f"import sys; sys.modules['torch'] = None; from torchbss.cli import main; main({arguments})"
    assert "usage: torchbss" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_the_demo_prints_the_scores_of_the_files_it_writes(capsys):
    assert main(["demo"]) == 0
    sources, references = (
        np.array([soundfile.read(f"demo/demo_{kind}{talker}.wav")[0] for talker in range(3)])
        for kind in ("separated", "reference")
    )
    scores = score(sources, references)
    table = np.array([line.split() for line in capsys.readouterr().out.splitlines()[4:7]], float)
    _, true, found, before, after, _, sir = table.T
    assert scores["order"].tolist() == [0, 1, 2] and after.min() > 10 and np.abs(before + 3).max() < 1
    np.testing.assert_allclose([after, sir], [scores["sdr"], scores["sir"]], atol=0.06)
    np.testing.assert_allclose(found, true, atol=10)
    assert soundfile.info("demo/demo_mixture.wav").channels == 3 and os.path.getsize("demo/demo.png") > 10_000


def test_a_command_that_has_loaded_triton_ends_without_a_report_of_leaks():
    pytest.importorskip("triton")
    code = "import triton; from torchbss.cli import main; main(['doctor', '--device', 'nowhere'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert len(done.stderr.splitlines()) == 1 and "nowhere" in done.stderr
