import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxkde._core.points import compute_column_extremes


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("count", [3, 512, 513, 1024, 1500])
def test_column_extremes_match_numpy(count, order):
    rows = np.random.default_rng(count).normal(size=(count, 4)).copy(order)
    rows[0, 0], rows[-1, 1], rows[count // 2, 2], rows[-1, 3] = -9, 9, np.nan, np.nan
    assert_array_equal(compute_column_extremes(rows), (rows.min(axis=0), rows.max(axis=0)))
