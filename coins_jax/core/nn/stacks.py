"""Like layers as the body of one loop, so that a program does not grow with their number."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

# Arrays of so many elements are worth a branch each, rather than a copy at every use.
LARGE = 2**16


class Choice(NamedTuple):
    """The matrix of one layer, which is known only when the program runs."""

    layer: Int[Array, ""]
    matrices: Sequence[Array]


def item(stacked: Array, index: Int[Array, ""]) -> Array:
    """As a copy. XLA would fuse the slice into its users, and a CPU then runs them unvectorised."""
    return jax.lax.optimization_barrier(stacked[index])


def use(matrix: Array | Choice, product: Callable[[Array], Array]) -> Array:
    """A CPU would copy a slice of stacked matrices, which takes longer than a few tokens do."""
    if not isinstance(matrix, Choice):
        return product(matrix)
    # Jitted, so that it is traced once for all branches.
    once = jax.jit(product)
    return jax.lax.switch(matrix.layer, [functools.partial(once, m) for m in matrix.matrices])


def stack[Layer: PyTree](layers: Sequence[Layer]) -> Callable[[Int[Array, ""]], Layer]:
    """Gives a layer by its number, with a `Choice` for each large kernel."""

    def join(path: jax.tree_util.KeyPath, *leaves: Array) -> Callable[[Array], Array | Choice]:
        is_kernel = "kernel" in jax.tree_util.keystr(path) and leaves[0].ndim == 2
        if is_kernel and leaves[0].size >= LARGE:
            return functools.partial(Choice, matrices=leaves)
        stacked = jnp.stack(leaves)
        return lambda layer: item(stacked, layer)

    getters = jax.tree.map_with_path(join, *layers)
    return lambda layer: jax.tree.map(lambda get: get(layer), getters)
