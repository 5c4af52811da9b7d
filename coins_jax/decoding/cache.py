"""A backbone's key-value cache, and attention over it.

Each row has one append-only cache for all its beams: the prompt once, then one entry a beam and
step. A beam's state is just the mask of the entries that it descends from, so nothing is copied
when beams are reordered. A row's arithmetic does not depend on the rows beside it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from coins_jax.core.nn.attention import attention
from coins_jax.core.nn.layers import MASKED, Dropout, einsum
from coins_jax.core.parallel.mesh import backend
from coins_jax.models.backbone import Backbone, Context, Heads

Entries = Shaped[Array, "rows entries heads size"]
Cache = list[tuple[Entries, Entries]]
# Attends from queries to one layer's cached keys and values.
Reader = Callable[[Heads, Entries, Entries], Heads]

PROMPT_CHUNK = 16  # Prompt tokens of one row that are read together.
KEY_CHUNK = 16  # Cache entries that are attended to together, and stay in a CPU's own cache.
# Tokens that a CPU runs together. Few keep it nearly busy, and small tiles waste little.
PROMPT_TILE, SEARCH_TILE = 320, 160


def in_tiles() -> bool:
    """A CPU skips all padding. On an accelerator the loops for that cost more than they save."""
    return backend() == "cpu"


def _attend_in_chunks(
    query: Heads,
    keys: Entries,
    values: Entries,
    *,
    dtype: str,
    rows: Int[Array, " tile"],
    entries: Int[Array, "chunks tile chunk"],
    bias: Float[Array, "chunks tile length chunk"],
    chunks: Int[Array, ""],
) -> Heads:
    """Attention over the first `chunks` of `entries`, with a running softmax."""
    (tile, length, heads, size), shared = query.shape, keys.shape[2]
    # Query heads that share their keys are laid end to end, so that the keys are read once.
    query = query.swapaxes(1, 2).reshape(tile, shared, -1, size) / math.sqrt(size)

    def read(cached: Entries, chunk: Array) -> Float[Array, "tile heads chunk size"]:
        found = cached.at[rows[:, None], entries[chunk]].get(mode="clip")
        return found.swapaxes(1, 2).view(dtype)

    def add_chunk(chunk: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, output = carry
        scores = einsum("rhqd,rhkd->rhqk", "float32", query, read(keys, chunk))
        scores += jnp.tile(bias[chunk], (1, heads // shared, 1))[:, None]
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        update = einsum("rhqk,rhkd->rhqd", "float32", weights, read(values, chunk))
        return new_peak, total * decay + weights.sum(-1, keepdims=True), output * decay + update

    zero = jnp.zeros_like(query[..., :1])
    start = zero + MASKED, zero, jnp.zeros_like(query)
    _, total, output = lax.fori_loop(0, chunks, add_chunk, start)
    return (output / total).reshape(tile, heads, length, size).swapaxes(1, 2)


def _sparse_reader(
    rows: Int[Array, " tile"], visible: Bool[Array, "tile length entries"], dtype: str
) -> Reader:
    tile, length, capacity = visible.shape
    # Most generated entries belong to beams long dropped: list those that are still read.
    needed = visible.any(1)
    entries = jax.vmap(lambda row: jnp.nonzero(row, size=capacity, fill_value=capacity)[0])(needed)
    visible = jnp.take_along_axis(visible, entries[:, None], 2, mode="fill", fill_value=False)
    bias = jnp.where(visible, 0, MASKED)
    return functools.partial(
        _attend_in_chunks,
        dtype=dtype,
        rows=rows,
        entries=entries.reshape(tile, -1, KEY_CHUNK).swapaxes(0, 1),
        bias=bias.reshape(tile, length, -1, KEY_CHUNK).transpose(2, 0, 1, 3),
        chunks=-(-needed.sum(1).max() // KEY_CHUNK),
    )


def _dense_reader(visible: Bool[Array, "rows length entries"]) -> Reader:
    """For all rows of the cache, in their order."""
    ends = jnp.where(visible.any(1), jnp.arange(visible.shape[2]), 0).max(1) + 1

    def read(query: Heads, keys: Entries, values: Entries) -> Heads:
        return attention(query, keys, values, visible, keys.dtype.name, Dropout(), ends)

    return read


def append(
    model: Backbone,
    cache: Cache,
    rows: Int[Array, " tile"],
    tokens: Int[Array, "tile length"],
    positions: Int[Array, "tile length"],
    places: Int[Array, "tile length"],
    visible: Bool[Array, "tile length entries"],
) -> tuple[Float[Array, "tile length width"], Cache]:
    """Runs `tokens`, which are cached at `places` of `rows` and see the entries `visible`."""
    dtype = model.config.dtype
    read = _sparse_reader(rows, visible, dtype) if in_tiles() else _dense_reader(visible)

    # Jitted so that it is traced once for all layers, which saves each command seconds.
    @jax.jit
    def through(block: Any, x: Array, entries: Sequence[Entries]) -> tuple[Array, tuple]:
        def attend(query: Heads, key: Heads, value: Heads) -> Heads:
            nonlocal entries
            entries = [
                old.at[rows[:, None], places].set(new.astype(dtype).view(old.dtype), mode="drop")
                for old, new in zip(entries, (key, value), strict=True)
            ]
            return read(query, *entries)

        return block(x, Context(positions, attend, Dropout())), tuple(entries)

    x, cache = model.embed(jnp.maximum(tokens, 0), positions, Dropout()), list(cache)
    for layer, block in enumerate(model.blocks):
        x, cache[layer] = through(block, x, cache[layer])
    return model.final_norm(x), cache


def read_prompts(
    model: Backbone, prompts: Int[Array, "rows length"], lengths: Int[Array, " rows"], capacity: int
) -> Cache:
    """A cache of `capacity` entries a row, holding the first `lengths` tokens of each prompt."""
    config = model.config
    shape = len(prompts), capacity, *config.cache_shape
    # A CPU keeps bfloat16 entries as integers. It would convert a whole bfloat16 array to float32
    # and back for each write.
    stored = "uint16" if in_tiles() and config.dtype == "bfloat16" else config.dtype
    empty = [(jnp.zeros(shape, stored),) * 2] * config.layers

    def read(rows: Int[Array, " tile"], places: Int[Array, "tile length"], cache: Cache) -> Cache:
        tokens = prompts.at[rows[:, None], places].get(mode="clip")
        visible = jnp.arange(capacity) <= places[..., None]
        return append(model, cache, rows, tokens, places, places, visible)[1]

    if not in_tiles():
        rows, places = jnp.indices(prompts.shape)
        return read(rows[:, 0], places, empty)

    starts = jnp.arange(0, prompts.shape[1], PROMPT_CHUNK)
    has_tokens = starts < lengths[:, None]
    # A chunk follows the earlier chunks of its row, in the same tile or one before.
    tile = min(PROMPT_TILE // PROMPT_CHUNK, 4 * len(prompts))
    queue = jnp.nonzero(has_tokens, size=has_tokens.size + tile, fill_value=(len(prompts), 0))

    def read_tile(index: Array, cache: Cache) -> Cache:
        rows, chunks = (lax.dynamic_slice_in_dim(part, index * tile, tile) for part in queue)
        return read(rows, starts[chunks][:, None] + jnp.arange(PROMPT_CHUNK), cache)

    return lax.fori_loop(0, -(-has_tokens.sum() // tile), read_tile, empty)
