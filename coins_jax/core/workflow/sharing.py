"""A folder of finished stages, from which runs take those that they would compute alike."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from etils.epath import Path

from coins_jax.core import files, hosts, locks, stages
from coins_jax.core.stages import RECORD, Stage

logger = logging.getLogger(__name__)

WAIT_SECONDS = 2


@dataclasses.dataclass(frozen=True)
class Store:
    root: Path
    workdir: Path
    # What the run's results depend on.
    identity: Mapping[str, Any]
    code: str

    def provide(
        self,
        stage: Stage,
        earlier: Sequence[Stage],
        accepts: Callable[[str], bool],
        compute: Callable[[], None],
    ) -> None:
        """Takes `stage` from a run whose code it `accepts`, or computes it and leaves it here."""
        folder = self.root / f"{stage.name}-{hosts.on_leader(lambda: self._key(stage, earlier))}"
        with contextlib.ExitStack() as held:

            def take() -> bool:
                _wait_for(folder, held)
                record = stages.read_record(folder, stage.name)
                if not ("summary" in record and accepts(record["code"])):
                    return False
                logger.info("%s: taken from %s", stage.name, folder)
                _transfer(stage, folder, self.workdir, record | {"accepted_by": self.code})
                return True

            def leave() -> None:
                _transfer(stage, self.workdir, folder, stages.read_record(self.workdir, stage.name))

            if not hosts.on_leader(take):
                compute()
                hosts.on_leader(leave)

    def _key(self, stage: Stage, earlier: Sequence[Stage]) -> str:
        facts = sorted(item for item in self.identity.items() if _matters(item[0], stage.ignores))
        # A stage that was built on reused output must not pass for one built on new.
        codes = [stages.read_record(self.workdir, each.name)["code"] for each in earlier]
        return files.hash_texts(map(repr, [*facts, *codes]))


def _matters(key: str, ignored: Collection[str]) -> bool:
    name = key.removeprefix("content of ")
    return name not in ignored and name.partition(".")[0] not in ignored


def _wait_for(folder: Path, held: contextlib.ExitStack) -> None:
    """Holds `folder` once no other run is computing its stage."""
    folder.mkdir(parents=True, exist_ok=True)
    has_told = False
    while True:
        try:
            held.enter_context(locks.exclusive(folder))
            return
        except locks.InUse:
            if not has_told:
                logger.info("Waiting for another run, which is computing %s.", folder)
            has_told = True
            hosts.stop_if_told()
            time.sleep(WAIT_SECONDS)


def _transfer(stage: Stage, source: Path, target: Path, record: Mapping[str, Any]) -> None:
    """The record goes first and comes last, so that half a stage never counts as finished."""
    (target / stage.name / RECORD).unlink(missing_ok=True)
    for name in (stage.name, *stage.outputs):
        files.remove(target / name)
    (target / stage.name).mkdir(parents=True, exist_ok=True)
    for name in stage.outputs:
        (source / name).copy(target / name)
    for path in files.files_under(source / stage.name):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path != source / stage.name / RECORD:
            _link(path, copy)
    files.write_json(target / stage.name / RECORD, record)


def _link(path: Path, copy: Path) -> None:
    # A finished stage's files are only ever replaced, so a hard link is as good as a copy.
    try:
        os.link(path, copy)
    except OSError:
        path.copy(copy)
