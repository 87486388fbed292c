"""Train through the separator. For example: python scripts/train.py corpus.path=LibriSpeech/dev-clean"""

import sys

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig

from torchbss.experiments.app import run_app
from torchbss.experiments.overrides import describe, settings
from torchbss.experiments.training import run
from torchbss.experiments.training_config import Training

ConfigStore.instance().store("train_schema", Training)


def train(config: DictConfig) -> None:
    try:
        run(settings(Training, config))
    except (ValueError, TypeError, OSError) as error:
        sys.exit(f"train: {describe(error)}")
    except KeyboardInterrupt:
        sys.exit("train: stopped; the same command resumes")


if __name__ == "__main__":
    run_app("train", train, sys.argv)
