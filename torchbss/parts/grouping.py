"""Groups fingerprints into talkers, a stretch at a time and in bounded memory.

Two sets of prints agree by ``sum <pattern, pattern'> / sum <weights, weights'>`` over all their pairs. A print is never
paired with itself or its neighbours in time, so noise adds nothing, and a set's agreement with itself is a fair scale.
"""

import numpy as np
import torch
from torch import Tensor

from torchbss.parts.fingerprints import Prints

NEIGHBOURS = 3  # prints
DOUBT = 100.0  # added to the shared weight of two sets
CLEAR, ALIKE = 0.35, 0.4  # a print's best agreements over the usual ones; the correlation within a first group
SAME = 0.38  # the correlation from which two groups are one talker
MOST_GROUPS = 48
SWEEPS = 20


def _pair_sums(prints: Prints) -> np.ndarray:
    """``(2, print, print)``: the products of patterns, and of weights."""
    sums = torch.stack([part.flatten(1) @ part.flatten(1).T for part in (prints.patterns, prints.weights)])
    places, whole = np.arange(sums.shape[1]), prints.is_whole.cpu().numpy()
    return sums.cpu().double().numpy() * (np.abs(places[:, None] - places) > NEIGHBOURS) * np.outer(whole, whole)


def _correlations(sums: np.ndarray) -> np.ndarray:
    """Between different groups, from their ``(2, group, group)`` sums."""
    agreement = sums[0] / (sums[1] + DOUBT)
    scale = np.sqrt(agreement.diagonal().clip(1e-2))
    return agreement / np.outer(scale, scale) * (1 - np.eye(len(scale)))


def average_linkage(distances: np.ndarray, limit: float) -> np.ndarray:
    """Each point's group, once no two groups have a mean distance within ``limit``.

    All mutual nearest neighbours merge at once. SciPy's takes longer to import than a short clip does to separate.
    """
    sums, sizes, labels = (
        np.triu(distances, 1) + np.triu(distances, 1).T,
        np.ones(len(distances)),
        np.arange(len(distances)),
    )
    while True:
        means, own = sums / np.outer(sizes, sizes), np.arange(len(sizes))
        means[own, own] = np.inf
        nearest = means.argmin(1)
        leaves = (nearest[nearest] == own) & (nearest < own) & (means[own, nearest] <= limit)
        if not leaves.any():
            return labels
        for values in (sums, sums.T, sizes):
            values[nearest[leaves]] += values[leaves]
        labels = (np.cumsum(~leaves) - 1)[np.where(leaves, nearest, own)][labels]
        sums, sizes = sums[~leaves][:, ~leaves], sizes[~leaves]


def _first_groups(sums: np.ndarray) -> np.ndarray:
    """``(group, print)`` of ones, by average linkage. A print's scale is its agreement with its three best matches."""
    agreement = sums[0] / (sums[1] + DOUBT)
    scale = np.sort(agreement)[:, -3:].mean(1)
    clear = np.flatnonzero(scale > max(CLEAR * np.quantile(scale, 0.9), 1e-3))
    if len(clear) < 2:
        return np.zeros((0, len(scale)))
    alike = agreement[np.ix_(clear, clear)] / np.sqrt(np.outer(scale[clear], scale[clear]))
    alike[np.abs(clear[:, None] - clear) <= NEIGHBOURS] = ALIKE
    labels = average_linkage((1 - alike).clip(0), 1 - ALIKE)
    members = np.zeros((labels.max() + 1, len(scale)))
    members[labels, clear] = 1
    return members[(members.sum(1) >= 3) & ((members @ sums[1] * members).sum(1) > 0)]


def _merging(sums: np.ndarray) -> np.ndarray:
    """``(new group, group)`` of ones: the most correlated two are merged, again and again, down to ``SAME``."""
    members = np.eye(sums.shape[1])
    while len(members) > 1 and (alike := _correlations(members @ sums @ members.T)).max() >= SAME:
        first, second = np.unravel_index(alike.argmax(), alike.shape)
        members[first] += members[second]
        members = np.delete(members, second, 0)
    return members


def non_negative_fit(products: Tensor, targets: Tensor) -> Tensor:
    """``argmin a^T products a - 2 targets^T a`` over ``a >= 0``, ``(..., K)``, one coordinate at a time."""
    fit = torch.zeros_like(targets)
    for k in [*range(fit.shape[-1])] * SWEEPS:
        fit[..., k] = (fit[..., k] + (targets[..., k] - (products[..., k] * fit).sum(-1)) / products[..., k, k]).relu()
    return fit


class Groups:
    """The sums of each group's prints, to which more can be added."""

    def __init__(self) -> None:
        self.totals: list[Tensor] = []  # patterns, weights and belief
        self.sums = np.zeros((2, 0, 0))

    def __len__(self) -> int:
        return self.sums.shape[1]

    @property
    def support(self) -> Tensor:
        return self.totals[1].sum(1)

    @property
    def belief(self) -> Tensor:
        """How surely each group is speech."""
        return self.totals[2] / self.support

    def add(self, prints: Prints) -> None:
        members = _first_groups(sums := _pair_sums(prints))
        new = _combined(members, [prints.patterns, prints.weights, prints.belief])
        old = self.totals or [part[:0] for part in new]
        across = torch.stack([old[k].flatten(1) @ new[k].flatten(1).T for k in range(2)]).cpu().numpy()
        self.sums = np.block([[self.sums, across], [across.swapaxes(1, 2), members @ sums @ members.T]])
        self.totals = [torch.cat(pair) for pair in zip(old, new, strict=True)]
        self._regroup(_merging(self.sums))
        self.keep(self.support.argsort(descending=True, stable=True)[:MOST_GROUPS])

    def keep(self, groups: Tensor) -> None:
        self._regroup(np.eye(len(self))[groups.cpu().numpy()])

    def _regroup(self, members: np.ndarray) -> None:
        self.sums, self.totals = members @ self.sums @ members.T, _combined(members, self.totals)

    def shares(self, prints: Prints) -> Tensor:
        """``(group, print)``: how much of each print's weight each group's pattern explains."""
        patterns, weights = self.totals[:2]
        means = patterns / (weights + 0.1 * weights.mean(1, keepdim=True))[:, None]
        products = torch.einsum("jdf,kdf->fjk", means, means).flatten(1)
        products = (prints.weights @ products).view(-1, len(self), len(self)) + 1e-3 * torch.eye(len(self)).to(means)
        targets = prints.patterns.flatten(1) @ means.flatten(1).T
        return non_negative_fit(products.cpu(), targets.cpu()).T


def _combined(members: np.ndarray, parts: list[Tensor]) -> list[Tensor]:
    return [torch.tensordot(torch.from_numpy(members).to(part), part, 1) for part in parts]
