"""The typed settings of a sweep. Hydra checks names and types against these classes, and they check the values."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchbss.core.options import one_of
from torchbss.experiments import measures, store
from torchbss.experiments.datasets import Dataset, stacked
from torchbss.experiments.files import checksums, digest
from torchbss.experiments.methods import Method, Separate
from torchbss.experiments.ranges import bounds
from torchbss.experiments.scenes import Batch, Scenes, Supply, changes
from torchbss.experiments.supply import DeviceSupply
from torchbss.experiments.trials import Trials
from torchbss.experiments.user_code import code_digest
from torchbss.geometry import NeedsOneArray

N_SCENES = 10
SCENE_SETTINGS = [item.name for item in fields(Scenes) if not item.name.startswith("cache")]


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
            raise ValueError("this prior needs the geometry.json of measured responses, or a dataset's NAME.json")
        return {key: values.tolist() for key, values in told.items()}


@dataclass
class Sweep(Scenes):
    """One job: a method on a share of the scenes. `conf/sweep.yaml` explains the fields."""

    method: Method = field(default_factory=Method)
    prior: Prior = field(default_factory=Prior)
    trials: Trials | None = None  # instantaneous mixtures in place of rooms
    dataset: Dataset = field(default_factory=Dataset)  # or existing mixtures
    metrics: list[str] = field(default_factory=lambda: ["sdr", "sdr_improvement", "sir", "sar"])
    recogniser: str = measures.RECOGNISER

    # Nothing below changes a row.
    n_scenes: int | None = None
    size: str = "quick"
    out: str = "runs/sweep"
    plot: list[str] = field(default_factory=lambda: ["sdr_improvement", "sir_improvement"])
    device: str = "auto"
    supply: str = "auto"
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
        one_of("supply", self.supply, ("auto", "host", "device"))
        if self.size not in ("quick", "full"):
            raise ValueError(f"size must be quick or full; got {self.size!r}")
        if not self.plot or set(self.plot) - {*store.SCORES, *self.metrics}:
            raise ValueError(f"plot must list some of {', '.join(store.SCORES)} and `metrics`; got {self.plot}")
        if (self.method.name == "ica") != (self.trials is not None):
            raise ValueError("method=ica and instantaneous trials go together, as in experiment=scaled_ng")

    @classmethod
    def from_identity(cls, identity: dict[str, Any], **changed: Any) -> Self:
        """The sweep that made a cell."""
        blank: dict[str, Any] = {name: value for name, value in vars(cls()).items() if name in identity}
        given = {name: identity[name] for name in blank}
        given |= {name: replace(part, **given[name]) for name, part in blank.items() if isinstance(given[name], dict)}
        return cls(**given | changed)

    @property
    def run(self) -> Path:
        return Path(self.out).expanduser()

    @property
    def count(self) -> int:
        """Of the scenes."""
        if self.dataset.path is None:
            return self.n_scenes or N_SCENES
        return len(self.dataset.entries[: self.n_scenes])

    def check_scenes(self) -> None:
        if self.dataset.path is None:
            if changed := changes(self.dataset):
                raise ValueError(f"dataset.{changed[0]} has no effect without dataset.path")
            super().check()
        elif changed := [name for name in changes(self) if name in SCENE_SETTINGS]:
            raise ValueError(f"{changed[0]} is a setting of simulated scenes, and has no effect with dataset.path")
        elif self.dataset.entries[0].mixture is None:
            raise ValueError(f"{self.dataset.path} has references, but no mixtures")

    def check(self) -> None:
        """Raise for any setting that would fail every scene and can be known without simulating one."""
        if self.device != "auto":  # only its name: the job may run on another machine
            torch.device(self.device)
        if self.trials is not None:
            if self.dataset.path is not None or measures.extras(self.metrics):
                raise ValueError("instantaneous trials take no dataset, and have no metric but ici")
            self.trials.separator(**self.method.keywords())
            return
        self.check_scenes()
        self.load_method(torch.device("cpu"))
        measures.load(self.metrics, self.recogniser)

    def load_method(self, device: torch.device) -> Separate:
        if self.dataset.path is None:
            rate, azimuths = self.sample_rate, np.linspace(10, 170, self.n_sources)
            mic_positions = self.array.draw(np.random.default_rng(0), self.n_sources)
        else:
            first = self.dataset[0]
            rate, azimuths, mic_positions = first.sample_rate, first.azimuths, first.mic_positions
        oracle: dict[str, Any] = {"references": None} if self.method.oracle else {}
        return self.method.load(device, rate, len(azimuths), self.prior.keywords(mic_positions, azimuths) | oracle)

    def supply_for(self, device: torch.device) -> Supply:
        is_wanted = self.supply == "device" or (self.supply == "auto" and device.type != "cpu")
        has_rooms = self.trials is None and self.dataset.path is None
        return DeviceSupply(self, device) if is_wanted and has_rooms else Supply(self)

    def inputs(self, index: int, supply: Supply | None = None) -> Any:
        """The part of a scene that is made on the host."""
        if self.trials is not None:
            return self.trials.draw(self.seed, index)
        return self.draw(index, supply or Supply(self)) if self.dataset.path is None else self.dataset[index]

    def batches(self, inputs: list[Any], device: torch.device, supply: Supply | None = None) -> Iterator[Batch]:
        """These scenes in order. Those of a dataset are never padded, so only equal neighbours share a batch."""
        if self.dataset.path is None:
            yield self.mix((supply or Supply(self)).filled(inputs), device)
        else:
            yield from (stacked(list(group), device) for _, group in itertools.groupby(inputs, lambda x: x.sizes))

    def separate(self, method: Separate, batch: Batch) -> Tensor:
        """The estimates, shaped like the references."""
        told = list(map(self.prior.keywords, batch.mic_positions, batch.azimuths))
        if self.method.is_built_in and told.count(told[0]) < len(told):
            columns = {key: [own[key] for own in told] for key in told[0]}
            each = {key: own[0] if own.count(own[0]) == len(own) else own for key, own in columns.items()}
            with suppress(NeedsOneArray):
                return self._separated(method, batch, slice(None), each)
        estimates, start = [], 0
        # Any other method takes one geometry, so neighbours share a call only if they are told the same.
        for geometry, group in itertools.groupby(told):
            estimates.append(self._separated(method, batch, slice(start, start := start + len(list(group))), geometry))
        return torch.cat(estimates)

    def _separated(self, method: Separate, batch: Batch, scenes: slice, geometry: dict[str, list]) -> Tensor:
        x, references = batch.mixture[scenes].clone(), batch.references[scenes]  # a method may write to its input
        oracle = {"references": references.clone()} if self.method.oracle else {}
        y = method(x, batch.sample_rate, references.shape[1], **geometry, **oracle)
        if not isinstance(y, Tensor | np.ndarray) or y.shape != references.shape:
            found = f"shape {tuple(y.shape)}" if hasattr(y, "shape") else f"a {type(y).__name__}"
            wanted = f"(item, source, sample), here {tuple(references.shape)}"
            raise ValueError(f"{self.method.title} returned {found}, and not {wanted}")
        return (y if isinstance(y, Tensor) else torch.from_numpy(y.copy())).to(references)

    def identity(self) -> dict[str, Any]:
        """All that decides a row, the code and the audio on disk included. Its digest names the cell."""
        config, metrics = asdict(self), measures.extras(self.metrics)
        config["method"]["label"] = self.method.title
        code = code_digest([*self.method.code, *(name for name in metrics if "." in name)])
        identity = {"method": config["method"], "code": digest([code, self._checksums(self.method.files)])}
        if self.trials is not None:
            return identity | {key: config[key] for key in ("trials", "seed")}
        if self.dataset.path is None:
            measured = self.room.measured if self.room.responses is not None else {"files": {}}
            keys, files, facts = SCENE_SETTINGS, self.files, measured | {"files": list(measured["files"].values())}
        else:
            listed = [(entry.name, len(entry.sources), entry.texts) for entry in self.dataset.entries]
            keys, files, facts = ["dataset"], self.dataset.files, {"entries": listed}
        identity |= {key: config[key] for key in [*keys, "prior", *["recogniser"] * ("wer" in metrics)]}
        # A file's folders say who its talker is.
        audio = digest([[path.parts[-3:] for path in files], self._checksums(files), facts])
        return identity | {"metrics": metrics, "audio": audio}

    def _checksums(self, files: list[Path]) -> list[str]:
        return checksums(files, self.run / "checksums.json")

    def register(self, identity: dict[str, Any]) -> str:
        """Add the cell to its run, and return its name."""
        return store.add_cell(self.run, identity, self.count, self.plot, self.metrics)
