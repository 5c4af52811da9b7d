"""How good a COINS model's stories are, with its rules, without them and with another story's.

What is written is kept in --output, so a second run on the same --model and --input only adds what
is missing.
"""

import itertools
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils.epath import Path

import coins_jax
from coins_jax.core.cli import parsing
from coins_jax.core.io import files
from coins_jax.core.reporting.statistics import Counts, bootstrap, paired_bootstrap
from coins_jax.data import events
from coins_jax.data.records import RELATIONS, Story
from coins_jax.data.stories import read_stories, story_to_json, with_task_gap
from coins_jax.evaluation import judging, reasoning
from coins_jax.evaluation.completions import Completed, gaps, read_completed
from coins_jax.evaluation.judge_models import Models

CONDITIONS = "rules", "no_rules", "other_rules", "steered", "gold"
# The strict measure's inference model. The judge has another.
STRICT = "facebook/bart-large-mnli"
SAME, LEAST_BRIDGE = 0.85, 1.0
FIGURES = "coherent", "restates", "contradicts", "bridge"
# Model-written events that few stories lead to by themselves.
TURNS = """
    loses a shoe; calls the police; falls asleep; breaks a window; finds a wallet; starts to cry;
    buys a ladder; forgets the key; asks a stranger for help; spills some coffee; tells a lie;
    gets a letter; hurts a knee; borrows a bike; hears a dog bark; feels ashamed; sells a watch;
    misses the bus; writes a note; hides in a closet
"""


def strict(stories: Sequence[Story], models: Models) -> np.ndarray:
    """For each story, its `FIGURES`. Each written sentence is set against all the others."""

    def others(story: Story, slot: int) -> tuple[str, ...]:
        return story.sentences[:slot] + story.sentences[slot + 1 :]

    def claims(story: Story) -> list[tuple[str, str]]:
        return [(" ".join(others(story, at)), story.sentences[at]) for at in story.missing]

    def bridge(story: Story) -> list[tuple[str, ...]]:
        texts, gap = story.sentences, gaps(story)[-1]
        if gap.stop == len(texts):
            return [texts, texts[-1:]]
        return [texts[: gap.stop + 1], (*texts[: gap.start], texts[gap.stop])]

    vectors = models.vectors(text for story in stories for text in story.sentences)
    inferences = models.inferences(pair for story in stories for pair in claims(story))
    likelihoods = models.log_probabilities(text for story in stories for text in bridge(story))

    def figures(story: Story) -> list[float]:
        labels = {np.argmax([*p, 1 - sum(p)]) for p in map(inferences.get, claims(story))}
        restates = 0 in labels or any(
            vectors[story.sentences[slot]] @ vectors[other] >= SAME
            for slot in story.missing
            for other in others(story, slot)
        )
        nats = np.subtract(*map(likelihoods.get, bridge(story)))
        coherent = all(story.gold) and not restates and 1 not in labels and nats >= LEAST_BRIDGE
        return [100 * coherent, 100 * restates, 100 * (1 in labels), nats]

    return np.array([*map(figures, stories)], float)


def _rules(condition: str, story: Story, own: Any, other: Any, turn: str) -> list[dict[str, Any]]:
    positions = [slot + 1 for slot in story.missing]
    if condition == "no_rules":
        return [{"position": at, "effect": [], "cause": []} for at in positions]
    if condition == "other_rules":
        steps = zip(positions, itertools.cycle(other["steps"]))
        return [{"position": at} | {r: step[r] for r in RELATIONS} for at, step in steps]
    # The turn happens to whoever the model's own rule is about, if that is a name.
    event = events.known_and_open([*own["steps"][0]["effect"], ""][0], 0)[1]
    name = re.match(r"(?!(The|A|My|His|Her|Our|Their|It|I|We|They) )[A-Z]\w+(?= )", event)
    rule = events.to_rule(
        story.sentences[positions[0] - 2], f"{name[0] if name else 'Someone'} {turn}", 0
    )
    return [{"position": positions[0], "effect": [rule]}]


def write(model: Any, stories: Sequence[Story], condition: str, folder: Path) -> list[Completed]:
    path = folder / f"{condition}.jsonl"
    done = files.read_json_lines(path) if path.exists() else []
    if len(done) < len(stories):
        items = [story_to_json(story) for story in stories]
        if condition not in ("rules", "gold"):
            own = files.read_json_lines(folder / "rules.jsonl")
            turns = itertools.cycle(" ".join(TURNS.split()).split("; "))
            for at, (item, story) in enumerate(zip(items, stories, strict=False)):
                item["rules"] = _rules(condition, story, own[at], own[at - 1], next(turns))
        items = items[len(done) :]
        files.write_lines(path, done + (items if condition == "gold" else model.complete(items)))
    return read_completed(str(path))[: len(stories)]


def _summary(rows: np.ndarray, usual: np.ndarray | None) -> dict[str, Any]:
    def means(totals: Sequence[float]) -> dict[str, float]:
        return {name: total / len(rows) for name, total in zip(FIGURES, totals, strict=True)}

    found: dict[str, Any] = means(rows.sum(0)) | {"intervals": bootstrap(rows, means)}
    if usual is not None:
        ours, theirs = ([Counts([*map(str, range(len(rows)))], each)] for each in (rows, usual))
        found["coherent_less_with_rules"] = paired_bootstrap(
            ours, theirs, lambda t: t[0] / len(rows)
        )._asdict()
    return found


def _obeyed(completed: Sequence[Completed], models: Models) -> dict[str, Any]:
    counts = np.array([each["given_rules_obeyed"] for each in reasoning.tally(completed, models)])

    def share(totals: Sequence[float]) -> dict[str, float]:
        return {"obeyed": 100 * totals[0] / totals[1]}

    return share(counts.sum(0)) | {"intervals": bootstrap(counts, share)}


def main() -> dict[str, Any]:
    parser = parsing.Parser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--input", required=True, help="whole stories")
    parser.add_argument("--output", type=parsing.path, required=True, help="a folder")
    parser.add_argument("--stories", type=int, default=300)
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    parser.add_argument("--judge", nargs="*", default=CONDITIONS, help="those for the judge too")
    args = parser.parse_args()
    coins_jax.tune_process()
    model, models, own_judge = coins_jax.load(args.model), Models(STRICT), Models()
    pool = [with_task_gap(story, model.settings.task) for story in read_stories(args.input)]
    # Fewer stories are then the first of more.
    stories = sorted(pool, key=lambda story: story.fingerprint)[: args.stories]
    args.output.mkdir(parents=True, exist_ok=True)

    results, usual = dict[str, Any](stories=len(stories)), None
    for condition in dict.fromkeys(("rules", *args.conditions)):
        completed = write(model, stories, condition, args.output)
        if condition == "steered":
            results[condition] = _obeyed(completed, own_judge)
            continue
        path = args.output / f"{condition}.json"
        done = files.read_json(path)["rows"] if path.exists() else []
        if unscored := [each.story for each in completed[len(done) :]]:
            done += strict(unscored, models).tolist()
            files.write_json(path, {"rows": done})
        rows = np.array(done[: len(stories)])
        results[condition] = _summary(rows, usual)
        usual = rows if usual is None else usual
        if condition in args.judge:
            results[condition]["judge"] = judging.summary(judging.judge_each(completed, own_judge))
    return results


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
