"""A model that is stored in one precision loads in the other."""

import pickle

import jax
import numpy as np
import pytest
from scipy import stats

import jaxkde as jk
from tests.support import Q1, WEIGHTS, X1

OFFSET = 1.7e9 + 0.123
TIMES, TIME_QUERIES = OFFSET + X1, OFFSET + Q1


@pytest.fixture(params=[True, False], ids=["to_float32", "to_float64"])
def convert_model(request, tmp_path):
    """Return a function that builds and saves in one precision, and loads in the test's."""

    def convert(factory):
        with jax.enable_x64(request.param):
            model = factory()
            jk.save(tmp_path / "model", model)
        loaded = jk.load(tmp_path / "model")
        dtypes = {leaf.dtype.name for leaf in jax.tree.leaves(loaded)} - {"int32"}
        assert dtypes == {"float32" if request.param else "float64"}
        jax.tree.map(np.testing.assert_array_equal, pickle.loads(pickle.dumps(model)), loaded)
        return loaded

    with jax.enable_x64(not request.param):
        yield convert


def compute_kernel_matrix(queries, rows, h):
    return stats.norm.pdf(queries[:, None] - rows, scale=h)


@pytest.mark.parametrize("scale", [1, 1e-4])
def test_timestamps_keep_resolution(convert_model, scale):
    rows, queries = OFFSET + scale * X1, OFFSET + scale * Q1
    model = convert_model(lambda: jk.kde(rows, 0.5 * scale, weights=WEIGHTS))
    expected = compute_kernel_matrix(queries, rows, 0.5 * scale) @ WEIGHTS / WEIGHTS.sum()
    np.testing.assert_array_equal(model.data, rows)
    np.testing.assert_allclose(model.pdf(queries), expected, rtol=5e-5)


def test_omitted_row_keeps_zero_weight(convert_model):
    rows = np.where(np.arange(len(TIMES)) == 3, np.nan, TIMES)
    model = convert_model(lambda: jk.kde(rows, 0.5, nan_policy="omit"))
    expected = compute_kernel_matrix(TIME_QUERIES, np.delete(TIMES, 3), 0.5).mean(axis=1)
    np.testing.assert_allclose(model.pdf(TIME_QUERIES), expected, rtol=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (TIMES, {"bounds": (TIMES.min() - 0.1, TIMES.max() + 0.1)}),
        (TIMES, {"periods": (OFFSET - 4, OFFSET + 8.1)}),
        *((0.4 + X1 / 30, {"bounds": bounds}) for bounds in [(0.1, 0.7), (0.13, 0.93)]),
    ],
)
def test_axes_move_with_origin(convert_model, rows, options):
    def make_model():
        return jk.kde(rows, np.ptp(rows) / 8, **options)

    queries = np.concatenate([rows[:4], *options.values()])
    expected = make_model().pdf(queries)
    np.testing.assert_allclose(convert_model(make_model).pdf(queries), expected, rtol=5e-5)


def test_responses_keep_resolution(convert_model):
    model = convert_model(lambda: jk.regression(X1, OFFSET + np.sin(X1), 0.5))
    kernels = compute_kernel_matrix(Q1, X1, 0.5)
    expected = kernels @ np.sin(X1) / kernels.sum(axis=1)
    np.testing.assert_allclose(np.asarray(model.predict(Q1)) - OFFSET, expected, atol=2e-5)


def test_histogram_keeps_edges(convert_model):
    model = convert_model(lambda: jk.histogram(TIMES, bins=4))
    heights, edges = np.histogram(TIMES, bins=4, density=True)
    np.testing.assert_allclose(model.edges, edges, rtol=0, atol=1e-6)
    np.testing.assert_allclose(model.pdf((edges[1:] + edges[:-1]) / 2), heights, rtol=1e-5)


def test_mixture_keeps_means(convert_model):
    model = convert_model(lambda: jk.theory.NormalMixture([1, 1], TIMES[:2], [1, 1]))
    expected = compute_kernel_matrix(TIME_QUERIES, TIMES[:2], 1).mean(axis=1)
    np.testing.assert_allclose(model.pdf(TIME_QUERIES), expected, rtol=5e-5)


def test_batch_converts_each_model(convert_model):
    rows = np.stack([X1, X1 + 64]).astype(np.float32)
    batch = convert_model(lambda: jax.vmap(lambda x: jk.kde(x, 0.5))(rows.astype(np.float64)))
    for index in range(2):
        model = jax.tree.map(lambda leaf, index=index: leaf[index], batch)
        np.testing.assert_array_equal(model.data, rows[index])


@pytest.mark.parametrize(("scale", "h"), [(1e60, 1.0), (1.0, 1e-60), (1.0, 1e60)])
def test_values_outside_float32_range_raise(tmp_path, scale, h):
    with jax.enable_x64(True):
        jk.save(tmp_path / "model", jk.kde(scale * X1, h))
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        jk.load(tmp_path / "model")
