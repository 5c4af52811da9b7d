"""The plain GPT-2 baseline: the backbone alone, whichever it is."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, PyTree

from coins_jax import layouts
from coins_jax.core.training.batching import bucket
from coins_jax.core.training.trainer import Trainer
from coins_jax.data.records import Story
from coins_jax.data.splits import Corpus
from coins_jax.decoding.workloads import PROMPT
from coins_jax.evaluation.likelihood import likelihoods
from coins_jax.layouts import Tokens
from coins_jax.methods.base import Likelihoods, Start
from coins_jax.methods.one_pass import OnePass
from coins_jax.models.backbone import Backbone
from coins_jax.packing import Example, Pair
from coins_jax.recursion import write


class PlainGPT2(OnePass):
    @functools.cached_property
    def model(self) -> Backbone:
        return self.backbones.decoder(self.stage, self.writer)

    def load(self) -> None:
        _ = self.model

    def pair(self, story: Story) -> Pair:
        sequencer = self.sequencer
        view = sequencer.view(story, story.missing)
        return sequencer.pair(sequencer.context(view), view.slots[view.missing].reshape(-1))

    def example(self, story: Story) -> Example:
        return [self.pair(story)]

    def prompts(self, stories: Sequence[Story], rows: int) -> Int[np.ndarray, "rows length"]:
        prompts = [self.pair(story).prompt for story in stories]
        return layouts.stack(prompts, (rows, bucket(max(map(len, prompts)), PROMPT)))

    def initial(self, start: Start) -> PyTree:
        return start.pretrained()

    def trainer(self, corpus: Corpus) -> Trainer:
        train, dev = (
            [{self.writer: [self.example(story)]} for story in split]
            for split in (corpus.train, corpus.dev)
        )
        settings = self.settings
        return self.backbones.trainer(train, dev, settings.training, settings.seed, self.loss)

    def write(self, stories: Sequence[Story], rows: int, limit: int) -> Sequence[Tokens]:
        limits = self.settings.limits
        written = write(
            self.model,
            self.prompts(stories, rows),
            self.vocabulary.marks,
            limit=limit,
            beam=limits.beam,
            rules=False,
            penalty=limits.repeat_penalty,
        )
        return [*np.asarray(written)]

    def likelihoods(self, stories: Sequence[Story]) -> Likelihoods:
        examples = [[[pair] for pair in self.example(story)] for story in stories]
        return likelihoods(
            self.backbones.config, self.store.hardware, self.params(self.writer), examples
        )
