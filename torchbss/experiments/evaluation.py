"""From separated signals to the values of their rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbss.experiments import measures, store
from torchbss.experiments.metrics import score, usable
from torchbss.experiments.scenes import Batch


class Scorer:
    """BSS Eval, which also matches outputs to references, and the further `metrics`."""

    def __init__(self, metrics: Sequence[str], recogniser: str, device: torch.device) -> None:
        self.recogniser, self.device = recogniser, str(device)
        self.measures = measures.load(metrics, recogniser, self.device)

    def __call__(self, estimates: Tensor, batch: Batch, seconds: float = np.nan) -> list[dict[str, Any]]:
        """A row for each scene of `estimates` (scene, source, sample), which took so many `seconds` in all."""
        scores = score(estimates, batch.references, batch.mixture if batch.mixture.numel() else None)
        if not scores["valid"].all():
            parts = {"a talker": batch.references, "an output": estimates, "microphone 0": batch.mixture[:, :1]}
            raise ValueError(
                f"{next(name for name, x in parts.items() if not usable(x).all())} is silent or not finite"
            )
        count = len(estimates)
        columns = {name: scores[name].reshape(count, -1).mean(1) for name in store.SCORES if name in scores}
        columns |= {"sdr_by_source": scores["sdr"], "sir_by_source": scores["sir"], "order": scores["order"]}
        lists = {name: x.tolist() for name, x in (columns | {"rt60": batch.rt60, "azimuths": batch.azimuths}).items()}
        lists["name"] = batch.names or [None] * count
        rows = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
        for scene, row in enumerate(rows if self.measures else []):
            matched, references = (
                x.double().numpy(force=True) for x in (estimates[scene, row["order"]], batch.references[scene])
            )
            known = batch.sample_rate, batch.texts[scene] if batch.texts else None, seconds / count
            outcome = measures.Outcome(matched, references, *known, self.recogniser, self.device)
            row |= {name: _mean(name, measure, outcome) for name, measure in self.measures.items()}
        return rows


def _mean(name: str, measure: measures.Measure, outcome: measures.Outcome) -> float:
    try:
        value = float(np.mean(np.asarray(measure(outcome), float)))
    except Exception as error:
        raise ValueError(f"the metric {name} failed: {type(error).__name__}: {error}") from None
    if not np.isfinite(value):  # a mean over scenes would pass over it without a word
        raise ValueError(f"the metric {name} gave {value}")
    return value
