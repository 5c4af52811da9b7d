"""A run's scores by section: its own, and beside them the gold's and those of mere copying."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils.epath import Path

from coins_jax.core import configs, process
from coins_jax.core.errors import UserError
from coins_jax.core.io import files, tables
from coins_jax.core.reporting.statistics import Section, bootstrap
from coins_jax.core.text.leaks import text_key
from coins_jax.core.training.batching import draw
from coins_jax.data.records import Story, Task
from coins_jax.evaluation import judge_models, judging, metrics
from coins_jax.evaluation.completions import Completed, copying_neighbours, from_item

logger = logging.getLogger(__name__)

GOLD, COPY = "gold", "copy"
LABELS = {
    GOLD: "the gold",
    COPY: "copying the neighbours",
    "oracle": "oracle (with silver rules, which saw the answer)",
}
# How many of a run's test stories are judged.
SWITCH, USUAL = "COINS_JAX_JUDGE", 300


def _key(story: Story) -> str:
    return files.hash_texts([repr((story.sentences, story.missing))])


def text_section(task: Task, stories: Sequence[Story], filled: Sequence[Sequence[str]]) -> Section:
    """`filled` has all sentences of each story, as a system completed it."""
    written, copies = [], []
    for story, sentences in zip(stories, filled, strict=True):
        written.append(" ".join(sentences[slot] for slot in story.missing))
        keys = list(map(text_key, sentences))
        seen = {key for slot, key in enumerate(keys) if slot not in story.missing}
        for slot in story.missing:
            copies.append(keys[slot] in seen)
            seen.add(keys[slot])
    overlaps = metrics.overlap_counts(task, written, [" ".join(story.gold) for story in stories])
    words = len(" ".join(written).split()) / len(stories)
    return Section(
        keys=list(map(_key, stories)),
        counts={metrics.TEXT: overlaps},
        whole=metrics.variety(task, written)
        | {"words": words, "repeats": sum(copies) / len(copies)},
    )


def _reference_stories(stories: Sequence[Story]) -> dict[str, Sequence[Story]]:
    return {GOLD: stories, COPY: list(map(copying_neighbours, stories))}


def references(task: Task, stories: Sequence[Story]) -> dict[str, Section]:
    return {
        name: text_section(task, stories, [story.sentences for story in filled])
        for name, filled in _reference_stories(stories).items()
    }


def stories_to_judge(count: int) -> int:
    wanted = configs.checked(configs.Count, SWITCH, os.environ.get(SWITCH) or USUAL)
    return min(count, wanted) * judge_models.is_installed()


def how_to_judge() -> str:
    command = "`coins-jax judge --input=WORKDIR`"
    command = (
        command if judge_models.is_installed() else f"`{judge_models.INSTALL}`, then {command}"
    )
    return f"BLEU cannot tell a good story from a copy. For the judge's figures: {command}."


def with_judge(
    sections: Mapping[str, Section], stories: Sequence[Story], completions: Sequence[Any]
) -> dict[str, Section]:
    """With the judge's counts for `test` and the references, if it is installed and can run."""
    keys = sections["test"]["keys"]
    chosen = draw(range(len(stories)), keys, stories_to_judge(len(stories)), seed=0)
    if not chosen:
        return dict(sections)
    completed = [from_item(*each) for each in tables.from_program(completions)]
    whole, found = [stories[at] for at in chosen], dict(sections)
    try:
        models = judge_models.Models()
        own = judging.judge_each([completed[at] for at in chosen], models, whole)
        judged = {"test": [each.counts for each in own], **_judged_references(whole, models)}
    except UserError as error:
        # A finished run is not to fail for want of a download.
        logger.warning("Not judged: %s", error)
        return found
    for name, rows in judged.items():
        counts = np.zeros((len(stories), 2 * len(metrics.JUDGED)))
        counts[chosen] = rows
        found[name] = found[name].copy()
        found[name]["counts"] = {metrics.JUDGE: counts.tolist(), **found[name]["counts"]}
    return found


def _judged_references(
    stories: Sequence[Story], models: judge_models.Models
) -> dict[str, list[list[float]]]:
    """Their counts, story by story. Every run on these stories has the same, so they are cached."""
    code = files.hash_files(sorted(Path(__file__).parent.glob("*.py")))
    key = files.hash_texts([code, *models.revisions(), *map(_key, stories)])
    path = Path(process.cache_folder(), "judge", f"{key}.json")
    with contextlib.suppress(OSError):
        if cached := files.read_with_checksum(path):
            return cached
    found = {
        name: [each.counts for each in judging.judge_each([*map(Completed, own)], models, stories)]
        for name, own in _reference_stories(stories).items()
    }
    # A cache that is read-only or full costs only time.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_with_checksum(path, found)
    return found


def scores(sections: Mapping[str, Section]) -> dict[str, Any]:
    """Each section's, their 95% `intervals`, and how many stories were `judged`."""
    found: dict[str, Any] = {"intervals": {name: {} for name in sections}}
    for name, section in sections.items():
        found[name] = {}
        for kind, counts in section["counts"].items():
            found[name] |= metrics.scorer(kind)(metrics.summed(counts))
            found[name] |= section["whole"] if kind == metrics.TEXT else {}
            found["intervals"][name] |= bootstrap(np.array(counts), metrics.scorer(kind))
    return found | {
        "judged": round(sum(row[1] for row in sections["test"]["counts"].get(metrics.JUDGE, ())))
    }
