"""Every job, by name.

To add one, write a function from a `RunConfig` to rows in the module of its topic, and name it in
that module's `JOBS`. Its calls go in `jaxkde_calls` and `peers`, and its check in `reference`.
"""

from benchmarks.jobs import (
    conditional,
    cross_validation,
    domains,
    evaluation,
    groups,
    growth,
    histogram,
    large,
    many_columns,
    many_groups,
    plots,
    plugin,
    regression,
    sampling,
    selection,
    traced,
    training,
)

JOBS = selection.JOBS | many_groups.JOBS | evaluation.JOBS | many_columns.JOBS | regression.JOBS
JOBS |= sampling.JOBS | cross_validation.JOBS | histogram.JOBS | large.JOBS | plugin.JOBS
JOBS |= domains.JOBS | growth.JOBS | plots.JOBS | traced.JOBS | training.JOBS
JOBS |= conditional.JOBS | groups.JOBS
