"""What the command learns of a recording's talkers while its blocks go by."""

import torch

from torchbss.core.channels import DEAD
from torchbss.core.turns import Turn, Turns, joined
from torchbss.pipeline.separation import Separation


class Survey:
    """Each source's turns and direction, and how much of the sound is nobody's."""

    def __init__(self, n_sources: int, sample_rate: float, has_directions: bool) -> None:
        self.sample_rate, self.has_directions = sample_rate, has_directions
        self.azimuths: list[float | None] = [None] * n_sources
        self.prominence = torch.zeros(n_sources, dtype=torch.float64)
        self.parts: list[Turn] = []
        self.samples, self.energy, self.left_over = 0, 0.0, 0.0

    def add(self, block: Separation) -> None:
        start, size = self.samples / self.sample_rate, block.sources.shape[-1]
        self.parts += [Turn(source, start + first, start + last) for source, first, last in block.segments]
        self.samples += size
        rest = block.background.double() - block.background.mean()
        self.energy += float((rest + block.sources.sum(0)).square().sum())
        self.left_over += float(rest.square().sum())
        if self.has_directions and len(block.sources):  # from the block in which a source stands out most
            power = block.sources.double().var(-1, correction=0)
            prominence = torch.where(power > DEAD * power.max(), size * power.square() / power.sum(), 0)
            for (source,) in (prominence > self.prominence).nonzero().tolist():
                self.azimuths[source] = round(float(block.azimuths[source]), 1)
                self.prominence[source] = prominence[source]

    @property
    def turns(self) -> Turns:
        return joined(self.parts, 1e-3)

    @property
    def background_share(self) -> float:
        return self.left_over / self.energy if self.energy else 0
