"""Beamformers, clustering and the full-rank model, against peers, known answers and autograd."""

import numpy as np
import pytest
import scipy.linalg
import torch
from layer_cases import assert_near, loss_of, prior, spectra
from mixtures import LINE, room

import torchbss
from torchbss import geometry
from torchbss.algorithms.beamformer import KINDS
from torchbss.parts.whitening import whiten
from torchbss.stft import frequencies, istft, stft

RATE = 16000
MODULES = {
    **{kind: lambda kind=kind: (torchbss.Beamformer(kind, taps=2), "masks") for kind in KINDS},
    "window": lambda: (torchbss.Beamformer(window=16), "masks"),
    "cacgmm": lambda: (torchbss.CACGMM(4), "masks"),
    "cacgmm_noise": lambda: (torchbss.CACGMM(4, noise=True, tied_bins=2), "masks"),
    "full_rank": lambda: (torchbss.FullRank(2, prior=prior(), block=16), "guide"),
}
every_module = pytest.mark.parametrize("name", MODULES)


def as_function(name):
    module, argument = MODULES[name]()

    def run(X, masks, lengths=None):
        if argument == "masks":
            return module.solve(X, lengths, masks=masks).sources
        return module.double().solve(X, lengths, guide=masks * X[:, :1], moving=torch.ones(len(X))).sources

    return run


def random_masks(X):
    return torch.rand(X.shape, dtype=X.real.dtype, generator=torch.Generator().manual_seed(4))


def ideal(scene, n_fft=1024):
    X, S = (stft(torch.tensor(signals).double(), n_fft) for signals in (scene.mixture, scene.references))
    return X, S.abs().square() / (S.abs().square().sum(0) + 1e-12)


def sdr(scene, Y):
    return scene.sdr(istft(Y.detach(), scene.mixture.shape[-1]))


def covariances(X, masks):
    return (torch.einsum("nft,ift,jft->nfij", weights.to(X), X, X.conj()) for weights in (masks, 1 - masks))


def test_mvdr_is_torchaudios():
    functional = pytest.importorskip("torchaudio.functional")
    X = spectra()[0]
    masks, steering = random_masks(X), torch.randn(X.shape[1], 2, 2, dtype=X.dtype)
    target, rest = covariances(X, masks)
    rtf = torch.linalg.solve(rest, target)
    values, vectors = torch.linalg.eig(rtf)
    rtf = (rest @ vectors.take_along_dim(values.real.argmax(-1)[..., None, None], -1))[..., 0]
    for found, weights in [
        (torchbss.Beamformer()(X, masks), functional.mvdr_weights_souden(target, rest, 0)),
        (torchbss.Beamformer("mvdr_rtf")(X, masks), functional.mvdr_weights_rtf(rtf, rest, 0)),
        (
            torchbss.Beamformer()(X, masks, steering=steering),
            functional.mvdr_weights_rtf(steering.movedim(-1, 0), rest, 0),
        ),
    ]:
        assert_near(found, functional.apply_beamforming(weights, X.expand(2, -1, -1, -1)), 5e-3)


def test_gev_reaches_scipys_largest_ratio_and_mwf_the_least_squares():
    X, masks = (part[:, 40:50] for part in ideal(room(mics=LINE)))
    target, rest = covariances(X, masks)
    w = torchbss.Beamformer("gev").solve(X, masks=masks).filters.transpose(0, 1)[..., None, :]
    largest = [scipy.linalg.eigvalsh(*pair)[-1] for pair in zip(target.flatten(0, 1), rest.flatten(0, 1), strict=True)]
    assert np.allclose((w @ target @ w.mH / (w @ rest @ w.mH)).real.flatten(), largest, rtol=0.02)
    best = torch.linalg.lstsq(X.permute(1, 2, 0), (masks * X[0]).permute(1, 2, 0)).solution
    assert_near(torchbss.Beamformer("mwf")(X, masks), (X.permute(1, 2, 0) @ best).permute(2, 0, 1), 1e-2)


def test_without_masks_a_steered_talker_passes_unchanged():
    hertz = frequencies(64, RATE, torch.ones(()))
    steering = geometry.steering_vectors(torch.tensor(LINE), torch.tensor([40.0]), hertz)
    X = steering[..., 0].T[..., None] * torch.randn(33, 20, dtype=torch.cfloat, generator=torch.manual_seed(0))
    assert_near(torchbss.Beamformer(reference=1)(X.cdouble(), steering=steering), X[1:2].cdouble(), 1e-3)


def test_wpd_removes_echo_that_mvdr_keeps():
    scene = room(mics=LINE, rt60=0.5)
    (X, masks), dry = ideal(scene), room(mics=LINE, rt60=0)
    assert sdr(dry, torchbss.Beamformer("wpd")(X, masks)) > sdr(dry, torchbss.Beamformer()(X, masks)) + 1.5


def test_a_window_follows_talkers_who_change_places():
    scenes = room(rt60=0.15), room((120, 50), rt60=0.15)
    X, masks = (torch.cat(parts, -1) for parts in zip(*map(ideal, scenes), strict=True))
    whole, sliding = (torchbss.Beamformer(window=window)(X, masks).chunk(2, -1)[0] for window in (None, 64))
    assert sdr(scenes[0], sliding) > sdr(scenes[0], whole) + 4


def test_clustering_is_ssspys_from_the_same_start():
    peer = pytest.importorskip("ssspy.bss.cacgmm").CACGMM(
        3, record_loss=False, permutation_alignment=False, rng=np.random.default_rng(0)
    )
    X = whiten(spectra(frames=200)).signal[0].numpy()
    peer(X, n_iter=2)
    start = torch.tensor(peer.posterior)
    first = next(covariances(torch.tensor(peer.unit_input), start))
    peer.mixing, peer.covariance = start.mean(-1).numpy(), first.numpy()
    for _ in range(4):
        peer.update_once()
    peer.update_posterior()
    assert_near(torchbss.CACGMM(5).solve(torch.tensor(X), masks=start).masks, torch.tensor(peer.posterior), 2e-3)


def test_activity_guides_the_clustering_and_names_the_outputs():
    sources = torch.randn(3, 9, 300, dtype=torch.cfloat, generator=torch.manual_seed(0))
    activity = (torch.arange(300) // 100 == torch.tensor([[2], [0], [1]])).float()
    X = torch.einsum("fmn,nft->mft", mixing := torch.randn(9, 2, 3, dtype=torch.cfloat), sources * activity[:, None])
    rough = torch.maximum(activity, activity.roll(30, -1))
    expected = mixing[:, 0].T[..., None] * sources * activity[:, None]
    assert_near(torchbss.CACGMM()(X, activity=rough), expected, 0.1)


@pytest.mark.parametrize("module", [torchbss.CACGMM(n_sources=3, noise=True), torchbss.FullRank(n_sources=3)])
def test_three_talkers_come_out_of_two_channels(module):
    scene = room((30, 90, 150), rt60=0.15)
    assert sdr(scene, module(stft(torch.tensor(scene.mixture), 2048))) > 2


def test_the_prior_orders_the_outputs_and_its_posterior_finds_them():
    scene = room((30, 90, 150), rt60=0.15, seconds=2)
    believed = torchbss.BeamformerPrior(LINE[:2], RATE, 1024, [140, 40, 95], spread=20, learn=["means", "azimuths"])
    found = torchbss.FullRank(prior=believed).solve(stft(torch.tensor(scene.mixture), 1024))
    score, _, order = scene.scores(istft(found.sources.detach(), 2 * RATE))
    assert score > 4 and order == [1, 2, 0]
    assert (believed.sectors[found.posterior.argmax(-1)] - torch.tensor([150, 30, 90])).abs().max() <= 20
    loss_of(found.sources[None]).backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in believed.parameters())


@every_module
def test_gradients_are_true(name):
    X = spectra(1, 24)
    inputs = X.requires_grad_(), random_masks(X).requires_grad_()
    assert torch.autograd.gradcheck(as_function(name), inputs, fast_mode=True, eps=1e-7, atol=1e-4)


@every_module
def test_padding_and_level_change_nothing(name):
    run, X = as_function(name), spectra(2, 50)
    masks, alone = random_masks(X), (slice(1), ..., slice(37))
    expected = run(X[alone], masks[alone])
    X[0, ..., 37:], masks[0, ..., 37:] = torch.nan, torch.nan
    found = run(1e-5 * X, masks, [37, 50]) * 1e5
    assert_near(found[alone], expected, 1e-5)
    assert not found[0, ..., 37:].any()


@every_module
def test_bad_items_and_masks_stay_finite(name):
    X = spectra(7, dtype=torch.cfloat)
    masks = random_masks(X)
    X[1], X[2, 0], X[3, 1], X[4, ..., :30], masks[5], masks[6] = 0, 0, X[3, 0], 0, 0, 1
    Y = as_function(name)(X.requires_grad_(), masks.requires_grad_())
    gradients = torch.autograd.grad(loss_of(Y), [X, masks])
    assert all(value.isfinite().all() for value in (Y, *gradients)) and Y[2].any()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda X: torchbss.Beamformer()(X), "needs masks or steering"),
        (lambda X: torchbss.Beamformer("lcmv"), "unknown kind"),
        (lambda X: torchbss.Beamformer()(X, X.abs().mT), "masks must be real"),
        (lambda X: torchbss.CACGMM()(X, activity=torch.ones(2, 7)), "activity of shape"),
        (lambda X: torchbss.FullRank(n_sources=3)(X, guide=X), "guide must hold 3"),
    ],
)
def test_bad_input_names_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(spectra())
