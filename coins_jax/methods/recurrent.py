"""Seq2Seq and IE+GA as methods: their vocabulary from the training stories, and their batches."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from coins_jax import layouts, training
from coins_jax.core.errors import UserError
from coins_jax.core.io.word_vectors import read_word_vectors
from coins_jax.core.nn import kernels, parameters
from coins_jax.core.nn.work import Work
from coins_jax.core.parallel import mesh
from coins_jax.core.parallel.microbatches import map_rows
from coins_jax.core.training import optimizers
from coins_jax.core.training.batching import bucket
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.stages import Stage
from coins_jax.data.conceptnet import read_conceptnet
from coins_jax.data.records import Story
from coins_jax.data.splits import Corpus
from coins_jax.decoding.baselines import write_ending
from coins_jax.inputs import lexicon
from coins_jax.inputs.lexicon import Lexicon
from coins_jax.layouts import PAD, Tokens
from coins_jax.methods.base import Likelihoods, Start
from coins_jax.methods.one_pass import OnePass
from coins_jax.models import recurrent
from coins_jax.models.recurrent import Context, Objective, RecurrentConfig, Rows, Writer

# Every story of a batch is padded to the longest of the data.
MOST_WORDS = 1000
# Stories that keep a CPU busy: a step reads all weights for one word of each.
CPU_ROWS = 64


class _Recurrent(OnePass):
    is_backbone = has_backbone = False
    network: ClassVar[type[recurrent.Seq2Seq | recurrent.IEGA]]

    @abc.abstractmethod
    def given(self, story: Story) -> Sequence[str]:
        """The context, in the parts that the network reads one by one."""

    @abc.abstractmethod
    def optimizer(self, steps: int, steps_per_epoch: int) -> optax.GradientTransformation: ...

    @functools.cached_property
    def lexicon(self) -> Lexicon:
        return Lexicon(**self.resources)

    @property
    def config(self) -> RecurrentConfig:
        sizes, config = self.settings.recurrent, self.backbones.config
        return RecurrentConfig(
            len(self.lexicon.words),
            self.lexicon.entries,
            *(sizes.embedding, sizes.width, sizes.layers, config.dropout, config.dtype),
        )

    @functools.cached_property
    def _model(self) -> Writer:
        params = self.params(self.writer, mesh.mesh_of(jax.local_devices()))
        return parameters.bind(self.network, self.config, params)

    @functools.cached_property
    def _word_vectors(self) -> dict[str, np.ndarray]:
        path, width = self.settings.data.word_vectors, self.settings.recurrent.embedding
        if not path:
            return {}
        names, vectors = read_word_vectors(path)
        if vectors.shape[1] != width:
            raise UserError(
                f"{path}: the vectors have {vectors.shape[1]} numbers, not {width}; "
                f"set --config.recurrent.embedding={vectors.shape[1]}"
            )
        return dict(zip(names, vectors, strict=True))

    def load(self) -> None:
        _ = self._model

    def shapes(self) -> PyTree:
        return parameters.shapes(self.network, self.config)

    def weights(self) -> int:
        sizes = self.settings.recurrent
        return sizes.width * (sizes.words + 8 * sizes.layers * sizes.width)

    def check(self, story: Story) -> None:
        method, last = self.settings.method, len(story.sentences) - 1
        if story.missing != (last,) or not last:
            raise UserError(
                f"{story.where}: method={method} writes one last sentence and no other gap; "
                "train it with --config.task=seg, and end a story to complete with [MASK:1]"
            )
        if (words := sum(len(text.split()) for text in story.sentences)) > MOST_WORDS:
            raise UserError(
                f"{story.where}: {words:,} words, and method={method} reads {MOST_WORDS:,}; "
                "shorten the story"
            )

    def earlier_stages(self, corpus: Corpus, start: Start) -> list[Stage]:
        def build() -> dict[str, Any]:
            if start.earlier:
                return start.earlier.resources
            reads_graph = "conceptnet" in self.inputs
            triples = read_conceptnet(self.required("conceptnet")) if reads_graph else None
            texts = (text for story in corpus.train for text in story.sentences)
            return lexicon.build(texts, self.settings.recurrent.words, triples)

        if start.earlier and start.earlier.settings.recurrent != self.settings.recurrent:
            raise UserError("init_from has other sizes under recurrent.*; set the same here")
        if not stages.is_finished(self.store.workdir, self.stage):
            _ = self._word_vectors  # A fault shows before a workdir is tied to the file.
        return [self.resource_stage(build)]

    def initial(self, start: Start) -> PyTree:
        params = parameters.initialise(self.network, self.config, self.settings.seed)
        table, known = np.array(params["token_table"]), self._word_vectors
        for at, word in enumerate(self.lexicon.words):
            table[at] = known.get(word, known.get(word.lower(), table[at]))
        return params | {"token_table": table}

    def _encoded(self, story: Story) -> list[Tokens]:
        """The parts of the context, then the ending."""
        return [self.lexicon.encode(text) for text in (*self.given(story), story.sentences[-1])]

    def _rows(self, stories: Sequence[Sequence[Tokens]], shape: Sequence[int]) -> Rows:
        """`shape` is the parts of a context, the words of a part, and those of an ending."""
        words = np.stack([layouts.stack(story[:-1], (shape[0], shape[1])) for story in stories])
        ending = layouts.stack([story[-1] for story in stories], (len(stories), shape[2]))
        lengths = np.append((words[:, 1:] != PAD).sum(2), (ending != PAD).sum(1)[:, None], axis=1)
        # Each sentence has the mean loss of its words and its end, over the batch.
        weights = (lengths > 0) / (lengths + (lengths > 0)).sum(0).clip(1)
        return Rows(Context(words, self.lexicon.triples[words]), ending, weights.astype(np.float32))

    def _shape(self, stories: Sequence[Sequence[Tokens]]) -> list[int]:
        sizes = [(len(s) - 1, max(map(len, s[:-1])) + 1, len(s[-1]) + 1) for s in stories]
        return np.max(sizes, axis=0).tolist()

    def trainer(self, corpus: Corpus) -> Trainer:
        settings = self.settings
        train, dev = (list(map(self._encoded, split)) for split in (corpus.train, corpus.dev))
        shape = self._shape(train)
        task = training.story_task(
            Objective(self.network, self.config),
            self.optimizer,
            settings.training,
            count=len(train),
            rows=lambda chosen: {self.writer: self._rows([train[n] for n in chosen], shape)},
            dev={self.writer: self._rows(dev, self._shape(dev))},
            seed=settings.seed,
            work=lambda rows: Work(int((rows.context.words >= 0).sum() + (rows.ending >= 0).sum())),
            dtype=self.config.dtype,
            cpu_rows=CPU_ROWS,
        )
        return self.store.trainer(task, {self.writer: self.shapes()})

    def write(self, stories: Sequence[Story], rows: int, limit: int) -> Sequence[Tokens]:
        encoded = list(map(self._encoded, stories))
        parts, words, _ = self._shape(encoded)
        encoded += [[np.zeros(0, np.int32)] * 2] * (rows - len(stories))
        context = self._rows(encoded, (bucket(parts, 1), bucket(words, 32), 1)).context
        beam, penalty = self.settings.limits.beam, self.settings.limits.repeat_penalty
        written = write_ending(self._model, context, limit=limit, beam=beam, penalty=penalty)
        return [*np.asarray(written)]

    def decode(self, tokens: Tokens) -> str:
        return self.lexicon.decode(tokens)

    def likelihoods(self, stories: Sequence[Story]) -> Likelihoods:
        encoded = list(map(self._encoded, stories))
        rows = self._rows(encoded, self._shape(encoded))
        only_ending = np.zeros_like(rows.weights)
        only_ending[:, -1] = 1
        objective = Objective(self.network, self.config)
        nll = kernels.jit(functools.partial(objective, keys=None), self.config.dtype)
        params, rows = self.params(self.writer), rows._replace(weights=only_ending)
        totals = map_rows(nll, params, rows, self.store.hardware, CPU_ROWS)
        return np.stack([totals, (rows.ending != PAD).sum(1) + 1], axis=1)


class Seq2Seq(_Recurrent):
    inputs = ("word_vectors",)
    network = recurrent.Seq2Seq

    def given(self, story: Story) -> Sequence[str]:
        return [" ".join(story.sentences[:-1])]

    def optimizer(self, steps: int, steps_per_epoch: int) -> optax.GradientTransformation:
        return optimizers.adam(self.settings.training, steps)


class IEGA(_Recurrent):
    inputs = "word_vectors", "conceptnet"
    network = recurrent.IEGA

    def given(self, story: Story) -> Sequence[str]:
        return story.sentences[:-1]

    def optimizer(self, steps: int, steps_per_epoch: int) -> optax.GradientTransformation:
        return optimizers.momentum_sgd(self.settings.training, steps_per_epoch)
