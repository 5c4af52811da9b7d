"""The losses of stages 2 and 3, and their gradients, against unpacked references."""

import dataclasses
import functools
import operator

import jax
import numpy as np
import pytest
import torch
import transformers
from erec_references import (
    NO_TABLE,
    PLAIN,
    TABLE,
    WITH_EVENTS,
    as_torch,
    converted,
    dense,
    gelu,
    norm,
    numpy_encoder,
    random_sequence,
    shaken,
    start_from,
    torch_bert,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from coins_jax.core.parallel.mesh import MeshShape, make_mesh, mesh_of
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.training.packing import assign
from coins_jax.core.training.trainer import Trainer
from erec_jax.inputs import packing
from erec_jax.inputs.corruption import corrupt
from erec_jax.inputs.packing import Shape
from erec_jax.inputs.sequences import Sequencer, Text
from erec_jax.inputs.vocabulary import Vocabulary
from erec_jax.objectives import choice, pretraining
from erec_jax.objectives.training import MODEL, Labelled, score
from erec_jax.settings import FineTuning, Pretraining

RNG = np.random.default_rng(0)
SHARED = {"epochs": 1, "batch_size": 12, "learning_rate": 1e-3, "weight_decay": 0.01}
SHARED |= {"clip_norm": 1, "optimizer": "bertadam", "warmup": 0}
COPA = FineTuning(**SHARED, length=0, loss="margin", margin=0.37, average=0.0, held_out=0.2)
STAGE_TWO = Pretraining(**SHARED, length=24, dae_loss="softmax", margin=0.37, probe_every=10)
ONE_DEVICE = Hardware(mesh_of(jax.devices()[:1]))
VOCABULARY = Vocabulary.learn(["a b c d e f g h i j k l m n o p q r s t u v w x y z"], 9)
SEQUENCER = Sequencer(VOCABULARY, 64, None, "textblob", "first")


def random_text(length, events=7):
    sequence = random_sequence(RNG, length + 1)
    return Text(sequence.tokens[1:], sequence.events[1:].clip(max=events - 1))


PAIRS = [(random_text(a), random_text(b)) for a, b in RNG.integers(2, 14, (40, 2))]
PLAIN_PAIRS = [(random_text(a, 0), random_text(b, 0)) for a, b in RNG.integers(2, 14, (8, 2))]
QUESTIONS = [[random_sequence(RNG, n, 0) for n in sizes] for sizes in ((6, 9), (12, 5, 7), (8, 8))]
ANSWERS = [1, 2, 0]


def value_and_grad(loss, params, rows, table):
    return jax.jit(jax.value_and_grad(lambda p: loss(p, rows, None, table).sum()))(params)


def assert_same_gradients(got, reference):
    tensors = {name: p.grad for name, p in reference.named_parameters()}
    close = functools.partial(np.testing.assert_allclose, atol=2e-5)
    jax.tree.map(close, got["encoder"], converted(tensors)["encoder"])


@pytest.mark.parametrize("kind", ["margin", "cross_entropy"])
def test_the_choice_loss_and_its_gradient_match_pytorch(kind):
    reference = torch_bert(transformers.BertForMultipleChoice)
    architecture, params = start_from(reference, choice.Chooser, PLAIN)
    head = reference.classifier
    params["score"] = {"kernel": head.weight.T.detach().numpy(), "bias": head.bias.detach().numpy()}
    scores = [
        torch.cat([head(reference.bert(**as_torch(each)).pooler_output)[0] for each in question])
        for question in QUESTIONS
    ]
    want = 0
    for found, answer in zip(scores, ANSWERS, strict=True):
        wrong = found[torch.arange(len(found)) != answer]
        hinge = torch.relu(0.37 - found[answer] + wrong).mean()
        want += (hinge if kind == "margin" else -found.log_softmax(0)[answer]) / len(QUESTIONS)
    want.backward()

    training = dataclasses.replace(COPA, loss=kind)
    rows = choice.pack(QUESTIONS, ANSWERS, Shape(32, 4, 4))
    loss = functools.partial(choice.choice_loss, architecture, training)
    value, gradients = value_and_grad(loss, params, rows, NO_TABLE)
    assert float(value) == pytest.approx(want.item(), abs=1e-5)
    assert_same_gradients(gradients, reference)
    got = score(architecture, params, NO_TABLE, QUESTIONS, ONE_DEVICE)
    np.testing.assert_allclose(np.concatenate(got), torch.cat(scores).detach(), atol=1e-5)


def test_masked_word_and_next_sentence_losses_match_pytorch():
    reference = torch_bert()
    batch, candidates = corrupt(PLAIN_PAIRS, range(8), SEQUENCER, 24, np.random.default_rng(0))
    words, follows = [], []
    for each in batch:
        out = reference(**as_torch(each.sequence))
        words.append(
            -out.prediction_logits[0].log_softmax(1)[each.masked_places, each.masked_tokens]
        )
        follows.append(-out.seq_relationship_logits[0].log_softmax(0)[int(each.is_swapped)])
    want = torch.cat(words).mean() + torch.stack(follows).mean()
    want.backward()

    architecture, params = start_from(reference, pretraining.Pretrainer, PLAIN)
    rows = pretraining.pack(batch, candidates, Shape(48, 4, 4, 8), 4)
    loss = functools.partial(pretraining.pretraining_loss, architecture, "softmax")
    value, gradients = value_and_grad(loss, params, rows, NO_TABLE)
    assert float(value) == pytest.approx(want.item(), abs=1e-5)
    assert_same_gradients(gradients, reference)


@pytest.mark.parametrize("kind", ["softmax", "squared"])
def test_the_dae_loss_matches_numpy(kind):
    architecture, params = start_from(torch_bert(), pretraining.Pretrainer, WITH_EVENTS)
    params = shaken(params)
    batch, candidates = corrupt(PAIRS, range(12), SEQUENCER, 24, np.random.default_rng(0))
    losses = []
    for each in batch:
        shown = each.sequence._replace(events=each.shown_events)
        states = numpy_encoder(params["encoder"], shown)
        for place in np.flatnonzero(each.sequence.events >= 0):
            z, true = dense(params["events"]["dense"], states[place]), each.sequence.events[place]
            logits = TABLE[candidates + 1] @ norm(params["events"]["norm"], gelu(z))
            choose = -log_softmax(logits)[candidates.tolist().index(true)]
            losses.append(choose if kind == "softmax" else ((z - TABLE[true + 1]) ** 2).sum())

    rows = pretraining.pack(batch, candidates, Shape(48, 4, 24, 8), 16)
    loss = jax.jit(functools.partial(pretraining.pretraining_loss, architecture, kind))
    without = rows._replace(events=rows.events._replace(weights=0 * rows.events.weights))
    got = loss(params, rows, None, TABLE).sum() - loss(params, without, None, TABLE).sum()
    assert float(got) == pytest.approx(np.mean(losses), rel=1e-4)
    padding = jax.tree.map(np.zeros_like, rows)
    assert not loss(params, padding, None, TABLE).any()


def test_corruption_has_the_papers_rates():
    rng, chosen = np.random.default_rng(0), np.arange(4000) % len(PAIRS)
    batch, candidates = corrupt(PAIRS, chosen, SEQUENCER, 40, rng)

    def joined(field):
        return np.concatenate(list(map(field, batch)))

    assert np.mean([each.is_swapped for each in batch]) == pytest.approx(0.5, abs=0.03)
    for index, each in zip(chosen, batch, strict=True):
        whole = SEQUENCER.join(*PAIRS[index])
        assert each.is_swapped or (each.sequence.events == whole.events).all()
    true, shown = (
        joined(lambda e: e.masked_tokens),
        joined(lambda e: e.sequence.tokens[e.masked_places]),
    )
    assert len(true) / sum(len(e.sequence.tokens) - 3 for e in batch) == pytest.approx(
        0.15, abs=0.01
    )
    assert not np.isin(true, [VOCABULARY.cls, VOCABULARY.sep]).any()
    assert [np.mean(shown == VOCABULARY.mask), np.mean(shown == true)] == pytest.approx(
        [0.8, 0.1], abs=0.015
    )
    true, shown = joined(lambda e: e.sequence.events), joined(lambda e: e.shown_events)
    assert (shown[true < 0] < 0).all()
    assert candidates.tolist() == sorted(set(true[true >= 0]))
    kept, removed = np.mean((shown == true)[true >= 0]), np.mean(shown[true >= 0] < 0)
    assert [kept, removed] == pytest.approx([0.8, 0.1], abs=0.015)


def test_stage_two_gives_the_same_losses_on_any_mesh_and_under_accumulation():
    config = dataclasses.replace(WITH_EVENTS, layers=2, dropout=0.1)
    dev = Labelled(QUESTIONS, ANSWERS)
    training = dataclasses.replace(STAGE_TWO, batch_size=20)
    task = pretraining.pretraining_task(config, TABLE, training, SEQUENCER, PAIRS, dev, seed=0)
    architecture = pretraining.Architecture(pretraining.Pretrainer, config)
    params = {MODEL: architecture.start_from({}, 0)}
    assert len(task.batch(0)[MODEL].candidates) > 1

    def losses(hardware):
        trainer = Trainer(task, {MODEL: architecture.shapes}, hardware)
        state, first = trainer.advance(trainer.start(params), 0)
        return [float(loss[MODEL]) for loss in (first, trainer.advance(state, 1)[1])]

    want = losses(dataclasses.replace(ONE_DEVICE, rows_per_device=1))
    assert losses(Hardware(make_mesh(MeshShape(2, 2)))) == pytest.approx(want, abs=1e-4)


sizes = st.builds(
    Shape, st.integers(1, 600), st.integers(1, 5), st.integers(1, 50), st.integers(0, 9)
)


@given(st.lists(sizes, min_size=1, max_size=8))
def test_every_example_fits_the_chosen_layout(batch):
    shape, microbatch_size = packing.best_layout([batch], Shape(*np.max(batch, axis=0).tolist()))
    assert microbatch_size >= 1
    rows = assign(batch, shape)
    assert sorted(functools.reduce(operator.iadd, rows, [])) == list(range(len(batch)))
    assert all((np.sum([batch[index] for index in row], axis=0) <= shape).all() for row in rows)
