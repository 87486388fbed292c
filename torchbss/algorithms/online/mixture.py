"""A recursive mixture of complex angular Gaussians, one class for each talker and one for the noise, and its filter."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, pad

from torchbss.algorithms.online.levels import Frame, nonzero, squared
from torchbss.kernels import ops

LOWEST, HIGHEST, BAND = 150.0, 5000.0, 330.0  # hertz
MATCH_LOADING, CLASS_LOADING, FILTER_LOADING = 0.015, 1e-3, 1e-4
POINT_WEIGHT, BAND_WEIGHT, FRAME_WEIGHT = 4.0, 20.0, 1.0  # of the matches, in the classes' priors
PRESENT = 0.1  # the evidence at which a talker is as likely to speak as not
RELEASE = 0.13  # seconds in which the evidence fades, since a word's echo belongs to it
WHITENING = 20.0  # seconds of sound that the mean covariance remembers
SPREAD = 0.5  # the white part of a class's prior, relative to its direct path
CARRY = 0.7  # the share of a variance that comes from earlier frames
CAUTION = 0.3  # the share of the learning that goes by the priors, so that a wrong class cannot confirm itself


class Classes(NamedTuple):
    """S counts the talkers' seats, and the noise comes last."""

    covariances: Tensor  # (B, S + 1, M, M, F), of spectra of unit length
    variances: Tensor  # (B, S + 1, F)
    steering: Tensor  # (B, S, M, F): where the covariances were last learned
    evidence: Tensor  # (B, S, 1)
    whitening: Tensor  # (B, M, M, F): the mean covariance of all that rises above the noise
    level: Tensor  # (B, 1, 1): a running mean of the points' emphasis

    @staticmethod
    def start(like: Tensor, batch: int, seats: int, channels: int, bins: int) -> "Classes":
        kind = like.dtype.to_complex()
        white = torch.eye(channels, dtype=kind, device=like.device)[..., None].repeat(batch, 1, 1, bins)
        return Classes(
            1e-3 * white[:, None].repeat(1, seats + 1, 1, 1, 1),
            like.new_zeros(batch, seats + 1, bins),
            like.new_zeros(batch, seats, channels, bins, dtype=kind),
            like.new_zeros(batch, seats, 1),
            white * (0.2 / (WHITENING * channels)),
            like.new_zeros(batch, 1, 1),
        )

    @property
    def activity(self) -> Tensor:
        """``(B, S, 1)``: how likely each talker is to be speaking."""
        odds = (self.evidence / PRESENT) ** 3
        return odds / (1 + odds)


class Mixture(nn.Module):
    """One step of online EM a frame (Ito et al., 2016), then a multichannel Wiener filter."""

    def __init__(self, sample_rate: float, n_fft: int, hop: int, memory: float, prior_weight: float) -> None:
        super().__init__()
        self.seconds, self.memory, self.prior_weight = hop / sample_rate, memory, prior_weight
        self.width = min(max(round(BAND * n_fft / sample_rate), 1), n_fft // 2)
        hertz = torch.fft.rfftfreq(n_fft, 1 / sample_rate)
        self.voiced = nn.Buffer(((hertz > LOWEST) & (hertz < HIGHEST)).float(), persistent=False)

    def forward(self, frame: Frame, A: Tensor, taken: Tensor, classes: Classes) -> tuple[Tensor, Classes]:
        """Filters ``(B, S, M, F)`` for this frame, from steering vectors of that shape and the seats that are taken."""
        u, live, channels = frame.unit, frame.live, frame.unit.shape[1]
        emphasis = (frame.power / nonzero(frame.power.mean(2, keepdim=True)) + 1e-12) ** 0.25
        priors, classes = self._priors(frame, A, taken[..., None], frame.above * emphasis, classes)
        distances = ops.angular_distance(u, classes.covariances, live, CLASS_LOADING / channels)
        masks = (priors.log() - channels * (distances + 1e-9).log()).softmax(1)

        learned = masks.lerp(priors, CAUTION)
        weights = learned * emphasis * (self.seconds / self.memory) * live.amax(1)[:, None, None]
        # A class also forgets as far as its talker has moved.
        stayed = squared((A * classes.steering.conj()).mean(2)).mean(2, keepdim=True).clamp(max=1) ** 2
        kept = (-weights.mean(2, keepdim=True)).exp() * pad(stayed, (0, 0, 0, 1), value=1)
        drawn = (1 - kept) * (self.prior_weight / channels)
        amounts = torch.cat([kept, drawn, SPREAD * drawn], 2)
        V = ops.track(u, pad(A, (0, 0, 0, 0, 0, 1)), classes.covariances, weights, amounts)

        variances = (masks * frame.power).lerp(classes.variances, CARRY)
        shares = variances + pad(frame.floor, (0, 0, A.shape[1], 0))
        shares = shares / nonzero(shares.sum(1, keepdim=True)) + 1e-9
        filters = ops.wiener_rows(V, shares, live, frame.reference, FILTER_LOADING / channels)
        rate = self.seconds / WHITENING
        amounts = pad((-rate * frame.above.mean(2, keepdim=True)).exp(), (0, 2))
        whitening = ops.track(u, u[:, None], classes.whitening[:, None], rate * frame.above, amounts)[:, 0]
        return filters, classes._replace(covariances=V, variances=variances, steering=A, whitening=whitening)

    def _priors(self, frame: Frame, A: Tensor, taken: Tensor, weights: Tensor, old: Classes) -> tuple[Tensor, Classes]:
        """Each class's share ``(B, S + 1, F)`` by how the point, its band and its frame match the steering vectors."""
        channels, bins = frame.unit.shape[1:]
        matches = ops.steered_match(frame.unit[:, :, None], A, old.whitening, frame.live, MATCH_LOADING / channels)
        matches = matches[:, :, 0] * taken
        both = torch.cat([(matches - 1 / channels) * weights, weights], 1)
        bands = avg_pool1d(avg_pool1d(both, self.width, ceil_mode=True), 3, 1, 1)
        nearby = (bands[:, :-1] / (bands[:, -1:] + 0.02)).repeat_interleave(self.width, 2)[..., :bins]
        voiced = self.voiced.to(both)
        totals = (both * voiced).sum(2, keepdim=True)
        now = (totals[:, :-1] / (totals[:, -1:] + 0.05 * bins)).relu()
        classes = old._replace(evidence=now.maximum(old.evidence.lerp(now, -math.expm1(-self.seconds / RELEASE))))
        activity = classes.activity
        scores = POINT_WEIGHT * matches + BAND_WEIGHT * nearby + FRAME_WEIGHT * (activity + 1e-4).log()
        speech = frame.above * activity.amax(1, keepdim=True)
        return torch.cat([scores.softmax(1) * taken * speech, 1 - speech], 1) + 1e-6, classes
