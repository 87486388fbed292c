"""Means and their intervals as text, Markdown, LaTeX and CSV. Whatever a label holds, it stays text in each."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from torchbss.experiments.files import atomic
from torchbss.experiments.store import SCORES


class Style(NamedTuple):
    title: str
    unit: str
    number: str  # its format
    best: str | None  # "max" or "min"


STYLES = {
    "ici": Style("ICI", "dB", ".1f", "min"),
    "stoi": Style("STOI", "", ".3f", "max"),
    "estoi": Style("ESTOI", "", ".3f", "max"),
    "pesq": Style("PESQ", "", ".2f", "max"),
    "wer": Style("WER", "%", ".1f", "min"),
    "der": Style("DER", "%", ".1f", "min"),
    "time": Style("RTF", "", ".4f", "min"),
}
LATEX = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def style(score: str) -> Style:
    """How a score is shown.

    >>> style("si_sdr_improvement").title
    'SI-SDRi'
    """
    if score in SCORES and score not in STYLES:
        return Style(score.upper().replace("_IMPROVEMENT", "i").replace("_", "-"), "dB", ".1f", "max")
    return STYLES.get(score, Style(score, "", ".4g", None))


def heading(score: str) -> str:
    title, unit, *_ = style(score)
    return f"{title} ({unit})" if unit else title


def means(rows: pd.DataFrame) -> dict[str, float]:
    """Each column's mean, and as NAME_ci95 the half-width of its 95% Student's t interval."""
    found: dict[str, float] = {}
    for name, values in rows.astype(float).items():
        found |= {str(name): values.mean(), f"{name}_ci95": stdtrit(values.count() - 1, 0.975) * values.sem()}
    return found


class Dialect(NamedTuple):
    escape: Callable[[str], str]
    plus_minus: str
    number: str
    bold: str


def _latex_text(text: str) -> str:
    # At the start of a row, these would be arguments of the line break or rule before it.
    return "{}" * text.lstrip().startswith(("[", "(", "*")) + text.translate(str.maketrans(LATEX))


_TEXT = Dialect(str, " +/- ", "{}", "{}")
_MARKDOWN = Dialect(lambda text: re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", text), " ± ", "{}", "**{}**")
_LATEX = Dialect(_latex_text, r" \pm ", "${}$", r"$\mathbf{{{}}}$")


def _cells(table: pd.DataFrame, scores: Sequence[str], dialect: Dialect) -> list[list[str]]:
    """The header and the rows. `table` has labels, then `scenes` and other counts, then each score's columns.

    Without p values, the best mean among the rows of each `condition` is bold, oracles aside.
    """

    def text(value: Any) -> str:
        return dialect.escape("".join(letter if letter.isprintable() else " " for letter in str(value)))

    counts = [name for name in ("failed", "missing", "diverged") if name in table and table[name].any()]
    columns = [[text(name), *map(text, table[name])] for name in [*table.loc[:, :"scenes"], *counts]]
    for name in (name for name in scores if name in table and table[name].notna().any()):
        _, _, number, best = style(name)
        is_best = pd.Series(False, table.index)
        if best and "condition" in table:
            rivals = (fair := table[name].mask(table.oracle)).groupby(table.condition)
            is_best = (fair == rivals.transform(best)) & (rivals.transform("count") > 1)
        columns.append([text(heading(name))])
        for mean, half_width, bold in zip(table[name], table[f"{name}_ci95"], is_best, strict=True):
            value = dialect.plus_minus.join(f"{x:z{number}}" for x in (mean, half_width) if not np.isnan(x))
            columns[-1].append((dialect.bold if bold else dialect.number).format(value) if value else "-")
        if f"{name}_p" in table:
            tests = ("-" if np.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}" for p in table[f"{name}_p"])
            columns.append(["p", *map(text, tests)])
    return [list(row) for row in zip(*columns, strict=True)]


def text(table: pd.DataFrame, scores: Sequence[str]) -> str:
    header, *rows = _cells(table, scores, _TEXT)
    return pd.DataFrame(rows, columns=header).to_string(index=False)


def _alignment(table: pd.DataFrame, width: int) -> str:
    return ("l" * (len(table.loc[:, :"scenes"].columns) - 1)).ljust(width, "r")


def markdown(table: pd.DataFrame, scores: Sequence[str]) -> str:
    header, *rows = _cells(table, scores, _MARKDOWN)
    rule = [{"l": ":--", "r": "--:"}[side] for side in _alignment(table, len(header))]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def latex(table: pd.DataFrame, scores: Sequence[str]) -> str:
    """A tabular, which needs the booktabs package."""
    cells = _cells(table, scores, _LATEX)
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    opening = rf"\begin{{tabular}}{{{_alignment(table, len(cells[0]))}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky and np.isnan(pd.to_numeric(value, "coerce")) else value


def write_csv(path: Path, table: pd.DataFrame) -> None:
    with atomic(path) as file:
        table.map(_inert).to_csv(file, index=False, errors="backslashreplace")


def write(stem: Path, table: pd.DataFrame, scores: Sequence[str]) -> list[Path]:
    """Every column as CSV, and these scores as Markdown and LaTeX."""
    paths = [stem.with_suffix(suffix) for suffix in (".csv", ".md", ".tex")]
    write_csv(paths[0], table.reset_index(names="cell"))
    for path, render in zip(paths[1:], (markdown, latex), strict=True):
        with atomic(path) as file:
            file.write(render(table, scores).encode())
    return paths
