"""How each kind of device stores one layer's cached keys or values, and attends to them."""

import abc
import copy
import functools
import math
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from coins_jax.core.nn import cudnn
from coins_jax.core.nn.layers import MASKED, einsum
from coins_jax.core.parallel.mesh import backend
from coins_jax.models.backbone import BackboneConfig, Heads

Entries = Shaped[Array, "rows ..."]
Chunk = Float[Array, "tile heads chunk size"]
Bias = Float[Array, "tile length chunk"]


class Storage(abc.ABC):
    """For one pass of tokens that go to `places` of `rows`, and see the entries `visible`."""

    # The entries that are attended to together. A cache holds whole chunks.
    chunk: ClassVar[int]
    # The axis of the entries: before the heads or after them.
    axis: ClassVar[int] = 1
    layer: Int[Array, ""]

    def __init__(
        self,
        dtype: str,
        rows: Int[Array, " tile"],
        places: Int[Array, "#tile length"],
        visible: Bool[Array, "tile length entries"],
        cached_rows: int,
    ):
        self.dtype, self.rows, self.places, self.visible = dtype, rows, places, visible

    @classmethod
    def empty(cls, config: BackboneConfig, rows: int, entries: int) -> Entries:
        shape = [rows, *config.cache_shape]
        shape.insert(cls.axis, entries)
        return jnp.zeros(shape, config.dtype)

    def of_layer(self, layer: Int[Array, ""]) -> Self:
        """For entries that have an axis of layers before their rows."""
        other = copy.copy(self)
        other.layer = layer
        return other

    def write(self, cached: Entries, new: Heads) -> Entries:
        """All rows, in their order, write at the same places: no scatter, which TPUs do slowly."""
        new = jnp.moveaxis(new.astype(self.dtype), 1, self.axis)
        return lax.dynamic_update_slice_in_dim(cached, new, self.places[0, 0], self.axis)

    @abc.abstractmethod
    def attend(self, query: Heads, keys: Entries, values: Entries) -> Heads: ...


class Fused(Storage):
    """In the layout that cuDNN reads."""

    chunk = 64

    def attend(self, query: Heads, keys: Entries, values: Entries) -> Heads:
        ends = jnp.full(len(query), self.places[0, -1] + 1)
        return cudnn.attention(query, keys, values, self.visible[:, None], ends)


class HeadsFirst(Storage):
    """In the layout that a matrix product reads, and read only as far as it is filled."""

    chunk, axis = 128, 2

    def attend(self, query: Heads, keys: Entries, values: Entries) -> Heads:
        def read(index: Array) -> tuple[Chunk, Chunk, Bias]:
            key, value, visible = (
                lax.dynamic_slice_in_dim(array, index * self.chunk, self.chunk, axis=2)
                for array in (keys, values, self.visible)
            )
            return key, value, jnp.where(visible, 0, MASKED)

        chunks = self.places[0, -1] // self.chunk + 1
        return _attend_in_chunks(query, keys.shape[1], self.dtype, read, chunks)


class Tiled(Storage):
    """A CPU takes any rows, and gathers their visible entries into its own cache."""

    chunk = 16

    def __init__(self, dtype: str, rows: Array, places: Array, visible: Array, cached_rows: int):
        super().__init__(dtype, rows, places, visible, cached_rows)
        size, self.readers = self.chunk, rows
        if cached_rows == 1:
            # The whole tile reads one row, so it is gathered once, and in fewer steps.
            visible = jnp.pad(lax.collapse(visible, 0, 2), [(0, 0), (0, -visible.shape[2] % 64)])
            size, self.readers, visible = 64, jnp.zeros(1, int), visible[None]
        tile, length, capacity = visible.shape
        # Most generated entries belong to beams long dropped: list those that are still read.
        needed = visible.any(1)
        listed = jax.vmap(functools.partial(jnp.nonzero, size=capacity, fill_value=capacity))
        (entries,) = listed(needed)
        visible = jnp.take_along_axis(visible, entries[:, None], 2, mode="fill", fill_value=False)
        bias = jnp.where(visible, 0, MASKED).reshape(tile, length, -1, size)
        self.entries = entries.reshape(tile, -1, size).swapaxes(0, 1)
        self.bias, self.chunks = bias.transpose(2, 0, 1, 3), -(-needed.sum(1).max() // size)

    @classmethod
    def empty(cls, config: BackboneConfig, rows: int, entries: int) -> Entries:
        # A CPU would convert a whole bfloat16 array to float32 and back for each write.
        stored = "uint16" if config.dtype == "bfloat16" else config.dtype
        return jnp.zeros((config.layers, rows, entries, *config.cache_shape), stored)

    def write(self, cached: Entries, new: Heads) -> Entries:
        new = new.astype(self.dtype).view(cached.dtype)
        return cached.at[self.layer, self.rows[:, None], self.places].set(new, mode="drop")

    def attend(self, query: Heads, keys: Entries, values: Entries) -> Heads:
        def read(index: Array) -> tuple[Chunk, Chunk, Bias]:
            at = self.layer, self.readers[:, None], self.entries[index]
            key, value = (
                cached.at[at].get(mode="clip").swapaxes(1, 2).view(self.dtype)
                for cached in (keys, values)
            )
            return key, value, self.bias[index]

        joined = query.reshape(len(self.readers), -1, *query.shape[2:])
        found = _attend_in_chunks(joined, keys.shape[3], "float32", read, self.chunks)
        return found.reshape(query.shape)


def in_tiles() -> bool:
    """A CPU skips all padding. On an accelerator the loops for that cost more than they save."""
    return backend() == "cpu"


def storage_for(config: BackboneConfig) -> type[Storage]:
    if in_tiles():
        return Tiled
    return Fused if cudnn.serves(config.dtype, config.cache_shape[1]) else HeadsFirst


def _attend_in_chunks(
    query: Heads,
    kv_heads: int,
    dtype: str,
    read: Callable[[Array], tuple[Chunk, Chunk, Bias]],
    chunks: Int[Array, ""],
) -> Heads:
    """Attention over so many `chunks`, with a running softmax."""
    tile, length, heads, size = query.shape
    # Query heads that share their keys are laid end to end, so that the keys are read once.
    query = query.swapaxes(1, 2).reshape(tile, kv_heads, -1, size) / math.sqrt(size)

    def add_chunk(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (peak, total, output), (keys, values, bias) = carry, read(index)
        scores = einsum("rhqd,rhkd->rhqk", dtype, query, keys)
        scores += jnp.tile(bias, (1, heads // kv_heads, 1))[:, None]
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        update = einsum("rhqk,rhkd->rhqd", dtype, weights, values)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), output * decay + update

    zero = jnp.zeros_like(query[..., :1])
    start = zero + MASKED, zero, jnp.zeros_like(query)
    _, total, output = lax.fori_loop(0, chunks, add_chunk, start)
    return (output / total).reshape(tile, heads, length, size).swapaxes(1, 2)
