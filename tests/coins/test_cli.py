"""The commands end to end, with the tiny preset."""

import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from runs import ROOT, read

from coins_jax.cli import main
from coins_jax.data.splits import SAMPLE

TINY = ["--config=coins:tiny", "--config.dtype=float32"]
STORIES = [f"--config.data.{name}={SAMPLE / name}.csv" for name in ("train", "dev", "test")]
TEXT_METRICS = ["bleu1", "bleu2", "rouge_l", "distinct2", "distinct3", "words", "repeats"]
PROMPTS = [
    "Ann baked a cake. It smelled good. [MASK] Everyone asked for more.",
    "Zoë left. [MASK:3] She came back.",
    "It rained. We hid. It stopped. We ran. We sang. [MASK:1]",
    "[MASK:1] Bo fell. [MASK:1] He got up.",
]


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.json*")}


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert code == 0, err
        return out

    return run


@pytest.fixture
def refused(capsys):
    def refused(*arguments):
        assert main(list(map(str, arguments))) == 1
        out, err = capsys.readouterr()
        assert not out
        (line,) = err.splitlines()
        return line

    return refused


@pytest.fixture(scope="module")
def first_run(tiny_run):
    return tiny_run("coins").workdir, tiny_run("coins")


@pytest.fixture
def workdir(first_run):
    return first_run[0]


def test_the_run_says_what_it_used_and_shows_what_it_made(first_run):
    workdir, done = first_run
    assert done.stderr.startswith("No data named: using the bundled sample")
    assert "WARNING" not in done.stderr
    for expected in (
        "written",
        "effect:",
        "bleu1",
        "saw the answer",
        "coins-jax complete --model=",
    ):
        assert expected in done.stdout
    results = read(workdir / "results.json")
    assert list(results["test"]) == [*TEXT_METRICS, "ppl", "ppl_oracle"]
    assert list(results["oracle"]) == TEXT_METRICS
    low, high = results["intervals"]["test"]["ppl"]
    assert low < results["test"]["ppl"] < high
    assert results["data"]["bundled_sample"]
    assert list(results["stages"]) == ["annotator", "silver", "joint", "generation", "metrics"]
    assert results["stages"]["annotator"]["dev_loss"] < np.log(1000) - 1
    (log,) = workdir.glob("annotator/logs/*")
    assert b"speed/flop_utilisation" in log.read_bytes()
    assert read(workdir / "config.json")["format_version"] == 4


def test_a_second_run_changes_nothing_even_on_another_mesh(first_run, run):
    workdir, done = first_run
    before = snapshot(workdir)
    assert run("train", "--config.mesh.fsdp", 2, *TINY, f"--workdir={workdir}") == done.stdout
    assert snapshot(workdir) == before


def test_other_settings_or_inputs_are_refused_by_name(workdir, refused, tmp_path):
    before, train = snapshot(workdir), ["train", *TINY, f"--workdir={workdir}"]
    assert "(seed was 0, now 1)" in refused(*train, "--config.seed=1")
    edited = tmp_path / "test.csv"
    edited.write_text((SAMPLE / "test.csv").read_text().replace("garage", "shed"))
    named = [
        *STORIES[:2],
        f"--config.data.glucose={SAMPLE}/rules.csv",
        f"--config.data.test={edited}",
    ]
    assert "(content of data.test was" in refused(*train, *named)
    assert snapshot(workdir) == before


def test_complete_takes_mixed_shapes_and_keeps_their_order(workdir, run, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    complete = ["complete", f"--model={workdir}", f"--input={tmp_path}/in.txt"]
    assert run(*complete, f"--output={tmp_path}/out.jsonl") == ""
    outputs = read(tmp_path / "out.jsonl")
    assert [output["id"] for output in outputs] == [f"in.txt:{n}" for n in (1, 2, 3, 4)]
    assert [len(output["generated"]) for output in outputs] == [2, 3, 1, 2]
    assert outputs[1]["story"] == ["Zoë left.", *outputs[1]["generated"], "She came back."]
    assert [step["sentence"] for step in outputs[1]["steps"]] == outputs[1]["generated"]
    assert outputs[2]["steps"][0]["cause"] == outputs[3]["steps"][0]["effect"] == []
    assert outputs[2]["steps"][0]["effect"] != [] != outputs[3]["steps"][0]["cause"]
    assert run(*complete, "--batch_size=1") == (tmp_path / "out.jsonl").read_text()


def test_changing_the_gold_middle_changes_no_output(workdir, run, tmp_path):
    with (SAMPLE / "test.csv").open() as old, (tmp_path / "test.csv").open("w") as new:
        header, *rows = csv.reader(old)
        csv.writer(new).writerows([header, *([*r[:4], "Cats fly.", "No.", r[6]] for r in rows)])
    out = run("complete", f"--model={workdir}", f"--input={tmp_path}/test.csv")
    assert out == (workdir / "predictions.jsonl").read_text()


def test_a_sentence_at_the_length_limit_is_flagged(workdir, run, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "copy")
    config = read(copy / "config.json")
    config["settings"]["limits"]["sentence"] = 1
    (copy / "config.json").write_text(json.dumps(config))
    (tmp_path / "in.txt").write_text(PROMPTS[0])
    output = json.loads(run("complete", f"--model={copy}", f"--input={tmp_path}/in.txt"))
    assert [step["truncated"] for step in output["steps"]] == [True, True]
    assert not all(s["truncated"] for p in read(workdir / "predictions.jsonl") for s in p["steps"])


def test_evaluate_and_score_repeat_the_runs_figures(workdir, run):
    results = read(workdir / "results.json")
    again = json.loads(run("evaluate", f"--model={workdir}"))
    assert again["test"] == pytest.approx(results["test"])
    assert again["oracle"] == pytest.approx(results["oracle"])
    files = f"--hypotheses={workdir}/predictions.jsonl", f"--references={SAMPLE}/test.csv"
    assert json.loads(run("score", "--task=nsc", *files)).items() <= results["test"].items()


def test_evaluate_annotates_new_stories_and_counts_those_seen_in_training(workdir, run, tmp_path):
    lines = (SAMPLE / "train.csv").read_text().splitlines()[:7]
    (tmp_path / "in.csv").write_text(
        "\n".join([*lines, "new,New,I woke.,I ate.,I ran.,I sat.,I slept."])
    )
    results = json.loads(run("evaluate", f"--model={workdir}", f"--input={tmp_path}/in.csv"))
    assert (results["data"]["seen_in_training"], results["outputs"]["stories"]) == (6, 7)
    assert "ppl_oracle" in results["test"]


def test_ready_rules_skip_the_annotator(workdir, run, refused, tmp_path):
    ready = workdir / "silver/rules.jsonl"
    without_test = tmp_path / "rules.jsonl"
    without_test.write_text("".join(ready.read_text().splitlines(keepends=True)[:-8]))
    train = ["train", *TINY, *STORIES, f"--workdir={tmp_path}/run"]
    assert "has no effect rules for sentence 4" in refused(
        *train, f"--config.data.rules={ready}", "--config.task=seg"
    )
    assert "these rules are specific" in refused(
        *train, f"--config.data.rules={ready}", "--config.rules=general"
    )
    run(*train, f"--config.data.rules={without_test}")
    results = read(tmp_path / "run/results.json")
    assert list(results["stages"]) == ["silver", "joint", "generation", "metrics"]
    assert "oracle" not in results
    assert list(results["test"]) == [*TEXT_METRICS, "ppl"]
    assert not results["data"]["bundled_sample"]


def test_init_from_brings_the_annotator_and_both_models(workdir, run, tmp_path):
    frozen = ["--config.training.learning_rate=0", f"--config.init_from={workdir}"]
    run("train", *TINY, *STORIES, *frozen, f"--workdir={tmp_path}")
    assert read(tmp_path / "results.json")["stages"]["annotator"]["from"] == "init_from"
    for name in ("silver/rules.jsonl", "predictions.jsonl"):
        assert read(tmp_path / name) == read(workdir / name)


def test_story_endings_with_specific_rules(run, tmp_path):
    run("train", *TINY, "--config.task=seg", "--config.rules=specific", f"--workdir={tmp_path}")
    for prediction in read(tmp_path / "predictions.jsonl"):
        (step,) = prediction["steps"]
        assert prediction["story"][4] == step["sentence"]
        assert step["effect"]
        assert not step["cause"]
    assert "Someone_A" not in (tmp_path / "silver/rules.jsonl").read_text()


def test_the_gpt2_baseline_learns_a_few_stories_by_heart(run, tmp_path):
    stories = [
        [f"{name} woke.", "It was late.", *middle, "All was well."]
        for name, middle in [
            ("Ann", ("She ran to work.", "Nobody noticed.")),
            ("Bo", ("He took a cab.", "It cost a lot.")),
        ]
    ]
    (tmp_path / "train.tsv").write_text("\n".join(map("\t".join, stories * 40)))
    # Differing in the ending only, dev rewards learning by heart.
    (tmp_path / "dev.tsv").write_text("\n".join("\t".join([*s[:4], "All was."]) for s in stories))
    data = [f"--config.data.{name}={tmp_path}/{name}.tsv" for name in ("train", "dev")]
    run(
        *("train", *TINY, "--config.method=gpt2", *data, STORIES[2], f"--workdir={tmp_path}/run"),
        *("--config.training.epochs=10", "--config.dropout=0"),
    )
    results = read(tmp_path / "run/results.json")
    assert list(results["stages"]) == ["training", "generation", "metrics"]
    assert list(results["test"]) == [*TEXT_METRICS, "ppl"]
    out = run("complete", f"--model={tmp_path}/run", f"--input={tmp_path}/train.tsv")
    assert [json.loads(line)["story"] for line in out.splitlines()] == stories * 40


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.data.train=absent.csv"], "absent.csv: no such file"),
        ([f"--config.data.train={SAMPLE}/rules.csv"], "rules.csv:1: this is a table of GLUCOSE"),
        ([*STORIES, f"--config.data.glucose={SAMPLE}/dev.csv"], "dev.csv: no header"),
        ([*STORIES, f"--config.data.rules={SAMPLE}/dev.csv"], "dev.csv:1: "),
        (STORIES, "data.glucose is not set"),
        (STORIES[1:], "data.train is not set"),
        (["--config=coins:paper"], "data.train is not set"),
        ([*STORIES[1:], f"--config.data.train={SAMPLE}/test.csv"], "train split is empty"),
        (
            ["--config.traning.epochs=1"],
            "unknown config key traning.epochs; did you mean training.",
        ),
        (["--config.training.epochs=0"], "training.epochs=0 is not allowed; give a whole number"),
        (["--config.dropout=nan"], "dropout=nan is not allowed"),
        (["--config.task=copa"], "use one of nsc, seg"),
        (["--config=coins:huge"], "unknown preset 'huge'"),
        (["--config=absent.py"], "no such Python file"),
        (["--config.limits.rules=600"], "train.csv:2: with all that is to be written"),
        (["--config.mesh.fsdp=3"], "does not fit 4 device(s)"),
        (["--config.init_from=absent"], "absent holds no run"),
        ([f"--config.model={SAMPLE}"], "has no config.json"),
        (["--epochs=3"], "cannot read --epochs=3"),
        (["--redo=everything"], "no such stage"),
    ],
)
def test_bad_input_gets_one_line_before_anything_is_written(refused, tmp_path, flags, message):
    config = [] if flags[0].startswith("--config=") else TINY
    assert message in refused("train", *config, *flags, f"--workdir={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_an_unreachable_model_gets_one_line(tmp_path):
    command = [sys.executable, ROOT / "launch/train.py", "--config=coins"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: model=openai-community/gpt2 is not a folder")


def test_complete_refuses_bad_input_and_keeps_the_old_output(workdir, refused, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text(f"{PROMPTS[0]}\nAnn baked. [MASK:60] They ate.")
    output.write_text("earlier")
    complete = ["complete", f"--model={workdir}", f"--input={source}"]
    assert "in.txt:2: with all that is to be written" in refused(*complete, f"--output={output}")
    assert output.read_text() == "earlier"
    source.write_text(PROMPTS[0])
    assert "is read by this command" in refused(*complete, f"--output={source}")
    assert "cannot be written" in refused(*complete, f"--output={tmp_path}/absent/out.jsonl")
    assert "batch_size=-1 is not allowed" in refused(*complete, "--batch_size=-1")
    assert "holds no run" in refused("complete", f"--model={tmp_path}", f"--input={source}")


def test_score_gives_grfs_published_figures_without_jax(real_data):
    program = "import sys; from coins_jax.cli import main; main(); assert 'jax' not in sys.modules"
    files = (
        f"--hypotheses={real_data}/seg/grf-story.txt",
        f"--references={real_data}/seg/test.response",
    )
    command = [sys.executable, "-c", program, "score", "--task=seg", *files]
    scores = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [round(scores[name], 2) for name in ("bleu1", "bleu2")] == [26.10, 10.95]
    assert [round(scores[name], 3) for name in ("distinct2", "distinct3")] == [0.378, 0.622]
