"""The separators of ssspy. They give a source for each microphone, so they get the first ones. Options go to them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from ssspy.bss.fdica import AuxLaplaceFDICA
from ssspy.bss.ilrma import GaussILRMA
from ssspy.bss.iva import AuxLaplaceIVA
from torch import Tensor

from torchbss.experiments.baselines import in_numpy


def _separate(
    kind: Callable,
    mixture: Tensor,
    sample_rate: int,
    n_sources: int,
    n_fft: int | None = None,
    n_iter: int = 100,
    **options: Any,
) -> Tensor:
    def separate(X: np.ndarray) -> np.ndarray:
        return kind(record_loss=False, **options)(X[:n_sources].copy(), n_iter=n_iter)

    return in_numpy(separate, mixture, sample_rate, n_fft)


def _seeded_ilrma(n_basis: int = 2, **options: Any) -> GaussILRMA:
    return GaussILRMA(n_basis, rng=np.random.default_rng(0), **options)


auxiva, fdica, ilrma = (partial(_separate, kind) for kind in (AuxLaplaceIVA, AuxLaplaceFDICA, _seeded_ilrma))
