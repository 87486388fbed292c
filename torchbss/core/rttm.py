"""RTTM, the field's file of who talks when: ``SPEAKER recording channel start duration <NA> <NA> talker <NA> <NA>``."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path

from torchbss.core.turns import Turn

UNNAMED = "<NA>"


def field(text: str) -> str:
    """Spaces part the fields, so none can be in one."""
    return re.sub(r"\s", "_", text.encode(errors="replace").decode())


def read_rttm(path: str | Path, recording: str | None = None) -> list[Turn]:
    """The turns ``(talker, start, end)`` of the named recording, or of the file's only one.

    The name may have the audio file's ending, or lack it. Lines of other types than ``SPEAKER`` are passed over.
    """
    data = Path(path).expanduser().read_bytes()
    try:
        lines = data.decode(json.detect_encoding(data)).removeprefix("\ufeff").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    found: dict[str, list[Turn]] = {}
    for number, line in enumerate(lines, 1):
        if (words := line.split()) and words[0].upper() == "SPEAKER":
            found.setdefault(words[1] if words[1:] else UNNAMED, []).append(_turn(words, f"{path}, line {number}"))
    if not found:
        raise ValueError(f"{path} has no SPEAKER line, so it gives no turns")
    if len(found) == 1 and (recording is None or UNNAMED in found):
        return next(iter(found.values()))
    held = ", ".join(list(found)[:5]) + ", ..." * (len(found) > 5)
    if recording is None:
        raise ValueError(f"{path} holds several recordings ({held}): pick one with torchbss.read_rttm(path, name)")
    names = [field(recording), field(Path(recording).stem)]
    if not (matches := [name for name in names if name in found] or [own for own in found if Path(own).name in names]):
        raise ValueError(f"{path} has no turns for {recording}, only for {held}")
    return found[matches[0]]


def _turn(words: list[str], where: str) -> Turn:
    """A label with spaces takes up the fields before the last two."""
    try:
        start, duration = (float(word.replace(",", ".")) for word in words[3:5])
        talker = " ".join(words[7 : max(len(words) - 2, 8)]) or words[7]
    except (ValueError, IndexError):
        raise ValueError(f"{where}: expected SPEAKER NAME 1 START DURATION <NA> <NA> TALKER <NA> <NA>") from None
    if not (math.isfinite(start) and 0 <= duration < math.inf):
        raise ValueError(f"{where}: the start and the duration must be finite, and the duration not negative")
    return Turn(talker, start, start + duration)


def rttm_text(turns: Iterable[tuple[object, float, float]], recording: str) -> str:
    """A line for each turn.

    >>> rttm_text([("ann", 0.5, 2)], "take 1")
    'SPEAKER take_1 1 0.500 1.500 <NA> <NA> ann <NA> <NA>\\n'
    """
    return "".join(
        f"SPEAKER {field(recording)} 1 {start:.3f} {end - start:.3f} <NA> <NA> {field(str(talker))} <NA> <NA>\n"
        for talker, start, end in turns
    )
