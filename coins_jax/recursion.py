"""The COINS recursion, Algorithm 1 of Paul and Frank (2021), as one scan on the device.

Each step writes rules, then the next sentence, and puts that sentence into the context.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from coins_jax import layouts
from coins_jax.core.nn import kernels
from coins_jax.core.parallel.mesh import on_each_device
from coins_jax.decoding import generate
from coins_jax.decoding.beam import Hypotheses
from coins_jax.decoding.sampling import Sampling
from coins_jax.layouts import PAD, Limits, Markers, SentenceInput
from coins_jax.models.backbone import Backbone


class Drafts(NamedTuple):
    """Incomplete stories. Step k fills a story's k-th missing slot; later steps skip the story."""

    slots: Int[Array, "stories slots width"]
    missing: Bool[Array, "stories slots"]
    # Effect and Cause rules that replace the rule model's, where `is_forced`.
    forced: Int[Array, "stories steps 2 rule_limit"]
    is_forced: Bool[Array, "stories steps 2"]


class Memory(NamedTuple):
    """Mem_IR (line 10): the rule model's final states at the Effect, then the Cause tokens."""

    states: Float[Array, "stories steps 2*rule_limit width"]
    mask: Bool[Array, "stories steps 2*rule_limit"]


class Steps(NamedTuple):
    sentences: Int[Array, "stories steps sentence_limit"]
    rules: Int[Array, "stories steps 2 rule_limit"]
    memory: Memory | None


@functools.partial(kernels.jit, static_argnames=("marks", "limit", "beam", "rules", "penalty"))
def write(
    model: Backbone,
    prompts: Int[Array, "rows length"],
    marks: Markers,
    *,
    limit: int,
    beam: int,
    rules: bool,
    sampling: Sampling | None = None,
    penalty: float = 0,
) -> Int[Array, "rows limit"]:
    """The best continuation of each prompt, or a sampled one, without `[END]`."""

    def search(model: Backbone, rows: tuple[Array, Sampling | None]) -> Hypotheses:
        return generate(
            model,
            rows[0],
            marks,
            limit=limit,
            beam=beam,
            rules=rules,
            sampling=rows[1],
            penalty=penalty,
        )

    best = on_each_device(search, model, (prompts, sampling)).best(marks.end)
    if not rules:
        return best
    # A rule set that reached the limit was stopped inside a rule.
    whole = jax.vmap(lambda tokens: layouts.whole_rules(tokens, limit, marks))(best)
    return jnp.where(best[:, -1:] == PAD, best, whole)


@dataclasses.dataclass(frozen=True)
class Stepper:
    """The two halves of a step, for a batch inside jit. A method can replace either.

    A row of prompts that is all padding needs no output.
    """

    marks: Markers
    limits: Limits
    shown: SentenceInput = "full"

    def rules(
        self, model: Backbone, prompts: Int[Array, "rows length"]
    ) -> Int[Array, "rows limit"]:
        limit, beam = self.limits.rules, self.limits.for_rules
        return write(model, prompts, self.marks, limit=limit, beam=beam, rules=True)

    def sentence(
        self,
        model: Backbone,
        prompts: Int[Array, "stories length"],
        slots: Int[Array, "stories slots width"],
    ) -> Int[Array, "stories limit"]:
        """`slots` hold the sentences that are given or already written."""
        limit, beam, penalty = self.limits.sentence, self.limits.beam, self.limits.repeat_penalty
        return write(
            model, prompts, self.marks, limit=limit, beam=beam, rules=False, penalty=penalty
        )


def _rule_states(
    model: Backbone, prompts: Int[Array, "rows length"], rules: Int[Array, "rows limit"]
) -> Float[Array, "rows limit width"]:
    def states_of(row: tuple[Array, Array]) -> Float[Array, "limit width"]:
        prompt, written = row
        length = len(prompt) + len(written)
        tokens = jnp.maximum(layouts.squeeze(jnp.concatenate(row), length), 0)
        causal = jnp.tri(length, dtype=bool)
        states = model(tokens[None], jnp.arange(length)[None], causal[None])[0]
        at_rules = lax.dynamic_slice_in_dim(states, (prompt != PAD).sum(), len(written))
        return jnp.where((written != PAD)[:, None], at_rules, 0)

    return lax.map(states_of, (prompts, rules))


@functools.partial(kernels.jit, static_argnames=("stepper", "context_length", "memory"))
def recurse(
    rule_model: Backbone,
    sentence_model: Backbone,
    drafts: Drafts,
    stepper: Stepper,
    *,
    context_length: int,
    memory: bool = False,
) -> Steps:
    """Fills every missing slot. No context may grow beyond `context_length` tokens."""
    scan = functools.partial(_scan, stepper, context_length, memory)
    return on_each_device(scan, (rule_model, sentence_model), drafts)


@functools.partial(kernels.jit, static_argnames=("stepper", "context_length", "count"))
def branch(
    rule_model: Backbone,
    sentence_model: Backbone,
    drafts: Drafts,
    stepper: Stepper,
    *,
    context_length: int,
    count: int,
    sampling: Sampling | None,
) -> tuple[Int[Array, "stories 2 rule_limit"], Hypotheses]:
    """The first step alone: its rules and its `count` best sentences, or a sample of each."""
    marks, limits = stepper.marks, stepper.limits

    def step(
        models: tuple[Backbone, Backbone], rows: tuple[Drafts, Sampling | None]
    ) -> tuple[Array, Hypotheses]:
        (slots, missing, forced, is_forced), sampling = rows
        write_rules = functools.partial(stepper.rules, models[0])
        if sampling:
            keys = jax.vmap(lambda key: jax.random.split(key, 3))(sampling.keys)
            for_rules = Sampling(keys[:, 1:].ravel(), *(each.repeat(2) for each in sampling[1:]))
            write_rules = functools.partial(
                write,
                models[0],
                marks=marks,
                limit=limits.rules,
                beam=1,
                rules=True,
                sampling=for_rules,
            )
            sampling = sampling._replace(keys=keys[:, 0])
        _, rules, prompts = _inference_step(
            stepper, context_length, write_rules, (slots, missing), (forced[:, 0], is_forced[:, 0])
        )
        beam = 1 if sampling else max(count, limits.beam)
        return rules, generate(
            models[1],
            prompts,
            marks,
            limit=limits.sentence,
            beam=beam,
            rules=False,
            keep=count,
            sampling=sampling,
            penalty=0 if sampling else limits.repeat_penalty,
        )

    return on_each_device(step, (rule_model, sentence_model), (drafts, sampling))


def _inference_step(
    stepper: Stepper,
    context_length: int,
    write_rules: Callable[[Array], Array],
    known: tuple[Array, Array],
    given: tuple[Array, Array],
) -> tuple[Array, Int[Array, "stories 2 rule_limit"], Array]:
    """Lines 5 to 7. Returns the rule model's prompts, its rules, and the sentence's prompt."""
    (slots, missing), (forced, is_forced) = known, given
    marks, width = stepper.marks, slots.shape[2]

    def rule_prompts(story: Array, slots: Array, subjects: Array) -> Int[Array, "2 length"]:
        prompts = (layouts.rule_prompt(story, slots[subjects[r]], r, marks) for r in range(2))
        return jnp.stack([layouts.squeeze(p, context_length + width + 1) for p in prompts])

    def sentence_prompt(slots: Array, missing: Array, rules: Array) -> Int[Array, " length"]:
        prompt = layouts.sentence_prompt(slots, missing, list(rules), marks, stepper.shown)
        return layouts.squeeze(prompt, context_length + 2 * stepper.limits.rules + 3)

    story = jax.vmap(functools.partial(layouts.context, marks=marks))(slots, missing)
    subjects = jax.vmap(layouts.rule_subjects)(slots, missing)
    present = subjects >= 0

    prompts = lax.collapse(jax.vmap(rule_prompts)(story, slots, subjects), 0, 2)
    rules = write_rules(jnp.where((present & ~is_forced).reshape(-1, 1), prompts, PAD))
    rules = jnp.where((present & is_forced)[..., None], forced, rules.reshape(forced.shape))

    wanted = jax.vmap(sentence_prompt)(slots, missing, rules)
    return prompts, rules, jnp.where(missing.any(1, keepdims=True), wanted, PAD)


def _scan(
    stepper: Stepper,
    context_length: int,
    memory: bool,
    models: tuple[Backbone, Backbone],
    drafts: Drafts,
) -> Steps:
    (rule_model, sentence_model), (stories, _, width) = models, drafts.slots.shape
    write_rules = functools.partial(stepper.rules, rule_model)

    def step(known: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[tuple, Steps]:
        slots, missing = known
        prompts, rules, wanted = _inference_step(stepper, context_length, write_rules, known, given)
        # Line 8: the generation step.
        sentence = stepper.sentence(sentence_model, wanted, slots)

        # Line 13: the sentence fills the first missing slot.
        filled = missing & (jnp.cumsum(missing, axis=1) == 1)
        padded = jnp.pad(sentence, ((0, 0), (0, width - sentence.shape[1])), constant_values=PAD)
        slots = jnp.where(filled[..., None], padded[:, None], slots)

        remembered = None
        if memory:
            states = _rule_states(rule_model, prompts, lax.collapse(rules, 0, 2))
            mask = (rules != PAD).reshape(stories, -1)
            remembered = Memory(states.reshape(*mask.shape, -1), mask)
        return (slots, missing & ~filled), Steps(sentence, rules, remembered)

    by_step = drafts.forced.swapaxes(0, 1), drafts.is_forced.swapaxes(0, 1)
    _, steps = lax.scan(step, (drafts.slots, drafts.missing), by_step)
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps)
