"""Every export is executed, and predicts what the model does."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import fastlr
from fastlr import LogisticRegression, LogisticRegressionCV, SGDLogisticRegression
from tests.exports import GRAPH_RUNNERS, RUNNERS, run_duckdb, run_onnx, run_sklearn, run_sqlite
from tests.support import make_data, run_python

pytestmark = pytest.mark.filterwarnings("error")

X, y = make_data(120, 3, 4)
TEXTS = ["it's", 'a "b"', "back\\slash\\", "x'); DROP TABLE t; --", "", "größe\n{0}%s?", None, "01"]
LABELS = np.array(["o'clock", 'say "no"', "a\\", "1"])
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        'it\'s "a"\\': np.where(RANDOM.random(120) < 0.2, np.nan, X[:, 0]),
        "text'\\\"": RANDOM.choice(TEXTS, 120),
        "label": X[:, 1],
        "count": RANDOM.integers(0, 9, 120),
        "code": pd.Categorical(RANDOM.choice([7, -1, 30, None], 120), [30, 7, -1]),
        "select": RANDOM.random(120) < 0.5,
        "flag": pd.Categorical(RANDOM.choice([True, False, None], 120)),
        "ratio": pd.Categorical(RANDOM.choice([0.1, 1e-7, 2.0], 120)),
        "key": pd.Categorical(RANDOM.choice([2**60, 2**60 + 1, None], 120), [2**60, 2**60 + 1]),
        "margin_1": np.where(RANDOM.random(120) < 0.2, np.nan, X[:, 2]).astype(np.float32),
    }
)
every_format = pytest.mark.parametrize("run", RUNNERS)


def assert_same_predictions(run, model, rows, tolerance=1e-12, **options):
    labels, probabilities = run(model, rows, **options)
    assert_allclose(probabilities, model.predict_proba(rows), rtol=0, atol=tolerance)
    assert labels == model.predict(rows).tolist()


def assert_rejects_first_row(run, model, rows):
    """Assert that the export raises, or gives no prediction for the first row alone."""
    with pytest.raises(ValueError, match=r"olumn|X|NaN"):
        model.predict(rows[:1])
    if run is run_sklearn:
        with pytest.raises(ValueError, match=r"unknown|NaN|infinity"):
            run(model, rows)
        assert_same_predictions(run, model, rows[1:])
        return
    labels, probabilities = run(model, rows)
    assert np.isnan(probabilities[0]).all()
    assert not {*np.ravel(labels[0]).tolist()} & {0, 1, *model.classes_.tolist()}
    assert_allclose(probabilities[1:], model.predict_proba(rows[1:]), rtol=0, atol=1e-12)


@every_format
@pytest.mark.parametrize(
    ("model", "class_count"),
    [
        (LogisticRegression(multi_class="ovo"), 2),
        (LogisticRegression(C=0.3, l1_ratio=1), 4),
        (LogisticRegressionCV(Cs=[1.0], cv=2, multi_class="ovr"), 3),
        (SGDLogisticRegression(max_iter=3, tol=None, fit_intercept=False), 3),
    ],
    ids=["binary", "softmax", "ovr", "sgd"],
)
def test_frame_model_matches(run, model, class_count):
    model = clone(model).set_params(missing="indicator").fit(FRAME, LABELS[y % class_count])
    assert_same_predictions(run, model, FRAME.assign(label=FRAME["label"].mask(y == 1)))


@pytest.mark.parametrize("run", GRAPH_RUNNERS)
@pytest.mark.parametrize("scale", [1, 30, 1e6])
@pytest.mark.parametrize("absent_classes", [[], [1], [0, 3]], ids=str)
def test_soft_voting_matches(run, scale, absent_classes):
    model = LogisticRegression(multi_class="ovo", voting="soft")
    model.fit(X, y, sample_weight=~np.isin(y, absent_classes))
    probabilities = run(model, X * scale)[1]
    assert_allclose(probabilities, model.predict_proba(X * scale), rtol=0, atol=1e-11)
    if scale == 1:  # saturated cycles of classes are ties
        assert_same_predictions(run, model, X)


@every_format
@pytest.mark.parametrize("multi_class", ["multinomial", "ovr"])
def test_class_without_weight_has_probability_zero(run, multi_class):
    model = LogisticRegression(multi_class=multi_class).fit(X, y, sample_weight=y != 2)
    assert_same_predictions(run, model, X)


@every_format
@pytest.mark.parametrize(
    ("multi_class", "class_count"), [("ovr", 2), ("multinomial", 4), ("ovr", 4)]
)
def test_large_margins_do_not_overflow(run, multi_class, class_count):
    model = LogisticRegression(multi_class=multi_class).fit(X, y % class_count)
    rows = np.vstack([X * 1e3, X * 1e150])
    if run is not run_sklearn:  # where all sigmoids underflow, scikit-learn gives zeros
        rows = np.vstack([rows, np.linalg.lstsq(model.coef_, np.full(len(model.coef_), -1e4))[0]])
        model.intercept_ -= 1000 * (class_count > 2)
    elif class_count > 2:
        rows = rows[model.decision_function(rows).max(axis=1) > 0]
    assert_same_predictions(run, model, rows, 1e-11)


@every_format
@pytest.mark.parametrize("unit", [1, 10**9])
def test_timestamps_keep_their_precision(run, unit):
    frame = pd.DataFrame({"time": ((1.7e9 + 100 * X[:, 0]) * unit).astype(np.int64), "x": X[:, 1]})
    model = LogisticRegression().fit(frame, X[:, 0] + X[:, 2] > 0)
    assert abs(model.intercept_[0]) > 1e7  # so float64 rounds a margin by 1e-8
    assert_same_predictions(run, model, frame, 1e-8)


@every_format
@pytest.mark.parametrize("labels", [[False, True], [-1, 2**62], [-3.0, 2.0], ["1", "2.0"]], ids=str)
def test_labels_keep_their_type(run, labels):
    assert_same_predictions(run, LogisticRegression().fit(X, np.array(labels)[y % 2]), X)


@every_format
@pytest.mark.parametrize(
    ("column", "value"), [("text", "1"), ("text", None), ("code", 5), ("code", None)]
)
def test_unknown_level_is_rejected_or_scores_zero(run, column, value):
    frame = pd.DataFrame(
        {"text": np.array(["01", "a", "b"])[y % 3], "code": pd.Categorical(y // 2)}
    )
    model = LogisticRegression().fit(frame, X[:, 0] > 0)
    rows = frame.astype({"code": float})
    rows.loc[0, column] = value
    assert_rejects_first_row(run, model, rows)
    model.set_params(handle_unknown="ignore")
    assert_same_predictions(run, model, rows)
    assert_same_predictions(run, model, rows[:1])


@every_format
@pytest.mark.parametrize(
    ("missing", "value"), [("error", np.nan), ("drop", np.nan), ("indicator", -np.inf)]
)
@pytest.mark.parametrize("multi_class", ["multinomial", "ovr"])
def test_invalid_number_is_rejected(run, missing, value, multi_class):
    model = LogisticRegression(missing=missing, multi_class=multi_class).fit(X, y)
    model.coef_[1:, 0] = 0  # a single margin shows it
    rows = X.copy()
    rows[0, 0] = value
    assert_rejects_first_row(run, model, rows)


@pytest.mark.parametrize("run", GRAPH_RUNNERS)
def test_soft_voting_rejects_a_missing_number(run):
    model = LogisticRegression(multi_class="ovo", voting="soft").fit(X, y)
    assert_rejects_first_row(run, model, np.vstack([[np.nan, 0, 0], X]))


@every_format
@pytest.mark.parametrize("label_count", [1, 2, 5])
def test_multilabel_model_matches(run, label_count):
    labels = pd.DataFrame({f"it's {k}": y == k for k in range(label_count)})  # none is 4
    model = LogisticRegression(target_type="multilabel", missing="indicator").fit(FRAME, labels)
    assert list(model.to_frame()) == [f"coef_{name}" for name in labels]
    if run is run_sklearn and label_count == 1:
        with pytest.raises(ValueError, match="two labels"):
            model.to_sklearn()
        return
    assert_same_predictions(run, model, FRAME)
    assert_rejects_first_row(run, model, FRAME.assign(label=np.r_[np.inf, X[1:, 1]]))


@every_format
@pytest.mark.parametrize("target_type", ["counts", "probabilities"])
def test_matrix_targets_match(run, target_type):
    counts = pd.DataFrame(np.eye(4)[y] + 1, columns=LABELS)
    targets = counts if target_type == "counts" else counts / 5
    assert_same_predictions(run, LogisticRegression(target_type=target_type).fit(X, targets), X)


@every_format
@pytest.mark.parametrize("observed", [["b"], ["b", "c"]], ids=len)
def test_unpenalised_level_without_rows_is_unknown(run, observed):
    frame = pd.DataFrame({"a": pd.Categorical(np.resize(observed, 120), list("abc")), "x": X[:, 0]})
    model = LogisticRegression(C=np.inf).fit(frame, y)
    frame.loc[0, "a"] = "a"
    assert_rejects_first_row(run, model, frame)


@every_format
def test_array_model_imputes(run):
    rows = np.where(RANDOM.random(X.shape) < 0.2, np.nan, X)
    model = LogisticRegression(missing="indicator").fit(np.c_[X[:, :1], rows[:, 1:]], y)
    assert_same_predictions(run, model, rows)


@pytest.mark.parametrize("run", [run_duckdb, run_sqlite, run_sklearn])
@pytest.mark.parametrize("dtype", [int, float, str])
def test_integer_levels_match_in_any_type(run, dtype):
    codes = pd.DataFrame({"number": y, "text": y % 3})
    model = LogisticRegression(handle_unknown="ignore")
    model.fit(codes.astype({"text": str}).astype("category"), X[:, 0] > 0)
    assert_same_predictions(run, model, codes.astype(dtype))


LISTS = pd.DataFrame(
    {"x": X[:, 0], "v'": list(FRAME[["label", "margin_1"]].to_numpy()), "c": LABELS[y]}
)


@pytest.mark.parametrize("run", [run_duckdb, run_onnx, run_sklearn])
@pytest.mark.parametrize("source", ["frame", "file", "batches"])
@pytest.mark.parametrize("missing", ["indicator", "error"])
def test_list_columns_match(run, source, missing, tmp_path):
    rows = LISTS if missing == "indicator" else pd.DataFrame({"v": list(X), "v[3]": X[:, 0] ** 2})
    model = LogisticRegression(missing=missing)
    if source == "file":
        rows.assign(y=y % 3).to_parquet(tmp_path / "rows.parquet")
        model.fit(fastlr.scan(tmp_path / "rows.parquet"), "y")
    elif source == "batches":
        model = SGDLogisticRegression(missing=missing).partial_fit(rows, y % 3, [0, 1, 2])
        model.partial_fit(rows, y % 3)
    else:
        model.fit(rows, y % 3)
    model.save(tmp_path / "model")
    assert_same_predictions(run, fastlr.load(tmp_path / "model"), rows)


@every_format
def test_columns_named_like_list_elements_are_no_list(run):
    frame = pd.DataFrame(X, columns=["v[0]", "v[1]", "w[1]"])
    assert_same_predictions(run, LogisticRegression().fit(frame, y), frame)


def test_sql_imputes_a_null_list_and_rejects_another_length():
    model = LogisticRegression(missing="indicator").fit(LISTS, y)
    rows = LISTS[:3].assign(**{"v'": [[1.0, 2.0, 3.0], None, [1.0, None]]})
    assert_rejects_first_row(run_duckdb, model, rows)


def test_sqlite_reads_a_column_per_list_element():
    model = LogisticRegression(missing="indicator").fit(LISTS, y)
    rows = LISTS.assign(**{"v'[0]": FRAME["label"], "v'[1]": FRAME["margin_1"]})
    assert_same_predictions(run_sqlite, model, rows[model.feature_names_in_])


@every_format
def test_wide_model_with_empty_columns_matches(run):
    rows = np.zeros((len(X), 1900))
    rows[:, [5, 700, 1899]] = X
    model = LogisticRegression().fit(scipy.sparse.csr_array(rows), y)
    rows[:, 6] = 1
    assert_same_predictions(run, model, rows[:5])
    assert model.to_sql("t").count('"x') == 3 * 4


@every_format
def test_model_without_coefficients_matches(run):
    model = LogisticRegression(C=1e-6, l1_ratio=1).fit(LISTS[["c", "x"]], y % 3)
    assert not model.coef_.any()
    assert_same_predictions(run, model, LISTS[["c", "x"]])


@every_format
def test_thousands_of_columns_and_levels_match(run, random):
    frame = pd.DataFrame(random.normal(size=(6, 1200))).add_prefix("x")
    frame["code"] = pd.Categorical(["0a", "5a", "2999a"] * 2, [f"{j}a" for j in range(3000)])
    model = LogisticRegression().fit(frame, [0, 1] * 3)
    model.coef_ = random.normal(size=model.coef_.shape) / 30
    assert_same_predictions(run, model, frame)


@pytest.mark.parametrize("method", ["to_sklearn", "to_onnx", "to_sql"])
def test_unexportable_models_raise(method):
    def export(model):
        return getattr(model, method)(*(["t"] if method == "to_sql" else []))

    with pytest.raises(NotFittedError):
        export(LogisticRegression())
    with pytest.raises(ValueError, match="offset"):
        export(LogisticRegression().fit(X, y, offset=np.zeros((len(X), 4))))
    voting = "soft" if method == "to_sklearn" else "hard"
    with pytest.raises(ValueError, match="voting="):
        export(LogisticRegression(multi_class="ovo", voting=voting).fit(X, y))
    with pytest.raises(ValueError, match="differ only in type"):
        export(LogisticRegression().fit(pd.DataFrame({"a": pd.Categorical([1, "1"])}), [0, 1]))
    model = LogisticRegression().fit(X, y)
    model.coef_[0, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        export(model)


def test_onnx_refuses_the_missing_marker_as_a_level():
    model = LogisticRegression().fit(pd.DataFrame({"a": ["<missing>", "b"]}), [0, 1])
    with pytest.raises(ValueError, match="missing text"):
        model.to_onnx()


def test_absent_libraries_name_the_extra():
    script = """
import sys, numpy as np
sys.modules.update(onnx=None, sqlglot=None)
import fastlr
from fastlr import LogisticRegression
model = LogisticRegression()
vars(model).update(classes_=np.arange(2), coef_=np.ones((1, 1)), intercept_=0)
for export in (model.to_onnx, lambda: model.to_sql("t")):
    try:
        export()
    except ImportError as error:
        print(error)
"""
    advice = 'Install the export extra: run pip install ".[export]" in the project directory.'
    expected = [f"This export needs {name}. {advice}" for name in ("onnx", "sqlglot")]
    assert run_python("-c", script).splitlines() == expected


@pytest.mark.parametrize(
    ("multi_class", "class_count", "expected"),
    [
        ("ovo", 2, ["coef"]),
        ("ovr", 3, ["coef_0", "coef_1", "coef_2"]),
        ("ovo", 3, ["coef_1_vs_0", "coef_2_vs_0", "coef_2_vs_1"]),
    ],
)
def test_to_frame_names_every_coefficient(multi_class, class_count, expected):
    model = LogisticRegression(multi_class=multi_class, missing="indicator")
    table = model.fit(FRAME, y % class_count).to_frame()
    assert list(table.columns) == expected
    assert list(table.index) == ["intercept", *model.coef_names_]
    assert_array_equal(table.T, np.c_[model.intercept_, model.coef_])
    assert model.to_frame("polars").rows() == list(table.itertuples(name=None))
