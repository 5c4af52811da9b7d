"""A story run's page: each test story step by step, beside its gold sentences."""

from collections.abc import Iterator, Mapping
from typing import Any

from etils.epath import Path

from coins_jax.core.io import files
from coins_jax.core.reporting import page
from coins_jax.core.reporting.page import Item, Line, Span
from coins_jax.core.workflow.stages import PREDICTIONS, TEST
from coins_jax.data.records import RELATIONS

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


def render(workdir: Path) -> str:
    results = page.read_results(workdir, "coins")
    stories, completions = (files.read_json_lines(workdir / name) for name in (TEST, PREDICTIONS))
    pairs = zip(stories, completions, strict=True)
    return page.render(
        workdir,
        results,
        TABLES[results["run"]["task"]],
        [Item(story["id"], list(_lines(story, completion))) for story, completion in pairs],
        system="COINS",
        heading="Test stories",
        legend="Each written sentence follows the rules that led to it. The gold was hidden.",
    )
