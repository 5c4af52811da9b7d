"""What a run began from: the chain of earlier runs, and going on when its start is gone."""

import dataclasses
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from etils.epath import Path

from coins_jax.core.configs import flatten
from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.workflow import stages


def find_or_recall[Origin](
    find: Callable[[], Origin],
    recall: Callable[[str, Callable[[], NoReturn]], Origin],
    workdir: Path,
    settings: Any,
) -> Origin:
    """The starting model or, if that is gone, what the run in `workdir` knows of it.

    `recall` gets its hash, and a function to stand for its weights, which raises what `find` did.
    """
    try:
        return find()
    except UserError as error:
        gone, key = error, "init_from" if settings.init_from else "model"
        has_run = (workdir / stages.HISTORY).exists()
        stored = stages.read_run_config(workdir) if has_run else None
        if not stored or stored["settings"][key] != getattr(settings, key):
            raise

    def weights() -> NoReturn:
        raise gone

    return recall(stored["identity"].get(f"content of {key}", ""), weights)


def without_folders(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An export is shared, and where its owner keeps files is nobody's business."""

    def short(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return ",".join(pathlib.PurePath(part).name for part in value.split(","))

    names = {"init_from": settings["init_from"], "model": settings["model"]}
    if names["model"].count("/") == 1 and not files.named(names["model"]).exists():
        del names["model"]
    data = {key: short(value) for key, value in settings["data"].items()}
    return {**settings, "data": data} | {key: short(value) for key, value in names.items()}


def earlier_runs(workdir: Path, seen: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """What each run along the `init_from` chain trained on, the nearest first.

    The last entry is empty if the chain breaks off, as that of a format 1 run can.
    """
    config = stages.read_run_config(workdir)
    if "earlier_runs" in config or not config["settings"]["init_from"]:
        return config.get("earlier_runs", [])
    try:
        return chain_from(files.real(config["settings"]["init_from"]), (*seen, workdir))
    except UserError:
        return [{}]


def chain_from(workdir: Path, seen: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """The `earlier_runs` of a run that begins from this one."""
    if workdir in seen:
        return [{}]
    settings = without_folders(stages.read_run_config(workdir)["settings"])
    data = settings["data"]
    results = workdir / stages.RESULTS
    entry = {
        "method": settings["method"],
        "began_from": settings["init_from"] or settings["model"],
        "bundled_sample": data["sample"],
        "data": {
            key: value
            for key, value in data.items()
            if isinstance(value, str) and value and key not in ("gaps", "split")
        },
        "splits": files.read_json(results)["data"]["splits"] if results.exists() else {},
    }
    return [entry, *earlier_runs(workdir, seen)]


def require_same(settings: Any, theirs: Mapping[str, Any], *keys: str) -> None:
    """Refuses an `init_from` run whose stored settings differ in one of these dotted keys."""
    ours, stored = (dict(flatten(each)) for each in (dataclasses.asdict(settings), theirs))
    for key in (key for key in ("adapters.rank", *keys) if stored[key] != ours[key]):
        raise UserError(
            f"init_from={settings.init_from} has {key}={stored[key]}; set the same here"
        )
