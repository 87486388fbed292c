"""The separators of pyroomacoustics, which take (frame, freq, channel). Options go to them."""

from typing import Any

from pyroomacoustics import bss
from torch import Tensor

from torchbss.experiments.baselines import in_numpy


def auxiva(mixture: Tensor, sample_rate: int, n_sources: int, n_fft: int | None = None, **options: Any) -> Tensor:
    return in_numpy(lambda X: bss.auxiva(X.T.copy(), n_sources, **options).T, mixture, sample_rate, n_fft)


def ilrma(mixture: Tensor, sample_rate: int, n_sources: int, n_fft: int | None = None, **options: Any) -> Tensor:
    """On the first microphones, since it gives a source for each."""
    return in_numpy(lambda X: bss.ilrma(X[:n_sources].T.copy(), n_sources, **options).T, mixture, sample_rate, n_fft)


def fastmnmf2(mixture: Tensor, sample_rate: int, n_sources: int, n_fft: int | None = None, **options: Any) -> Tensor:
    return in_numpy(lambda X: bss.fastmnmf2(X.T.copy(), n_sources, **options).T, mixture, sample_rate, n_fft)
