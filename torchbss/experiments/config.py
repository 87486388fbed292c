"""The typed settings of a sweep. Hydra checks names and types against these classes, and they check the values."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import torch
from omegaconf import MISSING

import torchbss
from torchbss.experiments.files import digest, fingerprint
from torchbss.experiments.ranges import bounds
from torchbss.experiments.scenes import Scenes
from torchbss.experiments.store import SCORES
from torchbss.experiments.trials import Trials


@dataclass
class Method:
    """A method of `torchbss.separate`, or `ica` for instantaneous trials. None leaves the method's own default."""

    name: str = MISSING
    label: str | None = None  # in tables and figures; None: the name
    n_fft: int | None = None
    n_iter: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # any other keyword of the method

    @property
    def title(self) -> str:
        return self.label or self.name

    def keywords(self) -> dict[str, Any]:
        given = {"n_fft": self.n_fft, "n_iter": self.n_iter}
        return {key: value for key, value in given.items() if value is not None} | self.options


@dataclass
class Prior:
    """What the method is told about each scene."""

    array: bool = False  # the microphones' positions
    directions: bool = False  # and the talkers' azimuths,
    resolution: float = 0  # as the centres of sectors this many degrees wide; 0: exactly

    def __post_init__(self) -> None:
        bounds("prior.resolution", self.resolution, 0)

    def keywords(self, mic_positions: np.ndarray, azimuths: np.ndarray) -> dict[str, list]:
        if self.resolution:
            azimuths = (azimuths // self.resolution + 0.5) * self.resolution
        told = {"mic_positions": mic_positions} if self.array or self.directions else {}
        told |= {"azimuths": azimuths} if self.directions else {}
        if any(np.isnan(values).any() for values in told.values()):
            raise ValueError("this prior needs a geometry.json, with mic_positions_m, beside the measured responses")
        return {key: values.tolist() for key, values in told.items()}


@dataclass
class Sweep(Scenes):
    """One job: a method on a share of the scenes. `conf/sweep.yaml` explains the fields."""

    method: Method = field(default_factory=Method)
    prior: Prior = field(default_factory=Prior)
    trials: Trials | None = None  # instantaneous mixtures in place of rooms

    # Nothing below changes a row.
    n_scenes: int = 10
    size: str = "quick"
    out: str = "runs/sweep"
    plot: list[str] = field(default_factory=lambda: ["sdr_improvement", "sir_improvement"])
    device: str = "auto"
    batch_size: int | None = None
    workers: int | None = None
    shards: int = 1
    shard: int = 0
    stop_on_failure: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in {"n_scenes": 1, "batch_size": 1, "workers": 0, "shards": 1, "shard": 0}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise ValueError(f"{name} must be at least {least}; got {value}")
        if self.shard >= self.shards:
            raise ValueError(f"shard must be below shards ({self.shards}); got {self.shard}")
        if self.size not in ("quick", "full"):
            raise ValueError(f"size must be quick or full; got {self.size!r}")
        if not self.plot or set(self.plot) - set(SCORES):
            raise ValueError(f"plot must list some of {', '.join(SCORES)}; got {self.plot}")
        if (self.method.name == "ica") != (self.trials is not None):
            raise ValueError("method=ica and instantaneous trials go together, as in experiment=scaled_ng")

    def check(self) -> None:
        """Raise for any setting that would fail every scene and can be known without simulating one."""
        if self.device != "auto":
            torch.device(self.device)
        if self.trials is not None:
            self.trials.separator(**self.method.keywords())
            return
        super().check()
        mic_positions = self.array.draw(np.random.default_rng(0), self.n_sources)
        geometry = self.prior.keywords(mic_positions, np.linspace(10, 170, self.n_sources))
        torchbss.Separator(self.sample_rate, self.n_sources, self.method.name, **self.method.keywords() | geometry)

    def separate(self, x: torch.Tensor, geometry: dict[str, list]) -> torch.Tensor:
        keywords = self.method.keywords() | geometry
        return torchbss.separate(x, self.sample_rate, self.n_sources, self.method.name, **keywords)

    def identity(self) -> dict[str, Any]:
        """All that decides a row, the audio on disk included. Its digest names the cell."""
        config = asdict(self)
        config["method"]["label"] = self.method.title
        if self.trials is not None:
            return {key: config[key] for key in ("method", "trials", "seed")}
        measured = self.room.measured if self.room.responses is not None else {"files": {}}
        audio = [fingerprint(path) for path in self.files]
        geometry = measured | {"files": list(measured["files"].values())}
        keys = ["method", *(item.name for item in fields(Scenes) if "cache" not in item.name), "prior"]
        return {key: config[key] for key in keys} | {"audio": digest([audio, geometry])}
