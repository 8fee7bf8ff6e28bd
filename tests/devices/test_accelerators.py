"""What can be shown of GPU code without a GPU."""

import re

import jax
import numpy as np
import pytest

import jaxkde as jk
from jaxkde._core import compilation
from tests import oracle
from tests.support import X2, assert_same_bandwidth, measure_temp_bytes

JOBS = {
    "logpdf": lambda x: jk.kde(x, jk.Bandwidth.from_scale([[2, 0], [1, 2]])).logpdf(x),
    "selection": lambda x: jk.kde(x, "mlcv").bandwidth.h,
    "grid": lambda x: jk.kde(x, 0.3, engine="grid").grid(64)[1],
    "regression": lambda x: jk.regression(x[:, 0], x[:, 1], degree=1).predict(x[:, 0]),
}


@pytest.fixture
def gpu_settings(monkeypatch):
    """Tiles and binning as on a GPU. Tests use shapes of their own, since jit does not see this."""
    monkeypatch.setattr(compilation, "_get_default_backend", lambda: "gpu")


@pytest.mark.parametrize("job", JOBS)
def test_cuda_lowering_has_highest_precision_and_no_callback(job, gpu_settings):
    x = jax.ShapeDtypeStruct((20_001, 2), np.float32)
    text = jax.jit(JOBS[job]).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search("callback|infeed|outfeed|stablehlo.send", text)
    products = re.findall("stablehlo.dot_general.*", text)
    assert all("[HIGHEST, HIGHEST]" in product for product in products)
    assert products or job == "regression"


def test_a_million_by_a_million_fits_in_eight_gigabytes(gpu_settings):
    gradients = jax.grad(lambda x, q, h: jk.kde(x, h).logpdf(q).sum(), (0, 1, 2))
    assert measure_temp_bytes(gradients, (10**6, 3), (10**6, 3), (3,)) < 8e9


def test_binning_in_large_chunks_keeps_tied_rows_accurate(gpu_settings):
    x = np.full(2**21 + 1, 0.3137, np.float32)
    model = jk.kde(x, 1.0, engine=jk.engines.Grid(1031))
    np.testing.assert_allclose(model.pdf(x[:1]), (2 * np.pi) ** -0.5, rtol=3e-4)


@pytest.mark.parametrize("name", ["auto", "mlcv", "lscv"])
def test_a_warm_selection_transfers_nothing(name):
    x = jax.device_put(np.float32(X2))
    jk.kde(x, name)
    with jax.transfer_guard("disallow"):
        model = jk.kde(x, name)
    # The reference takes NumPy float64 input, and for "mlcv" shares no code with the library.
    with jax.enable_x64(True):
        expected = (
            oracle.select_mlcv_covariance(X2)
            if name == "mlcv"
            else np.asarray(jk.kde(X2, name).bandwidth.covariance)
        )
    assert_same_bandwidth(model.bandwidth.covariance, expected, rtol=5e-3)
