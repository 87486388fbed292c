"""Finds talkers by the delays with which the microphones hear their onsets. It needs no microphone positions.

A delay holds at every frequency, so masks that start from it have no permutation problem, and steady or diffuse noise
has no onsets from one place. Many frames each propose a steering vector, and :mod:`torchbss.parts.tracks` keeps those
that together explain the most frames.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.core.devices import is_surely_zero
from torchbss.kernels import ops
from torchbss.kernels.fused import arange, fused, ranked
from torchbss.kernels.rules import abs2
from torchbss.parts.directions import HIGHEST_SPEECH, onsets
from torchbss.parts.noise import noise_floor, noise_share
from torchbss.parts.smoothing import bands_along, spread
from torchbss.parts.steering import SMALL, Matcher, Steering, bin_hertz
from torchbss.parts.tracks import best_tracks

LOWEST_SPEECH, HIGHEST_VOICED, BAND = 150.0, 5000.0, 500.0  # hertz
PROPOSALS = 48
OVERSAMPLING = 8  # of the delays
ALIKE, LONGEST_DELAY = 1e-4, 0.012  # seconds
BLOCK_SECONDS = 1.0  # for which a talker stays in one place
SALIENT = 5.0  # times the noise floor
FULL_FRAME = 10.0  # salient bins; a bang has far more than a vowel, and must not count for more
NEAR = 0.35  # radians from an expected direction
POINT_WEIGHT, BAND_WEIGHT = 6.0, 16.0  # of the matches, in the first masks
LEAST_FIT = 0.2  # of a band, over what chance gives
PAUSE = 0.25  # of the mean frame's evidence
FAIR_SHARE = 0.11


@dataclass(frozen=True)
class Talkers:
    steering: Steering  # where each is, or where one who walks is heard best
    moving: Tensor  # (B,), real: one if any of them walks, else zero
    shares: Tensor  # (B, N, F, T): how each point would be shared among them
    noise: Tensor  # (B, 1, F, T): how likely a point is to be noise, being near its floor or in a pause of them all


class _Levels(NamedTuple):
    """A mixture's spectra with what is read from their level."""

    X: Tensor
    mask: Tensor
    power: Tensor  # positive
    mean: Tensor  # of all the power
    white: Tensor  # the power once the noise is spatially white: a fan from one place then hides nothing
    floor: Tensor  # of that
    noise_precision: Tensor  # (B, F, M, M)

    @staticmethod
    def of(X: Tensor, mask: Tensor) -> "_Levels":
        X, power, mean = _with_power(X, mask)
        noise = Matcher(X, _noise_weights(power, noise_floor(power, mask), mask), 0.03)
        return _Levels(X, mask, power, mean, noise.sizes, noise_floor(noise.sizes, mask), noise.precision)

    def lowest(self, bins: int) -> "_Levels":
        X, power, white, floor = (part[:, :, :bins].detach() for part in (self.X, self.power, self.white, self.floor))
        precision = self.noise_precision[:, :bins].detach()
        return _Levels(X.contiguous(), self.mask, power, self.mean.detach(), white, floor, precision)


@fused
def _with_power(X: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    X = X.contiguous()
    power = (abs2(X).sum(1, keepdim=True) + SMALL).contiguous()
    return X, power, (power * mask).sum((2, 3), keepdim=True) / (mask.sum(-1, keepdim=True) * X.shape[2])


@fused
def _noise_weights(power: Tensor, floor: Tensor, mask: Tensor) -> Tensor:
    return noise_share(power / floor) * mask / power


def _above_noise(white: Tensor, floor: Tensor, mask: Tensor, times: float) -> Tensor:
    return (1 - noise_share((white + SMALL) / (times * (floor + SMALL)))) * mask


def _emphasis(power: Tensor, mean: Tensor) -> Tensor:
    """Loud points say more, though far from in proportion."""
    return (power / mean).sqrt().sqrt()


def _emphasised(weights: Tensor, power: Tensor, mean: Tensor) -> Tensor:
    louder = (weights * _emphasis(power, mean)).contiguous()
    return louder * (weights.sum((2, 3), keepdim=True) / (louder.sum((2, 3), keepdim=True) + 1e-6))


def _smoothed(values: Tensor) -> Tensor:
    return values / 2 + (pad(values, (1, 0))[..., :-1] + pad(values, (0, 1))[..., 1:]) / 4


def find_talkers(
    X: Tensor, mask: Tensor, sample_rate: float, hop: int, n_talkers: int, expected: Tensor | None = None
) -> Talkers:
    """From spectra ``(B, M, F, T)`` on short frames, of a signal that peaks near one, and their frame mask.

    ``expected``, ``(B or 1, K, variant, M)``, holds delays that the first K talkers are near, in that order.
    """
    levels, spacing = _Levels.of(X, mask), sample_rate / (2 * X.shape[2] - 2)
    X = levels.X
    block, speech = max(round(BLOCK_SECONDS * sample_rate / hop), 1), levels.lowest(int(HIGHEST_SPEECH / spacing) + 1)
    proposals, values = _proposals(speech, spacing, n_talkers, expected)
    angles, delays, size = _angles(proposals.delays)
    nearness = None if expected is None else _nearness(delays, expected.to(delays), size)
    if expected is not None:  # a room bends the sound, so delays that were heard beat those that were computed
        values[:, -expected.shape[1] * expected.shape[2] :] *= 0.7
    places, tracks, moving = best_tracks(values, angles, block, n_talkers, nearness)

    matcher = Matcher(X, _speech_weights(levels.power, levels.white, levels.floor, mask), 0.03)
    steering = proposals.picked(places)
    if is_surely_zero(moving):
        matches = ops.power(matcher.rows(steering, spacing)[0], X, False)
    else:
        rows = matcher.rows(proposals.picked(tracks.flatten(1)), spacing)[0]
        matches = _power_in_blocks(rows.unflatten(2, (n_talkers, -1)), X, block)
    return Talkers(steering, moving, *_first_masks(matches, matcher.sizes, *levels[1:6], X.shape[1], spacing))


@fused
def _speech_weights(power: Tensor, white: Tensor, floor: Tensor, mask: Tensor) -> Tensor:
    return _above_noise(white, floor, mask, 1) / power


@fused
def _power_in_blocks(rows: Tensor, X: Tensor, block: int) -> Tensor:
    """``(B, N, F, T)``, for rows ``(B, F, N, block, M)`` that each hold for ``block`` frames."""
    rows = rows.permute(0, 2, 4, 1, 3).repeat_interleave(block, -1).narrow(-1, 0, X.shape[3])
    return abs2((rows * X[:, None]).sum(2))


@fused
def _first_masks(
    matches: Tensor,
    sizes: Tensor,
    mask: Tensor,
    power: Tensor,
    mean: Tensor,
    white: Tensor,
    floor: Tensor,
    channels: int,
    spacing: float,
) -> tuple[Tensor, Tensor]:
    """The ``shares`` and the ``noise`` of :class:`Talkers`."""
    above, width, bins = _above_noise(white, floor, mask, 1).contiguous(), max(round(BAND / spacing), 1), power.shape[2]
    matches, weights = matches / (sizes + SMALL), _emphasised(above, power, mean)
    evidence, hertz = (matches - 1 / channels) * weights, bin_hertz(bins, spacing, mask)[:, None]
    nearby = (bands_along(evidence, width, -2) / (bands_along(weights, width, -2) + 0.02)).contiguous()
    # A band that fits no talker better than chance would is a sound from elsewhere.
    fits = (8 * (channels * nearby.amax(1, keepdim=True) - LEAST_FIT)).sigmoid().contiguous()
    shares = (POINT_WEIGHT * matches + BAND_WEIGHT * spread(nearby, width, bins, -2)).softmax(1)
    voiced = (evidence * ((hertz > LOWEST_SPEECH) & (hertz < HIGHEST_VOICED))).sum(2)
    presence = _presence(voiced.relu().amax(1, keepdim=True), mask[:, 0])
    return shares, 1 - above * spread(fits, width, bins, -2) * presence[:, :, None]


def _presence(evidence: Tensor, mask: Tensor) -> Tensor:
    evidence = _smoothed(evidence.contiguous()).contiguous()
    evidence = torch.maximum(evidence, 0.7 * pad(evidence, (2, 0))[..., :-2]) * mask  # a word's echo belongs to it
    odds = (evidence / (PAUSE * evidence.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True) + 1e-6)) ** 3
    return (odds / (1 + odds)).contiguous()


@fused
def _angles(delays: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """About the radians between the proposals; their centred delays; and the mean square of long ones."""
    delays = (delays - delays.mean(-1, keepdim=True)).contiguous()
    size = ranked(delays.square().mean(-1), arange(1, delays)[None] + delays.shape[1] * 3 // 4)[..., None] + 1e-10
    return ((delays[:, :, None] - delays[:, None]).square().mean(-1) / size).sqrt(), delays, size


@fused
def _nearness(delays: Tensor, expected: Tensor, size: Tensor) -> Tensor:
    """``(B, K, proposal)``. Nearness is in delays, so directions that the array cannot tell apart count as one."""
    expected = expected - expected.mean(-1, keepdim=True)
    distances = (delays[:, None, None] - expected[:, :, :, None]).square().mean(-1).amin(2)
    return (-distances / (NEAR**2 * size.maximum(expected.square().mean(-1).amax((1, 2), True)))).exp()


def _proposals(levels: _Levels, spacing: float, n_talkers: int, expected: Tensor | None) -> tuple[Steering, Tensor]:
    """Steering vectors, and how well each explains each frame, ``(B, proposal, T)``."""
    X, count = levels.X, max(PROPOSALS, 6 * n_talkers)
    found = _salience(*levels[:6], spacing, count)
    size = OVERSAMPLING * 2 * max(X.shape[2] - 1, 1)
    reach = max(min(int(LONGEST_DELAY * size * spacing), size // 4), 1)
    proposals = Steering(*_at_peaks(torch.fft.irfft(found.cross, size), found.levels, reach, size * spacing))
    if expected is not None:
        delays = torch.cat([proposals.delays, expected.to(levels.mask).expand(len(X), -1, -1, -1).flatten(1, 2)], 1)
        usual = proposals.gains.mean(1, keepdim=True).expand(-1, delays.shape[1] - count, -1)
        proposals = Steering(delays, torch.cat([proposals.gains, usual], 1))
    matcher = Matcher(X, found.per_power, 0.1)
    rows, vectors = matcher.rows(proposals, spacing)
    matches = ops.power(rows, _weighted(X, found.weights, matcher.sizes), True)[:, :, 0]
    known = levels.noise_precision, found.totals, found.loudness, X.shape[1], n_talkers
    return proposals, _values(matches, vectors, *known)


class _Salience(NamedTuple):
    """How much each point is a loud onset, and the spectra of the most salient frames."""

    weights: Tensor  # (B, 1, F, T), emphasised
    per_power: Tensor  # without that, and over the power
    totals: Tensor  # (B, 1, T): of the weights
    loudness: Tensor  # (B, 1, T), from 0 to 1
    cross: Tensor  # (B, proposal, M, F): each channel's weighted cross-spectrum with the loudest
    levels: Tensor  # (B, proposal, M)


@fused
def _salience(
    X: Tensor, mask: Tensor, power: Tensor, mean: Tensor, white: Tensor, floor: Tensor, spacing: float, count: int
) -> _Salience:
    above = _above_noise(white, floor, mask, SALIENT) * (bin_hertz(X.shape[2], spacing, mask) > LOWEST_SPEECH)[:, None]
    salience, loudness = (above * onsets(power)).contiguous(), (power * above).sum(2)
    weights, per_power = _emphasised(salience, power, mean).contiguous(), (salience / power).contiguous()
    loudness = loudness / (loudness + loudness.sum(-1, keepdim=True) / mask.sum(-1) + SMALL)
    frames = _salient_frames(salience.sum(2), mask, count)[:, None, None]
    inside = frames.clamp_min(0).clamp_max(X.shape[3] - 1)
    X, own, power = (part[:, :, :, None].take_along_dim(inside, -1) for part in (X, per_power, power))
    U = (X * (own * _emphasis(power, mean[..., None]) * (inside == frames)).sqrt()).contiguous()
    levels = abs2(U).sum((2, 4)).mT + SMALL
    loudest = levels.sum(1, keepdim=True).argmax(-1, keepdim=True)[..., None, None]
    cross = (U * U.take_along_dim(loudest, 1).conj()).sum(-1).permute(0, 3, 1, 2)
    return _Salience(weights, per_power, weights.sum(2), loudness, cross, levels)


def _salient_frames(salience: Tensor, mask: Tensor, count: int) -> Tensor:
    """``(B, count, 3)``: the most salient frame of each of ``count`` equal stretches, between its neighbours."""
    stretches = (arange(salience.shape[2], mask) * count // mask.sum(-1).long()).contiguous()
    scores = (stretches == arange(count, mask)[:, None]) * (_smoothed(salience) + SMALL).contiguous()
    return scores.argmax(-1, keepdim=True) + arange(3, mask) - 1


@fused
def _at_peaks(correlation: Tensor, levels: Tensor, reach: int, lags_a_second: float) -> tuple[Tensor, Tensor]:
    """Each channel's delay, where its cross-correlation peaks within ``reach`` lags, and its gain."""
    places, size = arange(correlation.shape[-1], levels), correlation.shape[-1]
    peaks = torch.where((places < reach) | (places >= size - reach), correlation, -torch.inf).argmax(-1)
    lags, gains = (
        torch.where(peaks < reach, peaks, peaks - size),
        (levels / levels.sum(-1, keepdim=True)).sqrt().contiguous(),
    )
    # Echo makes one frame's levels unreliable, so those with like delays share theirs. A panned mix has only levels.
    delays = (lags.to(gains) / lags_a_second).contiguous()
    alike = (-(delays[:, :, None] - delays[:, None]).square().mean(-1) / ALIKE**2).contiguous().softmax(-1)
    is_panned = (lags.abs().amax(-1) <= 1).to(gains).mean(-1) > 0.75
    gains = torch.where(is_panned[:, None, None], gains, alike.contiguous() @ gains)
    return delays, (gains * 64 + 0.5).floor() / 64  # like the lags, on a grid


@fused
def _weighted(X: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    return X * (weights / (sizes + SMALL)).sqrt()


@fused
def _values(
    matches: Tensor, vectors: Tensor, noise: Tensor, totals: Tensor, loudness: Tensor, channels: int, n_talkers: int
) -> Tensor:
    # A talker pauses, so a direction that fills the quiet frames too is a machine's. Among several, echoes fill them.
    novelty = (vectors.conj() @ noise * vectors).real.sum(-1).log().mean(1)
    novelty = ((novelty - novelty.amax(1, keepdim=True)) * 2 / n_talkers**2).exp()[..., None]
    counted = totals / (totals + FULL_FRAME) * loudness
    return (matches / (totals + 2) - 1 / channels).relu() ** 3 * counted * novelty


def count_places(X: Tensor, sample_rate: float, speech: Tensor, most: int) -> int:
    """How many places lead in some frames of one item's spectra. ``speech``, ``(T,)``, weights the frames.

    A place must add a fair share to what the first explains, and mostly in frames of its own: an echo has none.
    """
    spacing = sample_rate / (2 * X.shape[2] - 2)
    levels = _Levels.of(X, torch.ones_like(speech)[None, None, None])
    values = _proposals(levels.lowest(int(HIGHEST_SPEECH / spacing) + 1), spacing, most, None)[1][0] * speech
    totals = values.sum(1)
    covered = values[totals.argmax()]
    for count in range(1, most):
        gain, best = (values - covered).relu().sum(1).max(0)
        if gain <= max(FAIR_SHARE * totals.max(), totals[best] / 2):
            return count
        covered = covered.maximum(values[best])
    return most
