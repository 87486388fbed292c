"""`torchbss sweep`: the Hydra application over `conf/`."""

__lazy_modules__ = ["torchbss.experiments.report"]  # jobs need not load Matplotlib

import itertools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, cast

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from torchbss.experiments import store
from torchbss.experiments.config import Sweep
from torchbss.experiments.overrides import describe, quoted, settings
from torchbss.experiments.report import Results, publish
from torchbss.experiments.run import run_job

_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
WANTS_TRACEBACK = os.environ.get("HYDRA_FULL_ERROR") == "1"


def _required(key: str) -> None:
    """Stands for `???`, which cannot replace a default in the schema."""
    raise ValueError(f"give a value: {key}=...")


def _n_devices() -> int:
    """The GPUs, or else the cores that this job's affinity and quota allow."""
    from joblib import cpu_count  # only the joblib launcher asks

    return torch.cuda.device_count() if torch.cuda.is_available() else cpu_count()


ConfigStore.instance().store("sweep_schema", Sweep)
OmegaConf.register_new_resolver("required", _required)
OmegaConf.register_new_resolver("expanded", os.path.expanduser)
OmegaConf.register_new_resolver("by_size", lambda quick, full, _root_: full if _root_.size == "full" else quick)
OmegaConf.register_new_resolver("n_devices", _n_devices)


def _job(config: DictConfig) -> None:
    run_job(settings(Sweep, config))


def _cells(config: DictConfig) -> list[Sweep]:
    """The settings of every cell that the sweeper is about to launch, each with one of its shards."""
    arguments = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    arguments += cast(list, OmegaConf.to_container(config.hydra.overrides.task))
    axes = {}
    for override in OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(arguments):
        key = override.get_key_element()
        swept = override.is_sweep_override()
        axes[key] = (
            [f"{key}={value}" for value in override.sweep_string_iterator()] if swept else [f"{override.input_line}"]
        )
    axes["shard"] = axes.get("shard", [])[-1:] or ["shard=0"]
    jobs = (hydra.compose("sweep", [*config.hydra.overrides.hydra, *job]) for job in itertools.product(*axes.values()))
    return [settings(Sweep, job) for job in jobs]


def _leave(error: Exception) -> NoReturn:
    if WANTS_TRACEBACK:
        traceback.print_exception(error)
    sys.exit(describe(error))


def run_app(config: str, job: Callable[[DictConfig], None], argv: list[str]) -> None:
    """Run a Hydra application over `conf/`. Any error becomes a SystemExit with one line."""
    outer, sys.argv = sys.argv, [argv[0], *map(quoted, argv[1:])]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, and do not print
    try:
        hydra.main(str(CONF), config, version_base="1.3")(job)()
    except Exception as error:
        _leave(error)
    finally:
        sys.argv = outer
        if not WANTS_TRACEBACK:
            del os.environ["HYDRA_FULL_ERROR"]


class Supervisor(Callback):
    """Checks every cell before the first job, and reports after the last. Hydra lets only SystemExit out of these."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        try:
            cells = _cells(config)
            for cell in cells:
                cell.check()
            if len({cell.run for cell in cells}) != 1:
                raise ValueError("all jobs of a sweep need the same `out` folder")
            self.run = cells[0].run
            store.read_cells(self.run)
            self.asked = {cell.register(cell.identity()): cell.count for cell in cells}
            (self.run / "stop").unlink(missing_ok=True)
        except Exception as error:
            _leave(error)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        try:
            cells = {name: cell for name, cell in store.read_cells(self.run).items() if name in self.asked}
            summary = publish(Results(self.run, cells, self.asked))
        except Exception as error:
            _leave(error)
        if n_failed := summary.failed.sum():
            sys.exit(f"{n_failed} of {sum(self.asked.values())} scenes failed; the same command tries them again")
        if n_missing := summary.missing.sum():
            sys.exit(f"{n_missing} scenes have no row, as a job ended early or a file changed; run the sweep again")


def main(argv: list[str]) -> int:
    """Run the sweep that these Hydra arguments describe, and return the exit status."""
    try:
        run_app("sweep", _job, ["torchbss sweep", *argv])
    except SystemExit as stop:
        if not isinstance(stop.code, str):
            return stop.code or 0
        print(f"torchbss sweep: {stop.code}", file=sys.stderr)
        return 1
    return 0
