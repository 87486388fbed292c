"""A user's function, module and metric in a sweep, the ready-made baselines, and the field's metrics."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pesq
import pystoi
import pytest
import torch
from test_sweep import rows

from torchbss.data import demo_speech
from torchbss.experiments import app, measures, report, user_code
from torchbss.experiments.config import Sweep
from torchbss.experiments.evaluation import Scorer
from torchbss.experiments.layouts import Room
from torchbss.experiments.overrides import settings
from torchbss.experiments.scenes import Scenes

SMALL = ["seconds=2", "sample_rate=8000", "room.rt60=0", "n_scenes=2", "out=run", "workers=0", "cache=null"]
MINE = """
import torch
import helper

def pick(mixture, sample_rate, n_sources, channel=0):
    y = mixture[:, [channel + helper.SHIFT] * n_sources].numpy()
    mixture.zero_()
    return y

def one_row(mixture, sample_rate, n_sources):
    return mixture[:, 0]

def loudness(estimates, references, sample_rate):
    return sample_rate * references.std(-1)

class Net(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv1d(size, size, 1, bias=False), torch.nn.Dropout(0.9))

    def forward(self, x):
        return self.layers(x)
"""


def sweep(*overrides):
    """As in a new process."""
    for name in ("mine", "helper"):
        sys.modules.pop(name, None)
    user_code._package_digest.cache_clear()
    return app.main([*SMALL, *overrides])


@pytest.fixture(autouse=True)
def _beside_a_users_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(report, "_draw", lambda *_: [])
    Path("mine.py").write_text(MINE)
    Path("helper.py").write_text("SHIFT = 0")


def test_a_function_runs_with_its_options_and_again_when_code_that_it_imports_changes():
    assert sweep("method.name=mine.pick") == sweep("method.name=mine.pick") == 0
    assert rows().si_sdr_improvement.tolist() == pytest.approx([0, 0], abs=1e-6)
    Path("helper.py").write_text("SHIFT = 1  # another microphone")
    assert sweep("method.name=mine.pick") == 0
    assert len(rows()) == 4 and report.summarise(Path("run")).si_sdr_improvement.item() < -1
    assert sweep("method.name=mine.pick", "+method.options.channel=-1", "out=back") == 0
    assert rows("back").si_sdr_improvement.abs().max() < 1e-6


def test_a_module_is_built_from_its_options_and_follows_its_checkpoint():
    for channel in (0, 1):
        torch.save({"layers.0.weight": torch.eye(2)[[channel, channel], :, None]}, "net.pt")
        assert sweep("method._target_=mine.Net", "+method.options.size=2", "method.checkpoint=net.pt") == 0
    assert (rows().si_sdr_improvement.abs() < 1e-6).sum() == (rows().si_sdr_improvement < -1).sum() == 2


def test_a_wrong_shape_is_named(capsys):
    assert sweep("method.name=mine.one_row") == 1
    assert "returned shape (1, 16000), and not (item, source, sample)" in capsys.readouterr().out


def test_metrics_are_columns_also_beside_cells_without_them():
    assert sweep("method=mixture") == 0
    assert sweep("method=mixture", "metrics=[sdr,stoi,pesq,time,mine.loudness]") == 0
    found = rows().dropna(subset="stoi")
    batch = Scenes(seconds=2, sample_rate=8000, room=Room(rt60=0)).batch(range(2))
    for row, x, references in zip(
        found.to_dict("records"), batch.mixture[:, 0].numpy(), batch.references.numpy(), strict=True
    ):
        assert row["stoi"] == pytest.approx(np.mean([pystoi.stoi(s, x, 8000) for s in references]), abs=1e-4)
        assert row["pesq"] == pytest.approx(np.mean([pesq.pesq(8000, s, x, "nb") for s in references]), abs=1e-3)
        assert row["mine.loudness"] == pytest.approx(8000 * references.std(-1).mean(), rel=1e-4)
        assert row["time"] == pytest.approx(row["separate_seconds"] / 2)
    assert len(rows()) == 4 and len(report.summarise(Path("run"))) == 1


def test_a_missing_package_is_named_before_any_work(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pesq", None)
    assert sweep("metrics=[pesq]") == 1
    assert "torchbss[metrics]" in capsys.readouterr().err and not Path("run").exists()


def test_further_metrics_see_the_outputs_in_the_references_order():
    batch = Scenes(seconds=2, sample_rate=8000, room=Room(rt60=0)).batch([0])
    (row,) = Scorer(["estoi", "der"], "", torch.device("cpu"))(batch.references.flip(1), batch)
    assert (row["estoi"], row["der"]) == pytest.approx((1, 0))


def test_diarisation_error_counts_missed_and_added_seconds():
    references = np.repeat([[1.0, 1, 0, 0, 0], [0, 0, 0, 1, 1]], 16000, 1)  # 4 s each, of which 3.5 outside the collars
    estimates = references.copy()
    estimates[0, 8000:16000], estimates[1, 36000:40000] = 0, 1
    assert measures.der(measures.Outcome(estimates, references, 8000, None, 0, "", "")) == pytest.approx(100 * 1.5 / 7)


def test_word_errors_pool_the_talkers_and_ignore_case_and_punctuation(monkeypatch):
    class Recogniser:
        feature_extractor = SimpleNamespace(sampling_rate=16000)

        def __call__(self, audio, **_):
            assert len(audio) == 16000
            return {"text": "ONE TWO THREE" if audio.mean() > 0 else "FOUR"}

    monkeypatch.setattr(measures, "recogniser", lambda *_: Recogniser())
    signals = 0.01 * demo_speech(2, 0.5) + [[1], [-1]]
    outcome = measures.Outcome(signals, signals, 8000, ["One, two - three.", "four five"], 0, "", "")
    assert measures.wer(outcome) == pytest.approx(20)
    assert measures.wer(outcome._replace(texts=None, estimates=signals[[0, 0]])) == pytest.approx(75)


BASELINES = [
    path for path in sorted(app.CONF.glob("method/*.yaml")) if "baselines" in path.read_text() and "_" in path.stem
]


@pytest.mark.parametrize("path", BASELINES, ids=lambda path: path.stem)
def test_a_baseline_separates(path):
    pytest.importorskip(path.stem.split("_")[0].replace("oracle", "torchbss"), exc_type=(ImportError, OSError))
    with app.hydra.initialize_config_dir(str(app.CONF), version_base="1.3"):
        cell = settings(Sweep, app.hydra.compose("sweep", [*SMALL, f"method={path.stem}", "method.n_fft=256"]))
    cpu = torch.device("cpu")
    (batch,) = cell.batches([cell.inputs(0)], cpu)
    estimates = cell.separate(cell.load_method(cpu), batch)
    assert pd.DataFrame(Scorer([], "", cpu)(estimates, batch)).sir_improvement[0] > 3
