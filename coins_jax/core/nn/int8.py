"""Products with fixed weights in 8-bit integers, which a CPU with VNNI does three times as fast.

A few of a transformer's activations are hundreds of times the rest, and would leave those no bits.
So both sides are first rotated, which spreads them out and leaves the product as it was
(Ashkboos et al., 2024).
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8

from coins_jax.core.nn import stacks

# Inputs are rotated in blocks of 64, by a Hadamard matrix.
BLOCK = 64
_ROTATION = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6) / 8
# With fewer inputs or outputs, rotating costs more than the product saves.
NARROWEST = 256


class Rows(NamedTuple):
    """Rotated rows, each as integers times its scale."""

    integers: Int8[Array, "rows width"]
    scales: Float[Array, " rows"]


class Matrix(NamedTuple):
    # A row for each output.
    forward: Rows
    # A row for each input, if gradients are to pass through.
    backward: Rows | None = None


def suits(shape: tuple[int, ...]) -> bool:
    return min(shape) >= NARROWEST and math.gcd(*shape) % BLOCK == 0


def _rounded(rows: Float[Array, "rows width"]) -> Rows:
    blocks = rows.astype(jnp.float32).reshape(-1, BLOCK)
    rotated = jnp.dot(blocks, _ROTATION, precision="highest").reshape(rows.shape)
    # The floor keeps a row of zeros from becoming NaN.
    scales = jnp.maximum(abs(rotated).max(1) / 127, 1e-30)
    return Rows(jnp.rint(rotated / scales[:, None]).astype(jnp.int8), scales)


@functools.partial(jax.jit, static_argnames="backward")
def quantise(kernel: Float[Array, "inputs outputs"], backward: bool = False) -> Matrix:
    return Matrix(_rounded(kernel.T), _rounded(kernel) if backward else None)


def _product(x: Float[Array, "tokens inputs"], weights: Rows) -> Float[Array, "tokens outputs"]:
    integers, scales = _rounded(x)
    times = functools.partial(jnp.einsum, "ai,bi->ab", preferred_element_type=jnp.int32)
    if len(x) <= (64 if len(weights.scales) <= 8192 else 16):
        # XLA repacks its second operand, so that should be the few tokens, unless turning the
        # result round costs more. Without the barrier it would swap the operands back.
        sums = jax.lax.optimization_barrier(
            stacks.use(weights.integers, lambda w: times(w, integers))
        ).T
    else:
        sums = stacks.use(weights.integers, lambda w: times(integers, w))
    return sums.astype(jnp.float32) * scales[:, None] * weights.scales


@jax.custom_vjp
def project(x: Float[Array, "tokens inputs"], matrix: Matrix) -> Float[Array, "tokens outputs"]:
    """Its gradient is that of the exact product, rounded in the same way."""
    return _product(x, matrix.forward)


project.defvjp(
    lambda x, matrix: (_product(x, matrix.forward), matrix.backward),
    lambda backward, cotangent: (_product(cotangent, backward), None),
)
