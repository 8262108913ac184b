"""Predictions for a few rows, against those for the same rows among many."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastlr import LogisticRegression
from fastlr.data import read_small_input
from fastlr.estimators.model import get_fitted_model
from tests.support import make_data

LARGE_ID = 2**60  # float64 cannot tell it from its neighbours


def make_frame(class_count=2):
    X, y = make_data(200, 3, class_count)
    random = np.random.default_rng(0)
    columns = {
        "text": random.choice(np.array(["a", "b", None]), len(y)),
        "number": X[:, 0],
        "count": (10 * X[:, 1]).astype(np.int16),
        "id": pd.Categorical(LARGE_ID + random.integers(3, size=len(y))),
        "flag": X[:, 2] > 0,
        "single": X[:, 2].astype(np.float32),
    }
    return pd.DataFrame(columns), y


def assert_same_as_many_rows(model, X):
    schema = get_fitted_model(model).schema
    for rows in (slice(1), slice(1, 2), slice(2, 3), slice(3, 30)):
        assert read_small_input(X[rows], schema, model.handle_unknown) is not None
        assert_array_equal(model.predict(X[rows]), model.predict(X)[rows], strict=True)
        for method in (model.predict_proba, model.predict_log_proba, model.decision_function):
            assert_allclose(method(X[rows]), method(X)[rows], 1e-12, 1e-14, strict=True)


@pytest.mark.parametrize("multi_class", ["multinomial", "ovr"])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "names",
    [
        ["text", "number", "count", "id", "flag", "single"],
        ["number", "count", "flag", "single"],
        ["number", "id"],
        ["text"],
    ],
    ids=str,
)
def test_frame_rows_match_many_rows(multi_class, class_count, names):
    frame, y = make_frame(class_count)
    model = LogisticRegression(multi_class=multi_class).fit(frame[names], y)
    assert_same_as_many_rows(model, frame[names])


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8, bool])
@pytest.mark.parametrize("order", ["C", "F"])
def test_array_rows_match_many_rows(dtype, order):
    X, y = make_data(classes=4)
    model = LogisticRegression().fit(X, y)
    expected = model.predict_proba(X[:1])
    model.coef_ = np.asarray(model.coef_, order=order)
    assert_array_equal(model.predict_proba(X[:1]), expected)
    rows = np.asarray(3 * np.tile(X, (20, 1)), order=order).astype(dtype)
    assert read_small_input(rows, get_fitted_model(model).schema, "error") is None
    assert_same_as_many_rows(model, rows)
    assert read_small_input(rows[:1000], get_fitted_model(model).schema, "error") is not None
    assert_allclose(model.predict_proba(rows[:1000]), model.predict_proba(rows)[:1000], 1e-12)


def test_ignored_and_converted_categories_match_many_rows():
    frame, y = make_frame()
    model = LogisticRegression(handle_unknown="ignore").fit(frame, y)
    assert_same_as_many_rows(model, frame.assign(text="new", id=frame["id"].astype(str)))


def test_missing_number_is_imputed():
    frame, y = make_frame()
    frame.loc[::7, "number"] = np.nan
    assert_same_as_many_rows(LogisticRegression(missing="indicator").fit(frame, y), frame)


@pytest.mark.parametrize("has_categories", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.assign(number=np.nan),
        lambda frame: frame.assign(number=np.inf),
        lambda frame: frame.assign(number="1.5"),
        lambda frame: frame.assign(number=pd.Timestamp(0)),
        lambda frame: frame.astype({"count": "category"}),
        lambda frame: frame.assign(text="new"),
        lambda frame: frame.assign(text=[{"a": 1}] * len(frame)),
        lambda frame: frame.drop(columns="flag"),
        lambda frame: frame.iloc[:, ::-1],
    ],
)
def test_one_row_raises_the_error_of_many_rows(has_categories, change):
    frame, y = make_frame()
    frame = frame if has_categories else frame.drop(columns=["text", "id"])
    model = LogisticRegression().fit(frame, y)
    messages = set()
    for rows in (change(frame)[:1], change(frame)):
        with pytest.raises(ValueError, match=r"column|Column|feature names") as raised:
            model.predict_proba(rows)
        messages.add(str(raised.value))
    assert len(messages) == 1


def test_one_row_without_names_warns():
    X, y = make_data()
    model = LogisticRegression().fit(pd.DataFrame(X, columns=list("abcd")), y)
    with pytest.warns(UserWarning, match="fitted with feature names"):
        model.predict(X[:1])
