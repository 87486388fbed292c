"""The figures of a report. Each function returns a matplotlib Figure and leaves pyplot's state alone."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from torchbss.experiments.tables import heading

# Labels are the user's text, never mathtext.
styled = rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False})


@styled
def scores(summary: pd.DataFrame, names: list[str]) -> Figure:
    """Bars with confidence intervals: a panel for each score, a group for each condition, a colour for each method."""
    settings = summary.columns[1 : summary.columns.get_loc("scenes")]
    texts = ["\n".join(f"{key} = {line[key][-30:]}" for key in settings) for _, line in summary.iterrows()]
    (condition, conditions), (method, methods) = pd.factorize(np.array(texts)), pd.factorize(summary.method)
    width = 0.8 / len(methods)
    inches = np.clip(2.5 + len(conditions) * max(1.3, 0.3 * len(methods)), 6, 40)
    figure = Figure((inches, 0.6 + 2.4 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(len(names), sharex=True, squeeze=False)[:, 0], names, strict=True):
        bars = []
        for index in range(len(methods)):
            lines, x = summary[method == index], condition[method == index] + width * (index + 0.5) - 0.4
            bars.append(axes.bar(x, lines[name], 0.9 * width, yerr=lines[f"{name}_ci95"], error_kw={"linewidth": 0.8}))
        axes.set(ylabel=heading(name), xticks=range(len(conditions)), xticklabels=conditions, axisbelow=True)
        axes.grid(axis="y", alpha=0.3)
    figure.legend(bars, methods, loc="outside right upper", frameon=False)
    return figure


def trial_grid(configs: list[dict[str, Any]], curves: list[pd.Series]) -> pd.DataFrame:
    """One line for each trial of each cell: update, step, level, trial, curve and final ICI (inf if it diverged)."""
    lines = [
        (options.get("update", "default"), options.get("step_size", 0), config["trials"]["level"], trial, curve)
        for config, cell in zip(configs, curves, strict=True)
        for options in [config["method"]["options"]]
        for trial, curve in cell.items()
    ]
    grid = pd.DataFrame(lines, columns=["update", "step", "level", "trial", "curve"])
    return grid.assign(final=grid.curve.str[-1].fillna(np.inf))


def _mean_power(decibels: Any, axis: int | None = None) -> Any:
    return 10 * np.log10(np.mean(10 ** (np.asarray(decibels) / 10), axis))


@styled
def convergence(grid: pd.DataFrame) -> Figure:
    """Mean ICI by iteration at the level nearest 0 dB. As in the paper, each trial has its own best step size."""
    figure = Figure((5, 3), layout="constrained")
    axes, level = figure.subplots(), min(grid.level, key=abs)
    stable = grid[(grid.level == level) & np.isfinite(grid.final)]
    for update, lines in stable.groupby("update", sort=False):
        best = lines.loc[lines.curve.map(np.mean).groupby(lines.trial).idxmin()]
        length = best.curve.map(len).min()
        curve = _mean_power(np.stack([curve[:length] for curve in best.curve]), 0)
        axes.plot(curve, label=f"{update}, {len(best)} trials: {curve[-1]:.1f} dB")
    axes.set(xlabel="iteration", ylabel="ICI (dB)", title=f"input level {level:g} dB")
    axes.grid(alpha=0.3)
    if len(stable):
        axes.legend(frameon=False)
    return figure


@styled
def stability(grid: pd.DataFrame) -> Figure:
    """Final ICI by step size and input level, and the share of trials that diverged."""
    updates = grid.groupby("update", sort=False)
    figure = Figure((1 + 3.8 * len(updates), 3.3), layout="constrained")
    for axes, (update, lines) in zip(figure.subplots(1, len(updates), squeeze=False)[0], updates, strict=True):
        finals = lines.groupby(["level", "step"]).final
        ici = finals.agg(lambda x: _mean_power(x[x < np.inf]) if x.min() < np.inf else np.nan).unstack()
        diverged = finals.agg(lambda x: np.isinf(x).mean()).unstack().to_numpy()
        colours = colormaps["RdYlBu_r"].with_extremes(bad="0.75")
        image = axes.imshow(ici, cmap=colours, vmin=-25, vmax=25, origin="lower", aspect="auto")
        for (row, column), value in np.ndenumerate(ici):
            parts = [f"{value:.0f}"] * (not np.isnan(value))
            parts += [f"{diverged[row, column]:.0%}\ndiverge"] * int(diverged[row, column] > 0)
            axes.text(column, row, "\n".join(parts), ha="center", va="center", fontsize=7)
        axes.set_xticks(range(ici.shape[1]), [f"{step:g}" for step in ici.columns])
        axes.set_yticks(range(ici.shape[0]), [f"{level:g}" for level in ici.index])
        axes.set(xlabel="step size", ylabel="input level (dB)", title=update)
    figure.colorbar(image, ax=figure.axes, label="final ICI (dB)")
    return figure
