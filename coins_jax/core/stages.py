"""A pipeline as a list of stages in a workdir: finished ones are skipped, others continued."""

import contextlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from coins_jax.core.errors import UserError
from coins_jax.core.files import read_json, write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
CONFIG, RESULTS, PREDICTIONS = "config.json", "results.json", "predictions.jsonl"
TOKENIZER, HISTORY, TEST = "tokenizer.json", "history.json", "test.jsonl"
RECORD = "stage.json"


class Stage(NamedTuple):
    name: str
    # Fills the stage's folder, going on from whatever it finds there, and returns a summary.
    run: Callable[[Path], Mapping[str, Any]]
    # Rough cost, in tokens run forward through the model and in seconds of other work.
    tokens: float = 0
    seconds: float = 0


def read_run_config(workdir: Path, system: str) -> dict[str, Any]:
    config = read_json(workdir / CONFIG) if (workdir / CONFIG).is_file() else {}
    if "format_version" not in config:
        raise UserError(f"{workdir} holds no run; name a workdir that `train` wrote")
    if config["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{workdir} has format version {config['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}; upgrade coins-jax"
        )
    # COINS's workdirs need not name their system.
    if (found := config.get("system", "coins")) != system:
        raise UserError(f"{workdir} holds a run of {found}-jax; use that, or name another workdir")
    return config


def read_record(workdir: Path, stage: str) -> dict[str, Any]:
    """What is known of a stage; nothing if it has not begun."""
    return read_json(path) if (path := workdir / stage / RECORD).exists() else {}


def is_finished(workdir: Path, stage: str) -> bool:
    return "summary" in read_record(workdir, stage)


def require_finished(workdir: Path, stage: str) -> None:
    if not is_finished(workdir, stage):
        raise UserError(f"{workdir}: stage {stage} has not finished; run `train` again")


@contextlib.contextmanager
def claim(workdir: Path, config: Mapping[str, Any], outputs: Sequence[str]) -> Iterator[None]:
    """Holds `workdir` for the run with `config["identity"]`, if it is new or this run's own."""
    if not (workdir / CONFIG).exists():
        for name in (RESULTS, PREDICTIONS, *outputs):
            if (workdir / name).exists():
                raise UserError(f"{workdir} holds {name} but no run; choose another --workdir")
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(workdir / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(f"{workdir} is in use by a run; wait, or use another --workdir") from error
    with lock:
        if (workdir / CONFIG).exists():
            stored = read_run_config(workdir, config["system"])
            _require_same(workdir, stored["identity"], config["identity"])
        else:
            write_json(workdir / CONFIG, {"format_version": FORMAT_VERSION, **config})
        yield


def _require_same(workdir: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    changes = [
        f"{key} was {old.get(key, 'unset')}, now {new.get(key, 'unset')}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]
    if changes:
        raise UserError(
            f"{workdir} holds another run ({'; '.join(changes)}); "
            "choose another --workdir, or go back to those settings"
        )


def plan(
    workdir: Path, stages: Sequence[Stage], code: str, *, redo: str | None, reuse: bool
) -> list[Stage]:
    """The stages still to run, after clearing `redo` and those that follow it.

    Output of other code than `code` is kept only if `reuse` or `redo` says that it may be.
    """
    names = [stage.name for stage in stages]
    records = {name: record for name in names if (record := read_record(workdir, name))}
    stale = [name for name, record in records.items() if record["accepted_by"] != code]
    if stale and not (redo or reuse):
        raise UserError(
            f"the code has changed since stage {stale[0]} ran in {workdir}; add --redo={stale[0]} "
            "(or a later stage) to run again from there, or --reuse to keep what is there"
        )
    for name in stale:
        write_json(workdir / name / RECORD, records[name] | {"accepted_by": code})
    if redo:
        for name in (RESULTS, PREDICTIONS):
            (workdir / name).unlink(missing_ok=True)
        # Last first, so that an interruption leaves no stage that outlived its inputs.
        for name in reversed(names[names.index(redo) :]):
            (workdir / name / RECORD).unlink(missing_ok=True)
            _clear(workdir / name)
    return [stage for stage in stages if not is_finished(workdir, stage.name)]


def _clear(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def run(workdir: Path, stage: Stage, code: str) -> None:
    folder = workdir / stage.name
    if record := read_record(workdir, stage.name):
        logger.info("%s: continuing", stage.name)
    else:
        _clear(folder)
        folder.mkdir()
        record = {"code": code, "accepted_by": code, "seconds": 0}
        write_json(folder / RECORD, record)
    start = time.monotonic()
    try:
        record["summary"] = stage.run(folder)
    finally:
        record["seconds"] = round(record["seconds"] + time.monotonic() - start, 1)
        write_json(folder / RECORD, record)
