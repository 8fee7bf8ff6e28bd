"""Search bounds for the columns of x in a conditional density, at which a search may converge."""

import dataclasses

import numpy as np

from jaxkde._core.backend import get_namespace
from jaxkde._estimators.conditional_density import ConditionalEstimator
from jaxkde._selection.search_space import SearchSpace

# A kernel this many times wider than the data is flat to 0.5%. The gradient of a much wider one is
# rounding error.
_MAX_EXTENT_MULTIPLE = 10.0
# Ties in x do not inflate the conditional likelihood, so the bound falls from half the smallest gap
# to where a kernel no longer reaches the next value.
_LOWER_BOUND_MULTIPLE = 0.4
# With more columns in x, restarts from a narrow width find optima that only fit the noise.
_MAX_RESTART_COLUMNS = 4


def adapt_space_to_predictors(estimator: ConditionalEstimator, space: SearchSpace) -> SearchSpace:
    """Set the bounds of each continuous column of x to where the criterion stops changing."""
    xp = get_namespace(space.lower_bounds, space.upper_bounds, space.candidates)
    columns = np.arange(estimator.schema.column_count)
    column_mask = estimator.predictor_mask & np.isin(columns, estimator.continuous_columns)
    upper_bounds = xp.maximum(_MAX_EXTENT_MULTIPLE * space.extent, space.candidates[-1])
    should_restart = estimator.predictor_schema.column_count <= _MAX_RESTART_COLUMNS
    return dataclasses.replace(
        space,
        lower_bounds=xp.where(column_mask, _LOWER_BOUND_MULTIPLE, 1) * space.lower_bounds,
        upper_bounds=xp.where(column_mask, upper_bounds, space.upper_bounds),
        coordinate_grid=space.coordinate_grid if should_restart else None,
    )
