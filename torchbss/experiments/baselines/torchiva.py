"""The separators of torchiva, on the sweep's device. Options go to them."""

from typing import Any

from torch import Tensor
from torchiva import T_ISS, AuxIVA_IP

from torchbss.experiments.baselines import on_spectra


def auxiva(mixture: Tensor, sample_rate: int, n_sources: int, n_fft: int | None = None, **options: Any) -> Tensor:
    return on_spectra(AuxIVA_IP(n_src=n_sources, **options), mixture, sample_rate, n_fft)


def tiss(mixture: Tensor, sample_rate: int, n_sources: int, n_fft: int | None = None, **options: Any) -> Tensor:
    return on_spectra(T_ISS(n_src=n_sources, **options), mixture, sample_rate, n_fft)
