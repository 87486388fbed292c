"""Far-field steering vectors and beamformers for any array shape.

Positions are in metres, and azimuths in degrees counter-clockwise from +x. A beamformer is a row: ``y = w @ x``.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

SPEED_OF_SOUND = 343.0
SAME_PLACE = 1e-4  # metres


class NeedsOneArray(ValueError):
    """Positions or directions were given for each item, to something that takes one set for the whole batch."""


def as_real_tensor(values: Any) -> Tensor:
    """A floating tensor from a tensor, an array or nested lists. A tensor keeps its graph."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(np.array(values, dtype=float))
    return tensor if tensor.is_floating_point() else tensor.double()


def check_positions(positions: Any, n_channels: int | None = None) -> Tensor:
    """Microphone positions as ``(channel, 3)``, or a ValueError that names what is wrong with them."""
    positions = as_real_tensor(positions)
    if positions.ndim != 2 or positions.shape[1] not in (2, 3) or len(positions) < 2:
        raise ValueError(f"mic_positions must have shape (channel, 2) or (channel, 3), not {tuple(positions.shape)}")
    if n_channels is not None and len(positions) != n_channels:
        raise ValueError(f"{len(positions)} microphone positions were given for {n_channels} channels")
    if not positions.isfinite().all():
        raise ValueError("a microphone position is NaN or infinite")
    if pairs := (spacings(positions) < SAME_PLACE).triu(1).nonzero().tolist():
        raise ValueError(f"microphones {pairs[0][0]} and {pairs[0][1]} have the same position")
    return torch.nn.functional.pad(positions, (0, 3 - positions.shape[1]))


def check_azimuths(azimuths: Any) -> Tensor:
    """Directions as ``(source,)``, or a ValueError."""
    azimuths = torch.atleast_1d(as_real_tensor(azimuths))
    if azimuths.ndim != 1 or not len(azimuths) or not azimuths.isfinite().all():
        raise ValueError(f"azimuths must be a list of finite angles in degrees, not {azimuths.tolist()}")
    if len((azimuths.detach() % 360).unique()) < len(azimuths):
        raise ValueError(f"two of the azimuths {azimuths.tolist()} are the same direction")
    return azimuths


def for_each_item(check: Callable[[Any], Tensor], values: Any, axes: int) -> Tensor:
    """``check`` of values with so many axes or, if they have one more, of each item's."""
    values = as_real_tensor(values)
    return torch.stack([*map(check, values)]) if values.ndim == axes + 1 and len(values) else check(values)


def spacings(mic_positions: Tensor) -> Tensor:
    """Distances between microphones, ``(..., channel, channel)``."""
    return torch.linalg.vector_norm(mic_positions[..., :, None, :] - mic_positions[..., None, :, :], dim=-1)


def visible_span(mic_positions: Tensor) -> tuple[float, float]:
    """The first azimuth and the width of the range in which an array can tell directions apart.

    A line cannot tell its two sides apart, so it sees 180 degrees, counter-clockwise from its axis.
    """
    plane = mic_positions.detach().cpu().double()[:, :2]
    _, extent, axes = torch.linalg.svd(plane - plane.mean(0))
    if extent[1] > 0.02 * extent[0]:
        return 0.0, 360.0
    return round(math.degrees(math.atan2(axes[0, 1], axes[0, 0])), 6) % 180, 180.0


def lead_times(mic_positions: Tensor, azimuths: Tensor, elevation: float = 0.0) -> Tensor:
    """Seconds by which each microphone hears a plane wave before the array's centre, ``(..., channel, source)``.

    ``mic_positions`` is ``(..., channel, 2 or 3)`` and ``azimuths`` is ``(..., source)``.
    """
    positions, angles = mic_positions - mic_positions.mean(-2, keepdim=True), torch.deg2rad(azimuths)
    level = positions[..., :2] @ torch.stack([angles.cos(), angles.sin()], -2)
    height = positions[..., 2:].sum(-1, keepdim=True)
    return (level * math.cos(math.radians(elevation)) + height * math.sin(math.radians(elevation))) / SPEED_OF_SOUND


def phasors(leads: Tensor, frequencies: Tensor) -> Tensor:
    """``exp(2j pi f lead)``, ``(..., freq, channel, source)``, in the precision of ``frequencies``."""
    phase = 2 * math.pi * frequencies[:, None, None] * leads.to(frequencies)[..., None, :, :]
    return torch.complex(phase.cos(), phase.sin())


def steering_vectors(mic_positions: Tensor, azimuths: Tensor, frequencies: Tensor) -> Tensor:
    """``a_m = exp(2j pi f p_m . u / c)`` as ``(..., freq, channel, source)``, on the device of ``frequencies``."""
    return phasors(lead_times(mic_positions.to(frequencies), azimuths.to(frequencies)), frequencies)


def diffuse_coherence(mic_positions: Tensor, frequencies: Tensor, loading: float = 1e-2) -> Tensor:
    """``sinc(2 f d / c)`` plus sensor noise, as complex ``(..., freq, channel, channel)``."""
    distances = spacings(mic_positions.to(frequencies))[..., None, :, :]
    coherence = torch.sinc(2 / SPEED_OF_SOUND * frequencies[:, None, None] * distances)
    noise = loading * torch.eye(distances.shape[-1], dtype=frequencies.dtype, device=frequencies.device)
    return (coherence + noise).to(frequencies.dtype.to_complex())


def null_beamformers(mic_positions: Tensor, azimuths: Tensor, frequencies: Tensor, depth: float = 100.0) -> Tensor:
    """One MVDR beamformer a direction with nulls on the others, as ``(..., freq, source, channel)``.

    The talkers are ``depth`` times as strong as a diffuse field, which keeps the gain bounded at low frequencies.

    >>> line, angles = torch.tensor([[0.0, 0.0], [0.05, 0.0]]), torch.tensor([40.0, 120.0])
    >>> hertz = torch.tensor([2000.0])
    >>> (null_beamformers(line, angles, hertz) @ steering_vectors(line, angles, hertz)).abs().round(decimals=1)
    tensor([[[1., 0.],
             [0., 1.]]])
    """
    steering = steering_vectors(mic_positions, azimuths, frequencies)
    noise = diffuse_coherence(mic_positions, frequencies) + depth * steering @ steering.mH
    columns = torch.linalg.inv_ex(noise).inverse @ steering
    return (columns / (steering.conj() * columns).real.sum(-2, keepdim=True)).mH
