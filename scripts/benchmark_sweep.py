"""Time `torchbss sweep` against a plain pyroomacoustics loop (simulate, separate, score) on the same scenes.

    python scripts/benchmark_sweep.py [--scenes 200] [--loop-scenes 200] [cold cached loop memory]
    python scripts/benchmark_sweep.py gpu --scenes 20000 [--methods auxiva blind auto]

Sweeps are timed as whole commands, start-up and report included. The loop's imports and its drawing of scenes are
not counted. Both run 20 iterations of AuxIVA on frames of 2048 samples with a hop of 512.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import fast_bss_eval
import numpy as np
import pandas as pd
import pyroomacoustics as pra
import torch

from torchbss.experiments import rooms, store
from torchbss.experiments.scenes import Scenes

N_FFT, HOP, N_ITER = 2048, 512, 20
WORKERS = torch.get_num_threads()


def shares(seconds: dict[str, float], total: float) -> str:
    return ", ".join(f"{stage} {value / total:.0%}" for stage, value in seconds.items())


def sweep(
    title: str,
    cache: Path,
    n_scenes: int,
    *overrides: str,
    method: str = "auxiva",
    device: str = "cpu",
    workers: int = WORKERS,
) -> tuple[float, pd.DataFrame]:
    """Run the command; print its time, stages and peak memory; return seconds a scene and the rows."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, str(Path(__file__).with_name("sweep.py")), f"out='{out}'", f"cache='{cache}'"]
        command += [f"method={method}", f"n_scenes={n_scenes}", f"device={device}", f"workers={workers}"]
        command += [f"method.n_fft={N_FFT}", f"method.n_iter={N_ITER}"] if method == "auxiva" else []
        with open(Path(out, "log"), "w+") as log:
            started = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen([*command, *overrides], stdout=log, stderr=log).pid, 0)
            total = time.perf_counter() - started
        if status:
            sys.exit(Path(out, "log").read_text())
        rows = pd.read_parquet(Path(out, "rows"))
    stages = {
        stage: rows[f"{stage}_seconds"].sum() / (max(1, workers) if device == "cpu" else 1) for stage in store.STAGES
    }
    stages["start-up and report"] = total - sum(stages.values())
    print(f"{title}: {n_scenes} scenes in {total:.1f} s ({shares(stages, total)}), {usage.ru_maxrss / 1024:.0f} MiB")
    return total / n_scenes, rows


def loop(n_scenes: int) -> tuple[float, float]:
    """Seconds a scene and mean SDR."""
    scenes, seconds, sdrs = Scenes(), Counter(), []
    window = pra.hann(N_FFT)
    synthesis_window = pra.transform.stft.compute_synthesis_window(window, HOP)
    for index in range(n_scenes):
        with patch.object(rooms, "simulate_responses", return_value=np.zeros((2, 2, 1))) as skipped:
            scene = scenes[index]
        size, rt60, mics, sources, rate = skipped.call_args.args
        times = [time.perf_counter()]

        absorption, order = pra.inverse_sabine(rt60, size)
        room = pra.ShoeBox(size, fs=rate, materials=pra.Material(absorption), max_order=order)
        room.add_microphone_array(mics.T)
        for position, signal in zip(sources, scene.speech.numpy(), strict=True):
            room.add_source(position, signal=signal)
        images = room.simulate(return_premix=True)[..., : scene.speech.shape[1]]
        images *= (scene.levels.numpy() / images[:, 0].std(-1))[:, None, None]
        mixture = images.sum(0) + images[:, 0].sum(0).std() * scene.noise.numpy()
        times.append(time.perf_counter())

        X = pra.transform.stft.analysis(np.pad(mixture.T, [(0, N_FFT), (0, 0)]), N_FFT, HOP, window)
        y = pra.transform.stft.synthesis(pra.bss.auxiva(X, n_iter=N_ITER), N_FFT, HOP, synthesis_window)
        times.append(time.perf_counter())

        sdrs.append(fast_bss_eval.bss_eval_sources(images[:, 0], y[N_FFT - HOP :][: mixture.shape[1]].T)[0].mean())
        times.append(time.perf_counter())
        seconds.update(dict(zip(("simulate", "separate", "score"), np.diff(times), strict=True)))
    print(f"plain loop: {n_scenes} scenes in {seconds.total():.1f} s ({shares(seconds, seconds.total())})")
    return seconds.total() / n_scenes, float(np.mean(sdrs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["cold", "cached", "loop", "memory"])
    parser.add_argument("--scenes", type=int, default=200)
    parser.add_argument("--loop-scenes", type=int, default=200, help="fewer saves time: ratios compare time a scene")
    parser.add_argument("--cache", type=Path, help="keep the responses here; `cold` needs it empty")
    parser.add_argument("--methods", nargs="+", default=["auxiva", "blind", "auto"], help="of `gpu`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cache, n = arguments.cache or Path(folder), arguments.scenes
        runs = {name: sweep(name, cache, n) for name in ("cold", "cached") if name in arguments.parts}
        if "loop" in arguments.parts:
            baseline, sdr = loop(arguments.loop_scenes)
            for name, (seconds, rows) in runs.items():
                ours = rows.sdr[rows.scene < arguments.loop_scenes].mean()
                print(f"{name}: {baseline / seconds:.1f} times as fast; SDR {ours:.2f} dB against {sdr:.2f} dB")
        for method in arguments.methods if "gpu" in arguments.parts else ():
            seconds, rows = sweep(method, cache, n, method=method, device="cuda")
            later = rows[rows.scene >= n // 2][[f"{stage}_seconds" for stage in store.STAGES]].mean()
            print(f"{1 / seconds:.0f} scenes a second in all, SDR {rows.sdr.mean():.2f} dB")
            print(f"{1 / later.sum():.0f} in the second half ({shares(later.to_dict(), later.sum())})", flush=True)
        if "memory" in arguments.parts:
            for count in (n, 10 * n):  # in one process, where the peak would show any stage's growth
                sweep("memory, 2 s anechoic scenes", cache, count, "seconds=2", "room=anechoic", workers=0)


if __name__ == "__main__":
    main()
