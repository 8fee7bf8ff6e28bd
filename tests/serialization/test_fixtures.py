"""Files that earlier releases wrote give the answers that they gave then."""

import pickle

import jax
import numpy as np
import pytest

import jaxkde as jk
from jaxkde._serialization.state import get_state
from tests.data.format0.generate import compute_answers
from tests.serialization.fixtures import CASES, DATA_DIRECTORY, load_fixture

FORMAT0_PATHS = [DATA_DIRECTORY / "format0" / f"{name}.pkl" for name in CASES]
FORMAT1_PATHS = sorted(
    path for suffix in ("npz", "pkl") for path in DATA_DIRECTORY.glob(f"format1/*.{suffix}")
)
# The other cases each compile a program of their own.
FAST_PREFIXES = ("bandwidth", "categorical", "ordinal", "kde_protocol", "selection", "model_dict")


def format_id(path):
    return f"{path.parent.name}-{path.name}"


def assert_same_answers(actual, expected, location="answers"):
    if isinstance(expected, dict):
        for key in expected:
            assert_same_answers(actual[key], expected[key], f"{location}.{key}")
    elif np.asarray(expected).dtype.kind == "f":
        # A relative tolerance would hide the rounding of float64 timestamps.
        has_timestamps = (np.abs(expected) > 1e9).any() and not location.endswith("covariance")
        rtol = 0 if has_timestamps else 2e-5
        np.testing.assert_allclose(actual, expected, rtol, atol=2e-5, err_msg=location)
    else:
        assert actual == expected, location


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=() if path.stem.startswith(FAST_PREFIXES) else pytest.mark.slow)
        for path in FORMAT0_PATHS + FORMAT1_PATHS
    ],
    ids=format_id,
)
def test_fixture_gives_recorded_answers(path):
    case = CASES[path.stem]
    with jax.enable_x64(case["x64"]):
        assert_same_answers(compute_answers(load_fixture(path), case["queries"]), case["answers"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kde_pandas", "kde_daily_period", "regression_frame"])
def test_typed_columns_survive_both_precision_changes(name, tmp_path):
    with jax.enable_x64(True):
        jk.save(tmp_path / name, load_fixture(DATA_DIRECTORY / "format0" / f"{name}.pkl"))
    with jax.enable_x64(False):
        answers = compute_answers(jk.load(tmp_path / name), CASES[name]["queries"])
    assert_same_answers(answers, CASES[name]["answers"])


@pytest.mark.parametrize("path", FORMAT1_PATHS, ids=format_id)
def test_format1_fixture_equals_its_format0_source(path):
    with jax.enable_x64(CASES[path.stem]["x64"]):
        actual = load_fixture(path)
        expected = load_fixture(DATA_DIRECTORY / "format0" / f"{path.stem}.pkl")
    assert_same_state(actual, expected)


@pytest.mark.parametrize("path", FORMAT0_PATHS, ids=format_id)
def test_migrated_model_round_trips(path, tmp_path):
    new_path = tmp_path / path.name
    with jax.enable_x64(CASES[path.stem]["x64"]):
        model = load_fixture(path)
        assert_same_state(pickle.loads(pickle.dumps(model)), model)
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            new_path.write_bytes(pickle.dumps(model, protocol))
            assert_same_state(load_fixture(new_path), model)
        if not path.stem.startswith(("sklearn", "model_dict")):
            jk.save(new_path, model)
            assert_same_state(load_fixture(new_path), model)


@pytest.mark.parametrize("path", sorted(DATA_DIRECTORY.glob("format1/*.pkl")), ids=format_id)
def test_standard_pickle_reads_format1(path):
    assert_same_state(pickle.loads(path.read_bytes()), load_fixture(path))


def assert_same_state(actual, expected):
    assert type(actual) is type(expected)
    if hasattr(expected, "get_params"):
        actual, expected = vars(actual), vars(expected)
    if not isinstance(expected, dict):
        actual, expected = {"model": actual}, {"model": expected}
    assert actual.keys() == expected.keys()
    for key in expected:
        assert jax.tree.structure(actual[key]) == jax.tree.structure(expected[key])
        np.testing.assert_equal(get_state(actual[key]), get_state(expected[key]))
