"""What :func:`~torchbss.solve` returns."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchbss import stft
from torchbss.core.channels import as_waveform, live_channel
from torchbss.core.turns import Turn, Turns
from torchbss.parts.activity import turns_by_level
from torchbss.parts.images import share_out
from torchbss.parts.localisation import talker_places
from torchbss.pipeline.inspection import sound_reference
from torchbss.pipeline.state import Context

IMAGE_FRAME_SECONDS = 0.512


@dataclass(frozen=True, repr=False)
class Findings:
    """A run's input and output, as tensors with one batch axis."""

    mixture: Tensor
    sources: Tensor
    context: Context
    known: list[Turns | None]  # each item's turns, where the run found them or was given them
    faulty: Collection[int] = ()  # the items that have notes

    @cached_property
    def reference(self) -> Tensor:
        """The reference channel or its stand-in, ``(item, 1, sample)``."""
        rows = live_channel(self.mixture, self.context.reference)
        for item in self.faulty:
            length = rows.shape[-1] if self.context.lengths is None else int(self.context.lengths[item])
            rows[item, 0, :length] = sound_reference(
                self.mixture[item, :, :length], self.context.with_geometry_of(item)
            )
        return rows

    @cached_property
    def background(self) -> Tensor:
        return self.reference[:, 0] - self.sources.sum(1)

    @cached_property
    def images(self) -> Tensor:
        """Only each channel's difference from the reference is shared out, so the sources stay as they are there."""
        if not self.sources.shape[1]:
            return self.mixture[:, None][:, :0]
        n_fft = stft.frame_size(IMAGE_FRAME_SECONDS, self.context.sample_rate)
        peak = self.mixture.detach().abs().amax((1, 2), keepdim=True)
        peak = torch.where(peak > 0, peak, 1)
        X, S = (
            stft.stft(signals / peak, n_fft)
            for signals in (self.mixture - self.reference, torch.cat([self.sources, self.background[:, None]], 1))
        )
        differences = stft.istft(share_out(X, S)[:, :-1], self.mixture.shape[-1]).flatten(1, 2) * peak
        differences = stft.trimmed(differences, self.context.lengths).unflatten(1, (-1, self.mixture.shape[1]))
        return self.sources[:, :, None] + differences

    @cached_property
    def segments(self) -> list[list[Turn]]:
        ends = [None] * len(self.known) if self.context.lengths is None else self.context.lengths.long().tolist()
        return [
            list(turns_by_level(sources[:, :end], self.context.sample_rate) if known is None else known)
            for sources, end, known in zip(self.sources, ends, self.known, strict=True)
        ]

    @cached_property
    def azimuths(self) -> Tensor | None:
        if (array := self.context.array) is None:
            return None
        if not self.sources.shape[1]:
            return self.sources[..., 0]
        signals = (signal.detach().to(array.azimuths.device) for signal in (self.mixture, self.sources))
        return array.azimuths[talker_places(array, *signals)].to(self.mixture.device)


class Separation:
    """A recording's sources, and what else follows from them, computed when it is first asked for.

    Attributes:
        sources: ``(..., source, sample)``, as :func:`~torchbss.separate` returns them.
        background: ``(..., sample)``: the rest of the reference channel, such as noise.
        images: ``(..., source, channel, sample)``: each source at every microphone.
        azimuths: ``(..., source)`` in degrees, as :func:`~torchbss.locate` finds them; None without the array.
        segments: Who talks when, as ``(source, start, end)`` in seconds and in order of time. Turns may overlap, and
            hold pauses of up to a second. A batch has such a list for each item.
        notes: What was wrong with the recording, a line each.
    """

    def __init__(self, findings: Findings, notes: list[str], given: Any, rerun: Callable[[Tensor], Tensor]) -> None:
        self._findings, self._rerun, self.notes = findings, rerun, notes
        self._shape, self._is_tensor = as_waveform(given).shape, isinstance(given, Tensor)

    def _as_given(self, value: Tensor | None) -> Any:
        if value is None:
            return None
        value = value.reshape(self._shape[:-2] + value.shape[1:])
        return value if self._is_tensor else value.numpy(force=True)

    sources = property(lambda self: self._as_given(self._findings.sources))
    background = property(lambda self: self._as_given(self._findings.background))
    images = property(lambda self: self._as_given(self._findings.images))
    azimuths = property(lambda self: self._as_given(self._findings.azimuths))

    @property
    def segments(self) -> list:
        return self._findings.segments if len(self._shape) > 2 else self._findings.segments[0]

    def apply(self, other: Any) -> Any:
        """The same filters and masks on another signal of the recording's shape, such as one talker alone.

        It is linear in ``other``. Masks are many times the size of the recording, so they are found again, not kept.
        """
        signal = as_waveform(other)
        if signal.shape != self._shape:
            raise ValueError(
                f"the signal must have the recording's shape {tuple(self._shape)}, not {tuple(signal.shape)}"
            )
        return self._as_given(self._rerun(signal.to(self._findings.mixture).reshape(self._findings.mixture.shape)))
