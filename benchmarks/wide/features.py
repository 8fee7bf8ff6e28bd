"""Each feature as a call on data x, responses y, 100 queries q and a bandwidth h.

The tests check the answers; this only times them. Peers take the same four arguments.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import jaxkde as jk
from benchmarks import peers, r_peers
from benchmarks.harness import Implementation

KEY, PROBABILITIES = jax.random.key(0), np.array([0.05, 0.5, 0.95])
# Maximum row counts for d = 1, 2 and 8, by the complexity of the feature. 0 skips that d.
LINEAR_LIMITS, BINNED_LIMITS, QUADRATIC_LIMITS, UNIVARIATE_LIMITS = (
    (10**7,) * 3,
    (10**7, 10**6, 10**4),
    (10**4,) * 3,
    (10**7, 0, 0),
)
BIVARIATE_LIMITS = (10**7, 10**6, 0)


@dataclass(frozen=True)
class Feature:
    name: str
    call: Callable[..., Any]
    max_rows: tuple[int, int, int] = LINEAR_LIMITS
    # Each with its maximum row counts.
    peers: Sequence[tuple[Implementation, tuple[int, int, int]]] = ()
    # The maximum row count under `jit`, where sums are exact and nothing is inspected.
    max_traced_rows: int = 10**6


def _make_python_peer(module, call, max_rows=LINEAR_LIMITS):
    def run(*args):
        return call(importlib.import_module(module), *args)

    return Implementation(module.partition(".")[0], module, run), max_rows


def _make_r_peer(package, call, max_rows=UNIVARIATE_LIMITS):
    return r_peers.make_implementation(package, call, ("x", "y", "q", "h")), max_rows


def _make_scipy_peer(use, max_rows=LINEAR_LIMITS):
    return _make_python_peer(
        "scipy.stats", lambda s, x, y, q, h: use(s.gaussian_kde(x.T), x, q), max_rows
    )


def _make_sklearn_peer(max_rows, **options):
    def call(module, x, y, q, h):
        return module.KernelDensity(bandwidth=h, **options).fit(x).score_samples(q)

    return _make_python_peer("sklearn.neighbors", call, max_rows)


def _make_statsmodels_peer(kind):
    def call(module, x, y, q, h):
        return module.KernelReg(y, x, "c" * x.shape[1], kind, [h] * x.shape[1]).fit(q)

    return _make_python_peer("statsmodels.nonparametric.api", call, QUADRATIC_LIMITS)


def _wrap_with_axes(draw):
    def call(*args):
        import matplotlib.figure

        return draw(matplotlib.figure.Figure().subplots(), *args)

    return call


def _plot_seaborn(ax, module, x, y, q, h):
    return module.kdeplot(**dict(zip("xy", x.T, strict=False)), ax=ax)


def _make_density_feature(name, method, *rest, max_traced_rows=10**6, **options):
    def call(x, y, q, h):
        resolved = {key: value(y) if callable(value) else value for key, value in options.items()}
        return method(jk.kde(x, h, **resolved), q)

    return Feature(name, call, *rest, max_traced_rows=max_traced_rows)


def _make_selector_feature(name, *rest, max_traced_rows=10**4, **options):
    label = " ".join([name, *options])
    return Feature(
        label,
        lambda x, *_: jk.kde(x, name, **options).bandwidth,
        *rest,
        max_traced_rows=max_traced_rows,
    )


def _make_regression_feature(name, method, degree, *rest, max_traced_rows=10**6):
    def call(x, y, q, h):
        return method(jk.regression(x, y, h, degree=degree), q)

    return Feature(name, call, *rest, max_traced_rows=max_traced_rows)


def _evaluate_pdf(model, q):
    return model.pdf(q)


def _evaluate_loo(model, q):
    return model.loo_logpdf()


def _evaluate_grid(model, q):
    return model.grid(512 if len(model.bandwidth.h) == 1 else 128)[1]


def _make_counts(x):
    return np.arange(min(len(x), 1000)) % 7


def _make_weights(y):
    return abs(y) + 0.1


SMALL = {"max_traced_rows": 10**4}
SCIPY_PDF = [_make_scipy_peer(lambda kde, x, q: kde(q.T))]
KDEPY_GRID = _make_python_peer(
    "KDEpy", lambda _, x, y, q, h: peers.KDEPY_GRID.call(x, h, 512 if x.shape[1] == 1 else 128)
)
KDEPY_ISJ = _make_python_peer(
    "KDEpy.bw_selection", lambda m, x, *_: m.improved_sheather_jones(x), UNIVARIATE_LIMITS
)
KERN_PDF = _make_python_peer(
    "kern", lambda m, x, y, q, h: m.KernelDensity(h).fit(x).score_samples(q), UNIVARIATE_LIMITS
)
# The samples lie well within these.
BOUNDS, PERIOD = (-40, None), 5.0

FEATURES = [
    _make_density_feature("pdf", _evaluate_pdf, LINEAR_LIMITS, [*SCIPY_PDF, KERN_PDF]),
    _make_density_feature(
        "logpdf", lambda m, q: m.logpdf(q), LINEAR_LIMITS, [*SCIPY_PDF, KERN_PDF]
    ),
    _make_density_feature(
        "pdf weights", _evaluate_pdf, LINEAR_LIMITS, SCIPY_PDF, weights=_make_weights
    ),
    _make_density_feature("pdf bounds", _evaluate_pdf, bounds=BOUNDS),
    _make_density_feature("pdf periods", _evaluate_pdf, periods=PERIOD),
    _make_density_feature(
        "pdf compact",
        _evaluate_pdf,
        LINEAR_LIMITS,
        [_make_sklearn_peer(QUADRATIC_LIMITS, kernel="epanechnikov")],
        kernel="epanechnikov",
    ),
    _make_density_feature("loo", _evaluate_loo, BINNED_LIMITS, **SMALL),
    _make_density_feature(
        "loo weights", _evaluate_loo, BINNED_LIMITS, weights=_make_weights, **SMALL
    ),
    _make_density_feature("loo bounds", _evaluate_loo, BINNED_LIMITS, bounds=BOUNDS, **SMALL),
    _make_density_feature(
        "loo compact", _evaluate_loo, BINNED_LIMITS, kernel="epanechnikov", **SMALL
    ),
    _make_density_feature("grid", _evaluate_grid, BIVARIATE_LIMITS, [KDEPY_GRID], **SMALL),
    _make_density_feature(
        "grid compact", _evaluate_grid, BIVARIATE_LIMITS, kernel="epanechnikov", **SMALL
    ),
    _make_density_feature(
        "cdf",
        lambda m, q: m.cdf(q),
        LINEAR_LIMITS,
        [
            _make_r_peer("ks", "kcde(x, h = h, eval.points = q)$estimate"),
            _make_scipy_peer(
                lambda kde, x, q: [kde.integrate_box_1d(-np.inf, v) for v in q[:, 0]],
                UNIVARIATE_LIMITS,
            ),
        ],
    ),
    _make_density_feature(
        "quantile",
        lambda m, q: m.quantile(PROBABILITIES),
        UNIVARIATE_LIMITS,
        [_make_r_peer("ks", "qkde(c(0.05, 0.5, 0.95), ks::kde(x, h = h))")],
    ),
    _make_density_feature(
        "sample",
        lambda m, q: m.sample(KEY, len(m.weights)),
        LINEAR_LIMITS,
        [_make_scipy_peer(lambda kde, x, q: kde.resample(len(x)))],
    ),
    _make_density_feature(
        "derivative",
        lambda m, q: m.derivative(q),
        LINEAR_LIMITS,
        [_make_r_peer("ks", "kdde(x, h = h, deriv.order = 1, eval.points = q)$estimate")],
    ),
    _make_density_feature(
        "marginal",
        lambda m, q: m.marginal(0).pdf(PROBABILITIES),
        (0, 10**6, 10**6),
        [_make_scipy_peer(lambda kde, x, q: kde.marginal(0)(PROBABILITIES))],
    ),
    _make_density_feature(
        "conditional",
        lambda m, q: m.conditional({0: 0.0}).marginal(0).pdf(PROBABILITIES),
        (0, 10**6, 10**6),
    ),
    _make_density_feature(
        "level",
        lambda m, q: m.level(PROBABILITIES),
        BINNED_LIMITS,
        [_make_r_peer("ks", "contourLevels(ks::kde(x, h = h), prob = c(0.05, 0.5, 0.95))")],
        **SMALL,
    ),
    _make_density_feature("interval", lambda m, q: m.interval(0.9), UNIVARIATE_LIMITS, **SMALL),
    _make_density_feature("modes", lambda m, q: m.modes(), BINNED_LIMITS, **SMALL),
    _make_density_feature("band", lambda m, q: m.band(q)),
    _make_density_feature(
        "adaptive pdf", lambda m, q: jk.adaptive(m).pdf(q), BINNED_LIMITS, **SMALL
    ),
    _make_density_feature(
        "adaptive loo", lambda m, q: jk.adaptive(m).loo_logpdf(), (10**7, 10**4, 10**4), **SMALL
    ),
    _make_density_feature(
        "scan", lambda m, q: jk.scan_bandwidth(m, np.geomspace(0.2, 1, 8)), BINNED_LIMITS, **SMALL
    ),
    *(
        _make_density_feature(
            f"criteria.{name}", lambda m, q, name=name: getattr(jk.criteria, name)(m), rows, **SMALL
        )
        for name, rows in {
            "mlcv": BINNED_LIMITS,
            "lscv": BINNED_LIMITS,
            "bcv": QUADRATIC_LIMITS,
            "scv": BINNED_LIMITS,
        }.items()
    ),
    Feature("kernel_sum", lambda x, y, q, h: jk.kernel_sum(q, x, h, values=y).value),
    _make_selector_feature(
        "scott",
        LINEAR_LIMITS,
        [_make_scipy_peer(lambda kde, x, q: kde.covariance)],
        max_traced_rows=10**6,
    ),
    _make_selector_feature("silverman", LINEAR_LIMITS, [_make_r_peer("stats", "bw.nrd0(x)")]),
    _make_selector_feature("auto", LINEAR_LIMITS, [KDEPY_ISJ]),
    _make_selector_feature("auto", LINEAR_LIMITS, bounds=BOUNDS),
    _make_selector_feature("isj", UNIVARIATE_LIMITS, [KDEPY_ISJ]),
    _make_selector_feature(
        "sheather_jones", UNIVARIATE_LIMITS, [_make_r_peer("stats", "bw.SJ(x)")]
    ),
    _make_selector_feature("plugin", BINNED_LIMITS, [_make_r_peer("KernSmooth", "dpik(x)")]),
    _make_selector_feature("mlcv", BINNED_LIMITS),
    _make_selector_feature("mlcv", UNIVARIATE_LIMITS, bounds=BOUNDS),
    _make_selector_feature("mlcv", UNIVARIATE_LIMITS, kernel="epanechnikov"),
    _make_selector_feature("lscv", BINNED_LIMITS, [_make_r_peer("stats", "bw.ucv(x)")]),
    _make_selector_feature("bcv", UNIVARIATE_LIMITS, [_make_r_peer("stats", "bw.bcv(x)")]),
    _make_selector_feature("scv", BIVARIATE_LIMITS, [_make_r_peer("ks", "hscv(x)")]),
    _make_regression_feature(
        "predict", lambda m, q: m.predict(q), 0, LINEAR_LIMITS, [_make_statsmodels_peer("lc")]
    ),
    _make_regression_feature(
        "predict linear",
        lambda m, q: m.predict(q),
        1,
        BINNED_LIMITS,
        [
            _make_statsmodels_peer("ll"),
            _make_r_peer("KernSmooth", "locpoly(x, y, bandwidth = h, gridsize = 401)$y"),
        ],
    ),
    _make_regression_feature("regression slope", lambda m, q: m.derivative(q), 2, BIVARIATE_LIMITS),
    _make_regression_feature(
        "regression loo", lambda m, q: m.loo_predict(), 1, BIVARIATE_LIMITS, **SMALL
    ),
    _make_regression_feature(
        "regression band", lambda m, q: m.band(q), 1, BIVARIATE_LIMITS, **SMALL
    ),
    *(
        Feature(
            f"regression {name}",
            lambda x, y, *_, name=name: jk.regression(x, y, name, degree=1).bandwidth,
            UNIVARIATE_LIMITS,
            peer_entries,
            100,
        )
        for name, peer_entries in {
            "lscv": [],
            "aicc": [],
            "plugin": [_make_r_peer("KernSmooth", "dpill(x, y)")],
        }.items()
    ),
    Feature(
        "histogram",
        lambda x, *_: jk.histogram(x, bins=64).heights,
        UNIVARIATE_LIMITS,
        [_make_python_peer("numpy", lambda m, x, *_: m.histogram(x, 64))],
    ),
    Feature(
        "histogram rule",
        lambda x, *_: jk.histogram(x).heights,
        UNIVARIATE_LIMITS,
        [_make_python_peer("numpy", lambda m, x, *_: m.histogram(x, "auto"))],
        0,
    ),
    Feature(
        "categorical",
        lambda x, *_: jk.categorical(_make_counts(x), "mlcv").pmf,
        (10**4, 0, 0),
        (),
        0,
    ),
    Feature("ordinal", lambda x, *_: jk.ordinal(_make_counts(x)).pmf, (10**4, 0, 0), (), 0),
    Feature(
        "theory.mise",
        lambda x, y, q, h: jk.theory.mise(h, len(x), jk.theory.marron_wand(10)),
        (100, 0, 0),
    ),
    _make_density_feature(
        "theory.ise",
        lambda m, q: jk.theory.ise(m, jk.theory.marron_wand(10)),
        UNIVARIATE_LIMITS,
        **SMALL,
    ),
    Feature(
        "sklearn density",
        lambda x, y, q, h: jk.sklearn.KernelDensity(h).fit(x).score_samples(q),
        LINEAR_LIMITS,
        [_make_sklearn_peer(QUADRATIC_LIMITS)],
        0,
    ),
    Feature(
        "sklearn regression",
        lambda x, y, q, h: jk.sklearn.KernelRegression(h).fit(x, y).predict(q),
        LINEAR_LIMITS,
        (),
        0,
    ),
    Feature(
        "plot",
        _wrap_with_axes(
            lambda ax, x, *_: (jk.plot.density if x.shape[1] == 1 else jk.plot.contour)(x, ax)
        ),
        BIVARIATE_LIMITS,
        [_make_python_peer("seaborn", _wrap_with_axes(_plot_seaborn), (10**6, 10**4, 0))],
        0,
    ),
]
