import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkde as jk
from tests import oracle
from tests.support import SCALE, X2, assert_same_bandwidth


def test_parameters_are_log_widths_and_relative_shears():
    bandwidth = jk.Bandwidth.from_scale([[2, 0], [12, 4]])
    expected = [[np.log(2), 0], [3, np.log(4)]]
    np.testing.assert_allclose(bandwidth.to_unconstrained(), expected, atol=1e-6)
    np.testing.assert_allclose(jk.Bandwidth.from_unconstrained(expected).scale, bandwidth.scale)
    diagonal = jk.Bandwidth.from_unconstrained(np.log([2, 4]))
    assert diagonal.is_diagonal
    np.testing.assert_allclose(diagonal.to_unconstrained(), np.log([2, 4]), rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_random_parameters_round_trip(seed):
    parameters = np.random.default_rng(seed).normal(0, 3, (4, 4))
    actual = jk.Bandwidth.from_unconstrained(parameters).to_unconstrained()
    np.testing.assert_allclose(actual, np.tril(parameters), rtol=1e-5, atol=1e-6)


def test_symmetric_scale_keeps_its_covariance():
    parameters = jk.Bandwidth.from_scale(SCALE).to_unconstrained()
    restored = jk.Bandwidth.from_unconstrained(parameters)
    np.testing.assert_allclose(restored.covariance, SCALE @ SCALE.T, rtol=1e-6)
    with pytest.raises(ValueError, match="axes of a product kernel"):
        jk.kde(X2, restored, kernel=["biweight"] * 2)


@pytest.mark.parametrize("log_unit", [0.0, -60.0, 60.0])
def test_traced_round_trip_has_identity_jacobian(log_unit):
    def round_trip(parameters):
        return jk.Bandwidth.from_unconstrained(parameters).to_unconstrained()

    parameters = np.float32([[0.5 + log_unit, 0], [-2, -1]])
    jacobian = jax.jit(jax.jacobian(round_trip))(parameters).reshape(4, 4)
    np.testing.assert_allclose(jacobian, np.diag([1, 0, 1, 1]), atol=1e-5)
    np.testing.assert_allclose(jax.vmap(round_trip)(parameters[None])[0], parameters, atol=1e-5)


@pytest.mark.parametrize("parameters", [[np.nan], [np.inf], [-np.inf], [200.0], [[0.0, 1.0]]])
def test_invalid_parameters_raise(parameters):
    with pytest.raises(ValueError, match=r"parameters|cannot represent"):
        jk.Bandwidth.from_unconstrained(parameters)


@pytest.mark.slow
def test_adam_finds_the_optimum_in_any_units():
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 300))

    @jax.jit
    def train(parameters, data):
        def compute_loss(parameters):
            return jk.kde(data, jk.Bandwidth.from_unconstrained(parameters)).entropy()

        def step(_, carry):
            updates, state = optimizer.update(jax.grad(compute_loss)(carry[0]), carry[1])
            return carry[0] + updates, state

        return jax.lax.fori_loop(0, 300, step, (parameters, optimizer.init(parameters)))[0]

    expected = oracle.select_mlcv_covariance(X2)
    for units in np.array([[1, 1], [1e-4, 1e5]]):
        start = jk.Bandwidth.from_scale(np.diag(units)).to_unconstrained()
        trained = jk.Bandwidth.from_unconstrained(train(start, jnp.asarray(X2 * units)))
        assert_same_bandwidth(trained.covariance / np.outer(units, units), expected, 1e-2)
