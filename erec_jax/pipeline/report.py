"""A choice run's page: the test questions with their events, the errors first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils.epath import Path

from coins_jax.core.io import files
from coins_jax.core.reporting import page
from coins_jax.core.reporting.page import Item, Line, Span
from coins_jax.core.workflow.stages import PREDICTIONS, TEST
from erec_jax.data.questions import read_questions
from erec_jax.data.records import Question

TABLES = {"copa": ("erec_table3", "erec_table1", "erec_table2"), "sct": ("erec_table6",)}


def _spans(text: str, part: str, events: Sequence[Mapping[str, Any]]) -> Iterator[Span]:
    done = 0
    for event in (event for event in events if event["part"] == part):
        yield Span(text[done : event["start"]])
        done = event["end"]
        yield Span(text[event["start"] : done], "event" if event["in_graph"] else "unknown")
    yield Span(text[done:])


def _lead(question: Question, prediction: Mapping[str, Any]) -> float:
    """By how much the chosen alternative beat the right one."""
    scores = prediction["scores"]
    is_wrong = question.answer not in (None, prediction["choice"] - 1)
    return max(scores) - scores[question.answer] + 1 if is_wrong else 0


def _item(question: Question, prediction: Mapping[str, Any]) -> Item:
    events, chosen = prediction["events"], prediction["choice"] - 1
    lines = [Line("given", "premise", list(_spans(question.premise, "premise", events)))]
    for at, (text, score) in enumerate(zip(question.choices, prediction["scores"], strict=True)):
        marks = ["chosen"] * (at == chosen) + ["right"] * (at == question.answer)
        spans = [
            *_spans(text, f"choice{at + 1}", events),
            Span(f" [{', '.join(marks)}]" * bool(marks)),
        ]
        picked: Any = "written" if question.answer is None else "wrong"
        kind: Any = "right" if at == question.answer else picked if at == chosen else "given"
        lines.append(Line(kind, f"{score:.2f}", spans))
    verdict = " · error" * bool(_lead(question, prediction))
    return Item(f"{question.name} · asks for the {question.asks_for}{verdict}", lines)


def render(workdir: Path) -> str:
    results = page.read_results(workdir, "erec")
    task, predictions = results["run"]["task"], files.read_json_lines(workdir / PREDICTIONS)
    pairs = zip(read_questions(str(workdir / TEST), task), predictions, strict=True)
    return page.render(
        workdir,
        results,
        TABLES[task],
        [_item(*pair) for pair in sorted(pairs, key=lambda pair: -_lead(*pair))],
        system="EREC",
        heading="Test questions",
        legend="Errors come first, the surest at the top. Each alternative has its score. "
        "Highlighted verbs are events; dotted ones are not in the graph.",
    )
