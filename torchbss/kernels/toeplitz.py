"""Specifies the least-squares fits of BSS Eval, whose normal equations are block Toeplitz."""

import math

import torch
from torch import Tensor

GROUP = 64  # lags a step of the recursion: on a GPU, each step is dozens of launches
# On the correlations of references of unit energy. With an empty band, the recursion breaks down near 1e-11.
LOADING = 1e-9


def explained_power(among: Tensor, against: Tensor) -> Tensor:
    """The power (..., output) of each output's least-squares fit by filtered references, from their correlations
    (..., lag, reference, reference) among themselves and (..., lag, reference, output) with the outputs.

    This is r^T R^-1 r for a block Toeplitz R. Schur's recursion finds R's Cholesky factor a group of lags at a time,
    without forming R: `forward` and `backward` correlate the later groups with two prediction errors. Keeping those
    errors white is what makes it as accurate as a dense solve when a band is empty.
    """
    n_lags, n = among.shape[-3:-1]
    group = math.gcd(n_lags, GROUP)
    size, lags = group * n, torch.arange(n_lags, device=among.device)
    two_sided = torch.cat([among, among[..., 1:group, :, :].flip(-3).mT], -3)
    column = two_sided[..., lags[:, None] - lags[:group], :, :].transpose(-3, -2).flatten(-2).flatten(-3, -2)
    column.diagonal(0, -2, -1).add_(LOADING)
    backward = _whitened(column, column[..., :size, :])
    forward, rest = backward[..., size:, :], against.flatten(-3, -2)
    total, identity = torch.zeros_like(rest[..., 0, :]), torch.eye(size, dtype=among.dtype, device=among.device)
    while True:
        known = torch.cat([rest[..., :size, :], forward[..., :size, :]], -1) if forward.shape[-2] else rest
        solved = torch.linalg.solve_triangular(backward[..., :size, :], known, upper=False)
        fit, reflection = solved.tensor_split([rest.shape[-1]], -1)
        total += fit.square().sum(-2)
        if not forward.shape[-2]:
            return total
        rest = rest[..., size:, :] - backward[..., size:, :] @ fit
        forward, backward = (
            forward[..., size:, :] - backward[..., size:-size, :] @ reflection,
            backward[..., :-size, :] - forward @ reflection.mT,
        )
        forward = _whitened(forward, identity - reflection.mT @ reflection)
        backward = _whitened(backward, identity - reflection @ reflection.mT)


def _whitened(correlations: Tensor, covariance: Tensor) -> Tensor:
    """Correlations (..., any, size) with a vector of this covariance, once that vector is made white."""
    factor = torch.linalg.cholesky_ex(covariance).L
    return torch.linalg.solve_triangular(factor.mT, correlations, upper=True, left=False)
