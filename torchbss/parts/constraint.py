"""The scaled gradient constraint of Douglas and Gupta (2007)."""

import torch
from torch import Tensor, nn

from torchbss.core.precision import full_precision
from torchbss.kernels import rules
from torchbss.parts.models import nonlinearity_model


def held(step_size: float | Tensor) -> float | Tensor:
    """A plain tensor becomes a buffer, so that it is saved and moved with its module."""
    return nn.Buffer(step_size) if isinstance(step_size, Tensor) and not step_size.requires_grad else step_size


class ScaledGradient(nn.Module):
    """A natural gradient step whose size depends on neither the signal's level nor the filters' scale.

    With ``G = mean f(y) y^H``, ``d = sum_ij |g_ij| / M`` and ``c = 1 / h(d)`` (equations 10 to 13 of Douglas and
    Gupta, "Scaled natural gradient algorithms for instantaneous and convolutive blind source separation", 2007):

        W <- (1 + mu) c W - mu (c / d) G W

    ``nonlinearity`` is ``"cubic"``, ``"sign"`` or ``"tanh"`` (equations 14 to 16). ``step_size`` is mu: a number or
    a parameter. The separators take this step inside their kernels; the module serves a loop of your own.

    >>> constraint, x = ScaledGradient("cubic", step_size=0.5), 1e3 * torch.rand(2, 1000) - 500
    >>> W = torch.eye(2)
    >>> for _ in range(20):
    ...     W = constraint(W, constraint.gradient(W @ x))
    >>> torch.allclose(constraint.gradient(W @ x), torch.eye(2), atol=0.1)
    True
    """

    def __init__(self, nonlinearity: str = "sign", step_size: float | Tensor = 0.2) -> None:
        super().__init__()
        self.model = nonlinearity_model(nonlinearity)
        self.step_size = held(step_size)

    def score(self, y: Tensor) -> Tensor:
        """``f(y)``, real or complex, element by element."""
        return self.model.weights(rules.abs2(y) if y.is_complex() else y.square()) * y

    def gradient(self, y: Tensor) -> Tensor:
        """``G`` of equation 2, ``(..., source, source)``, from outputs ``(..., source, sample)``."""
        with full_precision(y):
            y = y.to(torch.promote_types(y.dtype, torch.float32))
            return self.score(y) @ y.mH / y.shape[-1]

    def factors(self, d: Tensor) -> Tensor:
        """``c = 1 / h(d)``, equation 10."""
        return d**-self.model.scale_exponent

    def forward(self, W: Tensor, G: Tensor) -> Tensor:
        """The next filters, from ``W`` and ``G``, both ``(..., source, source)``. Silence leaves ``W`` as it is."""
        with full_precision(W):
            silent = rules.gradient_size(G) <= 2 * rules.TINY
            G = torch.where(silent, torch.eye(G.shape[-1], dtype=G.dtype, device=G.device), G)
            return rules.gradient_step(W.to(G.dtype), G, self.step_size, self.model.scale_exponent)
