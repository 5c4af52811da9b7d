"""Trains a system: python launch/train.py --config=configs/coins.py [--config.KEY=VALUE ...]"""

import sys

from coins_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
