"""A pipeline as a list of stages in a workdir: finished ones are skipped, others continued."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils.epath import Path

from coins_jax.core import files, hosts, locks
from coins_jax.core.errors import UserError
from coins_jax.core.files import read_json, write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
CONFIG, RESULTS, PREDICTIONS = "config.json", "results.json", "predictions.jsonl"
REPORT = "report.html"
TOKENIZER, HISTORY, TEST = "tokenizer.json", "history.json", "test.jsonl"
RECORD = "stage.json"
# In the last stage's folder: what each test item adds to each score, for paired tests.
COUNTS = "counts.json"
# In a stage's folder: numbered checkpoints of the best parameters and of the whole state, and other
# unfinished work. A finished stage keeps only the last of the best.
BEST, LATEST, SHARDS = "best", "latest", "shards"


class Stage(NamedTuple):
    name: str
    # Called on every host. It fills the stage's folder, going on from whatever it finds there, and
    # returns a summary.
    run: Callable[[Path], Mapping[str, Any]]
    # Rough cost, in tokens run forward through the model and in seconds of other work.
    tokens: float = 0
    seconds: float = 0
    # Of a training stage: its Trainer, with stand-ins for what earlier stages would make.
    rehearsal: Callable[[], Any] | None = None
    # Config keys and sections that cannot affect it or an earlier stage. Runs that differ only in
    # these can share it.
    ignores: tuple[str, ...] = ()
    # Files that it writes beside its folder.
    outputs: tuple[str, ...] = ()


def numbered(folder: Path) -> dict[int, Path]:
    """The checkpoints in `folder` by step, in order."""
    paths = (path for path in files.children(folder) if path.name.isdecimal())
    return dict(sorted((int(path.name), path) for path in paths))


def read_run_config(workdir: Path, system: str | None = None) -> dict[str, Any]:
    """The config.json of a workdir or an Orbax export."""
    config = read_json(workdir / CONFIG) if (workdir / CONFIG).is_file() else {}
    if "format_version" not in config:
        raise UserError(f"{workdir} holds no run; name a workdir, or an orbax export of one")
    if config["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{workdir} has format version {config['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}; upgrade coins-jax"
        )
    # COINS's workdirs need not name their system.
    if (found := config.setdefault("system", "coins")) != (system or found):
        raise UserError(f"{workdir} holds a run of {found}-jax; use that, or name another workdir")
    return config


def read_record(workdir: Path, stage: str) -> dict[str, Any]:
    """What is known of a stage; nothing if it has not begun."""
    return read_json(path) if (path := workdir / stage / RECORD).exists() else {}


def outcome_hash(workdir: Path, stage: str) -> str:
    """Identifies a finished stage, the same in a workdir and in its export."""
    facts = read_run_config(workdir)["identity"], read_record(workdir, stage)["summary"]
    return files.hash_texts(map(repr, facts))


def is_finished(workdir: Path, stage: str) -> bool:
    return "summary" in read_record(workdir, stage)


def test_set(model: Path) -> str:
    if not (model / TEST).exists():
        raise UserError(f"{model} holds no test set, as no export does; name one with --input")
    return str(model / TEST)


def require_finished(workdir: Path, stage: str) -> None:
    if not is_finished(workdir, stage):
        raise UserError(f"{workdir}: stage {stage} has not finished; run `train` again")


@contextlib.contextmanager
def claim(
    workdir: Path, config: Mapping[str, Any], outputs: Sequence[str], defaults: Mapping[str, Any]
) -> Iterator[None]:
    """Holds `workdir` for the run with `config["identity"]`, if it is new or this run's own.

    `defaults` stand for settings that are newer than the workdir.
    """
    if not (workdir / CONFIG).exists():
        for name in (RESULTS, PREDICTIONS, REPORT, *outputs):
            if (workdir / name).exists():
                raise UserError(f"{workdir} holds {name} but no run; choose another --workdir")
    workdir.mkdir(parents=True, exist_ok=True)
    with locks.exclusive(workdir):
        if (workdir / CONFIG).exists():
            stored = read_run_config(workdir, config["system"])
            if stored.get("export"):
                raise UserError(f"{workdir} is an export; give it as init_from, not as --workdir")
            implied = {key: defaults[key] for key in config["identity"] if key in defaults}
            _require_same(workdir, implied | stored["identity"], config["identity"])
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
        for name in (RESULTS, PREDICTIONS, REPORT):
            (workdir / name).unlink(missing_ok=True)
        # Last first, so that an interruption leaves no stage that outlived its inputs.
        for name in reversed(names[names.index(redo) :]):
            (workdir / name / RECORD).unlink(missing_ok=True)
            files.remove(workdir / name)
    for folder in (workdir, *(workdir / name for name in names)):
        files.remove_drafts(folder)
    for name in names:
        _tidy(workdir, name)
    return [stage for stage in stages if not is_finished(workdir, stage.name)]


def _tidy(workdir: Path, stage: str) -> None:
    if is_finished(workdir, stage):
        folder = workdir / stage
        for path in (folder / LATEST, folder / SHARDS, *[*numbered(folder / BEST).values()][:-1]):
            files.remove(path)


def run(workdir: Path, stage: Stage, code: str) -> None:
    folder = workdir / stage.name

    def begin() -> dict[str, Any]:
        if record := read_record(workdir, stage.name):
            logger.info("%s: continuing", stage.name)
            return record
        files.remove(folder)
        folder.mkdir(exist_ok=True)
        write_json(folder / RECORD, record := {"code": code, "accepted_by": code, "seconds": 0})
        return record

    hosts.each(hosts.stop_if_told)
    record, start = hosts.on_leader(begin), time.monotonic()

    def end(**outcome: Any) -> None:
        seconds = round(record["seconds"] + time.monotonic() - start, 1)
        write_json(folder / RECORD, record | {"seconds": seconds} | outcome)
        _tidy(workdir, stage.name)

    try:
        summary = stage.run(folder)
    except BaseException:
        if hosts.is_leader():
            # A second fault, as on a full disk, must not hide the first.
            with contextlib.suppress(OSError):
                end()
        raise
    hosts.on_leader(lambda: end(summary=summary))
