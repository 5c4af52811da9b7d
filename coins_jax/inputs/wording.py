"""The default recipe's prompts, in words that a pretrained backbone already knows.

    Ending: They ate it all.
    Story: Ann baked a cake. It smelled good. ... ...
    Next: Ann ices the cake

The ending comes first, so that the story runs straight into what is to be written. A rule is only
its open side, an event: its known side is a sentence that the model has just read.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from coins_jax import layouts
from coins_jax.core.text.words import content_word
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.layouts import PAD, Layout, Missing, SentenceInput, Slots, Tokens

Cue = tuple[int, ...]


class Cues[Spelling](NamedTuple):
    ending: Spelling
    story: Spelling
    gap: Spelling
    effect: Spelling
    cause: Spelling
    later: Spelling
    text: Spelling
    gist: Spelling
    also: Spelling
    line: Spelling


# Stored models have learnt these, so they must not change.
WORDS = Cues(
    ending="Ending:",
    story="Story:",
    gap=" ...",
    effect="\nNext:",
    cause="\nBecause",
    later="\nLater:",
    text="\nText:",
    gist="\nIn short:",
    also=" and",
    line="\n",
)


def _if(wanted: Bool[Any, ""], *parts: Cue | Tokens) -> Tokens:
    xp = wanted.__array_namespace__()
    return xp.where(wanted, xp.concat([xp.asarray(part) for part in parts]), PAD)


def first_gap(missing: Missing) -> Missing:
    xp = missing.__array_namespace__()
    return missing & (xp.cumsum(missing) == xp.arange(len(missing)) - xp.argmax(missing) + 1)


@dataclasses.dataclass(frozen=True)
class Wording(Layout):
    cues: Cues[Cue]
    # For each token, as int32: a number for the content word that it starts, or `PAD`.
    words: bytes = dataclasses.field(repr=False)
    # The tokens with no letter or digit.
    wordless: tuple[int, ...] = dataclasses.field(repr=False)

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> Self:
        cues, texts = Cues(*map(vocabulary.literal, WORDS)), vocabulary.texts()
        # They would break a rule's spelling, or a prompt's lines.
        banned = (token for token, text in enumerate(texts) if ">" in text or "\n" in text)
        words, numbers = np.full(vocabulary.size + 1, PAD, np.int32), dict[str, int]()
        for token, text in enumerate(texts):
            # Names, with their capital, may come up as often as they like.
            if re.fullmatch(" [a-z]+", text) and (word := content_word(text[1:])):
                words[token] = numbers.setdefault(word, token)
        wordless = tuple(
            token for token, text in enumerate(texts) if not any(map(str.isalnum, text))
        )
        marks = vocabulary.marks
        return cls(marks, cues, words.tobytes(), wordless, banned=(*banned, marks.rule))

    def content(self, tokens: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """The same number for all forms of a content word, and `PAD` for any other token."""
        return jnp.asarray(np.frombuffer(self.words, np.int32))[tokens]

    def beginning(self, prompts: Int[Array, "rows length"]) -> Int[Array, "rows length"]:
        """The tokens of the sentences before the gap, and `PAD` for the others."""

        def from_on(cue: Cue, within: Array | bool) -> Bool[Array, "rows length"]:
            matches = [jnp.roll(prompts, -at, axis=1) == token for at, token in enumerate(cue)]
            return jnp.cumsum(jnp.stack(matches).all(0) & within, axis=1) > 0

        story = from_on(self.cues.story, True)
        return jnp.where(story & ~from_on(self.cues.gap, story), prompts, PAD)

    def markup(self, missing: int) -> int:
        """The most tokens that any prompt has besides its sentences and rules."""
        cues = self.cues
        asked = max(len(cues.later + cues.effect + cues.text + cues.also), len(cues.cause))
        return len(cues.ending + cues.line + cues.story + missing * cues.gap) + asked

    def _sentences(self, slots: Slots, missing: Missing, wanted: Missing) -> Tokens:
        """The `wanted` slots, with a mark for each that is missing."""
        xp = slots.__array_namespace__()
        known = xp.where((wanted & ~missing)[:, None], slots, PAD)
        gaps = xp.where((wanted & missing)[:, None], xp.asarray(self.cues.gap), PAD)
        return xp.concat([known, gaps], axis=1).reshape(-1)

    def story(self, slots: Slots, missing: Missing, through: Any, *, ending: bool = True) -> Tokens:
        """What follows the first gap, and then the story from its start `through` this slot."""
        xp, cues = slots.__array_namespace__(), self.cues
        index, gap = xp.arange(len(slots)), first_gap(missing)
        after = (xp.cumsum(gap) > 0) & ~gap
        has_ending = (after & ~missing & (slots[:, 0] != PAD)).any() & ending
        return xp.concat(
            [
                xp.asarray([self.marks.end]),
                _if(has_ending, cues.ending, self._sentences(slots, missing, after), cues.line),
                xp.asarray(cues.story),
                self._sentences(slots, missing, index <= through),
            ]
        )

    def rule_prompt(self, slots: Slots, missing: Missing, slot: Any, relation: int) -> Tokens:
        xp = slots.__array_namespace__()
        # The marks of a gap tell how many sentences are left to reach the ending.
        gap = first_gap(missing & (xp.arange(len(slots)) > slot))
        leads_in = (relation == 0) & (xp.argmax(gap) == slot + 1)
        story = self.story(slots, missing, slot + leads_in * gap.sum())
        return xp.concat([story, xp.asarray((self.cues.effect, self.cues.cause)[relation])])

    def sentence_prompt(
        self, slots: Slots, missing: Missing, rules: Sequence[Tokens], shown: SentenceInput = "full"
    ) -> Tokens:
        """The sentence tells the `Next` event. Before a gap's last step, the Cause is `Later`."""
        xp, cues, gap = slots.__array_namespace__(), self.cues, first_gap(missing)
        effect, cause = rules
        has_effect, has_cause = ((r != PAD).any() & layouts.shows_rules(shown) for r in rules)
        has_cause = has_cause & ~same_tokens(effect, cause)
        is_later = has_cause & (gap.sum() > 1)
        is_next = has_cause & ~is_later
        through = xp.argmax(missing) + gap.sum() - 1
        return xp.concat(
            [
                self.story(layouts.shown_slots(slots, missing, shown), missing, through),
                _if(is_later, cues.later, cause),
                _if(has_effect | is_next, cues.effect),
                _if(has_effect, effect),
                _if(has_effect & is_next, cues.also),
                _if(is_next, cause),
                xp.asarray(cues.text),
            ]
        )

    def gist_prompt(self, slots: Slots, slot: int) -> Tokens:
        """Asks the annotator for the event that the sentence in `slot` tells."""
        xp = slots.__array_namespace__()
        story = self.story(slots, xp.zeros(len(slots), bool), slot)
        return xp.concat([story, xp.asarray(self.cues.gist)])


def same_tokens(first: Tokens, second: Tokens) -> Bool[Any, ""]:
    """Of two right-padded sequences, whatever their widths."""
    width = min(len(first), len(second))
    return (first[:width] == second[:width]).all() & ((first != PAD).sum() == (second != PAD).sum())
