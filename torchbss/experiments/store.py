"""A run's folder. A cell is one method in one condition, and is named by a digest of all that decides its rows.

cells/CELL.json                the settings
rows/CELL/SCENE.parquet        finished rows, from that scene on; never rewritten
failures/CELL/SCENE.parquet    reasons; a scene that has a row since is no longer failed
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

from torchbss.experiments.files import atomic, digest

FORMAT = 1
BSS_EVAL = ("sdr", "sir", "sar", "si_sdr")
SCORES = (*BSS_EVAL, *(f"{name}_improvement" for name in BSS_EVAL), "ici")
STAGES = ("load", "mix", "separate", "score")
LISTS = ("azimuths", "sdr_by_source", "sir_by_source", "ici_curve")
SCHEMAS = {
    "rows": pa.schema(
        {"cell": pa.string(), "scene": pa.int64(), "method": pa.string()}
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


def add_cell(run: Path, identity: dict[str, Any], n_scenes: int, plot: list[str]) -> str:
    name = cell_name(identity)
    cell = {"format": FORMAT, "config": identity, "versions": versions(), "n_scenes": n_scenes, "plot": plot}
    with atomic(run / "cells" / f"{name}.json") as file:
        file.write(json.dumps(cell | {"order": time.time_ns()}, indent=1).encode())
    return name


def read_cells(run: Path) -> dict[str, dict[str, Any]]:
    """Every cell by name, in the order in which they were last asked for."""
    cells = {path.stem: json.loads(path.read_bytes()) for path in (run / "cells").glob("[!.]*.json")}
    if (newest := max((cell["format"] for cell in cells.values()), default=0)) > FORMAT:
        raise ValueError(f"{run} has format {newest}, and this torchbss reads up to {FORMAT}: upgrade it")
    return dict(sorted(cells.items(), key=lambda item: item[1]["order"]))


def write(run: Path, kind: str, cell: str, records: list[dict[str, Any]]) -> None:
    """Add a file of `rows` or `failures`."""
    if records:
        table = pa.Table.from_pylist([record | {"cell": cell, "format": FORMAT} for record in records], SCHEMAS[kind])
        with atomic(run / kind / cell / f"{records[0]['scene']:09d}.parquet") as file:
            pq.write_table(table, file)


def read(run: Path, kind: str, cell: str, columns: Sequence[str]) -> pa.Table:
    """These columns of a cell's `rows` or `failures`."""
    tables = [SCHEMAS[kind].empty_table().select(columns)]
    for path in sorted((run / kind / cell).glob("[!.]*.parquet")):
        try:
            tables.append(pq.ParquetFile(path).read(columns, use_threads=False))
        except pa.ArrowInvalid as error:
            raise ValueError(f"{path} is damaged: delete it, and the sweep will make its rows again") from error
    return pa.concat_tables(tables)
