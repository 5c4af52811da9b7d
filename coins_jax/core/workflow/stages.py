"""A pipeline as a list of stages in a workdir: finished ones are skipped, others continued."""

import contextlib
import dataclasses
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils.epath import Path, PathLike

from coins_jax.core.configs import Adapters
from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.io.files import read_json, write_json
from coins_jax.core.parallel import hosts
from coins_jax.core.workflow import locks

logger = logging.getLogger(__name__)

FORMAT_VERSION = 4
CONFIG, RESULTS, PREDICTIONS = "config.json", "results.json", "predictions.jsonl"
REPORT = "report.html"
TOKENIZER, HISTORY, TEST = "tokenizer.json", "history.json", "test.jsonl"
RECORD = "stage.json"
# In the last stage's folder: what each test item adds to each score, for paired tests.
COUNTS = "counts.json"
# In a stage's folder: numbered checkpoints of the best parameters and of the whole state, and other
# unfinished work. A finished stage keeps only the last of the best.
BEST, LATEST, SHARDS = "best", "latest", "shards"
LOGS = "logs"
# A checkpoint's arrays, and the checksums of their files.
TREE, CHECKSUMS = "tree", "checksums.json"
# The frozen weights under adapters: their name in the config, and the stage that keeps a copy.
BASE = "base"
# In the config: the digests of large inputs, so that a continued run need not read them.
DIGESTS = "digests"
# In an export.
CARD, MANIFEST = "README.md", "export.json"


class Stage(NamedTuple):
    name: str
    # Called on every host. It fills the stage's folder, going on from whatever it finds there, and
    # returns a summary.
    run: Callable[[Path], Mapping[str, Any]]
    # Rough cost, in tokens run forward through the model and in seconds of other work.
    tokens: float = 0
    seconds: float = 0
    # Builds a training stage's trainer on dummy inputs, so that `--dry_run` can size it.
    dry_trainer: Callable[[], Any] | None = None
    # Config keys and sections that cannot affect it or an earlier stage. Runs that differ only in
    # these can share it.
    ignores: tuple[str, ...] = ()
    # Hashes of what it does read of the data, if it ignores the rest.
    reads: tuple[str, ...] = ()
    # The files that it leaves in the workdir, besides checkpoints, logs and counts.
    outputs: tuple[PathLike, ...] = ()
    # Checks a finished stage's outputs, and raises if the later stages could not use them.
    verify: Callable[[], object] = lambda: None
    # For `--dry_run`: the `Load` of a stage that runs a model and trains none.
    dry_load: Callable[[], Any] | None = None


def numbered(folder: Path) -> dict[int, Path]:
    """The checkpoints in `folder` by step, in order."""
    paths = (path for path in files.children(folder) if path.name.isdecimal())
    return dict(sorted((int(path.name), path) for path in paths))


def read_run_config(workdir: Path, system: str | None = None) -> dict[str, Any]:
    """The config.json of a workdir or an Orbax export."""
    config = read_json(workdir / CONFIG) if (workdir / CONFIG).is_file() else {}
    if not isinstance(config, dict) or "format_version" not in config:
        raise UserError(f"{workdir} holds no run; name a workdir, or an orbax export of one")
    if config["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{workdir} has format version {config['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}; upgrade coins-jax"
        )
    if (found := config["system"]) != (system or found):
        raise UserError(f"{workdir} holds a run of {found}-jax; use that, or name another workdir")
    migrations = _from_version_1, _from_version_2, _from_version_3
    for migrate in migrations[config["format_version"] - 1 :]:
        config = migrate(config)
    return config


def read_digests(workdir: Path) -> dict[str, str]:
    return read_run_config(workdir).get(DIGESTS, {}) if (workdir / CONFIG).is_file() else {}


def _from_version_1(config: Mapping[str, Any]) -> dict[str, Any]:
    """It had no adapters or `dev_every`, and COINS had no warm-up and no backbone but GPT-2."""
    settings = config["settings"] | {"adapters": dataclasses.asdict(Adapters())}
    for name in settings.keys() & {"annotator", "training", "knowledge"}:
        settings[name] = settings[name] | {"warmup": 0.0, "dev_every": 0}
    for name in settings.keys() & {"intermediate", "copa", "sct"}:
        settings[name] = settings[name] | {"dev_every": 0}
    return {
        **config,
        "format_version": 2,
        "settings": settings,
        "architecture": config["architecture"]
        | ({"family": "gpt2"} if config["system"] == "coins" else {}),
    }


def _from_version_2(config: Mapping[str, Any]) -> dict[str, Any]:
    """COINS had only the paper's recipe, which does not read `choice`."""
    settings = config["settings"]
    if config["system"] == "coins":
        choice = {"candidates": 2, "word_penalty": 0.0, "ending_weight": 0.0, "novelty_weight": 0.0}
        data = settings["data"] | {"max_glucose": 0, "sample_size": 0}
        settings = settings | {"recipe": "paper", "choice": choice, "data": data}
    return {**config, "format_version": 3, "settings": settings}


def _from_version_3(config: Mapping[str, Any]) -> dict[str, Any]:
    """COINS had no `story_batches`, and one `dropout` for every family."""
    settings = config["settings"]
    if config["system"] == "coins":
        rate = 0.0 if config["architecture"]["family"] == "gpt2" else settings["dropout"]
        settings = settings | {"story_batches": False, "attention_dropout": rate}
    return {**config, "format_version": 4, "settings": settings}


def is_own(path: Path) -> bool:
    """Whether this entry of a folder is one that a workdir or an export keeps there."""
    folder, marker = path.parent, None
    with contextlib.suppress(OSError, UserError):
        marker = read_json(folder / (MANIFEST if (folder / MANIFEST).exists() else CONFIG))
    if not (isinstance(marker, dict) and {"format_version", "system"} <= marker.keys()):
        return False
    own = CONFIG, RESULTS, PREDICTIONS, REPORT, TOKENIZER, HISTORY, TEST, locks.LOCK
    if "format" not in marker:
        return path.name in own or (path / RECORD).exists()
    is_model = path.is_dir() or path.suffix in (".safetensors", ".stablehlo")
    return is_model or path.name in (*own, CARD, MANIFEST, "tokenizer_config.json")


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
def claim(workdir: Path, config: Mapping[str, Any], outputs: Sequence[str]) -> Iterator[None]:
    """Holds `workdir` for the run with `config["identity"]`, if it is new or this run's own."""
    _require_own(workdir, config, outputs)
    workdir.mkdir(parents=True, exist_ok=True)
    with locks.exclusive(workdir):
        # Another run may have come first.
        _require_own(workdir, config, outputs)
        if not (workdir / CONFIG).exists():
            write_json(workdir / CONFIG, {"format_version": FORMAT_VERSION, **config})
        yield


def require_free(workdir: Path, config: Mapping[str, Any], outputs: Sequence[str]) -> None:
    """Refuses what `claim` would, as far as that can be told without writing."""
    _require_own(workdir, config, outputs)
    if files.is_remote(workdir):
        return
    nearest = next(folder for folder in (workdir, *workdir.absolute().parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"{nearest} is no folder that can be written; choose another --workdir")
    if (workdir / locks.LOCK).exists():
        with locks.exclusive(workdir):
            pass


def _require_own(workdir: Path, config: Mapping[str, Any], outputs: Sequence[str]) -> None:
    if (workdir / CONFIG).exists():
        stored = read_run_config(workdir, config["system"])
        if stored.get("export"):
            raise UserError(f"{workdir} is an export; give it as init_from, not as --workdir")
        return _require_same(workdir, stored["identity"], config["identity"])
    for name in (RESULTS, PREDICTIONS, REPORT, *outputs):
        if (workdir / name).exists():
            raise UserError(f"{workdir} holds {name} but no run; choose another --workdir")


def _require_same(workdir: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    changes = [
        f"{key} was {old.get(key, 'unset')}, now {new.get(key, 'unset')}"
        for key in {**old, **new}
        # A key that a later release has added is 0 where it changes nothing.
        if old.get(key, 0) != new.get(key, 0)
    ]
    if changes:
        raise UserError(
            f"{workdir} holds another run ({'; '.join(changes)}); "
            "choose another --workdir, or go back to those settings"
        )


def plan(
    workdir: Path, stages: Sequence[Stage], code: str, *, redo: str | None, reuse: bool
) -> list[Stage]:
    """The stages to run: the unfinished ones, `redo` and those that follow it. It changes nothing.

    Output of other code than `code` is kept only if `reuse` or `redo` says that it may be.
    """
    for stage in () if redo or reuse else stages:
        if read_record(workdir, stage.name).get("accepted_by", code) != code:
            raise UserError(
                f"the code has changed since stage {stage.name} ran in {workdir}; add "
                f"--redo={stage.name} (or a later stage) to run again from there, or --reuse to "
                "keep what is there"
            )
    redone = _from(redo, stages)
    return [stage for stage in stages if stage in redone or not is_finished(workdir, stage.name)]


def _from(name: str | None, stages: Sequence[Stage]) -> list[Stage]:
    return list(itertools.dropwhile(lambda stage: stage.name != name, stages))


def prepare(workdir: Path, stages: Sequence[Stage], code: str, redo: str | None) -> None:
    """Clears `redo` and the stages that follow it, and accepts the others as this code's."""
    for name in (RESULTS, REPORT) if redo else ():
        (workdir / name).unlink(missing_ok=True)
    # Last first, so that an interruption leaves no stage that outlived its inputs.
    for stage in reversed(_from(redo, stages)):
        clear(workdir, stage)
    files.remove_drafts(workdir)
    for stage in stages:
        if (record := read_record(workdir, stage.name)).get("accepted_by", code) != code:
            write_json(workdir / stage.name / RECORD, record | {"accepted_by": code})
        files.remove_drafts(workdir / stage.name)
        _tidy(workdir, stage.name)


def made_by(workdir: Path, stage: Stage) -> list[Path]:
    """All that a stage may have made, but its record. Anything else in its folder is the user's."""
    inside = (BEST, LATEST, SHARDS, LOGS, TREE, CHECKSUMS, COUNTS)
    return [*(workdir / stage.name / n for n in inside), *(workdir / n for n in stage.outputs)]


def clear(workdir: Path, stage: Stage) -> None:
    """The record goes first, so that half a stage never counts as finished."""
    for path in (workdir / stage.name / RECORD, *made_by(workdir, stage)):
        files.remove(path)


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
        clear(workdir, stage)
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
