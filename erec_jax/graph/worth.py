"""What a graph or its vectors know of some questions, with no model trained."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from coins_jax.core.reporting.statistics import bootstrap
from erec_jax.data.events import find_events
from erec_jax.data.records import Pair, Question
from erec_jax.graph.edges import Graph
from erec_jax.graph.vectors import Vectors


def of_graph(graph: Graph, questions: Sequence[Question]) -> dict[str, Any]:
    """By pointwise mutual information. One mean edge is added, so rare verbs say little."""
    weights = graph.weights.astype(float)
    leaving, arriving, total = weights.sum(1), weights.sum(0), weights.sum()
    usual = total / weights.nnz if total else 1

    def information(cause: int, effect: int) -> float:
        expected = leaving[cause] * arriving[effect] / (total or 1)
        return math.log((weights[cause, effect] + usual) / (expected + usual))

    return _worth(Vectors(graph.names, np.empty((len(graph.names), 0))), information, questions)


def of_vectors(found: Vectors, questions: Sequence[Question]) -> dict[str, Any]:
    """By cosine."""
    return _worth(found, lambda a, b: float(found.vectors[a] @ found.vectors[b]), questions)


def _worth(
    nodes: Vectors, link: Callable[[int, int], float], questions: Sequence[Question]
) -> dict[str, Any]:
    """The choice wins whose verbs have the highest mean `link` with the premise's."""
    texts = [text for question in questions for text in question.parts.values()]
    found = [[nodes.row(e.lemma) for e in each] for each in find_events(texts, "textblob")]
    rows = {
        text: {row for row in each if row is not None}
        for text, each in zip(texts, found, strict=True)
    }

    def score(pair: Pair) -> float:
        links = [*itertools.starmap(link, itertools.product(rows[pair.first], rows[pair.second]))]
        return math.fsum(links) / len(links) if links else math.nan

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
