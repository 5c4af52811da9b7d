"""Orbax checkpoints of a training stage: the latest state, and the parameters best on dev."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from coins_jax.core.errors import UserError


class Checkpoints:
    """A folder that holds one checkpoint, replaced only once its successor is complete."""

    def __init__(self, folder: Path):
        self.folder = folder.absolute()

    def _manager(self, *, writing: bool) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, create=writing, cleanup_tmp_directories=writing
        )
        # Weights barely compress.
        handlers = {"tree": ocp.PyTreeCheckpointHandler(use_compression=False)}
        return ocp.CheckpointManager(self.folder, options=options, item_handlers=handlers)

    @property
    def step(self) -> int | None:
        if not self.folder.exists():
            return None
        with self._manager(writing=False) as manager:
            return manager.latest_step()

    def save(self, step: int, tree: PyTree, **notes: float) -> None:
        with self._manager(writing=True) as manager:
            args = ocp.args.Composite(tree=ocp.args.PyTreeSave(tree))
            manager.save(step, args=args, custom_metadata=notes)

    def notes(self) -> dict[str, Any]:
        with self._manager(writing=False) as manager:
            return manager.metadata(manager.latest_step()).custom_metadata

    def restore(self, shapes: PyTree, shardings: PyTree) -> PyTree:
        """The part of the saved tree that `shapes` names, laid out as `shardings`."""
        if (step := self.step) is None:
            raise UserError(f"{self.folder} holds no checkpoint; train again with --redo")
        layouts = jax.tree.map(lambda sharding: ocp.ArrayRestoreArgs(sharding=sharding), shardings)
        args = ocp.args.PyTreeRestore(shapes, restore_args=layouts, partial_restore=True)
        with self._manager(writing=False) as manager:
            return manager.restore(step, args=ocp.args.Composite(tree=args))["tree"]
