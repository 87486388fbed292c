"""Permutation alignment: puts each source on the same output in every bin.

An aligner maps the outputs' power ``(B, N, F, T)``, the mixing matrices ``(B, F, M, N)`` and the frame mask to
``order``, ``(B, F, N)``: output n of a bin should be its row ``order[n]``. Each pass below finds scores
``s``, ``(B, F, output, row)``, and gives each bin the order with the largest ``sum_n s_n,order[n]``.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss.kernels import ops
from torchbss.kernels.fused import arange, fused
from torchbss.kernels.levels import contrast
from torchbss.kernels.ops import assign
from torchbss.kernels.rules import TINY, abs2
from torchbss.parts.directions import DirectionFinder, pair_phases
from torchbss.parts.models import mean_over_frames

SEAM = 32  # bins on each side of a join that decide it
BLOCK = 8  # bins that share a neighbourhood
BAND = 16  # bins that are permuted together
CLIMB = 6  # each step adds a sixth to the settled bands
LOW_BINS = 512  # up to 2 kHz at the default frame, where a voice's harmonics stand apart
MOST_PAIRED = 2048  # rows in the table of all pairs
PHASE_WEIGHT = 0.25
SILENT = 1e-4  # of the mean frame's power; such frames would make all outputs look alike
DC_BINS = 2
GUIDE_WEIGHT, NOISE_STAYS = 0.01, 0.02  # of a guide's evidence, beside the other bins' activity
FEW_FRAMES = 70  # under which activity says little, and a guide is trusted more


@fused
def _rows(values: Tensor, order: Tensor) -> Tensor:
    return values.take_along_dim(order[..., None], 2)


def activity_features(power: Tensor, mixing: Tensor, mask: Tensor) -> Tensor:
    """``u_fn``, ``(B, F, N, D)``, alike for one source in two bins.

        u_fn = [c(z(P_fn / sum_k P_fk) + z(log(P_fn + 0.01))), c(phases of a_fn between microphones) / 4]

    ``P_fn`` is an output's power over frames at a mean of one, and ``a_fn`` its column of the mixing matrix. ``z``
    gives zero mean and unit length, and ``c`` takes away the mean over a bin's outputs.
    """
    return _joined(ops.activity(power, _sounding(power, mask)), torch.view_as_real(pair_phases(mixing)).flatten(-2))


@fused
def _sounding(power: Tensor, mask: Tensor) -> Tensor:
    loudness = power[:, :, DC_BINS:].sum((1, 2), keepdim=True)
    return mask * (loudness >= SILENT * mean_over_frames(loudness, mask))


@fused
def _joined(activity: Tensor, phases: Tensor) -> Tensor:
    return torch.cat([activity.transpose(1, 2), PHASE_WEIGHT * contrast(phases.transpose(1, 2)).transpose(1, 2)], -1)


def merge_blocks(features: Tensor) -> Tensor:
    """Joins neighbouring blocks of 1, 2, 4, ... bins, permuting the upper one to match at the seam.

    ``s_nk = (sum of u_fn over the lower block's top bins) . (sum of u_gk over the upper block's bottom bins)``.
    """
    head = tail = features
    turns: list[Tensor] = []
    while head.shape[1] > 1:
        turns.append(assign(_at_seams(head, tail)))
        head, tail = _merged(head, tail, turns[-1], 2 ** len(turns) <= SEAM)
    order = torch.arange(features.shape[2], device=features.device).expand(len(features), 1, -1)
    for turn in reversed(turns):
        order = _halves_in_order(order[:, : turn.shape[1]], turn).flatten(1, 2)
    return order[:, : features.shape[1]]


def _upper(ends: Tensor) -> Tensor:
    """Every second block's, with zeros for a last block that has no neighbour."""
    return pad(ends, (0, 0, 0, 0, 0, 1))[:, 1::2]


@fused
def _at_seams(head: Tensor, tail: Tensor) -> Tensor:
    return tail[:, ::2] @ _upper(head).mT


@fused
def _merged(head: Tensor, tail: Tensor, turn: Tensor, is_within_seam: bool) -> tuple[Tensor, Tensor]:
    """The sums over the bottom bins and over the top bins of the joined blocks."""
    turned = _rows(_upper(tail), turn)
    return (head[:, ::2] + turned,) * 2 if is_within_seam else (head[:, ::2], turned)  # type: ignore[return-value]


@fused
def _halves_in_order(order: Tensor, turn: Tensor) -> Tensor:
    return torch.stack([order, turn.take_along_dim(order, -1)], 2)


def match_neighbours(features: Tensor, order: Tensor, bias: Tensor | float) -> Tensor:
    """``s_fnk = u_fk . sum_(g != f) exp(-|f - g| / r) u_gn / 2r``, for a reach ``r`` that narrows."""
    place = torch.arange(0, features.shape[1], BLOCK, device=features.device, dtype=features.dtype)
    distance = (place[:, None] - place).abs()
    for reach in (64, 32, 8):
        sums, nearness = _block_sums(features, order), (distance / -reach).clamp(min=-30).exp()
        centroids = (nearness @ sums.flatten(2)).view(sums.shape)
        order = assign(_with_neighbours(features, order, centroids) / (2 * reach) + bias)
    return order


@fused
def _block_sums(features: Tensor, order: Tensor) -> Tensor:
    rows = pad(_rows(features, order), (0, 0, 0, 0, 0, -features.shape[1] % BLOCK))
    return rows.unflatten(1, (-1, BLOCK)).sum(2)


@fused
def _with_neighbours(features: Tensor, order: Tensor, centroids: Tensor) -> Tensor:
    nearby = centroids.repeat_interleave(BLOCK, 1).narrow(1, 0, features.shape[1])
    return (nearby - _rows(features, order)) @ features.mT


def match_all_pairs(features: Tensor, order: Tensor, bias: Tensor | float) -> Tensor:
    """``s_fnk = sum_g w(|f - g|) max(u_fk . u_gn, 0)^2``: squared, so that harmonics find each other.

    Distant bins vote first: a run of neighbours in the wrong order would only confirm itself.
    """
    bins, n = features.shape[1:3]
    affinity = ((rows := features.flatten(1, 2)) @ rows.mT).unflatten(1, (bins, n))
    for is_distant, rounds in ((True, 4), (False, 2)):
        votes = _votes(affinity, n, is_distant).flatten(1, 2)
        for _ in range(rounds):
            scores = _picks(order, features[:, :1, :1, :1]).flatten(2) @ votes.mT
            order = assign(scores.unflatten(2, (bins, n)).transpose(1, 2) + bias)
    return order


@fused
def _votes(affinity: Tensor, n: int, is_distant: bool) -> Tensor:
    """Of ``(B, F, n, F * n)``."""
    distance = (
        (arange(affinity.shape[1], affinity)[:, None] - arange(affinity.shape[3], affinity) // n).abs().to(affinity)
    )
    kernel = ((distance > 8).to(affinity) if is_distant else (distance > 0) / (1 + distance / 4)).contiguous()[:, None]
    return affinity.relu().square() * (kernel * (kernel.sum(-1, keepdim=True) + TINY).reciprocal())


@fused
def _picks(order: Tensor, like: Tensor) -> Tensor:
    """``(B, output, F, row)``: one where a bin's row is that output."""
    return (order.mT[..., None] == arange(order.shape[2], order)).to(like)


def match_bands_upward(features: Tensor, order: Tensor, low: int) -> Tensor:
    """From bin ``low`` upwards, permutes whole bands to match all those below, the nearer ones most.

    ``s_bnk = sum_(c < b) max(u_bk . u_cn, 0)^2 / (3 + b - c)``. Neighbours alone lose a voice where vowels give
    way to fricatives.
    """
    bins, n = features.shape[1:3]
    bands = pad(_rows(features, order), (0, 0, 0, 0, 0, -bins % BAND)).unflatten(1, (-1, BAND)).sum(2)
    bands = bands / (torch.linalg.vector_norm(bands, dim=-1, keepdim=True).mean(2, keepdim=True) + 1e-6)
    first, count = low // BAND, bands.shape[1]
    place = torch.arange(count, device=features.device, dtype=features.dtype)
    settled, turns = bands[:, :first], [torch.arange(n, device=order.device).expand(len(order), first, n)]
    while (done := settled.shape[1]) < count:
        edge = min(done + done // CLIMB + 1, count)
        affinity = (bands[:, done:edge].flatten(1, 2) @ settled.flatten(1, 2).mT).relu_().square_()
        nearness = 1 / (3 + place[done:edge, None, None, None] - place[:done, None])
        turns.append(assign((affinity.view(-1, edge - done, n, done, n) * nearness).sum(3).mT))
        settled = torch.cat([settled, _rows(bands[:, done:edge], turns[-1])], 1)
    return order.gather(-1, torch.cat(turns, 1)[:, :, None].expand(-1, -1, BAND, -1).flatten(1, 2)[:, :bins])


def align(features: Tensor, evidence: Tensor | None = None, order: Tensor | None = None, low: int = LOW_BINS) -> Tensor:
    """The order that best fits the :func:`activity_features` and other ``evidence``, starting from ``order``."""
    bins, n = features.shape[1:3]
    low = BAND * max(min(low, MOST_PAIRED // n, bins // 4) // BAND, 1)
    order = merge_blocks(features) if order is None else order
    below = match_all_pairs(features[:, :low], order[:, :low], 0 if evidence is None else evidence[:, :low] / 4)
    if low >= bins:
        return below
    order = torch.cat([below, order[:, low:]], 1)
    if evidence is None:
        order = match_bands_upward(features, order, low)
    order = match_neighbours(features, order, 0 if evidence is None else evidence)
    return torch.cat([below, order[:, low:]], 1)


def align_with_guide(X: Tensor, Y: Tensor, guide: Tensor, mask: Tensor, n_talkers: int, low: int) -> Tensor:
    """Aligns outputs ``Y`` of the mixture ``X`` with rough sources, whose rows past the talkers are noise.

    The evidence is each output's squared coherence with each row of the guide, which is trusted less and less below
    bin ``low``, unless frames are few. A noise row also draws the output that is loud and Gaussian.
    """
    power = ops.squared(Y)
    coherence, first, evidence = _guide_evidence(power, guide, ops.correlate(guide, Y), mask, n_talkers, low)
    features = activity_features(power, ops.correlate(X, Y), mask)
    below = merge_blocks(features[:, :low])
    turn = assign(first[:, :low].take_along_dim(below[:, :, None], -1).sum(1))
    start = torch.cat([below.take_along_dim(turn[:, None], -1), assign(coherence[:, low:])], 1)
    return align(features, evidence, start, low)


@fused
def _guide_evidence(
    power: Tensor, guide: Tensor, cross: Tensor, mask: Tensor, n_talkers: int, low: int
) -> tuple[Tensor, Tensor, Tensor]:
    """``(B, F, row of the guide, output)`` each: the coherence, the evidence from it alone, and all the evidence."""
    energy, is_noise, frames = power.sum(-1).mT, arange(power.shape[1], power) >= n_talkers, mask.sum(-1, keepdim=True)
    coherence = abs2(cross * (abs2(guide).sum(-1).mT[..., None] * energy[:, :, None] + TINY).rsqrt())
    first = GUIDE_WEIGHT * coherence + NOISE_STAYS * (is_noise[:, None] & is_noise).to(power)
    trust = (arange(power.shape[2], power).to(power) / low).clamp(max=1).square()[:, None, None]
    gaussianity = (power.sqrt().sum(-1).mT.square() / (energy * frames[..., 0] * torch.pi / 4 + TINY)).clamp(max=1)
    drawn = (gaussianity**8 * energy / (energy.sum(-1, keepdim=True) + TINY))[:, :, None] * is_noise[:, None]
    return coherence, first, first * (trust + (FEW_FRAMES / frames) ** 4) + drawn


class CorrelationRepair(nn.Module):
    """Blind permutation alignment, from how each output's activity correlates across bins (after Sawada et al., 2007).

    It looks at every ``stride``-th frame: frames overlap so much that half of them say nearly all.
    """

    def __init__(self, stride: int = 2) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, power: Tensor, mixing: Tensor, mask: Tensor) -> Tensor:
        features = activity_features(power[..., :: self.stride], mixing, mask[..., :: self.stride])
        return align(features)


class DirectionRepair(nn.Module):
    """Permutation alignment by direction of arrival or, ``with_correlation``, by both (after Sawada et al., 2004).

    The directions are estimated from the filters. ``mic_positions`` is ``(channel, 2 or 3)`` in metres.
    """

    weight = 0.05  # of direction beside correlation: more costs decibels at low frequencies

    def __init__(self, mic_positions: object, sample_rate: float, with_correlation: bool = False) -> None:
        super().__init__()
        self.finder, self.with_correlation = DirectionFinder(mic_positions, sample_rate), with_correlation

    def forward(self, power: Tensor, mixing: Tensor, mask: Tensor) -> Tensor:
        if not self.with_correlation:
            return self._by_direction(mixing)
        features = activity_features(power, mixing, mask)
        order = align(features)
        return align(features, self.weight * self._agreement(mixing, order), order)

    def _agreement(self, mixing: Tensor, order: Tensor) -> Tensor:
        return self.finder.agreement(mixing, self.finder(mixing.take_along_dim(order[:, :, None], -1)))

    def _by_direction(self, mixing: Tensor) -> Tensor:
        """Peels off one direction at a time, with its best column in every bin, then alternates like k-means."""
        left, places = mixing, []
        for _ in range(mixing.shape[-1]):
            places.append(self.finder.response(pair_phases(left)).sum(1, keepdim=True).argmax(-1))
            fit = self.finder.agreement(left, places[-1])
            left = left * (fit < fit.amax(-1, keepdim=True))
        order = assign(self.finder.agreement(mixing, torch.cat(places, -1)))
        for _ in range(3):
            order = assign(self._agreement(mixing, order))
        return order
