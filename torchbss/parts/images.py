"""Each source as every microphone hears it, from the sources at one of them."""

import torch
from torch import Tensor

from torchbss.core.precision import full_precision
from torchbss.kernels import ops
from torchbss.kernels.rules import abs2

LOADING, FLOOR = 1e-4, 1e-10  # of each source's power, and for signals that peak near one


def transfer_functions(X: Tensor, S: Tensor) -> Tensor:
    """``argmin_A sum_t |x - A s|^2`` in each bin, ``(B, F, M, N)``, for the spectra of :func:`share_out`."""
    covariance = ops.correlate(S, S)
    loading = torch.diag_embed(LOADING * covariance.diagonal(0, -2, -1).real + FLOOR)
    with full_precision(X):
        return ops.correlate(X, S) @ ops.inverse(covariance + loading)


def share_out(X: Tensor, S: Tensor) -> Tensor:
    """Splits spectra ``X``, ``(B, M, F, T)``, among the signals ``S``, ``(B, N, F, T)``, as ``(B, N, M, F, T)``.

        c_n = a_n s_n + |s_n|^2 / sum_k |s_k|^2 (x - A s),   A = argmin sum_t |x - A s|^2 in each bin

    The columns ``a_n`` are relative transfer functions. What they miss, such as late echo, is shared by power.
    """
    mixing, power = transfer_functions(X, S), abs2(S)
    rest = (power / (power.sum(1, keepdim=True) + FLOOR**2))[:, :, None] * (X - ops.demix(mixing, S))[:, None]
    return torch.addcmul(rest, mixing.permute(0, 3, 2, 1)[..., None], S[:, :, None])
