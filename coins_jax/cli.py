"""The `coins-jax` command: flags in, one line out for any fault of the user's."""

import argparse
import importlib.resources
import io
import json
import logging
import os
import sys
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from coins_jax import __version__
from coins_jax.core import configs
from coins_jax.core.errors import UserError
from coins_jax.core.progress import log_beside_bars
from coins_jax.data.records import Task
from coins_jax.scoring import score_files


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="coins-jax", description="Story completion with inference rules.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = command("train", "Run the pipeline, or continue it.")
    train.epilog = "Any setting can be changed with --config.KEY=VALUE."
    train.add_argument(
        "--config", required=True, help="FILE[:paper|:tiny]; coins is the shipped one"
    )
    train.add_argument("--workdir", type=_path, default="runs/coins", help="default: %(default)s")
    train.add_argument("--redo", metavar="STAGE", help="discard this stage and the later ones")
    train.add_argument("--reuse", action="store_true", help="keep stages that older code ran")

    complete = command("complete", "Write the missing sentences of stories, as JSON lines.")
    complete.add_argument(
        "--input", required=True, help="a file, a folder, or - for standard input"
    )
    complete.add_argument("--output", type=_path, help="default: standard output")
    evaluate = command("evaluate", "Score a trained model, as JSON.")
    evaluate.add_argument("--input", help="whole stories; default: the run's test stories")
    for uses_model in (complete, evaluate):
        uses_model.add_argument("--model", type=_path, required=True, help="a workdir")
        uses_model.add_argument("--batch_size", type=int, default=0, help="stories decoded at once")
        uses_model.add_argument(
            "--dtype", choices=typing.get_args(configs.Dtype), help="default: the run's setting"
        )

    score = command("score", "Score any system's outputs against references, as JSON.")
    score.add_argument("--task", required=True, choices=typing.get_args(Task))
    score.add_argument("--hypotheses", required=True, help="a line each, or complete's output")
    score.add_argument("--references", required=True, help="a line each, or a file of stories")
    return parser


def _overrides(flags: Sequence[str]) -> dict[str, str]:
    """`--config.KEY=VALUE` and `--config.KEY VALUE` by key."""
    values, rest = {}, iter(flags)
    for flag in rest:
        key, equals, value = flag.removeprefix("--config.").partition("=")
        given = value if equals else next(rest, None)
        if not flag.startswith("--config.") or given is None:
            raise UserError(f"cannot read {flag}; settings are given as --config.KEY=VALUE")
        values[key] = given
    return values


def _dispatch(argv: Sequence[str] | None) -> dict[str, Any] | None:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if rest and args.command != "train":
        parser.error(f"unknown argument {rest[0]}")
    if args.command == "score":
        return score_files(args.task, args.hypotheses, args.references)

    # Imported late, so that help and `score` start without JAX.
    from coins_jax import commands
    from coins_jax.core import runtime

    runtime.configure()
    if args.command == "train":
        shipped = Path(str(importlib.resources.files("coins_jax.configs") / "coins.py")).parent
        values = configs.read_config(args.config, shipped) | _overrides(rest)
        commands.train(values, args.workdir, redo=args.redo, reuse=args.reuse)
        return None
    options = {"dtype": args.dtype, "batch_size": args.batch_size}
    if args.command == "evaluate":
        return commands.evaluate(args.model, args.input, **options)
    commands.complete(args.model, args.input, args.output, **options)
    return None


def main(argv: Sequence[str] | None = None) -> int:
    log_beside_bars(logging.getLogger("coins_jax"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        if (result := _dispatch(argv)) is not None:
            print(json.dumps(result, indent=2))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has left; keep Python from failing again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted; `train` goes on from its last checkpoint", file=sys.stderr)
        return 130
    return 0
