"""How stories and rules become token sequences.

Every function takes NumPy or JAX arrays, so that training on the host and the recursion on the
device share one definition. Shapes never depend on values: an absent token is a `PAD` anywhere in
a sequence, until `squeeze` (on the device) or `unpad` (on the host) closes the holes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from coins_jax.core.configs import Amount, Positive, Range

PAD = -1
Tokens = Int[Any, " length"]
Slots = Int[Any, "slots width"]
Missing = Bool[Any, " slots"]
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


def context(slots: Slots, missing: Missing, marks: Markers) -> Tokens:
    """`[SOS]`, the known sentences with one `[SEP]` a gap, `[EOS]`. An open ending gets none."""
    xp = slots.__array_namespace__()
    known = ~missing & (slots[:, 0] != PAD)
    ends_gap = missing & xp.concat([known[1:], xp.asarray([False])])
    sentences = xp.where(known[:, None], slots, PAD)
    body = xp.concat([sentences, xp.where(ends_gap, marks.sep, PAD)[:, None]], axis=1)
    return xp.concat([xp.asarray([marks.sos]), body.reshape(-1), xp.asarray([marks.eos])])


def rule_subjects(slots: Slots, missing: Missing) -> Int[Any, " 2"]:
    """The slots around the first gap, which Effect and Cause concern; -1 where there is none."""
    xp = slots.__array_namespace__()
    first = xp.argmax(missing)
    after = ~missing & (slots[:, 0] != PAD) & (xp.arange(len(slots)) > first)
    subjects = xp.stack([first - 1, xp.where(after.any(), xp.argmax(after), -1)])
    return xp.where(missing.any(), subjects, -1)


def shows_rules(shown: SentenceInput) -> bool:
    return shown not in ("no_rules", "no_rules_no_ending")


def shown_slots(slots: Slots, missing: Missing, shown: SentenceInput) -> Slots:
    xp = slots.__array_namespace__()
    ends = {"full": len(slots), "no_rules": len(slots), "rules_only": 0}
    return xp.where(
        xp.arange(len(slots))[:, None] < ends.get(shown, xp.argmax(missing)), slots, PAD
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """The prompts as published, which are built from the added tokens."""

    marks: Markers
    # Tokens that no rule or sentence may hold, besides the added ones.
    banned: tuple[int, ...] = dataclasses.field(default=(), kw_only=True)

    def rule_prompt(self, slots: Slots, missing: Missing, slot: Any, relation: int) -> Tokens:
        """Asks for the Effect (`relation` 0) or Cause (1) rules of the sentence in `slot`."""
        xp, marks = slots.__array_namespace__(), self.marks
        asked = xp.asarray([(marks.effect, marks.cause)[relation]])
        return xp.concat([context(slots, missing, marks), slots[slot], asked])

    def sentence_prompt(
        self, slots: Slots, missing: Missing, rules: Sequence[Tokens], shown: SentenceInput = "full"
    ) -> Tokens:
        """`[EFFECT] E [CAUSE] C [EOK]` and the context, less any relation that has no subject."""
        xp, marks = slots.__array_namespace__(), self.marks
        present = (rule_subjects(slots, missing) >= 0) & shows_rules(shown)
        knowledge = [
            xp.where(present[relation], xp.concat([xp.asarray([marker]), rules[relation]]), PAD)
            for relation, marker in enumerate((marks.effect, marks.cause))
        ]
        story = context(shown_slots(slots, missing, shown), missing, marks)
        return xp.concat([*knowledge, xp.asarray([marks.eok]), story])

    def markup(self, missing: int) -> int:
        """The most tokens that a rule's prompt has besides its context and its subject."""
        return 1


class Tree(NamedTuple):
    """Sequences in which each shares its start with the one before. Shared tokens are run once."""

    # Where a sequence has a token of its own. Those are the nodes, numbered in this order.
    is_node: Bool[Any, "sequences length"]
    # For each token, its node, and the last sequence that shares it.
    node: Int[Any, "sequences length"]
    last: Int[Any, "sequences length"]


def tree(sequences: Int[Any, "sequences length"]) -> Tree:
    """Of right-padded sequences."""
    xp, count = sequences.__array_namespace__(), len(sequences)
    number = xp.arange(count)[:, None]
    differs = (sequences != xp.roll(sequences, 1, axis=0)) | (number == 0)
    has_parted = xp.cumsum(differs, axis=1) > 0
    is_node = has_parted & (sequences != PAD)
    nodes = xp.cumsum(is_node.reshape(-1)).reshape(is_node.shape) - 1
    parts_next = xp.roll(has_parted, -1, axis=0)
    last = xp.minimum.accumulate(xp.where(parts_next, number, count)[::-1])[::-1]
    return Tree(is_node, xp.maximum.accumulate(xp.where(is_node, nodes, 0)), last)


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


def joined(
    first: Int[Array, "rows a"], second: Int[Array, "rows b"], capacity: int = 0
) -> Int[Array, "rows capacity"]:
    """Each row of `second` straight after that of `first`, by default in the width of `first`."""
    both = jnp.concatenate([first, second], axis=1)
    return jax.vmap(squeeze, (0, None))(both, capacity or first.shape[1])


def stack(sequences: Sequence[Tokens], shape: tuple[int, int] | None = None) -> np.ndarray:
    """Ragged sequences as the top left of an array of `PAD`."""
    rows = np.full(shape or (len(sequences), max(1, *map(len, sequences))), PAD, np.int32)
    for row, sequence in enumerate(sequences):
        rows[row, : len(sequence)] = sequence
    return rows
