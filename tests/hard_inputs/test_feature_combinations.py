"""Features that are right alone stay right together."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxkde as jk
from jaxkde._estimators.wrapping import has_selected_bandwidth

RNG = np.random.default_rng(0)
X, WIDTHS = RNG.normal(size=(200, 2)), RNG.uniform(0.2, 0.5, 200)
METHODS = {
    "modes": lambda model: model.modes(),
    "band": lambda model: model.band(np.array([0.0, 6.0])),
    "quantile": lambda model: model.quantile(np.array([0.001, 0.5])),
    "interval": lambda model: model.interval(0.9),
    "grid": lambda model: model.grid(32)[1],
    "plot": lambda model: jk.plot.density(model, plt.subplots()[1]).lines[0].get_xydata(),
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.slow_cases("quantile|interval")
def test_results_depend_on_the_product_of_bandwidth_and_widths(method):
    expected = method(jk.kde(X[:, 0], 1.0, widths=WIDTHS))
    for scale in (1e-4, 1e3):
        actual = method(jk.kde(X[:, 0], 1 / scale, widths=scale * WIDTHS))
        assert_allclose(actual, expected, rtol=2e-3, atol=1e-6)


def test_plot_selects_the_same_density_for_any_scale_of_widths():
    small, large = (
        jk.plot.density(X[:, 0], plt.subplots()[1], widths=scale * WIDTHS).lines[0].get_xydata()
        for scale in (1, 1000)
    )
    assert_allclose(large, small, rtol=2e-3, atol=1e-6)


def test_widths_count_towards_the_wrap_limit_of_a_period():
    options = {"kernel": "epanechnikov", "periods": 1.0}
    x = np.linspace(0.3, 0.7, 200)
    with pytest.raises(ValueError, match="wrap at most"):
        jk.kde(x, 0.3, widths=np.full(200, 10.0), **options)
    narrow = jk.kde(x, widths=np.full(200, 0.01), **options)
    assert_allclose(0.01 * narrow.bandwidth.h, jk.kde(x, **options).bandwidth.h, rtol=1e-3)


def test_rows_repeated_across_groups_do_not_depend_on_the_labels():
    x, folds = np.random.default_rng(1).choice(X[:60, 0], 300), np.arange(300) % 5
    first, second = (jk.kde(x, 0.4, groups=labels) for labels in (folds, 4 - folds))
    assert_allclose(first.band(0.0), second.band(0.0), rtol=1e-4)
    assert_allclose(first.level(0.5), second.level(0.5), rtol=1e-4)
    # With four degrees of freedom, the band is somewhat wider than that of independent rows.
    assert np.ptp(first.band(0.0)) < 3 * np.ptp(jk.kde(x, 0.4).band(0.0))


def test_one_remaining_group_raises():
    groups = np.arange(200) % 2
    with pytest.raises(ValueError, match="one distinct label"):
        jk.kde(X[:, 0], groups=groups, weights=groups)
    with pytest.raises(ValueError, match="one distinct label"):
        jk.plot.density(X[:, 0], hue=groups, groups=groups, band=True)


def test_compiled_function_leaks_no_state_between_models():
    identity = jax.jit(lambda model: model)
    identity(jk.kde(X[:, 0]))
    assert not has_selected_bandwidth(identity(jk.kde(X[:, 0], 0.05)))


@pytest.mark.parametrize(("row_count", "sample_count"), [(200, 12), (20_000, 1)])
@pytest.mark.slow_cases("20000")
def test_levels_of_debiased_model_hold_their_mass(row_count, sample_count):
    rng, masses, coverages = np.random.default_rng(2), np.array([0.68, 0.95]), []
    for _ in range(sample_count):
        model = jk.debias(jk.kde(rng.normal(size=(row_count, 2))))
        log_densities = np.asarray(model.logpdf(rng.normal(size=(4000, 2))))
        coverages.append((log_densities[:, None] > np.asarray(model.log_level(masses))).mean(0))
    assert_allclose(np.mean(coverages, axis=0), masses, atol=0.03)


def test_debias_counts_repeated_rows_once():
    once, repeated = (jk.debias(jk.kde(np.repeat(X[:, 0], k), 0.3)) for k in (1, 20))
    assert_allclose(repeated.bandwidth.h, once.bandwidth.h, rtol=0.01)


@pytest.mark.parametrize("period", [None, 7.0])
def test_kl_divergence_requires_equal_periods(period):
    with pytest.raises(ValueError, match="same periods"):
        jk.kl_divergence(jk.kde(X[:, 0], 0.1, periods=1.0), jk.kde(X[:, 1], 0.1, periods=period))


def test_legend_names_the_responses():
    model = jk.regression(X[:, 0], pd.DataFrame(X, columns=["mass", "speed"]), 0.5)
    legend = jk.plot.regression(model).get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["mass", "speed"]
