"""`check`, `train` and `evaluate` agree on what gives a test item away."""

import csv
import json

import pytest
from runs import read

from erec_jax.data.splits import SAMPLE


@pytest.mark.parametrize(
    ("test", "count"),
    [
        ("ann baked it ROSE. [MASK] All ate", 1),
        ("[MASK:1] It rose. [MASK:1] Cy came. [MASK:1]", 1),
        ("Ann baked. It rose. [MASK] None ate.", 0),
        ("Ann baked. It rose. [MASK] All ate.\tBo left. Cy left.", 0),
    ],
)
def test_a_story_is_found_by_the_sentences_that_the_other_file_has(command, tmp_path, test, count):
    (whole := tmp_path / "a").write_text("Ann baked. It rose. Bo came. Cy came. All ate.\n")
    (gapped := tmp_path / "b").write_text(test)
    for one, other in ((whole, gapped), (gapped, whole)):
        found = json.loads(command("coins", "check", f"--input={one}", f"--test={other}"))
        assert found["also_in_test"] == count


def test_evaluate_counts_a_question_whose_pair_was_trained_on(command, tiny_run, tmp_path):
    workdir = tiny_run("erec").workdir
    cause, effect = read(workdir / "events/pairs.jsonl")[0]["pair"]
    with open(questions := tmp_path / "q.csv", "w") as file:
        rows = [[premise, effect, "It sang.", "effect", 1] for premise in (cause, "Zed blinked.")]
        csv.writer(file).writerows([["premise", "choice1", "choice2", "asks_for", "answer"], *rows])
    checked = command("erec", "check", f"--input={SAMPLE}/pairs.csv", f"--test={questions}")
    assert json.loads(checked)["also_in_test"] == 1
    command("erec", "export", f"--model={workdir}", "--format=orbax", f"--output={tmp_path}/out")
    for model in (workdir, tmp_path / "out"):
        found = json.loads(command("erec", "evaluate", f"--model={model}", f"--input={questions}"))
        assert found["data"]["seen_in_training"] == 1
