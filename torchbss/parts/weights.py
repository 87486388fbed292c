"""Files of a trained network: safetensors whose metadata has the format's version, the part and its arguments."""

import copy
import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from torchbss.core import checkpoints

FORMAT_VERSION = 1
SHIPPED = Path(__file__).resolve().parent.parent / "data"


def serialised(network: nn.Module, part: str) -> bytes:
    """``network.arguments`` are the keywords that build it."""
    state = {name: value.contiguous() for name, value in network.state_dict().items()}
    about = {"format_version": FORMAT_VERSION, "part": part, "arguments": network.arguments}
    return safetensors.torch.save(state, {"torchbss": json.dumps(about)})


def _read(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})["torchbss"])
            state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise ValueError(f"{path} is damaged, or is not a torchbss model") from None
    if about["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {about['format_version']}, which needs a later torchbss")
    return about | {"state_dict": state}


def load(path: str | Path, kind: type[nn.Module], part: str) -> Any:
    """The network in a ``.safetensors`` file or a training checkpoint."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f"there is no model file {path}")
    contents = _read(path) if path.suffix == ".safetensors" else checkpoints.read(path)
    if contents["part"] != part:
        raise ValueError(f"{path} holds a {contents['part']}, and not a {part}")
    with torch.random.fork_rng(devices=[]):
        network = kind(**contents["arguments"])
    network.load_state_dict(contents["state_dict"])
    return network


def frozen(path: str | Path, kind: type[nn.Module], part: str) -> Any:
    """The same, with its weights as buffers that no optimiser and no ``state_dict`` sees."""
    path = Path(path).expanduser()
    with torch.inference_mode(False):  # the copy that is kept must also serve calls that record a graph
        return copy.deepcopy(_frozen(path.absolute(), path.is_file() and path.stat().st_mtime_ns, kind, part))  # type: ignore[arg-type]


@lru_cache(4)
def _frozen(path: Path, version: int, kind: type[nn.Module], part: str) -> nn.Module:
    network = load(path, kind, part)
    for module in network.modules():
        for name, value in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, value.detach(), persistent=False)
    return network


def suited_to(network: nn.Module, like: Tensor) -> Callable:
    """The network as a function that computes in the precision and on the device of ``like``, whatever its own."""
    tensors = dict(network.named_parameters()) | dict(network.named_buffers())
    moved = {name: other for name, value in tensors.items() if (other := value.to(like)) is not value}
    return (lambda *inputs: torch.func.functional_call(network, moved, inputs)) if moved else network
