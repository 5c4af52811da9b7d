"""What stage 2 does to a batch: swaps second sentences, masks pieces, and damages events."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from erec_jax.inputs.sequences import NO_EVENT, Joined, Sequencer, Text
from erec_jax.inputs.vocabulary import Ids, Vocabulary

MASKED_SHARE = 0.15


class Corrupted(NamedTuple):
    # With its pieces masked but its events whole.
    sequence: Joined
    is_swapped: bool
    masked_places: Ids
    masked_tokens: Ids
    shown_events: Ids


def masked_count(pieces: int) -> int:
    """How many of a pair's ordinary pieces to predict."""
    return min(pieces, max(1, round(MASKED_SHARE * pieces)))


def corrupt(
    pairs: Sequence[tuple[Text, Text]],
    chosen: Sequence[int] | np.ndarray,
    sequencer: Sequencer,
    length: int,
    rng: np.random.Generator,
) -> tuple[list[Corrupted], Ids]:
    """The `chosen` pairs, corrupted, and the candidates: their distinct events before that."""
    # A stream of its own, so that the text is corrupted alike with and without events.
    (event_rng,) = rng.spawn(1)
    partners = [_partner(index, len(pairs), rng) for index in chosen]
    sequences = [
        sequencer.join(pairs[index][0], pairs[partner][1], length)
        for index, partner in zip(chosen, partners, strict=True)
    ]
    events = np.concatenate([sequence.events for sequence in sequences])
    candidates = np.unique(events[events != NO_EVENT])
    batch = []
    for index, partner, sequence in zip(chosen, partners, sequences, strict=True):
        tokens, places = _mask(sequence, sequencer.vocabulary, rng)
        # Many causes share an effect: the same text from another pair still follows.
        is_swapped = not np.array_equal(pairs[index][1].tokens, pairs[partner][1].tokens)
        shown = _damage(sequence.events, candidates, event_rng)
        batch.append(
            Corrupted(
                sequence._replace(tokens=tokens), is_swapped, places, sequence.tokens[places], shown
            )
        )
    return batch, candidates


def _partner(index: int, count: int, rng: np.random.Generator) -> int:
    """The pair that gives the second sentence: as often another as `index` itself."""
    return (index + int(rng.integers(1, count))) % count if rng.random() < 0.5 else index


def _mask(sequence: Joined, vocabulary: Vocabulary, rng: np.random.Generator) -> tuple[Ids, Ids]:
    tokens = sequence.tokens
    is_marker = np.isin(tokens, [vocabulary.cls, vocabulary.sep])
    if blank := sequence.scored_at:
        is_marker[blank + 1 - len(vocabulary.middle) : blank + 1] = True
    ordinary = np.flatnonzero(~is_marker)
    places = rng.choice(ordinary, masked_count(len(ordinary)), replace=False)
    fate, masked = rng.random(len(places)), tokens.copy()
    random_pieces = rng.integers(vocabulary.size, size=len(places))
    masked[places] = np.select(
        [fate < 0.8, fate < 0.9], [vocabulary.mask, random_pieces], tokens[places]
    )
    return masked, places


def _damage(events: Ids, candidates: Ids, rng: np.random.Generator) -> Ids:
    shown = events.copy()
    for place in np.flatnonzero(events != NO_EVENT):
        fate, others = rng.random(), candidates[candidates != events[place]]
        if fate < 0.1:
            shown[place] = NO_EVENT
        elif fate < 0.2 and len(others):
            shown[place] = rng.choice(others)
    return shown
