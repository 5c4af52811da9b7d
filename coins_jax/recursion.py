"""The COINS recursion, Algorithm 1 of Paul and Frank (2021), as one scan on the device.

Each step writes rules, then the next sentence, and puts that sentence into the context. As
published there is one of each; the default recipe writes several and keeps the best.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from coins_jax import layouts
from coins_jax.core.nn import kernels
from coins_jax.core.parallel.mesh import on_each_device
from coins_jax.decoding import Fresh, generate
from coins_jax.decoding.beam import Hypotheses
from coins_jax.decoding.cache import ALONE, Lanes
from coins_jax.decoding.choice import Candidates, Chooser, Situation
from coins_jax.decoding.sampling import Sampling
from coins_jax.layouts import PAD, Layout, Limits, Markers, SentenceInput, joined
from coins_jax.models.backbone import Backbone


class Drafts(NamedTuple):
    """Incomplete stories. Step k fills a story's k-th missing slot; later steps skip the story.

    A missing slot holds nothing, or the tokens that its sentence has to start with.
    """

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


_SEARCH = "marks", "limit", "beam", "rules", "penalty", "banned", "lanes", "fresh"


@functools.partial(kernels.jit, static_argnames=_SEARCH)
def write(
    model: Backbone,
    prompts: Int[Array, "rows length"],
    marks: Markers,
    *,
    limit: int,
    beam: int,
    rules: bool,
    sampling: Sampling | None = None,
    known: Int[Array, "rows known"] | None = None,
    penalty: float = 0,
    banned: tuple[int, ...] = (),
    lanes: Lanes = ALONE,
    fresh: Fresh | None = None,
) -> Int[Array, "rows limit"]:
    """The best continuation of each prompt, or a sampled one, without `[END]`. See `generate`."""
    options: dict[str, Any] = {"penalty": penalty, "banned": banned, "lanes": lanes, "fresh": fresh}

    def search(model: Backbone, rows: dict[str, Any]) -> Hypotheses:
        return generate(model, marks=marks, limit=limit, beam=beam, rules=rules, **rows, **options)

    rows = {"prompts": prompts, "sampling": sampling, "known": known}
    best = on_each_device(search, model, rows).best(marks.end)
    if not rules:
        return best
    # A rule set that reached the limit was stopped inside a rule.
    whole = jax.vmap(lambda tokens: layouts.whole_rules(tokens, limit, marks))(best)
    return jnp.where(best[:, -1:] == PAD, best, whole)


@dataclasses.dataclass(frozen=True)
class Stepper:
    """The two halves of a step, for a batch inside jit. A method can replace either.

    With a `chooser`, a story has a row for each candidate. A row of padding needs no output.
    """

    marks: Markers
    limits: Limits
    shown: SentenceInput = "full"
    chooser: Chooser | None = None

    @property
    def layout(self) -> Layout:
        return self.chooser.wording if self.chooser else Layout(self.marks)

    def rules(
        self, model: Backbone, prompts: Int[Array, "rows length"]
    ) -> Int[Array, "rows limit"]:
        return write(model, prompts, self.marks, **self.rule_search(prompts))

    def sentence(
        self,
        model: Backbone,
        prompts: Int[Array, "rows length"],
        slots: Int[Array, "rows slots width"],
    ) -> Int[Array, "rows limit"]:
        """`slots` hold the sentences that are given or already written."""
        return write(model, prompts, self.marks, **self.sentence_search(slots))

    def rule_search(self, prompts: Int[Array, "rows length"]) -> dict[str, Any]:
        search = {"limit": self.limits.rules, "beam": self.limits.for_rules, "rules": True}
        return search | (self.chooser.search(prompts, rules=True) if self.chooser else {})

    def sentence_search(self, slots: Int[Array, "rows slots width"]) -> dict[str, Any]:
        limits = self.limits
        search = {"limit": limits.sentence, "beam": limits.beam, "rules": False}
        if not self.chooser:
            return search | {"penalty": limits.repeat_penalty}
        return search | self.chooser.search(lax.collapse(slots, 1), rules=False)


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
    now: Situation,
    stepper: Stepper,
    *,
    context_length: int,
    count: int,
    sampling: Sampling | None,
) -> Candidates:
    """One step alone, with at least `count` candidates. They are sampled, if so wanted."""
    marks = stepper.marks

    def step(models: tuple[Backbone, Backbone], rows: tuple[Situation, Sampling | None]) -> Any:
        now, sampling = rows

        def drawing(part: int, rows: int) -> dict[str, Any]:
            return (
                {"sampling": sampling.split(part, rows), "beam": 1, "penalty": 0}
                if sampling
                else {}
            )

        def write_rules(prompts: Array) -> Array:
            search = stepper.rule_search(prompts) | drawing(1, len(prompts))
            return write(models[0], prompts, marks, **search)

        def search(prompts: Array, slots: Array) -> Hypotheses:
            options = stepper.sentence_search(slots)
            if not stepper.chooser:
                options |= {"beam": max(count, options["beam"]), "keep": count}
            return generate(models[1], prompts, marks, **options | drawing(0, len(prompts)))

        prompts = _rule_prompts(stepper, context_length, now)
        if stepper.chooser:
            writers = write_rules, lambda *inputs: search(*inputs).best(marks.end)
            return stepper.chooser.candidates(
                now, prompts, *writers, models[1], stepper.shown, context_length
            )
        rules, prompts = _inference_step(stepper, context_length, write_rules, now, prompts)
        tokens, scores = search(joined(prompts, starts := now.starts(prompts)), now.slots)
        written = jnp.where(tokens == marks.end, PAD, tokens)
        sentences = jax.vmap(joined, (None, 1, None), 1)(starts, written, stepper.limits.sentence)
        return Candidates(rules[:, None].repeat(scores.shape[1], 1), sentences, scores)

    return on_each_device(step, (rule_model, sentence_model), (now, sampling))


def _rule_prompts(
    stepper: Stepper, context_length: int, now: Situation
) -> Int[Array, "stories 2 length"]:
    slot_count, width = now.slots.shape[1:]
    room = context_length + width + stepper.layout.markup(slot_count)

    def both(slots: Array, missing: Array) -> Int[Array, "2 length"]:
        subjects = layouts.rule_subjects(slots, missing)
        prompts = (stepper.layout.rule_prompt(slots, missing, subjects[r], r) for r in range(2))
        return jnp.stack([layouts.squeeze(prompt, room) for prompt in prompts])

    return jax.vmap(both)(now.slots, now.missing)


def _inference_step(
    stepper: Stepper,
    context_length: int,
    write_rules: Callable[[Array], Array],
    now: Situation,
    prompts: Int[Array, "stories 2 length"],
) -> tuple[Int[Array, "stories 2 rule_limit"], Int[Array, "stories length"]]:
    """Lines 5 to 7, as published. Returns the rules and the sentence's prompt."""
    slots, missing, forced, is_forced = now

    def sentence_prompt(slots: Array, missing: Array, rules: Array) -> Int[Array, " length"]:
        prompt = stepper.layout.sentence_prompt(slots, missing, list(rules), stepper.shown)
        return layouts.squeeze(prompt, context_length + 2 * stepper.limits.rules + 3)

    present = jax.vmap(layouts.rule_subjects)(slots, missing) >= 0
    rules = write_rules(
        lax.collapse(jnp.where((present & ~is_forced)[..., None], prompts, PAD), 0, 2)
    )
    rules = jnp.where((present & is_forced)[..., None], forced, rules.reshape(forced.shape))
    wanted = jax.vmap(sentence_prompt)(slots, missing, rules)
    return rules, jnp.where(missing.any(1, keepdims=True), wanted, PAD)


def _scan(
    stepper: Stepper,
    context_length: int,
    memory: bool,
    models: tuple[Backbone, Backbone],
    drafts: Drafts,
) -> Steps:
    (rule_model, sentence_model), (stories, _, width) = models, drafts.slots.shape
    write_rules = functools.partial(stepper.rules, rule_model)
    write_sentence = functools.partial(stepper.sentence, sentence_model)

    def step(known: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[tuple, Steps]:
        (slots, missing), now = known, Situation(*known, *given)
        prompts = _rule_prompts(stepper, context_length, now)
        if stepper.chooser:
            found = stepper.chooser.candidates(
                now,
                prompts,
                write_rules,
                write_sentence,
                sentence_model,
                stepper.shown,
                context_length,
            )
            rules, sentence = (
                each[jnp.arange(stories), found.scores.argmax(1)] for each in found[:2]
            )
        else:
            rules, wanted = _inference_step(stepper, context_length, write_rules, now, prompts)
            # Line 8: the generation step.
            starts = now.starts(wanted)
            written = write_sentence(joined(wanted, starts), slots)
            sentence = joined(starts, written, written.shape[1])

        # Line 13: the sentence fills the first missing slot.
        filled = missing & (jnp.cumsum(missing, axis=1) == 1)
        padded = jnp.pad(sentence, ((0, 0), (0, width - sentence.shape[1])), constant_values=PAD)
        slots = jnp.where(filled[..., None], padded[:, None], slots)

        remembered = None
        if memory:
            states = _rule_states(rule_model, *(lax.collapse(a, 0, 2) for a in (prompts, rules)))
            mask = (rules != PAD).reshape(stories, -1)
            remembered = Memory(states.reshape(*mask.shape, -1), mask)
        return (slots, missing & ~filled), Steps(sentence, rules, remembered)

    def idle(known: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[tuple, Steps]:
        mask = jnp.zeros((stories, 2 * stepper.limits.rules), bool)
        empty = Memory(jnp.zeros((*mask.shape, rule_model.config.width)), mask) if memory else None
        sentence = jnp.full((stories, stepper.limits.sentence), PAD, jnp.int32)
        return known, Steps(sentence, jnp.full_like(given[0], PAD), empty)

    by_step = drafts.forced.swapaxes(0, 1), drafts.is_forced.swapaxes(0, 1)
    _, steps = lax.scan(
        lambda known, given: lax.cond(known[1].any(), step, idle, known, given),
        (drafts.slots, drafts.missing),
        by_step,
    )
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps)
