"""Each Numba kernel against the torch reference, on sizes that fill no vector, tile or task."""

import subprocess
import sys

import kernel_cases
import pytest
import torch

import torchbss
from torchbss.kernels import beamforming, cpu, ops, reference, rules
from torchbss.kernels.cpu import threads

BATCH, BINS, FRAMES = 2, 139, 391


@pytest.fixture(params=[(2, torch.cfloat), (3, torch.cdouble)], ids=["2-single", "3-double"])
def data(request):
    channels, dtype = request.param
    torch.manual_seed(0)
    X = torch.randn(BATCH, channels, BINS, FRAMES, dtype=dtype) * torch.rand(BATCH, channels, BINS, FRAMES)
    W = torch.eye(channels) + 0.3 * torch.randn(BATCH, BINS, channels, channels, dtype=dtype)
    return X, W, torch.rand(X.shape, dtype=dtype.to_real())


def agree(name, *inputs):
    kernel = getattr(cpu, name, None) or cpu.generated(kernel_cases.SPECIFICATIONS[name])
    for found, wanted in kernel_cases.pairs(kernel(*inputs), name, inputs):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype == torch.long:
            assert torch.equal(found, wanted), name
        else:
            assert (found - wanted).norm() <= 300 * torch.finfo(wanted.dtype).eps * wanted.norm(), name


def counts(X):
    frames = torch.tensor([FRAMES, FRAMES - 40.0], dtype=X.dtype.to_real())
    return frames, torch.tensor([0.2, 0.4]).to(frames)


def gaussians(X, sectors=5):
    channels = X.shape[1]
    roots = torch.randn(1, channels, sectors, BINS, channels + 1, channels, dtype=X.dtype)
    return torch.cat([roots.mH @ roots, roots[..., :1, :]], -2).movedim(3, -1).contiguous()


@pytest.mark.parametrize("pooled", [False, True])
def test_passes(data, pooled):
    X, W, weights = data
    weights = weights[:, :, :1] if pooled else weights
    V = reference.covariance(X, weights)
    agree("power", W, X, pooled)
    agree("covariance", X, weights)
    agree("quadratic", V, X, pooled)
    agree("weighted_demix", V, weights, X)


def test_views_and_fewer_rows(data):
    X, W, _ = data
    agree("demix", W.mH[:, :, :1], X.conj()[..., ::2])
    agree("correlate", X[:, :1, :, :3], X[..., :3])


def test_inverse_pivots(data):
    W = data[1].clone()
    W[..., 0, 0] = 0
    agree("inverse", W)


@pytest.mark.parametrize("rule", rules.RULES)
def test_update(data, rule):
    X, W, weights = data
    frames, steps = counts(X)
    louder = torch.rand(BATCH, X.shape[1], 1, FRAMES).to(weights) ** 4  # distinct, so IP2's eigenvectors are too
    weights = weights / (X.abs().square() + louder)
    agree("update", X, W, weights, frames, None, steps, "", rule, 0.25, 1)
    if rule != "ip2":
        prior = 0.1 * gaussians(X, 1)[:, :, 0].movedim(-1, 1).expand(BATCH, -1, -1, -1, -1)
        agree("update", X, W, weights, frames, prior, steps, "", rule, 1.0, 1)


@pytest.mark.parametrize("contrast", reference.CONTRASTS)
def test_many_iterations_in_one_call(data, contrast):
    X, W, _ = data
    frames, steps = counts(X)
    agree("update", X, W, None, frames, None, steps, contrast, "scaled_ng", 0.25, 3)


@pytest.mark.parametrize("rule", ["scaled_ng", "ip2"])
def test_a_real_mixture_in_one_bin(data, rule):
    X, W, _ = data
    frames, steps = counts(X)
    agree("update", X[:, :, :1].real + 0j, W[:, :1].real + 0j, None, frames, None, steps, "cubic", rule, 0.25, 2)


def test_steering_backward(data):
    X, W, weights = data
    for h in (None, torch.randn_like(W)):
        agree("steer_backward", W, reference.covariance(X, weights), h, torch.randn_like(W))


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("tail", [0.0, 0.3])
def test_nmf(data, mixed, tail):
    P = data[2]
    sources = P.shape[1] + mixed
    factors = [torch.rand(BATCH, sources, *shape, dtype=P.dtype) for shape in ((BINS, 2), (2, FRAMES), P.shape[1:2])]
    for wanted in ("weights", "basis", "activations", "gains")[: 3 + mixed]:
        agree("nmf", P, *factors[:2], factors[2] if mixed else None, tail, wanted)


def test_prior(data):
    X, W, _ = data
    tables, (frames, steps), channels = 0.1 * gaussians(X), counts(X), X.shape[1]
    agree("prior_scores", W, W.flip(1), tables)
    agree("prior_terms", W, W.flip(1), tables, torch.rand(BATCH, channels, 5).to(frames))
    members = torch.eye(channels * 5).unflatten(0, (channels, 5)).to(frames)
    prior = (W.flip(1), tables, torch.randn(1, channels, 5).to(frames), members)
    agree("map_update", X, W, *prior, frames, steps, "laplace", "scaled_ng", 1.0, 2)


@pytest.mark.parametrize("openmp", [True, False])
def test_the_thread_count_changes_no_bit(monkeypatch, openmp):
    torch.manual_seed(0)
    X, W = torch.randn(2, 2, BINS, FRAMES, dtype=torch.cfloat), torch.randn(2, BINS, 2, 2, dtype=torch.cfloat)
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", None)
    results = []
    for count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        results.append(cpu.power(W, X, True))
    assert torch.equal(*results)


def test_a_requested_back_end_loads_or_raises():
    with pytest.raises(ValueError, match="unknown back end"), torchbss.use_backend("fortran"):
        pass
    script = """
import sys, pytest, torch, torchbss
sys.modules["numba"] = sys.modules["torchaudio"] = None
with pytest.warns(UserWarning, match="numba"):
    assert torchbss.separate(torch.randn(2, 3000), 8000).isfinite().all()
with pytest.raises(ImportError), torchbss.use_backend("numba"):
    pass
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_kernels_compile_once_and_say_so(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    script = "import torch; from torchbss.kernels import ops; ops.demix(*[torch.ones(1, 2, 2, 2) + 0j] * 2)"
    said = [subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr for _ in range(2)]
    assert [text.count(b"compiling") for text in said] == [1, 0]


@pytest.mark.parametrize("shared_activity", [False, True])
def test_spatial_mixtures(data, shared_activity):
    X, W, weights = data
    X[0, :, :, 5] = 0
    weights = torch.cat([weights, weights[:, :1].flip(-1)], 1) ** 4
    R, X, variances = reference.covariance(X, weights) / FRAMES, X.mT, weights.mT + 0.1
    agree("cluster", X, R, weights.sum(-1).mT, variances[..., :1] if shared_activity else variances, 2)
    agree("gaussian_statistics", X, R, variances, FRAMES)
    agree("gaussian_filter", X, R, variances, W, FRAMES)
    agree("covariance_and_total", X.mT, weights)
    agree("souden", beamforming.covariance_and_total(X.mT, weights), weights[:, : X.shape[1], 0, 0])
    agree("covariance_step", R, R.flip(1), R.flip(2), 1e-5)


def test_levels_frames_paths_and_blocks(data):
    channels, dtype = data[0].shape[1], data[0].dtype
    for calls in (
        kernel_cases.on_levels(channels, BINS, 45, dtype),
        kernel_cases.on_levels(1, 1, 9, dtype),
        kernel_cases.on_frames(dtype.to_real()),
        kernel_cases.on_paths(21, dtype.to_real()),
        kernel_cases.on_mixtures(channels, 3, 21, 45, dtype),
    ):
        for call in calls:
            agree(*call)


@pytest.mark.parametrize(("channels", "dtype"), [(2, torch.cfloat), (3, torch.cdouble), (7, torch.cfloat)])
def test_pooled_updates_in_one_call(channels, dtype):
    torch.manual_seed(0)
    X = torch.randn(BATCH, channels, BINS, FRAMES, dtype=dtype) * torch.rand(BATCH, channels, 1, FRAMES)
    W = torch.eye(channels) + 0.1 * torch.randn(BATCH, BINS, channels, channels, dtype=dtype)
    agree("pooled_update", X, W, *counts(X), BINS - 70, "laplace", "iss", 1.0, 3)


@pytest.mark.parametrize("tail", [0.0, 0.3])
def test_factored_updates_in_one_call(data, tail):
    X, W, weights = data
    is_mixed = X.shape[1] == 3
    sources, mask = X.shape[1] + is_mixed, (torch.arange(FRAMES) < counts(X)[0].view(-1, 1, 1, 1)).to(weights)
    basis, activations, gains = (
        torch.rand(BATCH, sources, *own).to(mask) for own in ((BINS, 2), (2, FRAMES), X.shape[1:2])
    )
    factors = basis, activations * mask, gains if is_mixed else None
    agree("factored_update", X * mask, W, *factors, mask, *counts(X), tail, "iss", 0.0, 3)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("tail", [0.0, 0.3])
def test_the_gradients_of_an_nmf_are_autograds(mixed, tail):
    torch.manual_seed(0)
    shapes = [(2, 2, 11, 13), (2, 2 + mixed, 11, 2), (2, 2 + mixed, 2, 13), (2, 3, 2)][: 3 + mixed]
    leaves = [(0.1 + torch.rand(shape, dtype=torch.double)).requires_grad_() for shape in shapes]
    for wanted in ("weights", "basis", "activations", "gains")[: 3 + mixed]:
        found, expected = (nmf(*(*leaves, None)[:4], tail, wanted) for nmf in (ops.nmf, reference.nmf))
        grad = torch.randn_like(expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(own, leaves, grad, materialize_grads=True) for own in (found, expected))
        )
