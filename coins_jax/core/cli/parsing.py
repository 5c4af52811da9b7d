"""What both commands share: flags in, one line out for any fault of the user's."""

import argparse
import importlib.metadata
import io
import json
import logging
import os
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from etils.epath import Path

from coins_jax.core import configs
from coins_jax.core.config_files import read_config
from coins_jax.core.errors import Stopped, UserError, out_of_memory
from coins_jax.core.io import files
from coins_jax.core.progress import log_beside_bars
from coins_jax.core.workflow import hub
from coins_jax.core.workflow.outputs import destination

logger = logging.getLogger(__name__)

SOURCE = "a file, a folder, tfds:NAME, or - for standard input"
MODEL = "a workdir, an orbax export, its name on the hub, or for COINS starter"


class _Once(argparse.Action):
    """Stores a flag's value. argparse's own action would drop all but the last of several."""

    def __call__(self, _: Any, found: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if (first := vars(found).setdefault("given", {}).setdefault(self.dest, value)) != value:
            raise UserError(f"{flag} is given twice, as {first} and as {value}; give it once")
        setattr(found, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any):
        super().__init__(**options)
        self.register("action", None, _Once)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def path(text: str) -> Path:
    return files.named(text)


class Commands:
    """The parser of `SYSTEM-jax`. It starts with the commands that both systems have."""

    def __init__(self, system: str, description: str, formats: Sequence[str] = ()):
        self.system = system
        self.parser = Parser(prog=f"{system}-jax", description=description)
        version = importlib.metadata.version("coins-jax")
        self.parser.add_argument("--version", action="version", version=version)
        self._commands = self.parser.add_subparsers(dest="command", required=True)
        train = self.add("train", "Run the pipeline, or continue it.")
        train.epilog = "Any setting can be changed with --config.KEY=VALUE."
        train.add_argument(
            "--config", required=True, help=f"FILE[:PRESET[,PRESET]]; {system} is the shipped one"
        )
        train.add_argument(
            "--workdir", type=path, default=f"runs/{system}", help="default: %(default)s"
        )
        train.add_argument("--redo", metavar="STAGE", help="discard this stage and the later ones")

        sweep = self.add("sweep", "Run a table's methods with several seeds, and write the table.")
        sweep.epilog = "--config.KEY=VALUE changes a setting of every run."
        sweep.add_argument("--config", required=True, help="a table's FILE[:paper|:tiny] or name")
        sweep.add_argument(
            "--workdir", type=path, default="runs/tables", help="default: %(default)s"
        )
        sweep.add_argument("--seeds", default="0,1,2,3,4", help="default: %(default)s")
        sweep.add_argument(
            "--reseed", choices=("last", "all"), default="last", help="which training stages"
        )
        sweep.add_argument("--rows", default="", help="their numbers, as 1,3; default: all")
        sweep.add_argument("--machines", type=int, default=1, help="that divide up the runs")
        sweep.add_argument("--index", type=int, default=0, help="of this machine, from 0")
        sweep.add_argument("--table_only", action="store_true", help="tabulate what has finished")
        for command in (train, sweep):
            command.add_argument(
                "--shared", type=path, metavar="FOLDER", help="where runs share finished stages"
            )
            command.add_argument(
                "--reuse", action="store_true", help="keep stages that older code ran"
            )
            plans = command.add_argument_group("planning")
            plans.add_argument(
                "--dry_run", action="store_true", help="only report memory, padding and time"
            )
            plans.add_argument("--accelerator", default="", help="to plan for, as h100 or v5e-16")
            plans.add_argument("--devices", type=int, default=0, help="how many to plan for")

        check = self.add("selfcheck", "Test this machine's arithmetic, sharding and checkpoints.")
        check.add_argument(
            "--workdir", type=path, default="runs", help="where to write; default: %(default)s"
        )
        for command in (train, check):
            hosts = command.add_argument_group("many hosts")
            hosts.add_argument(
                "--distributed", action="store_true", help="find them in a TPU pod or Slurm job"
            )
            hosts.add_argument("--coordinator", metavar="HOST:PORT", help="of the first host")
            hosts.add_argument("--num_processes", type=int)
            hosts.add_argument("--process_id", type=int, help="from 0")

        report = self.add("report", "Write a finished run as one HTML page.")
        report.add_argument("--model", "--workdir", type=path, required=True, help="a workdir")
        report.add_argument("--output", type=path, help="default: standard output")

        self.check = self.add("check", "Tell what a file is read as, as JSON, without training.")
        self.check.add_argument("--input", required=True, help=SOURCE)
        self.check.add_argument("--test", help="a test set to set the file against")

        self.export = self.add_using_model("export", "Write a trained model for use elsewhere.")
        self.export.add_argument(
            "--format", required=True, choices=("orbax", "huggingface", "stablehlo", *formats)
        )
        self.export.add_argument("--output", type=path, required=True, help="a new folder")

    def add(self, name: str, summary: str) -> argparse.ArgumentParser:
        return self._commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )

    def add_using_model(self, name: str, summary: str) -> argparse.ArgumentParser:
        command = self.add(name, summary)
        command.add_argument("--model", type=path, required=True, help=MODEL)
        command.set_defaults(uses_model=True)
        command.add_argument(
            "--dtype", choices=typing.get_args(configs.Dtype), help="default: the run's setting"
        )
        return command

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """The flags. For `train`, `values` is the config with its overrides, by dotted key."""
        args, rest = self.parser.parse_known_args(argv)
        if args.command in ("train", "sweep") and not args.dry_run:
            for flag in (name for name in ("accelerator", "devices") if getattr(args, name)):
                raise UserError(f"--{flag} is for --dry_run only; a run uses all that JAX sees")
        if args.command == "train":
            args.values = read_config(args.config, _overrides(rest))
            if "rows" in args.values:
                raise UserError(f"--config={args.config} is a table; give it to `sweep`")
        elif args.command == "sweep":
            args.overrides = _overrides(rest)
        elif rest:
            self.parser.error(f"unknown argument {rest[0]}")
        elif args.command == "selfcheck":
            args.values = read_config(f"{self.system}:tiny")
        elif "uses_model" in args:
            args.model = hub.locate(args.model)
        return args


def _overrides(flags: Sequence[str]) -> dict[str, str]:
    """`--config.KEY=VALUE` and `--config.KEY VALUE` by key."""
    values: dict[str, str] = {}
    rest = iter(flags)
    for flag in rest:
        key, equals, value = flag.removeprefix("--config.").partition("=")
        given = value if equals else next(rest, None)
        if not flag.startswith("--config.") or given is None:
            raise UserError(f"cannot read {flag}; settings are given as --config.KEY=VALUE")
        # Scripts keep settings in a variable, and change some of them after it.
        if values.get(key, given) != given:
            logger.warning("--config.%s is given twice: %s replaces %s", key, given, values[key])
        values[key] = given
    return values


def write_report(render: Callable[[Path], str], args: argparse.Namespace) -> None:
    with destination(args.output) as file:
        file.write(render(args.model))


def exit_status(command: Callable[[], dict[str, Any] | None]) -> int:
    """Runs `command` and prints what it returns as JSON."""
    for package in ("coins_jax", "erec_jax"):
        log_beside_bars(logging.getLogger(package))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        with out_of_memory("this command", "use a smaller model, or a larger or idle device"):
            result = command()
        if result is not None:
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
    except Stopped:
        print("stopped; the same command, less any --redo, goes on from here", file=sys.stderr)
        return 143
    return 0
