"""The stages that run the trained network."""

import torch
from torch import Tensor

from torchbss import stft
from torchbss.kernels import ops
from torchbss.parts.presence import FRAME_SECONDS
from torchbss.parts.refiner import Refiner, views
from torchbss.parts.weights import in_precision_of
from torchbss.parts.whitening import frame_mask, whiten
from torchbss.pipeline.stages import SpectralStage
from torchbss.pipeline.state import Context, Estimate, Filter, Transform
from torchbss.pipeline.turn_stages import frame_times, may_talk

LINEAR_FRAME_SECONDS = 0.256
CONTEXT = 0.1  # seconds
QUIETEST = 1e-12


def nearest_linear(mixture: Tensor, sources: Tensor, context: Context) -> tuple[Tensor, Filter]:
    """The sources as nearly as a fixed filter of the mixture gives them, and that filter: the multichannel Wiener's."""
    n_fft = stft.frame_size(LINEAR_FRAME_SECONDS, context.sample_rate)
    transform = Transform(n_fft, mixture.shape[-1], context.lengths, n_fft // 2)
    white = whiten(transform(mixture), transform.frames)
    rows = ops.correlate(transform(sources), white.signal) / white.frames[:, None, None, None]
    return transform.inverse(ops.demix(rows, white.signal)), transform.around(
        lambda X: ops.demix(rows @ white.whitener, X)
    )


def _frame(context: Context) -> int:
    return stft.frame_size(FRAME_SECONDS, context.sample_rate)


def _mean_power(x: Tensor, context: Context) -> Tensor:
    return x.square().sum(-1) / (x.shape[-1] if context.lengths is None else context.lengths[:, None])


class Refine(SpectralStage):
    """Cleans each source with a :class:`~torchbss.Refiner`."""

    def __init__(self, network: Refiner) -> None:
        super().__init__(_frame)
        self.network = network

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        transform, count = self.transform(estimate, context), context.n_sources
        sources, reference = estimate.sources[:, :count], estimate.as_reference(context)
        linear, nearest = nearest_linear(estimate.mixture, sources, context)
        scale = ((_mean_power(reference(estimate.mixture), context) + QUIETEST).rsqrt() / transform.n_fft)[..., None]
        network = in_precision_of(self.network, sources)
        weights: list[Tensor] = []

        def refined(mixture: Tensor, sources: Tensor, linear: Tensor) -> Tensor:
            """The first call finds the weights."""
            S, X, L = (transform(signal * scale) for signal in (sources, reference(mixture), linear))
            mask = None if context.lengths is None else frame_mask(S, transform.frames)[1]
            everyone, Y = S.sum(1), torch.zeros_like(S)
            for row, frames in enumerate(_frames_heard(transform, context, S)):
                seen = views(*(part[..., frames] for part in (S[:, row], everyone, X[:, 0], L[:, row])))
                if len(weights) == row:
                    weights.append(network(seen, None if mask is None else mask[..., frames]).weights)
                Y[:, row, :, frames] = _weighted_sum(weights[row], seen)
            return transform.inverse(Y) / scale

        before, prefilter = estimate.filter, estimate.prefilter

        def whole(x: Tensor) -> Tensor:
            return refined(mixture := prefilter(x), before(x)[:, :count], nearest(mixture))

        return estimate.replace(sources=refined(estimate.mixture, sources, linear), filter=whole, demixing=None)


def _weighted_sum(weights: Tensor, seen: Tensor) -> Tensor:
    return (weights * seen).sum(1)


def _frames_heard(transform: Transform, context: Context, S: Tensor) -> list[Tensor | slice]:
    """For each source, the frames in which it may sound. In a meeting those are few."""
    if context.activity is None:
        return [slice(None)] * S.shape[1]
    times = frame_times(transform, context, S)
    heard = (
        may_talk(context, times[times < (context.n_wanted or context.n_samples) / context.sample_rate + CONTEXT]) > 0
    )
    return [row.nonzero()[:, 0] if row.any() else slice(1) for row in heard]
