"""Target matrices in files, Dask collections, batches and the command line."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

from fastlr import LogisticRegression, LogisticRegressionCV, SGDLogisticRegression, load, scan
from fastlr.cli import main
from tests.sources import limit_memory
from tests.support import assert_same_model
from tests.target_data import expand_rows, make_targets

MATRIX_TYPES = ["counts", "probabilities", "multilabel"]
FEATURES = list("abcd")
NAMES = ["z", "y", "x"]  # not in sorted order
BOUNDARIES = [0, 0, 30, 400, 400, 1200]


def make_frame(target_type, classes=3):
    X, y = make_targets(target_type, rows=BOUNDARIES[-1], classes=classes)
    frame = pd.DataFrame(X, columns=FEATURES).assign(w=np.arange(len(X)) % 3 / 2)
    return frame.join(pd.DataFrame(y, columns=NAMES[:classes]))


def split_frame(frame, kind, directory):
    partitions = [frame[rows] for rows in map(slice, BOUNDARIES, BOUNDARIES[1:], strict=False)]
    if kind == "dask":
        import dask.dataframe as dd

        return dd.from_map(pd.DataFrame.copy, partitions, meta=frame[:0])
    for index, partition in enumerate(partitions):
        getattr(partition, f"to_{kind}")(directory / f"part{index}.{kind}", index=False)
    return scan(directory / f"*.{kind}")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("parquet", {"class_weight": "balanced", "standardize": True, "l1_ratio": 0.5}),
        ("csv", {"missing": "drop"}),
        ("dask", {"missing": "indicator", "multi_class": "ovr"}),
    ],
)
@pytest.mark.parametrize("target_type", MATRIX_TYPES)
def test_partitions_give_the_model_in_memory(target_type, kind, options, tmp_path):
    frame = make_frame(target_type)
    if "missing" in options:
        frame.loc[::50, "a"] = np.nan
    if options.get("missing") == "drop":
        frame.loc[:40, "y"] = np.nan
    options = options | {"target_type": target_type, "tol": 1e-12}
    data = frame[FEATURES], frame[NAMES], frame.w
    expected = LogisticRegression(**options).fit(*data)
    source = split_frame(frame, kind, tmp_path)
    with limit_memory():
        model = LogisticRegression(**options).fit(source, NAMES, "w")
    assert model.classes_.tolist() == NAMES
    assert model.n_dropped_ == expected.n_dropped_
    assert_same_model(model, expected, 1e-5)
    assert_allclose(model.score(source, NAMES[::-1], "w"), expected.score(*data))
    if kind != "csv":
        assert_array_equal(np.asarray(model.predict(source)), expected.predict(data[0]))


@pytest.mark.parametrize("y", ["z", ["z"]])
def test_one_column_of_a_file_is_the_probability_of_class_1(y, tmp_path):
    frame = make_frame("probabilities")[[*FEATURES, "z"]]
    model = LogisticRegression(target_type="probabilities")
    model.fit(split_frame(frame, "csv", tmp_path), y)
    expected = LogisticRegression(target_type="probabilities").fit(frame[FEATURES], frame.z)
    assert_same_model(model, expected)
    assert_array_equal(model.classes_, [0, 1])


@pytest.mark.parametrize("container", ["dask", "sparse", "sparse blocks", "polars"])
def test_dask_arrays_take_any_matrix(container):
    import dask.array as da
    import polars as pl

    X, y = make_targets("multilabel", classes=3)
    blocks = da.from_array(y, (70, 2))
    matrices = {
        "dask": blocks,
        "sparse": scipy.sparse.coo_array(y),
        "sparse blocks": blocks.rechunk((70, 3)).map_blocks(scipy.sparse.csr_array),
        "polars": pl.DataFrame(y, schema=NAMES),
    }
    model = LogisticRegression(target_type="multilabel")
    model.fit(da.from_array(X, (60, 4)), matrices[container])
    assert model.classes_.tolist() == (NAMES if container == "polars" else [0, 1, 2])
    assert_same_model(model, LogisticRegression(target_type="multilabel").fit(X, y), 1e-6)


@pytest.mark.parametrize("batch_size", [None, 32])
@pytest.mark.parametrize(
    ("target_type", "multi_class"), [("counts", "ovo"), ("multilabel", "multinomial")]
)
def test_gradient_descent_reads_partitions(target_type, multi_class, batch_size, tmp_path):
    frame = make_frame(target_type)
    options = {"target_type": target_type, "multi_class": multi_class, "random_state": 0}
    options |= {"batch_size": batch_size, "learning_rate": 0.05, "max_iter": 6, "tol": None}
    expected = SGDLogisticRegression(**options).fit(frame[FEATURES], frame[NAMES], frame.w)
    with limit_memory(5000):
        source = split_frame(frame, "parquet", tmp_path)
        model = SGDLogisticRegression(**options).fit(source, NAMES, "w")
    assert_same_model(model, expected, 0.08 if batch_size else 1e-9)
    assert_allclose(model.history_["loss"], expected.history_["loss"], rtol=0.03)


@pytest.mark.filterwarnings("ignore:The best C")
@pytest.mark.parametrize("target_type", MATRIX_TYPES)
def test_cross_validation_reads_partitions(target_type, tmp_path):
    frame = make_frame(target_type)
    scoring = "accuracy" if target_type == "counts" else "neg_log_loss"
    options = {"target_type": target_type, "Cs": 2, "cv": 2, "scoring": scoring, "tol": 1e-12}
    data = frame[FEATURES], frame[NAMES], frame.w
    expected = LogisticRegressionCV(**options).fit(*data)
    source = split_frame(frame, "dask", tmp_path)
    model = LogisticRegressionCV(**options).fit(source, NAMES, "w")
    assert_allclose(model.scores_, expected.scores_, rtol=1e-5)
    assert_allclose(model.score(source, NAMES, "w"), expected.score(*data), rtol=1e-5)


def test_a_bad_target_names_its_file_and_row(tmp_path):
    frame = make_frame("counts")
    frame.loc[35, "y"] = -2
    source = split_frame(frame, "csv", tmp_path)
    model = LogisticRegression(target_type="counts")
    with pytest.raises(ValueError, match=r"part2\.csv: y contains -2\S*, first at row 6"):
        model.fit(source, NAMES)
    with pytest.raises(ValueError, match="more than once"):
        model.fit(source, ["x", "x"])
    with pytest.raises(ValueError, match="set `target_type`"):
        LogisticRegression().fit(source, NAMES)
    with pytest.raises(ValueError, match="can name columns only of a scan"):
        model.fit(frame, NAMES)


@pytest.mark.parametrize("target_type", MATRIX_TYPES)
def test_partial_fit_continues_from_a_file(target_type, tmp_path):
    frame = make_frame(target_type, classes=2)
    X = frame[FEATURES]
    y = frame[NAMES[:2]]
    model = SGDLogisticRegression(target_type=target_type, random_state=0)
    for _ in range(10):
        model.partial_fit(X[:600], y[:600]).save(tmp_path / "model")
        model = load(tmp_path / "model").partial_fit(X[600:], y[600:][NAMES[1::-1]])
    assert model.classes_.tolist() == NAMES[:2]
    assert_same_model(model, LogisticRegression(target_type=target_type).fit(X, y), 0.15)
    with pytest.raises(ValueError, match="values for 3 classes, but the model has 2"):
        model.partial_fit(X, np.eye(3)[np.arange(len(X)) % 3])


def run_command(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("target_type", MATRIX_TYPES)
def test_the_commands_take_a_list_of_targets(target_type, classes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame = make_frame(target_type, classes)
    frame.to_csv("rows.csv", index=False)
    names = NAMES[:classes]
    X = frame[FEATURES]
    y = frame[names].to_numpy()
    columns = "--target", ",".join(names), "--weights", "w"
    run_command(capsys, "fit", "rows.csv", *columns, "--target-type", target_type, "-o", "model")
    expected = LogisticRegression(target_type=target_type).fit(X, frame[names], frame.w)
    assert_same_model(load("model"), expected)

    output = pd.read_csv(
        io.StringIO(run_command(capsys, "predict", "model", "rows.csv", "--proba"))
    )
    probabilities = expected.predict_proba(X)
    assert_allclose(output[[f"p_{name}" for name in names]], probabilities, atol=1e-7)
    assert_array_equal(output.filter(like="prediction").squeeze(), expected.predict(X))

    lines = run_command(capsys, "evaluate", "model", "rows.csv", *columns).splitlines()
    results = dict(line.rsplit(maxsplit=1) for line in lines)
    if target_type == "multilabel":
        rows = probabilities.ravel(), y.ravel(), np.repeat(frame.w, classes)
    else:
        rows = expand_rows(probabilities, y, frame.w.to_numpy())
    assert results["rows"] == "1,200"
    assert_allclose(float(results["accuracy"]), expected.score(X, y, frame.w), 1e-6)
    log_loss = metrics.log_loss(rows[1], rows[0], sample_weight=rows[2])
    assert_allclose(float(results["log loss"]), log_loss, 1e-6)
    brier_score = metrics.brier_score_loss(rows[1], rows[0], sample_weight=rows[2])
    assert_allclose(float(results["Brier score"]), brier_score, 1e-6)
