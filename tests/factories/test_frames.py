import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import jaxkde as jk
from tests import oracle
from tests.support import FLOAT32, Q1, Q2, WEIGHTS, X1, X2, N

H = [0.5, 1.5]


@pytest.fixture(params=[pd, pl], ids=["pandas", "polars"])
def library(request):
    return request.param


def make_frame(library, x):
    return library.DataFrame({"age": x[:, 0], "income": x[:, 1]})


def make_nullable_frame(library, ages, incomes):
    if library is pl:
        return pl.DataFrame({"age": ages, "income": incomes})
    return pd.DataFrame({"age": pd.array(ages, "Int64"), "income": pd.array(incomes, "Float64")})


def test_accepts_series_for_data_weights_and_queries(library):
    model = jk.kde(library.Series(X1), 0.5, weights=library.Series(WEIGHTS))
    expected = oracle.logpdf(X1, Q1, 0.5, weights=WEIGHTS)
    FLOAT32.assert_close(model.logpdf(library.Series(Q1)), expected)


def test_frames_and_arrays_are_interchangeable(library):
    expected = oracle.logpdf(X2, Q2, H)
    FLOAT32.assert_close(
        jk.kde(make_frame(library, X2), H).logpdf(make_frame(library, Q2)), expected
    )
    FLOAT32.assert_close(jk.kde(make_frame(library, X2), H).logpdf(Q2), expected)
    FLOAT32.assert_close(jk.kde(X2, H).logpdf(make_frame(library, Q2)), expected)


def test_single_column_frame_gives_one_density_per_row(library):
    result = jk.kde(library.DataFrame({"age": X1}), 0.5).logpdf(library.DataFrame({"age": Q1}))
    assert result.shape == Q1.shape
    FLOAT32.assert_close(result, oracle.logpdf(X1, Q1, 0.5))


def test_query_columns_are_matched_by_name(library):
    model = jk.kde(make_frame(library, X2), H)
    swapped = make_frame(library, Q2)[["income", "age"]]
    copies = (
        model.with_bandwidth(H),
        pickle.loads(pickle.dumps(model)),
        jax.jit(lambda m: m)(model),
    )
    for copy in (model, *copies):
        FLOAT32.assert_close(copy.logpdf(swapped), oracle.logpdf(X2, Q2, H))


def test_missing_query_column_error_names_the_column(library):
    queries = library.DataFrame({"age": Q2[:, 0], "salary": Q2[:, 1]})
    with pytest.raises(ValueError, match="income"):
        jk.kde(make_frame(library, X2), H).pdf(queries)


def test_nullable_dtypes_treat_null_as_missing(library):
    ages, incomes = list(range(N)), X1.tolist()
    x = np.column_stack([ages, incomes])
    model = jk.kde(make_nullable_frame(library, ages, incomes), H)
    FLOAT32.assert_close(model.logpdf(Q2), oracle.logpdf(x, Q2, H))

    ages[:3] = [None] * 3
    frame_with_nulls = make_nullable_frame(library, ages, incomes)
    with pytest.raises(ValueError, match="'age'") as error:
        jk.kde(frame_with_nulls, H)
    error.match(r"\b3\b")
    FLOAT32.assert_close(
        jk.kde(frame_with_nulls, H, nan_policy="omit").logpdf(Q2), oracle.logpdf(x[3:], Q2, H)
    )
    np.testing.assert_array_equal(np.isnan(model.pdf(frame_with_nulls)), np.arange(N) < 3)


def test_large_integers_keep_their_resolution(library):
    model = jk.kde(library.Series(1_700_000_000 + np.array([0, 10, 25, 45])), 15)
    expected = stats.norm.pdf(20, [0, 10, 25, 45], 15).mean()
    np.testing.assert_allclose(model.pdf(library.Series([1_700_000_020])), expected, rtol=1e-5)


def test_constant_column_error_names_the_column(library):
    with pytest.raises(ValueError, match="'income' is constant"):
        jk.kde(make_frame(library, X2 * [1, 0]))


def test_collinearity_error_names_only_collinear_columns(library):
    data = library.DataFrame({"age": X2[:, 0], "income": X2[:, 1], "months": 12 * X2[:, 0]})
    with pytest.raises(ValueError, match="collinear") as error:
        jk.kde(data, "mlcv")
    error.match("'age'.*'months'")
    assert "income" not in str(error.value)


def test_pandas_indexes_must_agree():
    data, weights = pd.Series(X1), pd.Series(WEIGHTS)
    with pytest.raises(ValueError, match="index"):
        jk.kde(data, 0.5, weights=weights[::-1])
    expected = oracle.logpdf(X1, Q1, 0.5, weights=WEIGHTS)
    FLOAT32.assert_close(jk.kde(data[::-1], 0.5, weights=weights[::-1]).logpdf(Q1), expected)


def test_accepts_pandas_frame_with_default_column_labels():
    model = jk.kde(pd.DataFrame(X2), H)
    FLOAT32.assert_close(model.logpdf(pd.DataFrame(Q2)), oracle.logpdf(X2, Q2, H))
