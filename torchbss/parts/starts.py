"""First demixing matrices. All are square, and act on the white signal."""

import torch
from torch import Tensor

from torchbss.core.options import one_of
from torchbss.kernels.rules import TINY, abs2
from torchbss.parts.whitening import WhiteMixture

STARTS = ("whitening", "identity")
NUDGE = 1e-5  # no rule leaves a singular matrix
ALIKE = 1 - 1e-5  # the squared cosine above which two filters count as one


def _axes(mixture: WhiteMixture, n_sources: int) -> Tensor:
    identity = mixture.identity()
    return identity if n_sources == identity.shape[-1] else mixture.usable_first().expand_as(identity)


def _nudges(filters: Tensor) -> Tensor:
    """Large where two filters are alike, as beamformers are at 0 Hz.

    A gradient rule needs tens of iterations to part them, and projection back would amplify the bin until then.
    """
    rows = filters.detach() / (filters.detach().abs().amax(-1, keepdim=True) + TINY)
    power = abs2(rows).sum(-1, keepdim=True)
    alike = (abs2(rows @ rows.mH) >= ALIKE * power * power.mT).triu(1)
    return NUDGE + alike.any(-1, keepdim=True).any(-2, keepdim=True).to(power.dtype)


def completed(rows: Tensor, mixture: WhiteMixture, nudge: float | Tensor = NUDGE, least: float = NUDGE) -> Tensor:
    """``(B, F, N, M)`` rows made independent, above rows for the background. Rows count as ``least`` long or more."""
    own, rest = mixture.usable_first().expand_as(mixture.identity()).tensor_split([rows.shape[2]], 2)
    return torch.cat([rows + nudge * (abs2(rows).sum(-1, keepdim=True) + least**2).sqrt() * own, rest], 2)


def unit_power(filters: Tensor, mixture: WhiteMixture) -> Tensor:
    """Filters ``(B or 1, F, N, M)`` for the microphones, each scaled to an output power of one."""
    return filters / (torch.linalg.vector_norm(filters @ mixture.dewhitener, dim=-1, keepdim=True) + TINY)


def first_demixing(start: str | Tensor, mixture: WhiteMixture, n_sources: int, normalised: bool) -> Tensor:
    """From a name, or from ``(B, F, source, channel)`` filters for the microphones.

    ``normalised`` brings the outputs to a mean power of one, by one gain for each item.
    """
    _, channels, bins, _ = mixture.signal.shape
    if isinstance(start, Tensor):
        if start.ndim != 4 or start.shape[1] not in (1, bins) or start.shape[2:] != (n_sources, channels):
            raise ValueError(
                f"start must have shape (..., {bins}, {n_sources}, {channels}), not {tuple(start.shape[1:])}"
            )
        rows = start.to(mixture.signal.dtype) @ mixture.dewhitener
    elif one_of("start", start, STARTS) == "identity":
        rows = _axes(mixture, n_sources)[:, :, :n_sources] @ mixture.dewhitener
    else:
        return _axes(mixture, n_sources)
    if normalised:
        rows = rows / (rows.detach().abs().amax((1, 2, 3), keepdim=True) + TINY**0.5)
        rows = rows * (abs2(rows).sum(-1, keepdim=True).mean((1, 2), keepdim=True) + NUDGE**4).rsqrt()
    return completed(rows, mixture, _nudges(start) if isinstance(start, Tensor) else 0)
