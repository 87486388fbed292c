"""The neural source model, the loss, and the training script on the demo voices."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

import torchbss
from torchbss.experiments import training_checkpoints as checkpoints
from torchbss.experiments.behaviour import Movement, Turns
from torchbss.experiments.corpus import Corpus
from torchbss.experiments.layouts import Array, Room
from torchbss.experiments.training import Trainer, run, separation_loss
from torchbss.experiments.training_config import Training

ROOT = Path(__file__).parent.parent
BELIEVED, TRUE = [[-0.02, 0], [0.02, 0]], [[-0.028, -0.013], [0.028, 0.013]]
PRIOR = {
    "part": "prior",
    "part_options": {"mic_positions": BELIEVED, "learn": ["mic_positions"]},
    "array": Array(positions=TRUE),
    "options": {"update": "iss"},
    "learning_rate": 2e-3,
}


def small(out, **changes):
    sizes = {"seconds": 1, "sample_rate": 8000, "n_fft": 256, "n_iter": 3, "steps": 4, "n_test": 2, "batch_size": 2}
    return Training(**sizes | {"room": Room(rt60=0), "out": str(out), "device": "cpu"} | changes)


def trained(settings):
    trainer = Trainer(settings)
    trainer.train()
    return trainer


@pytest.mark.parametrize(("sources", "bins"), [(1, 1), (2, 9), (3, 513)])
def test_the_networks_weights_are_positive_at_any_size_and_any_parameters(sources, bins):
    torch.manual_seed(0)
    model, power, mask = torchbss.BandNetwork(), torch.rand(2, sources, bins, 7) ** 8, torch.ones(2, 1, 1, 7)
    power[1] = 0
    for scale in (1, 1e3):
        model.load_state_dict({name: scale * value for name, value in model.state_dict().items()})
        weights, _ = model(power, (), mask)
        assert weights.shape == power.shape and (weights > 1e-4).all() and (weights < 1e4).all()


def test_the_network_treats_sources_alike_and_ignores_each_bins_gain():
    torch.manual_seed(0)
    model, power, mask = torchbss.BandNetwork(), torch.rand(1, 3, 65, 20), torch.ones(1, 1, 1, 20)
    changed = (power * (1 + 9 * torch.rand(1, 3, 65, 1))).roll(1, 1)
    torch.testing.assert_close(model(changed, (), mask)[0], model(power, (), mask)[0].roll(1, 1), rtol=1e-4, atol=0)


def test_the_loss_is_si_sdr_in_the_best_or_the_given_order():
    time = torch.arange(800.0) * 2 * torch.pi / 800
    references = torch.stack([time.sin(), time.cos()])[None]
    estimates = 7 * (references.flip(1) + 0.1 * references)
    assert separation_loss(estimates, references).item() == pytest.approx(-20, abs=0.01)
    assert separation_loss(estimates, references, ordered=True).item() == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_silent_reference_or_a_dead_channel_stops_no_batch(ordered):
    torch.manual_seed(0)
    references = torch.randn(4, 2, 2000) * torch.rand(4, 2, 20).repeat_interleave(100, -1)
    references[1, 0], references[2] = 0, 0
    mixture = references + 0.5 * references.flip(1)
    layer = torchbss.Separator(8000, method=torchbss.AuxIVA(3, model=torchbss.BandNetwork()), n_fft=64)

    def gradient(items):
        loss = separation_loss(layer(mixture[items]), references[items], ordered)
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(layer.parameters()))])

    torch.testing.assert_close(gradient([0, 1, 2, 3]), gradient([0, 3]), rtol=1e-2, atol=1e-4)
    assert not gradient([1, 2]).any()
    mixture[3, 1] = 0
    assert gradient([0, 1, 2, 3]).isfinite().all()


def test_the_test_scenes_share_no_talker_and_no_room_with_training(tmp_path):
    train, test = small(tmp_path).split()
    heard, unheard = ({files[0] for files in scenes.corpus.talkers(2)} for scenes in (train, test))
    assert not heard & unheard and heard | unheard == set(Corpus().files)
    assert not {train[k].azimuths[0] for k in range(5)} & {test[k].azimuths[0] for k in range(5)}


def test_training_improves_the_network_on_held_out_talkers(tmp_path):
    results = trained(small(tmp_path, steps=40, n_test=12, learning_rate=5e-3)).evaluate()
    means = {name: np.mean(scores["sdr_improvement"]) for name, scores in results.items()}
    assert means["trained"] > max(means["laplace"], means["untrained"]) + 1


def test_training_moves_the_prior_towards_the_true_array(tmp_path):
    trainer = trained(small(tmp_path, steps=50, **PRIOR))
    learned = checkpoints.load(trainer.path).mic_positions.detach().numpy()[:, :2]
    assert np.linalg.norm(learned - TRUE) < 0.6 * np.linalg.norm(np.subtract(BELIEVED, TRUE))


@pytest.mark.parametrize("changes", [{}, PRIOR])
def test_an_interrupted_run_resumes_exactly(tmp_path, monkeypatch, changes):
    unbroken, step = trained(small(tmp_path / "unbroken", **changes)), Trainer.step

    def interrupted(trainer, batch):
        step(trainer, batch)
        if len(trainer.losses) == 3:
            raise KeyboardInterrupt

    settings = small(tmp_path / "broken", checkpoint_every=2, **changes)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", interrupted)
        trained(settings)
    assert len(torch.load(tmp_path / "broken/checkpoint.pt", weights_only=True)["losses"]) == 2
    resumed = trained(settings)
    assert resumed.losses == unbroken.losses
    torch.testing.assert_close(checkpoints.load(resumed.path).state_dict(), unbroken.part.state_dict(), rtol=0, atol=0)


def test_workers_give_the_same_steps_on_turns_and_walks_and_a_checkpoint_knows_its_scenes(tmp_path):
    scenes = {"turns": Turns(0.5), "movement": Movement(5), "early": 0.05, "steps": 2}
    alone, with_workers = (trained(small(tmp_path / str(n), workers=n, **scenes)).losses for n in (0, 1))
    assert alone == with_workers
    saved = torch.load(path := trained(small(tmp_path, steps=1)).path)
    del saved["settings"]["early"]  # as the first release wrote it
    torch.save(saved, path)
    assert len(trained(small(tmp_path, steps=2)).losses) == 2
    torch.save(saved, path)
    with pytest.raises(ValueError, match="another early"):
        Trainer(small(tmp_path, early=0.05))


def test_a_failed_write_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    trainer = trained(small(tmp_path, steps=1))
    before = trainer.path.read_bytes()

    def full_disk(_, file):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(OSError, match="no space"):
        trainer.save()
    assert list(tmp_path.iterdir()) == [trainer.path] and trainer.path.read_bytes() == before


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(tmp_path):
    path = trained(small(tmp_path, steps=1)).path
    good = path.read_bytes()
    with pytest.raises(ValueError, match="another n_fft"):
        run(small(tmp_path, n_fft=128))
    with FileLock(tmp_path / "lock"), pytest.raises(ValueError, match="another run"):
        run(small(tmp_path))
    assert path.read_bytes() == good
    for damaged in (good[:-100], b"", b"some text"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            run(small(tmp_path))
        assert path.read_bytes() == damaged
    torch.save({"format_version": 99}, path)
    with pytest.raises(ValueError, match="later torchbss"):
        run(small(tmp_path))


def test_a_checkpoint_of_format_1_gives_the_same_weights_as_when_it_was_written():
    model = checkpoints.load(ROOT / "tests/data/checkpoint_format_1.pt")
    weights, _ = model(torch.arange(1.0, 31).view(1, 2, 5, 3), (), torch.ones(1, 1, 1, 3))
    assert weights[0, 0, :, 0].tolist() == pytest.approx([0.74591, 0.75997, 1.03373, 1.2438, 1.42089], rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"part": "mask"}, "unknown part"),
        ({"batch_size": 0}, "batch_size"),
        ({"held_out": 0.9}, "too few"),
        ({"n_sources": 3}, "too few"),
        ({"learning_rates": {"bias": 1.0}}, "names 'bias'"),
        ({"part": "prior"}, "array.positions"),
        (PRIOR | {"part_options": {"mic_positions": BELIEVED}}, "nothing to train"),
    ],
)
def test_bad_settings_are_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        Trainer(small(tmp_path, **changes))


def script(folder, *arguments):
    sizes = ["seconds=1", "sample_rate=8000", "n_fft=256", "n_iter=2", "n_test=2", "room.rt60=0", "device=cpu"]
    command = [sys.executable, ROOT / "scripts/train.py", *arguments, *sizes]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("config", "part", "first"), [("train", "network", "laplace"), ("train_prior", "prior", "believed array")]
)
def test_the_script_trains_and_reports(tmp_path, config, part, first):
    done = script(tmp_path, "--config-name", config, "steps=2")
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / f"runs/train-{part}/scores.json").read_text())
    gain = np.mean(np.subtract(*(report["scores"][name]["sdr_improvement"] for name in ("trained", first))))
    assert report["steps"] == 2
    assert float(done.stdout.splitlines()[-1].split()[-2]) == pytest.approx(gain, abs=0.006)


def test_the_script_fails_in_one_line(tmp_path):
    done = script(tmp_path, "corpus.path=nowhere")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "nowhere" in done.stderr
