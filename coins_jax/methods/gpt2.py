"""The plain GPT-2 baseline."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, PyTree

from coins_jax import layouts
from coins_jax.core.batching import bucket
from coins_jax.core.trainer import Trainer
from coins_jax.data.records import Story
from coins_jax.data.splits import Corpus
from coins_jax.gpt2 import GPT2
from coins_jax.layouts import Tokens
from coins_jax.likelihood import likelihoods
from coins_jax.methods.base import Likelihoods
from coins_jax.methods.one_pass import OnePass
from coins_jax.packing import Pair
from coins_jax.recursion import write
from coins_jax.run import Start


class PlainGPT2(OnePass):
    @functools.cached_property
    def model(self) -> GPT2:
        return self.run.decoder(self.stage, self.writer)

    def pair(self, story: Story) -> Pair:
        sequencer = self.run.sequencer
        view = sequencer.view(story, story.missing)
        return sequencer.pair(sequencer.context(view), view.slots[view.missing].reshape(-1))

    def prompts(self, stories: Sequence[Story], rows: int) -> Int[np.ndarray, "rows length"]:
        prompts = [self.pair(story).prompt for story in stories]
        return layouts.stack(prompts, (rows, bucket(max(map(len, prompts)), 128)))

    def initial(self, start: Start) -> PyTree:
        return start.pretrained()

    def trainer(self, corpus: Corpus) -> Trainer:
        train, dev = (
            [{self.writer: [[self.pair(story)]]} for story in split]
            for split in (corpus.train, corpus.dev)
        )
        settings = self.run.settings
        return self.run.trainer(train, dev, settings.training, settings.seed, self.loss)

    def write(self, stories: Sequence[Story], rows: int, limit: int) -> Sequence[Tokens]:
        limits = self.run.settings.limits
        written = write(
            self.model,
            self.prompts(stories, rows),
            self.run.vocabulary.marks,
            limit=limit,
            beam=limits.beam,
            rules=False,
            penalty=limits.repeat_penalty,
        )
        return [*np.asarray(written)]

    def likelihoods(self, stories: Sequence[Story]) -> Likelihoods:
        examples = [[[self.pair(story)]] for story in stories]
        return likelihoods(self.run, self.params(self.writer), examples)
