"""Chooses among proposed steering vectors: one for each still talker, or one a block for each who walks.

Talkers are chosen to *cover* the frames: to maximise ``sum_t max_n values[place_n(t), t]``, less a price on walking.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels import ops
from torchbss.kernels.fused import arange, fused

LONGEST_STEP = 0.7  # radians a block
PRICE = 0.7  # of a radian, in mean blocks
MARGIN = 1.05  # by which walkers must beat still talkers


def best_tracks(values: Tensor, angles: Tensor, block: int, count: int, nearness: Tensor | None) -> tuple[Tensor, ...]:
    """Each talker's best proposal ``(B, N)``, their tracks ``(B, N, block)``, and whether any moves, ``(B,)``.

    ``values`` is ``(B, proposal, T)``, and ``angles`` between proposals are ``(B, proposal, proposal)``. ``nearness``,
    ``(B, K, proposal)``, weights the proposals of the first K talkers.
    """
    values, costs = _in_blocks(values, angles, block)
    return _likelier(values, costs, *(_cover(values, count, nearness, own) for own in (None, costs)))


@fused
def _in_blocks(values: Tensor, angles: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """The values as ``(B, proposal, block, frame)``, and what each step costs."""
    values = pad(values, (0, -values.shape[-1] % block)).unflatten(-1, (-1, block)).contiguous()
    best = values.amax(1).sum(-1)
    unit = PRICE * best.sum(-1) / (best > 0).sum(-1).clamp(min=1)
    return values, torch.where(angles < LONGEST_STEP, angles * unit[:, None, None], torch.inf)


@fused
def _likelier(values: Tensor, costs: Tensor, still: Tensor, walks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    before = walks.take_along_dim((arange(walks.shape[2], walks) - 1).clamp(min=0)[None, None], 2)
    price = costs.flatten(1)[:, None].take_along_dim(before * costs.shape[1] + walks, 2).sum((1, 2))
    moving = (_covered(values, walks) - price > MARGIN * _covered(values, still)) & (price > 0)
    tracks = torch.where(moving[:, None, None], walks, still)
    best = values.sum(-1).take_along_dim(tracks, 1).argmax(-1, keepdim=True)
    return tracks.take_along_dim(best, -1)[..., 0], tracks, moving.to(values)


def _covered(values: Tensor, tracks: Tensor) -> Tensor:
    return values.take_along_dim(tracks[..., None], 1).amax(1).sum((1, 2))


def _cover(values: Tensor, count: int, nearness: Tensor | None, costs: Tensor | None) -> Tensor:
    """Greedily, and then each talker once again, given the others."""
    tracks = torch.full((len(values), count, values.shape[2]), -1, device=values.device)
    for talker in [*range(count)] * min(count, 2):
        weights = None if nearness is None or talker >= nearness.shape[1] else nearness[:, talker]
        tracks = ops.best_path(values, tracks, weights, costs, talker)
    return tracks
