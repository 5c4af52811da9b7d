"""Ways to pick a token: the likeliest few, a draw from the nucleus, or an even spread."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Key

from coins_jax.core.nn.layers import at_places

BLOCK = 128
# The likeliest tokens that searches spread over.
BRANCHES = 16


def top_k(
    values: Float[Array, "rows vocab"], count: int
) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """As `lax.top_k`, but it ranks only the `count` blocks with the highest peaks."""
    rows, vocab = values.shape
    if vocab % BLOCK or vocab <= count * BLOCK:
        return lax.top_k(values, count)
    blocks = values.reshape(rows, -1, BLOCK)
    chosen = lax.top_k(blocks.max(2), count)[1].sort()
    best, at = lax.top_k(at_places(blocks, chosen).reshape(rows, -1), count)
    return best, at_places(chosen, at // BLOCK) * BLOCK + at % BLOCK


class Sampling(NamedTuple):
    """Nucleus sampling (Holtzman et al., 2020). A row's tokens depend on its own key alone."""

    keys: Key[Array, " rows"]
    temperature: Float[Array, " rows"]
    top_p: Float[Array, " rows"]

    def split(self, part: int, rows: int) -> "Sampling":
        """For so many `rows` in all, of the sentences (0) or the rules (1)."""
        each = rows // len(self.keys)
        keys = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, part), each))(
            self.keys
        )
        return Sampling(keys.ravel(), self.temperature.repeat(each), self.top_p.repeat(each))


def sample_token(
    log_probs: Float[Array, "1 vocab"], sampling: Sampling, position: Array
) -> Float[Array, "1 vocab"]:
    """One row's log-probabilities, -inf at all but a token drawn from the nucleus."""
    logits = log_probs[0] / sampling.temperature
    probabilities = jax.nn.softmax(logits)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = bounds[0] + (bounds[1] - bounds[0]) // 2
        is_enough = probabilities.sum(where=ranks >= middle) >= sampling.top_p
        return jnp.where(is_enough, middle, bounds[0]), jnp.where(is_enough, bounds[1], middle)

    # Bisection finds the nucleus far sooner than sorting. Positive floats order as their bits do.
    ranks = probabilities.view(jnp.int32)
    least, _ = lax.fori_loop(0, 30, halve, (jnp.int32(0), ranks.max() + 1))
    key = jax.random.fold_in(sampling.keys, position)
    token = jax.random.categorical(key, jnp.where(ranks >= least, logits, -jnp.inf))
    return jnp.where(jnp.arange(len(logits)) == token, log_probs, -jnp.inf)


class Spread(NamedTuple):
    """Searches that have written the same so far are dealt out to the next tokens by probability.

    This is systematic sampling, but a search that is alone turns greedy. So the results are
    varied and likely, and need no seed.
    """

    rank: Int[Array, " rows"]
    among: Int[Array, " rows"]

    @classmethod
    def over(cls, prompts: Int[Array, "rows length"], lanes: int) -> Self:
        grouped = prompts.reshape(-1, lanes, prompts.shape[1])
        same = (grouped[:, :, None] == grouped[:, None]).all(3)
        return cls(jnp.tril(same, -1).sum(2).ravel(), same.sum(2).ravel())

    def narrow(
        self, log_probs: Float[Array, "rows 1 vocab"], cost: Callable[[Array], Array]
    ) -> tuple[Array, "Spread"]:
        """-inf at all but each row's token, and its place among those that share the token.

        `cost` gives the nats to take off each row's likeliest tokens.
        """
        rows, _, vocab = log_probs.shape
        best, tokens = top_k(log_probs[:, 0], min(BRANCHES, vocab))
        best, order = lax.top_k(best - cost(tokens), best.shape[1])
        tokens, among = at_places(tokens, order), self.among[:, None]
        edges = jnp.minimum(jnp.ceil(jax.nn.softmax(best).cumsum(1) * among).astype(int), among)
        at = jnp.arange(rows), (edges > self.rank[:, None]).argmax(1)
        before = jnp.pad(edges, ((0, 0), (1, 0)))[at]
        is_taken = jnp.arange(vocab) == tokens[at][:, None, None]
        return jnp.where(is_taken, log_probs, -jnp.inf), Spread(
            self.rank - before, edges[at] - before
        )
