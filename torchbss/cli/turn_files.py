"""The command's files of who talks when: RTTM, and for recognisers one WAV file a turn with a manifest."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from torchbss.cli.jobs import Job
from torchbss.core.turns import Turns
from torchbss.io.audio import open_audio, write_rows

LONGEST_LABEL = 60  # bytes
TAKEN = re.compile(r"background|image\d+|.*_\d{8,}")  # by other results
BLOCK = 2**20


def file_labels(labels: Sequence[str]) -> list[str]:
    """Labels as parts of names that are distinct on any file system, and lead nowhere else.

    >>> file_labels(["../ann", "Bo", "bo", "background"])
    ['___ann', 'Bo', 'bo-2', 'background-2']
    """
    safe: list[str] = []
    for label in labels:
        stem = name = re.sub(r"[^\w-]", "_", label).encode()[:LONGEST_LABEL].decode(errors="ignore")
        count = 1
        while TAKEN.fullmatch(name.casefold()) or name.casefold() in map(str.casefold, safe):
            name = f"{stem}-{(count := count + 1)}"
        safe.append(name)
    return safe


def write_segments(job: Job, draft: Callable[[str], Path], turns: Turns, labels: list[str], names: list[str]) -> None:
    """Cuts each turn from the draft of its talker's file. ``names`` are the labels in those files' names."""
    lines = []
    for talker, start, end in turns:
        with open_audio(draft(job.source_name(names[talker]))) as whole:
            rate, name = whole.samplerate, job.source_name(f"{names[talker]}_{round(1000 * start):08d}")
            first, last = (min(round(time * rate), whole.frames) for time in (start, end))
            if last > first:
                whole.seek(first)
                blocks = ([block] for block in whole.blocks(BLOCK, frames=last - first, dtype="float32"))
                write_rows([draft(name)], blocks, rate, last - first)
                times = {"start": first / rate, "end": last / rate, "duration": (last - first) / rate}
                lines.append({"audio_filepath": name, "recording": job.stem, "speaker": labels[talker], **times})
    draft(job.manifest_name).write_text("".join(json.dumps(line) + "\n" for line in lines))
