"""What lossy formats cost: the command's SDR on simulated stereo scenes, saved in each format."""

import tempfile
from pathlib import Path

import numpy as np
import soundfile

import torchbss
from torchbss.experiments.layouts import Room
from torchbss.experiments.metrics import score
from torchbss.experiments.scenes import Scenes

RATE, SECONDS, SCENES = 16000, 8, 6
FORMATS = {"FLAC": ("FLAC", "PCM_16"), "MP3": ("MP3", None), "Vorbis": ("OGG", "VORBIS"), "Opus": ("OGG", "OPUS")}


def main() -> None:
    batch = Scenes(seconds=SECONDS, room=Room(rt60=0.2)).batch(list(range(SCENES)))
    print("| Format | kbit/s | SDR (dB) |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (container, subtype) in FORMATS.items():
            path, rows = Path(folder, name), []
            for mixture, references in zip(batch.mixture.numpy(), batch.references.numpy(), strict=True):
                soundfile.write(path, 0.5 * mixture.T / np.abs(mixture).max(), RATE, subtype, format=container)
                sources = torchbss.separate(soundfile.read(path, mixture.shape[1], dtype="float32")[0].T, RATE, 2)
                rows.append([path.stat().st_size / 125 / SECONDS, float(score(sources, references)["sdr"].mean())])
            print("| {} | {:.0f} | {:.1f} |".format(name, *np.mean(rows, 0)))


if __name__ == "__main__":
    main()
