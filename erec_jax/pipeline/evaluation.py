"""Accuracy with its interval, and the share of verbs that are nodes of the graph."""

import collections
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from coins_jax.core.io.files import hash_texts
from coins_jax.core.progress import progress
from coins_jax.core.reporting.statistics import Section
from coins_jax.core.training.batching import windows
from erec_jax.data.records import Question
from erec_jax.pipeline.explanations import add_effects
from erec_jax.pipeline.prediction import Prediction, Predictor

logger = logging.getLogger(__name__)

# Questions that are packed together, and then written out.
WINDOW = 256


def in_windows(
    predictor: Predictor, questions: Iterable[Question], explain: bool
) -> Iterator[list[Prediction]]:
    for window in windows(questions, WINDOW):
        predictions = predictor.predict(window)
        if explain:
            add_effects(predictor, window, predictions)
        yield predictions


def predict(
    predictor: Predictor,
    questions: Iterable[Question],
    total: int | None = None,
    explain: bool = False,
) -> Iterator[Prediction]:
    with progress("predict", total, "question") as bar:
        for predictions in in_windows(predictor, questions, explain):
            bar.update(len(predictions))
            with bar.external_write_mode():
                yield from predictions


def accuracy(right: int, total: int) -> tuple[float, list[float]]:
    """In per cent, with Wilson's 95% interval."""
    from scipy.stats import binomtest  # Slow to import, and `predict` does without.

    interval = binomtest(right, total).proportion_ci(method="wilson")
    return 100 * right / total, [100 * float(bound) for bound in interval]


def coverage(what: str, found: collections.Counter[bool]) -> dict[str, float]:
    """Logs and returns the share of verbs in the graph, from their counts by whether they are."""
    share = found[True] / max(1, found.total())
    logger.info("%s: %.1f%% of %s verbs are in the graph", what, 100 * share, f"{found.total():,}")
    return {"verbs": found.total(), "in_graph": found[True], "share": share}


def sections(
    questions: Sequence[Question], predictions: Sequence[Prediction]
) -> dict[str, Section]:
    """Whether each answer is right, and a 1 to count it by."""
    if questions[0].answer is None:
        return {}
    pairs = zip(questions, predictions, strict=True)
    return {
        "test": Section(
            keys=[
                hash_texts([repr((q.context, q.choices, q.asks_for, q.answer))]) for q in questions
            ],
            counts={"accuracy": [[int(q.answer == p["choice"] - 1), 1] for q, p in pairs]},
            whole={},
        )
    }


def evaluate(
    questions: Sequence[Question], predictions: Sequence[Prediction], has_events: bool
) -> dict[str, Any]:
    """Scores under `test` and their `intervals`, both empty for questions without answers."""
    results: dict[str, Any] = {"test": {}, "intervals": {"test": {}}}
    results["outputs"] = {"questions": len(questions)}
    if found := sections(questions, predictions):
        right = sum(int(is_right) for is_right, _ in found["test"]["counts"]["accuracy"])
        results["test"]["accuracy"], results["intervals"]["test"]["accuracy"] = accuracy(
            right, len(questions)
        )
        results["outputs"]["right"] = right
    if has_events:
        known = (event["in_graph"] for each in predictions for event in each["events"])
        results["coverage"] = coverage("test questions", collections.Counter(known))
    return results
