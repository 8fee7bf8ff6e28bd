"""The packed sort order, and the row sampler that uses it."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxkde._core.row_sampling import RowSampler
from jaxkde._core.sorting import compute_lexical_order, compute_sort_order, sort_values

TRANSFORMS = {
    "continuous": lambda x: x,
    "rounded, with signed zeros": lambda x: x.round(1),
    "different in the lowest bits": lambda x: np.sign(x) + 1e-12 * x,
    "subnormal": lambda x: 1e-315 * x,
    "infinite": lambda x: np.where(abs(x) > 2, np.inf * x, x),
    "negative": lambda x: -abs(x),
    "positive": abs,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("row_count", [2**16, 2**17 - 1])
def test_sort_order_is_a_permutation_that_sorts_the_keys(name, row_count):
    keys = TRANSFORMS[name](np.random.default_rng(0).normal(size=row_count))
    expected = np.sort(keys)
    order = compute_sort_order(keys)
    assert_array_equal(keys[order], expected)
    assert_array_equal(np.sort(order), np.arange(row_count))


@pytest.mark.parametrize("row_count", [100, 1024, 5001])
def test_uniform_sampler_draws_the_same_rows_as_the_weighted_search(row_count):
    order = np.random.default_rng(0).permutation(row_count)
    uniform = RowSampler(order, np.full(row_count, 1 / row_count), is_uniform=True)
    weighted = dataclasses.replace(uniform, is_uniform=False)
    strata = np.arange(1100)
    assert_array_equal(uniform.draw_rows(strata, 1024), weighted.draw_rows(strata, 1024))


def test_integer_keys_sort_as_floats_do():
    rng = np.random.default_rng(0)
    pool = np.float32([-np.inf, -2.5, -1e-30, -0.0, 0.0, 1e-30, 3.0, np.inf, np.nan, -np.nan])
    keys = rng.choice(pool, (2, 200))
    np.testing.assert_array_equal(compute_lexical_order(list(jnp.array(keys))), np.lexsort(keys))
    np.testing.assert_array_equal(sort_values(jnp.array(keys)), np.sort(keys))
