"""The corner plot."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose
from scipy import signal, stats

import jaxkde as jk
from tests import oracle
from tests.support import WEIGHTS, X1, X2, N


def get_curves(axes):
    return [ax.lines[0].get_xydata() for ax in axes.diagonal()]


@pytest.mark.slow
def test_selected_model_is_drawn_like_its_data():
    expected = get_curves(jk.plot.corner(X2))
    for model in (jk.kde(X2), jk.kde(X2, "scott"), jk.select_bandwidth(jk.kde(X2, 1), "normal")):
        assert_allclose(get_curves(jk.plot.corner(model)), expected, atol=1e-6)


def test_numbers_give_the_marginals_of_the_joint_density():
    widths = [0.4, 0.7]
    for axes in (
        jk.plot.corner(jk.kde(X2, widths)),
        jk.plot.corner(X2, bandwidth=widths),
        jk.plot.corner(jk.kde(X2), bandwidth=[0.2, 0.35], adjust=2),
    ):
        for curve, column, width in zip(get_curves(axes), X2.T, widths, strict=True):
            assert_allclose(curve[:, 1], oracle.pdf(column, curve[:, 0], width), atol=1e-5)


def test_diagonal_matches_dense_bias_correction():
    ((nodes, heights),) = (curve.T for curve in get_curves(jk.plot.corner(X1, weights=WEIGHTS)))
    weights = WEIGHTS / WEIGHTS.sum()
    h = float(jk.kde(X1, weights=weights).bandwidth.h[0]) * (weights @ weights) ** (1 / 9 - 1 / 5)
    kernel = stats.norm.pdf(nodes[:, None], X1, h)
    pilot_at_rows = stats.norm.pdf(X1[:, None], X1, h) @ weights
    expected = (kernel @ weights) * (kernel @ (weights / pilot_at_rows))
    assert_allclose(heights, expected / np.trapezoid(expected, nodes), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "engine"), [(0, "auto"), (1, "exact"), (2, "exact")])
def test_weighted_bounded_posterior_is_smooth_and_calibrated(seed, engine):
    rng = np.random.default_rng(seed)
    x, held_out = 1.2 * rng.normal(size=(5000, 2)), rng.normal(size=(20_000, 2))
    weights = np.exp(-(1 - 1 / 1.2**2) * (x**2).sum(axis=1) / 2)
    x[:, 0], held_out[:, 0] = abs(x[:, 0]), abs(held_out[:, 0])
    axes = jk.plot.corner(x, weights=weights, bounds=[(0, None), None], engine=engine)
    for k, (truth, bounds) in enumerate([(stats.halfnorm, (0, None)), (stats.norm, None)]):
        nodes, heights = get_curves(axes)[k].T
        assert_allclose(heights, truth.pdf(nodes), atol=0.06 * heights.max())
        assert len(signal.find_peaks(heights)[0]) <= 1
        # Bumps add to the total variation of the slope.
        plain = np.asarray(jk.kde(x[:, k], weights=weights, bounds=bounds).pdf(nodes))
        assert abs(np.diff(heights, 2)).sum() < abs(np.diff(plain, 2)).sum()
    assert axes[1, 0].get_xlim()[0] == 0
    # A contour that ends on the bound is closed along it.
    paths = axes[1, 0].findobj(ContourSet)[0].get_paths()
    coverage = [path.contains_points(held_out).mean() for path in paths]
    assert_allclose(coverage, [0.95, 0.68], atol=0.02)


@pytest.mark.slow
def test_options_of_kde_apply_to_each_panel():
    x = np.stack([abs(X2[:, 0]), X2[:, 1] % 3], axis=1)
    x[0, 0] = np.nan
    options = {"weights": WEIGHTS, "kernel": "biweight", "nan_policy": "omit", "engine": "exact"}
    domains = [{"bounds": (0, None)}, {"periods": 3, "min_bandwidth": 1.9}]
    axes = jk.plot.corner(
        x,
        bandwidth="scott",
        bounds=[(0, None), None],
        periods=[None, 3],
        min_bandwidth=[0, 1.9],
        **options,
    )
    x[0] = np.nan
    for curve, column, domain in zip(get_curves(axes), x.T, domains, strict=True):
        expected = jk.kde(column, "scott", **options, **domain).pdf(curve[:, 0])
        assert_allclose(curve[:, 1], expected, atol=1e-5)


@pytest.mark.slow
def test_tiny_period_with_a_compact_kernel():
    x, period = X1 % 2 * 1e-6, 2e-6
    (curve,) = get_curves(jk.plot.corner(x, periods=period, kernel="epanechnikov"))
    expected = jk.kde(x, periods=period, kernel="epanechnikov").pdf(curve[:, 0])
    assert_allclose(curve[:, 1], expected, rtol=1e-3)


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**80])
def test_contours_are_equivariant_under_extreme_units(scale):
    expected, actual = (
        jk.plot.corner(x)[1, 0].findobj(ContourSet)[0].get_paths()[1].vertices
        for x in (X2, X2 * scale)
    )
    assert_allclose(np.ptp(actual, axis=0) / scale, np.ptp(expected, axis=0), rtol=1e-3)


def test_truths_and_labels():
    frame = pd.DataFrame(X2, columns=["$a", "b$"])
    axes = jk.plot.corner(frame, truths={"b$": 30}, labels=[r"$\Omega_m$", None])
    jk.plot.corner(frame, axes, truths=[1, None], color="C1")
    axes[0, 0].figure.canvas.draw()
    assert [line.get_xydata()[0].tolist() for line in axes[1, 0].lines] == [[0, 30], [1, 0]]
    assert axes[1, 1].lines[1].get_xdata()[0] == 30 < axes[1, 0].get_ylim()[1]
    x_label, y_label = axes[1, 0].xaxis.label, axes[1, 0].yaxis.label
    assert (x_label.get_text(), x_label.get_parse_math()) == (r"$\Omega_m$", True)
    assert (y_label.get_text(), y_label.get_parse_math()) == ("b$", False)


@pytest.mark.slow
def test_constant_and_collinear_columns_are_drawn():
    axes = jk.plot.corner(np.stack([X1, np.full(N, 5.0), 2 * X1, np.zeros(N)], axis=1))
    for k, value in ((1, 5), (3, 0)):
        nodes, heights = get_curves(axes)[k].T
        assert_allclose(np.trapezoid(nodes * heights, nodes), value, atol=1e-3)
        assert (heights > heights.max() / 2).mean() < 0.05
    assert list(axes[3, 1].get_xticks()) == [5]
    assert axes[3, 1].lines[0].get_xydata().tolist() == [[5, 0]]
    band, diagonal = (axes[k, 0].findobj(ContourSet)[0].get_paths()[0].vertices for k in (1, 2))
    assert_allclose(band[:, 1], 5, atol=0.1)
    assert np.corrcoef(diagonal.T)[0, 1] > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truths": [1, 2, 3]}, "truths must have one entry for each of 2"),
        ({"truths": [1, np.inf]}, "truths must be finite"),
        ({"labels": "ab"}, "labels must have one entry for each of 2"),
        ({"labels": {"c": "x"}}, "no column 'c'"),
        ({"bandwidth": 0.5, "structure": "full"}, "structure has no effect"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jk.plot.corner(X2, **options)
