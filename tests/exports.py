"""Functions that run an export on a frame or an array, and return labels and probabilities."""

import contextlib
import pickle
import sqlite3

import duckdb
import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
from onnx.reference import ReferenceEvaluator

TABLE = 'new "rows"'
QUOTED_TABLE = '"new ""rows"""'


def to_table(X):
    if isinstance(X, pd.DataFrame):
        return pa.Table.from_pandas(X, preserve_index=False)
    return pa.table({f"x{j}": column for j, column in enumerate(X.T)})


def query_duckdb(sql, table):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register(TABLE, table)
        return connection.execute(sql).fetchall()


def query_sqlite(sql, table):
    columns = ", ".join('"' + name.replace('"', '""') + '"' for name in table.column_names)
    rows = zip(*table.to_pydict().values(), strict=True)
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE {QUOTED_TABLE} ({columns})")
        markers = ", ".join("?" * table.num_columns)
        connection.executemany(f"INSERT INTO {QUOTED_TABLE} VALUES ({markers})", rows)
        return connection.execute(sql).fetchall()


def split_result(model, rows):
    if model.target_type == "multilabel":
        count = len(model.classes_)
        return [list(row[:count]) for row in rows], np.array([row[count:] for row in rows], float)
    return [row[0] for row in rows], np.array([row[1:] for row in rows], float)


def run_duckdb(model, X, **options):
    return split_result(model, query_duckdb(model.to_sql(TABLE, **options), to_table(X)))


def run_sqlite(model, X, **options):
    return split_result(model, query_sqlite(model.to_sql(TABLE, "sqlite", **options), to_table(X)))


def make_onnx_inputs(exported, X):
    """Convert X as docs/deployment.md says."""
    if not isinstance(X, pd.DataFrame):
        return {"X": X}
    inputs = {}
    for entry, name in zip(exported.graph.input, X.columns, strict=True):
        values = X[name].astype(object)
        if entry.type.tensor_type.elem_type == onnx.TensorProto.STRING:
            inputs[entry.name] = values.fillna("<missing>").map(str).to_numpy(object)
        else:
            inputs[entry.name] = np.array(values.fillna(np.nan).tolist(), np.float64)
    return inputs


def run_onnx(model, X, **options):
    exported = model.to_onnx(**options)
    onnx.checker.check_model(exported, full_check=True)
    with np.errstate(invalid="ignore"):  # infinite inputs
        labels, probabilities = ReferenceEvaluator(exported).run(
            ["label", "probabilities"], make_onnx_inputs(exported, X)
        )
    return labels.tolist(), probabilities


def run_sklearn(model, X, **options):
    pickled = pickle.dumps(model.to_sklearn(**options))
    assert b"fastlr" not in pickled
    exported = pickle.loads(pickled)
    return exported.predict(X).tolist(), exported.predict_proba(X)


GRAPH_RUNNERS = [run_duckdb, run_sqlite, run_onnx]
RUNNERS = [*GRAPH_RUNNERS, run_sklearn]
