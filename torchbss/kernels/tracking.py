"""Specifies the primitive of a live stream. With a single frame, bins are the last axis."""

import torch
from torch import Tensor

from torchbss.kernels.rules import LOADING, iss


def track(
    x: Tensor, scale: Tensor, weights: Tensor, W: Tensor, V: Tensor, penalty: Tensor, amounts: Tensor, reference: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Moves covariances towards a frame and sweeps once. Returns the frame's outputs, the new ``W`` and the new ``V``.

        V_n <- V_n + rate (weights_n scale x x^H - V_n)
        W   <- source steering on V_n + mean(diag V_n) (loading I + price penalty_n), unless rate is zero

    ``x`` is ``(B, M, F)``, real ``scale`` is ``(B, 1, F)`` and real ``weights`` are ``(B, M, 1)``. ``W`` is
    ``(B, M, M, F)``, ``V`` is ``(B, M, M, M, F)`` and ``penalty`` is ``(M, M, M, F)``, or a single zero at no price.
    ``amounts``, ``(B, 3, 1)``, holds rate, loading and price. The outputs are as
    channel ``reference``, ``(B, 1, 1)``, hears them.
    """
    rate, loading, price = amounts[..., None, None, None].unbind(1)
    V = V + rate * ((weights * scale)[:, :, None, None] * (x[:, :, None] * x[:, None].conj())[:, None] - V)
    size = V.diagonal(0, 2, 3).real.mean(-1)[:, :, None, None]
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)[..., None]
    loaded = V + (size * loading + LOADING) * identity + size * price * penalty
    W = torch.where(rate[..., 0] > 0, iss(W.movedim(-1, 1), loaded.movedim(-1, 1), None).movedim(1, -1), W)
    mixing = torch.linalg.inv_ex(W.movedim(-1, 1)).inverse.movedim(1, -1)
    return mixing.take_along_dim(reference[..., None], 1)[:, 0] * (W * x[:, None]).sum(2), W, V
