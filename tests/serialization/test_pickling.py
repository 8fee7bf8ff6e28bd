"""`pickle` uses the stored names, and `copy` and `sklearn.clone` do not."""

import copy
import pickle
import re

import jax
import numpy as np
import pytest
import sklearn

import jaxkde as jk
from jaxkde.sklearn import KernelDensity
from tests.support import X1


@pytest.mark.parametrize(
    "value",
    [
        jk.Status.AT_BOUND,
        jk.kernels.biweight,
        jk.kernels.custom(log_profile=jax.scipy.stats.logistic.logpdf),
        jk.engines.Auto(traced=jk.engines.Grid((8, 16))),
    ],
    ids=repr,
)
def test_options_pickle_through_one_function(value):
    content = pickle.dumps(value, protocol=0)
    assert re.findall(rb"jaxkde[\w.]*", content) == [b"jaxkde._serialization.pickling"]
    assert pickle.loads(content) == copy.copy(value) == copy.deepcopy(value) == value


def test_copy_shares_arrays_and_deepcopy_does_not():
    model = jk.kde(X1, 0.5)
    shallow, deep = copy.copy(model), copy.deepcopy(model)
    assert shallow.bandwidth.factor is model.bandwidth.factor
    assert deep.bandwidth.factor is not model.bandwidth.factor
    jax.tree.map(np.testing.assert_array_equal, deep, model)


@pytest.mark.parametrize("copy_object", [copy.copy, copy.deepcopy])
def test_copy_works_when_traced(copy_object):
    assert jax.jit(copy_object)(jk.Bandwidth.from_scale(2)).h == 2


def test_clone_keeps_object_parameters():
    options = {"kernel": jk.kernels.custom(lambda u: u < 1), "engine": jk.engines.Grid(64)}
    clone = sklearn.clone(KernelDensity(jk.Bandwidth.from_scale(2), **options))
    assert (clone.bandwidth.h, clone.kernel, clone.engine) == (2, *options.values())
