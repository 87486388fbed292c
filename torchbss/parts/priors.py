"""The beamformer prior of MAP ICA: what a row of the demixing matrix should look like for a talker in each sector."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchbss import geometry, stft
from torchbss.core.batches import per_item
from torchbss.core.options import one_of, whole_number
from torchbss.core.precision import full_precision

FORMAT_VERSION = 1
LEARNABLE = ("means", "covariances", "weights", "azimuths", "mic_positions")
SAMPLES = 16  # beamformers a sector, at evenly spaced quantiles; as good as thousands of random ones
NULL_SAMPLES = 4  # placements of the competing talkers
NULL_DEPTH = 100.0
BINS_AT_A_TIME = 128


@dataclass(frozen=True)
class SectorGaussians:
    """A prior's numbers. Leading axes, if any, broadcast against the batch, so a network can predict any of them.

    A ``source`` axis of length one serves all sources. ``floor`` times a mean's power is added to its covariance,
    which therefore only has to be positive semidefinite.
    """

    means: Tensor  # (..., freq, source, sector, channel), complex rows
    covariances: Tensor  # (..., freq, source, sector, channel, channel): E[(w - mean)^H (w - mean)]
    log_weights: Tensor  # (..., source, sector): sources are independent, except that they shun each other's sectors
    table: Tensor | None = None  # (..., sector, ..., sector), an axis a source: the log of a factor on p(configuration)
    floor: float = 0.05

    def replace(self, **fields: Any) -> "SectorGaussians":
        return replace(self, **fields)

    def flattened(self, like: Tensor, batch_shape: torch.Size, n_sources: int) -> "SectorGaussians":
        fields = {}
        for name, axes in {"means": 4, "covariances": 5, "log_weights": 2, "table": n_sources}.items():
            if (value := getattr(self, name)) is not None:
                fields[name] = per_item(value, like, torch.Size([1]) if value.ndim <= axes else batch_shape, axes, name)
        return self.replace(**fields)

    def for_input(self, X: Tensor) -> tuple[Tensor, Tensor]:
        if (self.means.shape[-1], self.means.shape[1]) != X.shape[1:3]:
            raise ValueError(
                f"the prior is for {self.means.shape[1]} bins and {self.means.shape[-1]} microphone positions, "
                f"but the input has {X.shape[2]} bins and {X.shape[1]} channels"
            )
        return self.means.to(X.dtype), self.covariances.to(X.dtype)

    def log_weights_of(self, n_sources: int) -> Tensor:
        if (given := self.log_weights.shape[1]) > n_sources:
            raise ValueError(f"the prior has {given} azimuths, for {n_sources} sources")
        return nn.functional.pad(self.log_weights.log_softmax(-1), (0, 0, 0, n_sources - given))


class BeamformerPrior(nn.Module):
    """A mixture of Gaussians over demixing filters, for any array shape (MAP ICA, equations 10, 15 and section 4.1).

        p(W) = sum_Theta p(Theta) prod_f prod_n N(w_n(f); mean(f, theta_n), covariance(f, theta_n))

    The azimuths are cut into sectors: 180 degrees of them for a line array, else 360. Each sector's Gaussian is
    fitted to superdirective beamformers aimed around its centre. Calling the module gives its
    :class:`SectorGaussians`, for other ``azimuths`` or ``mic_positions`` if given, which may have batch axes.

    Args:
        mic_positions: ``(channel, 2 or 3)``, in metres.
        sample_rate, n_fft: Those of the spectra.
        azimuths: Degrees. ``p(Theta)`` favours source n near ``azimuths[n]``, and is uniform for the others.
        spread: How far off the azimuths may be, in degrees.
        table: Your own ``p(Theta)``, with one axis of sectors for each source. It need not sum to one.
        nulls: The beamformers put nulls on the other given azimuths.
        sector_width: Degrees.
        floor: The least variance, relative to the mean's power. The sampled covariances are nearly singular.
        learn: Which of ``"means"``, ``"covariances"``, ``"weights"``, ``"azimuths"`` and ``"mic_positions"`` are
            parameters.

    >>> prior = BeamformerPrior([[-0.02, 0], [0.02, 0]], 8000, 256, azimuths=[50, 130])
    >>> prior.sectors[prior().log_weights.argmax(-1)].tolist()
    [50.0, 130.0]
    """

    def __init__(
        self,
        mic_positions: Any,
        sample_rate: float,
        n_fft: int,
        azimuths: Any = None,
        *,
        spread: float = 10.0,
        table: Any = None,
        nulls: bool = False,
        sector_width: float = 20.0,
        floor: float = 0.05,
        learn: Collection[str] = (),
    ) -> None:
        super().__init__()
        learn = {one_of("learn", name, LEARNABLE) for name in ([learn] if isinstance(learn, str) else learn)}
        if not (sample_rate > 0 and spread > 0 and floor > 0 and 1 <= sector_width <= 90):
            raise ValueError("sample_rate, spread and floor must be positive, and sector_width from 1 to 90 degrees")
        if azimuths is None and "azimuths" in learn:
            raise ValueError("learning the azimuths needs azimuths to start from")
        self.sample_rate, self.n_fft = sample_rate, whole_number("n_fft", n_fft, 2)
        self.spread, self.nulls, self.floor = spread, nulls, floor
        positions = geometry.check_positions(mic_positions).detach().float()
        first, span = geometry.visible_span(positions)
        count = round(span / sector_width)
        self.sector_width = span / count

        def hold(name: str, value: Tensor | None, kind: str = "") -> Any:
            if value is None:
                return None
            return nn.Parameter(value.clone()) if (kind or name) in learn else nn.Buffer(value.clone())

        self.format_version = nn.Buffer(torch.tensor(FORMAT_VERSION))
        self.sectors = nn.Buffer((first + (torch.arange(count) + 0.5) * self.sector_width).to(positions) % 360)
        self.mic_positions = hold("mic_positions", positions)
        self.azimuths = hold(
            "azimuths", None if azimuths is None else geometry.check_azimuths(azimuths).detach().to(positions)
        )
        self.log_table = hold("log_table", None if table is None else _log_table(table, count).to(positions), "weights")
        # Complex numbers are held as real pairs, since .double() and .to() would drop their imaginary parts.
        with torch.no_grad():
            means, covariances = (torch.view_as_real(part) for part in self._fit(positions, self.azimuths))
        moves = bool(learn & {"azimuths", "mic_positions"})
        self.means, self.covariances = (hold("", None if moves else part) for part in (means, covariances))
        sources = 1 if self.azimuths is None else len(self.azimuths)
        offsets = torch.zeros_like(means), torch.zeros_like(covariances), means.new_zeros(sources, count)
        self.mean_offsets, self.root_offsets, self.weight_offsets = (
            hold(kind, offset if kind in learn else None) for kind, offset in zip(LEARNABLE, offsets, strict=False)
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (version := int(state_dict.get(f"{prefix}format_version", FORMAT_VERSION))) > FORMAT_VERSION:
            raise ValueError(f"the prior has format {version}, which needs a later torchbss")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, azimuths: Any = None, mic_positions: Any = None) -> SectorGaussians:
        refit = self.means is None or mic_positions is not None or (azimuths is not None and self.nulls)
        like = self.sectors.to(torch.promote_types(self.sectors.dtype, torch.float32))  # half has no complex algebra
        positions = geometry.as_real_tensor(self.mic_positions if mic_positions is None else mic_positions).to(like)
        azimuths = self.azimuths if azimuths is None else azimuths
        azimuths = None if azimuths is None else geometry.as_real_tensor(azimuths).to(like)
        with full_precision(positions):
            if refit:
                means, covariances = self._fit(positions, azimuths)
            else:
                means, covariances = (torch.view_as_complex(part.to(like)) for part in (self.means, self.covariances))
            if self.root_offsets is not None:  # a square plus a congruence is semidefinite whatever the parameter
                root = torch.view_as_complex(self.root_offsets.to(like)) + torch.eye(
                    means.shape[-1], device=like.device
                )
                power = means.abs().square().mean(-1)[..., None, None]
                excess = root.mH @ root * power * self.floor / 2
                covariances = root.mH @ covariances @ root + excess
            if self.mean_offsets is not None:
                means = means + torch.view_as_complex(self.mean_offsets.to(like))
            log_weights = self._log_weights(positions, azimuths)
        if self.weight_offsets is not None:
            log_weights = log_weights + self.weight_offsets
        floor = self.floor if self.root_offsets is None else self.floor / 2
        return SectorGaussians(means, covariances, log_weights, self.log_table, floor)

    def _log_weights(self, positions: Tensor, azimuths: Tensor | None) -> Tensor:
        """A Gaussian in the delays, so that directions which the array cannot tell apart count as one."""
        if azimuths is None:
            return self.sectors.new_zeros(1, len(self.sectors))
        centres = geometry.lead_times(positions, self.sectors.to(positions))[..., None, :]
        distance = (geometry.lead_times(positions, azimuths)[..., None] - centres).square().sum(-3)
        return -distance / (
            4 * math.radians(self.spread) ** 2 * centres.square().sum(-3).mean(-1, keepdim=True) + 1e-30
        )

    def _fit(self, positions: Tensor, azimuths: Tensor | None) -> tuple[Tensor, Tensor]:
        hertz = stft.frequencies(self.n_fft, self.sample_rate, positions)
        aims = (self.sectors[:, None] + self.sector_width / 2 * _quantiles(SAMPLES, positions)).flatten()
        steering = geometry.steering_vectors(positions, aims, hertz)[..., None, None, :, :]
        noise = geometry.diffuse_coherence(positions, hertz)[..., None, None, :, :]
        if self.nulls and azimuths is not None:
            noise = noise + NULL_DEPTH * self._competitors(positions, azimuths, hertz)
        # The beamformers of all bins at once would be a hundred times the size of their moments.
        runs = zip(noise.split(BINS_AT_A_TIME, -5), steering.split(BINS_AT_A_TIME, -5), strict=True)
        means, covariances = zip(*(_moments(*run) for run in runs), strict=True)
        return torch.cat(means, -4), torch.cat(covariances, -5)

    def _competitors(self, positions: Tensor, azimuths: Tensor, hertz: Tensor) -> Tensor:
        """``sum over k != n of a_k a_k^H``, ``(..., freq, source, placement, channel, channel)``."""
        placed = azimuths[..., None] + self.spread / 2 * _quantiles(NULL_SAMPLES, positions)
        steering = geometry.steering_vectors(positions, placed.flatten(-2), hertz).mT.unflatten(-2, (-1, NULL_SAMPLES))
        outer = steering[..., None] * steering.conj()[..., None, :]
        return outer.sum(-4, keepdim=True) - outer


def _moments(noise: Tensor, steering: Tensor) -> tuple[Tensor, Tensor]:
    """Each sector's mean and covariance of the MVDR rows ``a^H N^-1``, at unit length.

    Both inputs have the axes ``(..., freq, source, placement, channel, any)``.
    """
    rows = torch.linalg.inv_ex(noise).inverse.mT @ steering.conj()
    rows = rows * (rows * rows.conj()).sum(-2, keepdim=True).real.rsqrt()
    rows = rows.unflatten(-1, (-1, SAMPLES)).transpose(-4, -2).flatten(-2)
    means = rows.mean(-1)
    centred = rows - means[..., None]
    return means, (centred @ centred.mH).mT / rows.shape[-1]


def _quantiles(count: int, like: Tensor) -> Tensor:
    return torch.special.ndtri((torch.arange(count, dtype=like.dtype, device=like.device) + 0.5) / count)


def _log_table(table: Any, sectors: int) -> Tensor:
    table = geometry.as_real_tensor(table).detach()
    if set(table.shape) != {sectors} or not (table.isfinite().all() and (table >= 0).all() and table.any()):
        raise ValueError(f"table must hold probabilities, with an axis of {sectors} sectors for each source")
    return (table / table.sum()).log().clamp(min=-1e9)
