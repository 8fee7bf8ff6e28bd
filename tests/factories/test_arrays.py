import jax.numpy as jnp
import numpy as np
import pytest

import jaxkde as jk
from tests import oracle
from tests.support import FLOAT32, Q1, Q2, SCALE, WEIGHTS, X1, X2, N

on_host_and_device = pytest.mark.parametrize("array", [np.array, jnp.array], ids=["numpy", "jax"])


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, tuple, np.asfortranarray, np.float32, jnp.asarray],
    ids=["list", "tuple", "fortran", "float32", "jax"],
)
def test_accepts_any_array_container(convert):
    h = np.array([0.5, 1.5])
    model = jk.kde(convert(X2), convert(h), weights=convert(WEIGHTS))
    FLOAT32.assert_close(model.logpdf(convert(Q2)), oracle.logpdf(X2, Q2, h, weights=WEIGHTS))


@on_host_and_device
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float16])
def test_narrow_dtypes_are_promoted(array, dtype):
    x, q = np.arange(N) * 4, np.array([0, 3, 50, 100, 200, 255])
    model = jk.kde(array(x, dtype), 5, weights=array(x + 1, dtype))
    FLOAT32.assert_close(model.logpdf(array(q, dtype)), oracle.logpdf(x, q, 5, weights=x + 1))


def test_model_is_unaffected_by_input_mutation(precision):
    x, w = X1.astype(precision.dtype), WEIGHTS.astype(precision.dtype)
    model = jk.kde(x, 0.5, weights=w)
    x[:], w[:] = 0, 1
    precision.assert_close(model.logpdf(Q1), oracle.logpdf(X1, Q1, 0.5, weights=WEIGHTS))


@on_host_and_device
def test_omit_drops_rows_and_preserves_row_indices(array):
    x = X2.copy()
    x[3, 0] = x[10, 1] = np.nan
    valid_mask = ~np.isnan(x).any(axis=1)
    model = jk.kde(array(x), 0.8, weights=WEIGHTS, nan_policy="omit")

    expected = np.full(N, np.nan)
    expected[valid_mask] = oracle.loo_logpdf(x[valid_mask], 0.8, weights=WEIGHTS[valid_mask])
    FLOAT32.assert_close(model.loo_logpdf(), expected)
    FLOAT32.assert_close(
        model.logpdf(Q2), oracle.logpdf(x[valid_mask], Q2, 0.8, weights=WEIGHTS[valid_mask])
    )
    FLOAT32.assert_close(
        jk.criteria.mlcv(model), oracle.mlcv(x[valid_mask], 0.8, weights=WEIGHTS[valid_mask])
    )


def test_omitting_every_row_raises():
    with pytest.raises(ValueError, match=r"row|missing"):
        jk.kde([np.nan, np.nan], 1.0, nan_policy="omit")


@on_host_and_device
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_non_finite_data_error_reports_count_and_column(array, invalid_value):
    x = X2.copy()
    x[:7, 1] = invalid_value
    with pytest.raises(ValueError, match="column 1") as error:
        jk.kde(array(x), 1.0)
    error.match(r"\b7\b")


@on_host_and_device
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.append(WEIGHTS[1:], -1.0), "negative"),
        (np.append(WEIGHTS[1:], np.nan), "finite|NaN"),
        (np.append(WEIGHTS[1:], np.inf), "finite"),
        (np.zeros(N), "zero"),
        (WEIGHTS[1:], f"{N - 1}"),
        (np.ones((N, 2)), "shape"),
    ],
    ids=["negative", "nan", "infinite", "all zero", "short", "matrix"],
)
def test_invalid_weights_raise(array, weights, message):
    with pytest.raises(ValueError, match=message) as error:
        jk.kde(X1, 1.0, weights=array(weights))
    error.match("weight")


@on_host_and_device
@pytest.mark.parametrize("h", [0.0, -1.0, np.nan, np.inf, [1.0, 0.0]], ids=str)
def test_invalid_bandwidth_raises(array, h):
    with pytest.raises(ValueError, match=r"positive|finite"):
        jk.kde(X2, array(h))


def test_matrix_bandwidth_error_names_both_constructors():
    with pytest.raises(ValueError, match="from_scale") as error:
        jk.kde(X2, SCALE)
    error.match("from_covariance")


def test_bandwidth_and_kernel_sizes_must_match_column_count():
    with pytest.raises(ValueError, match="column"):
        jk.kde(X2, [1.0, 1.0, 1.0])
    with pytest.raises(ValueError, match="column"):
        jk.kde(X2, jk.Bandwidth.from_scale(np.eye(3)))
    with pytest.raises(ValueError, match="column"):
        jk.kde(X2, 1.0, kernel=["gaussian"] * 3)


def test_product_kernel_rejects_covariance_bandwidth():
    with pytest.raises(ValueError, match="from_scale"):
        jk.kde(X2, jk.Bandwidth.from_covariance(SCALE), kernel=["biweight", "biweight"])


@pytest.mark.parametrize("shape", [(), (4, 3, 2)])
def test_data_of_the_wrong_rank_raise(shape):
    with pytest.raises(ValueError, match="shape"):
        jk.kde(np.ones(shape), 1.0)


def test_complex_data_raise():
    with pytest.raises((TypeError, ValueError), match=r"complex|real"):
        jk.kde(X1 + 1j, 1.0)


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"bandwidth": "silvermann"}, "scott"),
        ({"kernel": "gauss"}, "epanechnikov"),
        ({"nan_policy": "drop"}, "omit"),
        ({"engine": "fast"}, "exact"),
    ],
    ids=["bandwidth", "kernel", "nan_policy", "engine"],
)
def test_unknown_option_lists_the_choices(options, hint):
    with pytest.raises(ValueError, match=hint):
        jk.kde(X1, **options)
