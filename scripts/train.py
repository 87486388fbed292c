"""Train through the separator. For example: python scripts/train.py corpus.path=LibriSpeech/dev-clean"""

import sys

from torchbss.experiments.app import run_app
from torchbss.experiments.training_app import train

if __name__ == "__main__":
    run_app("train", train, sys.argv)
