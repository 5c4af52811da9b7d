"""`train --dry_run`: parameters, steps and memory per device, worked out from shapes alone."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from etils.epath import Path
from jaxtyping import PyTree

from coins_jax.core import configs
from coins_jax.core.errors import UserError
from coins_jax.core.nn.parameters import overlay
from coins_jax.core.parallel import mesh
from coins_jax.core.parallel.mesh import MeshShape
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow.pipeline import Build

MOST_DEVICES = 2**16


def _bytes(shapes: PyTree, shardings: PyTree = None) -> int:
    """Of all arrays or, with `shardings`, of one device's shards."""
    arrays = jax.tree.leaves(shapes)
    layouts = jax.tree.leaves(shardings) or [None] * len(arrays)
    return sum(
        math.prod(layout.shard_shape(array.shape) if layout else array.shape) * array.dtype.itemsize
        for array, layout in zip(arrays, layouts, strict=True)
    )


def _saved_per_row(trainer: Trainer, name: str) -> int:
    """The bytes that the backward pass of one row needs, before the compiler fuses any away."""
    task, batch = trainer.task, trainer.task.batch(0)[name]

    def saved(count: int) -> int:
        def backward(params: PyTree, frozen: PyTree, rows: PyTree, constants: PyTree) -> PyTree:
            keys = jax.random.split(jax.random.key(0), count)
            return jax.vjp(lambda p: task.loss(overlay(frozen, p), rows, keys, *constants), params)[
                1
            ]

        rows = jax.tree.map(lambda array: array[:1].repeat(count, 0), batch)
        weights = trainer.shapes.params[name], trainer.frozen_shapes
        return _bytes(jax.eval_shape(backward, *weights, rows, task.constants))

    return saved(3) - saved(2)


def memory(trainer: Trainer) -> dict[str, int]:
    """Bytes on each device. The models of a step run one after the other."""
    shapes, shardings = trainer.shapes, trainer.shardings
    groups = mesh.row_groups(trainer.hardware.mesh)
    models = [_bytes(shapes.params[name], shardings.params[name]) for name in shapes.params]
    frozen = _bytes(trainer.frozen_shapes, trainer.frozen_shardings)
    return {
        "parameters": sum(models) + frozen + _bytes(trainer.task.constants),
        "optimiser": _bytes(shapes.optimizer, shardings.optimizer),
        # Each model's sum, and what one microbatch adds.
        "gradients": sum(models) + max(models),
        "activations": max(
            rows // groups * _saved_per_row(trainer, name)
            for name, rows in trainer.microbatch_size.items()
        ),
    }


def _size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"


def _describe(trainer: Trainer) -> Iterator[str]:
    task, needs = trainer.task, memory(trainer)
    models = {
        name: sum(array.size for array in jax.tree.leaves(model))
        for name, model in trainer.shapes.params.items()
    }
    sample = [task.batch(step) for step in range(min(task.steps, 16))]
    rows = sum(len(jax.tree.leaves(part)[0]) for batch in sample for part in batch.values())
    rows_per_step = rows / len(sample) / len(models)
    yield f"  parameters   {sum(models.values()):,}" + f" ({', '.join(models)})" * (len(models) > 1)
    if frozen := sum(array.size for array in jax.tree.leaves(trainer.frozen_shapes)):
        yield f"  frozen       {frozen:,}"
    yield f"  steps        {task.steps:,} ({task.steps_per_epoch:,} an epoch)"
    yield (
        f"  rows         about {rows_per_step:,.1f} packed rows a step, "
        f"{max(trainer.microbatch_size.values()):,} at a time"
    )
    parts = ", ".join(f"{name} {_size(count)}" for name, count in needs.items())
    yield f"  per device   about {_size(sum(needs.values()))}: {parts}"
    yield f"  checkpoint   {_size(_bytes(trainer.shapes))}"
    if rows_per_step < (groups := mesh.row_groups(trainer.hardware.mesh)):
        yield f"  note         fewer rows than data x fsdp = {groups}; raise batch_size to use all"


def report(build: Build, values: Mapping[str, Any], workdir: Path, devices: int) -> list[str]:
    """More `devices` than this machine has are taken to be accelerators."""
    prefix = "mesh."
    given = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
    shape, here = (
        configs.build(MeshShape, dataclasses.asdict(MeshShape()) | given),
        jax.device_count(),
    )
    if not devices:
        devices = math.prod(max(1, size) for size in dataclasses.astuple(shape))
        with contextlib.suppress(UserError):
            devices = math.prod(shape.sizes(here))
    if not 0 < devices <= MOST_DEVICES:
        raise UserError(f"cannot plan for {devices:,} devices; give 1 to {MOST_DEVICES:,}")
    with mesh.target(None if devices == here else "tpu"):
        pipeline = build(values, workdir, devices)
        pipeline.describe_data()
        axes = ", ".join(map("{}={}".format, mesh.AXES, shape.sizes(devices)))
        kind = f"{jax.default_backend()} device(s)" if devices == here else "accelerator(s)"
        lines = [f"{devices:,} {kind} as {axes}, in {pipeline.run['dtype']}. Nothing is written."]
        for stage in pipeline.stages:
            if stage.dry_trainer:
                lines += ["", stage.name, *_describe(stage.dry_trainer())]
    return lines
