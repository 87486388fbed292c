"""Separate a recording of any length in overlapping chunks, with each talker kept on one output.

A separator that is shown a chunk in which a talker is silent splits another talker in two, and it returns its
outputs in any order. So a few seconds of the mixture in which each talker spoke are remembered and separated again
with every chunk. Every talker is then always present, however long the pause. The new outputs are put in the order in
which they agree best with the earlier ones: in waveform, on the remembered audio and on the overlap, and in spatial
signature, averaged over several chunks so that one bad chunk cannot swap two talkers for good. The first memory comes
from excerpts of the whole recording, which makes room for talkers who join late.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from torchbss.kernels import ops

CHUNK_SECONDS = 30
SHORTEST_CHUNK_SECONDS = 10
CHUNK_SAMPLES = 2**22  # over all channels: many channels or a high rate shorten the chunks, to bound memory
OVERLAP_SECONDS = 2
EXCERPT_SECONDS = 2
MEMORY_SECONDS = 4  # a talker
FRAME_SECONDS = 0.064
SPEECH_BINS = slice(8, 256)  # 125 Hz to 4 kHz: above offsets and rumble, and filled at any sample rate
SIGNATURE_WEIGHT = 0.5
SIGNATURE_RETENTION = 0.75
MEMORY_DISCOUNT = 0.7  # newer audio replaces the remembered unless it is clearly worse, since talkers move

Separate = Callable[[Tensor], Tensor]
Read = Callable[[int, int], Tensor]


def chunk_length(n_channels: int, sample_rate: float) -> int:
    """Samples in a chunk: 30 s, or down to 10 s with many channels or a high rate."""
    shortest, longest = (round(seconds * sample_rate) for seconds in (SHORTEST_CHUNK_SECONDS, CHUNK_SECONDS))
    return max(shortest, min(longest, CHUNK_SAMPLES // n_channels))


def needs_chunks(n_channels: int, length: int, sample_rate: float) -> bool:
    """Whether a recording is longer than two chunks. What this module hands to a separator never is.

    >>> needs_chunks(2, 60 * 16000, 16000), needs_chunks(2, 61 * 16000, 16000)
    (False, True)
    """
    return length > 2 * chunk_length(n_channels, sample_rate)


def separate_in_chunks(separate: Separate, x: Tensor, sample_rate: float, n_ordered: int = 0) -> Tensor:
    """:func:`separated_blocks` in memory: ``(..., channel, sample)`` to ``(..., source, sample)``, differentiable.

    >>> x = torch.randn(2, 100_000)
    >>> fickle = lambda chunk: chunk[torch.randperm(2)]
    >>> y = separate_in_chunks(fickle, x, sample_rate=1000)
    >>> torch.allclose(y, x) or torch.allclose(y, x.flip(0))
    True
    """

    def read(start: int, stop: int) -> Tensor:
        return x[..., start:stop]

    blocks = separated_blocks(separate, read, x.shape[-2], x.shape[-1], sample_rate, n_ordered)
    return torch.cat(list(blocks), -1)


def separated_blocks(
    separate: Separate,
    read: Read,
    n_channels: int,
    length: int,
    sample_rate: float,
    n_ordered: int = 0,
    first_leads: bool = False,
) -> Iterator[Tensor]:
    """Consecutive blocks ``(..., source, sample)`` of the separated recording, in bounded memory and linear time.

    ``read(start, stop)`` gives a span ``(..., channel, sample)`` of the ``length`` samples, and ``separate`` turns such
    a span into sources. The first ``n_ordered`` outputs are never reordered: ``separate`` places them, by direction
    say. A recording that does not need chunks is one block. If the ``first_leads``, the others along the
    first axis are cut and ordered as it is.
    """
    if not needs_chunks(n_channels, length, sample_rate):
        yield separate(read(0, length))
        return
    chunk, overlap = chunk_length(n_channels, sample_rate), round(OVERLAP_SECONDS * sample_rate)
    survey = excerpts(read, length, sample_rate, n_channels)
    memory = _Memory(survey, separate(survey), sample_rate, slice(1 if first_leads else None))

    def in_order() -> Iterator[Tensor]:
        tail = memory.sources[..., :0]
        for start, following in pairwise(_spread(length - overlap, 1 + -(-(length - overlap) // (chunk - overlap)))):
            yield (sources := memory.separate(separate, read(start, following + overlap), tail, n_ordered))
            tail = sources[..., -overlap:]

    yield from cross_faded(in_order(), overlap)


def excerpts(read: Read, length: int, sample_rate: float, n_channels: int) -> Tensor:
    """A chunk's worth of short spans from all over a recording, or all of one that is no longer."""
    chunk, excerpt = chunk_length(n_channels, sample_rate), round(EXCERPT_SECONDS * sample_rate)
    if length <= chunk:
        return read(0, length)
    return torch.cat([read(start, start + excerpt) for start in _spread(length - excerpt, chunk // excerpt)], -1)


def cross_faded(pieces: Iterator[Tensor], overlap: int) -> Iterator[Tensor]:
    """Consecutive blocks from pieces that each begin with the last ``overlap`` samples of the one before."""
    piece = next(pieces)
    for following in pieces:
        yield piece[..., :-overlap]
        rise = torch.linspace(0, torch.pi / 2, overlap, dtype=piece.dtype, device=piece.device).sin().square()
        faded = torch.lerp(piece[..., -overlap:], following[..., :overlap], rise)
        piece = torch.cat([faded, following[..., overlap:]], -1)
    yield piece


def _spread(last: int, count: int) -> list[int]:
    return [last * index // (count - 1) for index in range(count)]


class _Memory:
    """For each talker, a stretch of the mixture with its separated sources, and a spatial signature."""

    def __init__(self, mixture: Tensor, sources: Tensor, sample_rate: float, leading: slice) -> None:
        self.leading = leading
        self.frame = max(4 * SPEECH_BINS.start, round(FRAME_SECONDS * sample_rate))
        kept = min(MEMORY_SECONDS * sample_rate, mixture.shape[-1] / (2 * sources.shape[-2]))
        self.frames_kept = max(1, int(kept / self.frame))
        spectra = self._spectra(sources)
        self.signatures = _signatures(self._spectra(mixture), spectra)
        self._keep(mixture, sources, _activity(spectra))

    def separate(self, separate: Separate, chunk: Tensor, tail: Tensor, n_ordered: int) -> Tensor:
        """The sources of ``chunk`` in the remembered order. ``tail`` is the previous result for its first samples."""
        # The splice goes at the end that is faded out or in, so nothing of the memory is heard.
        held, overlap, total = self.mixture.shape[-1], tail.shape[-1], self.mixture.shape[-1] + chunk.shape[-1]
        mixture, shift = torch.cat([self.mixture, chunk], -1), 0 if overlap else held
        sources = separate(mixture.roll(-shift, -1)).roll(shift, -1)

        spectra = self._spectra(sources)
        signatures = _signatures(self._spectra(mixture), spectra)
        before = self._spectra(torch.cat([self.sources, tail], -1))
        agreement = _coherence(before, spectra[..., : before.shape[-2], :]).real.mean(-1)
        order = _best_order(agreement + SIGNATURE_WEIGHT * self.signatures @ signatures.mT, n_ordered)[..., None]
        sources = sources.gather(-2, order.expand(*sources.shape[:-1], total))

        self.signatures = torch.lerp(signatures.take_along_dim(order, -2), self.signatures, SIGNATURE_RETENTION)
        activity = _activity(spectra).take_along_dim(order, -2)
        activity[..., : held // self.frame] *= MEMORY_DISCOUNT
        self._keep(mixture, sources, activity)
        return sources[..., held:]

    def _keep(self, mixture: Tensor, sources: Tensor, activity: Tensor) -> None:
        """Remember the stretch in which each talker is most active."""
        windows = avg_pool1d(activity.flatten(0, -2), self.frames_kept, stride=1).unflatten(0, activity.shape[:-1])
        offsets = torch.arange(self.frames_kept * self.frame, device=activity.device)
        samples = (self.frame * windows.argmax(-1, keepdim=True) + offsets).flatten(-2)[..., None, :]
        self.mixture = mixture.take_along_dim(samples.to(mixture.device), -1)
        self.sources = sources.detach().take_along_dim(samples, -1)

    def _spectra(self, signals: Tensor) -> Tensor:
        """``(..., signal, frame, freq)`` of frames that do not overlap, in double precision to suit any level."""
        frames = signals[self.leading].detach().unfold(-1, self.frame, self.frame).double()
        window = torch.hann_window(self.frame, dtype=frames.dtype, device=frames.device)
        return torch.fft.rfft(frames * window)[..., SPEECH_BINS].contiguous()


def _coherence(first: Tensor, second: Tensor) -> Tensor:
    """``sum_t a b* / (|a| |b|)`` for all pairs of two sets of spectra, as ``(..., first, second, freq)``."""
    first, second = (_unit_length(spectra, -2) for spectra in (first, second))
    return torch.einsum("...itf,...jtf->...ijf", first, second.conj())


def _signatures(mixture: Tensor, sources: Tensor) -> Tensor:
    """How each source reaches the microphones, as unit vectors ``(..., source, feature)``.

    What all sources share is removed: on a small array that is most of it.
    """
    paths = torch.view_as_real(_coherence(sources, mixture.to(sources.device))).flatten(-3)
    return _unit_length(paths - paths.mean(-2, keepdim=True), -1)


def _activity(spectra: Tensor) -> Tensor:
    """How well each frame shows each source, ``(..., source, frame)``: loud, and louder than the others.

    Steady noise counts for nothing, and a bang for no more than loud speech.
    """
    power = torch.view_as_real(spectra).square().sum((-1, -2))
    total = power.sum(-2, keepdim=True).clamp_min(1e-300)
    above_noise = (power - 2 * power.quantile(0.1, -1, keepdim=True)).clamp_min(0)
    return above_noise / total * above_noise.minimum(total.quantile(0.9, -1, keepdim=True)).sqrt()


def _unit_length(vectors: Tensor, dim: int) -> Tensor:
    return vectors / torch.linalg.vector_norm(vectors, dim=dim, keepdim=True).clamp_min(1e-150)


def _best_order(scores: Tensor, n_ordered: int) -> Tensor:
    """The new output for each earlier one, from ``scores`` ``(..., earlier, new)``."""
    n = scores.shape[-1]
    fixed = torch.arange(n, device=scores.device) < n_ordered
    return ops.assign(scores + torch.diag(fixed * 10.0 * n))
