"""What every separator of spectra shares: batch axes, padding, precision and one result type."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchbss.core.batches import check_lengths
from torchbss.core.channels import check_channel_count
from torchbss.core.precision import full_precision
from torchbss.kernels.first_call import first_call


@dataclass(frozen=True)
class Solution:
    """What ``solve`` returns. The leading axes are the input's."""

    sources: Tensor  # (..., source, freq, frame)
    filters: Tensor | None = None  # (..., freq, source, channel): y = filters @ x, or FastMNMF2's diagonaliser
    history: Tensor | None = None  # (..., n_iter + 1, freq, source, channel), before alignment and projection back
    costs: Tensor | None = None  # (..., n_iter + 1): the negative log posterior a frame, up to a constant
    posterior: Tensor | None = None  # (..., source, sector): where each source is, if there is a prior
    configurations: Tensor | None = None  # (..., sector, ..., sector): the joint posterior, one axis a source
    masks: Tensor | None = None  # (..., class, freq, frame), of a clustering
    apply: Callable[[Tensor], Tensor] | None = None  # the same filters and masks on (item, channel, freq, frame)

    def map(self, function: Any) -> "Solution":
        return replace(self, **{name: function(value) for name, value in vars(self).items() if torch.is_tensor(value)})


class SpectralSeparator(nn.Module):
    """Maps complex ``(..., channel, freq, frame)`` to ``(..., source, freq, frame)``, and keeps no state."""

    @property
    def takes_pieces(self) -> bool:
        """Whether it may be shown a batch a few items at a time: it holds nothing for each item, and joins none."""
        return False

    def forward(self, X: Tensor, lengths: Any = None, **inputs: Any) -> Tensor:
        """The sources alone. The arguments are those of :meth:`solve`."""
        return self.solve(X, lengths, **inputs).sources

    def solve(self, X: Tensor, lengths: Any = None, **inputs: Any) -> Solution:
        """The sources with their filters. ``lengths`` gives each item's frames; outputs are zero beyond them.

        ``history=True`` adds each iteration's filters and cost. ``start``, ``step_size`` and ``prior`` replace the
        module's own for this call, and may differ from item to item. ``guide`` gives rough sources to start from.
        """
        if torch.compiler.is_dynamo_compiling():  # it has no code for complex numbers, and the kernels are fused
            return torch.compiler.disable(SpectralSeparator.solve)(self, X, lengths, **inputs)
        if not isinstance(X, Tensor) or not X.is_complex() or X.ndim < 3 or 0 in X.shape:
            found = f"{X.dtype} {tuple(X.shape)}" if isinstance(X, Tensor) else type(X).__name__
            raise ValueError(f"the input must be a complex tensor (..., channel, freq, frame), not {found}")
        check_channel_count(X.shape[-3], tuple(X.shape), "(..., channel, freq, frame)")
        batch_shape = X.shape[:-3]
        flat = X.reshape(-1, *X.shape[-3:]).to(torch.promote_types(X.dtype, torch.complex64))
        with full_precision(X), first_call():
            solution = self._solve(flat, check_lengths(lengths, X, batch_shape), batch_shape, **inputs)
        return solution.map(lambda value: value.reshape(batch_shape + value.shape[1:]))

    def _solve(self, X: Tensor, lengths: Tensor | None, batch_shape: torch.Size, **inputs: Any) -> Solution:
        """The same for one batch axis. ``batch_shape`` is what per-item inputs broadcast to."""
        raise NotImplementedError
