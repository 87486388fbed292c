"""What went wrong with one recording: where each channel is of use, and how to correct it."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from torchbss.core.channels import live_reference, unusable_channels
from torchbss.kernels.rules import abs2
from torchbss.parts.bridging import Gap, longest_gap
from torchbss.parts.changes import Correction, find_change
from torchbss.parts.level_symptoms import LONG, SHORT, TINY, decibels, median, whole
from torchbss.parts.pair_symptoms import FEWEST_FRAMES, LEAST_LATE
from torchbss.parts.symptoms import FALLEN, TOO_LOUD, TOO_STRANGE, Symptoms, tick_size

MOST_CHANGES, DOUBT_TICKS = 6, 8  # the second is on each side of a change
FEWEST_TICKS = 500  # a channel with less is left out
IMPULSE_FRAMES = 2.6  # the effective duration of a bang, which no syllable is as short as
MOST_CLIPPED = 0.15  # of the frames; if more are, a fit cannot do without them
PANNED_AWAY, LOUD_POINTS = 1e-3, 0.05  # a channel's power over another's; the share of points that are asked
TIMES_NAMED = 3
SILENT, ONE_CHANNEL = "is silent", "has only one usable channel, so its talkers cannot be separated"


@dataclass(frozen=True)
class Fault:
    """``words`` about a channel, or about all for None, from ``start`` to ``stop`` seconds, or throughout for None."""

    channel: int | None
    words: str
    start: float | None = None
    stop: float = 0.0
    size: str = ""

    def later(self, seconds: float) -> "Fault":
        return self if self.start is None else replace(self, start=self.start + seconds, stop=self.stop + seconds)


def of_spans(spans: list[tuple[float, float, list[Fault]]]) -> list[Fault]:
    """A whole recording's faults from each span's start, stop and faults. A silent span is a pause."""
    sounding = [span for span in spans if Fault(None, SILENT) not in span[2]] or spans
    counts = Counter((fault.channel, fault.words) for *_, faults in sounding for fault in faults if fault.start is None)
    found = []
    for start, stop, faults in sounding:
        for fault in faults:
            if fault.start is not None or counts[fault.channel, fault.words] == len(sounding):
                found.append(fault)
            elif fault.channel is not None:
                found.append(replace(fault, words=fault.words.replace("dead", "absent"), start=start, stop=stop))
    return found


def in_words(faults: list[Fault]) -> list[str]:
    """A line for each kind of fault on each channel. Stretches that touch are one."""
    kinds: dict[tuple[int | None, str], list[Fault]] = {}
    for fault in sorted(faults, key=lambda fault: (fault.channel is None, fault.channel, fault.start or 0)):
        same = kinds.setdefault((fault.channel, fault.words), [])
        if same and (fault.start or 0) <= same[-1].stop + (0.5 if fault.size else 0.01):
            same[-1] = replace(
                same[-1], stop=same[-1].stop if fault.start == fault.stop else max(fault.stop, same[-1].stop)
            )
        else:
            same.append(fault)
    lines = []
    for (channel, words), same in kinds.items():
        times = ", ".join(filter(None, (f"{fault.size} {_when(fault)}".strip() for fault in same[:TIMES_NAMED])))
        more = f" and {len(same) - TIMES_NAMED} more times" * (len(same) > TIMES_NAMED)
        lines.append(f"{'the recording' if channel is None else f'channel {channel}'} {words} {times}{more}".strip())
    return lines


def _when(fault: Fault) -> str:
    if fault.start is None:
        return ""
    return (
        f"at {fault.start:.2f} s"
        if fault.stop - fault.start < 0.05
        else f"from {fault.start:.2f} to {fault.stop:.2f} s"
    )


def stretches(mask: Tensor) -> list[list[int]]:
    """The start and stop of each run of True."""
    return pad(mask.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()


def widened(mask: Tensor, by: int) -> Tensor:
    return max_pool1d(mask.float().view(-1, 1, mask.shape[-1]), 2 * by + 1, 1, by).view(mask.shape) > 0


def _grown(seeds: Tensor, within: Tensor) -> Tensor:
    """The runs of ``within`` that hold a seed."""
    labels = (~within).cumsum(0)
    return within & torch.isin(labels, labels[seeds & within])


@dataclass
class Diagnosis:
    """Of ``(channel, sample)`` on the CPU. Masks have a value for each tick.

    ``explained`` is the seconds that sound takes between each pair of microphones, if the array is known.
    """

    x: Tensor
    sample_rate: float
    reference: int
    explained: Tensor | None = None
    faults: list[Fault] = field(default_factory=list)
    corrections: list[Correction] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tick, self.length = tick_size(self.sample_rate), self.x.shape[-1]
        x = self.x.detach().cpu().double()
        x = x - x.mean(-1, keepdim=True)
        self._now = Symptoms.of((x / x.abs().max().clamp_min(1e-300))[None], None, self.sample_rate, self.reference)
        self._recorded = self._now.present[0, 0]
        self.present = torch.ones_like(self._now.present[0])  # (channel, tick)
        self.gaps = ~self.present  # where a channel recorded nothing
        self.gate = torch.ones(len(self._recorded))  # the gain under which outliers do not steer a fit
        self.impulses = torch.zeros_like(self._recorded)  # where what the gate takes away is no talker's
        self.idle = unusable_channels(x)  # a fit works round these itself
        if len(self.idle) == len(x):
            self.faults.append(Fault(None, SILENT))
            return
        self.faults += [Fault(channel, f"is {reason}") for channel, reason in self.idle.items()]
        self.present[[channel for channel, reason in self.idle.items() if reason == "dead"]] = False
        as_recorded = self._now
        self._find_gaps()
        self._find_clipping()
        self.present &= (self.present & self._recorded).sum(-1, keepdim=True) >= min(FEWEST_TICKS, self._count / 4)
        if not self.present.any():
            return
        self._find_changes()
        self._find_impostors(as_recorded)
        self._find_lateness()
        self._find_local_noise()
        self._find_outliers()
        self._spare_reference()
        if sum(channel not in self.idle for channel in self.present.any(-1).nonzero()[:, 0].tolist()) < 2:
            self.faults.append(Fault(None, ONE_CHANNEL))

    @property
    def _count(self) -> int:
        return int(self._recorded.sum())

    @property
    def needs_repair(self) -> bool:
        working = [channel for channel in range(len(self.x)) if channel not in self.idle]
        return bool(self.present.any() and (self.corrections or self.gate.min() < 1 or not self.present[working].all()))

    @property
    def steps(self) -> list[Correction]:
        """The corrections of changes, as ones that last from their start on."""
        ends = [replace(own.inverse(), start=own.stop) for own in self.corrections if own.stop < self.length]
        return [own for own in self.corrections if own.start] + ends

    def take_short_gaps(self, most_channels: int) -> tuple[list[Gap], list[int]]:
        """The gaps that can be filled, which count as present from now on, and the channels to fill them from.

        With more than ``most_channels`` of those, a fit does better without the one that has gaps.
        """
        found, present, longest = [], self.present.clone(), longest_gap(self.sample_rate)
        for channel, row in enumerate(self.x):
            for first, last in stretches(self.gaps[channel] & self._recorded):
                own = row[first * self.tick : last * self.tick]
                start, stop = max(stretches(own == own[len(own) // 2]), key=lambda run: run[1] - run[0])
                if len(own) - 4 * self.tick <= stop - start <= longest and last - first > 2:
                    found.append(Gap(channel, first * self.tick + start, first * self.tick + stop))
                    present[channel, first:last] = True
        rows = [k for k, own in enumerate(present[:, : self._count]) if own.float().mean() > 0.9 and k not in self.idle]
        found = [gap for gap in found if gap.channel in rows and present[rows, gap.start // self.tick].all()]
        if self.corrections or not 1 < len(rows) <= most_channels:
            return [], rows
        for channel, start, stop in found:
            ticks = slice(max(start // self.tick - 2, 0), stop // self.tick + 3)
            self.present[channel, ticks] = present[channel, ticks]
        self.present[:, self._count :] = self.present[:, self._count - 1, None]
        return found, rows

    def _update(self, **changes: Any) -> Symptoms:
        """The symptoms of what is present, against the channel that is most like the others."""
        present = self.present & self._recorded
        present[list(self.idle)] = False
        self._now = replace(self._now, present=present[None], **changes)
        shares = present.float().mean(-1)
        unlikeness = self._now.spreads[0].clamp_max(20).sort().values[:, :2].sum(-1) - 40 * shares / shares.max()
        unlikeness[self.reference] -= 0.2
        self._now = replace(self._now, anchor=int(unlikeness.argmin()))
        return self._now

    def _report(self, channel: int | None, words: str, ticks: Tensor) -> None:
        seconds = self.tick / self.sample_rate
        self.faults += [Fault(channel, words, a * seconds, b * seconds) for a, b in stretches(ticks & self._recorded)]

    def _find_gaps(self) -> None:
        """Constant stretches where the other channels lead one to expect sound, and falls to a steady hiss."""
        now = self._now
        swing, relative = now.ticks.swing[0], now.ticks.relative_swing[0]
        for channel in set(range(len(self.x))) - set(self.idle):
            others = relative[torch.arange(len(swing)) != channel].amax(0)
            constant, gaps = (swing[channel] == 0) & ~now.ticks.at_limit[0, channel], torch.zeros_like(self._recorded)
            if (constant & now.ticks.flat[0, channel]).any() and not self._is_panned_away_from(channel):
                steps = now.x[0, channel, : self.length].diff().abs()
                audible = 20 * steps[steps > 0].min()
                expected = others * swing[channel][swing[channel] > 0].mean() > audible
                # A source that only one channel holds fades away, and a dropout is sudden.
                sudden = widened((swing[channel] > audible / 5) & (relative[channel] > 0.1 * others), 2)
                gaps = _grown(expected, constant) & _grown(sudden, constant)
            activity, shortfall = now.short.activity[0, channel], now.short.shortfall[0, channel]
            fallen = (shortfall > FALLEN) & ~widened(constant, SHORT).view(-1, SHORT).any(-1)
            if fallen.sum() >= 2:
                hiss = _grown(fallen, activity < activity[fallen].median() + 8)
                if ((shortfall > 12) & ~hiss).sum() < 2 + 0.1 * fallen.sum():
                    gaps |= widened(hiss.repeat_interleave(SHORT), SHORT)
            self._report(channel, "is absent", gaps)
            self.gaps[channel] = widened(gaps, 1)
            self.present[channel] &= ~self.gaps[channel]
        self.present[:, self._count :] = self.present[:, max(self._count - 1, 0), None]
        # Each channel's offset is that of what it recorded.
        weights = (self.present & self._recorded).repeat_interleave(self.tick, -1)
        offsets = (now.x * weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True).clamp_min(1)
        self._update(x=(now.x - offsets) * weights)

    def _is_panned_away_from(self, channel: int) -> bool:
        """Whether this is a mix with a source that the channel lacks altogether. Then its silence is no fault."""
        now = self._now
        frames = now.long.sounding[0, channel] & (now.ticks.swing[0, channel] > 0).view(-1, LONG).all(-1)
        if now.has_phase.any() or frames.sum() < FEWEST_FRAMES:
            return False
        power = abs2(now.spectra[0, :, frames, 2:]).flatten(1)
        power = power / (power.mean(1, keepdim=True) + TINY)
        loud, points = power[torch.arange(len(power)) != channel].amax(0).topk(int(LOUD_POINTS * power.shape[1]))
        return bool((power[channel, points] < PANNED_AWAY * loud).float().mean() > 0.05)

    def _find_clipping(self) -> None:
        self._clipped = torch.zeros_like(self._recorded)
        for channel, row in enumerate(self.x.detach().cpu()):
            held = ((row == row.max()) | (row == row.min()))[1:] & (row.diff() == 0)
            ticks = pad(held, (0, len(self._recorded) * self.tick - len(held))).view(-1, self.tick).any(-1)
            if (ticks & self.present[channel]).sum() > 3 and channel not in self.idle:
                ticks = ~widened(~widened(ticks, LONG), LONG)
                self._report(channel, "is clipped", ticks)
                self._clipped |= ticks

    def _find_impostors(self, as_recorded: Symptoms) -> None:
        """Channels whose level follows no microphone's, unless they sound like one that is merely farther away."""
        now = self._now
        if not now.apart.any():
            return
        partner = int(now.spreads[0, now.anchor].argmin())
        speech = (now.hertz > 200) & (now.hertz < 2000)
        coherence = now.coherence[0][:, speech]
        if not (now.has_phase & now.has_echoes)[0, partner]:
            return
        agreement, chance = coherence.abs().mean(-1), now.long.paired[0].sum(-1).clamp_min(1).rsqrt()
        levels = as_recorded.long.levels[0][:, now.long.sounding[0, now.anchor]]
        depth = levels.quantile(0.9, -1) - levels.quantile(0.1, -1)
        is_odd = (agreement > 0.7 * agreement[partner]) | (agreement < 1.3 * chance) | (depth > depth[now.anchor] + 10)
        for channel in (now.apart[0] & is_odd).nonzero()[:, 0].tolist():
            self._leave_out(channel)

    def _leave_out(self, channel: int) -> None:
        self.faults = [fault for fault in self.faults if fault.channel != channel]
        self.faults.append(Fault(channel, "is not a raw microphone, and is left out"))
        self.present[channel] = False
        self._update()

    def _correct(self, correction: Correction) -> None:
        self.corrections.append(correction)
        rows, moved = list(correction.channels), math.ceil(abs(correction.advance) / self.tick)
        self.present[rows] &= ~widened(~self.present[rows], moved)
        for cut in (sample // self.tick for sample in (correction.start, correction.stop) if 0 < sample < self.length):
            self.present[rows, max(cut - moved - DOUBT_TICKS, 0) : cut + moved + DOUBT_TICKS] = False
        self._update(x=correction(self._now.x[0])[None])

    def _spare_reference(self) -> None:
        """Outputs are as the reference hears them, so the other channels are corrected in its place."""
        self.reference = int(live_reference(self.present.any(-1), self.reference))
        kept = [correction for correction in self.corrections if self.present[correction.channels[0]].any()]
        self.corrections = [correction.sparing(self.reference, len(self.x)) for correction in kept]
        for own, spared in zip(kept, self.corrections, strict=True):
            rows, moved = list(spared.channels), math.ceil(abs(own.advance) / self.tick)
            if spared is not own:
                self.present[rows] &= ~widened(~self.present[rows], moved)
            if spared.advance < 0 and not spared.start:
                self.present[rows, :moved] = False
            if spared.advance > 0 and spared.stop >= self.length:
                self.present[rows, self._count - moved :] = False

    def _find_changes(self) -> None:
        for _ in range(MOST_CHANGES):
            if not (found := find_change(self._now)) or not (found.gain or found.advance):
                return
            others = [
                row for row in self._now.long.sounding[0].any(-1).nonzero()[:, 0].tolist() if row not in found.channels
            ]
            against = f" against channel {others[0]}" * (len(others) == 1)  # either may have changed
            sizes = {"gain": (-found.gain, "dB"), "delay": (1e3 * found.advance / self.sample_rate, "ms")}
            for (name, (size, unit)), (sign, sample) in product(sizes.items(), [(1, found.start), (-1, found.stop)]):
                if size and sample < self.length:
                    time, words = sample / self.sample_rate, f"changes its {name}{against}"
                    self.faults.append(Fault(found.channels[0], words, time, time, f"by {sign * size:+.2g} {unit}"))
            self._correct(found)

    def _find_lateness(self) -> None:
        now = self._now
        lags = now.lateness(None if self.explained is None else self.explained[now.anchor])[0]
        live = now.long.paired[0].any(-1)
        if not lags.any():
            return
        lags, levels = lags - lags[live].median(), median(now.long.ratios[0], now.long.paired[0])[:, 0]
        for channel in (live & (lags.abs() > LEAST_LATE / 2)).nonzero()[:, 0].tolist():
            lag = float(lags[channel])
            if live.sum() > 2 and lag > 0.008 and (levels[channel] - levels[live].median()).abs() > 6:
                self._leave_out(channel)
            else:
                words = "is late" if lag > 0 else "is early"
                self.faults.append(Fault(channel, words, size=f"by {1e3 * abs(lag):.1f} ms"))
                self._correct(Correction((channel,), 0, self.length, 0.0, round(lag * self.sample_rate)))

    def _find_local_noise(self) -> None:
        """Clicks, wind and handling: sound on one channel that a microphone near it lacks."""
        now = self._now
        is_room = now.has_phase.any()
        near = now.nearness[0] > 0.4
        for channel in now.lone[0].any(-1).nonzero()[:, 0].tolist() if is_room and near.sum() > 1 else []:
            prominent = now.ticks.prominence[0, channel] > 2.5
            ticks = _grown(
                prominent & (now.ticks.relative_swing[0, channel] > 2.5), ~widened(~widened(prominent, 8), 7)
            )
            if near[channel] and ticks.sum() < 0.4 * self._count:
                self._report(channel, "is disturbed", ticks)
                self.present[channel] &= ~ticks
                self._update()

    def _find_outliers(self) -> None:
        now = self._now
        shares = whole(now.present, SHORT)[0].float().mean(-1)
        rows = (shares >= 0.7 * shares.max()).nonzero()[:, 0]
        loudness = now.short.loudness[0]
        strangeness = replace(now, x=now.x[:, rows], present=now.present[:, rows]).strangeness[0]
        excess = loudness.amax(0).maximum(strangeness)
        seeds = (loudness.amax(0) > TOO_LOUD) | (strangeness > TOO_STRANGE)
        clipped = self._clipped.view(-1, SHORT).any(-1)
        clipped &= clipped.float().mean() < MOST_CLIPPED
        for start, stop in stretches(_grown(seeds | (clipped & (excess > 8)), clipped | (excess > 5))):
            ticks = torch.zeros_like(self._recorded)
            ticks[start * SHORT : stop * SHORT] = True
            peaks, channels = decibels((10 ** (loudness[:, start:stop] / 10)).mean(-1)).topk(2)
            if peaks[0] > peaks[1] + 6 and self.present[channels[1], ticks].all():
                self._report(int(channels[0]), "is disturbed", ticks)
                self.present[channels[0]] &= ~widened(ticks, SHORT // 2)
                continue
            power = 10 ** (excess[start:stop] / 10)
            is_loud = bool(loudness[:, start:stop].max() > TOO_LOUD)
            self._report(None, "is very loud" if is_loud else "is disturbed", ticks)
            if is_loud and power.sum() ** 2 < IMPULSE_FRAMES * power.square().sum():
                self.impulses |= widened(ticks, SHORT)
            self.gate[widened(ticks, SHORT // 2)] = 0.5 ** (round(float(excess[start:stop].max()) / 6) + 1)
