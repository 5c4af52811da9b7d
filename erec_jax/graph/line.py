"""LINE: edges drawn by weight are the pairs."""

import math
from collections.abc import Iterator

import numpy as np
import scipy.sparse
from jaxtyping import Float

from coins_jax.core.training.batching import round_up
from erec_jax.graph import skipgram
from erec_jax.graph.settings import Embedding
from erec_jax.graph.skipgram import Groups, Sampler, Snapshots

EDGES_PER_STEP, STEPS_PER_CHUNK = 128, 512


def sample_count(nodes: int, settings: Embedding) -> int:
    return settings.samples or max(10**6, 2000 * nodes)


def line(
    weights: scipy.sparse.csr_array,
    settings: Embedding,
    rng: np.random.Generator,
    snapshots: Snapshots | None,
    *,
    width: int,
    second_order: bool,
) -> Float[np.ndarray, "nodes width"]:
    """Second order compares a node with its targets' context vectors; first, with their own."""
    nodes, out_degree = weights.shape[0], weights.sum(1)
    draw_negative = Sampler((out_degree + weights.sum(0)) ** 0.75)
    if second_order and not out_degree.all():
        # Only an edge's source is trained, so a node without out-edges takes its in-edges reversed.
        weights = weights + (weights @ scipy.sparse.diags_array(1.0 * (out_degree == 0))).T
    draw_edge = Sampler(weights.data)
    steps = math.ceil(sample_count(nodes, settings) / EDGES_PER_STEP)
    shape = min(steps, STEPS_PER_CHUNK), EDGES_PER_STEP
    pairs = np.tile(np.array([1] + [-1] * settings.negatives, np.float32), (*shape, 1, 1))

    def chunks(done: int) -> Iterator[tuple[Groups, np.ndarray]]:
        for first in range(done, steps, shape[0]):
            edges = draw_edge(rng, *shape, 1)
            ends = [weights.indptr.searchsorted(edges, side="right") - 1, weights.indices[edges]]
            if not second_order:
                ends = list(np.where(rng.random(edges.shape) < 0.5, ends, ends[::-1]))
            contexts = np.concatenate([ends[1], draw_negative(rng, *shape, settings.negatives)], 2)
            left = 1 - np.arange(first, first + shape[0]) / steps
            # Steps that only fill up the last chunk have no rate.
            rates = settings.learning_rate * np.maximum(left, 1e-4) * (left > 0)
            yield Groups(ends[0], contexts + second_order * nodes, pairs), rates

    name = f"LINE order {1 + second_order}"
    return skipgram.train(name, nodes, width, chunks, round_up(steps, shape[0]), rng, snapshots)
