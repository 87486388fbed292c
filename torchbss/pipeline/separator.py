"""The waveform-in, waveform-out layer, which every interface builds."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchbss import chunks, geometry, stft
from torchbss.core.batches import check_lengths
from torchbss.core.channels import MAX_SOURCES, as_waveform
from torchbss.core.options import check_sample_rate, optional_count, whole_number
from torchbss.core.rttm import read_rttm
from torchbss.core.turns import numbered, within
from torchbss.kernels.first_call import first_call
from torchbss.parts.directions import DirectionFinder
from torchbss.pipeline import meetings
from torchbss.pipeline.driver import Driver
from torchbss.pipeline.inspection import can_be_read
from torchbss.pipeline.recipes import Setting, build
from torchbss.pipeline.separation import Findings, Separation
from torchbss.pipeline.state import Context
from torchbss.pipeline.turn_stages import GuidedCluster


def _no_filters(other: Tensor) -> Tensor:
    raise ValueError("a block keeps no filters: solve the whole recording to apply them")


class Separator(nn.Module):
    """Maps waveforms ``(..., channel, sample)`` to ``(..., source, sample)``, differentiably.

    The arguments are those of :func:`~torchbss.separate`, and so is the result. ``recipe`` holds its stages, a
    :class:`~torchbss.Recipe`. The layer does not look for NaN in its input; a NaN spoils only its own item.

    >>> layer = Separator(16000, method="auxiva", n_iter=5)
    >>> x = torch.randn(4, 2, 8000, requires_grad=True)
    >>> layer(x, lengths=[8000, 8000, 5000, 100]).square().sum().backward()
    >>> bool(x.grad.isfinite().all())
    True
    """

    def __init__(
        self,
        sample_rate: float,
        n_sources: int | Literal["auto"] | None = None,
        method: str | nn.Module = "auto",
        mic_positions: Any = None,
        azimuths: Any = None,
        n_fft: int | None = None,
        *,
        hop: int | None = None,
        reference: int = 0,
        dereverberate: bool = False,
        activity: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.sample_rate, self.reference = check_sample_rate(sample_rate), whole_number("reference", reference, 0)
        self.counts = isinstance(n_sources, str) and n_sources == "auto"
        is_told = n_sources is not None and not self.counts
        self.n_sources = whole_number("n_sources", n_sources, 1, MAX_SOURCES) if is_told else None
        self.talkers, self.activity = None, None
        if activity is not None:
            self.talkers, self.activity = numbered(
                read_rttm(activity) if isinstance(activity, str | Path) else activity
            )
            if azimuths is not None:
                raise ValueError("both the turns and the azimuths would order the outputs: give one of them")
            if self.n_sources not in (None, len(self.talkers)):
                raise ValueError(f"the turns name {len(self.talkers)} talkers, and n_sources is {n_sources}")
            self.n_sources = len(self.talkers)
        positions = (
            None if mic_positions is None else geometry.for_each_item(geometry.check_positions, mic_positions, 2)
        )
        azimuths = None if azimuths is None else geometry.for_each_item(geometry.check_azimuths, azimuths, 1)
        frame = optional_count("n_fft", n_fft), optional_count("hop", hop)
        setting = Setting(sample_rate, None, *frame, self.reference, positions, azimuths, dereverberate)
        stft.hop_length(setting.frame, setting.hop)
        if azimuths is not None:
            setting.positions("using azimuths", of_each_item=True)
            self.n_sources = self.n_sources or azimuths.shape[-1]
            if self.n_sources < azimuths.shape[-1]:
                raise ValueError(f"{azimuths.shape[-1]} azimuths were given for n_sources={n_sources}")
        self.array = None if positions is None else DirectionFinder(positions, sample_rate)
        self.azimuths = None if azimuths is None else nn.Buffer(azimuths.detach().clone(), persistent=False)
        self.recipe = build(method, replace(setting, n_sources=self.n_sources), options)
        if activity is not None and not any(isinstance(stage, GuidedCluster) for stage in self.recipe.values()):
            raise ValueError('only the methods "auto" and "blind" can be given the turns')
        if self.counts and self.n_sources is None and meetings.diariser(self.recipe) is None:
            raise ValueError('only the method "auto" can count the talkers: give n_sources as a number')

    @property
    def method(self) -> Any:
        """The module of the stage named ``fit``."""
        return self.recipe["fit"].method

    def forward(self, x: Tensor, lengths: Any = None, *, device: Any = None, **inputs: Any) -> Tensor:
        """Outputs are zero beyond each item's ``lengths``, in samples. ``inputs`` go to the method's ``solve``.

        ``device`` is where the layer is, if the input is elsewhere. The result is on the input's device.
        """
        if torch.compiler.is_dynamo_compiling():  # it has no code for complex numbers, and the kernels are fused
            return torch.compiler.disable(Separator.forward)(self, x, lengths, device=device, **inputs)
        if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
            raise ValueError("a Separator cannot be exported to ONNX, which has no complex tensors: use torch.export")
        x = as_waveform(x)
        with first_call():
            y = self._driver(x, lengths, device, inputs)(x.reshape(1, -1, *x.shape[-2:]))
        return y.reshape(x.shape[:-2] + y.shape[2:])

    def solve(self, x: Any, lengths: Any = None, *, device: Any = None, **inputs: Any) -> Separation:
        """The sources with their background, images and directions. The arguments are those of :meth:`forward`."""
        signal = as_waveform(x)
        driver = self._driver(signal, lengths, device, inputs)
        flat = stft.trimmed(signal.reshape(-1, *signal.shape[-2:]), driver.context.lengths).clone()
        with first_call():
            sources = driver(flat[None])[0]
        known = [driver.turns_of(item) for item in range(len(flat))]
        findings = Findings(flat, sources, driver.context, known, {item for item, _ in driver.notes})
        notes = [f"item {item}: {text}" if signal.ndim > 2 else text for item, text in driver.notes]
        return Separation(findings, notes, x, lambda other: driver(torch.stack([flat, other]))[1])

    def blocks(self, read: chunks.Read, n_channels: int, length: int, device: Any = "cpu") -> Iterator[Separation]:
        """:meth:`solve` in bounded memory: consecutive blocks of one recording of ``length`` samples.

        ``read(start, stop)`` gives a span ``(channel, sample)``. The first block has the notes on the whole recording.
        """
        context, stop, told = self._context(n_channels, length), 0, 0
        driver = self._kind_of_driver(context)(self.recipe, context, torch.device(device))
        for block in driver.blocks(lambda start, stop: as_waveform(read(start, stop))[None], length):
            x, known = read(start := stop, stop := stop + block.shape[-1]), driver.turns_of(0)
            own = known and within(known, start / self.sample_rate, stop / self.sample_rate)
            findings = Findings(as_waveform(x)[None], block, driver.context, [own], [0] if driver.notes else [])
            yield Separation(findings, [text for _, text in driver.notes[told:]], x, _no_filters)
            told = len(driver.notes)

    def _context(self, channels: int, samples: int, items: int = 1) -> Context:
        positions = None if self.array is None else self.array.positions
        if positions is not None and positions.shape[-2] != channels:
            raise ValueError(f"{positions.shape[-2]} microphone positions were given for {channels} channels")
        for name, given, axes in (("mic_positions", positions, 2), ("azimuths", self.azimuths, 1)):
            if given is not None and given.ndim > axes and len(given) != items:
                raise ValueError(f"{name} were given for {len(given)} items, and the batch has {items}")
        whole_number("reference", self.reference, 0, channels - 1)
        counts = channels, self.n_sources or channels, samples
        return Context(self.sample_rate, *counts, self.reference, None, self.array, self.azimuths, self.activity)

    def _kind_of_driver(self, context: Context) -> type[Driver]:
        if self.activity is not None:
            return meetings.GivenTurns
        if meetings.diariser(self.recipe) is None or self.azimuths is not None or context.inputs:
            return Driver
        if self.n_sources is None:
            return meetings.Counting if self.counts else meetings.RowEachChannel
        is_long = chunks.needs_chunks(context.n_channels, context.n_samples, context.sample_rate)
        return meetings.FoundTurns if is_long else Driver

    def _driver(self, x: Tensor, lengths: Any, device: Any, inputs: dict[str, Any]) -> Driver:
        own = {"lengths": check_lengths(lengths, x, x.shape[:-2]), "inputs": inputs, "batch_shape": x.shape[:-2]}
        context = self._context(x.shape[-2], x.shape[-1], x.shape[:-2].numel()).replace(**own)
        # A recorded or exported program cannot choose its steps by what it hears.
        kind = self._kind_of_driver(context) if can_be_read(x) or self.activity is not None else Driver
        if self.counts and self.n_sources is None and kind is Driver:
            raise ValueError(
                "counting the talkers reads the signal, which this call cannot: give n_sources as a number"
            )
        return kind(self.recipe, context, torch.device(device or x.device))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Migrates a state from before recipes, which held the fitted module alone, under ``method``."""
        old = f"{prefix}method."
        for key in [key for key in state_dict if key.startswith(old)]:
            value = state_dict.pop(key)
            for name, stage in self.recipe.items():
                if getattr(stage, "method", None) is self.method:
                    state_dict[f"{prefix}recipe.{name}.method.{key.removeprefix(old)}"] = value
        super()._load_from_state_dict(state_dict, prefix, *rest)
