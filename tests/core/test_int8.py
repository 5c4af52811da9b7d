"""Products in 8-bit integers, against exact ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import vocabulary

from coins_jax import layouts
from coins_jax.core.nn import int8, parameters
from coins_jax.core.parallel import mesh
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.training.trainer import Trainer
from coins_jax.decoding.cache import ALONE, log_probabilities
from coins_jax.gpt2 import GPT2Config
from coins_jax.models import pretrained
from coins_jax.packing import Pair
from coins_jax.settings import StoryTraining
from coins_jax.training import Boosts, language_task

IDS = np.random.default_rng(0).integers(200, size=40)


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@settings(max_examples=10, deadline=None)
@given(seed=st.integers(0, 99), tokens=st.sampled_from([3, 80]), scale=st.integers(-9, 9))
def test_a_product_and_its_gradient_are_near_the_exact_ones_at_any_scale(seed, tokens, scale):
    rng = np.random.default_rng(seed)
    kernel, x, cotangent = (
        rng.standard_normal(shape, np.float32)
        for shape in ((256, 320), (tokens, 256), (tokens, 320))
    )
    x *= 10.0**scale
    x[0], matrix = 0, int8.quantise(kernel, backward=True)
    found, pull = jax.vjp(lambda x: int8.project(x, matrix), x)
    assert error(found, x @ kernel) < 0.02
    assert not found[0].any()
    assert error(pull(cotangent)[0], cotangent @ kernel.T) < 0.02


def test_one_huge_input_does_not_round_the_others_away():
    rng = np.random.default_rng(0)
    kernel, x = (rng.standard_normal(shape, np.float32) for shape in ((256, 256), (4, 256)))
    x[:, 7], kernel[7] = 60, 0
    unrotated = np.rint(x * 127 / 60) * 60 / 127 @ kernel
    assert (
        error(int8.project(x, int8.quantise(kernel)), x @ kernel) < error(unrotated, x @ kernel) / 3
    )


def test_real_probabilities_survive_through_the_cache():
    found = pretrained.find("openai-community/gpt2")
    ids, params = found.vocabulary.encode("Nia kept bees, and one hive fell quiet."), found.params()

    def of_tokens(in_int8):
        model = dataclasses.replace(found.config, int8=in_int8).for_decoding(params)
        assert isinstance(model.blocks[0].mlp_in.kernel.get_value(), int8.Matrix) == in_int8
        rows = layouts.stack([ids])
        wanted = (jnp.arange(len(ids)) > 0)[None]
        return jax.jit(log_probabilities, static_argnums=3)(model, rows, wanted, ALONE)

    exact, rounded = map(of_tokens, (False, True))
    assert 0 < abs(exact - rounded).mean() < 0.05


def test_adapters_learn_the_same_over_a_base_of_integers():
    def step(in_int8):
        config = GPT2Config(vocabulary().size, 2, 256, 4, 256, 64, dropout=0, rank=2, int8=in_int8)
        whole = parameters.initialise(config.module, config, 0, part=dict)
        items = [{"model": [[Pair(IDS[:1], IDS[1:])]]}]
        training = StoryTraining(1, 1, 1e-3, weight_decay=0.0, clip_norm=1.0)
        task = language_task(items, items, config, training, Boosts(), seed=0)
        base = parameters.select(whole, parameters.frozen(config.shapes))
        hardware = Hardware(mesh.mesh_of(jax.devices()[:1]))
        trainer = Trainer(
            dataclasses.replace(task, optimizer=optax.sgd(1)),
            {"model": config.shapes},
            hardware,
            lambda _: base,
        )
        start = trainer.start(
            {"model": parameters.select(whole, parameters.trainable(config.shapes))}
        )
        state, losses = trainer.advance(start, 0)
        return float(losses["model"]), state.params["model"]["blocks"][0]["mlp_in"]["up"]

    (loss, gradient), (exact_loss, exact) = map(step, (True, False))
    assert loss == pytest.approx(exact_loss, rel=1e-3)
    assert 0 < error(gradient, exact) < 0.05
