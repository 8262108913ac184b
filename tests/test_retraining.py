"""Warm starts and `partial_fit` on data that changes from call to call."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import log_loss

import fastlr
from fastlr import InputError, LogisticRegression, SGDLogisticRegression
from tests.support import assert_same_model, draw_labels, make_data

ignore_convergence = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_frame(row_count, class_count=2, level_count=6):
    random = np.random.default_rng(0)
    codes = random.integers(level_count, size=row_count)
    numbers = random.normal(size=(row_count, 2))
    scores = random.normal(size=(level_count, class_count))[codes]
    scores += numbers @ random.normal(size=(2, class_count))
    levels = np.array([f"level{code}" for code in range(level_count)])
    frame = pd.DataFrame({"a": numbers[:, 0], "city": levels[codes], "b": numbers[:, 1]})
    return frame, draw_labels(scores, random)


def get_named_coef(model):
    return pd.DataFrame(model.coef_, columns=model.coef_names_)


@pytest.mark.parametrize("level", ["first", "new"])
@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_one_row_with_a_new_level_refits_in_three_iterations(level, l1_ratio):
    X, y = make_frame(200_001, level_count=50)
    X.loc[200_000, "city"] = level
    model = LogisticRegression(l1_ratio=l1_ratio, warm_start=True).fit(X[:-1], y[:-1]).fit(X, y)
    assert model.converged_
    assert model.n_iter_.max() <= 3
    assert f"city[{level}]" in model.coef_names_
    expected = clone(model).fit(X, y)
    assert_allclose(model.predict_proba(X[:-1]), expected.predict_proba(X[:-1]), atol=2e-3)


@ignore_convergence
@pytest.mark.parametrize("estimator", [LogisticRegression, SGDLogisticRegression])
@pytest.mark.parametrize("class_count", [2, 3])
def test_warm_start_matches_levels_and_indicators(estimator, class_count):
    X, y = make_frame(600, class_count)
    X.loc[::50, "b"] = np.nan
    model = estimator(missing="indicator", warm_start=True, random_state=0).fit(X, y)
    previous = get_named_coef(model)
    X["city"] = X["city"].replace({"level2": "added"})
    X.loc[::70, "a"] = np.nan
    actual = get_named_coef(model.set_params(max_iter=0).fit(X, y))
    assert {"city[added]", "a[<missing>]"} == set(actual) - set(previous)
    assert_allclose(actual, previous.reindex(columns=actual.columns, fill_value=0), atol=1e-12)


def test_new_level_starts_within_its_bounds():
    X, y = make_frame(600)
    model = LogisticRegression(bounds=(0.1, None), warm_start=True).fit(X, y)
    X.loc[:30, "city"] = "new"
    assert_same_model(model.fit(X, y), clone(model).fit(X, y), 1e-6)


@ignore_convergence
@pytest.mark.parametrize("estimator", [LogisticRegression, SGDLogisticRegression])
@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist, scipy.sparse.csr_array])
def test_warm_start_from_assigned_coefficients(estimator, convert):
    X, y = make_data(classes=3)
    expected = LogisticRegression(alpha=30).fit(X, y)
    model = estimator(warm_start=True, max_iter=0)
    model.coef_ = convert(expected.coef_)
    model.intercept_ = expected.intercept_.copy()
    assert_same_model(model.fit(X, y), expected, 1e-12)


def test_assigned_coefficients_of_another_shape_raise():
    model = LogisticRegression(warm_start=True)
    model.coef_ = np.ones((1, 3))
    with pytest.raises(InputError, match=r"shapes \(1, 4\) and \(1,\), not \(1, 3\)"):
        model.fit(*make_data())


@pytest.mark.parametrize("learning_rate", ["auto", 0.1])
@pytest.mark.parametrize("source", ["frame", "file"])
def test_partial_fit_adds_levels_as_if_they_were_declared(learning_rate, source, tmp_path):
    X, y = make_frame(900, 3)
    X.loc[300::20, "city"] = None
    X.loc[:299, "city"] = X["city"].replace({"level0": "level1"})
    X.loc[:599, "city"] = X["city"].replace({"level3": "level4"})
    dummies = pd.get_dummies(X["city"].fillna("<missing>"), dtype=float)
    numbers = X[["a", "b"]].join(dummies.rename(columns="city[{}]".format))
    model = SGDLogisticRegression(learning_rate=learning_rate, random_state=0)
    expected = clone(model)
    for rows in np.split(np.arange(900), 3):
        expected.partial_fit(numbers.iloc[rows], y[rows], classes=[0, 1, 2])
        batch = X.iloc[rows], y[rows]
        if source == "file":
            batch[0].assign(y=batch[1]).to_parquet(tmp_path / "batch.parquet", index=False)
            batch = fastlr.scan(tmp_path / "batch.parquet"), "y"
        model.partial_fit(*batch, classes=[0, 1, 2]).save(tmp_path / "model")
        model = fastlr.load(tmp_path / "model")
    levels = ["level1", "level2", "level4", "level5", "level0", "level3", "<missing>"]
    assert list(model.coef_names_) == ["a", *map("city[{}]".format, levels), "b"]
    assert_allclose(get_named_coef(model)[numbers.columns], expected.coef_, atol=1e-9)
    assert_allclose(model.predict_proba(X), expected.predict_proba(numbers), atol=1e-9)


@pytest.mark.parametrize("learning_rate", ["auto", 0.1])
@pytest.mark.parametrize("has_rows", [False, True])
def test_partial_fit_skips_pairs_without_weight(learning_rate, has_rows):
    X, y = make_data(classes=4)
    model = SGDLogisticRegression(multi_class="ovo", learning_rate=learning_rate, random_state=0)
    previous = model.partial_fit(X, y, classes=range(4)).coef_.copy()
    intercept = model.intercept_[-1]
    rows = slice(None) if has_rows else y < 2
    model.partial_fit(X[rows], y[rows], sample_weight=y[rows] < 2)
    assert_allclose(model.coef_[-1], previous[-1], rtol=1e-12)  # the pair of classes 2 and 3
    assert_allclose(model.intercept_[-1], intercept, rtol=1e-12)
    assert (model.coef_[:-1] != previous[:-1]).all()
    assert np.isfinite(model.history_["loss"]).all()


@pytest.mark.parametrize(
    ("class_weight", "sample_weight"), [(None, np.zeros(5)), ({0: 0, 1: 1}, None)]
)
def test_batch_without_weight_changes_nothing(class_weight, sample_weight):
    X, y = make_data()
    model = SGDLogisticRegression(class_weight=class_weight, random_state=0)
    expected = clone(model).partial_fit(X, y, classes=[0, 1]).partial_fit(X, y)
    with pytest.raises(InputError, match="weight"):
        model.partial_fit(X[:5], [0] * 5, [0, 1], sample_weight)
    model.partial_fit(X, y, classes=[0, 1]).partial_fit(X[:5], [0] * 5, sample_weight=sample_weight)
    assert_same_model(model.partial_fit(X, y), expected, 0)


@pytest.mark.parametrize(("class_count", "batch_size"), [(2, 32), (3, 1)])
def test_partial_fit_with_one_row_per_call(class_count, batch_size):
    X, y = make_data(5000, 4, class_count)
    X *= [1e-2, 1, 10, 1e4]
    model = SGDLogisticRegression(batch_size=batch_size, random_state=0)
    for row in range(1500):
        model.partial_fit(X[row : row + 1], y[row : row + 1], classes=range(class_count))
    expected = LogisticRegression().fit(X[:1500], y[:1500])
    actual_loss, expected_loss = (
        log_loss(y[1500:], each.predict_proba(X[1500:])) for each in (model, expected)
    )
    assert actual_loss < expected_loss + 0.03


def test_partial_fit_refuses_a_changed_strategy():
    X, y = make_data(classes=3)
    model = SGDLogisticRegression().partial_fit(X, y, classes=[0, 1, 2])
    previous = model.coef_.copy()
    with pytest.raises(InputError, match=r"multi_class='ovr'.*'multinomial'"):
        model.set_params(multi_class="ovr").partial_fit(X, y)
    assert_array_equal(model.coef_, previous)


def test_partial_fit_continues_a_fit_in_which_a_class_had_no_weight():
    X, y = make_data(classes=3)
    model = SGDLogisticRegression(random_state=0).fit(X, y, y != 1)
    previous = model.coef_.copy()
    model.set_params(learning_rate=1e-9).partial_fit(X, y)
    assert_allclose(model.coef_, previous, atol=1e-6)
    assert model.predict_proba(X)[:, 1].min() > 0


@pytest.mark.parametrize("estimator", [LogisticRegression, SGDLogisticRegression])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("coef_", np.full((3, 8), np.nan), "NaN or infinity"),
        ("coef_", np.ones((3, 3)), r"coef_ must have the shape \(3, 8\)"),
        ("intercept_", np.ones(2), r"intercept_ must have the shape \(3,\)"),
    ],
)
def test_invalid_coefficients_of_a_fitted_model_are_no_start(estimator, name, value, message):
    X, y = make_frame(300, 3)
    model = estimator(warm_start=True, random_state=0).fit(X, y)
    setattr(model, name, value)
    with pytest.raises(InputError, match=message):
        model.fit(X, y)
