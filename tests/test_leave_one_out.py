"""``cv="loo"`` against exact leave-one-out fits and against a Newton step in plain NumPy."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn import metrics
from sklearn.model_selection import LeaveOneOut

import fastlr
from fastlr import LogisticRegression, LogisticRegressionCV
from fastlr.solvers import leave_one_out
from tests.sources import KINDS, NAMED_COLUMN_KINDS, limit_memory, make_table
from tests.support import assert_same_model, make_data

pytestmark = pytest.mark.filterwarnings("ignore:The best C")


def predict_after_newton_steps(model, X, y, weights, offset):
    """Return each row's probabilities after one Newton step on the objective without that row."""
    class_count = len(model.classes_)
    coef = np.c_[model.intercept_, model.coef_]
    is_free = (coef != 0) | (model.l1_ratio == 0)
    is_free[:, 0] = model.fit_intercept
    outputs = np.eye(class_count)[:, -len(coef) :]
    jacobians = np.einsum("ko,ij->ikoj", outputs, np.c_[np.ones(len(X)), X])[..., is_free]
    p = model.predict_proba(X, offset)
    curvatures = weights[:, None, None] * p[:, :, None] * (np.eye(class_count) - p[:, None])
    hessians = jacobians.mT @ curvatures @ jacobians
    gradients = np.vecmat(weights[:, None] * (p - np.eye(class_count)[y]), jacobians)
    ridge = np.diag((1 - model.l1_ratio) / model.C * (np.nonzero(is_free)[1] > 0))
    inverses = np.linalg.pinv(hessians.sum(axis=0) + ridge - hessians, 1e-12, hermitian=True)
    return softmax(np.log(p) + np.matvec(jacobians, np.matvec(inverses, gradients)), axis=1)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_within_one_percent_of_exact_leave_one_out(class_count, l1_ratio):
    X, y = make_data(200, 20, class_count)
    options = {"Cs": [0.03, 0.3, 3.0], "l1_ratios": [l1_ratio]}
    model = LogisticRegressionCV(cv="loo", **options).fit(X, y)
    exact = LogisticRegressionCV(cv=LeaveOneOut(), **options).fit(X, y)
    assert_allclose(model.scores_, exact.scores_.mean(axis=0, keepdims=True), rtol=0.01)
    assert_same_model(model, exact)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(("C", "l1_ratio"), [(0.3, 0), (0.3, 0.5), (0.1, 1), (np.inf, 0)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_scores_match_newton_steps(class_count, C, l1_ratio, fit_intercept, random):
    X, y = make_data(150, 6, class_count)
    X = np.c_[X, np.zeros((150, 8))]
    weights = 2 * random.random(150) * (np.arange(150) > 5)
    offset = random.normal(size=(150, class_count)[: class_count - 1]) / 2
    options = {"fit_intercept": fit_intercept, "class_weight": {1: 2}}
    fit = LogisticRegression(C=C, l1_ratio=l1_ratio, **options).fit(X, y, weights, offset)
    total_weights = weights * np.where(y == 1, 2, 1)
    p = predict_after_newton_steps(fit, X, y, total_weights, offset)
    p = p[:, 1] if class_count == 2 else p
    for scoring, metric in [("log_loss", "log_loss"), ("brier_score", "brier_score_loss")]:
        model = LogisticRegressionCV(Cs=[C], l1_ratios=[l1_ratio], cv="loo", **options)
        model.set_params(scoring=f"neg_{scoring}").fit(X, y, weights, offset)
        expected = -getattr(metrics, metric)(y, p, sample_weight=total_weights)
        assert_allclose(model.scores_, [[[expected]]], rtol=1e-6)
        assert_same_model(model, fit)


def test_one_standard_error_comes_from_the_rows(tmp_path):
    X, y = make_data(200, 8)
    model = LogisticRegressionCV(Cs=30, cv="loo", selection="1se").fit(X, y)
    scores = model.scores_[0, 0]
    best = LogisticRegression(C=model.Cs_[scores.argmax()]).fit(X, y)
    losses = -np.log(predict_after_newton_steps(best, X, y, np.ones(200), None)[np.arange(200), y])
    threshold = scores.max() - losses.std(ddof=1) / np.sqrt(200)
    assert model.Cs_[0] < model.C_ == model.Cs_[scores >= threshold][0] < best.C
    model.save(tmp_path / "model")
    assert_array_equal(fastlr.load(tmp_path / "model").fit(X, y).coef_, model.coef_)


@pytest.mark.parametrize("kind", KINDS)
def test_every_source_gives_the_same_scores(kind, tmp_path):
    data = make_table(600, categories=kind in NAMED_COLUMN_KINDS, extras=kind != "libsvm")
    options = {"Cs": [0.1], "l1_ratios": [0.0, 1.0], "cv": "loo", "tol": 1e-12}
    converted = KINDS[kind](data, tmp_path)
    for scoring in ("neg_log_loss", "neg_brier_score"):
        expected = LogisticRegressionCV(scoring=scoring, **options).fit(*data)
        with limit_memory():
            model = LogisticRegressionCV(scoring=scoring, **options).fit(*converted)
        assert_allclose(model.scores_, expected.scores_, rtol=1e-5)


def test_dropped_rows_and_classes_without_weight_are_not_scored():
    X, y = make_data(200, 3, 3)
    X[:20, 0] = np.nan
    is_kept = (np.arange(200) >= 20) & (y > 0)
    for scoring in ("neg_log_loss", "accuracy"):
        model = LogisticRegressionCV(Cs=[1.0], cv="loo", missing="drop", scoring=scoring)
        # A softmax over two classes has half the penalty of a binary model.
        expected = LogisticRegressionCV(Cs=[2.0], cv="loo", scoring=scoring)
        expected.fit(X[is_kept], y[is_kept])
        assert_allclose(model.fit(X, y, y > 0).scores_, expected.scores_)


@pytest.mark.parametrize("options", [{"l1_ratios": [1.0]}, {"bounds": (0, None)}], ids=str)
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_columns_with_a_single_entry(options, convert):
    X, y = make_data(100, 3)
    X = convert(np.c_[X, np.eye(100, 10)])
    model = LogisticRegressionCV(Cs=[4.0], cv="loo", **options).fit(X, y)
    assert np.count_nonzero(model.coef_[0, 3:]) > 2
    exact = LogisticRegressionCV(Cs=[4.0], cv=LeaveOneOut(), **options).fit(X, y)
    assert_allclose(model.scores_.item(), exact.scores_.mean(), rtol=0.01)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("scoring", ["neg_log_loss", "neg_brier_score"])
def test_row_of_counts_is_left_out_whole(class_count, scoring, random):
    X, y = make_data(200, 3, class_count)
    counts = random.integers(3, size=(200, class_count)) + np.eye(class_count, dtype=int)[y]
    options = {"Cs": [1.0], "target_type": "counts", "class_weight": {1: 2}}
    model = LogisticRegressionCV(cv="loo", scoring=scoring, **options).fit(X, counts)
    exact = LogisticRegressionCV(cv=LeaveOneOut(), scoring=scoring, **options).fit(X, counts)
    weights = counts.sum(axis=1) + counts[:, 1]
    assert_allclose(model.scores_.item(), np.average(exact.scores_.ravel(), None, weights), 1e-4)


def make_tall_data(case, random):
    """Return the arguments of a fit whose influential rows a uniform sample would miss."""
    row_count = 60_000
    X, y = make_data(row_count, 2, 3 if case == "softmax" else 2, strength=0.5)
    if case == "rare levels":
        levels = np.minimum(random.geometric(0.97, row_count), 4)
        return pd.DataFrame({"x": X[:, 0], "level": pd.Categorical(levels)}), y
    if case == "outliers":
        X[:: row_count // 3, 0] = 300
    return X, y, random.random(row_count), random.normal(size=(row_count, y.max() + 1)[: y.max()])


@pytest.mark.parametrize("case", ["rare levels", "outliers", "softmax"])
def test_sampled_scores_match_those_of_all_rows(case, monkeypatch, random):
    data = make_tall_data(case, random)
    monkeypatch.setattr(leave_one_out, "MAX_SAMPLING_ERROR", 3e-5)
    model = LogisticRegressionCV(Cs=[1e-3, 10.0], l1_ratios=[0.0, 1.0], cv="loo")
    sampled_scores = model.fit(*data).scores_
    monkeypatch.setattr(leave_one_out, "_MAX_SAMPLE_FRACTION", 0)
    assert np.count_nonzero(sampled_scores != model.fit(*data).scores_) >= 3
    assert_allclose(sampled_scores, model.scores_, rtol=3e-5)


def test_inaccurate_sample_falls_back_to_all_rows(monkeypatch, random):
    data = make_tall_data("rare levels", random)
    monkeypatch.setattr(leave_one_out, "_MAX_CORRECTION_ERROR", 1e-3)
    model = LogisticRegressionCV(Cs=[1.0], cv="loo")
    scores = model.fit(*data).scores_
    monkeypatch.setattr(leave_one_out, "_MAX_SAMPLE_FRACTION", 0)
    assert_array_equal(scores, model.fit(*data).scores_)


@pytest.mark.parametrize("target_type", ["classes", "counts"])
def test_wide_data_warns_under_l1_and_is_accurate_under_l2(target_type):
    random = np.random.default_rng(0)
    X = random.normal(size=(100, 300))
    y = 1 * (random.logistic(size=100) + X[:, :5].sum(axis=1) > 0)
    targets = y if target_type == "classes" else np.eye(2)[y]
    model = LogisticRegressionCV(cv="loo", l1_ratios=[1.0], target_type=target_type)
    with pytest.warns(UserWarning, match=f"inaccurate.* {np.bincount(y).min()} rows outside"):
        model.fit(X, targets)
    model.set_params(l1_ratios=[0.0], Cs=[0.1]).fit(X, targets)
    exact = LogisticRegressionCV(cv=LeaveOneOut(), Cs=[0.1]).fit(X, y)
    assert_allclose(model.scores_.item(), exact.scores_.mean(), rtol=0.01)


def test_separated_candidate_without_a_penalty_is_not_chosen():
    X, _ = make_data(50, 3)
    with pytest.warns(fastlr.SeparationWarning):
        model = LogisticRegressionCV(Cs=[1.0, np.inf], cv="loo").fit(X, X[:, 0] > 0)
    assert model.C_ == 1


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"groups": np.arange(30)}, "cannot keep `groups` together"),
        ({"multi_class": "ovr"}, {}, "one binary or softmax model"),
        ({"selection": "1se", "scoring": "accuracy"}, {}, "needs scoring='neg_log_loss'"),
        ({}, {}, "limited to 2,000 non-zero coefficients, but the model has 2,103"),
        ({"l1_ratios": [1e-6], "Cs": [1.0]}, {}, "Pass `Cs` below 1,"),
    ],
)
def test_unsupported_options_raise(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegressionCV(cv="loo", **options).fit(*make_data(30, 700, 3), **arguments)
