"""TransBERT's stage 2: does one sentence entail another, contradict it, or neither?"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Key, PyTree

from coins_jax.core.nn import kernels
from coins_jax.core.nn.layers import Dropout
from coins_jax.core.nn.work import Work
from coins_jax.core.parallel.microbatches import map_rows
from coins_jax.core.training import trainer
from coins_jax.core.training.packing import largest
from erec_jax.inputs import packing
from erec_jax.inputs.packing import Inputs, Packed, Shape
from erec_jax.inputs.sequences import Joined
from erec_jax.models.bert import BertConfig, Table
from erec_jax.models.heads import Architecture, EntailmentClassifier
from erec_jax.objectives.pretraining import Targets
from erec_jax.objectives.training import make_task
from erec_jax.settings import Pretraining

HELD_OUT, MOST_HELD_OUT = 0.05, 2000


class Rows(NamedTuple):
    inputs: Inputs
    targets: Targets

    @property
    def work(self) -> Work:
        return Work(int(np.count_nonzero(self.inputs.sequence)))


def pack(pairs: Sequence[Joined], labels: Sequence[int], shape: Shape) -> Rows:
    packed, weights = Packed([[pair] for pair in pairs], shape), [1 / len(pairs)] * len(pairs)
    width = shape.sequences
    targets = Targets(packed.spread(labels, width), packed.spread(weights, width, np.float32))
    return Rows(packed.inputs(), targets)


def entailment_loss(
    architecture: Architecture,
    params: PyTree,
    rows: Rows,
    keys: Key[Array, " rows"] | None,
    table: Table,
) -> Float[Array, " rows"]:
    dropout = Dropout(architecture.config.dropout, keys)
    return rows.targets.cross_entropy(architecture.bind(params)(rows.inputs, table, dropout))


def entailment_task(
    config: BertConfig,
    table: Table,
    training: Pretraining,
    pairs: Sequence[Joined],
    labels: Sequence[int],
    seed: int,
) -> trainer.Task:
    """The last pairs are held out, to choose the epoch by."""
    architecture, sizes = (
        Architecture(EntailmentClassifier, config),
        [packing.size([pair]) for pair in pairs],
    )
    count = len(pairs) - min(MOST_HELD_OUT, math.ceil(HELD_OUT * len(pairs)))
    shape, _ = packing.best_layout([sizes[count:][:64]], largest(sizes))
    dev = pack(pairs[count:], labels[count:], shape)

    @functools.partial(kernels.jit, dtype=config.dtype)
    def errors(params: PyTree, rows: Rows) -> Float[Array, " rows"]:
        logits = architecture.bind(params[0])(rows.inputs, params[1], Dropout())
        return ((logits.argmax(2) != rows.targets.labels) * rows.targets.weights).sum(1)

    return make_task(
        architecture,
        table,
        training,
        lambda params, hardware: map_rows(errors, (params, table), dev, hardware).sum(),
        loss=functools.partial(entailment_loss, architecture),
        count=count,
        sizes=lambda chosen: [sizes[index] for index in chosen],
        largest=largest(sizes),
        rows=lambda chosen, shape, _: pack(
            [pairs[n] for n in chosen], [labels[n] for n in chosen], shape
        ),
        seed=seed,
    )
