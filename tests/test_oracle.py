"""Tests of the dense reference and the compilation counter, on which other tests depend."""

import jax
import numpy as np
import pytest

from tests import oracle, reference
from tests.support import KERNELS, record_compilations


@reference.parametrize_cases("density_1d", "density_nd")
def test_density(case):
    arguments = (case.data, case.points, case.scale, case.kernel, case.weights)
    case.check("pdf", oracle.pdf(*arguments))
    if "logpdf" in case:
        case.check("logpdf", oracle.logpdf(*arguments))


@reference.parametrize_cases("cv_1d", ending="velocity-ml-np")
def test_likelihood_optimum_in_one_dimension(case):
    h = oracle.select_mlcv_bandwidth(case.data)
    case.check("h", h)
    case.check("criterion", -oracle.mlcv(case.data, h))


@reference.parametrize_cases("cv_nd", ending="accel-ml-full")
def test_full_likelihood_optimum(case):
    covariance = oracle.select_mlcv_covariance(case.data)
    case.check("H", covariance)
    case.check("criterion", -oracle.mlcv(case.data, np.linalg.cholesky(covariance)))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("d", [1, 2, 5])
def test_radial_kernels_have_area_one(kernel, d):
    def density(r):
        return np.exp(oracle.log_kernel(r * np.eye(d)[0], kernel))

    area = oracle.integrate_radially(density, d, np.inf if kernel == "gaussian" else 1.0)
    assert area == pytest.approx(1.0)


def test_canonical_factors():
    assert oracle.compute_canonical_factor("gaussian", 3) == pytest.approx(1.0)
    assert oracle.compute_canonical_factor("biweight", 1) == pytest.approx(2.6226153)
    assert oracle.compute_canonical_factor("epanechnikov", 2) == pytest.approx(192 ** (1 / 6))


def test_compilations_are_counted():
    double = jax.jit(lambda x: 2 * x)
    with record_compilations() as first:
        double(np.ones(3))
    with record_compilations() as second:
        double(np.zeros(3))
    assert (len(first), len(second)) == (1, 0)
