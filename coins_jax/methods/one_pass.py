"""What the baselines share: one model, which writes all missing sentences at once."""

import abc
from collections.abc import Sequence
from typing import Any

from etils.epath import Path
from jaxtyping import PyTree

from coins_jax.core.text.sentences import split_into
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow.stages import Stage
from coins_jax.data.records import Story
from coins_jax.data.splits import Corpus
from coins_jax.decoding.workloads import within_memory
from coins_jax.layouts import PAD, Tokens
from coins_jax.methods import costs
from coins_jax.methods.base import (
    Completion,
    Likelihoods,
    Method,
    Outputs,
    Start,
    Step,
    to_completion,
)
from coins_jax.settings import AFTER_TRAINING


class OnePass(Method):
    stage = "training"
    model_names = (Method.writer,)

    def earlier_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        return []

    @abc.abstractmethod
    def initial(self, start: Start) -> PyTree:
        """The parameters that training starts from, unless `init_from` gives them."""

    @abc.abstractmethod
    def trainer(self, corpus: Corpus) -> Trainer: ...

    @abc.abstractmethod
    def write(self, stories: Sequence[Story], rows: int, limit: int) -> Sequence[Tokens]:
        """For each story `limit` tokens, filled up with PAD. Further rows are ignored."""

    @abc.abstractmethod
    def likelihoods(self, stories: Sequence[Story]) -> Likelihoods: ...

    def decode(self, tokens: Tokens) -> str:
        return self.vocabulary.decode(tokens)

    def training_cost(self, stories: Sequence[Story]) -> float:
        return costs.plain_training(self.settings, stories)

    def training_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        def initial() -> dict[str, PyTree]:
            if start.earlier:
                return {self.writer: start.earlier.trained(self.writer)}
            return {self.writer: self.initial(start)}

        def train(folder: Path) -> dict[str, Any]:
            return self.trainer(corpus).train(initial, folder)

        stage = Stage(
            self.stage,
            train,
            self.training_cost(corpus.train),
            dry_trainer=lambda: self.trainer(corpus),
            ignores=AFTER_TRAINING,
        )
        return [*self.earlier_stages(corpus, start), stage]

    @within_memory
    def complete(self, stories: Sequence[Story], rows: int) -> list[Completion]:
        completions = {}
        # The length limit goes by the number of missing sentences.
        for count in {len(story.missing) for story in stories}:
            group = {
                at: s.without_gold() for at, s in enumerate(stories) if len(s.missing) == count
            }
            written = self.write([*group.values()], rows, count * self.settings.limits.sentence)
            for (at, story), tokens in zip(group.items(), written, strict=False):
                completions[at] = to_completion(story, self.steps(tokens, story.missing))
        return [completions[at] for at in range(len(stories))]

    def steps(self, tokens: Tokens, slots: Sequence[int]) -> list[Step]:
        """The text dealt out to the slots: the last takes any surplus, and may stay empty."""
        count = len(slots)
        parts = split_into(self.decode(tokens), count) + [""] * count
        sentences = [*parts[: count - 1], " ".join(parts[count - 1 :]).strip()]
        last = max(at for at, text in enumerate(sentences) if text or not at)
        cut_at = last if tokens[-1] != PAD else None
        return [
            Step(effect=[], cause=[], sentence=text, position=slots[at] + 1, truncated=at == cut_at)
            for at, text in enumerate(sentences)
        ]

    def evidence(
        self, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
    ) -> dict[str, Outputs]:
        return {"test": Outputs(completions, {"ppl": self.likelihoods(stories)})}
