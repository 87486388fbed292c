"""A pass over a recording before the work starts, so that a fault in its last minute does not cost an hour."""

import re
from collections import Counter

from torchbss.chunks import chunk_length
from torchbss.core.channels import MAX_CHANNELS, unusable_channels
from torchbss.io.audio import Recording


def check_channels(recording: Recording) -> None:
    """Refuse a recording by its header alone."""
    count = len(recording.channels)
    if count < 2:
        raise ValueError(
            f"{recording.name}: separation needs at least 2 channels, and this is mono; "
            "if each microphone has a file of its own, name those files together, and no others"
        )
    if count > MAX_CHANNELS:
        raise ValueError(f"{recording.name}: {count} channels, and the limit is {MAX_CHANNELS}; choose with --channels")


def faults(recording: Recording) -> tuple[list[str], int]:
    """A line for each dead or doubled channel, and how many are usable. Damage and NaN samples raise a ValueError."""
    channels, length = recording.channels, recording.length
    n_spans = -(-length // chunk_length(len(channels), recording.sample_rate))
    found: dict[int, Counter[str]] = {}
    sounding = 0
    for span in range(n_spans):
        unusable = unusable_channels(recording.read(length * span // n_spans, length * (span + 1) // n_spans))
        if len(unusable) < len(channels):  # silence on all channels is a pause
            sounding += 1
            for row, reason in unusable.items():
                found.setdefault(row, Counter())[reason] += 1
    if not sounding:
        return ["every channel is dead: the recording is silent"], 0

    lines = []
    for row, reasons in sorted(found.items()):
        # The reason may end in a row's number, which --channels makes differ from the file's.
        reason = re.sub(r"\d+", lambda number: str(channels[int(number[0])]), reasons.most_common(1)[0][0])
        file = f" ({recording.paths[channels[row]].name})" if len(recording.paths) > 1 else ""
        part = "" if reasons.total() == sounding else f" for about {reasons.total() / sounding:.0%} of the recording"
        lines.append(f"channel {channels[row]}{file} is {reason}{part}")
    usable = len(channels) - sum(reasons.total() == sounding for reasons in found.values())
    if usable == 1:
        lines.append("only one channel is usable, so the talkers cannot be separated")
    return lines, usable
