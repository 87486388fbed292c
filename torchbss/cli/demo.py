"""``torchbss demo``: prints and saves what :mod:`torchbss.experiments.demo` finds."""

from pathlib import Path

import numpy as np
import soundfile

from torchbss.core.devices import choose_device
from torchbss.core.rttm import rttm_text
from torchbss.data import SPEECH_RATE
from torchbss.experiments import demo
from torchbss.io.audio import drafts, write_rows
from torchbss.io.messages import say
from torchbss.plots import overview


def run(output: Path, device: str | None) -> int:
    chosen = choose_device(device)
    say(demo.DESCRIPTION)
    result = demo.run(chosen)
    say("")
    say("        direction (degrees)   SDR (dB)         SIR (dB)")
    say("talker    true   found        before   after   before   after")
    for talker, (true, found) in enumerate(zip(demo.AZIMUTHS, result.azimuths, strict=True)):
        scores = (stage[name][talker] for name in ("sdr", "sir") for stage in (result.before, result.after))
        say(f"{talker:6}{true:8.0f}{found:8.0f}      " + "{:8.1f}{:8.1f} {:8.1f}{:8.1f}".format(*scores))

    # The same files every time, under names that no other command uses: replacing them loses nothing.
    names = [f"demo_{kind}{talker}.wav" for kind in ("separated", "reference") for talker in range(len(demo.AZIMUTHS))]
    with drafts(output) as draft:
        rows = np.concatenate([result.sources, result.references])
        write_rows([draft(name) for name in names], [rows], SPEECH_RATE, rows.shape[-1])
        soundfile.write(draft("demo_mixture.wav"), result.mixture.T, SPEECH_RATE, "FLOAT", format="WAV")
        named = ((f"talker{talker}", start, end) for talker, start, end in result.segments)
        draft("demo.rttm").write_text(rttm_text(named, "demo_mixture"))
        figure = overview(
            result.mixture[0],
            result.sources,
            SPEECH_RATE,
            result.azimuths,
            demo.MIC_POSITIONS,
            true_azimuths=demo.AZIMUTHS,
            title=demo.DESCRIPTION,
            segments=result.segments,
        )
        figure.savefig(draft("demo.png"), format="png")
    say("")
    say(f"Listen to {output / 'demo_mixture.wav'}, then to {names[0]} and the others; see demo.png and demo.rttm.")
    return 0
