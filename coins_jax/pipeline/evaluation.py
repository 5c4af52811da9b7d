"""Scores of a trained system on stories with gold sentences, with bootstrap intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils.epath import Path

from coins_jax.core.io.files import hash_texts
from coins_jax.core.reporting.statistics import Section, bootstrap
from coins_jax.core.text.leaks import text_key
from coins_jax.data.glucose import CONNECTIVE
from coins_jax.data.records import Story, Task
from coins_jax.evaluation import metrics
from coins_jax.methods.base import Completion, Method, Outputs


def generate(method: Method, stories: Sequence[Story], folder: Path) -> list[Completion]:
    def work(batch: Sequence[int], rows: int) -> list[Completion]:
        return method.complete([stories[at].without_gold() for at in batch], rows)

    return method.in_batches(work, stories, folder, "generation")


def story_sections(
    method: Method, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
) -> dict[str, Section]:
    found = method.evidence(stories, completions, folder)
    return {name: _section(method.settings.task, stories, each) for name, each in found.items()}


def _section(task: Task, stories: Sequence[Story], outputs: Outputs) -> Section:
    written = [" ".join(completion["generated"]) for completion in outputs.completions]
    overlaps = metrics.overlap_counts(task, written, [" ".join(story.gold) for story in stories])
    likelihoods = {name: totals.tolist() for name, totals in outputs.likelihoods.items()}
    return Section(
        keys=[hash_texts([repr((story.sentences, story.missing))]) for story in stories],
        counts={metrics.TEXT: overlaps, **likelihoods},
        whole=metrics.variety(task, written) | _habits(outputs.completions),
    )


def _habits(completions: Sequence[Completion]) -> dict[str, float]:
    """Words written a story, and the share of sentences that copy a given or an earlier one."""
    words, copies = 0, []
    for completion in completions:
        keys = list(map(text_key, completion["story"]))
        slots = [step["position"] - 1 for step in completion["steps"]]
        seen = {key for slot, key in enumerate(keys) if slot not in slots}
        for slot in slots:
            words += len(completion["story"][slot].split())
            copies.append(keys[slot] in seen)
            seen.add(keys[slot])
    return {"words": words / len(completions), "repeats": sum(copies) / len(copies)}


def results(sections: Mapping[str, Section], completions: Sequence[Completion]) -> dict[str, Any]:
    """Each section's scores, their 95% `intervals`, and counts of what was written."""
    found: dict[str, Any] = {"intervals": {name: {} for name in sections}}
    for name, section in sections.items():
        found[name] = {}
        for kind, counts in section["counts"].items():
            found[name] |= metrics.scorer(kind)(metrics.summed(counts))
            found[name] |= section["whole"]
            found["intervals"][name] |= bootstrap(np.array(counts), metrics.scorer(kind))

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
