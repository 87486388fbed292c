"""Removal of late reverberation, alone or together with separation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss.algorithms.base import Solution, SpectralSeparator
from torchbss.core.batches import check_lengths
from torchbss.core.options import one_of, whole_number
from torchbss.core.precision import full_precision
from torchbss.kernels import ops
from torchbss.kernels.first_call import first_call
from torchbss.kernels.rules import TINY
from torchbss.parts.models import mean_over_frames, source_model
from torchbss.parts.scaling import reference_gains
from torchbss.parts.whitening import WhiteMixture, channel_power, frame_mask, small_product, whiten

FILTER_PRICE = 1e-5


class WPE(nn.Module):
    """Weighted prediction error (Nakatani et al., 2010), from and to complex ``(..., channel, freq, frame)``.

        repeat:  weights = model(mean over channels of |y|^2 + floor)
                 y(t) = x(t) - sum_k G_k x(t - delay - k), with the G that minimises sum_t weights |y|^2

    Args:
        n_iter: Iterations.
        taps: How many earlier frames predict the echo.
        delay: Frames between the newest of them and the present. Sound within that time is kept.
        model: ``"gauss"``, ``"laplace"``, a :class:`~torchbss.SourceModel`, or any module from power to weights.
        floor: Added to the power, as a share of each bin's mean, so that the quietest frames do not decide alone.
        loading: The share by which the diagonal of the normal equations grows.

    ``lengths`` gives each item's frames; outputs are zero beyond them. One channel is enough.

    >>> WPE(taps=5)(torch.randn(8, 2, 33, 100, dtype=torch.cfloat)).shape
    torch.Size([8, 2, 33, 100])
    """

    def __init__(
        self,
        n_iter: int = 3,
        taps: int = 10,
        delay: int = 3,
        model: str | nn.Module = "gauss",
        *,
        floor: float = 0.02,
        loading: float = 1e-5,
    ) -> None:
        super().__init__()
        if not (floor >= 0 and loading > 0):
            raise ValueError(f"floor must be 0 or more and loading positive, not {floor} and {loading}")
        self.n_iter, self.model = whole_number("n_iter", n_iter, 1), source_model(model, across_bins=False)
        self.taps, self.delay = whole_number("taps", taps, 1), whole_number("delay", delay, 1)
        self.floor, self.loading = floor, loading

    def forward(self, X: Tensor, lengths: Any = None) -> Tensor:
        if not isinstance(X, Tensor) or not X.is_complex() or X.ndim < 3 or 0 in X.shape:
            raise ValueError("the input must be a complex tensor (..., channel, freq, frame)")
        flat = X.reshape(-1, *X.shape[-3:]).to(torch.promote_types(X.dtype, torch.complex64))
        with full_precision(X), first_call():
            return self.fit(flat, check_lengths(lengths, X, X.shape[:-3]))[0].reshape(X.shape)

    def fit(self, X: Tensor, lengths: Tensor | None) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """For ``(item, channel, freq, frame)``: the output, and a function that filters other spectra the same way."""
        frames, mask = frame_mask(X, lengths)
        X = X if lengths is None else torch.where(mask.bool(), X, 0)
        power = channel_power(X)
        level = mean_over_frames(power, mask) + TINY
        # Digital silence says nothing about the room, yet it would get the largest weights.
        heard = (power > 0) / level
        gains = level[:, 0, :, :, None].rsqrt() * torch.eye(X.shape[1], dtype=X.dtype, device=X.device)
        state = self.model.start(WhiteMixture(X, gains, gains, frames, mask, lengths is not None), 1)
        for iteration in range(self.n_iter):
            relative = torch.addcmul(self.floor * mask, power, heard)
            weights, state = self.model(relative.mean(2, True) if self.model.across_bins else relative, state, mask)
            Y = ops.prediction_error(X, weights * heard, self.taps, self.delay, self.loading)
            if iteration + 1 < self.n_iter:
                power = channel_power(Y)

        def apply(other: Tensor) -> Tensor:
            G = ops.regress_on_past(None, X, weights * heard, self.taps, self.delay, self.loading)
            return ops.subtract_past(other, G, other, self.delay) * (heard > 0)

        return Y * (heard > 0), apply


class TISS(SpectralSeparator):
    """Joint dereverberation and separation by iterative source steering (Nakashima et al., 2021).

    It maps complex ``(..., channel, freq, frame)`` to ``(..., source, freq, frame)``:

        y(t) = W x(t) - sum_k H_k x(t - delay - k)

    Each iteration takes weights from ``model``, sweeps once over ``W`` with ``update``, and then steers the outputs
    away from each channel of each earlier frame in turn. ``taps`` and ``delay`` are as in :class:`WPE`, and the
    other options as in :class:`~torchbss.AuxIVA`; ``model=NMF()`` gives ILRMA-T. ``solve`` returns ``W`` as filters.

    >>> TISS(n_iter=5, taps=3, n_sources=2)(torch.randn(3, 33, 100, dtype=torch.cfloat)).shape
    torch.Size([2, 33, 100])
    """

    def __init__(
        self,
        n_iter: int = 50,
        taps: int = 5,
        delay: int = 2,
        model: str | nn.Module = "laplace",
        *,
        update: str = "iss",
        n_sources: int | None = None,
        reference: int = 0,
    ) -> None:
        super().__init__()
        self.n_iter, self.model = whole_number("n_iter", n_iter, 0), source_model(model, across_bins=True)
        self.taps, self.delay = whole_number("taps", taps, 1), whole_number("delay", delay, 1)
        self.update, self.n_sources, self.reference = (
            one_of("update", update, ("iss", "ip", "ip2")),
            n_sources,
            reference,
        )

    def _solve(self, X: Tensor, lengths: Tensor | None, batch_shape: torch.Size) -> Solution:  # type: ignore[override]
        channels = X.shape[1]
        n_sources = whole_number("n_sources", channels if self.n_sources is None else self.n_sources, 1, channels)
        mixture = whiten(X, lengths)
        reference = mixture.reference_row(whole_number("reference", self.reference, 0, channels - 1))
        identity, frames, mask = mixture.identity(), mixture.frames, mixture.mask
        W = identity if n_sources == channels else mixture.usable_first().expand_as(identity)
        Y, state = ops.demix(W, mixture.signal), self.model.start(mixture, n_sources)
        for _ in range(self.n_iter):
            power = ops.power(identity[:, :, :n_sources], Y, self.model.across_bins)
            weights, state = self.model(power / (X.shape[2] if self.model.across_bins else 1) * mask, state, mask)
            if n_sources < channels:  # the other rows are a stationary Gaussian background
                weights = pad(weights, (0, 0, 0, 0, 0, channels - n_sources), value=1)
            weights = weights * mask
            # The sweep works on the outputs, so only this price on |W|^2 stops a dead channel's row from growing.
            price = pad(FILTER_PRICE * small_product(W, W.mH), (0, 0, 0, 1))[:, :, None].expand(
                -1, -1, channels, -1, -1
            )
            step = ops.update(Y, identity, weights, frames, price, frames, "", self.update, 0.0, 1)
            step, state = self.model.normalise(step, state, mask)
            Y = ops.steer_from_past(step, Y, mixture.signal, weights, self.taps, self.delay)
            W = small_product(step, W)
        gains = reference_gains(ops.inverse(W), reference)[:, :, :n_sources]
        return Solution(
            gains.transpose(1, 2) * Y[:, :n_sources] * mask, mixture.for_microphones(gains * W[:, :, :n_sources])
        )
