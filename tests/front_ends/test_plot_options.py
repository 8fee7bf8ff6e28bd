"""The bandwidth, groups, limits and time axes of density plots."""

import datetime as dt
import itertools

import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.colors import to_rgb
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose
from scipy import stats

import jaxkde as jk
from tests import oracle
from tests.support import WEIGHTS, X1, X2, N

ZONE, DAY = "America/New_York", dt.timedelta(days=1)
HUE = np.where(np.arange(N) % 3, "common", "rare")
MORNINGS = pd.Series(pd.date_range("2013-01-01 09:00", periods=N, freq="6D", tz=ZONE), name="t")


def get_note(ax):
    ax.figure.canvas.draw()
    return "".join(text.get_text() for text in ax.texts)


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def assert_curve(line, data, bandwidth, area=1.0, weights=None):
    nodes, heights = line.get_data()
    assert_allclose(heights, area * oracle.pdf(data, nodes, bandwidth, weights=weights), atol=2e-5)


def test_selected_bandwidth_hides_a_cycle_that_the_axes_cannot_show():
    rng = np.random.default_rng(0)
    days = np.repeat(np.arange(365), 20) + rng.normal(0.5, 0.05, 365 * 20)
    assert jk.kde(days).bandwidth.h[0] < 0.1
    nodes, heights = jk.plot.density(days).lines[0].get_data()
    assert_allclose(heights[(nodes > 10) & (nodes < 355)], 1 / 365, rtol=0.02)
    # A view of five days has room for the cycle.
    zoomed = jk.plot.density(days, plt.subplots()[1], limits=(10, 15)).lines[0].get_ydata()
    assert zoomed.min() < 0.01 * zoomed.max()


def test_numbers_are_not_smoothed_to_the_axes():
    assert_curve(jk.plot.density(X1, bandwidth=0.02).lines[0], X1, 0.02, 1.0)


def test_adjust_multiplies_the_bandwidth():
    assert_curve(jk.plot.density(X1, adjust=2).lines[-1], X1, 2 * jk.kde(X1).bandwidth.h)
    assert_curve(jk.plot.density(jk.kde(X1, 0.5), adjust=3).lines[-1], X1, 1.5)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, dict])
@pytest.mark.parametrize("common_norm", [True, False])
def test_hue_selects_a_bandwidth_per_group(make_frame, common_norm):
    x = np.where(HUE == "rare", 0.3 * X1, X1)
    frame = make_frame({"kind": HUE, "x": x})
    ax = jk.plot.density(frame, hue="kind", weights=WEIGHTS, common_norm=common_norm)
    assert get_legend_texts(ax) == ["common", "rare"]
    assert (ax.get_xlabel(), ax.get_legend().get_title().get_text()) == ("x", "kind")
    for line, mask in zip(ax.lines, (HUE == "common", HUE == "rare"), strict=True):
        bandwidth = jk.kde(x[mask], weights=WEIGHTS[mask]).bandwidth.h
        area = WEIGHTS[mask].sum() / WEIGHTS.sum() if common_norm else 1
        assert_curve(line, x[mask], bandwidth, area, WEIGHTS[mask])


def test_hue_omits_missing_labels_and_draws_a_group_of_one_row():
    labels = np.append([np.nan, 7], np.full(N - 2, 10))
    ax = jk.plot.density(X1, hue=labels, nan_policy="omit")
    assert get_legend_texts(ax) == ["7", "10"]
    areas = [np.trapezoid(*line.get_data()[::-1]) for line in ax.lines]
    assert_allclose(areas, np.array([1, N - 2]) / (N - 1), rtol=1e-2)


def test_colors_are_distinct_beyond_the_cycle():
    labels = pd.Categorical(np.arange(N) % 24)
    by_hue = jk.plot.density(X1, hue=labels, bandwidth=0.5)
    by_column = jk.plot.density(
        jk.kde({"x": X1, "k": pd.Series(labels)}, [0.5, 0]), plt.subplots()[1]
    )
    for ax in (by_hue, by_column):
        colors = np.array([to_rgb(line.get_color()) for line in ax.lines])
        assert len(colors) == len(get_legend_texts(ax)) == 24
        assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colors, 2)) > 0.2


@pytest.mark.slow
def test_hue_contours_enclose_the_mass_of_their_own_group():
    x, held_out = np.random.default_rng(0).normal(size=(2, 2, 2000, 2)) * [[[1]], [[0.3]]]
    x[1] += 2
    held_out[1] += 2
    ax = jk.plot.contour(
        x.reshape(-1, 2), hue=np.repeat(["a", "b"], 2000), masses=0.8, fill=False, engine="exact"
    )
    contour_sets = ax.findobj(ContourSet)
    for contour_set, rows in zip(contour_sets, held_out, strict=True):
        assert_allclose(contour_set.get_paths()[0].contains_points(rows).mean(), 0.8, atol=0.035)
    assert get_legend_texts(ax) == ["a", "b"]
    assert len({tuple(contour_set.get_edgecolor()[0]) for contour_set in contour_sets}) == 2


def test_heatmap_matches_the_density_at_the_cell_centres():
    ax = jk.plot.heatmap(X2, bandwidth=0.25, adjust=2, weights=WEIGHTS)
    (mesh,) = ax.collections
    corners = np.asarray(mesh.get_coordinates())
    centres = (corners[:-1, :-1] + corners[1:, 1:]).reshape(-1, 2) / 2
    expected = oracle.pdf(X2, centres, 0.5, weights=WEIGHTS)
    assert_allclose(mesh.get_array().ravel(), expected, atol=1e-3 * expected.max())
    assert mesh.colorbar.ax.get_ylabel() == "density"


@pytest.mark.slow
@pytest.mark.parametrize("bandwidth", [1e-4, "auto"])
def test_heatmap_keeps_the_mass_of_each_category(bandwidth):
    ax = jk.plot.heatmap({"x": X1, "kind": HUE}, bandwidth=bandwidth, limits={"x": (-9, 12)})
    (mesh,) = ax.collections
    masses = mesh.get_array() @ np.diff(mesh.get_coordinates()[0, :, 0])
    assert_allclose(masses, [2 / 3, 1 / 3], atol=0.03)
    assert [text.get_text() for text in ax.get_yticklabels()] == ["common", "rare"]


def test_note_states_the_weight_outside_the_limits():
    assert get_note(jk.plot.density(X1, bandwidth=0.5)) == ""
    ax = jk.plot.density(X1, plt.subplots()[1], bandwidth=0.5, weights=WEIGHTS, limits=(None, 2))
    percentage = 100 * WEIGHTS[X1 > 2].sum() / WEIGHTS.sum()
    assert get_note(ax) == f"{percentage:.0f}% of the data outside the limits"
    ax.set_xlim(0, 9)
    percentage = 100 * WEIGHTS[(X1 > 2) | (X1 < 0)].sum() / WEIGHTS.sum()
    assert get_note(ax).startswith(f"{percentage:.0f}% ")


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: jk.plot.density(x, bandwidth=0.5),
        lambda x: jk.plot.density(jk.histogram(x, 0.5)),
        lambda x: jk.plot.heatmap(np.stack([x, X1], axis=1), bandwidth=0.5),
        lambda x: jk.plot.regression(jk.regression(x, X1, 0.5), band=False),
    ],
    ids=["density", "histogram", "heatmap", "regression"],
)
def test_note_reports_a_far_outlier(draw):
    assert get_note(draw(np.append(X1[1:], 1e3))) == "1.7% of the data outside the limits"


def test_daily_axis_runs_from_midnight_to_midnight():
    ax = jk.plot.density(MORNINGS, periods=DAY, bandwidth=1800)
    ax.figure.canvas.draw()
    assert ax.get_xlabel() == "t (time of day)"
    expected_ticks = [f"{hour % 24:02}:00" for hour in range(0, 25, 3)]
    assert [text.get_text() for text in ax.get_xticklabels()] == expected_ticks
    assert ax.xaxis.get_offset_text().get_text() == ""
    assert ax.get_ylim()[0] == 0
    nodes, heights = ax.lines[0].get_data()
    assert_allclose(ax.get_xlim(), ax.get_xticks()[[0, -1]], atol=1e-6)
    expected = stats.norm.pdf(86400 * (nodes - ax.get_xlim()[0]), 9 * 3600, 1800)
    assert_allclose(heights, expected, atol=1e-4 * expected.max())


@pytest.mark.slow
@pytest.mark.parametrize("draw", [jk.plot.contour, jk.plot.heatmap])
def test_surfaces_show_dates_against_the_time_of_day(draw):
    data = {"date": MORNINGS, "time": MORNINGS}
    ax = draw(data, periods={"time": DAY}, bandwidth=[20 * 86400, 1800])
    assert get_note(ax) == ""
    first, last = matplotlib.dates.date2num(list(MORNINGS.iloc[[0, -1]]))
    assert first - 120 < ax.get_xlim()[0] < first < last < ax.get_xlim()[1] < last + 120
    assert [text.get_text() for text in ax.get_yticklabels()][:2] == ["00:00", "06:00"]
    assert_allclose(np.ptp(ax.get_ylim()), 1, rtol=1e-6)
    midsummer_morning = (first + last) / 2, ax.get_ylim()[0] + 9 / 24
    assert any(path.contains_point(midsummer_morning) for path in ax.collections[0].get_paths())


@pytest.mark.slow
def test_regression_draws_one_curve_per_response():
    y = np.stack([np.sin(X1), X1**2], axis=1)
    ax = jk.plot.regression(jk.regression(X1, y, 0.5))
    assert get_legend_texts(ax) == ["response 0", "response 1"]
    for line, response in zip(ax.lines, y.T, strict=True):
        kernel = stats.norm.pdf(line.get_xdata()[:, None], X1, 0.5)
        assert_allclose(line.get_ydata(), kernel @ response / kernel.sum(axis=1), atol=1e-4)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: jk.plot.density(X1, adjust=0), "adjust must be one positive"),
        (lambda: jk.plot.density(jk.histogram(X1), adjust=2), "do not apply to a Histogram"),
        (lambda: jk.plot.density(pd.Series(HUE), adjust=2), "every column is categorical"),
        (lambda: jk.plot.density(jk.kde(X1), hue=HUE), "hue can only accompany data"),
        (lambda: jk.plot.density(X1, hue=HUE[1:]), "one label per row"),
        (lambda: jk.plot.density({"x": X1}, hue="kind"), r"column names \['x'\]"),
        (lambda: jk.plot.density(X1, hue=[None, *HUE[1:]]), "hue has NaN or missing"),
        (lambda: jk.plot.density(np.arange(64), hue=np.arange(64)), "limit of 60"),
        (lambda: jk.plot.density(pd.Series(X1), hue=pd.Series(HUE)[::-1]), "pandas indexes"),
        (lambda: jk.plot.density(X1, common_norm=False), "without hue"),
        (lambda: jk.plot.density(X1, limits=(2, 1)), "low below high"),
        (lambda: jk.plot.density(np.ones(N)), "is constant"),
        (lambda: jk.plot.heatmap(X1), "two columns"),
    ],
)
def test_invalid_options_raise(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
