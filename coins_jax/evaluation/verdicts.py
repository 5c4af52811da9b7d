"""Whether the written sentences belong in their story. docs/metrics.md gives the method.

The limits and the score's weights were chosen on the first halves of benchmarks/judging.py.
"""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from coins_jax.data.records import Story
from coins_jax.evaluation.completions import gaps
from coins_jax.evaluation.judge_models import Inference, Models, Pair, Sentences

Kind = Literal["empty", "restates", "contradicts", "strays", "no_bridge"]
Vectors = Mapping[str, Float[np.ndarray, " width"]]

# Cosines: from which two sentences say the same, and below which one cannot restate the other.
SAME, RELATED = 0.85, 0.3
# Probabilities. Events undo what came before them, so only a flat contradiction of that counts.
ENTAILED, BY_THE_LAST, BY_THE_GAP, BY_THE_START = 0.5, 0.5, 0.9, 0.99
# Nats.
LEAST_LINK, FULL_LINK, LEAST_BRIDGE = 4.0, 15.0, -1.0
FLUENCY = 0.15
# How many sentences away another is still compared, so that time grows only with the length.
REACH = 8


class Fault(NamedTuple):
    slot: int
    kind: Kind


class Verdict(NamedTuple):
    faults: list[Fault]
    bridge: float
    score: float


class _Claim(NamedTuple):
    """A fault, if the inference model is surer of it than `limit`."""

    fault: Fault
    pair: Pair
    limit: float


class _Gain(NamedTuple):
    """How much likelier the last sentence is in one text than in another; a fault below `least`."""

    fault: Fault
    texts: tuple[Sentences, Sentences]
    least: float


def _neighbours(story: Story, vectors: Vectors) -> Iterator[tuple[int, int, float]]:
    """Each written sentence, an earlier or a given one, and their cosine."""
    texts = story.sentences
    for slot in story.missing:
        for other in range(max(0, slot - REACH), min(len(texts), slot + REACH + 1)):
            if other < slot or other not in story.missing:
                yield slot, other, float(vectors[texts[slot]] @ vectors[texts[other]])


def _claims(story: Story, vectors: Vectors) -> Iterator[_Claim]:
    texts = story.sentences
    for slot, other, cosine in _neighbours(story, vectors):
        if RELATED < cosine < SAME:
            yield _Claim(Fault(slot, "restates"), (texts[other], texts[slot]), ENTAILED)
            if other > slot:
                yield _Claim(Fault(slot, "restates"), (texts[slot], texts[other]), ENTAILED)
    for slot in filter(None, story.missing):
        start = " ".join(texts[max(0, slot - REACH) : slot])
        yield _Claim(Fault(slot, "contradicts"), (start, texts[slot]), BY_THE_START)
    for gap in (gap for gap in gaps(story) if gap.stop < len(texts)):
        fault, written = Fault(gap[-1], "contradicts"), texts[gap.start : gap.stop][-REACH:]
        yield _Claim(fault, (written[-1], texts[gap.stop]), BY_THE_LAST)
        yield _Claim(fault, (" ".join(written), texts[gap.stop]), BY_THE_GAP)


def _gains(story: Story) -> Iterator[_Gain]:
    texts = story.sentences
    for slot in filter(None, story.missing):
        yield _Gain(Fault(slot, "strays"), (texts[: slot + 1], (texts[slot],)), LEAST_LINK)
    for gap in (gap for gap in gaps(story) if gap.stop < len(texts)):
        with_gap, without = texts[: gap.stop + 1], (*texts[: gap.start], texts[gap.stop])
        # With nothing before the gap, its bridge is the next sentence's link.
        least = LEAST_BRIDGE if gap.start else LEAST_LINK
        yield _Gain(Fault(gap[-1], "no_bridge"), (with_gap, without), least)


def _verdict(
    story: Story,
    vectors: Vectors,
    inferences: Mapping[Pair, Inference],
    likelihoods: Mapping[Sentences, float],
) -> Verdict:
    faults = {
        Fault(slot, "restates") for slot, _, cosine in _neighbours(story, vectors) if cosine >= SAME
    }
    doubts = dict.fromkeys(story.missing, 0.0)
    for fault, pair, limit in _claims(story, vectors):
        entailed, contradicted = inferences[pair]
        if fault.kind == "contradicts":
            doubts[fault.slot] = max(doubts[fault.slot], contradicted)
        if (entailed if fault.kind == "restates" else contradicted) > limit:
            faults.add(fault)
    nats = {}
    for fault, (text, control), least in _gains(story):
        nats[fault] = likelihoods[text] - likelihoods[control]
        if nats[fault] < least:
            faults.add(fault)

    # An opening has only its bridge, and an ending only its link.
    bridges = [
        nats.get(Fault(gap[-1], "no_bridge"), nats.get(Fault(gap[0], "strays"), 0))
        for gap in gaps(story)
    ]

    def points(slot: int) -> float:
        link = min(nats.get(Fault(slot, "strays"), bridges[0]), FULL_LINK)
        doubt = np.clip(doubts[slot], 1e-4, 1 - 1e-4)
        return link * (Fault(slot, "restates") not in faults) - float(np.log(doubt / (1 - doubt)))

    least_likely = min(likelihoods[story.sentences[: slot + 1]] for slot in story.missing)
    score = statistics.mean(map(points, story.missing)) + FLUENCY * least_likely
    return Verdict(sorted(faults), statistics.mean(bridges), score)


def judge(stories: Sequence[Story], models: Models) -> list[Verdict]:
    """Their missing slots hold what was written. An empty sentence is a fault and earns nothing."""
    kept = [[slot for slot, text in enumerate(story.sentences) if text] for story in stories]
    filled = list(map(_only, stories, kept))
    vectors = models.vectors(text for story in filled for text in story.sentences)
    inferences = models.inferences(c.pair for story in filled for c in _claims(story, vectors))
    likelihoods = models.log_probabilities(
        t for story in filled for g in _gains(story) for t in g.texts
    )

    def verdict(whole: Story, story: Story, slots: list[int]) -> Verdict:
        faults = [Fault(slot, "empty") for slot in whole.unknown]
        if not story.missing:
            return Verdict(faults, 0, 0)
        found = _verdict(story, vectors, inferences, likelihoods)
        faults += (Fault(slots[slot], kind) for slot, kind in found.faults)
        share = len(story.missing) / len(whole.missing)
        return Verdict(sorted(faults), found.bridge, min(found.score, share * found.score))

    return list(map(verdict, stories, filled, kept))


def _only(story: Story, slots: Sequence[int]) -> Story:
    missing = tuple(at for at, slot in enumerate(slots) if slot in story.missing)
    sentences = tuple(story.sentences[slot] for slot in slots)
    return dataclasses.replace(story, sentences=sentences, missing=missing)
