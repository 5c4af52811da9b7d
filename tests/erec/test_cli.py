"""The commands as users run them, with the tiny preset."""

import functools
import io
import json
import shutil
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath
from runs import arrays

import coins_jax.cli
from coins_jax.core.config_files import read_config
from erec_jax.cli import main
from erec_jax.data import events
from erec_jax.data.splits import SAMPLE
from erec_jax.graph.vectors import read_vectors
from erec_jax.pipeline import assembly, corpus_stages
from erec_jax.pipeline.evaluation import accuracy

ROOT = Path(__file__).parents[2]
TINY = ["train", "--config=erec:tiny", "--config.dtype=float32"]
SPLITS = [f"--config.data.{name}={SAMPLE}/copa_{name}.csv" for name in ("train", "dev", "test")]
PAIRS = f"--config.data.pairs={SAMPLE}/pairs.csv"
OWN = """premise,choice1,choice2,asks_for,answer
Ann dropped the vase.,It shattered.,It bloomed.,effect,1
Bo cried.,He won.,He fell.,cause,2
Cy slipped.,He fell.,He sang.,effect,1
The glass shattered.,Di washed it.,Di dropped it.,cause,2
"""


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def results(workdir):
    return json.loads((workdir / "results.json").read_text())


@pytest.fixture
def run(capsys):
    def succeed(*flags):
        status, (out, err) = main(list(map(str, flags))), capsys.readouterr()
        assert status == 0, err
        return out, err

    return succeed


@pytest.fixture
def refused(capsys):
    def fail(*flags):
        assert main(list(map(str, flags))) == 1
        last = capsys.readouterr().err.splitlines()[-1]
        assert last.startswith("error: ")
        return last

    return fail


@pytest.fixture(scope="module")
def first_run(tiny_run):
    return tiny_run("erec").workdir, tiny_run("erec")


@pytest.fixture
def workdir(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "copy")


def test_the_launcher_runs_every_stage_and_reports(first_run):
    workdir, done = first_run
    found, predictions = results(workdir), lines((workdir / "predictions.jsonl").read_text())
    stages = ["events", "graph", "embeddings", "pretraining", "fine_tuning", "evaluation"]
    assert list(found["stages"]) == stages
    assert "bundled sample" in done.stderr.splitlines()[0]
    assert found["data"]["bundled_sample"]
    answers = [int(row[-1]) for row in (SAMPLE / "copa_test.csv").read_text().splitlines()[1:]]
    right = [p["choice"] == answer for p, answer in zip(predictions, answers, strict=True)]
    assert found["test"] == {"accuracy": pytest.approx(100 * np.mean(right))}
    share = np.mean([event["in_graph"] for each in predictions for event in each["events"]])
    assert found["coverage"]["share"] == pytest.approx(share)
    assert f"{share:.1%} of their" in done.stdout


def test_wilsons_interval_matches_the_textbook():
    assert accuracy(81, 263)[1] == pytest.approx([25.53, 36.62], abs=0.01)


def test_a_finished_run_is_kept_and_a_redone_one_ends_the_same(workdir, run, refused, monkeypatch):
    before = (workdir / "predictions.jsonl").read_bytes()
    assert "Every stage has finished" in run(*TINY, f"--workdir={workdir}")[1]
    assert "seed was 0, now 1" in refused(*TINY, f"--workdir={workdir}", "--config.seed=1")

    # The graph in shards of 100 pairs, with a stop after the second.
    counted, count = [], corpus_stages.count_verb_edges

    def count_and_stop(pairs, tagger):
        counted.extend(pairs)
        if len(counted) == 200:
            signal.raise_signal(signal.SIGTERM)
        return count(pairs, tagger)

    monkeypatch.setattr(corpus_stages, "COUNTED_AT_ONCE", 100)
    monkeypatch.setattr(corpus_stages, "count_verb_edges", count_and_stop)
    assert main([*TINY, f"--workdir={workdir}", "--redo=graph"]) == 143
    assert "DeepWalk" in run(*TINY, f"--workdir={workdir}")[1]
    assert len(counted) == results(workdir)["stages"]["graph"]["pairs"]["read"]
    assert (workdir / "predictions.jsonl").read_bytes() == before


def test_predict_and_evaluate_repeat_the_runs_own_results(workdir, run):
    out, err = run("predict", f"--model={workdir}", f"--input={SAMPLE}/copa_test.csv")
    assert out == (workdir / "predictions.jsonl").read_text()
    assert "verbs are in the graph" in err
    assert json.loads(run("evaluate", f"--model={workdir}")[0])["test"] == results(workdir)["test"]
    out, _ = run("evaluate", f"--model={workdir}", f"--input={SAMPLE}/copa_train.csv")
    assert json.loads(out)["data"]["seen_in_training"] == 80


def test_after_training_changing_an_event_changes_the_scores(workdir, run, monkeypatch):
    def predict():
        choices = {"choice1": "It broke.", "choice2": "Rain.", "choice3": "Snow."}
        question = json.dumps({"premise": "The cup.", **choices, "asks_for": "effect"})
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(question.encode())))
        return json.loads(run("predict", f"--model={workdir}", "--input=-")[0])

    before, path = predict(), workdir / "embeddings/vectors.npz"
    assert before["events"] == [
        {"part": "choice1", "lemma": "break", "start": 3, "end": 8, "in_graph": True}
    ]
    vectors = read_vectors(path)
    vectors.vectors[vectors.row("break")] *= -1
    with path.open("wb") as file:
        vectors.write(file)
    assert np.not_equal(predict()["scores"], before["scores"]).tolist() == [True, False, False]


def test_a_model_uses_the_tagger_that_it_recorded(workdir, refused, monkeypatch):
    config = workdir / "config.json"
    config.write_text(config.read_text().replace('"textblob"', '"spacy"'))
    monkeypatch.setitem(sys.modules, "spacy", None)
    events.load_tagger.cache_clear()
    assert "tagger=spacy needs" in refused("evaluate", f"--model={workdir}")


def test_init_from_skips_the_earlier_stages_and_stands_alone(workdir, tmp_path, run, refused):
    flags = [*TINY, f"--config.init_from={workdir}", f"--workdir={tmp_path / 'next'}"]
    assert "method=erec; set the same" in refused(*flags, "--config.method=no_events")
    cause, effect = (SAMPLE / "pairs.csv").read_text().splitlines()[1].split(",")
    (tmp_path / "seen.csv").write_text(OWN + f"{effect},{cause},No.,cause,1\n")
    message = refused(*flags, *SPLITS[:2], f"--config.data.test={tmp_path / 'seen.csv'}")
    assert "seen.csv:6: init_from trained on a pair" in message
    swapped = [SPLITS[0], f"--config.data.test={SAMPLE}/copa_dev.csv"]
    assert "copa_dev.csv:2: init_from chose its checkpoint" in refused(*flags, *swapped)

    run(*flags)
    assert list(results(tmp_path / "next")["stages"]) == ["embeddings", "fine_tuning", "evaluation"]
    want = (workdir / "predictions.jsonl").read_text()
    shutil.rmtree(workdir)
    assert (
        run("predict", f"--model={tmp_path / 'next'}", f"--input={SAMPLE}/copa_test.csv")[0] == want
    )


def test_choices_train_before_the_task_and_give_no_question_away(tmp_path, run, refused):
    premise, one, two, *_ = (SAMPLE / "copa_test.csv").read_text().splitlines()[1].split(",")[-5:]
    leaks = f"{two.upper()},{premise},No.,cause,1\n{premise},Yes.,{one},effect,1\n"
    (tmp_path / "choices.csv").write_text(OWN + leaks)
    first, export, second = (tmp_path / name for name in ("first", "export", "second"))
    flags = [*TINY, *SPLITS, "--config.method=bert", "--config.copa.epochs=1"]
    flags += [f"--config.data.choices={tmp_path}/choices.csv", "--config.intermediate.epochs=3"]
    run(*flags, f"--workdir={first}")
    found = results(first)
    assert list(found["stages"]) == ["intermediate", "fine_tuning", "evaluation"]
    assert found["data"]["removed"]["choices_in_dev_or_test"] == 2
    assert found["data"]["splits"]["choices"]["size"] == 4
    assert found["stages"]["intermediate"]["best_step"] == 3

    run(*flags, f"--workdir={tmp_path / 'whole'}", "--config.copa.average=0")
    (averaged, start), (tuned, _) = (arrays(each).values() for each in (first, tmp_path / "whole"))
    want = jax.tree.map(lambda a, b: (a + b) / 2, start, tuned)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-7), averaged, want)
    assert (
        0 < abs(tuned["model"]["score"]["kernel"] - start["model"]["score"]["kernel"]).max() < 0.01
    )

    # A run that does not train keeps the weights that the stage starts from.
    for name, change in (("part", "average=0.25"), ("still", "learning_rate=0")):
        run(*flags, f"--workdir={tmp_path / name}", f"--config.intermediate.{change}")
    (_, part), (_, still) = (arrays(tmp_path / name).values() for name in ("part", "still"))
    want = jax.tree.map(lambda a, b: 0.25 * a + 0.75 * b, still, start)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-7), part, want)

    run("export", f"--model={first}", "--format=orbax", f"--output={export}")
    flags += [f"--config.init_from={export}", f"--workdir={second}"]
    (tmp_path / "seen.csv").write_text(OWN.replace("It bloomed.", "It sang."))
    seen = [f"--config.data.test={tmp_path}/seen.csv", "--config.data.choices="]
    assert "seen.csv:2: init_from trained on a pair" in refused(*flags, *seen)
    run(*flags)
    assert list(results(second)["stages"]) == ["fine_tuning", "evaluation"]
    assert (first / "predictions.jsonl").read_text() == (second / "predictions.jsonl").read_text()
    (tmp_path / "choices.csv").write_text(OWN.replace("Bo", "Al"))
    run(*flags[:-1], f"--workdir={tmp_path / 'more'}")
    assert "intermediate" in results(tmp_path / "more")["stages"]


def test_from_a_users_graph_and_four_questions_to_predictions(tmp_path, run):
    graph, questions, pairs = (tmp_path / name for name in ("graph.txt", "own.csv", "pairs.tsv"))
    graph.write_text("drop shatter 3\nslip fall 2\nfall cry 2\ndrop fall 1\nwin sing 1\n")
    questions.write_text(OWN)
    # The last four give the questions away, and two of those are held out.
    revealing = ["Ann dropped the vase\tit shattered", "He fell\tBo cried", "Cy slipped\the fell"]
    revealing.append("Di dropped it\tthe glass shattered")
    pairs.write_text("\n".join(["Al won.\tHe sang.", *revealing]))
    run(
        "embed",
        f"--graph={graph}",
        "--algorithm=line",
        "--samples=9999",
        "--width=6",
        f"--output={tmp_path}/v.npz",
    )
    with np.load(tmp_path / "v.npz") as stored:
        assert (stored["names"][0], stored["vectors"].shape) == ("cry", (7, 6))

    data = {"train": questions, "pairs": pairs, "embeddings": tmp_path / "v.npz"}
    flags = [f"--config.data.{name}={path}" for name, path in data.items()]
    _, err = run(*TINY, *flags, f"--workdir={tmp_path / 'run'}")
    assert "5 read, 2 in dev or test, 0 without words, 3 used" in err
    out, err = run("predict", f"--model={tmp_path / 'run'}", f"--input={questions}")
    assert [each["id"] for each in lines(out)] == [f"own.csv:{line}" for line in (2, 3, 4, 5)]
    assert "83.3% of 12 verbs are in the graph" in err


@pytest.mark.parametrize(("tagger", "kept"), [("textblob", True), ("words", False)])
def test_a_graph_of_words_leaves_out_what_is_trained_on(tmp_path, tagger, kept):
    (tmp_path / "own.csv").write_text(OWN)
    (tmp_path / "pairs.tsv").write_text("Al won.\tHe sang.\nAnn dropped the vase\tit shattered\n")
    values = {f"data.{name}": f"{SAMPLE}/copa_{name}.csv" for name in ("train", "dev", "test")}
    values |= {"data.pairs": f"{tmp_path}/pairs.tsv", "data.choices": f"{tmp_path}/own.csv"}
    pipeline = assembly.build(
        read_config("erec:tiny", values | {"tagger": tagger}), epath.Path(tmp_path)
    )
    graph = next(stage for stage in pipeline.stages if stage.name == "graph")
    (folder := epath.Path(tmp_path, "graph")).mkdir()
    graph.run(folder)
    edges = (folder / "edges.tsv").read_text()
    assert "win\tsing" in edges
    # A run with other choices may take over only a graph that does not depend on them.
    assert ("drop\tshatter" in edges, "data.choices" in graph.ignores) == (kept, kept)


def test_story_endings_without_answers_get_predictions(tmp_path, run, refused):
    rows = (SAMPLE / "sct_test.csv").read_text().splitlines()
    (tmp_path / "test.csv").write_text("\n".join(row.rpartition(",")[0] for row in rows))
    flags = [
        f"--config.data.train={SAMPLE}/sct_train.csv",
        f"--config.data.test={tmp_path}/test.csv",
    ]
    out, _ = run(
        *TINY, "--config.task=sct", "--config.method=bert", *flags, f"--workdir={tmp_path}/run"
    )
    assert "12 test questions have no answers" in out
    assert results(tmp_path / "run")["test"] == {}
    assert len(lines((tmp_path / "run/predictions.jsonl").read_text())) == 12
    assert "no answer" in refused("evaluate", f"--model={tmp_path}/run")


def test_events_and_graph_write_their_formats(tmp_path, run):
    (tmp_path / "text").write_bytes("\ufeff Zoë ran.\r\n\r\nRain.\r\n".encode())
    assert lines(run("events", f"--input={tmp_path}/text")[0]) == [
        {"text": " Zoë ran.", "events": [{"lemma": "run", "start": 5, "end": 8}]},
        {"text": "Rain.", "events": []},
    ]
    (tmp_path / "own.csv").write_text(OWN)
    (tmp_path / "pairs.tsv").write_text("Al won.\tHe sang.\nCy slipped.\tHe fell.\n")
    pairs = f"--pairs={tmp_path}/pairs.tsv"
    assert run("graph", pairs)[0] == "slip\tfall\t1\nwin\tsing\t1\n"
    assert run("graph", pairs, f"--exclude={tmp_path}/own.csv")[0] == "win\tsing\t1\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([PAIRS], "data.train is not set"),
        (["--config=erec:paper"], "data.train is not set"),
        (SPLITS, "data.pairs is not set"),
        ([*SPLITS, f"--config.data.pairs={SAMPLE}/stories.txt"], "stories.txt:1: not a layout"),
        ([*SPLITS, PAIRS, f"--config.data.graph={SAMPLE}/copa_dev.csv"], "copa_dev.csv:1: 6 cell"),
        ([*SPLITS, PAIRS, f"--config.data.graph={SAMPLE}/pairs.csv"], "no verb of the training"),
        (["--config.copa.length=600"], "copa.length=600 is not allowed"),
        (["--config.copa.optimiser=adam"], "did you mean copa.optimizer"),
    ],
)
def test_bad_input_is_refused_before_a_workdir_is_made(tmp_path, refused, flags, message):
    config = ["train"] if flags[0].startswith("--config=") else TINY
    assert message in refused(*config, *flags, f"--workdir={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_the_other_systems_command_is_told_whose_workdir_it_is(workdir, capsys):
    assert coins_jax.cli.main(["evaluate", f"--model={workdir}"]) == 1
    assert "holds a run of erec-jax" in capsys.readouterr().err
