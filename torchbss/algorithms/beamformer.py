"""Beamformers from masks, which a network or a clustering gives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbss.algorithms.base import Solution, SpectralSeparator
from torchbss.core.batches import per_item
from torchbss.core.channels import DEAD, live_reference
from torchbss.core.options import one_of, optional_count, whole_number
from torchbss.kernels import ops
from torchbss.kernels.beamforming import LOADING, SMALL, solved, target_and_rest
from torchbss.kernels.rules import abs2
from torchbss.kernels.spatial import identity_like, trace
from torchbss.parts.models import mean_over_frames
from torchbss.parts.smoothing import from_blocks, to_blocks, with_neighbours
from torchbss.parts.whitening import channel_power, frame_mask

SQUARINGS = 6  # of a matrix, for its principal eigenvector: an eigensolver's gradient could be NaN
QUIETEST = 0.02  # of a bin's mean power, which bounds WPD's weights


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).sum(-1, keepdim=True)


def _picked(matrices: Tensor, pick: Tensor) -> Tensor:
    return (matrices * pick[:, None, None, None]).sum(-1)


def _principal(sums: Tensor, pick: Tensor) -> tuple[Tensor, Tensor]:
    """The principal generalised eigenvector ``v``, and ``N v``, the transfer function, real at the reference."""
    target, rest = target_and_rest(sums)
    power = solved(ops, rest, target)
    for _ in range(SQUARINGS):
        power = power / (trace(power).abs() + SMALL)
        power = power @ power
    v = _picked(power, pick)
    return v, (rest * v[..., None, :]).sum(-1)


def rtf_mvdr(sums: Tensor, pick: Tensor) -> Tensor:
    v, a = _principal(sums, pick)
    return (v * _dot(a, pick[:, None, None])).conj() / (_dot(a, v).real + SMALL**2)


def gev(sums: Tensor, pick: Tensor) -> Tensor:
    v, a = _principal(sums, pick)
    return v.conj() * (abs2(a).mean(-1, keepdim=True) + SMALL**3).sqrt() / (_dot(a, v).real + SMALL**2)


def mwf(sums: Tensor, pick: Tensor) -> Tensor:
    target, rest = target_and_rest(sums)
    return solved(ops, target + rest, _picked(target, pick)[..., None])[..., 0].conj_physical()


# Each maps the targets' covariances above the total's, and the reference's unit vector, to rows w^H.
KINDS = {"mvdr": ops.souden, "mvdr_rtf": rtf_mvdr, "gev": gev, "mwf": mwf, "wpd": ops.souden}


class Beamformer(SpectralSeparator):
    """One beamformer a source: ``beamformer(X, masks)``, with masks ``(..., source, freq, frame)`` from 0 to 1.

    With ``S = sum_t mask x x^H``, ``N = sum_t (1 - mask) x x^H`` and ``u`` the reference's unit vector, ``y = w^H x``:

        "mvdr"       w = N^-1 S u / tr(N^-1 S)             Souden et al., 2010
        "mvdr_rtf"   w = N^-1 a / (a^H N^-1 a)             a = N v / (u^T N v), v the principal eigenvector of N^-1 S
        "gev"        w = v |N v| / (sqrt(M) v^H N v)       blind analytic normalisation: Warsitz and Haeb-Umbach, 2007
        "mwf"        w = (S + N)^-1 S u                    the multichannel Wiener filter
        "wpd"        WPE, then "mvdr" with sum_t x x^H / power for N, where power is the masked one
                                                           Nakatani and Kinoshita, 2019, in its factorised form

    A call may give ``steering``, ``(..., freq, channel, source)``: steering vectors or relative transfer functions
    ``a``. They take the place of ``S``, so that MVDR is ``N^-1 a / (a^H N^-1 a)`` times ``a`` at the reference. The
    masks may then be left out, which makes it MPDR.

    Args:
        kind: One of the above.
        window: Frames. Covariances are then summed over a sliding window, which moves on by half its length. WPD's
            prediction still spans the whole signal. ``solve`` returns ``filters`` only without it, and not for WPD.
        taps, delay: Of WPD, as in :class:`~torchbss.WPE`.
        reference: The microphone whose level and phase the outputs take. If it is dead, the next live one stands in.

    >>> X, masks = torch.randn(8, 4, 33, 50, dtype=torch.cfloat), torch.rand(8, 2, 33, 50)
    >>> Beamformer("mvdr")(X, masks).shape
    torch.Size([8, 2, 33, 50])
    """

    takes_pieces = True

    def __init__(
        self, kind: str = "mvdr", *, window: int | None = None, taps: int = 5, delay: int = 3, reference: int = 0
    ) -> None:
        super().__init__()
        self.kind, self.window = one_of("kind", kind, KINDS), optional_count("window", window)
        self.taps, self.delay = whole_number("taps", taps, 1), whole_number("delay", delay, 1)
        self.reference = whole_number("reference", reference, 0)

    def forward(self, X: Tensor, masks: Any = None, lengths: Any = None, **inputs: Any) -> Tensor:  # type: ignore[override]
        return self.solve(X, lengths, masks=masks, **inputs).sources

    def _solve(  # type: ignore[override]
        self, X: Tensor, lengths: Tensor | None, batch_shape: torch.Size, *, masks: Any = None, steering: Any = None
    ) -> Solution:
        whole_number("reference", self.reference, 0, X.shape[1] - 1)
        valid = frame_mask(X, lengths)[1]
        if steering is not None:
            steering = per_item(steering, X, batch_shape, 3, "steering").to(X.dtype)
            if steering.shape[1:3] != (X.shape[2], X.shape[1]):
                raise ValueError(f"steering must be (..., freq, channel, source), not {tuple(steering.shape[1:])}")
        if masks is not None:
            masks = per_item(masks, X, batch_shape, 3, "masks")
            if masks.is_complex() or masks.shape[2:] != X.shape[2:]:
                raise ValueError(
                    f"masks must be real, (..., source, {X.shape[2]}, {X.shape[3]}), not {tuple(masks.shape)}"
                )
        elif steering is None:
            raise ValueError("a beamformer needs masks or steering vectors")
        else:
            masks = valid.new_zeros(len(X), steering.shape[3], *X.shape[2:])
        if lengths is not None:
            X, masks = X.where(valid.bool(), 0), masks.where(valid.bool(), 0)
        masks = masks.to(valid)
        if self.kind == "wpd":
            return self._convolutional(X, masks, valid, steering)
        filters, apply = self._filters(self._sums(ops.covariance_and_total, X, masks), steering, len(X))
        return Solution(apply(X), None if self.window else filters, apply=apply)

    def _convolutional(self, X: Tensor, masks: Tensor, valid: Tensor, steering: Tensor | None) -> Solution:
        power = channel_power(X)
        level = mean_over_frames(power, valid)
        level = torch.where(level > SMALL**2, level, 1)
        share = masks if steering is None else masks + (masks.amax(-1, keepdim=True) == 0)
        outputs, filters = [], []
        for n, weights in enumerate((valid / (share * (power / level) + QUIETEST)).split(1, 1)):
            Z = ops.prediction_error(X * level.rsqrt(), weights, self.taps, self.delay, 1e-5) * valid
            sums = self._sums(ops.covariance, Z, torch.cat([masks[:, n : n + 1], masks[:, n : n + 1] + weights], 1))
            own = None if steering is None else steering[..., n : n + 1]
            filters.append((weights, self._filters(sums, own, len(X))[1]))
            outputs.append(filters[-1][1](Z) * level.sqrt())

        def apply(other: Tensor) -> Tensor:
            taps = (ops.regress_on_past(None, X * level.rsqrt(), w, self.taps, self.delay, 1e-5) for w, _ in filters)
            pairs = zip(filters, taps, strict=True)
            return (
                torch.cat([beam(ops.subtract_past(other, G, other, self.delay)) for (_, beam), G in pairs], 1) * valid
            )

        return Solution(torch.cat(outputs, 1), apply=apply)

    @property
    def _block(self) -> int:
        return -(-(self.window or 0) // 2)

    def _sums(self, covariance: Callable[..., Tensor], X: Tensor, weights: Tensor) -> Tensor:
        if self.window is None:
            return covariance(X, weights)
        return with_neighbours(covariance(*(to_blocks(part, self._block, -1) for part in (X, weights))), len(X), 0.5)

    def _filters(self, sums: Tensor, steering: Tensor | None, batch: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Rows ``w^H`` for each item or block, and the function that applies them."""
        heard = sums.detach()[:, :, -1].diagonal(0, -2, -1).real.sum(1)
        pick = identity_like(heard)[live_reference(heard > DEAD * heard.amax(-1, keepdim=True), self.reference)]
        if steering is None:
            filters = KINDS[self.kind](sums, pick)
        else:
            a, (target, rest) = steering.repeat_interleave(len(sums) // batch, 0).mT[..., None], target_and_rest(sums)
            target = a * a.mH / (abs2(a).sum(-2, keepdim=True) + SMALL**2) * (trace(target) + LOADING)
            pairs = torch.stack([target, target + rest], 3).flatten(1, 2)
            filters = KINDS[self.kind](pairs, pick).view(a.shape[:-1])
        if self.window is None:
            return filters, lambda X: ops.demix(filters, X)
        return filters, lambda X: from_blocks(ops.demix(filters, to_blocks(X, self._block, -1)), batch, X.shape[-1], -1)
