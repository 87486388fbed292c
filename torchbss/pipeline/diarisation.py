"""The stage that counts the talkers of a whole recording, and finds their turns."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from torchbss import chunks, stft
from torchbss.core import turns
from torchbss.core.channels import MAX_SOURCES
from torchbss.core.turns import Turns
from torchbss.parts.activity import turns_by_shares
from torchbss.parts.fingerprints import Fingerprinter, Prints
from torchbss.parts.grouping import Groups
from torchbss.parts.presence import SpeechPresence
from torchbss.parts.talkers import count_places
from torchbss.parts.weights import suited_to
from torchbss.pipeline.recipe import Stage
from torchbss.pipeline.state import Context, Estimate

WINDOW_PRINTS = 256
LEAST_SUPPORT, LEAST_BELIEF = 500.0, 0.6  # of a talker: points of speech, about a short sentence's; and how sure
AT_ONCE = 0.6  # others who talk, for each moment of speech, from which there are no turns to guide by
MOST_AT_ONCE = 8
SHORTEST_MEETING = 12.0  # seconds
RARE = 0.05  # of the speech: talkers beyond a given count who have no more are passed over


@dataclass(frozen=True)
class Diarisation:
    count: int
    turns: Turns | None = None  # None: they talk at once, or too briefly for turns to guide anything


class Diarise(Stage):
    """Tells talkers apart by their places' fingerprints. It sees a whole recording first, and changes no estimate."""

    takes_pieces = True

    def __init__(self, presence: SpeechPresence) -> None:
        super().__init__()
        self.presence = presence

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        return estimate

    def diarise(self, read: chunks.Read, context: Context, expected: int | None = None) -> Diarisation:
        """From spans ``(channel, sample)``, which are read twice. Talkers are numbered as they first speak."""
        sample = chunks.excerpts(read, context.n_samples, context.sample_rate, context.n_channels)
        if not sample.isfinite().all():  # a layer passes NaN on
            return Diarisation(0, ())
        presence = suited_to(self.presence, sample.new_empty(0, dtype=torch.float32))
        fingerprint, groups = Fingerprinter(sample, context.sample_rate, presence), Groups()
        of_sample = fingerprint(sample)

        def windows() -> Iterator[Prints]:
            if sample.shape[-1] == context.n_samples:
                return iter([of_sample])
            count = -(-context.n_samples // fingerprint.step)
            size = fingerprint.step * -(-count // -(-count // WINDOW_PRINTS))
            return (
                fingerprint(read(at, min(at + size, context.n_samples))) for at in range(0, context.n_samples, size)
            )

        for prints in windows():
            groups.add(prints)
        _keep_talkers(groups, expected)
        found: Turns = ()
        if len(groups):
            columns = [(groups.shares(prints), prints.weights.sum(1).cpu()) for prints in windows()]
            shares, weights = (torch.cat(parts, -1) for parts in zip(*columns, strict=True))
            found = turns_by_shares(shares, weights, fingerprint.step / context.sample_rate, context.seconds)
        order = list(dict.fromkeys(turn.talker for turn in found))
        found = tuple(turn._replace(talker=order.index(turn.talker)) for turn in found)
        is_long = context.seconds >= SHORTEST_MEETING
        if not order and (is_long or not _is_speech(of_sample)):
            return Diarisation(0, ())
        if is_long and len(order) > 1 and _overlap(found) < AT_ONCE:
            return Diarisation(len(order), found)
        at_once = _count_at_once(sample[fingerprint.channels], of_sample.speech, context.sample_rate, fingerprint.n_fft)
        if is_long and len(order) == 1 and (at_once == 1 or not _is_speech(of_sample)):
            return Diarisation(1, found)
        return Diarisation(max(at_once, len(order) * is_long))


def _is_speech(prints: Prints) -> bool:
    return bool(prints.weights.sum() > LEAST_SUPPORT / 5 and prints.belief.sum() > LEAST_BELIEF * prints.weights.sum())


def _keep_talkers(groups: Groups, expected: int | None) -> None:
    """Groups come largest first."""
    groups.keep(((groups.support > LEAST_SUPPORT) & (groups.belief > LEAST_BELIEF)).nonzero()[:MAX_SOURCES, 0])
    if expected is not None and groups.support[expected:].sum() < RARE * groups.support.sum():
        groups.keep(torch.arange(len(groups))[:expected])


def _overlap(found: Turns) -> float:
    anyone = turns.speaking_times(turns.joined((0, start, end) for _, start, end in found), 1)[0]
    return sum(end - start for _, start, end in found) / anyone - 1 if found else 0


def _count_at_once(x: Tensor, speech: Tensor, sample_rate: float, n_fft: int) -> int:
    """Talkers who never speak alone have mixed fingerprints. Their delays still take turns, from frame to frame."""
    x = x - x.mean(-1, keepdim=True)
    X = stft.stft((x / (x.abs().max() + 1e-30)).float()[None], n_fft // 8 * 4, n_fft // 4)
    return count_places(X, sample_rate, interpolate(speech[None, None], X.shape[-1])[0, 0].square(), MOST_AT_ONCE)
