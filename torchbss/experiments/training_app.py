"""`torchbss train`: the Hydra application over `conf/train*.yaml`."""

import sys

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from torchbss.experiments.app import run_app
from torchbss.experiments.overrides import describe, settings
from torchbss.experiments.training import Trainer, run
from torchbss.experiments.training_causal import CausalTrainer
from torchbss.experiments.training_config import Training
from torchbss.experiments.training_refiner import RefinerTrainer, RefinerTraining

TRAINERS: dict[str, type[Trainer]] = {"refiner": RefinerTrainer, "causal_refiner": CausalTrainer}

ConfigStore.instance().store("train_schema", Training)
ConfigStore.instance().store("train_model_schema", RefinerTraining)


def train(config: DictConfig) -> None:
    try:
        chosen = settings(OmegaConf.get_type(config) or Training, config)
        run(chosen, TRAINERS.get(chosen.part, Trainer))
    except (ValueError, TypeError, OSError) as error:
        sys.exit(f"train: {describe(error)}")
    except KeyboardInterrupt:
        sys.exit("train: stopped; the same command resumes")


def main(argv: list[str]) -> int:
    run_app("train_model", train, ["torchbss train", *argv])
    return 0
