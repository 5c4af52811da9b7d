"""What the commands that need a model do. Importing this imports JAX."""

import collections
import itertools
import json
import logging
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from etils.epath import Path

from coins_jax.core.cli.terminal import inert
from coins_jax.core.configs import Dtype
from coins_jax.core.io import files
from coins_jax.core.text.leaks import digests
from coins_jax.core.workflow import outputs, stages
from coins_jax.core.workflow.stages import PREDICTIONS, TEST
from erec_jax.data.questions import read_questions, require_answers
from erec_jax.data.records import Question
from erec_jax.graph.vectors import read_vectors
from erec_jax.pipeline import evaluation, explanations
from erec_jax.pipeline.prediction import Prediction, Predictor
from erec_jax.pipeline.workdir import history

logger = logging.getLogger(__name__)

OWN_QUESTION = {
    "premise": "Ann dropped the cup.",
    "choice1": "It shattered.",
    "choice2": "It filled with tea.",
    "asks_for": "effect",
}


def describe(question: Question, found: Prediction) -> str:
    lines = [f"{question.premise}  ({question.asks_for}?)"]
    for at, (choice, score) in enumerate(zip(question.choices, found["scores"], strict=True)):
        marks = " [chosen]" * (at + 1 == found["choice"]) + " [right]" * (at == question.answer)
        lines.append(f"  {score:6.2f}  {choice}{marks}")
    if events := [event for event in found["events"] if event["in_graph"]]:
        lines.append(f"  events: {', '.join(map(_event, events))}")
    if "words" in found:
        words = (f"{word} ({lead:+.2f})" for word, lead in explanations.leanings(found)[:3])
        lines.append(f"  decided by: {', '.join(words)}")
    return "".join(f"{inert(line)}\n" for line in (*lines, ""))


def _event(event: Mapping[str, Any]) -> str:
    effects = " ".join(f"{each:+.2f}" for each in event.get("effects", ()))
    return f"{event['lemma']} ({effects})" if effects else event["lemma"]


def show_results(results: Mapping[str, Any], workdir: Path) -> None:
    run = results["run"]
    shown = files.read_json_lines(workdir / PREDICTIONS)[:3]
    for question, found in zip(
        read_questions(str(workdir / TEST), run["task"]), shown, strict=False
    ):
        print(describe(question, found), end="")

    data, questions = results["data"], f"{results['outputs']['questions']:,} test questions"
    questions += " of the bundled sample" * data["bundled_sample"]
    questions += " of the 7:3 split" * (data["test_split"] == "7:3")
    if results["test"]:
        low, high = results["intervals"]["test"]["accuracy"]
        accuracy = f"{results['test']['accuracy']:.1f}% (95% interval {low:.1f} to {high:.1f})"
        print(f"{run['method']}: accuracy {accuracy} on {questions}")
    else:
        print(f"The {questions} have no answers; the choices are in {workdir / PREDICTIONS}")
    if coverage := results.get("coverage"):
        print(f"{coverage['share']:.1%} of their {coverage['verbs']:,} verbs are in the graph")
    print(
        f"\nAsk a question of your own:\n  echo {shlex.quote(json.dumps(OWN_QUESTION))} "
        f"| erec-jax predict --model={shlex.quote(str(workdir))} --input=-"
    )


def predict(
    model: Path, source: str, output: Path | None, dtype: Dtype | None, explain: bool
) -> None:
    predictor = Predictor.load(model, dtype)
    found: collections.Counter[bool] = collections.Counter()
    with outputs.destination(output, source) as file:
        questions = read_questions(source, predictor.setup.task, answers=False)
        asked, questions = itertools.tee(questions)
        is_read = not output and file.isatty()
        for prediction in evaluation.predict(predictor, questions, explain=explain):
            question = next(asked)
            file.write(describe(question, prediction) if is_read else files.to_line(prediction))
            found.update(event["in_graph"] for event in prediction["events"])
    if predictor.setup.method.has_events:
        evaluation.coverage("questions", found)


def neighbours(source: Path, verbs: Sequence[str], count: int) -> dict[str, Any]:
    is_run = source.is_dir()
    vectors = (
        explanations.require_events(Predictor.load(source)) if is_run else read_vectors(source)
    )
    return {verb: explanations.neighbours(vectors, verb, count) for verb in verbs}


def evaluate(model: Path, source: str | None, dtype: Dtype | None) -> dict[str, Any]:
    # It brings in the graph's libraries, which `predict` need not wait for.
    from erec_jax.pipeline.origin import trained_pairs

    predictor = Predictor.load(model, dtype)
    questions = list(read_questions(source or stages.test_set(model), predictor.setup.task))
    require_answers(questions)
    trained = history(model, "trained") | trained_pairs(model)
    if seen := sum(not trained.isdisjoint(digests(question.keys)) for question in questions):
        logger.warning(
            "The model trained on %d of these %d questions, or on their pairs.",
            seen,
            len(questions),
        )
    predictions = list(evaluation.predict(predictor, questions, len(questions)))
    results = evaluation.evaluate(questions, predictions, predictor.setup.method.has_events)
    return results | {"data": {"seen_in_training": seen}}
