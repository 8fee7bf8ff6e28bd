"""One density for each of many groups of different sizes, compilation included."""

from collections.abc import Iterator

import numpy as np

from benchmarks import reference
from benchmarks.harness import Implementation, Job, RunConfig, SpeedRow, Task, time_cold

GROUP_SIZES = np.geomspace(100, 20_000, 40).astype(int)


def _evaluate_with_jaxkde(groups, queries):
    import jaxkde as jk

    return np.array([jk.kde(group, "scott").pdf(queries) for group in groups])


def _evaluate_with_scipy(groups, queries):
    from scipy.stats import gaussian_kde

    return np.array([gaussian_kde(group)(queries) for group in groups])


def measure_groups(run: RunConfig) -> Iterator[SpeedRow]:
    groups = [run.draw(n, 1)[:, 0] for n in GROUP_SIZES]
    queries = np.linspace(groups[-1].min(), groups[-1].max(), 1000)
    scale = np.eye(1) * groups[0].std(ddof=1) * len(groups[0]) ** -0.2
    expected = np.exp(reference.logpdf(groups[0][:, None], queries[:, None], scale))
    task = Task((groups, queries), lambda pdf: abs(pdf[0] - expected).max() / expected.max(), 1e-4)
    result = task.measure(Implementation("jaxkde", "jaxkde", _evaluate_with_jaxkde), time_cold)
    peer = Implementation("SciPy", "scipy.stats", _evaluate_with_scipy)
    detail = "40 groups of 100 to 20,000 rows, 1,000 queries"
    yield SpeedRow(detail, result, run.measure_peers(task, [peer], time_cold), target=0.5)


JOBS = {"first-call-groups": Job(measure_groups, runs_per_kind=False)}
