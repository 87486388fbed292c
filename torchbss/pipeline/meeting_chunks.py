"""Where to cut a meeting, so that each chunk has few talkers and enough of each to learn their places from."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch

from torchbss.core import turns
from torchbss.core.turns import Turn, Turns
from torchbss.pipeline.turn_stages import AFTER, BEFORE

STEP, OVERLAP, SHORTEST, LONGEST = 0.25, 0.5, 2.0, 20.0  # seconds
GAP = 0.25  # seconds of silence between spans, so that a turn in one does not reach back into another
ENOUGH, ENOUGH_AMONG_MANY, LEAST_EXCERPT = 5.0, 3.0, 1.0  # seconds of a talker alone; the second on MANY microphones
MANY = 6


@dataclass(frozen=True)
class Chunk:
    spans: list[tuple[int, int]]  # samples: its own, and then those that are only learned from
    talkers: list[int]
    activity: Turns  # in the joined spans, by each talker's place among these


def plan_chunks(given: Turns, length: int, rate: float, longest: float, n_channels: int) -> Iterator[Chunk]:
    """Chunks of ``length`` samples in all. Each begins with the last ``OVERLAP`` of the one before."""
    heard = turns.widened(given, BEFORE, AFTER)
    alone = _alone(heard)
    most_talkers = max(n_channels - 1, 2)  # a demixing matrix needs a microphone for each, and gains from one to spare
    enough = ENOUGH if n_channels < MANY else ENOUGH_AMONG_MANY
    cuts = [round(cut * rate) for cut in _cuts(heard, length / rate, min(longest, LONGEST), most_talkers)]
    for start, stop in zip([0, *cuts], [*(cut + round(OVERLAP * rate) for cut in cuts), length], strict=True):
        talkers = sorted({turn.talker for turn in turns.within(heard, start / rate, stop / rate)})
        excerpts = _more_of(talkers, alone, start / rate, stop / rate, enough)
        spans = [(start, stop), *((round(first * rate), min(round(last * rate), length)) for first, last in excerpts)]
        activity, held = [], 0.0
        for first, last in spans:
            shift, seconds = held - first / rate, (last - first) / rate
            # A turn that only echoes into the span becomes a moment at its edge.
            for k, begin, end in given:
                if k in talkers and begin - BEFORE < last / rate and end + AFTER > first / rate:
                    times = (min(max(time + shift, held), held + seconds) for time in (begin, end))
                    activity.append(Turn(talkers.index(k), *times))
            held += seconds + GAP
        yield Chunk(spans, talkers, turns.joined(activity))


def _cuts(heard: Turns, seconds: float, longest: float, most_talkers: int) -> Iterator[float]:
    """Each as late as the limits allow, or in the quietest moment not long before."""
    count = 1 + max((turn.talker for turn in heard), default=0)
    table = turns.as_table(heard, count, torch.arange(0, seconds, STEP, dtype=torch.float64) + STEP / 2, STEP / 2) > 0
    overlap, shortest, most = (round(time / STEP) for time in (OVERLAP, SHORTEST, longest))
    start = 0
    while True:
        so_far = table[:, start : start + 5 * most // 4].cummax(1).values.sum(0)
        reach = int((so_far <= max(most_talkers, int(so_far[: shortest + overlap].max()))).sum())
        if start + reach + shortest // 2 >= table.shape[1]:
            return
        last = min(reach, most) - overlap
        first = max(last // 2, shortest)
        talking = table[:, start + first : start + last + overlap].unfold(1, overlap, 1).any(-1).sum(0).clamp_min(1)
        start += last - int(talking.flip(0).argmin())
        yield start * STEP


def _alone(heard: Turns) -> Turns:
    """The stretches in which one talks, and nobody else is heard."""
    edges = sorted((time, step, turn.talker) for turn in heard for time, step in ((turn.start, 1), (turn.end, -1)))
    talking: set[int] = set()
    alone = []
    for (start, step, talker), (end, _, _) in pairwise(edges):
        talking = talking | {talker} if step > 0 else talking - {talker}
        if len(talking) == 1:
            alone.append(Turn(min(talking), max(start, 0), end))
    return tuple(alone)


def _more_of(
    talkers: list[int], alone: Turns, start: float, end: float, enough: float
) -> Iterator[tuple[float, float]]:
    """For each who is too little alone in that stretch, their nearest speech outside it. Talkers may change seats."""
    inside = turns.speaking_times(turns.within(alone, start, end), 1 + max((turn.talker for turn in alone), default=0))
    missing = {k: enough - sum(inside[k : k + 1]) for k in talkers}
    earlier = [(start - min(last, start), k, first, min(last, start)) for k, first, last in alone]
    later = [(max(first, end) - end, k, max(first, end), last) for k, first, last in alone]
    for _, talker, first, last in sorted(earlier + later):
        if (taken := min(last - first, missing.get(talker, 0))) > LEAST_EXCERPT:
            missing[talker] -= taken
            yield (last - taken, last) if last <= start else (first, first + taken)
