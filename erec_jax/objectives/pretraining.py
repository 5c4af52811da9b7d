"""Stage 2 (§4.2): next-sentence prediction, masked words and the denoising of events (DAE)."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, Key, PyTree

from coins_jax.core.nn.layers import MASKED, Dropout, einsum
from coins_jax.core.nn.work import Work
from coins_jax.core.training import trainer
from coins_jax.core.training.batching import round_up
from coins_jax.core.training.trainer import LAST_STEP_ONLY
from erec_jax.inputs import packing
from erec_jax.inputs.corruption import Corrupted, corrupt, masked_count
from erec_jax.inputs.packing import Inputs, Packed, Shape
from erec_jax.inputs.sequences import NO_EVENT, Sequencer, Text
from erec_jax.inputs.vocabulary import Ids
from erec_jax.models.bert import BertConfig, Table
from erec_jax.models.heads import Architecture, Pretrainer
from erec_jax.objectives.training import Labelled, choice_error, make_task
from erec_jax.settings import DaeLoss, Pretraining


class Targets(NamedTuple):
    """The weights of a batch sum to 1, or to 0 if it has no such target."""

    labels: Int[Array | np.ndarray, "rows targets"]
    weights: Float[Array | np.ndarray, "rows targets"]

    def cross_entropy(self, logits: Float[Array, "rows targets classes"]) -> Float[Array, " rows"]:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, self.labels)
        return (losses * self.weights).sum(1)


class Rows(NamedTuple):
    inputs: Inputs
    next_sentence: Targets
    masked_places: Int[Array | np.ndarray, "rows targets"]
    masked_words: Targets
    # For each event slot: its true event, as a place among the candidates.
    events: Targets
    # Rows of the event table. Every row has the whole batch's, however the batch is split up.
    candidates: Int[Array | np.ndarray, "rows candidates"]

    @property
    def work(self) -> Work:
        tokens, targets = self.inputs.sequence, self.masked_words.weights
        return Work(int(np.count_nonzero(tokens)), int(np.count_nonzero(targets)))


def pack(batch: Sequence[Corrupted], candidates: Ids, shape: Shape, most_candidates: int) -> Rows:
    counts = [len(each.masked_places) for each in batch]
    packed = Packed([[each.sequence] for each in batch], shape, counts)

    def targets(labels: Sequence[Ids], width: int) -> Targets:
        """Negative labels are no targets."""
        total = max(1, sum((each >= 0).sum() for each in labels))
        weights = packed.spread([(each >= 0) / total for each in labels], width, np.float32)
        return Targets(packed.spread(labels, width).clip(0), weights)

    true_events = [each.sequence.events[packing.slots(each.sequence)] for each in batch]
    ranks = [np.where(e == NO_EVENT, -1, candidates.searchsorted(e)) for e in true_events]
    padded = np.pad(candidates + 1, (0, most_candidates - len(candidates)))
    return Rows(
        inputs=packed.inputs([each.shown_events for each in batch]),
        next_sentence=targets(
            [np.array([each.is_swapped], int) for each in batch], shape.sequences
        ),
        masked_places=packed.places([each.masked_places for each in batch], shape.targets),
        masked_words=targets([each.masked_tokens for each in batch], shape.targets),
        events=targets(ranks, shape.events),
        candidates=np.tile(padded, (len(packed.rows), 1)),
    )


def pretraining_loss(
    architecture: Architecture,
    dae_loss: DaeLoss,
    params: PyTree,
    rows: Rows,
    keys: Key[Array, " rows"] | None,
    table: Table,
) -> Float[Array, " rows"]:
    model, inputs = architecture.bind(params), rows.inputs
    places = [inputs.scored, rows.masked_places, *([inputs.event_places] if model.events else [])]
    dropout = Dropout(architecture.config.dropout, keys)
    states = model.encoder(inputs, table, jnp.concatenate(places, axis=1), dropout)
    edges = np.cumsum([inputs.scored.shape[1], rows.masked_places.shape[1]])
    at_scored, at_masks, at_events = jnp.split(states, edges, axis=1)

    loss = rows.next_sentence.cross_entropy(model.next_sentence(model.encoder.pool(at_scored)))
    loss += rows.masked_words.cross_entropy(model.word_logits(at_masks))
    if not model.events:
        return loss
    if dae_loss == "squared":
        truth = table[jnp.take_along_axis(rows.candidates, rows.events.labels, axis=1)]
        errors = ((model.events.dense(at_events) - truth) ** 2).sum(2)
        return loss + (errors * rows.events.weights).sum(1)
    logits = einsum("rse,rce->rsc", "float32", model.events(at_events), table[rows.candidates])
    return loss + rows.events.cross_entropy(jnp.where(rows.candidates[:, None] > 0, logits, MASKED))


def pretraining_task(
    config: BertConfig,
    table: Table,
    training: Pretraining,
    sequencer: Sequencer,
    pairs: Sequence[tuple[Text, Text]],
    dev: Labelled,
    seed: int,
) -> trainer.Task:
    architecture, length = Architecture(Pretrainer, config), training.length

    # Any first side can meet any second side.
    sides, markers = list(zip(*pairs, strict=True)), sequencer.vocabulary.markers
    tokens = min(length, markers + sum(max(len(text.tokens) for text in side) for side in sides))
    events = [np.sort([(text.events[:length] >= 0).sum() for text in side]) for side in sides]
    most_events = min(tokens - markers, events[0][-1] + events[1][-1])
    in_a_batch = events[0][-training.batch_size :].sum() + training.batch_size * events[1][-1]
    most_candidates = round_up(max(1, min(len(table), in_a_batch)), 64)

    def sizes(chosen: np.ndarray) -> list[Shape]:
        batch, _ = corrupt(pairs, chosen, sequencer, length, np.random.default_rng(chosen))
        return [packing.size([each.sequence], len(each.masked_places)) for each in batch]

    def rows(chosen: np.ndarray, shape: Shape, step: int) -> Rows:
        # The third number keeps this stream apart from the one that orders the epochs.
        rng = np.random.default_rng([seed, step, 1])
        return pack(*corrupt(pairs, chosen, sequencer, length, rng), shape, most_candidates)

    return make_task(
        architecture,
        table,
        training,
        functools.partial(choice_error, architecture, table, dev),
        loss=functools.partial(pretraining_loss, architecture, training.dae_loss),
        count=len(pairs),
        sizes=sizes,
        largest=Shape(tokens, 1, int(most_events) + 1, masked_count(tokens - markers)),
        rows=rows,
        seed=seed,
        dev_every=training.probe_every or LAST_STEP_ONLY,
    )
