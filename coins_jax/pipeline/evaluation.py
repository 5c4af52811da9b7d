"""Scores of a trained system on stories with gold sentences, with bootstrap intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils.epath import Path

from coins_jax.core.reporting.statistics import Section
from coins_jax.core.text.rules import CONNECTIVE
from coins_jax.data.records import Story, Task
from coins_jax.evaluation.sections import references, scores, text_section
from coins_jax.methods.base import Completion, Method, Outputs


def generate(method: Method, stories: Sequence[Story], folder: Path) -> list[Completion]:
    def work(batch: Sequence[int], rows: int) -> list[Completion]:
        return method.complete([stories[at].without_gold() for at in batch], rows)

    return method.in_batches(work, stories, folder, "generation")


def story_sections(
    method: Method, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
) -> dict[str, Section]:
    """The method's own, and then the two references."""
    task, found = method.settings.task, method.evidence(stories, completions, folder)
    return {name: _section(task, stories, each) for name, each in found.items()} | references(
        task, stories
    )


def _section(task: Task, stories: Sequence[Story], outputs: Outputs) -> Section:
    found = text_section(task, stories, [each["story"] for each in outputs.completions])
    likelihoods = {name: totals.tolist() for name, totals in outputs.likelihoods.items()}
    return Section(
        keys=found["keys"], counts={**found["counts"], **likelihoods}, whole=found["whole"]
    )


def results(sections: Mapping[str, Section], completions: Sequence[Completion]) -> dict[str, Any]:
    """Each section's scores, their 95% `intervals`, and counts of what was written."""
    found = scores(sections)
    steps = [step for completion in completions for step in completion["steps"]]
    rules = [rule for step in steps for rule in step["effect"] + step["cause"]]
    found["outputs"] = {
        "stories": len(completions),
        "sentences": len(steps),
        "truncated_sentences": sum(step["truncated"] for step in steps),
        "rules": len(rules),
        "rules_with_one_connective": sum(len(CONNECTIVE.findall(rule)) == 1 for rule in rules),
    }
    return found
