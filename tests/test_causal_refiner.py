"""The live separator's network, and its training."""

import json

import pytest
import soundfile
import torch
from mixtures import room

from torchbss import CausalRefiner, OnlineSeparator
from torchbss.cli import main
from torchbss.experiments.training_causal import causal_loss, error_terms
from torchbss.parts.causal_refiner import BINS, pair_products, views

RATE = 16000


def noise(*shape, dtype=torch.cfloat):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def frame_by_frame(network, Y, X):
    memory, frames = None, []
    for own, heard in zip(Y, X, strict=True):
        refined, memory = network(own[None], heard[None], memory)
        frames.append(refined[0])
    return torch.stack(frames)


def test_the_loss_on_whole_crops_is_that_of_the_frames_that_a_stream_gets(monkeypatch):
    monkeypatch.setattr("torchbss.experiments.training_causal.COMPRESSED", 0)
    network, Y, X, errors = CausalRefiner.load(), noise(6, 2, BINS), noise(6, 3, BINS), 0.3 * noise(6, 2, 1, BINS)
    seen, sources = views(Y, X[:, :1]), Y - errors[:, :, 0]
    loss = causal_loss(network, torch.cat([pair_products(seen), error_terms(seen, sources)], 2), torch.zeros(2))
    after, before = ((y - sources).abs().square().sum((0, 2)) for y in (frame_by_frame(network, Y, X), Y))
    torch.testing.assert_close(loss, (after / before).log().mean(), atol=1e-4, rtol=1e-4)
    loss.backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


@pytest.mark.parametrize("bins", [513, 1025, 3073])
def test_level_precision_and_a_dead_reference_change_nothing(bins):
    network, Y, X = CausalRefiner.load(trainable=False), noise(3, 2, bins), noise(3, 2, bins).flip(0)
    expected = frame_by_frame(network, Y, X)
    dead = torch.cat([0 * X[:, :1], X], 1)
    found = frame_by_frame(network, 1e-6 * Y.cdouble(), 1e-6 * dead.cdouble())
    torch.testing.assert_close(1e6 * found, expected.cdouble(), atol=1e-3, rtol=1e-3)
    assert not frame_by_frame(network, 0 * Y, 0 * X).any()


def test_the_shipped_network_lowers_leakage_and_keeps_the_voices_however_the_stream_is_cut():
    scene = room()
    x = torch.tensor(scene.mixture) + 0.02 * noise(*scene.mixture.shape, dtype=torch.float32)
    known, scores = {"mic_positions": scene.mic_positions, "azimuths": [50, 120]}, []
    for model in (None, CausalRefiner.load(trainable=False)):
        separator = OnlineSeparator(RATE, model=model, **known)
        y, state = separator(x)
        scores.append(scene.scores(torch.cat([y, separator.flush(state)], 1)[:, separator.latency :]))
    (plain_sdr, plain_sir, _), (sdr, sir, _) = scores
    assert sir > plain_sir + 0.5 and sdr > plain_sdr - 0.3
    first, state = separator(x[:, :3333])
    assert torch.equal(torch.cat([first, separator(x[:, 3333:9000], state)[0]], 1), y[:, :9000])


def test_the_command_trains_a_network_that_a_separator_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "noise").mkdir()
    soundfile.write("noise/hiss.wav", 0.1 * noise(RATE, dtype=torch.float32).numpy(), RATE)
    sizes = ["steps=3", "n_train=2", "n_test=1", "batch_size=2", "seconds=1", "room.rt60=0", "kinds=[{snr:5}]"]
    assert main(["train", "--config-name", "train_live", "noise.path=noise", "device=cpu", *sizes]) == 0
    scores = json.loads((tmp_path / "runs/live/scores.json").read_text())["scores"]
    assert scores["trained"]["si_sdr_improvement"] > scores["no network"]["si_sdr_improvement"]
    assert CausalRefiner.load("runs/live/model.safetensors").emit.weight.any()
