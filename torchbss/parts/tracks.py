"""Chooses among proposed steering vectors: one for each still talker, or one a block for each who walks.

Talkers are chosen to *cover* the frames: to maximise ``sum_t max_n values[place_n(t), t]``, less a price on walking.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels import ops

LONGEST_STEP = 0.7  # radians a block
PRICE = 0.7  # of a radian, in mean blocks
MARGIN = 1.05  # by which walkers must beat still talkers


def best_tracks(values: Tensor, angles: Tensor, block: int, count: int, nearness: Tensor | None) -> tuple[Tensor, ...]:
    """Each talker's best proposal ``(B, N)``, their tracks ``(B, N, block)``, and whether any moves, ``(B,)``.

    ``values`` is ``(B, proposal, T)``, and ``angles`` between proposals are ``(B, proposal, proposal)``. ``nearness``,
    ``(B, K, proposal)``, weights the proposals of the first K talkers.
    """
    values = pad(values, (0, -values.shape[-1] % block)).unflatten(-1, (-1, block))
    best = values.amax(1).sum(-1)
    unit = PRICE * best.sum(-1) / (best > 0).sum(-1).clamp(min=1)
    costs = torch.where(angles < LONGEST_STEP, angles * unit[:, None, None], torch.inf)
    still, walks = (_cover(values, count, nearness, own) for own in (None, costs))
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


def _cover(values: Tensor, count: int, nearness: Tensor | None, costs: Tensor | None) -> Tensor:
    """Greedily, and then each talker once again, given the others."""
    tracks = torch.full((len(values), count, values.shape[2]), -1, device=values.device)
    for talker in [*range(count)] * min(count, 2):
        weights = None if nearness is None or talker >= nearness.shape[1] else nearness[:, talker]
        tracks = ops.best_path(values, tracks, weights, costs, talker)
    return tracks
