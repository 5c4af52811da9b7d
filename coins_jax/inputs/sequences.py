"""Stories and annotations as the prompts and targets that the models are trained and scored on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from coins_jax import layouts
from coins_jax.core.errors import UserError
from coins_jax.data.records import Annotation, Story
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.layouts import Limits, SentenceInput, Tokens, unpad
from coins_jax.packing import Example, Pair

# For each step of a story, its Effect and Cause rules; None where the step has no such sentence.
StepRules = Sequence[Sequence[str] | None]


class View(NamedTuple):
    """A story as one step sees it, with the gold sentences of the steps before."""

    slots: Int[np.ndarray, "slots width"]
    missing: Bool[np.ndarray, " slots"]

    @property
    def subjects(self) -> list[int]:
        return layouts.rule_subjects(self.slots, self.missing).tolist()


class Sequencer:
    def __init__(self, vocabulary: Vocabulary, limits: Limits):
        self.vocabulary, self.marks, self.limits = vocabulary, vocabulary.marks, limits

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
        return unpad(
            layouts.rule_prompt(self.context(view), view.slots[slot], relation, self.marks)
        )

    def rule_set(self, rules: Sequence[str] | None) -> Tokens:
        return self.vocabulary.encode_rules(rules or (), self.limits.rules)

    def pair(self, prompt: Tokens, target: Tokens) -> Pair:
        return Pair(unpad(prompt), np.append(unpad(target), np.int32(self.marks.end)))

    def rule_example(self, view: View, subjects: Sequence[int], rules: StepRules) -> Example:
        return [
            self.pair(self.rule_prompt(view, subjects[relation], relation), self.rule_set(texts))
            for relation, texts in enumerate(rules)
            if texts
        ]

    def annotator_examples(self, annotation: Annotation) -> dict[str, list[Example]]:
        view, rules = self.view(annotation.story, ()), (annotation.effect, annotation.cause)
        return {"annotator": [self.rule_example(view, [annotation.slot] * 2, rules)]}

    def joint_examples(
        self, story: Story, rules: Sequence[StepRules], shown: SentenceInput = "full"
    ) -> dict[str, list[Example]]:
        examples: dict[str, list[Example]] = {"rule": [], "sentence": []}
        for slot, view, step_rules in zip(story.missing, self.steps(story), rules, strict=True):
            if rule_example := self.rule_example(view, view.subjects, step_rules):
                examples["rule"].append(rule_example)
            sets = [self.rule_set(texts) for texts in step_rules]
            prompt = layouts.sentence_prompt(*view, sets, self.marks, shown)
            examples["sentence"].append([self.pair(prompt, view.slots[slot])])
        return examples

    def sizes(self, story: Story) -> tuple[int, int]:
        """Bounds on the tokens of any context of the story, and of any of its sentences."""
        lengths = [len(self.vocabulary.encode(text)) for text in story.sentences]
        for slot in story.missing:
            lengths[slot] = max(lengths[slot], self.limits.sentence)
        return sum(lengths) + 2, max(lengths)

    def check_window(self, story: Story, window: int, *, rules: bool) -> None:
        """Refuses a story whose longest sequence could outgrow the model."""
        needed, sentence = self.sizes(story)
        if rules:
            rule_set = 1 + self.limits.rules
            needed += max(sentence + rule_set, 2 * rule_set + 1 if story.missing else 0)
        # Each gap has a [SEP], but written step by step only the last is left at the longest.
        needed += min(len(story.missing), 1) if rules else len(story.missing)
        if needed > window:
            raise UserError(
                f"{story.where}: with all that is to be written this story can take {needed} "
                f"tokens, but the model's window is {window}; shorten it or ask for fewer sentences"
            )
