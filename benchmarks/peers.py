"""How each peer does each job, in the fastest way that it offers: exact, except on a million rows.

Each function imports its library itself, so that a missing one affects no other.

Left out to keep the run short, as no faster on a CPU than a peer that is timed: scikit-learn,
statsmodels, `jax.scipy.stats.gaussian_kde`, PyKeOps in float32, and kerneljax's density in float64
or in one dimension.
"""

import os
from functools import partial

import numpy as np

from benchmarks import r_peers
from benchmarks.harness import Implementation

# KeOps otherwise prints its compiler's progress into the table.
os.environ.setdefault("KEOPS_VERBOSE", "0")
os.environ.setdefault("PYKEOPS_VERBOSE", "0")

# Chunks make kerneljax's selection up to 2.5 times faster than its default.
KERNELJAX_CHUNK = 128


def compute_kernel_scale(data: np.ndarray, factor: float) -> np.ndarray:
    """H for a kernel whose covariance is `factor`² times the data's, which every peer can use."""
    return factor * np.linalg.cholesky(np.atleast_2d(np.cov(data.T)))


# Selection of a diagonal bandwidth by likelihood cross-validation: (data) -> h.


def _kerneljax_select(data):
    import kerneljax

    criterion = kerneljax.cv_ml_density
    fit = kerneljax.select_bandwidth(data, criterion, n_starts=1, chunk=KERNELJAX_CHUNK)
    return np.asarray(fit.bandwidth.h)


def _kernelsmooth_select(data):
    import kernelsmooth

    model = kernelsmooth.KernelDensity("mlcv", diag_cov=True).fit(data)
    return model.bandwidth * model.L


# With outliers in the sample its search takes half a minute or more, and can end far from the
# optimum.
KERNELJAX_SELECT = Implementation(
    "kerneljax",
    "kerneljax",
    _kerneljax_select,
    needs_warmup=True,
    skipped_kinds=("heavy", "flights"),
)
KERNELSMOOTH_SELECT = Implementation("kernelsmooth", "kernelsmooth", _kernelsmooth_select)


# The same for a number, four unordered levels and seven ordered ones: (codes) -> h.


def _kerneljax_mixed(codes):
    import kerneljax

    wage, region, dependants = codes.T[:, :, None]
    data = kerneljax.MixedData.from_blocks(
        wage, region.astype(int), dependants.astype(int), unordered_levels=4, ordered_levels=7
    )
    return np.asarray(
        kerneljax.select_bandwidth(data, kerneljax.cv_ml_density, n_starts=1).bandwidth.h
    )


def _statsmodels_mixed(codes):
    from statsmodels.nonparametric.kernel_density import KDEMultivariate

    return KDEMultivariate(codes, "cuo", bw="cv_ml").bw


SELECT_MIXED = (
    Implementation("kerneljax", "kerneljax", _kerneljax_mixed, needs_warmup=True),
    Implementation("statsmodels", "statsmodels", _statsmodels_mixed),
)


# The likelihood criterion at each of several bandwidths: (data, bandwidths) -> values.


def _kern_scan(data, bandwidths):
    import kern

    return -kern.BandwidthSelector(bandwidths, parallel="evaluation").fit(data).scores_


KERN_SCAN = Implementation("kern-kde", "kern", _kern_scan)


# The log density, with the bandwidth of `compute_kernel_scale`: (data, queries, factor) -> values.


def _whiten_inputs(data, queries, factor):
    """Return data and queries for a unit kernel, and the log determinant of that change."""
    scale = compute_kernel_scale(data, factor)
    centre, inverse = data.mean(axis=0), np.linalg.inv(scale).T
    return (data - centre) @ inverse, (queries - centre) @ inverse, np.linalg.slogdet(scale)[1]


def _kern_logpdf(data, queries, factor):
    import kern

    data, queries, log_det = _whiten_inputs(data, queries, factor)
    estimator = kern.KernelDensity if data.shape[1] == 1 else kern.MultivariateKernelDensity
    return estimator(1.0).fit(data).score_samples(queries) - log_det


def _keops_logpdf(data, queries, factor, *, log_domain):
    from pykeops.numpy import LazyTensor

    n, d = data.shape
    data, queries, log_det = _whiten_inputs(data, queries, factor)
    sources = LazyTensor(np.sqrt(0.5) * data[None])
    targets = LazyTensor(np.sqrt(0.5) * queries[:, None])
    exponents = -targets.sqdist(sources)
    sums = exponents.logsumexp(axis=1) if log_domain else np.log(exponents.exp().sum(axis=1))
    return sums.ravel() - np.log(n) - d / 2 * np.log(2 * np.pi) - log_det


def _kernelsmooth_logpdf(data, queries, factor):
    import kernelsmooth

    return np.log(kernelsmooth.KernelDensity(factor).fit(data).pdf(queries, normalize=True))


def _kerneljax_logpdf(data, queries, factor):
    import jax.numpy as jnp
    import kerneljax

    data, queries, log_det = _whiten_inputs(data, queries, factor)
    unit = kerneljax.Bandwidth(jnp.ones(data.shape[1]), jnp.zeros(0), jnp.zeros(0))
    fit = kerneljax.density(data, unit, at=queries, chunk=KERNELJAX_CHUNK)
    return np.log(np.asarray(fit.value)) - log_det


def _scipy_logpdf(data, queries, factor):
    from scipy.stats import gaussian_kde

    return np.log(gaussian_kde(data.T, factor).pdf(queries.T))


def _make_keops_peer(name: str, *, log_domain: bool) -> Implementation:
    call = partial(_keops_logpdf, log_domain=log_domain)
    return Implementation(name, "pykeops.numpy", call, needs_warmup=True)


KERNELJAX_LOGPDF = Implementation("kerneljax", "kerneljax", _kerneljax_logpdf, needs_warmup=True)
FLOAT64_LOGPDF = (
    _make_keops_peer("PyKeOps", log_domain=False),
    _make_keops_peer("PyKeOps logsumexp", log_domain=True),
    Implementation("kern-kde", "kern", _kern_logpdf),
    Implementation("kernelsmooth", "kernelsmooth", _kernelsmooth_logpdf),
    Implementation("SciPy", "scipy.stats", _scipy_logpdf),
)


# Selection of a Nadaraya-Watson bandwidth by least-squares cross-validation: (x, y) -> h.


def _kernelsmooth_regression(x, y):
    import kernelsmooth

    model = kernelsmooth.KernelRegression("lscv", diag_cov=True).fit(x, y)
    return model.bandwidth * model.L


def _hbw_regression(x, y):
    import hbw

    return hbw.nw_bandwidth(x[:, 0], y, max_n=None)


def _kerneljax_regression(x, y):
    import kerneljax

    criterion = kerneljax.cv_ls_regression
    fit = kerneljax.select_bandwidth(x, criterion, y=y, n_starts=1, chunk=KERNELJAX_CHUNK)
    return np.asarray(fit.bandwidth.h)


SELECT_REGRESSION = (
    Implementation("kernelsmooth", "kernelsmooth", _kernelsmooth_regression),
    Implementation("hbw", "hbw", _hbw_regression, needs_warmup=True),
    Implementation("kerneljax", "kerneljax", _kerneljax_regression, needs_warmup=True),
)


# Draws from a fitted density: (data, weights, kernel covariance, count) -> (count, d) draws.


def _scipy_sample(data, weights, covariance, count):
    from scipy.stats import gaussian_kde

    model = gaussian_kde(data.T, 1.0, weights)
    # The constructor takes only multiples of the data's covariance; `resample` reads this.
    model.covariance = covariance
    return model.resample(count, np.random.default_rng(0)).T


SCIPY_SAMPLE = Implementation("SciPy", "scipy.stats", _scipy_sample)


# Selection on a million rows, by the nearest thing that each peer has: (data) -> h or H Hᵀ.


def _fastlpr_select(data):
    import fastlpr

    return fastlpr.cv_fastkde(data, fastlpr.get_hlist(20, [0.01, 1.0])).h


FASTLPR_SELECT = Implementation("fastlpr", "fastlpr", _fastlpr_select)
KS_HLSCV = r_peers.make_implementation("ks", "Hlscv(x, binned = TRUE)")


# The density on a grid: (data, h, nodes an axis or the axes themselves) -> (axes, values).


def _kdepy_grid(data, h, size):
    from KDEpy import FFTKDE

    d = data.shape[1]
    nodes, values = FFTKDE(bw=h).fit(data).evaluate((size,) * d)
    axes = [nodes] if d == 1 else [nodes[::size, 0], nodes[:size, 1]]
    return axes, values.reshape((size,) * d)


def _kdexpress_grid(data, h, axes):
    import jax.numpy as jnp
    import KDExpress

    if len(axes) == 1:
        return axes, np.asarray(KDExpress.fft_kde1d(*axes, data, bw=h))
    # Its default weights have the wrong shape in two dimensions.
    return axes, np.asarray(KDExpress.fft_kde2d(*axes, data, jnp.ones(len(data)), bw=(h, h)))


KDEPY_GRID = Implementation("KDEpy", "KDEpy", _kdepy_grid)
KDEXPRESS_GRID = Implementation("KDExpress", "KDExpress", _kdexpress_grid, needs_warmup=True)
