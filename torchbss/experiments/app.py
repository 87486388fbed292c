"""`torchbss sweep`: the Hydra application over `conf/`."""

import itertools
import sys
from pathlib import Path
from typing import Any, cast

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from torchbss.experiments import store
from torchbss.experiments.config import Sweep
from torchbss.experiments.run import describe, run_job

_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout


def _required(key: str) -> None:
    """Stands for `???`, which cannot replace a default in the schema."""
    raise ValueError(f"give a value: {key}=...")


def _n_devices() -> int:
    """The GPUs, or else the cores that this job's affinity and quota allow."""
    from joblib import cpu_count  # only the joblib launcher asks

    return torch.cuda.device_count() if torch.cuda.is_available() else cpu_count()


ConfigStore.instance().store("sweep_schema", Sweep)
OmegaConf.register_new_resolver("required", _required)
OmegaConf.register_new_resolver("by_size", lambda quick, full, _root_: full if _root_.size == "full" else quick)
OmegaConf.register_new_resolver("n_devices", _n_devices)


def _job(config: DictConfig) -> None:
    run_job(cast(Sweep, OmegaConf.to_object(config)))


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
    return [cast(Sweep, OmegaConf.to_object(job)) for job in jobs]


class Supervisor(Callback):
    """Checks every cell before the first job, and reports after the last. Hydra lets only SystemExit out of these."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        try:
            cells = _cells(config)
            for cell in cells:
                cell.check()
            if len({cell.out for cell in cells}) != 1:
                raise ValueError("all jobs of a sweep need the same `out` folder")
            self.run = Path(cells[0].out).expanduser()
            store.read_cells(self.run)
            self.asked = {store.add_cell(self.run, c.identity(), c.n_scenes, c.plot): c.n_scenes for c in cells}
            (self.run / "stop").unlink(missing_ok=True)
        except Exception as error:
            causes = [error, error.__cause__] if isinstance(error.__cause__, Exception) else [error]
            sys.exit(": ".join(str(cause).split("\n    full_key")[0].replace("\n", " ") for cause in causes))

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        from torchbss.experiments.report import publish  # here, so that jobs need not load pandas and matplotlib

        try:
            n_failed = publish(self.run, self.asked)
        except Exception as error:
            sys.exit(describe(error))
        if n_failed:
            sys.exit(f"{n_failed} of {sum(self.asked.values())} scenes failed; the same command tries them again")


def main(argv: list[str]) -> int:
    """Run the sweep that these Hydra arguments describe, and return the exit status."""
    outer, sys.argv = sys.argv, ["torchbss sweep", *argv]
    try:
        hydra.main(str(CONF), "sweep", version_base="1.3")(_job)()
    except SystemExit as stop:
        if not isinstance(stop.code, str):
            return stop.code or 0
        print(f"torchbss sweep: {stop.code}", file=sys.stderr)
        return 1
    finally:
        sys.argv = outer
    return 0
