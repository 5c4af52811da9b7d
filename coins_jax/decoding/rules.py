"""Rule sets for whole stories: which a story needs, and decoding them outside the recursion."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils.epath import Path

from coins_jax import layouts
from coins_jax.core.parallel import shards
from coins_jax.core.training.batching import bucket
from coins_jax.core.workflow.stages import SHARDS
from coins_jax.data.records import Story
from coins_jax.data.silver import RuleSets
from coins_jax.decoding.workloads import PROMPT, Batches, Workload, within_memory
from coins_jax.inputs.sequences import Question, Sequencer, StepRules, View
from coins_jax.layouts import Limits
from coins_jax.models.backbone import Backbone
from coins_jax.recursion import write


class Request(NamedTuple):
    """A rule set to write: about which sentence of a story, and whether Effect (0) or Cause (1)."""

    slot: int
    relation: int


def requests(view: View) -> list[Request]:
    return [Request(slot, relation) for relation, slot in enumerate(view.subjects) if slot >= 0]


def needed(sequencer: Sequencer, story: Story) -> list[Request]:
    """The silver rule sets that the story's steps use. One Cause set serves a whole gap."""
    return sorted({request for view in sequencer.steps(story) for request in requests(view)})


def by_step(sequencer: Sequencer, story: Story, sets: RuleSets) -> list[StepRules]:
    return [
        [sets.get((slot, relation)) for relation, slot in enumerate(view.subjects)]
        for view in sequencer.steps(story)
    ]


def searches(beam: int, limits: Limits, prompt: int) -> list[Workload]:
    return [Workload(1, prompt, bucket(prompt, PROMPT), beam, limits.rules)]


def length(question: Question) -> int:
    return len(question.prompt)


class RuleWriter(NamedTuple):
    sequencer: Sequencer
    model: Backbone
    beam: int
    batches: Batches

    def batch_size(self, questions: Sequence[Question]) -> int:
        longest = max(map(length, questions), default=0)
        return self.batches.per_host(searches(self.beam, self.sequencer.limits, longest), 2)

    @within_memory
    def write_batch(self, questions: Sequence[Question], rows: int) -> list[list[str]]:
        sequencer, prompts = self.sequencer, [each.prompt for each in questions]
        # Two questions may have one prompt, and a row of padding costs nothing.
        distinct = {prompt.tobytes(): prompt for prompt in prompts}
        padded = layouts.stack([*distinct.values()], (rows, bucket(max(map(len, prompts)), PROMPT)))
        search = {
            "limit": sequencer.limits.rules,
            "beam": self.beam,
            "banned": sequencer.layout.banned,
        }
        found = write(self.model, padded, sequencer.marks, rules=True, **search)
        answers = dict(zip(distinct, np.asarray(found), strict=False))
        return [
            sequencer.spell(answers[q.prompt.tobytes()], q.sentence, q.relation) for q in questions
        ]

    def write(self, questions: Sequence[Question], folder: Path, name: str) -> list[list[str]]:
        """On all hosts, going on from what the stage's `folder` holds under `name`."""
        folder, rows = folder / SHARDS / name, self.batch_size(questions)
        return shards.map_items(
            self.write_batch, questions, folder, size=length, batch_size=rows, unit="set"
        )
