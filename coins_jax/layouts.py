"""How stories and rules become token sequences.

Every function takes NumPy or JAX arrays, so that training on the host and the recursion on the
device share one definition. Shapes never depend on values: an absent token is a `PAD` anywhere in
a sequence, until `squeeze` (on the device) or `unpad` (on the host) closes the holes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from coins_jax.core.configs import Amount, Positive, Range

PAD = -1
Tokens = Int[Any, " length"]
# What the sentence model is shown. "Ending" is all that follows the gap.
Ablation = Literal["rules_only", "no_ending", "no_rules_no_ending"]
SentenceInput = Literal["full", "no_rules", Ablation]


@dataclasses.dataclass(frozen=True)
class Markers:
    """Ids of the end-of-text token and of the seven added tokens."""

    end: int
    sos: int
    sep: int
    eos: int
    eok: int
    effect: int
    cause: int
    rule: int

    @property
    def added(self) -> tuple[int, ...]:
        return dataclasses.astuple(self)[1:]


@dataclasses.dataclass(frozen=True)
class Limits:
    """The most tokens to generate, `[END]` not counted, and how they are searched for."""

    sentence: Positive
    rules: Positive
    beam: Annotated[int, Range(1, 101)]
    # 0 is `beam`.
    rule_beam: Annotated[int, Range(0, 101)]
    repeat_penalty: Amount

    @property
    def for_rules(self) -> int:
        """The width of the beam for rules."""
        return self.rule_beam or self.beam


def context(slots: Int[Any, "slots width"], missing: Bool[Any, " slots"], marks: Markers) -> Tokens:
    """`[SOS]`, the known sentences with one `[SEP]` a gap, `[EOS]`. An open ending gets none."""
    xp = slots.__array_namespace__()
    known = ~missing & (slots[:, 0] != PAD)
    ends_gap = missing & xp.concat([known[1:], xp.asarray([False])])
    sentences = xp.where(known[:, None], slots, PAD)
    body = xp.concat([sentences, xp.where(ends_gap, marks.sep, PAD)[:, None]], axis=1)
    return xp.concat([xp.asarray([marks.sos]), body.reshape(-1), xp.asarray([marks.eos])])


def rule_subjects(slots: Int[Any, "slots width"], missing: Bool[Any, " slots"]) -> Int[Any, " 2"]:
    """The slots around the first gap, which Effect and Cause concern; -1 where there is none."""
    xp = slots.__array_namespace__()
    first = xp.argmax(missing)
    after = ~missing & (slots[:, 0] != PAD) & (xp.arange(len(slots)) > first)
    subjects = xp.stack([first - 1, xp.where(after.any(), xp.argmax(after), -1)])
    return xp.where(missing.any(), subjects, -1)


def rule_prompt(story: Tokens, sentence: Tokens, relation: int, marks: Markers) -> Tokens:
    """Asks for the Effect (`relation` 0) or Cause (1) rules of `sentence` after the context."""
    xp = story.__array_namespace__()
    return xp.concat([story, sentence, xp.asarray([(marks.effect, marks.cause)[relation]])])


def shows_rules(shown: SentenceInput) -> bool:
    return shown not in ("no_rules", "no_rules_no_ending")


def sentence_prompt(
    slots: Int[Any, "slots width"],
    missing: Bool[Any, " slots"],
    rules: Sequence[Tokens],
    marks: Markers,
    shown: SentenceInput = "full",
) -> Tokens:
    """`[EFFECT] E [CAUSE] C [EOK]` and the context, less any relation that has no subject."""
    xp = slots.__array_namespace__()
    present = (rule_subjects(slots, missing) >= 0) & shows_rules(shown)
    knowledge = [
        xp.where(present[relation], xp.concat([xp.asarray([marker]), rules[relation]]), PAD)
        for relation, marker in enumerate((marks.effect, marks.cause))
    ]
    end = {"full": len(slots), "no_rules": len(slots), "rules_only": 0}.get(
        shown, xp.argmax(missing)
    )
    story = context(xp.where(xp.arange(len(slots))[:, None] < end, slots, PAD), missing, marks)
    return xp.concat([*knowledge, xp.asarray([marks.eok]), story])


def whole_rules(rules: Tokens, limit: int, marks: Markers) -> Tokens:
    """At most `limit` tokens of a longer rule set, cut after a whole rule if one fits."""
    xp = rules.__array_namespace__()
    index = xp.arange(len(rules))
    boundary = xp.max(xp.where((rules == marks.rule) & (index <= limit), index, 0))
    return xp.where(index < xp.where(boundary > 0, boundary, limit), rules, PAD)


def unpad(tokens: Tokens) -> Int[np.ndarray, " real"]:
    return tokens[tokens != PAD]


def squeeze(tokens: Int[Array, " length"], capacity: int) -> Int[Array, " capacity"]:
    """The real tokens moved to the front of `capacity` places."""
    real = tokens != PAD
    places = jnp.where(real, jnp.cumsum(real) - 1, capacity)
    return jnp.full(capacity, PAD).at[places].set(tokens, mode="drop")


def stack(sequences: Sequence[Tokens], shape: tuple[int, int] | None = None) -> np.ndarray:
    """Ragged sequences as the top left of an array of `PAD`."""
    rows = np.full(shape or (len(sequences), max(1, *map(len, sequences))), PAD, np.int32)
    for row, sequence in enumerate(sequences):
        rows[row, : len(sequence)] = sequence
    return rows
