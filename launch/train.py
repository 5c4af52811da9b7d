"""Trains a system: python launch/train.py --config=configs/coins.py [--config.KEY=VALUE ...]"""

import sys
import typing
from collections.abc import Sequence

import coins_jax.cli
import erec_jax.cli
from coins_jax.core import config_files
from coins_jax.core.cli import parsing
from erec_jax.data.records import Task


def _train(flags: Sequence[str]) -> None:
    """The config's task, or else its other keys, tell which system it is for."""
    parser = parsing.Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", default="coins")
    values = config_files.read_config(parser.parse_known_args(flags)[0].config)
    erec_only = config_files.read_config("erec").keys() - config_files.read_config("coins").keys()
    is_erec = values.get("task") in typing.get_args(Task) or values.keys() & erec_only
    system = erec_jax.cli if is_erec else coins_jax.cli
    sys.exit(system.main(["train", *flags]))


if __name__ == "__main__":
    sys.exit(parsing.exit_status(lambda: _train(sys.argv[1:])))
