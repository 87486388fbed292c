"""The method of a sweep: one of `torchbss.separate`, or a user's function or module."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from inspect import isclass, signature
from pathlib import Path
from typing import Any

import torch
from hydra.utils import instantiate
from torch import Tensor, nn

import torchbss
from torchbss.experiments.user_code import check_call, find, search_here

# (mixture, sample_rate, n_sources, **what the method is told) -> (item, source, sample)
Separate = Callable[..., Any]


@dataclass
class Method:
    """What separates a sweep's scenes. None leaves the method's own default."""

    name: str = "auto"  # a method of `torchbss.separate`, `module.function`, or `ica` for instantaneous trials
    label: str | None = None  # in tables and figures; None: the name
    n_fft: int | None = None
    n_iter: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # any other keyword; one with a `_target_` is built first
    _target_: str | None = None  # in place of the name: builds a module from the options
    checkpoint: str | None = None  # that module's `state_dict`; a function is given the path
    oracle: bool = False  # also give it `references`

    @property
    def title(self) -> str:
        return self.label or self._target_ or self.name

    @property
    def is_built_in(self) -> bool:
        return self._target_ is None and "." not in self.name

    def keywords(self) -> dict[str, Any]:
        given = {"n_fft": self.n_fft, "n_iter": self.n_iter}
        return {key: value for key, value in given.items() if value is not None} | self.options

    @property
    def code(self) -> list[str]:
        """The dotted names of all that it runs."""
        names = [self._target_ or self.name, *(text for key, text in _texts(self.options) if key == "_target_")]
        return [name for name in names if "." in name]

    @property
    def files(self) -> list[Path]:
        """The checkpoint, which may be a folder, and any file that an option names."""
        named = [Path(os.path.expanduser(text)) for _, text in _texts(self.options)]
        saved = [path := Path(self.checkpoint).expanduser(), *sorted(path.rglob("*"))] if self.checkpoint else []
        return [path for path in (*saved, *named) if os.path.isfile(path)]

    def load(self, device: torch.device, sample_rate: int, n_sources: int, told: dict[str, Any]) -> Separate:
        """The method, ready to run, or a ValueError if it would refuse a scene like this one."""
        search_here()
        with torch.random.fork_rng(devices=[]):  # every job builds the same untrained weights
            torch.default_generator.manual_seed(0)
            keywords = {key: _built(value, device) for key, value in self.keywords().items()}
            if self._target_ is not None:
                return self._module(
                    instantiate({"_target_": self._target_, "_partial_": True})(**keywords), device, told
                )
            if "." in self.name and isclass(kind := find(self.name)):
                return self._module(kind(**keywords), device, told)
        if self.checkpoint is not None:
            keywords["checkpoint"] = os.path.expanduser(self.checkpoint)
        if "." in self.name:
            check_call(self.name, find(self.name), "mixture", "sample_rate", "n_sources", **keywords | told)
            return partial(find(self.name), **keywords)
        torchbss.Separator(sample_rate, n_sources, self.name, **keywords | told)
        return partial(torchbss.separate, method=self.name, **keywords)

    def _module(self, module: Any, device: torch.device, told: dict[str, Any]) -> Separate:
        if self.checkpoint is not None:
            module.load_state_dict(_weights(Path(self.checkpoint).expanduser()))
        forward = getattr(_ready(module, device), "forward", module)
        wanted = {"sample_rate", "n_sources"} & signature(forward).parameters.keys()
        check_call(self.title, forward, "mixture", **dict.fromkeys(wanted) | told)
        return partial(_call_module, module, wanted)


def _call_module(module: Any, wanted: set[str], x: Tensor, sample_rate: int, n_sources: int, **told: Any) -> Any:
    known = {"sample_rate": sample_rate, "n_sources": n_sources}
    return module(x, **{name: known[name] for name in wanted}, **told)


def _weights(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
            return saved.get("state_dict", saved)
        except Exception:  # what torch raises depends on the bytes and on its version
            raise ValueError(f"{path} is damaged, or holds more than tensors: save the module's state_dict") from None


def _built(value: Any, device: torch.device) -> Any:
    is_target = isinstance(value, dict) and "_target_" in value
    return _ready(instantiate(value, _convert_="all"), device) if is_target else value


def _ready(value: Any, device: torch.device) -> Any:
    return value.to(device).eval() if isinstance(value, nn.Module) else value


def _texts(value: Any, key: Any = None) -> Iterator[tuple[Any, str]]:
    """Every string in nested options, with its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, name)
