"""The primitives of :mod:`torchbss.kernels.levels` that smooth along the last axis, on tiles ``(band, member)``."""

import triton
import triton.language as tl
from torch import Tensor

from torchbss.kernels import levels
from torchbss.kernels.cuda.launcher import kernel, launch, padded, tiles
from torchbss.kernels.cuda.passes import own_tile

SOURCE_REACH, NOISE_BINS = tl.constexpr(levels.SOURCE_REACH), tl.constexpr(levels.NOISE_BINS)
TILE, WIDE_TILE, WIDE_WARPS = 128, 512, 2  # a card starts only a block or two a nanosecond


@triton.jit
def _smoothed_means(
    values: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    band: tl.tensor,
    WIDTH: tl.constexpr,
    MEMBERS: tl.constexpr,
    REACH: tl.constexpr,
) -> tl.tensor:
    """Of the row that starts at ``first``."""
    member, summed = tl.arange(0, MEMBERS)[None, :], tl.zeros((band.shape[0], MEMBERS), values.dtype.element_ty)
    for shift in tl.static_range(-REACH, REACH + 1):
        near = tl.minimum(tl.maximum(band + shift, 0), (size - 1) // WIDTH)
        place = first + tl.minimum(near[:, None] * WIDTH + member, size - 1)
        value = tl.load(values + place, member < WIDTH, 0.0)
        summed += value * (0.5 if shift * shift == REACH * REACH else 1.0)
    return tl.sum(summed, 1) / (2 * REACH * WIDTH)


@kernel
def _band_means(
    values: tl.tensor,
    out: tl.tensor,
    size: int,
    WIDTH: tl.constexpr,
    MEMBERS: tl.constexpr,
    REACH: tl.constexpr,
    BANDS: tl.constexpr,
) -> None:
    bands = tl.cdiv(size, WIDTH)
    row, band = own_tile(bands, BANDS)
    means = _smoothed_means(values, row * size, size, band, WIDTH, MEMBERS, REACH)
    tl.store(out + row * bands + band, means, band < bands)


def band_means(values: Tensor, width: int, reach: int) -> Tensor:
    out, bands = values.new_empty(*values.shape[:-1], tiles(values.shape[-1], width)), max(TILE // padded(width), 1)
    programs, shape = out.shape[:-1].numel() * tiles(out.shape[-1], bands), {"MEMBERS": padded(width), "BANDS": bands}
    launch(_band_means, programs, values, out, values.shape[-1], WIDTH=width, REACH=reach, **shape)
    return out


@kernel
def _pooled_variances(
    values: tl.tensor,
    out: tl.tensor,
    mask: tl.tensor,
    N: int,
    T: int,
    F: int,
    LEAST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, f = own_tile(F, TILE)
    if row // T % N == N - 1:
        band = tl.min(f, 0) // NOISE_BINS + tl.arange(0, TILE // NOISE_BINS)
        means = _smoothed_means(values, row * F, F, band, NOISE_BINS, NOISE_BINS, 1)
        pooled = tl.reshape(means[:, None].broadcast_to(TILE // NOISE_BINS, NOISE_BINS), TILE)
    else:
        pooled = _smoothed_means(values, row * F, F, f, 1, 1, SOURCE_REACH)
    tl.store(out + row * F + f, pooled + LEAST * tl.load(mask + row // T // N * T + row % T), f < F)


def pooled_variances(variances: Tensor, mask: Tensor, least: float) -> Tensor:
    out, shape = variances.new_empty(variances.shape), {"TILE": WIDE_TILE, "num_warps": WIDE_WARPS}
    programs = variances.shape[:3].numel() * tiles(variances.shape[3], WIDE_TILE)
    launch(_pooled_variances, programs, variances, out, mask, *variances.shape[1:], LEAST=least, **shape)
    return out
