"""BLEU, ROUGE-L and Distinct-N, as defined in docs/metrics.md."""

import collections
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from coins_jax.data.records import Task

Tokens = Sequence[str]
# The kind of counts that an `Overlap` of sentences is.
TEXT = "text"

_TOKEN = re.compile(r"\w+(?=n't\b)|n't\b|'(?:s|m|d|re|ve|ll)\b|\w+|[^\w\s]")


class Overlap(NamedTuple):
    """What BLEU and ROUGE-L need of one output and its reference. A corpus is their sum."""

    matched_unigrams: float
    unigrams: float
    matched_bigrams: float
    bigrams: float
    reference_length: float
    lcs_f1: float
    outputs: float = 1


def score(task: Task, hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """BLEU and ROUGE-L from 0 to 100 and Distinct-N from 0 to 1."""
    counts = [Overlap(0, 0, 0, 0, 0, 0, 0), *overlap_counts(task, hypotheses, references)]
    return overlap_scores(summed(counts)) | variety(task, hypotheses)


def summed(counts: Sequence[Sequence[float]]) -> list[float]:
    return list(map(math.fsum, zip(*counts, strict=True)))


def scorer(kind: str) -> Callable[[Sequence[float]], dict[str, float]]:
    """From summed counts to scores: of text, of a perplexity, or else the BLEU-1 of rules."""
    if kind == TEXT:
        return overlap_scores
    if kind.startswith("ppl"):
        # Capped where a float would overflow.
        return lambda totals: {kind: math.exp(min(totals[0] / totals[1], 700))}
    return lambda totals: {kind: overlap_scores(totals)["bleu1"]}


def variety(task: Task, hypotheses: Sequence[str]) -> dict[str, float]:
    written = [tokenize(text, task) for text in hypotheses]
    return {f"distinct{n}": distinct(written, n) for n in (2, 3)}


def tokenize(text: str, task: Task) -> list[str]:
    """NSC is scored in lower case."""
    return _TOKEN.findall((text.lower() if task == "nsc" else text).replace("\u2019", "'"))


def overlap_counts(
    task: Task, hypotheses: Sequence[str], references: Sequence[str]
) -> list[Overlap]:
    def overlap(written: Tokens, gold: Tokens) -> Overlap:
        unigrams, bigrams = _ngrams(written, 1), _ngrams(written, 2)
        return Overlap(
            matched_unigrams=(unigrams & _ngrams(gold, 1)).total(),
            unigrams=unigrams.total(),
            matched_bigrams=(bigrams & _ngrams(gold, 2)).total(),
            bigrams=bigrams.total(),
            reference_length=len(gold),
            lcs_f1=2 * _common_length(written, gold) / max(len(written) + len(gold), 1),
        )

    pairs = zip(hypotheses, references, strict=True)
    return [overlap(tokenize(written, task), tokenize(gold, task)) for written, gold in pairs]


def rule_overlap(hypothesis: str, references: Sequence[str]) -> Overlap:
    """Lower-cased unigrams. Each counts as often as some reference has it."""
    written, *gold = (_ngrams(tokenize(text, "nsc"), 1) for text in (hypothesis, *references))
    matched = sum(min(n, max(each[word] for each in gold)) for word, n in written.items())
    shortest = min((each.total() for each in gold), default=0)
    return Overlap(matched, written.total(), 0, 0, shortest, 0)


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
