"""What is particular to scikit-learn's classes, to SQL and to ``fastlr export``."""

import csv
import sqlite3

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import sklearn.linear_model
import sqlglot
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastlr
from fastlr import LogisticRegression
from fastlr.cli import main
from fastlr.estimators.cross_validation import LogisticRegressionCV
from fastlr.estimators.export.sql_query import MAX_CLASS_COUNTS
from tests.exports import (
    TABLE,
    query_duckdb,
    query_sqlite,
    run_duckdb,
    run_sqlite,
    split_result,
    to_table,
)
from tests.test_export import FRAME, LABELS, LISTS, TEXTS, X, assert_same_predictions, y

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def model():
    return LogisticRegression(C=0.5, missing="indicator").fit(FRAME, LABELS[y % 3])


@pytest.mark.parametrize(("class_count", "multi_class"), [(2, "ovo"), (3, "multinomial")])
def test_to_sklearn_preserves_predictions(class_count, multi_class):
    frame = pd.DataFrame(X, columns=["$a", "b", "größe"])
    labels = np.array(list("abc"))[y % class_count]
    model = LogisticRegression(C=0.5, multi_class=multi_class).fit(frame, labels)
    sklearn_model = model.to_sklearn()
    assert type(sklearn_model) is sklearn.linear_model.LogisticRegression
    assert not np.shares_memory(sklearn_model.coef_, model.coef_)
    assert_allclose(sklearn_model.predict_proba(frame), model.predict_proba(frame))
    assert_array_equal(sklearn_model.predict(frame), model.predict(frame))
    assert_allclose(
        sklearn_model.set_params(tol=1e-10).fit(frame, labels).coef_, model.coef_, atol=1e-5
    )


def test_to_sklearn_has_the_alpha_of_the_model():
    assert LogisticRegression(alpha=49).fit(X, y).to_sklearn().alpha == 49
    search = LogisticRegressionCV(alphas=[1e3, 10, 1, 1e-3], refit=False).fit(X, y)
    assert search.to_sklearn().alpha == search.alpha_ != 1 / search.C_


@pytest.mark.parametrize("multi_class", ["ovr", "ovo"])
@pytest.mark.parametrize("frame", [FRAME, FRAME[["label", "count"]]], ids=["mixed", "numeric"])
def test_sklearn_wrappers_give_the_same_scores(multi_class, frame):
    missing = "indicator" if frame is FRAME else "error"
    model = LogisticRegression(multi_class=multi_class, missing=missing).fit(frame, LABELS[y])
    exported = model.to_sklearn()
    assert_allclose(exported.decision_function(frame), model.decision_function(frame), atol=1e-12)
    assert_array_equal(exported.predict(frame), model.predict(frame))


def test_pipeline_produces_the_columns_of_coef(model):
    pipeline = model.to_sklearn()
    assert_array_equal(pipeline[-1].coef_, model.coef_)
    assert_array_equal(pipeline.feature_names_in_, FRAME.columns)
    names = pipeline[:-1].get_feature_names_out()
    assert (len(names), names[1]) == (len(model.coef_names_), FRAME.columns[1] + "_")
    refitted = (
        clone(pipeline)
        .set_params(classify__tol=1e-10, classify__solver="newton-cholesky")
        .fit(FRAME, LABELS[y % 3])
    )
    assert_allclose(refitted.predict_proba(FRAME), model.predict_proba(FRAME), atol=1e-5)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.astype(object).where(frame.notna(), None),
        lambda frame: frame.astype(object).convert_dtypes().assign(key=frame["key"]),
        lambda frame: pl.DataFrame(frame.astype(object).where(frame.notna(), None).to_dict("list")),
        to_table,
    ],
    ids=["None", "NA", "polars", "arrow"],
)
def test_pipeline_accepts_every_missing_value(model, convert):
    probabilities = model.to_sklearn().predict_proba(convert(FRAME))
    assert_allclose(probabilities, model.predict_proba(FRAME), rtol=0, atol=1e-12)


def test_pipeline_matches_columns_by_name():
    frame = FRAME[["label", "margin_1"]]
    model = LogisticRegression(missing="indicator").fit(frame, y)
    assert_allclose(
        model.to_sklearn().predict_proba(frame.iloc[:, ::-1]), model.predict_proba(frame)
    )


def test_pipeline_reads_arrow_lists_under_any_output_setting():
    model = LogisticRegression(missing="indicator").fit(LISTS, y)
    with sklearn.config_context(transform_output="pandas"):
        assert_allclose(
            model.to_sklearn().predict_proba(to_table(LISTS)), model.predict_proba(LISTS)
        )


def test_pipeline_keeps_a_sparse_matrix_sparse():
    matrix = scipy.sparse.csr_array(np.where(X > 1, np.nan, X * (X > 0)))
    model = LogisticRegression(missing="indicator").fit(matrix, y)
    pipeline = model.to_sklearn()
    assert scipy.sparse.issparse(pipeline[:-1].transform(matrix))
    assert_allclose(pipeline.predict_proba(matrix), model.predict_proba(matrix))


@pytest.mark.parametrize(
    "dialect",
    [
        "bigquery",
        "clickhouse",
        "mysql",
        "oracle",
        "postgres",
        "snowflake",
        "spark",
        "trino",
        "tsql",
    ],
)
def test_names_and_levels_survive_parsing(model, dialect):
    query = sqlglot.parse_one(model.to_sql("sales.new rows", dialect), dialect)
    literals = {node.name for node in query.find_all(sqlglot.exp.Literal) if node.is_string}
    assert literals >= {*TEXTS, *LABELS[:3]} - {None}
    assert {node.name for node in query.find_all(sqlglot.exp.Column)} >= {*FRAME.columns}
    assert query.named_selects == ["prediction", *(f"p_{label}" for label in model.classes_)]
    assert ("sales", "new rows") in {(t.db, t.name) for t in query.find_all(sqlglot.exp.Table)}


@pytest.mark.parametrize(("dialect", "query"), [("duckdb", query_duckdb), ("sqlite", query_sqlite)])
def test_sql_keeps_columns(dialect, query):
    model = LogisticRegression().fit(X[:, :1], y % 2)
    table = pa.table({"x0": [2.0], "total_0": ["007"]})
    rows = query(model.to_sql([TABLE], dialect, keep=["total_0", "x0"]), table)
    assert rows == [
        ("007", 2.0, *model.predict([[2.0]]), *map(pytest.approx, model.predict_proba([[2.0]])[0]))
    ]


def test_sqlite_rejects_text_for_a_number_and_an_absent_column():
    model = LogisticRegression(missing="indicator").fit(X[:, :1], y % 2)
    sql = model.to_sql(TABLE, "sqlite")
    _, probabilities = split_result(model, query_sqlite(sql, pa.table({"x0": ["NA", "", "1.5"]})))
    assert np.isnan(probabilities[:2]).all()
    assert_allclose(probabilities[2:], model.predict_proba([[1.5]]))
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        query_sqlite(sql, pa.table({"other": [1.0]}))


def make_model(random, class_count, multi_class="multinomial", feature_count=1):
    model = LogisticRegression(multi_class=multi_class, voting="soft")
    if multi_class == "multilabel":
        model = LogisticRegression(target_type="multilabel")
    output_count = class_count * (class_count - 1) // 2 if multi_class == "ovo" else class_count
    model.classes_ = np.arange(class_count)
    model.coef_ = random.normal(size=(output_count, feature_count))
    model.intercept_ = random.normal(size=output_count)
    return model


@pytest.mark.parametrize("run", [run_duckdb, run_sqlite])
@pytest.mark.parametrize("link", MAX_CLASS_COUNTS)
def test_sql_runs_up_to_the_class_limit(run, link, random):
    multi_class = link.replace("softmax", "multinomial")
    model = make_model(random, MAX_CLASS_COUNTS[link], multi_class)
    assert_same_predictions(run, model, X[:3, :1])
    with pytest.raises(ValueError, match=f"classes.* is {MAX_CLASS_COUNTS[link]}"):
        make_model(random, MAX_CLASS_COUNTS[link] + 1, multi_class).to_sql("t")


def test_sql_refuses_too_many_coefficients(random):
    with pytest.raises(ValueError, match="120,000 coefficients, and the limit"):
        make_model(random, 3, feature_count=40_000).to_sql("t")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (["a", "A", "b"], {}, "does not distinguish the columns 'a' and 'A'"),
        (["a", "b", "c\0"], {}, "NUL"),
        (list("abc"), {"keep": ["p_1"]}, "does not distinguish"),
        (list("abc"), {"dialect": "duck"}, "Invalid `dialect`"),
        (list("abc"), {"dialect": "prql"}, "cannot express"),
        (list("abc"), {"table": "sales."}, "`table` must be a name"),
        (list("abc"), {"table": None}, "`table` must be a name"),
    ],
)
def test_sql_refuses_invalid_names(columns, options, message):
    model = LogisticRegression().fit(pd.DataFrame(X, columns=columns), y)
    with pytest.raises(fastlr.InputError, match=message):
        model.to_sql(**{"table": "t"} | options)


def test_command_writes_what_the_methods_return(model, tmp_path, capsys):
    model.save(path := tmp_path / "model.fastlr")
    options = ["--table", "t", "--dialect", "sqlite", "--keep", "id", "--handle-unknown", "ignore"]
    assert main(["export", str(path), "--format", "sql", *options]) == 0
    expected = fastlr.load(path).set_params(handle_unknown="ignore")
    assert capsys.readouterr().out == expected.to_sql("t", "sqlite", keep=["id"]) + "\n"
    assert main(["export", str(path), "--format", "onnx", "-o", str(tmp_path / "m.onnx")]) == 0
    assert onnx.load(tmp_path / "m.onnx") == model.to_onnx()
    assert main(["export", str(path), "--format", "csv", "-o", str(tmp_path / "m.csv")]) == 0
    table = pd.read_csv(tmp_path / "m.csv", index_col=0)
    pd.testing.assert_frame_equal(table, model.to_frame(), check_exact=True)


def test_csv_names_stay_text_in_a_spreadsheet(tmp_path, capsys):
    escaped = ["=1+1", "@a", "-a", "007", "1e5", "3-4", "TRUE"]
    frame = pd.DataFrame(np.eye(9), columns=[*escaped, "2nd", 'a;"b"'])
    LogisticRegression().fit(frame, np.arange(9) % 2).save(path := tmp_path / "model.fastlr")
    assert main(["export", str(path), "--format", "csv"]) == 0
    names = [row[0] for row in csv.reader(capsys.readouterr().out.splitlines())]
    assert names == ["name", "intercept", *(f"'{name}" for name in escaped), "2nd", 'a;"b"']


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--format", "sql"], 1, "--voting soft"),
        (["--format", "csv", "--table", "t"], 2, "--table has no effect"),
        (["--format", "csv", "-o", "model.fastlr"], 1, "is an input"),
    ],
)
def test_failed_command_preserves_files(tmp_path, monkeypatch, capsys, options, status, message):
    monkeypatch.chdir(tmp_path)
    LogisticRegression(multi_class="ovo").fit(X, y).save("model.fastlr")
    (tmp_path / "output").write_text("old")
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["export", "model.fastlr", "-o", "output", *options]) == status
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected
