"""`torchbss scenes`: writes a sweep's scenes as a dataset, which `dataset.path=` and other programs read."""

import argparse
import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import hydra
import soundfile
import torch
from torch import Tensor
from tqdm import tqdm

from torchbss.experiments import datasets
from torchbss.experiments.app import CONF
from torchbss.experiments.config import Sweep
from torchbss.experiments.files import atomic
from torchbss.experiments.loading import prepared
from torchbss.experiments.overrides import describe, quoted, settings
from torchbss.io.messages import say


def write_wav(path: Path, signal: Tensor, sample_rate: int) -> None:
    """(channel, sample) or (sample,) as 32-bit floats, which keep any level."""
    with atomic(path) as file:
        soundfile.write(file, signal.numpy(force=True).T, sample_rate, "FLOAT", format="WAV")


def _write_scenes(sweep: Sweep, folder: Path, indices: list[int]) -> None:
    batch = sweep.mix(sweep.ingredients(indices))
    for scene, index in enumerate(indices):
        name = str(index).zfill(max(6, len(str(sweep.count - 1))))  # so that the names sort as the scenes do
        write_wav(folder / "mix" / f"{name}.wav", batch.mixture[scene], sweep.sample_rate)
        (folder / "mix" / f"{name}.json").write_text(json.dumps(datasets.details(batch, scene)))
        for source, reference in enumerate(batch.references[scene], 1):
            write_wav(folder / f"s{source}" / f"{name}.wav", reference, sweep.sample_rate)


def export(sweep: Sweep, folder: Path) -> None:
    """The folder appears whole or not at all."""
    if sweep.trials is not None or sweep.dataset.path is not None:
        raise ValueError("only simulated scenes can be written, not a dataset or instantaneous trials")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists; choose a new folder")
    sweep.check_scenes()
    (folder := folder.resolve()).parent.mkdir(parents=True, exist_ok=True)
    workers = min(torch.get_num_threads(), sweep.count // 20) if sweep.workers is None else sweep.workers
    with TemporaryDirectory(prefix=".torchbss-", dir=folder.parent) as hidden:
        draft = Path(hidden, "scenes")
        written = prepared(partial(_write_scenes, sweep, draft), ([index] for index in range(sweep.count)), workers)
        for _ in tqdm(written, total=sweep.count, unit="scene", disable=None):
            pass
        draft.replace(folder)


def main(argv: list[str]) -> int:
    about = "Write a sweep's scenes as mix/, s1/, s2/ and so on."
    parser = argparse.ArgumentParser("torchbss scenes", description=about)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new folder")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for torchbss sweep, one value each")
    parser.add_argument("--config-dir", type=Path, metavar="FOLDER", help="your own configs")
    options = parser.parse_intermixed_args(argv)
    if "=" in str(options.folder):
        parser.error(f"the folder comes first, and {options.folder} looks like a setting")
    own = [f"hydra.searchpath=[file://{options.config_dir.expanduser().resolve()}]"] if options.config_dir else []
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            sweep = settings(Sweep, hydra.compose("sweep", list(map(quoted, own + options.overrides))))
        export(sweep, options.folder.expanduser())
    except Exception as error:
        raise ValueError(describe(error).rpartition("ValueError: ")[2]) from None  # without a worker's traceback
    say(f"Wrote {sweep.count} scenes to {options.folder}")
    return 0
