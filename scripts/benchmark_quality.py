"""The mean SDR of each method at its defaults, and of the best peer at its best frame, in simulated rooms."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas
import pyroomacoustics as pra
import torch
from ssspy.bss.fdica import AuxLaplaceFDICA
from torch import Tensor

import torchbss
from torchbss.experiments.corpus import Corpus
from torchbss.experiments.layouts import Array, Room
from torchbss.experiments.metrics import score
from torchbss.experiments.scenes import Batch, Scenes
from torchbss.stft import frame_size, istft, stft

GROUPS = ((2, 2), (3, 3), (4, 4), (2, 4))  # talkers and microphones
METHODS = ("auto", "blind", "fastmnmf2", "ilrma", "fdica", "map_ica", "auxiva")
PEER_FRAMES = (0.256, 0.512)  # seconds
# ILRMA and FDICA give one output a microphone, so they get the first n.
PEERS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "pyroomacoustics AuxIVA": lambda X, n: pra.bss.auxiva(X.T.copy(), n, 50, model="gauss").T,
    "pyroomacoustics ILRMA": lambda X, n: pra.bss.ilrma(X[:n].T.copy(), n, 50).T,
    "pyroomacoustics FastMNMF2": lambda X, n: pra.bss.fastmnmf2(X.T.copy(), n, 50).T,
    "ssspy AuxFDICA": lambda X, n: AuxLaplaceFDICA(record_loss=False)(X[:n].copy(), n_iter=50),
}


def ours(method: str, rate: int, batch: Batch, scene: int) -> Tensor:
    told = {"mic_positions": batch.mic_positions[scene], "azimuths": batch.azimuths[scene]}
    options = told if method == "map_ica" else {}
    return torchbss.separate(batch.mixture[scene], rate, batch.references.shape[1], method, **options)


def peer(name: str, n_fft: int, batch: Batch, scene: int) -> Tensor:
    np.random.seed(0)
    x, references = batch.mixture[scene].double(), batch.references[scene]
    try:
        return istft(torch.tensor(PEERS[name](stft(x, n_fft).numpy(), len(references))), x.shape[-1]).float()
    except np.linalg.LinAlgError:  # a peer's crashes are left out of its mean
        return references * torch.nan


def mean_sdr(separate: Callable[[Batch, int], Tensor], batch: Batch) -> Tensor:
    """Of each scene."""
    estimates = torch.stack([separate(batch, scene) for scene in range(len(batch.mixture))])
    return score(estimates, batch.references)["sdr"].mean(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help="a folder of speech; the default is the demo voices")
    parser.add_argument("--scenes", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--rate", type=int, default=16000)
    parser.add_argument("--methods", nargs="*", default=METHODS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    table = {}
    for talkers, mics in GROUPS:
        room, array, corpus = Room(rt60=(0.2, 0.4)), Array(n_mics=mics, spacing=(0.04, 0.1)), Corpus(options.corpus)
        scenes = Scenes(talkers, options.seconds, options.rate, room=room, array=array, corpus=corpus)
        batch = scenes.batch(range(options.scenes))
        column = {name: float(mean_sdr(partial(ours, name, options.rate), batch).mean()) for name in options.methods}
        for name in options.peers:
            runs = (partial(peer, name, frame_size(seconds, options.rate)) for seconds in PEER_FRAMES)
            column[name] = max(float(mean_sdr(run, batch).nanmean()) for run in runs)
        table[f"{talkers} talkers, {mics} microphones"] = column
    print(pandas.DataFrame(table).to_markdown(floatfmt=".1f"))


if __name__ == "__main__":
    main()
