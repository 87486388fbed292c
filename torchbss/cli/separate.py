"""``torchbss separate``: recordings in, one WAV file a talker out."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import torchbss
from torchbss.arrays import read_array
from torchbss.chunks import needs_chunks
from torchbss.cli.jobs import Job, find_jobs, passed_over
from torchbss.cli.results import Results
from torchbss.core.channels import DEAD, MAX_CHANNELS
from torchbss.core.devices import choose_device
from torchbss.core.options import whole_number
from torchbss.io.audio import Recording, write_rows
from torchbss.io.messages import complain, say
from torchbss.parts.faults import ONE_CHANNEL, SILENT
from torchbss.pipeline.inspection import Inspect
from torchbss.pipeline.separation import Separation


@dataclass(frozen=True)
class Settings:
    channels: list[int] | None
    positions: np.ndarray | None
    device: torch.device
    plot: bool
    background: bool
    images: bool
    options: dict[str, Any]  # for the Separator


def run(
    inputs: list[Path],
    output: Path,
    channels: list[int] | None,
    array: str | None,
    unit: str | None,
    device: str | None,
    plot: bool,
    background: bool,
    images: bool,
    overwrite: bool,
    **options: Any,
) -> int:
    """Separate every recording, whatever becomes of the others. The exit status is 1 if any failed."""
    options = {name: value for name, value in options.items() if value is not None}
    if array is None and (unit or "azimuths" in options):
        raise ValueError(f"{'--unit' if unit else '--azimuths'} needs --array, the microphones' positions")
    if channels is not None and not 2 <= len(set(channels)) == len(channels):
        raise ValueError("--channels must name at least 2 channels, and each once")
    whole_number("the number of sources", options.get("n_sources", len(options.get("azimuths", [0]))), 1, MAX_CHANNELS)
    if output.exists() and not output.is_dir():
        raise ValueError(f"the output {output} is a file, and must be a folder")
    positions = None if array is None else read_array(array, unit)
    settings = Settings(channels, positions, choose_device(device), plot, background, images, options)

    for line in chain.from_iterable(passed_over(path) for path in inputs if path.is_dir()):
        complain(line)
    jobs = find_jobs(inputs, output)
    protected = {os.path.realpath(path) for job in jobs for path in job.paths}
    protected |= {os.path.realpath(array)} if array else set()
    failures = 0
    for job in tqdm(jobs, unit="file", leave=False, disable=None if len(jobs) > 1 else True):
        try:
            _separate_job(job, settings, overwrite, protected)
        except (ValueError, OSError, MemoryError, RuntimeError) as error:
            name, cause = str(job.paths[0]), str(error).partition("\n")[0] or "out of memory"
            named = any(str(path) in str(error) for path in job.paths)
            complain(error if named else f"{name}: {cause}")
            failures += 1
    if len(jobs) > 1:
        say(f"separated {len(jobs) - failures} of {len(jobs)} recordings")
    return int(failures > 0)


def _separate_job(job: Job, settings: Settings, overwrite: bool, protected: set[str]) -> None:
    with Recording(job.paths, settings.channels) as recording:
        _check_channels(recording)
        positions = _positions_of(recording, settings.positions)
        results = Results(job, recording.length, overwrite, protected)
        extras = [job.directions_name] * (positions is not None) + [job.plot_name] * settings.plot
        results.replaced_by([*job.audio_names(1, settings.background, settings.images), *extras])
        if len(job.paths) > 1:
            say(", ".join(f"channel {channel}: {job.paths[channel].name}" for channel in recording.channels))
        for line in recording.notes:
            complain(line)

        blocks = _blocks(job, recording, positions, settings)
        first = next(blocks)
        count = len(first.sources)
        names = job.audio_names(count, settings.background, settings.images)
        results.replaced_by(names + extras)
        has_directions = positions is not None and not any(note.endswith((ONE_CHANNEL, SILENT)) for note in first.notes)
        survey = _Survey(positions if has_directions else None, count)

        def signals(block: Separation) -> list[np.ndarray]:
            survey.add(block)
            background = [block.background] if settings.background else []
            return [
                signal.numpy() for signal in (*block.sources, *background, *(block.images if settings.images else []))
            ]

        with results.writing() as draft:
            rows = map(signals, chain([first], blocks))
            write_rows([draft(name) for name in names], rows, recording.sample_rate, recording.length)
            if positions is not None:
                table = [{"file": job.source_name(k), "azimuth_deg": own} for k, own in enumerate(survey.azimuths)]
                draft(job.directions_name).write_text(json.dumps({"format": 1, "sources": table}, indent=2) + "\n")
            if settings.plot:
                _plot(draft(job.plot_name), job.stem, recording, first.sources, survey)
    for name, azimuth in zip_longest(names + extras, survey.azimuths):
        say(f"{job.folder / name}{'' if azimuth is None else f'  azimuth {azimuth:.0f} degrees'}")


def _check_channels(recording: Recording) -> None:
    count = len(recording.channels)
    if count < 2:
        raise ValueError(
            f"{recording.name}: separation needs at least 2 channels, and this is mono; "
            "if each microphone has a file of its own, name those files together, and no others"
        )
    if count > MAX_CHANNELS:
        raise ValueError(f"{recording.name}: {count} channels, and the limit is {MAX_CHANNELS}; choose with --channels")


def _positions_of(recording: Recording, positions: np.ndarray | None) -> np.ndarray | None:
    """The array may list all of the file's channels, or only the chosen ones."""
    if positions is not None and not recording.is_synchronous:
        raise ValueError("these files do not share one clock, so they show no directions; leave out --array")
    if positions is None or len(positions) == len(recording.channels) != recording.channels_in_files:
        return positions
    if len(positions) != recording.channels_in_files:
        hint = "; choose the microphones' channels with --channels" if len(positions) < len(recording.channels) else ""
        raise ValueError(f"the array has {len(positions)} positions for {len(recording.channels)} channels{hint}")
    return positions[recording.channels]


def _blocks(job: Job, recording: Recording, positions: np.ndarray | None, settings: Settings) -> Iterator[Separation]:
    """All of a recording is inspected before the first, so damage in its last minute does not cost an hour."""
    rate, shape = recording.sample_rate, (len(recording.channels), recording.length)
    short = not needs_chunks(*shape, rate)
    layer = torchbss.Separator(rate, mic_positions=positions, **settings.options).to(settings.device)
    if "inspect" not in layer.recipe:
        layer.recipe.insert("inspect", Inspect(), after=None)

    def read(start: int, stop: int) -> Tensor:
        return torch.from_numpy(recording.read(start, stop))

    def as_in_files(row: re.Match) -> str:
        channel = recording.channels[int(row[1])]
        return f"channel {channel}" + (f" ({job.paths[channel].name})" if len(job.paths) > 1 else "")

    name = job.paths[0] if len(job.paths) == 1 else job.stem
    layout = "{desc} {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s [{elapsed}<{remaining}]"
    with tqdm(desc="separating", total=shape[1], unit_scale=1 / rate, bar_format=layout, disable=short) as progress:
        for block in layer.requires_grad_(False).blocks(read, *shape, settings.device):
            for note in block.notes:
                complain(f"{name}: " + re.sub(r"channel (\d+)", as_in_files, note))
            progress.update(block.sources.shape[-1])
            yield block


class _Survey:
    """Watches the blocks go by, and takes each source's direction from the one in which it stands out most."""

    def __init__(self, positions: np.ndarray | None, n_sources: int) -> None:
        self.positions = positions
        self.azimuths: list[float | None] = [None] * n_sources
        self.prominence = torch.zeros(n_sources, dtype=torch.float64)

    def add(self, block: Separation) -> None:
        if self.positions is not None:
            power = block.sources.double().var(-1, correction=0)
            prominence = torch.where(power > DEAD * power.max(), power.square() / power.sum(), 0)
            for (source,) in (prominence > self.prominence).nonzero().tolist():
                self.azimuths[source] = round(float(block.azimuths[source]), 1)
                self.prominence[source] = prominence[source]


def _plot(path: Path, name: str, recording: Recording, sources: Tensor, survey: _Survey) -> None:
    from torchbss.plots import overview

    shown, rate = sources.shape[-1], recording.sample_rate
    title = name.encode(errors="replace").decode() + (
        f", first {shown / rate:.0f} s" if shown < recording.length else ""
    )
    azimuths = None if survey.positions is None else np.array(survey.azimuths, float)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure = overview(recording.read(0, shown)[0], sources, rate, azimuths, survey.positions, title=title)
        figure.savefig(path, format="png")
