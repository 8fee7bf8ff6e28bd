"""Checks of the code path that a GPU takes. `test_meshes.py` runs them with two CPU devices.

An array that is replicated over two devices is not on the host, so it takes that path.
"""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkde as jk
from jaxkde._core import backend
from jaxkde._core.backend import is_on_host
from tests import oracle
from tests.support import SCALE, draw_sample
from tests.tolerances import assert_grid_within_tolerance, assert_logs_within_tolerance

X, Q = np.float32(draw_sample(256, 1)), np.float32(draw_sample(32, 1, seed=1))
# Zero thresholds make `Auto` bin this sample, as it does a large one.
ENGINES = {"small": jk.engines.Auto(), "large": jk.engines.Auto(exact_pairs=0, exact_rows=0)}
every_size = pytest.mark.parametrize("engine", ENGINES.values(), ids=list(ENGINES))


def replicate(array):
    mesh = jax.make_mesh((2,), ("devices",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P()))


def make_device_model(bandwidth, engine):
    model = jk.kde(replicate(X), bandwidth, engine=engine)
    assert not is_on_host(model)
    return model


@every_size
def test_logpdf_matches_dense_sum(engine):
    actual = make_device_model(0.4, engine).logpdf(replicate(Q))
    assert_logs_within_tolerance(actual, oracle.logpdf(X, Q, 0.4))


@every_size
def test_grid_matches_dense_sum(engine):
    (nodes,), actual = make_device_model(0.4, engine).grid(64)
    assert_grid_within_tolerance(np.asarray(actual), oracle.pdf(X, nodes, 0.4))


@every_size
def test_default_selector_matches_host(engine):
    actual = make_device_model("auto", engine).bandwidth.h
    assert_allclose(actual, jk.kde(X, "auto").bandwidth.h, rtol=1e-2)


@every_size
def test_mlcv_matches_dense_optimum(engine):
    actual = make_device_model("mlcv", engine).bandwidth.h
    assert_allclose(actual, oracle.select_mlcv_bandwidth(X), rtol=1e-2)


EPOCH = 1.7e9
TIMES = EPOCH + 30 * np.random.default_rng(0).normal(size=200)
PROBES = EPOCH + np.linspace(-149.7, 149.7, 31)
TIME_OPTIONS = {
    "unbounded": {},
    "bounded": {"bounds": (TIMES.min() - 0.3, TIMES.max() + 0.3)},
    "periodic": {"periods": (EPOCH - 50.3, EPOCH + 50.3)},
}


@pytest.fixture(params=["replicated", "default_device"])
def build_on_accelerator(request, monkeypatch):
    """Return a function that builds a model off the host; the second device stands for a GPU."""
    if request.param == "replicated":
        return lambda build: replicate(build())
    accelerator = jax.devices()[1]
    monkeypatch.setattr(backend, "_is_host_device", lambda device: device != accelerator)

    def build_with_default_device(build):
        with jax.default_device(accelerator):
            model = build()
        assert all(leaf.device == accelerator for leaf in jax.tree.leaves(model))
        return jax.device_put(model, accelerator)

    return build_with_default_device


def assert_same_results(build_on_accelerator, build, positions, values):
    """Compare `positions` to a millisecond, and `values` relatively, with those on the host."""
    host_model, device_model = build(), build_on_accelerator(build)
    assert not is_on_host(device_model)
    for compute, rtol, atol in ((positions, 0, 1e-3), (values, 1e-4, 1e-7)):
        actual, expected = compute(device_model), compute(host_model)
        for name in expected:
            assert_allclose(actual[name], expected[name], rtol=rtol, atol=atol, err_msg=name)


@pytest.mark.parametrize(
    ("build_on_accelerator", "domain"),
    [("replicated", "unbounded"), ("replicated", "bounded"), ("default_device", "periodic")],
    indirect=["build_on_accelerator"],
)
def test_timestamp_density_matches_host(build_on_accelerator, domain):
    assert_same_results(
        build_on_accelerator,
        lambda: jk.kde(TIMES, **TIME_OPTIONS[domain]),
        lambda model: {
            "data": model.data,
            "axis": model.grid(31)[0][0],
            "sample": model.sample(jax.random.key(0), 8),
            "quantile": model.quantile([0.3, 0.999]),
            "interval": model.interval(0.8),
            "modes": model.modes(),
        },
        lambda model: {
            "h": model.bandwidth.h,
            "grid": model.grid(31)[1],
            "pdf": model.pdf(PROBES),
            "cdf": model.cdf(PROBES),
            "sf": model.sf(PROBES),
        },
    )


def test_timestamp_marginal_and_conditional_match_host(build_on_accelerator):
    rows = np.stack([TIMES, np.sin(TIMES / 30) + np.cos(TIMES)], axis=1)
    assert_same_results(
        build_on_accelerator,
        lambda: jk.kde(rows),
        lambda model: {
            "marginal": model.marginal(0).data,
            "conditional": model.conditional({1: 0.2}).data,
            "axis": model.grid(5)[0][0],
        },
        lambda model: {
            "H": model.bandwidth.covariance,
            "grid": model.grid(5)[1],
            "conditional": model.conditional({0: EPOCH + 7}).pdf(Q),
        },
    )


def test_timestamp_selection_with_an_outlier_matches_host(build_on_accelerator):
    assert_same_results(
        build_on_accelerator,
        lambda: jk.kde(np.append(TIMES, 0.0)),
        lambda model: {"data": model.data, "median": model.quantile(0.5)},
        lambda model: {
            "h": model.bandwidth.h,
            "reselected": jk.select_bandwidth(model, "auto").bandwidth.h,
            "grid": model.grid(31)[1],
        },
    )


def test_timestamp_regression_matches_host(build_on_accelerator):
    assert_same_results(
        build_on_accelerator,
        lambda: jk.regression(TIMES, TIMES + np.cos(TIMES), 10.0),
        lambda model: {"y": model.y, "predict": model.predict(PROBES)},
        lambda model: {"weights": model.weights},
    )


@pytest.mark.parametrize("outliers", [[], [0.0]], ids=["uniform_bins", "merged_bins"])
def test_timestamp_histogram_matches_host(build_on_accelerator, outliers):
    assert_same_results(
        build_on_accelerator,
        lambda: jk.histogram(np.append(TIMES, outliers)),
        lambda model: {"edges": model.edges, "sample": model.sample(jax.random.key(0), 8)},
        lambda model: {"pdf": model.pdf(PROBES), "cdf": model.cdf(PROBES)},
    )


def compute_results(x, queries, bandwidth):
    model = jk.kde(x, bandwidth)
    regression = jk.regression(x, x * x, "lscv" if isinstance(bandwidth, str) else bandwidth)
    return {
        "h": model.bandwidth.h,
        "weights": model.weights,
        "logpdf": model.logpdf(queries),
        "pdf": model.pdf(queries),
        "loo_logpdf": model.loo_logpdf(),
        "mlcv": jk.criteria.mlcv(model),
        "predict": regression.predict(queries),
    }


@pytest.mark.parametrize("bandwidth", ["auto", 0.4])
@pytest.mark.parametrize("placement", ["default_device", "committed"])
def test_results_land_on_the_requested_device(placement, bandwidth):
    device, expected = jax.devices()[1], compute_results(X, Q[:7], bandwidth)
    if placement == "committed":
        actual = compute_results(jax.device_put(X, device), Q[:7], bandwidth)
    else:
        with jax.default_device(device):
            actual = compute_results(X, Q[:7], bandwidth)
    for name, result in actual.items():
        assert result.device == device, name
        assert_allclose(result, expected[name], rtol=1e-4, err_msg=name)


def test_results_follow_committed_queries():
    actual = jk.kde(X, 0.4).logpdf(jax.device_put(Q[:7], jax.devices()[1]))
    assert actual.device == jax.devices()[1]
    assert_allclose(actual, oracle.logpdf(X, Q[:7], 0.4), rtol=1e-4)


def map_shards(function, array):
    mesh = jax.make_mesh((2,), ("devices",), axis_types=(jax.sharding.AxisType.Auto,))
    spec = jax.P("devices")
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec))(array)


# The larger count exceeds the size up to which the exact engine uses a single tile function.
@pytest.mark.parametrize("query_count", [32, 2048])
@pytest.mark.parametrize("method", ["logpdf", "predict"])
def test_shard_map_over_queries(method, query_count):
    queries = np.resize(Q, query_count)
    if method == "logpdf":
        function, expected = jk.kde(X, 0.4).logpdf, oracle.logpdf(X, queries, 0.4)
    else:
        function = jk.regression(X, X * X, 0.4).predict
        expected = oracle.predict(X, X * X, queries, 0.4)
    assert_allclose(map_shards(function, queries), expected, rtol=1e-4)


@pytest.mark.parametrize("bandwidth", ["auto", 0.4])
def test_shard_map_over_samples(bandwidth):
    samples = np.float32(draw_sample(1024, 1)).reshape(2, -1)
    actual = map_shards(lambda x: jk.criteria.mlcv(jk.kde(x[0], bandwidth))[None], samples)
    expected = [oracle.mlcv(x, jk.kde(x, bandwidth).bandwidth.h[0]) for x in samples]
    assert_allclose(actual, expected, rtol=1e-3)


def test_shard_map_over_selections():
    samples = np.float32(draw_sample(512, 1)).reshape(2, -1)
    actual = map_shards(lambda x: jk.kde(x[0], "mlcv").bandwidth.h, samples)
    assert_allclose(actual, [oracle.select_mlcv_bandwidth(x) for x in samples], rtol=5e-3)


def test_shard_map_sums_the_approximate_gradient_of_a_shared_bandwidth():
    """The heavy tails leave some queries to the tree."""
    x, queries = np.float32(np.random.default_rng(0).standard_t(2, (2, 4096)))

    def compute_total(h):
        model = jk.kde(x, h, engine=ENGINES["large"])
        return map_shards(model.logpdf, queries).sum()

    expected = oracle.compute_directional_derivative(
        lambda h: oracle.logpdf(x, queries, h).sum(), 0.2, 1.0
    )
    assert_allclose(jax.jit(jax.grad(compute_total))(0.2), expected, rtol=2e-2)


def test_progress_bar_on_devices():
    fit = jk.select_bandwidth(make_device_model(1.0, "auto"), progress=True)
    assert_allclose(fit.bandwidth.h, oracle.select_mlcv_bandwidth(X), rtol=5e-3)


def test_shard_map_over_criterion_gradients():
    x, widths = np.float32(draw_sample(512, 1)), np.float32([0.3, 0.9])
    actual = map_shards(jax.grad(lambda h: jk.criteria.mlcv(jk.kde(x, h))), widths)
    expected = [
        oracle.compute_directional_derivative(lambda h: oracle.mlcv(x, h), float(width), 1.0)
        for width in widths
    ]
    assert_allclose(actual, expected, rtol=1e-2)


@every_size
def test_shard_map_over_query_gradients(engine):
    x = np.float32(draw_sample(512, 2))
    model = jk.kde(x, jk.Bandwidth.from_scale(SCALE), engine=engine)
    actual = map_shards(jax.grad(lambda queries: model.logpdf(queries).sum()), x)
    expected = oracle.gradient(lambda query: oracle.logpdf(x, query[None], SCALE)[0], x[0] + [0.0])
    assert_allclose(actual[0], expected, rtol=2e-2, atol=1e-3)


@pytest.mark.parametrize("kind", ["density", "regression"])
def test_timestamp_plot_matches_host(kind):
    figure_module = pytest.importorskip("matplotlib.figure")
    model = jk.kde(TIMES, 10.0) if kind == "density" else jk.regression(TIMES, np.cos(TIMES), 10.0)
    actual, expected = (
        getattr(jk.plot, kind)(plotted, ax=figure_module.Figure().subplots()).lines[0].get_xydata()
        for plotted in (replicate(model), model)
    )
    assert_allclose(actual[:, 0], expected[:, 0], rtol=0, atol=1e-3)
    assert_allclose(actual[:, 1], expected[:, 1], atol=1e-4)
