"""GRF (Ji et al., 2020): GPT-2 mixed, through a gate, with scores that flow along a subgraph."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from coins_jax import packing
from coins_jax.core.nn import parameters
from coins_jax.core.nn.layers import MASKED, Linear, einsum
from coins_jax.inputs.concepts import RELATIONS, Subgraph, on_paths
from coins_jax.layouts import Tokens
from coins_jax.models.backbone import Backbone, BackboneConfig
from coins_jax.packing import Pair, Shape
from coins_jax.settings import Grf

# Where the reasoner's parameters lie among the backbone's.
REASONER = "reasoner"
LOG_FLOOR = float(np.log(1e-5))


class Encoded(NamedTuple):
    graph: Subgraph
    # Each node's and each relation's state, times its third of W_t.
    as_head: Float[Array, "rows nodes width"]
    as_relation: Float[Array, "rows relations width"]
    as_tail: Float[Array, "rows nodes width"]


class Reasoning(NamedTuple):
    """At each position."""

    triple_logits: Float[Array, "rows length nodes parents"]
    # Log-probabilities of the nodes; MASKED at sources and padding.
    concepts: Float[Array, "rows length nodes"]
    gate_logits: Float[Array, "rows length"]


class GraphLayer(nnx.Module):
    def __init__(self, config: BackboneConfig, rngs: nnx.Rngs):
        self.own, self.neighbours, self.relation = (_matrix(config, rngs) for _ in range(3))


def _matrix(config: BackboneConfig, rngs: nnx.Rngs) -> Linear:
    return Linear(config.width, config.width, config.dtype, rngs, bias=False)


class Reasoner(nnx.Module):
    def __init__(self, config: BackboneConfig, rngs: nnx.Rngs):
        self.dtype = config.dtype
        self.relation_table = nnx.Param(0.02 * rngs.normal((RELATIONS, config.width)))
        self.layers = nnx.List([GraphLayer(config, rngs) for _ in range(2)])
        self.head, self.relation, self.tail = (_matrix(config, rngs) for _ in range(3))
        self.gate = Linear(config.width, 1, "float32", rngs)

    def encode(self, model: Backbone, graph: Subgraph) -> Encoded:
        rows, nodes = graph.tokens.shape
        real = jnp.asarray(graph.is_triple)[..., None]
        starts = real * jax.nn.one_hot(graph.parents, nodes)
        kinds = real * jax.nn.one_hot(graph.relations, RELATIONS)
        # A triple is a neighbour at both ends: how often each node meets each node and relation.
        linked = starts.sum(2) + starts.sum(2).swapaxes(1, 2)
        met = kinds.sum(2) + einsum("rvpu,rvpk->ruk", self.dtype, starts, kinds)
        degree = linked.sum(2, keepdims=True).clip(1)

        h = model.token_vectors(jnp.asarray(graph.tokens))
        r = jnp.tile(self.relation_table[...], (rows, 1, 1))
        for layer in self.layers:
            total = einsum("rvu,ruw->rvw", self.dtype, linked, h)
            total -= einsum("rvk,rkw->rvw", self.dtype, met, r)
            h, r = jax.nn.relu(layer.own(h) + layer.neighbours(total / degree)), layer.relation(r)
        return Encoded(graph, self.head(h), self.relation(r), self.tail(h))

    def __call__(
        self, states: Float[Array, "rows length width"], encoded: Encoded, gamma: float
    ) -> Reasoning:
        graph = encoded.graph
        head, relation, tail = (
            einsum("rtw,rnw->rtn", self.dtype, states, part) for part in encoded[1:]
        )
        pick = jax.vmap(lambda values, chosen: values[:, chosen])
        logits = pick(head, graph.parents) + pick(relation, graph.relations) + tail[..., None]

        scores, total = jnp.broadcast_to(graph.is_source[:, None], tail.shape) * 1.0, 0 * tail
        for _ in range(2):
            offers = gamma * pick(scores, graph.parents) + jax.nn.sigmoid(logits)
            scores = jnp.where(graph.is_triple[:, None], offers, 0).max(3)
            total += scores
        is_reached = jnp.any(graph.is_triple, axis=2)[:, None]
        concepts = jax.nn.log_softmax(jnp.where(is_reached, total, MASKED))
        gate = jnp.where(is_reached.any(2), self.gate(states)[..., 0], MASKED)
        return Reasoning(logits, jnp.where(is_reached, concepts, MASKED), gate)


def _mix(gate_logits: Array, language: Array, graph: Array) -> Array:
    """log((1 - g) P_LM + g P_graph), from the logarithms of both."""
    return jnp.logaddexp(
        jax.nn.log_sigmoid(-gate_logits) + language, jax.nn.log_sigmoid(gate_logits) + graph
    )


def log_probabilities(
    logits: Float[Array, "rows length vocab"],
    reasoning: Reasoning,
    tokens: Int[Array, "rows nodes"],
) -> Float[Array, "rows length vocab"]:
    place = jax.vmap(lambda empty, ids, values: empty.at[:, ids].max(values))
    on_tokens = place(jnp.full_like(logits, MASKED), tokens, reasoning.concepts)
    return _mix(reasoning.gate_logits[..., None], jax.nn.log_softmax(logits), on_tokens)


class Rows(NamedTuple):
    """A story a row. Each kind of weight sums to 1 over a batch that has such targets."""

    text: packing.Rows
    graph: Subgraph
    gate_labels: Bool[Array | np.ndarray, "rows targets"]
    gate_weights: Float[Array | np.ndarray, "rows targets"]
    triple_labels: Bool[Array | np.ndarray, "rows nodes parents"]
    triple_weights: Float[Array | np.ndarray, " rows"]


class Example(NamedTuple):
    pair: Pair
    graph: Subgraph
    # The tokens of the gold sentences' concepts.
    concepts: Tokens


def stack(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def pack(examples: Sequence[Example], shape: Shape, vocab_size: int) -> Rows:
    alone = [packing.pack([[each.pair]], shape, vocab_size) for each in examples]
    text, graph = jax.tree.map(lambda a: a[:, 0], stack(alone)), stack([e.graph for e in examples])
    real = text.weights > 0
    targets = [np.isin(e.graph.tokens, e.concepts) & e.graph.is_triple.any(1) for e in examples]
    gate_labels = real & np.stack(
        [np.isin(text.labels[at], graph.tokens[at, found]) for at, found in enumerate(targets)]
    )
    gated = real & gate_labels.any(1, keepdims=True)
    scored_triples = real.sum(1) @ graph.is_triple.sum((1, 2))
    return Rows(
        text=text._replace(weights=(real / real.sum()).astype(np.float32)),
        graph=graph,
        gate_labels=gate_labels,
        gate_weights=(gated / max(1, gated.sum())).astype(np.float32),
        triple_labels=np.stack(list(map(on_paths, (e.graph for e in examples), targets))),
        triple_weights=np.full(len(examples), 1 / max(1, scored_triples), np.float32),
    )


def split(params: PyTree) -> tuple[PyTree, PyTree]:
    """The backbone's parameters and the reasoner's."""
    return {name: part for name, part in params.items() if name != REASONER}, params[REASONER]


@dataclasses.dataclass(frozen=True)
class Objective:
    config: BackboneConfig
    settings: Grf

    def _forward(
        self, params: PyTree, rows: Rows, keys: Key[Array, " rows"] | None
    ) -> tuple[Float[Array, "rows targets"], Float[Array, "rows targets"], Reasoning]:
        """Each target's log-probability under the backbone alone, and under the mixture."""
        language, own = split(params)
        model, reasoner = self.config.bind(language), parameters.bind(Reasoner, self.config, own)
        states, labels = packing.target_states(model, rows.text, keys), rows.text.labels
        reasoning = reasoner(states, reasoner.encode(model, rows.graph), self.settings.gamma)
        alone = -optax.softmax_cross_entropy_with_integer_labels(model.logits(states), labels)
        is_target = labels[..., None] == rows.graph.tokens[:, None]
        in_graph = jnp.where(is_target, reasoning.concepts, MASKED).max(2)
        return alone, _mix(reasoning.gate_logits, alone, in_graph), reasoning

    def nll(self, params: PyTree, rows: Rows) -> Float[Array, " rows"]:
        return -(self._forward(params, rows, None)[1] * (rows.text.weights > 0)).sum(1)

    def __call__(
        self, params: PyTree, rows: Rows, keys: Key[Array, " rows"] | None
    ) -> Float[Array, " rows"]:
        alone, mixed, reasoning = self._forward(params, rows, keys)
        words = -jnp.where(rows.gate_weights > 0, mixed, alone).clip(LOG_FLOOR)
        gate = optax.sigmoid_binary_cross_entropy(reasoning.gate_logits, rows.gate_labels)
        triples = optax.sigmoid_binary_cross_entropy(
            reasoning.triple_logits, rows.triple_labels[:, None]
        )
        triples = (triples * rows.graph.is_triple[:, None]).sum((2, 3)) * (rows.text.weights > 0)
        return (
            words * rows.text.weights
            + self.settings.gate_weight * gate * rows.gate_weights
            + self.settings.triple_weight * triples * rows.triple_weights[:, None]
        ).sum(1)
