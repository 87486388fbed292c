"""Where the talkers are, also when noise or a small array leaves an output too little of its own talker.

Each output's own phases then point anywhere. The mixture's loud onsets still vote for every talker's direction, so
the outputs share out the peaks of those votes.
"""

import torch
from torch import Tensor

from torchbss import geometry
from torchbss.core.precision import full_precision
from torchbss.kernels.rules import TINY, abs2
from torchbss.parts.directions import DirectionFinder, onsets

VOTERS, VOTERS_AT_A_TIME = 8192, 512  # points in time and frequency
BLUR, REACH, AGREEMENT = 8.0, 20.0, 6.0  # degrees: of a vote; of a talker's peak; within which two estimates are one
SHARED = 0.05  # what a taken peak is still worth to another output


def _votes(finder: DirectionFinder, X: Tensor, Y: Tensor) -> Tensor:
    """``(N, grid)`` from one item's spectra. A point votes for its best direction, for each output by its share."""
    total, hertz = abs2(X).sum(0) + TINY, finder.hertz(X)
    # A short wave shows its direction well, until it fits between two microphones.
    trust = 1 / (1 + finder.wavelengths(hertz)[:, 0].square())
    salience = onsets(total) * total / total.mean(-1, keepdim=True) * (hertz * trust)[:, None]
    strengths, points = salience.flatten().topk(min(VOTERS, salience.numel()))
    bins, power = points // X.shape[2], abs2(Y.flatten(1)[:, points])
    shares = power / (power.sum(0) + TINY) * trust[bins] * (strengths > 0)
    phases, steering = X.flatten(1)[:, points].sgn().T[:, None].conj(), geometry.phasors(finder.leads, hertz)
    runs = zip(phases.split(VOTERS_AT_A_TIME), bins.split(VOTERS_AT_A_TIME), strict=True)
    best = torch.cat([abs2(run @ steering[own]).argmax(-1)[:, 0] for run, own in runs])
    return shares.new_zeros(len(Y), len(finder.azimuths)).index_add_(1, best, shares)


def talker_places(finder: DirectionFinder, mixture: Tensor, sources: Tensor) -> Tensor:
    """Each source's grid point, ``(B, N)``, from waveforms ``(B, M, sample)`` and ``(B, N, sample)``."""
    apart = ((finder.azimuths[:, None] - finder.azimuths + 180) % 360 - 180).abs().to(mixture)
    blur, spectra = torch.exp(-((apart / BLUR) ** 2) / 2), finder.spectra(mixture, sources)
    places = finder.of_spectra(*spectra)
    for item, (own, X, Y) in enumerate(zip(places, *spectra, strict=True)):
        with full_precision(X):
            scores = _votes(finder.of_items(item), X, Y) @ blur
        scores *= 1 + torch.exp(-((apart[own] / REACH) ** 2))
        for _ in own:
            source, place = divmod(int(scores.argmax()), len(apart))
            if apart[place, own[source]] > AGREEMENT and scores[source, place] > 0:
                own[source] = place
            scores *= 1 - (1 - SHARED) * torch.exp(-((apart[place] / REACH) ** 4) / 2)
            scores[source] = -1
    return places
