"""Priors on a source's spatial covariance: a plane wave in a diffuse field (Duong, Vincent and Gribonval, 2013)."""

from torch import Tensor

from torchbss import geometry, stft
from torchbss.kernels import ops
from torchbss.kernels.spatial import log_determinant, trace
from torchbss.parts.posterior import for_each_source
from torchbss.parts.priors import BeamformerPrior, SectorGaussians

ECHO = 0.5  # the diffuse field's power over the direct sound's
INDEPENDENT_BINS = 30.0  # what all bins count for: their errors are far from independent


def in_diffuse_field(direct: Tensor, coherence: Tensor) -> Tensor:
    """The prior's mean ``(B, F, N, M, M)``, from direct sounds of that shape and the field's ``(..., F, M, M)``."""
    return direct * (direct.shape[-1] / (trace(direct) + 1e-12)) + ECHO * coherence[..., None, :, :]


class SectorCovariances:
    """The spatial covariance ``Psi_s`` of a source in each sector of a :class:`~torchbss.BeamformerPrior`.

    A superdirective beamformer is ``w = a^H Gamma^-1``, so a sector's Gaussian over ``w`` gives its direct sound,
    ``Gamma E[w^H w] Gamma``, and whatever the prior has learned carries over. The fields of ``numbers`` have one batch
    axis.
    """

    def __init__(self, prior: BeamformerPrior, numbers: SectorGaussians, like: Tensor, n_sources: int) -> None:
        means, covariances = numbers.for_input(like)
        hertz = stft.frequencies(prior.n_fft, prior.sample_rate, like)
        coherence = geometry.diffuse_coherence(prior.mic_positions.to(hertz), hertz)  # type: ignore[union-attr]
        moments = (covariances + means.conj()[..., None] * means[..., None, :]).flatten(2, 3)
        sectors = in_diffuse_field(coherence[:, None] @ moments @ coherence[:, None], coherence)
        sectors = (sectors + sectors.mH) / 2
        parts = sectors, ops.inverse(sectors.flatten(1, 2)).view(sectors.shape), log_determinant(sectors)
        self.means, self.precisions, self.volumes = (
            for_each_source(part.unflatten(2, means.shape[2:4]), 2, n_sources) for part in parts
        )
        self.log_weights = numbers.log_weights_of(n_sources).to(hertz)

    def posterior(self, R: Tensor) -> Tensor:
        """``p(sector | R_n) ~ weight_s prod_f (det Psi_s tr(Psi_s^-1 R_n)^M)^-k``, ``(B, N, S)``, at any scale."""
        fits = (self.precisions.conj() * R[:, :, :, None]).real.sum((-2, -1)).abs() + 1e-30
        costs = (R.shape[-1] * fits.log() + self.volumes).mean(1)
        return (self.log_weights - INDEPENDENT_BINS * costs).softmax(-1)

    def averaged(self, shares: Tensor) -> Tensor:
        """The sectors' covariances, ``(B, F, N, M, M)``, weighted by ``(B, N, S)``."""
        return (shares[:, None, :, :, None, None] * self.means).sum(3)
