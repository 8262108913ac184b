"""Invalid input raises a ValueError that names the cause, and mutates nothing."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from fastlr import LogisticRegression, loss_and_gradient
from tests.support import LAYOUTS, make_data

X, y = make_data(60, 3)


def assert_fit_raises(message, *arguments, **parameters):
    """Assert that a refit raises ValueError and mutates neither the model nor `arguments`."""
    model = LogisticRegression().fit(*make_data(50, 2, 3)).set_params(**parameters)
    before = pickle.dumps(model), pickle.dumps(arguments)
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    assert (pickle.dumps(model), pickle.dumps(arguments)) == before


def replace_value(values, index, value):
    values = np.array(values, dtype=object if value is None else float)
    values[index] = value
    return values


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=list(LAYOUTS))
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("shape", [(60, 3, 2), (60, 3, 3), (20, 90, 2), (60_000, 3, 2)], ids=str)
@pytest.mark.parametrize("in_last_row", [False, True])
def test_non_finite_values_raise_with_location(convert, value, name, shape, in_last_row):
    valid_X, labels = make_data(*shape)
    row = in_last_row * (shape[0] - 1)
    invalid_X = convert(replace_value(valid_X, (row, 1), value))
    message = f"{name} in column 1, first at row {row}"
    assert_fit_raises(message, invalid_X, labels)
    model = LogisticRegression().fit(valid_X, labels)
    for method in (model.predict, model.predict_proba, model.decision_function):
        with pytest.raises(ValueError, match=message):
            method(invalid_X)
    with pytest.raises(ValueError, match=message):
        loss_and_gradient(invalid_X, labels, model.coef_, model.intercept_)


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=list(LAYOUTS))
def test_nan_in_a_zero_weight_row_raises(convert):
    invalid_X = convert(replace_value(X, (7, 1), np.nan))
    assert_fit_raises(
        "NaN in column 1, first at row 7", invalid_X, y, replace_value(np.ones(60), 7, 0)
    )


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"height": X[:, 0], "age": pd.array([1, None] * 30, dtype="Int64")}),
        pd.DataFrame({"height": X[:, 0], "age": pd.array([True, None] * 30, dtype="boolean")}),
        pl.DataFrame({"height": X[:, 0], "age": [1, None] * 30}),
        pl.DataFrame({"height": X[:, 0], "age": [True, None] * 30}),
    ],
)
def test_missing_values_in_frames_raise(frame):
    with pytest.raises(ValueError, match="column 'age', first at row 1"):
        LogisticRegression().fit(frame, y)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("X and y .* 60 and 59", (X, y[1:])),
        ("X and sample_weight .* 60 and 61", (X, y, np.ones(61))),
        ("2D array", (X[:, 0], y)),
        ("0 sample", (X[:0], y[:0])),
        ("0 feature", (X[:, :0], y)),
        ("Complex", (X + 1j, y)),
        ("y is None", (X, None)),
        ("1d array", (X, np.eye(2)[y])),
        ("one class", (X, 0 * y)),
        ("continuous", (X, X[:, 0])),
        ("y contains NaN, first at row 7", (X, replace_value(y, 7, np.nan))),
        ("y contains infinity, first at row 7", (X, replace_value(y, 7, np.inf))),
        ("y contains None, first at row 7", (X, replace_value(y, 7, None))),
        ("sample_weight contains -1.0, first at row 7", (X, y, replace_value(y + 1, 7, -1))),
        ("sample_weight contains NaN, first at row 7", (X, y, replace_value(y + 1, 7, np.nan))),
        (
            "sample_weight contains infinity, first at row 7",
            (X, y, replace_value(y + 1, 7, np.inf)),
        ),
        ("sample_weight .* non-zero", (X, y, np.zeros(60))),
        ("sample_weight .* above 1e-100", (X, y, np.full(60, 1e-300))),
        ("y contains NaN, first at row 1", (X, ["a", np.nan, "b"] * 20)),
        ("y contains NaT, first at row 1", (X, np.array(["2020", "NaT", "2021"] * 20, "M8[D]"))),
        ("y contains a null or masked entry, first at row 1", (X, np.ma.masked_equal(y, 1))),
        ("sample_weight .* masked", (X, y, np.ma.masked_equal(y, 1))),
        ("offset .* masked", (X, y, None, np.ma.masked_equal(y, 1))),
        ("offset contains NaN, first at row 7", (X, y, None, replace_value(y, 7, np.nan))),
        ("offset contains infinity, first at row 7", (X, y, None, replace_value(y, 7, np.inf))),
        ("X and offset .* 60 and 59", (X, y, None, y[1:])),
        ("offset needs a column per class", (X, np.arange(60) % 3, None, y)),
        ("offset holds dates", (X, y, None, pd.Series(y.astype("m8[s]")))),
        ("sample_weight must hold numbers", (X, y, ["heavy"] * 60)),
        ("y can name a column only", (X, "late")),
        ("dates", (np.arange(60).astype("M8[D]")[:, None], y)),
        ("overflow", (scipy.sparse.csr_array(X * 1e200), y)),
        ("sample_weight must be one-dimensional", (X, y, np.ones((60, 2)))),
    ],
)
def test_invalid_fit_arguments_raise(message, arguments):
    assert_fit_raises(message, *arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("C", value) for value in (0, -1, np.nan, "1")],
        *[("class_weight", value) for value in ("even", {2: 1}, {0: -1}, {0: np.nan})],
        *[("tol", value) for value in (-1, np.nan)],
        *[("max_iter", value) for value in (-1, 1.5)],
        ("fit_intercept", "yes"),
        ("multi_class", "all"),
        ("n_jobs", 0),
        ("random_state", "seed"),
        ("solver", "simplex"),
        ("verbose", -1),
        ("voting", "loud"),
        ("warm_start", None),
    ],
    ids=str,
)
def test_invalid_parameters_raise(name, value):
    assert_fit_raises(name, X, y, **{name: value})


@pytest.mark.parametrize("sparse_class", [scipy.sparse.csr_array, scipy.sparse.csc_matrix])
@pytest.mark.parametrize(
    ("attribute", "index", "value"),
    [
        ("indices", 5, -1),
        ("indices", -1, 60),
        ("indices", 5, 2**31 - 1),
        ("indptr", 0, -1),
        ("indptr", 1, 170),
        ("indptr", -1, 181),
    ],
)
def test_malformed_sparse_matrices_raise(sparse_class, attribute, index, value):
    invalid_X = sparse_class(X)
    getattr(invalid_X, attribute)[index] = value
    assert_fit_raises("malformed sparse", invalid_X, y)
    with pytest.raises(ValueError, match="malformed sparse"):
        LogisticRegression().fit(X, y).predict(invalid_X)


def test_out_of_range_coo_indices_raise():
    invalid_X = scipy.sparse.coo_array(X)
    invalid_X.coords[1][5] = 3
    assert_fit_raises("index", invalid_X, y)


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=list(LAYOUTS))
def test_predict_rejects_a_different_feature_count(convert):
    with pytest.raises(ValueError, match=r"2 features.* 3 features"):
        LogisticRegression().fit(X, y).predict(convert(X[:, :2]))


@pytest.mark.parametrize(
    ("message", "labels", "coef", "intercept"),
    [
        ("shape", y, np.ones((1, 2)), [0]),
        ("shape", y, np.ones((3, 3)), [0]),
        ("finite", y, np.ones((1, 3)), [np.nan]),
        ("y holds 2, which is not among", y + 1, np.ones((1, 3)), [0]),
        ("y holds -1, which is not among", y - 1, np.ones((3, 3)), [0, 0, 0]),
    ],
)
def test_invalid_loss_and_gradient_arguments_raise(message, labels, coef, intercept):
    with pytest.raises(ValueError, match=message):
        loss_and_gradient(X, labels, coef, intercept)


@pytest.mark.parametrize("order", ["C", "F"])
def test_fit_does_not_mutate_its_arguments(order):
    originals = np.array(X, order=order), y.astype(np.int32) + 1, np.linspace(0, 2, 60)
    arguments = [np.copy(values) for values in originals]
    LogisticRegression(class_weight="balanced").fit(*arguments)
    for values, original in zip(arguments, originals, strict=True):
        assert_array_equal(values, original)
        assert values.flags.writeable
