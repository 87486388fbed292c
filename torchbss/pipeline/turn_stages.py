"""The stages for recordings whose talkers were counted, or whose turns are known."""

import torch
from torch import Tensor

from torchbss import stft
from torchbss.core import turns
from torchbss.pipeline.recipe import Stage
from torchbss.pipeline.spatial_stages import Cluster, with_rest
from torchbss.pipeline.state import Context, Estimate, Transform

BEFORE, AFTER = 0.2, 0.4  # seconds round a turn in which its talker may be heard: edges are rough, and rooms echo
FADE = 0.05  # seconds


def may_talk(context: Context, times: Tensor) -> Tensor:
    """``(source, time)`` from 0 to 1."""
    heard = turns.widened(context.activity or (), BEFORE - FADE, AFTER - FADE)
    return turns.as_table(heard, context.n_sources, times, FADE)


def frame_times(transform: Transform, context: Context, like: Tensor) -> Tensor:
    """The middle of each frame of the spectra ``like``, in seconds."""
    steps = torch.arange(like.shape[-1], dtype=like.dtype.to_real(), device=like.device) + 1
    return (steps * stft.hop_length(transform.n_fft, transform.hop) - transform.n_fft / 2) / context.sample_rate


class GuidedCluster(Cluster):
    """:class:`~torchbss.CACGMM` whose classes may hold only the frames of their talkers' turns."""

    def is_needed(self, context: Context) -> bool:
        return bool(context.activity)

    def noise(self, x: Tensor, X: Tensor, context: Context) -> Tensor | None:
        """How likely each point of the spectra ``X`` of ``x`` is to be noise. None leaves that to its level."""
        return None

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        transform = self.transform(estimate, context)
        X, method = transform(estimate.mixture), self.method(context)
        activity = may_talk(context, frame_times(transform, context, X))
        found = method.solve(X, transform.frames, activity=activity, noise=self.noise(estimate.mixture, X, context))
        return estimate.separated(transform.inverse(found.sources), transform.around(found.apply))


class Mute(Stage):
    """Silences each source between its talker's turns."""

    takes_pieces = True

    def is_needed(self, context: Context) -> bool:
        return context.activity is not None

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        y = estimate.sources
        gains = may_talk(context, torch.arange(y.shape[-1], dtype=y.dtype, device=y.device) / context.sample_rate)

        def muted(rows: Tensor) -> Tensor:
            return rows[:, : context.n_sources] * gains

        return estimate.refined(muted(y), muted)


class Leftover(Stage):
    """Adds a row with what the sources leave of the reference channel."""

    takes_pieces = True

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        before, prefilter, reference = estimate.filter, estimate.prefilter, estimate.as_reference(context)
        rows = with_rest(estimate.sources, reference(estimate.mixture), context)
        return estimate.replace(sources=rows, filter=lambda x: with_rest(before(x), reference(prefilter(x)), context))
