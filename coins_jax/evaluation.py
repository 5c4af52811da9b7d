"""Scores of a trained system on stories with gold sentences, with bootstrap intervals."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils.epath import Path
from jaxtyping import Array, Float, PyTree

from coins_jax import gpt2, metrics, packing
from coins_jax.core.trainer import map_rows
from coins_jax.data.glucose import CONNECTIVE
from coins_jax.data.records import Story, Task
from coins_jax.gpt2 import GPT2Config
from coins_jax.methods.base import Completion, Method
from coins_jax.packing import Example, Rows
from coins_jax.training import pack_for_scoring

RESAMPLES = 1000


def generate(method: Method, stories: Sequence[Story], folder: Path) -> list[Completion]:
    hidden = [story.without_gold() for story in stories]
    return method.run.decode(method.complete, hidden, method.size, folder, "generation")


def evaluate(
    method: Method, stories: Sequence[Story], completions: Sequence[Completion], folder: Path
) -> dict[str, Any]:
    """Scores under `test` and, as an upper bound, `oracle`; their 95% `intervals`; and counts."""
    run = method.run
    evidence = method.evidence(stories, completions, folder)
    results: dict[str, Any] = {"intervals": {}}
    for name, outputs in (("test", completions), ("oracle", evidence.oracle)):
        if outputs is not None:
            results[name], results["intervals"][name] = _text_scores(
                run.settings.task, outputs, stories
            )

    params = run.params(method.stage, method.writer)
    for name, examples in evidence.gold.items():
        flat = [example for story in examples for example in story]
        rows = pack_for_scoring(flat, run.config)
        nll = map_rows(functools.partial(_target_nll, run.config), params, rows, run.hardware)
        totals = likelihood_totals(nll, rows, examples)
        results["test"] |= perplexity(totals.sum(0), name)
        results["intervals"]["test"] |= bootstrap(totals, functools.partial(perplexity, name=name))

    steps = [step for completion in completions for step in completion["steps"]]
    rules = [rule for step in steps for rule in step["effect"] + step["cause"]]
    results["outputs"] = {
        "stories": len(stories),
        "sentences": len(steps),
        "truncated_sentences": sum(step["truncated"] for step in steps),
        "rules": len(rules),
        "rules_with_one_connective": sum(len(CONNECTIVE.findall(rule)) == 1 for rule in rules),
    }
    return results


@functools.partial(jax.jit, static_argnums=0)
def _target_nll(config: GPT2Config, params: PyTree, rows: Rows) -> Float[Array, "rows targets"]:
    return packing.target_nll(gpt2.bind(config, params), rows)


def likelihood_totals(
    nll: Float[np.ndarray, "rows targets"], rows: Rows, stories: Sequence[Sequence[Example]]
) -> Float[np.ndarray, "stories 2"]:
    """Each story's summed NLL and its token count.

    Every `[END]` adds to the NLL but only one a story is counted, so that systems that write
    sentence by sentence and all at once share a denominator.
    """
    story_of = np.repeat(np.arange(len(stories)), [len(examples) for examples in stories])
    real = np.nonzero(rows.weights)
    owners = story_of[rows.example[real[0], rows.places[real]] - 1]
    counts = np.bincount(owners) - np.bincount(story_of) + 1
    return np.stack([np.bincount(owners, nll[real]), counts], axis=1)


def perplexity(totals: Sequence[float], name: str = "ppl") -> dict[str, float]:
    return {name: math.exp(totals[0] / totals[1])}


def bootstrap(
    counts: Float[np.ndarray, "stories counts"],
    score: Callable[[Sequence[float]], Mapping[str, float]],
) -> dict[str, list[float]]:
    """95% percentile intervals, over stories, of scores that are functions of summed counts."""
    rng = np.random.default_rng(0)
    samples = [score(rng.choice(counts, len(counts)).sum(0).tolist()) for _ in range(RESAMPLES)]
    return {
        name: np.percentile([sample[name] for sample in samples], [2.5, 97.5]).tolist()
        for name in samples[0]
    }


def _text_scores(
    task: Task, completions: Sequence[Completion], stories: Sequence[Story]
) -> tuple[dict[str, float], dict[str, list[float]]]:
    written = [" ".join(completion["generated"]) for completion in completions]
    gold = [" ".join(story.gold) for story in stories]
    counts = np.array(metrics.overlap_counts(task, written, gold))
    return metrics.score(task, written, gold), bootstrap(counts, metrics.overlap_scores)
