"""The default recipe's step: several rules, a sentence for each, and a score for the story."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from coins_jax import layouts
from coins_jax.decoding import Fresh
from coins_jax.decoding.cache import Lanes
from coins_jax.decoding.merit import Merit
from coins_jax.inputs.wording import Wording, first_gap, same_tokens
from coins_jax.layouts import PAD, Limits, SentenceInput, joined
from coins_jax.models.backbone import Backbone
from coins_jax.settings import Choice


class Situation(NamedTuple):
    """Stories before a step, and the rules that are given for it."""

    slots: Int[Array, "*stories slots width"]
    missing: Bool[Array, "*stories slots"]
    forced: Int[Array, "*stories 2 rule_limit"]
    is_forced: Bool[Array, "*stories 2"]

    @property
    def free(self) -> Bool[Array, " 2"]:
        """The relations that one story leaves to the rule model."""
        return (layouts.rule_subjects(self.slots, self.missing) >= 0) & ~self.is_forced

    def starts(self, prompts: Int[Array, "rows length"]) -> Int[Array, "rows width"]:
        """For a row or more a story, the first words that are given of its next sentence."""
        stories = jnp.arange(len(self.slots)).repeat(len(prompts) // len(self.slots))
        at = stories, self.missing.argmax(1)[stories]
        return jnp.where((self.missing[at] & _has(prompts))[:, None], self.slots[at], PAD)


class Candidates(NamedTuple):
    rules: Int[Array, "stories candidates 2 rule_limit"]
    sentences: Int[Array, "stories candidates sentence_limit"]
    scores: Float[Array, "stories candidates"]


def _has(tokens: Int[Array, "*rows length"]) -> Bool[Array, "*rows"]:
    return (tokens != PAD).any(-1)


@dataclasses.dataclass(frozen=True)
class Chooser:
    wording: Wording
    limits: Limits
    choice: Choice

    @property
    def rule_lanes(self) -> Lanes:
        """There are two different prompts, and the Effect's parts from the other at its cue."""
        return Lanes(self.choice.candidates, len(self.wording.cues.effect) + self.limits.sentence)

    @property
    def sentence_lanes(self) -> Lanes:
        count, own = self.choice.candidates, 2 * self.limits.rules + self.wording.markup(0)
        return Lanes(count, (count - 1) * own)

    def search(self, known: Int[Array, "rows known"], *, rules: bool) -> dict[str, Any]:
        """The options of `generate` that give varied candidates, none of which repeats `known`."""
        fresh = Fresh(self.wording, self.choice.word_penalty, is_event=rules)
        lanes = self.rule_lanes if rules else self.sentence_lanes
        repeats = {"penalty": self.limits.repeat_penalty, "known": known, "fresh": fresh}
        return {"beam": 1, "lanes": lanes, "banned": self.wording.banned, **repeats}

    def candidates(
        self,
        now: Situation,
        rule_prompts: Int[Array, "stories 2 length"],
        write_rules: Callable[[Array], Array],
        write_sentences: Callable[[Array, Array], Array],
        reader: Backbone,
        shown: SentenceInput,
        context_length: int,
    ) -> Candidates:
        stories, slots = now.missing.shape
        count, limit = self.choice.candidates, self.limits.rules
        if not layouts.shows_rules(shown):
            now = now._replace(
                forced=jnp.full_like(now.forced, PAD), is_forced=now.is_forced | True
            )

        backward, is_asked = jax.vmap(self._directions)(now)
        prompts = jnp.where(backward[..., None], rule_prompts[:, 1:], rule_prompts[:, :1])
        prompts = lax.collapse(jnp.where(is_asked[:, None, None], prompts, PAD), 0, 2)
        # An event that is for a later sentence does not start as this one does.
        is_last = jax.vmap(first_gap)(now.missing).sum(1, keepdims=True) == 1
        starts = jnp.where((~backward | is_last).reshape(-1, 1), now.starts(prompts), PAD)
        events = joined(starts, write_rules(joined(prompts, starts)), limit).reshape(
            stories, count, limit
        )
        is_old = jax.vmap(jax.vmap(jax.vmap(_is_sentence, (None, 0)), (0, None)))(events, now.slots)
        events = jnp.where(is_old.any(2, keepdims=True), PAD, events)
        rules = jax.vmap(self._pairs)(now, backward, events)

        def prompt(now: Situation, rules: Int[Array, "2 limit"]) -> Int[Array, " length"]:
            tokens = self.wording.sentence_prompt(now.slots, now.missing, list(rules), shown)
            room = context_length + self.wording.markup(slots) + 2 * limit
            return layouts.squeeze(jnp.where(now.missing.any(), tokens, PAD), room)

        prompts = lax.collapse(jax.vmap(jax.vmap(prompt, (None, 0)))(now, rules), 0, 2)
        starts = now.starts(prompts)
        written = write_sentences(joined(prompts, starts), now.slots.repeat(count, 0))
        sentences = joined(starts, written, self.limits.sentence).reshape(stories, count, -1)
        # An ablation hides the same from the score as from the sentence.
        seen = jax.vmap(layouts.shown_slots, (0, 0, None))(now.slots, now.missing, shown)
        is_for_now = (jnp.arange(2) == 0) | is_last
        told = lax.collapse(jnp.where(is_for_now[:, None, :, None], rules, PAD), 2)
        merit = Merit(self.wording, self.choice)
        scores = merit.of(reader, seen, now.missing, sentences, told, context_length)
        # A rule that only repeated the story has been dropped, and so is its candidate.
        scores = jnp.where(_has(told) | ~_has(told).any(1, keepdims=True), scores, -jnp.inf)
        present = jax.vmap(layouts.rule_subjects)(now.slots, now.missing) >= 0
        return Candidates(jnp.where(present[:, None, :, None], rules, PAD), sentences, scores)

    def _directions(self, now: Situation) -> tuple[Bool[Array, " count"], Bool[Array, ""]]:
        """The lanes that reason back from the ending, and whether any rule is wanted.

        Before a gap's last step, one is enough: its event is for a later sentence.
        """
        count, (effect, cause) = self.choice.candidates, now.free
        is_last, is_steered = first_gap(now.missing).sum() == 1, self._steered(now)
        forward = jnp.where(cause, jnp.where(is_last, count // 2, count - 1), count) * effect
        # A user's event leaves only a later one open.
        is_asked = jnp.where(is_steered.any(), cause & ~is_last, effect | cause)
        return jnp.arange(count) >= forward, is_asked

    def _steered(self, now: Situation) -> Bool[Array, " 2"]:
        return now.is_forced & _has(now.forced)

    def _pairs(
        self, now: Situation, backward: Bool[Array, " count"], events: Int[Array, "count limit"]
    ) -> Int[Array, "count 2 limit"]:
        """Each candidate's Effect and Cause events. A gap's last event is both."""
        is_last, steered = first_gap(now.missing).sum() == 1, self._steered(now)
        given = jnp.where(steered[0], now.forced[0], now.forced[1])
        lead = jnp.where(steered.any(), given, events)
        # The backward lanes' events are for later, so they tell the likeliest Effect another way.
        is_early = ~is_last & ~steered.any() & backward
        effect = jnp.where(is_early[:, None], jnp.where(backward[0], PAD, events[0]), lead)
        has_effects = steered[0] | ~backward[0]
        later = jnp.where(has_effects, events[backward.argmax()], events)
        cause = jnp.where(is_last, lead, jnp.where(backward.any(), later, PAD))
        pairs = jnp.stack([effect, cause], axis=1)
        return jnp.where(now.is_forced[:, None], now.forced, pairs)


def _is_sentence(event: Int[Array, " limit"], sentence: Int[Array, " width"]) -> Bool[Array, ""]:
    """With or without its last token, the full stop."""
    shorter = jnp.where(jnp.roll(sentence, -1).at[-1].set(PAD) == PAD, PAD, sentence)
    return same_tokens(event, sentence) | same_tokens(event, shorter)
