import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jaxkde._core import extended_precision

# float32 has a spacing of 128 at this magnitude.
ORIGIN = 1.7e9
TIMESTAMPS = ORIGIN + np.random.default_rng(0).uniform(0, 10, 32)


def test_three_parts_round_trip_float64_exactly(precision):
    values = np.concatenate([TIMESTAMPS, [0.1, -np.pi, 0.0, np.inf]])
    original = values.copy()
    parts = extended_precision.split_float(values)
    assert parts.dtype == (np.float64 if precision.x64 else np.float32)
    assert_array_equal(extended_precision.join_float(parts), original)
    assert_array_equal(values, original)


def test_float32_pair_round_trips_48_bits():
    high, low = extended_precision.split_pair(TIMESTAMPS, np.dtype(np.float32))
    assert high.dtype == low.dtype == np.float32
    assert_allclose(extended_precision.join_pair(high, low, True), TIMESTAMPS, rtol=2.0**-48)


def test_subtraction_preserves_differences_below_float32_spacing():
    start = TIMESTAMPS[0]
    pairs = (extended_precision.split_pair(x, np.dtype(np.float32)) for x in (TIMESTAMPS, start))
    parts = map(extended_precision.split_float, (TIMESTAMPS, start))
    assert_allclose(extended_precision.subtract_pairs(*pairs), TIMESTAMPS - start, atol=2e-6)
    assert_allclose(extended_precision.subtract_parts(*parts), TIMESTAMPS - start, atol=2e-6)
    offsets = extended_precision.subtract_origin(jnp.float32(ORIGIN), TIMESTAMPS)
    assert_allclose(offsets, TIMESTAMPS - ORIGIN, rtol=1e-7)


def test_two_sum_returns_exact_rounding_error():
    left, right = np.random.default_rng(1).normal(size=(2, 32)).astype(np.float32)
    left *= 1000
    total, error = extended_precision.two_sum(jnp.asarray(left), jnp.asarray(right))
    assert_array_equal(np.float64(total) + np.float64(error), np.float64(left) + right)
