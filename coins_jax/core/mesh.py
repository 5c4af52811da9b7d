"""The device mesh, and where parameters and batches lie on it."""

import dataclasses
from typing import Annotated

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from coins_jax.core.configs import Range
from coins_jax.core.errors import UserError

AXES = ("data", "fsdp")


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """Devices along each axis; -1 takes all that the other axis leaves."""

    data: Annotated[int, Range(-1)] = -1
    fsdp: Annotated[int, Range(-1)] = 1


def make_mesh(shape: MeshShape) -> Mesh:
    devices = jax.device_count()
    fitting = [(devices // n, n) for n in range(1, devices + 1) if devices % n == 0]
    for data, fsdp in fitting:
        if shape.data in (data, -1) and shape.fsdp in (fsdp, -1):
            return jax.make_mesh((data, fsdp), AXES, (AxisType.Auto,) * 2)
    raise UserError(
        f"mesh.data={shape.data} and mesh.fsdp={shape.fsdp} do not fit {devices} device(s); "
        f"use one of (data, fsdp) = {', '.join(map(str, fitting))}"
    )


def state_shardings(tree: PyTree, mesh: Mesh) -> PyTree:
    """Each array split over the FSDP axis along its longest dimension that divides, if any."""

    def sharding(array: jax.ShapeDtypeStruct) -> NamedSharding:
        sizes = [size if size % mesh.shape["fsdp"] == 0 else 0 for size in array.shape]
        spec = [None] * sizes.index(max(sizes)) + ["fsdp"] if any(sizes) else []
        return NamedSharding(mesh, PartitionSpec(*spec))

    return jax.tree.map(sharding, tree)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def row_sharding(mesh: Mesh, axis: int = 0) -> NamedSharding:
    """Rows, along `axis`, spread over all devices."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, AXES))
