"""A small network that improves a live separator's outputs, one frame at a time and without looking ahead."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from torchbss.core.options import whole_number
from torchbss.kernels import ops
from torchbss.kernels.floors import nonzero
from torchbss.parts import weights

REGIONS = ((256, 1), (256, 4), (512, 8))  # bins, and how many of them make a point: harmonics matter most at the bottom
SIZES = [size for bins, size in REGIONS for _ in range(bins // size)]  # of each point
BINS, POINTS = sum(SIZES), len(SIZES)
BAND = 16  # points
VIEWS, SUMMARY = 3, 8
PAIRS = ((0, 1, 2, 0, 0, 1), (0, 1, 2, 1, 2, 2))  # of views: their powers, and then their products
FLOOR = 1e-5  # of a frame's mean power


class Memory(NamedTuple):
    """B counts outputs."""

    level: Tensor  # (B, 1, 1): the last frame's mean power
    bands: Tensor  # (1, B * band, width)
    whole: Tensor  # (1, B, 2 * width)


def views(Y: Tensor, reference: Tensor) -> Tensor:
    """Each output, the others, and what all leave of the ``reference``: ``(..., source, view, F)``."""
    everyone = Y.sum(-2, keepdim=True)
    return torch.stack([Y, everyone - Y, (reference - everyone).expand_as(Y)], -2)


def products(first: Tensor, second: Tensor) -> Tensor:
    """``Re(first conj(second))`` of spectra ``(..., F)``, as each point's mean."""
    values = (first * second.conj()).real
    parts = pad(values, (0, BINS - values.shape[-1])).split_with_sizes([bins for bins, _ in REGIONS], -1)
    pooled = [part.unflatten(-1, (-1, size)).mean(-1) for part, (_, size) in zip(parts[1:], REGIONS[1:], strict=True)]
    return torch.cat([parts[0], *pooled], -1)


def pair_products(seen: Tensor) -> Tensor:
    """Of each pair of the :func:`views`, ``(..., pair, point)``: all that the network is shown."""
    return products(seen[..., PAIRS[0], :], seen[..., PAIRS[1], :])


class CausalRefiner(nn.Module):
    """A ``model`` for :class:`~torchbss.OnlineSeparator`, on its default frame. It sees no array, so any serves.

        y = 2 sigmoid(a) (s + b others + c rest)

    One recurrent layer follows each band and another the whole spectrum, as in Hao, Su, Horaud and Li, "FullSubNet",
    2021. Untrained, it changes nothing, and bins above 8 kHz take the weights just under. ``reference`` must be the
    separator's.

    >>> Y, X = torch.randn(1, 2, 1025, dtype=torch.cfloat), torch.randn(1, 4, 1025, dtype=torch.cfloat)
    >>> refined, memory = CausalRefiner()(Y, X, None)
    >>> torch.equal(refined, Y)
    True
    """

    def __init__(self, width: int = 48, reference: int = 0) -> None:
        super().__init__()
        self.arguments, self.reference = {"width": whole_number("width", width, 1)}, reference
        bands = POINTS // BAND
        self.embed, self.place = nn.Linear(len(PAIRS[0]) * BAND, width), nn.Parameter(torch.zeros(bands, width))
        self.across = nn.Parameter(torch.zeros(bands, bands))
        self.follow_bands = nn.GRU(width, width)
        self.gather, self.scatter = nn.Linear(width, SUMMARY), nn.Linear(2 * width, bands * SUMMARY)
        self.follow_whole = nn.GRU(bands * SUMMARY + 1, 2 * width)
        self.decode, self.emit = nn.Linear(2 * width + SUMMARY, width), nn.Linear(width, VIEWS * BAND)
        for parameter in self.emit.parameters():
            nn.init.zeros_(parameter)
        self.shares = nn.Buffer(torch.tensor(SIZES) / BINS, persistent=False)
        self.points = nn.Buffer(torch.repeat_interleave(torch.tensor(SIZES)), persistent=False)

    @staticmethod
    def load(path: str | Path | None = None, trainable: bool = True) -> "CausalRefiner":
        """The shipped network, or that in a ``model.safetensors`` or ``checkpoint.pt`` of ``torchbss train``."""
        path = weights.SHIPPED / "causal_refiner.safetensors" if path is None else path
        return (weights.load if trainable else weights.frozen)(path, CausalRefiner, "causal_refiner")

    def forward(self, Y: Tensor, X: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        """One frame of the outputs ``(B, source, F)`` and the microphones ``(B, channel, F)``."""
        seen = views(Y, X.take_along_dim(ops.unit_frame(X, self.reference)[-1].view(-1, 1, 1), 1)).flatten(0, 1)
        found, memory = self.weights(pair_products(seen)[None], memory)
        points = pad(self.points, (0, Y.shape[-1] - BINS), value=POINTS - 1)
        return (seen * found[0].index_select(-1, points)).sum(1).view(Y.shape), memory

    def weights(self, pairs: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        """The views' weights ``(T, B, view, point)``, from their :func:`pair_products`, of that layout."""
        frames, count = pairs.shape[:2]
        level = (pairs[:, :, :VIEWS] @ self.shares.to(pairs)).sum(2, keepdim=True)[..., None]
        before, bands, whole = memory or (level[0], None, None)
        rise = level / nonzero(level + torch.cat([before[None], level[:-1]]))
        x = _features(pairs / nonzero(level)).to(self.place.dtype).unflatten(-1, (-1, BAND)).transpose(2, 3)
        x = silu(self.embed(x.flatten(3)) + self.place)
        x = x + self.across @ x
        followed, bands = self.follow_bands(x.flatten(1, 2), bands)
        followed = followed.view(x.shape)
        summary, whole = self.follow_whole(torch.cat([self.gather(followed).flatten(2), rise[..., 0].to(x)], 2), whole)
        x = torch.cat([x, followed, self.scatter(summary).view(frames, count, -1, SUMMARY)], 3)
        out = self.emit(silu(self.decode(x))).unflatten(-1, (VIEWS, BAND)).transpose(2, 3).flatten(3).to(pairs.dtype)
        gain = 2 * out[:, :, :1].sigmoid()
        return torch.cat([gain, gain * out[:, :, 1:]], 2), Memory(level[-1], bands, whole)


def _features(pairs: Tensor) -> Tensor:
    """Each view's log power, and the cosine between each two."""
    logs = (pairs[:, :, :VIEWS] + FLOOR).log()
    scales = (-0.5 * (logs[:, :, PAIRS[0][VIEWS:], :] + logs[:, :, PAIRS[1][VIEWS:], :])).exp()
    return torch.cat([0.3 * logs + 1, pairs[:, :, VIEWS:] * scales], 2)
