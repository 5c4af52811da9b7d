"""What stages 2 and 3 share: optimisers by name, scores of alternatives, and the trainer's task."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from coins_jax.core.nn import kernels, layers
from coins_jax.core.nn.layers import Dropout
from coins_jax.core.nn.work import Work
from coins_jax.core.parallel.loads import Load, bytes_of
from coins_jax.core.parallel.mesh import state_shardings
from coins_jax.core.parallel.microbatches import REMEDY, Hardware, map_rows, scoring_rows
from coins_jax.core.training import optimizers, trainer
from coins_jax.core.training.batching import Epochs, bucket, round_up, windows
from erec_jax.inputs import packing
from erec_jax.inputs.packing import Inputs, Packed, Shape
from erec_jax.inputs.sequences import Joined
from erec_jax.models.bert import BertConfig, Table
from erec_jax.models.heads import Architecture
from erec_jax.settings import EncoderTraining

# The name under which the trainer keeps the one model.
MODEL = "model"


@functools.partial(kernels.jit, static_argnums=0)
def _scores(
    architecture: Architecture, weights: tuple[PyTree, Table], inputs: Inputs
) -> Float[Array, "rows sequences"]:
    params, table = weights
    return architecture.bind(params).scores(inputs, table, Dropout())


def narrowed(params: PyTree, config: BertConfig) -> PyTree:
    """As `score` multiplies them."""
    return params | {"encoder": layers.cast_kernels(params["encoder"], config.dtype, config.int8)}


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
    function = functools.partial(_scores, architecture)
    params = narrowed(params, architecture.config)
    for numbers, packed, cpu_rows in _packs(sequences):
        found = map_rows(function, (params, table), packed.inputs(), hardware, cpu_rows)
        scores[numbers] = packed.gather(found)
    return np.split(scores, np.cumsum([len(question) for question in questions])[:-1])


def _packs(sequences: Sequence[Joined]) -> Iterator[tuple[list[int], Packed, int]]:
    """Some sequences' numbers, their rows, and how many of those a CPU takes at once."""
    # Shapes come in few sizes, so that other questions find their program compiled.
    groups: dict[Shape, list[int]] = {}
    for number, sequence in enumerate(sequences):
        tokens, _, events, _ = packing.size([sequence])
        width = bucket(tokens, 128)
        groups.setdefault(Shape(width, width // 8, bucket(events, width // 4)), []).append(number)
    for shape, numbers in groups.items():
        for window in windows(numbers, 2048):
            packed = Packed([[sequences[number]] for number in window], shape)
            yield window, packed, max(1, 512 // shape.tokens) if len(packed.rows) >= 4 else 1


def scoring_load(
    architecture: Architecture,
    table: Table,
    questions: Sequence[Sequence[Joined]],
    hardware: Hardware,
) -> Load:
    """Of `score`."""
    config, shapes, devices = architecture.config, architecture.shapes, hardware.mesh.size
    sequences = [sequence for question in questions for sequence in question]
    run = passes = activations = 0
    for _, packed, cpu_rows in _packs(sequences):
        count, width = len(packed.rows), packed.shape.tokens
        rows = scoring_rows(hardware, (shapes, table), count, cpu_rows)
        run, passes = run + round_up(count, rows) * width, passes + math.ceil(count / rows)
        # One layer's float32 attention weights and MLP, before and after their nonlinearity.
        held = rows * width * 8 * (config.heads * width + config.inner_width)
        activations = max(activations, held // devices)
    parameters = bytes_of(shapes, state_shardings(shapes, hardware.mesh)) + bytes_of(table)
    return Load(
        memory={"parameters": parameters, "activations": activations},
        remedy=REMEDY,
        padding=1 - sum(len(sequence.tokens) for sequence in sequences) / run,
        flops=Work(run).forward_flops(shapes) / devices,
        layers=passes * config.layers,
    )


def make_optimizer(training: EncoderTraining, steps: int) -> optax.GradientTransformation:
    if training.optimizer == "bertadam":
        return optimizers.bert_adam(training, steps)
    if training.optimizer == "adam":
        training = dataclasses.replace(training, weight_decay=0)
    return optimizers.adam(training, steps)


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
    epochs = Epochs(count, training.batch_size, training.epochs)
    batches = list(map(sizes, epochs.sample(math.ceil(512 / training.batch_size))))
    shape, cpu_rows = packing.best_layout(batches, largest)
    return trainer.Task(
        loss=loss,
        optimizer=make_optimizer(training, epochs.steps),
        steps=epochs.steps,
        batch=lambda step: {MODEL: rows(epochs.batch(seed, step), shape, step)},
        max_rows=min(count, training.batch_size),
        steps_per_epoch=epochs.steps_per_epoch,
        dev=lambda params, hardware: {MODEL: float(dev_error(params[MODEL], hardware))},
        dev_every=dev_every or epochs.steps_per_epoch,
        seed=seed,
        work=lambda rows: rows.work,
        dtype=architecture.config.dtype,
        int8=architecture.config.int8,
        measure="error",
        constants=(table,),
        cpu_rows=cpu_rows,
    )
