"""What stages 2 and 3 share: optimisers by name, scores of alternatives, and the trainer's task."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, PyTree

from coins_jax.core import layers, optimizers, trainer
from coins_jax.core.batching import batch_indices, bucket, windows
from coins_jax.core.layers import Dropout
from coins_jax.core.passes import Hardware, map_rows
from erec_jax import packing
from erec_jax.bert import BertConfig, Table
from erec_jax.packing import Inputs, Packed, Shape
from erec_jax.sequences import Joined
from erec_jax.settings import EncoderTraining

# The name under which the trainer keeps the one model.
MODEL = "model"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A kind of model that has `scores(inputs, table, dropout)`, and its shape."""

    module: Callable[[BertConfig, nnx.Rngs], Any]
    config: BertConfig

    def bind(self, params: PyTree) -> Any:
        return layers.bind(self.module, self.config, params)

    @property
    def shapes(self) -> PyTree:
        return layers.shapes(self.module, self.config)

    def start_from(self, trained: PyTree, seed: int) -> PyTree:
        """The parameters that `trained` has. Only the others are drawn, and compiled."""
        known = flatten_dict(trained)

        def draw(seed: int) -> dict[tuple[str | int, ...], Array]:
            fresh = flatten_dict(layers.random_params(self.module, self.config, seed))
            return {path: value for path, value in fresh.items() if path not in known}

        params = known | jax.jit(draw)(seed)
        return unflatten_dict({path: params[path] for path in flatten_dict(self.shapes)})


@functools.partial(jax.jit, static_argnums=0)
def _scores(
    architecture: Architecture, weights: tuple[PyTree, Table], inputs: Inputs
) -> Float[Array, "rows sequences"]:
    params, table = weights
    return architecture.bind(params).scores(inputs, table, Dropout())


def score(
    architecture: Architecture,
    params: PyTree,
    table: Table,
    questions: Sequence[Sequence[Joined]],
    hardware: Hardware,
) -> list[Float[np.ndarray, " choices"]]:
    """The score of each alternative of each question."""
    sequences = [sequence for question in questions for sequence in question]
    scores = np.zeros(len(sequences), np.float32)
    # Shapes come in few sizes, so that other questions find their program compiled.
    groups: dict[Shape, list[int]] = {}
    for number, sequence in enumerate(sequences):
        tokens, _, events, _ = packing.size([sequence])
        width = bucket(tokens, 128)
        groups.setdefault(Shape(width, width // 8, bucket(events, width // 4)), []).append(number)
    function = functools.partial(_scores, architecture)
    params = params | {"encoder": layers.narrowed(params["encoder"], architecture.config.dtype)}
    for shape, numbers in groups.items():
        for window in windows(numbers, 2048):
            packed = Packed([[sequences[number]] for number in window], shape)
            cpu_rows = max(1, 512 // shape.tokens) if len(packed.rows) >= 4 else 1
            found = map_rows(function, (params, table), packed.inputs(), hardware, cpu_rows)
            scores[window] = packed.gather(found)
    return np.split(scores, np.cumsum([len(question) for question in questions])[:-1])


def make_optimizer(training: EncoderTraining, steps: int) -> optax.GradientTransformation:
    if training.optimizer == "bertadam":
        return optimizers.bert_adam(training, steps, training.warmup)
    if training.optimizer == "adam":
        training = dataclasses.replace(training, weight_decay=0)
    return optimizers.adam(training, steps, training.warmup)


@dataclasses.dataclass(frozen=True)
class Labelled:
    """Questions as the model reads them, and their answers."""

    alternatives: Sequence[Sequence[Joined]]
    answers: Sequence[int | None]


def choice_error(
    architecture: Architecture,
    table: Table,
    dev: Labelled,
    params: PyTree,
    hardware: Hardware,
) -> float:
    scores = score(architecture, params, table, dev.alternatives, hardware)
    # The argmax of NaNs would pass for an answer.
    wrong = [
        each.argmax() != answer if np.isfinite(each).all() else math.nan
        for each, answer in zip(scores, dev.answers, strict=True)
    ]
    return float(np.mean(wrong))


def make_task(
    architecture: Architecture,
    table: Table,
    training: EncoderTraining,
    dev_error: Callable[[PyTree, Hardware], float],
    *,
    loss: trainer.Loss,
    count: int,
    sizes: Callable[[np.ndarray], Sequence[Shape]],
    largest: Shape,
    rows: Callable[[np.ndarray, Shape, int], PyTree],
    seed: int,
    dev_every: int = 0,
) -> trainer.Task:
    """Trains on `count` examples. `rows` packs a step's choice of them; `sizes` measures it."""
    steps_per_epoch = math.ceil(count / training.batch_size)
    steps = training.epochs * steps_per_epoch
    # Sampled with one seed, so that runs with other seeds share their compiled step.
    sampled = range(min(steps, math.ceil(512 / training.batch_size)))
    batches = [sizes(batch_indices(count, training.batch_size, 0, step)) for step in sampled]
    shape, cpu_rows = packing.best_layout(batches, largest)
    return trainer.Task(
        loss=loss,
        optimizer=make_optimizer(training, steps),
        steps=steps,
        batch=lambda step: {
            MODEL: rows(batch_indices(count, training.batch_size, seed, step), shape, step)
        },
        max_rows=min(count, training.batch_size),
        steps_per_epoch=steps_per_epoch,
        dev=lambda params, hardware: {MODEL: float(dev_error(params[MODEL], hardware))},
        dev_every=dev_every or steps_per_epoch,
        seed=seed,
        work=lambda rows: rows.work,
        dtype=architecture.config.dtype,
        measure="error",
        constants=(table,),
        cpu_rows=cpu_rows,
    )
