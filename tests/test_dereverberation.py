import subprocess
import sys

import fast_bss_eval
import numpy as np
import pytest
import torch
from scipy.signal import fftconvolve, resample_poly

from torchbss import NMF, TISS, WPE, AuxIVA, Context, Estimate, Separator, separate, use_backend
from torchbss.data import demo_speech
from torchbss.experiments.rooms import simulate_responses
from torchbss.kernels import prediction as reference
from torchbss.kernels.ops import prediction_error, steer_from_past
from torchbss.parts.whitening import whiten
from torchbss.stft import istft, stft

RATE = 8000
MODULES = {
    "wpe": lambda **options: WPE(2, taps=2, delay=1, **options),
    "tiss": lambda **options: TISS(3, taps=2, delay=1, **options),
}
both = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)


def noise(*shape, dtype=torch.cfloat, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def room(n_sources, channels):
    """Six seconds in an echoing room, and each talker's first 25 ms of response at microphone 0."""
    speech = resample_poly(demo_speech(n_sources, 6), 1, 2, axis=-1)
    mics = np.array([3, 1.6, 1.3]) + np.outer(np.arange(channels), [0.08, 0, 0])
    places = np.array([[4.0, 2.9, 1.3], [2.0, 2.8, 1.3]])[:n_sources]
    responses = np.asarray(simulate_responses(np.array([6, 5, 2.8]), 0.5, mics, places, RATE))
    x = fftconvolve(responses, speech[:, None], axes=-1).sum(0)[:, : 6 * RATE]
    early = fftconvolve(responses[:, 0, : np.abs(responses[0, 0]).argmax() + 200], speech, axes=-1)[:, : 6 * RATE]
    return torch.tensor(x).float() + 3e-3 * x.std() * noise(*x.shape, dtype=torch.float), torch.tensor(early)


def dereverberate(x, rate, lengths=None):
    layer = Separator(rate, dereverberate=True, method=torch.nn.Identity())
    if lengths is None:  # the stage alone, which keeps any DC
        return layer.recipe["dereverberate"](Estimate(x, x), Context(rate, x.shape[1], 1, x.shape[2])).mixture
    layer.recipe["fit"] = MixtureAsSources()
    return layer(x, lengths)


class MixtureAsSources(torch.nn.Module):
    def forward(self, estimate, context):
        return estimate.replace(sources=estimate.mixture)


def sdr(y, early):
    return fast_bss_eval.sdr(early.double(), y.double()).mean().item()


def distance(a, b):
    return ((a - b).norm() / b.norm()).item()


@pytest.fixture(scope="module")
def two_talkers():
    return room(2, 2)


@pytest.mark.parametrize("seed", range(12))
def test_kernels_match_their_reference(seed):
    rng = np.random.default_rng(seed)
    bins, frames, taps, delay = rng.integers(1, [20, 200, 13, 5]).tolist()
    frames = min(frames, seed + 1) if seed < 3 else frames
    X = noise(2, 5 if seed % 2 else 2, bins, frames, seed=seed)
    weights = noise(2, X.shape[1], bins if seed % 3 else 1, frames, seed=seed + 1).abs()
    inputs, grad = (X.clone().requires_grad_(), weights[:, :1].clone().requires_grad_()), X.roll(1, 0)
    found = prediction_error(*inputs, taps, delay, 1e-2)
    wanted = reference.subtract_past(
        inputs[0], reference.regress_on_past(None, *inputs, taps, delay, 1e-2), inputs[0], delay
    )
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)
    for own, autograd in zip(*(torch.autograd.grad(Y, inputs, grad) for Y in (found, wanted)), strict=True):
        assert (own - autograd).norm() <= 1e-3 * autograd.norm() + 1e-4
    arguments = (noise(2, bins, X.shape[1], X.shape[1]), X.flip(0), X, weights, taps, delay)
    torch.testing.assert_close(steer_from_past(*arguments), reference.steer_from_past(*arguments), atol=1e-4, rtol=0)
    inputs = [value.clone().requires_grad_() for value in arguments[:4]]
    results = (steer(*inputs, taps, delay) for steer in (steer_from_past, reference.steer_from_past))
    for own, autograd in zip(*(torch.autograd.grad(Y, inputs, grad) for Y in results), strict=True):
        assert (own - autograd).norm() <= 1e-3 * autograd.norm() + 1e-3


def test_wpe_matches_nara_wpe(two_talkers):
    nara = pytest.importorskip("nara_wpe.wpe")
    X = stft(two_talkers[0].double(), 256)[..., :-4]
    # Our weights stop growing 60 dB under a bin's mean power, and nara_wpe's 100 dB under its peak.
    expected = torch.tensor(nara.wpe(X.transpose(0, 1).numpy(), taps=8, delay=3, iterations=2)).transpose(0, 1)
    assert distance(WPE(2, taps=8, delay=3, floor=0, loading=1e-12)(X), expected) < 0.02


def test_wpe_solves_large_systems_after_the_thread_count_was_set():
    script = """
import torch, torchbss
from torchbss.kernels import prediction as reference
torch.set_num_threads(2)
X = torch.randn(2, 3, 900, dtype=torch.cfloat)[[0, 0, 1]]
found = torchbss.WPE(taps=60)(X)
torch.set_num_threads(1)
reference.LARGEST_LU = 1000
torch.testing.assert_close(found, torchbss.WPE(taps=60)(X.cdouble()).cfloat(), atol=0.01, rtol=0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_wpe_matches_torchiva():
    torchiva = pytest.importorskip("torchiva")
    X = noise(2, 9, 300).cumsum(-1)
    expected = torchiva.WPE(n_iter=3, n_delay=2, n_taps=4, eps=1e-12)(X.cdouble())  # its delay counts the gap
    assert distance(WPE(3, taps=4, delay=3, floor=0, loading=1e-8)(X), expected) < 1e-2


def test_tiss_matches_torchiva(two_talkers):
    torchiva = pytest.importorskip("torchiva")
    X = whiten(stft(two_talkers[0], 512)[None]).signal[0]  # so that both start from the same filters
    expected = torchiva.T_ISS(n_iter=10, n_taps=3, n_delay=1, eps=1e-9)(X)
    assert distance(TISS(10, taps=3, delay=2)(X), expected) < 1e-2


@pytest.mark.parametrize("model", ["laplace", "gauss", NMF(2)], ids=["laplace", "gauss", "nmf"])
def test_tiss_beats_separation_alone(two_talkers, model):
    x, early = two_talkers
    X = stft(x, 1024)
    joint, alone = (sdr(istft(kind(model=model)(X), x.shape[-1]), early) for kind in (TISS, AuxIVA))
    assert joint > alone + 2


@pytest.mark.parametrize("first", ["live", "dead", "doubled"])
def test_tiss_with_a_spare_microphone(two_talkers, first):
    x, early = two_talkers
    x = {"live": room(2, 3)[0], "dead": torch.cat([0 * x[:1], x]), "doubled": x[[0, 0, 1]]}[first]
    alone = sdr(istft(TISS()(stft(two_talkers[0], 1024)), x.shape[-1]), early)
    assert sdr(istft(TISS(n_sources=2)(stft(x, 1024)), x.shape[-1]), early) > alone - 1


def test_dereverberation_helps_the_default_method(two_talkers):
    x, early = two_talkers
    assert sdr(separate(x, RATE, dereverberate=True), early) > sdr(separate(x, RATE), early) + 1.5


def test_digital_silence_spoils_nothing():
    x, early = room(1, 2)
    half, end = 3 * RATE, 5 * RATE // 2  # just after the gap there is no past to predict from
    unbroken = dereverberate(x[None], RATE)[0, :1, -end:]
    broken = dereverberate(torch.cat([x[:, :half], torch.zeros(2, 2 * RATE), x[:, half:]], -1)[None], RATE)[0, :1]
    assert not broken[:, half + RATE // 8 : half + RATE].any()
    assert sdr(broken[:, -end:], early[:, -end:]) > sdr(unbroken, early[:, -end:]) - 1
    assert sdr(unbroken, early[:, -end:]) > sdr(x[:1, -end:], early[:, -end:]) + 3


@pytest.mark.parametrize("samples", [1, 100, 2000, 8000])
def test_short_recordings_keep_their_talkers(samples):
    x = noise(1, 2, samples, dtype=torch.float)
    assert distance(dereverberate(x, RATE), x) < 0.5


def test_padding_does_not_change_the_taps(two_talkers):
    x, lengths = two_talkers[0], [6 * RATE, RATE, 10]
    batch = torch.stack([x * (torch.arange(x.shape[-1]) < length) for length in lengths])
    for y, length in zip(dereverberate(batch, RATE, torch.tensor(lengths)), lengths, strict=True):
        assert distance(y[:, :length], dereverberate(x[None, :, :length], RATE, [length])[0]) < 1e-3
        assert not y[:, length:].any()


@both
@pytest.mark.parametrize("model", ["gauss", "laplace", NMF(2)], ids=["gauss", "laplace", "nmf"])
def test_padding_batch_and_level_change_nothing(make, model):
    X, gains = noise(3, 2, 9, 80), torch.tensor([1e-8, 1, 1e8])[:, None, None, None]
    X[0, ..., 50:] = torch.nan
    Y = make(model=model)(X * gains, lengths=[50, 80, 61]) / gains
    for item, length in enumerate([50, 80, 61]):
        assert distance(Y[item, ..., :length], make(model=model)(X[item, ..., :length])) < 1e-3
        assert not Y[item, ..., length:].any()


@both
@pytest.mark.parametrize("fault", ["silent", "dead", "doubled", "empty bin", "constant", "one frame", "three frames"])
def test_bad_days_give_finite_outputs_and_gradients(make, fault):
    X = noise(2, 5, 40)
    X = {
        "silent": 0 * X,
        "dead": X * torch.tensor([0, 1])[:, None, None],
        "doubled": X[[0, 0]],
        "empty bin": X * (torch.arange(5) > 0)[:, None],
        "constant": 0 * X + 1,
        "one frame": X[..., :1],
        "three frames": X[..., :3],
    }[fault]
    assert type(make())(60, taps=2)(X).abs().max() <= 10 * X.abs().max()
    torch.view_as_real(make()(X.requires_grad_())).square().sum().backward()
    assert X.grad.isfinite().all()


@both
def test_gradient_matches_finite_differences(make):
    X = noise(2, 3, 30, dtype=torch.cdouble).requires_grad_()
    with use_backend("reference"):
        assert torch.autograd.gradcheck(make(), X, fast_mode=True, atol=1e-4)


@both
def test_a_network_trains_as_the_source_model(make):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Softplus())
    module, X = make(model=network), noise(2, 5, 40)
    optimiser, losses = torch.optim.Adam(module.parameters(), 1e-2), []
    for _ in range(5):
        optimiser.zero_grad()
        losses.append((module(X) - X).abs().square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("kind", [WPE, TISS])
def test_errors_name_the_cause(kind):
    with pytest.raises(ValueError, match="delay"):
        kind(delay=0)
    with pytest.raises(ValueError, match="complex"):
        kind()(torch.zeros(2, 5, 9))
    with pytest.raises(ValueError, match="lengths"):
        kind()(noise(2, 5, 9), lengths=10)


@pytest.mark.parametrize("gains", [(0, 0), (1, 0), (1e-20, 1e-20), (1e20, 1e20)])
def test_separate_dereverberates_at_any_level(gains):
    x = noise(2, RATE, dtype=torch.float) * torch.tensor(gains)[:, None]
    y = separate(x, RATE, method="auxiva", n_iter=2, dereverberate=True)
    assert 0.3 * x.abs().max() <= y.abs().max() <= 3 * x.abs().max()
