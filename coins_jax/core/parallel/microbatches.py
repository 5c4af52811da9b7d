"""Splits a batch into microbatches that fit the devices, for gradient accumulation."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, Float, Int, PyTree

from coins_jax.core.configs import Amount, Count
from coins_jax.core.errors import out_of_memory
from coins_jax.core.parallel.mesh import (
    MeshShape,
    backend,
    device_memory,
    make_mesh,
    place,
    replicated,
    row_groups,
    row_sharding,
)
from coins_jax.core.training.batching import bucket

# Starting a microbatch and summing its gradients are taken to last as long as so many rows.
MICROBATCH_COST = 6
REMEDY = "lower --config.rows_per_device, set --config.remat=true, or raise --config.mesh.fsdp"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """The settings for how a run uses its machine. None of them changes the result."""

    mesh: MeshShape
    remat: bool
    rows_per_device: Count
    checkpoint_minutes: Amount


@dataclasses.dataclass(frozen=True)
class Hardware:
    mesh: Mesh | AbstractMesh
    # Rows that a device takes in one microbatch; more are accumulated. 0 chooses.
    rows_per_device: int = 0
    checkpoint_minutes: float = 10

    @classmethod
    def of(cls, machine: Machine, devices: int = 0) -> Self:
        """This run's devices or, to plan with, a number of imagined ones."""
        mesh = make_mesh(machine.mesh, devices)
        return cls(mesh, machine.rows_per_device, machine.checkpoint_minutes)


class Microbatches(NamedTuple):
    """One model's batch as arrays [microbatches, rows, ...], of which `used` hold data."""

    rows: PyTree
    used: Int[Array | np.ndarray, ""]


def row_count(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def into_microbatches(rows: PyTree, microbatch_size: int, max_rows: int) -> Microbatches:
    microbatches = math.ceil(max_rows / microbatch_size)

    def fold(array: np.ndarray) -> np.ndarray:
        padding = [(0, microbatches * microbatch_size - len(array))] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, padding).reshape(microbatches, microbatch_size, *array.shape[1:])

    return Microbatches(
        jax.tree.map(fold, rows), np.array(math.ceil(row_count(rows) / microbatch_size))
    )


def microbatch_rows(hardware: Hardware, batches: Sequence[int], cpu_rows: int, most: float) -> int:
    """For batches of so many rows. An accelerator takes at most `most`, and a CPU `cpu_rows`."""
    groups = row_groups(hardware.mesh)
    needed = np.maximum(1, np.ceil(np.divide(batches, groups))).astype(int)
    most = cpu_rows if backend() == "cpu" else most

    def cost(rows: int) -> float:
        return float(np.ceil(needed / rows).sum() * (rows + MICROBATCH_COST))

    sizes = range(1, max(1, int(min(most, needed.max()))) + 1)
    return groups * (hardware.rows_per_device or min(sizes, key=cost))


def scoring_rows(hardware: Hardware, params: PyTree, count: int, cpu_rows: int) -> int:
    """The rows of a microbatch that needs no gradient."""
    # 16 rows of GPT-2 small are safe in 16 GB, and more memory or a smaller model allows more.
    room = device_memory() / (8 * sum(array.size for array in jax.tree.leaves(params)))
    return microbatch_rows(hardware, [bucket(count, 1)], cpu_rows, np.clip(room, 16, 128))


@out_of_memory("scoring", REMEDY)
def map_rows(
    function: Callable[[PyTree, PyTree], Float[Array, "rows ..."]],
    params: PyTree,
    rows: PyTree,
    hardware: Hardware,
    cpu_rows: int = 1,
) -> Float[np.ndarray, "rows ..."]:
    """A jitted function of parameters and rows, over any number of rows, a microbatch at a time."""
    count, mesh = row_count(rows), hardware.mesh
    microbatches = into_microbatches(rows, scoring_rows(hardware, params, count, cpu_rows), count)
    outputs = []
    for index in range(microbatches.used):
        part = place(
            jax.tree.map(operator.itemgetter(index), microbatches.rows), row_sharding(mesh)
        )
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            output = function(params, part)
        if not output.is_fully_addressable:
            output = jax.device_put(output, replicated(mesh))
        outputs.append(np.asarray(output))
    return np.concatenate(outputs)[:count]
