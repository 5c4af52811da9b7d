"""Rule sets for whole stories: which a story needs, and decoding them outside the recursion."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils.epath import Path

from coins_jax import layouts
from coins_jax.core.batching import bucket
from coins_jax.data.records import Story
from coins_jax.data.silver import RuleSets
from coins_jax.gpt2 import GPT2
from coins_jax.layouts import Tokens
from coins_jax.recursion import write
from coins_jax.run import Run
from coins_jax.sequences import Sequencer, StepRules, View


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


def write_batch(
    run: Run, model: GPT2, beam: int, prompts: Sequence[Tokens], rows: int
) -> list[list[str]]:
    padded = layouts.stack(prompts, (rows, bucket(max(map(len, prompts)), 128)))
    limit = run.settings.limits.rules
    written = write(model, padded, run.vocabulary.marks, limit=limit, beam=beam, rules=True)
    return [run.vocabulary.decode_rules(row) for row in np.asarray(written)[: len(prompts)]]


def write_rules(
    run: Run, model: GPT2, prompts: Sequence[Tokens], beam: int, folder: Path, name: str
) -> list[list[str]]:
    work = functools.partial(write_batch, run, model, beam)
    return run.decode(work, prompts, len, folder, name, unit="set", rows_per_story=2)
