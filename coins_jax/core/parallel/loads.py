"""What a stage asks of each device, and how long an accelerator would take over it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from coins_jax.core.parallel.accelerators import Chip

# The shares of the data sheet's rates that a small model is assumed to reach.
OF_FLOPS, OF_BANDWIDTH = 0.3, 0.7
# However few its tokens, a layer's kernels take this long to start.
SECONDS_A_LAYER = 100e-6
# Compiling, and reading and saving the weights.
SECONDS_A_STAGE = 60


class Load(NamedTuple):
    # Bytes by their use, and what to change if they do not fit.
    memory: Mapping[str, float]
    remedy: str
    # The share of the tokens run that only fill arrays up.
    padding: float
    # Over the whole stage, padding included.
    flops: float
    # Bytes that move with hardly any arithmetic: through its own memory, and to other devices.
    traffic: float = 0
    sent: float = 0
    # Passes through a layer, one after the other.
    layers: float = 0
    facts: Mapping[str, str] = {}

    def times(self, factor: float) -> "Load":
        totals = ("flops", "traffic", "sent", "layers")
        return self._replace(facts={}, **{name: factor * getattr(self, name) for name in totals})

    def seconds(self, chip: Chip) -> float:
        moving = (self.traffic / chip.bandwidth + self.sent / chip.link) / OF_BANDWIDTH
        starting = self.layers * SECONDS_A_LAYER + SECONDS_A_STAGE
        return self.flops / (OF_FLOPS * chip.flops) + moving + starting


def bytes_of(shapes: PyTree, shardings: PyTree = None) -> int:
    """Of all arrays or, with `shardings`, of one device's shards."""
    arrays = jax.tree.leaves(shapes)
    layouts = jax.tree.leaves(shardings) or [None] * len(arrays)
    return sum(
        math.prod(layout.shard_shape(array.shape) if layout else array.shape) * array.dtype.itemsize
        for array, layout in zip(arrays, layouts, strict=True)
    )


def in_words(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"


def duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds >= 7200 else f"{max(1, seconds / 60):.0f} min"
