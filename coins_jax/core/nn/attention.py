"""Attention over whole rows: cuDNN's where it can serve, else with a backward pass of its own."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from coins_jax.core.nn import cudnn
from coins_jax.core.nn.layers import MASKED, Dropout, einsum
from coins_jax.core.parallel.mesh import shard_rows

Heads = Float[Array, "rows heads length size"]
Weights = Float[Array, "rows heads q kv"]
Mask = Bool[Array, "rows q kv"]


def attention(
    query: Float[Array, "rows q heads size"],
    key: Float[Array, "rows kv kv_heads size"],
    value: Float[Array, "rows kv kv_heads size"],
    mask: Mask,
    dtype: str,
    dropout: Dropout,
) -> Float[Array, "rows q heads size"]:
    """Scaled dot-product attention where `mask` is true.

    Neighbouring query heads may share a head of keys and values (Ainslie et al., 2023).
    """
    query, key, value = (shard_rows(part, split=2) for part in (query, key, value))
    (rows, queries, heads, size), keys = query.shape, key.shape[1]
    kept = dropout(jnp.ones((rows, heads, queries, keys)))
    if queries % 2 == keys % 2 == 0 and cudnn.serves(dtype, size):
        if dropout.seeds is None:
            return cudnn.attention(query, key, value, mask[:, None])
        # cuDNN's own dropout could not be repeated after an interruption. So each key stands
        # twice, the second time with a value of zero, and a query that drops it sees that one.
        both = jnp.concatenate([mask[:, None] & (kept > 0), mask[:, None] & (kept == 0)], axis=3)
        key, value = jnp.hstack([key, key]), jnp.hstack([value, jnp.zeros_like(value)])
        return cudnn.attention(query, key, value, both) / (1 - dropout.rate)
    key, value = (part.repeat(heads // part.shape[2], axis=2) for part in (key, value))
    query, key, value = (part.swapaxes(1, 2) for part in (query, key, value))
    return _attend(dtype, query / math.sqrt(size), key, value, mask, kept).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    dtype: str,
    query: Heads,
    key: Heads,
    value: Heads,
    mask: Mask,
    kept: Weights,
) -> Heads:
    """Attention whose weights are multiplied by dropout's mask, `kept`.

    It has its own backward pass, which reads the weights half as often as autodiff's would.
    """
    return _attend_forward(dtype, query, key, value, mask, kept)[0]


def _attend_forward(
    dtype: str,
    query: Heads,
    key: Heads,
    value: Heads,
    mask: Mask,
    kept: Weights,
) -> tuple[Heads, tuple[Array, ...]]:
    # The mask is added to the scores, because a CPU can fuse a sum into the product.
    scores = einsum("rhqd,rhkd->rhqk", dtype, query, key) + jnp.where(mask[:, None], 0, MASKED)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    total, dropped = weights.sum(-1, keepdims=True), weights * kept
    output = einsum("rhqk,rhkd->rhqd", dtype, dropped, value) / total
    return output, (query, key, value, weights, dropped, total, output)


def _attend_backward(
    dtype: str, saved: tuple[Array, ...], cotangent: Heads
) -> tuple[Heads, Heads, Heads, None, None]:
    query, key, value, weights, dropped, total, output = saved
    cotangent /= total
    of_scores = dropped * einsum("rhqd,rhkd->rhqk", dtype, cotangent, value)
    of_scores -= weights * (cotangent * output).sum(-1, keepdims=True)

    def for_each_key(by_query: Heads, matrix: Weights) -> Heads:
        # In this order it is the small arrays that are transposed.
        return einsum("rhdq,rhqk->rhdk", dtype, by_query.mT, matrix).mT

    of_query = einsum("rhqk,rhkd->rhqd", dtype, of_scores, key)
    return of_query, for_each_key(query, of_scores), for_each_key(cotangent, dropped), None, None


_attend.defvjp(_attend_forward, _attend_backward)
