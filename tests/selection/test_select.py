import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkde as jk
from tests import oracle, reference
from tests.support import (
    FLOAT32,
    WEIGHTS,
    X1,
    X2,
    N,
    assert_same_bandwidth,
    draw_sample,
    may_not_converge,
)


def assert_converged(fit):
    assert fit.converged
    assert fit.status == jk.Status.CONVERGED


@reference.parametrize_cases("cv_1d", ending=("ml-np", "ml-statsmodels"))
@pytest.mark.slow_cases("float64")
def test_mlcv_optimum_matches_reference(case, precision):
    fit = jk.select_bandwidth(jk.kde(case.data), "mlcv")
    assert_converged(fit)
    case.check("h", fit.bandwidth.h, rtol=precision.pick(2e-3, 0))
    if "criterion" in case:
        case.check("criterion", -fit.value, rtol=precision.pick(1e-5, 0))


@reference.parametrize_cases("cv_nd", ending="ml-full")
@pytest.mark.slow_cases("float64")
def test_full_mlcv_optimum_matches_reference(case, precision):
    fit = jk.select_bandwidth(jk.kde(case.data), "mlcv", structure="full")
    assert_converged(fit)
    assert_same_bandwidth(fit.bandwidth.covariance, case["H"], rtol=2e-3)
    case.check("criterion", -fit.value, rtol=precision.pick(1e-5, 0))
    if precision.x64:
        case.check("H", fit.bandwidth.covariance)


@pytest.mark.parametrize("structure", ["scalar", "diagonal", "full"])
def test_weighted_optimum_matches_oracle_for_each_structure(structure):
    fit = jk.select_bandwidth(jk.kde(X2, weights=WEIGHTS), structure=structure)
    assert_converged(fit)
    expected = oracle.select_mlcv_covariance(X2, structure, WEIGHTS)
    assert_same_bandwidth(fit.bandwidth.covariance, expected, rtol=2e-3)
    np.testing.assert_array_equal(fit.bandwidth.covariance == 0, expected == 0)


def test_scalar_structure_is_the_same_width_in_every_column():
    x = X2 * [1, 5]
    fit = jk.select_bandwidth(jk.kde(x, weights=WEIGHTS), structure="scalar")
    expected = oracle.select_mlcv_covariance(x, "scalar", WEIGHTS)
    assert_same_bandwidth(fit.bandwidth.covariance, expected, rtol=2e-3)


def test_defaults_are_mlcv_and_a_full_matrix():
    expected = oracle.select_mlcv_covariance(X2)
    for model in (jk.kde(X2, "mlcv"), jk.select_bandwidth(jk.kde(X2)).model):
        assert_same_bandwidth(model.bandwidth.covariance, expected, rtol=2e-3)


def test_product_kernel_defaults_to_a_diagonal():
    model = jk.kde(X2, "mlcv", kernel=["gaussian", "gaussian"])
    assert_same_bandwidth(
        model.bandwidth.covariance, oracle.select_mlcv_covariance(X2, "diagonal"), 2e-3
    )


def test_product_kernel_with_full_structure_raises():
    with pytest.raises(ValueError, match="product"):
        jk.select_bandwidth(jk.kde(X2, kernel=["biweight", "biweight"]), structure="full")


@pytest.mark.parametrize("start", [1e-3, 0.5, 1e3])
def test_optimum_is_independent_of_initial_bandwidth(start):
    fit = jk.select_bandwidth(jk.kde(X1, start))
    assert_converged(fit)
    np.testing.assert_allclose(fit.bandwidth.h, oracle.select_mlcv_bandwidth(X1), rtol=2e-3)


def test_zero_weight_equals_deletion():
    valid_mask = np.arange(N) % 4 > 0
    model = jk.kde(np.where(valid_mask[:, None], X2, np.nan), "mlcv", weights=WEIGHTS * valid_mask)
    expected = oracle.select_mlcv_covariance(X2[valid_mask], weights=WEIGHTS[valid_mask])
    assert_same_bandwidth(model.bandwidth.covariance, expected, rtol=2e-3)


def test_selection_fields_are_consistent_with_optimum():
    fit = jk.select_bandwidth(jk.kde(X2))
    np.testing.assert_array_equal(fit.model.bandwidth.scale, fit.bandwidth.scale)
    FLOAT32.assert_close(fit.value, oracle.mlcv(X2, fit.bandwidth.scale))
    assert jnp.issubdtype(fit.status.dtype, jnp.integer)

    history, steps = np.asarray(fit.history), int(fit.steps)
    assert 0 < steps <= len(history)
    assert np.isfinite(history[:steps]).all()
    assert np.isnan(history[steps:]).all()
    assert history[steps - 1] == pytest.approx(float(fit.value), abs=1e-3)


@pytest.mark.parametrize(
    ("kernel", "tolerance"),
    [("epanechnikov", 1e-3), ("biweight", 1e-3), ("triweight", 1e-3), ("uniform", 2e-2)],
)
@pytest.mark.slow_cases("weight")
def test_compact_kernels_match_a_brute_force_scan(kernel, tolerance):
    for x in (X1, np.sinh(X1 / 2), np.append(X1[1:], 12.0)):
        fit = jk.select_bandwidth(jk.kde(x, kernel=kernel))
        _, best = oracle.minimize_on_grid(lambda h, x=x: oracle.mlcv(x, h, kernel), 0.1, 30)
        achieved = oracle.mlcv(x, fit.bandwidth.h, kernel)
        assert achieved < best + tolerance
        FLOAT32.assert_close(fit.value, achieved)


def test_compact_radial_kernel_converges_to_full_optimum():
    def criterion(entries):
        return oracle.mlcv(X2, [[entries[0], 0], entries[1:]], "epanechnikov")

    fit = jk.select_bandwidth(jk.kde(X2, kernel="epanechnikov"))
    shape = np.linalg.cholesky(oracle.select_mlcv_covariance(X2))[np.tril_indices(2)]
    size, _ = oracle.minimize_on_grid(lambda size: criterion(size * shape), 1, 10, 200)
    achieved = oracle.mlcv(X2, fit.bandwidth.scale, "epanechnikov")
    assert achieved < oracle.minimize_locally(criterion, size * shape) + 5e-3


def test_compact_product_kernel_matches_grid_search():
    kernel = ["biweight", "biweight"]
    fit = jk.select_bandwidth(jk.kde(X2, kernel=kernel))
    grid = np.geomspace(0.5, 6, 25)
    best = min(oracle.mlcv(X2, [a, b], kernel) for a in grid for b in grid)
    assert oracle.mlcv(X2, fit.bandwidth.scale, kernel) < best + 2e-3


def test_uniform_kernel_uses_shape_of_gaussian_optimum():
    fit = jk.select_bandwidth(jk.kde(X2, kernel="uniform"))
    covariance, gaussian = np.asarray(fit.bandwidth.covariance), oracle.select_mlcv_covariance(X2)
    assert_same_bandwidth(covariance / covariance[0, 0], gaussian / gaussian[0, 0], rtol=1e-2)
    shape = np.linalg.cholesky(gaussian)
    _, best = oracle.minimize_on_grid(lambda size: oracle.mlcv(X2, size * shape, "uniform"), 1, 10)
    assert oracle.mlcv(X2, fit.bandwidth.scale, "uniform") < best + 4e-2


def test_custom_kernel_optimum_matches_rescaled_gaussian():
    model = jk.kde(X1, "mlcv", kernel=jk.kernels.custom(log_profile=lambda u: -2 * u**2))
    np.testing.assert_allclose(model.bandwidth.h, 2 * oracle.select_mlcv_bandwidth(X1), rtol=2e-3)


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_optax_optimizers_converge_to_optimum(optimizer):
    fit = jk.select_bandwidth(jk.kde(X2), "mlcv", structure="diagonal", optimizer=optimizer)
    assert_converged(fit)
    assert_same_bandwidth(
        fit.bandwidth.covariance, oracle.select_mlcv_covariance(X2, "diagonal"), 1e-2
    )


def test_held_out_likelihood_criterion_converges():
    held_out = draw_sample(N, 1, seed=7)
    fit = jk.select_bandwidth(jk.kde(X1), lambda model: -model.logpdf(held_out).mean())
    assert_converged(fit)
    _, best = oracle.minimize_on_grid(lambda h: -oracle.logpdf(X1, held_out, h).mean(), 0.05, 5)
    assert fit.value == pytest.approx(best, abs=1e-4)


def test_data_independent_criterion_converges_to_target():
    target = np.array([[0.5, -0.2], [-0.2, 0.8]])
    fit = jk.select_bandwidth(
        jk.kde(X2), lambda model: jnp.sum((model.bandwidth.covariance - target) ** 2)
    )
    assert_converged(fit)
    assert_same_bandwidth(fit.bandwidth.covariance, target, rtol=2e-3)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"optimizer": optax.sgd(0.1), "max_steps": 2}, "MAX_STEPS"),
        ({"criterion": lambda model: -jnp.log(model.bandwidth.h).sum()}, "AT_BOUND"),
        ({"criterion": lambda model: jnp.nan * model.bandwidth.h.sum()}, "NOT_FINITE"),
    ],
    ids=["max steps", "at bound", "not finite"],
)
def test_nonconvergence_warning_names_status(options, status):
    with pytest.warns(jk.ConvergenceWarning, match=f"did not converge.*status={status}"):
        fit = jk.select_bandwidth(jk.kde(X2), **options)
    assert not fit.converged
    assert fit.status == jk.Status[status]
    assert fit.steps <= options.get("max_steps", np.inf)


def test_bound_warning_names_criterion_column_and_bound():
    def log_width(model):
        return jnp.log(model.bandwidth.h).sum()

    # The lower bound is half the smallest gap.
    message = r'"log_width".* column 0 reached its lower bound 0\.5 \(status=AT_BOUND\)'
    with pytest.warns(jk.ConvergenceWarning, match=message):
        jk.select_bandwidth(jk.kde(np.arange(float(N)), 1.0), log_width)


@pytest.mark.slow
def test_traced_nonconvergence_sets_status_without_warning():
    fit = jax.jit(lambda x: jk.select_bandwidth(jk.kde(x), max_steps=1))(X2)
    assert not fit.converged
    assert fit.status == jk.Status.MAX_STEPS


@may_not_converge
def test_bandwidth_is_at_least_half_the_rounding_step():
    assert jk.kde(np.round(X1), "mlcv").bandwidth.h[0] >= 0.5 * (1 - 1e-5)


@pytest.mark.parametrize(
    ("options", "hint"), [({"criterion": "mlvc"}, "mlcv"), ({"structure": "banded"}, "diagonal")]
)
def test_unknown_option_lists_the_choices(options, hint):
    with pytest.raises(ValueError, match=hint):
        jk.select_bandwidth(jk.kde(X2), **options)


def test_full_selection_is_independent_of_cluster_separation():
    data = X2 + 1e4 * (np.arange(len(X2)) % 2)[:, None]
    fit = jk.select_bandwidth(jk.kde(data))
    near = X2 + 1e2 * (np.arange(len(X2)) % 2)[:, None]
    assert fit.converged
    assert_same_bandwidth(fit.bandwidth.covariance, jk.kde(near, "mlcv").bandwidth.covariance, 5e-3)


def test_gradient_flows_through_criterion_closure(x64):
    model = jk.kde(X1, 1.0)

    def select_h(target):
        return jk.select_bandwidth(
            model, lambda m: (m.bandwidth.h[0] - target**2) ** 2
        ).bandwidth.h[0]

    np.testing.assert_allclose(jax.grad(select_h)(0.8), 1.6, rtol=1e-4)
