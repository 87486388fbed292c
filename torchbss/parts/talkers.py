"""Finds talkers by the delays with which the microphones hear their onsets. It needs no microphone positions.

A delay holds at every frequency, so masks that start from it have no permutation problem, and steady or diffuse noise
has no onsets from one place. Many frames each propose a steering vector, and :mod:`torchbss.parts.tracks` keeps those
that together explain the most frames.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.core.devices import is_surely_zero
from torchbss.kernels import ops
from torchbss.kernels.rules import abs2
from torchbss.parts.directions import HIGHEST_SPEECH, onsets
from torchbss.parts.noise import noise_floor, noise_share
from torchbss.parts.smoothing import band_means, from_blocks, smoothed, spread, to_blocks
from torchbss.parts.tracks import best_tracks
from torchbss.parts.whitening import channel_power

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
SMALL = 1e-12


@dataclass(frozen=True)
class Steering:
    """``a_m(f) = gains_m exp(-2j pi f delays_m)`` for each of some talkers. Both fields are ``(B, talker, M)``."""

    delays: Tensor  # seconds
    gains: Tensor

    def __call__(self, hertz: Tensor) -> Tensor:
        """``(B, F, talker, M)``."""
        phase = (-2 * math.pi * hertz)[:, None, None] * self.delays[:, None]
        return torch.complex(phase.cos() * self.gains[:, None], phase.sin() * self.gains[:, None])

    def picked(self, talkers: Tensor) -> "Steering":
        return Steering(*(part.take_along_dim(talkers[..., None], 1) for part in (self.delays, self.gains)))


@dataclass(frozen=True)
class Talkers:
    steering: Steering  # where each is, or where one who walks is heard best
    moving: Tensor  # (B,), real: one if any of them walks, else zero
    shares: Tensor  # (B, N, F, T): how each point would be shared among them
    noise: Tensor  # (B, 1, F, T): how likely a point is to be noise, being near its floor or in a pause of them all


class _Matcher:
    """``|a^H P x|^2 / (a^H P a  x^H P x)``: the squared cosine between ``a`` and ``x``, once both are whitened.

    Until then, all directions look alike to a small array at low frequencies. ``loading`` allows for unequal channels.
    """

    def __init__(self, X: Tensor, weights: Tensor, loading: float) -> None:
        precision = ops.loaded_inverse(ops.covariance(X, weights), loading, SMALL)[0]
        self.precision, self.sizes = precision[:, :, 0], ops.quadratic(precision, X, False).abs() + SMALL

    def rows(self, vectors: Tensor) -> Tensor:
        """Whose output power, over ``sizes``, is that match."""
        rows = vectors.conj() @ self.precision
        return rows * ((rows * vectors).real.sum(-1, keepdim=True).abs() + SMALL).rsqrt()


@dataclass(frozen=True)
class _Levels:
    """A mixture's spectra with what is read from their level. ``power`` is positive."""

    X: Tensor
    mask: Tensor
    hertz: Tensor
    power: Tensor
    snr: Tensor  # over the noise floor, once the noise is spatially white: a fan from one place then hides nothing
    emphasis: Tensor  # loud points say more, though far from in proportion
    noise_precision: Tensor  # (B, F, M, M)

    @staticmethod
    def of(X: Tensor, mask: Tensor, hertz: Tensor) -> "_Levels":
        power = channel_power(X) * X.shape[1] + SMALL
        mean = (power * mask).sum((2, 3), keepdim=True) / (mask.sum(-1, keepdim=True) * X.shape[2])
        noise = _Matcher(X, noise_share(power / noise_floor(power, mask)) * mask / power, 0.03)
        snr = noise.sizes / noise_floor(noise.sizes, mask)
        return _Levels(X, mask, hertz, power, snr, (power / mean).sqrt().sqrt(), noise.precision)

    def lowest(self, bins: int) -> "_Levels":
        X, power, snr, emphasis = (part[:, :, :bins].detach() for part in (self.X, self.power, self.snr, self.emphasis))
        return _Levels(
            X.contiguous(), self.mask, self.hertz[:bins], power, snr, emphasis, self.noise_precision[:, :bins].detach()
        )

    def above_noise(self, times: float) -> Tensor:
        return (1 - noise_share(self.snr / times)) * self.mask

    def emphasised(self, weights: Tensor) -> Tensor:
        louder = weights * self.emphasis
        return louder * (weights.sum((2, 3), keepdim=True) / (louder.sum((2, 3), keepdim=True) + 1e-6))


def find_talkers(
    X: Tensor, mask: Tensor, sample_rate: float, hop: int, n_talkers: int, expected: Tensor | None = None
) -> Talkers:
    """From spectra ``(B, M, F, T)`` on short frames, of a signal that peaks near one, and their frame mask.

    ``expected``, ``(B or 1, K, variant, M)``, holds delays that the first K talkers are near, in that order.
    """
    (batch, channels, bins, frames), spacing = X.shape, sample_rate / (2 * X.shape[2] - 2)
    levels = _Levels.of(X, mask, spacing * torch.arange(bins, dtype=mask.dtype, device=X.device))
    block, speech = max(round(BLOCK_SECONDS * sample_rate / hop), 1), levels.lowest(int(HIGHEST_SPEECH / spacing) + 1)
    proposals, values = _proposals(speech, spacing, n_talkers, expected)
    delays = proposals.delays - proposals.delays.mean(-1, keepdim=True)
    size = delays.square().mean(-1).sort().values[:, delays.shape[1] * 3 // 4, None, None] + 1e-10
    nearness = None if expected is None else _nearness(delays, expected.to(delays), size)
    angles = ((delays[:, :, None] - delays[:, None]).square().mean(-1) / size).sqrt()
    if expected is not None:  # a room bends the sound, so delays that were heard beat those that were computed
        values[:, -expected.shape[1] * expected.shape[2] :] *= 0.7
    places, tracks, moving = best_tracks(values, angles, block, n_talkers, nearness)

    above = levels.above_noise(1)
    matcher, steering = _Matcher(X, above / levels.power, 0.03), proposals.picked(places)
    if is_surely_zero(moving):
        matches = ops.power(matcher.rows(steering(levels.hertz)), X, False)
    else:
        rows = matcher.rows(proposals.picked(tracks.mT.flatten(1))(levels.hertz))
        rows = rows.unflatten(2, (-1, n_talkers)).transpose(1, 2).flatten(0, 1)
        matches = from_blocks(ops.power(rows, to_blocks(X, block, -1), False), batch, frames, -1)
    matches, weights, width = matches / matcher.sizes, levels.emphasised(above), max(round(BAND / spacing), 1)
    evidence = (matches - 1 / channels) * weights
    nearby = band_means(evidence.mT, width) / (band_means(weights.mT, width) + 0.02)
    # A band that fits no talker better than chance would is a sound from elsewhere.
    above = above * spread((8 * (channels * nearby.amax(1, keepdim=True) - LEAST_FIT)).sigmoid(), width, bins).mT
    nearby = spread(nearby, width, bins).mT
    shares = torch.add(POINT_WEIGHT * matches, nearby, alpha=BAND_WEIGHT).softmax(1)
    voiced = ((levels.hertz > LOWEST_SPEECH) & (levels.hertz < HIGHEST_VOICED)).to(mask)
    presence = _presence((voiced @ evidence).relu().amax(1, keepdim=True), mask[:, 0])
    return Talkers(steering, moving, shares, 1 - above * presence[:, :, None])


def _presence(evidence: Tensor, mask: Tensor) -> Tensor:
    evidence = smoothed(pad(evidence, (1, 1)))[..., 1:-1]
    evidence = torch.maximum(evidence, 0.7 * pad(evidence, (2, 0))[..., :-2]) * mask  # a word's echo belongs to it
    odds = (evidence / (PAUSE * evidence.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True) + 1e-6)) ** 3
    return odds / (1 + odds)


def _nearness(delays: Tensor, expected: Tensor, size: Tensor) -> Tensor:
    """``(B, K, proposal)``. Nearness is in delays, so directions that the array cannot tell apart count as one."""
    expected = expected - expected.mean(-1, keepdim=True)
    distances = (delays[:, None, None] - expected[:, :, :, None]).square().mean(-1).amin(2)
    return (-distances / (NEAR**2 * torch.maximum(size, expected.square().mean(-1).amax((1, 2), keepdim=True)))).exp()


def _proposals(levels: _Levels, spacing: float, n_talkers: int, expected: Tensor | None) -> tuple[Steering, Tensor]:
    """Steering vectors, and how well each explains each frame, ``(B, proposal, T)``."""
    X, above = levels.X, levels.above_noise(SALIENT) * (levels.hertz > LOWEST_SPEECH)[:, None]
    salience, count = above * onsets(levels.power), max(PROPOSALS, 6 * n_talkers)
    frames = _salient_frames(salience.sum(2)[:, 0], levels.mask, count)
    proposals = _by_cross_correlation(X, salience * levels.emphasis / levels.power, frames, spacing)
    if expected is not None:
        delays = torch.cat([proposals.delays, expected.to(above).expand(len(X), -1, -1, -1).flatten(1, 2)], 1)
        usual = proposals.gains.mean(1, keepdim=True).expand(-1, delays.shape[1] - count, -1)
        proposals = Steering(delays, torch.cat([proposals.gains, usual], 1))
    matcher, weights = _Matcher(X, salience / levels.power, 0.1), levels.emphasised(salience)
    vectors, totals, loudness = proposals(levels.hertz), weights.sum(2), (levels.power * above).sum(2)
    matches = ops.power(matcher.rows(vectors), X * (weights / matcher.sizes).sqrt(), True)[:, :, 0]
    # A talker pauses, so a direction that fills the quiet frames too is a machine's. Among several, echoes fill them.
    novelty = (vectors.conj() @ levels.noise_precision * vectors).real.sum(-1).log().mean(1)[..., None]
    novelty = ((novelty - novelty.amax(1, keepdim=True)) * 2 / n_talkers**2).exp()
    loudness = loudness / (loudness + loudness.sum(-1, keepdim=True) / levels.mask.sum(-1) + SMALL)
    counted = totals / (totals + FULL_FRAME) * loudness
    return proposals, (matches / (totals + 2) - 1 / X.shape[1]).relu() ** 3 * counted * novelty


def _salient_frames(salience: Tensor, mask: Tensor, count: int) -> Tensor:
    """``(B, count, 3)``: the most salient frame of each of ``count`` equal stretches, between its neighbours."""
    steps = torch.arange(max(salience.shape[1], count, 3), device=salience.device)
    stretches = steps[: salience.shape[1]] * count // mask.sum(-1).long().view(-1, 1)
    scores = (stretches[:, None] == steps[:count, None]) * (smoothed(pad(salience, (1, 1)))[:, None, 1:-1] + SMALL)
    return scores.argmax(-1, keepdim=True) + steps[:3] - 1


def _by_cross_correlation(X: Tensor, weights: Tensor, frames: Tensor, spacing: float) -> Steering:
    """Each channel's delay at the peak of its weighted cross-correlation with the loudest, over each set of frames."""
    picks = frames.flatten(1)[:, None, None]
    inside = picks.clamp(0, X.shape[-1] - 1)
    X, weights = (part.gather(-1, inside.expand(*part.shape[:3], -1)) for part in (X, weights))
    U = (X * (weights * (inside == picks)).sqrt()).unflatten(-1, frames.shape[1:])
    levels = abs2(U).sum((2, 4)).mT + SMALL
    loudest = levels.sum(1).argmax(-1).view(-1, 1, 1, 1, 1).expand(-1, 1, *U.shape[2:])
    cross = (U * U.gather(1, loudest).conj()).sum(-1).permute(0, 3, 1, 2)
    size = OVERSAMPLING * 2 * max(X.shape[2] - 1, 1)
    reach = max(min(int(LONGEST_DELAY * size * spacing), size // 4), 1)
    correlation = torch.fft.irfft(cross, size)
    lags = (torch.cat([correlation[..., :reach], correlation[..., -reach:]], -1).argmax(-1) + reach) % (
        2 * reach
    ) - reach
    gains = (levels / levels.sum(-1, keepdim=True)).sqrt()
    # Echo makes one frame's levels unreliable, so those with like delays share theirs. A panned mix has only levels.
    delays = lags.to(gains) / (size * spacing)
    alike = (-(delays[:, :, None] - delays[:, None]).square().mean(-1) / ALIKE**2).softmax(-1)
    is_panned = (lags.abs().amax(-1) <= 1).to(gains).mean(-1) > 0.75
    gains = torch.where(is_panned[:, None, None], gains, alike @ gains)
    return Steering(delays, (gains * 64).round() / 64)  # like the lags, without a gradient


def count_places(X: Tensor, sample_rate: float, speech: Tensor, most: int) -> int:
    """How many places lead in some frames of one item's spectra. ``speech``, ``(T,)``, weights the frames.

    A place must add a fair share to what the first explains, and mostly in frames of its own: an echo has none.
    """
    spacing = sample_rate / (2 * X.shape[2] - 2)
    levels = _Levels.of(X, torch.ones_like(speech)[None, None, None], spacing * torch.arange(X.shape[2]).to(speech))
    values = _proposals(levels.lowest(int(HIGHEST_SPEECH / spacing) + 1), spacing, most, None)[1][0] * speech
    totals = values.sum(1)
    covered = values[totals.argmax()]
    for count in range(1, most):
        gain, best = (values - covered).relu().sum(1).max(0)
        if gain <= max(FAIR_SHARE * totals.max(), totals[best] / 2):
            return count
        covered = covered.maximum(values[best])
    return most
