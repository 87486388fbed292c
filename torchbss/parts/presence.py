"""The part of the trained network that tells speech from other sound in one channel."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from torchbss.parts.network import triangles

FRAME_SECONDS = 0.064
BINS = 512  # that the network sees: up to 8 kHz
FLOOR = 1e-9  # of power, for the spectra of a mixture of unit power, divided by the frame's length
BANDS, WIDTH, DILATIONS = 96, 128, (1, 2, 4, 8, 1)


def in_bands(power: Tensor) -> Tensor:
    """``(B, F, T)`` as ``(B, band, T)``."""
    return triangles(BANDS, BINS, power) @ pad(power, (0, 0, 0, BINS - power.shape[1]))


class SpeechPresence(nn.Module):
    """The share of each band's power that is speech, from dilated convolutions over frames that overlap by half.

    It takes a thirtieth of the time of the rest of the network, so it can listen to a whole meeting.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.emit = nn.Conv1d(BANDS, WIDTH, 1), nn.Conv1d(WIDTH, BANDS, 1)
        self.layers = nn.ModuleList(nn.Conv1d(WIDTH, WIDTH, 3, padding=step, dilation=step) for step in DILATIONS)

    def odds(self, power: Tensor) -> Tensor:
        """Log odds ``(B, band, T)`` from ``(B, F, T)``, scaled as ``FLOOR`` says."""
        x = self.embed((in_bands(power) + 10 * FLOOR).log() * 0.3 + 3)
        for layer in self.layers:
            x = x + silu(layer(x))
        return self.emit(silu(x))

    def forward(self, power: Tensor) -> Tensor:
        """The shares at each point, ``(B, F, T)``. Those above 8 kHz are the top band's."""
        shares = triangles(BANDS, BINS, power).mT @ self.odds(power).sigmoid()
        return shares[:, torch.arange(power.shape[1], device=power.device).clamp(max=BINS - 1)]
