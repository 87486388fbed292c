"""``torchbss separate``: recordings in, one WAV file a talker out."""

__lazy_modules__ = ["torchbss.plots"]  # Matplotlib is slow to load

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
from torchbss.cli.jobs import Job, find_jobs, numbered_labels, passed_over
from torchbss.cli.results import Results
from torchbss.cli.survey import Survey
from torchbss.cli.turn_files import file_labels, write_segments
from torchbss.core.channels import MAX_CHANNELS
from torchbss.core.devices import choose_device
from torchbss.core.memory import keep_freed_memory
from torchbss.core.options import whole_number
from torchbss.core.rttm import read_rttm, rttm_text
from torchbss.core.turns import speaking_times
from torchbss.io.audio import Recording, open_audio, write_rows
from torchbss.io.messages import complain, say
from torchbss.kernels.first_call import first_call
from torchbss.parts.faults import ONE_CHANNEL, SILENT
from torchbss.pipeline.inspection import Inspect
from torchbss.pipeline.separation import Separation
from torchbss.plots import overview

MUCH_BACKGROUND = 0.4  # of the reference channel's power
PLOTTED_SECONDS = 30


@dataclass(frozen=True)
class Settings:
    channels: list[int] | None
    positions: np.ndarray | None
    device: torch.device
    plot: bool
    background: bool
    images: bool
    segments: bool
    rttm: Path | None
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
    segments: bool,
    rttm: Path | None,
    overwrite: bool,
    **options: Any,
) -> int:
    """Separate every recording, whatever becomes of the others. The exit status is 1 if any failed."""
    options = {name: value for name, value in options.items() if value is not None}
    if array is None and (unit or "azimuths" in options):
        raise ValueError(f"{'--unit' if unit else '--azimuths'} needs --array, the microphones' positions")
    if channels is not None and not 2 <= len(set(channels)) == len(channels):
        raise ValueError("--channels must name at least 2 channels, and each once")
    if options["method"] == "auto":
        options.setdefault("n_sources", "auto")
    elif "model" in options:
        raise ValueError("--model is the network of the method auto, and no other runs it")
    count = len(options.get("azimuths", [0])) if options.get("n_sources", "auto") == "auto" else options["n_sources"]
    whole_number("the number of sources", count, 1, MAX_CHANNELS)
    if output.exists() and not output.is_dir():
        raise ValueError(f"the output {output} is a file, and must be a folder")
    positions = None if array is None else read_array(array, unit)
    settings = Settings(channels, positions, choose_device(device), plot, background, images, segments, rttm, options)

    keep_freed_memory()
    for line in chain.from_iterable(passed_over(path) for path in inputs if path.is_dir()):
        complain(line)
    jobs = find_jobs(inputs, output)
    protected = {os.path.realpath(path) for job in jobs for path in job.paths}
    protected |= {os.path.realpath(path) for path in (array, rttm) if path}
    failures = 0
    for job in tqdm(jobs, unit="file", leave=False, disable=None if len(jobs) > 1 else True):
        try:
            with first_call():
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
        layer, results = (
            _separator(job, recording, positions, settings),
            Results(job, recording.length, overwrite, protected),
        )
        given = file_labels(layer.talkers or [])
        # Turns that were corrected in place stay as they are.
        has_rttm = settings.rttm is None or os.path.realpath(settings.rttm) != os.path.realpath(
            job.folder / job.rttm_name
        )
        extras = [job.rttm_name] * has_rttm + [job.manifest_name] * settings.segments
        extras += [job.directions_name] * (positions is not None) + [job.plot_name] * settings.plot
        results.replaced_by(job.audio_names(given or numbered_labels(1), settings.background, settings.images) + extras)
        if len(job.paths) > 1:
            say(", ".join(f"channel {channel}: {job.paths[channel].name}" for channel in recording.channels))
        for line in recording.notes:
            complain(line)

        blocks = _blocks(job, recording, layer, settings)
        first = next(blocks)
        in_names = given or numbered_labels(len(first.sources))
        labels, names = layer.talkers or in_names, job.audio_names(in_names, settings.background, settings.images)
        results.replaced_by(names + extras)
        has_directions = positions is not None and not any(note.endswith((ONE_CHANNEL, SILENT)) for note in first.notes)
        survey = Survey(len(labels), recording.sample_rate, has_directions)

        def signals(block: Separation) -> list[np.ndarray]:
            survey.add(block)
            background = [block.background] if settings.background else []
            return [
                signal.numpy() for signal in (*block.sources, *background, *(block.images if settings.images else []))
            ]

        with results.writing() as draft:
            rows = map(signals, chain([first], blocks))
            write_rows([draft(name) for name in names], rows, recording.sample_rate, recording.length)
            if has_rttm:
                named = ((labels[talker], start, end) for talker, start, end in survey.turns)
                draft(job.rttm_name).write_text(rttm_text(named, job.stem), "utf-8")
            if settings.segments:
                write_segments(job, draft, survey.turns, labels, in_names)
            if positions is not None:
                table = [{"file": name, "azimuth_deg": own} for name, own in zip(names, survey.azimuths, strict=False)]
                draft(job.directions_name).write_text(json.dumps({"format": 1, "sources": table}, indent=2) + "\n")
            if settings.plot:
                drafts = {label: draft(name) for label, name in zip(labels, names, strict=False)}
                _plot(draft(job.plot_name), job.stem, recording, drafts, survey, positions if has_directions else None)
    _report(job, names + extras, survey, layer.counts)


def _report(job: Job, names: list[str], survey: Survey, has_counted: bool) -> None:
    times = speaking_times(survey.turns, len(survey.azimuths)) if survey.turns else []
    for name, time, azimuth in zip_longest(names, times, survey.azimuths):
        talks = "" if time is None else f"  talks for {time:.1f} s"
        say(f"{job.folder / name}{'' if azimuth is None else f'  azimuth {azimuth:.0f} degrees'}{talks}")
    if has_counted and survey.azimuths and not survey.turns:
        complain(f"{job.stem}: no speech was found, so the outputs are its sources of sound, one a channel")
    elif has_counted and survey.background_share > MUCH_BACKGROUND:
        share = f"{min(survey.background_share, 1):.0%} of the sound"
        complain(
            f"{job.stem}: {share} went to the background; --background writes it, and -n sets how many to separate"
        )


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


def _separator(job: Job, recording: Recording, positions: np.ndarray | None, settings: Settings) -> torchbss.Separator:
    name = job.paths[0].name if len(job.paths) == 1 else job.stem
    turns = None if settings.rttm is None else read_rttm(settings.rttm, name)
    layer = torchbss.Separator(recording.sample_rate, mic_positions=positions, activity=turns, **settings.options)
    if "inspect" not in layer.recipe:
        layer.recipe.insert("inspect", Inspect(), after=None)
    return layer.to(settings.device)


def _blocks(job: Job, recording: Recording, layer: torchbss.Separator, settings: Settings) -> Iterator[Separation]:
    """All of a recording is inspected before the first, so damage in its last minute does not cost an hour."""
    rate, shape = recording.sample_rate, (len(recording.channels), recording.length)
    short = not needs_chunks(*shape, rate)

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


def _plot(
    path: Path, name: str, recording: Recording, drafts: dict[str, Path], survey: Survey, positions: np.ndarray | None
) -> None:
    rate = recording.sample_rate
    sources = np.zeros((len(drafts), shown := min(PLOTTED_SECONDS * rate, recording.length)), np.float32)
    for row, draft in zip(sources, drafts.values(), strict=True):
        with open_audio(draft) as file:
            file.read(out=row)
    title = name.encode(errors="replace").decode()
    title += f", spectrograms of the first {shown / rate:.0f} s" if shown < recording.length else ""
    azimuths = None if positions is None or not drafts else np.array(survey.azimuths, float)
    turns: dict[str, Any] = {"segments": survey.turns, "seconds": recording.length / rate, "names": list(drafts)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure = overview(recording.read(0, shown)[0], sources, rate, azimuths, positions, title=title, **turns)
        figure.savefig(path, format="png")
