"""A backbone's key-value cache: running tokens through it, and filling it with prompts.

Each row has one append-only cache for all its beams: the prompt once, then one entry a beam and
step. A beam's state is just the mask of the entries that it descends from, so nothing is copied
when beams are reordered. A row's arithmetic does not depend on the rows beside it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from coins_jax.core.nn.layers import Dropout
from coins_jax.core.training.batching import round_up
from coins_jax.decoding.storage import Entries, in_tiles, storage_for
from coins_jax.models.backbone import Backbone, BackboneConfig, Context, Heads

Cache = list[tuple[Entries, Entries]]

# Prompt tokens of one row that are read together, on a CPU and on an accelerator.
TILED_CHUNK, DENSE_CHUNK = 16, 32
# Tokens that a CPU runs together. Few keep it nearly busy, and small tiles waste little.
PROMPT_TILE, SEARCH_TILE = 320, 160


def capacity(config: BackboneConfig, prompt: int, beam: int, limit: int) -> int:
    """The entries that a row's search can need."""
    return round_up(prompt + beam * (limit + 1), storage_for(config).chunk)


def append(
    model: Backbone,
    cache: Cache,
    rows: Int[Array, " tile"],
    tokens: Int[Array, "tile length"],
    positions: Int[Array, "tile length"],
    places: Int[Array, "#tile length"],
    visible: Bool[Array, "tile length entries"],
) -> tuple[Float[Array, "tile length width"], Cache]:
    """Runs `tokens`, which are cached at `places` of `rows` and see the entries `visible`."""
    storage = storage_for(model.config)(model.config.dtype, rows, places, visible)

    # Jitted so that it is traced once for all layers, which saves each command seconds.
    @jax.jit
    def through(block: Any, x: Array, entries: Sequence[Entries]) -> tuple[Array, tuple]:
        def attend(query: Heads, key: Heads, value: Heads) -> Heads:
            nonlocal entries
            entries = [*map(storage.write, entries, (key, value))]
            return storage.attend(query, *entries)

        return block(x, Context(positions, attend, Dropout())), tuple(entries)

    x, cache = model.embed(jnp.maximum(tokens, 0), positions, Dropout()), list(cache)
    for layer, block in enumerate(model.blocks):
        x, cache[layer] = through(block, x, cache[layer])
    return model.final_norm(x), cache


def read_prompts(
    model: Backbone, prompts: Int[Array, "rows length"], lengths: Int[Array, " rows"], entries: int
) -> Cache:
    """A cache of so many `entries` a row, holding the first `lengths` tokens of each prompt."""
    config, count = model.config, len(prompts)
    empty = [(storage_for(config).empty(config, count, entries),) * 2] * config.layers

    def read(rows: Int[Array, " tile"], places: Int[Array, "#tile length"], cache: Cache) -> Cache:
        positions = jnp.broadcast_to(places, (len(rows), places.shape[1]))
        tokens = prompts.at[rows[:, None], positions].get(mode="clip")
        visible = jnp.arange(entries) <= positions[..., None]
        return append(model, cache, rows, tokens, positions, places, visible)[1]

    def read_columns(index: Array, cache: Cache) -> Cache:
        return read(jnp.arange(count), index * DENSE_CHUNK + jnp.arange(DENSE_CHUNK)[None], cache)

    if not in_tiles():
        return lax.fori_loop(0, -(-lengths.max() // DENSE_CHUNK), read_columns, empty)

    starts = jnp.arange(0, prompts.shape[1], TILED_CHUNK)
    has_tokens = starts < lengths[:, None]
    # A chunk follows the earlier chunks of its row, in the same tile or one before.
    tile = min(PROMPT_TILE // TILED_CHUNK, 4 * count)
    queue = jnp.nonzero(has_tokens, size=has_tokens.size + tile, fill_value=(count, 0))

    def read_tile(index: Array, cache: Cache) -> Cache:
        rows, chunks = (lax.dynamic_slice_in_dim(part, index * tile, tile) for part in queue)
        return read(rows, starts[chunks][:, None] + jnp.arange(TILED_CHUNK), cache)

    return lax.fori_loop(0, -(-has_tokens.sum() // tile), read_tile, empty)
