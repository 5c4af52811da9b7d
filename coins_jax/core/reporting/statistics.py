"""Intervals, a paired test and raters' agreement, for scores made from summed counts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from jaxtyping import Float, Int

from coins_jax.core.errors import UserError

RESAMPLES = 1000
# From the counts of some test items, summed, to named scores.
Scorer = Callable[[Sequence[float]], Mapping[str, float]]


class Section(TypedDict):
    """What lies behind one group of a run's scores, as JSON."""

    # They tell the test items apart by content.
    keys: Sequence[str]
    # For each kind of score, each item's counts.
    counts: Mapping[str, Sequence[Sequence[float]]]
    # Scores that are no function of a sum.
    whole: Mapping[str, float]


class Counts(NamedTuple):
    """One kind of a section's counts."""

    keys: Sequence[str]
    rows: Float[np.ndarray, "items counts"]


class Difference(NamedTuple):
    value: float
    interval: list[float]
    p: float


def _percentiles(samples: Sequence[float] | np.ndarray) -> list[float]:
    return np.percentile(samples, [2.5, 97.5]).tolist()


def bootstrap(counts: Float[np.ndarray, "items counts"], score: Scorer) -> dict[str, list[float]]:
    """95% percentile intervals over items."""
    rng = np.random.default_rng(0)
    samples = [score(rng.choice(counts, len(counts)).sum(0).tolist()) for _ in range(RESAMPLES)]
    return {name: _percentiles([sample[name] for sample in samples]) for name in samples[0]}


def paired_bootstrap(
    ours: Sequence[Counts], theirs: Sequence[Counts], score: Callable[[Sequence[float]], float]
) -> Difference:
    """By how much our runs' mean score exceeds theirs. Each resample of items serves all runs.

    The p-value is two-sided: the share of resampled differences that lie at least as far from the
    observed one as zero does.
    """
    runs = [*ours, *theirs]
    if any(sorted(run.keys) != sorted(runs[0].keys) for run in runs):
        raise UserError("the runs were scored on different test sets; give all the same data")
    rows = np.stack([run.rows[np.argsort(run.keys, kind="stable")] for run in runs])
    items, rng = rows.shape[1], np.random.default_rng(0)

    def difference(times_drawn: np.ndarray) -> float:
        scores = list(map(score, (times_drawn @ rows).tolist()))
        return float(np.mean(scores[: len(ours)]) - np.mean(scores[len(ours) :]))

    observed = difference(np.ones(items))
    draws = (rng.multinomial(items, np.full(items, 1 / items)) for _ in range(RESAMPLES))
    samples = np.array(list(map(difference, draws)))
    # Accuracies tie often, and rounding must not decide a tie.
    extreme = np.count_nonzero(abs(samples - observed) >= abs(observed) - 1e-9)
    return Difference(observed, _percentiles(samples), (1 + extreme) / (1 + RESAMPLES))


def t_interval(values: Sequence[float]) -> list[float]:
    """The 95% interval of the mean of two or more values."""
    from scipy.special import stdtrit  # Slow to import.

    half = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values))
    return [float(np.mean(values) + sign * half) for sign in (-1, 1)]


def fleiss_kappa(votes: Int[np.ndarray, "items categories"]) -> float | None:
    """None where it is undefined: with one rater, or if every vote is for the same category."""
    raters = votes[0].sum()
    by_chance = ((votes.sum(0) / votes.sum()) ** 2).sum()
    if raters < 2 or by_chance == 1:
        return None
    agreement = (((votes**2).sum(1) - raters) / (raters * (raters - 1))).mean()
    return float((agreement - by_chance) / (1 - by_chance))
