"""Stories and annotations as the prompts and targets that the models are trained and scored on."""

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from coins_jax import layouts
from coins_jax.core.errors import UserError
from coins_jax.data.records import Annotation, Story
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.layouts import Layout, Limits, SentenceInput, Tokens, unpad, whole_rules
from coins_jax.packing import Example, Pair

# For each step of a story, its Effect and Cause rules; None where the step has no such sentence.
StepRules = Sequence[Sequence[str] | None]
# What one story or annotation gives each model to learn.
Item = Mapping[str, Sequence[Example]]


class View(NamedTuple):
    """A story as one step sees it, with the gold sentences of the steps before."""

    slots: Int[np.ndarray, "slots width"]
    missing: Bool[np.ndarray, " slots"]

    @property
    def subjects(self) -> list[int]:
        return layouts.rule_subjects(self.slots, self.missing).tolist()


class Question(NamedTuple):
    """Asks for the Effect (0) or Cause (1) rules of a sentence."""

    prompt: Tokens
    sentence: str
    relation: int


class Sequencer:
    """The recipe as published: rule sets are read and written whole, in GLUCOSE's spelling."""

    def __init__(self, vocabulary: Vocabulary, limits: Limits):
        self.vocabulary, self.marks, self.limits = vocabulary, vocabulary.marks, limits

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.marks)

    def view(self, story: Story, missing: Sequence[int]) -> View:
        slots = layouts.stack([self.vocabulary.encode(text) for text in story.sentences])
        return View(slots, np.isin(np.arange(len(slots)), missing))

    def steps(self, story: Story) -> Iterator[View]:
        slots, missing = self.view(story, story.missing)
        for slot in story.missing:
            yield View(slots, missing & (np.arange(len(slots)) >= slot))

    def context(self, view: View) -> Tokens:
        return unpad(layouts.context(*view, self.marks))

    def rule_prompt(self, view: View, slot: int, relation: int) -> Tokens:
        return unpad(self.layout.rule_prompt(*view, slot, relation))

    def question(self, story: Story, missing: Sequence[int], slot: int, relation: int) -> Question:
        prompt = self.rule_prompt(self.view(story, missing), slot, relation)
        return Question(prompt, story.sentences[slot], relation)

    def silver_question(self, story: Story, slot: int, relation: int) -> Question:
        """For the annotator, which sees the whole story."""
        return self.question(story, (), slot, relation)

    def ready_rules(self, annotations: Sequence[Annotation]) -> dict[tuple, list[str]]:
        """Those that need no annotator, by their story's sentences, slot and relation."""
        return {}

    def teaches(self, story: Story, rules: Sequence[str], slot: int, relation: int) -> bool:
        """Whether joint training learns from this rule set about `slot`."""
        return bool(rules)

    def whole_set(self, rules: Sequence[str], relation: int) -> Tokens:
        return self.vocabulary.join_rules(rules)

    def rule_set(self, rules: Sequence[str] | None, relation: int) -> Tokens:
        """As much of it as the limit allows."""
        tokens, limit = self.whole_set(rules or (), relation), self.limits.rules
        return tokens if len(tokens) <= limit else unpad(whole_rules(tokens, limit, self.marks))

    def spell(self, tokens: Tokens, sentence: str, relation: int) -> list[str]:
        """The rules that a model wrote about `sentence`, as users read them."""
        return self.vocabulary.decode_rules(tokens)

    def pair(self, prompt: Tokens, target: Tokens) -> Pair:
        return Pair(unpad(prompt), np.append(unpad(target), np.int32(self.marks.end)))

    def rule_example(self, view: View, subjects: Sequence[int], rules: StepRules) -> Example:
        return [
            self.pair(self.rule_prompt(view, subjects[at], at), self.rule_set(texts, at))
            for at, texts in enumerate(rules)
            if texts
        ]

    def sentence_pairs(
        self, story: Story, rules: Sequence[StepRules], shown: SentenceInput = "full"
    ) -> list[Pair]:
        """One for each step."""

        def pair(slot: int, view: View, sets: StepRules) -> Pair:
            tokens = [self.rule_set(texts, relation) for relation, texts in enumerate(sets)]
            return self.pair(self.layout.sentence_prompt(*view, tokens, shown), view.slots[slot])

        return [pair(*step) for step in zip(story.missing, self.steps(story), rules, strict=True)]

    def annotator_items(self, annotations: Sequence[Annotation], *, by_story: bool) -> list[Item]:
        """One for each annotation, or one for each story, whose annotations then share its text."""
        examples: dict[str | int, list[Pair]] = collections.defaultdict(list)
        for at, each in enumerate(annotations):
            examples[each.story.key if by_story else at] += self.annotator_pairs(each)
        return [{"annotator": [example]} for example in examples.values()]

    def annotator_pairs(self, annotation: Annotation) -> Iterable[Pair]:
        view, sets = self.view(annotation.story, ()), (annotation.effect, annotation.cause)
        return self.rule_example(view, [annotation.slot] * 2, sets)

    def joint_examples(
        self, story: Story, rules: Sequence[StepRules], shown: SentenceInput = "full"
    ) -> Item:
        steps = zip(self.steps(story), rules, strict=True)
        examples = (self.rule_example(view, view.subjects, sets) for view, sets in steps)
        return {
            "rule": [example for example in examples if example],
            "sentence": [[pair] for pair in self.sentence_pairs(story, rules, shown)],
        }

    def sizes(self, story: Story) -> tuple[int, int]:
        """Bounds on the tokens of any context of the story, and of any of its sentences."""
        lengths = [len(self.vocabulary.encode(text)) for text in story.sentences]
        for slot in story.missing:
            lengths[slot] = max(lengths[slot], self.limits.sentence)
        return sum(lengths) + 2, max(lengths)

    def longest(self, story: Story) -> int:
        """A bound on the tokens of any sequence with rules."""
        context, sentence = self.sizes(story)
        rule_set = 1 + self.limits.rules
        # Written step by step, only the last gap's [SEP] is left at the longest.
        return (
            context
            + max(sentence + rule_set, 2 * rule_set + 1 if story.missing else 0)
            + bool(story.missing)
        )

    def check_window(self, story: Story, window: int, *, rules: bool) -> None:
        """Refuses a story whose longest sequence could outgrow the model."""
        needed = self.longest(story) if rules else self.sizes(story)[0] + len(story.missing)
        if needed > window:
            raise UserError(
                f"{story.where}: with all that is to be written this story can take {needed} "
                f"tokens, but the model's window is {window}; shorten it or ask for fewer sentences"
            )
