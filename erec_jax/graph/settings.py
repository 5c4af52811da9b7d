"""How a graph is embedded. The `embed` command reads this without importing JAX."""

import dataclasses
from typing import Annotated, Literal

from coins_jax.core.configs import Amount, Positive, Range

# `random` is a control: vectors that know nothing of the edges.
Algorithm = Literal["line", "deepwalk", "svd", "random"]


@dataclasses.dataclass(frozen=True)
class Embedding:
    algorithm: Algorithm = "deepwalk"
    width: Annotated[int, Range(2, 4097)] = 128
    negatives: Positive = 5
    learning_rate: Amount = 0.025
    # LINE. 0 samples is 2,000 for each node and at least a million.
    order: Literal["second", "first", "both"] = "second"
    samples: Annotated[int, Range(0)] = 0
    # DeepWalk.
    walks: Positive = 10
    walk_length: Annotated[int, Range(2, 501)] = 40
    window: Annotated[int, Range(1, 501)] = 5
    epochs: Positive = 5
