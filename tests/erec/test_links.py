"""Events must count: on a task that only the graph can solve, and in what explains a choice."""

import dataclasses
import json

import invented_verbs
import numpy as np
import pytest
from erec_references import WITH_EVENTS
from flax import nnx
from runs import read

import erec_jax
import erec_jax.cli
from coins_jax.core.nn.layers import Dropout
from erec_jax.graph.vectors import unit_rows
from erec_jax.models.bert import EventStream, Fusion
from erec_jax.pipeline.explanations import leanings


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verbs")
    return folder, invented_verbs.write_task(folder, {"train": 600, "dev": 20, "test": 300}, 0)


def train(task, name, algorithm="deepwalk", **changes):
    folder, paths = task
    config = erec_jax.get_config("tiny")
    config.data.update(paths)
    config.update(changes)
    config.embedding.update(algorithm=algorithm, epochs=5)
    return erec_jax.train(config, folder / name)["test"]["accuracy"]


@pytest.fixture(scope="module")
def trained(task):
    return train(task, "trained"), task[0] / "trained"


def test_trained_vectors_solve_it_and_random_ones_do_not(task, trained):
    assert trained[0] >= 85
    assert train(task, "random", "random") < 60


def test_a_new_stream_shows_the_cosine_to_a_linear_reader():
    """So the paper's model, which has no links, has a gradient towards it."""
    rng, width = np.random.default_rng(0), 128
    config = dataclasses.replace(WITH_EVENTS, layers=12, event_width=width)
    fusions = [Fusion(config, layer, nnx.Rngs(layer)) for layer in range(5, 11)]
    first, other = unit_rows(rng.normal(size=(2 * 400, width))).reshape(2, 400, width)
    # Each premise comes twice: with a near event, and with a far one.
    first = first[::2].repeat(2, 0)
    second = unit_rows(first + np.tile([0.3, 2], 200)[:, None] * other)
    stream = EventStream(
        states=np.stack([0 * first, first, second], 1),
        placing=np.tile(np.eye(3, dtype="f"), (400, 1, 1)),
        mask=np.ones((400, 3, 3), bool),
        links=np.zeros((400, 3, 3), "f"),
    )
    for fusion in fusions:
        _, stream = fusion(rng.normal(size=(400, 3, config.inner_width)), stream, Dropout())
    states = np.asarray(stream.states[:, 1:].sum(1))
    leads = states[::2] - states[1::2]
    assert np.mean(leads[100:] @ leads[:100].mean(0) > 0) > 0.85


def test_a_model_keeps_its_links(task, trained):
    assert read(trained[1] / "config.json")["architecture"]["links"]
    with pytest.raises(erec_jax.UserError, match="links was True, now False"):
        train(task, "trained", links=False)
    with pytest.raises(erec_jax.UserError, match="has links=True"):
        train(task, "later", links=False, init_from=str(trained[1]))


def test_explanations_name_the_verbs_and_a_choice_needs_them(task, trained):
    model = erec_jax.load(trained[1])
    questions = [
        q | {"premise": f"Then {q['premise'][:-1]} at home."}
        for q in read(task[0] / "test.jsonl")[:40]
    ]
    found = model.predict(questions, explain=True)
    ranked = [[word for word, _ in leanings(each)] for each in found]
    assert np.mean([words[0].endswith("ed") for words in ranked]) > 0.85

    def changes(chosen):
        def without(text, words):
            return " ".join(word for word in text[:-1].split() if word not in words) + "."

        # "They" stays, so that no part is left empty.
        edited = [
            q
            | {"premise": without(q["premise"], words)}
            | {"choices": [without(choice, words) for choice in q["choices"]]}
            for q, each in zip(questions, ranked, strict=True)
            for words in [[word for word in each if word != "They"][chosen]]
        ]
        leads = [[np.diff(p["scores"]) for p in each] for each in (found, model.predict(edited))]
        return abs(np.subtract(*leads)).mean()

    assert changes(slice(0, 2)) > 3 * changes(slice(2, 4))


def test_check_tells_what_the_vectors_are_worth(task, trained, capsys):
    source, test = trained[1] / "embeddings/vectors.npz", task[1]["test"]
    assert erec_jax.cli.main(["check", f"--input={source}", f"--test={test}"]) == 0
    worth = json.loads(capsys.readouterr().out)["test"]
    assert worth["verbs"] == 900 and worth["verbs_in_graph"] > 95 and worth["accuracy_alone"] > 95
