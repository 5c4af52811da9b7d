import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from coins_jax.core.training.optimizers import Training, adam, bert_adam, momentum_sgd

TRAINING = Training(epochs=1, batch_size=1, learning_rate=0.1, weight_decay=0.1, clip_norm=1)
WARM = dataclasses.replace(TRAINING, warmup=0.1)


def test_weight_decay_spares_biases_and_scales_even_when_stacked():
    params = {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2), "norm": {"scale": jnp.ones((3, 2))}}
    optimizer = adam(TRAINING, steps=10)
    updates, _ = optimizer.update(
        jax.tree.map(jnp.zeros_like, params), optimizer.init(params), params
    )
    after = optax.apply_updates(params, updates)
    np.testing.assert_allclose(after["kernel"], 0.99)
    assert (after["bias"] == 1).all()
    assert (after["norm"]["scale"] == 1).all()


def test_gradients_are_clipped_by_their_global_norm():
    gradients = {"a": jnp.array([3.0]), "b": jnp.array([4.0])}
    optimizer = adam(TRAINING, steps=10)
    _, state = optimizer.update(gradients, optimizer.init(gradients), gradients)
    first_moment = optax.tree.get(state, "mu")
    np.testing.assert_allclose([first_moment[name] / 0.1 for name in "ab"], [[0.6], [0.8]], 1e-6)


def test_only_bert_adam_clips_each_tensor_alone():
    gradients = {"a": jnp.array([3.0]), "b": jnp.array([4.0])}
    optimizer = bert_adam(WARM, steps=10)
    _, ((first_moment, _), *_) = optimizer.update(gradients, optimizer.init(gradients), gradients)
    np.testing.assert_allclose([first_moment[name] / 0.1 for name in "ab"], [[1], [1]], 1e-5)


@pytest.mark.parametrize("make", [adam, bert_adam])
def test_twenty_steps_with_warm_up_match_numpy(make):
    rng, steps = np.random.default_rng(0), 20
    want = {"kernel": rng.normal(size=(3, 4)), "bias": rng.normal(size=4)}
    got = jax.tree.map(jnp.float32, want)
    m, v = (dict.fromkeys(want, 0) for _ in "mv")
    optimizer = make(WARM, steps)
    state, update = optimizer.init(got), jax.jit(optimizer.update)
    for k in range(steps):
        # Some are large enough to be clipped, and some so small that epsilon shows.
        g = {n: rng.normal(size=a.shape) * 10 ** rng.uniform(-5, 1) for n, a in want.items()}
        updates, state = update(jax.tree.map(jnp.float32, g), state, got)
        got = optax.apply_updates(got, updates)

        x, whole = k / steps, np.sqrt(sum((each**2).sum() for each in g.values()))
        for name in want:
            size = np.sqrt((g[name] ** 2).sum()) + 1e-6 if make is bert_adam else whole
            m[name] = 0.9 * m[name] + 0.1 * g[name] * min(1, 1 / size)
            v[name] = 0.999 * v[name] + 0.001 * (g[name] * min(1, 1 / size)) ** 2
            if make is bert_adam:
                change = m[name] / (np.sqrt(v[name]) + 1e-6)
            else:
                root = np.sqrt(v[name] / (1 - 0.999 ** (k + 1)))
                change = m[name] / (1 - 0.9 ** (k + 1)) / (root + 1e-8)
            change += 0.1 * want[name] * (name == "kernel")
            want[name] = want[name] - 0.1 * ((x + 1 / steps) / 0.1 if x < 0.1 else 1 - x) * change
            np.testing.assert_allclose(got[name], want[name], atol=2e-5)


@pytest.mark.parametrize("make", [adam, bert_adam])
@pytest.mark.parametrize("steps", [1, 2, 30])
def test_every_step_learns(make, steps):
    optimizer, params = make(WARM, steps), {"bias": jnp.ones(2)}
    state = optimizer.init(params)
    for _ in range(steps):
        updates, state = optimizer.update(params, state, params)
        assert (updates["bias"] < 0).all()


def test_momentum_sgd_matches_pytorch_and_slows_after_a_worse_epoch():
    training = Training(1, 1, learning_rate=0.1, weight_decay=0, clip_norm=5)
    optimizer, params = momentum_sgd(training, 2), {"kernel": np.ones(3, np.float32)}
    state, theirs = optimizer.init(params), torch.ones(3, requires_grad=True)
    sgd = torch.optim.SGD([theirs], 0.1, momentum=0.9)
    # Only the fifth epoch is worse than all three before it.
    for step, loss in enumerate(np.repeat([5, 9, 4, 8, 10, 9, 1], 2)):
        sgd.param_groups[0]["lr"] = 0.1 if step < 10 else 0.095
        gradient = np.float32([step, 1, -2])
        theirs.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([theirs], 5)
        sgd.step()
        updates, state = optimizer.update({"kernel": gradient}, state, params, value=loss)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(params["kernel"], theirs.detach(), 1e-5)
