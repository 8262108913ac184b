"""``standardize=True`` equals a fit on columns divided by their weighted standard deviations."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import fastlr
from fastlr import LogisticRegression, LogisticRegressionCV, SGDLogisticRegression, logistic_path
from tests.sources import KINDS, NAMED_COLUMN_KINDS, limit_memory, make_table
from tests.support import LAYOUTS, assert_same_model, make_data

pytestmark = pytest.mark.filterwarnings("ignore:The best C")

UNITS = np.array([1e-4, 1.0, 30.0, 1e5])


def compute_deviations(X, weights=None):
    X = np.asarray(X, np.longdouble)
    means = np.average(X, axis=0, weights=weights)
    return np.sqrt(np.average((X - means) ** 2, axis=0, weights=weights)).astype(float)


@pytest.mark.parametrize("kind", KINDS)
def test_every_source_matches_scaled_columns(kind, tmp_path):
    data = make_table(600, categories=kind in NAMED_COLUMN_KINDS, extras=kind != "libsvm")
    options = {"C": 0.05, "l1_ratio": 0.5, "tol": 1e-12, "class_weight": {0: 1, 1: 3, 2: 2}}
    weights = np.array([1, 3, 2])[data.y] * (1 if kind == "libsvm" else data.sample_weight)
    deviations = pd.Series(compute_deviations(data.X[list("abcd")], weights), list("abcd"))
    expected = LogisticRegression(**options)
    expected.fit(data.X.assign(**data.X[list("abcd")] / deviations), *data[1:])
    with limit_memory():
        model = LogisticRegression(standardize=True, **options).fit(*KINDS[kind](data, tmp_path))
    scales = deviations.reindex(expected.coef_names_, fill_value=1).to_numpy()
    assert_allclose(model.coef_ * scales, expected.coef_, atol=1e-5)


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_constant_and_distant_columns(convert, fit_intercept, random):
    X, y = make_data()
    weights = random.random(300) * (np.arange(300) > 0)
    X = np.c_[X + np.array([0, 0, 0, 1e7]), np.full(300, 0.1), np.zeros(300)]
    X[0, 4] = 9  # in a row without weight
    scales = np.r_[compute_deviations(X[:, :4], weights), 1, 1]
    options = {"C": 0.01, "fit_intercept": fit_intercept}
    expected = LogisticRegression(penalty_factor=scales**2, **options).fit(X, y, weights)
    model = LogisticRegression(standardize=True, **options).fit(convert(X), y, weights)
    assert_same_model(model, expected)


@pytest.mark.parametrize("shape", [(40, 300), (300, 3000)], ids=["row space", "empty columns"])
def test_wide_data_matches_penalty_factors(shape, random):
    X, y = make_data(*shape, density=0.05)
    X *= random.lognormal(size=shape[1]) * (np.arange(shape[1]) < 1000)
    factors = np.where(X.any(axis=0), X.var(axis=0), 1)
    X = X if len(X) < 100 else scipy.sparse.csr_array(X)
    expected = LogisticRegression(penalty_factor=factors, tol=1e-12).fit(X, y)
    assert_same_model(LogisticRegression(standardize=True, tol=1e-12).fit(X, y), expected, 1e-5)


def test_bounds_keep_their_units_and_indicators_their_penalty(tmp_path):
    X, y = make_data()
    X *= UNITS
    X[::7, 2] = np.nan
    filled = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    options = {"C": 0.1, "bounds": {"x2": (0.1, 0.2)}}
    model = LogisticRegression(standardize=True, missing="indicator", **options)
    model.set_params(penalty_factor={"x1": 5}).fit(X, y).save(tmp_path / "model")
    factors = np.r_[filled.var(axis=0) * [1, 5, 1, 1], 1]
    expected = LogisticRegression(penalty_factor=factors, **options)
    assert_same_model(model, expected.fit(np.c_[filled, np.isnan(X[:, 2])], y))
    assert fastlr.load(tmp_path / "model").standardize


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_paths_and_cross_validation_match_scaled_columns(l1_ratio):
    X, y = make_data(classes=3)
    X /= X.std(axis=0)
    path = logistic_path(X * UNITS, y, Cs=5, l1_ratio=l1_ratio, standardize=True)
    expected = logistic_path(X, y, Cs=5, l1_ratio=l1_ratio)
    assert_allclose(path.Cs, expected.Cs)
    assert_allclose(path.coefs * UNITS, expected.coefs, atol=1e-6)
    model = LogisticRegressionCV(Cs=4, l1_ratios=[l1_ratio])
    expected_scores = model.fit(X, y).scores_
    assert_allclose(model.set_params(standardize=True).fit(X * UNITS, y).scores_, expected_scores)


@pytest.mark.parametrize("learning_rate", ["auto", 0.1])
def test_gradient_descent_reaches_the_same_optimum(learning_rate):
    X, y = make_data()
    X *= [0.5, 1, 2, 3]
    options = {"C": 0.02, "l1_ratio": 0.3, "standardize": True}
    model = SGDLogisticRegression(learning_rate=learning_rate, batch_size=None, tol=None, **options)
    model.set_params(max_iter=3000)
    assert_same_model(model.fit(X, y), LogisticRegression(**options).fit(X, y), 1e-5)


def test_partial_fit_uses_the_deviations_of_all_rows_so_far():
    X, y = make_data()
    X = np.c_[X * np.linspace(1, 3, 300)[:, None], np.full(300, 0.1)]
    model = SGDLogisticRegression(standardize=True, learning_rate=0.1, batch_size=None)
    coef = model.partial_fit(X[:100], y[:100], classes=[0, 1]).coef_[0].copy()
    residuals = model.predict_proba(X[100:])[:, 1] - y[100:]
    gradient = residuals @ X[100:] / 200 + np.r_[X[:, :4].var(axis=0), 1] * coef / 300
    assert_allclose(model.partial_fit(X[100:], y[100:]).coef_[0], coef - 0.1 * gradient)
