"""GPT-2 behind the beam search: prompts, the key-value cache and the step function.

Each row has one append-only cache for all its beams: the prompt once, then one entry a beam and
step. A beam's state is just the mask of the entries that it descends from, so nothing is copied
when beams are reordered. A row's arithmetic does not depend on the rows beside it.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from coins_jax.beam import Draws, Hypotheses, Repeats, beam_search
from coins_jax.core.attention import attention
from coins_jax.core.batching import round_up
from coins_jax.core.layers import MASKED, Dropout, contract
from coins_jax.core.mesh import backend
from coins_jax.gpt2 import GPT2, Block, Heads
from coins_jax.layouts import PAD, Markers

Entries = Shaped[Array, "rows entries heads size"]
Cache = list[tuple[Entries, Entries]]
# Attends from queries to one layer's cached keys and values.
Reader = Callable[[Heads, Entries, Entries], Heads]

PROMPT_CHUNK = 16  # Prompt tokens of one row that are read together.
KEY_CHUNK = 16  # Cache entries that are attended to together, and stay in a CPU's own cache.
# Tokens that a CPU runs together. Few keep it nearly busy, and small tiles waste little.
PROMPT_TILE, SEARCH_TILE = 320, 160


def _in_tiles() -> bool:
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
    query = query.swapaxes(1, 2) / math.sqrt(query.shape[-1])

    def read(cached: Entries, chunk: Array) -> Float[Array, "tile heads chunk size"]:
        found = cached.at[rows[:, None], entries[chunk]].get(mode="clip")
        return found.swapaxes(1, 2).view(dtype)

    def add_chunk(chunk: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, output = carry
        scores = contract("rhqd,rhkd->rhqk", "float32", query, read(keys, chunk))
        scores += bias[chunk][:, None]
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        update = contract("rhqk,rhkd->rhqd", "float32", weights, read(values, chunk))
        return new_peak, total * decay + weights.sum(-1, keepdims=True), output * decay + update

    zero = jnp.zeros_like(query[..., :1])
    start = zero + MASKED, zero, jnp.zeros_like(query)
    _, total, output = lax.fori_loop(0, chunks, add_chunk, start)
    return (output / total).swapaxes(1, 2)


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


def _append(
    model: GPT2,
    cache: Cache,
    rows: Int[Array, " tile"],
    tokens: Int[Array, "tile length"],
    positions: Int[Array, "tile length"],
    places: Int[Array, "tile length"],
    visible: Bool[Array, "tile length entries"],
) -> tuple[Float[Array, "tile length width"], Cache]:
    """Runs `tokens`, which are cached at `places` of `rows` and see the entries `visible`."""
    dtype = model.config.dtype
    read = _sparse_reader(rows, visible, dtype) if _in_tiles() else _dense_reader(visible)

    # Jitted so that it is traced once for all layers, which saves each command seconds.
    @jax.jit
    def through(block: Block, x: Array, entries: Sequence[Entries]) -> tuple[Array, tuple]:
        def attend(query: Heads, key: Heads, value: Heads) -> Heads:
            nonlocal entries
            entries = [
                old.at[rows[:, None], places].set(new.astype(dtype).view(old.dtype), mode="drop")
                for old, new in zip(entries, (key, value), strict=True)
            ]
            return read(query, *entries)

        return block(x, attend, Dropout()), tuple(entries)

    x, cache = model.embed(jnp.maximum(tokens, 0), positions), list(cache)
    for layer, block in enumerate(model.blocks):
        x, cache[layer] = through(block, x, cache[layer])
    return model.final_norm(x), cache


def _read_prompts(
    model: GPT2, prompts: Int[Array, "rows length"], lengths: Int[Array, " rows"], capacity: int
) -> Cache:
    """A cache of `capacity` entries a row, holding the first `lengths` tokens of each prompt."""
    config = model.config
    shape = len(prompts), capacity, config.heads, config.width // config.heads
    # As bits: to write into a bfloat16 array, a CPU would widen and narrow all of it at each step.
    stored = "uint16" if _in_tiles() and config.dtype == "bfloat16" else config.dtype
    empty = [(jnp.zeros(shape, stored),) * 2] * config.layers

    def read(rows: Int[Array, " tile"], places: Int[Array, "tile length"], cache: Cache) -> Cache:
        tokens = prompts.at[rows[:, None], places].get(mode="clip")
        visible = jnp.arange(capacity) <= places[..., None]
        return _append(model, cache, rows, tokens, places, places, visible)[1]

    if not _in_tiles():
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


def generate(
    model: GPT2,
    prompts: Int[Array, "rows length"],
    marks: Markers,
    *,
    limit: int,
    beam: int,
    rules: bool,
    head: Callable[[Int[Array, " tile"], Float[Array, "tile beam width"]], Array] | None = None,
    keep: int = 1,
    draws: Draws | None = None,
    penalty: float = 0,
) -> Hypotheses:
    """Continues each right-padded prompt; a row of padding is left alone.

    Added tokens are banned, except `[RULE]` when writing `rules`. A `head` turns some rows' final
    states into log-probabilities, in place of the model's own. `keep` and `draws` are the search's.
    `penalty` is for repeating the story, which in a prompt runs from `[SOS]` on.
    """
    lengths = (prompts != PAD).sum(1)
    # The prompt's last token is the search's first step, which gives the first logits.
    cached = jnp.maximum(lengths - 1, 0)
    capacity = round_up(prompts.shape[1] + beam * (limit + 1), KEY_CHUNK)
    entries = jnp.arange(capacity)

    def step(
        rows: Int[Array, " tile"],
        position: Int[Array, ""],
        tokens: Int[Array, "tile beam"],
        ancestors: Bool[Array, "tile beam entries"],
        cache: Cache,
    ) -> tuple[Float[Array, "tile beam vocab"], Array, Cache]:
        start = cached.at[rows].get(mode="clip")[:, None]
        places = start + position * beam + jnp.arange(beam)
        real = (rows < len(prompts))[:, None, None]
        ancestors = ancestors & real | (entries == places[..., None])
        states, cache = _append(model, cache, rows, tokens, start + position, places, ancestors)
        log_probs = head(rows, states) if head else jax.nn.log_softmax(model.logits(states))
        return log_probs, ancestors, cache

    vocabulary = jnp.arange(model.config.table_rows)
    unwanted = [token for token in marks.added if not (rules and token == marks.rule)]
    story = jnp.where(jnp.cumsum(prompts == marks.sos, axis=1) > 0, prompts, PAD)
    return beam_search(
        step,
        cache=_read_prompts(model, prompts, cached, capacity),
        state=entries < cached[:, None],
        first=prompts[jnp.arange(len(prompts)), cached],
        active=lengths > 0,
        banned=jnp.isin(vocabulary, jnp.array(unwanted)) | (vocabulary >= model.config.vocab_size),
        end=marks.end,
        width=beam,
        limit=limit,
        tile=max(1, SEARCH_TILE // beam) if _in_tiles() else None,
        keep=keep,
        draws=draws,
        repeats=Repeats(story, penalty) if penalty else None,
    )
