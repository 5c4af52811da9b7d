import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from coins_jax.core.nn.attention import attention
from coins_jax.core.nn.layers import Dropout, einsum

KEYS = jax.random.split(jax.random.key(0), 4)
ONES = jnp.ones((4, 256, 256))


def test_dropout_keeps_the_mean_and_needs_keys():
    dropped = Dropout(0.1, KEYS)(ONES)
    assert (dropped == 0).mean() == pytest.approx(0.1, abs=0.002)
    assert dropped.mean() == pytest.approx(1, abs=0.003)
    assert Dropout(0.1)(ONES) is ONES


def test_masks_are_uncorrelated_across_calls_rows_and_neighbours():
    dropout = Dropout(0.1, KEYS)
    masks = np.concatenate([dropout(ONES) == 0 for _ in range(3)])
    masks = np.concatenate([masks, np.roll(masks, 1, axis=1), np.roll(masks, 1, axis=2)])
    correlations = np.corrcoef(masks.reshape(len(masks), -1)) - np.eye(len(masks))
    assert np.abs(correlations).max() < 5 / 256  # Five standard errors.


def test_a_rows_mask_depends_on_its_key_alone():
    np.testing.assert_array_equal(Dropout(0.1, KEYS[2:])(ONES[2:]), Dropout(0.1, KEYS)(ONES)[2:])


def test_attention_over_several_rows_has_a_gradient_in_bfloat16():
    def gradient(dtype):
        def total(inputs):
            return (attention(*inputs, np.ones((3, 16, 16), bool), dtype, Dropout()) ** 2).sum()

        return jax.jit(jax.grad(total))(np.random.default_rng(0).normal(size=(3, 3, 16, 2, 16)))

    np.testing.assert_allclose(gradient("bfloat16"), gradient("float32"), atol=0.2)


def test_attentions_own_backward_pass_matches_autodiff_under_dropout():
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((4, length, 2, 8), np.float32) for length in (5, 7, 7)]
    mask = (rng.random((4, 5, 7)) < 0.5) | np.eye(5, 7, dtype=bool)

    def plain(query, key, value, mask, _, dropout):
        scores = jnp.einsum("rqhd,rkhd->rhqk", query, key) / np.sqrt(8)
        weights = dropout(jax.nn.softmax(scores, where=mask[:, None]))
        return jnp.einsum("rhqk,rkhd->rqhd", weights, value)

    def found(attend):
        def total(inputs):
            return jnp.sin(attend(*inputs, mask, "float32", Dropout(0.3, KEYS))).sum()

        return jax.jit(jax.value_and_grad(total))(inputs)

    close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, found(attention), found(plain))


@pytest.mark.parametrize(("spec", "shape"), [("ni,io->no", (24, 40)), ("ni,oi->no", (40, 24))])
def test_a_products_gradients_in_bfloat16_are_near_those_in_float32(spec, shape):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(each, np.float32) for each in ((16, 24), shape)]
    narrow = jax.jit(jax.grad(lambda pair: (einsum(spec, "bfloat16", *pair) ** 2).sum()))(inputs)
    exact = jax.grad(lambda pair: (jnp.einsum(spec, *pair) ** 2).sum())(inputs)
    for found, wanted in zip(narrow, exact, strict=True):
        assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)
