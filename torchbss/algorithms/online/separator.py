"""The live separator: cuts a stream into frames, and runs its parts on each."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from torchbss import geometry, stft
from torchbss.algorithms.online.echo import OnlineWPE
from torchbss.algorithms.online.levels import Levels, measure
from torchbss.algorithms.online.mixture import Classes, Mixture
from torchbss.algorithms.online.places import Places, Seats
from torchbss.algorithms.online.windows import spectra, window_pair
from torchbss.core.channels import MAX_SOURCES, as_waveform, check_finite
from torchbss.core.options import optional_count, whole_number
from torchbss.core.precision import full_precision
from torchbss.kernels import ops

FRAME_SECONDS = 0.128
SHORTEST_LATENCY = 0.016
LISTENING = 2  # hops between two looks for the talkers' places
ELEVATION = 15.0  # degrees: mouths are seldom level with the array
CausalModel = Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]


def _unchanged(frame: Tensor, *_: Any) -> tuple[Tensor, None]:
    return frame, None


class OnlineState(NamedTuple):
    """All that a stream remembers. Its size is bounded, and no call changes it. B is the flattened batch."""

    pending: Tensor  # (..., channel, sample): input that later frames still need
    ready: Tensor  # (..., source, sample): finished output that is not due yet
    overlap: Tensor  # (B, source, sample): output that later frames still add to
    filters: Tensor  # (B, source, channel, freq)
    turn: int  # frames since the last look for places
    n_directed: int  # the first so many outputs have a given azimuth
    levels: Levels
    seats: Seats
    classes: Classes
    echo: Any = None  # the dereverberation's own
    model: Any = None  # the model's own

    @property
    def activity(self) -> Tensor:
        """``(..., source)``: how likely each talker is to be speaking in the newest frame. Over 0.5 means yes."""
        return self.classes.activity[:, : self.ready.shape[-2]].reshape(self.ready.shape[:-1])

    def detach(self) -> "OnlineState":
        """The same state without its graph, for training on one stretch at a time."""
        return tree_map_only(Tensor, Tensor.detach, self)


class OnlineSeparator(nn.Module):
    """Separates talkers from each other and from noise as they speak, in blocks of any size.

    ``y, state = separator(block, state)`` maps ``(..., channel, sample)`` to ``(..., source, sample)`` of the same
    length, ``separator.latency`` samples late. Start with ``state=None``. How the stream is cut changes nothing.

    Talkers are found by the delays of their onsets, and take the outputs in the order in which they first speak. Each,
    and the noise, is a class of a complex angular Gaussian mixture (Ito et al., 2016). For each frame, ``u = x / |x|``:

        mask_n ~ prior_n / (det R_n (u^H R_n^-1 u)^M),   prior_n from the level, and from how u matches the delays
        R_n <- kept_n R_n + mask_n u u^H
        y_n = v_n R_n (sum_k v_k R_k)^-1 x,              v_n the recent mask_n |x|^2

    A class forgets only while it is heard, so a pause costs nothing. Gradients take the talkers' delays as given.

    Args:
        sample_rate: In hertz.
        n_sources: The most talkers. By default one for each azimuth, or else for each channel.
        latency: The longest delay in seconds, down to 0.016. By default it is the frame.
        n_fft: The frame that it learns on. The default is 128 ms.
        memory: Seconds of a talker's speech after which the past counts for ``1 / e``.
        mic_positions, azimuths: With both, output i is the talker at ``azimuths[i]`` degrees.
        prior_weight: How much a talker's direct path counts in ``R_n``, relative to what is heard.
        reference: The microphone whose level and phase the outputs take. While it is dead, the next one stands in.
        dereverberate: Whether to remove late echoes first, by recursive WPE.
        model: A causal last step, ``Y, own = model(Y, X, own)``, on one frame of the talkers, ``(B, source, freq)``,
            and of the microphones, ``(B, channel, freq)``. ``own`` is its state, and None at first.
            ``CausalRefiner.load()`` is a trained one.

    >>> separator, state = OnlineSeparator(16000, latency=0.016), None
    >>> for block in torch.randn(2, 4000).split(160, -1):
    ...     y, state = separator(block, state)
    >>> y.shape, separator.flush(state).shape, separator.latency, state.activity.shape
    (torch.Size([2, 160]), torch.Size([2, 256]), 256, torch.Size([2]))
    """

    def __init__(
        self,
        sample_rate: float,
        n_sources: int | None = None,
        *,
        latency: float | None = None,
        n_fft: int | None = None,
        memory: float = 3.0,
        mic_positions: Any = None,
        azimuths: Any = None,
        prior_weight: float = 0.01,
        reference: int = 0,
        dereverberate: bool = False,
        model: CausalModel | None = None,
    ) -> None:
        super().__init__()
        if not (0 < sample_rate < math.inf and 0 < memory < math.inf and 0 <= prior_weight < math.inf):
            raise ValueError("sample_rate and memory must be positive, and prior_weight 0 or more")
        if latency is not None and not SHORTEST_LATENCY <= latency <= 1:
            raise ValueError(f"latency is in seconds, from {SHORTEST_LATENCY} to 1, not {latency}")
        self.n_fft = optional_count("n_fft", n_fft) or stft.frame_size(FRAME_SECONDS, sample_rate)
        self.sample_rate, self.hop = sample_rate, stft.hop_length(self.n_fft)
        allowed = self.n_fft if latency is None else max(int(latency * sample_rate + 1e-6), 2)
        analysis, synthesis, self.step = window_pair(self.n_fft, self.hop, allowed)
        self.analysis, self.synthesis = nn.Buffer(analysis, persistent=False), nn.Buffer(synthesis, persistent=False)
        self.latency, self.model = len(synthesis), _unchanged if model is None else model
        self.echo = OnlineWPE(self.hop / sample_rate, self.hop // self.step) if dereverberate else _unchanged
        self.places = Places(sample_rate, self.n_fft, LISTENING * self.hop)
        self.mixture = Mixture(sample_rate, self.n_fft, self.hop, memory, prior_weight)
        self.n_sources, self.reference = optional_count("n_sources", n_sources), whole_number("reference", reference, 0)
        self.positions = None if mic_positions is None else geometry.check_positions(mic_positions).detach()
        self.directions = None if azimuths is None else self._delays(geometry.check_azimuths(azimuths))
        if self.directions is not None:
            known = len(self.directions)
            self.n_sources = whole_number("n_sources", self.n_sources or known, known, MAX_SOURCES)

    def forward(self, block: Any, state: OnlineState | None = None, *, azimuths: Any = None) -> tuple[Any, OnlineState]:
        """The next stretch of output and the state for the next call. NumPy in gives NumPy out.

        ``azimuths`` replace the directions of the first outputs, from this block on.
        """
        if state is not None and np.shape(block)[-1:] == (0,):
            x = state.pending.new_empty(np.shape(block))
        else:
            x = as_waveform(block)
            if not math.isfinite(x.sum().item()):  # far quicker than the full check
                check_finite(x)
        state = self._first_state(x) if state is None else state
        (*axes, length), (*expected, held) = x.shape, state.pending.shape
        if axes != expected:
            raise ValueError(f"the stream's leading axes are {tuple(expected)}, not {tuple(axes)}")
        if azimuths is not None:
            state = self._directed(state, self._delays(geometry.check_azimuths(azimuths)))
        pending, ready = torch.cat([state.pending, x.to(state.pending)], -1), state.ready
        if held + length < self.n_fft:
            y, ready = ready[..., :length], ready[..., length:]
        else:
            pieces, frames = [ready], pending.unfold(-1, self.n_fft, self.step).unbind(-2)
            with full_precision(x):
                for samples in frames:
                    finished, state = self._frame(samples.reshape(-1, axes[-1], self.n_fft), state)
                    pieces.append(finished.reshape(*axes[:-1], -1, self.step))
            pending, ready = pending[..., len(frames) * self.step :].clone(), torch.cat(pieces, -1)
            y, ready = ready[..., :length], ready[..., length:].clone()
        return y if isinstance(block, Tensor) else y.numpy(force=True), OnlineState(pending, ready, *state[2:])

    def flush(self, state: OnlineState) -> Tensor:
        """The last ``latency`` samples of a stream that has ended."""
        return self(state.pending[..., -1:].expand(*state.pending.shape[:-1], self.latency), state)[0]

    def prepare(self, channels: int, dtype: torch.dtype = torch.float32) -> None:
        """Compiles or loads the kernels now, so that the first block of a live stream does not wait for them."""
        silence = self.analysis.new_zeros(channels, self.n_fft, dtype=dtype)
        self(silence, self._first_state(silence)._replace(n_directed=0))  # a later block may give fewer azimuths

    def locate(self, state: OnlineState) -> Tensor:
        """Each talker's azimuth in degrees, ``(..., source)``, or NaN for an output that has no talker yet."""
        positions, sources = self._array(), state.ready.shape[-2]
        first, width = geometry.visible_span(positions)
        grid = (first + torch.arange(min(width + 1, 360)).to(state.pending)) % 360
        delays = state.seats.delays[:, :sources, None]
        errors = (delays - delays.mean(-1, keepdim=True) - self._delays(grid).to(grid)).square().sum(-1)
        found = torch.where(state.seats.taken[:, :sources] > 0, grid[errors.argmin(-1)], math.nan)
        return found.reshape(state.ready.shape[:-1])

    def _array(self) -> Tensor:
        if self.positions is None:
            raise ValueError("using azimuths needs mic_positions")
        return self.positions

    def _delays(self, azimuths: Tensor) -> Tensor:
        """``(azimuth, channel)`` in samples."""
        return -self.sample_rate * geometry.lead_times(self._array().to(azimuths), azimuths.detach(), ELEVATION).mT

    def _directed(self, state: OnlineState, delays: Tensor) -> OnlineState:
        whole_number("the number of azimuths", len(delays), 1, state.ready.shape[-2])
        return state._replace(n_directed=len(delays), seats=self.places.directed(state.seats, delays.to(state.pending)))

    def _first_state(self, x: Tensor) -> OnlineState:
        batch, channels, bins = x.shape[:-2].numel(), x.shape[-2], self.n_fft // 2 + 1
        if self.positions is not None:
            geometry.check_positions(self.positions, channels)
        whole_number("reference", self.reference, 0, channels - 1)
        sources = whole_number("n_sources", self.n_sources or channels, 1, MAX_SOURCES)
        seats = max(sources, 2)  # one talker is extracted from somebody else
        state = OnlineState(
            pending=x[..., :1].repeat_interleave(self.n_fft - self.step, -1),  # from zeros, an offset would click
            ready=x.new_zeros(*x.shape[:-2], sources, self.step),
            overlap=x.new_zeros(batch, sources, self.latency - self.step),
            filters=x.new_zeros(batch, sources, channels, bins, dtype=x.dtype.to_complex()),
            turn=0,
            n_directed=0,
            levels=Levels.start(x, batch, bins),
            seats=self.places.start(x, batch, seats, channels),
            classes=Classes.start(x, batch, seats, channels, bins),
        )
        return state if self.directions is None else self._directed(state, self.directions)

    def _frame(self, samples: Tensor, state: OnlineState) -> tuple[Tensor, OnlineState]:
        """Filters one frame, and returns the step of output that it completes."""
        steps = self.hop // self.step
        learns, turn = not state.turn % steps, (state.turn + 1) % (LISTENING * steps)
        x, echo = self.echo(spectra(samples, self.analysis), state.echo, learns)
        state = self._learn(samples, x, state) if learns else state
        Y, model = self.model(ops.filter_frame(state.filters, x), x, state.model)
        if Y.shape != (expected := (*state.overlap.shape[:2], x.shape[2])):
            raise ValueError(f"the model must return spectra of shape {expected}, not {tuple(Y.shape)}")
        y = torch.fft.irfft(Y)[..., -self.latency :]
        summed = torch.addcmul(pad(state.overlap, (0, self.step)), y, self.synthesis.to(samples))
        finished, overlap = summed.split_with_sizes((self.step, self.latency - self.step), -1)
        return finished, state._replace(overlap=overlap, turn=turn, echo=echo, model=model)

    def _learn(self, samples: Tensor, x: Tensor, state: OnlineState) -> OnlineState:
        frame, levels = measure(x, state.levels, self.reference, self.mixture.seconds)
        seats, known = state.seats, state.n_directed
        A = self.places.steering(seats)
        filters, classes = self.mixture(frame, A[:, :-1], seats.taken, state.classes)
        if not state.turn and known < seats.taken.shape[1]:
            seats = self.places(samples, frame, A, classes.whitening, seats, known)
        return state._replace(filters=filters[:, : state.overlap.shape[1]], levels=levels, seats=seats, classes=classes)
