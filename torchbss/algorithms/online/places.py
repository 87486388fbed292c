"""Finds and follows talkers by the delays with which the microphones hear their onsets. It needs no array shape.

Each talker has a seat, which holds the running cross-spectrum of the onsets that it explains best. A spare seat gathers
what the others explain badly. When that newcomer explains enough, it moves to an empty seat or to the least useful one.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss.algorithms.online.levels import Frame
from torchbss.algorithms.online.windows import spectra
from torchbss.core.devices import is_surely_zero
from torchbss.kernels import ops
from torchbss.kernels.shares import USUAL_SALIENCE

FRAME_SECONDS, LONGEST_DELAY = 0.032, 0.004
LOWEST, HIGHEST = 150.0, 7000.0  # hertz
OVERSAMPLING = 4  # of the delays, before a parabola is fitted
LOADING = 0.1
FOLLOWING, WAITING, GATHERING = 0.04, 0.25, 0.04  # seconds of salient sound that a seat remembers
SAME = 0.8  # the mean match of two steering vectors, above which they are one talker


class Seats(NamedTuple):
    """S counts the talkers' seats, and the newcomer's comes last."""

    delays: Tensor  # (B, S + 1, M), in samples
    gains: Tensor  # (B, S + 1, M)
    cross: Tensor  # (B, S + 1, M, F)
    merits: Tensor  # (B, S + 1): what each explains that no other talker does
    explained: Tensor  # (B, 1): what all of them explain
    taken: Tensor  # (B, S): one or zero
    rates: Tensor  # (B, S + 1): how fast each forgets, which depends on the seats that are taken
    before: Tensor  # (B, 1, F): the power just before


class Places(nn.Module):
    """Works on every ``stride``-th bin of the separator's frame, which are those of a frame of about 32 ms."""

    def __init__(self, sample_rate: float, n_fft: int, hop: int) -> None:
        super().__init__()
        self.stride = math.gcd(n_fft // 2, 2 ** max(round(math.log2(n_fft / (FRAME_SECONDS * sample_rate))), 0))
        self.size, self.sample_rate, self.seconds = n_fft // self.stride, sample_rate, hop / sample_rate
        self.span = self.size + (max(2 * hop // self.size, 1) - 1) * (self.size // 2)
        self.bins = min(int(HIGHEST * self.size / sample_rate), self.size // 2) + 1
        self.reach = max(min(int(LONGEST_DELAY * sample_rate), self.size // 4), 1) * OVERSAMPLING
        window = torch.hann_window(self.size)
        self.window = nn.Buffer(window / window.norm(), persistent=False)
        self.lowest, self.n_fft = int(LOWEST * self.size / sample_rate) + 1, n_fft

    def start(self, like: Tensor, batch: int, seats: int, channels: int) -> Seats:
        delays, taken = like.new_zeros(batch, seats + 1, channels), like.new_zeros(batch, seats)
        cross = like.new_zeros(*delays.shape, self.bins, dtype=like.dtype.to_complex())
        counts = like.new_zeros(batch, seats + 1), like.new_zeros(batch, 1), taken, self._rates(taken)
        return Seats(delays, delays + 1, cross, *counts, like.new_zeros(batch, 1, self.bins))

    def _rates(self, taken: Tensor) -> Tensor:
        """While a seat is empty the others move slowly, or one would slide over to a neighbour who starts to speak."""
        memory = WAITING + (FOLLOWING - WAITING) * taken.amin(1, keepdim=True)
        return (self.seconds / USUAL_SALIENCE) / pad(memory.expand_as(taken), (0, 1), value=GATHERING)

    def steering(self, seats: Seats) -> Tensor:
        """``(B, S + 1, M, F)``, in the separator's bins."""
        return ops.plane_waves(seats.delays, seats.gains, 2 * math.pi / self.n_fft, self.n_fft // 2 + 1)

    def directed(self, seats: Seats, delays: Tensor) -> Seats:
        """With the first K seats at ``delays``, ``(K, M)``."""
        known = delays.expand(len(seats.delays), -1, -1)
        count, ones = len(delays), torch.ones_like(known)
        taken = torch.cat([ones[..., 0], seats.taken[:, count:]], 1)
        return seats._replace(
            delays=torch.cat([known, seats.delays[:, count:]], 1),
            gains=torch.cat([ones, seats.gains[:, count:]], 1),
            taken=taken,
            rates=self._rates(taken),
        )

    @torch.no_grad()
    def forward(self, samples: Tensor, frame: Frame, A: Tensor, C: Tensor, old: Seats, known: int) -> Seats:
        """Learns from the newest samples. ``A`` is :meth:`steering`, ``C`` whitens, and ``known`` seats stay put."""
        own, live, channels = slice(0, self.bins * self.stride, self.stride), frame.live, samples.shape[1]
        A, C, frames = A[..., own].contiguous(), C[..., own], samples[..., -self.span :]
        X = spectra(frames.unfold(-1, self.size, self.size // 2), self.window)
        U, salience, before = ops.onsets(X, live, frame.floor[..., own], old.before, self.lowest)
        matches = ops.steered_match(U, A, C, live, LOADING / channels)
        weights, values = ops.onset_shares(matches, salience, old.taken, channels)

        cross = ops.track_cross(U, A, weights, old.cross, live, frame.reference, old.rates)
        curves = torch.fft.irfft(cross, OVERSAMPLING * self.size)
        delays, gains = ops.peak_delays(curves, old.delays, old.gains, self.reach, OVERSAMPLING, known)
        merits, explained, earned = ops.seat_merits(values, old.merits, old.explained, known, self.seconds)
        seats = Seats(delays, gains, cross, merits, explained, old.taken, old.rates, before)
        if is_surely_zero(earned):
            return seats
        likeness = ops.steered_match(A[:, -1, :, None] * live[..., None, None], A[:, :-1], C, live, LOADING / channels)
        moves = earned * ((likeness.mean((2, 3)) * old.taken).amax(1, keepdim=True) < SAME)
        return seats if is_surely_zero(moves) else self._reseated(seats, moves)

    def _reseated(self, seats: Seats, moves: Tensor) -> Seats:
        """The newcomer takes the seat at which ``moves``, ``(B, S)``, is one, and the spare seat starts again."""
        count, taken = moves.shape[1], seats.taken.maximum(moves)
        order = pad(torch.where(moves > 0, count, torch.arange(count, device=moves.device)), (0, 1), value=count)
        rows = torch.arange(len(order), device=order.device)[:, None], order
        stays = pad(1 - moves.amax(1, keepdim=True), (count, 0), value=1)
        return seats._replace(
            delays=seats.delays[rows],
            gains=seats.gains[rows],
            cross=seats.cross[rows] * stays[..., None, None],
            merits=seats.merits[rows] * stays,
            taken=taken,
            rates=self._rates(taken),
        )
