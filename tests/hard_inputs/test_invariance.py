"""Metamorphic tests: row order, rounding error, units, one edited row and duplicated rows.

Each test compares a result on a sample with the same result on a transformed copy. The tolerances
are those of `engine="auto"`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxkde as jk
from tests.support import RULES, assert_same_bandwidth, may_not_converge
from tests.tolerances import assert_grid_within_tolerance, assert_logs_within_tolerance

pytestmark = may_not_converge

KINDS = ("rounded", "zero_inflated", "skewed", "clustered", "repeated")
SMALL, MEDIUM, LARGE = 240, 3000, 50_000
BANDWIDTH_RTOL, CDF_RTOL = 0.01, 1e-3
# Positions are compared in multiples of h, and predictions in multiples of the spread of y.
POSITION_ATOL = PREDICTION_ATOL = 1e-3
MAX_EDIT_FACTOR = 1.5
FIXED_H = 0.4
UNIVARIATE_SELECTORS = ("auto", "isj", "sheather_jones", "plugin", *RULES)
HISTOGRAM_SELECTORS = ("auto", "normal", "iqr", "robust", "plugin", "lscv")

for_each_kind = pytest.mark.parametrize("kind", KINDS)


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@functools.cache
def draw_table(kind, row_count, dimension):
    """Draw `dimension` columns of scale about 1, and a response as the last column."""
    rng = np.random.default_rng([KINDS.index(kind), row_count, dimension])
    z = rng.normal(size=(row_count, dimension))
    z[:, 1:] = 0.6 * z[:, :1] + 0.8 * z[:, 1:]
    x = {
        "rounded": z.round(1),
        "zero_inflated": np.exp(z / 2) * (rng.random((row_count, 1)) < 0.6),
        "skewed": np.exp(z),
        "clustered": z + rng.choice([0, 8, 30], (row_count, 1), p=[0.6, 0.3, 0.1]),
        "repeated": z,
    }[kind]
    y = np.sin(2 * x[:, 0]) + 0.3 * rng.normal(size=row_count)
    table = np.column_stack([x, y.round(1) if kind == "rounded" else y])
    if kind == "repeated":
        table = table[np.sort(rng.integers(row_count // 3, size=row_count))]
    table.flags.writeable = False
    return table


def get_columns(table):
    """Return the table without its response, with shape (n,) if one column is left."""
    return table[:, 0] if table.shape[1] == 2 else table[:, :-1]


def permute_rows(table):
    return np.random.default_rng(1).permutation(table)


def sort_rows(table):
    return table[np.lexsort(table.T[::-1])]


def duplicate_rows(table):
    return permute_rows(np.concatenate([table, table]))


def add_cancellation_error(table, dtype):
    baseline = np.random.default_rng(2).uniform(100, 200, table.shape).round(1).astype(dtype)
    return (baseline + table.astype(dtype)) - baseline


@dataclass(frozen=True)
class Transformation:
    """An edit of the rows that has no effect, followed by x -> `scale` x + `shift`."""

    edit_rows: Callable = np.asarray
    scale: float = 1.0
    shift: float = 0.0

    def apply(self, table):
        return self.to_new_units(self.edit_rows(table))

    def to_new_units(self, positions):
        return self.scale * positions + self.shift

    def to_original_units(self, positions):
        return (np.asarray(positions, float) - self.shift) / self.scale


IDENTITY = Transformation()
# Each entry combines several changes, since a selection or a root search per change is slow.
FLOAT64_TRANSFORMATIONS = {
    "permuted and scaled": Transformation(permute_rows, scale=2.54e-5),
    "sorted, float64 cancellation, scaled and shifted": Transformation(
        lambda table: add_cancellation_error(sort_rows(table), np.float64), scale=1.8, shift=32.0
    ),
}
TRANSFORMATIONS = FLOAT64_TRANSFORMATIONS | {
    "float32 cancellation": Transformation(lambda table: add_cancellation_error(table, np.float32))
}
DUPLICATION = {"duplicated": Transformation(duplicate_rows)}


@pytest.fixture
def assert_invariant(subtests):
    """Compare `compute(table, transformation)` with its value for the identity."""

    def check_transformations(compute, table, assert_close, transformations=TRANSFORMATIONS):
        expected = compute(table, IDENTITY)
        for name, transformation in transformations.items():
            with subtests.test(name):
                assert_close(compute(transformation.apply(table), transformation), expected)

    return check_transformations


def assert_same_covariance(actual, expected):
    assert_same_bandwidth(actual, expected, BANDWIDTH_RTOL)


def get_covariance(model, transformation):
    return np.asarray(model.bandwidth.covariance, float) / transformation.scale**2


def select_density_covariance(name, table, transformation=IDENTITY):
    return get_covariance(jk.kde(get_columns(table), name), transformation)


def select_bounded_covariance(name, table, transformation):
    bounds = (transformation.to_new_units(0.0), None)
    return get_covariance(jk.kde(get_columns(table), name, bounds=bounds), transformation)


def select_regression_covariance(name, table, transformation):
    model = jk.regression(get_columns(table), table[:, -1], name, degree=int(name == "plugin"))
    return get_covariance(model, transformation)


def select_squared_bin_width(name, table, transformation):
    return [[(float(jk.histogram(table[:, 0], name).width) / transformation.scale) ** 2]]


CLOSED_FORM_CASES = [
    *((name, 1, n) for name in UNIVARIATE_SELECTORS for n in (SMALL, MEDIUM, LARGE)),
    *((name, d, SMALL) for name in ("auto", "plugin", *RULES) for d in (2, 6)),
    *(("auto", d, MEDIUM) for d in (2, 6)),
    *((name, 2, LARGE) for name in ("auto", "plugin")),
]
CROSS_VALIDATION_CASES = [
    ("mlcv", 1, SMALL),
    *(mark_slow(name, 1, SMALL) for name in ("lscv", "bcv", "scv")),
    *(mark_slow("mlcv", d, SMALL) for d in (2, 6)),
]
SENSITIVE_SHAPES = ((1, LARGE), (6, MEDIUM))
REGRESSION_CASES = [mark_slow("lscv", SMALL), mark_slow("aicc", SMALL)]


def get_transformations(kind, sensitive_kinds):
    """Return the transformations, without float32 cancellation for `sensitive_kinds`.

    A known limit: it rounds continuous values to a step of 1e-5, and the resulting ties count as
    repeated rows, which moves some selectors by more than `BANDWIDTH_RTOL`.
    """
    return FLOAT64_TRANSFORMATIONS if kind in sensitive_kinds else TRANSFORMATIONS


@for_each_kind
class TestSelectors:
    @pytest.mark.parametrize(
        ("name", "dimension", "row_count"), CLOSED_FORM_CASES + CROSS_VALIDATION_CASES
    )
    def test_density(self, assert_invariant, kind, name, dimension, row_count):
        select = functools.partial(select_density_covariance, name)
        is_sensitive = name in ("auto", "isj") and (dimension, row_count) in SENSITIVE_SHAPES
        transformations = get_transformations(kind, {"zero_inflated"} if is_sensitive else ())
        table = draw_table(kind, row_count, dimension)
        assert_invariant(select, table, assert_same_covariance, transformations)

    @pytest.mark.parametrize("name", ["auto", "plugin"])
    @pytest.mark.parametrize("row_count", [SMALL, LARGE])
    def test_bounded_density(self, assert_invariant, kind, name, row_count):
        select = functools.partial(select_bounded_covariance, name)
        sensitive_kinds = {"skewed" if row_count == SMALL else "zero_inflated", "repeated"}
        transformations = get_transformations(kind, sensitive_kinds if name == "auto" else ())
        table = abs(draw_table(kind, row_count, 1))
        assert_invariant(select, table, assert_same_covariance, transformations)

    @pytest.mark.parametrize(("name", "row_count"), [("plugin", SMALL), *REGRESSION_CASES])
    def test_regression(self, assert_invariant, kind, name, row_count):
        select = functools.partial(select_regression_covariance, name)
        assert_invariant(select, draw_table(kind, row_count, 1), assert_same_covariance)

    @pytest.mark.parametrize("name", HISTOGRAM_SELECTORS)
    @pytest.mark.parametrize("row_count", [SMALL, LARGE])
    def test_histogram(self, assert_invariant, kind, name, row_count):
        select = functools.partial(select_squared_bin_width, name)
        is_sensitive = (name, row_count) == ("lscv", LARGE)
        sensitive_kinds = {"zero_inflated", "repeated"} if is_sensitive else ()
        table = draw_table(kind, row_count, 1)
        transformations = get_transformations(kind, sensitive_kinds)
        assert_invariant(select, table, assert_same_covariance, transformations)

    @pytest.mark.parametrize("name", ["auto", "robust"])
    @pytest.mark.parametrize("dimension", [2, 6])
    def test_columns_have_independent_units(self, kind, name, dimension):
        table, scales = draw_table(kind, SMALL, dimension), np.geomspace(1e-4, 3e4, dimension)
        scaled = np.asarray(jk.kde(get_columns(table) * scales, name).bandwidth.covariance)
        expected = select_density_covariance(name, table)
        assert_same_covariance(scaled / np.outer(scales, scales), expected)


@pytest.mark.parametrize(
    ("kind", "dimension", "row_count"),
    [
        *((kind, *shape) for kind in KINDS for shape in [(1, MEDIUM), (2, MEDIUM), (1, LARGE)]),
        # A known limit: for six skewed columns, one row changes H by a factor of up to 2.
        *((kind, 6, MEDIUM) for kind in KINDS if kind != "skewed"),
    ],
)
def test_one_row_changes_auto_by_a_small_factor(subtests, kind, dimension, row_count):
    table = draw_table(kind, row_count, dimension)
    expected = np.linalg.cholesky(select_density_covariance("auto", table))
    new_rows = {
        "near another row": table[-1] + 1e-7,
        "off the rounding grid": table[0] + 0.0137,
        "mean": table.mean(axis=0),
        "sentinel": -9999.0,
        "outlier in one column": np.r_[1e6, table[0, 1:]],
    }
    for name, row in new_rows.items():
        edited = table.copy()
        edited[0] = row
        actual = np.linalg.cholesky(select_density_covariance("auto", edited))
        ratios = np.linalg.svdvals(np.linalg.solve(expected, actual))
        with subtests.test(name):
            assert np.maximum(ratios, 1 / ratios).max() < MAX_EDIT_FACTOR


@for_each_kind
class TestDuplicatedRows:
    @pytest.mark.parametrize(
        ("name", "dimension", "row_count"),
        [
            *(("auto", d, n) for d in (1, 2, 6) for n in (SMALL, MEDIUM)),
            *(("auto", d, LARGE) for d in (1, 2)),
            *(("isj", 1, n) for n in (SMALL, LARGE)),
            *CROSS_VALIDATION_CASES,
        ],
    )
    def test_density_counts_them_once(self, assert_invariant, kind, name, dimension, row_count):
        select = functools.partial(select_density_covariance, name)
        table = draw_table(kind, row_count, dimension)
        assert_invariant(select, table, assert_same_covariance, DUPLICATION)

    @pytest.mark.parametrize(("name", "row_count"), REGRESSION_CASES)
    def test_regression_counts_them_once(self, assert_invariant, kind, name, row_count):
        select = functools.partial(select_regression_covariance, name)
        table = draw_table(kind, row_count, 1)
        assert_invariant(select, table, assert_same_covariance, DUPLICATION)

    def test_histogram_cross_validation_counts_them_once(self, assert_invariant, kind):
        select = functools.partial(select_squared_bin_width, "lscv")
        assert_invariant(select, draw_table(kind, SMALL, 1), assert_same_covariance, DUPLICATION)

    @pytest.mark.parametrize("dimension", [1, 2, 6])
    def test_level_counts_them_once(self, assert_invariant, kind, dimension):
        def compute_log_level(table, transformation):
            return jk.kde(get_columns(table), FIXED_H).log_level(MASSES)

        table = draw_table(kind, SMALL, dimension)
        assert_invariant(compute_log_level, table, assert_logs_within_tolerance, DUPLICATION)

    def test_rules_keep_their_formulas(self, kind):
        x = duplicate_rows(draw_table(kind, SMALL, 1))[:, 0]
        deviation, iqr = x.std(ddof=1), stats.iqr(x)
        expected = {
            "scott": deviation,
            "normal": (4 / 3) ** 0.2 * deviation,
            "robust": (4 / 3) ** 0.2 * min(deviation, iqr / 1.349),
            "silverman": 0.9 * min(deviation, iqr / 1.34),
        }
        for name, scale in expected.items():
            h = jk.kde(x, name).bandwidth.h[0]
            assert_allclose(h, scale * len(x) ** -0.2, BANDWIDTH_RTOL, err_msg=name)

    @pytest.mark.parametrize(
        ("name", "dimension"), [("sheather_jones", 1), ("plugin", 1), ("plugin", 2)]
    )
    def test_plugins_keep_their_formulas(self, kind, name, dimension):
        # The formulas are continuous in the data, and jittered rows are all distinct.
        table = duplicate_rows(draw_table(kind, SMALL, dimension))
        jittered = table + 1e-3 * np.random.default_rng(3).normal(size=table.shape)
        assert_same_covariance(
            select_density_covariance(name, table), select_density_covariance(name, jittered)
        )


# A known limit: the skewed sample has two rows 2e-7 apart, whose duplicates count as one row.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "skewed"])
def test_bounded_density_counts_duplicated_rows_once(assert_invariant, kind):
    select = functools.partial(select_bounded_covariance, "auto")
    assert_invariant(select, abs(draw_table(kind, SMALL, 1)), assert_same_covariance, DUPLICATION)


MASSES = np.array([0.5, 0.9])
PROBABILITIES = np.array([0.01, 0.25, 0.5, 0.95])


def make_density(estimator, table, transformation):
    """Build a density with a fixed h, so that the tolerance of a selector does not apply."""
    bounds = (transformation.to_new_units(0.0), None) if estimator == "bounded" else None
    model = jk.kde(get_columns(table), FIXED_H * transformation.scale, bounds=bounds)
    return jk.adaptive(model) if estimator == "adaptive" else model


def make_queries(table):
    """Make queries near the rows, and off the edges of any histogram of them."""
    return get_columns(table[:: len(table) // 8][:8]) + 0.0371


def compute_density_quantities(estimator, queries, table, transformation):
    """Compute each derived quantity in the original units, with its comparison function."""
    model, dimension = make_density(estimator, table, transformation), table.shape[1] - 1
    queries, volume = transformation.to_new_units(queries), transformation.scale**dimension
    log_densities = {
        "logpdf": model.logpdf(queries),
        "log_level": model.log_level(MASSES),
        "level": np.log(model.level(MASSES)),
        "band": np.log(model.band(queries)),
    }
    quantities = {
        name: (np.asarray(values, float) + np.log(volume), assert_logs_within_tolerance)
        for name, values in log_densities.items()
    }
    quantities["cdf"] = model.cdf(queries), assert_same_probabilities
    quantities["sf"] = model.sf(queries), assert_same_probabilities
    modes = transformation.to_original_units(model.modes()).reshape(-1, dimension)
    quantities["modes"], positions = (modes, assert_same_point_set), {}
    if dimension == 1:
        positions |= {"quantile": model.quantile(PROBABILITIES), "interval": model.interval(0.9)}
    if dimension <= 2:
        axes, densities = model.grid(16)
        positions["grid limits"] = [np.asarray(axis)[[0, -1]] for axis in axes]
        quantities["grid"] = np.asarray(densities) * volume, assert_grid_within_tolerance
    for name, values in positions.items():
        quantities[name] = transformation.to_original_units(values), assert_same_positions
    return quantities


def assert_same_probabilities(actual, expected):
    assert_allclose(actual, expected, rtol=CDF_RTOL)


def assert_same_positions(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=POSITION_ATOL * FIXED_H)


def assert_same_point_set(actual, expected):
    """Compare in any order, since the modes at isolated rows have equal densities."""
    assert actual.shape == expected.shape
    distances = abs(actual[:, None] - expected[None]).max(axis=2)
    assert_same_positions(actual[distances.argmin(axis=0)], expected)


def assert_same_quantities(actual, expected):
    failures = []
    for name, (values, assert_close) in expected.items():
        try:
            assert_close(actual[name][0], values)
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    assert not failures, "\n".join(failures)


@for_each_kind
class TestDerivedQuantities:
    @pytest.mark.parametrize(
        ("estimator", "dimension", "row_count"),
        [
            ("fixed", 1, SMALL),
            *(mark_slow("fixed", d, SMALL) for d in (2, 6)),
            mark_slow("adaptive", 1, SMALL),
        ],
    )
    def test_density(self, assert_invariant, kind, estimator, dimension, row_count):
        table = draw_table(kind, row_count, dimension)
        compute = functools.partial(compute_density_quantities, estimator, make_queries(table))
        assert_invariant(compute, table, assert_same_quantities)

    @pytest.mark.parametrize("degree", [0, mark_slow(1)])
    def test_regression(self, assert_invariant, kind, degree):
        table = draw_table(kind, SMALL, 1)
        original_queries, spread = make_queries(table), table[:, -1].std()

        def compute_predictions(table, transformation):
            model = jk.regression(*table.T, FIXED_H * transformation.scale, degree=degree)
            queries = transformation.to_new_units(original_queries)
            return transformation.to_original_units([model.predict(queries), *model.band(queries)])

        assert_close = functools.partial(assert_allclose, rtol=0, atol=PREDICTION_ATOL * spread)
        assert_invariant(compute_predictions, table, assert_close)

    @pytest.mark.parametrize("row_count", [SMALL, LARGE])
    def test_histogram(self, assert_invariant, kind, row_count):
        def compute_masses(table, transformation):
            # Every second edge lies on the grid of the rounded sample.
            width, origin = 0.25 * transformation.scale, transformation.to_new_units(-6.0)
            model = jk.histogram(table[:, 0], width, origin=origin, bins=512)
            return np.asarray(model.heights) * transformation.scale

        table = draw_table(kind, row_count, 1)
        assert_invariant(compute_masses, table, assert_grid_within_tolerance)


@pytest.mark.slow
class TestLargeSample:
    """The binned engines, which only samples beyond the exact limits reach."""

    def test_cross_validation(self, assert_invariant):
        select = functools.partial(select_density_covariance, "mlcv")
        table = draw_table("rounded", LARGE, 1)
        assert_invariant(select, table, assert_same_covariance, TRANSFORMATIONS | DUPLICATION)

    def test_derived_quantities(self, assert_invariant):
        table = draw_table("rounded", LARGE, 1)
        compute = functools.partial(compute_density_quantities, "fixed", make_queries(table))
        assert_invariant(compute, table, assert_same_quantities, FLOAT64_TRANSFORMATIONS)


@pytest.mark.slow
def test_bounded_derived_quantities(assert_invariant):
    table = abs(draw_table("rounded", SMALL, 1))
    compute = functools.partial(compute_density_quantities, "bounded", make_queries(table))
    assert_invariant(compute, table, assert_same_quantities)
