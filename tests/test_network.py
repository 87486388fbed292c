"""The default's trained network: what it adds, its manners, its files, and the command that trains it."""

import gzip
import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
from mixtures import room
from scipy.signal import resample_poly

import torchbss
from torchbss import stft
from torchbss.cli import main
from torchbss.data import demo_speech
from torchbss.experiments.layouts import Room
from torchbss.experiments.training_refiner import RefinerTrainer, RefinerTraining
from torchbss.parts import weights
from torchbss.pipeline.network_stages import Refine

RATE, DATA = 16000, Path(__file__).parent / "data"
SHIPPED = weights.SHIPPED / "refiner.safetensors"


@cache
def noisy():
    return room().mixture + 0.02 * np.random.default_rng(1).normal(size=room().mixture.shape).astype(np.float32)


def refined(mixture, sources, network=None):
    context = torchbss.Context(RATE, mixture.shape[1], sources.shape[1], mixture.shape[2])
    return Refine(network or torchbss.Refiner.load(trainable=False))(torchbss.Estimate(mixture, sources), context)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_it_adds_to_blind_in_noise_at_any_rate(rate):
    x, references = (resample_poly(signal, rate, RATE, axis=1) for signal in (noisy(), room().references))

    def error(method):
        y = torchbss.separate(x, rate, 2, method)
        return 10 * np.log10(min(np.square(rows - references).sum() for rows in (y, y[::-1])))

    assert error("auto") < error("blind") - 1


def test_it_invents_nothing_in_a_silent_output():
    x, talker = torch.tensor(noisy())[None], torch.tensor(room().references[:1]).float()
    y = refined(x, torch.stack([talker, 0 * talker, 1e-4 * talker.flip(-1)], 1)).sources[0]
    assert y[1].abs().max() < 1e-6 and y[2].std() < 0.01 * y[0].std()


def test_it_leaves_clean_music_nearly_alone():
    t = torch.arange(3 * RATE) / RATE
    pitches = 2 ** (torch.randint(12, (2, 6), generator=torch.manual_seed(0)) / 12) * torch.tensor([[110], [330]])
    phases = 2 * torch.pi * pitches.repeat_interleave(RATE // 2, 1) * t
    music = (sum(torch.sin(k * phases) / k for k in range(1, 6)) * torch.exp(-4 * (t % 0.5)))[None] / 5
    y = refined(torch.tensor([[1, 1], [0.4, -0.8]]) @ music, music).sources
    assert ((y - music).norm(dim=-1) < 0.1 * music.norm(dim=-1)).all()


def test_presence_tells_speech_from_noise():
    signals = torch.stack([torch.tensor(noisy()[0]), torch.randn(4 * RATE, generator=torch.manual_seed(0))])
    power = stft.stft(signals / signals.std(1, keepdim=True) / 1024, 1024, 512).abs().square()
    speech, noise = (torchbss.Refiner.load().presence(power) * power).sum((1, 2)) / power.sum((1, 2))
    assert speech > 0.8 and noise < 0.1


def test_gradients_match_finite_differences():
    x = torch.tensor(noisy()[None, :, 8000:10000]).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: refined(x, 0.5 * x.flip(1)).sources, x, eps=1e-8, fast_mode=True)


def test_an_optimiser_and_a_state_dict_see_the_weights_only_when_asked():
    layer, tuned = (torchbss.Separator(RATE, 2, n_iter=2, fine_tune=choice) for choice in (False, True))
    assert not list(layer.parameters()) and not layer.state_dict()
    x = torch.tensor(noisy()[:, :RATE])
    (y := tuned(x)).square().sum().backward()
    assert torch.allclose(y, layer(x), atol=1e-6) and tuned.recipe["network"].network.place.grad.any()
    assert sum(parameter.numel() for parameter in tuned.parameters()) > 500_000


def test_building_the_default_draws_no_random_numbers_and_survives_inference_mode():
    weights._frozen.cache_clear()
    state = torch.get_rng_state()
    with torch.inference_mode():
        torchbss.Separator(RATE, 2)
    assert torch.equal(state, torch.get_rng_state())
    torchbss.Separator(RATE, 2, n_iter=1)(x := torch.tensor(noisy()[:, :4000], requires_grad=True)).sum().backward()
    assert x.grad.any()


def test_the_shipped_weights_fit_their_limit():
    assert SHIPPED.stat().st_size < 4e6


def test_a_users_model_runs_in_separate_and_in_the_command(tmp_path):
    (path := tmp_path / "mine.safetensors").write_bytes(weights.serialised(torchbss.Refiner(6, 2), "refiner"))
    x = noisy()[:, : 2 * RATE]
    blind = torchbss.separate(x, RATE, 2, "blind")  # which an untrained network leaves as it is
    assert np.allclose(torchbss.separate(x, RATE, 2, model=path), blind, atol=1e-5)
    soundfile.write(take := tmp_path / "a.wav", x.T, RATE, "FLOAT")
    assert main(["separate", str(take), "-o", str(tmp_path / "out"), "-n", "2", "--model", str(path)]) == 0
    assert np.allclose(soundfile.read(tmp_path / "out/a_source1.wav")[0], blind[1], atol=1e-5)


def test_a_model_of_format_1_loads(tmp_path):
    (path := tmp_path / "a.safetensors").write_bytes(
        gzip.decompress((DATA / "model_format_1.safetensors.gz").read_bytes())
    )
    network = torchbss.Refiner.load(path)
    spectra = torch.polar(torch.full((1, 4, 513, 4), 0.01), torch.arange(4 * 513 * 4.0).view(1, 4, 513, 4))
    assert network(spectra).weights[0, :, 10, 1].tolist() == pytest.approx(
        [0.8999, -0.28857, -0.07307, 0.0822], rel=1e-3
    )


def test_a_file_that_is_no_such_model_is_refused_by_name(tmp_path):
    (tmp_path / "text.safetensors").write_text("hello")
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "other.safetensors")
    safetensors.torch.save_file({}, tmp_path / "later.safetensors", {"torchbss": '{"format_version": 2}'})
    causes = {"none.pt": "no model file", "text.safetensors": "damaged", "other.safetensors": "not a torchbss model"}
    for path, cause in (
        causes | {"later.safetensors": "later torchbss", DATA / "checkpoint_format_1.pt": "holds a"}
    ).items():
        with pytest.raises(ValueError, match=cause):
            torchbss.Separator(RATE, model=tmp_path / path)


def small(out, **changes):
    sizes = {"seconds": 1.5, "steps": 4, "n_train": 2, "n_test": 1, "batch_size": 1, "checkpoint_every": 2, "snr": 5}
    own = {"room": Room(rt60=0), "out": str(out), "device": "cpu", "part_options": {"width": 6, "depth": 2}}
    return RefinerTraining(**sizes | own | changes)


def test_training_lowers_the_loss_and_resumes_exactly(tmp_path, monkeypatch):
    unbroken, step = RefinerTrainer(small(tmp_path / "a")), RefinerTrainer.step
    batch = next(unbroken.batches([0]))
    before = unbroken.loss(batch)
    unbroken.train()
    assert unbroken.loss(batch) < before

    def interrupted(trainer, batch):
        if len(trainer.losses) == 3:
            raise KeyboardInterrupt
        step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RefinerTrainer, "step", interrupted)
        RefinerTrainer(small(tmp_path / "b")).train()
    (resumed := RefinerTrainer(small(tmp_path / "b"))).train()
    assert resumed.losses == unbroken.losses


def test_the_command_needs_no_data_of_the_users(tmp_path):
    sizes = ["steps=1", "n_train=1", "n_test=1", "batch_size=1", "seconds=1", "room.rt60=0", "cache=null"]
    assert main(["train", "device=cpu", f"out={tmp_path}", *sizes]) == 0
    assert not torch.equal(torchbss.Refiner.load(tmp_path / "model.safetensors").place, torchbss.Refiner.load().place)


def test_the_command_fine_tunes_on_a_folder_of_speech_and_one_of_noise(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder, signals in {
        "speech": demo_speech(4, 2),
        "noise": np.random.default_rng(0).normal(0, 0.1, (2, RATE)),
    }.items():
        Path(folder).mkdir()
        for number, signal in enumerate(signals):
            soundfile.write(f"{folder}/{number}.wav", signal, RATE)
    sizes = ["steps=1", "n_train=1", "n_test=1", "batch_size=1", "seconds=1", "room.rt60=0", "kinds=[{snr:5}]"]
    assert main(["train", "corpus.path=speech", "noise.path=noise", "device=cpu", *sizes]) == 0
    scores = json.loads(Path("runs/model/scores.json").read_text())["scores"]
    assert scores["trained"]["sdr_improvement"] == pytest.approx(scores["shipped"]["sdr_improvement"], abs=1)
    assert scores["trained"] != scores["shipped"] and "blind" in capsys.readouterr().out
    first, second = (torchbss.Refiner.load(f"runs/model/{name}") for name in ("model.safetensors", "checkpoint.pt"))
    assert torch.equal(first.place, second.place)
