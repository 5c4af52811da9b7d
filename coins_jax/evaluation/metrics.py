"""BLEU, ROUGE-L and Distinct-N, as defined in docs/metrics.md."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from coins_jax.core.text import sentences
from coins_jax.data.records import Task

Tokens = Sequence[str]
# Of one output: its reference, or several.
References = str | Sequence[str]
# The kind of counts that an `Overlap` of sentences is.
TEXT = "text"
# The judge's counts are a sum and a number for each of these figures. Shares are in per cent.
JUDGE = "judge"
MEANS = "bridge", "score", "bertscore"
JUDGED = (
    *("coherent", "restates", "contradicts", "strays", *MEANS),
    *("rules_well_formed", "rules_same_sides", "rules_other_direction"),
    *("follows_rules", "given_rules_obeyed"),
)


class Overlap(NamedTuple):
    """What BLEU and ROUGE-L need of one output and its reference. A corpus is their sum."""

    matched_unigrams: float
    unigrams: float
    matched_bigrams: float
    bigrams: float
    reference_length: float
    lcs_f1: float
    outputs: float = 1


def score(
    task: Task, hypotheses: Sequence[str], references: Sequence[References]
) -> dict[str, float]:
    """BLEU and ROUGE-L from 0 to 100 and Distinct-N from 0 to 1."""
    counts = [Overlap(0, 0, 0, 0, 0, 0, 0), *overlap_counts(task, hypotheses, references)]
    return overlap_scores(summed(counts)) | variety(task, hypotheses)


def summed(counts: Sequence[Sequence[float]]) -> list[float]:
    return list(map(math.fsum, zip(*counts, strict=True)))


def scorer(kind: str) -> Callable[[Sequence[float]], dict[str, float]]:
    """From summed counts to scores: of text, the judge's, a perplexity, or else rules' BLEU-1."""
    if kind == JUDGE:
        return judged_scores
    if kind == TEXT:
        return overlap_scores
    if kind.startswith("ppl"):
        # Capped where a float would overflow.
        return lambda totals: {kind: math.exp(min(totals[0] / totals[1], 700))}
    return lambda totals: {kind: overlap_scores(totals)["bleu1"]}


def judged_scores(totals: Sequence[float]) -> dict[str, float]:
    """A figure of which nothing was counted is left out."""
    figures = zip(JUDGED, totals[::2], totals[1::2], strict=True)
    return {name: (1 if name in MEANS else 100) * total / n for name, total, n in figures if n}


def variety(task: Task, hypotheses: Sequence[str]) -> dict[str, float]:
    written = [tokenize(text, task) for text in hypotheses]
    return {f"distinct{n}": distinct(written, n) for n in (2, 3)}


def tokenize(text: str, task: Task) -> list[str]:
    """NSC is scored in lower case."""
    return sentences.tokenize(text.lower() if task == "nsc" else text)


def overlap_counts(
    task: Task, hypotheses: Sequence[str], references: Sequence[References]
) -> list[Overlap]:
    return [
        _overlap(task, written, [gold] if isinstance(gold, str) else gold)
        for written, gold in zip(hypotheses, references, strict=True)
    ]


def _overlap(task: Task, hypothesis: str, references: Sequence[str]) -> Overlap:
    """As in sacrebleu: an n-gram counts as often as some reference has it, and the reference that
    is nearest in length sets the brevity penalty. ROUGE-L takes the best reference."""
    written, *gold = (tokenize(text, task) for text in (hypothesis, *references))
    counts: list[float] = []
    for n in (1, 2):
        found = _ngrams(written, n)
        allowed = functools.reduce(operator.or_, (_ngrams(each, n) for each in gold))
        counts += (found & allowed).total(), found.total()
    nearest = min(map(len, gold), key=lambda length: (abs(length - len(written)), length))
    f1 = max(2 * _common_length(written, each) / max(len(written) + len(each), 1) for each in gold)
    return Overlap(*[*counts, nearest, f1])


def rule_overlap(hypothesis: str, references: Sequence[str]) -> Overlap:
    """In lower case, with the shortest reference for the brevity penalty."""
    shortest = min((len(tokenize(text, "nsc")) for text in references), default=0)
    return _overlap("nsc", hypothesis, references or [""])._replace(reference_length=shortest)


def overlap_scores(totals: Sequence[float]) -> dict[str, float]:
    """Cumulative corpus BLEU without smoothing, and mean ROUGE-L, from summed `Overlap`s."""
    total = Overlap(*totals)
    brevity = math.exp(min(0, 1 - total.reference_length / max(total.unigrams, 1)))
    unigram = total.matched_unigrams / max(total.unigrams, 1)
    bigram = total.matched_bigrams / max(total.bigrams, 1)
    return {
        "bleu1": 100 * brevity * unigram,
        "bleu2": 100 * brevity * math.sqrt(unigram * bigram),
        "rouge_l": 100 * total.lcs_f1 / max(total.outputs, 1),
    }


def distinct(hypotheses: Sequence[Tokens], n: int) -> float:
    ngrams = [ngram for tokens in hypotheses for ngram in _ngrams(tokens, n).elements()]
    return len(set(ngrams)) / max(len(ngrams), 1)


def _ngrams(tokens: Tokens, n: int) -> collections.Counter[tuple[str, ...]]:
    return collections.Counter(zip(*(tokens[start:] for start in range(n)), strict=False))


def _common_length(first: Tokens, second: Tokens) -> int:
    above = [0] * (len(second) + 1)
    for token in first:
        row = [0]
        for at, other in enumerate(second):
            row.append(above[at] + 1 if token == other else max(above[at + 1], row[at]))
        above = row
    return above[-1]
