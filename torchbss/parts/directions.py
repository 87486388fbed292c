"""Directions of separated sources, from the phases of their mixing vectors."""

from copy import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss import geometry, stft
from torchbss.kernels import ops
from torchbss.kernels.rules import TINY, abs2

GRID_STEP = 2.0  # degrees
ELEVATIONS = (0.0, 20.0, 35.0, 50.0)  # a talker above a flat array has shorter delays than any in its plane
ALL_ELEVATIONS = (0.0, 15.0, -15.0, 30.0, -30.0, 45.0, -45.0, 60.0, -60.0, 75.0, -75.0)
FLAT = 0.05  # an array's height over its width
FRAME_SECONDS = 0.032
OVERSAMPLING = 16  # of the delays
HIGHEST_SPEECH = 8000.0  # hertz


def _pairs(channels: int, device: torch.device) -> Tensor:
    return torch.triu_indices(channels, channels, 1, device=device)


def pair_phases(mixing: Tensor) -> Tensor:
    """Unit phasors between each pair of microphones: ``(..., channel, source)`` to ``(..., source, pair)``."""
    first, second = _pairs(mixing.shape[-2], mixing.device)
    unit = mixing.mT / (mixing.mT.abs() + TINY)
    return unit[..., first] * unit[..., second].conj()


def onsets(power: Tensor) -> Tensor:
    """The share of positive ``power``, ``(..., frame)``, that is new since half a frame ago."""
    return (1 - pad(power, (2, 0))[..., :-2] / power).relu()


def _grid(positions: Tensor) -> tuple[float, float, bool]:
    """The first azimuth and the span that an array sees, and whether it is flat."""
    height = positions[:, 2].max() - positions[:, 2].min()
    return *geometry.visible_span(positions), bool(height <= FLAT * geometry.spacings(positions).max())


class DirectionFinder(nn.Module):
    """Steered response power with the phase transform, on a grid of the directions that an array can tell apart.

    ``mic_positions`` may have a first axis of items, whose arrays must tell the same directions apart.
    """

    def __init__(self, mic_positions: object, sample_rate: float) -> None:
        super().__init__()
        positions = geometry.for_each_item(geometry.check_positions, mic_positions, 2).detach().cpu()
        (first, span, is_flat), *others = {_grid(own) for own in positions.view(-1, *positions.shape[-2:])}
        if others:
            raise geometry.NeedsOneArray("a batch's arrays must be all lines along one axis, all flat, or all solid")
        azimuths = first + torch.arange(0, min(span + GRID_STEP, 360), GRID_STEP)
        elevations = (ELEVATIONS if span == 360 else ELEVATIONS[:1]) if is_flat else ALL_ELEVATIONS
        self.sample_rate = sample_rate
        self.named_elevations = ELEVATIONS[:1] if is_flat else ALL_ELEVATIONS  # that an azimuth alone may stand for
        self.positions = nn.Buffer(positions, persistent=False)
        self.azimuths = nn.Buffer(azimuths.repeat(len(elevations)) % 360, persistent=False)
        leads = [geometry.lead_times(positions, azimuths.to(positions), elevation) for elevation in elevations]
        self.leads = nn.Buffer(torch.cat(leads, -1), persistent=False)

    def of_items(self, items: int | list[int]) -> "DirectionFinder":
        """For those items of its batch alone."""
        if self.positions.ndim == 2:
            return self
        finder = copy(self)
        finder._buffers = self._buffers | {"positions": self.positions[items], "leads": self.leads[items]}
        return finder

    def hertz(self, like: Tensor) -> Tensor:
        """The frequencies of the bins along axis 1 of ``like``."""
        return stft.frequencies(2 * like.shape[1] - 2, self.sample_rate, like)

    def wavelengths(self, hertz: Tensor) -> Tensor:
        """How many fit between each pair of microphones, ``(..., F, pair)``."""
        first, second = _pairs(self.positions.shape[-2], hertz.device)
        metres = geometry.spacings(self.positions.to(hertz))[..., None, first, second]
        return hertz[:, None] * metres / geometry.SPEED_OF_SOUND

    def _leads_at(self, places: Tensor) -> Tensor:
        leads = self.leads.to(places.device).mT
        return leads[places] if leads.ndim == 2 else leads.take_along_dim(places[..., None], 1)

    def agreement(self, mixing: Tensor, places: Tensor) -> Tensor:
        """How well each bin's columns fit the grid points ``places``, ``(B, S)``, as ``(B, F, S, N)`` in [-1, 1]."""
        steering = geometry.phasors(self._leads_at(places).mT, self.hertz(mixing))
        wanted, found = (torch.view_as_real(pair_phases(columns)).flatten(-2) for columns in (steering, mixing))
        return wanted @ found.mT / (found.shape[-1] / 2)

    def response(self, cross: Tensor) -> Tensor:
        """``(B, N, grid)``: how well cross-spectra ``(B, F, N, pair)`` fit each grid point, summed over bins."""
        cross = cross * (self.hertz(cross) <= HIGHEST_SPEECH)[:, None, None]
        # Summing over bins at every delay is an inverse FFT.
        correlation = torch.fft.irfft(cross.permute(0, 2, 3, 1), OVERSAMPLING * (2 * cross.shape[1] - 2))
        first, second = _pairs(self.leads.shape[-2], cross.device)
        leads = self.leads.to(cross.device)
        lags = ((leads[..., second, :] - leads[..., first, :]) * self.sample_rate * OVERSAMPLING).round().long()
        return correlation.take_along_dim(lags.view(-1, 1, *lags.shape[-2:]) % correlation.shape[-1], -1).sum(2)

    def forward(self, mixing: Tensor) -> Tensor:
        """Each source's grid point, ``(B, N)``, from mixing matrices ``(B, F, M, N)`` whose columns are in order."""
        return self.response(pair_phases(mixing)).argmax(-1)

    def spectra(self, mixture: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        """Of both, on frames short enough to show onsets."""
        n_fft = stft.frame_size(FRAME_SECONDS, self.sample_rate)
        peak = mixture.detach().abs().amax((1, 2), keepdim=True) + TINY
        return stft.stft(mixture.detach() / peak, n_fft), stft.stft(sources.detach() / peak, n_fft)

    def of_sources(self, mixture: Tensor, sources: Tensor) -> Tensor:
        """Each source's grid point, ``(B, N)``, from waveforms."""
        return self.of_spectra(*self.spectra(mixture, sources))

    def of_spectra(self, X: Tensor, Y: Tensor) -> Tensor:
        """From :meth:`spectra`: the microphones' phases at onsets, before any echo, where one source dominates."""
        heard, power = abs2(X), abs2(Y)
        total = heard.sum(1, keepdim=True) + TINY
        weights = (onsets(total) * power / (power.sum(1, keepdim=True) + TINY)).square()
        first, second = _pairs(X.shape[1], X.device)
        cross = ops.covariance(X * (heard + TINY).rsqrt(), weights)[..., first, second]
        # Many wavelengths between two microphones make their phase ambiguous.
        wavelengths = self.wavelengths(self.hertz(cross))[..., None, :]
        return self.response(cross / (1 + 3 * wavelengths)).argmax(-1)

    def nearness(self, places: Tensor) -> Tensor:
        """``(B, N, N)``: the mean distance between the sources' delays over each pair's own, from 1/3 to 3."""
        found, n = self._leads_at(places).float(), places.shape[-1]
        distances = geometry.spacings(found) + TINY
        return (distances.sum((1, 2), keepdim=True) / (n * (n - 1)) / distances).clamp(1 / 3, 3)

    def order(self, places: Tensor, azimuths: Tensor) -> Tensor:
        """``(B, N)``: the source nearest to each of ``azimuths``, then the others.

        Nearness is in delays, so that directions which the array cannot tell apart count as one.
        """
        found = self._leads_at(places).float()  # squared delays vanish in half precision
        positions, azimuths = self.positions.to(found), azimuths.to(found)
        wanted = torch.stack([geometry.lead_times(positions, azimuths, up).mT for up in self.named_elevations], -2)
        scores = -(wanted[..., :, None, :, :] - found[..., None, :, None, :]).square().sum(-1).amin(-1)
        n = places.shape[-1]
        return ops.assign(pad(scores, (0, 0, 0, n - scores.shape[-2])))
