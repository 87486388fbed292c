"""Runs a recipe on recordings whose talkers must first be counted, or whose turns are given.

With turns, a recording is cut into chunks, and each chunk is separated among those who talk in it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss import chunks
from torchbss.core import turns
from torchbss.core.precision import full_precision
from torchbss.pipeline.diarisation import Diarisation, Diarise
from torchbss.pipeline.driver import Driver
from torchbss.pipeline.meeting_chunks import GAP, OVERLAP, Chunk, plan_chunks
from torchbss.pipeline.recipe import Recipe
from torchbss.pipeline.state import Context
from torchbss.pipeline.turn_stages import Leftover


@dataclass
class MeetingDriver(Driver, ABC):
    """One item at a time. A subclass says who talks, and what becomes of the rows."""

    found: dict[int, Diarisation] = field(default_factory=dict)

    def __call__(self, signals: Tensor) -> Tensor:
        items = [self._alone(signals[:, item, :, :end], item) for item, end in enumerate(self._ends(signals))]
        return torch.cat([pad(y, (0, 0, 0, max(y.shape[2] for y in items) - y.shape[2])) for y in items], 1)

    @abstractmethod
    def who_talks(self, read: chunks.Read, context: Context) -> Diarisation:
        """From spans ``(channel, sample)`` of one recording."""

    def turns_of(self, item: int) -> turns.Turns | None:
        return self.found[item].turns

    def blocks(self, read: chunks.Read, length: int, item: int = 0) -> Iterator[Tensor]:
        context = self.context.with_geometry_of(item).replace(lengths=None, batch_shape=None, n_samples=length)
        corrected, notes = self.recipe.survey(read, context)
        with torch.no_grad(), full_precision(torch.empty(0, device=self.device)):
            found = self.who_talks(lambda start, stop: corrected(start, stop)[0].to(self.device), context)
        self.found[item] = found
        if found.turns or chunks.needs_chunks(context.n_channels, length, context.sample_rate):
            read, context = corrected, context.replace(surveyed=tuple(notes))
            self.notes += [(item, text) for text in notes]
        yield from self.separated(read, context, found, item)

    def separated(self, read: chunks.Read, context: Context, found: Diarisation, item: int) -> Iterator[Tensor]:
        if found.turns:
            return self._guided(read, context.replace(n_sources=found.count), found.turns, item)
        return self._chunked(read, context.replace(n_sources=found.count), item)

    def _guided(self, read: chunks.Read, context: Context, given: turns.Turns, item: int) -> Iterator[Tensor]:
        rate, channels = context.sample_rate, context.n_channels

        def separate(chunk: Chunk) -> Tensor:
            spans, (start, stop) = [read(*span) for span in chunk.spans], chunk.spans[0]
            x = torch.cat([pad(span - span.mean(-1, keepdim=True), (0, round(GAP * rate))) for span in spans], -1)
            sizes = {"n_sources": len(chunk.talkers), "n_samples": x.shape[-1], "n_wanted": stop - start}
            y = self._once(x[:, None], [item], context.replace(activity=chunk.activity, **sizes))[:, 0]
            rows = [*chunk.talkers, *range(context.n_sources, context.n_sources + self.spare_rows)]
            everyone = y.new_zeros(len(y), context.n_sources + self.spare_rows, stop - start)
            everyone[:, rows] = y[:, : len(rows), : stop - start]
            return everyone

        planned = plan_chunks(given, context.n_samples, rate, chunks.chunk_length(channels, rate) / rate, channels)
        return chunks.cross_faded(map(separate, planned), round(OVERLAP * rate))


@dataclass
class GivenTurns(MeetingDriver):
    """A row for each talker of ``context.activity``."""

    def blocks(self, read: chunks.Read, length: int, item: int = 0) -> Iterator[Tensor]:
        end, seconds = max(turn.end for turn in self.context.activity or ()), length / self.context.sample_rate
        if end > seconds + turns.ROUGH_EDGE:
            raise ValueError(f"a turn ends at {end:.2f} s, past the end of the recording at {seconds:.2f} s")
        return super().blocks(read, length, item)

    def who_talks(self, read: chunks.Read, context: Context) -> Diarisation:
        given = context.activity or ()
        return Diarisation(context.n_sources, turns.within(given, 0, context.seconds) or given)


@dataclass
class FoundTurns(MeetingDriver):
    """The given number of rows, guided by turns if that many talkers take them."""

    def who_talks(self, read: chunks.Read, context: Context) -> Diarisation:
        found = diariser(self.recipe).diarise(read, context, context.n_sources)  # type: ignore[union-attr]
        return found if found.count == context.n_sources else Diarisation(context.n_sources)


@dataclass
class Counting(MeetingDriver):
    """A row for each talker. Without speech, one for each channel, and for silence none."""

    def who_talks(self, read: chunks.Read, context: Context) -> Diarisation:
        return diariser(self.recipe).diarise(read, context)  # type: ignore[union-attr]

    def separated(self, read: chunks.Read, context: Context, found: Diarisation, item: int) -> Iterator[Tensor]:
        if found.count:
            return super().separated(read, context, found, item)
        spans = [*pairwise([*range(0, context.n_samples, 2**18), context.n_samples])]
        if all((x := read(*span)[0]).amax(-1).equal(x.amin(-1)) for span in spans):
            self.notes += [(item, text) for text in self.recipe.survey(read, context)[1] if context.surveyed is None]
            return (read(*span)[:, :0] for span in spans)
        return self._chunked(read, context.replace(n_sources=context.n_channels), item)


@dataclass
class RowEachChannel(Counting):
    """Talkers first, then what they leave, then silence. Of more talkers than channels, those who talk longest."""

    def separated(self, read: chunks.Read, context: Context, found: Diarisation, item: int) -> Iterator[Tensor]:
        channels, rows = context.n_channels, list(range(context.n_channels))
        if found.turns and found.count > channels:
            times = turns.speaking_times(found.turns, found.count)
            rows = sorted(sorted(range(found.count), key=lambda k: -times[k])[:channels])
            kept = tuple(turn._replace(talker=rows.index(turn.talker)) for turn in found.turns if turn.talker in rows)
            self.found[item] = Diarisation(channels, kept)
            self.notes.append((item, f'{found.count} talk, and {channels} are returned; n_sources="auto" returns all'))
        elif not found.turns:
            found = Diarisation(min(found.count or channels, channels))
        recipe = Recipe({**self.recipe, "leftover": Leftover()}) if found.count < channels else self.recipe
        driver = Counting(recipe, context, self.device, self.notes, spare_rows=int(found.count < channels))
        blocks = driver.separated(read, context, found, item)
        return (pad(y, (0, 0, 0, max(channels - y.shape[1], 0)))[:, rows] for y in blocks)


def diariser(recipe: Recipe) -> Diarise | None:
    return next((stage for stage in recipe.values() if isinstance(stage, Diarise)), None)
