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
from coins_jax.inputs.sequences import Sequencer, StepRules, View
from coins_jax.layouts import Limits, Tokens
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


class RuleWriter(NamedTuple):
    sequencer: Sequencer
    model: Backbone
    beam: int
    batches: Batches

    def batch_size(self, prompts: Sequence[Tokens]) -> int:
        longest = max(map(len, prompts), default=0)
        return self.batches.per_host(searches(self.beam, self.sequencer.limits, longest), 2)

    @within_memory
    def write_batch(self, prompts: Sequence[Tokens], rows: int) -> list[list[str]]:
        padded = layouts.stack(prompts, (rows, bucket(max(map(len, prompts)), PROMPT)))
        vocabulary, limit = self.sequencer.vocabulary, self.sequencer.limits.rules
        found = write(self.model, padded, vocabulary.marks, limit=limit, beam=self.beam, rules=True)
        return [vocabulary.decode_rules(row) for row in np.asarray(found)[: len(prompts)]]

    def write(self, prompts: Sequence[Tokens], folder: Path, name: str) -> list[list[str]]:
        """On all hosts, going on from what the stage's `folder` holds under `name`."""
        folder, rows = folder / SHARDS / name, self.batch_size(prompts)
        return shards.map_items(
            self.write_batch, prompts, folder, size=len, batch_size=rows, unit="set"
        )
