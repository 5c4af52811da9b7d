import csv
from pathlib import Path

import pytest

import coins_jax
from coins_jax.core.errors import UserError
from coins_jax.data.glucose import read_annotations
from coins_jax.data.records import Annotation, Story
from coins_jax.inputs.sequences import Sequencer
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.layouts import Limits

FIVE = ("Ann baked.", "It rose.", "Bo came.", "It rose.", "All ate.")
ROW = {
    "story_id": "x",
    "selected_sentence_index": 2,
    "story": " ".join(FIVE),
    "selected_sentence": "Bo came.",
}


def write(path, *rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def rule(name):
    return f"{name} >Causes> b"


def test_each_row_of_the_full_layout_is_an_annotation(tmp_path):
    names = [f"{n}_{form}NL" for n in range(10, 0, -1) for form in ("general", "specific")]
    empty = ROW | {"worker_id": 1} | dict.fromkeys(names, "escaped")
    filled = empty | {f"{n}_generalNL": f" a{n}  >Causes> b " for n in (1, 5, 6, 10)}
    path = write(tmp_path / "g.csv", filled, empty | {"2_specificNL": rule("s")}, filled)
    story = Story("x", FIVE)
    general = Annotation(story, 2, (rule("a6"), rule("a10")), (rule("a1"), rule("a5")))
    assert read_annotations(path, "general") == [general, general]
    assert read_annotations(path, "specific") == [Annotation(story, 2, (), (rule("s"),))]


def test_files_of_one_dimension_are_merged_by_annotator(tmp_path, caplog):
    for n, workers in {10: "p", 6: "qp", 1: "q"}.items():
        rows = (ROW | {"assignment_id": w, f"{n}_generalNL": rule(f"{w}{n}")} for w in workers)
        write(tmp_path / f"dim_{n}.csv", *rows)
    withheld = write(tmp_path / "withheld.csv", ROW | {"1_generalNL": "answered"})
    assert [(a.cause, a.effect) for a in read_annotations(str(tmp_path), "general")] == [
        ((rule("q1"),), (rule("q6"),)),
        ((), (rule("p6"), rule("p10"))),
    ]
    assert "withheld.csv: passed over" in caplog.text
    with pytest.raises(UserError, match="holds no rules"):
        read_annotations(withheld, "general")


def test_malformed_cells_of_the_answer_key_shift_no_rule_to_another_worker(tmp_path, caplog):
    cells = {
        "story": FIVE,
        "worker_ids": "123",
        "1_generalNL": [rule(rule("p")), rule("q"), rule("r")],
        "2_generalNL": [rule("p"), rule("r")],
        "6_generalNL": [rule("p"), "", rule("q"), rule("r")],
        "7_generalNL": ["", "no connective", rule("r7")],
    }
    row = {name: "****".join(parts) for name, parts in cells.items()}
    path = write(tmp_path / "g.csv", row | {"unique_id": "x__3", "selected_sentence": "It rose."})
    annotations = read_annotations(path, "general")
    assert {(a.story, a.slot) for a in annotations} == {(Story("x", FIVE), 3)}
    assert {(a.cause, a.effect) for a in annotations} == {
        ((), (rule("p"),)),
        ((rule("q"),), (rule("q"),)),
        ((rule("r"),), (rule("r"), rule("r7"))),
    }
    (message,) = caplog.messages
    assert "skipped 3 rule(s)" in message


def test_the_selected_sentence_settles_a_doubtful_split(tmp_path):
    sentences = ("Ann baked.", "It rose", "bo came", "Cy left.", "All ate.")
    row = ROW | {"story": " ".join(sentences), "selected_sentence": "bo came"}
    path = write(tmp_path / "g.csv", row | {"1_generalNL": rule("a")})
    (annotation,) = read_annotations(path, "general")
    assert (annotation.story.sentences, annotation.slot) == (sentences, 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"sentence1": "A b.", "sentence2": "C d."}, "no header"),
        (ROW | {"1_specificNL": rule("a")}, ":2: no general rules; set --config.rules=specific"),
        (ROW | {"1_generalNL": "a causes b"}, ":2: holds no rules"),
        (ROW | {"1_generalNL": rule("a"), "selected_sentence": "Cy."}, ":2: .*not in the story"),
    ],
)
def test_unusable_files_are_refused(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read_annotations(write(tmp_path / "g.csv", row), "general")


@pytest.mark.parametrize("form", ["general", "specific"])
def test_the_bundled_rules_read_without_a_warning(form, caplog):
    assert read_annotations(str(Path(coins_jax.__file__).parent / "sample/rules.csv"), form)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("name", "form", "counts"),
    [
        ("gpt2_dev", "general", (1_193, 5_068)),
        ("test_set_answer_key.csv", "specific", (1_497, 3_006)),
        ("test_set_answer_key.csv", "general", (1_497, 3_005)),
        ("specific_train/rules.csv", "specific", (13_081, 26_112)),
        ("training_data_sample.csv", "general", (4, 17)),
    ],
)
def test_published_counts(real_data, name, form, counts):
    annotations = read_annotations(str(real_data / "glucose" / name), form)
    assert (len(annotations), sum(len(a.cause + a.effect) for a in annotations)) == counts


def test_published_slots_hold_the_selected_sentences(real_data):
    folder = real_data / "glucose/gpt2_dev"
    expected = {
        (row["story_id"], int(row["selected_sentence_index"]), *row["selected_sentence"].split())
        for file in folder.iterdir()
        for row in csv.DictReader(file.read_text().splitlines())
    }
    annotations = read_annotations(str(folder), "specific")
    assert {
        (a.story.id, a.slot, *a.story.sentences[a.slot].split()) for a in annotations
    } == expected
    assert {len(a.story.sentences) for a in annotations} == {5}


def test_an_unknown_rule_set_is_not_taught_as_empty(tmp_path):
    rows = ROW | {"1_specificNL": rule("a"), "6_specificNL": "escaped"}
    (annotation,) = read_annotations(write(tmp_path / "g.csv", rows), "specific")
    sequencer = Sequencer(words := Vocabulary.learn(FIVE, 300), Limits(8, 32, 1, 0, 0))
    (pair,) = sequencer.annotator_pairs(annotation)
    assert (pair.prompt[-1], words.decode(pair.target)) == (words.marks.cause, rule("a"))
