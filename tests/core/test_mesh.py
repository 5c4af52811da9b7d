"""Meshes on stand-in devices with the attributes and topologies of real ones."""

import dataclasses
import itertools

import numpy as np
import pytest

from coins_jax.core.errors import UserError
from coins_jax.core.parallel import accelerators
from coins_jax.core.parallel.mesh import MeshShape, arrange
from coins_jax.core.workflow.selfcheck import _meshes


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    process_index: int
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


def gpu_nodes(*counts):
    nodes = np.repeat(range(len(counts)), counts).tolist()
    return [Device(n, "gpu", "NVIDIA H100 80GB HBM3", node, node) for n, node in enumerate(nodes)]


def tpu(kind, *torus, slices=1):
    places = itertools.product(range(slices), itertools.product(*map(range, torus)))
    return [Device(n, "tpu", kind, part, n // 4, at) for n, (part, at) in enumerate(places)]


TOPOLOGIES = {
    "two GPU nodes": gpu_nodes(8, 8),
    "v4-64": tpu("TPU v4", 2, 4, 4),
    "v5e-256": tpu("TPU v5 lite", 16, 16, 1),
    "v6e-16": tpu("TPU v6 lite", 4, 4, 1),
    "two slices": tpu("TPU v5 lite", 4, 4, 1, slices=2),
}


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_every_mesh_holds_each_device_once_and_keeps_heavy_traffic_inside_a_slice(name):
    devices = TOPOLOGIES[name]
    usual = [MeshShape(-1, 8, 1), MeshShape(-1, 1, 2), MeshShape(1, -1, 4)]
    for shape in usual + _meshes(len(devices)):
        grid = arrange(shape, devices)
        assert grid.shape == shape.sizes(len(devices))
        assert sorted(device.id for device in grid.flat) == list(range(len(devices)))
        slices = np.vectorize(lambda device: device.slice_index)(grid)
        assert not np.ptp(slices, axis=(1, 2) if len(grid) > 1 else 2).any()


def test_nodes_of_unequal_size_still_give_a_mesh():
    assert arrange(MeshShape(), gpu_nodes(4, 2)).shape == (6, 1, 1)


@pytest.mark.parametrize("name", ["v4-64", "v5e-256", "v6e-16"])
def test_a_tpus_type_tells_its_chips(name):
    devices = TOPOLOGIES[name]
    assert accelerators.parse(name) == (accelerators.of_kind(devices[0].device_kind), len(devices))


def test_other_names_of_accelerators():
    assert accelerators.parse("V5LITEPOD-16") == accelerators.parse("v5e-16")
    assert accelerators.parse("H100") == (accelerators.of_kind("NVIDIA H100 80GB HBM3"), 0)
    for name in ("h1000", "v4-7", "v5e-0"):
        with pytest.raises(UserError, match="use one like h100"):
            accelerators.parse(name)
