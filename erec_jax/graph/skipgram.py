"""The update that LINE and DeepWalk share: plain SGD on pairs of nodes, with negative samples."""

import json
import logging
import time
import zipfile
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from jaxtyping import Array, Bool, Float, Int

from coins_jax.core.errors import Stopped, UserError
from coins_jax.core.io import files
from coins_jax.core.parallel import hosts
from coins_jax.core.progress import progress

logger = logging.getLogger(__name__)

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
    """Sampling indices in proportion to their weights."""

    def __init__(self, weights: Float[np.ndarray, " items"]):
        self.cumulative = np.cumsum(weights, dtype=np.float64)

    def __call__(self, rng: np.random.Generator, *shape: int) -> Int[np.ndarray, "..."]:
        return self.cumulative.searchsorted(rng.random(shape) * self.cumulative[-1], side="right")


class Snapshots(NamedTuple):
    """Where training keeps its state, and how often."""

    folder: Path
    minutes: float

    def save(self, name: str, table: Table, done: int, rng: np.random.Generator) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        files.remove_drafts(self.folder)
        with files.replacing(self.folder / f"{name}.npz") as file:
            np.savez(file.buffer, table=table, done=done, rng=json.dumps(rng.bit_generator.state))

    def load(self, name: str, rng: np.random.Generator) -> tuple[np.ndarray, int] | None:
        """The table and the steps done, with `rng` put where it was. The archive has checksums."""
        if not (path := self.folder / f"{name}.npz").exists():
            return None
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
                found = saved["table"], int(saved["done"])
                rng.bit_generator.state = json.loads(str(saved["rng"]))
        except (KeyError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile):
            logger.warning("%s is damaged and is passed over.", path)
            return None
        return found


def gradients(
    centres: Float[Array, "groups centres width"],
    contexts: Float[Array, "groups contexts width"],
    pairs: Float[Array | np.ndarray, "groups centres contexts"],
) -> tuple[Float[Array, "groups centres width"], Float[Array, "groups contexts width"]]:
    """Of -log sigmoid(score) for each true pair and -log sigmoid(-score) for each negative."""
    scores = jnp.einsum("gnw,gmw->gnm", centres, contexts)
    slopes = jnp.abs(pairs) * jax.nn.sigmoid(scores) - jnp.maximum(pairs, 0)
    # Transposed beforehand, or XLA would take a slower kernel.
    return slopes @ contexts, jax.lax.optimization_barrier(slopes.mT) @ centres


@jax.jit(donate_argnums=0)
def descend(
    table: Table, steps: Groups, rates: Float[Array, " steps"]
) -> tuple[Table, Bool[Array, " steps"]]:
    """The table after these steps, and which of them overflowed."""

    def step(
        state: tuple[Table, Array], work: tuple[Groups, Array]
    ) -> tuple[tuple[Table, Array], Array]:
        (table, tally), (groups, rate) = state, work
        sides, pairs = (groups.centres, groups.contexts), jnp.abs(groups.pairs)
        rows = jnp.concatenate(sides, axis=1)
        tally = tally.at[rows].add(jnp.concatenate([pairs.sum(2), pairs.sum(1)], axis=1))
        totals = tally[rows]
        scales = jnp.split(-rate * MOST_PAIRS / totals.clip(MOST_PAIRS), [sides[0].shape[1]], 1)
        slopes = gradients(table[sides[0]], table[sides[1]], groups.pairs)
        changes = [scale[..., None] * slope for scale, slope in zip(scales, slopes, strict=True)]
        change = jnp.concatenate(changes, axis=1)
        # Zeroing by way of `totals` orders the write after the read, so XLA copies nothing.
        state = table.at[rows].add(change), tally.at[rows].set(totals.clip(0, 0))
        return state, ~jnp.isfinite(change.sum())

    (table, _), diverged = jax.lax.scan(step, (table, jnp.zeros(len(table))), (steps, rates))
    return table, diverged


def train(
    name: str,
    nodes: int,
    width: int,
    chunks_from: Callable[[int], Iterable[tuple[Groups, Float[np.ndarray, " steps"]]]],
    total_steps: int,
    rng: np.random.Generator,
    snapshots: Snapshots | None,
) -> Float[np.ndarray, "nodes width"]:
    """Vertex vectors, zero where a node was never trained. Context vectors are rows `nodes` on."""
    start = (rng.random((nodes, width), np.float32) - 0.5) / width
    saved = snapshots.load(name, rng) if snapshots else None
    table, done = saved or (np.pad(start, [(0, nodes), (0, 0)]), 0)
    # On a CPU, where scattered additions have a fixed order and a seed gives the same vectors.
    table = jax.device_put(table, jax.local_devices(backend="cpu")[0])
    diverged_at, saved_at = None, time.monotonic()

    def check() -> None:
        if diverged_at is not None and (steps := np.flatnonzero(diverged_at)).size:
            step = done - len(diverged_at) + steps[0] + 1
            raise UserError(f"{name} diverged at step {step}; lower the learning rate")

    with progress(name, total_steps, "step", done=done) as bar:
        # Checked a chunk late, so that the host draws the next one while the device works.
        for groups, rates in chunks_from(done):
            check()
            table, diverged_at = descend(table, groups, rates)
            done += len(rates)
            bar.update(len(rates))
            stopping, minutes = hosts.must_stop(), (time.monotonic() - saved_at) / 60
            # At the end too: LINE trains a second table, which goes on from this one's `rng`.
            if snapshots and (stopping or minutes >= snapshots.minutes or done == total_steps):
                check()
                snapshots.save(name, table, done, rng)
                saved_at = time.monotonic()
            if stopping:
                raise Stopped
        check()
    vectors = np.asarray(table)[:nodes]
    return np.where((vectors != start).any(1, keepdims=True), vectors, 0)
