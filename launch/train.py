"""Trains a system: python launch/train.py --config=configs/coins.py [--config.KEY=VALUE ...]"""

import sys
import typing
from collections.abc import Sequence

import coins_jax.cli
import erec_jax.cli
from coins_jax.core import cli
from erec_jax.data.records import Task


def _train(flags: Sequence[str]) -> None:
    """The task in the config file tells which system it is for."""
    parser = cli.Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", default="coins")
    task = cli.read_config(parser.parse_known_args(flags)[0].config).get("task")
    system = erec_jax.cli if task in typing.get_args(Task) else coins_jax.cli
    sys.exit(system.main(["train", *flags]))


if __name__ == "__main__":
    sys.exit(cli.exit_status(lambda: _train(sys.argv[1:])))
