"""The plain GPT-2 baseline: all missing sentences in one pass, with no rules."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils.epath import Path
from jaxtyping import PyTree

from coins_jax import costs, layouts
from coins_jax.core.batching import bucket
from coins_jax.core.sentences import split_into
from coins_jax.core.stages import Stage
from coins_jax.core.trainer import Trainer
from coins_jax.data.records import Story
from coins_jax.data.splits import Corpus
from coins_jax.gpt2 import GPT2
from coins_jax.layouts import PAD, Tokens
from coins_jax.methods.base import Completion, Evidence, Method, Step, to_completion
from coins_jax.packing import Example
from coins_jax.recursion import write
from coins_jax.run import Start


class PlainGPT2(Method):
    stage = "training"
    model_names = (Method.writer,)
    uses_rules = False

    @functools.cached_property
    def _model(self) -> GPT2:
        return self.run.decoder(self.stage, self.writer)

    def _examples(self, story: Story) -> list[Example]:
        sequencer = self.run.sequencer
        view = sequencer.view(story, story.missing)
        return [[sequencer.pair(sequencer.context(view), view.slots[view.missing].reshape(-1))]]

    def training_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        settings, name = self.run.settings, self.writer

        def initial() -> dict[str, PyTree]:
            earlier = start.earlier
            return {name: earlier.params(self.stage, name) if earlier else start.pretrained()}

        def trainer() -> Trainer:
            train, dev = (
                [{name: self._examples(story)} for story in split]
                for split in (corpus.train, corpus.dev)
            )
            return self.run.trainer(train, dev, settings.training, settings.seed)

        def fine_tune(folder: Path) -> dict[str, Any]:
            return trainer().train(initial, folder)

        tokens = costs.plain_training(settings, corpus.train)
        return [Stage(self.stage, fine_tune, tokens, rehearsal=trainer)]

    def complete(self, stories: Sequence[Story], rows: int) -> list[Completion]:
        sequencer, limits = self.run.sequencer, self.run.settings.limits
        completions = {}
        # The length limit goes by the number of missing sentences.
        for count in {len(story.missing) for story in stories}:
            group = {
                at: s.without_gold() for at, s in enumerate(stories) if len(s.missing) == count
            }
            prompts = [sequencer.context(sequencer.view(s, s.missing)) for s in group.values()]
            written = write(
                self._model,
                layouts.stack(prompts, (rows, bucket(max(map(len, prompts)), 128))),
                sequencer.marks,
                limit=count * limits.sentence,
                beam=limits.beam,
                rules=False,
            )
            for (at, story), tokens in zip(group.items(), np.asarray(written), strict=False):
                completions[at] = to_completion(story, self._steps(tokens, count))
        return [completions[at] for at in range(len(stories))]

    def _steps(self, tokens: Tokens, count: int) -> list[Step]:
        """The text dealt out to `count` slots: the last takes any surplus, and may stay empty."""
        parts = split_into(self.run.vocabulary.decode(tokens), count) + [""] * count
        sentences = [*parts[: count - 1], " ".join(parts[count - 1 :]).strip()]
        last = max(at for at, text in enumerate(sentences) if text or not at)
        cut_at = last if tokens[-1] != PAD else None
        return [
            Step(effect=[], cause=[], sentence=text, truncated=at == cut_at)
            for at, text in enumerate(sentences)
        ]

    def evidence(
        self, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
    ) -> Evidence:
        return Evidence({"ppl": [self._examples(story) for story in stories]})
