"""What only a GPU runs, against float32. Run with JAX_PLATFORMS=cuda,cpu and `-n 0`."""

import dataclasses

import jax
import numpy as np
import pytest

from coins_jax import gpt2, layouts
from coins_jax.core.nn.attention import attention
from coins_jax.core.nn.layers import Dropout
from coins_jax.core.workflow.selfcheck import large_random_params
from coins_jax.decoding import generate
from coins_jax.gpt2 import GPT2Config
from coins_jax.layouts import Markers, unpad
from coins_jax.packing import Pair, Shape, pack
from coins_jax.training import LanguageLoss

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize(("queries", "keys"), [(48, 48), (4, 80)])
def test_fused_attention_matches_float32(queries, keys):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((3, n, 2, 32), np.float32) for n in (queries, keys, keys)]
    mask = rng.random((3, queries, keys)) < 0.5
    # Padding has no key, and nothing reads its output.
    mask[0, 0] = False

    def total(inputs, dtype):
        output = attention(*inputs, mask, dtype, Dropout())
        return (output**2 * mask.any(2)[..., None, None]).sum()

    run = jax.jit(jax.value_and_grad(total), static_argnums=1)
    assert "cudnn" in run.lower(inputs, "bfloat16").as_text()
    found = (jax.tree.leaves(run(inputs, dtype)) for dtype in ("bfloat16", "float32"))
    for fused, exact in zip(*found, strict=True):
        assert np.linalg.norm(fused - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("beam", [1, 5])
def test_the_fused_search_scores_as_the_float32_forward_pass(beam):
    config = gpt2.GPT2Config(200, layers=2, width=64, heads=2, inner_width=128)
    marks, rng = Markers(*range(192, 200)), np.random.default_rng(0)
    params = jax.tree.map(lambda array: 0.6 * array, large_random_params(config.shapes))
    prompts = [rng.integers(192, size=size) for size in (2, 17, 39)]
    model = GPT2Config.for_decoding(dataclasses.replace(config, dtype="bfloat16"), params)
    search = jax.jit(lambda m, p: generate(m, p, marks, limit=12, beam=beam, rules=False))
    tokens, scores = jax.device_get(search(model, layouts.stack(prompts, (4, 48))))
    loss = jax.jit(LanguageLoss(config))
    for row, prompt in enumerate(prompts):
        rows = pack([[Pair(prompt, unpad(tokens[row, 0]))]], Shape(64, 16), 200)
        assert scores[row, 0] == pytest.approx(-float(loss(params, rows, None).sum()), 0.01)
