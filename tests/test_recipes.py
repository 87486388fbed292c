"""Recipes can be edited, every interface runs the same one, and a user's parts run as they are written."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from layer_cases import AZIMUTHS, BINS, MICS, RATE, assert_near, differentiated, network, spectra, waveforms
from mixtures import LINE, room
from torch import nn

import torchbss
from torchbss.kernels import rules


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, estimate, context):
        return estimate.replace(sources=self.gain * estimate.sources)


def test_a_users_stage_runs_in_its_place_and_trains():
    x, layer = waveforms(), torchbss.Separator(RATE, method="auxiva", n_fft=64, n_iter=3)
    before = layer(x)
    layer.recipe.insert("gain", Gain(), after="fit")
    layer.recipe.insert("too_early", Gain(), after=None)
    assert list(layer.recipe) == ["too_early", "fit", "gain", "order"]
    assert torch.equal(torchbss.separate(x, RATE, method=layer.recipe), 2 * before)
    layer(x).square().sum().backward()
    assert torch.allclose(layer.recipe["gain"].gain.grad.double(), 4 * before.square().sum())
    with pytest.raises(ValueError, match="did not say what filter"):
        layer.solve(x).apply(x)
    with pytest.raises(ValueError, match="unknown stage 'nowhere'"):
        layer.recipe.insert("other", Gain(), after="nowhere")


@pytest.mark.parametrize(
    ("samples", "rate", "options"),
    [(4000, RATE, {"n_sources": 3}), (4000, RATE, {"n_sources": np.int64(1)}), (70_000, 1000, {"n_sources": 1})],
)
def test_the_function_the_layer_and_the_blocks_agree(samples, rate, options):
    x, layer = waveforms(1, samples, torch.float)[0], torchbss.Separator(rate, **options)
    y = torchbss.separate(x, rate, **options)
    assert y.shape == (options["n_sources"], samples)
    assert torch.equal(layer(x), y) and torch.equal(torchbss.solve(x, rate, **options).sources, y)
    blocks = layer.blocks(lambda start, stop: x[:, start:stop], *x.shape)
    assert torch.equal(torch.cat([block.sources for block in blocks], -1), y)


def test_a_rate_in_kilohertz_is_refused():
    with pytest.raises(ValueError, match="in hertz"):
        torchbss.separate(waveforms(), 16)


@pytest.mark.parametrize(
    ("samples", "rate", "options"),
    [
        (8000, RATE, {}),
        (8000, RATE, {"n_sources": 3}),
        (8000, RATE, {"method": "fastmnmf2", "n_fft": 64, "n_iter": 3, "dereverberate": True}),
        (8000, RATE, {"method": "map_ica", "n_fft": 64, "hop": 20, "mic_positions": MICS, "azimuths": AZIMUTHS}),
        (70_000, 1000, {}),
    ],
)
def test_apply_is_the_linear_filter_that_made_the_sources(samples, rate, options):
    dtype, tolerance = (torch.double, 1e-6) if samples < 10_000 else (torch.float, 1e-4)  # double convolutions are slow
    x = waveforms(2, samples, dtype)
    found, part = torchbss.solve(x, rate, lengths=[samples, samples // 2], **options), x.flip(0)
    assert_near(found.apply(part) + found.apply(x - part), found.sources, tolerance)
    assert_near(found.apply(-3 * x), -3 * found.sources, tolerance)


def test_solve_gives_images_and_directions_of_a_room():
    scene = room(mics=LINE)
    found = torchbss.solve(scene.mixture, 16000, mic_positions=LINE, azimuths=[120, 50])
    at_last = torchbss.separate(scene.mixture, 16000, mic_positions=LINE, azimuths=[120, 50], reference=2)
    assert np.allclose(found.sources.sum(0) + found.background, scene.mixture[0], atol=1e-6)
    assert np.array_equal(found.images[:, 0], found.sources) and found.notes == []
    assert np.linalg.norm(found.images[:, 2] - at_last) < 0.3 * np.linalg.norm(found.sources - at_last)
    assert np.abs(found.azimuths - [120, 50]).max() <= 8


def test_map_ica_owes_its_result_to_its_alignment_stage():
    scene = room((120, 50, 95), LINE, 0.3)
    layer = torchbss.Separator(16000, None, "map_ica", LINE, [130, 50, 90])
    aligned = scene.sdr(layer(scene.mixture))
    del layer.recipe["align"]
    assert aligned > scene.sdr(layer(scene.mixture)) + 1


@pytest.mark.parametrize("options", [{"method": "map_ica", "learn": "means"}, {"method": "auxiva", "model": "own"}])
def test_a_state_from_before_recipes_loads(options):
    options = options | {"model": network()} if "model" in options else options
    layer = torchbss.Separator(RATE, mic_positions=MICS, azimuths=AZIMUTHS, n_fft=64, **options)
    old = {f"0.method.{name}": value + value.is_floating_point() for name, value in layer.method.state_dict().items()}
    nn.Sequential(layer).load_state_dict(old)
    assert old and all(torch.equal(value, old[f"0.method.{name}"]) for name, value in layer.method.state_dict().items())


class OwnSteering(torchbss.UpdateRule):
    def update(self, W, V, h, step, exponent):
        return rules.iss(W, V, h)


class Still(rules.ISS):
    def update(self, W, V, h, step, exponent):
        return W


@pytest.mark.parametrize("kind", [torchbss.FDICA, torchbss.AuxIVA])
def test_a_rule_in_torch_alone_runs_and_a_subclass_never_runs_as_its_parent(kind):
    X = spectra()
    assert_near(differentiated(kind(3, OwnSteering()), X), differentiated(kind(3, "iss"), X), 1e-8)
    assert_near(kind(3, Still())(X), kind(0, "iss")(X), 1e-12)


def test_a_subclass_of_a_model_never_runs_as_its_parent():
    class Cubic(torchbss.Laplace):
        def weights(self, power):
            return power

    X, same = spectra(), torchbss.GeneralisedGaussian(4.0)
    assert_near(torchbss.FDICA(2, "iss", Cubic())(X), torchbss.FDICA(2, "iss", same)(X), 1e-8)


class AcrossFrames(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.recurrent = nn.BatchNorm2d(2), nn.GRU(BINS, BINS // 2, batch_first=True, bidirectional=True)

    def forward(self, power):
        states = self.recurrent(self.norm((power + 1e-3).log()).flatten(0, 1).mT)[0]
        return states.mean(-1).sigmoid().view(*power.shape[:2], 1, -1)


def test_backward_leaves_a_networks_statistics_alone():
    layer = torchbss.AuxIVA(3, model=AcrossFrames()).double()
    Y, norm = layer(spectra()), layer.model.network.norm
    mean = norm.running_mean.clone()
    Y.abs().sum().backward()
    assert norm.num_batches_tracked == 3 and torch.equal(norm.running_mean, mean) and norm.weight.grad.any()


def test_a_network_that_looks_across_frames_sees_no_padding():
    layer, X, lengths = torchbss.AuxIVA(3, model=AcrossFrames()).double().eval(), spectra(3), [25, 40, 25]
    Y, gradient, _ = differentiated(layer, X, lengths)
    for item, length in enumerate(lengths):
        own = slice(item, item + 1), ..., slice(length)
        assert_near([Y[own], gradient[own]], differentiated(layer, X[own])[:2], 1e-8)


@pytest.mark.parametrize("method", [lambda: "auto", lambda: torchbss.AuxIVA(2, model=network())])
def test_an_exported_layer_loads_and_agrees(method):
    (x, other), file = waveforms(2, 4000, torch.float).split(1), io.BytesIO()
    layer = torchbss.Separator(RATE, method=method()).eval()
    torch.export.save(torch.export.export(layer, (x,)), file)
    assert_near(torch.export.load(io.BytesIO(file.getvalue())).module()(other), layer(other), 1e-6)


def test_an_exported_layer_has_the_layers_gradient_and_loads_in_another_process(tmp_path):
    x, layer = waveforms(1, 4000, torch.float), torchbss.Separator(RATE, method="auxiva", n_fft=64, n_iter=3)
    program = torch.export.export(layer, (x,))
    assert_near(differentiated(program.module(), x)[1], differentiated(layer, x)[1], 1e-3)
    torch.export.save(program, tmp_path / "layer.pt2")
    torch.save((x, layer(x)), tmp_path / "pair.pt")
    code = "import torch, torchbss.kernels.ops; x, y = torch.load('pair.pt')\n"
    code += "assert torch.equal(torch.export.load('layer.pt2').module()(x), y)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_is_refused_in_one_line():
    with pytest.raises(ValueError, match="cannot be exported to ONNX"):
        torch.onnx.export(nn.Sequential(torchbss.Separator(RATE)), (waveforms(),), io.BytesIO(), dynamo=False)
