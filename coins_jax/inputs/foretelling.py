"""What the default recipe's models learn: rules that foretell a sentence, and to follow them."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from coins_jax.core.text.leaks import text_key
from coins_jax.data import events
from coins_jax.data.records import Annotation, Story
from coins_jax.inputs.sequences import Item, Question, Sequencer, StepRules, View
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.inputs.wording import Wording
from coins_jax.layouts import Limits, SentenceInput, Tokens, shows_rules, unpad
from coins_jax.packing import Example, Pair


class Foretelling(Sequencer):
    layout: Wording

    def __init__(self, vocabulary: Vocabulary, limits: Limits):
        super().__init__(vocabulary, limits)
        self.layout = Wording.of(vocabulary)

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

    def whole_set(self, rules: Sequence[str], relation: int) -> Tokens:
        sides = (events.known_and_open(rule, relation)[1] for rule in rules)
        return self.vocabulary.encode(" and ".join(filter(None, sides)))

    def spell(self, tokens: Tokens, sentence: str, relation: int) -> list[str]:
        event = events.plain(self.vocabulary.decode(tokens))
        is_new = text_key(event) not in ("", text_key(sentence))
        return [events.to_rule(sentence, event, relation)] * is_new

    def rule_example(self, view: View, subjects: Sequence[int], rules: StepRules) -> Example:
        """Each rule is a target of its own, so a long set loses none."""
        return [
            self.pair(self.rule_prompt(view, subjects[at], at), self.rule_set([rule], at))
            for at, texts in enumerate(rules)
            for rule in texts or ()
        ]

    def annotator_items(self, annotations: Sequence[Annotation]) -> list[Item]:
        """One for each story. A rule's known side shows how a sentence is put as an event."""

        def pairs(each: Annotation) -> Iterator[Pair]:
            view, sets = self.view(each.story, ()), (each.effect, each.cause)
            yield from self.rule_example(view, [each.slot] * 2, sets)
            prompt = self.layout.gist_prompt(view.slots, each.slot)
            known = (
                events.known_and_open(r, at)[0] for at, texts in enumerate(sets) for r in texts
            )
            for event in filter(None, dict.fromkeys(known)):
                yield self.pair(prompt, self.rule_set([event], 0))

        by_story = collections.defaultdict(list)
        for each in annotations:
            by_story[each.story.key] += pairs(each)
        return [{"annotator": [example]} for example in by_story.values()]

    def joint_examples(
        self, story: Story, rules: Sequence[StepRules], shown: SentenceInput = "full"
    ) -> Item:
        """The sentence model also learns to write without rules, and to read a plain story."""
        views = list(self.steps(story))
        ends = [view.subjects[1] for view in views]
        foretelling = [
            [_foretelling(story, effect, 0, slot), _foretelling(story, cause, 1, end - 1)]
            for slot, end, (effect, cause) in zip(story.missing, ends, rules, strict=True)
        ]
        for_rules = [
            self.rule_example(v, v.subjects, sets) for v, sets in zip(views, rules, strict=True)
        ]
        variants = [foretelling] * shows_rules(shown) + [[((), ())] * len(views)]
        for_sentences = zip(*(self.sentence_pairs(story, v, shown) for v in variants), strict=True)

        def by_gap(steps: Sequence[Example] | Iterator[Example]) -> list[Example]:
            """The steps of a gap share their ending and their beginning."""
            gaps = itertools.groupby(zip(ends, steps, strict=True), key=lambda step: step[0])
            examples = ([pair for _, step in gap for pair in step] for _, gap in gaps)
            return [example for example in examples if example]

        start = unpad(self.layout.story(*views[0], -1, ending=False))
        whole = Pair(start, unpad(np.ravel(views[0].slots)))
        first, *others = by_gap(for_sentences)
        return {"rule": by_gap(for_rules), "sentence": [[*first, whole], *others]}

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
