"""Checks the Triton kernels against plain torch, then times them. It needs only torch, NumPy and Triton.

Each mixture has two channels. The modules take and give spectra with 75% overlap, whitening and scaling included.
The recipes take and give waveforms.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch
from torch import Tensor, nn

import torchbss
from torchbss import stft

RATE, CHANNELS = 16000, 2
TOLERANCE = 1e-3  # of the outputs' norm, after a few iterations in single precision
# The counts of docs/cuda.md.
FLOPS = 2 * CHANNELS**3 + 11 * CHANNELS**2 + 5 * CHANNELS  # an iteration, for one bin of one frame
PASSES = {"FDICA": lambda n_iter: 7, "AuxIVA": lambda n_iter: 6 + 2 * n_iter}  # over the signal
RECIPES = ("blind", "auto")


def separator(name: str, n_iter: int) -> nn.Module:
    return getattr(torchbss, name)(n_iter, **({"permutation": None} if name == "FDICA" else {}))


def mixtures(batch: int, seconds: float, n_fft: int, device: torch.device) -> Tensor:
    """Sources whose loudness changes from frame to frame, mixed anew in each bin."""
    torch.manual_seed(0)
    bins, frames = n_fft // 2 + 1, stft.frame_count(round(seconds * RATE), n_fft)
    sources = torch.randn(batch, CHANNELS, bins, frames, dtype=torch.cfloat, device=device)
    sources *= 0.05 + torch.rand(batch, CHANNELS, 1, frames, device=device) ** 3
    leaks = torch.randn(batch, CHANNELS, bins, 1, dtype=torch.cfloat, device=device).sgn() / 2
    return sources + leaks * sources.roll(1, 1)


def recordings(batch: int, seconds: float, device: torch.device) -> Tensor:
    """Two sources that come and go, each nearer to one microphone, in faint noise."""
    torch.manual_seed(0)
    samples = round(seconds * RATE)
    loudness = torch.rand(batch, CHANNELS, samples // 800 + 1, device=device) ** 3
    sources = torch.randn(batch, CHANNELS, samples, device=device) * loudness.repeat_interleave(800, -1)[..., :samples]
    return sources + 0.7 * sources.roll((1, 2), (1, 2)) + 0.01 * torch.randn_like(sources)


def seconds_of(call: Callable[[], object], device: torch.device, budget: float) -> float:
    """The best time after a warm-up, or infinity if the call does not fit in memory."""
    times: list[float] = []
    try:
        while len(times) < 2 or (sum(times[1:]) < budget and len(times) < 50):
            start = time.perf_counter()
            call()
            getattr(torch, device.type).synchronize(device)
            times.append(time.perf_counter() - start)
    except torch.OutOfMemoryError:
        return math.inf
    return min(times[1:])


def peaks(device: torch.device, budget: float) -> tuple[float, float]:
    """Bytes a second of a large copy, and operations a second of a large matrix product without TF32."""
    side = 16384 if device.type == "cuda" else 256
    source, target = torch.randn(2, side, side, device=device)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    product = seconds_of(lambda: torch.mm(source, source, out=target), device, budget)
    torch.set_float32_matmul_precision(precision)
    return 2 * source.nbytes / seconds_of(lambda: target.copy_(source), device, budget), 2 * side**3 / product


def parity(X: Tensor, n_iter: int, backend: str) -> bool:
    """Of the kernels, directly and from a graph, with plain torch in double precision on the CPU."""
    passed = True
    for name in PASSES:
        module = separator(name, n_iter)
        with torchbss.use_backend("reference"):
            expected = module(X.cpu().cdouble())
        with torchbss.use_backend(backend):
            results = torch.stack([module(X), torchbss.Graphed(module)(X)]).cpu()
        error = ((results - expected).flatten(1).norm(dim=1).max() / expected.norm()).item()
        passed &= error <= TOLERANCE
        print(f"parity of {name}: {error:.1e} (limit {TOLERANCE:.0e})")
    return passed


def peers(name: str, n_iter: int) -> list[nn.Module]:
    if name != "AuxIVA" or find_spec("torchiva") is None:
        return []
    import torchiva

    return [torchiva.AuxIVA_IP(n_iter=n_iter, n_src=CHANNELS), torchiva.T_ISS(n_iter=n_iter)]


def row(name: str, module: nn.Module, X: Tensor, options: argparse.Namespace, *peaks: float) -> list[str]:
    """Each ratio is given for the direct call and for the graph. Shares are those of the faster."""
    timed = partial(seconds_of, device=X.device, budget=options.budget)
    with torchbss.use_backend(options.backend):
        times = timed(partial(module, X)), timed(partial(torchbss.Graphed(module), X))
    with torchbss.use_backend("reference"):
        eager = timed(partial(module, X))
    peer = min((timed(partial(other, X)) for other in peers(name, options.n_iter)), default=math.inf)
    cells = [
        " / ".join(f"{other / own:,.0f}" if max(other, own) < math.inf else "-" for own in times)
        for other in (len(X), eager, peer)
    ]
    if name not in PASSES:
        return [name, str(len(X)), *cells, "-", "-"]
    work = PASSES[name](options.n_iter) * X.nbytes, FLOPS * options.n_iter * X[:, 0].numel()
    return [
        name,
        str(len(X)),
        *cells,
        *(f"{own / min(times) / peak:.0%}" for own, peak in zip(work, peaks, strict=True)),
    ]


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if the parity check fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--backend", default="triton")
    parser.add_argument("--only", nargs="+", choices=[*PASSES, *RECIPES], default=[*PASSES, *RECIPES])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 512])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--n-fft", type=int, default=4096)
    parser.add_argument("--n-iter", type=int, default=50)
    parser.add_argument("--budget", type=float, default=1, help="seconds to spend on each timing")
    options = parser.parse_args(arguments)
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    batch_of = partial(mixtures, seconds=options.seconds, n_fft=options.n_fft, device=device)
    if not parity(batch_of(2), min(options.n_iter, 5), options.backend):
        print("the kernels disagree with the reference, so nothing was timed", file=sys.stderr)
        return 1
    bandwidth, rate = peaks(device, options.budget)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{hardware}, torch {torch.__version__}: {bandwidth / 1e9:,.0f} GB/s, {rate / 1e9:,.0f} GFLOP/s in float32")
    print(f"{options.seconds:g} s; modules have n_fft {options.n_fft} and {options.n_iter} iterations")
    print("Each pair is direct / in a graph, and - is absent or out of memory")
    line = ("{:>8}{:>7}" + "{:>18}" * 3 + "{:>11}" * 2).format
    print(line("method", "batch", "mixtures/s", "x plain torch", "x torchiva", "bandwidth", "float32"))
    for name, batch in product(options.only, options.batches):
        if name in PASSES:
            module, X = separator(name, options.n_iter), batch_of(batch)
        else:
            module, X = torchbss.Separator(RATE, CHANNELS, name).to(device), recordings(batch, options.seconds, device)
        print(line(*row(name, module, X, options, bandwidth, rate)), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
