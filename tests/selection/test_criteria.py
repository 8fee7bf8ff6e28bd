import numpy as np
import pytest

import jaxkde as jk
from tests import oracle, reference
from tests.support import SCALE, WEIGHTS, X1, X2


@reference.parametrize_cases("cv_1d", ending="ml-np")
def test_mlcv_matches_reference(case, precision):
    value = jk.criteria.mlcv(jk.kde(case.data, case["h"]))
    assert value.shape == ()
    case.check("criterion", -value, rtol=precision.pick(1e-5, 0))


@reference.parametrize_cases("cv_nd", ending="ml-full")
def test_mlcv_with_full_matrix_matches_reference(case, precision):
    value = jk.criteria.mlcv(jk.kde(case.data, jk.Bandwidth.from_covariance(case["H"])))
    case.check("criterion", -value, rtol=precision.pick(1e-5, 0))


@pytest.mark.parametrize("kernel", ["gaussian", "biweight", ["epanechnikov", "gaussian"]], ids=str)
def test_weighted_mlcv_matches_dense_sum(kernel, precision):
    model = jk.kde(X2, jk.Bandwidth.from_scale(2 * SCALE), kernel=kernel, weights=WEIGHTS)
    precision.assert_close(jk.criteria.mlcv(model), oracle.mlcv(X2, 2 * SCALE, kernel, WEIGHTS))


def test_isolated_row_makes_mlcv_infinite():
    assert jk.criteria.mlcv(jk.kde(X1, 0.01, kernel="epanechnikov")) == np.inf


def test_isolated_row_with_zero_weight_is_ignored(precision):
    x, w = np.append(X1[1:], 1e3), np.append(WEIGHTS[1:], 0.0)
    precision.assert_close(
        jk.criteria.mlcv(jk.kde(x, 2.0, kernel="epanechnikov", weights=w)),
        oracle.mlcv(X1[1:], 2.0, "epanechnikov", WEIGHTS[1:]),
    )
