"""Batched beam search inside jit. It sees a step function, not a model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from coins_jax.core.nn.layers import at_places
from coins_jax.decoding.sampling import Sampling, Spread, sample_token, top_k
from coins_jax.layouts import PAD

# (rows, position, last tokens, per-beam state, cache) -> (log-probabilities, state, cache).
# `rows` are the batch's rows in this tile, by which the function finds its per-story constants;
# a row past the batch only fills the tile. The state follows its beam; the cache never moves.
Step = Callable[
    [Int[Array, " tile"], Int[Array, ""], Int[Array, "tile beam"], PyTree, PyTree],
    tuple[Float[Array, "tile beam vocab"], PyTree, PyTree],
]


class Repeats(NamedTuple):
    """A token costs `penalty` if it completes a trigram of `known` or of its own hypothesis."""

    known: Int[Array, "rows known"]
    penalty: float


class Decoder(NamedTuple):
    """A model as the search sees it, ready for the first step."""

    step: Step
    # The token that `step` sees first, and the rows that want any output.
    first: Int[Array, " rows"]
    active: Bool[Array, " rows"]
    # With a leading axis of rows.
    state: PyTree = None
    cache: PyTree = None
    # Running rows are gathered into tiles of this size, so that finished ones cost nothing.
    # Without it, every row keeps its place.
    tile: int | None = None


class Constraints(NamedTuple):
    """What may be written: 1 to `limit` tokens that are not `banned`, and then `end`."""

    end: int
    limit: int
    banned: Bool[Array, " vocab"]
    repeats: Repeats | None = None
    # For searches that spread: (rows, their tokens so far, some next tokens) -> the nats they cost.
    cost: Callable[[Array, Array, Array], Array] = lambda rows, written, tokens: 0 * tokens


class Strategy(NamedTuple):
    width: int
    # A row stops once no live hypothesis can beat one of its `keep` best.
    keep: int = 1
    # With this, a search of width 1 samples. Its score is still the model's own.
    sampling: Sampling | None = None
    # With this, a search of width 1 takes its own way among those with the same prompt.
    spread: Spread | None = None


class Hypotheses(NamedTuple):
    """Finished hypotheses, best first: tokens through the end token, then `PAD`.

    A score is the mean log-probability of those tokens, less any penalty for repeats, or -inf where
    no hypothesis is held.
    """

    tokens: Int[Array, "rows beam length"]
    scores: Float[Array, "rows beam"]

    def best(self, end: int) -> Int[Array, "rows length-1"]:
        """Without its end token."""
        tokens = self.tokens[:, 0, :-1]
        return jnp.where(tokens == end, PAD, tokens)


class _Beams(NamedTuple):
    tokens: Int[Array, "rows beam length"]
    last: Int[Array, "rows beam"]
    sums: Float[Array, "rows beam"]
    state: PyTree
    finished: Hypotheses
    spread: Spread | None


def _select(tree: PyTree, beams: Int[Array, "rows chosen"]) -> Any:
    return jax.tree.map(lambda leaf: at_places(leaf, beams), tree)


def _penalised(
    log_probs: Float[Array, "rows beam vocab"],
    tokens: Int[Array, "rows beam length"],
    position: Array,
    repeats: Repeats,
) -> Float[Array, "rows beam vocab"]:
    def of_beam(log_probs: Array, tokens: Array, known: Array) -> Array:
        seen = jnp.concatenate([known, jnp.array([PAD]), tokens])
        follows = (seen[:-2] == tokens[position - 2]) & (seen[1:-1] == tokens[position - 1])
        third = jnp.where(follows & (position >= 2) & (seen[2:] != PAD), seen[2:], len(log_probs))
        # Assigning the value penalises a token once, however often its trigram has occurred.
        return log_probs.at[third].set(log_probs[third] - repeats.penalty, mode="drop")

    return jax.vmap(jax.vmap(of_beam, (0, 0, None)))(log_probs, tokens, repeats.known)


def _extend(
    beams: _Beams, log_probs: Float[Array, "rows beam vocab"], position: Array, end: int
) -> _Beams:
    """Retires the best extensions that end, and continues the best of the others."""
    rows, width, vocab = log_probs.shape
    # Twice the width leaves enough to continue even if every beam ends. Width 1 is greedy.
    wanted = 2 * width if width > 1 else 1
    per_beam = min(wanted, vocab)
    best, words = top_k(log_probs.reshape(-1, vocab), per_beam)
    sums = (beams.sums.reshape(-1, 1) + best).reshape(rows, -1)
    sums, picked = lax.top_k(sums, wanted)
    parents, words = picked // per_beam, _select(words.reshape(rows, -1), picked)
    tokens = _select(beams.tokens, parents).at[:, :, position].set(words)

    ends = (words == end) & (sums > -jnp.inf)
    retired = Hypotheses(tokens, jnp.where(ends, sums / (position + 1), -jnp.inf))
    pool = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), beams.finished, retired)
    finished = _select(pool, lax.top_k(pool.scores, width)[1])

    sums, kept = lax.top_k(jnp.where(ends, -jnp.inf, sums), width)
    tokens, words, parents = _select((tokens, words, parents), kept)
    return _Beams(tokens, words, sums, _select(beams.state, parents), finished, beams.spread)


def beam_search(decoder: Decoder, constraints: Constraints, strategy: Strategy) -> Hypotheses:
    """The `strategy.width` best sequences for each active row."""
    step, first, active, state, cache, tile = decoder
    (end, limit, banned, repeats, cost), (width, keep, sampling, spread) = constraints, strategy
    rows = len(first)
    is_end = jnp.arange(len(banned)) == end

    def running(beams: _Beams) -> Bool[Array, " rows"]:
        # A sum of log-probabilities can only fall. So the best mean that a live hypothesis can
        # reach is its present sum over the greatest length.
        return beams.sums[:, 0] / (limit + 1) > beams.finished.scores[:, keep - 1]

    def advance(carry: tuple[Array, _Beams, PyTree]) -> tuple[Array, _Beams, PyTree]:
        position, beams, cache = carry
        live = running(beams)
        forbidden = jnp.where(position == limit, ~is_end, banned | is_end & (position == 0))

        def advance_rows(at: Array, beams: _Beams, cache: PyTree) -> tuple[_Beams, PyTree]:
            part, drawn = jax.tree.map(lambda leaf: leaf.at[at].get(mode="clip"), (beams, sampling))
            log_probs, state, cache = step(at, position, part.last, part.state, cache)
            log_probs = jnp.where(forbidden, -jnp.inf, log_probs)
            if repeats:
                here = repeats._replace(known=repeats.known.at[at].get(mode="clip"))
                log_probs = _penalised(log_probs, part.tokens, position, here)
            if drawn:
                log_probs = jax.vmap(sample_token, (0, 0, None))(log_probs, drawn, position)
            if part.spread:
                log_probs, parted = part.spread.narrow(
                    log_probs, functools.partial(cost, at, part.tokens[:, 0])
                )
                part = part._replace(spread=parted)
            part = _extend(part._replace(state=state), log_probs, position, end)
            beams = jax.tree.map(lambda old, new: old.at[at].set(new, mode="drop"), beams, part)
            return beams, cache

        if not tile:
            beams, cache = advance_rows(jnp.where(live, jnp.arange(rows), rows), beams, cache)
            return position + 1, beams, cache
        size = min(tile, rows)
        (queue,) = jnp.nonzero(live, size=rows + size, fill_value=rows)

        def advance_tile(index: Array, carry: tuple[_Beams, PyTree]) -> tuple[_Beams, PyTree]:
            return advance_rows(lax.dynamic_slice_in_dim(queue, index * size, size), *carry)

        tiles = -(-live.sum() // size)
        beams, cache = lax.fori_loop(0, tiles, advance_tile, (beams, cache))
        return position + 1, beams, cache

    def for_each_beam(leaf: Array) -> Array:
        return jnp.repeat(leaf[:, None], width, axis=1)

    empty = jnp.full((rows, width, limit + 1), PAD)
    nothing = jnp.full((rows, width), -jnp.inf, jnp.float32)
    start = _Beams(
        tokens=empty,
        last=for_each_beam(first),
        sums=nothing.at[:, 0].set(jnp.where(active, 0, -jnp.inf)),
        state=jax.tree.map(for_each_beam, state),
        finished=Hypotheses(empty, nothing),
        spread=spread,
    )
    _, beams, _ = lax.while_loop(
        lambda carry: running(carry[1]).any(), advance, (jnp.int32(0), start, cache)
    )
    return beams.finished
