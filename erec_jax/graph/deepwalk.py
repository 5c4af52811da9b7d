"""DeepWalk: nodes near each other on random walks are the pairs."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int

from coins_jax.core.training.batching import round_up
from erec_jax.graph import skipgram
from erec_jax.graph.settings import Embedding
from erec_jax.graph.skipgram import Groups, Sampler, Snapshots

WALKS_PER_STEP, STEPS_PER_CHUNK = 4, 128
# The pairs of a walk share this many negatives, each of which stands for several. The expected
# gradient is that of separate draws, and a walk becomes one small matrix product.
SHARED_NEGATIVES = 40
FINAL_RATE = 1e-4
# Frequent nodes are thinned out of the walks, except on graphs so small that every node is.
THINNING, FEWEST_NODES_TO_THIN = 1e-3, 3000


def undirected(weights: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Which nodes are neighbours. None is its own."""
    linked = weights.astype(bool, copy=False)
    loops = scipy.sparse.diags_array(linked.diagonal(), dtype=bool, format="csr")
    return (linked + linked.T) > loops


def random_walks(
    neighbours: scipy.sparse.csr_array, settings: Embedding, rng: np.random.Generator
) -> Int[np.ndarray, "walks length"]:
    degree = np.diff(neighbours.indptr)
    starts = np.concatenate(
        [rng.permutation(np.flatnonzero(degree)) for _ in range(settings.walks)]
    )
    walks = np.empty((settings.walk_length, len(starts)), np.int32)
    walks[0] = starts
    for here, following in itertools.pairwise(walks):
        following[:] = neighbours.indices[neighbours.indptr[here] + rng.integers(degree[here])]
    return walks.T


def window_pairs(
    kept: Bool[np.ndarray, "*walks length"], reach: Int[np.ndarray, "*walks length"]
) -> Bool[np.ndarray, "*walks length length"]:
    """Whether each place of a walk is within a centre's `reach`, counting `kept` places only."""
    place = kept.cumsum(-1, dtype=np.int16)
    distance = abs(place[..., None] - place[..., None, :])
    return (distance > 0) & (distance <= (reach * kept)[..., None]) & kept[..., None, :]


def deepwalk(
    weights: scipy.sparse.csr_array,
    settings: Embedding,
    rng: np.random.Generator,
    snapshots: Snapshots | None,
) -> Float[np.ndarray, "nodes width"]:
    nodes, walks = weights.shape[0], random_walks(undirected(weights), settings, rng)
    if not len(walks):
        return np.zeros((nodes, settings.width), np.float32)
    counts = np.bincount(walks.ravel("K"), minlength=nodes)
    draw_negative = Sampler(counts**0.75)
    excess = counts.clip(1) / walks.size / THINNING
    keep = (np.sqrt(excess) + 1) / excess if nodes >= FEWEST_NODES_TO_THIN else np.ones(nodes)
    total = settings.epochs * len(walks)
    steps = math.ceil(total / WALKS_PER_STEP)
    shape = min(steps, STEPS_PER_CHUNK), WALKS_PER_STEP

    def chunks(done: int) -> Iterator[tuple[Groups, np.ndarray]]:
        for first in range(done * WALKS_PER_STEP, total, math.prod(shape)):
            numbers = first + np.arange(math.prod(shape)).reshape(shape)
            centres = walks[numbers % len(walks)]
            kept = (rng.random(centres.shape) < keep[centres]) & (numbers < total)[..., None]
            reach = rng.integers(1, settings.window + 1, centres.shape, np.int16)
            pairs = window_pairs(kept, reach).astype(np.float32)
            negatives = -settings.negatives / SHARED_NEGATIVES * pairs.sum(3, keepdims=True)
            pairs = np.concatenate([pairs, negatives.repeat(SHARED_NEGATIVES, 3)], 3)
            contexts = np.concatenate([centres, draw_negative(rng, *shape, SHARED_NEGATIVES)], 2)
            rates = np.interp(numbers[:, 0], [0, total], [settings.learning_rate, FINAL_RATE])
            yield Groups(centres, contexts + nodes, pairs), rates

    return skipgram.train(
        "DeepWalk", nodes, settings.width, chunks, round_up(steps, shape[0]), rng, snapshots
    )
