"""Stage 3 (§4.4): a score for each alternative, trained to rank the right one first."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, PyTree

from coins_jax.core.nn.layers import MASKED, Dropout
from coins_jax.core.nn.work import Work
from coins_jax.core.training import trainer
from coins_jax.core.training.packing import largest
from erec_jax.inputs import packing
from erec_jax.inputs.packing import Inputs, Packed, Shape
from erec_jax.inputs.sequences import Joined
from erec_jax.models.bert import BertConfig, Table
from erec_jax.models.heads import Architecture, Chooser
from erec_jax.objectives.training import Labelled, choice_error, make_task
from erec_jax.settings import ChoiceTraining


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
        largest=largest(sizes),
        rows=rows,
        seed=seed,
    )
