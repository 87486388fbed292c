"""The posterior over source configurations, and what the prior adds to an update (MAP ICA, equations 13 to 16)."""

import torch
from torch import Tensor

from torchbss.kernels import ops, reference
from torchbss.kernels.rules import TINY, abs2
from torchbss.kernels.spatial import log_determinant
from torchbss.parts.priors import SectorGaussians
from torchbss.parts.whitening import WhiteMixture

SAME_SECTOR = -20.0  # the log odds against two sources in one sector
MOST_CONFIGURATIONS = 20_000  # past this the sources count as independent


class Posterior:
    """A prior bound to one batch. The fields of ``prior`` have one batch axis, of the batch's length or of one.

    The source model fixes each row's scale and leaves its phase free, so a row is scored after the complex gain that
    brings it closest to the mean.
    """

    def __init__(self, prior: SectorGaussians, mixture: WhiteMixture, n_sources: int) -> None:
        (means, covariances), channels = prior.for_input(mixture.signal), mixture.signal.shape[1]
        identity = torch.eye(channels, dtype=means.dtype, device=means.device)
        covariances = covariances + (prior.floor * abs2(means).mean(-1) + 1e-12)[..., None, None] * identity
        precisions = ops.inverse(((covariances + covariances.mH) / 2).flatten(1, 3)).view(covariances.shape)
        pulls = (means[..., None] * precisions).sum(-2)
        constants = (log_determinant(precisions) - (pulls * means.conj()).real.sum(-1)).sum(1)
        tables = torch.cat([precisions, pulls[..., None, :]], -2).permute(0, 2, 3, 4, 5, 1)
        self.mixture, self.n_sources, self.n_sectors = mixture, n_sources, means.shape[3]
        self.means = for_each_source(means, 2, n_sources)
        self.gaussians = for_each_source(tables, 1, n_sources).contiguous()
        log_weights = prior.log_weights_of(n_sources).to(constants.dtype)
        self.members, self.log_odds = self._configurations(log_weights, prior.table)
        self.log_prior = self.log_odds + self._sum_over_members(for_each_source(constants, 1, n_sources))

    def _configurations(self, log_weights: Tensor, table: Tensor | None) -> tuple[Tensor, Tensor]:
        """The ``members`` of :func:`~torchbss.kernels.reference.log_joint`, and ``log p(Theta)``."""
        N, S, device = self.n_sources, self.n_sectors, log_weights.device
        if table is None and S**N > MOST_CONFIGURATIONS:
            return torch.eye(N * S, dtype=log_weights.dtype, device=device).unflatten(0, (N, S)), log_weights
        places = torch.arange(S**N, device=device)[:, None] // S ** torch.arange(N - 1, -1, -1, device=device) % S
        members = (places[..., None] == torch.arange(S, device=device)).to(log_weights.dtype)
        if table is None:
            joint = SAME_SECTOR * (members.sum(1) - 1).relu().sum(-1)
        elif table.shape[1:] != (S,) * N:
            raise ValueError(f"the prior's table has shape {tuple(table.shape[1:])}, for {N} sources in {S} sectors")
        else:
            joint = table.to(members.dtype).flatten(1)
        members = members.flatten(1)
        return members[None], (joint + log_weights.flatten(1) @ members.T).log_softmax(-1)[:, None]

    def _sum_over_members(self, values: Tensor) -> Tensor:
        return torch.einsum("bi,gci->bgc", values.flatten(1), self.members)

    def start(self) -> Tensor:
        """The mean filters of the likeliest configuration, ``(B or 1, F, N, M)``.

        The plain mean of a symmetric prior has equal rows. Ties go to evenly spread sources.
        """
        N, S, like = self.n_sources, self.n_sectors, self.members
        even = (torch.arange(N, device=like.device)[:, None] + 0.5) * S / N - 0.5
        nudge = -1e-3 * (torch.arange(S, device=like.device) - even).abs().to(like.dtype)
        best = (self.log_odds + self._sum_over_members(nudge[None])).argmax(-1)
        places = self.members[torch.arange(len(like), device=like.device), best].sum(1).unflatten(-1, (N, S)).argmax(-1)
        return self.means.take_along_dim(places[:, None, :, None, None], 3)[:, :, :, 0]

    def _arguments(self, W: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return ops.prior_scores(W, self.mixture.whitener, self.gaussians), self.log_prior, self.members

    def log_density(self, W: Tensor) -> Tensor:
        """``log p(W)`` of equation 10, ``(B,)``, up to a constant."""
        return reference.log_joint(*self._arguments(W)).logsumexp(-1).sum(-1)

    def configurations(self, W: Tensor) -> Tensor | None:
        """``p(Theta | W)`` of equation 14, with one axis a source, or None if there are too many to list."""
        if len(self.members) > 1:
            return None
        return reference.log_joint(*self._arguments(W)).softmax(-1).view(len(W), *(self.n_sectors,) * self.n_sources)

    def marginals(self, W: Tensor) -> Tensor:
        """``p(theta_n | W)``, ``(B, N, S)``."""
        return reference.marginals(*self._arguments(W))

    def terms(self, W: Tensor) -> Tensor:
        """Equation 16 over the frame count, as the precision and linear term that every update rule takes."""
        shares = self.marginals(W) / self.mixture.frames[:, None, None]
        return ops.prior_terms(W, self.mixture.whitener, self.gaussians, shares)

    def evidence(self, W: Tensor) -> Tensor:
        """``(B, F, output, row)``: each row's expected log density as each output, relative to the bins' spread."""
        N, shares = self.n_sources, self.marginals(W)[..., None]
        scores = [
            ops.prior_scores(W[:, :, n : n + 1].expand_as(W), self.mixture.whitener, self.gaussians) for n in range(N)
        ]
        evidence = torch.stack([(shares * score).sum(2).mT for score in scores], -1)
        evidence = evidence - evidence.mean(-1, keepdim=True)
        return evidence / (evidence.square().mean((1, 2, 3), keepdim=True).sqrt() + TINY)


def for_each_source(values: Tensor, axis: int, n_sources: int) -> Tensor:
    """Sources past those that a prior describes get its average."""
    given = values.shape[axis]
    rest = values.mean(axis, keepdim=True)
    return torch.cat([values, *[rest] * (n_sources - given)], axis) if given < n_sources else values
