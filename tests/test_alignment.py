"""Rows keep their labels: pandas indices, and Dask graphs that reorder their rows."""

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import get_scorer

from fastlr import LogisticRegression, LogisticRegressionCV, SGDLogisticRegression, logistic_path
from fastlr.backends import map_partitions
from fastlr.data import Schema
from tests.support import assert_same_model, make_data

FEATURES = ["a", "b"]
ROW_COUNT = 600


@pytest.fixture(scope="module")
def frame():
    X, y = make_data(ROW_COUNT, 2, strength=3)
    rng = np.random.default_rng(1)
    return pd.DataFrame(X, columns=FEATURES).assign(
        y=y,
        weight=rng.integers(1, 4, ROW_COUNT) * 1.0,
        offset=rng.standard_normal(ROW_COUNT),
        key=rng.integers(0, 50, ROW_COUNT),
        id=rng.permutation(ROW_COUNT),
    )


@pytest.fixture(scope="module")
def expected(frame):
    return LogisticRegression(C=np.inf).fit(*select_arguments(frame))


def select_arguments(frame):
    return frame[FEATURES], frame.y, frame.weight, frame.offset


def select_features_opaquely(lazy):
    """Hide the projection from the optimiser, which then gives y a shuffle of its own."""
    return lazy.map_partitions(lambda partition: partition[FEATURES])


CALLS = {
    "fit": lambda model, *data: LogisticRegression().fit(*data),
    "SGD": lambda model, *data: SGDLogisticRegression().fit(*data),
    "partial_fit": lambda model, X, y, *rest: SGDLogisticRegression().partial_fit(
        X, y, [0, 1], *rest
    ),
    "CV": lambda model, *data: LogisticRegressionCV().fit(*data),
    "path": lambda model, X, y, w, o: logistic_path(X, y, sample_weight=w, offset=o),
    "score": lambda model, *data: model.score(*data),
    "summary": lambda model, *data: model.summary(*data, weight_type="frequency"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", ["y", "sample_weight", "offset"])
def test_permuted_index_is_refused(call, name, frame, expected):
    data = dict(zip(["X", "y", "sample_weight", "offset"], select_arguments(frame), strict=True))
    data[name] = data[name][::-1]
    with pytest.raises(ValueError, match=rf"{name}\.loc\[X\.index\].*{name}\.to_numpy\(\)"):
        CALLS[call](expected, *data.values())


def test_permuted_index_is_refused_in_other_arguments(frame, expected):
    X, y, weights, offset = select_arguments(frame)
    with pytest.raises(ValueError, match="index of groups"):
        expected.summary(X, y, weights, offset, cov="cluster", groups=frame.key[::-1])
    with pytest.raises(ValueError, match="index of offset"):
        expected.predict_proba(X, offset[::-1])
    with pytest.raises(ValueError, match=r"sample_weight\.loc\[y\.index\]"):
        LogisticRegression().fit(X.to_numpy(), y, weights[::-1])
    with pytest.raises(ValueError, match="index of y"):
        LogisticRegressionCV(Cs=[1.0], cv=2).fit(X, y).score(X, y[::-1])


@pytest.mark.parametrize(
    "make_index",
    [
        lambda ids: ids.astype(str),
        lambda ids: ids // 7,
        lambda ids: ids.where(ids > 3),
        lambda ids: ids.astype("category"),
        lambda ids: pd.to_datetime(ids, unit="D"),
        lambda ids: ids.map(lambda value: value if value % 2 else str(value)),
        lambda ids: [ids // 7, ids % 7],
    ],
    ids=["text", "duplicates", "missing", "categories", "dates", "mixed", "two levels"],
)
def test_permutation_is_detected_in_any_index_type(make_index, frame):
    frame = frame.set_index(make_index(frame.id))
    with pytest.raises(ValueError, match="another order"):
        LogisticRegression().fit(frame[FEATURES].sort_values("a"), frame.y)


def test_permutation_is_detected_across_index_dtypes(frame):
    with pytest.raises(ValueError, match="another order"):
        LogisticRegression().fit(frame[FEATURES], frame.y.set_axis(frame.id.astype(float)))


def test_remedies_and_different_labels_are_accepted(frame):
    X = frame[FEATURES].sort_values("a")
    y = frame.y.loc[X.index]
    expected = LogisticRegression().fit(frame[FEATURES], frame.y)
    for labels in y, y.to_numpy(), y.set_axis(frame.index + 1), y.set_axis(frame.id.astype(str)):
        assert_same_model(LogisticRegression().fit(X, labels), expected)


@pytest.fixture(scope="module", params=["synchronous", "threads", "processes", "distributed"])
def scheduler_options(request):
    if request.param == "distributed":
        options = {
            "host": "127.0.0.1",
            "protocol": "tcp",
            "dashboard_address": None,
            "silence_logs": 50,
        }
        with Client(processes=False, n_workers=2, set_as_default=False, **options) as client:
            yield client.as_current, {"scheduler": client, "dataframe.shuffle.method": "p2p"}
    elif request.param == "processes":
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            yield contextlib.nullcontext, {"scheduler": "processes", "pool": pool}
    else:
        yield contextlib.nullcontext, {"scheduler": request.param}


@pytest.fixture
def scheduler(scheduler_options):
    make_context, config = scheduler_options
    with make_context(), dask.config.set(config):
        yield


def merge_keys(lazy):
    keys = dd.from_pandas(pd.DataFrame({"key": np.arange(50), "other": 1.0}), 3)
    return lazy.merge(keys, on="key", broadcast=False)


REORDERINGS = {
    "set_index": lambda lazy: lazy.set_index("key"),
    "shuffle": lambda lazy: lazy.shuffle("key", ignore_index=True),
    "merge": merge_keys,
    "sort_values": lambda lazy: lazy.sort_values("key").reset_index(drop=True),
    "sample": lambda lazy: lazy.sample(frac=1.0),
    "unseeded": lambda lazy: lazy.map_partitions(pd.DataFrame.sample, frac=1, ignore_index=True),
}


@pytest.mark.parametrize("reordering", REORDERINGS)
@pytest.mark.usefixtures("scheduler")
def test_reordered_dask_rows_keep_their_targets(reordering, frame, expected):
    lazy = REORDERINGS[reordering](dd.from_pandas(frame, 5))
    X = select_features_opaquely(lazy)
    data = X, lazy.y, lazy.weight.repartition(npartitions=2), lazy.offset
    assert_same_model(LogisticRegression(C=np.inf).fit(*data), expected)
    assert expected.score(*data) == pytest.approx(expected.score(*select_arguments(frame)))
    margins = expected.decision_function(X, lazy.offset).compute()
    assert_allclose(
        np.sort(margins), np.sort(expected.decision_function(frame[FEATURES], frame.offset))
    )


@pytest.mark.parametrize("by_name", [False, True])
def test_groups_come_from_the_same_shuffle(by_name, frame, expected):
    frame = frame.assign(firm=frame.id % 20)
    lazy = dd.from_pandas(frame, 5).set_index("key")
    data = (select_features_opaquely(lazy), *select_arguments(lazy)[1:])
    data = (lazy, "y", "weight", "offset") if by_name else data
    options = {"weight_type": "frequency"}
    table = expected.summary(*data, **options, groups="firm" if by_name else lazy.firm)
    reference = expected.summary(*select_arguments(frame), **options, groups=frame.firm)
    assert_allclose(table.std_err, reference.std_err, rtol=1e-6)


def score_with_two_predictions(estimator, X, y):
    return np.mean((estimator.predict(X) == y) * estimator.predict_proba(X).max(axis=1))


@pytest.mark.parametrize("scoring", [None, "neg_log_loss", "roc_auc", score_with_two_predictions])
def test_cross_validation_score_takes_one_pass(scoring, frame):
    model = LogisticRegressionCV(Cs=[1.0], cv=2, scoring=scoring).fit(frame[FEATURES], frame.y)
    lazy = REORDERINGS["unseeded"](dd.from_pandas(frame, 5))
    reference = get_scorer(scoring or "accuracy")(model, frame[FEATURES], frame.y)
    assert model.score(lazy, "y") == pytest.approx(reference)
    assert model.score(lazy[FEATURES], lazy.y) == pytest.approx(reference)
    query = duckdb.from_df(frame).order("random()")
    assert model.score(query, "y") == pytest.approx(reference)


@pytest.mark.parametrize(
    "select",
    [
        lambda lazy: (lazy[FEATURES].to_dask_array(), lazy.y.to_dask_array()),
        lambda lazy: (lazy[FEATURES], lazy.y.values),
        lambda lazy: (lazy[FEATURES], lazy.y.compute().to_numpy()),
        lambda lazy: (lazy[FEATURES].persist(), lazy.y),
        lambda lazy: (lazy[FEATURES].optimize(), lazy.y.optimize()),
    ],
    ids=["arrays", "values", "computed", "one persisted", "optimised"],
)
@pytest.mark.parametrize("reordering", ["set_index", "merge"])
def test_separate_shuffles_are_refused_unless_persisted(select, reordering, frame):
    lazy = REORDERINGS[reordering](dd.from_pandas(frame, 5))
    expected = LogisticRegression().fit(frame[FEATURES], frame.y)
    for method in LogisticRegression().fit, expected.score:
        with pytest.raises(ValueError, match=r"same Dask shuffle.*persist\(\)"):
            method(*select(lazy))
    assert_same_model(LogisticRegression().fit(*select(lazy.persist())), expected)


def test_separate_shuffles_are_refused_on_every_scheduler(frame, scheduler):
    lazy = merge_keys(dd.from_pandas(frame, 5))
    with pytest.raises(ValueError, match="same Dask shuffle"):
        LogisticRegression().fit(lazy[FEATURES].values, lazy.y.values)


def test_separate_shuffles_are_verified_by_a_unique_key(frame):
    X = dd.from_pandas(frame[[*FEATURES, "id"]], 5).set_index("id")
    y = dd.from_pandas(frame[["y", "id"]], 3).set_index("id").y
    expected = LogisticRegression().fit(frame[FEATURES], frame.y)
    assert_same_model(LogisticRegression().fit(X, y), expected)


@pytest.mark.parametrize(
    "select",
    [
        lambda frame: (dd.from_pandas(frame[FEATURES], 4), frame.y[::-1]),
        lambda frame: (dd.from_pandas(frame[::-1], 4, sort=False), dd.from_pandas(frame.y, 3)),
        lambda frame: (
            (lazy := dd.from_pandas(frame, 4)).map_partitions(lambda rows: rows[::-1]),
            lazy.y,
        ),
    ],
    ids=["y in memory", "across partitions", "within partitions"],
)
def test_permuted_dask_index_is_refused(select, frame, expected):
    X, column = select(frame)
    with pytest.raises(ValueError, match="index of y"):
        LogisticRegression().fit(X[FEATURES], column)
    with pytest.raises(ValueError, match="index of offset"):
        expected.predict(X, column).compute()


def test_equal_partition_counts_may_have_different_boundaries(frame, expected):
    X = dd.from_pandas(frame[FEATURES], 2).clear_divisions()
    other = dd.from_pandas(frame, 2).repartition(divisions=[0, 100, 599]).clear_divisions()
    reference = expected.predict(frame[FEATURES], frame.offset)
    assert_array_equal(expected.predict(X, other.offset).compute(), reference)
    assert expected.score(X, other.y, None, other.offset) == np.mean(reference == frame.y)


def test_unused_columns_are_not_read(frame):
    requests = []

    def read_partition(start, columns=None):
        requests.append(columns)
        return frame[columns or frame.columns][start : start + 300]

    lazy = dd.from_map(read_partition, [0, 300], meta=frame[:0])
    LogisticRegression().fit(lazy[FEATURES], lazy.y)
    assert requests == [["a", "b", "y"]] * 2


@pytest.mark.parametrize("name", ["chunks", "has_labels", "shape", "expr", "index", "nbytes"])
def test_dask_column_may_have_an_attribute_name(name, frame):
    frame = frame[[*FEATURES, "y"]].rename(columns={"a": name})
    lazy = dd.from_pandas(frame, 3)
    model = LogisticRegressionCV(Cs=[1.0], cv=2).fit(lazy, "y")
    X = frame.drop(columns="y")
    assert_same_model(model, LogisticRegression().fit(X, frame.y))
    assert model.score(lazy, "y") == pytest.approx(model.score(X, frame.y))
    assert_array_equal(model.predict(lazy).compute(), model.predict(X))


def test_null_in_arrow_labels_is_refused_with_dask_rows():
    labels = pa.array(["u", "v", None] * 4).dictionary_encode()
    with pytest.raises(ValueError, match="missing"):
        LogisticRegression().fit(da.ones((12, 1), chunks=4), pa.chunked_array([labels]))


@pytest.mark.parametrize("chunk_size", [None, 4, 3])
def test_masks_reach_each_partition(chunk_size):
    values = np.ma.masked_equal(np.arange(8) % 3, 0)
    column = da.from_array(values, chunk_size, asarray=False) if chunk_size else values
    X = da.zeros((8, 1), chunks=4)
    masks = map_partitions(
        lambda _, *columns: [each.mask for each in columns], Schema(1), X, column, column, column
    )
    assert_array_equal(np.hstack(list(masks)), [values.mask] * 3)
