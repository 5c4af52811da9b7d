"""Optimisers and the settings of a training stage."""

import dataclasses
from typing import Annotated

import jax
import optax
from jaxtyping import PyTree

from coins_jax.core.configs import Amount, Positive, Range


@dataclasses.dataclass(frozen=True)
class Training:
    epochs: Positive
    batch_size: Positive
    learning_rate: Amount
    weight_decay: Amount
    clip_norm: Annotated[float, Range(1e-6)]


def _decays(params: PyTree) -> PyTree:
    # By name, not rank: a stack of LayerNorm scales is a matrix too.
    return jax.tree.map_with_path(lambda path, _: path[-1].key not in ("bias", "scale"), params)


def adam(training: Training, steps: int) -> optax.GradientTransformation:
    """Adam with decoupled weight decay, a clipped global norm and a rate that falls to zero."""
    rate = optax.linear_schedule(training.learning_rate, 0.0, steps)
    return optax.chain(
        optax.clip_by_global_norm(training.clip_norm),
        optax.adamw(rate, weight_decay=training.weight_decay, mask=_decays),
    )
