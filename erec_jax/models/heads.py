"""The encoder under the heads of each training stage."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from coins_jax.core.nn import parameters
from coins_jax.core.nn.layers import Dropout, Linear, project
from erec_jax.data.nli import LABELS
from erec_jax.inputs.packing import Inputs
from erec_jax.models.bert import BertConfig, Encoder, Head, Table


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A kind of model that has `scores(inputs, table, dropout)`, and its shape."""

    module: Callable[[BertConfig, nnx.Rngs], Any]
    config: BertConfig

    def bind(self, params: PyTree) -> Any:
        return parameters.bind(self.module, self.config, params)

    @property
    def dtype(self) -> str:
        return self.config.dtype

    @property
    def shapes(self) -> PyTree:
        return parameters.shapes(self.module, self.config)

    def start_from(self, trained: PyTree, seed: int) -> PyTree:
        """What is to be trained: as in `trained` where that has it, and else new."""
        return parameters.initialise(self.module, self.config, seed, trained)


class Chooser(nnx.Module):
    def __init__(self, config: BertConfig, rngs: nnx.Rngs):
        self.encoder = Encoder(config, rngs)
        self.score = Linear(config.width, 1, "float32", rngs)
        # A short fine-tuning cannot turn random weights round. Those that read BERT's next-sentence
        # feature with the wrong sign make the encoder unlearn it.
        self.score.kernel[...] *= 0

    def scores(
        self, inputs: Inputs, table: Table, dropout: Dropout
    ) -> Float[Array, "rows sequences"]:
        pooled = self.encoder.pool(self.encoder(inputs, table, inputs.scored, dropout))
        return self.score(dropout(pooled))[..., 0]


def with_scorer(params: PyTree) -> PyTree:
    """With a scorer that agrees with the next-sentence head, if there is one."""
    if "next_sentence" not in params:
        return params
    margin = jax.tree.map(lambda array: array[..., :1] - array[..., 1:], params["next_sentence"])
    return params | {"score": margin}


class Pretrainer(nnx.Module):
    def __init__(self, config: BertConfig, rngs: nnx.Rngs):
        self.dtype = config.dtype
        self.encoder = Encoder(config, rngs)
        self.next_sentence = Linear(config.width, 2, "float32", rngs)
        self.masked_words = Head(config, config.width, rngs)
        # Added to the masked words' logits.
        self.bias = nnx.Param(jnp.zeros(config.vocab_size))
        self.events = Head(config, config.event_width, rngs) if config.event_width else None

    def word_logits(self, states: Float[Array, "rows n width"]) -> Float[Array, "rows n vocab"]:
        flat = self.masked_words(jax.lax.collapse(states, 0, 2))
        logits = project(flat, self.encoder.token_table[...], self.dtype) + self.bias[...]
        return logits.reshape(*states.shape[:2], -1)

    def scores(
        self, inputs: Inputs, table: Table, dropout: Dropout
    ) -> Float[Array, "rows sequences"]:
        """How much likelier it is that the second sentence follows than that it does not."""
        states = self.encoder(inputs, table, inputs.scored, dropout)
        logits = self.next_sentence(self.encoder.pool(states))
        return logits[..., 0] - logits[..., 1]


class EntailmentClassifier(nnx.Module):
    def __init__(self, config: BertConfig, rngs: nnx.Rngs):
        self.encoder = Encoder(config, rngs)
        self.relation = Linear(config.width, len(LABELS), "float32", rngs)

    def __call__(
        self, inputs: Inputs, table: Table, dropout: Dropout
    ) -> Float[Array, "rows sequences 3"]:
        pooled = self.encoder.pool(self.encoder(inputs, table, inputs.scored, dropout))
        return self.relation(dropout(pooled))
