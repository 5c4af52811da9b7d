"""Packs pairs, with their events, into rows of one shape."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from coins_jax.core.training.batching import round_up
from coins_jax.core.training.packing import Packing, assign

if TYPE_CHECKING:
    from erec_jax.inputs.sequences import Joined


class Shape(NamedTuple):
    """What a row can hold, or what an example takes."""

    tokens: int
    sequences: int
    # Slots of the event stream: one for each [CLS] and each event.
    events: int
    # Pieces that the masked-word head predicts.
    targets: int = 0


class Inputs(NamedTuple):
    """What the encoder reads. Zeros are padding throughout."""

    tokens: Int[Array | np.ndarray, "rows tokens"]
    positions: Int[Array | np.ndarray, "rows tokens"]
    segments: Int[Array | np.ndarray, "rows tokens"]
    # Which sequence of its row a token belongs to, from 1.
    sequence: Int[Array | np.ndarray, "rows tokens"]
    # Where each sequence is pooled: at its [CLS], or at its blank.
    scored: Int[Array | np.ndarray, "rows sequences"]
    event_places: Int[Array | np.ndarray, "rows events"]
    # Rows of the event table, whose row 0 is the zero vector.
    event_ids: Int[Array | np.ndarray, "rows events"]
    event_live: Bool[Array | np.ndarray, "rows events"]
    # Whether the slot lies in the second text of its pair.
    event_second: Bool[Array | np.ndarray, "rows events"]


def slots(sequence: "Joined") -> Int[np.ndarray, " slots"]:
    """The places that have an event slot. [CLS] has one so that attention always has a key."""
    return np.concatenate([[0], np.flatnonzero(sequence.events >= 0)])


def size(sequences: Sequence["Joined"], targets: int = 0) -> Shape:
    tokens = sum(len(sequence.tokens) for sequence in sequences)
    return Shape(tokens, len(sequences), sum(len(slots(each)) for each in sequences), targets)


class Packed(Packing):
    """Examples, each a few sequences that must share a row, laid out in rows of `shape`."""

    def __init__(
        self, examples: Sequence[Sequence["Joined"]], shape: Shape, targets: Sequence[int] = ()
    ):
        self.shape = shape
        self.sequences = [sequence for example in examples for sequence in example]
        sizes = list(map(size, examples, targets or [0] * len(examples)))
        lengths = [len(sequence.tokens) for sequence in self.sequences]
        super().__init__(assign(sizes, shape), list(map(len, examples)), lengths)

    def inputs(self, events: Sequence[np.ndarray] = ()) -> Inputs:
        """The encoder's inputs. `events` are shown in the slots in place of the sequences' own."""
        shape, sequences = self.shape, self.sequences
        lengths = [len(sequence.tokens) for sequence in sequences]
        places = list(map(slots, sequences))
        shown = events or [sequence.events for sequence in sequences]
        ids = [each[at] + 1 for each, at in zip(shown, places, strict=True)]
        live = [(each > 0) | (at == 0) for each, at in zip(ids, places, strict=True)]
        second = [at >= each.second_at for each, at in zip(sequences, places, strict=True)]
        return Inputs(
            tokens=self.spread([sequence.tokens for sequence in sequences], shape.tokens),
            positions=self.spread(list(map(np.arange, lengths)), shape.tokens),
            segments=self.spread([sequence.segments for sequence in sequences], shape.tokens),
            sequence=self.spread(list(map(np.full, lengths, self.rank + 1)), shape.tokens),
            scored=self.places([np.array([each.scored_at]) for each in sequences], shape.sequences),
            event_places=self.places(places, shape.events),
            event_ids=self.spread(ids, shape.events),
            event_live=self.spread(live, shape.events, bool),
            event_second=self.spread(second, shape.events, bool),
        )


def best_layout(batches: Sequence[Sequence[Shape]], largest: Shape) -> tuple[Shape, int]:
    """The shape, `largest` or more, and a CPU's microbatch, that run these batches fastest."""
    totals = np.sum([size for batch in batches for size in batch], axis=0)
    options = []
    narrowest = round_up(largest.tokens, 16)
    for width in range(narrowest, max(256, 2 * narrowest) + 1, 16):
        usual = 1.3 * width * totals / totals[0]
        shape = Shape(width, *(round_up(n, 4) for n in np.maximum(largest, usual)[1:]))
        rows = [len(assign(batch, shape)) for batch in batches]
        # In tokens of BERT-base: attention grows with the row, logits cost 0.3 of a token, and
        # each microbatch reads every weight and adds its gradients to the total.
        row_cost = width * (1 + width / 900) + 0.3 * shape.targets + 0.1 * shape.events
        for microbatch_size in range(1, max(1, 2048 // width) + 1):
            microbatches = sum(math.ceil(count / microbatch_size) for count in rows)
            options.append(
                (microbatches * (microbatch_size * row_cost + 80), shape, microbatch_size)
            )
    return min(options)[1:]
