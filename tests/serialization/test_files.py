"""`save` and `load`: paths, labels, custom kernels and invalid files."""

import datetime
import decimal
import enum
import functools
import json
import os
import pickle
import zoneinfo

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxkde as jk
from jaxkde.sklearn import KernelDensity
from tests.data.format0.format0_profiles import evaluate_triangle
from tests.serialization.fixtures import DATA_DIRECTORY
from tests.support import Q2, X1, X2

PARIS = zoneinfo.ZoneInfo("Europe/Paris")
TRIANGLE = jk.kernels.custom(evaluate_triangle)
LABELS = [
    *("naïve", "", 2**70, 1.0, -np.inf, np.nan, True, None, b"\xff", 1j, decimal.Decimal("1.10")),
    ("a", (1, None)),
    datetime.date(2024, 2, 29),
    datetime.time(1, 2, 3, 4),
    datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC),
    datetime.datetime(2023, 10, 29, 2, 30, tzinfo=PARIS, fold=1),
    datetime.timedelta(-1, 2, 3),
    pd.Timestamp("2024-01-01 00:00:00.000000001"),
    pd.Timestamp("2023-10-29 01:30", tz="UTC").tz_convert(PARIS),
    pd.Timestamp("2024-01-01 00:00+05:30"),
    pd.Timedelta(1),
    pd.Interval(0.5, 1.5, "left"),
    pd.Interval(pd.Timestamp("2024", tz=PARIS), pd.Timestamp("2025", tz=PARIS)),
    *(pd.Period("2024-02"), pd.NA, pd.NaT),
    *(np.float32(0.1), np.float64(0.1), np.uint64(2**64 - 1), np.True_, np.str_("a")),
    *(np.datetime64("2024-02", "M"), np.timedelta64(5, "ns")),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.v2"


def make_categorical(label):
    model = jk.categorical([3, 1], 0.25)
    return jk.Categorical(model.counts, model.smoothing, (label, "other"))


def edit_description(path, edit):
    with np.load(path) as archive:
        members = dict(archive)
    description = json.loads(members["description"].item())
    edit(description)
    with path.open("wb") as file:
        np.savez(file, **members | {"description": json.dumps(description)})


def test_numpy_opens_file_at_exact_path(path):
    jk.save(str(path), jk.Bandwidth.from_scale([2, 3]))
    assert list(path.parent.iterdir()) == [path]
    with np.load(path, allow_pickle=False) as archive:
        assert json.loads(archive["description"].item())["format"] == 1
        np.testing.assert_array_equal(archive["model.factor"], [2, 3])


def test_save_keeps_symbolic_link_and_permissions(path):
    path.touch(mode=0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    jk.save(link, jk.Bandwidth.from_scale(2))
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert jk.load(path).h == 2


def test_failed_write_keeps_existing_file(path, monkeypatch):
    def raise_error(descriptor):
        raise OSError("disk full")

    path.write_bytes(b"previous")
    monkeypatch.setattr(os, "fsync", raise_error)
    with pytest.raises(OSError, match="disk full"):
        jk.save(path, jk.Bandwidth.from_scale(2))
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"previous"


@pytest.mark.parametrize("label", LABELS, ids=repr)
@pytest.mark.parametrize("use_pickle", [False, True])
def test_label_round_trips(path, label, use_pickle):
    if use_pickle:
        path.write_bytes(pickle.dumps(make_categorical(label)))
    else:
        jk.save(path, make_categorical(label))
    loaded = jk.load(path).labels[0]
    assert (type(loaded), repr(loaded)) == (type(label), repr(label))


@pytest.mark.parametrize("label", [object(), enum.StrEnum("Colour", "red").red, (1, frozenset())])
def test_unsupported_label_raises(path, label):
    with pytest.raises(TypeError, match=r"model\.labels\.0.*unsupported type"):
        jk.save(path, make_categorical(label))
    assert not path.exists()


def test_non_model_and_traced_model_raise(path):
    with pytest.raises(TypeError, match="must be one of KDE"):
        jk.save(path, X1)
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda h: jk.save(path, jk.Bandwidth.from_scale(h)))(1.0)


def test_mesh_is_not_stored(path):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    jk.save(path, jk.kde(X1, 0.5, engine=jk.engines.Sharded(mesh)))
    expected = jk.kde(X1, 0.5, engine=jk.engines.Sharded())
    assert jax.tree.structure(jk.load(path)) == jax.tree.structure(expected)


class TestCustomKernels:
    def test_kernel_list_is_passed_as_to_kde(self, path):
        kernels = [evaluate_triangle, jk.kernels.custom(log_profile=lambda u: -u)]
        model = jk.kde(X2, 2.0, kernel=kernels)
        jk.save(path, model)
        np.testing.assert_array_equal(jk.load(path, kernel=kernels).pdf(Q2), model.pdf(Q2))
        with pytest.raises(ValueError, match="differs from the saved kernel 'evaluate_triangle'"):
            jk.load(path, kernel=kernels[::-1])

    def test_equivalent_kernel_is_accepted_in_other_precision(self, path):
        with jax.enable_x64(True):
            jk.save(path, jk.kde(X2, 2.0, kernel=["gaussian", TRIANGLE]))
        kernels = ["gaussian", lambda u: 2 * jnp.clip(1 - u, 0, 1)]
        assert "gaussian × <lambda>" in repr(jk.load(path, kernel=kernels))

    @pytest.mark.parametrize(
        "name", ["format0/kde_custom_profile.pkl", "format1/kde_custom_profile.npz"]
    )
    def test_missing_kernel_raises(self, name):
        with pytest.raises(ValueError, match=r"'evaluate_triangle' is not stored.*kernel="):
            jk.load(DATA_DIRECTORY / name)

    @pytest.mark.parametrize("kernel", [TRIANGLE, "biweight"])
    def test_unused_kernel_raises(self, path, kernel):
        jk.save(path, jk.kde(X1, 0.5))
        with pytest.raises(ValueError, match=r"kernel (includes|is only)"):
            jk.load(path, kernel=kernel)

    @pytest.mark.parametrize("function", [evaluate_triangle, functools.partial(evaluate_triangle)])
    def test_pickled_estimator_takes_function_again(self, path, function):
        estimator = KernelDensity(2.0, kernel=function).fit(X2)
        path.write_bytes(pickle.dumps([estimator]))
        (loaded,) = jk.load(path, kernel=function)
        assert jax.tree.structure(loaded.model_) == jax.tree.structure(estimator.model_)


class TestInvalidFiles:
    def test_absent_field_takes_default(self, path):
        jk.save(path, jk.Bandwidth.from_scale(2))
        edit_description(path, lambda description: description["model"].pop("rotation_known"))
        assert jk.load(path).rotation_known is True

    @pytest.mark.parametrize(
        ("edit", "message"),
        [
            (lambda description: description.update(format=2), "format 2.*upgrade"),
            (lambda description: description["model"].update(extra=1), "'extra'.*upgrade"),
            (lambda description: description["model"].update(type="other"), "'other'.*upgrade"),
            (lambda description: description["model"].pop("factor"), "damaged"),
            (lambda description: description.pop("library"), "no jaxkde description"),
        ],
    )
    def test_invalid_description_raises(self, path, edit, message):
        jk.save(path, jk.Bandwidth.from_scale(2))
        edit_description(path, edit)
        with pytest.raises(ValueError, match=message):
            jk.load(path)

    @pytest.mark.parametrize("name", ["format0/kde_pandas.pkl", "format1/kde_polars.npz"])
    def test_truncated_file_raises(self, path, name):
        content = (DATA_DIRECTORY / name).read_bytes()
        for size in range(0, len(content), len(content) // 20):
            path.write_bytes(content[:size])
            with pytest.raises(ValueError, match="cannot load"):
                jk.load(path)

    def test_changed_array_fails_checksum(self, path):
        jk.save(path, jk.Bandwidth.from_scale(2.5))
        old_bytes, new_bytes = np.float32(2.5).tobytes(), np.float32(3.5).tobytes()
        path.write_bytes(path.read_bytes().replace(old_bytes, new_bytes))
        with pytest.raises(ValueError, match="damaged"):
            jk.load(path)

    @pytest.mark.parametrize(
        "write_file",
        [
            lambda file: file.write(b"x,y\n1,2\n"),
            lambda file: np.save(file, X1),
            lambda file: np.savez(file, x=X1),
            lambda file: pickle.dump({"x": X1}, file),
        ],
    )
    def test_foreign_file_raises(self, path, write_file):
        with path.open("wb") as file:
            write_file(file)
        with pytest.raises(ValueError, match="jaxkde"):
            jk.load(path)

    def test_missing_file_raises_os_error(self, path):
        with pytest.raises(FileNotFoundError):
            jk.load(path)

    def test_pickle_cannot_call_other_functions(self, path):
        directory = path.with_name("directory")

        class DirectoryMaker:
            def __reduce__(self):
                return os.mkdir, (str(directory),)

        path.write_bytes(pickle.dumps([jk.Status.CONVERGED, DirectoryMaker()]))
        with pytest.raises(ValueError, match="mkdir, which load does not import"):
            jk.load(path)
        assert not directory.exists()
