"""Paired tables, labels in Markdown and LaTeX, and the command that a report gives for its worst scenes."""

import re
import shlex
from pathlib import Path

import fast_bss_eval
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import soundfile
from markdown_it import MarkdownIt
from test_sweep import rows, sweep

from torchbss.cli import main
from torchbss.experiments import report, store, tables

LABEL = r"[a] 50% & b_1 | \input{x} <i>*$~^#`"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "_draw", lambda *_: [])


def add(label, sdr, **settings):
    identity = {"method": {"label": label, "n_iter": settings.pop("n_iter", 1)}, "snr": 10} | settings
    name = store.add_cell(Path("run"), identity, len(sdr), ["sdr"], ["sdr"])
    store.Writer(Path("run"), identity).add([{"scene": k, "sdr": x} for k, x in enumerate(sdr) if not np.isnan(x)])
    return name


def test_differences_are_paired_within_each_condition_on_the_scenes_that_both_finished():
    rng = np.random.default_rng(0)
    base = {snr: rng.normal(snr, 5, 9) for snr in (0, 10)}
    mine = {snr: sdr + rng.normal(0.5, 0.5, 9) for snr, sdr in base.items()}
    mine[0][2] = np.nan
    for snr in base:
        add("base", base[snr], snr=snr), add("mine", mine[snr], snr=snr)
    assert report.main(["run", "--against", "base"]) == 0
    table = pd.read_csv("run/against.csv")
    tests = [scipy.stats.ttest_rel(mine[snr], base[snr], nan_policy="omit") for snr in base]
    assert table.scenes.tolist() == [8, 9] and table.snr.tolist() == [0, 10]
    for line, test in zip(table.itertuples(), tests, strict=True):
        assert (line.sdr - line.sdr_ci95, line.sdr + line.sdr_ci95) == pytest.approx(tuple(test.confidence_interval()))
    low, high = sorted(test.pvalue for test in tests)
    assert sorted(table.sdr_p) == pytest.approx([2 * low, max(2 * low, high)])
    assert f"${table.sdr[0]:.1f} \\pm {table.sdr_ci95[0]:.1f}$" in Path("run/against.tex").read_text()


def test_a_baseline_that_is_absent_or_not_unique_is_named(capsys):
    first, _, _ = add("base", [1, 2]), add("base", [2, 4], n_iter=2), add("mine", [5, 9])
    assert report.main(["run", "--against", "bass"]) == report.main(["run", "--against", "base"]) == 1
    absent, several = capsys.readouterr().err.splitlines()
    assert "choose from base, mine" in absent and first in several
    assert report.main(["run", "--against", first]) == 0
    assert pd.read_csv("run/against.csv").sdr.tolist() == [1.5, 5.5]


def test_a_label_stays_text_and_the_best_is_bold():
    add(LABEL, [3, 5]), add("two\nlines", [1, 2])
    assert report.main(["run"]) == 0
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(Path("run/summary.md").read_text())
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.type == "inline"]
    assert cells[3] == [("text", LABEL)] and cells[6] == [("text", "two lines")]
    assert ("strong_open", "") in cells[5] and ("strong_open", "") not in cells[8]
    escaped = r"{}[a] 50\% \& b\_1 \textbar{} \textbackslash{}input\{x\} \textless{}i\textgreater{}*\$"
    row = escaped + r"\textasciitilde{}\textasciicircum{}\#` & 2 & $\mathbf{4.0 \pm 12.7}$ \\"
    assert row in Path("run/summary.tex").read_text().splitlines()
    assert tables.heading("wer") == "WER (%)"


def test_the_command_for_the_worst_scene_writes_what_was_scored(capsys):
    assert sweep("out=my run; x") == 0
    capsys.readouterr()
    assert report.main(["my run; x", "--worst", "1"]) == 0
    (command,) = re.findall(r"torchbss (listen .*)", capsys.readouterr().out)
    assert main(shlex.split(command)) == 0
    worst = rows("my run; x").sort_values("sdr_improvement").iloc[0]
    folder = Path("my run; x/listen", f"{worst.cell}-{worst.scene}")
    for source, sdr in enumerate(worst.sdr_by_source):
        pair = (soundfile.read(folder / f"source{source}_{kind}.wav")[0][None] for kind in ("reference", "output"))
        assert fast_bss_eval.sdr(*pair)[0] == pytest.approx(sdr, abs=0.02)
