"""The recursion's way in and out: stories to padded arrays, and its arrays to records."""

from collections.abc import Sequence

import jax
import numpy as np

from coins_jax import layouts
from coins_jax.core.training.batching import bucket
from coins_jax.data.records import Story
from coins_jax.decoding.workloads import Workload, within_memory
from coins_jax.inputs.sequences import Sequencer, StepRules
from coins_jax.layouts import PAD
from coins_jax.models.backbone import Backbone
from coins_jax.recursion import Drafts, Stepper, Steps, recurse

# The smallest buckets hold nearly every five-sentence story. Spare room costs no arithmetic.
SLOTS, CONTEXT = 8, 160
# So few stories have someone waiting for them. They get room that spares other lengths a compile.
FEW, ROOMY_SLOTS, ROOMY_CONTEXT = 4, 16, 640


def slot_width(tokens: int) -> int:
    return bucket(tokens, 48)


def to_drafts(
    sequencer: Sequencer, stories: Sequence[Story], rows: int, forced: Sequence[Sequence[StepRules]]
) -> tuple[Drafts, int]:
    """One batch, filled up to `rows`, and a bound on the length of its contexts.

    `forced[story][step]` holds Effect and Cause rules to use; None leaves a set to the rule model.
    """
    stories = [story.without_gold() for story in stories]
    rows, limits = max(rows, len(stories)), sequencer.limits
    context, width = np.max([sequencer.sizes(story) for story in stories], axis=0).tolist()
    least = (ROOMY_SLOTS, ROOMY_SLOTS, ROOMY_CONTEXT) if rows <= FEW else (SLOTS, 1, CONTEXT)
    longest = np.max([(len(story.sentences), len(story.missing)) for story in stories], axis=0)
    slot_count, step_count, context = map(bucket, [*longest.tolist(), context], least)

    slots = np.full((rows, slot_count, slot_width(width)), PAD, np.int32)
    missing = np.zeros(slots.shape[:2], bool)
    for row, story in enumerate(stories):
        starts = dict(story.starts)
        texts = (text or starts.get(slot, "") for slot, text in enumerate(story.sentences))
        slots[row] = layouts.stack([*map(sequencer.vocabulary.encode, texts)], slots[row].shape)
        missing[row, list(story.missing)] = True
    rules = np.full((rows, step_count, 2, limits.rules), PAD, np.int32)
    is_forced = np.zeros(rules.shape[:3], bool)
    for row, steps in enumerate(forced):
        for step, sets in enumerate(steps):
            rules[row, step] = layouts.stack(
                [*map(sequencer.rule_set, sets, range(2))], (2, limits.rules)
            )
            is_forced[row, step] = [texts is not None for texts in sets]
    return Drafts(*jax.device_put((slots, missing, rules, is_forced))), context


def searches(stepper: Stepper, gaps: int, context: int, sentence: int) -> list[Workload]:
    """The recursion's, for a story of these sizes. A rule set is taken to fill half its limit."""
    limits, chooser = stepper.limits, stepper.chooser
    given, width = context - gaps * limits.sentence, bucket(context, CONTEXT)
    rule_width, sentence_width = width + slot_width(sentence) + 1, width + 2 * limits.rules + 3

    def of_step(known: int) -> list[Workload]:
        if not chooser:
            return [
                Workload(2, known + given // 3, rule_width, limits.for_rules, limits.rules),
                Workload(1, known + limits.rules, sentence_width, limits.beam, limits.sentence),
            ]
        count, extra = chooser.sentence_lanes
        scored = (count - 1) * (limits.sentence + slot_width(sentence))
        return [
            Workload(1, known + given // 3, rule_width, count, limits.rules),
            Workload(
                1, known + count * limits.rules // 2, sentence_width + extra, count, limits.sentence
            ),
            Workload(1, known + count * 2 * given // 3, width + scored, count, 0),
        ]

    return [each for known in range(given, context, limits.sentence) for each in of_step(known)]


@within_memory
def run_recursion(
    rule_model: Backbone,
    sentence_model: Backbone,
    sequencer: Sequencer,
    stories: Sequence[Story],
    *,
    rows: int = 0,
    forced: Sequence[Sequence[StepRules]] = (),
    memory: bool = False,
    stepper: Stepper | None = None,
) -> Steps:
    """Completes one batch, and returns NumPy arrays for its stories."""
    drafts, context = to_drafts(sequencer, stories, rows, forced)
    stepper = stepper or Stepper(sequencer.marks, sequencer.limits)
    steps = recurse(
        rule_model, sentence_model, drafts, stepper, context_length=context, memory=memory
    )
    most = max(len(story.missing) for story in stories)
    return jax.tree.map(lambda array: np.asarray(array)[: len(stories), :most], steps)
