"""`torchbss report`: a run's tables, with 95% confidence intervals over scenes, its figures and its worst scenes."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchbss.experiments import comparison, figures, store, tables
from torchbss.experiments.files import atomic, digest
from torchbss.io.messages import say

PRINTED = ("sdr", "sdr_improvement", "sir", "sir_improvement", "sar", "si_sdr_improvement", "ici")
Cells = dict[str, dict[str, Any]]


def _flatten(value: Any, key: str = "") -> dict[str, str]:
    if not isinstance(value, dict):
        return {key[1:]: f"{value:.12g}" if isinstance(value, float) else "null" if value is None else str(value)}
    return {path: leaf for name, item in value.items() for path, leaf in _flatten(item, f"{key}.{name}").items()}


def labels(cells: Cells) -> pd.DataFrame:
    """For each cell its method, and as many further settings as it takes to tell the cells apart."""
    settings = [_flatten(cell["config"] | {"versions": cell["versions"], "cell": name}) for name, cell in cells.items()]
    table = pd.DataFrame(settings, index=list(cells)).rename(columns={"method.label": "method"}).fillna("default")
    kept = ["method"]
    for key in sorted(table, key=lambda key: key in ("audio", "code", "cell") or key.startswith("versions")):
        if key not in kept and len(table[[*kept, key]].drop_duplicates()) > len(table[kept].drop_duplicates()):
            kept.append(key)
    return table[kept]


def _without(cell: dict[str, Any], *keys: str) -> str:
    return digest({key: value for key, value in cell["config"].items() if key not in keys})


def current(cells: Cells) -> Cells:
    """Without the cells that were run again since, with other code or with more metrics."""
    kept: Cells = {}
    later: dict[str, list[set[str]]] = {}
    for name, cell in reversed(cells.items()):
        twins, metrics = later.setdefault(_without(cell, "code", "metrics"), []), set(store.metrics(cell))
        if not any(metrics <= others for others in twins):
            kept[name] = cell
        twins.append(metrics)
    return dict(reversed(kept.items()))


class Results:
    """Some cells of a run. `limits` keeps each to its first so many scenes."""

    def __init__(self, run: Path, cells: Cells, limits: dict[str, int] | None = None) -> None:
        if not cells:
            raise ValueError(f"{run} holds no sweep")
        self.run, self.cells, self.limits = run, cells, limits or {}
        self.extras = list(dict.fromkeys(name for cell in cells.values() for name in store.metrics(cell)))
        self.scores = [*store.SCORES, *self.extras]

    def read(self, cell: str, columns: Sequence[str], kind: str = "rows") -> pd.DataFrame:
        table = store.read(self.run, kind, cell, ["scene", *columns]).to_pandas()
        table = table[table.scene < self.limits.get(cell, np.inf)]
        return table.drop_duplicates("scene").set_index("scene").sort_index()

    def _line(self, cell: str) -> dict[str, Any]:
        times = [f"{stage}_seconds" for stage in store.STAGES]
        rows = self.read(cell, [*self.scores, *times, "ici_curve"])
        reasons = self.read(cell, ["reason"], "failures").reason.drop(rows.index, errors="ignore")
        missing = max(0, self.limits.get(cell, int(self.cells[cell]["n_scenes"])) - len(rows) - len(reasons))
        line: dict[str, Any] = {"scenes": len(rows), "failed": len(reasons), "missing": missing}
        line["diverged"] = int((rows.ici_curve.notna() & rows.ici.isna()).sum())
        line |= tables.means(rows[self.scores]) | rows[times].mean().to_dict()
        # Cells of one condition hear the same scenes.
        line["condition"] = _without(self.cells[cell], "method", "prior", "code", "metrics", "recogniser")
        line["oracle"] = self.cells[cell]["config"]["method"].get("oracle", False)
        return line | {"reason": reasons.iloc[0] if len(reasons) else ""}

    def summary(self) -> pd.DataFrame:
        """One line a cell: its labels, counts, each score's mean and the half-width of its Student's t interval."""
        return labels(self.cells).join(pd.DataFrame.from_dict({name: self._line(name) for name in self.cells}, "index"))


def summarise(run: Path) -> pd.DataFrame:
    return Results(run, current(store.read_cells(run))).summary()


def _show(*texts: str) -> None:
    for line in "\n".join(texts).splitlines():
        say(line)


def _named(line: pd.Series) -> str:
    return " ".join(line.loc[:"scenes"][:-1])


def _show_worst(results: Results, summary: pd.DataFrame, baselines: dict[str, str], count: int) -> None:
    """By SDR improvement, or for a cell with a baseline by its loss against that."""
    # A folder whose name starts with a dash would be read as an option.
    run = shlex.quote(f"./{results.run}" if str(results.run).startswith("-") else str(results.run))
    for cell, line in summary.iterrows():
        gains, over = results.read(cell, ["sdr_improvement"]).sdr_improvement, "microphone 0"
        if cell in baselines:
            gains = gains - results.read(baselines[cell], ["sdr_improvement"]).sdr_improvement
            over = summary.method[baselines[cell]]
        if len(worst := gains.dropna().nsmallest(count)):
            say(f"Worst scenes of {_named(line)}, in dB of SDR over {over}:")
            _show(*(f"  {gain:6.1f}  torchbss listen {run} {cell} {scene}" for scene, gain in worst.items()))


def _draw(results: Results, summary: pd.DataFrame) -> list[Path]:
    done, drawn, cells = summary[summary.scenes > 0], {}, results.cells
    trials = [name for name in done.index if "trials" in cells[name]["config"]]
    if len(rooms := done.drop(trials)):
        names = [name for name in cells[rooms.index[-1]]["plot"] if rooms[name].notna().any()]
        drawn["scores.png"] = figures.scores(rooms, names or ["sdr"])
    if trials:
        curves = [results.read(name, ["ici_curve"]).ici_curve for name in trials]
        grid = figures.trial_grid([cells[name]["config"] for name in trials], curves)
        drawn |= {"convergence.png": figures.convergence(grid), "stability.png": figures.stability(grid)}
    for name, figure in drawn.items():
        with atomic(results.run / name) as file:
            figure.savefig(file, format="png")
    return [results.run / name for name in drawn]


def publish(
    results: Results, against: str | None = None, scores: Sequence[str] | None = None, n_worst: int = 0
) -> pd.DataFrame:
    """Print the tables, write them and the figures into the run, and return the summary."""
    summary = results.summary()
    if unknown := [name for name in scores or [] if name not in results.scores]:
        raise ValueError(f"{results.run} has no score {unknown[0]!r}: choose from {', '.join(results.scores)}")
    asked = [name for cell in reversed(results.cells.values()) for name in cell.get("table", PRINTED)]
    shown = scores or [name for name in dict.fromkeys(asked) if summary[name].notna().any()] or PRINTED
    baselines = {} if against is None else comparison.baselines(summary, against)

    _show_worst(results, summary, baselines, n_worst)
    _show(tables.text(summary, scores or [*PRINTED, *results.extras]))
    say("Means with 95% confidence intervals; i is the improvement over microphone 0.")
    for _, line in summary[summary.failed > 0].iterrows():
        say(f"failed: {_named(line)}: {line.reason}")
    written = tables.write(results.run / "summary", summary, shown)
    if baselines:
        paired = comparison.differences(summary, baselines, lambda cell: results.read(cell, results.scores))
        _show("", tables.text(paired, shown))
        say(
            f"Each method minus {against} on the same scenes; p is a paired t-test's, with Holm's correction by column."
        )
        written += tables.write(results.run / "against", paired, shown)
    say(f"Wrote {', '.join(map(str, written + _draw(results, summary)))}")
    return summary


def main(argv: list[str]) -> int:
    about = "Print a sweep's table, and write it as CSV, Markdown and LaTeX, with its figures."
    parser = argparse.ArgumentParser("torchbss report", description=about)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the sweep's `out` folder, finished or not")
    add("--against", metavar="METHOD", help="also give paired differences from this method, by its label or cell")
    add("--scores", nargs="+", metavar="NAME", help="the tables' columns (default: the sweep's `metrics`)")
    add("--worst", type=int, default=3, metavar="N", help="list so many worst scenes of each cell (default: 3)")
    add("--all", action="store_true", help="keep cells that were run again since, with other code or more metrics")
    options = parser.parse_args(argv)
    run = options.run.expanduser()
    try:
        cells = store.read_cells(run)
        results = Results(run, cells if options.all else current(cells))
        publish(results, options.against, options.scores, max(options.worst, 0))
    except (ValueError, OSError) as error:
        print(f"torchbss report: {error}", file=sys.stderr)
        return 1
    if n_old := len(cells) - len(results.cells):
        say(f"Left out {n_old} of {len(cells)} cells, which were run again since; --all shows them.")
    return 0
