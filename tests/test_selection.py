"""How a cross-validation scores its candidates, receives metadata and chooses a penalty."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, linear_model, metrics
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.tests.metadata_routing_common import assert_request_is_empty

import fastlr
from fastlr import LogisticRegression, LogisticRegressionCV, logistic_path
from fastlr.estimators.scorers import Scorer
from fastlr.interfaces import Prediction
from tests.support import assert_same_model, make_data

pytestmark = pytest.mark.filterwarnings("ignore:The best C")


@pytest.fixture
def _enable_routing():
    with config_context(enable_metadata_routing=True):
        yield


def fit_with_scores(scores, **options):
    """Fit with a scorer that returns `scores`, of shape (fold, C), for the Cs 1, 2, ..."""
    values = iter(np.ravel(scores))
    Cs = np.arange(1.0, len(scores[0]) + 1)
    model = LogisticRegressionCV(Cs=Cs, cv=len(scores), scoring=lambda *_: next(values), **options)
    return model.fit(*make_data())


@pytest.mark.parametrize(
    ("scores", "expected_C"),
    [
        ([[-9, 0, -1], [np.nan, -1, 0], [np.nan, -1, 0]], 3),
        ([[9, 0, 1], [np.nan, 0, 0]], 3),  # a mean over fewer folds is not comparable
        ([[np.nan, np.nan, np.nan], [0, 1, 0]], 2),
        ([[np.nan, 2, 1], [1, np.nan, np.nan]], 2),
    ],
)
def test_nan_score_affects_only_its_candidate(scores, expected_C):
    assert expected_C == fit_with_scores(scores).C_


def test_nan_scores_are_skipped_without_refit():
    assert fit_with_scores([[np.nan, 0, 1], [1, np.nan, 0], [np.nan] * 3], refit=False).C_ == 2
    with pytest.raises(ValueError, match="NaN in every fold"):
        fit_with_scores([[np.nan]] * 2)


@pytest.mark.parametrize("refit", [True, False])
def test_ties_go_to_the_lower_log_loss(refit):
    X, y = make_data(400, 1)
    model = LogisticRegressionCV(scoring="roc_auc", refit=refit).fit(X, y)
    assert np.ptp(model.scores_, axis=2).max() == 0
    assert_same_model(model, LogisticRegressionCV(refit=refit).fit(X, y))


@pytest.mark.parametrize("refit", [True, False])
def test_one_standard_error_rule(refit):
    X, y = make_data(300, 12)
    Cs = np.geomspace(10, 1e-3, 20)
    model = LogisticRegressionCV(Cs=Cs, l1_ratios=[1.0, 0.5], selection="1se", refit=refit)
    means = model.fit(X, y).scores_.mean(axis=0)
    ratio_index, C_index = np.unravel_index(means.argmax(), means.shape)
    error = model.scores_[:, ratio_index, C_index].std(ddof=1) / np.sqrt(5)
    expected_index = np.flatnonzero(means[ratio_index] >= means.max() - error)[-1]
    assert expected_index > C_index
    assert_allclose([model.C_, model.l1_ratio_], [Cs[expected_index], model.l1_ratios[ratio_index]])
    expected = LogisticRegression(C=model.C_, l1_ratio=model.l1_ratio_).fit(X, y).coef_
    if not refit:
        expected = model.coefs_paths_[:, ratio_index, expected_index, :, :-1].mean(axis=0)
    assert_allclose(model.coef_, expected, atol=1e-7)


def test_one_standard_error_rule_needs_two_splits():
    model = LogisticRegressionCV(cv=[(np.arange(200), np.arange(200, 300))], selection="1se")
    with pytest.raises(ValueError, match="at least 2 splits"):
        model.fit(*make_data())


@pytest.mark.parametrize("labels", [[1, 2], [-1, 0], ["no", "yes"]], ids=str)
@pytest.mark.parametrize("scoring", ["average_precision", "f1", "recall", "neg_brier_score"])
def test_second_class_is_positive(labels, scoring):
    X, y = make_data()
    expected = LogisticRegressionCV(Cs=[1.0], scoring=scoring).fit(X, y)
    with config_context(enable_metadata_routing=True):
        scorer = metrics.get_scorer(scoring).set_score_request(sample_weight=True)
    for each in (scoring, scorer):
        model = LogisticRegressionCV(Cs=[1.0], scoring=each).fit(X, np.array(labels)[y])
        assert_allclose(model.scores_, expected.scores_)
        assert_allclose(model.score(X, np.array(labels)[y]), expected.score(X, y))


def test_bound_positive_label_is_kept():
    X, y = make_data()
    scorer = metrics.make_scorer(metrics.recall_score, pos_label=1)
    model = LogisticRegressionCV(Cs=[1.0], scoring=scorer).fit(X, y + 1)
    assert model.score(X, y + 1) == (model.predict(X)[y == 0] == 1).mean()


def test_scikit_learn_has_the_scorer_attributes_that_are_read():
    scorer = Scorer(metrics.make_scorer(metrics.f1_score, average="macro"))
    assert scorer.prediction_kinds == [Prediction.LABELS]
    assert scorer._bound_arguments == {"average": "macro"}
    assert "pos_label" in scorer._parameters


@pytest.mark.parametrize("scoring", ["neg_log_loss", "accuracy"])
@pytest.mark.parametrize("class_weight", [{0: 1, 1: 6, 2: 2}, "balanced"], ids=str)
def test_class_weights_count_as_in_scikit_learn(scoring, class_weight, random):
    X, y = make_data(300, 4, 3)
    weights = random.random(300)
    options = {"alphas": [30.0, 1.0], "class_weight": class_weight, "cv": 3, "scoring": scoring}
    expected = linear_model.LogisticRegressionCV(solver="newton-cholesky", tol=1e-12, **options)
    model = LogisticRegressionCV(**options).fit(X, y, weights)
    assert_allclose(model.scores_, expected.fit(X, y, weights).scores_, atol=1e-7)
    assert model.alpha_ == expected.alpha_
    assert_allclose(model.score(X, y), expected.score(X, y), atol=1e-7)


def test_function_without_weights_ignores_class_weights_and_refuses_sample_weights():
    X, y = make_data()
    model = LogisticRegressionCV(Cs=1, class_weight="balanced", scoring=lambda model, X, y: len(y))
    assert_array_equal(model.fit(X, y).scores_, 60)
    with pytest.raises(ValueError, match="no parameter sample_weight"):
        model.fit(X, y, np.ones(300))


def test_alphas_are_the_reciprocals_of_Cs(tmp_path):
    X, y = make_data()
    alphas = [49.0, 0.0, 3.0]
    model = LogisticRegressionCV(alphas=alphas).fit(X, y)
    expected = LogisticRegressionCV(Cs=[1 / 49, np.inf, 1 / 3]).fit(X, y)
    assert_array_equal(model.scores_, expected.scores_)
    assert_array_equal(model.alphas_, alphas)
    assert_allclose(expected.alphas_, alphas)
    assert model.alpha_ == alphas[model.scores_.mean(axis=0).argmax()]
    model.save(tmp_path / "model")
    assert fastlr.load(tmp_path / "model").alpha_ == model.alpha_
    assert len(LogisticRegressionCV(alphas=3).fit(X, y).Cs_) == 3
    path = logistic_path(X, y, alphas=alphas)
    assert_allclose(path.alphas, [49, 3, 0])
    assert_array_equal(path.coefs, logistic_path(X, y, Cs=expected.Cs).coefs)


@pytest.mark.parametrize(
    "options", [{"alphas": 3, "Cs": 4}, {"alphas": [1], "Cs": [10]}, {"alphas": [-1]}], ids=str
)
def test_invalid_alphas_raise(options):
    with pytest.raises(ValueError, match="alphas"):
        LogisticRegressionCV(**options).fit(*make_data())
    with pytest.raises(ValueError, match="alphas"):
        logistic_path(*make_data(), **options)


@pytest.mark.usefixtures("_enable_routing")
@pytest.mark.parametrize("weight_request", [True, False, "score_weight"])
def test_routing_matches_scikit_learn(weight_request, random):
    X, y = make_data()
    scorer = metrics.get_scorer("neg_brier_score").set_score_request(sample_weight=weight_request)
    splitter = GroupKFold(3).set_split_request(groups="town")
    metadata = {"sample_weight": random.random(300), "town": random.integers(9, size=300)}
    if weight_request == "score_weight":
        metadata["score_weight"] = random.random(300)
    options = {"alphas": [9.0, 1.0], "cv": splitter, "scoring": scorer, "class_weight": {0: 3}}
    expected = linear_model.LogisticRegressionCV(solver="newton-cholesky", tol=1e-12, **options)
    model = LogisticRegressionCV(**options).fit(X, y, **metadata)
    assert_allclose(model.scores_, expected.fit(X, y, **metadata).scores_, atol=1e-8)
    metadata = {name: metadata[name] for name in ("score_weight",) if name in metadata}
    assert_allclose(model.score(X, y, **metadata), expected.score(X, y, **metadata))


@pytest.mark.usefixtures("_enable_routing")
def test_groups_pass_through_meta_estimators():
    X, y = make_data()
    groups = np.arange(300) // 10
    model = LogisticRegressionCV(Cs=2, cv=GroupKFold(3))
    expected = model.fit(X, y, groups=groups).scores_
    assert_array_equal(make_pipeline(model).fit(X, y, groups=groups)[0].scores_, expected)
    model.set_params(cv=3)  # a count uses groups only on request
    outer = {"cv": GroupKFold(2), "params": {"groups": groups}, "return_estimator": True}
    train, _ = next(outer["cv"].split(X, y, groups))
    for inner_groups in (None, groups[train]):
        inner = cross_validate(model, X, y, **outer)["estimator"][0]
        assert_array_equal(
            inner.scores_, model.fit(X[train], y[train], groups=inner_groups).scores_
        )
        model.set_fit_request(groups=True)


def test_metadata_without_a_consumer_raises():
    X, y = make_data()
    with pytest.raises(ValueError, match="enable_metadata_routing=True"):
        LogisticRegressionCV(cv=StratifiedKFold()).fit(X, y, town=y)
    with config_context(enable_metadata_routing=True), pytest.raises(TypeError, match="groups"):
        LogisticRegressionCV(cv=KFold()).fit(X, y, groups=y)
    with config_context(enable_metadata_routing=True):
        scorer = metrics.get_scorer("accuracy").set_score_request(sample_weight=False)
        model = LogisticRegressionCV(Cs=1, scoring=scorer).fit(X, y, y + 1)
        with pytest.raises(TypeError, match="sample_weight"):
            model.score(X, y, y + 1)


def test_default_routing_request_is_empty():
    with config_context(enable_metadata_routing=True, enable_metadata_auto_requests=False):
        assert_request_is_empty(LogisticRegressionCV().get_metadata_routing())


@pytest.mark.parametrize(
    ("alphas", "shape", "message"),
    [
        ([1e4, 1e5], (300, 10), r"alpha, 1e\+04, is the smallest"),
        ([0.1, 1e-4], (60, 25), "alpha, 0.1, is the largest"),
    ],
)
def test_grid_boundary_warning_names_alphas(alphas, shape, message):
    with pytest.warns(UserWarning, match=f"{message} .* Pass `alphas`"):
        LogisticRegressionCV(alphas=alphas).fit(*make_data(*shape))


def test_average_of_folds_has_no_summary():
    X, y = make_data()
    with pytest.raises(ValueError, match="refit=False averages"):
        LogisticRegressionCV(alphas=[0], refit=False).fit(X, y).summary(X, y)
