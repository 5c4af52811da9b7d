"""Beam search and the whole recursion, beside the same work on the peer's search."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import foretelling
import numpy as np
import searches
from contest import TRIAL, Contest, Runner
from inputs import DEVICE, FORETELL, SMOLLM2, Inputs
from searches import Search
from tqdm import tqdm

from coins_jax import layouts, methods
from coins_jax.core.nn.work import Work
from coins_jax.core.training.batching import map_in_batches
from coins_jax.core.workflow.hub import STARTER
from coins_jax.data.records import RELATIONS, Story
from coins_jax.decoding import rules
from coins_jax.inputs.sequences import Sequencer, View
from coins_jax.layouts import PAD, unpad
from coins_jax.methods.base import Completion
from coins_jax.recursion import write

PROMPTS, NEW_TOKENS, STORIES = 32, 24, 32


def beam(inputs: Inputs) -> Contest:
    method, params = inputs.coins()
    sequencer, width = method.sequencer, method.settings.limits.beam
    # With a token that GPT-2 never writes as the end, every sequence runs to the limit.
    marks = dataclasses.replace(sequencer.marks, end=sequencer.marks.eos)
    banned = [token for token in marks.added if token != marks.end]
    model = method.backbones.config.for_decoding(params)

    def prompts(number: int) -> list[np.ndarray]:
        views = [sequencer.view(s, s.missing) for s in inputs.stories[number * PROMPTS :][:PROMPTS]]
        return sorted((sequencer.rule_prompt(view, 1, 0) for view in views), key=len)

    def search(number: int, limit: int) -> list[list[int]]:
        batch = layouts.stack(prompts(number), (PROMPTS, 128))
        return write(model, batch, marks, limit=limit, beam=width, rules=False).tolist()

    def peer(search: Search, number: int) -> list[list[int]]:
        return [
            row.tolist() for row in search(prompts(number), width, NEW_TOKENS, marks.end, banned)
        ]

    def compare(mine: list[list[int]], theirs: list[list[int]]) -> str:
        # Our last new token is the end and the peer's is free, which can favour another beam.
        same = sum(a[:12] == b[:12] for a, b in zip(mine, theirs, strict=True))
        return f"{same} of {PROMPTS} outputs start with the same 12 tokens"

    def flops(number: int) -> float:
        generated = PROMPTS * NEW_TOKENS * width
        tokens = sum(map(len, prompts(number))) - PROMPTS + generated
        return Work(tokens, generated).forward_flops(method.shapes())

    def settings() -> Mapping[str, Runner]:
        found = searches.settings(method.backbones.config, params, inputs.scratch)
        return {name: functools.partial(peer, each) for name, each in found.items()}

    ours = functools.partial(search, limit=NEW_TOKENS - 1)
    return Contest("prompts/s", PROMPTS, ours, settings, compare, flops, int8=model.config.int8)


def _peer_loop(
    sequencer: Sequencer, rule_search: Search, sentence_search: Search, stories: Sequence[Story]
) -> list[list[str]]:
    """The recursion on the host, each step for all stories at once. It returns the first rules."""
    marks, limits = sequencer.marks, sequencer.limits
    views = [sequencer.view(story.without_gold(), story.missing) for story in stories]
    views = [
        View(np.pad(s, [(0, 0), (0, limits.sentence)], constant_values=PAD), m) for s, m in views
    ]
    not_in_rules = [token for token in marks.added if token != marks.rule]
    steps = []
    while live := [view for view in views if view.missing.any()]:
        prompts = [
            sequencer.rule_prompt(v, *request) for v in live for request in rules.requests(v)
        ]
        rule_sets = [
            layouts.whole_rules(tokens, limits.rules, marks)
            if len(tokens) == limits.rules
            else tokens
            for tokens in rule_search(
                prompts, limits.for_rules, limits.rules, marks.end, not_in_rules
            )
        ]
        steps.append(rule_sets)
        sets = iter(rule_sets)
        prompts = [
            unpad(sequencer.layout.sentence_prompt(*v, [next(sets), next(sets)])) for v in live
        ]
        written = sentence_search(prompts, limits.beam, limits.sentence, marks.end, marks.added)
        for (slots, missing), tokens in zip(live, written, strict=True):
            slots[missing.argmax(), : len(tokens)], missing[missing.argmax()] = tokens, False
    return list(map(sequencer.vocabulary.decode_rules, steps[0]))


def recursion(inputs: Inputs, count: int = 0) -> Contest:
    count = count or STORIES
    if inputs.data:
        method = methods.load(inputs.trained, dtype=inputs.dtype)
        params = method.params
    else:
        (method, random), params = inputs.coins(), lambda name: random
        method.models = (method.backbones.config.for_decoding(random),) * 2

    if method.settings.recipe != "paper":
        return foretelling.contest(inputs, method, params, count)

    is_long = count > 1 and DEVICE == "cpu"
    written: dict[int, list[Completion]] = {}

    def stories(number: int) -> list[Story]:
        return inputs.stories[number * count :][:count]

    def ours(number: int) -> list[list[str]]:
        rows = method.batch_size(stories(number))
        if number == TRIAL and is_long:
            # One story in a batch of the real shape compiles the real program.
            return method.complete(stories(number)[:1], min(rows, count))
        options = {"size": method.size, "batch_size": rows, "bar": tqdm(disable=True)}
        written[number] = map_in_batches(method.complete, stories(number), **options)
        return [found["steps"][0][kind] for found in written[number] for kind in RELATIONS]

    def flops(number: int) -> float:
        """The least that these outputs need: each prompt, and a full beam up to each one's end."""
        limits, tokens, generated = method.settings.limits, 0, 0
        for story, found in zip(stories(number), written[number], strict=True):
            sets = [(step["effect"], step["cause"]) for step in found["steps"]]
            whole = dataclasses.replace(story, sentences=tuple(found["story"]))
            for name, examples in method.sequencer.joint_examples(whole, sets).items():
                for prompt, target in itertools.chain(*examples):
                    tokens += len(prompt) - 1
                    generated += len(target) * (limits.for_rules if name == "rule" else limits.beam)
        return Work(tokens + generated, generated).forward_flops(method.backbones.config.shapes)

    def peer(rule_search: Search, sentence_search: Search, number: int) -> list[list[str]]:
        return _peer_loop(method.sequencer, rule_search, sentence_search, stories(number))

    def settings() -> Mapping[str, Runner]:
        rule, sentence = (
            searches.settings(method.backbones.config, params(name), inputs.scratch)
            for name in method.model_names
        )

        def runner(name: str, number: int) -> list[list[str]]:
            if number == TRIAL and is_long:
                # Rules take nearly all the time, and their first steps tell the settings apart.
                views = [
                    method.sequencer.view(story, story.missing) for story in stories(number)[:32]
                ]
                prompts = [method.sequencer.rule_prompt(view, 1, 0) for view in views]
                return rule[name](
                    prompts, method.settings.limits.for_rules, 16, method.sequencer.marks.end, []
                )
            return peer(rule[name], sentence[name], number)

        return {name: functools.partial(runner, name) for name in rule}

    def compare(mine: list[list[str]], theirs: list[list[str]]) -> str:
        # The peer has no penalty for repeats, so the two part at the first sentence.
        return f"{sum(map(list.__eq__, mine, theirs))} of {len(mine)} first rule sets are the same"

    return Contest(
        "stories/s",
        count,
        ours,
        settings,
        compare,
        flops,
        int8=method.backbones.config.int8,
    )


def recursion_one(inputs: Inputs) -> Contest:
    return recursion(inputs, 1)


def starter(inputs: Inputs, count: int = 0) -> Contest:
    shipped = dataclasses.replace(inputs, trained=STARTER, changes=FORETELL, shape=SMOLLM2)
    return recursion(shipped, count)


def starter_one(inputs: Inputs) -> Contest:
    return starter(inputs, 1)
