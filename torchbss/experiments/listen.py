"""`torchbss listen`: separates one scene of a run again, and writes it as audio."""

import argparse
from pathlib import Path

import torch

from torchbss.core.devices import choose_device
from torchbss.experiments import store
from torchbss.experiments.config import Sweep
from torchbss.experiments.export import write_wav
from torchbss.experiments.metrics import score
from torchbss.experiments.overrides import describe
from torchbss.io.messages import say


@torch.no_grad()
def listen(run: Path, cell: str, scene: int, device: torch.device) -> None:
    if cell not in (cells := store.read_cells(run)):
        raise ValueError(f"{run} has no cell {cell}: the first column of its summary.csv lists them")
    if "trials" in (identity := cells[cell]["config"]):
        raise ValueError("instantaneous trials have no audio")
    sweep = Sweep.from_identity(identity, out=str(run), metrics=[])
    if scene < 0 or (sweep.dataset.path is not None and scene >= sweep.count):
        raise ValueError(f"there is no scene {scene}")
    (batch,) = sweep.batches([sweep.inputs(scene)], device)
    estimates = sweep.separate(sweep.load_method(device), batch)
    scores = score(estimates, batch.references)

    folder = run / "listen" / f"{cell}-{scene}"
    write_wav(folder / "mixture.wav", batch.mixture[0], batch.sample_rate)
    for source, output in enumerate(scores["order"][0]):
        write_wav(folder / f"source{source}_reference.wav", batch.references[0, source], batch.sample_rate)
        write_wav(folder / f"source{source}_output.wav", estimates[0, output], batch.sample_rate)
    rows = store.read(run, "rows", cell, ["scene", "sdr"]).to_pydict()
    stored = dict(zip(rows["scene"], rows["sdr"], strict=True))
    # The two differ if the code or the audio has changed since.
    before = f"; its row has {stored[scene]:.1f} dB" if scene in stored else ""
    say(f"Wrote {folder}: SDR {scores['sdr'].mean():.1f} dB{before}")


def main(argv: list[str]) -> int:
    about = "Write one scene's mixture, references and outputs. Run it in the folder where the sweep was started."
    parser = argparse.ArgumentParser("torchbss listen", description=about)
    parser.add_argument("run", type=Path, metavar="RUN", help="the sweep's `out` folder")
    parser.add_argument("cell", metavar="CELL", help="as the report prints it")
    parser.add_argument("scene", type=int, metavar="SCENE")
    parser.add_argument("--device", help="cpu, cuda, cuda:1 and so on (default: cuda if there is one)")
    options = parser.parse_args(argv)
    try:
        listen(options.run.expanduser(), options.cell, options.scene, choose_device(options.device))
    except Exception as error:  # a user's method may raise anything
        raise ValueError(describe(error)) from None
    return 0
