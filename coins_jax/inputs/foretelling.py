"""What the default recipe's models learn: rules that foretell a sentence, and to follow them."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from coins_jax.core.text.leaks import text_key
from coins_jax.core.text.rules import plain
from coins_jax.data import events
from coins_jax.data.records import Annotation, Story
from coins_jax.inputs.sequences import Item, Question, Sequencer, StepRules, View
from coins_jax.inputs.wording import Wording
from coins_jax.layouts import SentenceInput, Tokens, shows_rules, unpad
from coins_jax.packing import Example, Pair


class Foretelling(Sequencer):
    @functools.cached_property
    def layout(self) -> Wording:
        return Wording.of(self.vocabulary)

    def silver_question(self, story: Story, slot: int, relation: int) -> Question:
        """The open side is the event of the neighbouring sentence, wherever there is one."""
        question = super().silver_question(story, slot, relation)
        neighbour = _neighbour(slot, relation)
        if neighbour not in range(len(story.sentences)):
            return question
        prompt = self.layout.gist_prompt(self.view(story, ()).slots, neighbour)
        return question._replace(prompt=unpad(prompt))

    def ready_rules(self, annotations: Sequence[Annotation]) -> dict[tuple, list[str]]:
        """People's rules that foretell the neighbouring sentence."""
        return {
            (each.story.sentences, each.slot, relation): found
            for each in annotations
            for relation, rules in enumerate((each.effect, each.cause))
            if (found := _foretelling(each.story, rules, relation, _neighbour(each.slot, relation)))
        }

    def teaches(self, story: Story, rules: Sequence[str], slot: int, relation: int) -> bool:
        return bool(_foretelling(story, rules, relation, _neighbour(slot, relation)))

    def whole_set(self, rules: Sequence[str], relation: int) -> Tokens:
        sides = (events.known_and_open(rule, relation)[1] for rule in rules)
        return self.vocabulary.encode(" and ".join(filter(None, sides)))

    def spell(self, tokens: Tokens, sentence: str, relation: int) -> list[str]:
        event = plain(self.vocabulary.decode(tokens))
        is_new = text_key(event) not in ("", text_key(sentence))
        return [events.to_rule(sentence, event, relation)] * is_new

    def annotator_pairs(self, annotation: Annotation) -> Iterator[Pair]:
        """A rule's known side also shows how a sentence is put as an event."""
        view, sets = self.view(annotation.story, ()), (annotation.effect, annotation.cause)
        for at, texts in enumerate(sets):
            # Each rule is a target of its own, so a long set loses none.
            prompt = self.rule_prompt(view, annotation.slot, at)
            yield from (self.pair(prompt, self.rule_set([rule], at)) for rule in texts)
        prompt = self.layout.gist_prompt(view.slots, annotation.slot)
        known = (events.known_and_open(r, at)[0] for at, texts in enumerate(sets) for r in texts)
        for event in filter(None, dict.fromkeys(known)):
            yield self.pair(prompt, self.rule_set([event], 0))

    def joint_examples(
        self, story: Story, rules: Sequence[StepRules], shown: SentenceInput = "full"
    ) -> Item:
        """Both models learn only events that foretell their sentence.

        The rule model writes in the story's tense, where a pretrained model knows what comes next.
        The sentence model also learns to write without rules, and to read a plain story.
        """
        views = list(self.steps(story))
        ends = [view.subjects[1] for view in views]
        told = zip(story.missing, ends, rules, strict=True)
        steps = [
            [_told_events(story, effect, 0, slot), _told_events(story, cause, 1, end - 1)]
            for slot, end, (effect, cause) in told
        ]
        retold = [[found[1:] for found in step] for step in steps]
        # Users' rules are mostly in the present tense, so half of the stories keep it.
        read = retold if int(story.fingerprint, 16) % 2 else [[f[:1] for f in s] for s in steps]
        variants = [read] * shows_rules(shown) + [[((), ())] * len(views)]
        for_sentences = zip(*(self.sentence_pairs(story, v, shown) for v in variants), strict=True)

        def for_rules(view: View, sets: StepRules) -> Example:
            pairs = self.rule_example(view, view.subjects, sets)
            if (first := int(view.missing.argmax())) != story.missing[0]:
                return pairs
            # The beginning is read anyway, and teaches the stories' style.
            cue = len(unpad(self.layout.story(*view, -1))) - 1
            return [Pair(*np.split(unpad(self.layout.story(*view, first - 1)), [cue])), *pairs]

        def by_gap(steps: Iterator[Example]) -> list[Example]:
            """The steps of a gap share their ending and their beginning."""
            gaps = itertools.groupby(zip(ends, steps, strict=True), key=lambda step: step[0])
            examples = ([pair for _, step in gap for pair in step] for _, gap in gaps)
            return [example for example in examples if example]

        start = unpad(self.layout.story(*views[0], -1, ending=False))
        whole = Pair(start, unpad(np.ravel(views[0].slots)))
        first, *others = by_gap(for_sentences)
        return {
            "rule": by_gap(map(for_rules, views, retold)),
            "sentence": [[*first, whole], *others],
        }

    def longest(self, story: Story) -> int:
        """A Cause prompt and its rule, or a sentence's prompt with both rules."""
        context, sentence = self.sizes(story)
        markup, limit = self.layout.markup(len(story.missing)), self.limits.rules
        return context + markup + limit + max(sentence, limit)


def _neighbour(slot: int, relation: int) -> int:
    return slot - 1 if relation else slot + 1


def _foretelling(story: Story, rules: Sequence[str] | None, relation: int, slot: int) -> list[str]:
    """The rule whose event the sentence in `slot` tells best, if it tells any."""

    def told(rule: str) -> float:
        return events.told(events.known_and_open(rule, relation)[1], story.sentences[slot])

    if slot not in range(len(story.sentences)):
        return []
    return [rule for rule in sorted(rules or (), key=told)[-1:] if told(rule) >= events.TOLD]


def _told_events(story: Story, rules: Sequence[str] | None, relation: int, slot: int) -> list[str]:
    """The event of that rule, or else the sentence: as it is, and in the sentence's tense."""
    if rules is None:
        return []
    sentence, found = story.sentences[slot], _foretelling(story, rules, relation, slot)
    event = events.known_and_open(found[0], relation)[1] if found else events.bare(sentence)
    return [event, events.retold(event, sentence)]
