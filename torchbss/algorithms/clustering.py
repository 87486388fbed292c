"""Spatial clustering: a mask for each source, from the direction of each point's vector of channels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss.algorithms.base import Solution, SpectralSeparator
from torchbss.core.batches import per_item
from torchbss.core.channels import MAX_SOURCES
from torchbss.core.devices import gradients
from torchbss.core.options import choose, optional_count, whole_number
from torchbss.kernels import ops
from torchbss.kernels.fused import fused
from torchbss.kernels.rules import abs2
from torchbss.kernels.spatial import SILENCE
from torchbss.parts.nmf import scrambled
from torchbss.parts.noise import noise_floor, noise_share
from torchbss.parts.permutation import CorrelationRepair
from torchbss.parts.smoothing import bands_along, spread
from torchbss.parts.whitening import WhiteMixture, channel_power, whiten_for_clustering

RETIE_EVERY = 3  # iterations
LEAST_SHARE = 0.01  # of a source in a frame, so that it can come back


class CACGMM(SpectralSeparator):
    """A mixture of complex angular central Gaussians (Ito et al., 2016), fitted by EM in each bin.

        p(x / |x|) = sum_n weight_n activity_n(t) / (det B_n (x^H B_n^-1 x)^M)

    Each output is the reference channel under its class's posterior, and ``solve`` returns those as ``masks``. There
    may be more sources than channels. A call may be given ``masks``, ``(..., source, freq, frame)``, to start from,
    and ``activity``, ``(..., source, frame)`` from 0 to 1, which makes it guided source separation (Boeddeker et al.,
    2018). Either keeps the sources in its order, so permutations are then not aligned.

    Args:
        n_iter: Iterations.
        n_sources: By default one for each mask or activity, or else for each channel.
        permutation: ``"correlation"``, a module that aligns permutations, or None.
        noise: Adds a class that is likely where a bin is near its noise floor, or no source is active. Its mask is
            the last, and it has no output. A call may give its own ``noise``, ``(..., 1, freq, frame)``, for the first.
        tied_bins: A source is likelier where it holds the neighbouring bins, over about twice so many.
        reference: The microphone that is masked.

    >>> found = CACGMM(n_iter=5, n_sources=3, noise=True).solve(torch.randn(2, 33, 50, dtype=torch.cfloat))
    >>> found.sources.shape, found.masks.shape
    (torch.Size([3, 33, 50]), torch.Size([4, 33, 50]))
    """

    takes_pieces = True

    def __init__(
        self,
        n_iter: int = 20,
        n_sources: int | None = None,
        permutation: str | nn.Module | None = "correlation",
        *,
        noise: bool = False,
        tied_bins: int | None = None,
        reference: int = 0,
    ) -> None:
        super().__init__()
        self.n_iter, self.reference = whole_number("n_iter", n_iter, 1), whole_number("reference", reference, 0)
        self.n_sources = None if n_sources is None else whole_number("n_sources", n_sources, 1, MAX_SOURCES)
        self.noise, self.tied_bins = noise, optional_count("tied_bins", tied_bins)
        if isinstance(permutation, str):
            permutation = choose("permutation", permutation, {"correlation": CorrelationRepair})()
        self.permutation = permutation

    def _solve(  # type: ignore[override]
        self,
        X: Tensor,
        lengths: Tensor | None,
        batch_shape: torch.Size,
        *,
        masks: Any = None,
        activity: Any = None,
        noise: Any = None,
    ) -> Solution:
        mixture, (batch, channels, bins, frames) = whiten_for_clustering(X, lengths), X.shape
        is_guided, mask = masks is not None or activity is not None, mixture.mask
        masks = None if masks is None else per_item(masks, X, batch_shape, 3, "masks").to(mask)
        activity = None if activity is None else per_item(activity, X, batch_shape, 2, "activity").to(mask)[:, :, None]
        count = self.n_sources or next((given.shape[1] for given in (masks, activity) if given is not None), channels)
        for name, given, shape in (("masks", masks, (count, bins, frames)), ("activity", activity, (count, 1, frames))):
            if given is not None and given.shape[1:] != shape:
                raise ValueError(
                    f"{name} of shape {tuple(given.shape[1:])} does not fit {count} sources in {tuple(X.shape[1:])}"
                )
        if masks is None:
            masks = scrambled(count, frames, 0, mask)[None, :, None] ** 4 + 1e-3 if activity is None else mask
            masks = masks * (1 if activity is None else mixture.trimmed(activity))
            masks = masks / (masks.sum(1, keepdim=True) + SILENCE)
        activity = mask.expand(-1, count, -1, -1) if activity is None else mixture.trimmed(activity)
        masks = mixture.trimmed(masks).expand(batch, -1, bins, -1)
        row = mixture.reference_row(whole_number("reference", self.reference, 0, channels - 1))
        if self.noise:
            noise = _by_level(mixture) if noise is None else per_item(noise, X, batch_shape, 3, "noise").to(mask)
            masks, activity = _with_noise(masks, activity, mixture.trimmed(noise, 1))
            activity = activity.mT
        masks, covariances = self._fit(mixture, masks, activity, count)
        if self.permutation is not None and count > 1 and not is_guided:
            masks = self._aligned(mixture, masks, covariances, count)
        reference = mixture.for_microphones(row)
        return Solution(
            _masked(masks[:, :count].mT, row, mixture.frame_major).mT,
            masks=masks,
            apply=lambda other: masks[:, :count] * ops.demix(reference, other),
        )

    def _fit(self, mixture: WhiteMixture, masks: Tensor, activity: Tensor, count: int) -> tuple[Tensor, Tensor]:
        V = ops.covariance(mixture.signal, _per_power(masks, mixture.signal))
        signal, activity = mixture.frame_major, activity.mT.contiguous()
        if self.tied_bins is None:
            masks, V, _ = ops.cluster(signal, V, (masks * mixture.mask).sum(-1).mT, activity, self.n_iter)
            return masks.mT, V
        masks, counts = masks.mT, torch.ones_like(V[..., 0, 0].real)
        for done in range(0, self.n_iter, RETIE_EVERY):
            tied = _tied(activity, masks[:, :count], self.tied_bins, V.shape[2] - count)
            masks, V, _ = ops.cluster(signal, V, counts, tied, min(RETIE_EVERY, self.n_iter - done))
        return masks.mT, V

    def _aligned(self, mixture: WhiteMixture, masks: Tensor, covariances: Tensor, count: int) -> Tensor:
        assert self.permutation is not None
        with gradients(False):
            mixing = mixture.at_microphones(covariances[:, :, :count])[..., 0].mT
            order = self.permutation((masks[:, :count] + 1e-3) * mixture.mask, mixing, mixture.mask)
        return torch.cat([masks.take_along_dim(order.mT[..., None], 1), masks[:, count:]], 1)


@fused
def _with_noise(masks: Tensor, activity: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The masks and the frame-major activity with the noise's class after them."""
    above = 0.999 - 0.998 * noise
    noise = 1 - above * activity.amax(1, keepdim=True)
    return torch.cat([masks * (1 - noise), noise], 1), torch.cat([activity * above, noise], 1).mT


@fused
def _per_power(masks: Tensor, X: Tensor) -> Tensor:
    return masks / (abs2(X).mean(1, keepdim=True) + SILENCE)


@fused
def _tied(activity: Tensor, masks: Tensor, width: int, n_untied: int) -> Tensor:
    """Frame-major activity, times each source's share of the neighbouring bins. The noise is not tied."""
    shares = bands_along(activity[:, : masks.shape[1]] * masks, width, -1)
    shares = pad(shares / (shares.sum(1, keepdim=True) + SILENCE) + LEAST_SHARE, (0, 0, 0, 0, 0, n_untied), value=1)
    return activity * spread(shares.contiguous(), width, masks.shape[3])


@fused
def _masked(masks: Tensor, row: Tensor, signal: Tensor) -> Tensor:
    """Of the reference channel, all frame-major."""
    return masks * (row.permute(0, 3, 2, 1).contiguous() * signal).sum(1, keepdim=True)


def _by_level(mixture: WhiteMixture) -> Tensor:
    power = channel_power(ops.demix(mixture.unit_dewhitener, mixture.signal))
    return noise_share(power / noise_floor(power, mixture.mask))
