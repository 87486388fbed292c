"""The image method (Allen and Berkley, 1979) for many rooms at once, in plain torch on any device.

It follows pyroomacoustics, which is the reference: the same images, delay filters and high-pass filter. Each image adds
to two neighbouring phases of a finely divided sample, and the phases are filtered afterwards, all images together.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from torchbss.core.devices import card_memory
from torchbss.experiments.rooms import SPEED_OF_SOUND, Shoebox
from torchbss.kernels.fused import fused

PHASES, DELAY_TAPS, HIGH_PASS_HERTZ = 20, 81, 10.0  # pyroomacoustics' defaults
RINGING_SECONDS = 0.25  # of that high-pass filter
AT_A_TIME = 2**24  # images or phases of all responses together, which bounds the memory
CARD_SHARE = 2048  # bytes of a large GPU for each of them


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
    at_a_time, by_order = max(AT_A_TIME, card_memory(device) // CARD_SHARE), np.argsort(orders)
    columns = [torch.tensor(x[by_order], device=device) for x in (sizes, mics, sources, absorptions, orders)]
    lattice, rows = _lattice(int(orders.max()), device), torch.tensor(by_order, device=device)
    for start in range(0, len(orders), step := max(at_a_time // (n_mics * (PHASES + 1) * n_fft), 1)):
        most = int(orders[by_order[own := slice(start, start + step)]].max())
        cells = lattice[:, : (2 * most + 1) * (2 * most**2 + 2 * most + 3) // 3] + most
        pieces = cells[None].split(max(at_a_time // (step * n_mics), 1), 2)
        phases = _arrivals([x[own] for x in columns], pieces, most, rate, length)
        responses[rows[own]] = torch.fft.irfft((torch.fft.rfft(phases, n_fft) * filters).sum(2), n_fft)[..., :n_taps]
    shapes = ((*room.sources.shape[:-1], n_mics, n_taps) for room in rooms)
    return [own.view(shape) for own, shape in zip(responses.split(counts), shapes, strict=True)]


def _lattice(most: int, device: torch.device | str) -> Tensor:
    """``(3, image)``: how many rooms away each image is along each axis. Those of lower order come first."""
    bounces = torch.arange(-most, most + 1, device=device).abs().short()
    cells = (bounces[:, None, None] + bounces[:, None] <= most - bounces).nonzero().T - most
    return cells[:, cells.abs().sum(0).argsort(stable=True)]


def _arrivals(columns: list[Tensor], pieces: Sequence[Tensor], most: int, rate: int, length: int) -> Tensor:
    """``(source, mic, PHASES + 1, length)``: the sum of ``reflection^order / distance`` at each delay."""
    sizes, mics, sources, absorptions, orders = columns
    steps = torch.arange(-most, most + 1, device=sizes.device)
    images = torch.where(steps % 2 == 0, sources[..., None], sizes[..., None] - sources[..., None])
    squares = ((images + steps * sizes[..., None])[:, None] - mics[..., None]).square().float()
    decays = (1 - absorptions[:, None]).sqrt() ** steps[most:] * (steps[most:] <= orders[:, None])
    # In double precision, the order in which a GPU's threads add does not show in the result.
    sums = sizes.new_zeros(*mics.shape[:2], (length + 1) * (PHASES + 1), dtype=torch.double)
    for cells in pieces:
        places, earlier, later = _shares(squares, decays, cells, rate, length)
        sums.scatter_add_(2, places, earlier)
        sums[..., 1:].scatter_add_(2, places, later)
    return sums.unflatten(2, (-1, PHASES + 1))[:, :, :length].mT.float()


@fused
def _shares(squares: Tensor, decays: Tensor, cells: Tensor, rate: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """``(source, mic, image)``: the phase before each arrival, and what goes to that phase and to the next."""
    distances = squares.take_along_dim(cells[:, None], -1).sum(2).sqrt()
    bounces = (cells - (decays.shape[1] - 1)).abs().sum(1)
    amplitudes = decays.take_along_dim(bounces, -1)[:, None] / distances
    delays = (distances * (PHASES * rate / SPEED_OF_SOUND)).clamp(max=PHASES * length)
    places, later = delays.long(), (delays - delays.floor()) * amplitudes
    return places + places // PHASES, amplitudes - later, later


def _filters(n_fft: int, rate: int, device: torch.device | str) -> Tensor:
    """Spectra ``(PHASES + 1, freq)``: each phase's windowed sinc, through a Butterworth high-pass both ways."""
    taps, phases = (torch.arange(count, device=device) for count in (DELAY_TAPS, PHASES + 1))
    sincs = torch.sinc(taps - DELAY_TAPS // 2 - phases[:, None] / PHASES)
    warped = torch.tan(torch.pi * torch.fft.rfftfreq(n_fft, device=device)) / np.tan(np.pi * HIGH_PASS_HERTZ / rate)
    return torch.fft.rfft(sincs * torch.hann_window(DELAY_TAPS, False, device=device), n_fft) / (1 + warped**-4)
