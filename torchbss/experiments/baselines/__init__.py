"""What a table sets beside a method: the mixture, oracles, and other libraries. Each is a function like a user's."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchbss import stft

FRAME_SECONDS = 0.256


def mixture(mixture: Tensor, sample_rate: int, n_sources: int) -> Tensor:
    """Microphone 0, for every source."""
    return mixture[:, :1].expand(-1, n_sources, -1)


def on_spectra(separate: Callable[[Tensor], Tensor], x: Tensor, sample_rate: int, n_fft: int | None) -> Tensor:
    """A method of spectra (item, channel, freq, frame) on waveforms, by default with frames of 256 ms."""
    return stft.istft(separate(stft.stft(x, n_fft or stft.frame_size(FRAME_SECONDS, sample_rate))), x.shape[-1])


def in_numpy(separate: Callable[[np.ndarray], np.ndarray], x: Tensor, sample_rate: int, n_fft: int | None) -> Tensor:
    """The same for a method of one item (channel, freq, frame), in double precision and from a fixed random start."""

    def seeded(X: np.ndarray) -> np.ndarray:
        before = np.random.get_state()
        np.random.seed(0)  # pyroomacoustics takes no generator
        try:
            return separate(X)
        finally:
            np.random.set_state(before)

    return on_spectra(
        lambda X: torch.tensor(np.array(list(map(seeded, X.numpy())))), x.cpu().double(), sample_rate, n_fft
    )
