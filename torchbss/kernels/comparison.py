"""Compares a kernel with its specification, on a small and well-conditioned input that needs the same build.

A call's own values would not serve: many iterations on a hard bin amplify rounding, and ties break either way.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-8}  # of the error's norm over the result's
# The most items, bins and frames. These still span several programs, and each layout that a length may select.
LIMITS = {"B": 2, "F": 35, "T": 4200}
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

# A tensor argument is its kind and a letter an axis. Those of LIMITS are cut, and no build depends on the size of a *.
# "rounds" counts iterations, "size" is another number that no build depends on, and any other name is a setting.
ARGUMENTS = {
    "demix": "rows:BFNM noise:BMFT",
    "correlate": "noise:BNFT noise:BMFT",
    "power": "rows:BFNM noise:BMFT pooled",
    "covariance": "noise:BMFT positive:BNFT",
    "quadratic": "hermitian:BFNMM noise:BMFT pooled",
    "weighted_demix": "hermitian:BFNMM positive:BNFT noise:BMFT",
    "inverse": "rows:BFMM",
    "update": "noise:BMFT rows:BFMM positive:BMFT frames:B gaussians:BFMKM step:B contrast rule exponent rounds",
    "steer_backward": "rows:BFMM hermitian:BFMMM noise:BFMM",
    "prior_scores": "rows:BFMM rows:BFMM gaussians_by_bin:BNSKMF",
    "prior_terms": "rows:BFMM rows:BFMM gaussians_by_bin:BNSKMF positive:BNS",
    "map_update": "noise:BMFT rows:BFMM rows:BFMM gaussians_by_bin:BNSKMF noise:BGC mask:GCS frames:B step:B "
    "contrast rule exponent rounds",
    "nmf": "positive:BMFT positive:BNFK positive:BNKT positive:BNM tail wanted",
    "cluster": "noise:BMTF hermitian:BFNMM positive:BFN positive:BNTF rounds",
    "gaussian_statistics": "noise:BMTF hermitian:BFNMM positive:BNTF",
    "gaussian_filter": "noise:BMTF hermitian:BFNMM positive:BNTF rows:BFKM",
    "covariance_step": "hermitian:BFNMM hermitian:BFNMM hermitian:BFNMM",
    "covariance_and_total": "noise:BMFT positive:BNFT",
    "souden": "sums:BFNMM positive:BM",
    "assign": "noise:BFNN",
    "regress_on_past": "noise:BMFT noise:BMFT positive:BMFT taps size size",
    "subtract_past": "noise:BNFT noise:BFKMN noise:BMFT size",
    "prediction_error": "noise:BMFT positive:BMFT taps size size",
    "steer_from_past": "rows:BFMM noise:BMFT noise:BMFT positive:BMFT taps size",
    "steer_from_past_backward": "noise:BMFT noise:BMFT positive:BMFT noise:BMFT taps size",
}


def _described(name: str, inputs: tuple) -> list[tuple[Any, str, str]]:
    """Each input with its kind and its axes. Leading axes that the table does not name are items."""
    words = ARGUMENTS[name].split() if name in ARGUMENTS else ["given"] * len(inputs)
    described = []
    for value, word in zip(inputs, words, strict=True):
        kind, _, axes = word.partition(":")
        rank = getattr(value, "ndim", 0)
        described.append((value, kind, axes.rjust(rank, "B")[-rank:] if rank else ""))
    return described


def variant(name: str, inputs: tuple) -> tuple:
    """The name, and what is equal for two calls of that primitive that run the same machine code."""
    key: list[Hashable] = [name]
    for value, kind, axes in _described(name, inputs):
        if isinstance(value, Tensor):
            key += [value.dtype, value.device]
            for axis, size in zip(axes, value.shape, strict=True):
                key.append((min(size, LIMITS["T"]) - 1).bit_length() if axis == "T" else axis in "BF*" or size)
        elif kind != "size":
            key.append(min(value, 2) if kind == "rounds" else value)
    return tuple(key)


def _small(value: Any, kind: str, axes: str, generator: torch.Generator) -> Any:
    """On the CPU. A primitive that is not in the table keeps its input."""
    if not isinstance(value, Tensor):
        return min(value, 2) if kind == "rounds" else value
    if kind == "given":
        return value.detach().cpu()

    def noise(*shape: int) -> Tensor:
        dtype = torch.cdouble if value.is_complex() else torch.double
        return torch.randn(shape, dtype=dtype, device="cpu", generator=generator)

    shape = [min(size, LIMITS.get(axis, size)) for axis, size in zip(axes, value.shape, strict=True)]
    return KINDS[kind](noise, *shape).to(value.dtype)


def error(kernel: Callable[..., Any], specification: Callable[..., Any], inputs: tuple) -> float:
    """The kernel's largest error in any result, as a multiple of what rounding may cause. NaN counts as infinite."""
    generator, device = torch.Generator().manual_seed(0), next(x for x in inputs if isinstance(x, Tensor)).device
    small = [_small(*each, generator) for each in _described(specification.__name__, inputs)]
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
