"""A recursive mixture of complex angular Gaussians, one class for each talker and one for the noise, and its filter."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbss.algorithms.online.levels import Frame
from torchbss.kernels import ops, shares

LOWEST, HIGHEST, BAND = 150.0, 5000.0, 330.0  # hertz
MATCH_LOADING, CLASS_LOADING, FILTER_LOADING = 0.015, 1e-3, 1e-4
RELEASE = 0.13  # seconds in which the evidence fades, since a word's echo belongs to it
WHITENING = 20.0  # seconds of sound that the mean covariance remembers
SPREAD = 0.5  # the white part of a class's prior, relative to its direct path
CARRY = 0.7  # the share of a variance that comes from earlier frames
CAUTION = 0.3  # the share of the learning that goes by the priors, so that a wrong class cannot confirm itself


class Classes(NamedTuple):
    """S counts the talkers' seats, and the noise comes last. Covariances are packed into reals, as the kernels' are."""

    covariances: Tensor  # (B, S + 1, M, M, F), of spectra of unit length
    variances: Tensor  # (B, S + 1, F)
    steering: Tensor  # (B, S, M, F): where the covariances were last learned
    evidence: Tensor  # (B, S, 1)
    whitening: Tensor  # (B, M, M, F): the mean covariance of all that rises above the noise

    @staticmethod
    def start(like: Tensor, batch: int, seats: int, channels: int, bins: int) -> "Classes":
        white = torch.eye(channels, dtype=like.dtype, device=like.device)[..., None].repeat(batch, 1, 1, bins)
        return Classes(
            1e-3 * white[:, None].repeat(1, seats + 1, 1, 1, 1),
            like.new_zeros(batch, seats + 1, bins),
            like.new_zeros(batch, seats, channels, bins, dtype=like.dtype.to_complex()),
            like.new_zeros(batch, seats, 1),
            white * (0.2 / (WHITENING * channels)),
        )

    @property
    def activity(self) -> Tensor:
        """``(B, S, 1)``: how likely each talker is to be speaking."""
        return shares.activity(self.evidence)


class Mixture:
    """One step of online EM a frame (Ito et al., 2016), then a multichannel Wiener filter."""

    def __init__(self, sample_rate: float, n_fft: int, hop: int, memory: float, prior_weight: float) -> None:
        self.seconds, self.memory, self.prior_weight = hop / sample_rate, memory, prior_weight
        band = min(max(round(BAND * n_fft / sample_rate), 1), n_fft // 2)
        self.pooling = band, int(LOWEST * n_fft / sample_rate) + 1, math.ceil(HIGHEST * n_fft / sample_rate)
        self.fade = -math.expm1(-self.seconds / RELEASE)

    def __call__(self, frame: Frame, A: Tensor, taken: Tensor, old: Classes) -> tuple[Tensor, Classes]:
        """Filters ``(B, S, M, F)`` for this frame, from steering vectors of that shape and the seats that are taken."""
        u, live, channels = frame.unit, frame.live, frame.unit.shape[1]
        matches = ops.steered_match(u.unsqueeze(2), A, old.whitening, live, MATCH_LOADING / channels)
        heard = matches, taken, frame.above, frame.emphasis
        priors, evidence = ops.class_priors(*heard, old.evidence, channels, *self.pooling, self.fade)
        masks = ops.angular_masks(u, old.covariances, priors, live, CLASS_LOADING / channels)

        weights, rate = masks.lerp(priors, CAUTION) * frame.emphasis, self.seconds / self.memory
        V = ops.track(u, old.covariances, weights, rate, A, old.steering, self.prior_weight / channels, SPREAD)
        variances = (masks * frame.power).lerp(old.variances, CARRY)
        filters = ops.wiener_rows(V, variances, frame.floor, live, frame.reference, FILTER_LOADING / channels)

        nowhere, rate = A[:, :0], self.seconds / WHITENING
        whitening = ops.track(u, old.whitening.unsqueeze(1), frame.above, rate, nowhere, nowhere, 0.0, 0.0).squeeze(1)
        return filters, Classes(V, variances, A, evidence, whitening)
