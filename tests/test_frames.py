"""Frames with categories give the model of their indicator columns."""

import datetime
import decimal
import functools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from fastlr import LogisticRegression, SGDLogisticRegression, loss_and_gradient
from fastlr.data import SchemaBuilder, encode_categories, read_columns, read_table, schema_builder
from fastlr.estimators.model import get_fitted_model
from tests import reference
from tests.support import draw_labels, measure_peak_bytes

COLOURS = ["blue", "green", "red"]
SIZES = ["small", "large"]
FRAME_CONSTRUCTORS = {
    "pandas": pd.DataFrame,
    "objects": functools.partial(pd.DataFrame, dtype=object),
    "pandas on arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": lambda columns: pa.Table.from_batches(pa.table(columns).to_batches(70)),
}
each_frame_library = pytest.mark.parametrize(
    "make_frame", FRAME_CONSTRUCTORS.values(), ids=list(FRAME_CONSTRUCTORS)
)


def make_columns(classes=2, rows=600):
    """Return columns as lists, their one-hot matrix, and labels."""
    random = np.random.default_rng(1)
    colour = random.integers(4, size=rows)
    size = random.integers(2, size=rows)
    age = random.normal(40, 10, rows)
    member = random.random(rows) < 0.3
    columns = {
        "colour": [[*COLOURS, None][code] for code in colour],
        "age": age.tolist(),
        "size": [sorted(SIZES)[code] for code in size],
        "member": member.tolist(),
    }
    X = np.column_stack([np.eye(4)[colour], age, np.eye(2)[size], member])
    scores = (X - X.mean(axis=0)) / X.std(axis=0) @ random.normal(size=(8, classes)) / 4
    return columns, X, draw_labels(scores, random)


def declare_levels(columns, name, levels):
    frame = pd.DataFrame(columns)
    return frame.assign(**{name: pd.Categorical(frame[name], levels)})


@each_frame_library
@pytest.mark.parametrize("classes", [2, 3])
def test_frames_give_the_model_of_their_indicators(make_frame, classes):
    columns, X, y = make_columns(classes)
    model = LogisticRegression().fit(make_frame(columns), y)
    optimum = reference.solve(X, y)
    assert_allclose(model.coef_, optimum.coef, atol=1e-7)
    assert model.n_features_in_ == 4
    assert list(model.coef_names_) == [
        *[f"colour[{level}]" for level in [*COLOURS, "<missing>"]],
        *["age", "size[large]", "size[small]", "member"],
    ]
    for other in FRAME_CONSTRUCTORS.values():
        assert_allclose(model.predict_proba(other(columns)), optimum.probabilities, atol=1e-7)


@each_frame_library
def test_single_rows_are_matched_by_value(make_frame):
    columns, _, y = make_columns()
    model = LogisticRegression().fit(pd.DataFrame(columns), y)
    expected = model.decision_function(pd.DataFrame(columns))
    assert None in columns["colour"][:8]
    for row in range(8):
        single = make_frame({name: values[row : row + 1] for name, values in columns.items()})
        assert model.decision_function(single) == pytest.approx(expected[row])
    other_order = declare_levels(columns, "colour", ["pink", *COLOURS[::-1], *"abcdefgh"])
    assert_allclose(model.decision_function(other_order), expected)
    assert_allclose(model.decision_function(other_order[:8]), expected[:8])


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (pd.Categorical(list("abb"), list("cba")), list("cba")),
        (pd.Categorical([3, 10, None]), [3, 10, None]),
        (pd.Categorical([2.0, 0.5, 2.0]), [0.5, 2]),
        (pd.Categorical([True, False, True]), [False, True]),
        (pd.cut([1, 7, 8], [0, 5, 10]), ["(0, 5]", "(5, 10]"]),
        (pd.Categorical(pd.to_datetime(["2024-01-05"] * 3)), ["2024-01-05 00:00:00"]),
        (pl.Series(list("abb"), dtype=pl.Enum(list("cba"))), list("cba")),
        (pl.Series(["z", "y", "2", None], dtype=pl.Categorical)[1:], ["2", "y", None]),
        (pa.array([10, 3, None]).dictionary_encode(), [3, 10, None]),
        (pa.array(["b", None, "a"]).dictionary_encode(null_encoding="encode"), ["a", "b", None]),
        (pa.DictionaryArray.from_arrays([2, 1, 1], list("cba"), ordered=True), list("cba")),
        (pd.array(list("bab"), pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))), list("ab")),
        (pa.array(list("bab"), pa.string_view()), list("ab")),
    ],
)
def test_levels_of_each_dtype(column, levels):
    make_frame = {"polars": pl.DataFrame, "pyarrow": pa.table}.get(
        type(column).__module__.split(".")[0]
    )
    frame = (make_frame or pd.DataFrame)({"c": column})
    table = read_table(frame)
    assert table.schema.levels[0].tolist() == levels
    assert_array_equal(table.sparse.sum(axis=1), 1)
    encoded = encode_categories(read_columns(frame, table.schema), table.schema, "error")
    assert_array_equal(encoded.sparse.indices, table.sparse.indices)


@each_frame_library
@pytest.mark.parametrize("given", [[3, 1, None], [3.0, 1.0, np.nan], ["3", "1", None]])
@pytest.mark.parametrize("levels", [[1, 2, 3], ["1", "2", "3"]])
def test_integer_levels_are_found_in_any_dtype(make_frame, given, levels):
    frame = pd.DataFrame({"rank": pd.Categorical([*levels, None] * 3)})
    model = LogisticRegression().fit(frame, [0, 0, 0, 1, 0, 0, 1, 1, 0, 1, 1, 1])
    margins = model.decision_function(make_frame({"rank": given}))
    assert_allclose(margins, model.coef_[0, [2, 0, 3]] + model.intercept_)


@each_frame_library
@pytest.mark.parametrize(
    ("level", "description"), [("huge", "'huge'"), (None, "a missing category")]
)
def test_unknown_levels(make_frame, level, description):
    columns, X, y = make_columns()
    model = LogisticRegression().fit(make_frame(columns), y)
    columns["size"][5] = level
    X[5, 5:7] = 0
    with pytest.raises(
        ValueError, match=f"'size' holds .*{description}, first at row 5.*handle_unknown"
    ):
        model.predict(make_frame(columns))
    margins = model.set_params(handle_unknown="ignore").decision_function(make_frame(columns))
    assert_allclose(margins, X @ model.coef_[0] + model.intercept_)


def test_declared_level_that_was_not_seen_scores_zero():
    columns, _, y = make_columns()
    model = LogisticRegression().fit(declare_levels(columns, "size", [*SIZES, "huge"]), y)
    assert model.coef_[0, list(model.coef_names_).index("size[huge]")] == 0
    assert model.predict(pl.DataFrame(columns).with_columns(size=pl.lit("huge"))).shape == y.shape


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("constant_term", ["intercept", "levels", "column"])
def test_first_seen_level_is_the_reference(classes, constant_term):
    columns, X, y = make_columns(classes)
    frame = declare_levels(columns, "size", ["tiny", *sorted(SIZES)])
    X = np.insert(X, 5, 0, axis=1)
    reference_columns = [5, 6] if constant_term == "levels" else [0, 5, 6]
    if constant_term == "column":
        frame["constant"] = 3
        X = np.column_stack([X, np.full(len(X), 3)])
    model = LogisticRegression(C=np.inf, fit_intercept=constant_term == "intercept").fit(frame, y)
    optimum = reference.solve(
        np.delete(X, reference_columns, axis=1), y, None, np.inf, model.fit_intercept
    )
    assert_array_equal(np.flatnonzero(get_fitted_model(model).references), reference_columns)
    assert_array_equal(model.coef_[:, reference_columns], 0)
    assert_allclose(np.delete(model.coef_, reference_columns, axis=1), optimum.coef, atol=1e-6)
    assert_allclose(model.intercept_, optimum.intercept, atol=1e-6)


@pytest.mark.parametrize("multi_class", ["multinomial", "ovr", "ovo"])
def test_level_without_weight_is_no_reference(multi_class):
    columns, X, y = make_columns(3)
    model = LogisticRegression(C=np.inf, multi_class=multi_class)
    optimum = clone(model).fit(X[:, [2, 3, 4, 6, 7]], y, 1 - X[:, 0])
    model.fit(pd.DataFrame(columns), y, 1 - X[:, 0])
    assert_allclose(model.coef_, np.insert(optimum.coef_, [0, 0, 3], 0, axis=1), atol=1e-6)


def test_warm_start_after_the_levels_changed_starts_at_the_optimum():
    columns, _, y = make_columns()
    model = LogisticRegression(warm_start=True).fit(pd.DataFrame(columns), y)
    frame = declare_levels(columns, "size", SIZES)
    assert_allclose(model.fit(frame, y).coef_, clone(model).fit(frame, y).coef_, atol=1e-12)
    assert model.n_iter_ == 0


def test_partial_fit_keeps_the_first_levels():
    columns, X, y = make_columns()
    frame = pd.DataFrame(columns)
    later = X[:, 0] == 0
    model = SGDLogisticRegression(learning_rate=1e-3, random_state=0)
    other = clone(model).partial_fit(X, y, [0, 1]).partial_fit(X[later], y[later])
    model.partial_fit(frame, y, [0, 1]).partial_fit(frame[later], y[later])
    assert_allclose(model.coef_, other.coef_, atol=1e-10)


@each_frame_library
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([1.5, None] * 30, "NaN in column 'c', first at row 1"),
        ([datetime.date(2024, 1, 5)] * 60, "'c' holds dates"),
        ([datetime.datetime(2024, 1, 5)] * 60, "'c' holds dates"),
        ([datetime.timedelta(1)] * 60, "'c' holds dates or times"),
        (["2024-01-05", "2024-01-06 10:00"] * 30, "'c' holds dates as text"),
        (["5 January 2024", "06-Feb-24"] * 30, "'c' holds dates as text"),
        (["Jan 5, 2024", "06FEB2024"] * 30, "'c' holds dates as text"),
        (["1", "2", "10"] * 20, "'c' holds numbers as text, such as '1'. "),
        (["1.5", " 2e3", "?"] * 20, "'c' holds numbers as text.* also '\\?'"),
        (["$1,200.50", "12,5", "45%"] * 20, "'c' holds numbers as text"),
        ([f"user{row}" for row in range(60)], "'c' has 60 distinct values.*identifier"),
        ([["a", "b"]] * 60, "'c' .* neither numbers nor categories"),
    ],
)
def test_rejects_dates_numerals_and_identifiers(make_frame, values, cause):
    frame = make_frame({"side": ["left", "right"] * 30, "c": values})
    with pytest.raises(ValueError, match=cause):
        LogisticRegression().fit(frame, np.arange(60) % 2)


@pytest.mark.parametrize("values", [["1", "2", "10"] * 20, [f"user{row}" for row in range(60)]])
def test_declared_categories_skip_type_inference(values):
    for frame in (
        pd.DataFrame({"c": values}, dtype="category"),
        pl.DataFrame({"c": values}, {"c": pl.Categorical}),
        pa.table({"c": pa.array(values).dictionary_encode()}),
    ):
        assert sorted(read_table(frame).schema.levels[0]) == sorted(set(values))


@each_frame_library
def test_decimals_are_numbers(make_frame):
    table = read_table(make_frame({"price": [decimal.Decimal("1.25"), decimal.Decimal("2.50")]}))
    assert_array_equal(table.read_dense_rows(slice(None)), [[1.25], [2.5]])


def test_arrow_table_omits_the_pandas_index():
    batch = pa.RecordBatch.from_pandas(pd.DataFrame({"a": [1.0, 2, 3]}, index=[7, 0, 4]))
    assert read_table(batch).schema.coef_names.tolist() == ["a"]


def test_loss_and_gradient_lists_columns_like_the_coefficients(random):
    columns, X, y = make_columns()
    coef = random.normal(size=(1, 8)) / 10
    results = [loss_and_gradient(data, y, coef, [0], C=1) for data in (pl.DataFrame(columns), X)]
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected)


def test_sparse_pandas_columns_stay_sparse():
    frame = pd.get_dummies(pd.Series(list("abca")), sparse=True)
    assert_array_equal(read_table(frame).sparse.toarray(), np.eye(3)[[0, 1, 2, 0]])
    assert_array_equal(read_table(frame.assign(d=2.0)).read_dense_rows([1]), [[0, 1, 0, 2]])


def test_rejects_different_columns_at_predict_time():
    columns, X, y = make_columns()
    frame = pd.DataFrame(columns)
    model = LogisticRegression().fit(frame, y)
    for given, cause in [
        (frame.assign(age="old"), "'age' was numeric in the fit.*'old'"),
        (frame.assign(age=None), "NaN in column 'age'"),
        (frame[["age", "colour", "size", "member"]], "(?s)same order.*- age\n- colour"),
        (frame.drop(columns="size"), "(?s)now missing.*- size"),
        (X, "must be a data frame"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.predict(given)


@each_frame_library
def test_schema_builders_of_chunks_merge(make_frame):
    users = [f"user{row % 30}" for row in range(90)]  # each chunk alone looks like identifiers
    columns = {"user": users, "late": ["1"] * 30 + [None] * 30 + ["b"] * 29 + ["a"]}
    chunks = [{name: c[row : row + 30] for name, c in columns.items()} for row in (0, 30, 60)]
    builders = [
        pickle.loads(pickle.dumps(SchemaBuilder.from_table(read_columns(make_frame(chunk)))))
        for chunk in chunks
    ]
    schema = functools.reduce(SchemaBuilder.merge, builders).build_schema()
    assert schema.has_same_columns(read_table(make_frame(columns)).schema)
    assert schema.levels[1].tolist() == ["1", "a", "b", None]


def test_identifiers_are_rejected_before_they_fill_memory(monkeypatch):
    monkeypatch.setattr(schema_builder, "MAX_TEXT_LEVELS", 3)
    first, second = (
        SchemaBuilder.from_table(read_columns(pa.table({"id": list(ids)}))) for ids in ("ab", "cd")
    )
    with pytest.raises(ValueError, match="'id' has more than 3 distinct"):
        first.merge(second)


def test_many_levels_take_little_memory(random):
    codes = random.integers(50_000, size=200_000)
    y = random.integers(2, size=200_000)
    frame = pd.DataFrame({"x": random.normal(size=len(y)), "c": pd.Categorical(codes)})
    assert measure_peak_bytes(LogisticRegression(n_jobs=2).fit, frame, y) < 40e6
