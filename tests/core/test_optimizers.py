import jax
import jax.numpy as jnp
import numpy as np
import optax

from coins_jax.core.optimizers import Training, adam

TRAINING = Training(epochs=1, batch_size=1, learning_rate=0.1, weight_decay=0.1, clip_norm=1)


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
