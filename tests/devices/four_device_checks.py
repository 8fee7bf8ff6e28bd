"""Checks that need four devices. `test_meshes.py` runs them in a process that has them."""

import contextlib
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxkde as jk
from tests import oracle
from tests.support import SCALE, assert_same_bandwidth, draw_sample

X, Q = np.float32(draw_sample(512, 2)), np.float32(draw_sample(400, 2, seed=1))
W = np.float32(np.random.default_rng(0).uniform(0.5, 2, 512) * (np.arange(512) >= 128))
FULL = jk.Bandwidth.from_scale(SCALE / 2)


def make_mesh(kind=AxisType.Auto, count=4):
    return jax.make_mesh((count,), ("rows",), axis_types=(kind,), devices=jax.devices()[:count])


def shard_rows(array, kind=AxisType.Auto):
    return jax.device_put(array, NamedSharding(make_mesh(kind), PartitionSpec("rows")))


def assert_sharded(result):
    assert [len(shard.data) for shard in result.addressable_shards] == [len(result) // 4] * 4


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "context"])
def test_values_stay_sharded(kind):
    context = (
        jax.set_mesh(make_mesh(AxisType.Explicit))
        if kind == "context"
        else contextlib.nullcontext()
    )
    x, q, w = (shard_rows(a, AxisType.Explicit if kind == "context" else kind) for a in (X, Q, W))
    with context:
        model = jk.kde(x, jk.Bandwidth.from_scale(SCALE / 2), weights=w)
        results = model.logpdf(q), jax.jit(lambda m, q: m.logpdf(q) + 0 * q[:, 0])(model, q)
    for result in results:
        assert_sharded(result)
        assert_allclose(result, oracle.logpdf(X, Q, SCALE / 2, weights=W), rtol=1e-5)


def test_sharded_gradients_match_unsharded():
    def loss(x, h):
        return jk.criteria.mlcv(jk.kde(x, h))

    sharded = jax.jit(jax.grad(loss, (0, 1)))(shard_rows(X, AxisType.Explicit), 0.4)
    for part, expected in zip(sharded, jax.grad(loss, (0, 1))(X, 0.4), strict=True):
        assert_allclose(part, expected, atol=1e-5)
    assert_sharded(sharded[0])


def test_a_warm_selection_transfers_nothing():
    x = shard_rows(X)
    jk.kde(x, "mlcv")
    with jax.transfer_guard("disallow"):
        model = jk.kde(x, "mlcv")
    assert_same_bandwidth(model.bandwidth.covariance, jk.kde(X, "mlcv").bandwidth.covariance, 2e-3)


def test_grid_engine_preserves_sharding():
    model = jk.kde(shard_rows(X), FULL, weights=shard_rows(W), engine=jk.engines.Grid(128))
    result = model.logpdf(shard_rows(3 * Q))
    assert_sharded(result)
    assert_allclose(result, oracle.logpdf(X, 3 * Q, SCALE / 2, weights=W), atol=1e-3, rtol=1e-4)


def test_sharded_engine_accepts_indivisible_row_count():
    engine, x, y = jk.engines.Sharded(make_mesh(count=3)), X[:101], np.sin(X[:101, 0])
    options = {"degree": 1, "periods": [7, None]}
    result = jk.regression(x, y, 1.0, engine=engine, **options).loo_predict()
    assert_allclose(result, jk.regression(x, y, 1.0, **options).loo_predict(), atol=1e-5)
    fit = jk.kde(x[:, 0], "mlcv", engine=engine)
    assert_allclose(fit.bandwidth.h, oracle.select_mlcv_bandwidth(x[:, 0]), rtol=2e-3)


def test_validation_raises_on_sharded_input():
    with pytest.raises(ValueError, match="512 values in column 1 are NaN"):
        jk.kde(shard_rows(X * np.float32([1, np.nan])), 1.0)
    with pytest.raises(ValueError, match="column 1 is constant"):
        jk.kde(shard_rows(X * np.float32([1, 0])), "normal")


def test_memory_falls_as_devices_are_added():
    def measure_temp_bytes(count):
        sharding = NamedSharding(make_mesh(count=count), PartitionSpec("rows"))
        x = jax.ShapeDtypeStruct((2**24, 2), np.float32, sharding=sharding)
        gradient = jax.grad(lambda h, x: jk.criteria.mlcv(jk.kde(x, h)))
        compiled = jax.jit(gradient).lower(0.3, x).compile()
        assert not re.search(r"\d{4}\]\S* all-gather", compiled.as_text())
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_temp_bytes(4) < 0.6 * measure_temp_bytes(2)
