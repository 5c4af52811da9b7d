"""Story endings by recurrent networks: Seq2Seq with attention, and IE+GA (Guan et al., 2019)."""

import abc
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from coins_jax.core.nn import parameters
from coins_jax.core.nn.layers import MASKED, Dropout, Linear, einsum
from coins_jax.inputs.lexicon import END, START
from coins_jax.layouts import PAD

Vectors = Float[Array, "rows width"]
Outputs = Float[Array, "rows length width"]


@dataclasses.dataclass(frozen=True)
class RecurrentConfig:
    words: int
    # Words and relations.
    entries: int
    embedding: int
    width: int
    layers: int
    dropout: float
    dtype: str


class Context(NamedTuple):
    """Sentences without start or end token. Empty ones may follow the last."""

    words: Int[Array | np.ndarray, "rows sentences length"]
    # Head, relation and tail; PAD where a word has fewer.
    triples: Int[Array | np.ndarray, "rows sentences length triples 3"]


class State(NamedTuple):
    cells: list[PyTree]
    # The last output, which joins the next input.
    output: Vectors


class Memory(NamedTuple):
    """What a decoder attends to: for each of its attentions, keys and values."""

    parts: list[tuple[Outputs, Outputs]]
    mask: Bool[Array, "rows length"]


def _linear(config: RecurrentConfig, inputs: int, outputs: int, rngs: nnx.Rngs) -> Linear:
    return Linear(inputs, outputs, config.dtype, rngs, bias=False, scale=inputs**-0.5)


class GRU(nnx.Module):
    def __init__(self, config: RecurrentConfig, inputs: int, rngs: nnx.Rngs):
        width = config.width
        self.input, self.hidden = (
            Linear(size, 3 * width, config.dtype, rngs, scale=size**-0.5)
            for size in (inputs, width)
        )

    @staticmethod
    def start(zeros: Vectors) -> Vectors:
        return zeros

    def __call__(self, h: Vectors, x: Vectors) -> tuple[Vectors, Vectors]:
        (r, z, n), (hr, hz, hn) = jnp.split(self.input(x), 3, 1), jnp.split(self.hidden(h), 3, 1)
        keep = jax.nn.sigmoid(z + hz)
        h = keep * h + (1 - keep) * jnp.tanh(n + jax.nn.sigmoid(r + hr) * hn)
        return h, h


class LSTM(nnx.Module):
    def __init__(self, config: RecurrentConfig, inputs: int, rngs: nnx.Rngs):
        size = inputs + config.width
        self.gates = Linear(size, 4 * config.width, config.dtype, rngs, scale=size**-0.5)

    @staticmethod
    def start(zeros: Vectors) -> tuple[Vectors, Vectors]:
        return zeros, zeros

    def __call__(self, state: tuple[Vectors, Vectors], x: Vectors) -> tuple[PyTree, Vectors]:
        i, f, g, o = jnp.split(self.gates(jnp.concatenate([x, state[1]], 1)), 4, 1)
        # The 1 has a new cell keep most of what it holds.
        c = jax.nn.sigmoid(f + 1) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h


def _through(stack: nnx.List, cells: list[PyTree], x: Vectors) -> State:
    cells = list(cells)
    for at, layer in enumerate(stack):
        cells[at], x = layer(cells[at], x)
    return State(cells, x)


def _where(wanted: Bool[Array, " rows"], new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(wanted, range(1, a.ndim)), a, b), new, old
    )


def _along(step: PyTree, state: State, words: Int[Array, "rows length"]) -> tuple[State, Outputs]:
    """The state after each row's last word, and the output at every word."""

    def advance(state: State, word: Int[Array, " rows"]) -> tuple[State, Vectors]:
        new = step(state, word)
        return _where(word != PAD, new, state), new.output

    state, outputs = lax.scan(advance, state, jnp.asarray(words).T)
    return state, outputs.swapaxes(0, 1)


def _after_start(words: Int[Array, "*batch length"]) -> Int[Array, "*batch length"]:
    """What a decoder reads to predict `words`, which must end in padding."""
    return jnp.roll(words, 1, -1).at[..., 0].set(jnp.where(words[..., 0] == PAD, PAD, START))


class Writer(nnx.Module):
    """An encoder for the first sentence, and a decoder that attends to a memory."""

    def __init__(self, config: RecurrentConfig, cell: type[GRU | LSTM], rngs: nnx.Rngs):
        self.config, self.dtype = config, config.dtype
        inner = [config.width] * (config.layers - 1)
        # About the spread of GloVe's vectors.
        self.token_table = nnx.Param(
            0.4 * rngs.normal((config.entries, config.embedding)), tensor_axis=0
        )
        self.encoder, self.decoder = (
            nnx.List([cell(config, inputs, rngs) for inputs in (first, *inner)])
            for first in (config.embedding, config.embedding + config.width)
        )
        self.logits = Linear(
            config.width, config.words, config.dtype, rngs, scale=config.width**-0.5
        )

    def embed(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch embedding"]:
        return self.token_table[...][ids.clip(0)]

    def encode(self, words: Int[Array, "rows length"]) -> tuple[State, Outputs]:
        """The state that the decoder starts from, and the outputs."""
        zeros = jnp.zeros((len(words), self.config.width))
        start = State([layer.start(zeros) for layer in self.encoder], zeros)
        state, outputs = _along(
            lambda state, word: _through(self.encoder, state.cells, self.embed(word)), start, words
        )
        return state._replace(output=zeros), outputs

    def step(self, memory: Memory, state: State, word: Int[Array, " rows"]) -> State:
        fed = jnp.concatenate([self.embed(word), state.output], 1)
        cells, o = _through(self.decoder, state.cells, fed)

        def attend(keys: Outputs, values: Outputs) -> Vectors:
            scores = jnp.where(memory.mask, einsum("rw,rlw->rl", "float32", o, keys), MASKED)
            return einsum("rl,rlw->rw", "float32", jax.nn.softmax(scores), values)

        return State(cells, self.combine(o, *(attend(*part) for part in memory.parts)))

    @abc.abstractmethod
    def combine(self, o: Vectors, *attended: Vectors) -> Vectors: ...

    @abc.abstractmethod
    def read(
        self, context: Context
    ) -> tuple[State, Memory, Float[Array, "rows later length width"]]:
        """What the ending starts from, and the outputs for each sentence but the first."""


class Seq2Seq(Writer):
    """Its context is one long sentence."""

    def __init__(self, config: RecurrentConfig, rngs: nnx.Rngs):
        super().__init__(config, GRU, rngs)
        self.keys = _linear(config, config.width, config.width, rngs)
        self.joined = _linear(config, 2 * config.width, config.width, rngs)

    def combine(self, o: Vectors, *attended: Vectors) -> Vectors:
        return jnp.tanh(self.joined(jnp.concatenate([*attended, o], 1)))

    def read(self, context: Context) -> tuple[State, Memory, Array]:
        state, outputs = self.encode(words := jnp.asarray(context.words)[:, 0])
        return state, Memory([(self.keys(outputs), outputs)], words != PAD), outputs[:, None][:, :0]


class IEGA(Writer):
    """Incremental encoding: each sentence attends to the last one's words and their triples."""

    def __init__(self, config: RecurrentConfig, rngs: nnx.Rngs):
        super().__init__(config, LSTM, rngs)
        size, width = config.embedding, config.width
        self.relation, self.ends = (_linear(config, n * size, size, rngs) for n in (1, 2))
        self.word_keys = _linear(config, width, width, rngs)
        self.graph_keys, self.graph_values = (_linear(config, 2 * size, width, rngs) for _ in "kv")
        self.with_words, self.with_graph, self.joined = (
            _linear(config, 2 * width, width, rngs) for _ in range(3)
        )

    def graph_vectors(self, triples: Int[Array, "*batch triples 3"]) -> Float[Array, "*batch wide"]:
        head, relation, tail = (self.embed(triples[..., part]) for part in range(3))
        ends, real = jnp.concatenate([head, tail], -1), triples[..., 0] != PAD
        scores = (self.relation(relation) * jnp.tanh(self.ends(ends))).sum(-1)
        weights = real * jax.nn.softmax(jnp.where(real, scores, MASKED))
        return (weights[..., None] * ends).sum(-2)

    def combine(self, o: Vectors, *attended: Vectors) -> Vectors:
        pairs = zip((self.with_words, self.with_graph), attended, strict=True)
        return self.joined(jnp.concatenate([w(jnp.concatenate([o, c], 1)) for w, c in pairs], 1))

    def _memory(self, words: Array, triples: Array, outputs: Outputs) -> Memory:
        g = self.graph_vectors(triples)
        parts = [(self.word_keys(outputs), outputs), (self.graph_keys(g), self.graph_values(g))]
        return Memory(parts, words != PAD)

    def read(self, context: Context) -> tuple[State, Memory, Array]:
        words, triples = (jnp.asarray(part).swapaxes(0, 1) for part in context)
        state, outputs = self.encode(words[0])

        def next_sentence(known: tuple[State, Memory], sentence: tuple[Array, Array]) -> PyTree:
            inputs = _after_start(sentence[0])
            state, outputs = _along(functools.partial(self.step, known[1]), known[0], inputs)
            memory = self._memory(inputs, jnp.roll(sentence[1], 1, axis=1), outputs)
            return _where(
                inputs[:, 0] != PAD, (state._replace(output=0 * state.output), memory), known
            ), outputs

        first = state, self._memory(words[0], triples[0], outputs)
        (state, memory), later = lax.scan(next_sentence, first, (words[1:], triples[1:]))
        return state, memory, later.swapaxes(0, 1)


class Rows(NamedTuple):
    """A story a row. Every sentence is followed by some padding."""

    context: Context
    ending: Int[Array | np.ndarray, "rows length"]
    # The weight of a token of each context sentence but the first, and of the ending.
    weights: Float[Array | np.ndarray, "rows sentences"]


@dataclasses.dataclass(frozen=True)
class Objective:
    network: type[Seq2Seq | IEGA]
    config: RecurrentConfig

    def __call__(
        self, params: PyTree, rows: Rows, keys: Key[Array, " rows"] | None
    ) -> Float[Array, " rows"]:
        model, dropout = (
            parameters.bind(self.network, self.config, params),
            Dropout(self.config.dropout, keys),
        )

        def nll(outputs: Array, words: Int[Array, "*batch length"]) -> Float[Array, "*batch"]:
            logits, labels = model.logits(dropout(outputs)), jnp.where(words == PAD, END, words)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return (losses * (_after_start(words) != PAD)).sum(-1)

        (state, memory, later), ending = model.read(rows.context), jnp.asarray(rows.ending)
        outputs = _along(functools.partial(model.step, memory), state, _after_start(ending))[1]
        loss = nll(outputs, ending) * rows.weights[:, -1]
        if later.size:
            loss += (nll(later, jnp.asarray(rows.context.words)[:, 1:]) * rows.weights[:, :-1]).sum(
                1
            )
        return loss
