"""What the pipeline asks of a story system, and the records it gets back."""

import abc
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, TypedDict

from etils.epath import Path

from coins_jax.core.stages import Stage
from coins_jax.data.records import Story
from coins_jax.data.splits import Corpus
from coins_jax.packing import Example
from coins_jax.run import Run, Start


class Step(TypedDict):
    effect: list[str]
    cause: list[str]
    sentence: str
    # The sentence reached the length limit, and may have been cut short there.
    truncated: bool


class Completion(TypedDict):
    id: str
    story: list[str]
    generated: list[str]
    steps: list[Step]


def to_completion(story: Story, steps: Sequence[Step]) -> Completion:
    generated = [step["sentence"] for step in steps]
    written = dict(zip(story.missing, generated, strict=True))
    sentences = [written.get(slot, text) for slot, text in enumerate(story.sentences)]
    return Completion(id=story.id, story=sentences, generated=generated, steps=list(steps))


class Evidence(NamedTuple):
    """What a system offers for scoring, beside its completions."""

    # For each kind of perplexity, each story's gold sentences with their prompts.
    gold: dict[str, list[Sequence[Example]]]
    oracle: list[Completion] | None = None


class Method(abc.ABC):
    # The stage that trains the final models, their names, and the one that writes sentences.
    stage: ClassVar[str]
    model_names: ClassVar[tuple[str, ...]]
    writer: ClassVar[str] = "sentence"
    uses_rules: ClassVar[bool]

    def __init__(self, run: Run):
        self.run = run

    def check(self, story: Story) -> None:
        self.run.sequencer.check_window(story, self.run.config.window, rules=self.uses_rules)

    def size(self, story: Story) -> tuple[int, ...]:
        """Stories of like size are decoded together."""
        return len(story.missing), *self.run.sequencer.sizes(story.without_gold())

    @abc.abstractmethod
    def training_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        """The stages up to the trained models. Inputs that they lack are refused here."""

    @abc.abstractmethod
    def complete(self, stories: Sequence[Story], rows: int) -> list[Completion]:
        """One batch, filled up to `rows`. Gold sentences must not be read."""

    @abc.abstractmethod
    def evidence(
        self, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
    ) -> Evidence:
        """Slow work may keep its progress in `folder`."""
