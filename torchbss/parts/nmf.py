"""Non-negative matrix factorisation as a source model."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.core.options import whole_number
from torchbss.kernels import ops
from torchbss.kernels.fused import fused
from torchbss.kernels.reference import FLOOR, fit_factors
from torchbss.parts.models import SourceModel, State, mean_over_frames
from torchbss.parts.whitening import WhiteMixture


def scrambled(rows: int, columns: int, seed: int, like: Tensor) -> Tensor:
    """Numbers in [0, 1) that depend on their place and the seed alone: not on the batch, padding, device or dtype."""
    state = torch.arange(rows, device=like.device)[:, None] * 7919 + seed * 104729
    for term in (1, torch.arange(columns, device=like.device), 2, 3):
        state = (state + term) * 48271 % 2147483647
        state = state ^ (state >> 13)
    return (state % 65536).to(like.dtype) / 65536


@fused
def _pinned(W: Tensor, basis: Tensor, activations: Tensor, gains: Tensor | None, mask: Tensor) -> tuple[Tensor, Tensor]:
    level = basis @ mean_over_frames(activations, mask)
    if gains is None:
        rows = pad(level := level + FLOOR**0.5, (0, 0, 0, 0, 0, W.shape[2] - level.shape[1]), value=1)
    else:  # the sources share every row
        rows = level = (level * gains.mean(-1)[..., None, None]).sum(1, keepdim=True) + FLOOR**0.5
    return W * rows.rsqrt().transpose(1, 2), basis / level


class NMF(SourceModel):
    """Each source's variance is ``R = basis @ activations``, of rank ``n_components``.

    The source is Gaussian, ``G = P / R + log R`` (Kitamura et al., 2016), or with ``degrees_of_freedom`` nu it is
    Student's t, ``G = (1 + nu / 2) log(1 + 2 P / (nu R)) + log R`` (Mogami et al., 2017).

    The state is the basis ``(B, N, F, K)`` and the activations ``(B, N, K, T)``. FastMNMF2 adds gains ``(B, N, M)``
    that mix the sources' variances into the channels'.
    """

    takes_pieces = True

    def __init__(self, n_components: int = 2, degrees_of_freedom: float | None = None, seed: int = 0) -> None:
        super().__init__()
        if degrees_of_freedom is not None and not degrees_of_freedom > 0:
            raise ValueError(f"degrees_of_freedom must be positive, not {degrees_of_freedom}")
        self.n_components, self.seed = whole_number("n_components", n_components, 1, 64), seed
        self.tail = 0.0 if degrees_of_freedom is None else 2 / (degrees_of_freedom + 2)

    def start(self, mixture: WhiteMixture, n_sources: int) -> State:
        batch, _, bins, frames = mixture.signal.shape
        K, mask = self.n_components, mixture.mask
        basis = 0.9 + 0.2 * scrambled(n_sources * K, bins, 2 * self.seed, mask).unflatten(0, (-1, K)).mT
        activations = 0.1 + 1.8 * scrambled(n_sources * K, frames, 2 * self.seed + 1, mask).unflatten(0, (-1, K))
        return basis.expand(batch, -1, -1, -1) / K, activations * mask

    def fit(self, power: Tensor, state: State, mask: Tensor) -> State:
        """One multiplicative update of each factor in turn."""
        return fit_factors(ops.nmf, power, state, mask, self.tail)

    def forward(self, power: Tensor, state: State, mask: Tensor) -> tuple[Tensor, State]:
        state = self.fit(power, state, mask)
        return ops.nmf(power, *(*state, None)[:3], self.tail, "weights"), state

    @property
    def has_kernel(self) -> bool:
        return type(self) is NMF  # a subclass must never run as its parent

    def iterated(
        self, mixture: WhiteMixture, W: Tensor, state: State, steps: Tensor, bins: int, rule: str, count: int
    ) -> tuple[Tensor, State]:
        known = mixture.mask, mixture.frames, steps, self.tail, rule, self.scale_exponent, count
        W, *factors = ops.factored_update(mixture.signal, W, *(*state, None)[:3], *known)
        return W, tuple(factors[: len(state)])

    def normalise(self, W: Tensor, state: State, mask: Tensor) -> tuple[Tensor, State]:
        W, basis = _pinned(W, state[0], state[1], (*state, None)[2], mask)
        return W, (basis, *state[1:])

    def cost(self, power: Tensor, state: State) -> Tensor:
        R = state[0] @ state[1]
        R = (torch.einsum("bnm,bnft->bmft", state[2], R) if len(state) > 2 else R) + FLOOR
        if self.tail == 0:
            return power / R + R.log()
        return torch.log1p(self.tail / (1 - self.tail) * power / R) / self.tail + R.log()
