"""The stages that put a method into a recipe, and those that come before and after any method."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss import stft
from torchbss.algorithms.base import SpectralSeparator
from torchbss.algorithms.dereverberation import WPE
from torchbss.core.devices import gradients
from torchbss.kernels import ops
from torchbss.kernels.rules import abs2
from torchbss.parts.assignment import reordered
from torchbss.parts.permutation import activity_features, align
from torchbss.parts.whitening import frame_mask
from torchbss.pipeline.recipe import Stage
from torchbss.pipeline.state import Context, Estimate, Transform

Frame = int | Callable[[Context], int]
Hop = int | None | Callable[[Context], int | None]


class SpectralStage(Stage):
    """A stage with a frame of its own: ``n_fft`` and ``hop`` are samples, or functions of the context."""

    takes_pieces = True

    def __init__(self, n_fft: Frame, hop: Hop = None) -> None:
        super().__init__()
        self.n_fft, self.hop = n_fft, hop

    def is_needed(self, context: Context) -> bool:
        return context.n_sources > 0

    def frame(self, context: Context) -> int:
        return self.n_fft(context) if callable(self.n_fft) else self.n_fft

    def step(self, context: Context) -> int:
        return stft.hop_length(self.frame(context), self.hop(context) if callable(self.hop) else self.hop)

    def plan(self, context: Context) -> Any:
        return self.frame(context)

    def frame_count(self, context: Context) -> int:
        return stft.frame_count(context.n_heard, self.frame(context), self.step(context))

    def transform(self, estimate: Estimate, context: Context) -> Transform:
        return Transform(self.frame(context), estimate.mixture.shape[-1], context.lengths, self.step(context))


class Dereverberate(SpectralStage):
    """:class:`~torchbss.WPE` on the mixture, with ``taps`` lags: fewer for a short recording or many channels."""

    MOST_UNKNOWNS = 96
    FRAMES_PER_UNKNOWN = 4  # with fewer, prediction starts to cancel the talkers themselves

    def __init__(self, n_fft: Frame, taps: int, delay: int) -> None:
        super().__init__(n_fft)
        self.taps, self.delay = taps, delay

    def plan(self, context: Context) -> tuple[int, int]:
        unknowns = min(self.MOST_UNKNOWNS, self.frame_count(context) // self.FRAMES_PER_UNKNOWN)
        return self.frame(context), min(self.taps, unknowns // context.n_channels)

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        if not (taps := self.plan(context)[1]):
            return estimate
        transform = self.transform(estimate, context)
        Y, apply = WPE(taps=taps, delay=self.delay).fit(transform(estimate.mixture), transform.frames)
        return estimate.cleaned(transform.inverse(Y), transform.around(apply))


class Fit(SpectralStage):
    """Runs a separator of spectra on the mixture."""

    def __init__(self, method: SpectralSeparator, n_fft: Frame, hop: int | None = None) -> None:
        super().__init__(n_fft, hop)
        self.method = method

    @property
    def takes_pieces(self) -> bool:  # type: ignore[override]
        return self.method.takes_pieces

    def start(self, estimate: Estimate, transform: Transform) -> dict[str, Tensor]:
        """What the method's ``solve`` is told of the estimate so far."""
        return {}

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        transform, items = self.transform(estimate, context), len(estimate.mixture)
        own = {"X": transform(estimate.mixture), "lengths": transform.frames, **self.start(estimate, transform)}
        axes = context.batch_shape or (items,)
        own = {name: value.unflatten(0, axes) for name, value in own.items() if value is not None}
        found = self.method.solve(**{**context.inputs, **own}).map(lambda value: value.flatten(0, len(axes) - 1))
        return estimate.separated(
            transform.inverse(found.sources), transform.around(found.apply), demixing=found.filters
        )


class Resume(Fit):
    """A :class:`Fit` that starts from the demixing matrix so far, on the same frame."""

    def start(self, estimate: Estimate, transform: Transform) -> dict[str, Tensor]:
        return {"start": _demixing(estimate, transform)}


class AlignPermutations(SpectralStage):
    """Aligns the bins of the demixing matrix so far by the correlation of their activity. Most keep their order."""

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        transform = self.transform(estimate, context)
        X, W = transform(estimate.mixture), _demixing(estimate, transform)
        with gradients(False):
            Y = ops.demix(W, X)
            features = activity_features(abs2(Y), ops.correlate(X, Y), frame_mask(X, transform.frames)[1])
            in_order = torch.arange(W.shape[2], device=W.device).expand(features.shape[:3])
            order = align(features, features.new_zeros(1, W.shape[1], 1, 1), in_order)
        demix = partial(ops.demix, W := reordered(W, order))
        return estimate.separated(transform.inverse(demix(X)), transform.around(demix), demixing=W)


def _demixing(estimate: Estimate, transform: Transform) -> Tensor:
    if estimate.demixing is None or estimate.demixing.shape[1] != transform.n_fft // 2 + 1:
        raise ValueError(f"this stage must follow a fit with n_fft={transform.n_fft}")
    return estimate.demixing


class FitWaveforms(Stage):
    """Runs a separator of waveforms, which knows no padding, on the mixture."""

    def __init__(self, method: nn.Module) -> None:
        super().__init__()
        self.method = method

    def plan(self, context: Context) -> int:
        return context.n_samples

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        x = estimate.mixture[..., : context.n_samples]
        # The time-domain methods would refuse a whole batch for one NaN.
        y = self.method(x.nan_to_num(0, 0, 0), **context.inputs) + 0 * x.detach().sum((1, 2), keepdim=True)
        return estimate.replace(sources=pad(y, (0, estimate.mixture.shape[-1] - context.n_samples)))


class Order(Stage):
    """Puts the sources in the order of the given directions or, when only some are kept, loudest first."""

    takes_pieces = True

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        if context.array is not None and context.azimuths is not None:
            order = context.array.order(context.array.of_sources(estimate.mixture, estimate.sources), context.azimuths)
        elif estimate.sources.shape[1] > context.n_sources:
            order = estimate.sources.detach().square().sum(-1).argsort(descending=True, stable=True)
        else:
            return estimate

        def ordered(rows: Tensor) -> Tensor:
            return rows[torch.arange(len(rows), device=rows.device)[:, None], order]

        return estimate.refined(ordered(estimate.sources), ordered, demixing=None)
