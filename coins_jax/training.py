"""Language-model training on prompts and targets, as a task for the shared trainer."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Key, PyTree

from coins_jax import gpt2, packing
from coins_jax.core import optimizers, trainer
from coins_jax.core.batching import batch_indices
from coins_jax.core.work import Work
from coins_jax.gpt2 import GPT2Config
from coins_jax.layouts import Markers
from coins_jax.packing import Example, Rows, Shape

# What one story or annotation gives each model to learn.
Item = Mapping[str, Sequence[Example]]


@dataclasses.dataclass(frozen=True)
class LanguageLoss:
    config: GPT2Config

    def __call__(
        self, params: PyTree, rows: Rows, keys: Key[Array, " rows"] | None
    ) -> Float[Array, " rows"]:
        nll = packing.target_nll(gpt2.bind(self.config, params), rows, keys)
        return (nll * rows.weights).sum(1)


def _largest(sizes: Sequence[Shape]) -> Shape:
    return Shape(*np.max(sizes, axis=0).tolist())


def pack_for_scoring(examples: Sequence[Example], config: GPT2Config) -> Rows:
    sizes = [packing.size(example) for example in examples]
    return packing.pack(
        examples, packing.best_shape([sizes[:64]], _largest(sizes)), config.vocab_size
    )


def _boost(tokens: Sequence[int], factor: float) -> optax.GradientTransformation:
    """Multiplies the learning rate of these rows of the token table."""

    def scale(updates: PyTree, _: PyTree) -> PyTree:
        table = updates["token_table"]
        boosted = jnp.isin(jnp.arange(len(table)), jnp.array(tokens))[:, None]
        return updates | {"token_table": table * jnp.where(boosted, factor, 1)}

    return optax.stateless(scale)


def language_task(
    train: Sequence[Item],
    dev: Sequence[Item],
    config: GPT2Config,
    marks: Markers,
    training: optimizers.Training,
    *,
    added_token_boost: float,
    seed: int,
) -> trainer.Task:
    """Trains each model that the items name on its mean loss per target token."""
    steps_per_epoch = math.ceil(len(train) / training.batch_size)
    steps = training.epochs * steps_per_epoch

    def examples(step: int, name: str) -> list[Example]:
        chosen = batch_indices(len(train), training.batch_size, seed, step)
        return [example for index in chosen for example in train[index][name]]

    def shape(name: str) -> Shape:
        sampled = range(min(steps, math.ceil(256 / training.batch_size)))
        batches = [list(map(packing.size, examples(step, name))) for step in sampled]
        largest = _largest([packing.size(example) for item in train for example in item[name]])
        return packing.best_shape(batches, largest)

    shapes = {name: shape(name) for name in train[0]}
    dev_rows = {
        name: pack_for_scoring([example for item in dev for example in item[name]], config)
        for name in shapes
    }
    row_loss = jax.jit(functools.partial(LanguageLoss(config), keys=None))

    def dev_losses(params: PyTree, hardware: trainer.Hardware) -> dict[str, float]:
        return {
            name: float(trainer.map_rows(row_loss, params[name], rows, hardware).sum())
            for name, rows in dev_rows.items()
        }

    return trainer.Task(
        loss=LanguageLoss(config),
        optimizer=optax.chain(
            optimizers.adam(training, steps), _boost(marks.added, added_token_boost)
        ),
        steps=steps,
        batch=lambda step: {
            name: packing.pack(examples(step, name), shape, config.vocab_size)
            for name, shape in shapes.items()
        },
        max_rows=training.batch_size * max(len(part) for item in train for part in item.values()),
        steps_per_epoch=steps_per_epoch,
        dev=dev_losses,
        dev_every=steps_per_epoch,
        seed=seed,
        work=lambda rows: Work(int((rows.example > 0).sum()), int((rows.weights > 0).sum())),
        dtype=config.dtype,
    )
