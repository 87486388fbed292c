"""The demo: a meeting of synthetic talkers in a simulated room, separated with nothing but the recording and scored."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.signal import fftconvolve

import torchbss
from torchbss.arrays import read_array
from torchbss.core.turns import Turn
from torchbss.data import MAX_SECONDS, SPEECH_RATE, demo_speech
from torchbss.experiments.behaviour import Turns
from torchbss.experiments.metrics import score
from torchbss.experiments.rooms import simulate_responses

ROOM, CENTRE, RT60 = (6.0, 5.0, 2.8), np.array([2.8, 2.1, 1.3]), 0.3
MIC_POSITIONS = read_array("circle:3:4cm")
AZIMUTHS, DISTANCE = (40.0, 150.0, 270.0), 1.4
TURNS = [(0, 0.5, 5.0), (1, 3.5, 8.5), (2, 9.0, 14.0), (0, 12.5, 17.0), (1, 16.0, 19.5)]
SECONDS, LEVEL, SNR_DB = 20, 0.05, 20
DESCRIPTION = (
    f"{len(AZIMUTHS)} synthetic talkers take turns, {DISTANCE} m from {len(MIC_POSITIONS)} microphones "
    f"in a simulated room (RT60 {RT60} s, SNR {SNR_DB} dB)"
)


@dataclass(frozen=True)
class Result:
    """Everything is in the talkers' order."""

    mixture: np.ndarray  # (channel, sample)
    references: np.ndarray  # (talker, sample): each alone, as microphone 0 hears it
    sources: np.ndarray  # (talker, sample)
    segments: list[Turn]
    azimuths: np.ndarray  # (talker,): as found from the separated sources
    before: dict[str, np.ndarray]  # "sdr" and "sir" (talker,) of microphone 0, in dB
    after: dict[str, np.ndarray]


def simulate() -> tuple[np.ndarray, np.ndarray]:
    """The mixture ``(channel, sample)`` and the references ``(talker, sample)``, which are equally loud."""
    angles = np.radians(AZIMUTHS)
    places = CENTRE + DISTANCE * np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)], -1)
    responses = simulate_responses(ROOM, RT60, CENTRE + MIC_POSITIONS, places, SPEECH_RATE)
    speech = np.pad(demo_speech(len(AZIMUTHS), MAX_SECONDS), ((0, 0), (0, (SECONDS - MAX_SECONDS) * SPEECH_RATE)))
    speech = Turns(SECONDS).spoken(speech, TURNS, SPEECH_RATE)
    images = fftconvolve(responses, speech[:, None], axes=-1)[..., : speech.shape[-1]]
    images *= LEVEL / images[:, :1].std(-1, keepdims=True)
    clean = images.sum(0)
    noise = clean[0].std() * 10 ** (-SNR_DB / 20) * np.random.default_rng(0).standard_normal(clean.shape, np.float32)
    return clean + noise, images[:, 0]


def run(device: torch.device) -> Result:
    mixture, references = simulate()
    found = torchbss.solve(mixture, SPEECH_RATE, "auto", mic_positions=MIC_POSITIONS, device=device)
    scores = {name: values.numpy() for name, values in score(found.sources, references, mixture).items()}
    order, after = scores["order"].tolist(), {name: scores[name] for name in ("sdr", "sir")}
    before = {name: scores[name] - scores[f"{name}_improvement"] for name in after}
    segments = [turn._replace(talker=order.index(turn.talker)) for turn in found.segments]
    return Result(mixture, references, found.sources[order], segments, found.azimuths[order], before, after)
