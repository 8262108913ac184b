"""Partitioned input: subsampling, pass counts, lazy evaluation, error locations and cleanup."""

import tempfile

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from fastlr import LogisticRegression, SGDLogisticRegression, scan
from fastlr.backends import open_backend
from fastlr.backends.memory import MemoryBackend
from fastlr.backends.partitions import opening
from fastlr.io.chunks import ChunkStream
from tests import reference
from tests.sources import KINDS, limit_memory, make_table
from tests.support import assert_same_model, make_data

ROW_COUNT = 120_000
MEMORY_LIMIT = 400_000


def open_test_backend(X, y, weights=None, **options):
    return open_backend(X, y, weights, class_weight=None, intercept=True, n_jobs=None, **options)


def write_parquet_files(directory, frame, count=12):
    for index, rows in enumerate(np.array_split(np.arange(len(frame)), count)):
        frame.iloc[rows].to_parquet(directory / f"{index:02}.parquet", index=False)
    return scan(directory / "*.parquet")


@pytest.fixture(scope="module")
def large_data(tmp_path_factory):
    """Return a frame sorted by label, and its files."""
    X, y = make_data(ROW_COUNT, 4)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y).sort_values("y", ignore_index=True)
    return frame, write_parquet_files(tmp_path_factory.mktemp("large"), frame)


@pytest.fixture
def recorded_scans(monkeypatch):
    """Return a list that gains one item per pass over the files."""
    scans = []
    iterate = ChunkStream.__iter__
    monkeypatch.setattr(
        ChunkStream, "__iter__", lambda stream: scans.append(None) or iterate(stream)
    )
    return scans


def test_small_files_are_read_once(large_data, recorded_scans):
    frame, files = large_data
    with open_test_backend(files, "y") as backend:
        assert isinstance(backend, MemoryBackend)
    assert len(recorded_scans) == 1
    model = LogisticRegression().fit(files, "y")
    assert_array_equal(model.coef_, LogisticRegression().fit(frame[list("abcd")], frame.y).coef_)


def test_large_files_need_few_passes_and_the_gap_is_valid(large_data, recorded_scans):
    frame, files = large_data
    with limit_memory(MEMORY_LIMIT):
        model = LogisticRegression().fit(files, "y")
    assert len(recorded_scans) <= 5
    gap = reference.compute_relative_gap(model, frame[list("abcd")].to_numpy(), frame.y.to_numpy())
    assert gap <= model.gap_ <= model.tol


@pytest.mark.parametrize("kind", ["files", "dask"])
def test_subsample_is_bounded_uniform_and_keeps_rare_classes(kind, tmp_path):
    y = np.repeat([0, 1, 2], [ROW_COUNT // 2, ROW_COUNT // 2 - 30, 30])
    frame = pd.DataFrame({"row": np.arange(ROW_COUNT) * 1.0, "y": y, "w": np.arange(ROW_COUNT) % 3})
    X = write_parquet_files(tmp_path, frame) if kind == "files" else dd.from_pandas(frame, 7)
    folds = np.array([np.arange(ROW_COUNT) % 251, np.arange(ROW_COUNT) % 2], np.uint8)
    with limit_memory(MEMORY_LIMIT // 4), open_test_backend(X, "y", "w") as backend:
        sample = backend.with_folds(folds).sample_rows(ROW_COUNT, 20, np.random.default_rng(0))
        partition_folds = backend.with_folds(folds).map(
            lambda partition: partition.block.targets.folds
        )
        assert_array_equal(np.hstack(list(partition_folds)), folds)
    rows = sample.resident_table.read_dense_rows(slice(None))[:, 0].astype(int)
    targets = sample.block.targets
    factors = targets.class_weights[targets.labels]
    assert 0.8 < 32 * len(rows) / (MEMORY_LIMIT // 4) < 1.25
    assert factors.max() <= 1 / sample.sample_fraction
    assert_array_equal(rows[targets.labels == 2], frame.row[(y == 2) & (frame.w > 0)])
    assert_array_equal(targets.folds, folds[:, rows])
    assert_allclose(
        np.bincount(rows * 4 // ROW_COUNT, factors * targets.weights), ROW_COUNT / 4, rtol=0.12
    )


def test_nested_subsample_preserves_class_totals(random):
    y = np.arange(ROW_COUNT) % 100 == 7
    first = open_test_backend(np.zeros((ROW_COUNT, 1)), y).sample_rows(ROW_COUNT // 4, 100, random)
    block = first.sample_rows(ROW_COUNT // 40, 100, random).block
    targets = block.targets
    labels = targets.labels[block.order]
    assert_allclose(np.bincount(labels, targets.class_weights[labels]), np.bincount(y), rtol=0.2)


@pytest.mark.parametrize("memory_limit", [2000, 10**9], ids=["large", "small"])
@pytest.mark.parametrize("estimator", [LogisticRegression, SGDLogisticRegression])
@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("b", np.inf, "infinity in column 'b'"),
        ("w", -1.0, "sample_weight contains -1.0"),
        ("o", np.inf, "offset contains infinity"),
        ("y", 0.5, "y contains 0.5"),
    ],
)
def test_errors_name_the_file_and_row(
    estimator, memory_limit, column, value, message, tmp_path, monkeypatch
):
    monkeypatch.setattr("fastlr.io.chunks.CHUNK_BYTES", 8000)
    X, y = make_data(1500, 2)
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(y=y * 1.0, w=1.0, o=0.0)
    frame.loc[1444, column] = value
    files = write_parquet_files(tmp_path, frame, 3)
    with (
        limit_memory(memory_limit),
        pytest.raises(ValueError, match=rf"02.parquet.*{message}.* row 445"),
    ):
        estimator().fit(files, "y", "w", "o")


@pytest.mark.parametrize("should_fail", [False, True])
def test_temporary_files_are_closed(should_fail, tmp_path, monkeypatch):
    files = []
    create_file = tempfile.TemporaryFile
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda **k: files.append(create_file(**k)) or files[-1]
    )
    data = KINDS["csv"](make_table(), tmp_path)
    model = SGDLogisticRegression(
        learning_rate=1e9 if should_fail else 0.1, C=1e-3, max_iter=2, tol=None
    )
    with limit_memory():
        try:
            model.fit(*data)
        except ValueError:
            assert should_fail
    assert hasattr(model, "coef_") != should_fail
    assert [file.closed for file in files] == [True, True]


def test_scanned_columns_are_matched_by_name(tmp_path):
    X, y, *_ = make_table(categories=True)
    model = LogisticRegression().fit(X, y)
    files = write_parquet_files(tmp_path, X[X.columns[::-1]].assign(other="text", y=y), 3)
    assert_allclose(model.predict_proba(files), model.predict_proba(X))
    assert model.score(files, "y") == model.score(X, y)


@pytest.mark.parametrize("kind", ["parquet", "dask frame"])
def test_groups_column_is_a_feature_only_if_in_the_schema(kind, tmp_path):
    data = make_table(categories=True)
    X, y, *_ = KINDS[kind](data, tmp_path)
    with open_test_backend(X, y, groups="kind") as backend:
        assert_array_equal(backend.groups, data.X.kind)
        assert backend.schema.names.tolist() == list("abcd")
    schema = open_test_backend(data.X, data.y).schema
    with open_test_backend(X, y, groups="kind", schema=schema) as backend:
        assert_array_equal(backend.groups, data.X.kind)
        assert backend.schema.has_same_columns(schema)


@pytest.mark.parametrize(("line", "row"), [("1 1:2", [2, 0, 0, 0]), ("0 4:1 9:5", [0, 0, 0, 1])])
@pytest.mark.filterwarnings("ignore:.*indices beyond")
def test_libsvm_rows_are_resized_to_the_feature_count(line, row, tmp_path):
    model = LogisticRegression().fit(*make_data())
    (tmp_path / "new.svm").write_text(line)
    assert_allclose(model.predict_proba(scan(tmp_path / "new.svm")), model.predict_proba([row]))


def test_repeated_partial_fit_on_files_matches_in_memory(tmp_path):
    X, y, *_ = make_table(categories=True)
    files = write_parquet_files(tmp_path, X.assign(y=y), 3)
    options = {"learning_rate": 1e-4, "shuffle": False}
    model = SGDLogisticRegression(**options)
    expected = SGDLogisticRegression(**options)
    for _ in range(2):
        with limit_memory():
            model.partial_fit(files, "y", classes=[0, 1, 2, 3])
        expected.partial_fit(X, y, classes=[0, 1, 2, 3])
    assert_same_model(model, expected, tolerance=1e-10)


def test_noise_is_added_once_per_full_batch():
    X = da.zeros((8, 5000), chunks=(2, 5000))
    y = np.arange(8) % 2
    model = SGDLogisticRegression(C=np.inf, learning_rate=0.5, noise=0.3, batch_size=None)
    model.set_params(max_iter=4, tol=None, random_state=0).fit(X, y)
    assert model.coef_.std() == pytest.approx(0.5 * 0.3 * np.sqrt(4), rel=0.04)


def make_unknown_chunk_sizes(X, y):
    X = da.from_array(X, (70, 3))
    y = da.from_array(y, 70)
    return X[X[:, 0] < np.inf], y[y < 2]


@pytest.mark.parametrize(
    "convert",
    [
        make_unknown_chunk_sizes,
        lambda X, y: (da.from_array(X, 70), list(y)),
        lambda X, y: (da.from_array(X, (70, 4)).map_blocks(scipy.sparse.csr_array), y),
        lambda X, y: (dd.from_pandas(pd.DataFrame(X), 4), dd.from_pandas(pd.Series(y), 3)),
        lambda X, y: (dd.from_pandas(pd.DataFrame(X), 4).to_dask_array(), da.from_array(y, 75)),
    ],
    ids=["unknown sizes", "y in memory", "sparse blocks", "other partitions", "from a frame"],
)
def test_rows_are_matched_by_position(convert):
    X, y = make_data()
    dask_data = convert(X, y)
    expected = LogisticRegression().fit(X, y, 2.0)
    model = LogisticRegression().fit(*dask_data, 2.0)
    assert_same_model(model, expected)
    assert_array_equal(model.predict(dask_data[0]).compute(), expected.predict(X))
    assert model.score(*dask_data) == expected.score(X, y)


@pytest.mark.parametrize("as_frame", [False, True])
def test_fit_computes_each_block_once_and_predict_is_lazy(as_frame):
    X, y = make_data()
    computed = []
    values = da.from_array(np.c_[X, y], (100, 5)).map_blocks(
        lambda block: computed.append(None) or block, meta=X[:0]
    )
    dask_data = values[:, :4], values[:, 4], None, values[:, 0]
    if as_frame:
        frame = dd.from_dask_array(values, columns=list("abcdy"))
        dask_data = frame[list("abcd")], frame.y, None, frame.a
    model = LogisticRegression().fit(*dask_data)
    assert len(computed) == 3
    result = model.predict_proba(dask_data[0], offset=dask_data[3])
    assert (len(computed), result.shape[1]) == (3, 2)
    expected = LogisticRegression().fit(X, y, offset=X[:, 0]).predict_proba(X, offset=X[:, 0])
    assert_allclose(result.compute(), expected)


def test_partitions_may_have_different_categories():
    X, y, *_ = make_table(categories=True)
    labels = np.array(["no", "yes", "maybe"])[y]
    frame = dd.from_pandas(X.assign(y=labels), 5).astype({"kind": "category", "y": "category"})
    model = LogisticRegression().fit(frame, "y")
    expected = LogisticRegression().fit(X, labels)
    assert_same_model(model, expected, tolerance=1e-5)
    assert_array_equal(model.predict(frame.drop(columns="y")).compute(), expected.predict(X))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda X, y: (X, y[:-1]), "inconsistent numbers of samples: 300 and 299"),
        (lambda X, y: (X, None), "y is None"),
        (lambda X, y: (X, y, None, y.mean()), "offset has no rows"),
        (lambda X, y: (X, y, dd.from_dask_array(y).mean()), "sample_weight has no rows"),
        (lambda X, y: (X, "y"), "no column 'y'"),
        (lambda X, y: (dd.from_dask_array(X), "y"), "no column 'y'"),
        (lambda X, y: (X[:, 0], y), "two-dimensional"),
        (lambda X, y: (X[:0], y[:0]), "no rows"),
        (lambda X, y: (X, 0 * y), "one class"),
        (lambda X, y: (X, y, 0 * y), "non-zero weight"),
        (lambda X, y: (X, y, None, X), "offset needs one value a row"),
        (lambda X, y: (X * 1e308, y), "block 0 of X.*infinity"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_invalid_dask_collections_raise(transform, message):
    X, y = make_data()
    with pytest.raises(ValueError, match=message):
        LogisticRegression().fit(*transform(da.from_array(X, 100), da.from_array(y, 100)))


def test_missing_columns_raise_before_computing():
    X, y, *_ = make_table(categories=True)
    with pytest.raises(ValueError, match="now missing:\n- kind"):
        LogisticRegression().fit(X, y).predict(dd.from_pandas(X.drop(columns="kind"), 2))


@pytest.mark.parametrize("missing", ["drop", "indicator"])
def test_small_dask_input_becomes_one_backend(missing, monkeypatch):
    monkeypatch.setattr(opening, "GATHERED_BYTES", 1 << 20)
    data = make_table(categories=True, extras=True)
    data.X.loc[::17, "b"] = np.nan
    blocks = KINDS["dask frame"](data, None)
    with open_backend(*blocks, missing=missing) as backend:
        assert isinstance(backend, MemoryBackend)
    model = LogisticRegression(missing=missing, tol=1e-12).fit(*blocks)
    assert_same_model(model, LogisticRegression(missing=missing, tol=1e-12).fit(*data))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_small_dask_input_names_the_block_of_a_bad_value(value, monkeypatch):
    monkeypatch.setattr(opening, "GATHERED_BYTES", 1 << 20)
    X, y = make_data(400)
    X[234, 1] = value
    with pytest.raises(ValueError, match=r"block 2 of X.* column 1, first at row 34"):
        LogisticRegression().fit(da.from_array(X, (100, -1)), y)
