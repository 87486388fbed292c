"""Specifies the primitives of a live stream. With so few frames at a time, bins are the last axis."""

import torch
from torch import Tensor

from torchbss.kernels.rules import abs2
from torchbss.kernels.spatial import SILENCE, identity_like, log_determinant, trace


def _loaded(matrices: Tensor, live: Tensor, loading: float) -> Tensor:
    """``(B, N, M, M, F)`` as ``(B, N, F, M, M)``: Hermitian, without dead channels, at unit trace, and then loaded."""
    matrices = matrices.movedim(-1, 2) * (live[:, :, None] * live[:, None])[:, None, None]
    matrices = (matrices + matrices.mH) / 2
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


def angular_distance(u: Tensor, V: Tensor, live: Tensor, loading: float) -> Tensor:
    """``u^H R_n^-1 u det(R_n)^(1/M)``, ``(B, N, F)``, whose power ``-M`` is the complex angular Gaussian's density.

    ``u`` is ``(B, M, F)``, and ``R_n`` is ``V_n``, from ``(B, N, M, M, F)``, at unit trace plus ``loading``.
    """
    R = _loaded(V, live, loading)
    forms = torch.einsum("bif,bnfij,bjf->bnf", u.conj(), _inverse(R), u).real
    return forms * (log_determinant(R) / u.shape[1]).exp()


def track(u: Tensor, A: Tensor, V: Tensor, weights: Tensor, amounts: Tensor) -> Tensor:
    """``kept_n V_n + weights_n u u^H + drawn_n a_n a_n^H + spread_n I``: covariances after one more frame.

    ``A`` is ``(B, N, M, F)``, ``weights`` are ``(B, N, F)``, and ``amounts``, ``(B, N, 3)``, the other factors.
    """
    kept, drawn, spread = amounts[..., None, None, None].unbind(2)
    seen = weights[:, :, None, None] * (u[:, :, None] * u[:, None].conj())[:, None]
    identity = torch.eye(u.shape[1], dtype=u.dtype, device=u.device)[..., None]
    return kept * V + seen + drawn * (A[:, :, :, None] * A[:, :, None].conj()) + spread * identity


def wiener_rows(V: Tensor, variances: Tensor, live: Tensor, reference: Tensor, loading: float) -> Tensor:
    """Row ``reference`` of ``v_n R_n (sum_k v_k R_k)^-1`` for each class but the last: ``(B, N - 1, M, F)``.

    ``R_n`` is as in :func:`angular_distance`, positive ``variances`` are ``(B, N, F)``, and ``reference`` is ``(B,)``.
    """
    R = _loaded(V, live, loading) * variances[..., None, None]
    rows = R[:, :-1].take_along_dim(reference.view(-1, 1, 1, 1, 1), 3)
    return (rows @ _inverse(R.sum(1, keepdim=True)))[:, :, :, 0].mT
