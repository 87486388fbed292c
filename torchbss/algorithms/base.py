"""What every separator of spectra shares: batch axes, padding, precision and one result type."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchbss.core.channels import check_channel_count
from torchbss.kernels.ops import without_autocast


@dataclass(frozen=True)
class Solution:
    """What ``solve`` returns. The leading axes are the input's."""

    sources: Tensor  # (..., source, freq, frame)
    filters: Tensor  # (..., freq, source, channel): y = filters @ x. FastMNMF2 gives its square diagonaliser.
    history: Tensor | None = None  # (..., n_iter + 1, freq, source, channel), before any repair of order or scale
    costs: Tensor | None = None  # (..., n_iter + 1): the negative log posterior a frame, up to a constant
    posterior: Tensor | None = None  # (..., source, sector): where each source is, if there is a prior
    configurations: Tensor | None = None  # (..., sector, ..., sector): the joint posterior, one axis a source

    def map(self, function: Any) -> "Solution":
        return Solution(**{name: function(value) for name, value in vars(self).items() if value is not None})


def per_item(value: Any, like: Tensor, batch_shape: torch.Size, trailing: int, name: str) -> Tensor:
    """``value`` on the device of ``like``, with its leading axes broadcast to the batch and flattened."""
    value = value.to(like.device) if isinstance(value, Tensor) else torch.tensor(value, device=like.device)
    shape = value.shape[max(value.ndim - trailing, 0) :]
    try:
        return value.expand(*batch_shape, *shape).reshape(batch_shape.numel(), *shape)
    except RuntimeError:
        raise ValueError(f"{name} of shape {tuple(value.shape)} does not fit the batch {tuple(batch_shape)}") from None


def check_lengths(lengths: Any, like: Tensor, batch_shape: torch.Size) -> Tensor | None:
    """Flat lengths along the last axis of ``like``. Those on an accelerator are clamped later, to spare a wait."""
    if lengths is None:
        return None
    lengths = torch.as_tensor(lengths)
    if (
        type(lengths) is Tensor
        and lengths.is_cpu
        and ((lengths < 1) | (lengths > like.shape[-1]) | (lengths % 1 != 0)).any()
    ):
        raise ValueError(f"lengths must be whole numbers from 1 to {like.shape[-1]}, not {lengths.tolist()}")
    return per_item(lengths, like, batch_shape, 0, "lengths")


class SpectralSeparator(nn.Module):
    """Maps complex ``(..., channel, freq, frame)`` to ``(..., source, freq, frame)``, and keeps no state."""

    def forward(self, X: Tensor, lengths: Any = None, **inputs: Any) -> Tensor:
        """The sources alone. The arguments are those of :meth:`solve`."""
        return self.solve(X, lengths, **inputs).sources

    def solve(self, X: Tensor, lengths: Any = None, **inputs: Any) -> Solution:
        """The sources with their filters. ``lengths`` gives each item's frames; outputs are zero beyond them.

        ``history=True`` adds each iteration's filters and cost. ``start``, ``step_size`` and ``prior`` replace the
        module's own for this call, and may differ from item to item. ``guide`` gives rough sources to start from.
        """
        if torch.compiler.is_compiling():  # the compiler has no code for complex numbers, and the kernels are fused
            return torch.compiler.disable(SpectralSeparator.solve)(self, X, lengths, **inputs)
        if not isinstance(X, Tensor) or not X.is_complex() or X.ndim < 3 or 0 in X.shape:
            found = f"{X.dtype} {tuple(X.shape)}" if isinstance(X, Tensor) else type(X).__name__
            raise ValueError(f"the input must be a complex tensor (..., channel, freq, frame), not {found}")
        check_channel_count(X.shape[-3], tuple(X.shape), "(..., channel, freq, frame)")
        batch_shape = X.shape[:-3]
        flat = X.reshape(-1, *X.shape[-3:]).to(torch.promote_types(X.dtype, torch.complex64))
        with without_autocast(X):
            solution = self._solve(flat, check_lengths(lengths, X, batch_shape), batch_shape, **inputs)
        return solution.map(lambda value: value.reshape(batch_shape + value.shape[1:]))

    def _solve(self, X: Tensor, lengths: Tensor | None, batch_shape: torch.Size, **inputs: Any) -> Solution:
        """The same for one batch axis. ``batch_shape`` is what per-item inputs broadcast to."""
        raise NotImplementedError
