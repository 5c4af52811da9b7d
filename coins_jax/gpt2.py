"""GPT-2 in Flax NNX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Key

from coins_jax.core import layers
from coins_jax.core.attention import attention
from coins_jax.core.layers import MASKED, Dropout, LayerNorm, Linear, at_places, project
from coins_jax.core.mesh import keep_rows

Heads = Float[Array, "rows length heads size"]
Places = Int[Array, "rows places"]
# Maps (query, key, value) to the attended values.
Attend = Callable[[Heads, Heads, Heads], Heads]


@dataclasses.dataclass(frozen=True)
class GPT2Config:
    vocab_size: int
    layers: int = 12
    width: int = 768
    heads: int = 12
    inner_width: int = 3072
    window: int = 1024
    epsilon: float = 1e-5
    dropout: float = 0.1
    dtype: str = "float32"
    remat: bool = False

    @property
    def table_rows(self) -> int:
        """The vocabulary, padded so that it shards evenly."""
        return -(-self.vocab_size // 128) * 128


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jax.nn.gelu(x, approximate=True)


class Block(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs):
        self.heads = config.heads
        self.attention_norm = LayerNorm(config.width, config.epsilon)
        self.attention_in = Linear(config.width, 3 * config.width, config.dtype, rngs, splits=True)
        self.attention_out = Linear(config.width, config.width, config.dtype, rngs)
        self.mlp_norm = LayerNorm(config.width, config.epsilon)
        self.mlp_in = Linear(config.width, config.inner_width, config.dtype, rngs, splits=True)
        self.mlp_out = Linear(config.inner_width, config.width, config.dtype, rngs)

    def __call__(
        self,
        x: Float[Array, "rows length width"],
        attend: Attend,
        dropout: Dropout,
        places: Places | None = None,
    ) -> Float[Array, "rows places width"]:
        projections = jnp.split(self.attention_in(self.attention_norm(x)), 3, axis=-1)
        query, key, value = (part.reshape(*x.shape[:2], self.heads, -1) for part in projections)
        attended = attend(query, key, value).reshape(x.shape)
        if places is not None:
            x, attended = at_places(x, places), at_places(attended, places)
        x += dropout(self.attention_out(attended))
        return x + dropout(self.mlp_out(gelu(self.mlp_in(self.mlp_norm(x)))))


class GPT2(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs):
        self.config = config
        self.token_table = nnx.Param(0.02 * rngs.normal((config.table_rows, config.width)))
        self.position_table = nnx.Param(0.01 * rngs.normal((config.window, config.width)))
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.final_norm = LayerNorm(config.width, config.epsilon)

    def __call__(
        self,
        tokens: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        mask: Bool[Array, "rows length length"],
        *,
        keys: Key[Array, " rows"] | None = None,
        places: Places | None = None,
    ) -> Float[Array, "rows places width"]:
        """Final states, attending where `mask` is true. Dropout runs only with `keys`.

        With `places`, the last layer computes no others.
        """
        dropout = Dropout(self.config.dropout, keys)
        attend = functools.partial(attention, mask=mask, dtype=self.config.dtype, dropout=dropout)
        x = dropout(self.embed(tokens, positions))
        for layer, block in enumerate(self.blocks):
            wanted = places if layer == len(self.blocks) - 1 else None
            run = functools.partial(block, attend=attend, dropout=dropout, places=wanted)
            x = layers.rematerialised(run, self.config.remat)(x)
        return self.final_norm(x)

    def embed(
        self, tokens: Int[Array, "rows length"], positions: Int[Array, "rows length"]
    ) -> Float[Array, "rows length width"]:
        return keep_rows(self.token_table[...][tokens] + self.position_table[...][positions])

    def logits(self, states: Float[Array, "*batch width"]) -> Float[Array, "*batch table_rows"]:
        flat = states.reshape(-1, self.config.width)
        logits = project(flat, self.token_table[...], self.config.dtype)
        real = jnp.arange(self.config.table_rows) < self.config.vocab_size
        return keep_rows(jnp.where(real, logits, MASKED).reshape(*states.shape[:-1], -1), split=-1)


random_params = functools.partial(layers.random_params, GPT2)
shapes = functools.partial(layers.shapes, GPT2)
bind = functools.partial(layers.bind, GPT2)


def for_decoding(config: GPT2Config, params: dict[str, Any]) -> GPT2:
    """The model with its matrices ready for many small steps."""
    model = bind(config, jax.tree.map(jnp.asarray, params))
    model.token_table = nnx.Param(model.token_table[...].astype(config.dtype))
    for block in model.blocks:
        for linear in (block.attention_in, block.attention_out, block.mlp_in, block.mlp_out):
            linear.prepare_for_decoding()
    return model
