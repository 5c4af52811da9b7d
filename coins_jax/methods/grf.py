"""GRF as a method: its graph from ConceptNet and the training stories, and its batches."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from coins_jax import gpt2, packing, training
from coins_jax.baselines import concepts, grf
from coins_jax.baselines.concepts import ConceptGraph, Subgraph, words_of
from coins_jax.baselines.grf import REASONER, Objective, Reasoner
from coins_jax.core import layers, mesh
from coins_jax.core.batching import round_up
from coins_jax.core.errors import UserError
from coins_jax.core.passes import map_rows
from coins_jax.core.stages import Stage
from coins_jax.core.trainer import Trainer
from coins_jax.data.conceptnet import read_conceptnet
from coins_jax.data.records import Story
from coins_jax.data.splits import Corpus
from coins_jax.gpt2 import GPT2
from coins_jax.layouts import Tokens
from coins_jax.methods.base import Likelihoods
from coins_jax.methods.gpt2 import PlainGPT2
from coins_jax.packing import Shape
from coins_jax.run import Start


class GRF(PlainGPT2):
    inputs = ("conceptnet",)
    is_gpt2 = False

    @functools.cached_property
    def graph(self) -> ConceptGraph:
        return ConceptGraph(**self.resources, neighbours=self.run.settings.grf.neighbours)

    @functools.cached_property
    def _models(self) -> tuple[GPT2, Reasoner]:
        language, own = grf.split(self.params(self.writer, mesh.mesh_of(jax.local_devices())))
        config = self.run.config
        return gpt2.for_decoding(config, language), layers.bind(Reasoner, config, own)

    def shapes(self) -> PyTree:
        return super().shapes() | {REASONER: layers.shapes(Reasoner, self.run.config)}

    def earlier_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        path = self.required("conceptnet")

        def build() -> dict[str, Any]:
            seen = words_of(text for story in corpus.train for text in story.sentences)
            graph = concepts.build(read_conceptnet(path), self.run.vocabulary, seen)
            if not graph["edges"]:
                raise UserError(
                    f"{path}: no triple links a noun or verb of the training stories to another "
                    "word of one token; name a larger part of ConceptNet"
                )
            return graph

        return [self.resource_stage(build)]

    def initial(self, start: Start) -> PyTree:
        own = layers.random_params(Reasoner, self.run.config, self.run.settings.seed)
        return start.pretrained() | {REASONER: own}

    def _subgraph(self, story: Story) -> Subgraph:
        return self.graph.around(words_of(story.without_gold().sentences))

    def _shape(self, stories: Sequence[Story]) -> Shape:
        largest = np.max([packing.size([self.pair(story)]) for story in stories], axis=0)
        return Shape(*(round_up(size, 8) for size in largest))

    def _rows(self, stories: Sequence[Story], shape: Shape) -> grf.Rows:
        examples = [
            grf.Example(
                self.pair(s), self._subgraph(s), self.graph.concept_tokens(words_of(s.gold))
            )
            for s in stories
        ]
        return grf.pack(examples, shape, self.run.config.vocab_size)

    def trainer(self, corpus: Corpus) -> Trainer:
        run, settings, shape = self.run, self.run.settings, self._shape(corpus.train)
        task = training.story_task(
            Objective(run.config, settings.grf),
            training.boosted_adam(
                settings.training, run.vocabulary.marks, settings.added_token_boost
            ),
            settings.training,
            count=len(corpus.train),
            rows=lambda chosen: {self.writer: self._rows([corpus.train[n] for n in chosen], shape)},
            dev={self.writer: self._rows(corpus.dev, self._shape(corpus.dev))},
            seed=settings.seed,
            work=lambda rows: rows.text.work,
            dtype=run.config.dtype,
            cpu_rows=4,
        )
        return Trainer(task, {self.writer: self.shapes()}, run.hardware)

    def write(self, stories: Sequence[Story], rows: int, limit: int) -> Sequence[Tokens]:
        graphs, settings = list(map(self._subgraph, stories)), self.run.settings
        written = grf.write(
            self._models,
            self.prompts(stories, rows),
            grf.stack(graphs + graphs[:1] * (rows - len(graphs))),
            self.run.vocabulary.marks,
            limit=limit,
            beam=settings.limits.beam,
            gamma=settings.grf.gamma,
            penalty=settings.limits.repeat_penalty,
        )
        return [*np.asarray(written)]

    def likelihoods(self, stories: Sequence[Story]) -> Likelihoods:
        run, rows = self.run, self._rows(stories, self._shape(stories))
        nll = jax.jit(Objective(run.config, run.settings.grf).nll)
        totals = map_rows(nll, self.params(self.writer), rows, run.hardware, cpu_rows=4)
        return np.stack([totals, np.count_nonzero(rows.text.weights, axis=1)], axis=1)
