"""What each event adds to a question's scores, and the events whose vectors are nearest to one."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from coins_jax.core import configs
from coins_jax.core.errors import UserError
from coins_jax.core.text.sentences import clean
from coins_jax.core.text.words import lemma
from erec_jax.data.records import Question
from erec_jax.graph.vectors import Vectors
from erec_jax.inputs.sequences import Joined, Text
from erec_jax.models.heads import Architecture, Chooser
from erec_jax.objectives.training import score
from erec_jax.pipeline.prediction import Predictor


def require_events(predictor: Predictor) -> Vectors:
    if (vectors := predictor.encoding.sequencer.vectors) is None:
        method = predictor.setup.method_name
        raise UserError(f"method={method} has no events; use a model of method=erec")
    return vectors


def add_effects(
    predictor: Predictor, questions: Sequence[Question], predictions: Sequence[dict[str, Any]]
) -> None:
    """Gives each event its `effects`: each score, less that score without the event's vector."""
    sequencer, config, table = predictor.encoding
    texts = sequencer.texts(text for q in questions for text in (q.premise, *q.choices))

    def alternatives(question: Question, parts: dict[str, Text]) -> list[Joined]:
        premise, *choices = parts.values()
        if question.asks_for == "cause":
            return [sequencer.join(choice, premise) for choice in choices]
        return [sequencer.join(premise, choice) for choice in choices]

    variants = []
    for question, prediction in zip(questions, predictions, strict=True):
        parts = {part: texts[text] for part, text in question.parts.items()}
        variants.append(alternatives(question, parts))
        for event in (event for event in prediction["events"] if event["in_graph"]):
            text, verbs = question.parts[event["part"]], parts[event["part"]].verbs
            without = sequencer.texts([text], [[v for v in verbs if v.start != event["start"]]])
            variants.append(alternatives(question, parts | {event["part"]: without[text]}))

    # An effect is often smaller than bfloat16's rounding.
    exact = Architecture(Chooser, dataclasses.replace(config, dtype="float32"))
    scores = iter(score(exact, predictor.params, table, variants, predictor.hardware))
    for question, prediction in zip(questions, predictions, strict=True):
        whole = next(scores)
        for event in prediction["events"]:
            reads_it = [event["part"] in ("premise", part) for part in [*question.parts][1:]]
            change = whole - next(scores) if event["in_graph"] else 0
            event["effects"] = np.where(reads_it, change, 0.0).tolist()


def neighbours(vectors: Vectors, word: str, count: int) -> list[dict[str, Any]]:
    """By cosine, nearest first. `word` is a node, or a form of a verb that is one."""
    count, word = configs.checked(configs.Positive, "count", count), clean(str(word))
    if (row := vectors.row(word)) is None:
        row = vectors.row(lemma(word.lower(), "VERB", guess=True) if word else "")
    if row is None:
        raise UserError(f"{word!r} is no event of this graph; try one such as {vectors.names[0]!r}")
    cosines = vectors.vectors @ vectors.vectors[row]
    others = (at for at in np.argsort(-cosines, kind="stable") if at != row)
    nearest = itertools.islice(others, min(count, len(cosines)))
    return [{"event": vectors.names[at], "cosine": float(cosines[at])} for at in nearest]
