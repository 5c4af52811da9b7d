"""The path for Intel's matrix units. oneDNN runs on any x86 CPU, so its values can be checked."""

import dataclasses
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import vocabulary

from coins_jax import gpt2, layouts
from coins_jax.core.nn import kernels
from coins_jax.core.nn.layers import einsum
from coins_jax.models import pretrained
from coins_jax.packing import Pair
from coins_jax.recursion import write
from coins_jax.training import LanguageLoss, pack_for_scoring

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is for x86")
IDS = np.random.default_rng(0).integers(200, size=40)
MATRIX = np.random.default_rng(0).standard_normal((256, 256), np.float32)


@pytest.fixture(autouse=True)
def amx(monkeypatch):
    monkeypatch.setattr(kernels, "cpu_features", lambda: {"amx_bf16"})


def square(dtype):
    return kernels.jit(lambda x: einsum("ij,jk->ik", dtype, x, x), dtype)


def is_rounded(array):
    return bool((array == array.astype(jnp.bfloat16)).all())


@pytest.mark.skipif(
    "avx512_bf16" not in kernels.cpu_features(),
    reason="XLA keeps float32 where bfloat16 is emulated",
)
def test_only_bfloat16_programs_get_the_kernels_and_their_narrow_results(monkeypatch):
    assert is_rounded(square("bfloat16")(MATRIX))
    assert not is_rounded(square("float32")(MATRIX))
    # The caller's own jit has XLA's default kernels, which are faster with float32 results.
    assert not is_rounded(jax.jit(square("bfloat16"))(MATRIX))
    assert not is_rounded(jax.jit(lambda: square("bfloat16")(MATRIX))())
    monkeypatch.setattr(kernels, "cpu_features", lambda: {"avx512_bf16"})
    assert not is_rounded(square("bfloat16")(MATRIX))


def test_the_options_hand_products_to_onednn():
    matrix = MATRIX.astype(jnp.bfloat16)
    product = jax.jit(jnp.matmul, compiler_options=dict(kernels._options("bfloat16")))
    assert "onednn$matmul" in product.lower(matrix, matrix).compile().as_text()


def test_an_xla_without_the_options_still_runs(monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN", (("xla_cpu_no_longer_there", True),))
    found = square("bfloat16")(MATRIX)
    assert not is_rounded(found)
    np.testing.assert_allclose(found, MATRIX @ MATRIX, atol=0.3)


def wide_model(dtype):
    """XLA hands only large products to oneDNN."""
    config = gpt2.GPT2Config(vocabulary().size, 1, 512, 4, 512, 64, dtype=dtype)
    return config, jax.tree.map(lambda array: 3 * array, config.random_params(0))


def test_gradients_and_decoding_stay_near_float32():
    def run(dtype):
        config, params = wide_model(dtype)
        rows = pack_for_scoring([[Pair(IDS[:1], IDS[1:])]], config)
        gradient = jax.grad(lambda params: LanguageLoss(config)(params, rows, None).sum())
        model, prompts = config.for_decoding(params), layouts.stack(IDS.reshape(8, 5))
        written = write(model, prompts, vocabulary().marks, limit=2, beam=2, rules=False)
        return jax.tree.leaves(kernels.jit(gradient, dtype)(params)), written

    (narrow, written), (exact, wanted) = run("bfloat16"), run("float32")
    for got, want in zip(narrow, exact, strict=True):
        assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)
    assert (written == wanted).all(1).sum() >= 7


def test_real_logits_survive_the_rounding():
    found = pretrained.find("openai-community/gpt2")
    ids, params = found.vocabulary.encode("Nia kept bees, and one hive fell quiet."), found.params()

    def log_probabilities(dtype):
        def forward(model):
            mask = jnp.tri(len(ids), dtype=bool)[None]
            states = model(ids[None], jnp.arange(len(ids))[None], mask)
            return jax.nn.log_softmax(model.logits(states))[0, :, : found.config.vocab_size]

        config = dataclasses.replace(found.config, dtype=dtype)
        return kernels.jit(forward)(config.for_decoding(params))

    exact, narrow = map(log_probabilities, ("float32", "bfloat16"))
    # Uncentred logits diverge by 0.02.
    assert (jnp.exp(exact) * (exact - narrow)).sum(1).mean() < 0.002
