"""A candidate sentence's score, in nats: does it follow, lead to the ending and say anything?"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from coins_jax import layouts
from coins_jax.decoding.cache import Lanes, log_probabilities
from coins_jax.inputs.wording import Wording
from coins_jax.layouts import PAD, Missing, Slots
from coins_jax.models.backbone import Backbone
from coins_jax.settings import Choice

# So much surprise a token is free, or the shortest sentence would always win.
EXPECTED = 1.5
# Only giving the ending away makes it so much likelier than after the median candidate.
MOST_GAIN = 6.0
# With fewer new content words, a sentence restates or is a filler such as "She was happy."
NEW_WORDS = 2

Sentences = Int[Array, "stories count limit"]


class Merit(NamedTuple):
    wording: Wording
    choice: Choice

    def of(
        self,
        reader: Backbone,
        slots: Int[Array, "stories slots width"],
        missing: Bool[Array, "stories slots"],
        sentences: Sentences,
        events: Int[Array, "stories count length"],
        context_length: int,
    ) -> Float[Array, "stories count"]:
        """`events` are those that the sentences should tell."""
        own, following = self._read(reader, slots, missing, sentences, context_length)
        ending = following.sum(2)
        ending = jnp.minimum(ending, jnp.median(ending, axis=1, keepdims=True) + MOST_GAIN)
        known = lax.collapse(jnp.where(missing[..., None], PAD, slots), 1)[:, None]
        unsaid = 1 - jnp.minimum(self._not_in(known, sentences) / NEW_WORDS, 1)
        words = (self.wording.content(events) != PAD).sum(2)
        untold = self._not_in(sentences, events) / jnp.maximum(words, 1)
        return (
            jnp.minimum(own + EXPECTED, 0).sum(2)
            + self.choice.ending_weight * ending
            - self.choice.novelty_weight * (unsaid + untold)
        )

    def _not_in(self, other: Int[Array, "... a"], text: Int[Array, "... b"]) -> Int[Array, "..."]:
        """How many content words of `text` the other lacks."""
        words = self.wording.content(text)
        is_absent = (words[..., None] != self.wording.content(other)[..., None, :]).all(-1)
        return (is_absent & (words != PAD)).sum(-1)

    def _read(
        self,
        reader: Backbone,
        slots: Array,
        missing: Array,
        sentences: Sentences,
        context_length: int,
    ) -> tuple[Float[Array, "stories count limit"], Float[Array, "stories count width"]]:
        """Log-probabilities in a plain story: of each candidate, and of the next known sentence."""
        (stories, count, limit), width = sentences.shape, slots.shape[2]
        room = context_length + self.wording.markup(0)

        def story(slots: Slots, missing: Missing, sentence: Array) -> tuple[Array, Array]:
            """Its tokens, and the places in them of those that are scored."""
            first, after = missing.argmax(), layouts.rule_subjects(slots, missing)[1]
            start = self.wording.story(slots, missing, first - 1, ending=False)
            tokens = jnp.concatenate([start, sentence, jnp.where(after >= 0, slots[after], PAD)])
            tokens = jnp.where(missing.any(), tokens, PAD)
            places = jnp.where(tokens != PAD, jnp.cumsum(tokens != PAD) - 1, PAD)
            return layouts.squeeze(tokens, room), places[len(start) :]

        rows = jax.vmap(jax.vmap(story, (None, None, 0)))(slots, missing, sentences)
        tokens, places = (lax.collapse(each, 0, 2) for each in rows)
        wanted = (jnp.arange(room) >= places[:, :1]) & (tokens != PAD)
        found = log_probabilities(
            reader, tokens, wanted, Lanes(count, (count - 1) * (limit + width))
        )
        found = jnp.where(places != PAD, jnp.take_along_axis(found, places, 1), 0)
        found = found.reshape(stories, count, -1)
        return found[..., :limit], found[..., limit:]
