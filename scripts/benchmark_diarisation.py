"""Counting, diarisation error and SDR on simulated meetings of a minute.

python scripts/benchmark_diarisation.py SPEECH NOISE
"""

import sys

import numpy as np
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate

import torchbss
from torchbss.experiments.behaviour import Turns
from torchbss.experiments.corpus import Corpus
from torchbss.experiments.layouts import Array, Room
from torchbss.experiments.metrics import score
from torchbss.experiments.noise import Noise
from torchbss.experiments.scenes import Scenes

SECONDS, TAKES = 60, 3
MEETINGS = [(3, 2), (3, 4), (6, 4)]  # talkers, microphones


def annotation(turns: list) -> Annotation:
    table = Annotation()
    for number, (talker, start, end) in enumerate(turns):
        table[Segment(start, end), number] = talker
    return table


def main(speech: str, noise: str) -> None:
    print("| Talkers, microphones | Counted right | Diarisation error | Microphone | Told nothing | Given the turns |")
    print("|---|---|---|---|---|---|")
    for talkers, microphones in MEETINGS:
        room = Room(rt60=(0.3, 0.5), sector=(20, 160) if microphones == 2 else (0, 360))
        places = {"room": room, "array": Array("circle", microphones, 0.06), "cache": "runs/responses"}
        sounds = {"corpus": Corpus(speech), "noise": Noise(noise), "turns": Turns((2, 7), (-2, 1))}
        scenes, rows = Scenes(talkers, SECONDS, snr=(12, 22), **places, **sounds), []
        for batch in (scenes.batch([take]) for take in range(TAKES)):
            x, references, turns = batch.mixture[0], batch.references[0], batch.turns[0]
            found = torchbss.solve(x, batch.sample_rate, "auto")
            whole = Timeline([Segment(0, SECONDS)])
            error = DiarizationErrorRate(collar=0.5)(annotation(turns), annotation(found.segments), uem=whole)
            heard = x[:1].expand(talkers, -1)  # stands in for anyone who was missed
            outputs = heard, np.vstack([found.sources, heard[len(found.sources) :]])
            outputs += (torchbss.separate(x, batch.sample_rate, activity=turns),)
            rows.append([len(found.sources) == talkers, error, *(score(y, references)["sdr"].mean() for y in outputs)])
        right, error, *decibels = np.mean(rows, 0)
        cells = [f"{talkers}, {microphones}", f"{right * TAKES:.0f} of {TAKES}", f"{error:.1%}"]
        print("|", " | ".join(cells + [f"{value:.1f}" for value in decibels]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
