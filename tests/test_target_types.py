"""Counts and probabilities equal their expanded rows, and multilabel fits equal binary ones."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logit
from sklearn.metrics import accuracy_score

from fastlr import LogisticRegression, SGDLogisticRegression, load, logistic_path
from fastlr.backends import open_backend
from fastlr.backends.batches import compute_row_weights
from fastlr.estimators.diagnostics import SeparationWarning
from tests import reference
from tests.support import LAYOUTS, assert_same_model, measure_peak_bytes
from tests.target_data import expand_rows, make_targets

SOFT_TYPES = ["counts", "probabilities"]
OPTIONS = [
    {},
    {"C": np.inf},
    {"C": 0.1, "l1_ratio": 1.0},
    {"C": 0.1, "l1_ratio": 0.5, "penalty_factor": [0, 1, 2, 1]},
    {"bounds": (-0.1, 0.2), "fit_intercept": False},
    {"class_weight": "balanced"},
    {"class_weight": {0: 3.0, 1: 0.5}},
]


def make_text(row_count=400, column_count=3000):
    """Return sparse rows of varying length, which select dual coordinate ascent."""
    random = np.random.default_rng(0)
    is_set = random.random((row_count, column_count)) < random.uniform(0, 0.03, (row_count, 1))
    return scipy.sparse.csr_array(is_set * random.random(is_set.shape) / 3)


def assert_same_labels(model, options, X, y, sample_weight=None, offset=None, tolerance=1e-7):
    """Assert that each label of `model` has the binary model of its column of `y`."""
    probabilities = model.predict_proba(X, offset)
    for label in range(y.shape[1]):
        column = None if offset is None else offset[:, label]
        binary = type(model)(**options).fit(X, y[:, label], sample_weight, column)
        expected = binary.predict_proba(X, column)[:, 1]
        assert_allclose(probabilities[:, label], expected, atol=tolerance)
        assert_allclose(model.coef_[label], binary.coef_[0], atol=10 * tolerance)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("target_type", SOFT_TYPES)
def test_soft_targets_equal_expanded_rows(target_type, classes, options, random):
    X, y = make_targets(target_type, classes=classes)
    weights = random.integers(3, size=len(X)) / 2
    offset = random.normal(size=(len(X), 1 if classes == 2 else classes))
    model = LogisticRegression(target_type=target_type, **options).fit(X, y, weights, offset)
    expanded = expand_rows(X, y, weights, offset)
    expected = LogisticRegression(**options).fit(*expanded)
    assert_same_model(model, expected)
    assert_allclose(model.history_["loss"][-1], expected.history_["loss"][-1])
    assert_allclose(model.score(X, y, weights, offset), expected.score(*expanded))
    assert_array_equal(model.predict(X, offset), expected.predict(X, offset))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("multi_class", ["multinomial", "ovr", "ovo"])
@pytest.mark.parametrize("class_weight", [None, {1: 0.0, 2: 2.0}])
def test_every_strategy_takes_counts(multi_class, layout, class_weight):
    X, y = make_targets("counts", classes=4, density=0.7)
    options = {"multi_class": multi_class, "class_weight": class_weight}
    model = LogisticRegression(target_type="counts", **options).fit(LAYOUTS[layout](X), y)
    assert_same_model(model, LogisticRegression(**options).fit(*expand_rows(X, y)), 1e-6)


def test_a_vector_of_probabilities_is_that_of_class_1():
    X, y = make_targets("probabilities")
    model = LogisticRegression(target_type="probabilities").fit(X, y[:, 1])
    assert_array_equal(model.classes_, [0, 1])
    assert_same_model(model, LogisticRegression().fit(*expand_rows(X, y)))


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("strength", [1.0, 15.0])
def test_exact_probabilities_recover_their_model(classes, strength, random):
    """All residuals vanish there, so they cannot be the scale of the rounding errors."""
    X = random.normal(size=(300, 5))
    X = np.column_stack([X, X[:, 0]])  # a dependent column needs the compensated gradient
    logits = strength * X @ random.normal(size=(6, classes)) / 3
    y = scipy.special.softmax(logits, axis=1)
    model = LogisticRegression(C=np.inf, target_type="probabilities").fit(X, y)
    assert model.converged_
    assert_allclose(model.predict_proba(X), y, atol=1e-7)


@pytest.mark.parametrize("max_iter", [1, 2, 3, 5])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_gap_bounds_the_true_gap(classes, max_iter):
    X, y = make_targets("probabilities", classes=classes)
    X[0, 0] = 300
    model = LogisticRegression(target_type="probabilities", C=100, max_iter=max_iter).fit(X, y)
    assert reference.compute_relative_gap(model, *expand_rows(X, y)[:3]) <= model.gap_ + 1e-14


@pytest.mark.parametrize("classes", [2, 3])
def test_a_sample_of_counts_starts_the_fit(classes):
    X, y = make_targets("counts", rows=60_000, columns=2, classes=classes)
    y[20:, 1] = 0  # a rare class
    X[::1000, 0] *= 100  # outliers
    model = LogisticRegression(target_type="counts", class_weight={0: 2.0}).fit(X, y)
    X, labels, weights, _ = expand_rows(X, y)
    weights *= 1 + (labels == 0)
    assert reference.compute_relative_gap(model, X, labels, weights) <= model.gap_ + 1e-13 < 1e-6


@pytest.mark.parametrize("multi_class", ["multinomial", "ovr", "ovo"])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("target_type", SOFT_TYPES)
def test_dual_ascent_takes_soft_targets(target_type, classes, multi_class):
    X = make_text(row_count=1500)
    y = make_targets(target_type, rows=1500, classes=classes)[1]
    options = {"multi_class": multi_class, "class_weight": {0: 2.0}, "tol": 1e-8}
    model = LogisticRegression(target_type=target_type, **options).fit(X, y)
    assert (model.solver_, model.converged_) == ("dual-ascent", True)
    assert_same_model(model, LogisticRegression(**options).fit(*expand_rows(X, y)), 1e-3)


def test_firth_takes_counts():
    X, y = make_targets("counts", rows=30)
    options = {"C": np.inf, "firth": True}
    model = LogisticRegression(target_type="counts", **options).fit(X, y)
    assert_same_model(model, LogisticRegression(**options).fit(*expand_rows(X, y)), 1e-6)


@pytest.mark.parametrize("target_type", SOFT_TYPES)
@pytest.mark.parametrize("columns", [4, 400])
def test_paths_equal_those_on_expanded_rows(target_type, columns):
    X, y = make_targets(target_type, rows=40, columns=columns)
    Cs = np.geomspace(0.05, 2, 12)
    path = logistic_path(X, y, Cs=Cs, target_type=target_type, tol=1e-10)
    X, labels, weights, _ = expand_rows(X, y)
    expected = logistic_path(X, labels, Cs=Cs, sample_weight=weights, tol=1e-10)
    assert_allclose(path.coefs, expected.coefs, atol=1e-4)


@pytest.mark.parametrize("missing", ["drop", "indicator"])
@pytest.mark.parametrize("target_type", SOFT_TYPES)
def test_missing_values_follow_the_expanded_rows(target_type, missing):
    X, y = make_targets(target_type, classes=3)
    X[::7, 1] = np.nan
    incomplete = y.astype(float)
    if missing == "drop":
        incomplete[3, 1] = np.nan
        y[3] = 0
    model = LogisticRegression(target_type=target_type, missing=missing).fit(X, incomplete)
    expected = LogisticRegression(missing=missing).fit(*expand_rows(X, y))
    assert_same_model(model, expected)
    assert model.n_dropped_ == (30 if missing == "drop" else 0)
    assert_allclose(model.score(X, incomplete), expected.score(*expand_rows(X, y)))


@pytest.mark.parametrize("scale", [1, 10**6])
@pytest.mark.parametrize("is_univariate", [True, False])
def test_separated_counts_are_detected(is_univariate, scale):
    X, y = make_targets("counts", columns=3)
    y *= scale
    X[:, 2] = 0 if is_univariate else X[:, 1]
    X[:5, 2] += 1
    y[:5] = 0, 1
    with pytest.warns(SeparationWarning):
        LogisticRegression(C=np.inf, target_type="counts").fit(X, y)


def test_rows_with_both_outcomes_are_not_separated():
    y = np.array([[10**9, 1], [1, 10**9]])
    model = LogisticRegression(C=np.inf, target_type="counts").fit([[0.0], [1.0]], y)
    assert model.converged_
    assert_allclose(model.decision_function([[0.0], [1.0]]), logit(y[:, 1] / y.sum(axis=1)), 1e-6)


@pytest.mark.parametrize("multi_class", ["multinomial", "ovr", "ovo"])
@pytest.mark.parametrize("classes", [2, 3])
def test_gradient_descent_takes_the_steps_of_expanded_rows(classes, multi_class):
    X, y = make_targets("counts", classes=classes)
    options = {"batch_size": None, "learning_rate": 0.5, "max_iter": 8, "tol": None}
    options |= {"multi_class": multi_class, "class_weight": {0: 2.0}}
    if multi_class == "ovo":  # a pair's full batch is then not all of its expanded rows
        options["shuffle"] = False
    model = SGDLogisticRegression(target_type="counts", **options).fit(X, y)
    expected = SGDLogisticRegression(**options).fit(*expand_rows(X, y))
    assert_same_model(model, expected)
    for name, values in expected.history_.items():
        assert_allclose(model.history_[name][1:], values[1:])


@pytest.mark.parametrize("class_weight", [None, {1: 3.0}])
@pytest.mark.parametrize("target_type", [*SOFT_TYPES, "multilabel"])
def test_minibatches_approach_the_optimum(target_type, class_weight):
    X, y = make_targets(target_type, rows=1000, classes=3)
    options = {"target_type": target_type, "class_weight": class_weight, "random_state": 0}
    model = SGDLogisticRegression(tol=1e-4, **options).fit(X, y)
    assert_same_model(model, LogisticRegression(**options).fit(X, y), 0.03)
    assert 0.4 < model.history_["accuracy"][-1] < 0.9


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("labels", [1, 2, 11])
def test_multilabel_equals_binary_fits(labels, options, random):
    X, y = make_targets("multilabel", classes=labels)
    weights = random.integers(3, size=len(X)) / 2
    offset = random.normal(size=y.shape)
    model = LogisticRegression(target_type="multilabel", **options).fit(X, y, weights, offset)
    assert_same_labels(model, options, X, y, weights, offset)


@pytest.mark.parametrize("labels", [1, 2, 3])
@pytest.mark.parametrize("row_count", [1, 200])
def test_multilabel_predictions_have_a_column_per_label(labels, row_count):
    X, y = make_targets("multilabel", classes=labels)
    model = LogisticRegression(target_type="multilabel").fit(X, y)
    margins = X[:row_count] @ model.coef_.T + model.intercept_
    assert_allclose(model.decision_function(X[:row_count]), margins, strict=True)
    assert_allclose(logit(model.predict_proba(X[:row_count])), margins, strict=True)
    assert_allclose(model.predict_log_proba(X[:row_count]), -np.logaddexp(0, -margins))
    assert_array_equal(model.predict(X[:row_count]), (margins > 0).astype(int), strict=True)
    assert model.score(X, y) == accuracy_score(y, model.predict(X))


def test_multilabel_text_uses_dual_ascent():
    X = make_text(row_count=1500)
    y = make_targets("multilabel", rows=1500, classes=3)[1]
    model = LogisticRegression(target_type="multilabel").fit(X, scipy.sparse.csc_matrix(y))
    assert model.solver_ == "dual-ascent"
    assert_same_labels(model, {}, X, y, tolerance=1e-3)


def test_a_sample_keeps_the_rare_values_of_labels(random):
    X, y = make_targets("multilabel", rows=20_000, columns=1, classes=10)
    y[:, 8:] = 0, 1
    y[:7, 8] = 1
    y[-5:, 9] = 0
    backend = open_backend(X, y, None, target_type="multilabel")
    sample = backend.sample_rows(4000, 20, random).sample_rows(800, 20, random)
    weights = np.zeros(len(X))
    weights[sample.order] = compute_row_weights(sample)[sample.order]
    assert_allclose([*weights[:7], *weights[-5:]], 1)
    assert_allclose(weights.sum(), len(X), rtol=0.02)


def test_a_fit_on_a_rare_label_starts_from_a_sample():
    X, y = make_targets("multilabel", rows=60_000, columns=2, classes=3)
    y[6:, 1] = 0
    y[:2, 1] = 1
    model = LogisticRegression(target_type="multilabel", tol=1e-12).fit(X, y)
    assert_same_labels(model, {"tol": 1e-12}, X, y, tolerance=1e-5)


@pytest.mark.parametrize("estimator", [LogisticRegression, SGDLogisticRegression])
@pytest.mark.parametrize("varying_count", [0, 2])
def test_a_constant_label_is_predicted_with_certainty(estimator, varying_count):
    X, y = make_targets("multilabel", classes=2 + varying_count)
    y[:, :2] = 0, 1
    model = estimator(target_type="multilabel", random_state=0).fit(X, y)
    assert model.converged_
    assert not model.coef_[:2].any()
    assert_array_equal(model.predict_proba(X)[:, :2], y[:, :2])
    if varying_count:
        expected = estimator(target_type="multilabel", random_state=0).fit(X, y[:, 2:])
        assert_allclose(model.coef_[2:], expected.coef_)


@pytest.mark.parametrize("is_univariate", [True, False])
def test_a_separated_label_is_detected(is_univariate):
    X, y = make_targets("multilabel", classes=3)
    y[:, 1] = X[:, 0] > (0 if is_univariate else X[:, 1])
    with pytest.warns(SeparationWarning, match="'x0'") as caught:
        LogisticRegression(C=np.inf, target_type="multilabel").fit(X, y)
    assert ("combination" in str(caught[0].message)) != is_univariate


def test_sparse_labels_stay_compact(random):
    X = random.normal(size=(10_000, 1))
    y = scipy.sparse.random_array((len(X), 200), density=0.01, rng=random, format="csr") > 0
    peak_bytes = measure_peak_bytes(lambda: open_backend(X, y, None, target_type="multilabel"))
    assert peak_bytes < np.prod(y.shape)


@pytest.mark.parametrize("target_type", [*SOFT_TYPES, "multilabel"])
def test_column_names_are_the_classes_and_survive_a_file(target_type, tmp_path):
    X, y = make_targets(target_type)
    frame = pd.DataFrame(y, columns=["no", "maybe"])
    model = LogisticRegression(target_type=target_type).fit(X, frame)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model").set_params(target_type="classes")
    assert loaded.classes_.tolist() == ["no", "maybe"]
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert loaded.score(X, frame[["maybe", "no"]]) == model.score(X, y)
    with pytest.raises(ValueError, match="has the columns 'no', 'yes'"):
        model.score(X, frame.rename(columns={"maybe": "yes"}))


def test_the_columns_of_a_crosstab_are_the_classes():
    X, y = make_targets("counts", classes=3)
    frame = pd.DataFrame(y, columns=[1, 2, 3])
    model = LogisticRegression(C=np.inf, target_type="counts").fit(X, frame)
    expected = LogisticRegression(C=np.inf, target_type="counts").fit(X, y)
    assert_array_equal(model.predict(X), expected.predict(X) + 1)
    for table in (model.summary(X, frame[[3, 1, 2]]), model.summary(X, y)):
        assert_allclose(table.std_err, expected.summary(X, y).std_err)
