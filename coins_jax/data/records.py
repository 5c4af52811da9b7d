"""The plain records that readers return and everything downstream consumes."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from coins_jax.core.io.files import hash_texts
from coins_jax.core.text.leaks import text_key

Task = Literal["nsc", "seg"]
Relation = Literal["effect", "cause"]
RuleForm = Literal["general", "specific"]

RELATIONS: tuple[Relation, Relation] = ("effect", "cause")


class Steering(NamedTuple):
    """A user's rules for the step that writes `slot`, in place of the rule model's."""

    slot: int
    relation: Relation
    rules: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Story:
    """A story as sentence slots.

    `missing` lists the slots to write, counted from 0. Such a slot holds its gold sentence, or ""
    when there is none. `where` is "file:line", for messages.
    """

    id: str
    sentences: tuple[str, ...]
    missing: tuple[int, ...] = ()
    where: str = dataclasses.field(default="", compare=False)
    steering: Sequence[Steering] = dataclasses.field(default=(), hash=False)
    # The words that a missing slot's sentence has to start with.
    starts: Sequence[tuple[int, str]] = dataclasses.field(default=(), hash=False)

    @functools.cached_property
    def key(self) -> str:
        """Equal for one story however a data set spells it."""
        return text_key("".join(self.sentences))

    @functools.cached_property
    def fingerprint(self) -> str:
        return hash_texts([self.key])

    @property
    def gold(self) -> tuple[str, ...]:
        return tuple(self.sentences[slot] for slot in self.missing)

    @property
    def unknown(self) -> tuple[int, ...]:
        """The missing slots that have no gold."""
        return tuple(slot for slot, text in enumerate(self.sentences) if not text)

    @property
    def steered(self) -> list[list[Sequence[str] | None]]:
        """For each missing sentence, the Effect and the Cause rules that the user gave."""
        given = {(slot, relation): rules for slot, relation, rules in self.steering}
        return [[given.get((slot, relation)) for relation in RELATIONS] for slot in self.missing]

    @property
    def subjects(self) -> tuple[int, int]:
        """The slots around the first gap, which Effect and Cause concern; -1 if there is none."""
        later = range(self.missing[0], len(self.sentences))
        return self.missing[0] - 1, next((at for at in later if at not in self.missing), -1)

    def with_next(self, sentence: str) -> Self:
        """With its first missing slot filled."""
        slot, *later = self.missing
        sentences = (*self.sentences[:slot], sentence, *self.sentences[slot + 1 :])
        return dataclasses.replace(self, sentences=sentences, missing=tuple(later))

    def by_step(self) -> list[Self]:
        """As each step would find it, if the steps before wrote the gold sentences."""
        return [*itertools.accumulate(self.gold[:-1], type(self).with_next, initial=self)]

    def without_gold(self) -> Self:
        given = ("" if slot in self.missing else text for slot, text in enumerate(self.sentences))
        return dataclasses.replace(self, sentences=tuple(given))


@dataclasses.dataclass(frozen=True)
class Annotation:
    """One annotator's rule sets about sentence `slot` of a full story.

    An empty set is unknown: it does not say that the sentence has no such rule.
    """

    story: Story
    slot: int
    effect: tuple[str, ...]
    cause: tuple[str, ...]
