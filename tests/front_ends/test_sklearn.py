import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity as Reference
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxkde.sklearn import KernelDensity, KernelRegression
from tests import dense
from tests.support import WEIGHTS, X1, X2, N, draw_sample, may_not_converge


@may_not_converge
@parametrize_with_checks([KernelDensity(), KernelRegression()])
@pytest.mark.slow_cases("Regression.*(dtype|not_an_array|memmap|positive_only|fit2d|weight)")
def test_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_scores_match_scikit_learn():
    def compute_scores(density):
        grid = {"kerneldensity__bandwidth": [0.2, 0.5, 1.0]}
        search = GridSearchCV(make_pipeline(StandardScaler(), density), grid, cv=3)
        return search.fit(X2).cv_results_["mean_test_score"]

    assert_allclose(compute_scores(KernelDensity()), compute_scores(Reference()), rtol=1e-4)


def test_data_frame_categories_are_preserved():
    frame = pd.DataFrame({"x": X1, "kind": np.where(WEIGHTS > 1, "a", "b")})
    fitted = KernelDensity([0.5, 0.1]).fit(frame, sample_weight=WEIGHTS)
    codes = (WEIGHTS <= 1).astype(int)
    kernel_matrix = dense.compute_continuous_kernel(X1, X1, 0.5) * dense.compute_unordered_kernel(
        codes, codes, 0.1, 2
    )
    expected = np.log(np.average(kernel_matrix, 1, WEIGHTS))
    assert_allclose(fitted.score_samples(frame), expected, rtol=1e-5)
    assert set(fitted.sample(20, random_state=0).kind) == {"a", "b"}


def test_missing_value_raises():
    with pytest.raises(ValueError, match="NaN"):
        KernelRegression().fit(pd.DataFrame({"x": [1, np.nan, 3]}), [1, 2, 3])


@pytest.mark.parametrize("kernel", ["tophat", "epanechnikov", "exponential", "linear", "cosine"])
@pytest.mark.slow_cases("epanechnikov|linear")
def test_kernel_names_match_scikit_learn(kernel):
    # scikit-learn's cosine kernel integrates to 1 only in an odd number of columns.
    x = draw_sample(N, 3)
    fitted = KernelDensity(1.5, kernel=kernel).fit(x, sample_weight=WEIGHTS)
    expected = Reference(bandwidth=1.5, kernel=kernel).fit(x, sample_weight=WEIGHTS)
    actual = pickle.loads(pickle.dumps(fitted)).score_samples(x + 0.3)
    assert_allclose(actual, expected.score_samples(x + 0.3), atol=1e-5)


def test_regression_takes_kernel_names_and_several_responses():
    fitted = KernelRegression(2.0, kernel=["linear"]).fit(X1[:, None], X2)
    weights = np.maximum(1 - abs(X1[:, None] - X1) / 2, 0)
    assert_allclose(fitted.predict(X1[:, None]), weights @ X2 / weights.sum(1)[:, None], atol=1e-5)
