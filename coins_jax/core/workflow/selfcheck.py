"""Checks this machine's arithmetic, sharding and checkpoints on the tiny preset's real step."""

import dataclasses
import logging
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils.epath import Path
from jaxtyping import PyTree

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.nn import cudnn
from coins_jax.core.parallel import hosts, mesh
from coins_jax.core.parallel.mesh import MeshShape
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.training.checkpoints import Checkpoint
from coins_jax.core.training.trainer import State, Trainer
from coins_jax.core.workflow.pipeline import Build, require_shared

logger = logging.getLogger(__name__)

# Relative differences of losses. Products that round their inputs to bfloat16 miss the first.
EXACT, NARROW = 2e-5, 2e-2
STEPS = 3


class Finding(NamedTuple):
    name: str
    # None if there is nothing to compare on this machine.
    difference: float | None
    limit: float

    @property
    def failed(self) -> bool:
        return self.difference is not None and not self.difference <= self.limit

    def __str__(self) -> str:
        if self.difference is None:
            return f"skipped  {self.name}"
        verdict = "FAILED" if self.failed else "passed"
        return f"{verdict:9}{self.name}: differs by {self.difference:.1e}, limit {self.limit:.0e}"


def large_random_params(shapes: PyTree) -> PyTree:
    """Weights large enough for a wrong sum to show in the loss."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda array: 0.5 * rng.standard_normal(array.shape, np.float32), shapes)


def _first_steps(trainer: Trainer) -> tuple[State, np.ndarray]:
    state, losses = trainer.start(large_random_params(trainer.shapes.params)), []
    for step in range(STEPS):
        state, loss = trainer.advance(state, step)
        losses.append(list(map(float, loss.values())))
    return state, np.array(losses)


def _meshes(devices: int) -> list[MeshShape]:
    """Each axis over all devices that it can use, then all three at once."""
    tensor = math.gcd(devices, 2)
    fsdp = math.gcd(devices // tensor, 2)
    sizes = [(1, 1), (devices, 1), (fsdp, tensor)]
    return [MeshShape(devices // (f * t), f, t) for f, t in dict.fromkeys(sizes)]


def findings(trainer_in: Callable[[str], Trainer], folder: Path) -> Iterator[Finding]:
    exact = trainer_in("float32")

    def on(devices: Any, trainer: Trainer = exact) -> Trainer:
        task = dataclasses.replace(trainer.task, constants=jax.device_get(trainer.task.constants))
        return Trainer(task, trainer.models, Hardware(devices))

    def compare(name: str, losses: np.ndarray, limit: float = EXACT) -> Finding:
        return Finding(name, float(np.max(abs(losses / reference - 1))), limit)

    cpu, first = jax.local_devices(backend="cpu")[0], jax.local_devices()[0]
    with mesh.target("cpu"), jax.default_device(cpu):
        reference = _first_steps(on(mesh.mesh_of([cpu])))[1]
    name = "parity of an accelerator with the CPU"
    if first == cpu:
        yield Finding(name, None, EXACT)
    else:
        yield compare(name, _first_steps(on(mesh.mesh_of([first])))[1])
    fused = cudnn.difference(64) if cudnn.is_offered("bfloat16", 64) else None
    yield Finding(f"cuDNN's attention, which {cudnn.SWITCH}=0 turns off", fused, cudnn.LIMIT)
    shapes = _meshes(jax.device_count())
    narrow = on(mesh.make_mesh(shapes[-1]), trainer_in("bfloat16"))
    yield compare("parity of bfloat16 with float32", _first_steps(narrow)[1], NARROW)

    for shape in shapes:
        trainer = on(mesh.make_mesh(shape))
        state, losses = _first_steps(trainer)
        name = f"sharding as (data, fsdp, tensor) = {dataclasses.astuple(shape)}"
        yield compare(name, losses) if jax.device_count() > 1 else Finding("sharding", None, EXACT)

    checkpoint, whole = Checkpoint(folder), mesh.replicated(trainer.hardware.mesh)
    checkpoint.save(state)
    difference = math.inf
    if checkpoint.notes() is not None:
        restored = checkpoint.restore(trainer.shapes, jax.tree.map(lambda _: whole, trainer.shapes))
        pair = jax.device_get((restored, mesh.place(state, whole)))
        difference = float(
            np.max(jax.tree.leaves(jax.tree.map(lambda a, b: abs(a - b).max(), *pair)))
        )
    yield Finding(f"a checkpoint written to {folder.parent} and read back", difference, 0)


def run(build: Build, values: Mapping[str, Any], workdir: Path, more: Iterable[Finding]) -> None:
    def trainer_in(dtype: str) -> Trainer:
        stages = build({**values, "dtype": dtype}, folder, 0).stages
        return next(stage.dry_trainer for stage in stages if stage.dry_trainer)()

    def report(finding: Finding) -> bool:
        found = [Finding(*each) for each in hosts.each(lambda: finding)]
        worst = max(found, key=lambda each: (each.failed, each.difference or 0))
        if hosts.is_leader():
            print(worst, flush=True)
        return worst.failed

    kind = jax.devices()[0].device_kind
    logger.info("%d device(s) (%s) on %d host(s)", jax.device_count(), kind, hosts.count())
    folder = workdir / hosts.on_leader(lambda: f"selfcheck-{uuid.uuid4().hex}")
    hosts.on_leader(lambda: folder.mkdir(parents=True))
    try:
        require_shared(folder)
        failures = sum(map(report, findings(trainer_in, folder)))
    finally:
        if hosts.is_leader():
            files.remove(folder)
    if failures := failures + sum(map(report, more)):
        raise UserError(f"{failures} check(s) failed; do not trust runs on this set-up")
