"""Specifies the primitives that turn a live stream's delays into spectra, and back. K counts places."""

import torch
from torch import Tensor

from torchbss.kernels.floors import nonzero

PANNED = 0.05  # samples: the most by which the delays of a mix that was panned differ


def plane_waves(delays: Tensor, gains: Tensor, turn: float, bins: int) -> Tensor:
    """``gains exp(-j turn f delays)`` for each bin f, ``(B, K, M, F)`` from ``(B, K, M)``."""
    phase = delays[..., None] * (-turn * torch.arange(bins, dtype=delays.dtype, device=delays.device))
    return torch.complex(phase.cos() * gains[..., None], phase.sin() * gains[..., None])


def track_cross(
    U: Tensor, A: Tensor, weights: Tensor, cross: Tensor, live: Tensor, reference: Tensor, rates: Tensor
) -> Tensor:
    """``exp(-rates mean weights) cross + sgn(a_r) sum_t weights u conj(u_r)``: cross-spectra with the reference r.

    ``U`` is ``(B, M, T, F)``, ``weights`` are ``(B, K, T, F)``, ``rates`` ``(B, K)``, and ``A`` and ``cross``
    ``(B, K, M, F)``. A place's own phase at r keeps its delays in one time base when another channel stands in, and
    a dead channel forgets nothing.
    """
    reference = reference.view(-1, 1, 1, 1)
    pairs = U * U.take_along_dim(reference, 1).conj()
    news = (pairs[:, None] * weights[:, :, None]).sum(3) * A.take_along_dim(reference, 2).sgn()
    return news + cross * (-(rates * weights.mean((2, 3)))[..., None] * live[:, None]).exp()[..., None]


def peak_delays(
    curves: Tensor, delays: Tensor, gains: Tensor, reach: int, oversampling: int, known: int
) -> tuple[Tensor, Tensor]:
    """The delays in samples and the gains, ``(B, K, M)``, at the peaks of circular correlations ``(B, K, M, lag)``.

    A parabola is fitted to the peak within ``reach`` lags. The first ``known`` places keep the given values, as does a
    delay without a peak. Echo makes levels unreliable, so gains are one unless nothing else tells: in a panned mix.
    """
    curves = torch.cat([curves[..., -reach - 1 :], curves[..., : reach + 2]], -1)
    peak, place = curves[..., 1:-1].max(-1, keepdim=True)
    left, right = curves.gather(-1, place), curves.gather(-1, place + 2)
    lags = place - reach + ((right - left) / nonzero(4 * peak - 2 * (left + right))).clamp(-1, 1)
    is_heard = peak[..., 0] > 0
    found = torch.where(is_heard, lags[..., 0] / oversampling, delays)
    is_panned = found.amax(-1, keepdim=True) - found.amin(-1, keepdim=True) < PANNED
    levels = torch.where(is_panned & is_heard, peak[..., 0] / nonzero(peak.square().mean(2).sqrt()), 1)
    return torch.cat([delays[:, :known], found[:, known:]], 1), torch.cat([gains[:, :known], levels[:, known:]], 1)
