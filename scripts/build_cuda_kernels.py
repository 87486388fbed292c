"""Builds the Triton kernels for NVIDIA GPUs, on any machine, and fails if one spills registers.

The separators run on the CPU with each launch turned into a build, so these are the very kernels that they launch.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import torchbss
from torchbss import stft
from torchbss.kernels import backends, cuda, ops
from torchbss.kernels.cuda import launcher
from torchbss.parts.noise import noise_floor
from torchbss.pipeline import spatial_stages

N_FFT = 16
TRADED = 16  # bytes that the assembler may spill from a generated kernel, to fit more of its blocks on the card
SHOWN = ("KIND", "POOLED", "RULE", "CONTRAST", "WANTED", "K", "HELD")


def exercise(channels: int, frames: int, dtype: torch.dtype, every_rule: bool) -> None:
    """No kernel runs, so the values mean nothing. No separator's course depends on them."""
    X = torch.zeros(1, channels, N_FFT // 2 + 1, frames, dtype=dtype)
    prior = torchbss.BeamformerPrior([[0.04 * m, 0] for m in range(channels)], 16000, N_FFT)
    separators = [torchbss.FDICA(2), torchbss.MAPICA(prior, 1), torchbss.FastMNMF2(1), torchbss.AuxIVA(1, "ip2")]
    if every_rule:
        separators += [torchbss.FDICA(2, rule) for rule in ("iss", "ip", "ip2")]
        separators += [torchbss.MAPICA(prior, 1, rule, "bands") for rule in ("iss", "ip", "ng")]
        separators += [torchbss.AuxIVA(1, "ip"), torchbss.ILRMA(1), torchbss.ILRMA(3, 1, n_sources=1)]
    for separator in separators:
        separator(X)
    torchbss.AuxIVA(1)(X.requires_grad_()).real.sum().backward()
    ops.correlate(X := X.detach(), X)
    exercise_the_default(X)
    W, tables = X.new_zeros(1, 1, channels, channels), X.new_zeros(1, 1, 1, channels + 1, channels, 1)
    ops.sector_backward(W[:, :, :1], tables, W.real[..., 0, :1], tables[..., 0])
    power = ops.squared(X)
    ops.steer_from_past_backward(X, X, power, X, 1, 1)
    ops.prediction_error(X, power[:, :1], 1, 1, 1e-5)
    if every_rule:
        torchbss.TISS(1, taps=1)(X)
        ops.sector_backward(W[:, :, :1], tables, None, W.real[..., :1, :1])
        ops.regress_on_past(X, X, power[:, :1], 1, 1, 1e-5)


def exercise_the_default(X: torch.Tensor) -> None:
    """Its primitives one by one, since it indexes with what they return."""
    (_, channels, bins, frames), signal, power = X.shape, X.mT.contiguous(), ops.squared(X)
    one, mask, variances = power[:, :1], power[:, :1, :1], power.new_zeros(1, channels + 1, frames, bins)
    R = X.new_zeros(1, bins, channels + 1, channels, channels)
    stft.istft(stft.stft(power, N_FFT), frames)
    noise_floor(one, mask)
    torchbss.Bands()(power, (), mask)
    ops.activity(power, mask)
    ops.assign(R.real)
    ops.best_path(power.new_zeros(1, 48, 2, 9), torch.zeros(1, 2, 2).long(), None, power.new_zeros(1, 48, 48), 0)
    ops.loaded_inverse(R, 0.03, 1e-12)
    ops.cluster(signal, R, R[..., 0, 0].real, variances, 2)
    ops.guide_shares(X, X[:, :1], one[..., :1], one[..., :1], mask)
    ops.pooled_variances(variances, mask, 1e-4)
    ops.gaussian_statistics(signal, R, variances, frames)
    ops.gaussian_filter(signal, R, variances, R[:, :, 1:, 0], frames)
    ops.covariance_step(R, R, R, 1e-5)


def exercise_the_fused(channels: int, dtype: torch.dtype) -> None:
    """The default indexes with what these return, so each is built and then runs as plain torch."""

    def implementation(function: Any, device: torch.device) -> Any:
        built = cuda.generated(function) if hasattr(function, "is_fused") else lambda *inputs: None
        return lambda *inputs: (built(*inputs), function(*inputs))[1]

    x = torch.randn(channels, 40000, dtype=dtype.to_real(), generator=torch.Generator().manual_seed(0))
    with (
        patch.object(backends, "implementation", implementation),
        patch.object(spatial_stages, "is_surely_zero", lambda _: False),
    ):
        torchbss.separate(x, 16000, 2, "blind")


def build(architecture: int, with_fused: bool, *case: Any) -> dict[str, Any]:
    """Each distinct kernel, under a label."""
    built = {}

    def builder(function: Any, grid: tuple) -> Any:
        def record(*arguments: Any, **constants: Any) -> None:
            kernel = function.run(*arguments, grid=grid, warmup=True, **constants)
            settings = [f"{name}={constants[name]}" for name in SHOWN if constants.get(name)]
            built[" ".join([kernel.hash[:6], kernel.name, *settings])] = kernel

        return record

    # Triton keeps its kernels by device, so each architecture poses as a device of its own.
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, launcher.WARP),
    )
    triton.runtime.driver.set_active(driver)
    launches = patch.object(triton.JITFunction, "__getitem__", builder)
    with launches, patch.object(launcher, "INTERPRETED", True), torchbss.use_backend("triton"):
        exercise(*case)
        if case[-1] or with_fused:
            exercise_the_fused(case[0], case[2])
    return built


def resources(kernel: Any) -> tuple[int, int]:
    """A thread's registers and its bytes of stack, which is where spills go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(kernel.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", report)[0]
    for_sines = 48 * ("i2opi" in kernel.asm["ptx"])  # the sine of a huge angle is reduced in an array there
    return int(registers), max(int(stack) - for_sines, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--channels", type=int, nargs="+", default=[2, 3, 4, 6, 8])
    parser.add_argument("--frames", type=int, default=160)
    parser.add_argument("--double", action="store_true")
    parser.add_argument("--quick", action="store_true", help="every kernel, but not with every update rule")
    parser.add_argument("--fused", action="store_true", help="with --quick, also all that the default generates")
    options, faults = parser.parse_args(), 0
    dtype = torch.cdouble if options.double else torch.cfloat
    for architecture in options.architectures:
        for channels in options.channels:
            for label, kernel in build(
                architecture, options.fused, channels, options.frames, dtype, not options.quick
            ).items():
                registers, spilled = resources(kernel)
                tensor_cores = bool(re.search(r"mma\.\w*sync|\.tf32", kernel.asm["ptx"]))
                faults += spilled > TRADED * kernel.name.startswith("fused_") or tensor_cores
                usage = f"{registers:3} registers, {spilled} bytes spilled{', TENSOR CORES' * tensor_cores}"
                print(f"sm_{architecture} {channels:2} channels: {usage}: {label}", flush=True)
    print(f"Triton {triton.__version__}: {faults} kernels spill or use tensor cores")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
