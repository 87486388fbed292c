"""The optimiser of the default's network."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near one, by five Newton-Schulz steps.

    >>> values = torch.linalg.svdvals(orthogonalised(torch.diag(torch.tensor([5.0, 1.0, 0.1]))))
    >>> bool(((values - 1).abs() < 0.35).all())
    True
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.mT).mT
    x, (a, b, c) = matrix / (matrix.norm() + 1e-12), QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Adam):
    """Orthogonalised momentum for weights (Jordan and others, "Muon", 2024), and Adam for biases.

    Steps have the size of Adam's, so one rate serves both. Torch's own takes no convolutions, and computes in bfloat16,
    which most CPUs emulate slowly.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], decay: float = 0.02) -> None:
        super().__init__(groups, betas=(0.9, 0.99))
        self.decay = decay

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.ndim < 2 or weight.grad is None:
                    continue
                state = self.state[weight]
                state.setdefault("step", torch.zeros(()))  # Adam loads no state without one
                state["momentum"] = state.get("momentum", weight.grad).lerp(weight.grad, 0.05)
                step = orthogonalised(weight.grad.lerp(state["momentum"], 0.95).flatten(1))
                weight.mul_(1 - group["lr"] * self.decay)
                weight.add_(step.reshape(weight.shape), alpha=-0.2 * group["lr"] * max(step.shape) ** 0.5)
                weight.grad = None
        super().step()
