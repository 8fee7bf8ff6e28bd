"""A sum with a data-dependent trip count has the derivatives of the same sum written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxkde._core.dynamic_sum import sum_batches

COUNT = 3
X = np.arange(6.0) / 3


def loop_over_neighbours(count, body, state):
    return lax.fori_loop(0, count, lambda i, state: body((i[None], i[None] + 1), state), state)


def sum_explicitly(x, scale):
    return jnp.zeros(len(x)).at[:COUNT].set(jnp.sin(scale * x[:COUNT]) * x[1 : COUNT + 1])


def sum_dynamically(x, scale):
    def term(batch, left, right, scale):
        return jnp.sin(scale * left) * right

    inputs, value = [(x, 0), (x, 1), (scale, None)], lax.stop_gradient(sum_explicitly(x, scale))
    return sum_batches(loop_over_neighbours, jnp.int32(COUNT), term, inputs, value, 0)


def make_loss(function):
    return lambda x, scale: (function(x, scale) ** 2).sum()


TRANSFORMS = {
    "forward": lambda f: jax.jacfwd(f, (0, 1)),
    "reverse": lambda f: jax.grad(make_loss(f), (0, 1)),
    "hessian": lambda f: jax.hessian(make_loss(f), (0, 1)),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(make_loss(f), 1)),
    "grad of vmap": lambda f: jax.grad(lambda x, s: jax.vmap(f, (None, 0))(x, s * x).sum(), (0, 1)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_derivatives_match_the_explicit_sum(transform):
    actual, expected = (jax.jit(transform(f))(X, 0.7) for f in (sum_dynamically, sum_explicitly))
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6, equal_nan=False)
