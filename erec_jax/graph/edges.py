"""A weighted, directed graph as a sparse matrix, and one built from the verbs of causal pairs."""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TextIO

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from coins_jax.core.errors import UserError
from coins_jax.core.training.batching import windows
from erec_jax.data.events import TaggerName, find_events
from erec_jax.data.records import Pair


class Graph(NamedTuple):
    # Sorted, so that nothing depends on the order of a file's rows.
    names: list[str]
    # [cause, effect]
    weights: scipy.sparse.csr_array


def from_edges(
    names: Sequence[str],
    causes: Int[np.ndarray, " edges"],
    effects: Int[np.ndarray, " edges"],
    weights: Float[np.ndarray, " edges"],
) -> Graph:
    """Repeated edges are summed. `names` must be sorted."""
    matrix = scipy.sparse.csr_array((weights, (causes, effects)), shape=(len(names),) * 2)
    matrix.eliminate_zeros()
    return Graph(list(names), matrix)


def count_verb_edges(
    pairs: Iterable[Pair], tagger: TaggerName
) -> tuple[collections.Counter[tuple[str, str]], int]:
    """An edge from each verb of a cause to each verb of its effect, and the pairs that gave any."""
    edges: collections.Counter[tuple[str, str]] = collections.Counter()
    used = 0
    for window in windows(pairs, 1000):
        events = find_events([text for pair in window for text in pair], tagger)
        lemmas = [{event.lemma for event in found} for found in events]
        for causes, effects in zip(lemmas[::2], lemmas[1::2], strict=True):
            edges.update(itertools.product(causes, effects))
            used += bool(causes and effects)
    return edges, used


def write_edges(edges: Mapping[tuple[str, str], int], used: int, file: TextIO) -> dict[str, int]:
    if not edges:
        raise UserError(
            "no pair that may be used has an event on both sides, so there is no graph; name more "
            "pairs, which are not those of the questions"
        )
    file.writelines(f"{cause}\t{effect}\t{n}\n" for (cause, effect), n in sorted(edges.items()))
    nodes = len(set(itertools.chain.from_iterable(edges)))
    return {"pairs_with_verbs_on_both_sides": used, "nodes": nodes, "edges": len(edges)}
