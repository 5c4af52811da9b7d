"""The search alone, on models that are a table of log-probabilities for every prefix."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import plain_beam_search

from coins_jax.decoding.beam import (
    Constraints,
    Decoder,
    Repeats,
    Sampling,
    Strategy,
    beam_search,
)
from coins_jax.decoding.sampling import top_k
from coins_jax.layouts import PAD, unpad

VOCAB, END, ROWS = 4, 0, 5
seeds = st.integers(0, 2**31)


def code(prefix):
    return functools.reduce(lambda total, token: total * VOCAB + token, prefix, 1)


def random_tables(seed, limit):
    logits = 2 * np.random.default_rng(seed).normal(size=(ROWS, 2 * VOCAB**limit, VOCAB))
    return (logits - np.log(np.exp(logits).sum(-1, keepdims=True))).astype(np.float32)


@functools.partial(jax.jit, static_argnames=("width", "limit", "banned"))
def compiled_search(tables, active, *, width, limit, banned):
    def step(rows, position, tokens, prefix, cache):
        prefix = prefix * VOCAB + tokens
        return tables[rows[:, None], prefix], prefix, cache

    zeros, forbidden = jnp.zeros(ROWS, int), jnp.isin(jnp.arange(VOCAB), jnp.array(banned, int))
    decoder = Decoder(step, zeros + 1, active, zeros, tile=2)
    return beam_search(decoder, Constraints(END, limit, forbidden), Strategy(width))


def search(tables, *, width, limit, banned=(), active=(True,) * ROWS):
    found = compiled_search(tables, np.array(active), width=width, limit=limit, banned=banned)
    return jax.tree.map(np.asarray, found)


@given(seeds, st.sampled_from([(), (2,)]))
def test_a_wide_beam_finds_what_enumeration_finds(seed, banned):
    tables = random_tables(seed, 3)
    found = search(tables, width=27, limit=3, banned=banned)
    words = [word for word in range(1, VOCAB) if word not in banned]
    everything = [(*s, END) for n in (1, 2, 3) for s in itertools.product(words, repeat=n)]
    for table, tokens, scores in zip(tables, *found, strict=True):
        want = {
            s: np.mean([table[code(s[:at]), s[at]] for at in range(len(s))]) for s in everything
        }
        best = max(want, key=want.get)
        assert tokens[0].tolist() == [*best] + [PAD] * (4 - len(best))
        held = scores > -np.inf
        assert scores[held] == pytest.approx(
            [want[tuple(unpad(t))] for t in tokens[held]], abs=1e-5
        )
        assert list(scores) == sorted(scores, reverse=True)


@given(seeds, st.sampled_from([1, 2, 3]))
def test_a_narrow_beam_stopping_early_matches_a_plain_search_to_the_limit(seed, width):
    tables = random_tables(seed, 6)
    found = search(tables, width=width, limit=6)
    for table, tokens, scores in zip(tables, *found, strict=True):
        score, best = plain_beam_search(
            lambda prefixes, table=table: [table[code(p)] for p in prefixes],
            end=END,
            width=width,
            limit=6,
        )
        assert unpad(tokens[0]).tolist() == best
        assert scores[0] == pytest.approx(score, abs=1e-5)


@jax.jit
def search_without_repeats(tables, known):
    def step(rows, position, tokens, prefix, cache):
        prefix = prefix * VOCAB + tokens
        return tables[rows[:, None], prefix], prefix, cache

    zeros = jnp.zeros(ROWS, int)
    constraints = Constraints(END, 6, jnp.zeros(VOCAB, bool), Repeats(known, 1.5))
    return beam_search(
        Decoder(step, zeros + 1, zeros == 0, zeros, tile=2), constraints, Strategy(3)
    )


@given(seeds)
def test_each_trigram_that_is_known_or_written_already_costs_the_penalty_once(seed):
    tables = random_tables(seed, 6)
    known = np.random.default_rng(seed).choice([PAD, 1, 1, 2, 2, 3], (ROWS, 12))
    found = jax.device_get(search_without_repeats(tables, known))

    def penalised(table, text, prefix):
        seen = {tuple(each[at : at + 3]) for each in (text, prefix) for at in range(len(each) - 2)}
        return [p - 1.5 * ((*prefix[-2:], t) in seen) for t, p in enumerate(table[code(prefix)])]

    for table, text, tokens, scores in zip(tables, known, *found, strict=True):
        score, best = plain_beam_search(
            functools.partial(map, functools.partial(penalised, table, text)),
            end=END,
            width=3,
            limit=6,
        )
        assert unpad(tokens[0]).tolist() == best
        assert scores[0] == pytest.approx(score, abs=1e-5)


def test_width_one_is_greedy():
    tables = random_tables(0, 6)
    for table, tokens in zip(tables, search(tables, width=1, limit=6).tokens, strict=True):
        greedy = [1 + table[code([]), 1:].argmax()]
        while greedy[-1] != END:
            greedy.append(table[code(greedy)].argmax() if len(greedy) < 6 else END)
        assert unpad(tokens[0]).tolist() == greedy


def test_only_generated_tokens_count_in_the_score():
    found = search(np.full_like(random_tables(0, 3), -2), width=27, limit=3, banned=(2, 3))
    held = found.scores[0] > -np.inf
    assert [len(unpad(tokens)) for tokens in found.tokens[0, held]] == [2, 3, 4]
    assert found.scores[0, held].tolist() == [-2, -2, -2]


def test_inactive_rows_get_nothing_and_change_nothing():
    tables, active = random_tables(1, 6), np.array([True, False, True, False, False])
    some, every = search(tables, width=2, limit=6, active=active), search(tables, width=2, limit=6)
    np.testing.assert_array_equal(some.tokens[active], every.tokens[active])
    assert (some.tokens[~active] == PAD).all()
    assert (some.scores[~active] == -np.inf).all()


@given(st.integers(0, 1000), st.sampled_from([3, 50, 10**6]))
def test_ranking_by_blocks_is_top_k_ties_included(seed, distinct):
    values = np.random.default_rng(seed).integers(distinct, size=(3, 20 * 128)).astype(np.float32)
    np.testing.assert_array_equal(
        jax.jit(top_k, static_argnums=1)(values, 10), jax.lax.top_k(values, 10)
    )


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (1, 0.65), (2, 0.01)])
def test_samples_follow_the_tempered_nucleus_without_banned_tokens(temperature, top_p):
    probabilities, rows = np.array([0.04, 0.3, 0.06, 0.2, 0.1, 0.3]), 4000
    sampling = Sampling(
        jax.random.split(jax.random.key(0), rows),
        *(jnp.full(rows, float(x)) for x in (temperature, top_p)),
    )

    def step(at, position, tokens, state, cache):
        return jnp.broadcast_to(jnp.log(probabilities), (len(at), 1, 6)), state, cache

    first, active, banned = jnp.zeros(rows, int), jnp.ones(rows, bool), jnp.arange(6) == 5
    decoder, strategy = Decoder(step, first, active), Strategy(1, sampling=sampling)
    tokens, scores = beam_search(decoder, Constraints(0, 1, banned), strategy)

    wanted = probabilities ** (1 / temperature) * [0, 1, 1, 1, 1, 0]
    order = np.argsort(-wanted)
    before = np.cumsum(wanted[order]) - wanted[order]
    wanted[order[before >= top_p * wanted.sum()]] = 0
    found = np.bincount(tokens[:, 0, 0], minlength=6) / rows
    np.testing.assert_array_equal(found > 0, wanted > 0)
    np.testing.assert_allclose(found, wanted / wanted.sum(), atol=0.025)
    np.testing.assert_allclose(
        scores[:, 0], np.log(probabilities[tokens[:, 0, 0]] * 0.04) / 2, 1e-5
    )


def test_a_search_for_the_two_best_goes_on_after_the_best_is_certain():
    # By the last token. "1" ends at once; "2 2 2" is the runner-up, and ends only at the limit.
    table = jnp.log(jnp.array([[0.1, 0.8, 0.1], [0.998, 0.001, 0.001], [0.2, 0.001, 0.799]]))

    def runner_up(keep):
        def step(at, position, tokens, state, cache):
            return table[tokens], state, cache

        decoder = Decoder(step, jnp.zeros(1, int), jnp.ones(1, bool), tile=1)
        found = beam_search(decoder, Constraints(0, 3, jnp.zeros(3, bool)), Strategy(2, keep))
        return found.tokens[0, 1].tolist()

    assert (runner_up(1), runner_up(2)) == ([2, 0, -1, -1], [2, 2, 2, 0])
