"""The stage that looks for what went wrong while recording, and runs the rest of a recipe round it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import pairwise, zip_longest

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss import chunks, geometry
from torchbss.parts.bridging import bridge
from torchbss.parts.changes import Correction
from torchbss.parts.faults import Diagnosis, Fault, in_words, of_spans
from torchbss.parts.symptoms import Symptoms
from torchbss.pipeline.recipe import Stage, Step
from torchbss.pipeline.repairs import Lack, Repair
from torchbss.pipeline.state import Context, Estimate

OVERLAP_SECONDS = 3  # on each side of a span, so that a change at its end has both sides
_alarm: ContextVar[Tensor | None] = ContextVar("alarm", default=None)


@contextmanager
def deferred(alarm: Tensor) -> Iterator[None]:
    """For a CUDA graph, which reads nothing: recordings pass as sound, and ``alarm`` turns True if one may not be."""
    token = _alarm.set(alarm.zero_())
    try:
        yield
    finally:
        _alarm.reset(token)


def can_be_read(x: Tensor) -> bool:
    """Whether the host may look at its values: not while a program is exported or a graph is recorded."""
    if torch.compiler.is_compiling() or x.is_meta or _alarm.get() is not None:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def diagnose(x: Tensor, context: Context) -> dict[int, Diagnosis]:
    """The items that have a fault, of ``(item, channel, sample)`` without DC and at a peak near one.

    If none is suspect, the device is read once.
    """
    if torch.compiler.is_compiling():  # an exported program cannot choose by what it finds
        return {}
    explained = None
    if context.array is not None:
        explained = geometry.spacings(context.array.positions.to(x.device).float()) / geometry.SPEED_OF_SOUND
    with torch.inference_mode():  # many small operators, whose bookkeeping would be much of the time
        symptoms = Symptoms.of(x, context.lengths, context.sample_rate, context.reference)
        suspects = symptoms.any(None if explained is None else explained[..., context.reference, :])
    if (alarm := _alarm.get()) is not None:
        alarm |= suspects.any()
    if not can_be_read(x):
        return {}
    found = {}
    for (item,) in suspects.cpu().nonzero().tolist():
        own = x[item, :, : None if context.lengths is None else int(context.lengths[item])].detach().cpu()
        if own.numel() and own.isfinite().all():
            on_host = None if explained is None else explained.expand(len(x), -1, -1)[item].cpu()
            found[item] = Diagnosis(own, context.sample_rate, context.reference, on_host)
    return {item: diagnosis for item, diagnosis in found.items() if diagnosis.faults}


def _spans(context: Context) -> list[tuple[int, int]]:
    shape = context.n_channels, context.n_samples, context.sample_rate
    count = -(-context.n_samples // chunks.chunk_length(*shape[::2])) if chunks.needs_chunks(*shape) else 1
    return list(pairwise(context.n_samples * k // count for k in range(count + 1)))


def _diagnose_span(x: Tensor, context: Context) -> tuple[Diagnosis | None, Tensor]:
    """Of ``(channel, sample)`` at any level, and its peak."""
    peak = x.detach().abs().max().clamp_min(torch.finfo(x.dtype).tiny)
    return diagnose((x - x.mean(-1, keepdim=True))[None] / peak, context.replace(lengths=None)).get(0), peak


def sound_reference(x: Tensor, context: Context) -> Tensor:
    """What the sources of ``(channel, sample)`` are parts of: a raw microphone, with its gaps filled."""
    parts = []
    for start, stop in _spans(context.replace(n_samples=x.shape[-1])):
        diagnosis, peak = _diagnose_span(span := x[:, start:stop], context)
        if diagnosis is None or not diagnosis.present.any():
            parts.append(span[context.reference])
        elif diagnosis.gaps[diagnosis.reference].any():
            parts.append(Repair(diagnosis, span / peak).patched_reference() * peak)
        else:
            parts.append(span[diagnosis.reference])
    return torch.cat(parts)


class Inspect(Stage):
    """Notes each fault of the recording, and runs the later stages on what is sound. It belongs first in a recipe.

    They see a recording without faults as it is. Otherwise they run up to three times, for different sets of channels.

    >>> import torchbss
    >>> layer = torchbss.Separator(16000, method="auxiva", n_iter=5)
    >>> layer.recipe.insert("inspect", Inspect(), after=None)
    >>> x = torch.randn(3, 32000, generator=torch.manual_seed(0))
    >>> x[2, 8000:16000] = 0
    >>> layer.solve(x).notes
    ['channel 2 is absent from 0.50 to 1.00 s']
    """

    takes_pieces = True

    def survey(self, read: chunks.Read, context: Context) -> tuple[chunks.Read, list[str]]:
        """Changes of gain and delay are undone here: a chunk is joined to excerpts from both sides of them."""
        margin, rate, length = round(OVERLAP_SECONDS * context.sample_rate), context.sample_rate, context.n_samples
        found: list[tuple[float, float, list[Fault]]] = []
        steps: list[Correction] = []
        for start, stop in _spans(context):
            first = max(start - margin, 0)
            diagnosis, _ = _diagnose_span(read(first, min(stop + margin, length))[0].detach(), context)
            faults = [fault.later(first / rate) for fault in diagnosis.faults] if diagnosis else []
            found.append((start / rate, stop / rate, faults))
            own = [replace(step.later(first), stop=length) for step in diagnosis.steps] if diagnosis else []
            steps += [new for new in own if all(abs(new.start - old.start) > rate / 2 for old in steps)]
        reach = margin // 4 + round(sum(abs(step.advance) for step in steps))

        def corrected(start: int, stop: int) -> Tensor:
            x = read(first := max(start - reach, 0), min(stop + reach, length))
            for step in steps:
                x = step.later(-first)(x)
            return x[..., start - first : stop - first]

        return corrected if steps else read, in_words(of_spans(found))

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        return self.around(lambda estimate, context: estimate, estimate, context)

    def around(self, rest: Step, estimate: Estimate, context: Context) -> Estimate:
        x = estimate.mixture
        diagnoses = {} if context.surveyed == () else diagnose(x, context)
        if diagnoses and context.surveyed is None:
            notes = [(item, line) for item, own in diagnoses.items() for line in in_words(own.faults)]
            estimate = estimate.replace(notes=(*estimate.notes, *notes))
        x = (estimate := _bridged(estimate, context, diagnoses)).mixture
        repairs = {item: Repair(own, x[item, :, : own.length]) for item, own in diagnoses.items() if own.needs_repair}
        lacks = [[Lack(len(diagnoses[item].idle) if item in diagnoses else 0)] for item in range(len(x))]
        if not repairs and all(own == lacks[0] for own in lacks):
            return rest(estimate, context.replace(**lacks[0][0]._asdict()))
        lacks = [repairs[item].lacks if item in repairs else own for item, own in enumerate(lacks)]
        return _repaired(rest, estimate, context, repairs, lacks)


def _with_items(batch: Tensor, items: dict[int, Tensor]) -> Tensor:
    rows = [
        pad(items[k], (0, row.shape[-1] - items[k].shape[-1])) if k in items else row for k, row in enumerate(batch)
    ]
    return torch.stack(rows)


def _bridged(estimate: Estimate, context: Context, diagnoses: dict[int, Diagnosis]) -> Estimate:
    """With short gaps filled, where there are too few channels to do without one."""
    filled, filters = {}, {}
    for item, own in diagnoses.items():
        gaps, rows = own.take_short_gaps(context.n_sources + 1)
        if gaps:
            filled[item], filters[item] = bridge(estimate.mixture[item, :, : own.length], gaps, rows, own.sample_rate)
    if not filled:
        return estimate

    def fill(x: Tensor) -> Tensor:
        return _with_items(x, {item: own(x[item, :, : diagnoses[item].length]) for item, own in filters.items()})

    x = _with_items(estimate.mixture, filled)
    return estimate.cleaned(x, fill).separated(x, torch.clone)


def _repaired(
    rest: Step, estimate: Estimate, context: Context, repairs: dict[int, Repair], lacks: list[list[Lack]]
) -> Estimate:
    """Runs that lack the same share a pass. The batch stays whole, since a stage may hold a value for each item."""
    turns = [[(lack, own[:number].count(lack)) for number, lack in enumerate(own)] for own in lacks]

    def run(turn: tuple[Lack, int]) -> Estimate:
        def repair(x: Tensor) -> Tensor:
            due = {item: turns[item].index(turn) if turn in turns[item] else 0 for item in repairs}
            return _with_items(x, {item: own.mixture(due[item], own.cut(x[item])) for item, own in repairs.items()})

        x = repair(estimate.mixture)
        return rest(estimate.cleaned(x, repair).separated(x, torch.clone), context.replace(**turn[0]._asdict()))

    order = list(dict.fromkeys(turn for same_number in zip_longest(*turns) for turn in same_number if turn))
    passes = [run(turn) for turn in order]

    def by_item(outputs: list[Tensor]) -> list[list[Tensor]]:
        """Each item's runs. Passes may count the talkers differently."""
        outputs = [pad(y, (0, 0, 0, max(y.shape[1] for y in outputs) - y.shape[1])) for y in outputs]
        return [[outputs[order.index(turn)][item] for turn in own] for item, own in enumerate(turns)]

    sources = by_item([found.sources for found in passes])
    joins = {item: own.join([own.cut(y) for y in sources[item]]) for item, own in repairs.items()}

    def joined(runs: list[list[Tensor]], x: Tensor) -> Tensor:
        whole = {k: joins[k]([own.cut(y) for y in runs[k]], own.cut(x[k])) for k, own in repairs.items()}
        return _with_items(torch.stack([own[0] for own in runs]), whole)

    def apply(x: Tensor) -> Tensor:
        return joined(by_item([found.filter(x) for found in passes]), estimate.prefilter(x))

    return passes[0].replace(sources=joined(sources, estimate.mixture), filter=apply)
