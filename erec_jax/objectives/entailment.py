"""TransBERT's stage 2: does one sentence entail another, contradict it, or neither?"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Key, PyTree

from coins_jax.core import trainer
from coins_jax.core.layers import Dropout, Linear
from coins_jax.core.passes import map_rows
from coins_jax.core.work import Work
from erec_jax import packing
from erec_jax.bert import BertConfig, Encoder, Table
from erec_jax.data.nli import LABELS
from erec_jax.packing import Inputs, Packed, Shape
from erec_jax.pretraining import Targets
from erec_jax.sequences import Joined
from erec_jax.settings import Pretraining
from erec_jax.training import Architecture, make_task

HELD_OUT, MOST_HELD_OUT = 0.05, 2000


class Inferrer(nnx.Module):
    def __init__(self, config: BertConfig, rngs: nnx.Rngs):
        self.encoder = Encoder(config, rngs)
        self.relation = Linear(config.width, len(LABELS), "float32", rngs)

    def __call__(
        self, inputs: Inputs, table: Table, dropout: Dropout
    ) -> Float[Array, "rows sequences 3"]:
        pooled = self.encoder.pool(self.encoder(inputs, table, inputs.scored, dropout))
        return self.relation(dropout(pooled))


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


def inference_loss(
    architecture: Architecture,
    params: PyTree,
    rows: Rows,
    keys: Key[Array, " rows"] | None,
    table: Table,
) -> Float[Array, " rows"]:
    dropout = Dropout(architecture.config.dropout, keys)
    return rows.targets.cross_entropy(architecture.bind(params)(rows.inputs, table, dropout))


def inference_task(
    config: BertConfig,
    table: Table,
    training: Pretraining,
    pairs: Sequence[Joined],
    labels: Sequence[int],
    seed: int,
) -> trainer.Task:
    """The last pairs are held out, to choose the epoch by."""
    architecture, sizes = Architecture(Inferrer, config), [packing.size([pair]) for pair in pairs]
    count = len(pairs) - min(MOST_HELD_OUT, math.ceil(HELD_OUT * len(pairs)))
    largest = Shape(*np.max(sizes, axis=0).tolist())
    dev = pack(pairs[count:], labels[count:], packing.best_layout([sizes[count:][:64]], largest)[0])

    @jax.jit
    def errors(params: PyTree, rows: Rows) -> Float[Array, " rows"]:
        logits = architecture.bind(params[0])(rows.inputs, params[1], Dropout())
        return ((logits.argmax(2) != rows.targets.labels) * rows.targets.weights).sum(1)

    return make_task(
        architecture,
        table,
        training,
        lambda params, hardware: map_rows(errors, (params, table), dev, hardware).sum(),
        loss=functools.partial(inference_loss, architecture),
        count=count,
        sizes=lambda chosen: [sizes[index] for index in chosen],
        largest=largest,
        rows=lambda chosen, shape, _: pack(
            [pairs[n] for n in chosen], [labels[n] for n in chosen], shape
        ),
        seed=seed,
    )
