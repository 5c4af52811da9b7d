"""`train --dry_run`: each stage's memory, padding and time, worked out from shapes alone."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils.epath import Path

from coins_jax.core import configs
from coins_jax.core.errors import UserError
from coins_jax.core.parallel import accelerators, mesh
from coins_jax.core.parallel.accelerators import Chip
from coins_jax.core.parallel.loads import Load, bytes_of, duration, in_words
from coins_jax.core.parallel.mesh import MeshShape
from coins_jax.core.parallel.microbatches import REMEDY, row_count
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow.pipeline import Build
from coins_jax.core.workflow.stages import Stage

MOST_DEVICES = 2**16
# How often the trained parameters' bytes pass through memory: in an update, and in a microbatch.
MOVED_A_STEP, MOVED_A_MICROBATCH = 9, 4
MATRICES_A_LAYER = 4


class Target(NamedTuple):
    """What to plan for, as the flags say it. By default it is this machine."""

    accelerator: str = ""
    devices: int = 0


class Planned(NamedTuple):
    stage: Stage
    # None for a stage that runs no model.
    load: Load | None
    # None if the devices' speed is not known.
    seconds: float | None


class Plan(NamedTuple):
    heading: str
    pending: list[Planned]
    finished: list[str]

    def lines(self) -> Iterator[str]:
        yield self.heading
        if self.finished:
            yield f"Finished already: {', '.join(self.finished)}"
        for stage, load, seconds in self.pending:
            facts = dict(load.facts) if load else {}
            if load:
                parts = ", ".join(f"{use} {in_words(size)}" for use, size in load.memory.items())
                facts["per device"] = f"about {in_words(sum(load.memory.values()))}: {parts}"
                facts["padding"] = f"{load.padding:.0%}"
            if seconds is not None:
                facts["time"] = f"{duration(seconds)} (estimate)"
            yield from ("", stage.name, *(f"  {name:13}{fact}" for name, fact in facts.items()))
        if times := [each.seconds for each in self.pending if each.load and each.seconds]:
            times += [each.seconds or 0 for each in self.pending if not each.load]
            yield from ("", f"In all: {duration(sum(times))} (estimate)")


def training_load(trainer: Trainer) -> Load:
    task, devices = trainer.task, trainer.hardware.mesh
    groups, sizes = mesh.row_groups(devices), trainer.microbatch_size
    real = run = flops = traffic = sent = layers = 0.0
    for name, size in sizes.items():
        trained = bytes_of(trainer.shapes.params[name], trainer.shardings.params[name])
        matrices = sum(leaf.ndim == 2 for leaf in jax.tree.leaves(trainer.models[name]))
        for rows in (batch[name] for batch in trainer.sample):
            microbatches = math.ceil(row_count(rows) / size)
            full_row = task.work(jax.tree.map(lambda array: np.ones_like(array[:1]), rows))
            real += task.work(rows).tokens
            run += microbatches * size * full_row.tokens
            flops += microbatches * size * full_row.training_flops(trainer.models[name])
            traffic += trained * (MOVED_A_STEP + MOVED_A_MICROBATCH * microbatches)
            # Summing gradients sends each byte twice.
            sent += (groups > 1) * 2 * microbatches * trained * devices.shape["fsdp"]
            layers += 3 * microbatches * matrices / MATRICES_A_LAYER
    activations = max(size // groups * trainer.row_bytes(name) for name, size in sizes.items())
    memory = trainer.state_bytes | {"activations": activations}
    load = Load(memory, REMEDY, 1 - real / run, flops / devices.size, traffic, sent, layers)
    return load.times(task.steps / len(trainer.sample))._replace(facts=dict(_facts(trainer)))


def _facts(trainer: Trainer) -> Iterator[tuple[str, str]]:
    task, names = trainer.task, list(trainer.models)
    count = sum(array.size for array in jax.tree.leaves(trainer.shapes.params))
    yield "parameters", f"{count:,}" + f" ({', '.join(names)})" * (len(names) > 1)
    if frozen := sum(array.size for array in jax.tree.leaves(trainer.frozen_shapes)):
        yield "frozen", f"{frozen:,}"
    yield "checkpoint", in_words(bytes_of(trainer.shapes))
    yield "steps", f"{task.steps:,} ({task.steps_per_epoch:,} an epoch)"
    rows = np.mean([row_count(part) for batch in trainer.sample for part in batch.values()])
    at_once = max(trainer.microbatch_size.values())
    yield "rows", f"about {rows:,.1f} packed rows a step, {at_once:,} at a time"
    if rows < (groups := mesh.row_groups(trainer.hardware.mesh)):
        yield "note", f"fewer rows than data x fsdp = {groups}; raise batch_size to use all"


def _devices(target: Target, shape: MeshShape) -> tuple[Chip | None, int]:
    chip, count = accelerators.parse(target.accelerator) if target.accelerator else (None, 0)
    if count and target.devices % count:
        raise UserError(
            f"--accelerator={target.accelerator} has {count} chips; leave out --devices, or give "
            "a multiple of that for several slices"
        )
    if not (devices := target.devices or count):
        devices = math.prod(max(1, size) for size in dataclasses.astuple(shape))
        with contextlib.suppress(UserError):
            devices = devices if chip else math.prod(shape.sizes(jax.device_count()))
    if not 0 < devices <= MOST_DEVICES:
        raise UserError(f"cannot plan for {devices:,} devices; give 1 to {MOST_DEVICES:,}")
    return chip, devices


def _load(stage: Stage) -> Load | None:
    if stage.dry_trainer:
        load = training_load(stage.dry_trainer())
    elif stage.dry_load:
        load = stage.dry_load()
    else:
        return None
    if (needed := sum(load.memory.values())) > (room := mesh.device_memory()):
        raise UserError(
            f"stage {stage.name} needs about {in_words(needed)} on each device, which has "
            f"{in_words(room)}; {load.remedy}"
        )
    return load


def plan(
    build: Build,
    values: Mapping[str, Any],
    workdir: Path,
    target: Target,
    *,
    redo: str | None = None,
    reuse: bool = False,
) -> Plan:
    """Refuses what the run would. Devices of no name that this machine lacks are taken for TPUs."""
    prefix = "mesh."
    given = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
    shape = configs.build(MeshShape, dataclasses.asdict(MeshShape()) | given)
    chip, devices = _devices(target, shape)
    is_here = not chip and devices == jax.device_count()
    with mesh.imagining(chip) if chip else mesh.target(None if is_here else "tpu"):
        pipeline = build(values, workdir, devices)
        pending = pipeline.preview(workdir, redo=redo, reuse=reuse)
        pipeline.describe_data()
        loads = list(map(_load, pending))
    chip = accelerators.of_kind(jax.devices()[0].device_kind) if is_here else chip

    def seconds(stage: Stage, load: Load | None) -> float | None:
        if not load:
            return stage.seconds
        return load.seconds(chip) if chip else pipeline.seconds_here(stage) if is_here else None

    kind = f"{jax.default_backend()} device(s)" if is_here else "accelerator(s)"
    kind += f" ({target.accelerator})" * bool(target.accelerator)
    axes = ", ".join(map("{}={}".format, mesh.AXES, shape.sizes(devices)))
    return Plan(
        f"{devices:,} {kind} as {axes}, in {pipeline.run['dtype']}. Nothing is written.",
        [Planned(*pair, seconds(*pair)) for pair in zip(pending, loads, strict=True)],
        [stage.name for stage in pipeline.stages if stage not in pending],
    )
