"""From evidence over time to turns."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from torchbss.core import turns

PAUSE = 1.0  # seconds that a turn may hold
SURE, LIKELY, LEAST_SHARE, LEAST_TURN = 20.0, 4.0, 0.1, 150.0  # a talker's points of speech in a print, and in a turn
LEAD_PRINTS, LEADING, LED = (
    7,
    0.35,
    0.25,
)  # to lead is to hold this share of so many prints; a talker does for this much
ALONE, ALONE_PRINTS = 0.65, 12  # or holds this share for so long, as one does who says a sentence in hours
LEAD = 0.08  # seconds by which a turn begins before its first clear sound
LEVEL_STEP = 0.05  # seconds
LOUD, AUDIBLE, LEAKED = 0.1, 3e-3, 0.02  # of a source's loud moments' power; and the last of all sources' at the time


def _of(values: np.ndarray, run: turns.Turn) -> np.ndarray:
    return values[run.talker, int(run.start) : int(run.end)]


def _runs(likely: np.ndarray, sure: np.ndarray, step: float) -> turns.Turns:
    """In steps: where a talker is likely and once is sure, with the pauses between."""
    return turns.joined((run for run in turns.of_table(likely) if _of(sure, run).any()), PAUSE / step)


def _take_the_floor(shares: Tensor, weights: Tensor) -> Tensor:
    """Which groups are talkers. Clicks under speech also form a group, but one that never leads for long."""
    points = shares * weights
    nearby, anyone = (avg_pool1d(values, LEAD_PRINTS, 1, LEAD_PRINTS // 2) for values in (points, weights[None]))
    leads = (nearby >= nearby.amax(0)) & (nearby > SURE) & (nearby > LEADING * anyone)
    is_once_alone = ((nearby > 3 * SURE) & (nearby > ALONE * anyone)).sum(1) >= ALONE_PRINTS
    return is_once_alone | ((points * leads).sum(1) > LED * points.sum(1))


def turns_by_shares(shares: Tensor, weights: Tensor, step: float, seconds: float) -> turns.Turns:
    """From each talker's shares ``(talker, print)`` of the points of speech ``(print,)``, ``step`` seconds apart."""
    points = shares * weights * _take_the_floor(shares, weights)[:, None]
    nearby = avg_pool1d(torch.cat([points, weights[None]]), 3, 1, 1).numpy()
    runs = _runs(nearby[:-1] > np.maximum(LEAST_SHARE * nearby[-1], LIKELY), nearby > SURE, step)
    kept = (run for run in runs if _of(points.numpy(), run).sum() > LEAST_TURN)
    return turns.within(
        turns.joined((k, round(start * step - LEAD, 3), round(end * step, 3)) for k, start, end in kept), 0, seconds
    )


def turns_by_level(sources: Tensor, sample_rate: float) -> turns.Turns:
    """Where each of ``(source, sample)`` is near its own loudest, and is more than what leaks from the others."""
    size = max(round(LEVEL_STEP * sample_rate), 1)
    power = avg_pool1d(sources.detach().double().square(), size, ceil_mode=True).cpu().numpy()
    loudest = np.quantile(power, 0.98, axis=1, keepdims=True)
    own = power > LEAKED * power.sum(0)
    sure = (power > LOUD * np.maximum(loudest, LEAKED * loudest.max())) & (power > 5 * LEAKED * power.sum(0))
    runs, step = _runs(own & (power > AUDIBLE * loudest), sure, size / sample_rate), size / sample_rate
    found = turns.joined((k, round(start * step, 3), round(end * step, 3)) for k, start, end in runs)
    return turns.within(found, 0, sources.shape[1] / sample_rate)
