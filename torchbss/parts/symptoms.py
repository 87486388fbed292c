"""Measures of what goes wrong while recording. Each takes a batch, ignores what is masked, and never reads the device.

Time is counted in ticks of 2 ms, short frames of 16 ticks and long frames of 64. Frames do not overlap.
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss import stft
from torchbss.kernels.fused import fused
from torchbss.parts import level_symptoms as levels
from torchbss.parts import pair_symptoms as pairs
from torchbss.parts.level_symptoms import LONG, SHORT
from torchbss.parts.pair_symptoms import BANDS, FEWEST_FRAMES, SAME_ROOM, SEGMENTS

TICK_SECONDS = 0.002
TOO_LOUD, TOO_STRANGE = 14.0, 15.0  # dB over a recording's loud level
FALLEN = 30.0  # dB
LEAST_GAIN, SLIGHT_GAIN = 0.7, 0.15  # dB


def tick_size(sample_rate: float) -> int:
    return stft.frame_size(TICK_SECONDS, sample_rate)


@dataclass(frozen=True)
class Symptoms:
    """Of ``x``, ``(B, M, sample)``, whose channels are ``present``, ``(B, M, tick)``, in whole long frames."""

    x: Tensor
    present: Tensor
    sample_rate: float
    anchor: int  # the channel with which the others are compared

    @classmethod
    def of(cls, x: Tensor, lengths: Tensor | None, sample_rate: float, anchor: int) -> "Symptoms":
        tick, x = tick_size(sample_rate), x.detach().float()
        padded = pad(x, (0, -x.shape[-1] % (tick * LONG)))
        present = levels.presence(padded[:, :1], x[:, :1], lengths, tick)
        return cls(padded, present.expand(*x.shape[:2], -1), sample_rate, anchor)

    def frames(self, ticks: int) -> Tensor:
        return self.x.unflatten(-1, (self.present.shape[-1] // ticks, -1))

    def _spectra(self, ticks: int, highest: float, taper: float) -> Tensor:
        size = (frames := self.frames(ticks)).shape[-1]
        bins = min(size // 2, max(int(highest * size / self.sample_rate), 2 * BANDS))
        return torch.fft.rfft(levels.tapered(frames, taper))[..., : bins + 1]

    @cached_property
    def ticks(self) -> levels.Ticks:
        return levels.of_ticks(self.frames(1), self.present)

    @cached_property
    def _short_spectra(self) -> Tensor:
        return self._spectra(SHORT, 1200, 0.3)

    @cached_property
    def short(self) -> levels.ShortFrames:
        return levels.of_short_frames(self.frames(SHORT), self._short_spectra, self.present)

    @cached_property
    def lone(self) -> Tensor:
        ticks = self.ticks.prominence, self.ticks.relative_swing
        return levels.lone_ticks(self.short.speech, *ticks, self.present, self.anchor)

    @cached_property
    def strangeness(self) -> Tensor:
        """``(B, short frame)``: the loudness of the whitened channels, ``(sum_f sqrt(x^H C_f^-1 x))^2``.

        It shows what no sound in the room could cause, such as wind or distortion, even at the level of speech.
        ``C`` is a step of Tyler's estimator, so that such frames do not hide in it.
        """
        X, weights = self._short_spectra, self.short.complete
        for _ in range(2):
            precision = torch.linalg.inv_ex(levels.scatter(X, weights)).inverse
            excess, weights = levels.whitened_excess(X, precision, self.short.complete, self.short.loudness)
        return excess

    @cached_property
    def spectra(self) -> Tensor:
        """``(B, M, long frame, freq)``."""
        return self._spectra(LONG, 8000, 1.0)

    @property
    def _frame_seconds(self) -> float:
        return self.frames(LONG).shape[-1] / self.sample_rate

    @cached_property
    def hertz(self) -> Tensor:
        return torch.arange(self.spectra.shape[-1], device=self.x.device) / self._frame_seconds

    @cached_property
    def long(self) -> pairs.LongFrames:
        frames, bins = self.spectra.shape[2:]
        width, is_long = max(bins // (4 * BANDS), 1), frames > 2 * SEGMENTS * FEWEST_FRAMES
        return pairs.of_long_frames(self.spectra, self.present, self.anchor, width, is_long)

    @cached_property
    def phases(self) -> Tensor:
        """``(B, M, long frame, freq)``: unit cross-spectra with the anchor, and zero unless both are sounding."""
        return pairs.unit_cross_spectra(self.spectra, self.long.paired, self.anchor)

    @cached_property
    def _sums(self) -> tuple[Tensor, Tensor, Tensor]:
        sums = (self.long.selections @ torch.view_as_real(self.phases).flatten(-2)).unflatten(-1, (-1, 2))
        return pairs.both_sides(torch.view_as_complex(sums), self.long.paired, 1 / self._frame_seconds)

    @property
    def coherence(self) -> Tensor:
        """``(B, M, freq)``: the mean of the phases."""
        return self._sums[1]

    @property
    def nearness(self) -> Tensor:
        """``(B, M)``: the coherence of long waves, which falls with the distance from the anchor."""
        return self._sums[2]

    @cached_property
    def has_phase(self) -> Tensor:
        """``(B, M)``: it differs from the anchor in phase, as a microphone does and a panned mix does not."""
        return self.coherence.imag.abs().mean(-1) * self.long.paired.sum(-1).sqrt() > 0.9

    def lateness(self, explained: Tensor | None) -> Tensor:
        """``(B, M)`` seconds, where they are more than the way to a microphone takes: ``explained``, if that is known.

        If not, less passes for late in a microphone that is near the anchor.
        """
        correlation, explained = (
            torch.fft.irfft(self.coherence),
            None if explained is None else torch.atleast_2d(explained),
        )
        return pairs.late_seconds(correlation, self.long.paired, self.nearness, explained, self._frame_seconds)

    @cached_property
    def _likeness(self) -> Tensor:
        """``(B, M, window, lag)``: how well the echoes inside each window match those outside, at each delay."""
        sides = pairs.echoes(self._sums[0])
        return torch.fft.irfft(pairs.matched_sides(sides, torch.fft.rfft(sides), self.long.counts))

    @cached_property
    def has_echoes(self) -> Tensor:
        """``(B, M)``: it shows a room, as a mix of gains and delays does not."""
        return self._likeness[..., 0].amax(-1) > SAME_ROOM

    @cached_property
    def slips(self) -> tuple[Tensor, Tensor]:
        """``(B, M, window)`` each: the evidence, above 1 if it counts, that a window is delayed; and the seconds."""
        return pairs.slipped(self._likeness, self._frame_seconds)

    @cached_property
    def steps(self) -> tuple[Tensor, Tensor]:
        """The same for a gain in dB: frames inside and outside a window hold the same talkers but two clear levels."""
        return self._two_levels(self.long.ratios, LEAST_GAIN)

    @cached_property
    def gains(self) -> tuple[Tensor, Tensor]:
        """``(B, M, long frame)`` each: a channel's dB over what the others predict, whoever speaks; and its precision.

        It is one Newton step on the cost of :mod:`torchbss.parts.changes`, in long waves, which predict best.
        """
        U, scatter = pairs.unit_long_waves(self.spectra[..., pairs.LONG_WAVES], self.long.sounding)
        return pairs.predicted_gains(U, torch.linalg.inv_ex(scatter).inverse, self.long.sounding)

    @cached_property
    def slight_steps(self) -> tuple[Tensor, Tensor]:
        """As :attr:`steps`, for those that the talkers' own differences in level would hide."""
        return self._two_levels(self.gains[0], SLIGHT_GAIN)

    def _two_levels(self, values: Tensor, least: float) -> tuple[Tensor, Tensor]:
        long = self.long
        return pairs.two_levels(values, long.windows, long.paired, long.counts, self._likeness[..., 0], least)

    @cached_property
    def _spreads(self) -> tuple[Tensor, Tensor]:
        return pairs.level_spreads(self.long.levels, self.long.sounding)

    @property
    def spreads(self) -> Tensor:
        """``(B, M, M)``: the dB by which the ratio of two channels' levels varies; infinite without common frames."""
        return self._spreads[0]

    @property
    def apart(self) -> Tensor:
        """``(B, M)``: its level follows no other channel's, while two others follow each other closely."""
        return self._spreads[1]

    def any(self, explained: Tensor | None) -> Tensor:
        """``(B,)``: whether an item needs a closer look."""
        ticks, short = (self.ticks.flat, self.lone, self.ticks.at_limit), self.short
        found = _suspect(
            *ticks,
            short.power,
            short.loudness,
            short.shortfall,
            self.strangeness,
            self.lateness(explained),
            self.spreads,
        )
        if self.spectra.shape[2] < 2 * FEWEST_FRAMES:
            return found
        return _changed(found, self.slips[0], self.steps[0], self.slight_steps[0], self.apart)


def _either(*signs: Tensor) -> Tensor:
    return reduce(lambda a, b: a | b, (sign.any(tuple(range(1, sign.ndim))) for sign in signs))


@fused
def _suspect(
    flat: Tensor,
    lone: Tensor,
    at_limit: Tensor,
    power: Tensor,
    loudness: Tensor,
    shortfall: Tensor,
    strangeness: Tensor,
    lateness: Tensor,
    spreads: Tensor,
) -> Tensor:
    is_dead = power.sum(-1) <= 1e-5 * power.sum(-1).amax(-1, keepdim=True)
    by_level = loudness > TOO_LOUD, shortfall > FALLEN, strangeness > TOO_STRANGE
    return _either(flat, lone, at_limit.sum(-1) > 3, is_dead, *by_level, lateness != 0, spreads < 0.01)


@fused
def _changed(found: Tensor, slips: Tensor, steps: Tensor, slight_steps: Tensor, apart: Tensor) -> Tensor:
    return found | _either(slips > 1, steps > 1, slight_steps > 1, apart)
