"""How far the judge can be trusted: against people's ratings, and on middles that are spoilt.

Its limits were chosen on `--half=choose`; only `--half=report` may be reported.
spoilt_middles.tsv is model-written. Its rows follow those of rocstories_full/dev.csv.
"""

import argparse
import csv
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats

from coins_jax.core import process
from coins_jax.core.reporting.statistics import bootstrap
from coins_jax.core.text.sentences import split_sentences
from coins_jax.data.glucose import read_annotations
from coins_jax.data.records import Story
from coins_jax.data.stories import read_stories
from coins_jax.evaluation import judging, reasoning
from coins_jax.evaluation.completions import Completed, Rules
from coins_jax.evaluation.judge_models import Models
from erec_jax.data.questions import read_questions

HALF = 100
NAMES = {"[MALE]": "Tom", "[FEMALE]": "Anna", "[NEUTRAL]": "Sam"}


def spoilt_middles(data: Path, half: int) -> dict[str, list[Story]]:
    stories = read_stories(str(data / "rocstories_full/dev.csv"))
    with Path(__file__).with_name("spoilt_middles.tsv").open() as file:
        written = list(csv.DictReader(file, delimiter="\t"))
    kinds: dict[str, list[Story]] = {}
    for at in range(half * HALF, (half + 1) * HALF):
        (*start, third, fourth, ending), row = stories[at].sentences, written[at]
        is_of_second = row["paraphrases"] == "2"
        middles = {
            "real": (third, fourth),
            "copy": (start[1], fourth) if is_of_second else (third, ending),
            "paraphrase": (row["paraphrase"], fourth)
            if is_of_second
            else (third, row["paraphrase"]),
            "another story's": stories[at + 1].sentences[2:4],
            "contradicts the ending": (third, row["contradiction"]),
            "swapped": (fourth, third),
        }
        for kind, middle in middles.items():
            kinds.setdefault(kind, []).append(Story("", (*start, *middle, ending), (2, 3)))
    more = stories[(2 + half) * HALF :][:HALF]
    kinds["real"] += (dataclasses.replace(story, missing=(2, 3)) for story in more)
    return kinds


def endings(data: Path, half: int) -> dict[str, list[Story]]:
    """People wrote both. A wrong one is on the topic, and often only unlikely."""
    kinds: dict[str, list[Story]] = {}
    for question in list(read_questions(str(data / "story_cloze/val.csv"), "sct"))[half * HALF :][
        :HALF
    ]:
        start = split_sentences(question.premise)
        for at, ending in enumerate(question.choices):
            kind = "right ending" if at == question.answer else "wrong ending"
            kinds.setdefault(kind, []).append(Story("", (*start, ending), (len(start),)))
    return kinds


def pass_rates(kinds: dict[str, list[Story]], models: Models) -> Iterator[dict[str, Any]]:
    for kind, stories in kinds.items():
        found = judging.summary(judging.judge_each(list(map(Completed, stories)), models))
        interval = found.pop("intervals")["coherent"]
        del found["out_of"]
        yield {"kind": kind, **found, "interval": interval}


def _as_typed(text: str) -> tuple[str, ...]:
    """UNION's stories are tokenised, in lower case, and have marks for names."""
    for mark, name in NAMES.items():
        text = text.replace(mark, name)
    text = re.sub(r"\bi\b", "I", re.sub(r" (?=[.,!?;:]|n't\b|'(s|m|re|ve|d|ll)\b)", "", text))
    sentences = filter(None, map(str.strip, re.findall(r"[^.!?]+[.!?]*", text)))
    return tuple(sentence[0].upper() + sentence[1:] for sentence in sentences)


def ratings(data: Path, half: int, models: Models) -> Iterator[dict[str, Any]]:
    """Against the mean of seven people's votes. The first sentence of each story was given."""
    rows = [line.split(" ||| ") for line in (data / "union/ant_data.txt").read_text().splitlines()][
        half::2
    ]
    texts = [_as_typed(text) for _, text, _ in rows]
    stories = [Completed(Story("", text, tuple(range(1, len(text))))) for text in texts]
    found = [each.verdict for each in judging.judge_each(stories, models)]
    votes = [np.mean(list(map(int, votes.split()))) for *_, votes in rows]
    for name, values in {
        "score": [v.score for v in found],
        "coherent": [float(not v.faults) for v in found],
    }.items():
        r = scipy.stats.pearsonr(values, votes)
        rho = scipy.stats.spearmanr(values, votes).statistic
        yield {
            "kind": name,
            "stories": len(rows),
            "pearson": r.statistic,
            "interval": r.confidence_interval(),
            "spearman": rho,
        }


def peoples_rules(data: Path, half: int, models: Models) -> Iterator[dict[str, Any]]:
    """A rule that explains a sentence ends in that sentence, so the sentence should obey it."""
    for form in ("specific", "general"):
        annotations = read_annotations(str(data / "glucose/gpt2_dev"), form)[half::2]
        chosen = [each for each in annotations if each.cause][:: len(annotations) // (2 * HALF)][
            :HALF
        ]
        for kind, shift in (("its sentence", 0), ("another sentence of its story", 2)):
            slots = [(each.slot + shift) % len(each.story.sentences) for each in chosen]
            stories = [
                Completed(each.story, [Rules(slot, "effect", each.cause[:1], is_given=True)])
                for each, slot in zip(chosen, slots, strict=True)
            ]
            yield {"kind": f"{form} rule, {kind}", **_rule_scores(stories, models)}


def _rule_scores(stories: Sequence[Completed], models: Models) -> dict[str, Any]:
    counts = np.array([tally["given_rules_obeyed"] for tally in reasoning.tally(stories, models)])
    interval = bootstrap(counts, lambda sums: {"": 100 * sums[0] / sums[1]})[""]
    return {"rules": len(stories), "obeyed": 100 * counts[:, 0].mean(), "interval": interval}


def main() -> None:
    parts = {
        "middles": lambda data, half, models: pass_rates(spoilt_middles(data, half), models),
        "ratings": ratings,
        "endings": lambda data, half, models: pass_rates(endings(data, half), models),
        "rules": peoples_rules,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=("choose", "report"), default="report")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    process.take_over()
    data, models = Path(os.environ["COINS_JAX_DATA"]), Models()
    for part in args.parts:
        for row in parts[part](data, int(args.half == "report"), models):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
