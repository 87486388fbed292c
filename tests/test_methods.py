"""The separators of spectra, against peers, the papers' equations and known mixing matrices."""

import numpy as np
import pyroomacoustics as pra
import pytest
import torch
from mixtures import leakage, mixed_spectra

import torchbss
from torchbss.core import batches
from torchbss.parts.models import NONLINEARITIES


def relative(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("model", ["laplace", "gauss"])
def test_auxiva_agrees_with_pyroomacoustics(model):
    X, _ = mixed_spectra()
    ours = torchbss.AuxIVA(10, "ip", model, start="identity", scaling="minimal_distortion")(X)
    theirs = pra.bss.auxiva(X.numpy().T.copy(), n_iter=10, model=model).T
    assert relative(ours, torch.tensor(theirs)) < 2e-3


def test_overiva_agrees_with_pyroomacoustics():
    X, _ = mixed_spectra(3)
    ours = torchbss.AuxIVA(60, "ip", start="identity", n_sources=2, scaling="minimal_distortion")(X)
    theirs = pra.bss.auxiva(X.numpy().T.copy(), n_src=2, n_iter=60).T
    assert relative(ours, torch.tensor(theirs)) < 2e-2


def test_ilrma_agrees_with_pyroomacoustics():
    """With one component, any first factors lead to the same fit."""
    X, _ = mixed_spectra()
    np.random.seed(0)
    theirs = pra.bss.ilrma(X.numpy().T.copy(), n_iter=60, n_components=1).T
    ours = torchbss.ILRMA(60, 1, "ip", start="identity", scaling="minimal_distortion")(X)
    assert min(relative(order, torch.tensor(theirs)) for order in (ours, ours.flip(0))) < 1e-2


MODELS = {
    "laplace": lambda: torchbss.Laplace(),
    "laplace across bins": lambda: torchbss.Laplace(across_bins=True),
    "gauss across bins": lambda: torchbss.Gauss(across_bins=True),
    "generalised": lambda: torchbss.GeneralisedGaussian(0.8),
    "generalised across bins": lambda: torchbss.GeneralisedGaussian(1.5, across_bins=True),
    "nmf": lambda: torchbss.NMF(2),
    "student nmf": lambda: torchbss.NMF(2, degrees_of_freedom=4),
}


def never_rises(costs):
    return (costs.diff() <= 1e-5 * costs.abs().max()).all() and costs[-1] < costs[0]


@pytest.mark.parametrize("update", ["ip", "ip2", "iss"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("n_sources", [3, 1])
def test_the_cost_never_rises_and_the_sources_part(model, update, n_sources):
    X, mixing = mixed_spectra(3)
    found = torchbss.DemixingLoop(40, MODELS[model](), update, n_sources=n_sources).solve(X, history=True)
    assert never_rises(found.costs)
    assert leakage(found.filters, mixing) < (-20 if n_sources == 3 else -10)


@pytest.mark.parametrize("n_sources", [2, 3])
def test_the_cost_of_fastmnmf2_never_rises_and_its_outputs_sum_to_the_reference(n_sources):
    X, _ = mixed_spectra()
    found = torchbss.FastMNMF2(20, 2, n_sources=n_sources, reference=1).solve(X, history=True)
    assert never_rises(found.costs)
    assert len(found.sources) == n_sources and relative(found.sources.sum(0), X[1]) < 1e-6


@pytest.mark.parametrize("model", [torchbss.Laplace(), torchbss.GeneralisedGaussian(0.7), torchbss.Tanh()])
def test_weights_are_the_derivative_of_the_cost(model):
    power = torch.linspace(0.01, 9, 50, dtype=torch.double, requires_grad=True)
    (slope,) = torch.autograd.grad(model.cost(power, ()).sum(), power)
    assert torch.allclose(slope, model.weights(power))


SCORES = {
    "cubic": (lambda y: y.abs() ** 2 * y, 0.25),
    "sign": (lambda y: y / y.abs(), 1),
    "tanh": (lambda y: torch.tanh(10 * y.abs()) * y / y.abs(), 1),
}


@pytest.mark.parametrize("nonlinearity", NONLINEARITIES)
def test_ica_and_the_constraint_follow_equations_10_to_16(nonlinearity):
    x = mixed_spectra()[0][:, 0]
    x = x / x.abs().square().mean().sqrt()
    (score, exponent), constraint = SCORES[nonlinearity], torchbss.ScaledGradient(nonlinearity, 0.3)
    W = own = torch.eye(2, dtype=x.dtype)
    for _ in range(5):
        G = score(W @ x) @ (W @ x).mH / x.shape[1]
        d = G.abs().sum() / 2
        W = 1.3 * d**-exponent * W - 0.3 * d**-exponent / d * G @ W
        own = constraint(own, constraint.gradient(own @ x))
    history = torchbss.ICA(5, nonlinearity, step_size=0.3, start="identity").solve(x, history=True).history
    assert relative(own, W) < 1e-3 and relative(history[-1], W) < 1e-3


@pytest.mark.parametrize("gain", [1e-8, 1, 1e8])
@pytest.mark.parametrize("dtype", [torch.double, torch.cdouble])
def test_ica_finds_a_known_mixing_matrix_at_any_level(gain, dtype):
    torch.manual_seed(0)
    sources, mixing = torch.rand(4, 3, 3000, dtype=dtype), torch.randn(4, 3, 3, dtype=dtype)
    found = torchbss.ICA(nonlinearity="cubic").solve(gain * mixing @ (sources - sources.mean(-1, keepdim=True)))
    assert found.sources.dtype == dtype and leakage(found.filters, mixing) < -25


@pytest.mark.parametrize("scaling", ["projection_back", "minimal_distortion"])
@pytest.mark.parametrize("reference", [0, 1])
def test_outputs_are_the_sources_at_the_reference_microphone(scaling, reference):
    X, mixing = mixed_spectra(frames=3000)
    filters = torchbss.AuxIVA(30, model="gauss", scaling=scaling, reference=reference).solve(X).filters
    assert relative(filters @ mixing, torch.diag_embed(mixing[:, reference])) < 0.05


@pytest.mark.parametrize("start", ["whitening", "identity", "fdica", torch.eye(2, 3, dtype=torch.cdouble)[None]])
def test_every_start_works_with_spare_microphones(start):
    X, mixing = mixed_spectra(3)
    sources = torch.linalg.solve(mixing, X.transpose(0, 1))
    sources[:, 2] = 0.01 * torch.randn_like(sources[:, 2])
    found = torchbss.AuxIVA(30, n_sources=2, start=start).solve((mixing @ sources).transpose(0, 1))
    assert leakage(found.filters, mixing[..., :2]) < -20


def test_batch_axes_as_long_as_the_channels_and_bins_are_kept_apart():
    X = torch.stack([mixed_spectra(bins=2, seed=seed)[0] for seed in range(4)]).unflatten(0, (2, 2))
    separator = torchbss.ILRMA(5)
    assert relative(separator(X)[1, 0], separator(X[1, 0])) < 1e-9


@pytest.mark.parametrize("separator", [torchbss.AuxIVA(5, n_sources=2), torchbss.FastMNMF2(5, 2)])
def test_a_batch_taken_in_cached_pieces_gives_the_same(separator, monkeypatch):
    X = torch.stack([mixed_spectra(3, seed=seed)[0] for seed in range(3)])
    whole = separator(X, [400, 300, 200])
    monkeypatch.setattr(batches, "CACHE_BYTES", X[:2].nbytes)
    assert relative(separator(X, [400, 300, 200]), whole) < 1e-9


@pytest.mark.parametrize(
    "separator", [torchbss.FDICA(), torchbss.AuxIVA(), torchbss.ILRMA(), torchbss.FastMNMF2(20, 2)]
)
def test_one_source_on_noiseless_channels_and_an_empty_bin(separator):
    X = mixed_spectra(dtype=torch.cfloat)[0][:1] * torch.tensor([1, 0.7j])[:, None, None]
    X[:, 3] = 0
    Y = separator(X)
    assert relative(Y.sum(0), X[0]) < 1e-2 and Y.norm() < 2 * X[0].norm()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: torchbss.FDICA(update="newton"), "unknown update 'newton'"),
        (lambda: torchbss.AuxIVA(n_iter=-1), "n_iter"),
        (lambda: torchbss.ICA(nonlinearity="relu"), "unknown nonlinearity"),
        (lambda: torchbss.AuxIVA(n_sources=3)(mixed_spectra()[0]), "3 sources need as many channels"),
        (lambda: torchbss.AuxIVA()(torch.ones(2, 9, 40)), "complex"),
        (lambda: torchbss.AuxIVA()(mixed_spectra()[0], lengths=401), "lengths"),
        (lambda: torchbss.AuxIVA()(mixed_spectra()[0], start=torch.eye(3)[None]), "start must have shape"),
    ],
)
def test_bad_options_name_the_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
