"""The image method (Allen and Berkley, 1979) for many rooms at once, in plain torch on any device.

It follows pyroomacoustics, which is the reference: the same images, delay filters and high-pass filter. Each image adds
to two neighbouring phases of a finely divided sample, and the phases are filtered afterwards, all images together.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from torchbss.experiments.rooms import SPEED_OF_SOUND, Shoebox

PHASES, DELAY_TAPS, HIGH_PASS_HERTZ = 20, 81, 10.0  # pyroomacoustics' defaults
RINGING_SECONDS = 0.25  # of that high-pass filter
AT_A_TIME = 2**24  # images or phases of all responses together, which bounds the memory


def simulate_rooms(rooms: Sequence[Shoebox], n_taps: int, device: torch.device | str = "cpu") -> list[Tensor]:
    """Each room's first taps, ``(..., mic, n_taps)``. The rooms share a sample rate and a number of microphones.

    >>> room = Shoebox(np.array([6, 5, 3]), 0.2, np.array([[3, 2, 1], [3.1, 2, 1]]), np.array([[2, 3, 1]]), 8000)
    >>> simulate_rooms([room], 3000)[0].shape
    torch.Size([1, 2, 3000])
    """
    counts, rate, n_mics = [room.sources.size // 3 for room in rooms], rooms[0].sample_rate, len(rooms[0].mics)
    absorptions, orders = np.repeat([room.walls for room in rooms], counts, 0).T
    sizes, mics = (np.repeat([getattr(room, name) for room in rooms], counts, 0) for name in ("size", "mics"))
    sources = np.concatenate([room.sources.reshape(-1, 3) for room in rooms])
    # The filter runs backwards too, so images after the last tap still count.
    length = n_taps + round(RINGING_SECONDS * rate)
    n_fft = next_fast_len(length + round(RINGING_SECONDS * rate), real=True)
    filters, responses = _filters(n_fft, rate, device), torch.empty(len(sources), n_mics, n_taps, device=device)
    by_order, step = np.argsort(orders), max(AT_A_TIME // (n_mics * (PHASES + 1) * n_fft), 1)
    for rows in (by_order[start : start + step] for start in range(0, len(orders), step)):
        columns = [torch.tensor(x[rows], device=device) for x in (sizes, mics, sources, absorptions, orders)]
        phases = _arrivals(columns, int(orders[rows].max()), rate, length)
        responses[rows] = torch.fft.irfft((torch.fft.rfft(phases, n_fft) * filters).sum(2), n_fft)[..., :n_taps]
    shapes = ((*room.sources.shape[:-1], n_mics, n_taps) for room in rooms)
    return [own.view(shape) for own, shape in zip(responses.split(counts), shapes, strict=True)]


def _arrivals(columns: list[Tensor], most: int, rate: int, length: int) -> Tensor:
    """``(source, mic, PHASES + 1, length)``: the sum of ``reflection^order / distance`` at each delay."""
    sizes, mics, sources, absorptions, orders = columns
    steps = torch.arange(-most, most + 1, device=sizes.device)
    images = torch.where(steps % 2 == 0, sources[..., None], sizes[..., None] - sources[..., None])
    squares = ((images + steps * sizes[..., None])[:, None] - mics[..., None]).square().float()
    bounces = steps.abs().short()
    lattice = (bounces[:, None, None] + bounces[:, None] <= most - bounces).nonzero()
    decays = (1 - absorptions[:, None]).sqrt() ** steps[most:] * (steps[most:] <= orders[:, None])
    # In double precision, the order in which a GPU's threads add does not show in the result.
    sums = sizes.new_zeros(*mics.shape[:2], (length + 1) * (PHASES + 1), dtype=torch.double)
    for cells in lattice.split(max(AT_A_TIME // mics[..., 0].numel(), 1)):
        distances = sum(squares[:, :, axis, cells[:, axis]] for axis in range(3)).sqrt()  # type: ignore[union-attr]
        amplitudes = decays[:, None, (cells - most).abs().sum(1)] / distances
        delays = (distances * (PHASES * rate / SPEED_OF_SOUND)).clamp_(max=PHASES * length)
        places, later = delays.long(), delays.frac() * amplitudes
        places += places // PHASES
        sums.scatter_add_(2, places, amplitudes - later)
        sums[..., 1:].scatter_add_(2, places, later)
    return sums.unflatten(2, (-1, PHASES + 1))[:, :, :length].mT.float()


def _filters(n_fft: int, rate: int, device: torch.device | str) -> Tensor:
    """Spectra ``(PHASES + 1, freq)``: each phase's windowed sinc, through a Butterworth high-pass both ways."""
    taps, phases = (torch.arange(count, device=device) for count in (DELAY_TAPS, PHASES + 1))
    sincs = torch.sinc(taps - DELAY_TAPS // 2 - phases[:, None] / PHASES)
    warped = torch.tan(torch.pi * torch.fft.rfftfreq(n_fft, device=device)) / np.tan(np.pi * HIGH_PASS_HERTZ / rate)
    return torch.fft.rfft(sincs * torch.hann_window(DELAY_TAPS, False, device=device), n_fft) / (1 + warped**-4)
