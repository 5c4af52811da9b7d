"""`check`, and through it the forms in which users bring each kind of file."""

import csv
import io
import json
import os
import sys

import pytest

import coins_jax.cli
import erec_jax.cli
from coins_jax.core.io import reading
from coins_jax.data.splits import SAMPLE

STORY = [
    "Mr. Smith paid 3.50 at Zoë\u2019s café.",
    "\u201cThanks, come again,\u201d she said.",
    "He left.",
]
RULES = ["Someone_A pays >Causes> Someone_B feels glad", "A, B >Enables> C"]
QUESTION = {
    "premise": STORY[0],
    "choice1": STORY[1],
    "choice2": STORY[2],
    "asks_for": "effect",
    "answer": 2,
}
# The command, a row, and what is read from it.
KINDS = {
    "stories": (coins_jax, {f"sentence{n + 1}": s for n, s in enumerate(STORY)}, {"story": STORY}),
    "rules": (
        coins_jax,
        {"story": " ".join(STORY), "sentence": STORY[1], "effect": "\n".join(RULES), "cause": ""},
        {"story": STORY, "sentence": 2, "effect": RULES, "cause": []},
    ),
    "questions": (erec_jax, QUESTION, QUESTION),
    "pairs": (erec_jax, pair := {"cause": STORY[0], "effect": STORY[2]}, pair),
    "graph": (erec_jax, edge := {"cause": "sauté", "effect": "burn", "count": 3.5}, edge),
}


@pytest.fixture
def check(tmp_path, capsys):
    def run(system, text, *flags, status=0):
        (file := tmp_path / "input").write_bytes(text.encode())
        assert system.cli.main(["check", f"--input={file}", *flags]) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


def as_saved(row, delimiter):
    """With a BOM, CRLF, a title, empty rows, an extra column and the header turned round."""
    names = [*reversed(row), "Note"]
    text, empty = io.StringIO(), [""] * len(names)
    cells = [row.get(name, "ok") for name in names]
    rows = [
        ["My data", *empty[1:]],
        empty,
        [name.upper() for name in names],
        *[cells] * 3,
        empty,
        cells,
    ]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return "\ufeff" + text.getvalue()


@pytest.mark.parametrize("form", [",", ";", "\t", "json"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_in_each_form(check, kind, form):
    system, row, first = KINDS[kind]
    text = (json.dumps(row) + "\r\n\r\n") * 4 if form == "json" else as_saved(row, form)
    found = check(system, text)
    assert found["kind"] == kind and first.items() <= found["first"].items()
    assert found[{"rules": "annotations", "graph": "edges"}.get(kind, kind)] == 4
    assert ("JSON" if form == "json" else repr(form)) in next(iter(found["read_as"].values()))


@pytest.mark.parametrize(
    "text",
    [
        " ".join(STORY) + "\n",
        " ".join(STORY) + "\n\n",
        "\r\n".join(STORY) + "\r\n\r\n",
        " ".join(STORY).replace(" at ", "\nat ").replace(" she ", "\nshe ") + "\n\n\n",
    ],
)
def test_stories_as_plain_text(check, text):
    found = check(coins_jax, text * 3)
    assert (found["stories"], found["distinct_stories"], found["first"]["story"]) == (3, 1, STORY)


def test_overlap_with_the_test_set_from_standard_input(check, monkeypatch, capsys, tmp_path):
    test = (SAMPLE / "test.csv").read_bytes()
    mixed = (SAMPLE / "train.csv").read_bytes() + test.splitlines()[1].upper()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(mixed)))
    assert coins_jax.cli.main(["check", "--input=-", f"--test={SAMPLE / 'test.csv'}"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["also_in_test"] == 1 and list(found["read_as"]) == ["-"]

    (tmp_path / "test").write_text(json.dumps(QUESTION))
    pairs = f"cause,effect\n{STORY[0]},{STORY[2]}\nIt rained hard.,We all hid.\n"
    assert check(erec_jax, pairs, f"--test={tmp_path / 'test'}")["also_in_test"] == 1


def test_limits_are_refused_in_one_line(check, monkeypatch):
    assert ":2: a line of over 1,000,000" in check(coins_jax, "A b. C d.\n" + "x" * 10**7, status=1)
    cell = "sentence1,sentence2\nA b.," + "x" * 200_000
    assert ":2: a cell of over 131,072" in check(coins_jax, cell, status=1)
    monkeypatch.setattr(reading, "MOST_BYTES", 5)
    assert "is held in memory" in check(coins_jax, "A b. C d.\n", status=1)


def test_a_line_without_a_full_stop_is_still_a_sentence(check):
    found = check(coins_jax, "It rained\nwe hid.\n[MASK:1]\nWe left.\n\nBo ran.\nHe fell.\n")
    assert found["first"]["story"] == ["It rained", "we hid.", "", "We left."]


def test_a_named_pipe_is_read_whole(capsys):
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write("It rained. We hid.\n" * 900)
    assert coins_jax.cli.main(["check", f"--input=/dev/fd/{reading}"]) == 0
    os.close(reading)
    assert json.loads(capsys.readouterr().out)["stories"] == 900


def test_a_graph_alone_answers_by_mutual_information(check, tmp_path):
    # "Go" follows everything, so its larger count says less.
    graph = "cause,effect,count\ndrop,shatter,3\ndrop,go,5\nsing,go,90\nsing,smile,9\n"
    rows = [
        "She dropped it.,It went.,It shattered.,effect,2",
        "It shattered.,He sang.,He dropped it.,cause,2",
        "He sang.,It shattered.,She smiled.,effect,1",
        "He sang.,She smiled.,She frowned.,effect,1",
    ]
    (test := tmp_path / "test").write_text(
        "premise,choice1,choice2,asks_for,answer\n" + "\n".join(rows)
    )
    worth = check(erec_jax, graph, f"--test={test}")["test"]
    assert worth["accuracy_alone"] == 100 * (1 + 1 + 0 + 0.5) / 4 and worth["decided"] == 75
    assert worth["verbs_in_graph"] == pytest.approx(100 * 11 / 12)
