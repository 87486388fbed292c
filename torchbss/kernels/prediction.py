"""Specifies the primitives that remove from each frame what earlier frames predict: WPE's and T-ISS's.

Signals are ``(B, M, F, T)``; real weights are ``(B, M or 1, F or 1, T)``.

The past ``u`` of ``x`` is every channel at the lags ``delay`` to ``delay + taps - 1``, and zero before the first frame.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels.reference import demix
from torchbss.kernels.rules import abs2

QUIET = 1e-9  # a weighted energy under this is silence, for signals whose power is near one
LARGEST_LU = 128  # after torch.set_num_threads, MKL's batched LU fails or hangs on larger matrices


def past(X: Tensor, taps: int, delay: int) -> Tensor:
    """A view ``(B, M, F, taps, T)``, the oldest lag first."""
    return pad(X, (delay + taps - 1, 0)).unfold(-1, X.shape[-1], 1)[..., :taps, :]


def regress_on_past(target: Tensor | None, X: Tensor, weights: Tensor, taps: int, delay: int, loading: float) -> Tensor:
    """``G = (sum_t target u^H) (sum_t weights u u^H)^-1``, as ``(B, F, taps, M, M)``: newest lag, input, output.

    The default target is ``weights x``. The diagonal of the normal equations grows by the fraction ``loading``.
    """
    u = past(X, taps, delay).flip(3).permute(0, 2, 3, 1, 4).flatten(2, 3)
    u = u.to(precision_for(u.shape[2], X.dtype))
    normal = (u * weights.transpose(1, 2)).conj() @ u.mT
    right = u.conj() @ (weights * X if target is None else target).permute(0, 2, 3, 1).to(u.dtype)
    return solved(normal, right, loading).to(X.dtype).unflatten(2, (taps, -1))


def precision_for(unknowns: int, dtype: torch.dtype) -> torch.dtype:
    """With many unknowns, rounding in single precision could leave no Cholesky factor."""
    return torch.cdouble if unknowns > LARGEST_LU else dtype


def solved(normal: Tensor, right: Tensor, loading: float) -> Tensor:
    normal = normal + torch.diag_embed(loading * normal.diagonal(0, -2, -1).real + QUIET)
    if normal.shape[-1] <= LARGEST_LU:
        return torch.linalg.solve_ex(normal, right).result
    root = torch.linalg.cholesky_ex(normal).L
    return torch.linalg.solve_triangular(root.mH, torch.linalg.solve_triangular(root, right, upper=False), upper=True)


def subtract_past(Y: Tensor, G: Tensor, X: Tensor, delay: int) -> Tensor:
    """``y - G u``."""
    return (Y - torch.einsum("bfimn,bmfit->bnft", G.flip(2), past(X, G.shape[2], delay))).contiguous()


def prediction_error(X: Tensor, weights: Tensor, taps: int, delay: int, loading: float) -> Tensor:
    """``x - G u`` for the ``G`` that minimises ``sum_t weights |x - G u|^2``. All channels share the weights."""
    return subtract_past(X, regress_on_past(None, X, weights, taps, delay, loading), X, delay)


def steer_from_past(W: Tensor, Y: Tensor, X: Tensor, weights: Tensor, taps: int, delay: int) -> Tensor:
    """``y = W y`` and then, for each element ``u_k`` of the past of ``X`` in turn,

    y_n -= u_k sum_t weights_n y_n u_k^* / sum_t weights_n |u_k|^2.
    """
    return _steered(demix(W, Y), X, weights, taps, delay)


def _steered(Y: Tensor, X: Tensor, weights: Tensor, taps: int, delay: int) -> Tensor:
    for channel in past(X, taps, delay).split(1, 1):
        for u in channel.unbind(-2):
            energy = (weights * abs2(u)).sum(-1, keepdim=True) + QUIET
            Y = Y - u * ((weights * Y * u.conj()).sum(-1, keepdim=True) / energy)
    return Y


def steer_from_past_backward(
    Y: Tensor, X: Tensor, weights: Tensor, grad: Tensor, taps: int, delay: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the steps that follow ``y = W y``, in ``Y``, ``X`` and ``weights``."""
    return torch.func.vjp(partial(_steered, taps=taps, delay=delay), Y, X, weights)[1](grad)
