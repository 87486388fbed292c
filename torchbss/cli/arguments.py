"""The command's arguments and help."""

import re
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torchbss.io.messages import complain


class PassedOn(NamedTuple):
    """A subcommand whose module reads its own arguments."""

    module: str
    help: str


PASSED_ON = {
    "sweep": PassedOn("torchbss.experiments.app", "run an experiment, with Hydra overrides"),
    "report": PassedOn("torchbss.experiments.report", "make tables and figures of a sweep's results"),
    "listen": PassedOn("torchbss.experiments.listen", "write one scene of a sweep, and its outputs, as audio"),
    "scenes": PassedOn("torchbss.experiments.export", "write a sweep's scenes as a dataset"),
    "train": PassedOn("torchbss.experiments.training_app", "fine-tune or train the default's network, with Hydra"),
    "score": PassedOn("torchbss.experiments.scoring", "score separated files against their references"),
}
UNITS = ("m", "cm", "mm", "in")
SAMPLE_FORMATS = {"s16le": "<i2", "s32le": "<i4", "f32le": "<f4"}
EXAMPLES = """examples:
  torchbss separate meeting.wav -o out
  torchbss separate meeting.wav -o out --rttm meeting.rttm --segments
  torchbss separate left.wav right.wav -o out
  torchbss separate takes/ -o out --channels 1-4 --sources 2
  torchbss separate meeting.wav -o out --array line:4:5cm --azimuths 60 120 --plot
"""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see {self.prog} --help)")
        raise SystemExit(2)


def parser() -> ArgumentParser:
    main = _Parser(prog="torchbss", description="Separate talkers recorded by several microphones.")
    main.add_argument("--version", action="version", version=f"torchbss {version('torchbss')}")
    commands = main.add_subparsers(dest="command", required=True, title="commands")

    about = "write one WAV file for each talker in a recording, and who talks when"
    separate = commands.add_parser(
        "separate", help=about, description=about, epilog=EXAMPLES, formatter_class=RawDescriptionHelpFormatter
    )
    add = separate.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="multichannel files, folders, or one mono file a channel")
    add(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="FOLDER",
        help="where NAME_source0.wav and so on go, and NAME.rttm",
    )
    add(
        "-n",
        "--sources",
        "--n-sources",
        dest="n_sources",
        type=lambda text: text if text == "auto" else _count(text),
        metavar="N",
        help="how many talkers (default: one an azimuth, else they are counted; with another --method, one a channel)",
    )
    add("--rttm", type=Path, metavar="FILE", help="who talks when: guides the separation, and names the outputs")
    add("--segments", action="store_true", help="also write a WAV file for each turn, listed in NAME_segments.jsonl")
    add("--model", type=Path, metavar="FILE", help="a network from torchbss train, in place of the shipped one")
    add("--method", default="auto", help="auto (default), fdica, map_ica, auxiva, ilrma, fastmnmf2 and others")
    add(
        "--channels",
        metavar="LIST",
        help="the channels to use, counted from 0, such as 0,2 or 1-4; outputs are as the first one hears them",
        **_list_of(_channel_range),
    )
    add(
        "--array",
        help="microphone positions: a YAML, JSON or CSV file, line:COUNT:SPACING or circle:COUNT:RADIUS; "
        "each output's direction is then reported",
    )
    add("--unit", choices=UNITS, help="of the array's lengths that state none (default: m)")
    add(
        "--azimuths",
        metavar="DEGREES",
        help="the talkers' directions, counter-clockwise from +x; output i is then "
        "the talker at azimuth i (needs --array)",
        **_list_of(_angle),
    )
    add("--dereverberate", action="store_true", help="also remove the room's late echoes")
    add("--n-fft", type=int, metavar="N", help="samples a frame (default: chosen for the recording)")
    add("--n-iter", type=int, metavar="N", help="iterations (default: the method's own)")
    add("--background", action="store_true", help="also write what is no talker's to NAME_background.wav")
    add("--images", action="store_true", help="also write each talker at every microphone to NAME_image0.wav and so on")
    add("--plot", action="store_true", help="draw the turns, spectrograms and directions in NAME_plot.png")
    add("--overwrite", action="store_true", help="replace what an earlier run made from the same input")

    _add_stream(commands)

    about = "simulate a meeting, find and separate its talkers, and score the result"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("-o", "--output", type=Path, default=Path("demo"), metavar="FOLDER", help="default: demo")

    about = "print versions and devices, check every kernel against plain torch, and time the default"
    doctor = commands.add_parser("doctor", help=about, description=about)

    about = "compile the kernels ahead, for a cluster, an image, or many short runs"
    ahead = commands.add_parser("compile", help=about, description=about)
    add, counts = ahead.add_argument, {"metavar": "LIST", **_list_of(_channel_range)}
    add("--channels", help="channel counts, such as 2,4 or 2-8 (default: 2)", **counts)
    add("-n", "--sources", help="counts of talkers (default: 1-3)", **counts)
    add("--methods", nargs="+", default=["auto"], metavar="NAME", help="default: auto")
    add("--rates", nargs="+", type=int, default=[16000], metavar="HZ", help="default: 16000")
    add("--double", action="store_true", help="for double precision")

    for command in (separate, demo, doctor, ahead):
        command.add_argument("--device", help="cpu, cuda, cuda:1 and so on (default: cuda if there is one)")
    for name, passed_on in PASSED_ON.items():
        commands.add_parser(name, help=passed_on.help)
    return main


def _add_stream(commands: Any) -> None:
    about = "separate raw PCM on standard input as it comes, and write one channel a talker on standard output"
    add = commands.add_parser("stream", help=about, description=about).add_argument
    add("-r", "--rate", required=True, type=int, metavar="HZ", help="the sample rate")
    add("-c", "--channels", required=True, type=int, metavar="N", help="how many channels the input interleaves")
    add("-f", "--format", dest="sample_format", choices=SAMPLE_FORMATS, default="s16le", help="default: s16le")
    add("-n", "--sources", dest="n_sources", type=int, metavar="N", help="default: one an azimuth, else one a channel")
    add("--latency", type=float, metavar="SECONDS", help="down to 0.016 (default: 0.128)")
    add("--array", help="microphone positions, as for separate")
    add("--unit", choices=UNITS, help="of the array's lengths that state none (default: m)")
    add(
        "--azimuths", metavar="DEGREES", help="channel i is the talker at azimuth i (needs --array)", **_list_of(_angle)
    )
    add("--dereverberate", action="store_true", help="also remove the room's late echoes")
    add("--model", metavar="FILE", help="a causal network as the last step: 'shipped', or one from torchbss train")


def _list_of(convert: Callable[[str], list]) -> dict[str, Any]:
    """Settings for an option whose values may be separated by spaces, commas or both."""

    class Flatten(Action):
        def __call__(self, _: ArgumentParser, namespace: Namespace, words: Any, option: str | None = None) -> None:
            if not (parts := " ".join(words).replace(",", " ").split()):
                raise ArgumentError(self, "expected at least one value")
            try:
                values = [value for part in parts for value in convert(part)]
            except ValueError as error:
                raise ArgumentError(self, str(error)) from None
            setattr(namespace, self.dest, (getattr(namespace, self.dest) or []) + values)

    return {"nargs": "+", "action": Flatten}


def _count(text: str) -> int:
    if not re.fullmatch(r"[+-]?\d+", text):
        raise ArgumentTypeError(f"{text!r} is neither a whole number nor auto")
    return int(text)


def _channel_range(text: str) -> list[int]:
    match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", text)
    if not match or not (channels := list(range(int(match[1]), int(match[2] or match[1]) + 1))):
        raise ValueError(f"{text!r} is not a channel or a rising range such as 0-3")
    return channels


def _angle(text: str) -> list[float]:
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)°?", text):
        raise ValueError(f"{text!r} is not an angle in degrees")
    return [float(text.rstrip("°"))]
