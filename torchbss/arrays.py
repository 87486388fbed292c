"""Microphone positions from a shorthand, or from a YAML, JSON or CSV file. What is not understood is refused."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}
MAX_FILE_BYTES, MAX_MICROPHONES = 100_000, 1000
# With no unit stated, an array beyond either size was more likely measured in centimetres or millimetres.
LIKELY_SPACING, LIKELY_WIDTH = 0.45, 1.9
NARROWEST = 0.002

_UNIT = r"m|cm|mm|inch(?:es)?|(?:centi|milli)?met(?:re|er)s?|ft|feet|dm"  # the last three to be refused
_LENGTH = re.compile(rf"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d{{1,2}})?)\s*({_UNIT}|in)?")
_AXIS = re.compile(r"([xyz]|height)(?:[\W_]+(?:in )?(\w+)\W*)?")
_CHANNEL = re.compile(r"(ch|channel|mic|microphone)[\W_]*(?:no|number|id|index)?\W*")
_MICROPHONES = re.compile(rf"(?:mic_positions|microphones|mics|positions)(?:_({_UNIT}|in))?")
_HEADER = re.compile(r"# (?:(?:[xyz]|mic|channel)(?:_\w+| ?[(\[]\w+[)\]])?(?:[\s,;]+|$)){2,}")  # as NumPy writes one
_COMMENT = re.compile(r"^\s*#(?![,;\t]|n/a|name\?|[\w/]+!).*|(?<!mic)\s#\s.*")  # neither a column # nor a cell's #REF!

Rows = dict[str, dict[str, Any]]  # for each microphone's place in the file, its cells by their column's name


def read_array(description: str | Path, unit: str | None = None) -> np.ndarray:
    """Positions in metres, ``(channel, 3)``, from a file or from ``line:COUNT:SPACING`` or ``circle:COUNT:RADIUS``.

    A line runs along +x. A circle starts on +x and runs counter-clockwise. ``unit`` (m, cm, mm or in) applies to
    numbers that state none; without it they are metres, and refused if that makes the array suspiciously large.

    >>> read_array("line:3:5cm")[:, 0]
    array([-0.05,  0.  ,  0.05])
    """
    try:
        is_shorthand = re.match(r"(line|circle)\s*:", str(description), re.IGNORECASE)
        return _positions(*(_shorthand(str(description)) if is_shorthand else _file(Path(description))), unit)
    except (ValueError, yaml.YAMLError, csv.Error, RecursionError) as error:
        raise ValueError(f"array {description}: {' '.join(str(error).split())}") from None


def _shorthand(text: str) -> tuple[Rows, list[str]]:
    match = re.fullmatch(rf"(line|circle)\s*:\s*(\d+)\s*:\s*{_LENGTH.pattern}\s*", text.lower())
    if not match or not 2 <= int(match[2]) <= MAX_MICROPHONES or (size := float(match[3].replace(",", "."))) <= 0:
        raise ValueError("write line:COUNT:SPACING or circle:COUNT:RADIUS, such as line:4:5cm, for 2 or more")
    steps = np.arange(int(match[2]))
    points = size * (steps - steps.mean() if match[1] == "line" else np.exp(2j * np.pi * steps / len(steps)))
    return {str(k): {"x": str(point.real), "y": str(point.imag)} for k, point in enumerate(points)}, [match[4]]


def _file(path: Path) -> tuple[Rows, list[str]]:
    """The microphones, and the units that the file states for all of them."""
    if not path.is_file():
        raise ValueError("no such file, and not a shorthand such as line:4:5cm or circle:6:4cm")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"an array file may have at most {MAX_FILE_BYTES // 1000} kB")
    data = path.read_bytes()
    # Only digits and a few English words matter, so a label in a legacy code page does no harm.
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\N{MINUS SIGN}", "-").lower()
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        return _table(text.splitlines())
    # YAML includes JSON but for tabs. Its nodes keep repeated keys, and values as text: it would read 010 as octal.
    rows, units = _document(_plain(yaml.compose(text.expandtabs(2), yaml.BaseLoader)))
    return rows, units + _units_in(re.findall(r"(?:^|\s)#.*", text))


def _plain(node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return _named([str(key.value) for key, _ in node.value], [_plain(value) for _, value in node.value])
    return list(map(_plain, node.value)) if isinstance(node, yaml.SequenceNode) else node and node.value.strip()


def _named(names: list[str], values: list) -> dict[str, Any]:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{twice[0]!r} is used twice")
    return dict(zip(names, values, strict=False))


def _document(node: Any) -> tuple[Rows, list[str]]:
    units = []
    if isinstance(node, dict):
        units = [node.pop(key) for key in ("unit", "units") if key in node]
        if key := next(filter(None, map(_MICROPHONES.fullmatch, node)), None):
            units, node, others = [*units, key[1]], node.pop(key[0]), node
        else:
            axes = {name: node.pop(name) for name in list(node) if isinstance(node[name], list)}
            if len(set(map(len, axes.values()))) != 1 or not any(map(_AXIS.fullmatch, axes)):
                raise ValueError("expected the key mic_positions, or lists x, y and maybe z of one length")
            node, others = [_named(list(axes), list(row)) for row in zip(*axes.values(), strict=True)], node
        if not any(units) and (unknown := sorted(set(others) - {"name", "description", "comment"})):
            raise ValueError(f"{unknown[0]!r} is not understood, and may change the scale: remove it or add a unit")
    if not isinstance(node, list):
        raise ValueError("expected a list of [x, y, z], alone or under the key mic_positions")
    return {f"microphone {k}": row if isinstance(row, dict) else _bare(row) for k, row in enumerate(node)}, units


def _bare(cells: Any) -> dict[str, Any]:
    if not isinstance(cells, list) or len(cells) not in (2, 3):
        raise ValueError(f"expected x, y and maybe z with one microphone a row, or else a header, not {cells!s:.60}")
    return _named(list("xyz"), cells)


def _table(lines: list[str]) -> tuple[Rows, list[str]]:
    """Rows under a header that names x and y, or rows of bare numbers. Titles and comments may state a unit."""
    kept = [line.removeprefix("# ") if _HEADER.fullmatch(line) else _COMMENT.sub("", line) for line in lines]
    delimiter = max(";\t,", key=lambda mark: sum(mark in line for line in kept))
    spaced = (re.split(r"\s+(?![(\[])", line.strip()) for line in kept)  # x (mm) is one cell
    cells = csv.reader(kept, delimiter=delimiter) if delimiter in "".join(kept) else spaced
    rows = {k: row for k, raw in enumerate(cells) if any(row := [cell.strip() for cell in raw])}
    headers = [k for k, row in rows.items() if {"x", "y"} <= {axis[1] for axis in map(_AXIS.fullmatch, row) if axis}]
    titles = [k for k, row in rows.items() if sum(map(bool, row)) == 1 and not any(map(_LENGTH.fullmatch, row))]
    first = min(headers or set(rows) - set(titles), default=len(lines))
    if headers and all(re.fullmatch(rf"\W*({_UNIT}|in)?\W*", cell) for cell in rows.get(first + 1, ["no units"])):
        pairs = zip(rows[first], rows.pop(first + 1) + [""] * len(rows[first]), strict=False)
        rows[first] = [f"{name} {unit}".strip() for name, unit in pairs]
    notes = [line if k < first else line[len(kept[k]) :] for k, line in enumerate(lines) if k not in headers]
    body = {f"line {k + 1}": row for k, row in rows.items() if k >= first and not (headers and row == rows[first])}
    if not body:
        raise ValueError("no rows of x, y and z were found")
    names = rows[first] if headers else _unnamed_columns(list(body.values()))
    if long := [place for place, row in body.items() if any(row[len(names) :])]:
        raise ValueError(f"{long[0]} has more cells than the header; write decimals with a point, as in 0.05")
    return {place: _named(names, row + [""] * len(names)) for place, row in body.items()}, _units_in(notes)


def _unnamed_columns(rows: list[list[str]]) -> list[str]:
    if not any(map(_LENGTH.fullmatch, rows[0])):
        raise ValueError(f"the header must name the columns x, y and z, not {', '.join(rows[0])}")
    used = [column for column, cell in enumerate(max(rows, key=lambda row: sum(map(bool, row)))) if cell]
    if len(used) == 3 and {row[0] for row in rows} in ({str(k + one) for k in range(len(rows))} for one in (0, 1)):
        raise ValueError("the first column may be x or a microphone's number: add a header, such as x,y,z or mic,x,y")
    return [""] * used[0] + list(_bare((rows[0] + [""] * 3)[used[0] : used[-1] + 1]))


def _units_in(notes: list[str]) -> list[str]:
    """The units that comments name, but for those of a length such as '2 m from the wall'."""
    text = re.sub(rf"\d[ -]*({_UNIT})\b", "", "\n".join(notes))
    return re.findall(rf"(?<![^\W_])(?<!['.])(?:{_UNIT}|(?<=[(\[])in(?=[)\]])|(?<=[:=] )in$)\b", text, re.MULTILINE)


def _positions(rows: Rows, stated: list[str], default: str | None) -> np.ndarray:
    if not 2 <= len(rows) <= MAX_MICROPHONES:
        raise ValueError(f"an array has from 2 to {MAX_MICROPHONES} microphones, and this has {len(rows)}")
    _check_separators([str(cell) for row in rows.values() for name, cell in row.items() if _AXIS.fullmatch(name)])
    points = []
    for index, (place, row) in enumerate(rows.items()):
        try:
            points.append(_point(row, index, _agreed(*stated)))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if len(set(map(len, points))) > 1:
        raise ValueError("some microphones have a z and others have none")
    units, default = {unit for point in points for value, unit in point if value}, _agreed(default)
    if None in units and len(units) > 1 and not default:
        raise ValueError("some lengths have a unit and others have none")
    metres = np.array([[value * METRES_PER_UNIT[unit or default or "m"] for value, unit in point] for point in points])
    distances = np.linalg.norm(metres[:, None] - metres, axis=-1)
    spacing, width = distances[distances > 0].min(initial=distances.max()), distances.max()
    if None in units and not default and (spacing > LIKELY_SPACING or width > LIKELY_WIDTH):
        raise ValueError(
            f"in metres it would be {width:.4g} m across, so these look like centimetres or millimetres: "
            "state the unit, in the array or with --unit cm, mm or m"
        )
    if 0 < width < NARROWEST:
        raise ValueError(f"it would be only {1000 * width:.2g} mm across: is the unit right?")
    return np.pad(metres, ((0, 0), (0, 3 - metres.shape[1])))[_channel_order(list(rows.values()))]


def _check_separators(cells: list[str]) -> None:
    """A mark before exactly three digits may part thousands, unless another number shows that it parts decimals."""
    for mark, other in (",.", ".,"):
        marked = [cell for cell in cells if mark in cell]
        doubted = mark == "," or any(other in cell or re.fullmatch(r"-?[1-9]\d\d", cell) for cell in cells)
        if marked and doubted and all(re.match(r"[+-]?[1-9]\d{0,2}[.,]\d{3}(?!\d)", cell) for cell in marked):
            raise ValueError(f"the mark in {marked[0]!r} may part thousands or decimals: use only a decimal point")


def _point(row: dict[str, Any], index: int, unit: str | None) -> list[tuple[float, str | None]]:
    """Each coordinate with its unit, if one is stated. Other columns may hold words, or count the rows."""
    axes, unit = [], _agreed(unit, row.get("unit"), row.get("units"))
    for name, cell in row.items():
        length = _LENGTH.fullmatch(cell.strip()) if isinstance(cell, str) else None
        counts = re.fullmatch(r"\W*(id|index|no|nr|number)?\W*", name) and cell in (f"{index}", f"{index + 1}")
        if axis := _AXIS.fullmatch(name):
            if not length:
                raise ValueError(f"{cell!r:.60} is not a length" if cell else "a number is missing")
            value = float(length[1].replace(",", "."))
            axes.append((axis[1].replace("height", "z"), value, _agreed(length[2]) or _agreed(unit, axis[2])))
        elif (length or not isinstance(cell, str)) and not _CHANNEL.fullmatch(name) and not counts:
            raise ValueError(f"{name!r} is not understood: numbers must stand under x, y, z or channel")
    if (found := sorted(axis for axis, *_ in axes)) not in (["x", "y"], ["x", "y", "z"]):
        raise ValueError(f"expected x, y and maybe z, none of them twice, and found {', '.join(found) or 'none'}")
    return [(value, own) for _, value, own in sorted(axes)]


def _channel_order(rows: list[dict[str, Any]]) -> np.ndarray:
    for name in sorted({name for row in rows for name in row if _CHANNEL.fullmatch(name)}):  # channel before mic
        matches = [re.fullmatch(r"\D*(\d+)(?:[.,]0+)?", str(row.get(name))) for row in rows]
        if numbers := [int(match[1]) for match in matches if match]:
            if len(set(numbers)) < len(rows):
                raise ValueError(f"under {name!r}, two microphones have the same number or one has none")
            return np.argsort(numbers)
    return np.arange(len(rows))


def _agreed(*names: Any) -> str | None:
    if unknown := [name for name in names if name and not re.fullmatch(rf"(?![fd])({_UNIT}|in)", str(name))]:
        raise ValueError(f"the unit must be one of {', '.join(METRES_PER_UNIT)}, not {unknown[0]!r:.60}")
    units = {{"me": "m", "ce": "cm", "mi": "mm"}.get(name[:2], name[:2]) for name in names if name}
    if len(units) > 1:
        raise ValueError(f"the unit is given as both {' and '.join(sorted(units))}")
    return units.pop() if units else None
