"""Measures of what goes wrong while recording. Each takes a batch, ignores what is masked, and never reads the device.

Time is counted in ticks of 2 ms, short frames of 16 ticks and long frames of 64. Frames do not overlap.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d, pad

from torchbss import stft
from torchbss.kernels.rules import abs2

TICK_SECONDS, SHORT, LONG = 0.002, 16, 64
TINY = 1e-20  # of power, in a signal that peaks near one
LOUD_SHARE, LOUD_FRAMES = 0.08, 24  # a recording's loud level is held for this share of it, and at least so long
TOO_LOUD, TOO_STRANGE = 14.0, 15.0  # dB over that level
FALLEN = 30.0  # dB
BANDS, SEGMENTS, FEWEST_FRAMES = 16, 8, 6
SAME_ROOM, LEAST_GAIN = 0.2, 0.7  # a correlation; dB
SLIGHT_GAIN, LONG_WAVES = 0.15, slice(12, 76)  # dB; the bins of a long frame from about 100 to 600 Hz
LEAST_LATE, SURELY_LATE, MOST_LATE = 0.001, 0.003, 0.05  # seconds


def tick_size(sample_rate: float) -> int:
    return stft.frame_size(TICK_SECONDS, sample_rate)


def decibels(power: Tensor) -> Tensor:
    return 10 * (power + TINY).log10()


def median(values: Tensor, mask: Tensor) -> Tensor:
    """Over the last axis, which is kept. NaN where all is masked, so that no comparison holds."""
    return torch.where(mask, values, torch.nan).nanmedian(-1, keepdim=True).values


def over_loud_level(power: Tensor, mask: Tensor) -> Tensor:
    """Each short frame's dB over the level that the loudest ones sustain. Digital silence does not count."""
    power = power * mask
    count = (power > 1e-9 * power.amax(-1, keepdim=True)).sum(-1, keepdim=True)
    rank = (LOUD_SHARE * count).clamp_min(LOUD_FRAMES).minimum(count / 3).long()
    level = decibels(power.sort(descending=True).values.gather(-1, rank))
    return decibels(power) - level - 10 * (1 - count / 128).clamp_min(0)  # a short clip may hold just one syllable


def echoes(phases: Tensor) -> Tensor:
    """A cross-correlation with its peaks cut down, or another talker would pass for a delay: a talker's fingerprint."""
    correlation = torch.fft.irfft(phases)
    sizes = correlation.abs()
    return (correlation / (1.5 * sizes.mean(-1, keepdim=True) + 0.005 * sizes.amax(-1, keepdim=True) + 1e-3)).clamp(
        -1, 1
    )


@dataclass(frozen=True)
class Symptoms:
    """Of ``x``, ``(B, M, sample)``, whose channels are ``present``, ``(B, M, tick)``, in whole long frames."""

    x: Tensor
    present: Tensor
    sample_rate: float
    anchor: int  # the channel with which the others are compared

    @classmethod
    def of(cls, x: Tensor, lengths: Tensor | None, sample_rate: float, anchor: int) -> "Symptoms":
        tick, samples = tick_size(sample_rate), x.shape[-1]
        x = pad(x.detach().float(), (0, -samples % (tick * LONG)))
        ends = tick * torch.arange(1, x.shape[-1] // tick + 1, device=x.device)
        present = ends <= (samples if lengths is None else lengths[:, None, None])
        return cls(x, present.expand(*x.shape[:2], -1), sample_rate, anchor)

    def frames(self, ticks: int) -> Tensor:
        return self.x.unflatten(-1, (self.present.shape[-1] // ticks, -1))

    def whole(self, ticks: int) -> Tensor:
        return self.present.unflatten(-1, (-1, ticks)).all(-1)

    def _spectra(self, ticks: int, highest: float, taper: float) -> Tensor:
        frames = self.frames(ticks)
        size = frames.shape[-1]
        window = torch.hann_window(size, device=frames.device).mul(1 / taper).clamp_max(1)
        bins = min(size // 2, max(int(highest * size / self.sample_rate), 2 * BANDS))
        return torch.fft.rfft(frames * window)[..., : bins + 1]

    @cached_property
    def extremes(self) -> tuple[Tensor, Tensor]:
        """Each tick's lowest and highest sample."""
        return self.frames(1).amin(-1), self.frames(1).amax(-1)

    @cached_property
    def swing(self) -> Tensor:
        return (self.extremes[1] - self.extremes[0]) * self.present

    @cached_property
    def relative_swing(self) -> Tensor:
        """Over the channel's mean, to which no tick adds more than a few times its share."""
        count, kept = (self.swing > 0).sum(-1, keepdim=True).clamp_min(1), self.swing
        for _ in range(3):
            mean = kept.sum(-1, keepdim=True) / count
            kept = kept.minimum(3 * mean)
        return self.swing / (mean + 1e-12)

    @cached_property
    def prominence(self) -> Tensor:
        """``(B, M, tick)``: a channel's relative swing over the greatest that another has nearby; 0 without another."""
        nearby = max_pool1d(self.relative_swing, 5, 1, 2)
        greatest = nearby.amax(1, keepdim=True)
        others = torch.where(nearby < greatest, greatest, (nearby * (nearby < greatest)).amax(1, keepdim=True))
        return self.relative_swing * (others > 0) / (others + 1e-12) * ((nearby == greatest).sum(1, keepdim=True) == 1)

    @cached_property
    def lone(self) -> Tensor:
        """``(B, M, tick)``: loud, and in no other channel, even in the long waves that no head casts a shadow in."""
        levels = decibels(self._speech_power)
        levels = levels - median(levels - levels[:, self.anchor, None], self.whole(SHORT)).nan_to_num()
        lead = levels - levels.masked_fill(~self.whole(SHORT), -torch.inf).topk(2, 1).values[:, 1:]
        return (self.prominence > 5) & (self.relative_swing > 2.5) & (lead > 10).repeat_interleave(SHORT, -1)

    @cached_property
    def flat(self) -> Tensor:
        """``(B, M, tick)``: constant while another channel is not."""
        constant = self.extremes[0] == self.extremes[1]
        return constant & self.present & ~constant.all(1, keepdim=True)

    @cached_property
    def at_limit(self) -> Tensor:
        """``(B, M, tick)``: reaches the channel's lowest or highest value."""
        low, high = self.extremes
        return ((low == low.amin(-1, keepdim=True)) | (high == high.amax(-1, keepdim=True))) & self.present

    @cached_property
    def power(self) -> Tensor:
        """``(B, M, short frame)``."""
        return torch.linalg.vector_norm(self.frames(SHORT), dim=-1).square()

    @cached_property
    def loudness(self) -> Tensor:
        """``(B, M, short frame)`` in dB over each channel's loud level."""
        return over_loud_level(self.power, self.present.unflatten(-1, (-1, SHORT)).any(-1))

    @cached_property
    def short_spectra(self) -> Tensor:
        return self._spectra(SHORT, 1200, 0.3)

    @cached_property
    def _speech_power(self) -> Tensor:
        return abs2(self.short_spectra[..., 4:]).sum(-1)

    @cached_property
    def activity(self) -> Tensor:
        """As :attr:`loudness`, but deaf to an offset."""
        return over_loud_level(self._speech_power, self.whole(SHORT))

    @cached_property
    def shortfall(self) -> Tensor:
        """``(B, M, short frame)``: the dB by which a channel's activity is under the greatest."""
        return (self.activity.amax(1, keepdim=True).clamp_max(0) - self.activity) * self.whole(SHORT)

    @cached_property
    def strangeness(self) -> Tensor:
        """``(B, short frame)``: the loudness of the whitened channels, ``(sum_f sqrt(x^H C_f^-1 x))^2``.

        It shows what no sound in the room could cause, such as wind or distortion, even at the level of speech.
        ``C`` is a step of Tyler's estimator, so that such frames do not hide in it.
        """
        X, mask = self.short_spectra.permute(0, 3, 1, 2).contiguous(), self.whole(SHORT).all(1)
        weights, identity = mask.float(), torch.eye(X.shape[2], device=X.device)
        for _ in range(2):
            C = (X * weights[:, None, None]) @ X.mH
            power = C.diagonal(0, -2, -1).real.mean(-1)[..., None, None]
            floor = 1e-4 * power + 1e-4 * power.mean(1, keepdim=True) + TINY
            white = torch.view_as_real(torch.linalg.inv_ex(C + floor * identity).inverse @ X) * torch.view_as_real(X)
            distance = (white[..., 0] + white[..., 1]).sum(2).clamp_min(0).sqrt().sum(1).square()
            excess = over_loud_level(distance, mask)
            weights = mask * 10 ** (-0.2 * (excess - 3).clamp_min(0))
        lasting = avg_pool1d(excess[:, None].clamp_min(-10), 5, 1, 2)[:, 0]
        return torch.where(excess > 6 + self.loudness.amax(1).clamp_min(0), excess.maximum(lasting + 4), excess)

    @cached_property
    def spectra(self) -> Tensor:
        """``(B, M, long frame, freq)``."""
        return self._spectra(LONG, 8000, 1.0)

    @cached_property
    def _bin_power(self) -> Tensor:
        return abs2(self.spectra)

    @cached_property
    def hertz(self) -> Tensor:
        size = self.frames(LONG).shape[-1]
        return torch.arange(self.spectra.shape[-1], device=self.x.device) * (self.sample_rate / size)

    @cached_property
    def bands(self) -> Tensor:
        """``(B, M, long frame, band)`` in dB, over the lowest quarter of :attr:`spectra`."""
        width = max(self.spectra.shape[-1] // (4 * BANDS), 1)
        return decibels(self._bin_power[..., width : width * (BANDS + 1)].unflatten(-1, (BANDS, width)).sum(-1))

    @cached_property
    def levels(self) -> Tensor:
        return self.bands.mean(-1)

    @cached_property
    def sounding(self) -> Tensor:
        """``(B, M, long frame)``: present, and not digital silence."""
        return self.whole(LONG) & (self.levels > -80)

    @cached_property
    def paired(self) -> Tensor:
        return self.sounding & self.sounding[:, self.anchor, None]

    @cached_property
    def phases(self) -> Tensor:
        """``(B, M, long frame, freq)``: unit cross-spectra with the anchor, and zero unless both are sounding."""
        scale = (self._bin_power + TINY).rsqrt() * self.paired[..., None]
        unit = torch.view_as_complex(torch.view_as_real(self.spectra) * scale[..., None])
        return unit * unit[:, self.anchor, None].conj()

    @cached_property
    def windows(self) -> Tensor:
        """``(B, M, window, long frame)``: each start of the paired frames in eighths, and each inner quarter.

        A long recording also has windows that end near its start and its end.
        """
        place = ((self.paired.cumsum(-1) - 1) / self.paired.sum(-1, keepdim=True).clamp_min(1))[:, :, None]
        stops = torch.arange(1, SEGMENTS, device=place.device) / SEGMENTS
        ends = (stops[:2] / 4)[: 2 * (place.shape[-1] > 2 * SEGMENTS * FEWEST_FRAMES)]
        starts = torch.cat([stops[2:] - 2 / SEGMENTS, 0 * stops, 0 * ends, 0 * ends])
        stops = torch.cat([stops[2:], stops, ends, 1 - ends])
        return (place >= starts[:, None]) & (place < stops[:, None]) & self.paired[:, :, None]

    @cached_property
    def _sums(self) -> tuple[Tensor, Tensor]:
        """The phases summed over each window and over all frames."""
        masks = torch.cat([self.windows, self.paired[:, :, None]], 2).float()
        sums = torch.view_as_complex((masks @ torch.view_as_real(self.phases).flatten(-2)).unflatten(-1, (-1, 2)))
        return sums[:, :, :-1], sums[:, :, -1]

    @cached_property
    def coherence(self) -> Tensor:
        """``(B, M, freq)``: the mean of the phases."""
        return self._sums[1] / self.paired.sum(-1, keepdim=True).clamp_min(1)

    @cached_property
    def has_phase(self) -> Tensor:
        """``(B, M)``: it differs from the anchor in phase, as a microphone does and a panned mix does not."""
        return self.coherence.imag.abs().mean(-1) * self.paired.sum(-1).sqrt() > 0.9

    @cached_property
    def nearness(self) -> Tensor:
        """``(B, M)``: the coherence of long waves, which falls with the distance from the anchor."""
        band = (self.hertz > 200) & (self.hertz < 700)
        return (self.coherence.abs() * band).sum(-1) / band.sum()

    @cached_property
    def lags(self) -> Tensor:
        """The seconds of each point of an inverse transform of the phases."""
        size = 2 * self.spectra.shape[-1] - 2
        return torch.fft.fftfreq(size, device=self.x.device) * (self.frames(LONG).shape[-1] / self.sample_rate)

    def lateness(self, explained: Tensor | None) -> Tensor:
        """``(B, M)`` seconds, where they are more than the way to a microphone takes: ``explained``, if that is known.

        If not, less passes for late in a microphone that is near the anchor.
        """
        correlation = torch.fft.irfft(self.coherence).abs()
        peak, place = (correlation * (self.lags.abs() < MOST_LATE)).max(-1)
        lag = self.lags[place]
        is_clear = (peak > 8 * correlation.square().mean(-1).sqrt()) & (self.paired.sum(-1) >= FEWEST_FRAMES)
        if explained is not None:
            return lag * (is_clear & (lag.abs() > explained + LEAST_LATE / 2))
        least = (SURELY_LATE - 0.005 * (self.nearness - 0.45)).clamp(LEAST_LATE, SURELY_LATE)
        # Sound reaches microphones that are far apart from both sides.
        is_one_sided = (correlation * (self.lags * lag[..., None] < lag[..., None] ** 2 / 4)).amax(-1) < 0.35 * peak
        return lag * (is_clear & is_one_sided & (lag.abs() > least))

    @cached_property
    def _likeness(self) -> Tensor:
        """``(B, M, window, lag)``: how well the echoes inside each window match those outside, at each delay."""
        inside, total = self._sums
        sides = echoes(torch.stack([inside, total[:, :, None] - inside]))
        spectra, scale = torch.fft.rfft(sides), torch.linalg.vector_norm(sides, dim=-1).prod(0).clamp_min(100)
        return torch.fft.irfft(spectra[0] * spectra[1].conj()) * ((self._counts >= FEWEST_FRAMES) / scale)[..., None]

    @cached_property
    def _counts(self) -> Tensor:
        """The frames inside or outside each window, whichever are fewer."""
        counts = self.windows.sum(-1)
        return counts.minimum(self.paired.sum(-1, keepdim=True) - counts)

    @cached_property
    def has_echoes(self) -> Tensor:
        """``(B, M)``: it shows a room, as a mix of gains and delays does not."""
        return self._likeness[..., 0].amax(-1) > SAME_ROOM

    @cached_property
    def slips(self) -> tuple[Tensor, Tensor]:
        """``(B, M, window)`` each: the evidence, above 1 if it counts, that a window is delayed; and the seconds."""
        peak, place = self._likeness.max(-1)
        evidence = (peak / (0.8 * SAME_ROOM)).minimum((peak - self._likeness[..., 0]) / (SAME_ROOM / 2))
        return evidence, self.lags[place]

    @cached_property
    def ratios(self) -> Tensor:
        """``(B, M, long frame)`` dB over the anchor. The steadiest bands count most: those of long waves, as a rule."""
        ratios = (self.bands - self.bands[:, self.anchor, None]) * self.paired[..., None]
        both = (self.paired[..., 1:] & self.paired[..., :-1])[..., None]
        weights = ((ratios.diff(dim=2).abs() * both).sum(2, keepdim=True) + 1e-3) ** -3
        return (ratios * weights).sum(-1) / weights.sum(-1)

    @cached_property
    def steps(self) -> tuple[Tensor, Tensor]:
        """The same for a gain in dB: frames inside and outside a window hold the same talkers but two clear levels."""
        return self._two_levels(self.ratios, LEAST_GAIN)

    @cached_property
    def gains(self) -> tuple[Tensor, Tensor]:
        """``(B, M, long frame)`` each: a channel's dB over what the others predict, whoever speaks; and its precision.

        It is one Newton step on the cost of :mod:`torchbss.parts.changes`, in long waves, which predict best.
        """
        live = self.sounding.any(-1, keepdim=True)
        mask, count = (self.sounding | ~live).all(1)[:, None, None], live.sum(1)[..., None, None]
        X = self.spectra[..., LONG_WAVES].permute(0, 3, 1, 2) * live[:, None]
        U = (X * ((abs2(X).sum(2, keepdim=True) + TINY).rsqrt() * mask)).contiguous()
        loading = 1e-6 * (mask.sum(-1, keepdim=True) + 1) * torch.eye(U.shape[2], device=U.device)
        P = torch.linalg.inv_ex(U @ U.mH + loading).inverse
        terms = ((P @ U) * U.conj()).real
        scale = count / (terms.sum(2, keepdim=True) + TINY)
        curvature = (scale * P.diagonal(0, -2, -1).real[..., None] * abs2(U)).sum(1)
        return 8.686 * ((scale * terms - 1) * mask).sum(1) / (curvature + TINY) * live, curvature

    @cached_property
    def slight_steps(self) -> tuple[Tensor, Tensor]:
        """As :attr:`steps`, for those that the talkers' own differences in level would hide."""
        return self._two_levels(self.gains[0], SLIGHT_GAIN)

    def _two_levels(self, levels: Tensor, least: float) -> tuple[Tensor, Tensor]:
        ratios, masks = levels[:, :, None], (self.windows, self.paired[:, :, None] & ~self.windows)
        inside, outside = (median(ratios, mask) for mask in masks)
        spreads = [median((ratios - own).abs(), mask) for own, mask in zip((inside, outside), masks, strict=True)]
        step = (inside - outside)[..., 0]
        doubt = (spreads[0] + spreads[1])[..., 0] * (0.4 + 8 * self._counts.rsqrt())
        evidence = step.abs() / doubt.clamp_min(least)
        return evidence.nan_to_num() * (self._likeness[..., 0] > 0.75 * SAME_ROOM), step

    @cached_property
    def spreads(self) -> Tensor:
        """``(B, M, M)``: the dB by which the ratio of two channels' levels varies; infinite without common frames."""
        ratios = self.levels[:, :, None] - self.levels[:, None]
        mask = self.sounding[:, :, None] & self.sounding[:, None]
        spreads = median((ratios - median(ratios, mask)).abs(), mask)[..., 0]
        is_known = (mask.sum(-1) >= 2 * FEWEST_FRAMES) & ~torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
        return torch.where(is_known, spreads.maximum(spreads.mT), torch.inf)

    @cached_property
    def apart(self) -> Tensor:
        """``(B, M)``: its level follows no other channel's, while two others follow each other closely."""
        nearest = self.spreads.amin(-1)
        return (nearest > (4 * nearest.amin(-1, keepdim=True)).clamp_min(1.0)) & nearest.isfinite()

    def any(self, explained: Tensor | None) -> Tensor:
        """``(B,)``: whether an item needs a closer look."""
        signs = [
            self.flat,
            self.lone,
            self.at_limit.sum(-1) > 3,
            self.loudness > TOO_LOUD,
            self.shortfall > FALLEN,
            self.strangeness > TOO_STRANGE,
            self.lateness(explained) != 0,
            self.spreads < 0.01,
            self.power.sum(-1) <= 1e-5 * self.power.sum(-1).amax(-1, keepdim=True),
        ]
        if self.spectra.shape[2] >= 2 * FEWEST_FRAMES:
            signs += [self.slips[0] > 1, self.steps[0] > 1, self.slight_steps[0] > 1, self.apart]
        return torch.cat([sign.flatten(1) for sign in signs], 1).any(1)
