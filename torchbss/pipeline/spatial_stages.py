"""The stages of the recipe ``blind``. Each reads the number of talkers from the context.

Between them, the estimate's sources are the talkers and then, while there is one, the noise.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss import geometry, stft
from torchbss.algorithms.beamformer import Beamformer
from torchbss.algorithms.clustering import CACGMM
from torchbss.algorithms.full_rank import FullRank
from torchbss.algorithms.presets import FDICA
from torchbss.core.devices import gradients, is_surely_zero
from torchbss.kernels import ops
from torchbss.kernels.fused import arange, fused
from torchbss.kernels.rules import TINY, abs2
from torchbss.parts.assignment import reordered
from torchbss.parts.covariance_priors import in_diffuse_field
from torchbss.parts.directions import ELEVATIONS
from torchbss.parts.permutation import align_with_guide
from torchbss.parts.smoothing import bands_along, spread
from torchbss.parts.talkers import BAND, find_talkers
from torchbss.parts.whitening import frame_mask, whiten
from torchbss.pipeline.stages import Frame, Hop, Order, SpectralStage
from torchbss.pipeline.state import Context, Estimate

LOW_HERTZ = 1000.0  # under which bins are also started blindly
AIMS = 4.0  # degrees between the steering vectors that are tried on each side of a given azimuth
AGREEMENT, AGREEMENT_BINS = 0.02, 64  # the relative error under which the earlier estimate is the better one
AMPLE = 3  # spare microphones
FEWEST_FRAMES, FEW_FRAMES = 28, 64  # from which a demixing matrix is learned; under which a prior is used


class Cluster(SpectralStage):
    """Finds each talker's delays, and clusters the mixture from there with :class:`~torchbss.CACGMM`."""

    def __init__(self, n_fft: Frame, hop: int | None, n_iter: int) -> None:
        super().__init__(n_fft, hop)
        self.n_iter = n_iter

    def is_needed(self, context: Context) -> bool:
        return context.activity is None

    def method(self, context: Context) -> CACGMM:
        tied_bins = max(round(BAND / 2 / context.sample_rate * self.frame(context)), 1)
        return CACGMM(self.n_iter, context.n_sources, noise=True, tied_bins=tied_bins, reference=context.reference)

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        transform, count, rate = self.transform(estimate, context), context.n_sources, context.sample_rate
        X, hop = transform.frame_major(estimate.mixture), stft.hop_length(transform.n_fft, transform.hop)
        talkers = find_talkers(X, frame_mask(X, transform.frames)[1], rate, hop, count, _expected_delays(context))
        found = self.method(context).solve(X, transform.frames, masks=talkers.shares, noise=talkers.noise)
        known = {"steering": talkers.steering, "moving": talkers.moving}
        sources = transform.from_frames(found.sources.mT)  # masks are real
        return estimate.separated(sources, transform.around(found.apply), **known)


def _expected_delays(context: Context) -> Tensor | None:
    if context.array is None or context.azimuths is None:
        return None if context.delays is None else context.delays[:, :, None]
    positions = context.array.positions.float()
    aims = context.azimuths.to(positions)[..., None] + AIMS * torch.arange(-2, 3, device=positions.device)
    elevations = {*context.array.named_elevations[::2], ELEVATIONS[1]}
    leads = torch.stack([geometry.lead_times(positions, aims.flatten(-2), up).mT for up in sorted(elevations)], -2)
    return -leads.reshape(-1, aims.shape[-2], aims.shape[-1] * len(elevations), positions.shape[-2])


def _is_easy(context: Context) -> bool:
    """With turns and many spare microphones, further work adds little for much time."""
    return context.activity is not None and context.n_usable >= context.n_sources + AMPLE


def with_rest(sources: Tensor, reference: Tensor, context: Context) -> Tensor:
    """The talkers, and what they leave of the reference channel."""
    talkers = sources[:, : context.n_sources]
    return torch.cat([talkers, reference - talkers.sum(1, keepdim=True)], 1)


def _with_noise(estimate: Estimate, context: Context) -> Tensor:
    return with_rest(estimate.sources, estimate.reference(context), context)


class Demix(SpectralStage):
    """ICA with a source ``model`` that starts from the sources so far. Spare microphones cancel noise.

    A linear filter needs a microphone for each talker, enough frames, and talkers who keep still. Otherwise nothing
    changes. ``n_iter`` holds the iterations without spare microphones, and with them.
    """

    def __init__(
        self, n_fft: Frame, hop: Hop, n_iter: tuple[int, int], model: str, backward_iterations: int | None
    ) -> None:
        super().__init__(n_fft, hop)
        self.n_iter, self.model, self.backward_iterations = n_iter, model, backward_iterations

    def plan(self, context: Context) -> int | None:
        frames = stft.frame_count(
            context.n_heard, self.frame(context), min(self.step(context), self.frame(context) // 4)
        )
        is_determined = context.n_sources <= context.n_channels and frames >= FEWEST_FRAMES
        return self.frame(context) if is_determined else None

    def rows(self, context: Context, noise: bool = False) -> int:
        """A lone talker needs a rival, and the ``noise`` needs a spare microphone."""
        return max(min(max(context.n_sources + noise, 2), context.n_usable), context.n_sources)

    def method(self, n_iter: int, rows: int, context: Context) -> FDICA:
        options = {"n_sources": rows, "reference": context.reference, "backward_iterations": self.backward_iterations}
        return FDICA(n_iter, "iss", self.model, None, **options)  # type: ignore[arg-type]

    def demixed(self, X: Tensor, frames: Tensor | None, guide: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The demixing matrix, and its outputs."""
        rows = guide.shape[1]
        n_iter = 1 if _is_easy(context) else self.n_iter[rows < context.n_usable]
        found = self.method(n_iter, rows, context).solve(X, frames, guide=guide)
        return found.filters, found.sources  # type: ignore[return-value]

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        moving = estimate.moving
        if self.plan(context) is None or (moving is not None and is_surely_zero(1 - moving)):
            return estimate
        transform, rows = self.transform(estimate, context), self.rows(context)
        earlier = estimate.sources if estimate.sources.shape[1] >= rows else _with_noise(estimate, context)
        W, Y = self.demixed(transform(estimate.mixture), transform.frames, transform(earlier[:, :rows]), context)
        demixed = estimate.separated(transform.inverse(Y), transform.around(partial(ops.demix, W)), demixing=W)
        if moving is None or is_surely_zero(moving):
            return demixed

        def chosen(old: Tensor, new: Tensor) -> Tensor:
            return torch.where(moving[:, None, None] > 0, old[:, : context.n_sources], new[:, : context.n_sources])

        before, after = estimate.filter, demixed.filter
        return estimate.replace(
            sources=chosen(earlier, demixed.sources), filter=lambda x: chosen(before(x), after(x)), demixing=W
        )


class DemixAndAlign(Demix):
    """The same, for a model that leaves each bin to itself.

    In an echoing room, low bins do not follow a talker's delays. So they are also started blindly, each keeps the
    outputs that are more independent, and permutations are aligned with the sources so far as evidence that is weak,
    and weaker still there. If there is a spare microphone, the noise has an output too.
    """

    def is_needed(self, context: Context) -> bool:
        """Turns keep the bins in order."""
        return context.activity is None

    def rows(self, context: Context, noise: bool = True) -> int:
        return super().rows(context, noise)

    def demixed(self, X: Tensor, frames: Tensor | None, guide: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        (W, Y), mask = super().demixed(X, frames, guide, context), frame_mask(X, frames)[1]
        low = min(int(LOW_HERTZ / context.sample_rate * 2 * (X.shape[2] - 1)) + 1, X.shape[2])
        blind = self.method(self.n_iter[0], guide.shape[1], context).solve(X[:, :, :low], frames)
        with gradients(False):
            is_better = _dependence(blind.sources, mask) < _dependence(Y[:, :, :low], mask)
        W = torch.cat([torch.where(is_better[..., None, None], blind.filters, W[:, :low]), W[:, low:]], 1)  # type: ignore[arg-type]
        Y = torch.cat([torch.where(is_better[:, None, :, None], blind.sources, Y[:, :, :low]), Y[:, :, low:]], 2)
        with gradients(False):
            order = align_with_guide(X, Y, guide, mask, context.n_sources, low)
        return reordered(W, order), _rows_in_order(Y, order)


@fused
def _rows_in_order(Y: Tensor, order: Tensor) -> Tensor:
    return Y.take_along_dim(order.mT[..., None], 1)


def _dependence(Y: Tensor, mask: Tensor) -> Tensor:
    """Each bin's Laplace cost at its best scale, ``2 sum_n log mean |y_n| - log det mean y y^H``, up to a constant."""
    covariance, cost = _at_unit_power(Y := Y.contiguous(), ops.correlate(Y, Y))
    return cost - ops.loaded_inverse(covariance[:, :, None], 1e-6, TINY)[1][..., 0]


@fused
def _at_unit_power(Y: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    power = abs2(Y)
    gains = (power.sum(-1) + TINY).rsqrt()
    return covariance * (gains.mT[..., None] * gains.mT[:, :, None]), 2 * (power.sqrt().sum(-1) * gains).log().sum(1)


class Wiener(SpectralStage):
    """:class:`~torchbss.FullRank` from the sources so far. For a short clip from a known array, its prior is each
    talker's plane wave in a diffuse field.

    Its frames cut off the longest echoes, which a demixing matrix on longer frames has dealt with. So if that had no
    usable spare microphone, its outputs take the microphones' place. Otherwise the earlier estimate stands in the bands
    that change little. ``n_iter`` is as in :class:`Demix`.
    """

    def __init__(self, n_fft: Frame, hop: Hop, n_iter: tuple[int, int], block_seconds: float) -> None:
        super().__init__(n_fft, hop)
        self.n_iter, self.block_seconds = n_iter, block_seconds

    def plan(self, context: Context) -> tuple[int, bool]:
        return self.frame(context), self._is_short(context)

    def is_needed(self, context: Context) -> bool:
        return context.n_sources > 0 and not _is_easy(context)

    def _is_short(self, context: Context) -> bool:
        return self.frame_count(context) < FEW_FRAMES

    def _follows_longer(self, estimate: Estimate, context: Context) -> bool:
        return estimate.demixing is not None and estimate.demixing.shape[1] > self.frame(context) // 2 + 1

    def _has_prior(self, estimate: Estimate, context: Context) -> bool:
        """A real room is no diffuse field, so enough frames know better. A cascade has no microphones to aim."""
        is_cascade = self._follows_longer(estimate, context) and context.n_sources >= context.n_usable
        return self._is_short(context) and context.array is not None and not is_cascade

    def _cascade(self, estimate: Estimate, context: Context) -> Tensor:
        """``(item, 1, 1, 1)``: one where the sources so far take the microphones' place, else zero."""
        if self._has_prior(estimate, context) or not self._follows_longer(estimate, context):
            return estimate.mixture[:, :1, None, :1].new_zeros(len(estimate.mixture), 1, 1, 1)
        channels = whiten(estimate.mixture.detach()[:, :, None, ::8] + 0j)
        cascade = (~channels.within_rank(context.n_sources + 1)[:, -1:]).to(estimate.mixture)
        return cascade if estimate.moving is None else cascade * (1 - estimate.moving[:, None, None, None])

    def method(self, context: Context) -> FullRank:
        block = round(self.block_seconds * context.sample_rate / self.step(context))
        n_iter, count = self.n_iter[context.n_sources < context.n_usable], context.n_sources
        return FullRank(n_iter, count, block=max(block, 1), reference=context.reference, prior_weight=8.0)

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        transform, cascade = self.transform(estimate, context), self._cascade(estimate, context)

        def spectra(mixture: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
            Y = transform.frame_major(sources[:, : context.n_sources])
            if is_surely_zero(cascade):
                return transform.frame_major(mixture), Y
            X = None if is_surely_zero(1 - cascade) else transform.frame_major(mixture).mT
            return _as_channels(Y.mT, X, cascade, context.n_channels, context.reference).mT, Y

        X, guide = spectra(estimate.mixture, estimate.sources)
        means = _prior_means(estimate, context, X) if self._has_prior(estimate, context) else None
        found = self.method(context).solve(X, transform.frames, guide=guide, covariances=means, moving=estimate.moving)
        weight, blended = _blended(guide.mT, found.sources.mT, cascade)
        before, prefilter, wiener = estimate.filter, estimate.prefilter, found.apply

        def whole(x: Tensor) -> Tensor:
            X, old = spectra(prefilter(x), before(x))
            return transform.inverse(old + weight.mT * (wiener(X) - old))  # type: ignore[misc]

        return estimate.replace(sources=transform.from_frames(blended), filter=whole, demixing=None)


@fused
def _as_channels(Y: Tensor, X: Tensor | None, cascade: Tensor, channels: int, reference: int) -> Tensor:
    """Sources in the place of the microphones ``X``, in the items that ``cascade``. Their sum is the reference."""
    rows = torch.where(arange(Y.shape[1], Y)[:, None, None] > 0, Y, Y.sum(1, keepdim=True))[:, :channels]
    rows = pad(rows, (0, 0, 0, 0, 0, channels - rows.shape[1]))
    return rows.roll(reference, 1) if X is None else torch.where(cascade > 0, rows.roll(reference, 1), X)


@fused
def _blended(old: Tensor, new: Tensor, cascade: Tensor) -> tuple[Tensor, Tensor]:
    """The weight ``(B, N, 1, F)`` of frame-major ``new``, near zero in bands that it changes little, and the blend."""
    error, level = (bands_along(abs2(part).sum(2, keepdim=True), AGREEMENT_BINS, -1) for part in (new - old, new))
    weight = spread(
        error / (error + AGREEMENT * (1 - cascade) * level + 1e-12), AGREEMENT_BINS, new.shape[3]
    ).contiguous()
    blend, places = old + weight * (new - old), arange(new.shape[3], new)
    return weight, torch.where((places > 0) & (places < new.shape[3] - 1), blend, blend.real.to(blend))


def _prior_means(estimate: Estimate, context: Context, X: Tensor) -> Tensor | None:
    if context.array is None or estimate.steering is None:
        return None
    hertz = stft.frequencies(2 * X.shape[2] - 2, context.sample_rate, X)
    field, a = geometry.diffuse_coherence(context.array.positions, hertz), estimate.steering(hertz)[..., None]
    return torch.cat([in_diffuse_field(a * a.mH, field), field[..., None, :, :].expand(len(X), -1, -1, -1, -1)], 2)


class Beamform(SpectralStage):
    """A :class:`~torchbss.Beamformer` on the masks of the sources so far."""

    def __init__(self, method: Beamformer, n_fft: Frame, hop: int | None = None) -> None:
        super().__init__(n_fft, hop)
        self.method = method

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        transform = self.transform(estimate, context)
        power = ops.squared(transform(_with_noise(estimate, context)))
        masks = power[:, :-1] / (power.sum(1, keepdim=True) + 1e-12)
        found = self.method.solve(transform(estimate.mixture), transform.frames, masks=masks)
        return estimate.separated(transform.inverse(found.sources), transform.around(found.apply))


class CheckOrder(Order):
    """Orders the outputs by where they really are. A short clip shows that less well than its talkers' delays did."""

    def plan(self, context: Context) -> bool:
        return context.azimuths is not None and context.seconds >= 2

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        return super().forward(estimate, context) if self.plan(context) else estimate
