import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.stats import ortho_group

from dct_flax.training.transfer.soap import MOMENTUM, SQUARES_DECAY, scale_by_soap


def test_it_solves_a_rotated_ill_conditioned_problem_that_adam_cannot():
    random = np.random.default_rng(0)
    mixing = np.geomspace(1, 1e-3, 12)[:, None] * ortho_group.rvs(12, random_state=0)
    target = random.normal(size=(2, 2, 12, 6))

    def distance_left(optimizer, steps=400):
        def step(carry, rate):
            weights, state = carry
            gradient = jnp.einsum("ij,abjo->abio", mixing.T @ mixing, weights - target)
            update, state = optimizer.update(gradient, state)
            return (weights - rate * update, state), None

        start = jnp.zeros(target.shape)
        rates = jnp.linspace(0.1, 0, steps)
        (weights, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), rates)
        return np.mean((weights - target) ** 2)

    adam = optax.scale_by_adam(MOMENTUM, SQUARES_DECAY)
    assert distance_left(scale_by_soap()) < 0.1 * distance_left(adam)


def test_vectors_get_plain_adam():
    ours, adam = scale_by_soap(), optax.scale_by_adam(MOMENTUM, SQUARES_DECAY)
    states = [optimizer.init(jnp.zeros(5)) for optimizer in (ours, adam)]
    for gradient in np.random.default_rng(0).normal(size=(3, 5)).astype("f4"):
        (update, states[0]) = ours.update(gradient, states[0])
        (expected, states[1]) = adam.update(gradient, states[1])
        np.testing.assert_allclose(update, expected, rtol=1e-4)
