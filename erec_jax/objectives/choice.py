"""Stage 3: a score for each alternative of a question, trained to rank the right one first."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, Key, PyTree

from coins_jax.core import trainer
from coins_jax.core.layers import MASKED, Dropout, Linear
from coins_jax.core.work import Work
from erec_jax import packing
from erec_jax.bert import BertConfig, Encoder, Table
from erec_jax.packing import Inputs, Packed, Shape
from erec_jax.sequences import Joined
from erec_jax.settings import ChoiceTraining
from erec_jax.training import Architecture, Labelled, choice_error, make_task


class Chooser(nnx.Module):
    def __init__(self, config: BertConfig, rngs: nnx.Rngs):
        self.encoder = Encoder(config, rngs)
        self.score = Linear(config.width, 1, "float32", rngs)

    def scores(
        self, inputs: Inputs, table: Table, dropout: Dropout
    ) -> Float[Array, "rows sequences"]:
        pooled = self.encoder.pool(self.encoder(inputs, table, inputs.scored, dropout))
        return self.score(dropout(pooled))[..., 0]


def with_scorer(params: PyTree) -> PyTree:
    """With a scorer that agrees with the next-sentence head, if there is one."""
    if "next_sentence" not in params:
        return params
    margin = jax.tree.map(lambda array: array[..., :1] - array[..., 1:], params["next_sentence"])
    return params | {"score": margin}


class Rows(NamedTuple):
    inputs: Inputs
    # Which question a sequence belongs to, from 1.
    question: Int[Array | np.ndarray, "rows sequences"]
    # A question's weight stands at its right alternative.
    weights: Float[Array | np.ndarray, "rows sequences"]

    @property
    def work(self) -> Work:
        return Work(int(np.count_nonzero(self.inputs.sequence)))


def pack(
    questions: Sequence[Sequence[Joined]], answers: Sequence[int | None], shape: Shape
) -> Rows:
    packed, counts = Packed(questions, shape), list(map(len, questions))
    right = np.concatenate(
        [np.arange(n) == answer for n, answer in zip(counts, answers, strict=True)]
    )
    return Rows(
        packed.inputs(),
        packed.spread(np.repeat(np.arange(len(questions)) + 1, counts), shape.sequences),
        packed.spread(right / len(questions), shape.sequences, np.float32),
    )


def choice_loss(
    architecture: Architecture,
    training: ChoiceTraining,
    params: PyTree,
    rows: Rows,
    keys: Key[Array, " rows"] | None,
    table: Table,
) -> Float[Array, " rows"]:
    dropout = Dropout(architecture.config.dropout, keys)
    scores = architecture.bind(params).scores(rows.inputs, table, dropout)
    # [rows, i, j]: by how much alternative j beats alternative i.
    lead = scores[:, None] - scores[:, :, None]
    same_question = jnp.asarray(rows.question[:, None] == rows.question[:, :, None])
    if training.loss == "margin":
        rivals = same_question & ~jnp.eye(scores.shape[1], dtype=bool)
        losses = (rivals * jax.nn.relu(training.margin + lead)).sum(2) / rivals.sum(2).clip(1)
    else:
        losses = jax.nn.logsumexp(jnp.where(same_question, lead, MASKED), axis=2)
    return (losses * rows.weights).sum(1)


def choice_task(
    config: BertConfig,
    table: Table,
    training: ChoiceTraining,
    train: Labelled,
    dev: Labelled,
    seed: int,
    loss: trainer.Loss = choice_loss,
) -> trainer.Task:
    architecture = Architecture(Chooser, config)
    sizes = [packing.size(question) for question in train.alternatives]

    def rows(chosen: np.ndarray, shape: Shape, step: int) -> Rows:
        return pack(
            [train.alternatives[n] for n in chosen], [train.answers[n] for n in chosen], shape
        )

    return make_task(
        architecture,
        table,
        training,
        functools.partial(choice_error, architecture, table, dev),
        loss=functools.partial(loss, architecture, training),
        count=len(sizes),
        sizes=lambda chosen: [sizes[index] for index in chosen],
        largest=Shape(*np.max(sizes, axis=0).tolist()),
        rows=rows,
        seed=seed,
    )
