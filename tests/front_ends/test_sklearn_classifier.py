import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn import datasets
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxkde as jk
from jaxkde.sklearn import KernelDensityClassifier
from tests import oracle
from tests.support import Q2, WEIGHTS, X2, N

LABELS = np.where(X2[:, 0] + np.random.default_rng(0).normal(0, 0.5, N) > 1, "high", "low")


@parametrize_with_checks([KernelDensityClassifier()])
@pytest.mark.slow
def test_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@pytest.mark.parametrize("load", [datasets.load_digits, datasets.load_wine])
def test_default_accuracy_with_constant_columns_and_with_mixed_units(load):
    scores = cross_val_score(KernelDensityClassifier(), *load(return_X_y=True), error_score="raise")
    assert scores.mean() > 0.96


@pytest.mark.parametrize("priors", [None, [9, 1]])
def test_probabilities_follow_bayes_rule(priors):
    fitted = KernelDensityClassifier(0.7, priors=priors).fit(X2, LABELS, WEIGHTS)
    queries, masks = np.vstack([Q2, [60, 60]]), [label == LABELS for label in ("high", "low")]
    scores = [oracle.logpdf(X2[mask], queries, 0.7, weights=WEIGHTS[mask]) for mask in masks]
    scores = np.transpose(scores) + np.log(priors or [WEIGHTS[mask].sum() for mask in masks])
    expected = special.log_softmax(scores, axis=1)
    assert_allclose(fitted.predict_log_proba(Q2), expected[:-1], rtol=1e-5, atol=1e-5)
    assert_allclose(fitted.predict_proba(queries), np.exp(expected), atol=1e-5)
    assert fitted.predict(queries).tolist() == [("high", "low")[k] for k in expected.argmax(axis=1)]


def test_shared_bandwidth_minimizes_the_brier_score():
    fitted = KernelDensityClassifier(structure="scalar").fit(X2, LABELS, WEIGHTS)
    expected, _ = oracle.minimize_on_grid(
        lambda h: oracle.regression_lscv(X2, LABELS == "low", h, weights=WEIGHTS), 0.05, 5
    )
    # The scan has four points per octave.
    assert_allclose([model.bandwidth.h for model in fitted.models_], expected, rtol=2**0.25 - 1)


@pytest.mark.parametrize("structure", ["scalar", "diagonal"])
def test_shared_bandwidth_respects_the_floor(structure):
    fitted = KernelDensityClassifier(structure=structure, min_bandwidth=[9, 0]).fit(X2, LABELS)
    h = fitted.models_[0].bandwidth.h
    assert h[0] == 9
    assert (h[1] == 9) == (structure == "scalar")


def test_named_selector_applies_to_each_class():
    fitted = KernelDensityClassifier("scott").fit(X2, LABELS)
    for label, model in zip(fitted.classes_, fitted.models_, strict=True):
        expected = jk.kde(X2[label == LABELS], "scott").bandwidth.covariance
        assert_allclose(model.bandwidth.covariance, expected, rtol=1e-5)


def test_query_outside_every_support_gets_the_priors():
    fitted = KernelDensityClassifier(1.0, kernel="tophat", priors=[1, 3]).fit(X2, LABELS)
    assert_allclose(fitted.predict_proba([[99, 99]]), [[0.25, 0.75]])


@pytest.mark.slow
def test_category_may_be_absent_from_a_class():
    frame = pd.DataFrame({"noise": WEIGHTS, "kind": np.where(LABELS == "high", "a", "b")})
    fitted = KernelDensityClassifier().fit(frame, pd.Series(LABELS))
    assert (fitted.predict_proba(frame)[np.arange(N), 1 * (LABELS == "low")] > 0.99).all()
    with pytest.raises(ValueError, match="NaN or missing values in 1 row"):
        fitted.predict(frame.assign(noise=[np.nan, *WEIGHTS[1:]]))


def test_pickle_is_read_by_load(tmp_path):
    fitted = KernelDensityClassifier(0.7).fit(X2, LABELS, WEIGHTS)
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(fitted))
    assert_allclose(jk.load(tmp_path / "model.pkl").predict_proba(Q2), fitted.predict_proba(Q2))


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({"priors": [1, 2, 3]}, LABELS, "each of the 2 classes"),
        ({"priors": [-1, 2]}, LABELS, "non-negative"),
        ({"kernel": "box"}, LABELS, "tophat"),
        ({"bandwidth": 1.0, "structure": "full"}, LABELS, "structure has no effect"),
        ({"bandwidth": "scott"}, ["rare", *LABELS[1:]], "class 'rare'.*one row"),
    ],
)
def test_invalid_arguments_raise(options, labels, message):
    with pytest.raises(ValueError, match=message):
        KernelDensityClassifier(**options).fit(X2, labels)
