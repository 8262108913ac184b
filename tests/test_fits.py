"""Fitted models against the reference and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastlr import LogisticRegression, LogisticRegressionCV
from tests.support import LAYOUTS, assert_optimal, assert_same_model, make_data

parametrize_layouts = pytest.mark.parametrize("convert", LAYOUTS.values(), ids=list(LAYOUTS))


def make_sklearn_model(**parameters):
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **parameters)


@parametrize_layouts
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("C", [1e-3, 1.0, np.inf])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_coefficients_match_the_reference(random, convert, class_count, C, fit_intercept, weighted):
    X, y = make_data(400, 5, class_count, density=0.6)
    weights = random.exponential(size=400) if weighted else None
    model = LogisticRegression(C=C, fit_intercept=fit_intercept).fit(convert(X), y, weights)
    optimum = assert_optimal(model, convert(X), y, weights, tolerance=1e-8)
    assert_allclose(model.coef_, optimum.coef, atol=1e-7, strict=True)
    assert_allclose(model.intercept_, optimum.intercept, atol=1e-7, strict=True)


@pytest.mark.parametrize("load", [load_breast_cancer, load_iris, load_wine])
def test_real_unscaled_data(load):
    X, y = load(return_X_y=True)
    assert_optimal(LogisticRegression().fit(X, y), X, y)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3.0}], ids=str)
def test_model_matches_scikit_learn(random, class_count, class_weight):
    X, y = make_data(classes=class_count)
    weights = random.exponential(size=300)
    model = LogisticRegression(C=0.3, class_weight=class_weight).fit(X, y, weights)
    sklearn_model = make_sklearn_model(alpha=1 / 0.3, class_weight=class_weight).fit(X, y, weights)
    assert_same_model(model, sklearn_model)
    for method in ("decision_function", "predict", "predict_proba", "predict_log_proba"):
        assert_allclose(
            getattr(model, method)(X), getattr(sklearn_model, method)(X), atol=1e-7, strict=True
        )


@parametrize_layouts
@pytest.mark.parametrize(
    ("multi_class", "wrapper"), [("ovr", OneVsRestClassifier), ("ovo", OneVsOneClassifier)]
)
def test_strategies_match_the_wrappers_of_scikit_learn(convert, multi_class, wrapper):
    X, y = make_data(400, 4, 5)
    model = LogisticRegression(multi_class=multi_class).fit(convert(X), y)
    sklearn_model = wrapper(make_sklearn_model()).fit(X, y)
    assert_allclose(
        model.coef_,
        np.vstack([estimator.coef_ for estimator in sklearn_model.estimators_]),
        atol=1e-7,
    )
    assert_allclose(
        model.decision_function(convert(X)), sklearn_model.decision_function(X), atol=1e-7
    )
    assert_array_equal(model.predict(convert(X)), sklearn_model.predict(X))
    if multi_class == "ovr":
        assert_allclose(model.predict_proba(convert(X)), sklearn_model.predict_proba(X), atol=1e-7)


@pytest.mark.parametrize("multi_class", ["ovr", "ovo"])
def test_binary_fit_is_independent_of_multi_class(multi_class):
    X, y = make_data()
    assert_optimal(LogisticRegression(multi_class=multi_class).fit(X, y), X, y)


@pytest.mark.parametrize(
    "solver", ["lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga"]
)
def test_every_solver_name_gives_the_optimum(solver):
    X, y = make_data()
    assert_optimal(LogisticRegression(solver=solver).fit(X + 5, y), X + 5, y)


@pytest.mark.filterwarnings("ignore:The best C")
@parametrize_with_checks(
    [
        LogisticRegression(),
        LogisticRegression(l1_ratio=0.5),
        LogisticRegressionCV(Cs=[0.1, 1.0], cv=3),
        LogisticRegression(multi_class="ovr"),
        LogisticRegression(multi_class="ovo"),
        LogisticRegression(multi_class="ovo", voting="soft"),
    ]
)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)
