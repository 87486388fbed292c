"""The waveform-in, waveform-out layer."""

from typing import Any

import torch
from torch import Tensor, nn

from torchbss import geometry, stft
from torchbss.algorithms.auto import Auto
from torchbss.algorithms.base import SpectralSeparator, check_lengths
from torchbss.algorithms.dereverberation import dereverberate
from torchbss.core.channels import as_waveform
from torchbss.core.options import optional_count, whole_number
from torchbss.kernels.ops import without_autocast
from torchbss.parts.directions import DirectionFinder
from torchbss.pipeline.recipes import Recording, build

CANDIDATES = 3  # sources that are separated to extract one


class Separator(nn.Module):
    """Maps waveforms ``(..., channel, sample)`` to ``(..., source, sample)``, differentiably.

    The arguments are those of :func:`~torchbss.separate`. ``method`` may also be a module of spectra, such as
    ``AuxIVA(model=network)``, which then holds its own options. The layer never waits for the device, so it does not
    look for NaN in its input; a NaN spoils only its own item.

    >>> layer = Separator(16000, method="auxiva", n_iter=5)
    >>> x = torch.randn(4, 2, 8000, requires_grad=True)
    >>> layer(x, lengths=[8000, 8000, 5000, 100]).square().sum().backward()
    >>> bool(x.grad.isfinite().all())
    True
    """

    def __init__(
        self,
        sample_rate: float,
        n_sources: int | None = None,
        method: str | SpectralSeparator = "auto",
        mic_positions: Any = None,
        azimuths: Any = None,
        n_fft: int | None = None,
        *,
        reference: int = 0,
        dereverberate: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if not 0 < sample_rate < float("inf"):
            raise ValueError(f"sample_rate must be positive, not {sample_rate}")
        positions = None if mic_positions is None else geometry.check_positions(mic_positions)
        azimuths = None if azimuths is None else geometry.check_azimuths(azimuths)
        recording = Recording(sample_rate, optional_count("n_fft", n_fft), positions, azimuths)
        stft.hop_length(recording.frame)
        n_sources = optional_count("n_sources", n_sources)
        self.finder = None
        if azimuths is not None:
            self.finder = DirectionFinder(recording.positions("using azimuths"), sample_rate)
            if (n_sources := n_sources or len(azimuths)) < len(azimuths):
                raise ValueError(f"{len(azimuths)} azimuths were given for n_sources={n_sources}")
        self.azimuths = None if azimuths is None else nn.Buffer(azimuths.detach().clone(), persistent=False)
        self.sample_rate, self.n_fft, self.n_sources = sample_rate, recording.frame, n_sources
        self.reference, self.dereverberate = whole_number("reference", reference, 0), dereverberate
        self.n_channels = None if positions is None else len(positions)
        self.method: nn.Module
        if isinstance(method, nn.Module):
            if options or reference:
                raise ValueError("a module given as the method holds its own options")
            self.method = method
            return
        if method == "auto" and positions is not None and (n_sources or 0) > len(positions):
            method = "fastmnmf2"
        if n_sources == 1 and (method == "auto" or azimuths is not None) and not {"prior", "start"} & options.keys():
            n_sources = min(CANDIDATES, self.n_channels or 2)
        self.method = build(method, recording, n_sources, reference, options)

    def forward(self, x: Tensor, lengths: Any = None, **inputs: Any) -> Tensor:
        """Outputs are zero beyond each item's ``lengths``, in samples. ``inputs`` go to the method's ``solve``."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(Separator.forward)(self, x, lengths, **inputs)
        x = as_waveform(x)
        batch_shape, channels = x.shape[:-2], x.shape[-2]
        if self.n_channels not in (None, channels):
            raise ValueError(f"{self.n_channels} microphone positions were given for {channels} channels")
        whole_number("reference", self.reference, 0, channels - 1)
        lengths = check_lengths(lengths, x, batch_shape)
        with without_autocast(x):
            x, level = _levelled(x.reshape(-1, *x.shape[-2:]), lengths)
            x = dereverberate(x, self.sample_rate, lengths) if self.dereverberate else x
            y = self._sources(x, lengths, batch_shape, inputs)
            y = self._in_order(x, y)[:, : self.n_sources] * level
        return y.reshape(batch_shape + y.shape[1:])

    def _sources(self, x: Tensor, lengths: Tensor | None, batch_shape: torch.Size, inputs: dict[str, Any]) -> Tensor:
        if isinstance(self.method, SpectralSeparator):
            frames = None if lengths is None else stft.frame_count(lengths, self.n_fft).view(batch_shape)
            Y = self.method(stft.stft(x.view(batch_shape + x.shape[1:]), self.n_fft), frames, **inputs)
            return stft.trimmed(stft.istft(Y.reshape(-1, *Y.shape[-3:]), x.shape[-1]), lengths)
        if isinstance(self.method, Auto):
            return self.method(x, lengths, **inputs)
        # The time-domain methods refuse a whole batch for one NaN, and know no padding.
        x, spoiled = x.nan_to_num(0, 0, 0), 0 * x.detach().sum((1, 2), keepdim=True)
        if lengths is None:
            return self.method(x, **inputs) + spoiled
        alone = [
            self.method(item[:, : int(length)], **inputs) for item, length in zip(x, lengths.tolist(), strict=True)
        ]
        return torch.stack([nn.functional.pad(y, (0, x.shape[-1] - y.shape[-1])) for y in alone]) + spoiled

    def _in_order(self, x: Tensor, y: Tensor) -> Tensor:
        """By the given directions or, when only some outputs are kept, loudest first."""
        if self.finder is not None and self.azimuths is not None:
            order = self.finder.order(self.finder.of_sources(x, y), self.azimuths)
        elif y.shape[1] > (self.n_sources or y.shape[1]):
            order = y.detach().square().sum(-1).argsort(descending=True, stable=True)
        else:
            return y
        return y[torch.arange(len(y), device=y.device)[:, None], order]


def _levelled(x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """Without its DC, at a peak of about one. The gain is a power of two, so it adds no rounding."""
    x = stft.trimmed(x, lengths)
    peak = x.detach().abs().amax((1, 2), keepdim=True)
    level = torch.where(peak > 0, peak.log2().floor().exp2(), 1)
    x = x / level
    offset = x.sum(-1, keepdim=True) / (x.shape[-1] if lengths is None else lengths[:, None, None])
    return stft.trimmed(x - offset, lengths), level
