"""A run's folder. A cell is one method in one condition, and is named by a digest of all that decides its rows.

cells/CELL.json                the settings
rows/CELL/SCENE.parquet        finished rows, from that scene on; never rewritten
rows/0-columns.parquet         no rows, and every cell's columns: pandas takes a folder's from its first file
failures/CELL/SCENE.parquet    reasons; a scene that has a row since is no longer failed

Within a format, settings and columns are only ever added. A column that a file lacks is read as empty.
"""

import json
import time
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from torchbss.experiments.files import atomic, digest

FORMAT = 1
BSS_EVAL = ("sdr", "sir", "sar", "si_sdr")
SCORES = (*BSS_EVAL, *(f"{name}_improvement" for name in BSS_EVAL), "ici")
STAGES = ("load", "mix", "separate", "score")
LISTS = ("azimuths", "sdr_by_source", "sir_by_source", "ici_curve")
SCHEMAS = {
    "rows": pa.schema(
        {"cell": pa.string(), "scene": pa.int64(), "name": pa.string(), "method": pa.string()}
        | dict.fromkeys([*SCORES, "rt60", *(f"{stage}_seconds" for stage in STAGES)], pa.float64())
        | dict.fromkeys(LISTS, pa.list_(pa.float64()))
        | {"device": pa.string(), "config": pa.string(), "versions": pa.string(), "format": pa.int64()}
    ),
    "failures": pa.schema({"cell": pa.string(), "scene": pa.int64(), "reason": pa.string(), "format": pa.int64()}),
}


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("torchbss", "torch", "numpy", "pyroomacoustics")}


def cell_name(identity: dict[str, Any]) -> str:
    return digest([identity, versions()["torchbss"], FORMAT])


def metrics(cell: dict[str, Any]) -> list[str]:
    """A cell's scores beyond those that every row has."""
    return cell["config"].get("metrics", [])


def _schema(kind: str, columns: Sequence[str]) -> pa.Schema:
    """With any further columns, which are scores."""
    further = [(name, pa.float64()) for name in dict.fromkeys(columns) if name not in SCHEMAS[kind].names]
    return pa.schema([*SCHEMAS[kind], *further])


def add_cell(run: Path, identity: dict[str, Any], n_scenes: int, plot: list[str], table: list[str]) -> str:
    name, shown = cell_name(identity), {"plot": plot, "table": table}
    cell = {"format": FORMAT, "config": identity, "versions": versions(), "n_scenes": n_scenes, **shown}
    with FileLock(run / "locks" / "cells"):
        with atomic(run / "cells" / f"{name}.json") as file:
            file.write(json.dumps(cell | {"order": time.time_ns()}, indent=1).encode())
        header = run / "rows" / "0-columns.parquet"
        columns = pq.read_schema(header).names if header.exists() else []
        with atomic(header) as file:
            pq.write_table(_schema("rows", [*columns, *metrics(cell)]).empty_table(), file)
    return name


def read_cells(run: Path) -> dict[str, dict[str, Any]]:
    """Every cell by name, in the order in which they were last asked for."""
    cells = {path.stem: json.loads(path.read_bytes()) for path in (run / "cells").glob("[!.]*.json")}
    if (newest := max((cell["format"] for cell in cells.values()), default=0)) > FORMAT:
        raise ValueError(f"{run} has format {newest}, and this torchbss reads up to {FORMAT}: upgrade it")
    return dict(sorted(cells.items(), key=lambda item: item[1]["order"]))


def read(run: Path, kind: str, cell: str, columns: Sequence[str]) -> pa.Table:
    """These columns of a cell's `rows` or `failures`."""
    empty = _schema(kind, columns).empty_table().select(columns)
    tables = [_read_file(path, columns) for path in _files(run, kind, cell)]
    return pa.concat_tables([empty, *tables], promote_options="default")


def _files(run: Path, kind: str, cell: str) -> list[Path]:
    return sorted((run / kind / cell).glob("[!.]*.parquet"))


def _read_file(path: Path, columns: Sequence[str]) -> pa.Table:
    try:
        file = pq.ParquetFile(path)
        return file.read([name for name in columns if name in file.schema_arrow.names], use_threads=False)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path} is damaged: delete it, and the sweep will make its rows again") from error


class Writer:
    """Adds to one cell. Other jobs may do so at once, on the same scenes too: each scene still gets one row."""

    def __init__(self, run: Path, identity: dict[str, Any]) -> None:
        self.run, self.cell, self.metrics = run, cell_name(identity), metrics({"config": identity})
        self._seen: set[Path] = set()
        self._done: set[int] = set()

    def done(self) -> set[int]:
        """The scenes that have a row by now."""
        for path in set(_files(self.run, "rows", self.cell)) - self._seen:
            self._done.update(_read_file(path, ["scene"])["scene"].to_pylist())
            self._seen.add(path)
        return self._done

    def add(self, records: list[dict[str, Any]]) -> None:
        """Rows, and failures, which have a `reason`."""
        self.done()  # most of the reading, before others have to wait for it
        with FileLock(self.run / "locks" / self.cell):
            done = self.done()
            new = [record | {"cell": self.cell, "format": FORMAT} for record in records if record["scene"] not in done]
            self._write("rows", [record for record in new if "reason" not in record], self.metrics)
            self._write("failures", [record for record in new if "reason" in record], [])

    def _write(self, kind: str, records: list[dict[str, Any]], columns: list[str]) -> None:
        if records:
            with atomic(self.run / kind / self.cell / f"{records[0]['scene']:09d}.parquet") as file:
                pq.write_table(pa.Table.from_pylist(records, _schema(kind, columns)), file)
