"""Finds and follows talkers by the delays with which the microphones hear their onsets. It needs no array shape.

Each talker has a seat, which holds the running cross-spectrum of the onsets that it explains best. A spare seat gathers
what the others explain badly. When that newcomer explains enough, it moves to an empty seat or to the least useful one.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss.algorithms.online.levels import Frame, nonzero, squared
from torchbss.kernels import ops

FRAME_SECONDS, LONGEST_DELAY = 0.032, 0.004
LOWEST, HIGHEST = 150.0, 7000.0  # hertz
OVERSAMPLING = 4  # of the delays, before a parabola is fitted
SALIENT, ONSET = 5.0, 2.0  # times the noise floor, and times the power just before
LOADING = 0.1
SHARPNESS = 10.0  # with which a point goes to the seat that matches it
FOLLOWING, WAITING, GATHERING = 0.04, 0.25, 0.04  # seconds of salient sound that a seat remembers
TRIAL, TENURE = 0.7, 3.0  # a newcomer's merit fades in seconds, and a talker's in merit earned by anyone
ENTRY, LEAST_MERIT = 0.1, 0.002  # what a newcomer must add: a share of all that is explained, and in seconds
SAME = 0.8  # the mean match of two steering vectors, above which they are one talker
USUAL_SALIENCE = 0.1  # the share of salient points that counts as full speech


class Seats(NamedTuple):
    """S counts the talkers' seats, and the newcomer's comes last."""

    delays: Tensor  # (B, S + 1, M), in seconds
    gains: Tensor  # (B, S + 1, M)
    cross: Tensor  # (B, S + 1, M, F)
    merits: Tensor  # (B, S + 1): what each explains that no other talker does
    explained: Tensor  # (B, 1): what all of them explain
    taken: Tensor  # (B, S): one or zero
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
        self.band = nn.Buffer((torch.arange(self.bins) * sample_rate / self.size > LOWEST).float(), persistent=False)
        self.turns = nn.Buffer(torch.fft.rfftfreq(n_fft, 1 / sample_rate) * (-2 * math.pi), persistent=False)

    def start(self, like: Tensor, batch: int, seats: int, channels: int) -> Seats:
        delays = like.new_zeros(batch, seats + 1, channels)
        cross = like.new_zeros(*delays.shape, self.bins, dtype=like.dtype.to_complex())
        counts = like.new_zeros(batch, seats + 1), like.new_zeros(batch, 1), like.new_zeros(batch, seats)
        return Seats(delays, delays + 1, cross, *counts, like.new_zeros(batch, 1, self.bins))

    def steering(self, seats: Seats) -> Tensor:
        """``gains exp(-2j pi f delays)``, ``(B, S + 1, M, F)``."""
        phase, gains = seats.delays[..., None] * self.turns.to(seats.delays), seats.gains[..., None]
        return torch.complex(phase.cos() * gains, phase.sin() * gains)

    @staticmethod
    def directed(seats: Seats, delays: Tensor) -> Seats:
        """With the first K seats at ``delays``, ``(K, M)``."""
        known = delays.expand(len(seats.delays), -1, -1)
        count, ones = len(delays), torch.ones_like(known)
        return seats._replace(
            delays=torch.cat([known, seats.delays[:, count:]], 1),
            gains=torch.cat([ones, seats.gains[:, count:]], 1),
            taken=torch.cat([ones[..., 0], seats.taken[:, count:]], 1),
        )

    @torch.no_grad()
    def forward(self, samples: Tensor, frame: Frame, A: Tensor, C: Tensor, seats: Seats, known: int) -> Seats:
        """Learns from the newest samples. ``A`` is :meth:`steering`, ``C`` whitens, and ``known`` seats stay taken."""
        A, C, floor = (part[..., :: self.stride][..., : self.bins].contiguous() for part in (A, C, frame.floor))
        U, salience, before = self._onsets(samples, frame.live, floor, seats.before)
        matches = ops.steered_match(U, A, C, frame.live, LOADING / U.shape[1])
        matches = matches * pad(seats.taken, (0, 1), value=1)[..., None, None]
        totals = salience.sum(3)
        fits = ((matches * salience).sum(3) / (totals + 2) - 1 / U.shape[1]).relu() / (1 - 1 / U.shape[1])
        values = fits**3 * (totals / (USUAL_SALIENCE * self.bins)).clamp(max=3) * (self.seconds / U.shape[2])

        seated, best = matches[:, :-1], matches[:, :-1].amax(1, keepdim=True)
        shares = (SHARPNESS * (seated + fits[:, :-1, :, None])).softmax(1) * seated
        weights = torch.cat([shares * fits[:, :-1, :, None], (1 - best).square()], 1) * salience
        moved = self._followed(U, A, weights, frame, seats)
        return self._reseated(values, A, C, frame.live, moved._replace(before=before), known)

    def _onsets(self, samples: Tensor, live: Tensor, floor: Tensor, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Unit spectra ``(B, M, T, F)``, and how far each point is sound that has not yet met a wall."""
        frames = samples[..., -self.span :].unfold(-1, self.size, self.size // 2)
        X = torch.fft.rfft((frames - frames.mean(-1, keepdim=True)) * self.window.to(samples))[..., : self.bins]
        power, earlier = squared(X).sum(1, keepdim=True), []
        for now in power.unbind(2):
            earlier.append(before)
            before = torch.maximum(now, before.lerp(now, 0.3))
        inverse = nonzero(power).reciprocal()
        salience = (power - torch.maximum(ONSET * torch.stack(earlier, 2), SALIENT * floor[:, None])).relu() * inverse
        return X * (inverse.sqrt() * live[..., None, None]), salience * self.band.to(samples), before

    def _followed(self, U: Tensor, A: Tensor, weights: Tensor, frame: Frame, seats: Seats) -> Seats:
        """Each seat's delays at the peaks of its cross-correlations. A dead channel keeps those that it had."""
        reference = frame.reference.view(-1, 1, 1, 1)
        pairs = U * U.take_along_dim(reference, 1).conj()
        # The seat's own phase at the reference keeps its delays in one time base when another channel stands in.
        news = (pairs[:, None] * weights[:, :, None]).sum(3) * A.take_along_dim(reference, 2).sgn()
        amounts = weights.mean((2, 3)) * (self.seconds / USUAL_SALIENCE)
        # While a seat is empty the others move slowly, or one would slide over to a neighbour who starts to speak.
        memory = WAITING + (FOLLOWING - WAITING) * seats.taken.amin(1, keepdim=True)
        rates = torch.cat([amounts[:, :-1] / memory, amounts[:, -1:] / GATHERING], 1)
        cross = torch.addcmul(news, seats.cross, (-rates[..., None] * frame.live[:, None]).exp()[..., None])

        curve = torch.fft.irfft(cross, OVERSAMPLING * self.size)
        curve = torch.cat([curve[..., -self.reach - 1 :], curve[..., : self.reach + 2]], -1)
        peak, place = curve[..., 1:-1].max(-1, keepdim=True)
        left, right = curve.gather(-1, place), curve.gather(-1, place + 2)
        lags = place - self.reach + ((right - left) / nonzero(4 * peak - 2 * (left + right))).clamp(-1, 1)
        is_heard = peak[..., 0] > 0
        delays = torch.where(is_heard, lags[..., 0] / (OVERSAMPLING * self.sample_rate), seats.delays)
        # Echo makes levels unreliable, so they count only where nothing else can: in a mix that was panned.
        is_panned = (delays.amax(-1, keepdim=True) - delays.amin(-1, keepdim=True)) * self.sample_rate < 0.05
        gains = peak[..., 0] / nonzero(peak.square().mean(2).sqrt())
        return seats._replace(delays=delays, gains=torch.where(is_panned & is_heard, gains, 1), cross=cross)

    def _reseated(self, values: Tensor, A: Tensor, C: Tensor, live: Tensor, seats: Seats, known: int) -> Seats:
        top = pad(values[:, :-1], (0, 0, 0, 1)).topk(2, 1).values
        rivals = torch.cat([torch.where(values[:, :-1] >= top[:, :1], top[:, 1:], top[:, :1]), top[:, :1]], 1)
        added, everything = (values - rivals).relu().sum(2), values.amax(1).sum(1, keepdim=True)
        trial = math.exp(-self.seconds / TRIAL)
        tenure = (-everything / (TENURE)).exp()
        merits, merit = added[:, :-1] + tenure * seats.merits[:, :-1], added[:, -1:] + trial * seats.merits[:, -1:]
        explained = everything + trial * seats.explained

        likeness = ops.steered_match(
            A[:, -1, :, None] * live[..., None, None], A[:, :-1], C, live, LOADING / A.shape[2]
        )
        is_new = (likeness.mean((2, 3)) * seats.taken).amax(1, keepdim=True) < SAME
        numbers = torch.arange(merits.shape[1], device=merits.device)
        least, seat = merits.masked_fill(numbers < known, math.inf).min(1, keepdim=True)
        enters = is_new & (merit > (ENTRY * explained).maximum(least).clamp(min=LEAST_MERIT))
        moves = enters & (numbers == seat)
        order = pad(torch.where(moves, len(numbers), numbers), (0, 1), value=len(numbers))
        rows = torch.arange(len(order), device=order.device)[:, None], order
        stays = pad(~enters, (len(numbers), 0), value=True)
        merits = torch.cat([merits, merit], 1)[rows] * stays
        cross = seats.cross[rows] * stays[..., None, None]
        return Seats(
            seats.delays[rows], seats.gains[rows], cross, merits, explained, seats.taken.maximum(moves), seats.before
        )
