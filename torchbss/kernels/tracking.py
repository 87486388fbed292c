"""Specifies a live stream's primitives on small matrices. With so few frames at a time, bins are the last axis.

A Hermitian matrix is held as the sum of its real and imaginary parts, which are its symmetric and antisymmetric halves.
That halves what a frame reads and writes.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels.floors import nonzero
from torchbss.kernels.rules import abs2
from torchbss.kernels.spatial import SILENCE, identity_like, log_determinant, trace

PAST_FLOOR = 0.01  # of the past's power, which bounds a point's weight in a regression


def _loaded(matrices: Tensor, live: Tensor, loading: float) -> Tensor:
    """``(B, N, M, M, F)`` as ``(B, N, F, M, M)``: complex, without dead channels, at unit trace, and then loaded."""
    matrices = matrices.movedim(-1, 2) * (live[:, :, None] * live[:, None])[:, None, None]
    matrices = torch.complex(matrices + matrices.mT, matrices - matrices.mT) / 2
    return matrices / (trace(matrices) + SILENCE) + loading * identity_like(matrices)


def _inverse(matrices: Tensor) -> Tensor:
    return torch.linalg.inv_ex(matrices).inverse


def steered_match(U: Tensor, A: Tensor, C: Tensor, live: Tensor, loading: float) -> Tensor:
    """``|a^H P u|^2 / (a^H P a  u^H P u)``, ``(B, K, T, F)``: the squared cosine of ``a`` and ``u``, both whitened.

    ``U`` is ``(B, M, T, F)``, ``A`` is ``(B, K, M, F)``, and ``P`` is the inverse of ``C``, ``(B, M, M, F)``, at unit
    trace plus ``loading``. ``live``, ``(B, M)``, is one or zero, and ``U`` is zero in a dead channel.
    """
    P, A = _inverse(_loaded(C[:, None], live, loading))[:, 0], A * live[:, None, :, None]
    rows = torch.einsum("bkif,bfij->bkjf", A.conj(), P)
    sizes = torch.einsum("bitf,bfij,bjtf->btf", U.conj(), P, U).real[:, None] * (rows * A).real.sum(2, keepdim=True)
    return abs2(torch.einsum("bkjf,bjtf->bktf", rows, U)) / (sizes + SILENCE)


def angular_masks(u: Tensor, V: Tensor, priors: Tensor, live: Tensor, loading: float) -> Tensor:
    """The posterior of complex angular Gaussians, ``priors_n / (det R_n (u^H R_n^-1 u)^M)`` normalised: ``(B, N, F)``.

    ``u`` is ``(B, M, F)``, and ``R_n`` is ``V_n``, from ``(B, N, M, M, F)``, at unit trace plus ``loading``.
    """
    R, channels = _loaded(V, live, loading), u.shape[1]
    forms = torch.einsum("bif,bnfij,bjf->bnf", u.conj(), _inverse(R), u).real
    return (priors.log() - channels * (forms * (log_determinant(R) / channels).exp() + 1e-9).log()).softmax(1)


def track(
    u: Tensor, V: Tensor, weights: Tensor, rate: float, A: Tensor, before: Tensor, prior: float, spread: float
) -> Tensor:
    """Covariances after one more frame: ``kept_n V_n + w_n u u^H + (1 - kept_n) prior (a_n a_n^H + spread I)``.

        kept_n = exp(-mean_f w_n) (mean_f |a_n^H before_n / M|^2)^2,   w = rate weights

    So a class forgets as far as it is heard, and as far as it has moved. ``weights`` are ``(B, N, F)``, and the
    steering vectors ``A`` and ``before`` are ``(B, K, M, F)``. The classes past K have none, and never move.
    """
    weights, missing = rate * weights, V.shape[1] - A.shape[1]
    stayed = abs2((A * before.conj()).mean(2)).mean(2).clamp(max=1).square()
    kept = ((-weights.mean(2)).exp() * pad(stayed, (0, missing), value=1))[..., None, None, None]
    A, identity = pad(A, (0, 0, 0, 0, 0, missing)), torch.eye(u.shape[1], dtype=u.dtype, device=u.device)[..., None]
    seen = weights[:, :, None, None] * (u[:, :, None] * u[:, None].conj())[:, None]
    news = seen + (1 - kept) * prior * (A[:, :, :, None] * A[:, :, None].conj() + spread * identity)
    return kept * V + news.real + news.imag


def wiener_rows(V: Tensor, variances: Tensor, floor: Tensor, live: Tensor, reference: Tensor, loading: float) -> Tensor:
    """Row ``reference`` of ``v_n R_n (sum_k v_k R_k)^-1`` for each class but the last: ``(B, N - 1, M, F)``.

    ``R_n`` is as in :func:`angular_masks`, and ``reference`` is ``(B,)``. ``v`` is ``variances``, ``(B, N, F)``, with
    ``floor``, ``(B, 1, F)``, added to the last.
    """
    shares = variances + pad(floor, (0, 0, V.shape[1] - 1, 0))
    R = _loaded(V, live, loading) * (shares / nonzero(shares.sum(1, keepdim=True)) + 1e-9)[..., None, None]
    rows = R[:, :-1].take_along_dim(reference.view(-1, 1, 1, 1, 1), 3)
    return (rows @ _inverse(R.sum(1, keepdim=True)))[:, :, :, 0].mT


def filter_frame(W: Tensor, x: Tensor) -> Tensor:
    """``W x`` in each bin: ``(B, N, F)`` from ``(B, N, M, F)`` and ``(B, M, F)``."""
    return (W * x[:, None]).sum(2)


def regress_frame(
    x: Tensor, y: Tensor, z: Tensor, G: Tensor, S: Tensor, growth: float, widest: float
) -> tuple[Tensor, Tensor]:
    """``G`` and ``S`` after a step of recursive least squares on ``|x - G z|^2 / |x|^2``, whose error was ``y``.

    ``x`` and ``y`` are ``(B, M, F)``, ``z`` is ``(B, D, F)`` and ``G`` is ``(B, M, D, F)``. ``S S^H``, from
    ``(B, D, D, F)``, is the inverse covariance of ``z`` in Potter's form, which rounding cannot make indefinite. It
    forgets by the factor ``growth``, but only until its trace is ``widest``, so silence cannot blow it up.
    """
    power = abs2(x).mean(1, keepdim=True)
    scale = (power > 0) * nonzero(power + PAST_FLOOR * abs2(z).mean(1, keepdim=True)).rsqrt()
    row = (S * (z * scale).conj()[:, :, None]).sum(1)  # z^H S
    gain, share = filter_frame(S, row.conj()), (1 + abs2(row).sum(1, keepdim=True)).reciprocal()
    G = G + (y * (scale * share))[:, :, None] * gain.conj()[:, None]
    S = S - (gain * (share / (1 + share.sqrt())))[:, :, None] * row[:, None]
    return G, S * (widest / abs2(S.detach()).sum((1, 2), keepdim=True)).clamp(max=growth).sqrt()
