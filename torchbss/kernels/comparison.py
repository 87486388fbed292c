"""Compares a kernel with its specification, on a small and well-conditioned input that needs the same build.

A call's own values would not serve: many iterations on a hard bin amplify rounding, and ties break either way.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchbss.kernels.fusion import launches, programs

TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-8}  # of the error's norm over the result's
# The least and greatest size of an axis that is cut. Items, bins and frames still span several programs, and are enough
# to condition a covariance. T is a length that selects a kernel's layout, and L one that does not.
LIMITS = {"B": (1, 2), "F": (1, 35), "T": (64, 4200), "L": (600, 600)}
Noise = Callable[..., Tensor]


def _hermitian(noise: Noise, *shape: int) -> Tensor:
    root = noise(*shape[:-1], 4 * shape[-1])
    return root @ root.mH / (4 * shape[-1])


def _gaussians(noise: Noise, *shape: int) -> Tensor:
    """A precision above a row."""
    *batch, _, size = shape
    return torch.cat([_hermitian(noise, *batch, size, size), noise(*batch, 1, size)], -2) / 10


KINDS: dict[str, Callable[..., Tensor]] = {
    "noise": lambda noise, *shape: noise(*shape),
    "frames": lambda noise, *shape: noise(*shape).abs() + 100,
    "positive": lambda noise, *shape: noise(*shape).abs() + 0.1,
    "step": lambda noise, *shape: noise(*shape).sigmoid() / 10,
    "mask": lambda noise, *shape: noise(*shape).abs() > 0.1,
    "index": lambda noise, *shape: noise(*shape) > 0,
    "rows": lambda noise, *shape: torch.eye(*shape[-2:]) + noise(*shape) / (4 * shape[-1] ** 0.5),
    "hermitian": _hermitian,
    "sums": lambda noise, *shape: _hermitian(noise, *shape).cumsum(2),  # the last holds all the others
    "gaussians": _gaussians,
    "gaussians_by_bin": lambda noise, *shape: _gaussians(noise, *shape[:-3], shape[-1], *shape[-3:-1]).movedim(-3, -1),
}

# Numbers that no build depends on, each from its own value and the small inputs before it.
SIZES: dict[str, Callable[[Any, list], Any]] = {
    "size": lambda value, small: value,
    "count": lambda value, small: min(value, LIMITS["F"][1]),
    "samples": lambda value, small: min(value, small[0].shape[1] * small[2]),  # frames times the hop
    "block": lambda value, small: small[0].shape[2] * len(small[0]) // len(small[1]),  # one or two an item
}

# A tensor argument is its kind and a letter an axis, with | between the forms that it may have.
# No build depends on the size of a *. "rounds" counts iterations,
# and any other word that is not in SIZES is a setting.
ARGUMENTS = {
    "demix": "rows:BFNM noise:BMFL",
    "correlate": "noise:BNFT noise:BMFT",
    "power": "rows:BFNM noise:BMFL pooled",
    "covariance": "noise:BMFT positive:BNFT",
    "quadratic": "hermitian:BFNMM noise:BMFL pooled",
    "weighted_demix": "hermitian:BFNMM positive:BNFL noise:BMFL",
    "inverse": "rows:BFMM",
    "update": "noise:BMFT rows:BFMM positive:BMFT frames:B gaussians:BFMKM step:B contrast rule exponent rounds",
    "steer_backward": "rows:BFMM hermitian:BFMMM noise:BFMM noise:BFMM",
    "prior_scores": "rows:BFMM rows:BFMM gaussians_by_bin:BNSKMF",
    "prior_terms": "rows:BFMM rows:BFMM gaussians_by_bin:BNSKMF positive:BNS",
    "sector_backward": "rows:BFNM gaussians_by_bin:BNSKMF positive:BNS noise:BFNKM|BNSF",
    "map_update": "noise:BMFT rows:BFMM rows:BFMM gaussians_by_bin:BNSKMF noise:BGC mask:GCS frames:B step:B "
    "contrast rule exponent rounds",
    "nmf": "positive:BMFL positive:BNFK positive:BNKL positive:BNM tail wanted",
    "pooled_update": "noise:BMFT rows:BFMM frames:B step:B count contrast rule exponent rounds",
    "factored_update": "noise:BMFT rows:BFMM positive:BNFK positive:BNKT positive:BNM mask:B11T frames:B step:B "
    "tail rule exponent rounds",
    "loaded_inverse": "hermitian:BFNMM loading floor",
    "cluster": "noise:BMLF hermitian:BFNMM positive:BFN positive:BNLF rounds",
    "gaussian_statistics": "noise:BMLF hermitian:BFNMM positive:BNLF block",
    "gaussian_filter": "noise:BMLF hermitian:BFNMM positive:BNLF rows:BFKM block",
    "covariance_step": "hermitian:BFNMM hermitian:BFNMM hermitian:BFNMM loading",
    "covariance_and_total": "noise:BMFT positive:BNFT",
    "souden": "sums:BFNMM positive:BM",
    "assign": "noise:BFNN",
    "best_path": "positive:BPF* index:BNF positive:BP positive:BPP size",
    "cut_frames": "noise:BL noise:* size count",
    "overlap_add": "noise:BF* noise:* size samples",
    "band_means": "positive:FL width reach",
    "pooled_variances": "positive:BNFL mask:B11F least",
    "regress_on_past": "noise:BMFL noise:BMFL positive:B1FL taps size size",
    "subtract_past": "noise:BNFL noise:BFKMN noise:BMFL size",
    "prediction_error": "noise:BMFL positive:B1FL taps size size",
    "steer_from_past": "rows:BFMM noise:BMFL noise:BMFL positive:BMFL taps size",
    "steer_from_past_backward": "noise:BMFL noise:BMFL positive:BMFL noise:BMFL taps size",
}


def name_of(specification: Callable) -> str:
    """A fused function's includes its module's."""
    own, module = specification.__name__, str(specification.__module__).rpartition(".")[2]
    return f"{module}_{own.strip('_')}" if _is_generated(specification) else own


def _is_generated(specification: Callable) -> bool:
    return hasattr(specification, "is_fused")


def _described(name: str, inputs: tuple) -> list[tuple[Any, str, str]]:
    """Each input with its kind and its axes. Leading axes that the table does not name are items."""
    words = ARGUMENTS[name].split() if name in ARGUMENTS else ["given"] * len(inputs)
    described = []
    for value, word in zip(inputs, words, strict=True):
        kind, _, axes = word.partition(":")
        rank = len(getattr(value, "shape", ()))
        axes = next((own for own in axes.split("|") if len(own) == rank), axes)
        described.append((value, kind, axes.rjust(rank, "B")[-rank:] if rank else ""))
    return described


def _cut(size: int, axis: str) -> int:
    least, most = LIMITS.get(axis, (size, size))
    return min(max(size, least), most)


def variant(specification: Callable, inputs: tuple) -> tuple:
    """The name, and what is equal for two calls of that primitive that run the same machine code."""
    device = next(value.device for value in inputs if isinstance(value, Tensor))
    return _variant(specification, launches.layouts(inputs), device)


@lru_cache(4096)
def _variant(specification: Callable, layouts: tuple, device: torch.device) -> tuple:
    key: list[Hashable] = [name := name_of(specification), device]
    if _is_generated(specification):
        return *key, *programs.variant_of(layouts)[0]
    for value, kind, axes in _described(name, layouts):
        if isinstance(value, programs.Layout):
            key.append(value.dtype)
            for axis, size in zip(axes, value.shape, strict=True):
                key.append((_cut(size, axis) - 1).bit_length() if axis == "T" else 0 if axis in "BFL*" else size)
        elif kind not in SIZES:
            key.append(min(value, 2) if kind == "rounds" else value)
    return tuple(key)


def _small(value: Any, kind: str, axes: str, before: list, generator: torch.Generator) -> Any:
    """On the CPU. A primitive that is not in the table keeps its input."""
    if kind in SIZES:
        return SIZES[kind](value, before)
    if not isinstance(value, Tensor):
        return min(value, 2) if kind == "rounds" else value
    if kind == "given":
        return value.detach().cpu()

    def noise(*shape: int) -> Tensor:
        dtype = torch.cdouble if value.is_complex() else torch.double
        return torch.randn(shape, dtype=dtype, device="cpu", generator=generator)

    return KINDS[kind](noise, *map(_cut, value.shape, axes)).to(value.dtype)


def error(kernel: Callable[..., Any], specification: Callable[..., Any], inputs: tuple) -> float:
    """The kernel's largest error in any result, as a multiple of what rounding may cause. NaN counts as infinite."""
    generator, device = torch.Generator().manual_seed(0), next(x for x in inputs if isinstance(x, Tensor)).device
    if _is_generated(specification):
        alike = [_laid_out_like(value[:2], generator) if isinstance(value, Tensor) else value for value in inputs]
        return max(map(_usual_error, tree_leaves(kernel(*alike)), tree_leaves(specification(*alike))))
    small: list[Any] = []
    for described in _described(name_of(specification), inputs):
        small.append(_small(*described, small, generator))
    expected = specification(*small)
    found = kernel(*(value.to(device) if isinstance(value, Tensor) else value for value in small))
    return max(_error(a.cpu(), b) for a, b in zip(tree_leaves(found), tree_leaves(expected), strict=True))


def _error(found: Tensor, expected: Tensor) -> float:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return torch.inf
    if not (tolerance := TOLERANCES.get(expected.dtype.to_real())):
        return 0 if torch.equal(found, expected) else torch.inf
    ratio = (found - expected).norm() / (tolerance * expected.norm() + torch.finfo(expected.dtype).tiny)
    return float(ratio.nan_to_num(torch.inf, torch.inf))


def _laid_out_like(value: Tensor, generator: torch.Generator) -> Tensor:
    """Noise with these sizes and strides, which a generated kernel depends on. Indices and masks are kept."""
    if not (value.is_floating_point() or value.is_complex()) or not value.numel():
        return value.detach()
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    noise = 0.1 + torch.rand(span, dtype=value.dtype, device="cpu", generator=generator)
    return noise.to(value.device).as_strided(value.shape, value.stride())


def _usual_error(found: Tensor, expected: Tensor) -> float:
    """That of the 99th percentile: on noise, a few elements may lie at a threshold or a pole."""
    if found.shape[1:] != expected.shape[1:] or found.dtype != expected.dtype or not expected.numel():
        return torch.inf if expected.numel() else 0
    tolerance = TOLERANCES.get(expected.dtype.to_real(), 1e-9)
    found, expected = (own.cpu().to(torch.cdouble).nan_to_num(-1e30, 1e30, -2e30) for own in (found, expected))
    errors = ((found - expected).abs() / (expected.abs() + expected.abs().median() + 1e-300)).flatten()
    return float(errors.kthvalue(-(-99 * len(errors) // 100)).values) / tolerance
