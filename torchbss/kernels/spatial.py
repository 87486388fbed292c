"""Specifies the primitives of spatial mixture models.

Signals are frame-major here, ``(B, M, T, F)``, so that the kernels hold a bin in each lane and sum no lanes. Spatial
covariances are ``(B, F, N, M, M)``. Each primitive is written on the given ``parts``, so that its backward pass
can run it on the fused kernels of the simpler ones.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels import reference
from torchbss.kernels.fused import arange

ANGULAR_LOADING, GAUSSIAN_LOADING = 1e-5, 1e-6
SILENCE = 1e-9  # a point's power, for a white signal
LEAST_ODDS, LEAST_COUNT = 1e-12, 1e-3


def identity_like(matrices: Tensor) -> Tensor:
    places = arange(matrices.shape[-1], matrices)
    return (places == places[:, None]).to(matrices.dtype)


def trace(matrices: Tensor) -> Tensor:
    """Real ``(..., 1, 1)``."""
    return matrices.diagonal(dim1=-2, dim2=-1).real.sum(-1)[..., None, None]


def log_determinant(matrices: Tensor) -> Tensor:
    """Of positive definite matrices, by elimination: for thousands of small ones this beats LAPACK."""
    total = matrices[..., 0, 0].real.log()
    while matrices.shape[-1] > 1:
        matrices = matrices[..., 1:, 1:] - matrices[..., 1:, :1] * (matrices[..., :1, 1:] / matrices[..., :1, :1].real)
        total = total + matrices[..., 0, 0].real.log()
    return total


def loaded_inverse(V: Tensor, loading: float, floor: float) -> tuple[Tensor, Tensor]:
    """The inverse and the log determinant of ``M V / (tr V + floor) + loading I``, for ``V``, ``(B, F, N, M, M)``."""
    return loaded_inverse_on(reference, V, loading, floor)


def loaded_inverse_on(parts: Any, V: Tensor, loading: float, floor: float) -> Any:
    V = V * (V.shape[-1] / (trace(V) + floor)) + loading * identity_like(V)
    V = (V + V.mH) / 2
    inverse = parts.inverse(V.flatten(1, 2)).view(V.shape)
    return (inverse + inverse.mH) / 2, log_determinant(V)


def cluster(X: Tensor, V: Tensor, counts: Tensor, activity: Tensor, n_iter: int) -> tuple[Tensor, Tensor, Tensor]:
    """``n_iter`` rounds of EM for a mixture of complex angular central Gaussians. Returns masks, ``V`` and ``counts``.

        q_n = x^H V_n^-1 x, with V_n scaled to a determinant of one
        mask_n ~ counts_n activity_n q_n^-M,   V_n = sum_t mask_n x x^H / q_n,   counts_n = sum_t mask_n

    ``counts`` is ``(B, F, N)``, masks are ``(B, N, T, F)``, and so is ``activity``, whose last axis may be one. Silent
    points belong to no class.
    """
    return cluster_on(reference, X, V, counts, activity, n_iter)


def cluster_on(parts: Any, X: Tensor, V: Tensor, counts: Tensor, activity: Tensor, n_iter: int) -> Any:
    X, M = X.mT.contiguous(), X.shape[1]
    for _ in range(n_iter):
        precisions, volumes = loaded_inverse_on(parts, V, ANGULAR_LOADING, SILENCE)
        q = parts.quadratic(precisions * (volumes / M).exp()[..., None, None], X, False).abs() + SILENCE
        least = q.detach().amin(1, keepdim=True)
        odds = ((q.amin(1, keepdim=True) / q) ** M + LEAST_ODDS) * (counts.mT[..., None] + LEAST_COUNT) * activity.mT
        masks = odds * ((least > 2 * SILENCE) / (odds.sum(1, keepdim=True) + LEAST_ODDS * LEAST_COUNT))
        V, counts = parts.covariance(X, masks / q), masks.sum(-1).mT
    return masks.mT, V, counts


def to_blocks(values: Tensor, length: int, axis: int) -> Tensor:
    """``(B, ...)`` as ``(B * block, ...)``, with the frames along negative ``axis`` cut into blocks of ``length``."""
    if length != values.shape[axis]:
        values = pad(values, (0, 0) * (-axis - 1) + (0, -values.shape[axis] % length))
    return values.unflatten(axis, (-1, length)).movedim(axis - 1, 1).flatten(0, 1).contiguous()


def from_blocks(blocks: Tensor, batch: int, frames: int, axis: int) -> Tensor:
    """The reverse of :func:`to_blocks`."""
    return blocks.unflatten(0, (batch, -1)).movedim(1, axis - 1).flatten(axis - 1, axis).narrow(axis, 0, frames)


def _precisions(parts: Any, R: Tensor, variances: Tensor) -> Tensor:
    """``C^-1``, ``(B, F, T, M, M)``."""
    C = torch.einsum("bntf,bfnijr->bftijr", variances, torch.view_as_real((R + R.mH) / 2))
    C = torch.view_as_complex(C.contiguous())
    return parts.inverse((C + (GAUSSIAN_LOADING * trace(C) + SILENCE) * identity_like(C)).flatten(1, 2)).view(C.shape)


def _times(matrices: Tensor, X: Tensor) -> Tensor:
    return (matrices * X.permute(0, 3, 2, 1)[..., None, :]).sum(-1).permute(0, 3, 1, 2).contiguous()


def gaussian_statistics(X: Tensor, R: Tensor, variances: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """What a step on ``x ~ N(0, C)``, ``C = sum_n variances_n R_n``, needs. With ``z = C^-1 x`` these are

        variances_n sqrt(z^H R_n z / tr(C^-1 R_n)),   A_n = sum_t variances_n z z^H,   B_n = sum_t variances_n C^-1

    At a maximum of the likelihood the first, ``(B, N, T, F)``, equals ``variances``, and ``A_n = B_n``. ``R``
    holds for ``block`` frames, so its first axis, and that of the sums, counts each item's blocks in turn.
    """
    return gaussian_statistics_on(reference, X, R, variances, block)


def gaussian_statistics_on(parts: Any, X: Tensor, R: Tensor, variances: Tensor, block: int) -> Any:
    (batch, _, frames, _), (X, variances) = X.shape, (to_blocks(part, block, -2) for part in (X, variances))
    precisions, R = _precisions(parts, R, variances), (R + R.mH) / 2
    Z, pairs = _times(precisions, X), torch.view_as_real(precisions)
    sizes = torch.einsum("bftijr,bfnijr->bntf", pairs, torch.view_as_real(R))
    B = torch.view_as_complex(torch.einsum("bntf,bftijr->bfnijr", variances, pairs).contiguous())
    ratios = parts.quadratic(R, Z, False).mT.abs() / (sizes.abs() + SILENCE)
    return (
        from_blocks(variances * (ratios + SILENCE).sqrt(), batch, frames, -2),
        parts.covariance(Z, variances.mT.contiguous()),
        B,
    )


def gaussian_filter(X: Tensor, R: Tensor, variances: Tensor, rows: Tensor, block: int) -> Tensor:
    """``variances_n rows_n C^-1 x``, ``(B, K, T, F)``, for the first K classes. ``rows`` is ``(B * block, F, K, M)``.

    With a row of each ``R_n``, this is the multichannel Wiener filter.
    """
    return gaussian_filter_on(reference, X, R, variances, rows, block)


def gaussian_filter_on(parts: Any, X: Tensor, R: Tensor, variances: Tensor, rows: Tensor, block: int) -> Any:
    Z = _times(_precisions(parts, R, to_blocks(variances, block, -2)), to_blocks(X, block, -2))
    return from_blocks(parts.demix(rows, Z).mT, len(X), X.shape[2], -2) * variances[:, : rows.shape[2]]


def covariance_step(R: Tensor, A: Tensor, B: Tensor, loading: float) -> Tensor:
    """``K R K^H + loading I`` with ``K = (I + B^-1 A) / 2``: positive definite, and nearly fixed where ``A = B``.

    EM moves a covariance of low rank by a small share of this step, and needs tens of iterations for each of these.
    """
    return covariance_step_on(reference, R, A, B, loading)


def covariance_step_on(parts: Any, R: Tensor, A: Tensor, B: Tensor, loading: float) -> Any:
    B = B + (GAUSSIAN_LOADING * trace(B) + SILENCE) * identity_like(B)
    K = (identity_like(R) + parts.inverse(B.flatten(1, 2)).view(B.shape) @ A) / 2
    return K @ R @ K.mH + loading * identity_like(R)
