"""Source models: each turns the outputs' power into weights.

A model is a cost ``G(P)`` on the power ``P = |y|^2``. Its weights are ``G'(P)``, so its score is ``f(y) = G'(P) y``.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchbss.core.options import choose, whole_number
from torchbss.kernels import ops
from torchbss.kernels.fused import fused
from torchbss.kernels.reference import CONTRASTS, FLOOR
from torchbss.parts.whitening import WhiteMixture

State = tuple[Tensor, ...]


class SourceModel(nn.Module):
    """The base of the built-in models. A new one defines :meth:`weights` and, to report costs, :meth:`cost`.

    With ``across_bins`` a model sees each frame's mean power over bins, ``(B, N, 1, T)``, which ties a source's
    bins together. Without, it sees ``(B, N, F, T)``.
    """

    takes_pieces = False  # whether it may be shown a batch a few items at a time
    scale_exponent = 0.0  # c = d^-exponent undoes a change of scale in the scaled gradient; 0 if there is none

    def __init__(self, across_bins: bool = False) -> None:
        super().__init__()
        self.across_bins = across_bins

    @property
    def contrast(self) -> str:
        """The kernels' name for it, if they can apply it themselves."""
        return ""

    @property
    def has_kernel(self) -> bool:
        """Whether it ties the bins together, and the kernels can still run it: see :meth:`iterated`."""
        return self.across_bins and bool(self.contrast)

    def iterated(
        self, mixture: WhiteMixture, W: Tensor, state: State, steps: Tensor, bins: int, rule: str, count: int
    ) -> tuple[Tensor, State]:
        """Square ``W`` and the state after ``count`` iterations in one call. The lowest ``bins`` are pooled."""
        settings = bins, self.contrast, rule, self.scale_exponent, count
        return ops.pooled_update(mixture.signal, W, mixture.frames, steps, *settings), state

    def weights(self, power: Tensor) -> Tensor:
        raise NotImplementedError

    def cost(self, power: Tensor, state: State) -> Tensor | None:
        """``G(P)``, element by element, or None for weights that come from no cost."""
        return None

    def start(self, mixture: WhiteMixture, n_sources: int) -> State:
        return ()

    def forward(self, power: Tensor, state: State, mask: Tensor) -> tuple[Tensor, State]:
        return self.weights(power), state

    def normalise(self, W: Tensor, state: State, mask: Tensor) -> tuple[Tensor, State]:
        """Pins a scale that the filters and the state could trade without changing the cost."""
        return W, state


@fused
def _weights_of(power: Tensor, contrast: str) -> Tensor:
    return CONTRASTS[contrast](power)


class GeneralisedGaussian(SourceModel):
    """``G = (2 / shape) P^(shape / 2)``: Laplace at shape 1, and the cubic score ``|y|^2 y`` at shape 4."""

    takes_pieces = True

    def __init__(self, shape: float, across_bins: bool = False) -> None:
        super().__init__(across_bins)
        if not shape > 0:
            raise ValueError(f"shape must be positive, not {shape}")
        self.shape, self.scale_exponent = shape, 1 / shape

    @property
    def contrast(self) -> str:
        is_ours = type(self) in (GeneralisedGaussian, Laplace)  # a subclass must never run as its parent
        return {1.0: "laplace", 4.0: "cubic"}.get(self.shape, "") if is_ours else ""

    def weights(self, power: Tensor) -> Tensor:
        return _weights_of(power, self.contrast) if self.contrast else (power + FLOOR) ** (self.shape / 2 - 1)

    def cost(self, power: Tensor, state: State) -> Tensor:
        return 2 / self.shape * (power + FLOOR) ** (self.shape / 2)


class Laplace(GeneralisedGaussian):
    """``G = 2 |y|``, whose score is ``y / |y|``."""

    def __init__(self, across_bins: bool = False) -> None:
        super().__init__(1.0, across_bins)


class Tanh(SourceModel):
    """``G = (2 / alpha) log cosh(alpha |y|)``, whose score is ``tanh(alpha |y|) y / |y|``."""

    scale_exponent = 1.0

    def __init__(self, alpha: float = 10.0, across_bins: bool = False) -> None:
        super().__init__(across_bins)
        self.alpha = alpha

    def weights(self, power: Tensor) -> Tensor:
        size = (power + FLOOR).sqrt()
        return torch.tanh(self.alpha * size) / size

    def cost(self, power: Tensor, state: State) -> Tensor:
        size = self.alpha * (power + FLOOR).sqrt()
        return 2 / self.alpha * torch.logaddexp(size, -size)


def mean_over_frames(values: Tensor, mask: Tensor) -> Tensor:
    """For values that are zero beyond each item's frames."""
    return values.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)


class Gauss(SourceModel):
    """A Gaussian whose variance is free in every frame: ``G = log P``."""

    takes_pieces = True

    def forward(self, power: Tensor, state: State, mask: Tensor) -> tuple[Tensor, State]:
        # The cost ignores scale, and silent frames would let it grow at every iteration.
        return 1 / (power / (mean_over_frames(power, mask) + FLOOR) + FLOOR), state

    def cost(self, power: Tensor, state: State) -> Tensor:
        return (power + FLOOR).log()


class Bands(SourceModel):
    """A Gaussian whose variance in each frame is shared by nearby bins, over about ``2 pool`` and ``2 pool^2`` of them.

    ``G = sum over both widths of log(smoothed P + leakage (N - 1)^2) / 2``, for ``P`` of mean one. It ties bins
    together as IVA does, and still follows a voice's harmonics. ``leakage`` stands for what is left of the other
    sources, so that the quietest frames do not decide alone.
    """

    takes_pieces = True

    def __init__(self, pool: int = 4, leakage: float = 1e-3) -> None:
        super().__init__()
        if not leakage > 0:
            raise ValueError(f"leakage must be positive, not {leakage}")
        self.pool, self.leakage = whole_number("pool", pool, 1), leakage

    def forward(self, power: Tensor, state: State, mask: Tensor) -> tuple[Tensor, State]:
        levels = ops.band_levels(power, mask, self.pool, self.leakage * max(power.shape[1] - 1, 1) ** 2)
        return ops.band_weights(levels, self.pool, power.shape[2]), state


class Learned(SourceModel):
    """Wraps any module from power ``(B, N, F, T)`` to positive weights, ``(B, N, F, T)`` or ``(B, N, 1, T)``.

    The module sees each source at a mean power of one, in the precision of its own parameters. It never sees padding:
    the items of a padded batch go through it in groups of equal length.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def start(self, mixture: WhiteMixture, n_sources: int) -> State:
        return (mixture.frames.long().cpu(),) if mixture.is_padded else ()

    def forward(self, power: Tensor, state: State, mask: Tensor) -> tuple[Tensor, State]:
        power = power / (mean_over_frames(power, mask).mean(2, keepdim=True) + FLOOR)
        if not state:
            return self.weights(power), state
        lengths, order = state[0].sort(stable=True)
        lengths, counts = (part.tolist() for part in lengths.unique_consecutive(return_counts=True))
        groups = zip(power[order].split(counts), lengths, strict=True)
        weights = [nn.functional.pad(self.weights(own[..., :n]), (0, power.shape[-1] - n)) for own, n in groups]
        return torch.cat(weights)[order.argsort()], state

    def weights(self, power: Tensor) -> Tensor:
        weights = self.network(power.to(next(self.network.parameters(), power).dtype))
        if weights.shape not in (power.shape, (*power.shape[:2], 1, power.shape[3])):
            raise ValueError(f"the source model turned power {tuple(power.shape)} into weights {tuple(weights.shape)}")
        return weights.to(power.dtype)


MODELS: dict[str, type[SourceModel]] = {"laplace": Laplace, "gauss": Gauss, "tanh": Tanh, "bands": Bands}
NONLINEARITIES: dict[str, Callable[[], SourceModel]] = {
    "cubic": lambda: GeneralisedGaussian(4.0),
    "sign": Laplace,
    "tanh": Tanh,
}


def nonlinearity_model(name: str) -> SourceModel:
    """The model whose score is equation 14, 15 or 16 of Douglas and Gupta."""
    return choose("nonlinearity", name, NONLINEARITIES)()


def source_model(model: str | nn.Module, across_bins: bool) -> SourceModel:
    if isinstance(model, nn.Module):
        return model if isinstance(model, SourceModel) else Learned(model)
    kind = choose("model", model, MODELS)
    return Bands() if kind is Bands else kind(across_bins=across_bins)
