"""Orbax checkpoints with checksums, and which of them a training stage keeps."""

import dataclasses
import functools
import logging
import math
import re
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils.epath import Path
from jaxtyping import PyTree

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.parallel import hosts
from coins_jax.core.workflow import stages

logger = logging.getLogger(__name__)


def _handler(compress: bool = False) -> ocp.PyTreeCheckpointHandler:
    # Without limits, the whole state would be copied on its way.
    return ocp.PyTreeCheckpointHandler(
        use_compression=compress, save_concurrent_gb=1, restore_concurrent_gb=1
    )


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Arrays in `folder/tree`, and, written last, their files' checksums: Orbax checks none."""

    folder: Path
    # It takes time, and saves about a tenth of 16-bit weights.
    compress: bool = False

    @property
    def tree(self) -> Path:
        path = Path(self.folder, stages.TREE)
        # Orbax wants no relative path, and `absolute` would spoil a URL.
        return path if files.is_remote(path) else path.absolute()

    @property
    def checksums(self) -> Path:
        return self.folder / stages.CHECKSUMS

    def save(self, tree: PyTree, **notes: Any) -> None:
        """All hosts write their shards."""
        hosts.on_leader(self._clear)
        try:
            with ocp.Checkpointer(_handler(self.compress)) as checkpointer:
                # Files of bounded size can be checked side by side.
                args = ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=2**27)
                checkpointer.save(self.tree, args=args)
        except (OSError, ValueError) as error:
            # TensorStore's errors are pages long.
            full = re.search("No space left|Disk quota exceeded|File too large", str(error))
            raise UserError(
                f"{self.folder} could not be written ({full[0] if full else str(error)[:200]}); "
                "earlier checkpoints are intact, so make room and run the same command again"
            ) from error
        sums = self._checksums(hosts.on_leader(self._finish), together=True)
        hosts.on_leader(
            lambda: files.write_with_checksum(self.checksums, {"files": sums, "notes": notes})
        )

    def _clear(self) -> None:
        for path in files.children(self.folder):
            # Orbax's unfinished trees are called tree.orbax-checkpoint-tmp.
            if re.fullmatch(rf"{stages.TREE}(\.orbax.*)?|{stages.CHECKSUMS}", path.name):
                files.remove(path)
        self.folder.mkdir(parents=True, exist_ok=True)

    def _finish(self) -> list[str]:
        """The names of the tree's files."""
        # Orbax writes the folder's full path into this marker, which an export would pass on.
        (self.tree / "commit_success.txt").write_text("committed")
        return [str(path.relative_to(self.tree)) for path in files.files_under(self.tree)]

    def _checksums(self, names: list[str], *, together: bool) -> dict[str, str]:
        def read() -> dict[str, str]:
            mine = (name for n, name in enumerate(names) if not together or hosts.is_mine(n))
            present = [name for name in mine if (self.tree / name).exists()]
            return dict(zip(present, files.digests(self.tree / n for n in present), strict=True))

        shares = hosts.each(read) if together else [read()]
        return {name: digest for share in shares for name, digest in share.items()}

    def notes(self, *, together: bool = True) -> dict[str, Any] | None:
        """What was saved beside the arrays, or None unless every file is as it was written."""
        read = functools.partial(files.read_with_checksum, self.checksums)
        stored = hosts.on_leader(read) if together else read()
        if stored and self._checksums(list(stored["files"]), together=together) == stored["files"]:
            return stored["notes"]
        return None

    def restore(self, shapes: PyTree, shardings: PyTree) -> PyTree:
        """The part of the saved tree that `shapes` names. It waits for no other host."""
        # An export may hold a narrower type.
        layouts = jax.tree.map(
            lambda shape, sharding: ocp.ArrayRestoreArgs(sharding=sharding, dtype=shape.dtype),
            shapes,
            shardings,
        )
        args = ocp.args.PyTreeRestore(shapes, restore_args=layouts, partial_restore=True)
        return _handler().restore(self.tree, args=args)


def trained(workdir: Path, stage: str) -> Checkpoint:
    """The verified parameters that a finished stage ended with."""
    stages.require_finished(workdir, stage)
    folder = workdir / stage
    found = Checkpoint([folder, *stages.numbered(folder / stages.BEST).values()][-1])
    if found.notes(together=False) is None:
        raise UserError(
            f"{found.folder} is damaged; restore it from a copy, or train again with --redo={stage}"
        )
    return found


class Progress:
    """A training stage's last two states, each with the best parameters up to its step."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.best_step, self.lowest = 0, math.inf
        # The best step that each kept state goes with.
        self._kept: dict[int, int] = {}

    def _at(self, kind: str, step: int) -> Checkpoint:
        return Checkpoint(self.folder / kind / str(step))

    def resume(self) -> Checkpoint | None:
        """The last intact state. Whatever came after it is deleted, and will be computed again."""
        steps = hosts.on_leader(lambda: list(stages.numbered(self.folder / stages.LATEST)))
        found = None
        for step in reversed(steps):
            latest = suspect = self._at(stages.LATEST, step)
            if notes := latest.notes():
                suspect = self._at(stages.BEST, notes["best_step"])
                if not notes["best_step"] or suspect.notes() is not None:
                    found, self.best_step, self.lowest = latest, notes["best_step"], notes["lowest"]
                    self._kept = {int(at): best for at, best in notes["kept"].items()}
                    logger.info("%s: going on from step %d", self.folder.name, step)
                    break
            logger.warning(
                "%s is half-written or damaged; passing over step %d.", suspect.folder, step
            )
        self._prune()
        return found

    def offer(self, step: int, params: PyTree, value: float) -> None:
        """Keeps `params` if their `value` on dev is the lowest so far."""
        if value < self.lowest:
            self._at(stages.BEST, step).save(params)
            self.best_step, self.lowest = step, value
            self._prune()

    def save(self, step: int, state: PyTree) -> None:
        # The older of two goes first, so that the disk never holds three.
        self._kept = dict(sorted(self._kept.items())[-1:])
        self._prune()
        self._kept[step] = self.best_step
        notes = {"best_step": self.best_step, "lowest": self.lowest, "kept": self._kept}
        self._at(stages.LATEST, step).save(state, **notes)

    def _prune(self) -> None:
        wanted = {stages.LATEST: {*self._kept}, stages.BEST: {*self._kept.values(), self.best_step}}

        def prune() -> None:
            for kind, steps in wanted.items():
                for step, path in stages.numbered(self.folder / kind).items():
                    if step not in steps:
                        files.remove(path)

        hosts.on_leader(prune)
