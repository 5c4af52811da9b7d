"""The Python interface to EREC, and the commands that do the same."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

import erec_jax
from coins_jax.core.workflow.selfcheck import large_random_params
from erec_jax import UserError
from erec_jax.cli import main
from erec_jax.graph.vectors import read_vectors

QUESTION = {
    "premise": "Ann dropped the cup and zorbled.",
    "choices": ["She slipped.", "It was blue.", "She cried."],
    "asks_for": "cause",
}


@pytest.fixture(scope="module")
def workdir(tiny_run):
    return tiny_run("erec").workdir


def test_the_call_and_the_command_agree_on_three_alternatives(workdir, tmp_path, capsys):
    model = erec_jax.load(workdir)
    found = model.predict(QUESTION, explain=True)
    assert len(found["scores"]) == 3 and found["choice"] == np.argmax(found["scores"]) + 1
    assert [each["id"] for each in model.predict([QUESTION] * 2)] == ["item:1", "item:2"]
    (source := tmp_path / "q.txt").write_text(
        "\t".join([QUESTION["premise"], *QUESTION["choices"], "Cause"])
    )
    assert main(["predict", f"--model={workdir}", f"--input={source}", "--explain"]) == 0
    assert json.loads(capsys.readouterr().out) == found | {"id": "q.txt:1"}
    with pytest.raises(UserError, match="item:1: no direction"):
        model.predict({"premise": "A b.", "choices": ["C d.", "E f."]})


def test_an_events_effect_is_what_a_graph_without_it_changes(workdir):
    model, other = erec_jax.load(workdir), erec_jax.load(workdir)
    params = jax.tree.map(np.asarray, large_random_params(model.predictor.params))
    model.predictor = predictor = dataclasses.replace(model.predictor, params=params)
    vectors = predictor.encoding.sequencer.vectors
    found = model.predict(QUESTION, explain=True)
    assert {(e["part"], e["in_graph"]) for e in found["events"]} >= {
        ("premise", True),
        ("choice1", True),
    }
    for event in found["events"]:
        names = [name + "?" * (name == event["lemma"]) for name in vectors.names]
        without = dataclasses.replace(vectors, names=names)
        encoding = predictor.encoding._replace(sequencer=predictor.setup.sequencer(without))
        other.predictor = dataclasses.replace(predictor, encoding=encoding)
        change = np.subtract(found["scores"], other.predict(QUESTION)["scores"])
        np.testing.assert_allclose(event["effects"], change, atol=1e-4)
        assert (abs(change).max() > 1e-3) == event["in_graph"]


def test_neighbours_are_scikit_learns(workdir, capsys):
    vectors = read_vectors(file := workdir / "embeddings/vectors.npz")
    search = NearestNeighbors(n_neighbors=4, metric="cosine").fit(vectors.vectors)
    (distances,), (rows,) = search.kneighbors(vectors.vectors[[vectors.row("drop")]])
    found = erec_jax.load(workdir).neighbours("Dropped", 3)
    assert [each["event"] for each in found] == [vectors.names[row] for row in rows[1:]]
    assert [each["cosine"] for each in found] == pytest.approx(1 - distances[1:], abs=1e-5)
    assert main(["neighbours", f"--model={file}", "--count=3", "drop"]) == 0
    assert json.loads(capsys.readouterr().out) == {"drop": found}
    assert main(["neighbours", f"--model={workdir}", "zorble"]) == 1


def test_a_words_effect_is_what_the_question_without_it_changes(workdir):
    model = erec_jax.load(workdir)
    params = jax.tree.map(np.asarray, large_random_params(model.predictor.params))
    model.predictor = dataclasses.replace(model.predictor, params=params)
    parts = {"premise": "Ann's old cup dropped.", "choice1": "Bo slipped.", "choice2": "Rain"}
    found = model.predict(parts | {"asks_for": "cause"}, explain=True)
    words = {word["word"]: word for word in found["words"]}
    assert [*words] == ["Ann's", "old", "cup", "dropped", "Bo", "slipped", "Rain"]
    for word, shorter in [
        ("Ann's", "old cup dropped."),
        ("old", "Ann's cup dropped."),
        ("dropped", "Ann's old cup."),
        ("Bo", "slipped."),
    ]:
        other = model.predict(parts | {words[word]["part"]: shorter, "asks_for": "cause"})
        change = np.subtract(found["scores"], other["scores"])
        np.testing.assert_allclose(words[word]["effects"], change, atol=1e-4)
        assert abs(change).max() > 1e-3
