"""A folder of finished stages, from which runs take those that they would compute alike."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from etils.epath import Path

from coins_jax.core.io import files
from coins_jax.core.parallel import hosts
from coins_jax.core.workflow import locks, stages
from coins_jax.core.workflow.stages import RECORD, Stage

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
        # Nor may one that was built on edited output.
        outputs = files.digests(self.workdir / name for each in earlier for name in each.outputs)
        return files.hash_texts(map(repr, [*facts, *stage.reads, *codes, *outputs]))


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
    """Copies, since an edit would pass through a link. The record comes last."""
    stages.clear(target, stage)
    (target / stage.name).mkdir(parents=True, exist_ok=True)
    for made in stages.made_by(source, stage):
        for path in [made] if made.is_file() else files.files_under(made):
            (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            path.copy(copy)
    files.write_json(target / stage.name / RECORD, record)
