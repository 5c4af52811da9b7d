"""The device mesh, and where parameters, batches and activations lie on it."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree, Shaped

from coins_jax.core.configs import Range
from coins_jax.core.errors import UserError
from coins_jax.core.parallel.accelerators import Chip

AXES = ("data", "fsdp", "tensor")
ROWS = AXES[:2]

# `with target("tpu")` shapes programs for a backend that this machine need not have.
target = jax.make_user_context(None)
# The chip that a plan is for.
_imagined = jax.make_user_context(None)


@contextlib.contextmanager
def imagining(chip: Chip) -> Iterator[None]:
    with target(chip.backend), _imagined(chip):
        yield


def backend() -> str:
    return target.value or jax.default_backend()


def device_memory() -> float:
    """The bytes that JAX may take of one accelerator, or infinity if they are not known."""
    if target.value:
        return _imagined.value.memory if _imagined.value else math.inf
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    # In whole gigabytes, so that hosts with the same devices choose the same shapes.
    return max(limit // 1e9, 1) * 1e9 if limit else math.inf


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """Devices along each axis; -1 takes all that the other axes leave."""

    data: Annotated[int, Range(-1)] = -1
    fsdp: Annotated[int, Range(-1)] = 1
    tensor: Annotated[int, Range(-1)] = 1

    def sizes(self, devices: int) -> tuple[int, ...]:
        wanted = dataclasses.astuple(self)
        divisors = [n for n in range(1, devices + 1) if devices % n == 0]
        fitting = [
            (devices // (fsdp * tensor), fsdp, tensor)
            for tensor in divisors
            for fsdp in divisors
            if devices % (fsdp * tensor) == 0
        ]

        def distance(sizes: tuple[int, ...]) -> float:
            pairs = zip(wanted, sizes, strict=True)
            return sum(abs(math.log((asked or 0.5) / size)) for asked, size in pairs if asked >= 0)

        nearest = sorted(fitting, key=distance)[:5]
        if distance(nearest[0]):
            raise UserError(
                f"mesh (data, fsdp, tensor) = {wanted} does not fit {devices} device(s); "
                f"use sizes whose product is {devices}, such as {', '.join(map(str, nearest))}"
            )
        return nearest[0]


def make_mesh(shape: MeshShape, devices: int = 0) -> Mesh | AbstractMesh:
    """A mesh of all hosts' devices or, to plan with, of a number of imagined `devices`."""
    if devices:
        return AbstractMesh(shape.sizes(devices), AXES, (AxisType.Auto,) * len(AXES))
    return Mesh(arrange(shape, jax.devices()), AXES)


def arrange(shape: MeshShape, devices: Sequence[jax.Device]) -> np.ndarray:
    """The devices along the axes, so that the axes that send the most get the fastest links.

    A GPU node is a slice, as is each part of a multislice TPU. The links between slices are slow,
    so the data axis crosses them if it can, and the tensor axis only if it must.
    """
    sizes = shape.sizes(len(devices))
    slices = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len({*slices.values()}) > 1:
        # Nodes with unequal numbers of GPUs form no grid.
        return np.reshape(np.array(devices), sizes)
    if len(slices) == 1:
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in sizes:
        across.append(math.gcd(size, len(slices) // math.prod(across)))
    within = [size // count for size, count in zip(sizes, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def mesh_of(devices: list[jax.Device]) -> Mesh:
    return Mesh(np.array(devices).reshape(-1, 1, 1), AXES)


def state_shardings(tree: PyTree, mesh: Mesh | AbstractMesh) -> PyTree:
    """Parameters split along their `tensor_axis`, if they have one, and again over the FSDP axis.

    FSDP takes the longest dimension that it divides. An axis that divides none is left out.
    """

    def sharding(array: jax.ShapeDtypeStruct) -> NamedSharding:
        at = getattr(array, "tensor_axis", None)
        spec: list[tuple[str, ...]] = [()] * array.ndim
        sizes = list(array.shape)
        if at is not None and mesh.shape["tensor"] > 1 and sizes[at] % mesh.shape["tensor"] == 0:
            spec[at], sizes[at] = ("tensor",), sizes[at] // mesh.shape["tensor"]
        if any(sizes := [size * (size % mesh.shape["fsdp"] == 0) for size in sizes]):
            spec[sizes.index(max(sizes))] += ("fsdp",)
        return NamedSharding(mesh, PartitionSpec(*(axes or None for axes in spec)))

    return jax.tree.map(sharding, tree)


def replicated(mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def row_sharding(mesh: Mesh | AbstractMesh, axis: int = 0) -> NamedSharding:
    """Rows, along `axis`, spread over the data and FSDP axes."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, ROWS))


def row_groups(mesh: Mesh | AbstractMesh) -> int:
    """Into how many parts the rows of a batch are split."""
    return math.prod(mesh.shape[axis] for axis in ROWS)


def place(tree: PyTree, shardings: PyTree) -> PyTree:
    """Copies of arrays on a mesh. Each host sends its own devices their shards and no more."""

    def one(sharding: NamedSharding, array: Any) -> Array:
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding, may_alias=False)
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            # One at a time: dozens of collectives in flight can deadlock JAX's CPU client.
            return jax.device_put(array, sharding, may_alias=False).block_until_ready()
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    return jax.tree.map(
        lambda sharding, part: jax.tree.map(functools.partial(one, sharding), part), shardings, tree
    )


def _has_choice(mesh: AbstractMesh) -> bool:
    """False outside a mesh, on one device, and inside `on_each_device`."""
    return bool(mesh.auto_axes) and mesh.size > 1


def shard_rows(
    x: Shaped[Array, "rows ..."], *, split: int | None = None
) -> Shaped[Array, "rows ..."]:
    """Pins activations to their rows' devices, so that FSDP moves weights instead.

    Dimension `split` goes over the tensor axis if it divides. Outside a mesh this does nothing.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not _has_choice(mesh):
        return x
    spec: list[Any] = [ROWS] + [None] * (x.ndim - 1)
    if split is not None and x.shape[split] % mesh.shape["tensor"] == 0:
        spec[split] = "tensor"
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*spec))


def on_each_device(
    function: Callable[[PyTree, PyTree], PyTree], weights: PyTree, rows: PyTree
) -> PyTree:
    """Inside jit: each device that holds `weights` runs `function` alone on a share of `rows`.

    Its loops then end as soon as its own rows are done.
    """
    mesh = jax.typeof(jax.tree.leaves(weights)[0]).sharding.mesh
    if not _has_choice(mesh):
        return function(weights, rows)
    count, shared = len(jax.tree.leaves(rows)[0]), PartitionSpec(AXES)
    filled = jnp.arange(count + -count % mesh.size).clip(max=count - 1)
    results = jax.shard_map(
        function, mesh=mesh, in_specs=(PartitionSpec(), shared), out_specs=shared, check_vma=False
    )(weights, jax.tree.map(lambda array: array[filled], rows) if count % mesh.size else rows)
    return jax.tree.map(lambda array: array[:count], results)
