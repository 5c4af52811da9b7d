"""From a graph to a unit vector for each node."""

import logging

import numpy as np

from coins_jax.core.errors import UserError
from erec_jax.graph.association import cause_and_effect_vectors
from erec_jax.graph.deepwalk import deepwalk
from erec_jax.graph.edges import Graph
from erec_jax.graph.line import line, sample_count
from erec_jax.graph.settings import Embedding
from erec_jax.graph.skipgram import Snapshots
from erec_jax.graph.vectors import Vectors, unit_rows

logger = logging.getLogger(__name__)


def embed(
    graph: Graph, settings: Embedding, seed: int, snapshots: Snapshots | None = None
) -> Vectors:
    rng, width = np.random.default_rng(seed), settings.width
    if not graph.weights.nnz:
        raise UserError("every edge of the graph has the count 0; give edges counts above 0")
    if settings.algorithm == "random":
        drawn = rng.standard_normal((len(graph.names), width), np.float32)
        return Vectors(list(graph.names), unit_rows(drawn))
    if settings.algorithm == "svd":
        # A node that is only ever a cause, or an effect, keeps the half that it has.
        parts = [np.hstack([*map(unit_rows, cause_and_effect_vectors(graph.weights, width, rng))])]
        reason = "have no edge above chance, or none near the rest of the graph,"
    elif settings.algorithm == "deepwalk":
        parts = [deepwalk(graph.weights, settings, rng, snapshots)]
        reason = "have no neighbour but themselves"
    else:
        widths = {
            "first": (width, 0),
            "second": (0, width),
            "both": (width // 2, width - width // 2),
        }
        parts = [
            line(graph.weights, settings, rng, snapshots, width=part, second_order=bool(second))
            for second, part in enumerate(widths[settings.order])
            if part
        ]
        reason = "were never drawn (raise `samples`, or use deepwalk)"

    names, trained = np.array(graph.names, object), np.all([part.any(1) for part in parts], axis=0)
    left_out = names[~trained].tolist()
    if not trained.any():
        raise UserError(f"all nodes of the graph {reason}; name a graph with more edges")
    if left_out:
        logger.warning(
            "%d of %d nodes %s and get no vector: %s%s",
            *(len(left_out), len(names), reason),
            ", ".join(map(repr, left_out[:5])),
            " and others, listed under left_out" * (len(left_out) > 5),
        )
    vectors = unit_rows(np.hstack([unit_rows(part[trained]) for part in parts]))
    return Vectors(names[trained].tolist(), vectors, left_out)


def rough_seconds(nodes: int, settings: Embedding) -> float:
    """On two CPU cores."""
    if settings.algorithm == "random":
        return 0
    if settings.algorithm == "svd":
        return 3e-4 * nodes
    if settings.algorithm == "line":
        return 2e-6 * sample_count(nodes, settings)
    return 2e-6 * nodes * settings.walks * settings.walk_length * settings.epochs
