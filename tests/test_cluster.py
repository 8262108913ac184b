"""Dask collections on a real cluster of worker processes."""

import gc
import itertools
import os
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, wait
from numpy.testing import assert_allclose, assert_array_equal

from fastlr import LogisticRegression, LogisticRegressionCV, SGDLogisticRegression
from fastlr.backends import open_backend
from fastlr.backends.partitions import cluster, opening
from tests.sources import KINDS, make_table
from tests.support import assert_same_model, make_data


@pytest.fixture(scope="module", autouse=True)
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as local_cluster,
        Client(local_cluster) as local_client,
    ):
        yield local_client


@pytest.fixture(scope="module")
def large_data():
    """Return X and y large enough to trigger subsampling, then both as Dask arrays."""
    X, y = make_data(60_000, 4)
    return X, y, da.from_array(X, (7000, 4)), da.from_array(y, 7000)


def wait_until(condition):
    deadline = time.monotonic() + 60  # turns a hang into a failure
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize("kind", ["dask array", "dask frame"])
@pytest.mark.parametrize(
    ("max_ordered_values", "gathered_bytes"), [(0, 0), (1 << 20, 0), (0, 1 << 20)]
)
def test_fit_and_score_match_in_memory(kind, max_ordered_values, gathered_bytes, monkeypatch):
    monkeypatch.setattr(opening, "GATHERED_BYTES", gathered_bytes)
    monkeypatch.setattr(cluster, "_MAX_ORDERED_VALUES", max_ordered_values)
    data = make_table(classes=3, categories=kind == "dask frame", extras=True)
    dask_data = KINDS[kind](data, None)
    data = data if kind == "dask frame" else data._replace(X=data.X.to_numpy())
    expected, model = (LogisticRegression().fit(*arguments) for arguments in (data, dask_data))
    assert_same_model(model, expected, tolerance=1e-6)
    assert model.score(*dask_data) == pytest.approx(expected.score(*data))


@pytest.mark.parametrize("scoring", ["neg_log_loss", "roc_auc"])
def test_cross_validation_matches_in_memory(large_data, scoring):
    expected, model = (
        LogisticRegressionCV(Cs=[0.01], cv=3, scoring=scoring, tol=1e-12).fit(*arguments)
        for arguments in (large_data[:2], large_data[2:])
    )
    assert model.scores_ == pytest.approx(expected.scores_)


def test_sgd_matches_in_memory(large_data):
    model = SGDLogisticRegression(learning_rate=0.1, shuffle=False, max_iter=2, tol=None)
    expected = model.fit(*large_data[:2]).coef_
    assert_allclose(model.fit(*large_data[2:]).coef_, expected, rtol=1e-10)


def test_fit_is_bitwise_identical_after_a_worker_dies(client, large_data, monkeypatch):
    expected = LogisticRegression().fit(*large_data[2:])
    pass_numbers = itertools.count(1)
    run_pass = cluster.ClusterExecutor._run_pass

    def kill_worker_in_second_pass(executor, reduce, task):
        killed_pid = None
        if next(pass_numbers) == 2:
            worker = min(min(workers) for workers in client.who_has(executor.futures).values())
            killed_pid = client.run(os.getpid, workers=[worker])[worker]
        return run_pass(
            executor,
            reduce,
            lambda *arguments: os._exit(1) if os.getpid() == killed_pid else task(*arguments),
        )

    original_pids = set(client.run(os.getpid).values())
    monkeypatch.setattr(cluster.ClusterExecutor, "_run_pass", kill_worker_in_second_pass)
    assert_array_equal(LogisticRegression().fit(*large_data[2:]).coef_, expected.coef_)
    assert wait_until(lambda: len(client.nthreads()) == 2)
    assert set(client.run(os.getpid).values()) != original_pids


def test_map_submits_one_multithreaded_task_per_worker(client, large_data, monkeypatch):
    submitted = []
    submit = client.submit
    with open_backend(
        *large_data[2:], None, class_weight=None, intercept=True, n_jobs=None
    ) as backend:
        assert backend.sample.n_rows < 0.15 * backend.n_rows
        wait(backend.partitions.futures)
        workers_by_key = client.who_has(backend.partitions.futures)
        monkeypatch.setattr(
            client, "submit", lambda *a, **k: submitted.append(a) or submit(*a, **k)
        )
        results = list(backend.map(lambda partition: (partition.rows.first_row, partition.n_jobs)))
        assert client.who_has(backend.partitions.futures) == workers_by_key
    assert results == [(first_row, 2) for first_row in range(0, 60_000, 7000)]
    assert len(submitted) == len({min(workers) for workers in workers_by_key.values()})


@pytest.mark.parametrize("should_fail", [False, True])
def test_workers_retain_only_user_persisted_data(client, should_fail):
    X, y = make_data(20_000)
    X[15_432, 1] = np.nan if should_fail else 0
    persisted = da.from_array(X, (5000, 4)).persist()
    wait(persisted)
    if should_fail:
        with pytest.raises(ValueError, match=r"block 3 of X.*NaN in column 1, first at row 432"):
            LogisticRegression().fit(persisted, da.from_array(y, 3000))
    else:
        LogisticRegression().fit(persisted, da.from_array(y, 3000))
    gc.collect()
    assert wait_until(lambda: len(set().union(*client.has_what().values())) == 4)
    assert_array_equal(persisted.compute(), X)


def test_rows_of_a_shuffled_frame_keep_their_labels():
    X, y = make_data(4000, 2, strength=3)
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(y=y, key=np.arange(4000) % 50)
    table = pd.DataFrame({"key": np.arange(50), "c": np.sin(np.arange(50))})
    merged = dd.from_pandas(frame, 4).merge(dd.from_pandas(table, 3), on="key", broadcast=False)
    expected = frame.merge(table, on="key")
    columns = ["a", "b", "c"]
    model = LogisticRegression().fit(merged[columns], merged["y"])
    assert_same_model(model, LogisticRegression().fit(expected[columns], expected["y"]))
    assert model.score(merged[columns], merged["y"]) == model.score(
        expected[columns], expected["y"]
    )


def test_local_scheduler_does_not_use_the_cluster(large_data, monkeypatch):
    monkeypatch.delattr(cluster, "ClusterExecutor")
    with dask.config.set(scheduler="threads"):
        model = LogisticRegression(tol=1e-12).fit(*large_data[2:])
    assert_same_model(model, LogisticRegression(tol=1e-12).fit(*large_data[:2]), tolerance=1e-5)
