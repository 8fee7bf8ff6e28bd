"""How jaxkde does each timed job, through its public interface and with input checks on.

The functions take the same arguments as their counterparts in `peers`.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import jaxkde as jk
from benchmarks.harness import Implementation


def _make_implementation(call: Callable[..., np.ndarray]) -> Implementation:
    return Implementation("jaxkde", "jaxkde", call, needs_warmup=True)


def _select_diagonal(data):
    fit = jk.select_bandwidth(jk.kde(data, engine="exact"), "mlcv", structure="diagonal")
    return np.asarray(fit.bandwidth.h)


def _select_auto(data):
    return _get_scale(jk.kde(data, "mlcv"))


def select_default_scale(data: np.ndarray) -> np.ndarray:
    return _get_scale(jk.kde(data))


def _get_scale(model):
    return np.linalg.cholesky(np.atleast_2d(np.asarray(model.bandwidth.covariance, np.float64)))


def _evaluate_grid(data, h, size):
    axes, values = jk.kde(data, h).grid(size)
    return [np.asarray(axis) for axis in axes], np.asarray(values)


def _evaluate_logpdf_auto(data, queries, h):
    return np.asarray(jk.kde(data, h).logpdf(queries))


def _scan_bandwidths(data, bandwidths, *, engine):
    return np.asarray(jk.scan_bandwidth(jk.kde(data, engine=engine), bandwidths, "mlcv"))


def _evaluate_logpdf(data, queries, factor):
    bandwidth = jk.Bandwidth.from_covariance(factor**2 * np.atleast_2d(np.cov(data.T)))
    return np.asarray(jk.kde(data, bandwidth, engine="exact").logpdf(queries))


def _select_regression(x, y):
    return np.asarray(jk.regression(x, y, "lscv", engine="exact").bandwidth.h)


def _draw_samples(data, weights, covariance, count):
    bandwidth = jk.Bandwidth.from_covariance(covariance)
    return np.asarray(jk.kde(data, bandwidth, weights=weights).sample(jax.random.key(0), count))


SELECT_DIAGONAL = _make_implementation(_select_diagonal)
SELECT_AUTO = _make_implementation(_select_auto)
SCAN = _make_implementation(partial(_scan_bandwidths, engine="exact"))
SCAN_AUTO = _make_implementation(partial(_scan_bandwidths, engine="auto"))
GRID = _make_implementation(_evaluate_grid)
LOGPDF_AUTO = _make_implementation(_evaluate_logpdf_auto)
LOGPDF = _make_implementation(_evaluate_logpdf)
SELECT_REGRESSION = _make_implementation(_select_regression)
SAMPLE = _make_implementation(_draw_samples)
