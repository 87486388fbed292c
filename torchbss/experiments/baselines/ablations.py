"""Our own methods with a stage taken out, to show what it is worth."""

from typing import Any

from torch import Tensor

import torchbss


def map_ica_unaligned(
    mixture: Tensor, sample_rate: int, n_sources: int, mic_positions: Any, azimuths: Any, n_fft: int | None = None
) -> Tensor:
    layer = torchbss.Separator(sample_rate, n_sources, "map_ica", mic_positions, azimuths, n_fft)
    del layer.recipe["align"]
    return layer.to(mixture.device)(mixture)
