"""Named methods. Each only picks parts for :class:`~torchbss.DemixingLoop`, whose other options all of them take."""

from typing import Any

from torch import nn

from torchbss.algorithms.loop import DemixingLoop
from torchbss.kernels.rules import UpdateRule
from torchbss.parts.models import source_model
from torchbss.parts.nmf import NMF
from torchbss.parts.priors import BeamformerPrior


class FDICA(DemixingLoop):
    """Frequency-domain ICA: each bin is separated alone, and the bins' orders are then aligned.

    The default is the scaled natural gradient of Douglas and Gupta (2007) with the score ``y / |y|``. With
    ``update="ip"``, ``"ip2"`` or ``"iss"`` it is auxiliary-function ICA (Ono and Miyabe, 2010).

    >>> import torch
    >>> FDICA(n_iter=10)(torch.randn(2, 33, 50, dtype=torch.cfloat)).shape
    torch.Size([2, 33, 50])
    """

    def __init__(
        self,
        n_iter: int = 150,
        update: str | UpdateRule = "scaled_ng",
        model: str | nn.Module = "laplace",
        permutation: str | nn.Module | None = "correlation",
        **options: Any,
    ) -> None:
        super().__init__(n_iter, source_model(model, across_bins=False), update, permutation=permutation, **options)


class MAPICA(DemixingLoop):
    """Maximum a posteriori ICA with a beamformer prior (equations 9 to 16 of the MAP ICA paper).

    It starts at the prior's mean. Each iteration updates the posterior over source configurations, then the filters.
    The paper's own rule is ``update="ng"``. ``solve`` returns the posterior too.

    >>> import torch
    >>> prior = BeamformerPrior([[-0.02, 0], [0.02, 0]], 8000, 64, azimuths=[50, 130])
    >>> MAPICA(prior, n_iter=10).solve(torch.randn(2, 33, 50, dtype=torch.cfloat)).configurations.shape
    torch.Size([9, 9])
    """

    def __init__(
        self,
        prior: BeamformerPrior,
        n_iter: int = 150,
        update: str | UpdateRule = "scaled_ng",
        model: str | nn.Module = "laplace",
        **options: Any,
    ) -> None:
        super().__init__(n_iter, source_model(model, across_bins=False), update, prior=prior, **options)


class AuxIVA(DemixingLoop):
    """Independent vector analysis (Ono, 2011): a source's bins share their weights, so no alignment is needed.

    ``model`` is ``"laplace"``, ``"gauss"``, a :class:`~torchbss.SourceModel`, or any module from power to weights.
    With fewer sources than channels this is OverIVA (Scheibler and Ono, 2019).

    >>> import torch
    >>> AuxIVA(n_iter=10, n_sources=2)(torch.randn(8, 3, 33, 50, dtype=torch.cfloat)).shape
    torch.Size([8, 2, 33, 50])
    """

    def __init__(
        self, n_iter: int = 50, update: str | UpdateRule = "iss", model: str | nn.Module = "laplace", **options: Any
    ) -> None:
        super().__init__(n_iter, source_model(model, across_bins=True), update, **options)


class ILRMA(DemixingLoop):
    """Independent low-rank matrix analysis (Kitamura et al., 2016): each variance is an :class:`~torchbss.NMF`.

    >>> import torch
    >>> ILRMA(n_iter=10, n_components=2)(torch.randn(2, 33, 50, dtype=torch.cfloat)).shape
    torch.Size([2, 33, 50])
    """

    def __init__(
        self,
        n_iter: int = 100,
        n_components: int = 2,
        update: str | UpdateRule = "iss",
        degrees_of_freedom: float | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(n_iter, NMF(n_components, degrees_of_freedom, seed), update, **options)
