"""Completed stories in each layout, and what a run says without the judge."""

import json
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import read

import coins_jax
from coins_jax.core.errors import UserError
from coins_jax.data.records import Story
from coins_jax.evaluation.completions import (
    Completed,
    copying_neighbours,
    gaps,
    gold_of,
    read_completed,
)

SENTENCES = ("Ann baked a cake.", "It smelled good, too.", "Bo came.", "He ate it.", "Ann laughed.")
MARKED = "{} {} [[{} {}]] {}".format(*SENTENCES)
STEPS = [{"position": 3}, {"position": 4}]
COLUMNS = {f"Sentence {at}": text for at, text in enumerate(SENTENCES, start=1)}


@pytest.mark.parametrize(
    "content",
    [
        MARKED,
        "\ufeff{} {} [[{}]][[ {} ]] {}\r\n\r\n".format(*SENTENCES),
        json.dumps({"story": SENTENCES, "steps": STEPS}),
        json.dumps([{"Story": SENTENCES, "Missing": [3, 4]}], indent=1),
        json.dumps({"text": MARKED}),
        pd.DataFrame([{"story": MARKED}]).to_csv(),
        pd.DataFrame([COLUMNS | {"missing": "3, 4"}]).to_csv(sep=";", index=False),
        pd.DataFrame([{"story": SENTENCES, "steps": STEPS}]).to_json(orient="records", lines=True),
    ],
    ids=range(8),
)
def test_layouts_give_the_same_story(tmp_path, content):
    (tmp_path / "in").write_text(content)
    ((story, _),) = read_completed(str(tmp_path / "in"))
    assert (story.sentences, story.missing) == (SENTENCES, (2, 3))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" ".join(SENTENCES), ":1: cannot tell which sentences were written"),
        (json.dumps({"story": SENTENCES}), ":1: cannot tell which sentences were written"),
        (MARKED.replace("]]", ""), ":1: .* do not pair up"),
        ("[[It rained. We hid.]]", ":1: no sentence is given"),
        (json.dumps({"story": SENTENCES, "steps": [{"position": 6}]}), ":1: a step's"),
        ("\n", "holds no stories"),
    ],
    ids=range(6),
)
def test_what_is_unclear_is_refused(tmp_path, content, message):
    (tmp_path / "in").write_text(content)
    with pytest.raises(UserError, match=message):
        read_completed(str(tmp_path / "in"))


@given(st.sets(st.integers(0, 4), min_size=1, max_size=4))
def test_gaps_gold_and_copies_of_any_shape(missing):
    story = Story("", SENTENCES, tuple(sorted(missing)))
    assert [slot for gap in gaps(story) for slot in gap] == sorted(missing)
    assert not [gap for gap in gaps(story) if gap.stop in missing]
    copied = copying_neighbours(story)
    assert copied.without_gold() == story.without_gold()
    assert set(copied.gold) <= set(story.without_gold().sentences)
    others = [Story("", SENTENCES[:3]), Story("", SENTENCES)]
    assert gold_of([Completed(copied)], others) == [" ".join(story.gold)]


def test_the_usual_gap_copies_the_second_and_the_last_sentence():
    assert copying_neighbours(Story("", SENTENCES, (2, 3))).gold == SENTENCES[1::3]


def test_a_steered_step_says_so(tiny_run, tmp_path):
    model = coins_jax.load(tiny_run("coins").workdir)
    found = model.complete(
        "Ann baked. It smelled good. [MASK] All ate.", cause={4: "A >Enables> B"}
    )
    (tmp_path / "out").write_text(json.dumps(found))
    ((_, rules),) = read_completed(str(tmp_path / "out"))
    assert [each[:3] for each in rules if each.is_given] == [(3, "cause", ("A >Enables> B",))]


def test_without_the_extra_there_are_references_and_one_line(command, tiny_run, monkeypatch):
    workdir = tiny_run("coins").workdir
    monkeypatch.delenv("COINS_JAX_JUDGE")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    results, page = read(workdir / "results.json"), command("coins", "report", f"--model={workdir}")
    assert (results["gold"]["bleu1"], results["copy"]["repeats"], results["judged"]) == (100, 1, 0)
    assert "Copying the neighbours" in page and ".[judge]" in page
    assert ".[judge]" in command("coins", "judge", f"--input={workdir}", status=1)
