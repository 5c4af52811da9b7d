"""A backbone behind the beam search."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coins_jax.decoding.beam import Constraints, Decoder, Hypotheses, Repeats, Strategy, beam_search
from coins_jax.decoding.cache import SEARCH_TILE, Cache, append, capacity, read_prompts
from coins_jax.decoding.sampling import Sampling
from coins_jax.decoding.storage import in_tiles
from coins_jax.layouts import PAD, Markers
from coins_jax.models.backbone import Backbone


def generate(
    model: Backbone,
    prompts: Int[Array, "rows length"],
    marks: Markers,
    *,
    limit: int,
    beam: int,
    rules: bool,
    head: Callable[[Int[Array, " tile"], Float[Array, "tile beam width"]], Array] | None = None,
    keep: int = 1,
    sampling: Sampling | None = None,
    penalty: float = 0,
) -> Hypotheses:
    """Continues each right-padded prompt; a row of padding is left alone.

    Added tokens are banned, except `[RULE]` when writing `rules`. A `head` turns some rows' final
    states into log-probabilities, in place of the model's own. For `keep`, see `Strategy`.
    `penalty` is for repeating the story, which in a prompt runs from `[SOS]` on.
    """
    lengths = (prompts != PAD).sum(1)
    # The prompt's last token is the search's first step, which gives the first logits.
    cached = jnp.maximum(lengths - 1, 0)
    # Every row's new entries follow the longest prompt.
    offset = cached.max()
    entries = jnp.arange(capacity(model.config, prompts.shape[1], beam, limit))

    def step(
        rows: Int[Array, " tile"],
        position: Int[Array, ""],
        tokens: Int[Array, "tile beam"],
        ancestors: Bool[Array, "tile beam entries"],
        cache: Cache,
    ) -> tuple[Float[Array, "tile beam vocab"], Array, Cache]:
        start = cached.at[rows].get(mode="clip")[:, None]
        places = offset + position * beam + jnp.arange(beam)[None]
        real = (rows < len(prompts))[:, None, None]
        ancestors = ancestors & real | (entries == places[..., None])
        states, cache = append(model, cache, rows, tokens, start + position, places, ancestors)
        log_probs = head(rows, states) if head else jax.nn.log_softmax(model.logits(states))
        return log_probs, ancestors, cache

    vocabulary = jnp.arange(model.config.table_rows)
    unwanted = [token for token in marks.added if not (rules and token == marks.rule)]
    story = jnp.where(jnp.cumsum(prompts == marks.sos, axis=1) > 0, prompts, PAD)
    decoder = Decoder(
        step,
        first=prompts[jnp.arange(len(prompts)), cached],
        active=lengths > 0,
        state=entries < cached[:, None],
        cache=read_prompts(model, prompts, cached, len(entries)),
        tile=max(1, SEARCH_TILE // beam) if in_tiles() else None,
    )
    banned = jnp.isin(vocabulary, jnp.array(unwanted)) | (vocabulary >= model.config.vocab_size)
    repeats = Repeats(story, penalty) if penalty else None
    constraints = Constraints(marks.end, limit, banned, repeats)
    return beam_search(decoder, constraints, Strategy(beam, keep, sampling))
