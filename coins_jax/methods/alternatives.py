"""Several completions of a story: the n best by a beam over its steps, or n samples."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from coins_jax.core.configs import Amount, Count, Range
from coins_jax.core.errors import UserError
from coins_jax.core.io.files import hash_texts
from coins_jax.core.progress import Bar
from coins_jax.core.training.batching import map_in_batches
from coins_jax.data.records import Story
from coins_jax.decoding.choice import Situation
from coins_jax.decoding.completion import to_drafts
from coins_jax.decoding.sampling import Sampling
from coins_jax.decoding.workloads import within_memory
from coins_jax.layouts import PAD
from coins_jax.methods.base import Completion, Step, to_completion
from coins_jax.methods.coins import Coins
from coins_jax.recursion import branch

# Sampling is greedy long before this, and below it logits overflow.
COLDEST = 1e-6


@dataclasses.dataclass(frozen=True)
class Search:
    n_best: Annotated[int, Range(1, 21)] = 1
    # 0 searches; more samples rules and sentences.
    temperature: Annotated[float, Range(0, 1000)] = 0.0
    top_p: Amount = 1.0
    seed: Count = 0

    def __post_init__(self) -> None:
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p={self.top_p} is not allowed; give more than 0 and at most 1")
        if not self.temperature and (self.top_p, self.seed) != (1, 0):
            raise UserError("top_p and seed are for sampling; give a temperature too, such as 1")


class _Draft(NamedTuple):
    # Which story of the batch, and which of its samples.
    origin: tuple[int, int]
    # With the sentences written so far.
    story: Story
    steps: tuple[Step, ...] = ()
    log_probability: float = 0
    tokens: int = 0

    @property
    def score(self) -> float:
        return self.log_probability / self.tokens

    def after(self, step: Step, score: float, tokens: int) -> "_Draft":
        story = self.story.with_next(step["sentence"])
        total = self.log_probability + score * tokens
        return _Draft(self.origin, story, (*self.steps, step), total, self.tokens + tokens)


def _sampling(search: Search, drafts: Sequence[_Draft], rows: int) -> Sampling:
    """By content, so that a story's samples do not depend on where in the input it stands."""
    facts = ([search.seed, d.origin[1], d.story.sentences, d.story.missing] for d in drafts)
    bits = [np.frombuffer(bytes.fromhex(hash_texts(map(repr, each))), "<u4") for each in facts]
    keys = jax.random.wrap_key_data(jnp.asarray(np.resize(bits, (rows, 2))), impl="threefry2x32")
    temperature, top_p = (
        jnp.full(rows, x) for x in (max(search.temperature, COLDEST), search.top_p)
    )
    return Sampling(keys, temperature, top_p)


@within_memory
def complete(method: Coins, search: Search, stories: Sequence[Story], _: int) -> list[Completion]:
    """Each story's best completion, with its `score` and its `alternatives`."""
    samples, count = (search.n_best, 1) if search.temperature else (1, search.n_best)
    stepper = method.make_stepper(least=count)
    beam = method.settings.choice.candidates if stepper.chooser else method.settings.limits.beam

    def extend(drafts: Sequence[_Draft], rows: int) -> list[list[_Draft]]:
        partial = [draft.story for draft in drafts]
        arrays, context = to_drafts(method.sequencer, partial, rows, [s.steered for s in partial])
        now = Situation(arrays.slots, arrays.missing, arrays.forced[:, 0], arrays.is_forced[:, 0])
        sampling = _sampling(search, drafts, rows) if search.temperature else None
        options = {"context_length": context, "count": count, "sampling": sampling}
        found = jax.device_get(branch(*method.models, now, stepper, **options))
        return [
            [
                draft.after(
                    method.step(draft.story, draft.story.steered[0], sets, tokens),
                    float(score),
                    # A chooser's score is for the step, and a search's for each of its tokens.
                    1 if stepper.chooser else int((tokens != PAD).sum()) + 1,
                )
                for sets, tokens, score in zip(*(each[row] for each in found), strict=True)
                if np.isfinite(score)
            ]
            for row, draft in enumerate(drafts)
        ]

    kept = {
        (at, sample): [_Draft((at, sample), story)]
        for at, story in enumerate(stories)
        for sample in range(samples)
    }
    while live := [draft for drafts in kept.values() for draft in drafts if draft.story.missing]:
        # A wider beam takes more memory a row.
        size = max(1, method.batch_size(stories) * beam // max(count, beam))
        extended = map_in_batches(
            extend,
            live,
            size=lambda d: method.size(d.story),
            batch_size=size,
            bar=Bar(disable=True),
        )
        kept |= {draft.origin: [] for draft in live}
        for draft in sorted((d for drafts in extended for d in drafts), key=lambda d: -d.score):
            better = kept[draft.origin]
            # Other tokens can spell the same text.
            if len(better) < count and all(d.story != draft.story for d in better):
                better.append(draft)

    completions = []
    for at, story in enumerate(stories):
        drafts = sorted((d for n in range(samples) for d in kept[at, n]), key=lambda d: -d.score)
        best, *others = (to_completion(story, d.steps) | {"score": d.score} for d in drafts)
        completions.append(best | {"alternatives": others})
    return completions
