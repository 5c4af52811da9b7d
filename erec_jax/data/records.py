"""The plain records that readers produce."""

import dataclasses
import itertools
import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

from coins_jax.core.io.files import hash_texts
from coins_jax.core.text.leaks import text_key

Task = Literal["copa", "sct"]
Direction = Literal["cause", "effect"]


class Pair(NamedTuple):
    """A cause and its effect, or a sentence and the next."""

    first: str
    second: str

    @property
    def key(self) -> str:
        """The same in either order: a pair turned round still gives a question away."""
        return " ".join(sorted(map(text_key, self)))


@dataclasses.dataclass(frozen=True)
class Question:
    # Empty if the file gives none.
    id: str
    # The premise, or the sentences of a story before its ending.
    context: tuple[str, ...]
    choices: tuple[str, ...]
    asks_for: Direction
    # Counted from 0.
    answer: int | None
    where: str = dataclasses.field(default="", compare=False)

    @property
    def name(self) -> str:
        """The id or, for want of one, the file's name and the line."""
        return self.id or os.path.basename(self.where)

    @property
    def premise(self) -> str:
        return " ".join(self.context)

    @property
    def parts(self) -> dict[str, str]:
        choices = {f"choice{number}": text for number, text in enumerate(self.choices, start=1)}
        return {"premise": self.premise} | choices

    def pair(self, choice: str) -> Pair:
        """The premise and `choice`, the cause first."""
        return (
            Pair(choice, self.premise) if self.asks_for == "cause" else Pair(self.premise, choice)
        )

    @property
    def pairs(self) -> list[Pair]:
        return [self.pair(choice) for choice in self.choices]

    @property
    def keys(self) -> set[str]:
        """A pair or another question that has one of these keys gives this question away."""
        following = itertools.pairwise(self.context)
        endings = ((self.context[-1], choice) for choice in self.choices)
        pairs = [*self.pairs, *itertools.starmap(Pair, [*following, *endings])]
        return {*self._own_keys, *(pair.key for pair in pairs)}

    @property
    def _own_keys(self) -> set[str]:
        if len(self.context) > 1:
            return {text_key(self.premise)}
        return {pair.key for pair in self.pairs}

    @property
    def fingerprint(self) -> str:
        """Equal for one question however a data set spells it."""
        return hash_texts(sorted(self._own_keys))


def keys_of(questions: Iterable[Question]) -> set[str]:
    return {key for question in questions for key in question.keys}


def without(questions: Iterable[Question], keys: set[str]) -> list[Question]:
    """Those that give away no question with these `keys`."""
    return [question for question in questions if keys.isdisjoint(question.keys)]
