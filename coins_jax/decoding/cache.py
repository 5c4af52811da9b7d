"""A backbone's key-value cache: running tokens through it, and filling it with prompts.

Each row has one append-only cache for all its beams: the prompt once, then one entry a beam and
step. A beam's state is just the mask of the entries that it descends from, so nothing is copied
when beams are reordered. A row's arithmetic does not depend on the rows beside it. Several prompts
of one story can be lanes of one row, which holds what they start with only once.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from coins_jax import layouts
from coins_jax.core.nn import stacks
from coins_jax.core.nn.layers import Dropout
from coins_jax.core.training.batching import round_up
from coins_jax.decoding.storage import Entries, Storage, in_tiles, storage_for
from coins_jax.layouts import PAD
from coins_jax.models.backbone import Backbone, BackboneConfig, Context, Heads

# Keys and values: of each layer or, on a CPU, of all in one pair.
Cache = list[tuple[Entries, Entries]]

# Prompt tokens of one row that are read together, on a CPU and on an accelerator.
TILED_CHUNK, DENSE_CHUNK = 16, 32
# Tokens that a CPU runs together. Few keep it nearly busy, and small tiles waste little.
PROMPT_TILE, SEARCH_TILE = 320, 160


class Lanes(NamedTuple):
    """So many successive prompts share a row. Either all of them hold tokens, or none."""

    width: int = 1
    # A bound on the tokens that they have beyond the longest of them, once starts are shared.
    extra: int = 0


ALONE = Lanes()


class Merged(NamedTuple):
    """Each row's prompts as the nodes of a `layouts.Tree`."""

    tokens: Int[Array, "rows nodes"]
    positions: Int[Array, "rows nodes"]
    # The first and the last lane that a node belongs to.
    first: Int[Array, "rows nodes"]
    last: Int[Array, "rows nodes"]
    # Of each token.
    node: Int[Array, "rows lanes length"]

    @classmethod
    def of(cls, prompts: Int[Array, "prompts length"], lanes: Lanes, entries: int) -> Self:
        """Without each prompt's last token, which predicts nothing that is known."""
        starts = jnp.where(jnp.roll(prompts, -1, axis=1).at[:, -1].set(PAD) == PAD, PAD, prompts)

        def merge(row: Int[Array, "lanes length"]) -> tuple[Array, ...]:
            is_node, node, last = layouts.tree(row)
            lane, position = jnp.indices(row.shape)
            parts = (jnp.where(is_node, each, PAD).ravel() for each in (row, position, lane, last))
            return *(layouts.squeeze(part, entries) for part in parts), node

        return cls(*jax.vmap(merge)(starts.reshape(-1, lanes.width, starts.shape[1])))

    @property
    def lengths(self) -> Int[Array, " rows"]:
        return (self.tokens != PAD).sum(1)

    @property
    def of_each_lane(self) -> Bool[Array, "prompts nodes"]:
        lane = jnp.arange(self.node.shape[1])[:, None]
        return lax.collapse((self.first[:, None] <= lane) & (lane <= self.last[:, None]), 0, 2)


def capacity(config: BackboneConfig, prompt: int, beam: int, limit: int) -> int:
    """The entries that a row's search can need. `beam` counts those of all its lanes."""
    return round_up(prompt + beam * (limit + 1), storage_for(config).chunk)


class Reader:
    """Runs tokens through a model and its cache. It is made inside jit, before any loop."""

    def __init__(self, model: Backbone):
        self.model, self.config = model, model.config
        # On an accelerator each branch would wait for the host, so its layers are unrolled.
        self.block = stacks.stack(list(model.blocks)) if in_tiles() else None

    def empty(self, rows: int, entries: int) -> Cache:
        pair = (storage_for(self.config).empty(self.config, rows, entries),) * 2
        return [pair] * (1 if self.block else self.config.layers)

    def append(
        self,
        cache: Cache,
        rows: Int[Array, " tile"],
        tokens: Int[Array, "tile length"],
        positions: Int[Array, "tile length"],
        places: Int[Array, "#tile length"],
        visible: Bool[Array, "tile length entries"],
    ) -> tuple[Float[Array, "tile length width"], Cache]:
        """Runs `tokens`, which are cached at `places` of `rows` and see the entries `visible`."""
        model, count = self.model, cache[0][0].shape[1 if self.block else 0]
        storage = storage_for(self.config)(self.config.cache_dtype, rows, places, visible, count)

        def through(storage: Storage, block: Any, x: Array, entries: Sequence[Entries]) -> tuple:
            def attend(query: Heads, key: Heads, value: Heads) -> Heads:
                nonlocal entries
                entries = [*map(storage.write, entries, (key, value))]
                return storage.attend(query, *entries)

            return block(x, Context(positions, attend, Dropout())), tuple(entries)

        x, cache = model.embed(jnp.maximum(tokens, 0), positions, Dropout()), list(cache)
        if block_at := self.block:
            x, cache[0] = lax.fori_loop(
                0,
                self.config.layers,
                lambda layer, carry: through(storage.of_layer(layer), block_at(layer), *carry),
                (x, cache[0]),
            )
        else:
            # Jitted so that it is traced once for all layers, which saves each command seconds.
            run = jax.jit(functools.partial(through, storage))
            for layer, block in enumerate(model.blocks):
                x, cache[layer] = run(block, x, cache[layer])
        return model.final_norm(x), cache

    def append_to_lanes(
        self, cache: Cache, rows: Int[Array, " tile"], lanes: int, *inputs: Array
    ) -> tuple[Float[Array, "tile length width"], Cache]:
        """As `append`, where `rows` counts lanes. An accelerator has them all, in their order."""
        if in_tiles():
            return self.append(cache, rows // lanes, *inputs)
        joined = (each.reshape(-1, lanes * each.shape[1], *each.shape[2:]) for each in inputs)
        states, cache = self.append(cache, rows[::lanes], *joined)
        return states.reshape(len(rows), -1, states.shape[2]), cache


def read_prompts(
    reader: Reader, merged: Merged, *, keep_states: bool = False
) -> tuple[Cache, Float[Array, "rows nodes width"] | None]:
    """A cache that holds the nodes and, if wanted, their final states."""
    config, (count, entries), lengths = reader.config, merged.tokens.shape, merged.lengths
    empty = reader.empty(count, entries)
    start = empty, jnp.zeros((count, entries, config.width)) if keep_states else None

    def read(rows: Int[Array, " tile"], places: Int[Array, "#tile length"], carry: tuple) -> tuple:
        cache, states = carry
        at = rows[:, None], jnp.broadcast_to(places, (len(rows), places.shape[1]))
        tokens, positions, first = (jnp.maximum(a.at[at].get(mode="clip"), 0) for a in merged[:3])
        in_lane = first[..., None] <= merged.last.at[rows].get(mode="clip")[:, None]
        visible = (jnp.arange(entries) <= at[1][..., None]) & in_lane
        found, cache = reader.append(cache, rows, tokens, positions, places, visible)
        return cache, states.at[at].set(found, mode="drop") if keep_states else None

    def read_columns(index: Array, carry: tuple) -> tuple:
        return read(jnp.arange(count), index * DENSE_CHUNK + jnp.arange(DENSE_CHUNK)[None], carry)

    if not in_tiles():
        return lax.fori_loop(0, -(-lengths.max() // DENSE_CHUNK), read_columns, start)

    starts = jnp.arange(0, entries, TILED_CHUNK)
    has_tokens = starts < lengths[:, None]
    # A chunk follows the earlier chunks of its row, in the same tile or one before.
    tile = min(PROMPT_TILE // TILED_CHUNK, 4 * count)
    queue = jnp.nonzero(has_tokens, size=has_tokens.size + tile, fill_value=(count, 0))

    def read_tile(index: Array, carry: tuple) -> tuple:
        rows, chunks = (lax.dynamic_slice_in_dim(part, index * tile, tile) for part in queue)
        return read(rows, starts[chunks][:, None] + jnp.arange(TILED_CHUNK), carry)

    return lax.fori_loop(0, -(-has_tokens.sum() // tile), read_tile, start)


def log_probabilities(
    model: Backbone,
    sequences: Int[Array, "sequences length"],
    wanted: Bool[Array, "sequences length"],
    lanes: Lanes,
) -> Float[Array, "sequences length"]:
    """Of each `wanted` token, and 0 elsewhere. No other token gets logits."""
    entries = capacity(model.config, sequences.shape[1] + lanes.extra, 0, 0)
    merged = Merged.of(sequences, lanes, entries)
    _, states = read_prompts(Reader(model), merged, keep_states=True)
    assert states is not None
    nodes, count = lax.collapse(merged.node, 0, 2), len(sequences)
    tile = min(SEARCH_TILE, 8 * count) if in_tiles() else count
    queue = jnp.nonzero(wanted, size=wanted.size + tile, fill_value=(count, 1))

    def score_tile(index: Array, found: Array) -> Array:
        rows, places = (lax.dynamic_slice_in_dim(part, index * tile, tile) for part in queue)
        logits = model.logits(states[rows // lanes.width, nodes[rows, places - 1]])
        chosen = jax.nn.log_softmax(logits)[jnp.arange(tile), sequences[rows, places]]
        return found.at[rows, places].set(chosen, mode="drop")

    return lax.fori_loop(0, -(-wanted.sum() // tile), score_tile, jnp.zeros(wanted.shape))
