"""Paired comparisons: methods that heard the same scenes are compared scene by scene."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import stdtr

from torchbss.experiments import tables


def baselines(summary: pd.DataFrame, against: str) -> dict[str, str]:
    """For each other cell, the cell of the method `against` that heard the same scenes."""
    chosen = summary[(summary.method == against) | (summary.index == against)]
    if chosen.empty:
        raise ValueError(
            f"there is no method {against!r} in this run: choose from {', '.join(summary.method.unique())}"
        )
    if len(twins := chosen[chosen.duplicated("condition", keep=False)]):
        cells = ", ".join(twins.index)
        raise ValueError(f"{against} has several cells on the same scenes: name one of {cells}, as in summary.csv")
    partners = summary.drop(chosen.index).condition.map(dict(zip(chosen.condition, chosen.index, strict=True))).dropna()
    if partners.empty:
        raise ValueError(f"no other method of this run heard the same scenes as {against}")
    return partners.to_dict()


def holm(p: pd.Series) -> pd.Series:
    """p values adjusted for being several (Holm, 1979).

    >>> holm(pd.Series([0.04, 0.01, 0.03])).round(2).tolist()
    [0.06, 0.03, 0.06]
    """
    rising = p.dropna().sort_values()
    return (rising * np.arange(len(rising), 0, -1)).cummax().clip(upper=1).reindex(p.index)


def differences(summary: pd.DataFrame, baselines: dict[str, str], read: Callable[[str], pd.DataFrame]) -> pd.DataFrame:
    """Each cell minus its baseline, on the scenes that both finished: means, intervals, and a t-test's NAME_p."""
    lines = {}
    for cell, baseline in baselines.items():
        own, other = read(cell).align(read(baseline), join="inner", axis=0)
        gains = own - other
        lines[cell] = {"scenes": len(gains), "against": baseline} | tables.means(gains)
        t = (gains.mean() / gains.sem()).mask((gains == 0).all() & (len(gains) > 1), 0)
        lines[cell] |= (2 * stdtr(gains.count() - 1.0, -t.abs())).add_suffix("_p").to_dict()
    paired = pd.DataFrame.from_dict(lines, "index")
    tests = [f"{name}_p" for name in gains]
    paired[tests] = paired[tests].apply(holm)
    return summary.loc[list(lines), :"scenes"].drop(columns="scenes").join(paired)
