"""Who talks when: turns, and the same as a table over time."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbss.core.channels import MAX_SOURCES

ROUGH_EDGE = 0.5  # seconds by which a given turn may stick out of the recording


class Turn(NamedTuple):
    talker: Any
    start: float  # seconds
    end: float


Turns = tuple[Turn, ...]


def joined(turns: Iterable[tuple[Any, float, float]], gap: float = 0) -> Turns:
    """In order of time, with each talker's turns made one where they are at most ``gap`` apart.

    >>> joined([(0, 3, 4), (1, 2, 5), (0, 1, 2.5)], gap=0.5)
    (Turn(talker=0, start=1, end=4), Turn(talker=1, start=2, end=5))
    """
    result: list[Turn] = []
    for talker, start, end in sorted(turns):
        if result and result[-1].talker == talker and start <= result[-1].end + gap:
            result[-1] = result[-1]._replace(end=max(end, result[-1].end))
        else:
            result.append(Turn(talker, start, end))
    return tuple(sorted(result, key=lambda turn: turn.start))


def numbered(given: Iterable[Any]) -> tuple[list[Any], Turns]:
    """The sorted talkers of a user's turns, and the turns with each talker's place among them."""
    turns = []
    for turn in given:
        times = tuple(turn[1:]) if isinstance(turn, tuple | list | np.ndarray) else ()
        if len(times) != 2 or not all(isinstance(time, Real) and math.isfinite(time) for time in times):
            raise ValueError(f"a turn must be (talker, start, end), in seconds, not {turn!r}")
        if times[1] < times[0] or times[0] < -ROUGH_EDGE:
            raise ValueError(
                f"the turn {turn!r} {'ends before it starts' if times[1] < times[0] else 'starts before 0'}"
            )
        turns.append(Turn(turn[0], max(float(times[0]), 0), max(float(times[1]), 0)))
    try:
        talkers = sorted({turn.talker for turn in turns})
    except TypeError:
        raise ValueError("the talkers of the turns must be all names or all numbers") from None
    if not 1 <= len(talkers) <= MAX_SOURCES:
        raise ValueError(f"the turns must name 1 to {MAX_SOURCES} talkers, not {len(talkers)}")
    return talkers, joined((talkers.index(talker), start, end) for talker, start, end in turns)


def within(turns: Turns, start: float, end: float) -> Turns:
    """The parts of the turns in that stretch, timed from its start."""
    inside = (turn for turn in turns if turn.start < end and turn.end > start)
    return tuple(Turn(turn.talker, max(turn.start, start) - start, min(turn.end, end) - start) for turn in inside)


def widened(turns: Turns, before: float, after: float) -> Turns:
    return joined((talker, start - before, end + after) for talker, start, end in turns)


def speaking_times(turns: Iterable[tuple[int, float, float]], count: int) -> list[float]:
    times = [0.0] * count
    for talker, start, end in turns:
        times[talker] += end - start
    return times


def as_table(turns: Turns, count: int, times: Tensor, fade: float) -> Tensor:
    """``(talker, time)``: one in a turn, falling to zero over ``fade`` seconds outside it. ``times`` rise."""
    table = times.new_zeros(count, len(times))
    for talker, start, end in turns:
        own = slice(*torch.searchsorted(times, times.new_tensor([start - fade, end + fade])).tolist())
        inside = (1 + torch.minimum(times[own] - start, end - times[own]) / fade).clamp(0, 1)
        table[talker, own] = table[talker, own].maximum(inside)
    return table


def of_table(table: np.ndarray) -> Turns:
    """The runs in booleans ``(talker, step)``, in steps."""
    talkers, edges = (part.tolist() for part in np.diff(np.pad(table, ((0, 0), (1, 1)))).nonzero())
    return joined(zip(talkers[::2], edges[::2], edges[1::2], strict=True))
