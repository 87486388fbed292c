"""Time and peak memory of `torchbss separate` on long meetings of 8 channels, with nothing told.

python scripts/benchmark_meetings.py --minutes 12 120
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

from torchbss.experiments.behaviour import Turns
from torchbss.experiments.corpus import Corpus
from torchbss.experiments.layouts import Array, Room
from torchbss.experiments.scenes import Scenes


def separated(path: Path) -> tuple[float, float, int]:
    """Seconds, GiB, and the talkers found."""
    out, start = path.with_suffix(""), time.perf_counter()
    command = [Path(sys.executable).with_name("torchbss"), "separate", path, "-o", out, "--device", "cpu"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 2**20, len(list(out.glob("*.wav")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, nargs="+", default=[12, 120])
    parser.add_argument("--corpus", help="a folder of speech (default: the demo voices)")
    arguments = parser.parse_args()
    places = {"array": Array("circle", 8, 0.06), "room": Room(rt60=0.4, sector=(0, 360))}
    turns = Turns(seconds=(2, 12), gap=(-1.5, 1))
    minute = Scenes(4, 60, snr=20, turns=turns, corpus=Corpus(arguments.corpus), **places).batch([0]).mixture[0].numpy()
    print("| Minutes | Talkers found, of 4 | Times real time | Peak GiB |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        for run, minutes in enumerate([1, *arguments.minutes]):
            with soundfile.SoundFile(path := Path(folder, f"{run}.wav"), "w", 16000, 8, "PCM_16") as file:
                for _ in range(minutes):
                    file.write(minute.T / (2 * np.abs(minute).max()))
            seconds, memory, count = separated(path)
            if run:  # the first compiles
                print(f"| {minutes} | {count} | {60 * minutes / seconds:.0f} | {memory:.2f} |", flush=True)


if __name__ == "__main__":
    main()
