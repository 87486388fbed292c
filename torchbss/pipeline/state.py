"""What passes from stage to stage: the context, which is known, and the estimate, which is found."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchbss import stft
from torchbss.core.channels import channel_picker
from torchbss.core.turns import Turns
from torchbss.parts.directions import DirectionFinder
from torchbss.parts.steering import Steering

Filter = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Context:
    """What is known about a batch of recordings."""

    sample_rate: float
    n_channels: int
    n_sources: int  # outputs that were asked for; a recipe may find more, and the first are kept
    n_samples: int  # of the longest item
    reference: int = 0
    lengths: Tensor | None = None  # (item,) samples, of a padded batch
    array: DirectionFinder | None = None  # its `positions` are the microphones'
    azimuths: Tensor | None = None  # (direction,) degrees; this and the positions may have a first axis of items
    activity: Turns | None = None  # (source, start, end) in seconds, the same for all items
    delays: Tensor | None = None  # (item, talker, channel) seconds: where an earlier chunk found the talkers
    inputs: Mapping[str, Any] = field(default_factory=dict)  # of this call, for the method's `solve`
    batch_shape: torch.Size | None = None  # the leading axes that the caller's values for each item have
    surveyed: tuple[str, ...] | None = None  # for a chunk of a long recording: the notes on the whole
    n_wanted: int | None = None  # the samples whose outputs are used; those after them are only to learn from
    n_idle: int = 0  # channels that are known to add nothing: dead, muted or copies
    n_unmuted: int | None = None  # about so many samples are left, if much of the recording was muted

    @property
    def n_usable(self) -> int:
        """The channels that a stage should plan for."""
        return max(self.n_channels - self.n_idle, 2)

    @property
    def n_heard(self) -> int:
        """The samples that a stage should plan for."""
        return self.n_unmuted or self.n_samples

    @property
    def seconds(self) -> float:
        return self.n_heard / self.sample_rate

    def with_geometry_of(self, items: int | list[int]) -> "Context":
        """With the arrays and the directions of those items alone, where each item has its own."""
        azimuths = self.azimuths if self.azimuths is None or self.azimuths.ndim == 1 else self.azimuths[items]
        return self.replace(array=self.array and self.array.of_items(items), azimuths=azimuths)

    def replace(self, **changes: Any) -> "Context":
        return replace(self, **changes)


def _unknown(signal: Tensor) -> Tensor:
    raise ValueError("a stage of this recipe did not say what filter it is, so it cannot be applied to another signal")


def _unchanged(signal: Tensor) -> Tensor:
    return signal


@dataclass(frozen=True)
class Estimate:
    """What has been found so far. Signals are zero beyond each item's length, and the mixture peaks near one."""

    mixture: Tensor  # (item, channel, sample)
    sources: Tensor  # (item, source, sample), as the reference microphone hears them; at first the channels
    demixing: Tensor | None = None  # (item, freq, source, channel), of the last fit on spectra
    steering: Steering | None = None  # each talker's delays and gains; they are in the order of any given azimuths
    moving: Tensor | None = None  # (item,): one where a talker walks, else zero
    notes: tuple[tuple[int, str], ...] = ()  # an item, and what was wrong with it
    prefilter: Filter = _unchanged  # from the recording to the mixture
    filter: Filter = _unchanged  # from the recording to the sources

    def replace(self, **changes: Any) -> "Estimate":
        """A copy with these fields changed. New signals without their filter turn ``Separation.apply`` off."""
        filters = {"mixture": "prefilter", "sources": "filter"}
        unknown: dict[str, Any] = {filters[name]: _unknown for name in filters.keys() & changes.keys()}
        return replace(self, **unknown | changes)

    def reference(self, context: Context) -> Tensor:
        """The mixture's reference channel or its stand-in, ``(item, 1, sample)``."""
        return self.as_reference(context)(self.mixture)

    def as_reference(self, context: Context) -> Filter:
        """What takes that channel of any signal."""
        return channel_picker(self.mixture, context.reference)

    def separated(self, sources: Tensor, by: Filter, **changes: Any) -> "Estimate":
        """With new ``sources``, which are ``by(mixture)``."""
        prefilter = self.prefilter
        return self.replace(sources=sources, filter=lambda x: by(prefilter(x)), **changes)

    def refined(self, sources: Tensor, by: Filter, **changes: Any) -> "Estimate":
        """With new ``sources``, which are ``by`` of the earlier ones."""
        earlier = self.filter
        return self.replace(sources=sources, filter=lambda x: by(earlier(x)), **changes)

    def cleaned(self, mixture: Tensor, by: Filter) -> "Estimate":
        """With a new ``mixture``, which is ``by`` of the earlier one."""
        prefilter = self.prefilter
        return self.replace(mixture=mixture, prefilter=lambda x: by(prefilter(x)))


@dataclass(frozen=True)
class Transform:
    """A stage's short-time transform, for a batch of ``samples`` that is padded beyond ``lengths``."""

    n_fft: int
    samples: int
    lengths: Tensor | None
    hop: int | None = None

    @property
    def frames(self) -> Tensor | None:
        return None if self.lengths is None else stft.frame_count(self.lengths, self.n_fft, self.hop)

    def __call__(self, x: Tensor) -> Tensor:
        return stft.stft(x, self.n_fft, self.hop)

    def frame_major(self, x: Tensor) -> Tensor:
        """The same values without their copy, for what reads them in any order."""
        return stft.frame_major_stft(x, self.n_fft, self.hop)

    def inverse(self, X: Tensor) -> Tensor:
        return stft.trimmed(stft.istft(X, self.samples, self.hop), self.lengths)

    def from_frames(self, spectra: Tensor) -> Tensor:
        """The inverse of ``(..., frame, freq)`` that is real at DC and Nyquist."""
        return stft.trimmed(stft.frame_major_istft(spectra, self.samples, self.hop), self.lengths)

    def around(self, spectral: Filter | None) -> Filter:
        """A filter of spectra as one of waveforms."""
        return _unknown if spectral is None else lambda x: self.inverse(spectral(self(x)))
