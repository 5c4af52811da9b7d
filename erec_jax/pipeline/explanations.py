"""What each word and event adds to a question's scores, and the events nearest to one."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from coins_jax.core import configs
from coins_jax.core.errors import UserError
from coins_jax.core.text.sentences import clean
from coins_jax.core.text.words import lemma
from erec_jax.data.events import Event
from erec_jax.data.records import Question
from erec_jax.graph.vectors import Vectors
from erec_jax.inputs.sequences import Joined, Sequencer, Text
from erec_jax.models.heads import Architecture, Chooser
from erec_jax.objectives.training import score
from erec_jax.pipeline.prediction import Predictor

_WORD = re.compile(r"\w+(?:[-'\u2019]\w+)*")


def require_events(predictor: Predictor) -> Vectors:
    if (vectors := predictor.encoding.sequencer.vectors) is None:
        method = predictor.setup.method_name
        raise UserError(f"method={method} has no events; use a model of method=erec")
    return vectors


def add_effects(
    predictor: Predictor, questions: Sequence[Question], predictions: Sequence[dict[str, Any]]
) -> None:
    """Gives each word and each event its `effects`: each score, less that score without it."""
    sequencer, config, table = predictor.encoding
    texts = sequencer.texts(text for q in questions for text in (q.premise, *q.choices))

    def removals(question: Question, found: dict[str, Any]) -> Iterator[tuple[dict, Text]]:
        """Each word or event, and its part of the question without it."""
        for word in found["words"]:
            text = question.parts[word["part"]]
            yield word, _without_word(sequencer, text, texts[text].verbs, word)
        for event in found["events"]:
            text = question.parts[event["part"]]
            verbs = [verb for verb in texts[text].verbs if verb.start != event["start"]]
            yield event, sequencer.texts([text], [verbs])[text]

    def join(question: Question, parts: dict[str, Text], choice: str) -> Joined:
        pair = parts["premise"], parts[choice]
        return sequencer.join(*pair[::-1] if question.asks_for == "cause" else pair)

    # An effect is often smaller than bfloat16's rounding.
    exact = Architecture(Chooser, dataclasses.replace(config, dtype="float32", int8=False))
    for question, prediction in zip(questions, predictions, strict=True):
        prediction["words"] = [
            {"part": part, "word": word[0], "start": word.start(), "end": word.end()}
            for part, text in question.parts.items()
            for word in _WORD.finditer(text)
        ]
        parts = {part: texts[text] for part, text in question.parts.items()}
        choices, removed = [*parts][1:], [*removals(question, prediction)]
        variants = [
            [
                join(question, parts | {item["part"]: without}, choice)
                for choice in choices
                if item["part"] in ("premise", choice)
            ]
            for item, without in removed
        ]
        variants.append([join(question, parts, choice) for choice in choices])
        *scores, whole = score(exact, predictor.params, table, variants, predictor.hardware)
        for (item, _), without in zip(removed, scores, strict=True):
            counts = item.get("in_graph", True)
            reads_it = [counts and item["part"] in ("premise", choice) for choice in choices]
            item["effects"] = np.where(reads_it, whole - without, 0.0).tolist()


def _without_word(
    sequencer: Sequencer, text: str, verbs: Sequence[Event], word: Mapping[str, Any]
) -> Text:
    """The other verbs keep their events, though a tagger might now read them otherwise."""
    before, after = text[: word["start"]].rstrip(), text[word["end"] :]
    shorter = before + after if before else after.lstrip()
    cut = len(text) - len(shorter)
    kept = [verb for verb in verbs if verb.end <= word["start"]] + [
        Event(name, start - cut, end - cut) for name, start, end in verbs if start >= word["end"]
    ]
    return sequencer.texts([shorter], [kept])[shorter]


def leanings(prediction: Mapping[str, Any]) -> list[tuple[str, float]]:
    """Each word with what it adds to the choice's lead over the runner-up, the largest first."""
    first, second = np.argsort(np.negative(prediction["scores"]), kind="stable")[:2]
    found = ((w["word"], w["effects"][first] - w["effects"][second]) for w in prediction["words"])
    return sorted(found, key=lambda each: -each[1])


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
