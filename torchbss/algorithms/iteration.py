"""One iteration of the demixing loop, on square matrices for a white signal.

weights = model(|W x|^2)
V_n = mean_t weights_n x x^H     (a prior adds a precision and a linear term)
W = rule(W, V)
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels import ops, reference
from torchbss.kernels.fused import fused
from torchbss.kernels.reference import FLOOR
from torchbss.kernels.rules import RULES, UpdateRule, abs2
from torchbss.parts.models import SourceModel, State, mean_over_frames
from torchbss.parts.posterior import Posterior
from torchbss.parts.starts import completed
from torchbss.parts.whitening import WhiteMixture


@dataclass(frozen=True)
class Iteration:
    """The parts and data that stay fixed while ``W``, ``(B, F, M, M)``, and the model's state change."""

    mixture: WhiteMixture
    model: SourceModel
    rule: UpdateRule
    n_rows: int  # rows that follow the model; the rest are a stationary Gaussian background, as in OverIVA
    steps: Tensor  # (B,)
    posterior: Posterior | None = None
    pooled_bins: int | None = None

    @property
    def is_fused(self) -> bool:
        """Whether the kernels can find the weights themselves, and so run many iterations in one call."""
        return bool(self.model.contrast) and not self.model.across_bins and self._suits_kernels

    @property
    def _suits_kernels(self) -> bool:
        return bool(self.rule.kernel) and self.n_rows == self.mixture.signal.shape[1]

    def repeated(self, W: Tensor, state: State, count: int) -> tuple[Tensor, State]:
        """``count`` iterations that record no graph, in as few calls as the parts allow."""
        if self.is_fused:
            return self(W, state, count)
        if self.model.has_kernel and self._suits_kernels and self.posterior is None:
            return self.model.iterated(
                self.mixture, W, state, self.steps, self._counted_bins, str(self.rule.kernel), count
            )
        for _ in range(count):
            W, state = self(W, state)
        return W, state

    def __call__(self, W: Tensor, state: State, count: int = 1) -> tuple[Tensor, State]:
        """The next ``W`` and state. Only if it :attr:`is_fused` may ``count`` ask for more than one iteration."""
        model, mixture, posterior, weights = self.model, self.mixture, self.posterior, None
        if posterior is not None and count > 1:
            prior = (mixture.whitener, posterior.gaussians, posterior.log_prior, posterior.members)
            settings = (model.contrast, self.rule.kernel, model.scale_exponent, count)
            return ops.map_update(mixture.signal, W, *prior, mixture.frames, self.steps, *settings), state
        if not self.is_fused:
            weights, state = model(self._power(W), state, mixture.mask)
        return self._update(W, weights, None if posterior is None else posterior.terms(W), self.rule, count), state

    def guided_start(self, guide: Tensor, state: State) -> tuple[Tensor, State]:
        """A demixing matrix near rough sources ``(B, n_rows, F, T)``, fitted to the weights of those sources."""
        mixture, guide = self.mixture, self.mixture.trimmed(guide.to(self.mixture.signal.dtype))
        # A row past the mixture's rank starts on a dead channel, which it would otherwise leave to a talker's row.
        is_used, cross = mixture.within_rank(self.n_rows), ops.correlate(guide, mixture.signal)
        power, rows = _at_unit_power(ops.squared(guide), cross, is_used, mixture.mask)
        W = completed(rows, mixture, least=1)
        weights, state = self.model(power.mean(2, True) if self.model.across_bins else power, state, mixture.mask)
        return self._update(W, weights, None, RULES["iss"], 3), state

    def cost(self, W: Tensor, state: State) -> Tensor | None:
        """The negative log posterior a frame, ``(B,)``, if the model has a cost."""
        if (cost := self.model.cost(self._power(W), state)) is None:
            return None
        cost = (cost * self.mixture.mask).sum((1, 3)).mean(1) * self._counted_bins
        if self.posterior is not None:
            cost = cost - self.posterior.log_density(W)
        volume = 2 * torch.linalg.slogdet(W).logabsdet - abs2(W[:, :, self.n_rows :]).sum((2, 3))
        return cost / self.mixture.frames - volume[:, : self._counted_bins].sum(1)

    @property
    def _counted_bins(self) -> int:
        bins = self.mixture.signal.shape[2]
        return min(self.pooled_bins or bins, bins) if self.model.across_bins else bins

    def _update(self, W: Tensor, weights: Tensor | None, prior: Tensor | None, rule: UpdateRule, count: int) -> Tensor:
        if spare := W.shape[2] - self.n_rows:  # the background has constant weights, and no prior
            weights = None if weights is None else pad(weights, (0, 0, 0, 0, 0, spare), value=1)
            prior = None if prior is None else pad(prior, (0, 0, 0, 0, 0, spare))
        inputs = (self.mixture.signal, W, weights, self.mixture.frames, prior, self.steps, self.model.contrast)
        if rule.kernel:
            return ops.update(*inputs, rule.kernel, self.model.scale_exponent, count)
        return reference.iterate(ops.power, ops.covariance, *inputs, rule, self.model.scale_exponent, count)

    def _power(self, W: Tensor) -> Tensor:
        rows, bins = W[:, :, : self.n_rows], self._counted_bins
        if not self.model.across_bins:
            return ops.power(rows, self.mixture.signal, False)
        return reference.pooled_power(ops.power, rows, self.mixture.signal, bins)


@fused
def _at_unit_power(power: Tensor, cross: Tensor, is_used: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Rough sources' power, and the rows that come nearest to them, from their sums ``cross`` with the signal."""
    level = mean_over_frames(power, mask) * is_used
    gains = (is_used * (level + FLOOR**2 * level.mean(2, True).mean(1, True) + FLOOR**4).rsqrt()).contiguous()
    return power * gains.square(), cross * (gains.transpose(1, 2) / mask.sum(-1, keepdim=True))
