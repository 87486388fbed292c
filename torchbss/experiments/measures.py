"""Scores beyond BSS Eval, from the field's packages or a user's function. Each is one number for a scene."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from torchbss.experiments.corpus import resampled
from torchbss.experiments.store import SCORES
from torchbss.experiments.user_code import check_call, find

RECOGNISER = "facebook/wav2vec2-base-960h"
FRAME_SECONDS, ACTIVE_DB, PAUSE_SECONDS = 0.02, -20, 0.3  # of `turns`
COLLAR_SECONDS = 0.25  # on each side of a reference's boundary, as in NIST's evaluations


class Outcome(NamedTuple):
    """One separated scene."""

    estimates: np.ndarray  # (source, sample), in the references' order
    references: np.ndarray
    sample_rate: int
    texts: list[str] | None  # what each source says
    seconds: float  # that separation took
    recogniser: str
    device: str


def stoi(outcome: Outcome, extended: bool = False) -> list[float]:
    import pystoi

    pairs = zip(outcome.references, outcome.estimates, strict=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Not enough STFT frames")  # where it would return 1e-5 as a score
        return [pystoi.stoi(reference, estimate, outcome.sample_rate, extended) for reference, estimate in pairs]


def pesq(outcome: Outcome) -> list[float]:
    """Wide-band at 16 kHz, or narrow-band at 8 kHz for audio of a lower rate than 16."""
    import pesq

    rate, mode = (16000, "wb") if outcome.sample_rate >= 16000 else (8000, "nb")
    signals = (resampled(rows, outcome.sample_rate, rate) for rows in (outcome.references, outcome.estimates))
    return [pesq.pesq(rate, reference, estimate, mode) for reference, estimate in zip(*signals, strict=True)]


@cache
def recogniser(name: str, device: str) -> Any:
    """A speech recogniser of the Hugging Face hub or in a folder."""
    from transformers import pipeline

    return pipeline("automatic-speech-recognition", name, device=device)


def _words(model: Any, sample_rate: int, signal: np.ndarray) -> str:
    rate = model.feature_extractor.sampling_rate
    audio = resampled(0.5 * signal / np.abs(signal).max(), sample_rate, rate).astype(np.float32)
    return model(audio, chunk_length_s=30 if len(audio) > 30 * rate else 0)["text"]


def wer(outcome: Outcome) -> float:
    """Percent of all talkers' words. Without transcripts, the truth is what the recogniser hears in the references."""
    import jiwer

    hear = partial(_words, recogniser(outcome.recogniser, outcome.device), outcome.sample_rate)
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    truth, heard = (
        [" ".join(plain(text).split()) for text in texts]
        for texts in (outcome.texts or map(hear, outcome.references), map(hear, outcome.estimates))
    )
    if not any(truth):
        raise ValueError("the references hold no words")
    return 100 * jiwer.wer(truth, heard)


def turns(signal: np.ndarray, sample_rate: int) -> list[tuple[float, float]]:
    """The stretches, in seconds, within 20 dB of the signal's loud frames. Pauses of up to 0.3 s are bridged.

    >>> turns(np.repeat([0, 1, 0, 0, 1.0], 8000), 8000)
    [(1.0, 2.0), (4.0, 5.0)]
    """
    frame = round(FRAME_SECONDS * sample_rate)
    power = np.square(signal[: len(signal) // frame * frame]).reshape(-1, frame).mean(1)
    loud = np.square(power).sum() / power.sum()  # a mean that silence, however long, does not lower
    active = np.flatnonzero(power > loud * 10 ** (ACTIVE_DB / 10))
    runs = np.split(active, np.flatnonzero(np.diff(active) - 1 > PAUSE_SECONDS / FRAME_SECONDS) + 1)
    return [(int(run[0]) * frame / sample_rate, int(run[-1] + 1) * frame / sample_rate) for run in runs]


def der(outcome: Outcome) -> float:
    """Percent of the talking time, overlaps included. References and outputs both get their turns from their level."""
    from pyannote.core import Annotation, Segment, Timeline
    from pyannote.metrics.diarization import DiarizationErrorRate

    truth, found = Annotation(), Annotation()
    for annotation, signals in ((truth, outcome.references), (found, outcome.estimates)):
        for source, signal in enumerate(signals):
            for turn in turns(signal, outcome.sample_rate):
                annotation[Segment(*turn), source] = source
    whole = Timeline([Segment(0, outcome.references.shape[-1] / outcome.sample_rate)])
    return 100 * DiarizationErrorRate(collar=2 * COLLAR_SECONDS)(truth, found, uem=whole)


def time(outcome: Outcome) -> float:
    """The real-time factor: seconds of separation for a second of audio."""
    return outcome.seconds * outcome.sample_rate / outcome.references.shape[-1]


Measure = Callable[[Outcome], Any]
# name: the function, the modules that it needs, and the extra that has them
MEASURES: dict[str, tuple[Measure, list[str], str]] = {
    "stoi": (stoi, ["pystoi"], "metrics"),
    "estoi": (partial(stoi, extended=True), ["pystoi"], "metrics"),
    "pesq": (pesq, ["pesq"], "metrics"),
    "der": (der, ["pyannote.metrics"], "metrics"),
    "wer": (wer, ["jiwer", "transformers"], "words"),
    "time": (time, [], ""),
}


def _users(function: Callable, outcome: Outcome) -> Any:
    return function(outcome.estimates.copy(), outcome.references.copy(), outcome.sample_rate)


def extras(names: Sequence[str]) -> list[str]:
    """Those that BSS Eval does not give anyway."""
    return sorted(set(names) - set(SCORES))


def load(names: Sequence[str], model: str = RECOGNISER, device: str = "cpu") -> dict[str, Measure]:
    """The functions behind these names, or a ValueError that says what is missing."""
    measures: dict[str, Measure] = {}
    for name in extras(names):
        if "." in name:
            check_call(name, find(name), "estimates", "references", "sample_rate")
            measures[name] = partial(_users, find(name))
            continue
        if name not in MEASURES:
            raise ValueError(
                f"unknown metric {name!r}: choose from {', '.join([*SCORES, *MEASURES])}, or module.function"
            )
        measures[name], modules, extra = MEASURES[name]
        try:
            for module in modules:
                import_module(module)
        except ImportError as error:
            raise ValueError(f"the metric {name} needs {module}: pip install 'torchbss[{extra}]' ({error})") from None
    if "wer" in measures:
        recogniser(model, device)
    return measures
