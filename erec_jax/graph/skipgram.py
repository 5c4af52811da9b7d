"""The update that LINE and DeepWalk share: plain SGD on pairs of nodes, with negative samples."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from coins_jax.core.errors import UserError
from coins_jax.core.progress import progress

# Gradients are summed over a step. A vector that is in more pairs than this moves as if it were in
# this many, because hundreds of stale gradients at once overshoot.
MOST_PAIRS = 64

Table = Float[Array, "rows width"]


class Groups(NamedTuple):
    """Pairs as small dense blocks: each centre of a group meets each of its contexts."""

    centres: Int[Array | np.ndarray, "*steps groups centres"]
    contexts: Int[Array | np.ndarray, "*steps groups contexts"]
    # How many pairs each meeting stands for: true ones above zero, negative samples below.
    pairs: Float[Array | np.ndarray, "*steps groups centres contexts"]


class Sampler:
    """Draws indices in proportion to their weights."""

    def __init__(self, weights: Float[np.ndarray, " items"]):
        self.cumulative = np.cumsum(weights, dtype=np.float64)

    def __call__(self, rng: np.random.Generator, *shape: int) -> Int[np.ndarray, "..."]:
        return self.cumulative.searchsorted(rng.random(shape) * self.cumulative[-1], side="right")


def loss(
    centres: Float[Array, "groups centres width"],
    contexts: Float[Array, "groups contexts width"],
    pairs: Float[Array | np.ndarray, "groups centres contexts"],
) -> Float[Array, ""]:
    scores = jnp.einsum("gnw,gmw->gnm", centres, contexts)
    return -(jnp.abs(pairs) * jax.nn.log_sigmoid(jnp.sign(pairs) * scores)).sum()


@jax.jit(donate_argnums=0)
def descend(
    table: Table, steps: Groups, rates: Float[Array, " steps"]
) -> tuple[Table, Bool[Array, " steps"]]:
    """The table after these steps, and which of them overflowed."""

    def step(
        state: tuple[Table, Array], work: tuple[Groups, Array]
    ) -> tuple[tuple[Table, Array], Array]:
        (table, tally), (groups, rate) = state, work
        rows = jnp.concatenate([groups.centres, groups.contexts], axis=1)
        split = groups.centres.shape[1]
        gradient = jax.grad(lambda v: loss(v[:, :split], v[:, split:], groups.pairs))(table[rows])
        pairs = jnp.abs(groups.pairs)
        tally = tally.at[rows].add(jnp.concatenate([pairs.sum(2), pairs.sum(1)], axis=1))
        totals = tally[rows]
        change = -rate * (MOST_PAIRS / totals.clip(MOST_PAIRS))[..., None] * gradient
        # Zeroing by way of `totals` orders the write after the read, so XLA copies nothing.
        state = table.at[rows].add(change), tally.at[rows].set(totals.clip(0, 0))
        return state, ~jnp.isfinite(change.sum())

    (table, _), diverged = jax.lax.scan(step, (table, jnp.zeros(len(table))), (steps, rates))
    return table, diverged


def train(
    name: str,
    nodes: int,
    width: int,
    chunks: Iterable[tuple[Groups, Float[np.ndarray, " steps"]]],
    total_steps: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "nodes width"]:
    """Vertex vectors, zero where a node was never trained. Context vectors are rows `nodes` on."""
    start = (rng.random((nodes, width), np.float32) - 0.5) / width
    # On a CPU, where scattered additions have a fixed order and a seed gives the same vectors.
    table = jax.device_put(np.pad(start, [(0, nodes), (0, 0)]), jax.local_devices(backend="cpu")[0])
    diverged_at, done = None, 0

    def check() -> None:
        if diverged_at is not None and (steps := np.flatnonzero(diverged_at)).size:
            step = done - len(diverged_at) + steps[0] + 1
            raise UserError(f"{name} diverged at step {step}; lower the learning rate")

    with progress(name, total_steps, "step") as bar:
        # Checked a chunk late, so that the host draws the next one while the device works.
        for groups, rates in chunks:
            check()
            table, diverged_at = descend(table, groups, rates)
            done += len(rates)
            bar.update(len(rates))
        check()
    vectors = np.asarray(table)[:nodes]
    return np.where((vectors != start).any(1, keepdims=True), vectors, 0)
