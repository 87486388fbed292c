"""The default ICA on signals that are not speech, against known mixing matrices and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

import torchbss
from torchbss import estimators


def peaky_and_flat(n, samples=10000, channels=None, seed=0):
    rng = np.random.default_rng(seed)
    sources = np.array([rng.laplace(size=samples) if k % 2 else rng.uniform(-1, 1, samples) for k in range(n)])
    return torch.tensor(sources / sources.std(1, keepdims=True)), torch.tensor(rng.normal(size=(channels or n, n)))


def leakage(filters, mixing):
    """In dB, of the worst output, once every source has an output of its own."""
    power = (torch.as_tensor(filters).to(mixing) @ mixing).abs().square()
    assert power.argmax(1).unique().numel() == len(power)
    return 10 * (power.sum(1) / power.amax(1) - 1).max().log10()


@pytest.mark.parametrize("n", [2, 8, 40])
def test_peaky_and_flat_sources_with_an_offset_come_out_as_cleanly_as_from_fastica(n):
    sources, mixing = peaky_and_flat(n)
    x = mixing @ sources + 100
    found, peer = torchbss.ICA().solve(x, history=True), FastICA(random_state=0).fit(x.T)
    assert leakage(found.filters, mixing) < max(leakage(peer.components_, mixing) + 1, -35)
    torch.testing.assert_close(found.sources.sum(0), x[0] - x[0].mean(), atol=1e-4, rtol=0)
    assert torch.equal(found.history[40], found.history[-1])


def test_256_channels_reduce_to_their_sources():
    sources, mixing = peaky_and_flat(6, channels=256)
    x = mixing @ sources + 0.1 * torch.randn(256, 10000, generator=torch.Generator().manual_seed(0))
    assert leakage(torchbss.ICA(n_sources=6).solve(x.float()).filters, mixing) < -25


@pytest.mark.parametrize("seed", range(10))
def test_rare_spikes_and_a_symmetric_mixture_are_no_trap(seed):
    rng = np.random.default_rng(seed)
    sources = rng.normal(size=(4, 10000)) * (1e-3 + (rng.random((4, 10000)) < 0.005))
    mixing = torch.eye(4).double() + 0.5
    assert leakage(torchbss.ICA().solve(mixing @ torch.tensor(sources)).filters, mixing) < -20


def test_complex_sources_need_not_be_circular():
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (6, 3000))
    peaky = torch.randn(3000, dtype=torch.cdouble, generator=torch.Generator().manual_seed(0)) ** 3
    sources = torch.vstack([torch.tensor(signs[:2] + 1j * signs[2:4]), torch.tensor(signs[4:]), peaky / peaky.std()])
    mixing = torch.randn(5, 5, dtype=torch.cdouble, generator=torch.Generator().manual_seed(1))
    assert leakage(torchbss.ICA().solve(mixing @ sources).filters, mixing) < -22


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dead_doubled_and_tiny_channels_leave_the_sources_and_zeros(dtype):
    sources, mixing = peaky_and_flat(3)
    mixing = torch.vstack([0 * mixing[0], mixing[0], 1e-12 * mixing[1], 1e9 * mixing[2], 0.3 * mixing[0]])
    x = (mixing @ sources + torch.tensor([0.1, 0, 0, 0, 0])[:, None]).to(dtype).requires_grad_()
    found = torchbss.ICA().solve(x)
    assert found.sources.dtype == dtype and leakage(found.filters[:3].detach(), mixing) < -25
    assert not found.sources[3:].any() and torch.autograd.grad(found.sources.abs().sum(), x)[0].isfinite().all()


def test_each_item_of_a_padded_batch_is_as_it_is_alone():
    sources, mixing = peaky_and_flat(2, 3000)
    x = torch.stack([mixing @ sources, mixing.T @ sources, 0 * sources])
    x[1, :, 2000:] = torch.nan
    for ica in (torchbss.ICA(), torchbss.ICA(5, "cubic", centre=True)):
        y = ica(x + 3, lengths=[3000, 2000, 3000])
        torch.testing.assert_close(y[1, :, :2000], ica(x[1, :, :2000]), atol=1e-3, rtol=0)
        assert not y[1, :, 2000:].any() and not y[2].any()


@pytest.mark.parametrize(("channels", "is_white"), [(3, False), (3, True), (5, False)])
def test_the_gradient_is_that_of_finite_differences(channels, is_white):
    generator = torch.Generator().manual_seed(0)
    sources, mixing = peaky_and_flat(3, 2000, channels)
    x = mixing @ sources + 0.1 * torch.randn(channels, 2000, generator=generator)
    if is_white:
        x = torch.linalg.qr((x - x.mean(1, keepdim=True)).T).Q.T * 2000**0.5
    direction, probe = torch.randn(2, channels, 2000, generator=generator).double()

    def loss(signal):
        return (torchbss.ICA(tolerance=1e-4, n_sources=3)(signal).pow(3) * probe[0]).sum()

    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    with torch.no_grad():
        expected = (loss(x + 1e-3 * direction) - loss(x - 1e-3 * direction)) / 2e-3
    assert (gradient * direction).sum().item() == pytest.approx(expected.item(), rel=0.01)


def test_the_papers_algorithm_takes_more_channels_than_the_kernels():
    generator = torch.Generator().manual_seed(0)
    sources, mixing = torch.rand(18, 8000, generator=generator) - 0.5, torch.randn(18, 18, generator=generator)
    assert leakage(torchbss.ICA(300, "cubic", step_size=0.5).solve(mixing @ sources).filters, mixing) < -15


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(500, 3), {}, "are the axes"),
        (torch.tensor([[1.0, 2, 3], [1, torch.nan, 3]]), {}, "NaN or infinite value in channel 1"),
        (torch.ones(2, 9), {"n_sources": 3}, "from 1 to 2"),
        (torch.ones(2, 9), {"tolerance": -1}, "tolerance"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises(ValueError, match=message):
        torchbss.ICA(**options)(x)


@pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::sklearn.exceptions.SkipTestWarning"
)
def test_the_estimator_passes_scikit_learns_checks():
    assert {result["status"] for result in check_estimator(estimators.ICA())} <= {"passed", "skipped"}


def test_the_estimator_gives_sources_of_unit_variance_and_the_data_back():
    sources, mixing = peaky_and_flat(3, channels=5)
    X = (mixing @ sources + 7).T.numpy()
    S = (ica := estimators.ICA()).fit_transform(X)
    assert leakage(ica.components_, mixing) < -25 and ica.n_iter_ < 20
    np.testing.assert_allclose(np.cov(S.T), np.eye(3), atol=1e-3)
    np.testing.assert_allclose(ica.inverse_transform(S), X, atol=1e-6)
    with pytest.warns(ConvergenceWarning):
        estimators.ICA(max_iter=1).fit(X)
