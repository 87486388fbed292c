"""Turns a diagnosis into clean inputs for a recipe, and the recipe's outputs for them into one result.

A run has a set of channels, and is muted wherever one of them is absent. Each moment is taken from the best run for
it. What no run holds, the reference channel fills, shared out by the outputs' power nearby.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from torchbss import stft
from torchbss.kernels import ops
from torchbss.kernels.rules import abs2
from torchbss.parts.faults import Diagnosis, widened
from torchbss.parts.images import transfer_functions
from torchbss.pipeline.state import Filter

MOST_RUNS = 3
FADE_TICKS, SETTLING_TICKS = 2, 100  # on each side; the second is how far from a muted stretch outputs are whole
ENOUGH_TICKS, WORTH_TICKS = 1500, 60  # to fit on; to be worth a run
MOSTLY = 0.8  # the share of a recording from which a run counts as all of it
SHARE_SECONDS, SHARE_FRAMES = 0.064, 8
PATH_SECONDS, PATH_FRAMES = 1.024, 4  # the longest frame for a path between microphones, and how many it needs


@dataclass(frozen=True)
class Run:
    channels: Tensor  # (channel,) booleans
    support: Tensor  # (tick,) booleans: where all of them are present
    merit: Tensor  # (tick,)


class Lack(NamedTuple):
    """What a run lacks, as the fields of a context."""

    n_idle: int = 0
    n_unmuted: int | None = None


def _smooth(values: Tensor, by: int) -> Tensor:
    flat = pad(values.reshape(-1, 1, values.shape[-1]), (by, by), "replicate")
    return avg_pool1d(flat, 2 * by + 1, 1).view(values.shape)


def _runs(present: Tensor) -> list[Run]:
    """Those that raise the merit most: more channels, ample audio, and few muted stretches."""
    patterns, counts = present.T.unique(dim=0, return_counts=True)
    common = present.all(-1)[None], (present.float().mean(-1) > 0.5)[None]
    candidates = []
    for channels in torch.cat([patterns[counts.argsort(descending=True)[:16]], *common]):
        support = present[channels].all(0)
        amount = min(float(support.sum()) / min(ENOUGH_TICKS, len(support) / 2), 1)
        merit = 10 * amount + channels.sum().sqrt() - (widened(~support, SETTLING_TICKS) & support).float().mean()
        merit = merit - widened(~support, 4 * FADE_TICKS).float()
        candidates.append(
            Run(channels, support, merit * support * (channels.sum() > 1) + 1e-3 * support * channels.any())
        )
    runs: list[Run] = []
    best = torch.zeros(present.shape[1])
    while len(runs) < MOST_RUNS:
        run = max(candidates, key=lambda run: float((run.merit - best).relu().sum()))
        if runs and (run.merit > best + 0.01).sum() < WORTH_TICKS:
            break
        runs.append(run)
        best = best.maximum(run.merit)
    return runs


class Repair:
    """Of one recording ``x``, ``(channel, sample)``. All that it does to a signal is linear."""

    def __init__(self, diagnosis: Diagnosis, x: Tensor) -> None:
        self.diagnosis, self.x, self.runs = diagnosis, x, _runs(diagnosis.present)

    @property
    def lacks(self) -> list[Lack]:
        """Of each run. Lengths go in half octaves, so that the items of a batch share few plans."""
        own, found = self.diagnosis, []
        for run in self.runs:
            idle = {*own.idle, *(~run.channels).nonzero()[:, 0].tolist()}
            samples = max(int(run.support.sum()), 1) * own.tick
            rounded = round(2 ** (round(2 * math.log2(samples)) / 2))
            found.append(Lack(len(idle), rounded if samples < MOSTLY * own.length else None))
        return found

    def cut(self, padded: Tensor) -> Tensor:
        return padded[..., : self.x.shape[-1]]

    def _samples(self, ticks: Tensor) -> Tensor:
        """A smooth gain for each sample from one for each tick."""
        tick = self.diagnosis.tick
        steps = _smooth(ticks.to(self.x), FADE_TICKS).repeat_interleave(tick, -1)
        return _smooth(steps, tick // 2)[..., : self.x.shape[-1]]

    def _within(self, mask: Tensor) -> Tensor:
        return self._samples(~widened(~mask, FADE_TICKS + 1))

    @cached_property
    def _presence(self) -> Tensor:
        return self._within(self.diagnosis.present)

    @cached_property
    def _gates(self) -> list[Tensor]:
        return [self._within(run.support) * self._samples(self.diagnosis.gate) for run in self.runs]

    def _corrected(self, x: Tensor) -> Tensor:
        weights = self._presence * self._samples(self.diagnosis.gate)
        x = x - (x * weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True).clamp_min(1)
        for correction in self.diagnosis.corrections:
            x = correction(x)
        return x

    def mixture(self, run: int, x: Tensor) -> Tensor:
        return self._corrected(x) * self._gates[run] * self.runs[run].channels[:, None].to(x)

    def _as_heard(self, parts: Tensor, weights: Tensor) -> Filter:
        """A filter for each of ``parts`` under which they sum to the reference channel, where ``weights`` is one."""
        reference, rate = self.diagnosis.reference, self.diagnosis.sample_rate
        weights = weights * self._presence[reference]
        n_fft = stft.frame_size(min(max(float(weights.sum()) / rate / PATH_FRAMES, SHARE_SECONDS), PATH_SECONDS), rate)
        target = self._corrected(self.x)[reference, None] * weights * self._samples(self.diagnosis.gate)
        paths = transfer_functions(stft.stft(target, n_fft)[None], stft.stft(parts * weights, n_fft)[None])
        return lambda rows: stft.istft(stft.stft(rows, n_fft) * paths[0, :, 0].T[..., None], rows.shape[-1])

    @cached_property
    def reference(self) -> Filter:
        """From channels to the reference, ``(sample,)``. Where that is absent, the others predict it."""
        present, channel = self.diagnosis.present, self.diagnosis.reference
        missing, patches = ~present[channel], []
        for other in present[:, missing].sum(-1).argsort(descending=True, stable=True).tolist():
            if (covered := missing & present[other]).any():
                gate = self._samples(self.diagnosis.gate)
                path = self._as_heard(self._corrected(self.x)[other, None] * gate, self._presence[other])
                patches.append((other, path if (present[other] & present[channel]).sum() > WORTH_TICKS else None))
                missing = missing & ~covered

        def heard(x: Tensor) -> Tensor:
            x = self._corrected(x) * self._presence
            total, left = x[channel], 1 - self._presence[channel]
            for other, path in patches:
                total = total + left * (path(x[other, None])[0] if path else x[other])
                left = left * (1 - self._presence[other])
            return total

        return heard

    def patched_reference(self) -> Tensor:
        """The reference channel as it was recorded, but for its gaps."""
        channel = self.diagnosis.reference
        return self.x[channel].lerp(self.reference(self.x), 1 - self._within(~self.diagnosis.gaps[channel]))

    def join(self, outputs: list[Tensor]) -> Callable[[list[Tensor], Tensor], Tensor]:
        """From each run's ``outputs``, ``(source, sample)``: a function of such outputs and their recording."""
        best = torch.stack([run.merit for run in self.runs]).argmax(0)
        uses = self._samples(best == torch.arange(len(self.runs))[:, None])
        filters: list[Filter] = []
        known, held = torch.zeros_like(outputs[0]), torch.zeros_like(uses[0])
        for run, y, gate in zip(self.runs, outputs, self._gates, strict=True):
            shared = (run.support & self.diagnosis.present[self.diagnosis.reference]).sum()
            is_elsewhere = not run.channels[self.diagnosis.reference] and shared > WORTH_TICKS
            path = self._as_heard(y, self._within(run.support)) if is_elsewhere else torch.clone
            heard = path(y).detach()
            order = ops.assign((known @ heard.T)[None])[0] if filters else torch.arange(len(y), device=y.device)
            filters.append(lambda rows, path=path, order=order: path(rows)[order])  # type: ignore[misc]
            known, held = known + (1 - held) * heard[order], held.maximum(gate)

        def blended(rows: list[Tensor]) -> Tensor:
            return torch.stack([use * own(y) for use, own, y in zip(uses, filters, rows, strict=True)]).sum(0)

        left = (1 - (uses * torch.stack(self._gates)).sum(0)) * self._within(~self.diagnosis.impulses)
        if left.max() < 1e-3:
            return lambda rows, x: blended(rows)
        n_fft = stft.frame_size(SHARE_SECONDS, self.diagnosis.sample_rate)
        power = abs2(stft.stft(blended(outputs), n_fft))
        power = power + 0.03 * _smooth(power, SHARE_FRAMES) + 1e-5 * power.mean(-1, keepdim=True) + 1e-20
        shares = power / power.sum(0)
        return lambda rows, x: (
            blended(rows) + stft.istft(shares * stft.stft(left * self.reference(x), n_fft), len(left))
        )
