"""Exports a model: python launch/export.py --model=WORKDIR --format=FORMAT --output=FOLDER"""

import sys
from collections.abc import Sequence

import coins_jax.cli
import erec_jax.cli
from coins_jax.core.cli import parsing
from coins_jax.core.workflow import stages


def _export(flags: Sequence[str]) -> None:
    """The workdir tells which system it is of."""
    parser = parsing.Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model", type=parsing.path)
    model = parser.parse_known_args(flags)[0].model
    is_erec = model and stages.read_run_config(model)["system"] == "erec"
    sys.exit((erec_jax.cli if is_erec else coins_jax.cli).main(["export", *flags]))


if __name__ == "__main__":
    sys.exit(parsing.exit_status(lambda: _export(sys.argv[1:])))
