"""Rules against GLUCOSE's own, when the model sees all of a story or lacks its middle."""

import collections
import itertools
from collections.abc import Sequence

from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io.files import hash_texts
from coins_jax.core.reporting.statistics import Section
from coins_jax.data.records import RELATIONS, Annotation, Story
from coins_jax.decoding.rules import RuleWriter
from coins_jax.evaluation import metrics

MIDDLE = {2, 3}
# The slots that each context lacks, given the one that the rules are about.
CONTEXTS = {
    "full": lambda slot: [],
    "one_missing": lambda slot: [*MIDDLE - {slot}],
    "two_missing": lambda slot: [*MIDDLE],
}
# For a sentence of a story: each annotator's Effect set, and each one's Cause set, as text.
References = dict[tuple[Story, int], list[list[str]]]


def references(held_out: Sequence[Annotation]) -> References:
    found: References = collections.defaultdict(lambda: [[], []])
    for each in held_out:
        if len(each.story.sentences) == 5 and each.slot in MIDDLE:
            sets = found[Story("", each.story.sentences), each.slot]
            for known, texts in zip(sets, (each.effect, each.cause), strict=True):
                known += [" ".join(texts)] * bool(texts)
    if not found or not all(any(sets[at] for sets in found.values()) for at in range(2)):
        raise UserError(
            "analyses.rule_quality needs held-out Effect and Cause rules about a third or fourth "
            "sentence of five; name more in data.glucose, or raise data.held_out"
        )
    return dict(found)


def section(writer: RuleWriter, gold: References, folder: Path, name: str) -> Section:
    """BLEU-1 by context and relation."""
    cases = list(itertools.product(CONTEXTS, range(2)))
    questions = [
        writer.sequencer.question(story, CONTEXTS[context](slot), slot, relation)
        for context, relation in cases
        for (story, slot), sets in gold.items()
        if sets[relation]
    ]
    written = iter(writer.write(questions, folder, name))
    counts = {
        f"{context}_{RELATIONS[relation]}": [
            metrics.rule_overlap(" ".join(next(written)) if sets[relation] else "", sets[relation])
            for sets in gold.values()
        ]
        for context, relation in cases
    }
    keys = [hash_texts([repr((story.key, slot, sets))]) for (story, slot), sets in gold.items()]
    return Section(keys=keys, counts=counts, whole={})
