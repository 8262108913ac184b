"""`alpha`, sparse coefficients, and scikit-learn's meta-estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, linear_model
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.feature_selection import RFE, RFECV, SelectFromModel, SequentialFeatureSelector
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import (
    GridSearchCV,
    TunedThresholdClassifierCV,
    cross_validate,
)
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier, OutputCodeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastlr
from fastlr import InputError, LogisticRegression, SeparationWarning, SGDLogisticRegression
from fastlr.cli import main
from tests.support import assert_same_model, draw_labels, make_data

parametrize_estimators = pytest.mark.parametrize(
    "estimator", [LogisticRegression, SGDLogisticRegression]
)


def make_reference(**options):
    return linear_model.LogisticRegression(
        **{"solver": "newton-cholesky", "tol": 1e-12, "max_iter": 1000} | options
    )


@pytest.mark.parametrize(
    ("alpha", "l1_ratio", "solver"),
    [
        (0, 0, "newton-cg"),
        (7.5, 0, "newton-cholesky"),
        (4, 1, "newton-cd"),
        (4, 0.5, "newton-cd-gram"),
    ],
)
def test_alpha_matches_scikit_learn(alpha, l1_ratio, solver):
    X, y = make_data()
    options = {"alpha": alpha, "l1_ratio": l1_ratio, "solver": solver}
    expected = make_reference(**options).fit(X, y)
    assert_same_model(LogisticRegression(**options).fit(X, y), expected, 1e-6)


@parametrize_estimators
def test_alpha_is_the_inverse_of_C(estimator):
    X, y = make_data()
    expected = estimator(C=0.25, random_state=0).fit(X, y)
    assert_same_model(estimator(alpha=4, random_state=0).fit(X, y), expected, 0)
    with pytest.raises(InputError, match=r"not both.*alpha=4 and C=0.25"):
        estimator(alpha=4, C=0.25).fit(X, y)
    for alpha in (-1, np.inf, np.nan, None):
        with pytest.raises(InputError, match="'alpha' parameter"):
            estimator(alpha=alpha).fit(X, y)


@pytest.mark.parametrize(
    ("penalised", "unpenalised", "phrases"),
    [
        ({"alpha": 2}, {"alpha": 0}, ["increase alpha", "a positive alpha", "alpha=2.*alpha=0"]),
        ({}, {"alpha": 0}, ["increase alpha", "a positive alpha", "alpha=1.*alpha=0"]),
        ({"C": 2}, {"C": np.inf}, ["lower C", "a finite C", "C=2.*C=np.inf"]),
    ],
)
def test_messages_name_the_parameter_in_use(penalised, unpenalised, phrases):
    X, y = make_data()
    with pytest.warns(ConvergenceWarning, match=phrases[0]):
        LogisticRegression(max_iter=0, **penalised).fit(X, y)
    with pytest.warns(SeparationWarning, match=phrases[1]):
        LogisticRegression(**unpenalised).fit(X, X[:, 0] > 0)
    with pytest.raises(InputError, match=phrases[2]):
        LogisticRegression(**penalised).fit(X, y).summary(X, y)


@pytest.mark.filterwarnings("default")
def test_command_line_names_C_for_the_default_penalty(tmp_path, capsys):
    X, y = make_data()
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(tmp_path / "data.csv", index=False)
    main(["fit", str(tmp_path / "data.csv"), "--target", "y", "--max-iter", "0"])
    assert "lower --C" in capsys.readouterr().err


@parametrize_estimators
@pytest.mark.parametrize("empty_count", [0, 5000])
def test_sparsify_and_densify_keep_the_model(estimator, empty_count, tmp_path):
    X, y = make_data(columns=10, classes=3)
    X = scipy.sparse.hstack([scipy.sparse.csr_array((300, empty_count)), X], format="csr")
    model = estimator(alpha=20, l1_ratio=1, random_state=0)
    with pytest.raises(NotFittedError):
        model.sparsify()
    expected = clone(model).fit(X, y)
    model.fit(X, y).sparsify().save(tmp_path / "model")
    assert isinstance(model.coef_, scipy.sparse.csr_matrix)
    assert model.coef_.nnz == np.count_nonzero(expected.coef_) < 30
    for restored in (model, pickle.loads(pickle.dumps(model)), fastlr.load(tmp_path / "model")):
        assert_array_equal(restored.predict_proba(X), expected.predict_proba(X))
    with config_context(sparse_interface="sparray"):
        assert isinstance(model.sparsify().coef_, scipy.sparse.csr_array)
    assert_array_equal(model.densify().coef_, expected.coef_)


META_ESTIMATORS = {
    "one-vs-rest": OneVsRestClassifier,
    "one-vs-one": OneVsOneClassifier,
    "output codes": lambda model: OutputCodeClassifier(model, random_state=0),
    "bagging": lambda model: BaggingClassifier(model, 3, max_features=3, random_state=0),
    "boosting": lambda model: AdaBoostClassifier(model, n_estimators=3, random_state=0),
    "voting": lambda model: VotingClassifier([("only", model)], voting="soft"),
    "stacking": lambda model: StackingClassifier([("only", model)], model, cv=2),
    "calibration": lambda model: CalibratedClassifierCV(model, cv=2),
    "threshold": lambda model: TunedThresholdClassifierCV(model, cv=2),
    "search": lambda model: GridSearchCV(model, {"alpha": [0, 10, 1000]}, cv=2),
    "elimination": lambda model: RFECV(model, cv=2),
    "selection": lambda model: make_pipeline(SelectFromModel(model), model),
    "sequential": lambda model: make_pipeline(SequentialFeatureSelector(model, cv=2), model),
}


@pytest.mark.parametrize("name", META_ESTIMATORS)
def test_meta_estimators_match_scikit_learn(name):
    X, y = make_data(classes=2 if name == "threshold" else 3, strength=2)
    actual, expected = (
        META_ESTIMATORS[name](model).fit(X, y).predict(X)
        for model in (LogisticRegression(), make_reference())
    )
    assert_array_equal(actual, expected)


def test_bagging_with_rare_positives():
    X, _ = make_data(2000)
    y = X[:, 0] > np.sort(X[:, 0])[-6]
    model = BaggingClassifier(LogisticRegression(), 10, max_samples=0.1, random_state=0).fit(X, y)
    has_positives = [y[rows].any() for rows in model.estimators_samples_]
    assert not all(has_positives)
    assert [each.predict_proba(X)[:, 1].any() for each in model.estimators_] == has_positives


def test_one_weighted_class_refits_and_has_no_inference():
    X, y = make_data()
    model = LogisticRegression(alpha=0, warm_start=True).fit(X, y, y).fit(X, y, y)
    assert (model.n_iter_.tolist(), model.solver_) == ([0], "constant")
    with pytest.raises(InputError, match="one class"):
        model.summary(X, y, y)
    with pytest.raises(InputError, match="one class"):
        LogisticRegression(alpha=0, firth=True).fit(X, y, y)
    assert_same_model(model.fit(X, y), clone(model).fit(X, y))


def test_routing_requests_sample_weights_by_default(random):
    X, y = make_data()
    params = {"sample_weight": random.random(300)}
    with config_context(enable_metadata_routing=True):
        actual, expected = (
            cross_validate(make_pipeline(StandardScaler(), model), X, y, params=params)
            for model in (LogisticRegression(), make_reference())
        )
    assert_allclose(actual["test_score"], expected["test_score"])


def make_selection_frame():
    """Only the columns "signal" and "last" affect the label."""
    random = np.random.default_rng(0)
    codes = random.integers(4, size=(2, 1000))
    numbers = random.normal(size=(2, 1000))
    scores = np.outer(2 * (codes[1] - 1.5) + 3 * numbers[1], [0, 1])
    text = np.array(list("abcd"))[codes]
    frame = pd.DataFrame({"noise": text[0], "x": numbers[0], "signal": text[1], "last": numbers[1]})
    return frame, draw_labels(scores, random)


@pytest.mark.parametrize(
    "make_selector",
    [
        SelectFromModel,
        lambda model: RFE(model, n_features_to_select=2),
        lambda model: RFECV(model, min_features_to_select=2, step=2, cv=2, scoring="neg_log_loss"),
    ],
    ids=["SelectFromModel", "RFE", "RFECV"],
)
@pytest.mark.parametrize("missing", ["error", "indicator"])
def test_selectors_choose_features_of_a_frame(make_selector, missing):
    X, y = make_selection_frame()
    if missing == "indicator":
        X.loc[::10, "last"] = np.nan
    selector = make_selector(LogisticRegression(missing=missing)).set_output(transform="pandas")
    pd.testing.assert_frame_equal(selector.fit(X, y).transform(X), X[["signal", "last"]])


def test_pipeline_with_a_selector_needs_frames_between_its_steps():
    X, y = make_selection_frame()
    pipeline = make_pipeline(SelectFromModel(LogisticRegression()), LogisticRegression())
    with pytest.raises(InputError, match="set_output"):
        pipeline.fit(X, y)
    pipeline.set_output(transform="pandas").fit(X, y)
    assert_same_model(pipeline[-1], LogisticRegression().fit(X[["signal", "last"]], y))


def test_feature_importances_are_the_largest_norm_of_each_feature():
    X, y = make_selection_frame()
    model = LogisticRegression().fit(X, y)
    coef = np.abs(model.coef_[0])
    assert_array_equal(
        model.feature_importances_, [coef[:4].max(), coef[4], coef[5:9].max(), coef[9]]
    )
    for selector in SelectFromModel(model, prefit=True), SelectFromModel(FrozenEstimator(model)):
        assert selector.fit(X, y).get_support().tolist() == [False, False, True, True]
    assert not hasattr(LogisticRegression(), "feature_importances_")
