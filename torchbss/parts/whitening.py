"""Mixtures with each bin decorrelated. Covariances square the condition number, so all methods start here."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchbss.core.channels import live_reference
from torchbss.kernels import ops
from torchbss.kernels.fused import arange, fused
from torchbss.kernels.rules import LOADING, TINY, abs2
from torchbss.kernels.spatial import identity_like, trace

HEADROOM = 1e6  # lifts the signal above the covariances' floor, which then lies 117 dB under the mean level
USABLE = 5 * LOADING  # the least share of the total power; loading gives even a dead channel some
PER_ITEM = ("signal", "whitener", "dewhitener", "frames", "mask", "frame_major")


@dataclass(frozen=True)
class WhiteMixture:
    """``signal = whitener @ X``, of identity covariance. The whitener is the inverse Cholesky factor."""

    signal: Tensor  # (B, M, F, T), zero beyond each item's frames
    whitener: Tensor  # (B, F, M, M)
    dewhitener: Tensor  # its inverse: row m makes microphone m from the signal
    frames: Tensor  # (B,), real
    mask: Tensor  # (B, 1, 1, T), real: one on each item's frames
    is_padded: bool = False  # whether lengths were given
    frame_major: Any = None  # the signal as (B, M, T, F), which the spatial models' primitives take

    @cached_property
    def unit_dewhitener(self) -> Tensor:
        """The same, to microphones whose largest level is one, whatever the input's."""
        return self.dewhitener / self._level

    @cached_property
    def _channel_shares(self) -> Tensor:
        """``(B, M, M)``: how much of each microphone's power each white channel holds, as a share of the total."""
        return _shares(self.dewhitener.detach())

    def __getitem__(self, items: slice) -> "WhiteMixture":
        return replace(
            self, **{name: getattr(self, name)[items] for name in PER_ITEM if getattr(self, name) is not None}
        )

    def trimmed(self, values: Tensor, filler: float = 0) -> Tensor:
        """``(B, any, any, T)`` with the filler beyond each item's frames."""
        return values.where(self.mask.bool(), filler) if self.is_padded else values

    def at_microphones(self, R: Tensor) -> Tensor:
        """Covariances ``(B, F, N, M, M)`` of the signal as those of the microphones, up to one gain an item."""
        return self.unit_dewhitener[:, :, None] @ R @ self.unit_dewhitener.mH[:, :, None]

    def whitened(self, R: Tensor) -> Tensor:
        """The reverse of :meth:`at_microphones`."""
        whitener = self.whitener[:, :, None] * self._level[..., None]
        return whitener @ R @ whitener.mH

    def for_microphones(self, rows: Tensor) -> Tensor:
        """Filters ``(B, F, N, M)`` of the signal as those of the microphones."""
        return small_product(rows, self.whitener)

    def power_of(self, R: Tensor) -> Tensor:
        """The trace of :meth:`at_microphones`, ``(B, F, N, 1, 1)``."""
        return (R * self._gram).real.sum((-2, -1), keepdim=True)

    @cached_property
    def _gram(self) -> Tensor:
        return (self.unit_dewhitener.mT @ self.unit_dewhitener.conj())[:, :, None]

    @cached_property
    def _level(self) -> Tensor:
        return self.dewhitener.detach()[..., :1].abs().amax((1, 2, 3), keepdim=True)

    def identity(self) -> Tensor:
        batch, channels, bins, _ = self.signal.shape
        return torch.eye(channels, dtype=self.signal.dtype, device=self.signal.device).expand(batch, bins, -1, -1)

    def usable_first(self) -> Tensor:
        """``(B, 1, M, M)`` rows that put dead and doubled channels last, where spare microphones go."""
        return self.identity()[0, 0][self._is_unusable.byte().argsort(stable=True)][:, None]

    def within_rank(self, count: int) -> Tensor:
        """``(B, count, 1, 1)``: whether there are usable channels enough for each of so many rows."""
        return _within_rank(self._channel_shares, count)

    @property
    def _is_unusable(self) -> Tensor:
        return self._channel_shares.diagonal(dim1=-2, dim2=-1) < USABLE

    def usable(self, count: int) -> "WhiteMixture":
        """The first ``count`` usable white channels, which have fewer rows than there are microphones."""
        axes = self.usable_first()[:, :, :count].expand(-1, self.whitener.shape[1], -1, -1)
        signal = ops.demix(axes, self.signal)
        return replace(self, signal=signal, whitener=axes @ self.whitener, dewhitener=self.dewhitener @ axes.mH)

    def power_and_mixing(self, W: Tensor, n_sources: int) -> tuple[Tensor, Tensor, Tensor]:
        """What permutation alignment looks at: the first outputs' power, their mixing vectors, and the mask."""
        mixing = small_product(self.dewhitener, ops.inverse(W)[..., :n_sources])
        return ops.power(W[:, :, :n_sources], self.signal, False), mixing, self.mask

    def reference_row(self, reference: int) -> Tensor:
        """``(B, F, 1, M)`` that makes the reference microphone or, if that is dead, the next live one."""
        return _reference_row(self.dewhitener, self._channel_shares, reference)


@fused
def small_product(first: Tensor, second: Tensor) -> Tensor:
    """Of each bin's matrices, which are far too small for a library's product."""
    return first @ second


@fused
def _shares(dewhitener: Tensor) -> Tensor:
    power = abs2(dewhitener / dewhitener[:, :1, :1, :1].real.abs()).sum(1)
    return power / power.sum((1, 2), keepdim=True)


@fused
def _within_rank(shares: Tensor, count: int) -> Tensor:
    rank = (~(shares.diagonal(dim1=-2, dim2=-1) < USABLE)).sum(-1)
    return (rank[:, None] > arange(count, shares))[..., None, None]


@fused
def _reference_row(dewhitener: Tensor, shares: Tensor, reference: int) -> Tensor:
    return dewhitener.take_along_dim(live_reference(shares.sum(-1) > USABLE, reference)[:, None, None, None], 2)


def channel_power(X: Tensor) -> Tensor:
    """The mean of ``|x|^2`` over channels, ``(B, 1, F, T)``."""
    batch, channels, bins, _ = X.shape
    mean = torch.eye(channels, dtype=X.dtype, device=X.device) / channels
    return ops.quadratic(mean.expand(batch, bins, 1, -1, -1), X, False)


def frame_mask(X: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """Real frame counts ``(B,)`` and mask ``(B, 1, 1, T)`` for ``X``, ``(B, M, F, T)``."""
    real, batch, count = X.dtype.to_real(), len(X), X.shape[-1]
    if lengths is None:
        mask = torch.ones(batch, 1, 1, count, dtype=real, device=X.device)
        return torch.full((batch,), count, dtype=real, device=X.device), mask
    frames = lengths.to(real).clamp(1, count)
    return frames, (torch.arange(count, device=X.device) < frames[:, None, None, None]).to(real)


@fused
def _cholesky(C: Tensor, frames: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    """Whitener and dewhitener from sums ``C``. Unlike eigenvectors, a Cholesky factor has no NaN gradient."""
    norm = trace(C.detach()).sum(1, keepdim=True).sqrt()
    gain = torch.where(norm > 0, (HEADROOM * frames * channels * C.shape[1]).sqrt()[:, None, None, None] / norm, 1)
    V, rows = C * gain * (gain / frames[:, None, None, None]), arange(channels, C)[:, None]
    V, W, columns = V + LOADING * (trace(V) + 1) * identity_like(V), identity_like(V).expand_as(V), []
    for k in range(channels):
        pivot = V[..., k : k + 1, k : k + 1].real.abs() + TINY
        column = (torch.where(rows == k, pivot.to(V), V[..., k : k + 1]) * (pivot.rsqrt() * (rows >= k))).contiguous()
        row = W[..., k : k + 1, :] * pivot.rsqrt()
        V, W = (V - column * column.mH).contiguous(), torch.where(rows == k, row, W - column * row).contiguous()
        columns.append(column)
    return gain * W, torch.cat(columns, -1) / gain


def whiten(X: Tensor, lengths: Tensor | None = None) -> WhiteMixture:
    """Whitens ``(B, M, F, T)`` over each item's first ``lengths`` frames, whatever its level or rank."""
    X, frames, mask = _trimmed(X.contiguous(), lengths)
    whitener, dewhitener = _cholesky(ops.covariance(X, mask)[:, :, 0], frames, X.shape[1])
    return WhiteMixture(ops.demix(whitener, X), whitener, dewhitener, frames, mask, lengths is not None)


def whiten_for_clustering(X: Tensor, lengths: Tensor | None) -> WhiteMixture:
    """The same with ``frame_major`` too, from spectra in either order in memory."""
    X, frames, mask = _trimmed(X, lengths)
    whitener, dewhitener = _cholesky(_sum_of_products(X), frames, X.shape[1])
    signal, frame_major = _in_both_orders(whitener, X)
    return WhiteMixture(signal, whitener, dewhitener, frames, mask, lengths is not None, frame_major)


def _trimmed(X: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    frames, mask = frame_mask(X, lengths)
    return (X if lengths is None else torch.where(mask.bool(), X, 0)).resolve_conj(), frames, mask


@fused
def _sum_of_products(X: Tensor) -> Tensor:
    return X.transpose(1, 2) @ X.transpose(1, 2).mH


@fused
def _in_both_orders(whitener: Tensor, X: Tensor) -> tuple[Tensor, Tensor]:
    by_entry = whitener.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    signal = (by_entry @ X.transpose(1, 2)).transpose(1, 2)
    return signal.contiguous(), signal.mT.contiguous()
