""":func:`torchbss.kernels.paths.best_path` as a Numba kernel. Its problems are small, so one thread takes them all."""

from typing import Any

import numpy as np
from torch import Tensor

from torchbss.kernels.cpu.compiler import absent, launch
from torchbss.kernels.cpu.lanes import if_negative, real_zero, width
from torchbss.kernels.cpu.memory import load, total
from torchbss.kernels.paths import LEAST_GAIN


def _best_path(team: Any, values: Any, tracks: Any, weights: Any, costs: Any, talker: int, scratch: tuple) -> None:
    (totals, origins), (_, places, blocks, frames), none = scratch, values.shape, real_zero(values)
    for b in range(len(values)):
        for k in range(blocks):
            for p in range(places):
                gain = none
                for t in range(0, frames, width(values)):
                    left = own = load(values, (b, p, k, t))
                    for n in range(tracks.shape[1]):
                        if n != talker and tracks[b, n, k] >= 0:
                            beyond = own - load(values, (b, tracks[b, n, k], k, t))
                            left = if_negative(beyond - left, beyond, left)
                    gain += if_negative(left, none, left)
                best, origin = totals[k, p], p
                if k and len(costs):
                    best, origin = totals[k, 0] - costs[b, p, 0], 0
                    for q in range(1, places):
                        if totals[k, q] - costs[b, p, q] > best:
                            best, origin = totals[k, q] - costs[b, p, q], q
                totals[k + 1, p] = best + (total(gain) + LEAST_GAIN) * (weights[b, p] if len(weights) else 1.0)
                origins[k, p] = origin
        place = 0
        for p in range(places):
            if totals[blocks, p] > totals[blocks, place]:
                place = p
        for k in range(blocks - 1, -1, -1):
            tracks[b, talker, k], place = place, origins[k, place]


def best_path(values: Tensor, tracks: Tensor, weights: Tensor | None, costs: Tensor | None, talker: int) -> Tensor:
    (_, places, blocks, _), tracks = values.shape, tracks.new_empty(tracks.shape).copy_(tracks)
    scratch = values.new_zeros(blocks + 1, places).numpy(), np.empty((blocks, places), np.int64)
    given = (absent(values.dtype, axes) if part is None else part for part, axes in ((weights, 2), (costs, 3)))
    launch(_best_path, 0, values, tracks, *given, talker, scratch)
    return tracks
