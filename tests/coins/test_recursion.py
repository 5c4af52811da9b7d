"""The scan, against the method written out as a Python loop over PyTorch models with no cache."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from references import from_torch, plain_beam_search, torch_gpt2, torch_log_probs, vocabulary

from coins_jax import methods
from coins_jax.core import config_files
from coins_jax.core.parallel import mesh
from coins_jax.data.records import Story
from coins_jax.decoding.completion import run_recursion, to_drafts
from coins_jax.gpt2 import GPT2Config
from coins_jax.inputs.sequences import Sequencer
from coins_jax.layouts import Limits, unpad
from coins_jax.settings import Settings

LIMITS = Limits(sentence=6, rules=12, beam=3, rule_beam=0, repeat_penalty=0)
A, B, C, D = "Ann baked a cake.", "It smelled good.", "Bo ran home.", "Why would nobody want some?"


def story(*sentences):
    return Story("", sentences, tuple(at for at, text in enumerate(sentences) if not text))


STORIES = [
    story(A, B, "", "", C),
    story(A, B, C, D, ""),
    story(D, "", A),
    story("", "", B),
    story(C, "", A, D, "", "", B, ""),
    story(B, D, A, C, D, "", "", "", A),
]


@functools.cache
def torch_models():
    """Random models that end their sequences and separate their rules now and then."""
    models = torch_gpt2(1), torch_gpt2(2)
    with torch.no_grad():
        for model in models:
            model.transformer.ln_f.bias[0] = 3
            model.lm_head.weight[[vocabulary().marks.end, vocabulary().marks.rule], 0] = (
                torch.tensor([0.7, 1.2])
            )
    return models


def recurse(stories, dtype="float32", limits=LIMITS, **options):
    models = [GPT2Config.for_decoding(*from_torch(model, dtype=dtype)) for model in torch_models()]
    return run_recursion(*models, Sequencer(vocabulary(), limits), stories, **options)


def decode(model, prompt, limit, banned, width=LIMITS.beam, known=(), penalty=0):
    def log_probs(prefixes):
        found = torch_log_probs(model, [prompt + prefix for prefix in prefixes])
        for values, prefix in zip(found, prefixes, strict=True):
            seen = {
                (*each[at : at + 3],) for each in (known, prefix) for at in range(len(each) - 2)
            }
            for *start, token in seen:
                values[token] -= penalty * (start == prefix[-2:])
        return found

    end = vocabulary().marks.end
    _, tokens = plain_beam_search(log_probs, end=end, width=width, limit=limit, banned=banned)
    return tokens[:-1]


def plain_context(known):
    marks = vocabulary().marks
    context = [marks.sos]
    for at, sentence in enumerate(known):
        context += [marks.sep] * bool(sentence and at and not known[at - 1]) + sentence
    return [*context, marks.eos]


def plain_steps(story, forced=None, limits=LIMITS):
    """For each missing sentence: the rule prompts, the rules and the sentence."""
    marks, (rule_model, sentence_model) = vocabulary().marks, torch_models()
    known = [vocabulary().encode(text).tolist() for text in story.sentences]
    for step, slot in enumerate(story.missing):
        context = plain_context(known)
        subjects = known[slot - 1] if slot else None, next(filter(None, known[slot:]), None)
        prompts, rules, knowledge = [[], []], [[], []], []
        for relation, marker in enumerate((marks.effect, marks.cause)):
            if not subjects[relation]:
                continue
            prompts[relation] = [*context, *subjects[relation], marker]
            if forced and (texts := forced[step][relation]) is not None:
                written = vocabulary().join_rules(texts).tolist()
            else:
                banned = set(marks.added) - {marks.rule}
                written = decode(
                    rule_model, prompts[relation], LIMITS.rules, banned, limits.for_rules
                )
                if len(written) == LIMITS.rules and marks.rule in written[1:]:
                    written = written[: -1 - written[::-1].index(marks.rule)]
            rules[relation] = written
            knowledge += [marker, *written]
        prompt = [*knowledge, marks.eok, *context]
        known[slot] = decode(
            sentence_model,
            prompt,
            LIMITS.sentence,
            marks.added,
            known=context,
            penalty=limits.repeat_penalty,
        )
        yield prompts, rules, known[slot]


def as_lists(steps, row, story):
    return [
        ([unpad(rules).tolist() for rules in steps.rules[row, step]], unpad(sentence).tolist())
        for step, sentence in enumerate(steps.sentences[row, : len(story.missing)])
    ]


@pytest.fixture(scope="module")
def together():
    return recurse(STORIES)


@pytest.mark.parametrize("row", range(len(STORIES)))
def test_the_scan_matches_a_plain_loop(together, row):
    want = [(rules, sentence) for _, rules, sentence in plain_steps(STORIES[row])]
    assert as_lists(together, row, STORIES[row]) == want


def test_greedy_rules_and_a_penalty_for_repeats_match_a_plain_loop():
    limits = dataclasses.replace(LIMITS, rule_beam=1, repeat_penalty=3.0)
    steps, changed = recurse(STORIES, limits=limits), 0
    for row, each in enumerate(STORIES):
        want, free = (
            [step[1:] for step in plain_steps(each, limits=given)]
            for given in (limits, dataclasses.replace(limits, repeat_penalty=0))
        )
        assert as_lists(steps, row, each) == want
        changed += want != free
    assert changed


def test_an_accelerators_search_without_tiles_writes_the_same(together):
    with mesh.target("tpu"):
        dense = recurse(STORIES)
    np.testing.assert_array_equal(dense.sentences, together.sentences)
    np.testing.assert_array_equal(dense.rules, together.rules)


def test_the_fixture_reaches_both_ways_of_stopping(together):
    sentences = {len(unpad(s)) for row in together.sentences for s in row} - {0}
    assert min(sentences) < max(sentences) == LIMITS.sentence
    assert (together.rules == vocabulary().marks.rule).any()


def test_forced_rules_replace_only_the_sets_they_name(together):
    forced = [[(["Bo ran", "a cake"], None), ([], ["joy"])]]
    steps = recurse(STORIES, forced=forced)
    want = [(rules, sentence) for _, rules, sentence in plain_steps(STORIES[0], forced[0])]
    assert as_lists(steps, 0, STORIES[0]) == want != as_lists(together, 0, STORIES[0])
    np.testing.assert_array_equal(steps.sentences[1:], together.sentences[1:])


def test_output_does_not_depend_on_batch_size_order_or_neighbours(together):
    want = [as_lists(together, row, story) for row, story in enumerate(STORIES)]
    shuffled = STORIES[::-1] * 3  # More rule sets than one tile holds.
    mixed = recurse(shuffled, rows=19)
    assert [as_lists(mixed, row, story) for row, story in enumerate(shuffled)] == want[::-1] * 3
    for row in (0, 3):
        assert as_lists(recurse([STORIES[row]]), 0, STORIES[row]) == want[row]


def test_gold_sentences_cannot_change_the_output(together):
    with_gold = [
        dataclasses.replace(story, sentences=tuple(text or D * 9 for text in story.sentences))
        for story in STORIES
    ]
    steps = recurse(with_gold)
    np.testing.assert_array_equal(steps.sentences, together.sentences)
    np.testing.assert_array_equal(steps.rules, together.rules)


def test_single_stories_of_any_usual_length_have_one_program():
    def shapes(one):
        drafts, context = to_drafts(Sequencer(vocabulary(), LIMITS), [one], 0, ())
        return *(array.shape for array in drafts), context

    assert len({*map(shapes, [*STORIES, story(*[D, ""] * 8)])}) == 1


def test_memory_holds_the_rule_models_states_at_the_rule_tokens():
    memory = recurse(STORIES[:2], memory=True).memory
    want = np.zeros((2, 2, 2, LIMITS.rules, 32))
    for row, story in enumerate(STORIES[:2]):
        for step, (prompts, rules, _) in enumerate(plain_steps(story)):
            for relation, (prompt, tokens) in enumerate(zip(prompts, rules, strict=True)):
                if tokens:
                    states = torch_models()[0].transformer(torch.tensor([prompt + tokens]))[0]
                    want[row, step, relation, : len(tokens)] = states[0, len(prompt) :].detach()
    want = want.reshape(2, 2, 2 * LIMITS.rules, 32)
    np.testing.assert_allclose(memory.states, want, atol=1e-4)
    np.testing.assert_array_equal(memory.mask, want.any(-1))


def test_bfloat16_mostly_writes_the_same(together):
    rounded = recurse(STORIES, "bfloat16")
    assert (rounded.rules[:, 0] == together.rules[:, 0]).all(-1).mean() > 0.5


@pytest.fixture
def stepwise(tmp_path):
    config, params = from_torch(torch_models()[1])
    given = {"method": "gpt2_stepwise", "recipe": "paper", "dtype": "float32"}
    settings = dataclasses.replace(
        config_files.to_settings(Settings, "coins", given), limits=LIMITS
    )
    method = methods.create(tmp_path, settings, config, vocabulary())
    method.model, method.params = config.for_decoding(params), lambda _: params
    return method


def test_stepwise_gpt2_reads_what_it_has_written(stepwise):
    for given, found in zip(STORIES, stepwise.complete(STORIES, 8), strict=True):
        texts = list(given.sentences)
        for slot in given.missing:
            context = plain_context([vocabulary().encode(text).tolist() for text in texts])
            tokens = decode(torch_models()[1], context, LIMITS.sentence, vocabulary().marks.added)
            texts[slot] = vocabulary().decode(np.array(tokens))
        assert found["story"] == texts
        assert [step["position"] - 1 for step in found["steps"]] == list(given.missing)


def test_stepwise_perplexity_pays_for_both_ends_and_counts_one(stepwise):
    a, b, c, d = (vocabulary().encode(text).tolist() for text in (A, B, C, D))
    nats = 0
    for known, gold in (([a, [], [], d], b), ([a, b, [], d], c)):
        tokens = plain_context(known)
        for token in (*gold, vocabulary().marks.end):
            nats -= torch_log_probs(torch_models()[1], [tokens])[0][token]
            tokens.append(token)
    (found,) = stepwise.likelihoods([Story("", (A, B, C, D), (1, 2))])
    assert found == pytest.approx([nats, len(b + c) + 1], rel=1e-4)
