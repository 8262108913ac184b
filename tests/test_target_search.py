"""Cross-validation on target matrices, against separate fits and expanded rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.model_selection import KFold

from fastlr import LogisticRegression, LogisticRegressionCV
from tests.support import assert_same_model
from tests.target_data import expand_rows, make_targets

CS = [0.01, 1.0]
pytestmark = pytest.mark.filterwarnings("ignore:The best C")


def score_first_column(estimator, X, y, sample_weight):
    """A scorer that reads X itself."""
    return np.average(X[:, 0] * (estimator.predict(X) == y), weights=sample_weight)


@pytest.mark.parametrize("scoring", ["neg_log_loss", "accuracy", score_first_column])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("target_type", ["counts", "probabilities"])
def test_scores_equal_those_of_expanded_rows(target_type, classes, scoring, random):
    X, y = make_targets(target_type, classes=classes)
    if classes == 3:  # the first fold trains without this class
        y[60:, 0] += y[60:, 2]
        y[60:, 2] = 0
    weights = random.integers(3, size=len(X)) / 2
    offset = random.normal(size=(len(X), 1 if classes == 2 else classes))
    splits = list(KFold(3).split(X))
    rows = np.nonzero(y)[0]
    expanded_splits = [[np.flatnonzero(np.isin(rows, part)) for part in split] for split in splits]
    options = {"Cs": CS, "scoring": scoring, "class_weight": {0: 2.0}}
    model = LogisticRegressionCV(target_type=target_type, cv=splits, **options)
    model.fit(X, y, weights, offset)
    expanded = expand_rows(X, y, weights, offset)
    expected = LogisticRegressionCV(cv=expanded_splits, **options).fit(*expanded)
    assert_allclose(model.scores_, expected.scores_, rtol=1e-6)
    assert_same_model(model, expected)
    assert_allclose(model.score(X, y, weights, offset), expected.score(*expanded), rtol=1e-6)


@pytest.mark.parametrize(("scoring", "classes"), [("roc_auc", 2), ("neg_brier_score", 3)])
def test_metrics_follow_the_order_of_named_columns(scoring, classes):
    X, y = make_targets("counts", classes=classes)
    frame = pd.DataFrame(y, columns=["c", "b", "a"][:classes])
    options = {"target_type": "counts", "Cs": CS, "cv": 2, "scoring": scoring}
    model = LogisticRegressionCV(**options).fit(X, frame)
    expected = LogisticRegressionCV(**options).fit(X, y)
    assert_allclose(model.scores_, expected.scores_)
    assert_allclose(model.score(X, frame), expected.score(X, y))


def compute_multilabel_score(scoring, model, X, y):
    if scoring == "neg_log_loss":
        return -metrics.log_loss(y.ravel(), model.predict_proba(X).ravel())
    if scoring == "roc_auc":
        return metrics.roc_auc_score(y, model.decision_function(X))
    return metrics.f1_score(y, model.predict(X), average="micro")


@pytest.mark.parametrize("scoring", ["neg_log_loss", "roc_auc", "f1_micro"])
@pytest.mark.parametrize("labels", [2, 4])
def test_multilabel_scores_equal_those_of_separate_fits(labels, scoring):
    X, y = make_targets("multilabel", classes=labels)
    if scoring != "roc_auc":  # the first fold trains on a constant label
        y[40:, 1] = 0
    model = LogisticRegressionCV(target_type="multilabel", Cs=CS, cv=3, scoring=scoring).fit(X, y)
    for fold, (train, test) in enumerate(KFold(3).split(X)):
        for index, C in enumerate(CS):
            expected = LogisticRegression(target_type="multilabel", C=C).fit(X[train], y[train])
            score = compute_multilabel_score(scoring, expected, X[test], y[test])
            assert_allclose(model.scores_[fold, 0, index], score, rtol=1e-6)
    assert_allclose(model.score(X, y), compute_multilabel_score(scoring, model, X, y))


@pytest.mark.filterwarnings("error:The least populated class")
def test_default_folds_share_the_rows_of_a_rare_outcome():
    X, y = make_targets("counts", classes=3)
    y[:, 0] += 5
    y[:, 1:] = 0
    y[:5, 1] = 1
    y[7, 2] = 1  # a stratum of one row
    model = LogisticRegressionCV(target_type="counts", Cs=CS).fit(X, y)
    assert (np.abs(model.coefs_paths_[..., 1, -1]) < 20).all()  # every fold trains on class 1


def test_a_scorer_of_counts_needs_weights():
    search = LogisticRegressionCV(target_type="counts", scoring=lambda estimator, X, y: 0.0)
    with pytest.raises(ValueError, match="has no parameter sample_weight"):
        search.fit(*make_targets("counts"))
