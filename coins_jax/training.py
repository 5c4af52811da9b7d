"""Training on stories, as a task for the shared trainer."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import optax
from jaxtyping import Array, Float, Int, Key, PyTree

from coins_jax import packing
from coins_jax.core.configs import Adapters
from coins_jax.core.nn import adapters, kernels
from coins_jax.core.nn.work import Work
from coins_jax.core.parallel.microbatches import Hardware, map_rows
from coins_jax.core.training import optimizers, trainer
from coins_jax.core.training.batching import Epochs
from coins_jax.core.training.packing import largest
from coins_jax.inputs.sequences import Item
from coins_jax.models.backbone import BackboneConfig
from coins_jax.packing import Example, Rows, Shape
from coins_jax.settings import StoryTraining

# Makes an optimiser from the number of steps in all, and in an epoch.
Optimizer = Callable[[int, int], optax.GradientTransformation]
# From so many stories on, a batch has rows enough for many devices or for large microbatches.
LARGE_BATCH = 64
# A CPU adds up whole gradients as slowly as it runs 180 tokens, so its microbatches hold so many.
CPU_TOKENS = 1280


@dataclasses.dataclass(frozen=True)
class LanguageLoss:
    """The targets' negative log-likelihood: COINS's eq. 2 for rules, and eq. 3 for sentences."""

    config: BackboneConfig

    def __call__(
        self, params: PyTree, rows: Rows, keys: Key[Array, " rows"] | None
    ) -> Float[Array, " rows"]:
        nll = packing.target_nll(self.config.bind(params), rows, keys)
        return (nll * rows.weights).sum(1)


def pack_for_scoring(examples: Sequence[Example], config: BackboneConfig) -> Rows:
    sizes = [packing.size(example) for example in examples]
    return packing.pack(
        examples, packing.best_shape([sizes[:64]], largest(sizes)), config.vocab_size
    )


class Boosts(NamedTuple):
    """New parameters learn faster than pretrained ones."""

    added_tokens: float = 1
    adapters: Adapters = Adapters()


def boosted_adam(training: StoryTraining, config: BackboneConfig, boosts: Boosts) -> Optimizer:
    boost = optax.stateless(
        lambda updates, _: config.boost_added_tokens(updates, boosts.added_tokens)
    )
    return lambda steps, _: optimizers.boosted(
        optax.chain(optimizers.adam(training, steps), boost), adapters.boosts(boosts.adapters)
    )


def story_task(
    loss: trainer.Loss,
    optimizer: Optimizer,
    training: StoryTraining,
    *,
    count: int,
    rows: Callable[[Int[np.ndarray, " batch"]], Mapping[str, PyTree]],
    dev: Mapping[str, PyTree],
    seed: int,
    work: Callable[[PyTree], Work],
    dtype: str,
    int8: bool = False,
    rows_an_item: int = 1,
    cpu_rows: int = 1,
) -> trainer.Task:
    """Epochs over `count` items, with regular dev losses. `rows` packs a choice of them."""
    epochs = Epochs(count, training.batch_size, training.epochs)
    row_loss = kernels.jit(lambda params, rows: loss(params, rows, None), dtype)

    def dev_losses(params: PyTree, hardware: Hardware) -> dict[str, float]:
        return {
            name: float(map_rows(row_loss, params[name], part, hardware, cpu_rows).sum())
            for name, part in dev.items()
        }

    return trainer.Task(
        loss=loss,
        optimizer=optimizer(epochs.steps, epochs.steps_per_epoch),
        steps=epochs.steps,
        batch=lambda step: rows(epochs.batch(seed, step)),
        max_rows=training.batch_size * rows_an_item,
        steps_per_epoch=epochs.steps_per_epoch,
        dev=dev_losses,
        dev_every=training.dev_every or epochs.steps_per_epoch,
        seed=seed,
        work=work,
        dtype=dtype,
        int8=int8,
        cpu_rows=cpu_rows,
    )


def language_task(
    train: Sequence[Item],
    dev: Sequence[Item],
    config: BackboneConfig,
    training: StoryTraining,
    boosts: Boosts,
    *,
    seed: int,
    loss: type[LanguageLoss] = LanguageLoss,
) -> trainer.Task:
    """Trains each model that the items name on its mean loss per target token."""

    def examples(chosen: Int[np.ndarray, " batch"], name: str) -> list[Example]:
        return [example for index in chosen for example in train[index][name]]

    def shape(name: str) -> Shape:
        items = min(max(256, 16 * epochs.batch_size), epochs.epochs * len(train))
        sample = epochs.sample(math.ceil(items / epochs.batch_size))
        batches = [list(map(packing.size, examples(each, name))) for each in sample]
        sizes = [packing.size(example) for item in train for example in item[name]]
        # By the batch and not by the mesh, since the shape decides the dropout masks.
        return packing.best_shape(batches, largest(sizes), 16 if is_large else 1)

    epochs = Epochs(len(train), training.batch_size, training.epochs)
    is_large = training.batch_size >= LARGE_BATCH
    shapes = {name: shape(name) for name in train[0]}
    widest = max(each.tokens for each in shapes.values())
    return story_task(
        loss(config),
        boosted_adam(training, config, boosts),
        training,
        count=len(train),
        rows=lambda chosen: {
            name: packing.pack(examples(chosen, name), shape, config.vocab_size)
            for name, shape in shapes.items()
        },
        dev={
            name: pack_for_scoring([example for item in dev for example in item[name]], config)
            for name in shapes
        },
        seed=seed,
        work=lambda rows: rows.work,
        dtype=config.dtype,
        int8=config.int8,
        rows_an_item=max(len(part) for item in train for part in item.values()),
        cpu_rows=max(1, CPU_TOKENS // widest) if is_large and not config.rank else 1,
    )
