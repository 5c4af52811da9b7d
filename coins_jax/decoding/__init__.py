"""A backbone behind the beam search."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coins_jax.decoding.beam import Constraints, Decoder, Hypotheses, Repeats, Strategy, beam_search
from coins_jax.decoding.cache import (
    ALONE,
    SEARCH_TILE,
    Cache,
    Lanes,
    Merged,
    Reader,
    capacity,
    read_prompts,
)
from coins_jax.decoding.sampling import Sampling, Spread
from coins_jax.decoding.storage import in_tiles
from coins_jax.inputs.wording import Wording
from coins_jax.layouts import PAD, Markers
from coins_jax.models.backbone import Backbone


class Fresh(NamedTuple):
    """A content word costs `penalty` if the story has had it, and thrice that if its line has."""

    wording: Wording
    penalty: float
    # An event starts with a word, or it could be punctuation alone.
    is_event: bool

    def cost(
        self, prompts: Array, rows: Array, written: Array, tokens: Int[Array, "rows k"]
    ) -> Float[Array, "rows k"]:
        words = self.wording.content(tokens)[..., None]
        before = self.wording.beginning(prompts.at[rows].get(mode="clip"))
        in_story, in_line = (
            ((words == self.wording.content(each)[:, None]) & (words != PAD)).any(2)
            for each in (before, written)
        )
        is_first = (written[:, :1] == PAD) & self.is_event
        is_no_start = is_first & jnp.isin(tokens, jnp.array(self.wording.wordless))
        return self.penalty * (in_story + 3.0 * in_line) + 1e4 * is_no_start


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
    known: Int[Array, "rows known"] | None = None,
    banned: tuple[int, ...] = (),
    lanes: Lanes = ALONE,
    fresh: Fresh | None = None,
) -> Hypotheses:
    """Continues each right-padded prompt; a row of padding is left alone.

    Added tokens are banned, except `[RULE]` when writing `rules`. A `head` turns some rows' final
    states into log-probabilities, in place of the model's own. For `keep`, see `Strategy`.
    `penalty` is for repeating `known`, or else the story that runs from a prompt's `[SOS]` on.
    Unless they sample, `lanes` with the same prompt spread out over its likely continuations.
    """
    lengths = (prompts != PAD).sum(1)
    # The prompt's last token is the search's first step, which gives the first logits.
    cached = jnp.maximum(lengths - 1, 0)
    room = capacity(model.config, prompts.shape[1] + lanes.extra, lanes.width * beam, limit)
    merged, entries = Merged.of(prompts, lanes, room), jnp.arange(room)
    # Every row's new entries follow the longest prompt.
    offset, reader = merged.lengths.max(), Reader(model)

    def step(
        rows: Int[Array, " tile"],
        position: Int[Array, ""],
        tokens: Int[Array, "tile beam"],
        ancestors: Bool[Array, "tile beam entries"],
        cache: Cache,
    ) -> tuple[Float[Array, "tile beam vocab"], Array, Cache]:
        positions = cached.at[rows].get(mode="clip")[:, None] + position + jnp.zeros(beam, int)
        lane = (rows if in_tiles() else jnp.arange(len(rows)))[:, None] % lanes.width
        places = offset + (position * lanes.width + lane) * beam + jnp.arange(beam)
        real = (rows < len(prompts))[:, None, None]
        ancestors = ancestors & real | (entries == places[..., None])
        inputs = tokens, positions, places, ancestors
        states, cache = reader.append_to_lanes(cache, rows, lanes.width, *inputs)
        log_probs = head(rows, states) if head else jax.nn.log_softmax(model.logits(states))
        return log_probs, ancestors, cache

    decoder = Decoder(
        step,
        first=prompts[jnp.arange(len(prompts)), cached],
        active=lengths > 0,
        state=merged.of_each_lane,
        cache=read_prompts(reader, merged)[0],
        tile=_tile(len(prompts), beam, lanes) if in_tiles() else None,
    )
    unwanted = [*banned, *(token for token in marks.added if not (rules and token == marks.rule))]
    is_banned = jnp.arange(model.config.table_rows) >= model.config.vocab_size
    if known is None:
        known = jnp.where(jnp.cumsum(prompts == marks.sos, axis=1) > 0, prompts, PAD)
    repeats = Repeats(known, penalty) if penalty else None
    constraints = Constraints(
        marks.end, limit, is_banned.at[jnp.array(unwanted)].set(True), repeats
    )
    if fresh:
        constraints = constraints._replace(cost=functools.partial(fresh.cost, prompts))
    spread = Spread.over(prompts, lanes.width) if lanes.width > 1 and not sampling else None
    return beam_search(decoder, constraints, Strategy(beam, keep, sampling, spread))


def _tile(rows: int, beam: int, lanes: Lanes) -> int:
    """Lanes end at very different lengths, so their tiles are small."""
    return max(1, SEARCH_TILE // beam) if lanes.width == 1 else max(lanes.width, min(64, rows // 4))
