"""The default ICA beside FastICA and Picard, each with its own defaults and stopping rule.

Times are CPU times, so run it on one thread: OMP_NUM_THREADS=1 python scripts/benchmark_ica.py
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from picard import picard
from sklearn.decomposition import FastICA

import torchbss
from torchbss.experiments.metrics import ici

Draw = Callable[[np.random.Generator, int], np.ndarray]
SOURCES: dict[str, list[Draw]] = {
    "peaky and flat": [lambda rng, n: rng.laplace(size=n), lambda rng, n: rng.uniform(-1, 1, n)],
    "peaky": [lambda rng, n: rng.laplace(size=n)],
    "flat": [lambda rng, n: rng.uniform(-1, 1, n)],
}


def by_fastica(x: np.ndarray) -> np.ndarray:
    (ica := FastICA(random_state=0)).fit_transform(x.T)
    return ica.components_


def by_picard(x: np.ndarray) -> np.ndarray:
    whitener, rotation, _ = picard(x, random_state=0)
    return rotation @ whitener


# Each computes the sources too, and returns the filters.
METHODS = {"torchbss": lambda x: torchbss.ICA().solve(x).filters.numpy(), "FastICA": by_fastica, "Picard": by_picard}


def trial(kinds: list[Draw], channels: int, samples: int, seed: int, repeats: int) -> dict[str, float]:
    rng = np.random.default_rng([channels, seed])
    sources = np.array([kinds[k % len(kinds)](rng, samples) for k in range(channels)])
    mixing = rng.normal(size=(channels, channels))
    x, found = mixing @ (sources / sources.std(1, keepdims=True)), {}
    for name, method in METHODS.items():
        times = []
        for _ in range(repeats):
            start = time.process_time()
            filters = method(x)
            times.append(time.process_time() - start)
        found[f"{name} ms"] = 1000 * min(times)
        found[f"{name} dB"] = 10 * np.log10(ici(torch.tensor(filters @ mixing)).item() / channels)
    return found | {f"over {name}": found[f"{name} ms"] / found["torchbss ms"] for name in list(METHODS)[1:]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--samples", type=int, default=30000)
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args()
    medians = {
        (name, n): pd.DataFrame(
            trial(kinds, n, options.samples, seed, repeats=max(64 // n, 2)) for seed in range(options.trials)
        ).median()
        for n in options.channels
        for name, kinds in SOURCES.items()
    }
    print("Medians over the trials; dB is an output's mean interference.")
    print(pd.DataFrame(medians).T.round(1).to_string())
