"""The bundled corpus beside as many ROCStories: its variety, and the judge on its middles."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from coins_jax.core.cli import parsing
from coins_jax.core.text.words import find_words
from coins_jax.data.records import Story
from coins_jax.data.splits import SAMPLE
from coins_jax.data.stories import read_stories, with_task_gap
from coins_jax.evaluation import judging
from coins_jax.evaluation.completions import Completed
from coins_jax.evaluation.judge_models import Models


def variety(stories: Sequence[Story]) -> dict[str, float]:
    texts = (text.lower() for story in stories for text in story.sentences)
    sentences = [[word[0] for word in find_words(text) if word[0].isalnum()] for text in texts]
    found = {"words_a_sentence": np.mean(lengths := [*map(len, sentences)]), "sd": np.std(lengths)}
    for n in (1, 2, 3):
        grams = [(*words[at : at + n],) for words in sentences for at in range(len(words) - n + 1)]
        found[f"distinct{n}"] = len({*grams}) / len(grams)
    return {name: round(float(value), 3) for name, value in found.items()}


def main() -> dict[str, Any]:
    parser = parsing.Parser(description=__doc__)
    parser.add_argument("--judged", type=int, default=100, help="stories of the corpus")
    count, ours = parser.parse_args().judged, read_stories(str(SAMPLE / "stories.jsonl"))
    theirs = read_stories(f"{os.environ['COINS_JAX_DATA']}/rocstories_full/train.csv")[: len(ours)]
    found: dict[str, Any] = {"corpus": variety(ours), "rocstories": variety(theirs)}
    if middles := [Completed(with_task_gap(story, "nsc")) for story in ours[:count]]:
        found["judge"] = judging.summary(judging.judge_each(middles, Models()))
    return found


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
