import jax
import numpy as np
import optax
import pytest

import jaxkde as jk
from tests import oracle
from tests.support import Q1, X1, N

ROWS = np.float32(X1)


def apply_weight_decay(model):
    """Halve every floating-point leaf."""
    parameters = jax.tree.map(lambda leaf: leaf if leaf.dtype.kind == "f" else 0.0, model)
    optimizer = optax.adamw(0.5, weight_decay=1.0)
    gradients = optax.tree.zeros_like(parameters)
    updates, _ = optimizer.update(gradients, optimizer.init(parameters), parameters)
    return optax.apply_updates(model, updates)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_weight_decay_keeps_the_row_count(transform):
    model = transform(apply_weight_decay)(jk.kde(ROWS, 0.8))
    np.testing.assert_allclose(model.weights, 1 / N, rtol=1e-6)
    np.testing.assert_allclose(model.pdf(Q1), oracle.pdf(X1 / 2, Q1, 0.4), rtol=1e-4)


def test_weight_decay_keeps_the_groups():
    groups = np.arange(N) // 4
    actual = apply_weight_decay(jk.kde(ROWS, 0.8, groups=groups)).loo_logpdf()
    expected = [oracle.logpdf(X1[groups != groups[i]] / 2, X1[[i]] / 2, 0.4)[0] for i in range(N)]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("make_model", [lambda x: jk.kde(x, 1.0), lambda x: jk.regression(x, x, 1)])
def test_row_count_is_not_a_leaf(make_model):
    for model in (make_model(ROWS), jax.eval_shape(make_model, ROWS)):
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
        assert paths
        assert not any("count" in path for path in paths)
