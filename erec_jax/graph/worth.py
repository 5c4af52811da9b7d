"""What a graph or its vectors know of some questions, with no model trained."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from coins_jax.core.reporting.statistics import bootstrap
from erec_jax.data.events import TaggerName, find_events
from erec_jax.data.records import Pair, Question
from erec_jax.graph.association import positive_information
from erec_jax.graph.edges import Graph
from erec_jax.graph.vectors import Vectors


def of_graph(graph: Graph, questions: Sequence[Question], tagger: TaggerName) -> dict[str, Any]:
    """By positive pointwise mutual information."""
    nodes = Vectors(graph.names, np.empty((len(graph.names), 0)))
    information = positive_information(graph.weights)
    return _worth(nodes, lambda a, b: information[a][:, b].toarray(), questions, tagger)


def of_vectors(found: Vectors, questions: Sequence[Question], tagger: TaggerName) -> dict[str, Any]:
    """By cosine."""
    return _worth(found, lambda a, b: found.vectors[a] @ found.vectors[b].T, questions, tagger)


def _worth(
    nodes: Vectors,
    links: Callable[[list[int], list[int]], Float[np.ndarray, "causes effects"]],
    questions: Sequence[Question],
    tagger: TaggerName,
) -> dict[str, Any]:
    """The choice wins whose events have the highest mean of `links` with the premise's."""
    texts = [text for question in questions for text in question.parts.values()]
    found = [[nodes.row(e.lemma) for e in each] for each in find_events(texts, tagger)]
    rows = {
        text: sorted({row for row in each if row is not None})
        for text, each in zip(texts, found, strict=True)
    }

    def score(pair: Pair) -> float:
        causes, effects = rows[pair.first], rows[pair.second]
        return links(causes, effects).mean() if causes and effects else math.nan

    def counts(question: Question) -> list[float]:
        """A choice without a link cannot be compared, and that or a tie leaves a guess."""
        scores = np.array([*map(score, question.pairs)])
        best = np.isnan(scores).any() | (scores == scores.max())
        return [best[question.answer or 0] / best.sum(), best.sum() == 1]

    def shares(totals: Sequence[float]) -> dict[str, float]:
        right, decided = (100 * total / len(questions) for total in totals)
        return {"accuracy_alone": right, "decided": decided}

    verbs, table = [*itertools.chain(*found)], np.array([*map(counts, questions)])
    known = sum(row is not None for row in verbs)
    worth: dict[str, Any] = {"questions": len(questions), "verbs": len(verbs)}
    worth |= {"verbs_in_graph": 100 * known / max(len(verbs), 1)} | shares(table.sum(0).tolist())
    if any(question.answer is None for question in questions):
        del worth["accuracy_alone"]
        return worth
    return worth | {"interval": bootstrap(table, shares)["accuracy_alone"]}
