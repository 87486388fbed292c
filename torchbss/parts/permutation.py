"""Permutation alignment: puts each source on the same output in every bin.

An aligner maps the outputs' power ``(B, N, F, T)``, the mixing matrices ``(B, F, M, N)`` and the frame mask to
``order``, ``(B, F, N)``: output n of a bin should be its row ``order[n]``. Each pass below finds scores
``s``, ``(B, F, output, row)``, and gives each bin the order with the largest ``sum_n s_n,order[n]``.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss.kernels import ops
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


def _identity(features: Tensor) -> Tensor:
    """Indexed by an order, it gives the matrix that puts rows in that order."""
    return torch.eye(features.shape[2], dtype=features.dtype, device=features.device)


def _rows(values: Tensor, order: Tensor) -> Tensor:
    return values.gather(2, order[..., None].expand(-1, -1, -1, values.shape[3]))


def activity_features(power: Tensor, mixing: Tensor, mask: Tensor) -> Tensor:
    """``u_fn``, ``(B, F, N, D)``, alike for one source in two bins.

        u_fn = [c(z(P_fn / sum_k P_fk) + z(log(P_fn + 0.01))), c(phases of a_fn between microphones) / 4]

    ``P_fn`` is an output's power over frames at a mean of one, and ``a_fn`` its column of the mixing matrix. ``z``
    gives zero mean and unit length, and ``c`` takes away the mean over a bin's outputs.
    """
    loudness = power[:, :, DC_BINS:].sum((1, 2), keepdim=True)
    mask = mask * (loudness >= SILENT * mean_over_frames(loudness, mask))
    phases = torch.view_as_real(pair_phases(mixing)).flatten(-2).transpose(1, 2)
    parts = ops.activity(power, mask), PHASE_WEIGHT * contrast(phases)
    return torch.cat([part.transpose(1, 2) for part in parts], -1)


def merge_blocks(features: Tensor) -> Tensor:
    """Joins neighbouring blocks of 1, 2, 4, ... bins, permuting the upper one to match at the seam.

    ``s_nk = (sum of u_fn over the lower block's top bins) . (sum of u_gk over the upper block's bottom bins)``.
    """
    bins, n = features.shape[1:3]
    head = tail = features
    turns = []
    while head.shape[1] > 1:
        if head.shape[1] % 2:
            head, tail = (pad(end, (0, 0, 0, 0, 0, 1)) for end in (head, tail))
        turns.append(assign(tail[:, ::2] @ head[:, 1::2].mT))
        turned = _rows(tail[:, 1::2], turns[-1])
        head, tail = (head[:, ::2] + turned,) * 2 if 2 ** len(turns) <= SEAM else (head[:, ::2], turned)
    order = torch.arange(n, device=features.device).expand(len(features), 1, n)
    for turn in reversed(turns):
        order = order[:, : turn.shape[1]]
        order = torch.stack([order, turn.gather(-1, order)], 2).flatten(1, 2)
    return order[:, :bins]


def match_neighbours(features: Tensor, order: Tensor, bias: Tensor | float) -> Tensor:
    """``s_fnk = u_fk . sum_(g != f) exp(-|f - g| / r) u_gn / 2r``, for a reach ``r`` that narrows."""
    bins, n = features.shape[1:3]
    spare = -bins % BLOCK
    blocks = pad(features, (0, 0, 0, 0, 0, spare)).unflatten(1, (-1, BLOCK)).flatten(2, 3)
    own, identity = features @ features.mT, _identity(features)
    place = torch.arange(blocks.shape[1], device=features.device, dtype=features.dtype) * BLOCK
    distance = (place[:, None] - place).abs()
    for reach in (64, 32, 8):
        picks = pad(identity[order], (0, 0, 0, 0, 0, spare)).unflatten(1, (-1, BLOCK)).transpose(2, 3).flatten(3)
        nearness = (distance / -reach).clamp(min=-30).exp()
        centroids = (nearness @ (picks @ blocks).flatten(2)).unflatten(2, (n, -1))
        scores = (centroids @ blocks.mT).unflatten(3, (BLOCK, n)).transpose(2, 3).flatten(1, 2)[:, :bins]
        order = assign((scores - _rows(own, order)) / (2 * reach) + bias)
    return order


def match_all_pairs(features: Tensor, order: Tensor, bias: Tensor | float) -> Tensor:
    """``s_fnk = sum_g w(|f - g|) max(u_fk . u_gn, 0)^2``: squared, so that harmonics find each other.

    Distant bins vote first: a run of neighbours in the wrong order would only confirm itself.
    """
    bins, n = features.shape[1:3]
    rows, identity = features.flatten(1, 2), _identity(features)
    affinity = (rows @ rows.mT).relu_().square_()
    place = torch.arange(bins, device=features.device, dtype=features.dtype)
    distance = (place[:, None] - place.repeat_interleave(n)).abs()[:, None]
    for kernel, rounds in (((distance > 8).to(features.dtype), 4), (distance.sign() / (1 + distance / 4), 2)):
        votes = (affinity.unflatten(1, (bins, n)) * (kernel / (kernel.sum(-1, keepdim=True) + TINY))).flatten(1, 2)
        for _ in range(rounds):
            scores = identity[order].transpose(1, 2).flatten(2) @ votes.mT
            order = assign(scores.unflatten(2, (bins, n)).transpose(1, 2) + bias)
    return order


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
    energy = power.sum(-1).mT
    sizes = ops.squared(guide).sum(-1).mT[..., None] * energy[:, :, None]
    coherence = abs2(ops.correlate(guide, Y) * (sizes + TINY).rsqrt())
    evidence = GUIDE_WEIGHT * coherence
    evidence[:, :, n_talkers:, n_talkers:] += NOISE_STAYS
    features = activity_features(power, ops.correlate(X, Y), mask)
    below = merge_blocks(features[:, :low])
    turn = assign(evidence[:, :low].take_along_dim(below[:, :, None], -1).sum(1))
    start = torch.cat([below.take_along_dim(turn[:, None], -1), assign(coherence[:, low:])], 1)
    trust = (torch.arange(X.shape[2], device=X.device) / low).clamp(max=1).square()[:, None, None]
    evidence *= trust + (FEW_FRAMES / mask.sum(-1, keepdim=True)) ** 4
    gaussianity = (power.sqrt().sum(-1).mT.square() / (energy * mask.sum(-1) * torch.pi / 4 + TINY)).clamp(max=1)
    evidence[:, :, n_talkers:] += (gaussianity**8 * energy / (energy.sum(-1, keepdim=True) + TINY))[:, :, None]
    return align(features, evidence, start, low)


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
