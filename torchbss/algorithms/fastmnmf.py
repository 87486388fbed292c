"""FastMNMF2: the loop with a model that mixes the sources' variances, and a Wiener filter at its end."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchbss.algorithms.base import Solution
from torchbss.algorithms.iteration import Iteration
from torchbss.algorithms.loop import DemixingLoop
from torchbss.core.channels import MAX_CHANNELS
from torchbss.core.options import whole_number
from torchbss.kernels import ops
from torchbss.kernels.reference import FLOOR
from torchbss.kernels.rules import UpdateRule
from torchbss.parts.models import State
from torchbss.parts.nmf import NMF
from torchbss.parts.scaling import SCALINGS
from torchbss.parts.wiener import wiener_filter

LEAKAGE = 1e-2  # a source's first gain on the rows that are not its own


class FastMNMF2(DemixingLoop):
    """Multichannel NMF with jointly diagonal spatial covariances (Sekiguchi et al., 2020).

    Row m of ``Q x`` has variance ``sum_n gains_nm (basis_n @ activations_n)``, so a source need not be a single row:
    there may be more sources than channels, or fewer. The outputs come from the multichannel Wiener filter. The other
    options are those of :class:`~torchbss.DemixingLoop`, whose filters are here the square ``Q``.

    >>> FastMNMF2(n_iter=10, n_sources=3)(torch.randn(2, 33, 50, dtype=torch.cfloat)).shape
    torch.Size([3, 33, 50])
    """

    def __init__(
        self,
        n_iter: int = 100,
        n_components: int = 8,
        update: str | UpdateRule = "iss",
        degrees_of_freedom: float | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(n_iter, NMF(n_components, degrees_of_freedom, seed), update, **options)
        whole_number("n_sources", self.n_sources or 1, 1, MAX_CHANNELS)
        if self.permutation is not None:
            raise ValueError("FastMNMF2 takes no permutation: its model ties the bins together")

    def _row_count(self, channels: int) -> int:
        return channels

    def _first_state(self, iteration: Iteration) -> State:
        mixture, channels = iteration.mixture, iteration.n_rows
        n_sources = max(self.n_sources or channels, 2)  # one source is told from a second, which takes the rest
        sources, rows = (torch.arange(count, device=mixture.mask.device) for count in (n_sources, channels))
        gains = (sources[:, None] % channels == rows) + (rows >= n_sources) / n_sources + LEAKAGE
        return *self.model.start(mixture, n_sources), gains.to(mixture.mask).expand(len(mixture.mask), -1, -1)

    def _outputs(self, iteration: Iteration, W: Tensor, state: State) -> Solution:
        mixture, (basis, activations, gains) = iteration.mixture, state
        rows = SCALINGS[self.scaling](W, mixture.reference_row(self.reference))

        def filtered(rows: Tensor, X: Tensor) -> Tensor:
            return wiener_filter(ops.demix(rows, X), basis @ activations, gains, FLOOR**2)[:, : self.n_sources]

        apply = partial(filtered, mixture.for_microphones(rows))
        return Solution(filtered(rows, mixture.signal), mixture.for_microphones(W), apply=apply)
