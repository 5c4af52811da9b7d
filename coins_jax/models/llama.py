"""The Llama family (Touvron et al., 2023), as in SmolLM2, and Qwen2, which adds three biases."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from coins_jax.core.errors import UserError
from coins_jax.core.nn import hub_names
from coins_jax.core.nn.hub_names import Link
from coins_jax.core.nn.layers import Linear, RMSNorm, at_places
from coins_jax.core.nn.pretrained import require_standard
from coins_jax.models.backbone import Backbone, BackboneConfig, Context, Heads, Positions, States

STANDARD = {"hidden_act": "silu", "mlp_bias": False, "use_sliding_window": False}
SHAPE = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "inner_width": "intermediate_size",
    "window": "max_position_embeddings",
    "epsilon": "rms_norm_eps",
    "tied": "tie_word_embeddings",
    "attention_bias": "attention_bias",
}
LLAMA3 = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"


@dataclasses.dataclass(frozen=True)
class LlamaConfig(BackboneConfig):
    family: str = "llama"
    kv_heads: int = 12
    head_size: int = 64
    attention_bias: bool = False
    rope_theta: float = 10_000.0
    # The values of `LLAMA3`, for the models that stretch their slow rotations.
    rope_scaling: tuple[float, ...] = ()

    hub_class, hub_prefix = "LlamaForCausalLM", "model."
    # These models were pretrained with none, and GPT-2's rate makes their loss leap.
    dropout_key = "attention_dropout"

    @property
    def module(self) -> type["Llama"]:
        return Llama

    @property
    def cache_shape(self) -> tuple[int, int]:
        return self.kv_heads, self.head_size

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def qkv_edges(self) -> list[int]:
        """Where the queries, the keys and the values end in their one projection."""
        return [(self.heads + part * self.kv_heads) * self.head_size for part in range(3)]

    @classmethod
    def from_hub(cls, published: Mapping[str, Any]) -> Self:
        require_standard(published, STANDARD)
        heads = published["num_attention_heads"]
        given = {
            "num_key_value_heads": heads,
            "head_dim": published["hidden_size"] // heads,
            "tie_word_embeddings": False,
            "attention_bias": False,
            "rms_norm_eps": 1e-6,
        } | {key: value for key, value in published.items() if value is not None}
        # transformers 5 moved the first two into the third.
        rope = given | given.get("rope_scaling", {}) | given.get("rope_parameters", {})
        if (kind := rope.get("rope_type", rope.get("type", "default"))) not in (
            "default",
            "llama3",
        ):
            raise UserError(f"the model has rope_type={kind}; name one that has default or llama3")
        return cls(
            **{ours: given[theirs] for ours, theirs in SHAPE.items()},
            rope_theta=float(rope.get("rope_theta", cls.rope_theta)),
            rope_scaling=tuple(rope[name] for name in LLAMA3 if kind == "llama3"),
        )

    def to_hub(self) -> dict[str, Any]:
        scaling = dict(zip(LLAMA3, self.rope_scaling, strict=False), rope_type="llama3")
        return {
            **STANDARD,
            **{theirs: getattr(self, ours) for ours, theirs in SHAPE.items()},
            "attention_dropout": self.dropout,
            "rope_theta": self.rope_theta,
            "rope_scaling": scaling if self.rope_scaling else None,
        }

    def links(self) -> Iterator[Link]:
        yield Link("token_table", ["model.embed_tokens.weight"])
        if not self.tied:
            yield Link("output_table", ["lm_head.weight"])
        yield from hub_names.norm("final_norm", "model.norm", bias=False)
        for layer in range(self.layers):
            here, there = f"blocks.{layer}.", f"model.layers.{layer}."
            for ours, theirs in (("attention", "input"), ("mlp", "post_attention")):
                yield from hub_names.norm(
                    f"{here}{ours}_norm", f"{there}{theirs}_layernorm", bias=False
                )
            *qkv, out = (f"{there}self_attn.{part}_proj" for part in "qkvo")
            gate, up, down = (f"{there}mlp.{part}_proj" for part in ("gate", "up", "down"))
            yield from hub_names.linear(
                here + "attention_in", *qkv, bias=self.qkv_bias, edges=self.qkv_edges[:2]
            )
            yield from hub_names.linear(here + "attention_out", out, bias=self.attention_bias)
            yield from hub_names.linear(
                here + "mlp_in", gate, up, bias=False, edges=[self.inner_width]
            )
            yield from hub_names.linear(here + "mlp_out", down, bias=False)

    @property
    def frequencies(self) -> Float[np.ndarray, " head_size/2"]:
        """The angle by which each pair of a head's features turns from one position to the next."""
        plain = self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        if not self.rope_scaling:
            return plain
        factor, low, high, window = self.rope_scaling
        kept = np.clip((window * plain / (2 * math.pi) - low) / (high - low), 0, 1)
        return plain * (kept + (1 - kept) / factor)


@dataclasses.dataclass(frozen=True)
class Qwen2Config(LlamaConfig):
    family: str = "qwen2"

    hub_class = "Qwen2ForCausalLM"

    @property
    def qkv_bias(self) -> bool:
        return True


def rotate(x: Heads, positions: Positions, frequencies: Float[np.ndarray, " size/2"]) -> Heads:
    """Rotary positions (Su et al., 2021, eq. 34), pairing feature i with i + size/2."""
    angles = positions[..., None, None] * frequencies.astype(np.float32)
    # Without the barrier XLA would compute them again for each head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Block(nnx.Module):
    def __init__(self, config: LlamaConfig, rngs: nnx.Rngs):
        self.config, width, (queries, _, qkv) = config, config.width, config.qkv_edges
        linear = functools.partial(Linear, dtype=config.dtype, rngs=rngs, rank=config.rank)
        self.attention_norm = RMSNorm(width, config.epsilon, frozen=config.rank > 0)
        self.attention_in = linear(width, qkv, split="outputs", bias=config.qkv_bias)
        self.attention_out = linear(queries, width, split="inputs", bias=config.attention_bias)
        self.mlp_norm = RMSNorm(width, config.epsilon, frozen=config.rank > 0)
        self.mlp_in = linear(width, 2 * config.inner_width, split="outputs", bias=False)
        self.mlp_out = linear(config.inner_width, width, split="inputs", bias=False)

    def __call__(self, x: States, context: Context) -> States:
        """As in the published models, only attention has dropout."""
        config, (positions, attend, _, places) = self.config, context
        projections = jnp.split(self.attention_in(self.attention_norm(x)), config.qkv_edges[:2], -1)
        query, key, value = (p.reshape(*x.shape[:2], -1, config.head_size) for p in projections)
        query, key = (rotate(part, positions, config.frequencies) for part in (query, key))
        attended = attend(query, key, value).reshape(*x.shape[:2], -1)
        if places is not None:
            x, attended = at_places(x, places), at_places(attended, places)
        x += self.attention_out(attended)
        # SwiGLU (Shazeer, 2020).
        gate, up = jnp.split(self.mlp_in(self.mlp_norm(x)), 2, axis=-1)
        return x + self.mlp_out(jax.nn.silu(gate) * up)


class Llama(Backbone):
    def __init__(self, config: LlamaConfig, rngs: nnx.Rngs):
        super().__init__(config, rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.final_norm = RMSNorm(config.width, config.epsilon, frozen=config.rank > 0)
