"""The stages that run the trained network."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from torchbss import stft
from torchbss.core.channels import live_channel
from torchbss.kernels import ops
from torchbss.kernels.rules import abs2
from torchbss.parts.noise import noise_floor, noise_share
from torchbss.parts.presence import FRAME_SECONDS, SpeechPresence
from torchbss.parts.refiner import VIEWS, Refiner, Verdict, views
from torchbss.parts.weights import suited_to
from torchbss.parts.whitening import channel_power, frame_mask, whiten
from torchbss.pipeline.stages import Frame, SpectralStage
from torchbss.pipeline.state import Context, Estimate, Filter, Transform
from torchbss.pipeline.turn_stages import GuidedCluster, may_talk

LINEAR_FRAME_SECONDS = 0.256
INAUDIBLE = 1e-3  # of a frame's power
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


class ListeningCluster(GuidedCluster):
    """The same, where a point is noise unless it is above the noise floor and the network hears speech in it."""

    def __init__(self, n_fft: Frame, hop: int | None, n_iter: int, presence: SpeechPresence) -> None:
        super().__init__(n_fft, hop, n_iter)
        self.presence = presence

    def noise(self, x: Tensor, X: Tensor, context: Context) -> Tensor:
        n_fft, power = _frame(context), channel_power(X) + QUIETEST
        heard = live_channel(x, context.reference)
        scale = (_mean_power(heard, context) + QUIETEST).rsqrt()[..., None] / n_fft
        speech = suited_to(self.presence, x)(abs2(stft.stft(heard * scale, n_fft, n_fft // 2))[:, 0])
        # Given turns may be those of a song or an instrument, in which it hears little.
        speech = speech / (3 * speech.mean(1, keepdim=True).amax(2, keepdim=True)).clamp(0.05, 1)
        speech = interpolate(speech.clamp(max=1)[:, None], X.shape[-2:], mode="bilinear")
        return 1 - speech.square() * (1 - noise_share(power / noise_floor(power, frame_mask(X, None)[1])))


class Refine(SpectralStage):
    """Cleans each source with a :class:`~torchbss.Refiner`."""

    def __init__(self, network: Refiner) -> None:
        super().__init__(_frame)
        self.network = network

    def forward(self, estimate: Estimate, context: Context) -> Estimate:
        n_fft, count = self.frame(context), context.n_sources
        sources, reference = estimate.sources[:, :count], estimate.as_reference(context)
        linear, nearest = nearest_linear(estimate.mixture, sources, context)
        scale = (_mean_power(reference(estimate.mixture), context) + QUIETEST).rsqrt() / n_fft
        network = suited_to(self.network, sources)
        weights: list[Tensor] = []
        # Convolutions are built anew for each length, which takes as long as running them, so a meeting gets few.
        step = 1 if context.activity is None else 16 * n_fft

        def refined(mixture: Tensor, sources: Tensor, linear: Tensor) -> Tensor:
            """The first call finds the weights."""
            everyone, heard, y = sources.sum(1), reference(mixture)[:, 0], torch.zeros_like(sources)
            for row, samples in enumerate(_samples_heard(sources, context)):
                signals = views(*(part[:, samples] for part in (sources[:, row], everyone, heard, linear[:, row])))
                transform = Transform(n_fft, size := signals.shape[-1], context.lengths)
                seen = transform(pad(signals * scale[..., None], (0, -size % step)))
                if len(weights) == row:
                    mask = None if context.lengths is None else frame_mask(seen, transform.frames)[1]
                    weights.append(_trusted(network(seen, mask), seen))
                y[:, row, samples] = transform.inverse((weights[row] * seen).sum(1, keepdim=True))[:, 0] / scale
            return y

        before, prefilter = estimate.filter, estimate.prefilter

        def whole(x: Tensor) -> Tensor:
            return refined(mixture := prefilter(x), before(x)[:, :count], nearest(mixture))

        return estimate.replace(sources=refined(estimate.mixture, sources, linear), filter=whole, demixing=None)


def _trusted(verdict: Verdict, seen: Tensor) -> Tensor:
    """The weights, with two checks on the network.

    An output that is silent beside the others borrows nothing from them. One that is not speech gets only half of the
    change, since the network knows few such sounds.
    """
    power = torch.view_as_real(seen[:, :3]).square().sum(2).sum(-1)
    own, (kept, borrowed) = power[:, 0], torch.eye(VIEWS, dtype=power.dtype, device=power.device)[:2, :, None]
    speech = (verdict.speech.sigmoid() * own).sum(1) / (own.sum(1) + QUIETEST)
    trust = 0.5 + 0.5 * (20 * (speech - 0.5)).sigmoid()[:, None, None]
    silence = 1 - own / (own + INAUDIBLE * power.sum(1) + QUIETEST)
    scale = trust * (1 - (borrowed + borrowed.roll(1)) * silence[:, None])
    return torch.addcmul(((1 - trust) * kept)[:, :, None], verdict.weights, scale[:, :, None])


def _samples_heard(sources: Tensor, context: Context) -> list[Tensor | slice]:
    """For each source, the samples in which it may sound. In a meeting those are few."""
    if context.activity is None:
        return [slice(None)] * sources.shape[1]
    heard = may_talk(context, torch.arange(context.n_wanted or sources.shape[2]).to(sources) / context.sample_rate) > 0
    return [row.nonzero()[:, 0] if row.any() else slice(1) for row in heard]
