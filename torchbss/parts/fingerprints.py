"""A place in a room reaches the microphones in a way that no other place does, and that differs from bin to bin.

A fingerprint is that pattern over an eighth of a second: ``sum_t w (u u^H - mean)`` in each bin, where ``u`` is the
whitened unit vector of the channels, and ``w`` is large at onsets of speech. The whitener and the mean are smooth over
frequency, so they take away what all places share and leave the room's own detail. Overlapping talkers add up.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from torchbss import stft
from torchbss.kernels import ops
from torchbss.kernels.rules import abs2
from torchbss.kernels.spatial import identity_like, trace
from torchbss.parts.noise import noise_floor, noise_share
from torchbss.parts.presence import FRAME_SECONDS

BINS = slice(8, 384)  # 125 Hz to 6 kHz
FRAMES = 4  # to a fingerprint
MOST_CHANNELS = 4  # more take longer, and tell no more
REACH = 12  # bins to each side, of what is smooth
SALIENT, LOADING, SUSTAINED = 4.0, 1e-3, 0.1
ABSENT, OFTEN = 1e-3, 0.02  # a channel's share of the power over its usual one; in this much of the speech
SMALL = 1e-12


@dataclass(frozen=True)
class Prints:
    patterns: Tensor  # (print, feature, freq)
    weights: Tensor  # (print, freq): the sums of w
    belief: Tensor  # (print,): the sum of w times the share of speech
    speech: Tensor  # (frame,): the share of each frame that is speech
    is_whole: Tensor  # (print,): whether every channel was there


def _smooth(matrices: Tensor) -> Tensor:
    """``(F, M, M)`` averaged over bins, at a trace of one."""
    flat = avg_pool1d(torch.view_as_real(matrices).flatten(1).T, 2 * REACH + 1, 1, REACH)
    matrices = torch.view_as_complex(flat.T.reshape(*matrices.shape, 2).contiguous())
    return matrices / (trace(matrices) + SMALL)


class Fingerprinter:
    """Learns what all places share from a ``sample`` of the recording, ``(channel, sample)``."""

    def __init__(self, sample: Tensor, sample_rate: float, presence: Callable[[Tensor], Tensor]) -> None:
        self.presence, self.n_fft = presence, stft.frame_size(FRAME_SECONDS, sample_rate)
        self.step = FRAMES * self.n_fft // 2  # samples
        self.channels = torch.arange(len(sample), device=sample.device)
        X, weights, _ = self._weighted(sample)
        shares, voiced = self._shares(X), weights.sum(2)[0, 0] + SMALL
        self.usual = shares.quantile(0.8, -1, keepdim=True)
        absences = ((shares <= ABSENT * self.usual.clamp_min(1e-3)) * voiced).sum(-1) / voiced.sum()
        ranked = absences.argsort(stable=True)[: max(int((absences < OFTEN).sum()), 2)].sort().values
        self.channels = ranked[torch.linspace(0, len(ranked) - 1, min(len(ranked), MOST_CHANNELS)).round().long()]
        X, weights = X[:, self.channels], weights + 1e-3
        self.usual = self._shares(X).quantile(0.8, -1, keepdim=True)
        covariance = _smooth(ops.covariance(X, weights / (abs2(X).sum(1, keepdim=True) + SMALL))[0, :, 0])
        root = torch.linalg.cholesky(covariance * X.shape[1] + LOADING * identity_like(covariance))
        self.whitener = ops.inverse(root[None].contiguous())
        self.mean = _smooth(ops.covariance(self._unit(X), weights)[0, :, 0])

    @staticmethod
    def _shares(X: Tensor) -> Tensor:
        levels = abs2(X[0]).sum(1)
        return levels / (levels.sum(0) + SMALL)

    def _weighted(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Spectra ``(1, M, F, T)`` of unit power, ``w``, and the share of speech."""
        x = x[self.channels].double().nan_to_num(0, 0, 0)
        x = x - x.mean(-1, keepdim=True)
        X = stft.stft((x / (x.square().mean().sqrt() * self.n_fft + 1e-300)).float()[None], self.n_fft, self.n_fft // 2)
        power = abs2(X).mean(1)
        speech, power = self.presence(power)[:, None, BINS], power[:, None, BINS] + SMALL
        salience = 1 - noise_share(power / (SALIENT * noise_floor(power, torch.ones_like(power[:, :, :1]))))
        onsets = (1 - pad(power, (1, 0))[..., :-1] / power).relu()
        return X[:, :, BINS].contiguous(), salience * speech.square() * (SUSTAINED + (1 - SUSTAINED) * onsets), speech

    def _unit(self, X: Tensor) -> Tensor:
        U = ops.demix(self.whitener, X)
        return U * (abs2(U).sum(1, keepdim=True) + SMALL**2).rsqrt()

    def __call__(self, x: Tensor) -> Prints:
        """Print k of ``(channel, sample)`` is centred on ``step * (k + 3 / 8)``."""
        X, weights, speech = self._weighted(x)
        count, channels = -(-x.shape[-1] // self.step), X.shape[1]

        def in_prints(values: Tensor) -> Tensor:
            """``(..., F, T)`` as ``(..., print, frame, F)``."""
            return pad(values, (0, count * FRAMES - values.shape[-1])).mT.unflatten(-2, (count, FRAMES)).contiguous()

        U, totals = in_prints((self._unit(X) * weights.sqrt())[0]), in_prints(weights[0, 0]).sum(1)
        features = []
        for row in range(channels):  # the real numbers of the upper triangle, whose dot product is the matrices'
            upper = (U[row] * U[row:].conj()).sum(2) - self.mean[:, row, row:].T[:, None] * totals
            features += [upper[:1].real, 2**0.5 * upper[1:].real, 2**0.5 * upper[1:].imag]
        absent = (self._shares(X) < ABSENT * self.usual).any(0, keepdim=True).float()
        belief, is_whole = in_prints((weights * speech)[0, 0]).sum((1, 2)), in_prints(absent).sum((1, 2)) == 0
        level = abs2(X[0, 0]).sqrt() + SMALL
        patterns = torch.cat([part.transpose(0, 1) for part in features], 1)
        return Prints(patterns, totals, belief, (speech[0, 0] * level).sum(0) / level.sum(0), is_whole)
