import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose
from scipy import stats

import jaxkde as jk
from tests import oracle
from tests.support import WEIGHTS, X1, X2

INVALID_MATHTEXT = r"_cost in $\nosuch{$"


def test_density_curve_matches_pdf_and_histogram_has_unit_area():
    ax = plt.subplots()[1]
    model = jk.kde(X1, 0.5, weights=WEIGHTS)
    assert jk.plot.density(model, ax, rug=True, band=0.9, histogram=True) is ax
    nodes, heights = ax.lines[0].get_data()
    assert_allclose(heights, np.exp(oracle.logpdf(X1, nodes, 0.5, weights=WEIGHTS)), atol=1e-5)
    assert_allclose(np.sort(ax.lines[1].get_xdata()), np.sort(X1))
    bars = ax.patches[0].get_data()
    assert_allclose(bars.values @ np.diff(bars.edges), 1, rtol=1e-5)


def test_default_limits_exclude_far_outlier():
    x = np.append(stats.norm.ppf((np.arange(99) + 0.5) / 99), 1e5)
    ax = jk.plot.density(jk.kde(x, 0.4), rug=True, histogram=True)
    assert ax.get_xlim()[1] < 10
    expected_peak = stats.norm.pdf(0, x, 0.4).mean()
    assert_allclose(ax.lines[0].get_ydata().max(), expected_peak, rtol=1e-3)


def test_dates_use_matplotlib_date_coordinates():
    times = pd.Series(pd.Timestamp("2024-03-01", tz="Asia/Tokyo") + pd.to_timedelta(X1, "D"))
    ax = jk.plot.density(times, rug=True, limits=(times.min(), times.max()))
    expected = matplotlib.dates.date2num([times.min(), times.max()])
    assert_allclose(ax.lines[0].get_xdata()[[0, -1]], expected, rtol=0, atol=1e-6)


def test_names_and_labels_are_not_parsed_as_mathtext():
    frame = pd.DataFrame(
        {INVALID_MATHTEXT: X1, "$^$": np.where(WEIGHTS > 1, INVALID_MATHTEXT, "b")}
    )
    ax = jk.plot.density(jk.kde(frame, [0.5, 0.1]))
    ax.figure.canvas.draw()
    assert ax.get_xlabel() == INVALID_MATHTEXT
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [INVALID_MATHTEXT, "b"]
    axes = jk.plot.corner(jk.kde(frame, [0.5, 0.1]))
    axes[0, 0].figure.canvas.draw()
    assert [text.get_text() for text in axes[1, 0].get_yticklabels()] == [INVALID_MATHTEXT, "b"]


def test_contours_enclose_requested_mass_of_held_out_data():
    x, held_out = np.random.default_rng(0).normal(size=(2, 2000, 2)) @ [[1, 0.5], [0, 1]]
    ax = jk.plot.contour(jk.kde(x, 0.35), masses=[0.5, 0.9], fill=False)
    (contour_set,) = ax.findobj(ContourSet)
    coverage = [path.contains_points(held_out).mean() for path in contour_set.get_paths()]
    assert_allclose(coverage, [0.9, 0.5], atol=0.035)


def test_regression_curve_matches_dense_fit_and_labels_response():
    y = pd.Series(np.sin(X1), name=INVALID_MATHTEXT)
    ax = jk.plot.regression(jk.regression(X1, y, 0.5))
    ax.figure.canvas.draw()
    nodes, means = ax.lines[0].get_data()
    kernel = stats.norm.pdf(nodes[:, None], X1, 0.5)
    assert_allclose(means, kernel @ y / kernel.sum(axis=1), atol=1e-5)
    assert ax.get_ylabel() == INVALID_MATHTEXT


def test_criterion_marker_is_at_the_minimum():
    curve, marker = jk.plot.criterion(X1).lines
    assert_allclose(marker.get_xdata(), oracle.select_mlcv_bandwidth(X1), rtol=2e-3)
    assert_allclose(marker.get_ydata(), curve.get_ydata().min(), rtol=1e-6)


def test_tradeoff_matches_normal_closed_form():
    bias, variance, *_ = jk.plot.tradeoff(100, jk.theory.marron_wand(1)).lines
    h, scale = bias.get_xdata(), 2 * np.sqrt(np.pi)
    assert_allclose(variance.get_ydata(), (1 / h - (1 + h**2) ** -0.5) / 100 / scale, rtol=1e-3)
    expected = (1 + h**2) ** -0.5 - 2 * (1 + h**2 / 2) ** -0.5 + 1
    assert_allclose(bias.get_ydata(), expected / scale, rtol=1e-2)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: jk.plot.density(X2), "plot.contour"),
        (lambda: jk.plot.contour(X1), "two columns"),
        (lambda: jk.plot.corner(np.eye(17)), "limit of 16"),
        (lambda: jk.plot.history(jk.select_bandwidth(jk.kde(X1), "scott")), "no steps"),
    ],
)
def test_unsupported_plot_input_raises(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
