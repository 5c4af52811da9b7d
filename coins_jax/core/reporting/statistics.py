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
    # A resample may hold no item that counts towards some score.
    names = score(counts.sum(0).tolist())
    return {name: _percentiles([each[name] for each in samples if name in each]) for name in names}


def paired_bootstrap(
    ours: Sequence[Counts], theirs: Sequence[Counts], score: Callable[[Sequence[float]], float]
) -> Difference:
    """By how much our runs' mean score exceeds theirs, or zero if they have none.

    The error has two parts: that of the test items, from resamples that serve all runs alike, and
    that of the seeds, on each side that has several runs.
    """
    runs = [*ours, *theirs]
    if any(sorted(run.keys) != sorted(runs[0].keys) for run in runs):
        raise UserError("the runs were scored on different test sets; give all the same data")
    rows = np.stack([run.rows[np.argsort(run.keys, kind="stable")] for run in runs])
    items, rng = rows.shape[1], np.random.default_rng(0)

    def scores(times_drawn: np.ndarray) -> tuple[list[float], list[float]]:
        found = list(map(score, (times_drawn @ rows).tolist()))
        return found[: len(ours)], found[len(ours) :] or [0.0]

    draws = (rng.multinomial(items, np.full(items, 1 / items)) for _ in range(RESAMPLES))
    of_items = np.nanvar([np.mean(a) - np.mean(b) for a, b in map(scores, draws)])
    return welch(*scores(np.ones(items)), float(of_items))


def welch(ours: Sequence[float], theirs: Sequence[float] = (0,), more: float = 0) -> Difference:
    """Welch's 95% interval and two-sided test of a difference of means with `more` variance."""
    from scipy.special import stdtr, stdtrit  # Slow to import.

    value = float(np.mean(ours) - np.mean(theirs))
    sides = [(np.var(s, ddof=1) / len(s), len(s) - 1) for s in (ours, theirs) if len(s) > 1]
    if not (variance := more + sum(part for part, _ in sides)):
        return Difference(value, [value, value], float(not value))
    # Satterthwaite's degrees of freedom. `more` is known well enough to add none.
    degrees = 1 / max(sum((part / variance) ** 2 / n for part, n in sides), 1e-9)
    half = float(stdtrit(degrees, 0.975)) * math.sqrt(variance)
    p = 2 * float(stdtr(degrees, -abs(value) / math.sqrt(variance)))
    return Difference(value, [value - half, value + half], p)


def fleiss_kappa(votes: Int[np.ndarray, "items categories"]) -> float | None:
    """None where it is undefined: with one rater, or if every vote is for the same category."""
    raters = votes[0].sum()
    by_chance = ((votes.sum(0) / votes.sum()) ** 2).sum()
    if raters < 2 or by_chance == 1:
        return None
    agreement = (((votes**2).sum(1) - raters) / (raters * (raters - 1))).mean()
    return float((agreement - by_chance) / (1 - by_chance))
