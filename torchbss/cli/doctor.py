"""``torchbss doctor``: what to paste into a report, and the check that a new machine's kernels are right."""

import os
import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import torch
from torch import Tensor

import torchbss
from torchbss import stft
from torchbss.core.devices import choose_device
from torchbss.data import SPEECH_RATE, demo_speech
from torchbss.experiments.metrics import score
from torchbss.io.messages import say
from torchbss.kernels import backends

PACKAGES = ("torchbss", "torch", "triton", "numba", "numpy", "soundfile")
SECONDS, GPU_BATCH, REPEATS = 10, 32, 3
MICS, N_FFT = [[0, 0], [0.05, 0]], 512


def run(device: str | None) -> int:
    chosen = choose_device(device)
    for line in _machine():
        say(line)
    x = _mixture().to(chosen)
    homes = {home: name for name, (_, home) in backends.BACKENDS.items()}
    backend = homes.get(chosen.type, "reference")
    say(f"On {chosen}, back end {backend}. Each kernel's error against plain torch, as a share of the tolerance:")
    faults = []
    with backends.compared() as errors:
        for name, exercise in _exercises(x[..., : 2 * SPEECH_RATE]).items():
            try:
                with torchbss.use_backend(backend):
                    exercise()
            except Exception as error:  # whatever it is, the report is the place for it
                faults.append(f"{name} failed: {type(error).__name__}: {' '.join(str(error).splitlines()[-1:])}")
    for name, share in sorted(errors.items()):
        say(f"  {name:38}{share:9.2g}  {'ok' if share <= 1 else 'WRONG'}")
    for line in faults or [*_timings(x), f"All {len(errors)} kernels agree with plain torch."]:
        say(line)
    return int(bool(faults))


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "absent"


def _machine() -> Iterator[str]:
    yield ", ".join(f"{package} {_version(package)}" for package in PACKAGES)
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield f"cpu: {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    if not torch.cuda.is_available():
        yield f"cuda: no device (torch is built for CUDA {torch.version.cuda})" if torch.version.cuda else "cuda: none"
    for index in range(torch.cuda.device_count() * torch.cuda.is_available()):
        card = torch.cuda.get_device_properties(index)
        kind = f"sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
        yield f"cuda:{index}: {card.name}, {kind}"
    yield f"TORCHBSS_BACKEND: {os.environ.get('TORCHBSS_BACKEND', 'auto')}"


def _mixture() -> Tensor:
    """``(1, 2, sample)``: two talkers, each nearer to one microphone."""
    speech = torch.as_tensor(demo_speech(2, seconds=SECONDS)).float()
    return (speech + 0.7 * speech.flip(0).roll(2, -1))[None]


def _exercises(x: Tensor) -> dict[str, Callable[[], object]]:
    """Short runs that between them reach every kernel."""

    def separated(method: str, **options: object) -> Tensor:
        return torchbss.separate(x, SPEECH_RATE, method=method, **options)  # type: ignore[arg-type]

    def trained(module: torch.nn.Module) -> None:
        module(stft.stft(x, N_FFT).requires_grad_()).abs().sum().backward()

    prior = torchbss.BeamformerPrior(MICS, SPEECH_RATE, N_FFT).to(x.device)
    return {
        "blind": partial(separated, "blind"),
        "fdica": partial(separated, "fdica", n_iter=2, update="iss", model="bands"),
        "mvdr": partial(separated, "mvdr"),
        "ilrma": partial(separated, "ilrma", n_iter=2, start="whitening"),
        "map_ica": partial(separated, "map_ica_paper", n_iter=3, n_fft=N_FFT, mic_positions=MICS),
        "training MAPICA": partial(trained, torchbss.MAPICA(prior, 1, "iss")),
        "training AuxIVA": partial(trained, torchbss.AuxIVA(1)),
        "training WPE": partial(trained, torchbss.WPE(1, taps=3)),
        "training T-ISS": partial(trained, torchbss.TISS(1, taps=3)),
        "fastmnmf2": partial(separated, "fastmnmf2", n_iter=2, start="whitening"),
        "auxiva": partial(separated, "auxiva", n_iter=2),
        "training ILRMA": partial(trained, torchbss.ILRMA(1)),
        "scoring": lambda: score(x, x + x.flip(1).roll(99, -1), filter_length=16),
        "a stream": lambda: torchbss.OnlineSeparator(SPEECH_RATE, dereverberate=True).to(x.device)(x),
    }


@torch.no_grad()
def _timings(x: Tensor) -> Iterator[str]:
    layer = torchbss.Separator(SPEECH_RATE, 2).to(x.device)
    for batch in (1, GPU_BATCH) if x.is_cuda else (1,):
        times = []
        for _ in range(1 + REPEATS):  # the first builds what this length needs
            start = time.perf_counter()
            layer(x.expand(batch, -1, -1)).sum().item()
            times.append(time.perf_counter() - start)
        pace = f"{batch / min(times):.1f} mixtures a second, {batch * SECONDS / min(times):.0f} times real time"
        yield f"The default on {SECONDS} s of stereo, {batch} at a time: {pace}"
