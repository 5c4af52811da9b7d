"""GPT-2 (Radford et al., 2019), the paper's backbone."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from coins_jax.core.nn import hub_names
from coins_jax.core.nn.hub_names import Link
from coins_jax.core.nn.layers import Dropout, LayerNorm, Linear, at_places
from coins_jax.core.nn.pretrained import require_standard
from coins_jax.core.parallel.mesh import shard_rows
from coins_jax.models.backbone import Backbone, BackboneConfig, Context, Positions, States

# Options of Hugging Face's GPT-2 that every published size leaves at these values.
STANDARD = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
SHAPE = {
    "vocab_size": "vocab_size",
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "inner_width": "n_inner",
    "window": "n_positions",
    "epsilon": "layer_norm_epsilon",
}
MATRICES = {
    "attention_in": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}


@dataclasses.dataclass(frozen=True)
class GPT2Config(BackboneConfig):
    family: str = "gpt2"

    hub_class, hub_prefix = "GPT2LMHeadModel", "transformer."

    @property
    def module(self) -> type["GPT2"]:
        return GPT2

    @classmethod
    def from_hub(cls, published: Mapping[str, Any]) -> Self:
        require_standard(published, STANDARD)
        # For a key that is left out, transformers too takes GPT-2 small's value.
        given = {"vocab_size": 50257, "inner_width": 4 * published.get("n_embd", cls.width)}
        given |= {ours: published[key] for ours, key in SHAPE.items() if published.get(key)}
        return cls(**given)

    def to_hub(self) -> dict[str, Any]:
        return {
            **STANDARD,
            **{theirs: getattr(self, ours) for ours, theirs in SHAPE.items()},
            **{f"{part}_pdrop": self.dropout for part in ("attn", "embd", "resid")},
        }

    def links(self) -> Iterator[Link]:
        yield Link("token_table", ["transformer.wte.weight"])
        yield Link("position_table", ["transformer.wpe.weight"])
        yield from hub_names.norm("final_norm", "transformer.ln_f")
        for layer in range(self.layers):
            here, there = f"blocks.{layer}.", f"transformer.h.{layer}."
            yield from hub_names.norm(here + "attention_norm", there + "ln_1")
            yield from hub_names.norm(here + "mlp_norm", there + "ln_2")
            for ours, theirs in MATRICES.items():
                yield from hub_names.linear(here + ours, there + theirs, transposed=False)


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jax.nn.gelu(x, approximate=True)


class Block(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs):
        self.heads, width = config.heads, config.width
        linear = functools.partial(Linear, dtype=config.dtype, rngs=rngs, rank=config.rank)
        self.attention_norm = LayerNorm(width, config.epsilon, frozen=config.rank > 0)
        self.attention_in = linear(width, 3 * width, split="outputs")
        self.attention_out = linear(width, width, split="inputs")
        self.mlp_norm = LayerNorm(width, config.epsilon, frozen=config.rank > 0)
        self.mlp_in = linear(width, config.inner_width, split="outputs")
        self.mlp_out = linear(config.inner_width, width, split="inputs")

    def __call__(self, x: States, context: Context) -> States:
        _, attend, dropout, places = context
        projections = jnp.split(self.attention_in(self.attention_norm(x)), 3, axis=-1)
        query, key, value = (part.reshape(*x.shape[:2], self.heads, -1) for part in projections)
        attended = attend(query, key, value).reshape(x.shape)
        if places is not None:
            x, attended = at_places(x, places), at_places(attended, places)
        x += dropout(self.attention_out(attended))
        return x + dropout(self.mlp_out(gelu(self.mlp_in(self.mlp_norm(x)))))


class GPT2(Backbone):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs):
        super().__init__(config, rngs)
        positions = 0.01 * rngs.normal((config.window, config.width))
        self.position_table = nnx.Param(positions, frozen=config.rank > 0)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.final_norm = LayerNorm(config.width, config.epsilon, frozen=config.rank > 0)

    def embed(
        self, tokens: Int[Array, "rows length"], positions: Positions, dropout: Dropout
    ) -> States:
        return dropout(shard_rows(self.token_vectors(tokens) + self.position_table[...][positions]))


bind = GPT2Config.bind
