"""Removes late echoes from a stream, a frame at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchbss.algorithms.online.levels import live_channels, nonzero, squared

TAPS, DELAY = 4, 2  # in hops
MEMORY = 20.0  # seconds
UNCERTAINTY = 0.01  # the variance of a tap before any sound, and the most that it grows back to
FLOOR = 0.01  # of the past's power, which bounds a point's weight


class Echo(NamedTuple):
    """D is taps times channels."""

    history: tuple[Tensor, ...]  # (B, M, F) each, the newest first
    taps: Tensor  # (B, M, D, F)
    root: Tensor  # (B, D, D, F): S, where S S^H is the inverse of the past's weighted covariance


class OnlineWPE(nn.Module):
    """Weighted prediction error by recursive least squares (Yoshioka et al., 2009), on frames ``(B, M, F)``.

        y = x - G z,   z the earlier frames,   G minimises the running sum of |y|^2 / |x|^2

    The inverse covariance is kept as Potter's square root, so rounding cannot make it indefinite, and it forgets only
    while it is smaller than at the start, so silence cannot blow it up. A hop is ``seconds``, or ``steps`` frames.
    """

    def __init__(self, seconds: float, steps: int) -> None:
        super().__init__()
        self.growth, self.steps = math.exp(seconds / MEMORY), steps

    def forward(self, x: Tensor, echo: Echo | None, learns: bool) -> tuple[Tensor, Echo]:
        echo = self._start(x) if echo is None else echo
        past, powers = torch.cat(echo.history[DELAY * self.steps - 1 :: self.steps], 1), squared(x)
        y = x - (echo.taps * past[:, None]).sum(2) * live_channels(powers)[..., None]
        echo = echo._replace(history=(x, *echo.history[:-1]))
        return y, self._learned(y, powers, past, echo) if learns else echo

    def _start(self, x: Tensor) -> Echo:
        (batch, channels, bins), size = x.shape, TAPS * x.shape[1]
        root = math.sqrt(UNCERTAINTY) * torch.eye(size, dtype=x.dtype, device=x.device)[..., None]
        history = (torch.zeros_like(x),) * ((DELAY + TAPS - 1) * self.steps)
        return Echo(history, x.new_zeros(batch, channels, size, bins), root.repeat(batch, 1, 1, bins))

    def _learned(self, y: Tensor, powers: Tensor, past: Tensor, echo: Echo) -> Echo:
        power = powers.mean(1, keepdim=True)
        scale = (power > 0) * nonzero(power + FLOOR * squared(past).mean(1, keepdim=True)).rsqrt()
        row = (echo.root * (past * scale).conj().resolve_conj()[:, :, None]).sum(1)  # z^H S
        gain = (echo.root * row.conj().resolve_conj()[:, None]).sum(2)  # S S^H z
        share = (1 + squared(row).sum(1, keepdim=True)).reciprocal()
        taps = torch.addcmul(echo.taps, (y * (scale * share))[:, :, None], gain.conj()[:, None])
        root = torch.addcmul(echo.root, (gain * (share / (1 + share.sqrt())))[:, :, None], row[:, None], value=-1)
        spread = torch.view_as_real(root.detach()).flatten(1, 2).square().sum(1, keepdim=True).sum(-1)
        growth = (past.shape[1] * UNCERTAINTY / spread).clamp(max=self.growth)
        return Echo(echo.history, taps, root * growth.sqrt()[:, None].to(root))
