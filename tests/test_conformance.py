"""Every input type gives the same results as the same rows in memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastlr import LogisticRegression, LogisticRegressionCV, SGDLogisticRegression, logistic_path
from fastlr.data import is_on_device, to_host
from tests.sources import EXACT_KINDS, KINDS, NAMED_COLUMN_KINDS, limit_memory, make_table
from tests.support import assert_same_model


@pytest.fixture(autouse=True, scope="module")
def _out_of_core():
    with limit_memory():
        yield


@pytest.fixture(
    scope="module",
    params=[(kind, 4) for kind in EXACT_KINDS]
    + [(kind, 2) for kind in ("parquet", "libsvm", "dask array", "device")],
    ids=lambda case: f"{case[0]}, {case[1]} classes",
)
def data_pair(request, tmp_path_factory):
    """Return the data in memory and converted, using every feature the input type supports."""
    kind, class_count = request.param
    data = make_table(
        classes=class_count, categories=kind in NAMED_COLUMN_KINDS, extras=kind != "libsvm"
    )
    converted = EXACT_KINDS[kind](data, tmp_path_factory.mktemp("source"))
    return data if kind in NAMED_COLUMN_KINDS else data._replace(X=data.X.to_numpy()), converted


@pytest.fixture
def _host_input(data_pair):
    if is_on_device(data_pair[1].X):
        pytest.skip("gradient descent does not support devices")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"multi_class": "ovr", "class_weight": "balanced"},
        {"multi_class": "ovo", "fit_intercept": False},
        {"l1_ratio": 0.8, "C": 0.05},
    ],
    ids=str,
)
def test_exact_fit_matches_in_memory(data_pair, settings):
    expected, model = (LogisticRegression(tol=1e-12, **settings).fit(*data) for data in data_pair)
    assert model.converged_
    assert_array_equal(model.classes_, expected.classes_)
    assert_array_equal(model.coef_names_, expected.coef_names_)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-3, atol=1e-3)
    assert_allclose(model.history_["loss"][-1], expected.history_["loss"][-1], rtol=1e-9)


def score_accuracy(model, X, y, sample_weight=None):
    return model.score(X, y, sample_weight)


def test_path_matches_in_memory(data_pair):
    # Under pure L1, the optimum of a category with an even number of levels need not be unique.
    expected, path = (
        logistic_path(X, y, sample_weight=weights, offset=offset, Cs=4, l1_ratio=0.8, tol=1e-12)
        for X, y, weights, offset in data_pair
    )
    assert_allclose(path.Cs, expected.Cs, rtol=1e-4)
    assert_allclose(path.coefs, expected.coefs, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:The best C")
@pytest.mark.parametrize(
    ("scoring", "groups", "budget"),
    [
        ("neg_log_loss", None, 20_000),
        ("neg_brier_score", np.arange(3000) % 40, 20_000),
        (score_accuracy, None, 1 << 30),
    ],
    ids=["plain", "scorer and groups", "small files"],
)
def test_cross_validation_matches_in_memory(data_pair, scoring, groups, budget):
    options = {"Cs": [0.01, 1.0], "l1_ratios": (0.8,), "cv": 3, "scoring": scoring}
    with limit_memory(budget):
        expected, model = (
            LogisticRegressionCV(tol=1e-12, **options).fit(*data, groups) for data in data_pair
        )
    assert_allclose(model.scores_, expected.scores_, rtol=1e-4)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-3, atol=1e-3)
    assert model.score(*data_pair[1]) == pytest.approx(expected.score(*data_pair[0]), rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": None, "l1_ratio": 0.5, "C": 0.01, "multi_class": "ovo"},
        {"batch_size": 7, "shuffle": False},
    ],
    ids=str,
)
@pytest.mark.usefixtures("_host_input")
def test_fixed_learning_rate_matches_in_memory(data_pair, settings):
    settings = settings | {"learning_rate": 1e-4, "max_iter": 3, "tol": None}
    expected, model = (SGDLogisticRegression(**settings).fit(*data) for data in data_pair)
    assert_same_model(model, expected, tolerance=1e-10)
    assert_allclose(model.history_["loss"], expected.history_["loss"], rtol=1e-6)
    assert_allclose(model.history_["accuracy"], expected.history_["accuracy"], atol=0.01)


def compute_objective(model, X, y, weights, offset):
    losses = -model.predict_log_proba(X, offset=offset)[np.arange(len(y)), y]
    return losses @ (np.ones(len(y)) if weights is None else weights) + (model.coef_**2).sum() / 2


@pytest.mark.parametrize("kind", ["parquet", "dask frame"])
def test_groups_column_is_excluded_from_features(kind, tmp_path):
    data = make_table(classes=2, categories=True)
    model = LogisticRegressionCV(Cs=[1.0], cv=2).fit(*KINDS[kind](data, tmp_path), "kind")
    assert list(model.feature_names_in_) == list("abcd")


@pytest.mark.parametrize("kind", ["parquet", "dask frame"])
def test_firth_with_a_zero_weight_partition(kind, tmp_path):
    data = make_table(classes=2, extras=True)
    model, expected = (
        LogisticRegression(C=np.inf, firth=True).fit(*arguments)
        for arguments in (KINDS[kind](data, tmp_path), data)
    )
    assert_same_model(model, expected, tolerance=1e-6)


@pytest.mark.usefixtures("_host_input")
def test_auto_learning_rate_is_within_one_percent_of_optimum(data_pair):
    data, converted = data_pair
    exact_model = LogisticRegression().fit(*data)
    model = SGDLogisticRegression(random_state=0).fit(*converted)
    assert compute_objective(model, *data) < 1.01 * compute_objective(exact_model, *data)


def test_predictions_and_score_match_in_memory(data_pair):
    data, converted = data_pair
    model = LogisticRegression().fit(*data)
    for method in (model.predict, model.predict_proba, model.decision_function):
        actual = np.asarray(to_host(method(converted.X, offset=converted.offset)))
        assert_allclose(actual, method(data.X, offset=data.offset), rtol=1e-9, atol=1e-12)
    assert model.score(*converted) == pytest.approx(model.score(*data))


@pytest.mark.parametrize("kind", EXACT_KINDS)
def test_summary_matches_in_memory(kind, tmp_path):
    data = make_table(classes=2, categories=kind in NAMED_COLUMN_KINDS, extras=kind != "libsvm")
    converted = EXACT_KINDS[kind](data, tmp_path)
    groups = np.arange(len(data.y)) % 40
    expected, summary = (
        LogisticRegression(C=np.inf)
        .fit(*arguments)
        .summary(*arguments, cov="cluster", groups=groups, weight_type="frequency")
        for arguments in (data, converted)
    )
    assert_allclose([summary.coef, summary.std_err], [expected.coef, expected.std_err], rtol=1e-5)
    assert_allclose([summary.aic, summary.null_deviance], [expected.aic, expected.null_deviance])
