import subprocess
import sys

import numpy as np
import pytest
import torch

from torchbss import CausalRefiner, OnlineSeparator
from torchbss.cli import main
from torchbss.cli.arguments import SAMPLE_FORMATS
from torchbss.data import demo_speech

MIX = 8000 * np.array([[0.5, 0.3], [0.2, 0.5]]) @ demo_speech(2, seconds=1)
COMMAND = ["stream", "-r", "16000", "-c", "2"]


@pytest.fixture
def piped(tmp_path, monkeypatch):
    def run(data, *arguments):
        (tmp_path / "in").write_bytes(data)
        threads = torch.get_num_threads()
        with (tmp_path / "in").open() as source, (tmp_path / "out").open("w") as sink, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", source)
            patch.setattr(sys, "stdout", sink)
            status = main([*COMMAND, *arguments])
        torch.set_num_threads(threads)
        return status, (tmp_path / "out").read_bytes()

    return run


@pytest.mark.parametrize(("name", "kind"), SAMPLE_FORMATS.items())
def test_the_output_is_the_separators_in_step_with_the_input(piped, name, kind):
    x, separator = MIX.astype(kind), OnlineSeparator(16000, 3)
    status, data = piped(x.T.tobytes(), "-f", name, "-n", "3")
    y, state = separator(x)
    expected = np.concatenate([y, separator.flush(state)], -1)[:, separator.latency :]
    assert status == 0 and expected.any()
    np.testing.assert_allclose(np.frombuffer(data, kind).reshape(-1, 3).T, expected, atol=0.51)


def test_the_shipped_network_runs_in_a_pipe(piped):
    x, separator = MIX.astype("<f4"), OnlineSeparator(16000, model=CausalRefiner.load(trainable=False))
    status, data = piped(x.T.tobytes(), "-f", "f32le", "--model", "shipped")
    expected = separator(x)[0][:, separator.latency :]
    assert status == 0 and np.array_equal(np.frombuffer(data, "<f4").reshape(-1, 2).T[:, : expected.shape[1]], expected)


def test_no_input_and_a_cut_sample(piped, capsys):
    assert piped(b"") == (0, b"")
    assert piped(bytes(43)) == (0, bytes(40))
    assert "3 bytes into a sample" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--azimuths", "40"], "--array"),
        (["--array", "line:3:5cm"], "3 microphone positions"),
        (["--latency", "16"], "seconds"),
        (["--model", "missing.safetensors"], "no model file"),
        (["-c", "1"], "--channels"),
        (["-r", "16"], "hertz"),
        (["-f", "f32le"], "NaN"),
    ],
)
def test_errors_name_the_cause(piped, capsys, arguments, cause):
    assert piped(b"\xff" * 64, *arguments)[0] == 1
    assert cause in capsys.readouterr().err


def test_it_answers_before_the_input_ends_and_leaves_quietly_with_its_reader():
    program = "import sys; from torchbss.cli import main; sys.exit(main())"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program, *COMMAND, "--latency", "0.016"], **pipes) as process:
        process.stdin.write(bytes(4 * 300))
        process.stdin.flush()
        assert process.stdout.read(4 * (300 - 256)) == bytes(4 * 44)
        process.stdout.close()
        process.stdin.close()
        assert process.wait() == 0
        assert b"Error" not in process.stderr.read()
