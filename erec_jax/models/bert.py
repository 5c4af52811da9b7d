"""BERT in Flax NNX, as a T-Encoder of plain layers under a K-Encoder that also carries events.

This is §3.1 of Wang and Wang (2022), with the equations of ERNIE (Zhang et al., 2019).
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from coins_jax.core.nn.attention import attention
from coins_jax.core.nn.layers import (
    MASKED,
    Dropout,
    LayerNorm,
    Linear,
    at_places,
    einsum,
    rematerialised,
    times,
)
from coins_jax.core.parallel.mesh import shard_rows
from erec_jax.inputs.packing import Inputs

# The frozen event vectors. Row 0 is zero.
Table = Float[Array | np.ndarray, "events event_width"]
States = Float[Array, "rows length width"]
EventStates = Float[Array, "rows slots event_width"]
# The name of the links' weights, and their learning rate over the stage's. They start at zero, and
# at a rate that suits pretrained weights they would stay there.
LINK_BOOST = {"link_weights": 100.0}


@dataclasses.dataclass(frozen=True)
class BertConfig:
    vocab_size: int
    layers: int = 12
    width: int = 768
    heads: int = 12
    inner_width: int = 3072
    window: int = 512
    segments: int = 2
    epsilon: float = 1e-12
    # Or roberta, which differs only in its checkpoints and its tokenizer.
    family: str = "bert"
    # Pairs are pooled at a blank between their texts, and not at [CLS].
    cloze: bool = False
    # 0 is plain BERT.
    event_width: int = 0
    # The K-Encoder is also told how near the two texts' events lie in the graph.
    links: bool = False
    dropout: float = 0.1
    dtype: str = "float32"
    # Large matrices are multiplied as integers wherever they do not train.
    int8: bool = False
    remat: bool = False
    # The rank of adapters on BERT's own layers, or 0. The event stream and heads train in full.
    rank: int = 0

    @property
    def pooling(self) -> str:
        return "blank" if self.cloze else "cls"

    @property
    def text_layers(self) -> int:
        """The T-Encoder's layers: 5 of 12, as in ERNIE."""
        return 5 * self.layers // 12 if self.event_width else self.layers


class EventStream(NamedTuple):
    """The event side of a batch. It has a slot for each event, not for each token."""

    states: EventStates
    # 1 where a slot's event lies on a token. Masked slots lie on none.
    placing: Float[Array, "rows length slots"]
    mask: Bool[Array, "rows slots slots"]
    # Those of each token's pair.
    links: Float[Array, "rows length links"]


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    # `jax.nn.gelu` goes by way of erfc, which takes XLA several times as long.
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))


class Attention(nnx.Module):
    """Multi-head attention with its residual connection and LayerNorm."""

    def __init__(self, config: BertConfig, width: int, heads: int, rngs: nnx.Rngs, rank: int = 0):
        self.heads, self.dtype = heads, config.dtype
        # Separate matrices, because BertAdam clips each one's gradient alone.
        linear = functools.partial(Linear, width, width, config.dtype, rngs, rank=rank)
        self.query, self.key, self.value = (linear(split="outputs") for _ in range(3))
        self.out = linear(split="inputs")
        self.norm = LayerNorm(width, config.epsilon, frozen=rank > 0)

    def __call__(
        self, x: States, context: States, mask: Bool[Array, "rows q kv"], dropout: Dropout
    ) -> States:
        query, key, value = (
            part.reshape(*part.shape[:2], self.heads, -1)
            for part in (self.query(x), self.key(context), self.value(context))
        )
        attended = attention(query, key, value, mask, self.dtype, dropout).reshape(x.shape)
        return self.norm(x + dropout(self.out(attended)))


class Fusion(nnx.Module):
    """What a K-Encoder layer adds to a BERT layer."""

    def __init__(self, config: BertConfig, layer: int, rngs: nnx.Rngs):
        self.dtype, width = config.dtype, config.event_width
        is_aggregator, is_last = layer > config.text_layers, layer == config.layers - 1
        heads = math.gcd(4, width)
        self.attention = Attention(config, width, heads, rngs) if is_aggregator else None
        # Zero, so that the model starts as BERT.
        self.kernel = nnx.Param(jnp.zeros((width, config.inner_width)), tensor_axis=-1)
        self.bias = nnx.Param(jnp.zeros(config.inner_width), tensor_axis=-1)
        self.link_weights = (
            nnx.Param(jnp.zeros((3, config.inner_width)), tensor_axis=-1) if config.links else None
        )
        self.out = (
            None
            if is_last
            else Linear(config.inner_width, width, config.dtype, rngs, split="inputs")
        )
        self.norm = None if is_last else LayerNorm(width, config.epsilon)
        self._start_as_a_comparison(rngs)

    def _start_as_a_comparison(self, rngs: nnx.Rngs) -> None:
        """Each layer starts by taking from an event half the mean of its pair's slots.

        The more the events agree, the more of what is left is the constant in the slot of [CLS].
        So their cosine can be read off linearly, which training does not find from random weights.
        """
        width = self.kernel.shape[0]
        if self.attention:
            self.attention.value.kernel[...] = jnp.eye(width)
            self.attention.out.kernel[...] = -0.5 * jnp.eye(width)
        if self.out and self.out.bias is not None:
            # Random weights would drown the unit vectors in the text's activations.
            self.out.kernel[...] *= 0
            self.out.bias[...] = 0.1 * rngs.rademacher((width,), jnp.float32) / math.sqrt(width)

    def __call__(
        self, inner: Float[Array, "rows length inner"], events: EventStream, dropout: Dropout
    ) -> tuple[Float[Array, "rows length inner"], EventStream]:
        """From the token side's input to GELU: that activation with events, and the next events."""
        e = events.states
        if self.attention:
            e = self.attention(e, e, events.mask, dropout)
        signal = times(jax.lax.collapse(e, 0, 2), self.kernel.get_value(), self.dtype)
        signal, shares = signal.reshape(*e.shape[:2], -1), events.placing
        if self.link_weights is not None:
            # As further slots, the links need no product of their own.
            signal = jnp.hstack([signal, jax.lax.broadcast(self.link_weights[...], e.shape[:1])])
            shares = jnp.dstack([shares, events.links])
        hidden = gelu(inner + einsum("rts,rsi->rti", self.dtype, shares, signal) + self.bias[...])
        if self.out and self.norm:
            on_slots = einsum("rts,rti->rsi", self.dtype, events.placing, hidden)
            e = self.norm(e + dropout(self.out(on_slots)))
        return hidden, events._replace(states=e)


class Layer(nnx.Module):
    def __init__(self, config: BertConfig, layer: int, rngs: nnx.Rngs):
        self.attention = Attention(config, config.width, config.heads, rngs, config.rank)
        linear = functools.partial(Linear, dtype=config.dtype, rngs=rngs, rank=config.rank)
        self.mlp_in = linear(config.width, config.inner_width, split="outputs")
        self.mlp_out = linear(config.inner_width, config.width, split="inputs")
        self.norm = LayerNorm(config.width, config.epsilon, frozen=config.rank > 0)
        self.fusion = Fusion(config, layer, rngs) if layer >= config.text_layers else None

    def __call__(
        self,
        x: States,
        context: States,
        mask: Bool[Array, "rows q kv"],
        events: EventStream,
        dropout: Dropout,
    ) -> tuple[States, EventStream]:
        a = self.attention(x, context, mask, dropout)
        inner = self.mlp_in(a)
        hidden, events = (
            self.fusion(inner, events, dropout) if self.fusion else (gelu(inner), events)
        )
        return self.norm(a + dropout(self.mlp_out(hidden))), events


class Head(nnx.Module):
    """Dense, GELU and LayerNorm: the step before a product with a table."""

    def __init__(self, config: BertConfig, outputs: int, rngs: nnx.Rngs):
        self.dense = Linear(config.width, outputs, config.dtype, rngs)
        self.norm = LayerNorm(outputs, config.epsilon)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch outputs"]:
        return self.norm(gelu(self.dense(x)))


class Encoder(nnx.Module):
    def __init__(self, config: BertConfig, rngs: nnx.Rngs):
        self.remat = config.remat

        def table(rows: int, **use: Any) -> nnx.Param:
            return nnx.Param(
                0.02 * rngs.normal((rows, config.width)), frozen=config.rank > 0, **use
            )

        self.token_table = table(config.vocab_size, tensor_axis=0, gives_logits=True)
        self.position_table, self.segment_table = table(config.window), table(config.segments)
        self.norm = LayerNorm(config.width, config.epsilon, frozen=config.rank > 0)
        self.layers = nnx.List([Layer(config, layer, rngs) for layer in range(config.layers)])
        self.pooler = (
            Head(config, config.width, rngs)
            if config.cloze
            else Linear(config.width, config.width, config.dtype, rngs)
        )

    def __call__(
        self,
        inputs: Inputs,
        event_table: Table,
        places: Int[Array | np.ndarray, "rows places"],
        dropout: Dropout,
    ) -> Float[Array, "rows places width"]:
        """The final states at `places`. The last layer computes no others."""
        x = (
            self.token_table[...][inputs.tokens]
            + self.position_table[...][inputs.positions]
            + self.segment_table[...][inputs.segments]
        )
        x = dropout(self.norm(shard_rows(x)))
        sequence = jnp.asarray(inputs.sequence)
        mask = sequence[:, :, None] == sequence[:, None]
        events = _event_stream(inputs, event_table)
        *layers, last = self.layers
        for layer in layers:
            run = rematerialised(functools.partial(layer, dropout=dropout), self.remat)
            x, events = run(x, x, mask, events)
        events = events._replace(
            placing=at_places(events.placing, places), links=at_places(events.links, places)
        )
        return last(at_places(x, places), x, at_places(mask, places), events, dropout)[0]

    def pool(self, states: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        pooled = self.pooler(states)
        return pooled if isinstance(self.pooler, Head) else jnp.tanh(pooled)


def _event_stream(inputs: Inputs, table: Table) -> EventStream:
    places, live = jnp.asarray(inputs.event_places), jnp.asarray(inputs.event_live)
    sequence = at_places(jnp.asarray(inputs.sequence), places)
    on_token = jnp.arange(inputs.tokens.shape[1])[:, None] == places[:, None]
    states = jnp.asarray(table)[inputs.event_ids]
    is_event = live & (jnp.asarray(inputs.event_ids) > 0)
    is_second = jnp.asarray(inputs.event_second)
    same_pair = sequence[:, :, None] == sequence[:, None]
    return EventStream(
        states=states,
        placing=(on_token & live[:, None]).astype(jnp.float32),
        mask=same_pair & live[:, None],
        links=_links(
            states,
            same_pair & (is_event & ~is_second)[:, :, None] & (is_event & is_second)[:, None],
            jnp.asarray(inputs.sequence)[:, :, None] == sequence[:, None],
        ),
    )


def _links(
    vectors: EventStates,
    crosses: Bool[Array, "rows slots slots"],
    own: Bool[Array, "rows length slots"],
) -> Float[Array, "rows length 3"]:
    """The mean and the highest cosine from a pair's first text to its second, and 1 if it has any.

    What a graph knows of two events lies in the product of their vectors. A sum of the two, which
    is all that attention gives, has no gradient towards it while the fusion's matrix is zero.
    """
    cosines = einsum("rse,rue->rsu", "float32", vectors, vectors)
    count = (own * crosses.sum(2)[:, None]).sum(2)
    total = (own * (crosses * cosines).sum(2)[:, None]).sum(2)
    nearest = jnp.where(crosses, cosines, MASKED).max(2)
    highest = jnp.where(own, nearest[:, None], MASKED).max(2)
    return jnp.stack([total / count.clip(1), jnp.where(count > 0, highest, 0), count > 0], axis=2)
