import functools

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import from_torch, torch_gpt2

from coins_jax import gpt2, packing
from coins_jax.evaluation import metrics
from coins_jax.evaluation.likelihood import story_totals
from coins_jax.packing import Pair, Shape
from coins_jax.training import LanguageLoss

REFERENCE = torch_gpt2()
CONFIG, PARAMS = from_torch(REFERENCE)
SHAPE = Shape(tokens=40, targets=24)
row_loss = functools.partial(jax.jit(LanguageLoss(CONFIG)), PARAMS, keys=None)

# Few different tokens, so that prompts often share a start.
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(np.array)
examples = st.lists(st.lists(st.builds(Pair, tokens, tokens), min_size=1, max_size=3), min_size=1)


@torch.no_grad()
def unpacked_nll(pair):
    ids = torch.tensor(np.concatenate(pair))
    logits = REFERENCE(ids[None]).logits[0, len(pair.prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, ids[len(pair.prompt) :], reduction="none")


@given(examples)
def test_packed_and_unpacked_losses_agree(examples):
    rows = packing.pack(examples, SHAPE, CONFIG.vocab_size)
    got = sum(row_loss(packing.Rows(*(a[None] for a in row))) for row in zip(*rows, strict=True))
    want = torch.cat([unpacked_nll(pair) for example in examples for pair in example]).mean()
    assert got.item() == pytest.approx(want.item(), abs=1e-4)


def test_a_shared_start_is_run_once():
    example = [Pair(np.array([1, 2, 3, n]), np.array([7, 0])) for n in (4, 5)]
    assert packing.size(example) == (7, 4)
    rows = packing.pack([example], Shape(8, 4), 10)
    assert rows.tokens.tolist() == [[1, 2, 3, 4, 7, 5, 7, 0]]
    assert rows.positions.tolist() == [[0, 1, 2, 3, 4, 3, 4, 0]]


@given(st.lists(st.builds(Shape, st.integers(1, 900), st.integers(1, 300)), min_size=1))
def test_every_example_gets_one_place_in_the_chosen_shape(sizes):
    shape = packing.best_shape([sizes], Shape(*np.max(sizes, axis=0)))
    rows = packing.assign(sizes, shape)
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    assert all((np.sum([sizes[index] for index in row], axis=0) <= shape).all() for row in rows)


def test_a_uniform_model_over_eight_tokens_has_perplexity_eight():
    config = gpt2.GPT2Config(8, layers=1, width=8, heads=1, inner_width=8)
    model = config.bind(jax.tree.map(np.zeros_like, config.random_params(0)))
    short, long = ([Pair(np.array([1, 2, 3]), np.arange(n))] for n in (2, 5))
    rows = packing.pack([short, long], SHAPE, 8)
    nll = np.asarray(jax.jit(packing.target_nll)(model, rows))
    totals = story_totals(nll, rows, [[short], [long]])
    assert totals[:, 1].tolist() == [2, 5]
    assert metrics.scorer("ppl")(totals.sum(0))["ppl"] == pytest.approx(8)
    # As two sentences of one story, both ends add to the NLL but only one is counted.
    totals = story_totals(nll, rows, [[short, long]])
    assert totals.tolist() == [[pytest.approx(7 * np.log(8)), 6]]
