"""A CSV file that lists a dataset: the columns mixture, source_1, source_2 and so on, and perhaps id and text_1."""

import csv
import io
import os
import re
from pathlib import Path
from typing import NamedTuple

from torchbss.io.audio import AUDIO_SUFFIXES

# LibriMix's own names are among these.
COLUMNS = {
    "id": r"(?:mixture)?id|name",
    "mixture": r"mix(?:ture)?(?:path|file)?",
    "source": r"(?:s|source|reference)(\d+)(?:path|file)?",
    "text": r"(?:text|transcript)(\d+)",
    "noise": r"noise(?:path|file)?",
}
Column = tuple[str, int]  # its kind, and its number if it has one


class Entry(NamedTuple):
    name: str
    mixture: Path | None
    sources: list[Path]
    texts: list[str] | None  # what each source says


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_manifest(path: Path) -> list[Entry]:
    """Paths are absolute, or start from the manifest's folder. Lines above the header are passed over."""
    header, rows = _table(path)
    columns = list(map(_column, header))
    if twice := [name for name, column in zip(header, columns, strict=True) if column and columns.count(column) > 1]:
        raise ValueError(f"{path}: the columns {' and '.join(twice)} mean the same")
    entries = []
    for line, row in rows:
        try:
            entries.append(_entry(path.parent, header, columns, [cell.strip() for cell in row]))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    if not entries:
        raise ValueError(f"{path} lists no mixture")
    return entries


def _column(title: str) -> Column | None:
    for kind, pattern in COLUMNS.items():
        if match := re.fullmatch(pattern, re.sub(r"[\s_-]", "", title.lower())):
            return kind, int(match[1]) if match.lastindex else 0
    return None


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and each later row that is not empty with its line."""
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for header in reader:
                if any(column and column[0] == "source" for column in map(_column, header)):
                    return header, [(reader.line_num, row) for row in reader if "".join(row).strip() and row != header]
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    raise ValueError(f"{path} needs a header with the columns mixture, source_1, source_2 and so on")


def _entry(folder: Path, header: list[str], columns: list[Column | None], row: list[str]) -> Entry:
    if any(row[len(header) :]):
        raise ValueError("it has more cells than the header: put quotes round a cell with a comma in it")
    cells = {}
    for title, column, cell in zip(header, columns, row, strict=False):
        if column is None and Path(cell).suffix.lower() in AUDIO_SUFFIXES:  # a misspelt source must not drop out
            raise ValueError(f"the column {title!r} names audio: call it mixture, source_N or noise, or remove it")
        if column and cell:
            cells[column] = cell
    numbers = sorted(number for kind, number in cells if kind == "source")
    if not numbers or (("mixture", 0) in columns and ("mixture", 0) not in cells):
        raise ValueError("it needs a mixture and at least one source")
    paths = {key: _file(folder, cell) for key, cell in cells.items() if key[0] in ("mixture", "source")}
    mixture, sources = paths.get(("mixture", 0)), [paths["source", number] for number in numbers]
    texts = [cells["text", number] for number in numbers if ("text", number) in cells]
    if 0 < len(texts) < len(sources):
        raise ValueError("it has the text of only some of its sources")
    return Entry(cells.get(("id", 0), (mixture or sources[0]).stem), mixture, sources, texts or None)


def _file(folder: Path, cell: str) -> Path:
    if not (path := folder / os.path.expanduser(cell.replace("\\", "/"))).is_file():
        raise ValueError(f"there is no file {path}")
    return path
