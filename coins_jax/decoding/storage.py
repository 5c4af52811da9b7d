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

from coins_jax.core.nn import cudnn, stacks
from coins_jax.core.nn.layers import MASKED, einsum
from coins_jax.core.parallel.mesh import backend
from coins_jax.models.backbone import BackboneConfig, Heads

Entries = Shaped[Array, "rows ..."]
Chunk = Float[Array, "tile heads chunk size"]
# The queries of the heads that share their keys are laid end to end, so that those are read once.
Queries = Float[Array, "tile heads queries size"]
Weights = Float[Array, "tile heads queries chunk"]
Bias = Float[Array, "tile length chunk"]
# For a chunk's number and the queries: their scores, the mask, and what weighs the chunk's values.
Read = Callable[[Array, Queries], tuple[Weights, Bias, Callable[[Weights], Queries]]]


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
        return jnp.zeros(shape, config.cache_dtype)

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
        def read(index: Array, queries: Queries) -> tuple[Weights, Bias, Callable]:
            key, value, visible = (
                lax.dynamic_slice_in_dim(array, index * self.chunk, self.chunk, axis=2)
                for array in (keys, values, self.visible)
            )
            return _products(self.dtype, queries, key, value, jnp.where(visible, 0, MASKED))

        chunks = self.places[0, -1] // self.chunk + 1
        return _attend_in_chunks(query, keys.shape[1], read, chunks)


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
        stored = "uint16" if config.cache_dtype == "bfloat16" else config.cache_dtype
        return jnp.zeros((config.layers, rows, entries, *config.cache_shape), stored)

    def write(self, cached: Entries, new: Heads) -> Entries:
        new = new.astype(self.dtype).view(cached.dtype)
        return cached.at[self.layer, self.rows[:, None], self.places].set(new, mode="drop")

    def attend(self, query: Heads, keys: Entries, values: Entries) -> Heads:
        def read(index: Array, queries: Queries) -> tuple[Weights, Bias, Callable]:
            at = self.layer, self.readers[:, None], stacks.item(self.entries, index)
            key, value = (
                cached.at[at].get(mode="clip").swapaxes(1, 2).view(self.dtype)
                for cached in (keys, values)
            )
            return _products("float32", queries, key, value, stacks.item(self.bias, index))

        def read_in_place(index: Array, queries: Queries) -> tuple[Weights, Bias, Callable]:
            """Sums that XLA fuses with their gathers. It would not for a second query."""
            at = self.layer, self.readers[:, None], stacks.item(self.entries, index)
            at = lax.optimization_barrier(jnp.ravel_multi_index(at, keys.shape[:3], mode="clip"))

            def get(cached: Entries, *where: Array | slice) -> Array:
                found = lax.collapse(cached, 0, 3).at[where].get(mode="promise_in_bounds")
                return found.view(self.dtype).astype(jnp.float32)

            def weigh(weights: Weights) -> Queries:
                weights = lax.optimization_barrier(weights)
                terms = (
                    weights[..., n, None] * get(values, at[:, n])[:, :, None]
                    for n in range(at.shape[1])
                )
                return functools.reduce(jnp.add, terms)

            # Each head is folded to the width of a vector register before it is summed.
            size, step = queries.shape[3], math.gcd(queries.shape[3], 16)
            parts = (slice(start, start + step) for start in range(0, size, step))
            folded = sum(queries[:, None, :, 0, p] * get(keys, at, slice(None), p) for p in parts)
            scores = lax.optimization_barrier(folded).sum(3).swapaxes(1, 2)[:, :, None]
            return scores, stacks.item(self.bias, index), weigh

        joined = query.reshape(len(self.readers), -1, *query.shape[2:])
        is_alone = joined.shape[1:3] == (1, keys.shape[3])
        found = _attend_in_chunks(
            joined, keys.shape[3], read_in_place if is_alone else read, self.chunks
        )
        return found.reshape(query.shape)


def in_tiles() -> bool:
    """A CPU skips all padding. On an accelerator the loops for that cost more than they save."""
    return backend() == "cpu"


def storage_for(config: BackboneConfig) -> type[Storage]:
    if in_tiles():
        return Tiled
    return Fused if cudnn.serves(config.dtype, config.cache_shape[1]) else HeadsFirst


def _products(
    dtype: str, queries: Queries, keys: Chunk, values: Chunk, bias: Bias
) -> tuple[Weights, Bias, Callable[[Weights], Queries]]:
    scores = einsum("rhqd,rhkd->rhqk", dtype, queries, keys)
    return scores, bias, lambda weights: einsum("rhqk,rhkd->rhqd", dtype, weights, values)


def _exp(x: Weights) -> Weights:
    """A CPU vectorises it only along a longer axis than a chunk's."""
    apart = lax.optimization_barrier if in_tiles() else lambda array: array
    return apart(jnp.exp(apart(x.ravel()))).reshape(x.shape)


def _attend_in_chunks(query: Heads, kv_heads: int, read: Read, chunks: Int[Array, ""]) -> Heads:
    """Attention over so many `chunks`, with a running softmax."""
    tile, length, heads, size = query.shape
    query = query.swapaxes(1, 2).reshape(tile, kv_heads, -1, size) / math.sqrt(size)

    def add_chunk(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (peak, total, output), (scores, bias, weigh) = carry, read(index, query)
        scores += jnp.tile(bias, (1, heads // kv_heads, 1))[:, None]
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = _exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        return new_peak, total, output * decay + weigh(weights)

    zero = jnp.zeros_like(query[..., :1])
    start = zero + MASKED, zero, jnp.zeros_like(query)
    _, total, output = lax.fori_loop(0, chunks, add_chunk, start)
    return (output / total).reshape(tile, heads, length, size).swapaxes(1, 2)
