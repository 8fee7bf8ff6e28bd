import numpy as np
import pytest
from scipy import stats

import jaxkde as jk
from tests import oracle, reference
from tests.support import FLOAT32, KERNELS, Q1, Q2, SCALE, WEIGHTS, X1, X2, N, draw_sample


@reference.parametrize_cases("density_1d", "density_nd")
def test_pdf_matches_reference(case, precision):
    if "H" in case.params:
        bandwidth = jk.Bandwidth.from_covariance(case.params["H"])
    elif "B" in case.params:
        bandwidth = jk.Bandwidth.from_scale(case.params["B"])
    else:
        bandwidth = case.params["h"]
    model = jk.kde(case.data, bandwidth, kernel=case.kernel, weights=case.weights)

    tolerance = precision.pick(5e-5, 0.0)
    case.check(
        "pdf", model.pdf(case.points), rtol=tolerance, atol=tolerance * case["pdf"].max() / 10
    )
    if "logpdf" in case:
        case.check("logpdf", model.logpdf(case.points), rtol=tolerance, atol=10 * tolerance)


@pytest.mark.parametrize(
    "kernel",
    [*KERNELS, ["biweight", "biweight"], ["gaussian", "uniform"]],
    ids=lambda kernel: kernel if isinstance(kernel, str) else "*".join(kernel),
)
@pytest.mark.slow_cases("float64")
def test_weighted_full_bandwidth_matches_oracle(kernel, precision):
    model = jk.kde(X2, jk.Bandwidth.from_scale(SCALE), kernel=kernel, weights=WEIGHTS)
    precision.assert_close(model.logpdf(Q2), oracle.logpdf(X2, Q2, SCALE, kernel, WEIGHTS))
    precision.assert_close(model.loo_logpdf(), oracle.loo_logpdf(X2, SCALE, kernel, WEIGHTS))


@pytest.mark.parametrize("bandwidth", [0.7, [0.5, 1.5]], ids=["scalar", "diagonal"])
def test_scalar_and_diagonal_bandwidths_match_oracle(bandwidth, precision):
    model = jk.kde(X2, bandwidth)
    precision.assert_close(model.logpdf(Q2), oracle.logpdf(X2, Q2, bandwidth))
    precision.assert_close(model.pdf(Q2), oracle.pdf(X2, Q2, bandwidth))


@pytest.mark.parametrize("kernel", ["gaussian", "triweight"])
def test_forty_columns_match_oracle(kernel):
    x = draw_sample(N, 40)
    FLOAT32.assert_close(
        jk.kde(x, 30.0, kernel=kernel).logpdf(x[:6] + 1), oracle.logpdf(x, x[:6] + 1, 30.0, kernel)
    )


def test_agrees_with_scipy(precision):
    scipy_kde = stats.gaussian_kde(X2.T, weights=WEIGHTS.copy())
    model = jk.kde(X2, jk.Bandwidth.from_covariance(scipy_kde.covariance), weights=WEIGHTS)
    precision.assert_close(model.logpdf(Q2), scipy_kde.logpdf(Q2.T))


@pytest.mark.parametrize("kernel", KERNELS)
def test_area_is_one(kernel):
    grid = np.linspace(-9, 12, 4001)
    density = jk.kde(X1, 0.8, kernel=kernel, weights=WEIGHTS).pdf(grid)
    assert np.trapezoid(np.asarray(density), grid) == pytest.approx(1.0, abs=1e-3)


def test_results_have_the_working_precision(precision):
    model = jk.kde(X1, 0.5)
    for result in (model.pdf(Q1), model.logpdf(Q1), model.loo_logpdf()):
        assert result.dtype == precision.dtype


@pytest.mark.parametrize("shape", [(), (0,), (6,), (2, 3)])
def test_result_has_the_query_shape(shape):
    size = int(np.prod(shape))
    for data, queries, trailing_shape in [(X1, Q1, ()), (X2, Q2, (2,))]:
        result = jk.kde(data, 0.5).logpdf(queries[:size].reshape(shape + trailing_shape))
        assert result.shape == shape
        FLOAT32.assert_close(np.ravel(result), oracle.logpdf(data, queries, 0.5)[:size])


def test_one_column_matrix_takes_one_column_queries():
    result = jk.kde(X1[:, None], 0.5).logpdf(Q1[:, None])
    assert result.shape == Q1.shape
    FLOAT32.assert_close(result, oracle.logpdf(X1, Q1, 0.5))


def test_queries_with_the_wrong_number_of_columns_raise():
    with pytest.raises(ValueError, match=r"column|shape"):
        jk.kde(X2, 0.5).pdf(np.zeros((6, 3)))


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "uniform"])
def test_nan_query_gives_nan_for_that_query_only(kernel):
    queries = Q2.copy()
    queries[2, 1] = np.nan
    expected = oracle.pdf(X2, Q2, 2.0, kernel)
    expected[2] = np.nan
    FLOAT32.assert_close(jk.kde(X2, 2.0, kernel=kernel).pdf(queries), expected)


def test_density_is_zero_at_infinity():
    np.testing.assert_array_equal(jk.kde(X1, 0.5).pdf([-np.inf, np.inf, 1e30]), 0.0)


def test_leave_one_out_equals_refitting(precision):
    other_rows = np.arange(N) != 7
    precision.assert_close(
        jk.kde(X1, 0.5, weights=WEIGHTS).loo_logpdf()[7],
        oracle.logpdf(X1[other_rows], X1[7:8], 0.5, weights=WEIGHTS[other_rows])[0],
    )


def test_leave_one_out_keeps_the_other_copies_of_a_row():
    x = np.repeat(X1[: N // 2], 2)
    FLOAT32.assert_close(jk.kde(x, 0.05).loo_logpdf(), oracle.loo_logpdf(x, 0.05))


def test_weights_are_normalised(precision):
    precision.assert_close(N * jk.kde(X1, 0.5).weights, np.ones(N))
    precision.assert_close(N * jk.kde(X1, 0.5, weights=WEIGHTS).weights, WEIGHTS / WEIGHTS.mean())


def test_integer_weights_equal_repeated_rows():
    counts = np.arange(N) % 3 + 1
    FLOAT32.assert_close(
        jk.kde(X1, 0.5, weights=counts).logpdf(Q1), oracle.logpdf(np.repeat(X1, counts), Q1, 0.5)
    )


def test_with_bandwidth_changes_only_the_bandwidth():
    model = jk.kde(X2, 2.5, kernel="biweight", weights=WEIGHTS)
    for bandwidth, scale in [(3.0, 3.0), ([2, 3], [2, 3]), (jk.Bandwidth.from_scale(SCALE), SCALE)]:
        expected = oracle.pdf(X2, Q2, scale, "biweight", WEIGHTS)
        FLOAT32.assert_close(model.with_bandwidth(bandwidth).pdf(Q2), expected)
    FLOAT32.assert_close(model.bandwidth.h, [2.5, 2.5])


def test_with_bandwidth_validates_its_argument():
    with pytest.raises(ValueError, match="positive"):
        jk.kde(X1, 0.5).with_bandwidth(-1.0)


def test_model_is_immutable():
    with pytest.raises(AttributeError):
        jk.kde(X1, 0.5).bandwidth = 1.0
