"""A method from outside coins-jax: COINS with smoothed labels, and a step that repeats nothing."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, Key, PyTree

from coins_jax import packing
from coins_jax.decoding import generate
from coins_jax.layouts import PAD
from coins_jax.methods.coins import Coins
from coins_jax.models.backbone import Backbone
from coins_jax.recursion import Stepper
from coins_jax.training import LanguageLoss

SMOOTHING = 0.1


class SmoothedLoss(LanguageLoss):
    def __call__(
        self, params: PyTree, rows: packing.Rows, keys: Key[Array, " rows"] | None
    ) -> Float[Array, " rows"]:
        model, words = self.config.bind(params), self.config.vocab_size
        logits = model.logits(packing.target_states(model, rows, keys))[..., :words]
        labels = optax.smooth_labels(jax.nn.one_hot(rows.labels, words), SMOOTHING)
        # The weights already hold the whole batch's denominator.
        return (optax.softmax_cross_entropy(logits, labels) * rows.weights).sum(1)


class FreshSentences(Stepper):
    def sentence(
        self,
        model: Backbone,
        prompts: Int[Array, "stories length"],
        slots: Int[Array, "stories slots width"],
    ) -> Int[Array, "stories limit"]:
        """The best finished beam that the story does not hold yet, or else the best of all."""
        limit, beam = self.limits.sentence, self.limits.beam
        tokens, scores = generate(model, prompts, self.marks, limit=limit, beam=beam, rules=False)
        tokens = jnp.where(tokens == self.marks.end, PAD, tokens)[..., :limit]
        is_known = (tokens[:, :, None] == slots[:, None, :, :limit]).all(3).any(2)
        chosen = jnp.where(is_known, -jnp.inf, scores).argmax(1)
        return tokens[jnp.arange(len(tokens)), chosen]


class NoRepeats(Coins):
    loss = SmoothedLoss
    stepper = FreshSentences
