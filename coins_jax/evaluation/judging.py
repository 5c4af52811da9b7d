"""The judge's figures for a set of stories, and for two systems side by side."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from coins_jax.core.errors import UserError
from coins_jax.core.progress import progress
from coins_jax.core.reporting.statistics import Counts, bootstrap, paired_bootstrap
from coins_jax.core.training.batching import windows
from coins_jax.data.records import Story
from coins_jax.evaluation import reasoning, verdicts
from coins_jax.evaluation.completions import Completed, gold_of
from coins_jax.evaluation.judge_models import LONGEST_GAPS, LONGEST_STORY, Models
from coins_jax.evaluation.metrics import JUDGED, judged_scores, summed
from coins_jax.evaluation.reasoning import Tally
from coins_jax.evaluation.verdicts import Verdict

AT_ONCE = 64


class Judged(NamedTuple):
    completed: Completed
    verdict: Verdict
    tally: Tally

    @property
    def counts(self) -> list[float]:
        """What it adds to each of `JUDGED`."""
        return [count for name in JUDGED for count in self.tally.get(name, (0, 0))]

    def to_json(self) -> dict[str, Any]:
        story, (faults, bridge, score) = self.completed.story, self.verdict
        return {
            "id": story.id,
            "story": self.completed.marked,
            "coherent": not faults,
            "faults": [
                {"position": slot + 1, "fault": kind, "sentence": story.sentences[slot]}
                for slot, kind in faults
            ],
            "bridge": bridge,
            "score": score,
        }


def judge_each(
    stories: Sequence[Completed], models: Models, whole: Sequence[Story] = ()
) -> list[Judged]:
    """`whole` are the authors' stories, if BERTScore is wanted."""
    gold = gold_of(stories, whole) if whole else [""] * len(stories)
    for each, reference in zip(stories, gold, strict=True):
        _require_fits(each.story, reference, models)
    found: list[Judged] = []
    with progress("judge", len(stories), "story") as bar:
        for window in windows(zip(stories, gold, strict=True), AT_ONCE):
            found += _judge_window(
                [each for each, _ in window], [text for _, text in window], models
            )
            bar.update(len(window))
    return found


def _written(story: Story) -> str:
    return " ".join(filter(None, story.gold))


def _require_fits(story: Story, gold: str, models: Models) -> None:
    limits = {" ".join(story.sentences): LONGEST_STORY}
    limits |= dict.fromkeys((_written(story), gold), LONGEST_GAPS) if gold else {}
    for text, limit in limits.items():
        if (length := models.length(text)) > limit:
            raise UserError(
                f"{story.where}: {text[:30]!r}... has {length:,} tokens, and the judge reads at "
                f"most {limit:,}; leave this story out"
            )


def _judge_window(
    stories: Sequence[Completed], gold: Sequence[str], models: Models
) -> list[Judged]:
    found = verdicts.judge([each.story for each in stories], models)
    tallies = reasoning.tally(stories, models)
    for (faults, bridge, score), tally in zip(found, tallies, strict=True):
        kinds = {fault.kind for fault in faults}
        tally |= {kind: (kind in kinds, 1) for kind in ("restates", "contradicts", "strays")}
        tally |= {"coherent": (not faults, 1), "bridge": (bridge, 1), "score": (score, 1)}
    if any(gold):
        pairs = [(_written(each.story), text) for each, text in zip(stories, gold, strict=True)]
        for tally, value in zip(tallies, models.bertscores(pairs), strict=True):
            tally["bertscore"] = value, 1
    return list(map(Judged, stories, found, tallies))


def summary(judged: Sequence[Judged]) -> dict[str, Any]:
    counts = [each.counts for each in judged]
    totals = summed(counts)
    scores, sizes = judged_scores(totals), dict(zip(JUDGED, totals[1::2], strict=True))
    return scores | {
        "intervals": bootstrap(np.array(counts, float), judged_scores),
        "stories": len(judged),
        "out_of": {name: round(sizes[name]) for name in scores},
    }


def compare(
    first: Sequence[Completed],
    second: Sequence[Completed],
    models: Models,
    whole: Sequence[Story] = (),
    examples: int = 5,
) -> dict[str, Any]:
    """On the stories that both completed; of several completions of one, each in its turn."""
    ours, theirs = map(_by_prompt, (first, second))
    if not (shared := [key for key in ours if key in theirs]):
        raise UserError("the two inputs share no story; complete the same stories with each system")
    sides = [judge_each([side[key] for key in shared], models, whole) for side in (ours, theirs)]
    counts = [
        Counts([*map(repr, shared)], np.array([each.counts for each in side], float))
        for side in sides
    ]
    scores = [judged_scores(side.rows.sum(0).tolist()) for side in counts]

    def difference(name: str) -> dict[str, Any]:
        found = {"first": scores[0].get(name), "second": scores[1].get(name)}
        if None in found.values():
            return found
        value, interval, p = paired_bootstrap(
            counts[:1], counts[1:], lambda sums: judged_scores(sums).get(name, np.nan)
        )
        return found | {"difference": value, "interval": interval, "p": p}

    def distance(pair: tuple[Judged, Judged]) -> tuple[bool, float]:
        a, b = (each.verdict for each in pair)
        return bool(a.faults) != bool(b.faults), abs(a.score - b.score)

    differing = (
        p
        for p in zip(*sides, strict=True)
        if p[0].completed.story.gold != p[1].completed.story.gold
    )
    return {
        **{name: difference(name) for name in {**scores[0], **scores[1]}},
        "stories": len(shared),
        "only_in_first": len(first) - len(shared),
        "only_in_second": len(second) - len(shared),
        "most_different": [
            {"first": a.to_json(), "second": b.to_json()}
            for a, b in sorted(differing, key=distance, reverse=True)[:examples]
        ],
    }


def _by_prompt(stories: Sequence[Completed]) -> dict[tuple[str, int], Completed]:
    turns: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return {(each.prompt, next(turns[each.prompt])): each for each in stories}
