"""Small separators and mixtures for the tests of training through the layer. Two channels spare kernel builds."""

import pytest
import torch
from torch import nn

import torchbss
from torchbss.pipeline.recipes import METHODS

RATE, N_FFT, BINS = 8000, 16, 9
MICS, AZIMUTHS = [[-0.02, 0.0], [0.02, 0.0]], [50.0, 120.0]
LEARNABLE = ("means", "covariances", "weights", "azimuths", "mic_positions")


def prior(n_fft=N_FFT, **options):
    return torchbss.BeamformerPrior(MICS, RATE, n_fft, AZIMUTHS, **options)


def network():
    torch.manual_seed(0)
    return torchbss.BandNetwork(n_bands=4, width=3)


class Framewise(nn.Module):
    """A user's own source model, which knows nothing of torchbss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(BINS, BINS)

    def forward(self, power):
        return torch.sigmoid(self.linear((power + 1e-3).log().mT)).mT


SPECTRAL = {
    "fdica": torchbss.FDICA,
    "auxiva": torchbss.AuxIVA,
    "auxiva_ip": lambda n_iter, **options: torchbss.AuxIVA(n_iter, "ip", "gauss", **options),
    "auxiva_ip2": lambda n_iter, **options: torchbss.AuxIVA(n_iter, "ip2", **options),
    "ilrma": torchbss.ILRMA,
    "fastmnmf2": lambda n_iter, **options: torchbss.FastMNMF2(n_iter, 2, **options),
    "map_ica": lambda n_iter, **options: torchbss.MAPICA(prior(learn=LEARNABLE), n_iter, **options),
    "network": lambda n_iter, **options: torchbss.AuxIVA(n_iter, model=network(), **options),
    "own_network": lambda n_iter, **options: torchbss.AuxIVA(n_iter, model=Framewise(), **options),
}
SHORT_FILTERS = {
    "time_domain_ng": {"taps": 9, "whitening_order": 4},
    "st_fastica": {"taps": 9, "whitening_order": 4},
}
every_spectral = pytest.mark.parametrize("name", SPECTRAL)
# These are the stages of "auto" or "mvdr", around modules that have tests of their own.
RECIPES = [name for name in METHODS if name not in ("blind", "cacgmm", "full_rank", "mvdr_rtf", "gev", "mwf", "wpd")]
every_layer = pytest.mark.parametrize("name", [*SPECTRAL, *(f"Separator-{name}" for name in RECIPES), "dereverberate"])


def separator(name, n_iter=3):
    if name == "dereverberate":
        return torchbss.Separator(RATE, 2, "auxiva", n_fft=64, n_iter=n_iter, dereverberate=True)
    geometry = {"mic_positions": MICS, "azimuths": AZIMUTHS} if name.startswith("map_ica") else {}
    return torchbss.Separator(RATE, 2, name, n_fft=64, n_iter=n_iter, **geometry, **SHORT_FILTERS.get(name, {}))


def spectra(batch=2, frames=40, dtype=torch.cdouble, bins=BINS):
    """Sources whose loudness changes from frame to frame, mixed anew in each bin."""
    torch.manual_seed(1)
    sources = torch.randn(batch, 2, bins, frames, dtype=dtype) * torch.rand(batch, 2, 1, frames) ** 2
    return torch.einsum("bfmn,bnft->bmft", torch.randn(batch, bins, 2, 2, dtype=dtype), sources)


def waveforms(batch=2, samples=2000, dtype=torch.double):
    torch.manual_seed(1)
    envelopes = (torch.rand(batch, 2, samples // 100 + 1) ** 2).repeat_interleave(100, -1)[..., :samples]
    sources = torch.randn(batch, 2, samples, dtype=dtype) * envelopes
    return sources + 0.6 * sources.flip(1).roll(1, -1)


def case(name, batch=2, double=False, n_iter=3):
    """A layer of `every_layer`, and an input for it."""
    if name in SPECTRAL:
        layer, x = SPECTRAL[name](n_iter), spectra(batch, dtype=torch.cdouble if double else torch.cfloat)
    else:
        layer = separator(name.removeprefix("Separator-"), n_iter)
        x = waveforms(batch, dtype=torch.double if double else torch.float)
    return layer.double() if double else layer, x


def loss_of(y):
    """Depends on every output's level, phase and order. It is a sum over items, and zeros add nothing to it."""
    y = torch.stack([y.real, y.imag], -2) if y.is_complex() else y
    return ((y[:, 0].square() + 0.3 * y[:, 1].square() + 0.1 * y[:, 0]) * torch.arange(y.shape[-1]).cos().exp()).sum()


def differentiated(layer, x, *arguments, **inputs):
    """The output, the input's gradient, and the parameters' gradients."""
    x = x.detach().clone().requires_grad_()
    y = layer(x, *arguments, **inputs)
    gradients = torch.autograd.grad(loss_of(y), [x, *layer.parameters()])
    return y.detach(), gradients[0], list(gradients[1:])


def assert_near(found, expected, tolerance):
    """In norm, relative to what is expected. NaN fails."""
    if isinstance(found, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_near(*pair, tolerance)
        return
    error, size = (found - expected).norm().item(), expected.norm().item()
    assert error <= tolerance * size + 1e-10, f"off by {error:.2g} in {size:.2g}"
