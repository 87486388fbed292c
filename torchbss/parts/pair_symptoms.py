"""The measures of :mod:`~torchbss.parts.symptoms` that compare channels, on long frames."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbss.kernels.fused import arange, fused
from torchbss.kernels.rules import abs2
from torchbss.kernels.spatial import identity_like
from torchbss.parts.level_symptoms import LONG, TINY, decibels, median, whole

BANDS, SEGMENTS, FEWEST_FRAMES = 16, 8, 6
SAME_ROOM = 0.2  # a correlation
LONG_WAVES = slice(12, 76)  # the bins from about 100 to 600 Hz
LEAST_LATE, SURELY_LATE, MOST_LATE = 0.001, 0.003, 0.05  # seconds


class LongFrames(NamedTuple):
    bands: Tensor  # (B, M, frame, band) in dB, over the lowest quarter of the bins
    levels: Tensor  # (B, M, frame): their mean
    sounding: Tensor  # (B, M, frame): present, and not digital silence
    paired: Tensor  # (B, M, frame): it and the anchor both are
    windows: Tensor  # (B, M, window, frame): each start of the paired frames in eighths, and each inner quarter
    counts: Tensor  # (B, M, window): the frames inside or outside each, whichever are fewer
    selections: Tensor  # (B, M, window + 1, frame), real: the windows, and all paired frames
    ratios: Tensor  # (B, M, frame): dB over the anchor. The steadiest bands count most: those of long waves, as a rule


@fused
def of_long_frames(spectra: Tensor, present: Tensor, anchor: int, width: int, is_long: bool) -> LongFrames:
    """Bands are ``width`` bins. A recording that ``is_long`` also has windows that end near its start and its end."""
    bands = decibels(abs2(spectra[..., width : width * (BANDS + 1)]).unflatten(-1, (BANDS, width)).sum(-1)).contiguous()
    sounding = (whole(present, LONG) & ((levels := bands.mean(-1)) > -80)).contiguous()
    paired = sounding & sounding[:, anchor, None]
    total = paired.sum(-1, keepdim=True)
    place, stops = (
        ((paired.cumsum(-1) - 1) / total.clamp_min(1))[:, :, None],
        (1 + arange(SEGMENTS - 1, bands)) / SEGMENTS,
    )
    firsts = [stops, *[stops[:2] / 4, 1 - stops[:2] / 4] * is_long]
    starts = torch.cat([stops[2:] - 2 / SEGMENTS, *(0 * own for own in firsts)], 0).contiguous()
    stops = torch.cat([stops[2:], *firsts], 0).contiguous()
    windows = ((place >= starts[:, None]) & (place < stops[:, None]) & paired[:, :, None]).contiguous()
    inside, selections = windows.sum(-1), torch.cat([windows, paired[:, :, None]], 2).float()
    ratios = _ratios(bands - bands[:, anchor, None], paired)
    return LongFrames(bands, levels, sounding, paired, windows, inside.minimum(total - inside), selections, ratios)


def _ratios(ratios: Tensor, paired: Tensor) -> Tensor:
    ratios, before = (ratios * paired[..., None]).contiguous(), (arange(paired.shape[-1], paired) - 1).clamp_min(0)
    changes = (ratios - ratios.take_along_dim(before[None, None, :, None], 2)).abs()
    both = paired & paired.take_along_dim(before[None, None], 2)
    weights = ((changes * both[..., None]).sum(2, keepdim=True) + 1e-3) ** -3
    return (ratios * weights).sum(-1) / weights.sum(-1)


@fused
def unit_cross_spectra(spectra: Tensor, paired: Tensor, anchor: int) -> Tensor:
    unit = spectra * ((abs2(spectra) + TINY).rsqrt() * paired[..., None])
    return unit * unit[:, anchor, None].conj()


@fused
def both_sides(sums: Tensor, paired: Tensor, spacing: float) -> tuple[Tensor, Tensor, Tensor]:
    """From the sums over :attr:`LongFrames.selections`: those inside and outside each window along axis 1, the mean,
    and its mean size in long waves."""
    inside, total, hertz = sums[:, :, :-1], sums[:, :, -1], spacing * arange(sums.shape[-1], sums)
    coherence, band = total / paired.sum(-1, keepdim=True).clamp_min(1), (hertz > 200) & (hertz < 700)
    return (
        torch.stack([inside, total[:, :, None] - inside], 1),
        coherence,
        (coherence.abs() * band).sum(-1) / band.sum(-1),
    )


def echoes(phases: Tensor) -> Tensor:
    """A cross-correlation with its peaks cut down, or another talker would pass for a delay: a talker's fingerprint."""
    return _cut_down(torch.fft.irfft(torch.atleast_2d(phases))).view(*phases.shape[:-1], -1)


@fused
def _cut_down(correlation: Tensor) -> Tensor:
    sizes = correlation.abs()
    return (correlation / (1.5 * sizes.mean(-1, keepdim=True) + 0.005 * sizes.amax(-1, keepdim=True) + 1e-3)).clamp(
        -1, 1
    )


@fused
def matched_sides(sides: Tensor, spectra: Tensor, counts: Tensor) -> Tensor:
    """The spectrum of the normalised cross-correlation between the two sides' echoes."""
    sizes = sides.square().sum(-1).sqrt()
    scale = (counts >= FEWEST_FRAMES) / (sizes[:, 0] * sizes[:, 1]).clamp_min(100)
    return spectra[:, 0] * spectra[:, 1].conj() * scale[..., None]


def _seconds(places: Tensor, size: int, frame_seconds: float) -> Tensor:
    """Of points of an inverse transform."""
    return torch.where(2 * places < size, places, places - size) / size * frame_seconds


@fused
def late_seconds(
    correlation: Tensor, paired: Tensor, nearness: Tensor, explained: Tensor | None, frame_seconds: float
) -> Tensor:
    size, correlation = correlation.shape[-1], correlation.abs()
    lags = _seconds(arange(size, correlation), size, frame_seconds)
    near = (correlation * (lags.abs() < MOST_LATE)).contiguous()
    peak, lag = near.amax(-1), _seconds(near.argmax(-1), size, frame_seconds)
    is_clear = (peak > 8 * correlation.square().mean(-1).sqrt()) & (paired.sum(-1) >= FEWEST_FRAMES)
    if explained is not None:
        return lag * (is_clear & (lag.abs() > explained + LEAST_LATE / 2))
    least = (SURELY_LATE - 0.005 * (nearness - 0.45)).clamp(LEAST_LATE, SURELY_LATE)
    # Sound reaches microphones that are far apart from both sides.
    is_one_sided = (correlation * (lags * lag[..., None] < lag[..., None] ** 2 / 4)).amax(-1) < 0.35 * peak
    return lag * (is_clear & is_one_sided & (lag.abs() > least))


@fused
def slipped(likeness: Tensor, frame_seconds: float) -> tuple[Tensor, Tensor]:
    peak = likeness.amax(-1)
    evidence = (peak / (0.8 * SAME_ROOM)).minimum((peak - likeness[..., 0]) / (SAME_ROOM / 2))
    return evidence, _seconds(likeness.argmax(-1), likeness.shape[-1], frame_seconds)


@fused
def unit_long_waves(spectra: Tensor, sounding: Tensor) -> tuple[Tensor, Tensor]:
    """Of frames in which all live channels sound: unit vectors ``(B, F, M, frame)``, and their loaded scatter."""
    live, mask = _live(sounding)
    X = spectra.permute(0, 3, 1, 2) * live[:, None]
    U = (X * ((abs2(X).sum(2, keepdim=True) + TINY).rsqrt() * mask)).contiguous()
    C = U @ U.mH
    return U, C + 1e-6 * (mask.sum(-1, keepdim=True) + 1) * identity_like(C)


def _live(sounding: Tensor) -> tuple[Tensor, Tensor]:
    live = sounding.any(-1, keepdim=True)
    return live, (sounding | ~live).all(1)[:, None, None]


@fused
def predicted_gains(U: Tensor, P: Tensor, sounding: Tensor) -> tuple[Tensor, Tensor]:
    (live, mask), terms = _live(sounding), ((P @ U) * U.conj()).real.contiguous()
    scale = live.sum(1)[..., None, None] / (terms.sum(2, keepdim=True) + TINY)
    curvature = (scale * P.diagonal(dim1=-2, dim2=-1).real[..., None] * abs2(U)).sum(1)
    return 8.686 * ((scale * terms - 1) * mask).sum(1) / (curvature + TINY) * live, curvature


@fused
def two_levels(
    levels: Tensor, windows: Tensor, paired: Tensor, counts: Tensor, likeness: Tensor, least: float
) -> tuple[Tensor, Tensor]:
    """The evidence that the levels inside a window and outside differ clearly, by ``least`` or more; and the step."""
    levels, masks = levels[:, None, :, None], torch.stack([windows, paired[:, :, None] & ~windows], 1)
    middles = median(levels, masks)
    step, spreads = (middles[:, 0] - middles[:, 1])[..., 0], median((levels - middles).abs(), masks)[..., 0]
    evidence = step.abs() / (spreads.sum(1) * (0.4 + 8 * counts.rsqrt())).clamp_min(least)
    return torch.where(evidence.isfinite() & (likeness > 0.75 * SAME_ROOM), evidence, 0), step


@fused
def level_spreads(levels: Tensor, sounding: Tensor) -> tuple[Tensor, Tensor]:
    ratios, mask = levels[:, :, None] - levels[:, None], sounding[:, :, None] & sounding[:, None]
    spreads = median((ratios - median(ratios, mask)).abs(), mask)[..., 0]
    is_known = (mask.sum(-1) >= 2 * FEWEST_FRAMES) & (identity_like(spreads) == 0)
    spreads = torch.where(is_known, spreads.maximum(spreads.mT), torch.inf).contiguous()
    nearest = spreads.amin(-1)
    return spreads, (nearest > (4 * nearest.amin(-1, keepdim=True)).clamp_min(1.0)) & nearest.isfinite()
