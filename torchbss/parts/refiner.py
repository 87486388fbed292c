"""The trained network of the recipe ``auto``. It sees one output at a time, and no microphone, so any array serves."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from torchbss.core.options import whole_number
from torchbss.parts import weights
from torchbss.parts.presence import BINS, FLOOR, SpeechPresence

REGIONS = ((128, 4), (128, 8), (256, 16))  # bins, and how many of them make a band: harmonics matter most at the bottom
BANDS = sum(bins // size for bins, size in REGIONS)
VIEWS, FEATURES, SUMMARY = 4, 8, 8


class Verdict(NamedTuple):
    """What the network makes of each output."""

    weights: Tensor  # (B, view, F, T): of the views, whose weighted sum is the better output
    speech: Tensor  # (B, T): the log odds of the share of the output's power that is speech


def views(own: Tensor, everyone: Tensor, reference: Tensor, linear: Tensor) -> Tensor:
    """An output, the other outputs, what all leave of the reference, and what masks took from the linear estimate.

    The arguments are ``(B, ...)``, and the result is ``(B, view, ...)``.
    """
    return torch.stack([own, everyone - own, reference - everyone, linear - own], 1)


class _Block(nn.Module):
    """Mixes along time within each band, and then among neighbouring bands."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.time = nn.Conv2d(width, width, (1, 3), padding=(0, dilation), dilation=(1, dilation))
        self.bands = nn.Conv2d(width, width, (3, 1), padding=(1, 0))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return x + self.bands(silu(self.time(_masked(x, mask))))


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Padding then looks like the zeros that a convolution puts past the end."""
    return x if mask is None else x * mask


class Refiner(nn.Module):
    """A U-Net over bands and frames that reweights four views of one output at each point of the spectrum.

        y = 2 sigmoid(a) (s + b others + c rest + d (linear - s))

    The linear estimate is the multichannel filter nearest to ``s``, as between the two networks of Wang, Cornell, Choi,
    Lee, Kim and Watanabe, "TF-GridNet", 2023. Untrained, it changes nothing. It hears 0.8 s to each side of a frame.

    >>> spectra = torch.randn(3, 4, 513, 20, dtype=torch.complex64)
    >>> weights = Refiner()(spectra).weights
    >>> torch.equal((weights * spectra).sum(1), spectra[:, 0])
    True
    """

    def __init__(self, width: int = 48, depth: int = 4) -> None:
        super().__init__()
        self.arguments = {"width": whole_number("width", width, 3), "depth": whole_number("depth", depth, 2, 8)}
        inner, whole = width * 4 // 3, SUMMARY * BANDS // 2
        self.embed = nn.ModuleList(nn.Conv2d(FEATURES, width, (size, 1), (size, 1)) for _, size in REGIONS)
        self.place = nn.Parameter(torch.zeros(width, BANDS, 1))
        self.encode = nn.Conv2d(width, width, (1, 3), padding=(0, 1))
        self.down, self.up = nn.Conv2d(width, inner, 2, 2), nn.ConvTranspose2d(inner, width, 2, 2)
        self.blocks = nn.ModuleList(_Block(inner, 2**level) for level in range(depth))
        self.gather, self.scatter = nn.Conv2d(inner, SUMMARY, 1), nn.Conv2d(SUMMARY, inner, 1)
        self.across = nn.ModuleList(nn.Conv1d(whole, whole, 3, padding=step, dilation=step) for step in (1, 6))
        self.decode = nn.Conv2d(width, width, (3, 1), padding=(1, 0))
        self.emit = nn.ModuleList(nn.ConvTranspose2d(width, VIEWS, (size, 1), (size, 1)) for _, size in REGIONS)
        self.judge = nn.Conv1d(whole + inner, 1, 1)
        self.presence = SpeechPresence()
        for parameter in self.emit.parameters():
            nn.init.zeros_(parameter)

    @staticmethod
    def load(path: str | Path | None = None, trainable: bool = True) -> "Refiner":
        """The shipped network, or that in a ``model.safetensors`` or ``checkpoint.pt`` of ``torchbss train``."""
        path = weights.SHIPPED / "refiner.safetensors" if path is None else path
        return (weights.load if trainable else weights.frozen)(path, Refiner, "refiner")

    def forward(self, spectra: Tensor, mask: Tensor | None = None) -> Verdict:
        """From the :func:`views`' spectra ``(B, view, F, T)``, scaled as ``FLOOR`` says, and a mask ``(B, 1, 1, T)``.

        Bins above 8 kHz keep the first view as it is.
        """
        bins, frames = spectra.shape[2:]
        x = _features(pad(spectra, (0, frames % 2, 0, BINS - bins))).to(self.place.dtype)
        halved = None if mask is None else mask[..., ::2].to(x)  # an odd count of frames gets a silent one more
        mask = None if halved is None else halved.repeat_interleave(2, -1)
        parts = zip(self.embed, x.split([bins for bins, _ in REGIONS], 2), strict=True)
        x = torch.cat([embed(part).movedim(1, -1) for embed, part in parts], 1).movedim(-1, 1)  # channels last
        x = _masked(silu(x + self.place), mask)
        x = x + silu(self.encode(x))
        inner = self.down(_masked(x, mask))
        for block in self.blocks[:2]:
            inner = block(inner, halved)
        whole = self.gather(inner).flatten(1, 2)
        for layer in self.across:
            whole = whole + silu(layer(whole if halved is None else whole * halved[:, 0]))
        inner = inner + self.scatter(whole.unflatten(1, (SUMMARY, -1)))
        for block in self.blocks[2:]:
            inner = block(inner, halved)
        inner = silu(inner)
        x = x + self.up(inner)
        x = x + silu(self.decode(x))
        parts = x.movedim(1, -1).split([bins // size for bins, size in REGIONS], 1)  # keeps the gradient's layout
        out = torch.cat([_to_bins(emit, part) for emit, part in zip(self.emit, parts, strict=True)], 2)
        out = pad(out, (0, frames - out.shape[3], 0, bins - BINS)).to(spectra.dtype.to_real())
        gain = 2 * out[:, :1].sigmoid()
        odds = self.judge(torch.cat([whole, inner.movedim(1, -1).mean(1).mT], 1))[:, 0].to(out)
        return Verdict(torch.cat([gain, gain * out[:, 1:]], 1), odds.repeat_interleave(2, -1)[:, :frames])


def _to_bins(layer: Any, bands: Tensor) -> Tensor:
    """A transposed convolution of ``(B, band, T, C)`` whose stride is its size. A product needs no set-up."""
    bins = (layer.weight.flatten(1).T @ bands.mT).unflatten(2, (VIEWS, -1))
    return (bins.transpose(1, 2) + layer.bias[:, None, None, None]).flatten(2, 3)


def _features(spectra: Tensor) -> Tensor:
    """Each view's log power, and its phase against the first, ``(B, feature, F, T)``."""
    real, imag = (part.contiguous() for part in (spectra.real, spectra.imag))
    power = torch.addcmul(real * real, imag, imag) + FLOOR
    scale = power.rsqrt()
    scale = scale[:, :1] * scale[:, 1:]
    cosines = torch.addcmul(real[:, :1] * real[:, 1:], imag[:, :1], imag[:, 1:]) * scale
    sine = (real[:, :1] * imag[:, 1:2] - imag[:, :1] * real[:, 1:2]) * scale[:, :1]
    return torch.cat([power.log() * 0.3 + 3.6, cosines, sine], 1)
