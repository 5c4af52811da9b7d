"""Rating sheets, filled in by a rule instead of by people."""

import csv
import io
import json

import pytest

from coins_jax.cli import main


def predictions(path, word):
    with path.open("w") as file:
        for n in range(40):
            written = [f"={word} {n}, café.", f"Then {word}."]
            steps = [
                {"effect": [f"{word} effect {at}"], "cause": ["a cause"], "position": at}
                for at in (3, 4)
            ]
            story = [f"Story {n}.", "Second.", *written, "Last."]
            print(json.dumps({"id": n, "story": story, "steps": steps}), file=file)
    return path


@pytest.fixture
def write(tmp_path):
    def run(kind, name="study", *flags):
        systems = [f"sys{word}={predictions(tmp_path / word, word)}" for word in ("good", "poor")]
        options = [f"--kind={kind}", f"--output={tmp_path / name}", "--stories=20", *flags]
        assert main(["study", "write", *options, "--predictions", *systems]) == 0
        return tmp_path / name

    return run


def rows_of(sheet):
    return list(csv.reader(io.StringIO(sheet.read_text("utf-8-sig"))))


def fill(study, answer):
    """Each rater's spreadsheet saves in a way of its own."""
    for sheet in study.glob("sheets/*.csv"):
        rater, (head, *rows) = int(sheet.name[5]), rows_of(sheet)
        rows = [[*row[:-1], answer(rater, row)] for row in rows]
        if rater == 2:
            head, rows = [name.upper() for name in head], [[""] * len(head), *sorted(rows)]
        with sheet.open("w", encoding="utf-8-sig" if rater == 1 else "utf-8", newline="") as file:
            csv.writer(file, delimiter=",;\t"[rater - 1]).writerows(
                [["Ratings"]] * (rater == 3) + [head, *rows]
            )


def result(study, capsys):
    capsys.readouterr()
    status = main(["study", "read", f"--study={study}"])
    out, err = capsys.readouterr()
    return err if status else json.loads(out)


def test_sheets_are_blind_shuffled_repeatable_and_hold_no_formula(write):
    study = write("pairwise")
    first, second = (rows_of(study / f"sheets/rater{n}_grammaticality.csv")[1:] for n in (1, 2))
    assert first != second
    assert sorted(first) == sorted(second)
    assert 4 < sum("good" in row[1] for row in first) < 16
    assert all(row[1].startswith("'=") and "Story" not in row[1] for row in first)
    assert not any("sysgood" in path.read_text() for path in study.glob("sheets/*"))
    again, other = write("pairwise", "again"), write("pairwise", "other", "--seed=1")
    keys = [(each / "key.json").read_text() for each in (study, again, other)]
    assert keys[0] == keys[1] != keys[2]


def test_majorities_count_for_the_system_whichever_side_it_was_on(write, capsys):
    def answer(rater, row):
        good, poor = ("a", " B ") if "good" in row[1] else ("b", "A")
        # Grammar splits three ways; on coherence one rater dissents.
        return [good, good if "Story" in row[1] else "Tie", poor][rater - 1]

    fill(study := write("pairwise"), answer)
    found = result(study, capsys)
    want = {"items": 20, "win": 100, "loss": 0, "tie": 0, "kappa": pytest.approx(-0.5)}
    assert found["coherence"] == {"sysgood against syspoor": want}
    assert found["grammaticality"] == {"sysgood against syspoor": want | {"win": 0, "tie": 100}}


def test_relevance_and_contradiction(write, capsys):
    fill(study := write("relevance"), lambda _, row: "Y" if row[4] == "good effect 3" else "no")
    found = result(study, capsys)["relevance"]
    assert found["sysgood, effect"] == {
        "items": 40,
        "yes": 50,
        "no": 50,
        "undecided": 0,
        "kappa": 1,
    }
    assert found["syspoor, cause"]["kappa"] is None
    subjects = {(row[2], row[4]) for row in rows_of(study / "sheets/rater1_relevance.csv")[1:]}
    assert {("Second.", "good effect 3"), ("Last.", "a cause")} < subjects
    fill(study := write("contradiction", "c"), lambda _, row: "yes" if "poor" in row[1] else "no")
    assert [each["yes"] for each in result(study, capsys)["contradiction"].values()] == [0, 100]


def test_faults_in_filled_sheets_are_named(write, capsys):
    study = write("contradiction")
    assert "rater1_contradiction.csv:2: no answer; write yes or no" in result(study, capsys)
    fill(study, lambda rater, _: "maybe" if rater == 3 else "no")
    assert "rater3_contradiction.csv:3: the answer is 'maybe'" in result(study, capsys)
    (study / "sheets/rater3_contradiction.csv").unlink()
    assert "has 2 answer(s)" in result(study, capsys)
    other = write("contradiction", "other", "--seed=1") / "sheets/rater1_contradiction.csv"
    other.rename(study / "sheets/third.csv")
    assert "is no item of this study" in result(study, capsys)


def test_a_side_by_side_tally_says_who_filled_it_in(write, capsys):
    study = write("side_by_side", "study", "--raters=2")

    def fill_in(*raters):
        for sheet, who in zip(sorted(study.glob("sheets/*.csv")), raters, strict=True):
            head, *rows = rows_of(sheet)
            rows = [[*row[:3], "A" if "good" in row[1] else "B", ""] for row in rows]
            rows[3][-1] = who
            with sheet.open("w", newline="") as file:
                csv.writer(file).writerows([head, *rows])
        return result(study, capsys)

    assert "rater2_reading.csv: cannot tell who" in fill_in("person", "")
    assert "cannot tell who" in fill_in("person", "me")
    found = fill_in("Person", "Model: X-1")
    assert found["filled_in_by"] == {"person": 1, "model x-1": 1}
    assert found["reading"]["sysgood against syspoor"]["win"] == 100
