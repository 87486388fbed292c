"""Checkpoints: plain tensors, numbers and text, which `torch.load(path, weights_only=True)` opens."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchbss.core.checkpoints import FORMAT_VERSION, read
from torchbss.experiments.files import atomic
from torchbss.experiments.training_config import build


def write(path: Path, contents: dict[str, Any]) -> None:
    with atomic(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **contents}, file)


def load(path: str | Path) -> nn.Module:
    """The trained network or prior in a checkpoint."""
    contents = read(path)
    part = build(contents["part"], contents["arguments"])
    part.load_state_dict(contents["state_dict"])
    return part
