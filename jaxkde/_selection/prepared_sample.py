"""The sample as a selector sees it: checked, with repeated rows merged."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxkde._core.backend import AnyArray
from jaxkde._core.statistics import SampleStatistics
from jaxkde._core.ties import discount_point_masses, merge_repeated_rows
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._selection.degeneracy import check_on_device, compute_checked_statistics
from jaxkde._selection.floor import Floor, fill_constant_columns
from jaxkde._selection.mixed_columns import select_continuous_columns


class PreparedSample(NamedTuple):
    estimator: Any
    # The same with its `filled_count` allowed constant columns replaced by normal draws.
    filled_estimator: Any
    filled_count: AnyArray
    # Of the continuous columns of `filled_estimator`, or None if there are none.
    statistics: SampleStatistics | None
    floor: Floor | None
    is_merged: AnyArray = np.False_


def prepare_sample(
    estimator: Any,
    structure: str,
    min_widths: AnyArray,
    should_merge: bool = False,
    should_discount: bool = False,
) -> PreparedSample:
    """Check the sample, and optionally discount its point masses and merge its repeated rows."""
    if not estimator.continuous_columns:
        return PreparedSample(estimator, estimator, 0, None, None)
    filled_estimator, floor, filled_count = fill_constant_columns(estimator, structure, min_widths)
    statistics = compute_checked_statistics(select_continuous_columns(filled_estimator), structure)
    sample = PreparedSample(estimator, filled_estimator, filled_count, statistics, floor)
    if not should_merge:
        return sample

    def get_statistics(dataset: Any) -> SampleStatistics | None:
        return statistics if dataset is filled_estimator.dataset else None

    dataset = estimator.dataset
    if should_discount:
        dataset = discount_point_masses(dataset, get_statistics(dataset))
    responses = estimator.responses if isinstance(estimator, RegressionEstimator) else None
    dataset, is_merged = merge_repeated_rows(dataset, responses, get_statistics(dataset))
    if dataset is estimator.dataset:
        return sample
    merged_estimator = dataclasses.replace(estimator, dataset=dataset)
    return prepare_sample(merged_estimator, structure, min_widths)._replace(is_merged=is_merged)


def check_device_sample(estimator: Any, structure: str, min_widths: AnyArray) -> None:
    """Raise `ValueError` if the continuous columns of device-resident data are degenerate."""
    if estimator.continuous_columns:
        filled_estimator, _, _ = fill_constant_columns(estimator, structure, min_widths)
        check_on_device(select_continuous_columns(filled_estimator), structure)
