"""`torchbss score`: scores a folder of separated files against a dataset's references."""

import argparse
import re
from collections import Counter
from pathlib import Path

import pandas as pd
import torch
from tqdm import tqdm

from torchbss.core.devices import choose_device
from torchbss.experiments import measures, store, tables
from torchbss.experiments.datasets import Dataset, Example, read_together, stacked
from torchbss.experiments.evaluation import Scorer
from torchbss.experiments.metrics import usable
from torchbss.io.audio import audio_files
from torchbss.io.messages import complain, say


def find_outputs(folder: Path, names: list[str]) -> dict[str, list[Path]]:
    """Each recording's outputs: NAME_LABEL.wav as `torchbss separate` writes them, or s1/NAME.wav, s2/NAME.wav."""
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"several recordings are called {twice[0]}: give the manifest a column `id` that differs")
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    outputs: dict[str, list[Path]] = {name: [] for name in names}
    for path in audio_files(folder):
        stem = path.relative_to(folder).with_suffix("").as_posix()
        # The longest name first, since take_1 starts as take does.
        owners = [stem[: gap.start()] for gap in reversed(list(re.finditer("_", stem)))]
        owners = [*re.findall(r"^s\d+/(.*)", stem), *owners]
        owner = next((name for name in owners if name in outputs), None)
        if owner and not re.fullmatch(r"_(background|image\d+)", stem.removeprefix(owner)):
            outputs[owner].append(path)
    if not any(outputs.values()):
        raise ValueError(f"{folder} holds no outputs, such as {names[0]}_source0.wav or s1/{names[0]}.wav")
    return outputs


def _estimates(paths: list[Path], example: Example) -> torch.Tensor:
    n_sources, length = example.references.shape
    if not paths:
        raise ValueError("there are no outputs")
    signals, rate = read_together(paths)
    if len(estimates := torch.cat(signals)) != len(paths):
        raise ValueError(f"each output needs one channel, and {len(paths)} files have {len(estimates)}")
    if (estimates.shape[1], rate) != (length, example.sample_rate):
        wanted = f"{length} at {example.sample_rate} Hz"
        raise ValueError(f"the outputs have {estimates.shape[1]} samples at {rate} Hz, the references {wanted}")
    if len(estimates := estimates[usable(estimates)]) < n_sources:
        raise ValueError(f"there are {len(estimates)} outputs with sound for {n_sources} sources")
    return estimates


def score_files(folder: Path, dataset: Dataset, scorer: Scorer) -> pd.DataFrame:
    """A row for each recording: its scores, or a `reason`."""
    outputs, rows = find_outputs(folder, [entry.name for entry in dataset.entries]), []
    for index, (name, paths) in enumerate(tqdm(outputs.items(), unit="recording", disable=None)):
        row = {"name": name, "outputs": len(paths), "reason": ""}
        try:
            batch = stacked([example := dataset[index]], torch.device(scorer.device))
            (scores,) = scorer(_estimates(paths, example)[None].to(scorer.device), batch)
            row |= {key: scores[key] for key in (*store.SCORES, *scorer.measures) if key in scores}
            row |= {f"sdr_{source + 1}": value for source, value in enumerate(scores["sdr_by_source"])}
        except ValueError as error:
            complain(f"{name}: {error}")
            row["reason"] = str(error)
        rows.append(row)
    return pd.DataFrame(rows)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("torchbss score", description="Score separated files against their references.")
    add = parser.add_argument
    add("outputs", type=Path, metavar="OUTPUTS", help="a folder of NAME_source0.wav and so on, or of s1/NAME.wav")
    add("references", metavar="REFERENCES", help="a folder with s1, s2 and perhaps mix; or a CSV manifest")
    add("--csv", type=Path, metavar="FILE", help="write a row for each recording")
    add("--metrics", nargs="+", default=[], metavar="NAME", help="also stoi, estoi, pesq, wer, der or module.function")
    add("--mixtures", metavar="FOLDER", help="the subfolder of mixtures, if there are several")
    add("--sources", nargs="+", metavar="FOLDER", help="the subfolders of references (default: s1, s2 and so on)")
    add("--channel", type=int, default=0, metavar="N", help="of the mixtures and references (default: 0)")
    add("--recogniser", default=measures.RECOGNISER, metavar="MODEL", help="for wer (default: %(default)s)")
    add("--device", help="cpu, cuda, cuda:1 and so on (default: cuda if there is one)")
    add("--overwrite", action="store_true", help="replace the CSV file if it exists")
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    if "time" in (metrics := " ".join(options.metrics).replace(",", " ").split()):
        raise ValueError("only a sweep can measure time: files do not say how long they took")
    if (csv := options.csv and options.csv.expanduser()) and csv.exists() and not options.overwrite:
        raise ValueError(f"{csv} exists; add --overwrite or choose another name")
    dataset = Dataset(options.references, options.mixtures, options.sources, [options.channel])
    scorer = Scorer(metrics, options.recogniser, choose_device(options.device))
    rows = score_files(options.outputs.expanduser(), dataset, scorer)

    n_failed, scores = (
        int((rows.reason != "").sum()),
        [name for name in (*store.SCORES, *scorer.measures) if name in rows],
    )
    summary = pd.DataFrame([{"scenes": len(rows) - n_failed, "failed": n_failed} | tables.means(rows[scores])])
    for line in tables.text(summary, [name for name in scores if name not in ("sar_improvement", "ici")]).splitlines():
        say(line)
    if csv:
        tables.write_csv(csv, rows)
    return int(n_failed > 0)
