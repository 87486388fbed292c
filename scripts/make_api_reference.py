"""Writes docs/api.md from the signatures and docstrings of the public names."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torchbss

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

`make api` writes this page from the docstrings. Waveforms are `(..., channel, sample)` and spectra
`(..., channel, freq, frame)`. Lengths are in metres, and azimuths in degrees counter-clockwise from +x."""

# The package's own names are listed by the module that defines them: under the first prefix that fits.
GROUPS = {
    "Waveforms": ("torchbss.api", "torchbss.pipeline.separat"),
    "Recipes": ("torchbss.pipeline.recipe", "torchbss.pipeline.state"),
    "Methods": ("torchbss.algorithms",),
    "Parts": ("torchbss.parts", "torchbss.kernels.rules"),
    "Devices": ("torchbss",),
}
IN_SUBMODULES = {
    "What all methods of spectra share": ["algorithms.base.SpectralSeparator"],
    "Signals and arrays": [
        "stft.stft",
        "stft.istft",
        "geometry.steering_vectors",
        "geometry.null_beamformers",
        "arrays.read_array",
        "data.demo_speech",
    ],
    "Plots": [
        "plots.spectrograms",
        "plots.directions",
        "plots.overview",
        "plots.beam_patterns",
        "plots.direction_posterior",
    ],
    "Experiments": [
        "experiments.scenes.Scenes",
        "experiments.layouts.Room",
        "experiments.layouts.Array",
        "experiments.metrics.score",
        "experiments.training.separation_loss",
    ],
}


def sections() -> dict[str, list[str]]:
    names: dict[str, list[str]] = {title: [] for title in GROUPS}
    for name in torchbss.__all__:
        home = getattr(torchbss, name).__module__
        names[next(title for title, prefixes in GROUPS.items() if home.startswith(prefixes))].append(name)
    return names | IN_SUBMODULES


def call(name: str, target: Any) -> str:
    """The signature without annotations, which the docstrings state better."""
    signature = inspect.signature(target)
    parameters = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    text = f"{name}{inspect.Signature(parameters)}"
    return "```text\n" + textwrap.fill(text, 110, subsequent_indent="    ") + "\n```"


def paragraphs(docstring: str) -> Iterator[str]:
    text = re.sub(r":\w+:`(?:~[\w.]*\.)?([\w.]+)`", r"`\1`", docstring).replace("``", "`")
    for paragraph in text.split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith(" "):
            yield f"```text\n{textwrap.dedent(paragraph)}\n```"
        elif heading.endswith(":") and body.startswith(" "):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
            yield "Arguments:" if heading == "Args:" else heading
            yield "\n".join("- " + re.sub(r"^([^:]+):", r"`\1`:", " ".join(entry.split())) for entry in entries)
        else:
            yield paragraph


def entry(name: str) -> Iterator[str]:
    target = resolve_name(f"torchbss.{name}")
    yield f"### {name}"
    if dataclasses.is_dataclass(target):  # the comments on its fields are their documentation
        yield from paragraphs(inspect.getdoc(target) or "")
        fields = re.findall(r"^    (\w+: .*)", inspect.getsource(target), re.MULTILINE)
        yield "```text\n" + "\n".join(fields) + "\n```"
    else:
        yield call(f"torchbss.{name}", target)
        yield from paragraphs(inspect.getdoc(target) or "")
    for method_name, method in vars(target).items() if inspect.isclass(target) else ():
        if inspect.isfunction(method) and method.__doc__ and not method_name.startswith("_"):
            yield call(f".{method_name}", method)
            yield from paragraphs(inspect.cleandoc(method.__doc__))


def page() -> str:
    names = sections()
    rows = [
        f"| {title} | " + ", ".join(f"[{name}](#{name.lower().replace('.', '')})" for name in members) + " |"
        for title, members in names.items()
    ]
    parts = [INTRODUCTION, "\n".join(["| Topic | Names in `torchbss` |", "|---|---|", *rows])]
    for title, members in names.items():
        parts += [f"## {title}", *(part for name in members for part in entry(name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
