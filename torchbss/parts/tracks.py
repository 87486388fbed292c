"""Chooses among proposed steering vectors: one for each still talker, or one a block for each who walks.

Talkers are chosen to *cover* the frames: to maximise ``sum_t max_n values[place_n(t), t]``, less a price on walking.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

LONGEST_STEP = 0.7  # radians a block
PRICE = 0.7  # of a radian, in mean blocks
MARGIN = 1.05  # by which walkers must beat still talkers
SMALL = 1e-12


def best_tracks(values: Tensor, angles: Tensor, block: int, count: int, nearness: Tensor | None) -> tuple[Tensor, ...]:
    """Each talker's best proposal ``(B, N)``, their tracks ``(B, N, block)``, and whether any moves, ``(B,)``.

    ``values`` is ``(B, proposal, T)``, and ``angles`` between proposals are ``(B, proposal, proposal)``. ``nearness``,
    ``(B, K, proposal)``, weights the proposals of the first K talkers.
    """
    values = pad(values, (0, -values.shape[-1] % block)).unflatten(-1, (-1, block))
    best = values.amax(1).sum(-1)
    unit = PRICE * best.sum(-1) / (best > 0).sum(-1).clamp(min=1)
    costs = torch.where(angles < LONGEST_STEP, angles * unit[:, None, None], torch.inf)
    still = _cover(values, count, nearness, lambda gains: gains.sum(-1).argmax(-1, keepdim=True).expand_as(gains[:, 0]))
    walks = _cover(values, count, nearness, lambda gains: _viterbi(gains, costs))
    steps = costs.flatten(1).gather(1, (walks[..., :-1] * costs.shape[1] + walks[..., 1:]).flatten(1))
    moving = _covered(values, walks).sum((1, 2, 3)) - steps.sum(1) > MARGIN * _covered(values, still).sum((1, 2, 3))
    moving &= steps.sum(1) > 0
    tracks = torch.where(moving[:, None, None], walks, still)
    return (
        tracks.gather(-1, values.sum(-1).gather(1, tracks).argmax(-1, keepdim=True))[..., 0],
        tracks,
        moving.to(values),
    )


def _covered(values: Tensor, tracks: Tensor) -> Tensor:
    return values.take_along_dim(tracks[..., None], 1).amax(1, keepdim=True)


def _cover(values: Tensor, count: int, nearness: Tensor | None, choose: Callable[[Tensor], Tensor]) -> Tensor:
    """Greedily, and then each talker once again, given the others."""
    tracks: dict[int, Tensor] = {}
    for talker in [*range(count)] * min(count, 2):
        tracks.pop(talker, None)
        left = (values - _covered(values, torch.stack([*tracks.values()], 1))).relu() if tracks else values
        gains = left.sum(-1) + SMALL
        tracks[talker] = choose(
            gains if nearness is None or talker >= nearness.shape[1] else gains * nearness[:, talker, :, None]
        )
    return torch.stack([tracks[talker] for talker in range(count)], 1)


def _viterbi(gains: Tensor, costs: Tensor) -> Tensor:
    """The path ``(B, block)`` with the most ``gains``, ``(B, proposal, block)``, less the ``costs`` of its steps."""
    totals, origins = gains[..., 0], []
    for gain in gains.unbind(-1)[1:]:
        totals, origin = (totals[:, None] - costs).max(-1)
        totals = totals + gain
        origins.append(origin)
    path = [totals.argmax(-1, keepdim=True)]
    for origin in reversed(origins):
        path.append(origin.gather(-1, path[-1]))
    return torch.cat(path[::-1], -1)
