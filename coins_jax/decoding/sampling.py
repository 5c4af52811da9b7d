"""Nucleus sampling (Holtzman et al., 2020)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Key


class Sampling(NamedTuple):
    """How each row samples. Its tokens depend on its own key, not on the rows beside it."""

    keys: Key[Array, " rows"]
    temperature: Float[Array, " rows"]
    top_p: Float[Array, " rows"]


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
