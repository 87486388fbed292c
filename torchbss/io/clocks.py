"""Finds when a second recorder started and how fast its clock ran, from the sound that both heard.

Onsets give the start to within a frame. The drift is the one under which the phases between the two recordings stand
stillest, ``max_d sum_f |sum_t C[t, f] exp(2j pi f d t)|^2`` for their unit cross-spectra ``C``. Each talker's own delay
drops out of that sum, so talkers who take turns do not pass for drift. The span of ``t`` grows fourfold at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, signal

ONSET_SECONDS, ONSET_BANDS = 0.01, 8
EXCERPT_SECONDS, EXCERPTS, TRIED = 16, 16, 3
FRAME_SECONDS, RUN_SECONDS, RUNS = 0.256, 1.5, 24
LOWEST, HIGHEST = 100, 4000  # hertz
MOST_DRIFT = 250e-6
LEAST_SLIP, MOST_SLIP = 5e-5, 0.004  # seconds of drift over a span; less is more likely a talker who moves
DRIFT_GAIN = 1.008  # how much stiller the phases must stand than with no drift
SAME_SOUND = 8.0  # the peak of the cross-correlation over its root mean square
SAME_START = 0.02  # seconds: sound may take as long from one microphone to another

Read = Callable[[int, int], np.ndarray]  # samples ``start`` to ``stop`` as (channel, sample), with zeros past the ends


@dataclass(frozen=True)
class Clock:
    """What the first recorder has at ``t`` seconds, this one has at ``offset + (1 + drift) t``."""

    offset: float = 0.0
    drift: float = 0.0

    def findings(self, duration: float, own_duration: float) -> list[str]:
        """In words, given both recordings' seconds."""
        start, end = -self.offset, (own_duration - self.offset) / (1 + self.drift) - duration
        found = [
            (abs(start) >= 0.001, f"starts {abs(start):.3f} s {'later' if start > 0 else 'earlier'}"),
            (abs(end) > SAME_START, f"ends {abs(end):.3f} s {'later' if end > 0 else 'earlier'}"),
            (bool(self.drift), f"runs {1e6 * abs(self.drift):.3g} ppm {'fast' if self.drift > 0 else 'slow'}"),
        ]
        return [words for holds, words in found if holds]


@cache
def _lowpass(factor: int) -> np.ndarray:
    return signal.firwin(64 * factor + 1, 1 / factor, window=("kaiser", 8.0))


def on_timeline(read: Read, own_rate: int, rate: int, clock: Clock) -> Read:
    """Reads a recording in the first recorder's samples: resampled to twice its ``rate``, then interpolated."""
    if own_rate == rate and not clock.drift:
        shift = round(clock.offset * rate)
        return lambda start, stop: read(start + shift, stop + shift)
    common = math.gcd(2 * rate, own_rate)
    up, down = 2 * rate // common, own_rate // common
    lowpass = _lowpass(max(up, 2 * down))

    def resampled(start: int, stop: int) -> np.ndarray:
        places = clock.offset * own_rate + np.arange(start, stop) * ((1 + clock.drift) * own_rate / rate)
        margin = len(lowpass) // up
        first = math.floor(places[0]) - margin
        dense = signal.resample_poly(read(first, math.ceil(places[-1]) + margin), up, down, axis=1, window=lowpass)
        return np.stack([ndimage.map_coordinates(row, [(places - first) * up / down], np.float32, 5) for row in dense])

    return resampled


def find_clock(first: Read, length: int, rate: int, other: Read, own_length: int, own_rate: int) -> Clock | None:
    """The clock of ``other`` by each recording's first channel, or None if they have no sound in common."""
    frame = 2 * round(FRAME_SECONDS * rate / 2)
    hertz = np.fft.rfftfreq(frame, 1 / rate)
    band = (hertz >= LOWEST) & (hertz <= HIGHEST)
    duration, own_duration = length / rate, own_length / own_rate

    def spectra(read: Read, start: int, stop: int) -> np.ndarray:
        frames = sliding_window_view(read(start, stop)[0], frame)[:: frame // 2]
        found = np.fft.rfft(frames * np.hanning(frame))[:, band]
        return (found / (np.abs(found) + 1e-30)).astype(np.complex64)

    def refined(clock: Clock, centre: float, span: float) -> tuple[Clock, float]:
        """A better clock, and how alike the two sound under it."""
        common = max(0, -clock.offset), min(duration, own_duration - clock.offset)
        begin = max(common[0], min(centre - span / 2, common[1] - span))
        end = min(common[1], begin + span)
        runs = _runs(round(begin * rate), round(end * rate), max(frame, round(RUN_SECONDS * rate)))
        second = on_timeline(other, own_rate, rate, clock)
        cross = np.concatenate([spectra(second, *run) * spectra(first, *run).conj() for run in runs])
        times = np.concatenate([np.arange(a + frame // 2, b - frame // 2 + 1, frame // 2) for a, b in runs]) / rate
        turns = 2 * np.pi * np.outer(times - centre, hertz[band])
        drift, reach = 0.0, min(MOST_DRIFT, MOST_SLIP / max(end - begin, FRAME_SECONDS))
        for steps in (64, 16):
            drift, reach = _stillest(cross, turns, drift, reach, steps), reach / steps
        summed = np.zeros((2, len(hertz)), complex)
        summed[:, band] = [(cross * np.exp(1j * turns * d)).sum(0) for d in (drift, -clock.drift)]
        correlations = np.abs(np.fft.irfft(summed))
        gain = np.square(correlations[0]).sum() / (np.square(correlations[1]).sum() + 1e-30)
        kept = correlations[int(gain < DRIFT_GAIN)]
        lag = ((int(kept.argmax()) + frame // 2) % frame - frame // 2) / rate
        likeness = kept.max() / (np.sqrt(np.square(kept).mean()) + 1e-30)
        drift = drift if gain >= DRIFT_GAIN else -clock.drift
        return Clock(clock.offset + lag - drift * centre, clock.drift + drift), likeness

    if min(duration, own_duration) < RUN_SECONDS or not band.any():
        return None
    nominal = on_timeline(other, own_rate, rate, Clock())
    onsets = _onsets(first, length, rate), _onsets(nominal, round(own_duration * rate), rate)
    for centre, offset in _matches(*onsets, _hop(rate) / rate):
        clock, likeness = refined(Clock(offset), centre, span := EXCERPT_SECONDS)
        if likeness >= SAME_SOUND:
            while span < min(duration, own_duration):
                clock, _ = refined(clock, centre, span := 4 * span)
            if abs(clock.offset) > SAME_START:
                return clock
            return Clock(0.0, clock.drift) if abs(clock.drift) * duration > LEAST_SLIP else Clock()
    return None


def _runs(start: int, stop: int, size: int) -> list[tuple[int, int]]:
    """All of a span, or samples of it at uneven steps."""
    if stop - start <= RUNS * size:
        return [(start, max(stop, start + size))]
    shares = np.sort(np.arange(RUNS) * (math.sqrt(5) - 1) / 2 % 1)
    return [(first, first + size) for first in (start + shares * (stop - start - size)).astype(int).tolist()]


def _stillest(cross: np.ndarray, turns: np.ndarray, centre: float, reach: float, steps: int) -> float:
    """The best drift within ``reach`` of ``centre``, where a drift of 1 would turn each phase by ``turns``."""
    drifts = np.linspace(centre - reach, centre + reach, 2 * steps + 1)
    turned, step = (cross * np.exp(1j * turns * drifts[0])).astype(np.complex64), np.exp(1j * turns * reach / steps)
    scores, step = [], step.astype(np.complex64)
    for _ in drifts:
        scores.append(np.linalg.norm(turned.sum(0)))
        turned *= step
    return float(drifts[np.argmax(scores)])


def _hop(rate: int) -> int:
    return max(round(ONSET_SECONDS * rate), 4 * ONSET_BANDS)


def _onsets(read: Read, length: int, rate: int) -> np.ndarray:
    """``(frame, band)``: the change of level from frame to frame, which gain and colour do not affect."""
    hop, levels = _hop(rate), []
    width = max(1, int(min(HIGHEST / rate, 0.5) * hop) // ONSET_BANDS)
    for start in range(0, length - hop + 1, 2000 * hop):
        frames = read(start, min(start + 2000 * hop, length // hop * hop))[0].reshape(-1, hop)
        power = np.abs(np.fft.rfft(frames * np.hanning(hop))[:, 1 : 1 + ONSET_BANDS * width]) ** 2
        levels.append(np.log(power.reshape(-1, ONSET_BANDS, width).sum(-1) + 1e-30).astype(np.float32))
    level = np.concatenate(levels)
    return np.tanh((level[2:] - level[:-2]) / 2)


def _matches(first: np.ndarray, other: np.ndarray, step: float) -> list[tuple[float, float]]:
    """The times in ``first`` of the excerpts whose onsets match best, and how much later ``other`` has them."""
    size, found = round(EXCERPT_SECONDS / step), []
    swapped = len(other) < len(first)
    short, long = (other, first) if swapped else (first, other)
    for start in np.linspace(0, max(len(short) - size, 0), min(EXCERPTS, -(-len(short) // size))).astype(int):
        excerpt = short[start : start + size]
        lags = np.arange(1 - len(excerpt), len(long)) - start
        scores = sum(signal.oaconvolve(a, b[::-1]) for a, b in zip(long.T, excerpt.T, strict=True))
        scores = scores / (1 + 0.02 * np.log1p(np.abs(lags)))  # of a sound that repeats, the nearest match
        lag, centre = int(lags[scores.argmax()]), start + len(excerpt) / 2
        found.append((scores.max(), (centre + lag, -lag) if swapped else (centre, lag)))
    return [(float(centre * step), lag * step) for _, (centre, lag) in sorted(found, reverse=True)[:TRIED]]
