"""What talkers do in a scene: take turns, and walk."""

import math
from dataclasses import dataclass

import numpy as np

from torchbss.core.options import whole_number
from torchbss.experiments.ranges import Range, bounds, draw

Turn = tuple[int, float, float]  # talker, start and end in seconds
SHORTEST_TURN = 0.25  # seconds
FADE_SECONDS = 0.01
STEP_DEGREES = 2.5  # between the places at which a walker's responses are simulated


@dataclass
class Turns:
    """Talkers take turns in a random order, and each has at least one. If `seconds` is None, all talk throughout."""

    seconds: Range = None  # of a turn
    gap: Range = (-1, 0.5)  # seconds from one turn's end to the next one's start; below zero they overlap

    def __post_init__(self) -> None:
        if self.seconds is not None:
            bounds("turns.seconds", self.seconds, SHORTEST_TURN)
        bounds("turns.gap", self.gap)

    def draw(self, rng: np.random.Generator, n_talkers: int, duration: float) -> list[Turn]:
        if self.seconds is None:
            return [(talker, 0.0, float(duration)) for talker in range(n_talkers)]
        turns: list[Turn] = []
        waiting, free, start = rng.permutation(n_talkers).tolist(), [0.0] * n_talkers, 0.0
        while True:
            others = [talker for talker in range(n_talkers) if not turns or talker != turns[-1][0]] or [0]
            talker = waiting.pop() if waiting else int(rng.choice(others))
            start = max(start, free[talker])
            if len(turns) >= n_talkers and duration - start < SHORTEST_TURN:
                return turns
            share = (duration - start) / (len(waiting) + 1)  # leaves as much to each who has not yet spoken
            length, gap = min(draw(rng, self.seconds), share), draw(rng, self.gap)
            free[talker] = start + length
            turns.append((talker, start, free[talker]))
            start += min(max(length + gap, 0), share)

    def spoken(self, speech: np.ndarray, turns: list[Turn], sample_rate: int) -> np.ndarray:
        """Speech (talker, sample) dealt out over the turns: a talker goes on from where the last turn stopped."""
        if self.seconds is None:
            return speech
        dealt, said = np.zeros_like(speech), [0] * len(speech)
        for talker, start, end in turns:
            turn = dealt[talker, round(start * sample_rate) : round(end * sample_rate)]
            edge = np.minimum(np.arange(len(turn)), np.arange(len(turn))[::-1])
            turn[:] = speech[talker, said[talker] :][: len(turn)] * np.minimum(edge / (FADE_SECONDS * sample_rate), 1)
            said[talker] += len(turn)
        return dealt


@dataclass
class Movement:
    """The first talkers walk round the array at a steady pace, and pass their azimuths half way through the scene."""

    degrees: Range = 0  # of each walk, in either direction
    n_talkers: int = 1  # who walk

    def __post_init__(self) -> None:
        bounds("movement.degrees", self.degrees, 0)
        whole_number("movement.n_talkers", self.n_talkers, 1)

    @property
    def n_walkers(self) -> int:
        return self.n_talkers if np.max(self.degrees) else 0

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Degrees (walker, place) from each walker's azimuth, at equal intervals of time."""
        arcs = draw(rng, self.degrees, self.n_walkers) * rng.choice([-1, 1], self.n_walkers)
        return np.outer(arcs, np.linspace(-0.5, 0.5, math.ceil(np.max(self.degrees) / STEP_DEGREES) + 1))
