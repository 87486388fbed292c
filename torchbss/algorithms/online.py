"""Separation of a live stream."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss import geometry, stft
from torchbss.core.channels import DEAD, as_waveform, check_finite, live_reference
from torchbss.core.options import optional_count, whole_number
from torchbss.kernels import ops
from torchbss.kernels.rules import TINY
from torchbss.parts.whitening import whiten

FRAME_SECONDS = 0.128
PAUSE = 1e-2  # a frame this far under the recent power adapts the filters at half the rate
EMPTY_BAND = 1e-5  # of the mean power; quieter bins are not lifted further
QUIETEST = 1e-3  # of a source's recent power, which bounds its weights
LOADING = 1e-5
# While the memory is still filling, these hold the filters near the identity or near the given directions.
EARLY_LOADING, EARLY_PRIOR = 0.3, 1.0


def _nonzero(divisor: Tensor) -> Tensor:
    """One in place of zero. A tiny number there would overflow the gradient."""
    return torch.where(divisor > TINY, divisor, 1)


class OnlineState(NamedTuple):
    """All that a stream remembers. Its size is bounded, and no call changes it. B is the flattened batch."""

    pending: Tensor  # (..., channel, sample): input that later frames still need
    ready: Tensor  # (..., source, sample): finished output that is not due yet
    overlap: Tensor  # (B, source, n_fft - hop): output that later frames still add to
    filters: Tensor  # (B, channel, channel, freq)
    covariances: Tensor  # (B, channel, channel, channel, freq): one matrix for each row of the filters
    input_power: Tensor  # (B, channel, freq), a running mean
    output_power: Tensor  # (B, source, 1), a running mean
    filled: Tensor  # (B, 1, 1): the share of the memory that has heard sound


class OnlineSeparator(nn.Module):
    """Recursive AuxIVA with iterative source steering (Nakashima and Ono, 2022), for blocks of any size.

    ``y, state = separator(block, state)`` maps ``(..., channel, sample)`` to ``(..., source, sample)`` of the same
    length, ``latency`` samples late. Start with ``state=None``. How the stream is cut changes nothing. For each frame:

        V_n <- (1 - rate) V_n + rate x x^H / r_n,   r_n the power of output n over all bins
        W   <- one sweep of source steering on V

    ``rate`` falls to zero in a pause, so silence makes it forget nothing.

    Args:
        sample_rate: In hertz.
        n_sources: By default one for each azimuth, or else for each channel. Spare rows model a steady background.
        n_fft: The frame, which is also the latency. The default is 128 ms.
        memory: Seconds of sound after which the past counts for ``1 / e``. Less follows a moving talker sooner.
        mic_positions, azimuths: With both, output i is drawn to the talker at ``azimuths[i]`` degrees: every other
            row pays for what it passes from that direction.
        prior_weight: That price, relative to the signal.
        reference: The microphone whose level and phase the outputs take. If it is dead, the next live one stands in.

    >>> separator, state = OnlineSeparator(16000), None
    >>> for block in torch.randn(2, 4000).split(160, -1):
    ...     y, state = separator(block, state)
    >>> y.shape, separator.flush(state).shape, separator.latency
    (torch.Size([2, 160]), torch.Size([2, 2048]), 2048)
    """

    def __init__(
        self,
        sample_rate: float,
        n_sources: int | None = None,
        *,
        n_fft: int | None = None,
        memory: float = 3.0,
        mic_positions: Any = None,
        azimuths: Any = None,
        prior_weight: float = 0.01,
        reference: int = 0,
    ) -> None:
        super().__init__()
        if not (0 < sample_rate < math.inf and 0 < memory < math.inf and 0 <= prior_weight < math.inf):
            raise ValueError("sample_rate and memory must be positive, and prior_weight 0 or more")
        self.n_fft = optional_count("n_fft", n_fft) or stft.frame_size(FRAME_SECONDS, sample_rate)
        self.hop, self.latency = stft.hop_length(self.n_fft), self.n_fft
        window = torch.hann_window(self.n_fft, dtype=torch.float64)
        self.windows = nn.Buffer(
            torch.stack([window, window * self.hop / window.square().sum()]).float(), persistent=False
        )
        self.rate = -math.expm1(-self.hop / (sample_rate * memory))
        self.n_sources, self.reference = optional_count("n_sources", n_sources), whole_number("reference", reference, 0)
        self.positions = None if mic_positions is None else geometry.check_positions(mic_positions)
        self.prior_weight, pairs = prior_weight, None
        if azimuths is not None:
            if self.positions is None:
                raise ValueError("using azimuths needs mic_positions")
            azimuths, channels = geometry.check_azimuths(azimuths), len(self.positions)
            self.n_sources = whole_number("n_sources", self.n_sources or len(azimuths), len(azimuths), channels)
            hertz = stft.frequencies(self.n_fft, sample_rate, self.positions.float())
            steering = geometry.steering_vectors(self.positions, azimuths, hertz).detach()
            others = 1 - torch.eye(channels, len(azimuths)).to(steering)
            nulls = torch.einsum("nk,fik,fjk->nijf", others, steering, steering.conj()) / channels
            pairs = torch.view_as_real(nulls.contiguous())  # .double() and .to() would drop imaginary parts
        self.nulls = None if pairs is None else nn.Buffer(pairs, persistent=False)

    def forward(self, block: Any, state: OnlineState | None = None) -> tuple[Any, OnlineState]:
        """The next stretch of output and the state for the next call. NumPy in gives NumPy out."""
        if state is not None and np.shape(block) == (*state.pending.shape[:-1], 0):
            x = state.pending[..., :0]
        else:
            x = as_waveform(block)
            if not math.isfinite(x.detach().sum()):  # far quicker than the full check
                check_finite(x)
        state = self._first_state(x) if state is None else state
        if x.shape[:-1] != state.pending.shape[:-1]:
            raise ValueError(
                f"the stream's leading axes are {tuple(state.pending.shape[:-1])}, not {tuple(x.shape[:-1])}"
            )
        pending, ready = torch.cat([state.pending, x.to(state.pending)], -1), state.ready
        if pending.shape[-1] >= self.n_fft:
            pieces, frames = [ready], pending.unfold(-1, self.n_fft, self.hop).unbind(-2)
            with torch.autocast(x.device.type, enabled=False):
                for samples in frames:
                    finished, state = self._frame(samples.reshape(-1, *samples.shape[-2:]), state)
                    pieces.append(finished.reshape(*ready.shape[:-1], self.hop))
            pending, ready = pending[..., len(frames) * self.hop :].clone(), torch.cat(pieces, -1)
        y, state = ready[..., : x.shape[-1]], OnlineState(pending, ready[..., x.shape[-1] :].clone(), *state[2:])
        return y if isinstance(block, Tensor) else y.numpy(force=True), state

    def flush(self, state: OnlineState) -> Tensor:
        """The last ``latency`` samples of a stream that has ended."""
        return self(state.pending.new_zeros(*state.pending.shape[:-1], self.latency), state)[0]

    def _first_state(self, x: Tensor) -> OnlineState:
        batch, channels, bins = x.shape[:-2].numel(), x.shape[-2], self.n_fft // 2 + 1
        if self.positions is not None:
            geometry.check_positions(self.positions, channels)
        whole_number("reference", self.reference, 0, channels - 1)
        sources = whole_number("n_sources", self.n_sources or channels, 1, channels)
        identity = torch.eye(channels, dtype=x.dtype.to_complex(), device=x.device)
        return OnlineState(
            pending=x.new_zeros(*x.shape[:-1], self.n_fft - self.hop),
            ready=x.new_zeros(*x.shape[:-2], sources, self.hop),
            overlap=x.new_zeros(batch, sources, self.n_fft - self.hop),
            filters=identity[..., None].expand(batch, -1, -1, bins),
            covariances=identity.new_zeros(batch, channels, channels, channels, bins),
            input_power=x.new_zeros(batch, channels, bins),
            output_power=x.new_zeros(batch, sources, 1),
            filled=x.new_zeros(batch, 1, 1),
        )

    def _frame(self, samples: Tensor, state: OnlineState) -> tuple[Tensor, OnlineState]:
        """Learns from one frame, and returns the hop of output that it completes."""
        analysis, synthesis = self.windows.to(samples)
        x = torch.fft.rfft((samples - samples.mean(-1, keepdim=True)) * analysis)
        sources = state.overlap.shape[1]
        if sources < x.shape[1] and not (x.is_cpu and state.filled.all()):  # none may start on a dead channel
            rows = whiten(x.detach()[:, :, None]).usable_first().movedim(1, -1)
            state = state._replace(filters=torch.where(state.filled[..., None] > 0, state.filters, rows))
        Y, state = self._learn(x, state)
        summed = torch.addcmul(pad(state.overlap, (0, self.hop)), torch.fft.irfft(Y[:, :sources]), synthesis)
        return summed[..., : self.hop], state._replace(overlap=summed[..., self.hop :])

    def _learn(self, x: Tensor, state: OnlineState) -> tuple[Tensor, OnlineState]:
        power, channels, sources = (x * x.conj()).real, x.shape[1], state.overlap.shape[1]
        now = power.sum((1, 2), keepdim=True)
        rate = self.rate * now / _nonzero(now.add(state.input_power.sum((1, 2), keepdim=True), alpha=PAUSE))
        early = (1 - state.filled) * (1 - rate)
        filled = torch.addcmul(state.filled, rate, 1 - state.filled)
        rate = rate / _nonzero(filled)  # a plain mean until the memory is full
        input_power = state.input_power.lerp(power, rate)
        spectrum = input_power.mean(1, keepdim=True)
        scale = _nonzero(spectrum.add(spectrum.mean(2, keepdim=True), alpha=EMPTY_BAND)).reciprocal()

        y = (state.filters[:, :sources] * (x * scale.sqrt())[:, None]).sum(2)
        outputs = torch.view_as_real(y).flatten(2).square().sum(2, keepdim=True)
        output_power = state.output_power.lerp(outputs, rate)
        weights = (outputs / _nonzero(output_power) + QUIETEST).reciprocal()
        weights = pad(weights, (0, 0, 0, channels - sources), value=1)
        # The first weights come from poor filters, so they are forgotten faster.
        rate = torch.addcmul(rate, rate, early, value=2).clamp(max=0.5)
        if self.nulls is None:
            penalty, price = x.new_zeros(1, 1, 1, 1), 0 * rate
        else:
            penalty, price = torch.view_as_complex(self.nulls.to(rate)), self.prior_weight + EARLY_PRIOR * early**4
        amounts = torch.cat([rate, LOADING + EARLY_LOADING * early**8, price], 1)
        loudness = input_power.sum(2)
        reference = live_reference(loudness > DEAD * loudness.amax(1, keepdim=True), self.reference)[:, None, None]
        Y, W, V = ops.track(x, scale, weights, state.filters, state.covariances, penalty, amounts, reference)
        return Y, OnlineState(*state[:3], W, V, input_power, output_power, filled)
