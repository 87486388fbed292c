"""Removes late echoes from a stream, a frame at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchbss.kernels import ops

TAPS, DELAY = 4, 2  # in hops
MEMORY = 20.0  # seconds
UNCERTAINTY = 0.01  # the variance of a tap before any sound, and the most that it grows back to


class Echo(NamedTuple):
    """D is taps times channels."""

    history: tuple[Tensor, ...]  # (B, M, F) each, the newest first
    taps: Tensor  # (B, M, D, F)
    root: Tensor  # (B, D, D, F): S, where S S^H is the inverse of the past's weighted covariance


class OnlineWPE(nn.Module):
    """Weighted prediction error by recursive least squares (Yoshioka et al., 2009), on frames ``(B, M, F)``.

        y = x - G z,   z the earlier frames,   G minimises the running sum of |y|^2 / |x|^2

    A hop is ``seconds``, or ``steps`` frames.
    """

    def __init__(self, seconds: float, steps: int) -> None:
        super().__init__()
        self.growth, self.steps = math.exp(seconds / MEMORY), steps

    def forward(self, x: Tensor, echo: Echo | None, learns: bool) -> tuple[Tensor, Echo]:
        echo = self._start(x) if echo is None else echo
        past, live = torch.cat(echo.history[DELAY * self.steps - 1 :: self.steps], 1), ops.unit_frame(x, 0)[3]
        y = torch.addcmul(x, ops.filter_frame(echo.taps, past), live[..., None], value=-1)
        taps, root = echo.taps, echo.root
        if learns:
            taps, root = ops.regress_frame(x, y, past, taps, root, self.growth, past.shape[1] * UNCERTAINTY)
        return y, Echo((x, *echo.history[:-1]), taps, root)

    def _start(self, x: Tensor) -> Echo:
        (batch, channels, bins), size = x.shape, TAPS * x.shape[1]
        root = math.sqrt(UNCERTAINTY) * torch.eye(size, dtype=x.dtype, device=x.device)[..., None]
        history = (torch.zeros_like(x),) * ((DELAY + TAPS - 1) * self.steps)
        return Echo(history, x.new_zeros(batch, channels, size, bins), root.repeat(batch, 1, 1, bins))
