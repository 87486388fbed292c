"""Runs a recipe on a batch of any size and length: in groups, in pieces that fit the cache, and in chunks.

Signals here are ``(copy, item, channel, sample)``. The first copy is the recording, and any others go through the
filters that it gives.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss import chunks, stft
from torchbss.core.batches import cached_items, in_pieces
from torchbss.core.precision import full_precision
from torchbss.core.turns import Turns
from torchbss.kernels.fused import fused
from torchbss.pipeline.recipe import Recipe
from torchbss.pipeline.state import Context, Estimate

SPECTRUM_GROWTH = 4  # bytes of spectrum for each byte of waveform


@dataclass
class Driver:
    """One run on ``device``. Results come back to the input's device, and ``notes`` gathers the stages' own."""

    recipe: Recipe
    context: Context
    device: torch.device
    notes: list[tuple[int, str]] = field(default_factory=list)
    delays: Tensor | None = None  # of the talkers that the last run found
    spare_rows: int = 0  # that the recipe puts after the sources, and are kept

    def __call__(self, signals: Tensor) -> Tensor:
        """``(copy, item, source, sample)``."""
        context, count = self.context, signals.shape[1]
        if context.inputs or not chunks.needs_chunks(context.n_channels, context.n_samples, context.sample_rate):
            groups = self._groups()
            found = [self._in_pieces(signals, items, own) for items, own in groups]
        else:
            groups = [([item], context) for item in range(count)]
            found = [self._alone(signals[:, item, :, :end], item) for item, end in enumerate(self._ends(signals))]
        if len(found) == 1:
            return found[0]
        places = [item for items, _ in groups for item in items or ()]
        return torch.cat(found, 1)[:, sorted(range(count), key=places.__getitem__)]

    def blocks(self, read: chunks.Read, length: int, item: int = 0) -> Iterator[Tensor]:
        """Consecutive blocks ``(copy, source, sample)`` of one recording, from spans ``(copy, channel, sample)``."""
        context = self.context.with_geometry_of(item).replace(lengths=None, batch_shape=None, n_samples=length)
        if chunks.needs_chunks(context.n_channels, length, context.sample_rate):
            read, surveyed = self.recipe.survey(read, context)
            context = context.replace(surveyed=tuple(surveyed))
            self.notes += [(item, text) for text in surveyed]
        yield from self._chunked(read, context, item)

    def turns_of(self, item: int) -> Turns | None:
        """Who talks when, if the run had to know."""
        return None

    def _ends(self, signals: Tensor) -> list[int]:
        lengths = self.context.lengths
        return [self.context.n_samples] * signals.shape[1] if lengths is None else lengths.long().tolist()

    def _chunked(self, read: chunks.Read, context: Context, item: int) -> Iterator[Tensor]:
        def separate(chunk: Tensor) -> Tensor:
            nonlocal context
            sources = self._once(chunk[:, None], [item], context.replace(n_samples=chunk.shape[-1]))[:, 0]
            if context.n_sources == 1 and context.delays is None:  # a single output has no order to keep it by
                context = context.replace(delays=self.delays)
            return sources

        n_ordered = 0 if context.azimuths is None else len(context.azimuths)
        shape = context.n_channels, context.n_samples, context.sample_rate
        for block in chunks.separated_blocks(separate, read, *shape, n_ordered, first_leads=True):
            yield block[:, : context.n_sources + self.spare_rows]

    def _alone(self, signals: Tensor, item: int) -> Tensor:
        blocks = self.blocks(lambda start, stop: signals[..., start:stop], signals.shape[-1], item)
        return pad(torch.cat(list(blocks), -1), (0, self.context.n_samples - signals.shape[-1]))[:, None]

    def _groups(self) -> list[tuple[list[int] | None, Context]]:
        """Items whose lengths give the same plan, or None for all. Lengths are read only if some stage heeds them."""
        context, plan = self.context, self.recipe.plan
        if context.lengths is None or plan(context) == plan(context.replace(n_samples=1)):
            return [(None, context)]
        lengths = context.lengths.long().clamp(1, context.n_samples).tolist()
        groups: dict[Hashable, list[int]] = {}
        for item, length in enumerate(lengths):
            groups.setdefault(plan(context.replace(n_samples=length)), []).append(item)
        if len(groups) == 1:
            return [(None, context.replace(n_samples=max(lengths)))]
        return [
            (
                own,
                context.replace(
                    n_samples=max(lengths[item] for item in own), lengths=context.lengths[own], batch_shape=None
                ),
            )
            for own in groups.values()
        ]

    def _in_pieces(self, signals: Tensor, items: list[int] | None, context: Context) -> Tensor:
        signals, count = (
            signals if items is None else signals[:, items],
            signals.shape[1] if items is None else len(items),
        )

        def piece(part: slice) -> Tensor:
            own = context
            if part.stop - part.start < count:
                own = context.replace(
                    lengths=None if context.lengths is None else context.lengths[part], batch_shape=None
                )
            numbers = list(items or range(count))[part]
            own = own.with_geometry_of(numbers) if items or len(numbers) < count else own
            return self._once(signals[:, part], numbers, own)[:, :, : context.n_sources]

        is_cut = self.device.type == "cpu" and self.recipe.takes_pieces and not context.inputs
        found = in_pieces(piece, count, cached_items(signals[0], SPECTRUM_GROWTH) if is_cut else count)
        return found[0] if len(found) == 1 else torch.cat(found, 1)

    def _once(self, signals: Tensor, items: list[int], context: Context) -> Tensor:
        """The recipe sees a peak of about one and no DC. The gain is a power of two, so it adds no rounding."""
        lengths = None if context.lengths is None else context.lengths.to(self.device)
        copies = [stft.trimmed(x, lengths) for x in signals.to(self.device).unbind()]
        with full_precision(copies[0]):
            level = _level(copies[0].detach())
            x, *others = (_centred(copy, level, lengths) for copy in copies)
            found = self.recipe(Estimate(x, x), context.replace(lengths=lengths))
            outputs = torch.stack([found.sources, *map(found.filter, others)]) if others else found.sources[None]
        self.delays = found.steering and found.steering.delays
        self.notes += [(items[item], text) for item, text in found.notes]
        return (outputs * level).to(signals.device)


@fused
def _level(x: Tensor) -> Tensor:
    peak = x.abs().amax((1, 2), keepdim=True)
    return torch.where(peak > 0, peak.log2().floor().exp2(), 1)


@fused
def _centred(x: Tensor, level: Tensor, lengths: Tensor | None) -> Tensor:
    x = x / level
    offset = x.sum(-1, keepdim=True) / (x.shape[-1] if lengths is None else lengths[:, None, None])
    return stft.trimmed(x - offset, lengths)
