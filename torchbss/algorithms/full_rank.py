"""The full-rank spatial covariance model, with a prior on directions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.algorithms.base import Solution, SpectralSeparator
from torchbss.algorithms.clustering import CACGMM
from torchbss.core.batches import per_item
from torchbss.core.channels import MAX_SOURCES
from torchbss.core.devices import is_surely_zero
from torchbss.core.options import whole_number
from torchbss.kernels import ops
from torchbss.kernels.fused import fused
from torchbss.kernels.rules import abs2
from torchbss.kernels.spatial import identity_like, trace
from torchbss.parts.covariance_priors import SectorCovariances
from torchbss.parts.noise import noise_floor
from torchbss.parts.priors import BeamformerPrior, SectorGaussians
from torchbss.parts.whitening import WhiteMixture, whiten_for_clustering

LOADING = 1e-4  # of a white signal's covariance
LEAKAGE, LEAST_VARIANCE = 3e-3, 1e-4  # of a source's mean power: at the start, and later
FIRST_NOISE = 0.03  # of the noise floor, for a guide that leaves nothing over
NEIGHBOURS, WHOLE = 0.3, 0.1  # what the next blocks, and the mean of all, count for in a block's covariance


class FullRank(SpectralSeparator):
    """The local Gaussian model with full-rank spatial covariances (Duong, Vincent and Gribonval, 2010 and 2013).

        x(f, t) ~ N(0, sum_n v_n(f, t) R_n(f)),   y_n = v_n R_n (sum_k v_k R_k)^-1 x at the reference

    One more class, whose variance is smooth over frequency, is the noise, and has no output. There may be more sources
    than channels. Each iteration takes a multiplicative step on ``v`` and on ``R``, and then moves ``R`` towards its
    prior's mean, as an inverse-Wishart prior does. It starts from a call's ``guide``, or :class:`~torchbss.CACGMM`.

    Args:
        n_iter: Iterations.
        n_sources: By default one for each row of the guide, azimuth of the prior, or channel.
        prior: A :class:`~torchbss.BeamformerPrior`, whose parameters get gradients. ``solve`` then returns each
            source's ``posterior`` over its sectors. A call may be given its :class:`~torchbss.SectorGaussians`, or
            ``covariances``, ``(..., freq, source + 1, channel, channel)``, as the prior's means with the noise's last.
        prior_weight: How many frames the prior counts for.
        block: Frames for which ``R`` holds, in those items that a call marks as ``moving`` with a one.
        reference: The microphone whose level and phase the outputs take.

    >>> prior = BeamformerPrior([[-0.02, 0], [0.02, 0]], 8000, 64, azimuths=[30, 90, 150])
    >>> found = FullRank(prior=prior).solve(torch.randn(2, 33, 50, dtype=torch.cfloat))
    >>> found.sources.shape, found.posterior.shape
    (torch.Size([3, 33, 50]), torch.Size([3, 9]))
    """

    takes_pieces = True

    def __init__(
        self,
        n_iter: int = 10,
        n_sources: int | None = None,
        prior: BeamformerPrior | None = None,
        *,
        prior_weight: float = 2.0,
        block: int = 32,
        reference: int = 0,
    ) -> None:
        super().__init__()
        if not prior_weight >= 0:
            raise ValueError(f"prior_weight must be 0 or more, not {prior_weight}")
        self.n_iter, self.block = whole_number("n_iter", n_iter, 0), whole_number("block", block, 1)
        self.n_sources = None if n_sources is None else whole_number("n_sources", n_sources, 1, MAX_SOURCES)
        self.prior, self.prior_weight, self.reference = prior, prior_weight, whole_number("reference", reference, 0)

    def _solve(  # type: ignore[override]
        self,
        X: Tensor,
        lengths: Tensor | None,
        batch_shape: torch.Size,
        *,
        guide: Any = None,
        prior: SectorGaussians | None = None,
        covariances: Any = None,
        moving: Any = None,
    ) -> Solution:
        mixture, sectors, count = whiten_for_clustering(X, lengths), None, self.n_sources
        if guide is not None:
            guide = per_item(guide, X, batch_shape, 3, "guide").to(X.dtype)
            if guide.shape[1:] != (count := count or guide.shape[1], *X.shape[2:]):
                raise ValueError(f"guide must hold {count} spectra like the input's, not {tuple(guide.shape[1:])}")
            guide = mixture.trimmed(guide)
        if self.prior is not None:
            count = count or (X.shape[1] if self.prior.azimuths is None else len(self.prior.azimuths))
            sectors = SectorCovariances(self.prior, (prior or self.prior()).flattened(X, batch_shape, count), X, count)
        elif prior is not None:
            raise ValueError("a prior's numbers need the module's own prior, which holds the microphones' positions")
        row = mixture.reference_row(whole_number("reference", self.reference, 0, X.shape[1] - 1))
        guide = self._clustered(X, lengths, mixture, count, sectors) if guide is None else guide
        R, variances = _start(mixture, guide, row)
        if covariances is not None:
            covariances = per_item(covariances, X, batch_shape, 4, "covariances").to(X.dtype)
        R, variances = self._fit(mixture, R, variances, covariances, sectors)
        moving = None if moving is None else per_item(moving, X, batch_shape, 0, "moving").to(mixture.mask)
        if moving is None or is_surely_zero(moving):
            wiener = _wiener_filter(R, variances, _through(row, R), X.shape[3])
        else:
            wiener = self._following(mixture, R, variances, row, moving)
        return Solution(
            wiener(mixture.frame_major),
            posterior=None if sectors is None else sectors.posterior(mixture.at_microphones(R[:, :, :-1])),
            apply=lambda other: wiener(ops.demix(mixture.whitener, other).mT),
        )

    def _clustered(
        self,
        X: Tensor,
        lengths: Tensor | None,
        mixture: WhiteMixture,
        count: int | None,
        sectors: SectorCovariances | None,
    ) -> Tensor:
        """The first sources. Given directions are their classes' first covariances, and so also fix their order."""
        options: dict[str, Any] = {"n_sources": count, "noise": True, "reference": self.reference}
        if sectors is None or self.prior is None or self.prior.azimuths is None:
            return CACGMM(**options)(X, lengths)
        V = mixture.whitened(sectors.averaged(sectors.log_weights.softmax(-1)))
        V, always = V / trace(V), mixture.mask.mT.expand(-1, V.shape[2], -1, -1)
        masks = ops.cluster(mixture.frame_major, V, torch.ones_like(V[..., 0, 0].real), always, 1)[0]
        return CACGMM(tied_bins=max(X.shape[2] // 32, 1), **options)(X, lengths, masks=masks.mT)

    def _fit(
        self,
        mixture: WhiteMixture,
        R: Tensor,
        variances: Tensor,
        means: Tensor | None,
        sectors: SectorCovariances | None,
    ) -> tuple[Tensor, Tensor]:
        share = self.prior_weight / (self.prior_weight + mixture.frames[:, None, None, None, None])
        fixed = None if means is None else mixture.whitened(means)

        def towards_prior(R: Tensor) -> Tensor:
            mean = fixed
            if mean is None and sectors is not None:
                mean = torch.cat(
                    [
                        mixture.whitened(sectors.averaged(sectors.posterior(mixture.at_microphones(R[:, :, :-1])))),
                        R[:, :, -1:],
                    ],
                    2,
                )
            return R if mean is None else R + share * (mean * (mixture.power_of(R) / mixture.power_of(mean)) - R)

        for _ in range(self.n_iter):
            R = towards_prior(R)
            variances, A, B = ops.gaussian_statistics(mixture.frame_major, R, variances, variances.shape[2])
            R, variances = _stepped(R, A, B), ops.pooled_variances(variances, mixture.mask, LEAST_VARIANCE)
        return towards_prior(R), variances

    def _following(self, mixture: WhiteMixture, R: Tensor, variances: Tensor, row: Tensor, moving: Tensor) -> Callable:
        """The Wiener filter after two more steps on ``R``, which each block takes on the frames in and around it."""
        batch, blocks = len(R), -(-variances.shape[2] // self.block)
        stepped = R[:, None].expand(-1, blocks, -1, -1, -1, -1).flatten(0, 1)
        for _ in range(2):
            sums = ops.gaussian_statistics(mixture.frame_major, stepped, variances, self.block)[1:]
            A, B = (_with_other_blocks(each.view(batch, blocks, -1), mixture.frames, self.block) for each in sums)
            stepped = _stepped(stepped, A.view(stepped.shape), B.view(stepped.shape))
        R, rows = (part.flatten(0, 1) for part in _if_moving(stepped.unflatten(0, (batch, -1)), R, row, moving))
        return _wiener_filter(R, variances, rows, self.block)


def _start(mixture: WhiteMixture, guide: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    """Covariances under the guide's squared masks, and its power as frame-major variances. What it leaves is noise."""
    (gains, heard, power), mask = _heard(row, mixture.signal), mixture.mask
    shares, variances = ops.guide_shares(guide, heard, gains, FIRST_NOISE * noise_floor(power, mask), mask)
    R = _loaded_mean(ops.covariance(mixture.signal, shares), mixture.frames)
    return R, ops.pooled_variances(variances, mask, LEAKAGE)


@fused
def _heard(row: Tensor, signal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gains ``(B, 1, F, 1)`` that bring the reference to a mean power of one in each bin; it, and its power."""
    gains = abs2(row.detach()).sum(-1, keepdim=True).rsqrt()
    heard = ((row * gains).contiguous() @ signal.transpose(1, 2)).transpose(1, 2)
    return gains.transpose(1, 2), heard, abs2(heard)


@fused
def _loaded_mean(sums: Tensor, frames: Tensor) -> Tensor:
    return sums / frames[:, None, None, None, None] + LOADING * identity_like(sums)


@fused
def _with_other_blocks(sums: Tensor, frames: Tensor, block: int) -> Tensor:
    """``(B, block, any)``: each block's sums with shares of its neighbours' and of all."""
    nearby = pad(sums, (0, 0, 1, 0))[:, :-1] + pad(sums, (0, 0, 0, 1))[:, 1:]
    return sums + NEIGHBOURS * nearby + WHOLE * (block / frames).clamp(max=1)[:, None, None] * sums.sum(1, keepdim=True)


@fused
def _through(row: Tensor, R: Tensor) -> Tensor:
    """That row of each source's covariance."""
    return (row[..., None] * R[..., :-1, :, :]).sum(-2)


@fused
def _if_moving(stepped: Tensor, R: Tensor, row: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's covariances and their rows, ``(B, block, F, ...)``."""
    R = torch.where(moving[:, None, None, None, None, None] > 0, stepped, R[:, None]).contiguous()
    return R, _through(row[:, None], R)


def _stepped(R: Tensor, A: Tensor, B: Tensor) -> Tensor:
    return ops.covariance_step(R, A, B, LOADING / 10)


def _wiener_filter(R: Tensor, variances: Tensor, rows: Tensor, block: int) -> Callable[[Tensor], Tensor]:
    """From a white frame-major signal to the sources, ``(B, N, F, T)``."""
    return lambda signal: ops.gaussian_filter(signal, R, variances, rows, block).mT
