"""Specifies the search for one talker's best path through proposed places, a block of frames at a time."""

import torch
from torch import Tensor

LEAST_GAIN = 1e-12  # so that weights still choose where nothing is left to explain


def best_path(values: Tensor, tracks: Tensor, weights: Tensor | None, costs: Tensor | None, talker: int) -> Tensor:
    """``tracks``, ``(B, N, block)``, with that talker's replaced by the path that gains most (Viterbi, 1967).

        gain(p, block) = weights_p sum_t max(values_pt - max over the other talkers of values_(place, t), 0)

    ``values``, ``(B, place, block, frame)``, are not negative, and a track of -1 is no talker's yet. A step from place
    q to p loses ``costs[:, p, q]``. Without costs, the path keeps one place. Ties go to the first place.
    """
    is_other = (tracks >= 0) & (torch.arange(tracks.shape[1], device=tracks.device) != talker)[:, None]
    covered = (values.take_along_dim(tracks.clamp(min=0)[..., None], 1) * is_other[..., None]).amax(1, keepdim=True)
    gains = ((values - covered).relu().sum(-1) + LEAST_GAIN) * (1 if weights is None else weights[..., None])
    path = gains.sum(-1).argmax(-1, keepdim=True).expand_as(gains[:, 0]) if costs is None else _viterbi(gains, costs)
    return tracks.select_scatter(path, 1, talker)


def _viterbi(gains: Tensor, costs: Tensor) -> Tensor:
    totals, origins = gains[..., 0], []
    for gain in gains.unbind(-1)[1:]:
        totals, origin = (totals[:, None] - costs).max(-1)
        totals = totals + gain
        origins.append(origin)
    path = [totals.argmax(-1, keepdim=True)]
    for origin in reversed(origins):
        path.append(origin.gather(-1, path[-1]))
    return torch.cat(path[::-1], -1)
