"""Reads training checkpoints: plain tensors, numbers and text, which `torch.load(path, weights_only=True)` opens."""

from pathlib import Path
from typing import Any

import torch

FORMAT_VERSION = 1


def read(path: str | Path) -> dict[str, Any]:
    with Path(path).expanduser().open("rb") as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # what torch raises for stray bytes depends on the bytes and on its version
            contents = None
    if not isinstance(contents, dict) or "format_version" not in contents:
        raise ValueError(f"{path} is damaged, or is not a torchbss checkpoint")
    if contents["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {contents['format_version']}, which needs a later torchbss")
    return contents
