"""Calls of the primitives that both back ends are tested on, as (name, *inputs). No size fills a vector or a tile."""

import torch
from torch.utils._pytree import tree_leaves

from torchbss.kernels import beamforming, framing, levels, matching, paths, prediction, reference, spatial

MODULES = (beamforming, framing, levels, matching, paths, prediction, spatial, reference)
SPECIFICATIONS = {name: value for module in MODULES for name, value in vars(module).items()}


def pairs(found, name, inputs):
    """Each result with the specification's."""
    return zip(tree_leaves(found), tree_leaves(SPECIFICATIONS[name](*inputs)), strict=True)


def on_levels(sources, bins, frames, dtype, batch=2):
    Y = torch.randn(batch, sources, bins, frames, dtype=dtype)
    mask = (torch.arange(frames) < frames - 3 * torch.arange(1, batch + 1).view(-1, 1, 1, 1)).to(dtype.to_real())
    power = Y.abs() ** 4 * mask
    one, by_frame = power[:, :1], power.mT[:, :, :2]
    yield "squared", Y.mT
    yield "activity", power, mask
    yield "quiet_level", one, mask
    yield "guide_shares", Y * mask, Y[:, :1].flip(2) * mask, one[..., :1] + 1, one[..., 1:2], mask
    for pool in (2, 3):
        yield "band_levels", power, mask, pool, 0.01
        yield "band_weights", power + 0.1, pool, bins * pool - 1
    for width, reach in ((1, 2), (5, 1), (64, 1)):
        yield "band_means", power[0, :, :2], width, reach
    yield "band_means", by_frame[..., :1], 1, 2
    wide = torch.rand(batch, sources, 2, 137, dtype=power.dtype)
    yield "pooled_variances", wide, mask[..., -5:-3], 0.01
    yield "pooled_variances", by_frame, mask[..., -5:-3], 0.01


def on_frames(dtype):
    for size, hop, length in ((8, 2, 21), (12, 5, 2), (520, 260, 530)):
        window, count = torch.rand(size, dtype=dtype), (length + size - 1) // hop
        yield "cut_frames", torch.randn(2, length, dtype=dtype), window, hop, count
        yield "overlap_add", torch.randn(2, count, size, dtype=dtype), window, hop, length


def on_paths(places, dtype):
    values, weights = torch.rand(2, places, 3, 19, dtype=dtype) ** 4, torch.rand(2, places, dtype=dtype)
    costs, tracks = torch.rand(2, places, places, dtype=dtype), torch.randint(places, (2, 3, 3))
    costs = costs.where(costs < 0.8, torch.inf).where(torch.eye(places) == 0, 0)
    tracks[:, 2] = -1
    yield "best_path", values, tracks, weights, costs, 1
    yield "best_path", values, tracks, None, None, 2
    yield "best_path", 0 * values, tracks, None, costs, 0


def on_mixtures(channels, classes, bins, frames, dtype, batch=2):
    X = torch.randn(batch, channels, frames, bins, dtype=dtype)
    roots = torch.randn(batch, 2, bins, classes, channels, 3 * channels, dtype=dtype)
    X[0, :, 1] = 0
    blocks, variances = (roots @ roots.mH).flatten(0, 1), torch.rand(batch, classes, frames, bins).to(X.real) + 0.1
    R, counts = blocks[::2], variances[:, :, 0].mT
    yield "loaded_inverse", R, 0.03, 1e-12
    yield "covariance_step", R, R.flip(1), R.flip(2), 1e-5
    yield "cluster", X, R, counts, variances, 2
    yield "cluster", X, R, counts, variances[..., :1], 1
    for own, block in ((R, frames), (blocks, frames // 2 + 1)):
        yield "gaussian_statistics", X, own, variances, block
        yield "gaussian_filter", X, own, variances, own[:, :, 1:, 0], block
