"""cuDNN's fused attention, which serves only once it has agreed with a plain sum on this GPU."""

import functools
import logging
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from coins_jax.core.parallel.mesh import backend, target

logger = logging.getLogger(__name__)

SWITCH = "COINS_JAX_CUDNN"
# Rounding to bfloat16 makes a relative difference of about a quarter of this.
LIMIT = 2e-2


def attention(
    query: Float[Array, "rows q heads size"],
    key: Float[Array, "rows kv kv_heads size"],
    value: Float[Array, "rows kv kv_heads size"],
    mask: Bool[Array, " rows #heads q kv"],
    ends: Int[Array, " rows"] | None = None,
) -> Float[Array, "rows q heads size"]:
    """No key from `ends` on is read. Its gradient needs even numbers of queries and keys."""
    query, key, value = (part.astype("bfloat16") for part in (query, key, value))
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask, key_value_seq_lengths=ends, implementation="cudnn"
    ).astype(jnp.float32)


def is_offered(dtype: str, head_size: int) -> bool:
    is_off = os.environ.get(SWITCH, "").lower() in ("0", "false", "no", "off")
    if is_off or target.value or backend() != "gpu":
        return False
    # AMD's GPUs report a name, not a number, and have no cuDNN.
    capability = jax.local_devices()[0].compute_capability
    is_recent = capability[0].isdigit() and float(capability) >= 8
    return is_recent and dtype == "bfloat16" and head_size in range(8, 129, 8)


def serves(dtype: str, head_size: int) -> bool:
    return is_offered(dtype, head_size) and _agrees(head_size)


@functools.cache
def _agrees(head_size: int) -> bool:
    # The caller is being traced, and another thread is not.
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(difference, head_size).result()
    if not found <= LIMIT:
        logger.warning("cuDNN's attention differs by %.1e here; plain attention is used.", found)
    return found <= LIMIT


def difference(head_size: int) -> float:
    """From float32 arithmetic: in a gradient as training takes it, and in a step of a search."""
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((2, n, 2, head_size), np.float32) for n in (32, 64, 64)]
    mask, ends = rng.random((2, 2, 32, 64)) < 0.5, np.array([64, 37], np.int32)

    def plain(query: Array, key: Array, value: Array, mask: Array, ends: Array | None) -> Array:
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(
                query, key, value, mask=mask, key_value_seq_lengths=ends, implementation="xla"
            )

    @jax.jit
    def worst(query: Array, key: Array, value: Array) -> Array:
        def results(attend: Callable[..., Array]) -> list[Array]:
            output, pull = jax.vjp(lambda *parts: attend(*parts, mask, None), query, key, value)
            return [output, *pull(query), attend(query[:, :5], key, value, mask[:, :1, :5], ends)]

        pairs = zip(results(attention), results(plain), strict=True)
        return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]).max()

    try:
        return float(worst(*inputs))
    except (RuntimeError, NotImplementedError) as error:
        logger.warning("cuDNN's attention does not run here: %.200s", error)
        return math.inf
