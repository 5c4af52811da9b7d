"""A story run's page: each test story step by step, beside its gold sentences."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils.epath import Path

from coins_jax.core.io import files
from coins_jax.core.reporting import page
from coins_jax.core.reporting.page import Item, Line, Span
from coins_jax.core.workflow.stages import PREDICTIONS, TEST
from coins_jax.data.records import RELATIONS
from coins_jax.data.stories import read_stories
from coins_jax.evaluation import sections

TABLES = {"nsc": ("coins_table4", "coins_table5", "coins_table6"), "seg": ("coins_table9",)}


def _lines(story: Mapping[str, Any], completion: Mapping[str, Any]) -> Iterator[Line]:
    steps = dict(zip(story["missing"], completion["steps"], strict=True))
    for position, text in enumerate(story["story"], start=1):
        if not (step := steps.get(position)):
            yield Line("given", "given", [Span(text)])
            continue
        yield from (Line("rule", kind, [Span(rule)]) for kind in RELATIONS for rule in step[kind])
        yield Line(
            "written", "cut off" if step["truncated"] else "written", [Span(step["sentence"])]
        )
        yield Line("gold", "gold", [Span(text)])


def render(workdir: Path, *, judge: bool = False) -> str:
    """With `judge`, a run that has not been judged is judged now."""
    results = page.read_results(workdir, "coins")
    records, completions = (files.read_json_lines(workdir / name) for name in (TEST, PREDICTIONS))
    judge = judge and not results.get("judged") and bool(sections.stories_to_judge(len(records)))
    if judge or sections.GOLD not in results:
        results = _with_references(results, workdir, completions, judge)
    pairs, judged = zip(records, completions, strict=True), results.get("judged")
    return page.render(
        workdir,
        results,
        TABLES[results["run"]["task"]],
        [Item(story["id"], list(_lines(story, completion))) for story, completion in pairs],
        beside=(sections.GOLD, sections.COPY),
        labels=sections.LABELS,
        system="COINS",
        heading="Test stories",
        legend="Each written sentence follows the rules that led to it. The gold was hidden.",
        remark=f"The judge read {judged:,} of the stories." if judged else sections.how_to_judge(),
    )


def _with_references(
    results: Mapping[str, Any], workdir: Path, completions: Sequence[Any], judge: bool
) -> dict[str, Any]:
    task, stories = results["run"]["task"], read_stories(str(workdir / TEST))
    own = sections.text_section(task, stories, [each["story"] for each in completions])
    found = {"test": own, **sections.references(task, stories)}
    new = sections.scores(sections.with_judge(found, stories, completions) if judge else found)
    new["test"] |= results["test"]
    new["intervals"]["test"] |= results["intervals"]["test"]
    return {**results, **new, "intervals": results["intervals"] | new["intervals"]}
