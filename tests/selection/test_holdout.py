import jax
import numpy as np
import pandas as pd
import pytest

import jaxkde as jk
from jaxkde.criteria import make_holdout
from tests import oracle
from tests.support import WEIGHTS, X1, X2, N, draw_sample, record_compilations

V1, V2 = draw_sample(N, 1, seed=7), draw_sample(N, 2, seed=7)


def compute_loss(h, validation=V1):
    return -oracle.logpdf(X1, validation, h).mean()


def test_value_applies_names_weights_and_nan_policy():
    validation = pd.DataFrame({"b": V2[:, 1], "a": np.append(V2[:-1, 0], np.nan)})
    holdout = make_holdout(validation, weights=WEIGHTS, nan_policy="omit")
    validation["b"] = 0.0
    expected = -np.average(oracle.logpdf(X2, V2[:-1], [0.5, 0.8]), weights=WEIGHTS[:-1])
    model = jk.kde(pd.DataFrame(X2, columns=["a", "b"]), [0.5, 0.8])
    np.testing.assert_allclose(holdout(model), expected, rtol=1e-5)


def test_selection_and_scan_reuse_compiled_code_for_other_rows():
    def check_rows(training, validation):
        def compute_expected(h):
            return -oracle.logpdf(training, validation, h).mean()

        model, holdout, widths = jk.kde(training, 1.0), make_holdout(validation), [0.3, 0.6, 1.2]
        fit = jk.select_bandwidth(model, holdout)
        expected_h, expected_value = oracle.minimize_on_grid(compute_expected, 0.1, 3)
        np.testing.assert_allclose(fit.bandwidth.h, expected_h, rtol=1e-2)
        np.testing.assert_allclose(fit.value, expected_value, rtol=1e-5)
        curve = jk.scan_bandwidth(model, widths, holdout)
        np.testing.assert_allclose(curve, list(map(compute_expected, widths)), rtol=1e-5)

    check_rows(X1, V1)
    with record_compilations() as names:
        check_rows(V1[:-2], X1[:-5])
    assert names == []


@pytest.mark.slow
def test_selected_bandwidth_is_differentiable_in_the_validation_rows(x64):
    def select_width(stretch):
        return jk.select_bandwidth(jk.kde(X1, 1.0), make_holdout(stretch * V1)).bandwidth.h[0]

    h, derivative = jax.jit(jax.vmap(jax.value_and_grad(select_width)))(np.array([1.2]))
    hessian = oracle.hessian(lambda x: compute_loss(x[0], x[1] * V1), np.array([h[0], 1.2]))
    np.testing.assert_allclose(derivative, -hessian[0, 1] / hessian[0, 0], rtol=1e-3)


def test_invalid_rows_raise():
    model = jk.kde([1.0, 2, 4], 1.0, bounds=(0, None))
    for rows, message in [
        ([1, -1], "1 of 2 rows are outside the model's bounds"),
        ([1, np.nan], "in make_holdout: .*nan_policy"),
        ([], "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_holdout(rows)(model)
    with pytest.raises(TypeError, match="not a model of y given x"):
        make_holdout(V1)(jk.regression(X1, V1, 1.0))
