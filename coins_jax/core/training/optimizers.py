"""Optimisers and the settings of a training stage."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from coins_jax.core.configs import Amount, Positive, Range, Share


@dataclasses.dataclass(frozen=True)
class Training:
    epochs: Positive
    batch_size: Positive
    learning_rate: Amount
    weight_decay: Amount
    clip_norm: Annotated[float, Range(1e-6)]
    # The share of the steps over which the rate rises.
    warmup: Share = dataclasses.field(default=0.0, kw_only=True)


def _decays(params: PyTree) -> PyTree:
    # Biases and the scales of norms get no weight decay.
    return jax.tree.map_with_path(lambda path, _: path[-1].key not in ("bias", "scale"), params)


def _rise(training: Training, steps: int, step: ArrayLike) -> Array:
    # The present step counts too, so that the first one learns.
    return jnp.minimum((jnp.asarray(step) + 1) / max(training.warmup * steps, 1), 1)


def _descend(training: Training, steps: int) -> list[optax.GradientTransformation]:
    """Decoupled weight decay, and a rate that falls to zero but for its rise in the warm-up."""

    def rate(step: ArrayLike) -> Array:
        done = jnp.asarray(step) / steps
        share = jnp.where(done < training.warmup, _rise(training, steps, step), 1 - done)
        return training.learning_rate * share

    return [
        optax.add_decayed_weights(training.weight_decay, _decays),
        optax.scale_by_learning_rate(rate),
    ]


def adam(training: Training, steps: int) -> optax.GradientTransformation:
    """AdamW, with the global norm of the gradient clipped."""
    return optax.chain(
        optax.clip_by_global_norm(training.clip_norm),
        optax.chain(optax.scale_by_adam(), *_descend(training, steps)),
    )


def bert_adam(training: Training, steps: int) -> optax.GradientTransformation:
    """BERT's first PyTorch optimiser: no bias correction, and each tensor is clipped alone."""

    def clip(gradient: Array) -> Array:
        return gradient * jnp.minimum(1, training.clip_norm / (jnp.linalg.norm(gradient) + 1e-6))

    def start(params: PyTree) -> tuple[PyTree, PyTree]:
        return optax.tree.zeros_like(params), optax.tree.zeros_like(params)

    def update(gradients: PyTree, moments: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        clipped = jax.tree.map(clip, gradients)
        mean = optax.tree.update_moment(clipped, moments[0], 0.9, 1)
        square = optax.tree.update_moment(clipped, moments[1], 0.999, 2)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + 1e-6), mean, square), (mean, square)

    return optax.chain(optax.GradientTransformation(start, update), *_descend(training, steps))


def boosted(
    optimizer: optax.GradientTransformation, boosts: Mapping[str, float]
) -> optax.GradientTransformation:
    """The optimiser with the learning rate multiplied for parameters of these names."""

    def scale(updates: PyTree, _: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, u: u * boosts.get(path[-1].key, 1), updates)

    return optax.chain(optimizer, optax.stateless(scale)) if boosts else optimizer


class _Plateau(NamedTuple):
    step: Int[Array, ""]
    scale: Float[Array, ""]
    # The summed losses of the last three epochs and of this one.
    losses: Float[Array, " 4"]


def momentum_sgd(training: Training, steps_per_epoch: int) -> optax.GradientTransformation:
    """Momentum 0.9. The rate falls by 5% after an epoch whose loss exceeds the three before."""

    def start(_: PyTree) -> _Plateau:
        # Finite, because the trainer takes any other state for a divergence.
        unbeaten = [jnp.finfo(jnp.float32).max] * 3
        return _Plateau(jnp.int32(0), jnp.float32(1), jnp.array([*unbeaten, 0], jnp.float32))

    def update(updates: PyTree, state: Any, _: PyTree = None, **extra: Any) -> tuple[PyTree, Any]:
        step, losses = state.step + 1, state.losses.at[3].add(extra["value"])
        ends_epoch = step % steps_per_epoch == 0
        factor = jnp.where(ends_epoch & (losses[3] > losses[:3].max()), 0.95, 1)
        losses = jnp.where(ends_epoch, jnp.append(losses[1:], 0), losses)
        rise = _rise(training, training.epochs * steps_per_epoch, state.step)
        scaled = optax.tree.scale(-training.learning_rate * rise * state.scale, updates)
        return scaled, _Plateau(step, state.scale * factor, losses)

    return optax.chain(
        optax.clip_by_global_norm(training.clip_norm),
        optax.trace(0.9),
        optax.add_decayed_weights(training.weight_decay, _decays),
        optax.GradientTransformationExtraArgs(start, update),
    )
