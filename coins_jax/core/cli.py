"""What both commands share: flags in, one line out for any fault of the user's."""

import argparse
import contextlib
import importlib.metadata
import importlib.resources
import io
import json
import logging
import os
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

from coins_jax.core import configs, files
from coins_jax.core.errors import UserError
from coins_jax.core.progress import log_beside_bars


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def path(text: str) -> Path:
    return Path(text).expanduser()


class Commands:
    """The parser of `SYSTEM-jax`. It starts with `train`, which is the same for both systems."""

    def __init__(self, system: str, description: str):
        self.parser = Parser(prog=f"{system}-jax", description=description)
        version = importlib.metadata.version("coins-jax")
        self.parser.add_argument("--version", action="version", version=version)
        self._commands = self.parser.add_subparsers(dest="command", required=True)
        train = self.add("train", "Run the pipeline, or continue it.")
        train.epilog = "Any setting can be changed with --config.KEY=VALUE."
        train.add_argument(
            "--config", required=True, help=f"FILE[:paper|:tiny]; {system} is the shipped one"
        )
        train.add_argument(
            "--workdir", type=path, default=f"runs/{system}", help="default: %(default)s"
        )
        train.add_argument("--redo", metavar="STAGE", help="discard this stage and the later ones")
        train.add_argument("--reuse", action="store_true", help="keep stages that older code ran")

    def add(self, name: str, summary: str) -> argparse.ArgumentParser:
        return self._commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )

    def add_using_model(self, name: str, summary: str) -> argparse.ArgumentParser:
        command = self.add(name, summary)
        command.add_argument("--model", type=path, required=True, help="a workdir")
        command.add_argument(
            "--dtype", choices=typing.get_args(configs.Dtype), help="default: the run's setting"
        )
        return command

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """The flags. For `train`, `values` is the config with its overrides, by dotted key."""
        args, rest = self.parser.parse_known_args(argv)
        if args.command == "train":
            args.values = read_config(args.config) | _overrides(rest)
        elif rest:
            self.parser.error(f"unknown argument {rest[0]}")
        return args


def read_config(spec: str) -> dict[str, Any]:
    shipped = Path(str(importlib.resources.files("coins_jax.configs") / "coins.py")).parent
    return configs.read_config(spec, shipped)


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


def destination(output: Path | None, *sources: str) -> contextlib.AbstractContextManager[TextIO]:
    """Where `--output` leads. A file is replaced only once all has been written."""
    if output is None:
        return contextlib.nullcontext(sys.stdout)
    if output.is_dir() or not output.parent.is_dir():
        raise UserError(f"--output={output} cannot be written; name a file in a folder that exists")
    if any(output.resolve() == path(source).resolve() for source in sources):
        raise UserError(f"--output={output} is the input; name another file")
    # A pipe or a device, such as /dev/stdout, must be written to, not replaced.
    if output.is_symlink() or (output.exists() and not output.is_file()):
        return output.open("w", encoding="utf-8")
    return files.replacing(output)


def exit_status(command: Callable[[], dict[str, Any] | None]) -> int:
    """Runs `command` and prints what it returns as JSON."""
    for package in ("coins_jax", "erec_jax"):
        log_beside_bars(logging.getLogger(package))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        if (result := command()) is not None:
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
