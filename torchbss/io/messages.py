"""What the command prints: one line a message, above any progress bar."""

import sys

from tqdm import tqdm


def say(message: object) -> None:
    tqdm.write(_printable(message, sys.stdout.encoding), sys.stdout)


def complain(message: object) -> None:
    tqdm.write(f"torchbss: {_printable(message, sys.stderr.encoding)}", sys.stderr)


def _printable(message: object, encoding: str | None) -> str:
    """A file's name may hold anything: line breaks, a terminal's escape codes, or what the terminal cannot show."""
    line = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(message))
    return line.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
