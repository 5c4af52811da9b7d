"""From text to word pieces with their events, and from two texts to `[CLS] A [SEP] B [SEP]`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from coins_jax.core.errors import UserError
from erec_jax.data.events import Event, TaggerName, find_events
from erec_jax.data.records import Question
from erec_jax.graph.vectors import Vectors
from erec_jax.inputs.vocabulary import Ids, Vocabulary
from erec_jax.settings import Alignment

NO_EVENT = -1


class Text(NamedTuple):
    tokens: Ids
    # Each piece's event as a row of the vectors, or NO_EVENT.
    events: Ids
    # Every verb, in the graph or not.
    verbs: Sequence[Event] = ()


class Joined(NamedTuple):
    """A pair as the model reads it."""

    tokens: Ids
    segments: Ids
    events: Ids
    scored_at: int = 0
    # Where the second text starts.
    second_at: int = 0


@dataclasses.dataclass(frozen=True)
class Sequencer:
    vocabulary: Vocabulary
    window: int
    # None for the models without events.
    vectors: Vectors | None
    tagger: TaggerName
    alignment: Alignment

    def texts(self, texts: Iterable[str], verbs: Sequence[Sequence[Event]] = ()) -> dict[str, Text]:
        """Each distinct text, tokenised. It is tagged here unless its `verbs` are given."""
        texts = list(texts if verbs else dict.fromkeys(texts))
        if self.vectors is None:
            verbs = [()] * len(texts)
        verbs = verbs or find_events(texts, self.tagger)
        pieces = self.vocabulary.encode(texts)
        return {
            text: Text(np.array(found.ids, np.int32), self._align(found.offsets, events), events)
            for text, found, events in zip(texts, pieces, verbs, strict=True)
        }

    def _align(self, offsets: Sequence[tuple[int, int]], verbs: Sequence[Event]) -> Ids:
        events = np.full(len(offsets), NO_EVENT, np.int32)
        for verb in verbs:
            if self.vectors and (row := self.vectors.row(verb.lemma)) is not None:
                pieces = [n for n, (a, b) in enumerate(offsets) if a < verb.end and verb.start < b]
                events[pieces[:1] if self.alignment == "first" else pieces] = row
        return events

    def join(self, first: Text, second: Text, length: int = 0) -> Joined:
        """The pair. To fit `length`, the longer side loses its last piece again and again."""
        left, right = self.vocabulary.sides(first.tokens, second.tokens)
        a, b = len(left), len(right)
        if length and a + b > (room := length - self.vocabulary.markers):
            a = min(a, max(room - b, (room + 1) // 2))
            b = room - a
        marks, between = self.vocabulary, len(self.vocabulary.middle)
        tokens = marks.cls, left[:a], marks.middle, right[:b], marks.sep
        events = NO_EVENT, first.events[:a], [NO_EVENT] * between, second.events[:b], NO_EVENT
        return Joined(
            np.hstack(tokens, dtype=np.int32),
            np.repeat(np.array([0, marks.second_segment], np.int32), [1 + a + between, b + 1]),
            np.hstack(events, dtype=np.int32),
            marks.scored_at(a),
            1 + a + between,
        )

    def count_cut(self, pairs: Iterable[tuple[Text, Text]], length: int) -> int:
        sides = (self.vocabulary.sides(a.tokens, b.tokens) for a, b in pairs)
        return sum(0 < length < len(a) + len(b) + self.vocabulary.markers for a, b in sides)

    def questions(self, questions: Sequence[Question], length: int = 0) -> "Encoded":
        """Each alternative of each question, cut to `length` if that is given."""
        texts = self.texts(text for q in questions for text in (q.premise, *q.choices))
        alternatives, cut = [], 0
        for question in questions:
            pairs = [(texts[first], texts[second]) for first, second in question.pairs]
            alternatives.append([self.join(*pair, length) for pair in pairs])
            cut += self.count_cut(pairs, length)
            if (longest := max(len(each.tokens) for each in alternatives[-1])) > self.window:
                raise UserError(
                    f"{question.where}: premise and choice take {longest:,} word pieces, and the "
                    f"model reads {self.window}; shorten them"
                )
        return Encoded(alternatives, texts, cut)

    def in_graph(self, lemma: str) -> bool:
        return self.vectors is not None and self.vectors.row(lemma) is not None


class Encoded(NamedTuple):
    alternatives: list[list[Joined]]
    texts: dict[str, Text]
    pairs_cut: int
