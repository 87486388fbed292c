"""Every separator through every interface, beside its fastest peer: same input, same iterations, same run.

Each case changes one thing about the first: a module on 10 s of two channels, in single precision.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import pandas
import pyroomacoustics as pra
import soundfile
import torch
from benchmark_subjects import ITERATIONS, SUBJECTS, Separate, Subject, line, mixed, sir, talkers, with_delays
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import torchbss
from torchbss.data import SPEECH_RATE
from torchbss.kernels import first_call as allowance
from torchbss.parts.whitening import whiten
from torchbss.stft import istft, stft

COMMAND = Path(sys.executable).with_name("torchbss")
SWEEP_SCENES = 16
SAME_SIR = 0.2  # dB
Row = dict[str, Any]


@dataclass(frozen=True)
class Size:
    channels: int = 2
    seconds: int = 10
    batch: int = 1
    dtype: torch.dtype = torch.float

    def speech(self) -> Tensor:
        return talkers(self.channels, self.seconds, self.batch).to(self.dtype)

    def frame(self, subject: Subject) -> int:
        return min(512 * self.seconds, subject.longest_frame)

    def problem(self, subject: Subject) -> tuple[Separate, Tensor, Tensor | None]:
        """The module, its input and, if its outputs can be scored against them, the sources."""
        module, speech = subject.module(self.channels, self.frame(subject)), self.speech()
        if subject.takes == "waveform":
            return module, with_delays(speech), None
        X, sources = mixed(stft(speech, self.frame(subject)) if subject.takes == "spectra" else speech)
        return module, X, sources if subject.separates else None


def timed(run: Callable[[], Any], patience: float = 0.7) -> tuple[float, Any]:
    """The best time in seconds of as many runs as start within ``patience`` seconds, and the result."""
    times: list[float] = []
    while sum(times) < patience:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return min(times), result


def peak_mib(run: Callable[[], Any]) -> float:
    """Of the tensors that one run makes. The kernels allocate nothing themselves."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profiler.profiler.kineto_results.events())
    return int(torch.tensor(changes)[:, 1].cumsum(0).max()) / 2**20


def race(ours: Separate, peers: dict[str, Separate], X: Tensor, sources: Tensor | None = None) -> Row:
    memory = peak_mib(partial(ours, X))  # this also compiles
    seconds, Y = timed(partial(ours, X))
    row: Row = {"ms": 1e3 * seconds, "MiB": memory}
    if peers:
        results = {name: timed(partial(peer, X)) for name, peer in peers.items()}
        row["peer"] = min(results, key=lambda name: results[name][0])
        row["ratio"] = results[row["peer"]][0] / seconds
        if sources is not None:
            row["SIR"], row["peer's SIR"] = sir(Y, sources), sir(results[row["peer"]][1], sources)
    return row


@torch.no_grad()
def module(size: Size, subject: Subject) -> Row:
    ours, X, sources = size.problem(subject)
    row = race(ours, subject.peers, X, sources)
    if subject.operations:
        row["GFLOP/s"] = ITERATIONS * X[:, 0].numel() * subject.operations(size.channels) / row["ms"] / 1e6
    return row


def backward(subject: Subject) -> Row:
    def step(layer: Separate, X: Tensor) -> None:
        Y = layer(X.clone().requires_grad_())
        Y.backward(Y.detach())

    ours, X, _ = Size().problem(subject)
    peers = {name: partial(step, peer) for name, peer in subject.peers.items() if name.startswith("torch")}
    row = race(partial(step, ours), peers, X)
    return row | ({"peer's MiB": peak_mib(partial(peers[row["peer"]], X))} if peers else {})


@torch.no_grad()
def equal_sir(subject: Subject) -> Row:
    """The fewest iterations that come within ``SAME_SIR`` of the fastest peer's final SIR."""
    assert subject.iterated is not None
    _, X, sources = Size().problem(subject)
    seconds, Y, peer = min(((*timed(partial(run, X)), name) for name, run in subject.peers.items()), key=itemgetter(0))
    for n_iter in range(1, 20 * ITERATIONS):
        if (reached := sir(subject.iterated(n_iter)(X), sources)) >= sir(Y, sources) - SAME_SIR:
            row = race(subject.iterated(n_iter), {}, X)
            return row | {"peer": peer, "ratio": 1e3 * seconds / row["ms"], "iterations": n_iter, "SIR": reached}
    sys.exit(f"{peer}'s SIR was never reached")


def separate(subject: Subject) -> Row:
    def on_waveforms(peer: Separate, x: Tensor) -> Tensor:
        return istft(peer(stft(x, subject.longest_frame)), x.shape[-1])

    options = {"n_fft": subject.longest_frame} if subject.takes == "spectra" else {}
    options |= {"method": subject.method, "mic_positions": line(2), **subject.options}
    peers = {name: partial(on_waveforms, peer) for name, peer in subject.peers.items()}
    return race(lambda x: torchbss.separate(x, SPEECH_RATE, **options), peers, with_delays(Size().speech()))


def run_twice(*words: object) -> Row:
    """The second of two runs of the command, each in an empty folder."""
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            soundfile.write(Path(folder, "in.wav"), with_delays(Size().speech())[0].T.numpy(), SPEECH_RATE, "FLOAT")
            start = time.perf_counter()
            process = subprocess.Popen([COMMAND, *map(str, words)], cwd=folder, stdout=DEVNULL, stderr=DEVNULL)
            if process.wait():
                sys.exit(f"torchbss {words} failed")
            seconds = time.perf_counter() - start
    return {"ms": 1e3 * seconds}


def command(subject: Subject) -> Row:
    options = [word for value in subject.options.values() for word in ("--n-iter", value)]
    return run_twice("separate", "in.wav", "-o", "out", "--method", subject.method, "--array", "line:2:4cm", *options)


def sweep(subject: Subject) -> Row:
    options = [f"method.{name}={value}" for name, value in subject.options.items()]
    return run_twice("sweep", f"method={subject.method}", f"n_scenes={SWEEP_SCENES}", "device=cpu", *options)


def first_call(subject: Subject) -> Row:
    """In a new process with an empty cache."""
    name = next(name for name, other in SUBJECTS.items() if other is subject)
    code = f"from benchmark_cpu import *; f, X, _ = Size().problem(SUBJECTS[{name!r}]); "
    code += "print(timed(lambda: f(X), patience=1e-9)[0])"
    with tempfile.TemporaryDirectory() as cache:
        settings = {"cwd": Path(__file__).parent, "env": os.environ | {"NUMBA_CACHE_DIR": cache}}
        return {"ms": 1e3 * float(subprocess.check_output([sys.executable, "-c", code], stderr=DEVNULL, **settings))}


CASES: dict[str, Callable[[Subject], Row]] = {
    "10s": partial(module, Size()),
    "1s": partial(module, Size(seconds=1)),
    "5min": partial(module, Size(seconds=300)),
    "8ch": partial(module, Size(channels=8)),
    "64x1s": partial(module, Size(seconds=1, batch=64)),
    "double": partial(module, Size(dtype=torch.double)),
    "equal": equal_sir,
    "backward": backward,
    "separate": separate,
    "command": command,
    "sweep": sweep,
    "first": first_call,
}
NEEDS = {"separate": "method", "command": "method", "sweep": "method", "equal": "iterated"}


@torch.no_grad()
def parts() -> None:
    """What the default method, the prior and the repair cost beside their yardsticks."""
    x = with_delays(Size(seconds=8).speech())
    layer = torchbss.Separator(SPEECH_RATE)
    X = stft(x[0], 4096).numpy().T.copy()
    row = race(layer, {"": lambda _: pra.bss.fastmnmf2(X, n_iter=100)}, x)
    print(f"auto on 8 s: {row['ms']:.0f} ms, {row['ratio']:.0f} times 100 iterations of pyroomacoustics' FastMNMF2")
    for channels in (2, 3):
        _, X, _ = Size(channels).problem(SUBJECTS["FDICA"])
        prior, mixture = torchbss.BeamformerPrior(line(channels), SPEECH_RATE, 2048), whiten(X)
        observed = partial(mixture.power_and_mixing, mixture.identity(), channels)
        runs = torchbss.FDICA(permutation=None), torchbss.MAPICA(prior)
        plain, with_prior = (race(run, {}, X)["ms"] for run in runs)
        repair = race(lambda _, observed=observed: torchbss.CorrelationRepair()(*observed()), {}, X)["ms"]
        print(
            f"{channels} channels: FDICA {plain:.0f} ms; MAP ICA {with_prior / plain:.2f} times that, "
            f"repair {repair / plain:.2f} times"
        )
    command = min(run_twice("separate", "in.wav", "-o", "out")["ms"] for _ in range(2))
    torch_alone = 1e3 * timed(partial(subprocess.run, [sys.executable, "-c", "import torch"], check=True), 5)[0]
    print(f"torchbss separate: {command:.0f} ms, {command / torch_alone:.2f} times importing torch")
    print(f"torchbss --help: {run_twice('--help')['ms']:.0f} ms")


def cell(row: pandas.Series) -> str:
    time_taken = f"{row.ms:.2g}" if row.ms < 10 else f"{row.ms:.0f}"
    return time_taken if pandas.isna(row.get("ratio")) else f"{time_taken} (**{row.ratio:.1f}x**)"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--cases", nargs="*", choices=[*CASES, "parts"], default=[*CASES, "parts"])
    parser.add_argument("--peers", default="", help="only those whose names start so, as in --peers piva")
    arguments = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    allowance.forgo()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would announce every start and stop
    matrix = torch.randn(1024, 1024).numpy()
    peak = max(2 * 1024**3 / timed(partial(m.__matmul__, m))[0] / 1e9 for m in (matrix, torch.from_numpy(matrix)))
    print(f"{torch.get_num_threads()} threads; a float32 matrix product reaches {peak:.0f} GFLOP/s")
    rows = []
    for name in arguments.only:
        for peer in [peer for peer in SUBJECTS[name].peers if not peer.startswith(arguments.peers)]:
            del SUBJECTS[name].peers[peer]
        for case in (case for case in arguments.cases if case in CASES):
            if getattr(SUBJECTS[name], NEEDS.get(case, "module")):
                row = CASES[case](SUBJECTS[name])
                if "GFLOP/s" in row:
                    row["% of peak"] = 100 * row.pop("GFLOP/s") / peak
                figures = (f"{key} {value if key == 'peer' else round(value, 1)}" for key, value in row.items())
                print(f"{name}, {case}: {', '.join(figures)}", flush=True)
                rows.append({"separator": name, "case": case, **row})
    if rows:
        table = pandas.DataFrame(rows)
        table["time"], table["memory"] = table.apply(cell, axis=1), table.get("MiB", table.ms * float("nan")).round()
        for values, title in (("time", "Milliseconds (times the fastest peer)"), ("memory", "Peak MiB")):
            wide = table.pivot_table(values, "separator", "case", aggfunc="first", sort=False)
            print(f"\n{title}\n\n{wide.astype(object).fillna('').to_markdown()}\n")
    if "parts" in arguments.cases:
        parts()
    return 0
