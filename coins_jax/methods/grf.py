"""GRF as a method: its graph from ConceptNet and the training stories, and its batches."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from coins_jax import packing, training
from coins_jax.core.errors import UserError
from coins_jax.core.nn import kernels, parameters
from coins_jax.core.parallel import mesh
from coins_jax.core.parallel.microbatches import map_rows
from coins_jax.core.training.batching import round_up
from coins_jax.core.training.packing import largest
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow.stages import Stage
from coins_jax.data.conceptnet import read_conceptnet
from coins_jax.data.records import Story
from coins_jax.data.splits import Corpus
from coins_jax.decoding.baselines import write_with_graph
from coins_jax.inputs import concepts
from coins_jax.inputs.concepts import ConceptGraph, Subgraph, words_of
from coins_jax.layouts import Tokens
from coins_jax.methods.base import Likelihoods, Start
from coins_jax.methods.gpt2 import PlainGPT2
from coins_jax.models import grf
from coins_jax.models.backbone import Backbone
from coins_jax.models.grf import REASONER, Objective, Reasoner
from coins_jax.packing import Shape


class GRF(PlainGPT2):
    inputs = ("conceptnet",)
    is_backbone = False

    @functools.cached_property
    def graph(self) -> ConceptGraph:
        return ConceptGraph(**self.resources, neighbours=self.settings.grf.neighbours)

    @functools.cached_property
    def _models(self) -> tuple[Backbone, Reasoner]:
        language, own = grf.split(self.params(self.writer, mesh.mesh_of(jax.local_devices())))
        config = self.backbones.config
        return config.for_decoding(language), parameters.bind(Reasoner, config, own)

    def load(self) -> None:
        _ = self.graph, self._models

    def shapes(self) -> PyTree:
        return super().shapes() | {REASONER: parameters.shapes(Reasoner, self.backbones.config)}

    def earlier_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        path = self.required("conceptnet")

        def build() -> dict[str, Any]:
            seen = words_of(text for story in corpus.train for text in story.sentences)
            graph = concepts.build(read_conceptnet(path), self.vocabulary, seen)
            if not graph["edges"]:
                raise UserError(
                    f"{path}: no triple links a noun or verb of the training stories to another "
                    "word of one token; name a larger part of ConceptNet"
                )
            return graph

        return [self.resource_stage(build)]

    def initial(self, start: Start) -> PyTree:
        own = parameters.initialise(Reasoner, self.backbones.config, self.settings.seed)
        return start.pretrained() | {REASONER: own}

    def _subgraph(self, story: Story) -> Subgraph:
        return self.graph.around(words_of(story.without_gold().sentences))

    def _shape(self, stories: Sequence[Story]) -> Shape:
        sizes = [packing.size([self.pair(story)]) for story in stories]
        return Shape(*(round_up(size, 8) for size in largest(sizes)))

    def _rows(self, stories: Sequence[Story], shape: Shape) -> grf.Rows:
        examples = [
            grf.Example(
                self.pair(s), self._subgraph(s), self.graph.concept_tokens(words_of(s.gold))
            )
            for s in stories
        ]
        return grf.pack(examples, shape, self.backbones.config.vocab_size)

    def trainer(self, corpus: Corpus) -> Trainer:
        config, settings, shape = self.backbones.config, self.settings, self._shape(corpus.train)
        task = training.story_task(
            Objective(config, settings.grf),
            training.boosted_adam(settings.training, config, self.backbones.boosts),
            settings.training,
            count=len(corpus.train),
            rows=lambda chosen: {self.writer: self._rows([corpus.train[n] for n in chosen], shape)},
            dev={self.writer: self._rows(corpus.dev, self._shape(corpus.dev))},
            seed=settings.seed,
            work=lambda rows: rows.text.work,
            dtype=config.dtype,
            cpu_rows=4,
        )
        return self.store.trainer(task, {self.writer: self.shapes()})

    def write(self, stories: Sequence[Story], rows: int, limit: int) -> Sequence[Tokens]:
        graphs, settings = list(map(self._subgraph, stories)), self.settings
        written = write_with_graph(
            *self._models,
            self.prompts(stories, rows),
            grf.stack(graphs + graphs[:1] * (rows - len(graphs))),
            self.vocabulary.marks,
            limit=limit,
            beam=settings.limits.beam,
            gamma=settings.grf.gamma,
            penalty=settings.limits.repeat_penalty,
        )
        return [*np.asarray(written)]

    def likelihoods(self, stories: Sequence[Story]) -> Likelihoods:
        config, rows = self.backbones.config, self._rows(stories, self._shape(stories))
        nll = kernels.jit(Objective(config, self.settings.grf).nll, config.dtype)
        totals = map_rows(nll, self.params(self.writer), rows, self.store.hardware, cpu_rows=4)
        return np.stack([totals, np.count_nonzero(rows.text.weights, axis=1)], axis=1)
