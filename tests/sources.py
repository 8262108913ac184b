"""One data set converted to every input type, in partitions of uneven size."""

import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

import fastlr
from fastlr.backends.partitions import epochs, opening
from tests.devices import to_strict
from tests.support import draw_labels

PARTITION_BOUNDARIES = (0, 0, 0.02, 0.3, 0.3, 0.55, 0.99, 1)  # empty, small and large partitions


class Data(NamedTuple):
    """The arguments of ``fit``."""

    X: Any
    y: Any
    sample_weight: Any = None
    offset: Any = None


def make_table(rows=3000, classes=3, categories=False, extras=False):
    """Return rows sorted by label.

    The last class, the last level and the nonzeros of column "d" occur only in the last partition.
    `extras` adds offsets and sample weights; the first non-empty partition has zero weight.
    """
    random = np.random.default_rng(classes)
    values = random.normal(size=(rows, 4))
    level_codes = random.integers(3, size=rows)
    coef = random.normal(size=(5, max(classes - 1, 2)))
    y = draw_labels(np.c_[values[:, :3], level_codes == 1, level_codes == 2] @ coef, random)
    order = np.argsort(y, kind="stable")
    is_tail = np.arange(rows) >= 0.995 * rows
    values = values[order]
    level_codes = level_codes[order]
    y = y[order]
    y[is_tail] = random.choice([0, classes - 1], is_tail.sum())
    X = pd.DataFrame(values * [1, 100, 0.01, 1] + [0, 0, 50, 0], columns=list("abcd"))
    X["d"] *= is_tail
    if categories:
        levels = np.array(["red", "green", "blue", "amber"])
        X.insert(1, "kind", levels[np.where(is_tail, 3, level_codes)])
    if not extras:
        return Data(X, y)
    weights = random.integers(3, size=rows) * (np.arange(rows) >= 0.02 * rows) * 1.5
    return Data(X, y, weights, random.normal(size=rows if classes == 2 else (rows, classes)) / 2)


def _list_partition_slices(row_count):
    boundaries = (np.array(PARTITION_BOUNDARIES) * row_count).astype(int)
    return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]


def join_arguments(data):
    """Return `data` as one frame, and the column names for y, sample_weight and offset."""
    frame = data.X.assign(label=data.y)
    names = ["label", None, None]
    if data.sample_weight is not None:
        frame["weight"] = data.sample_weight
        names[1] = "weight"
    if data.offset is not None:
        offsets = data.offset.reshape(len(frame), -1)
        names[2] = [f"offset{k}" for k in range(offsets.shape[1])]
        frame[names[2]] = offsets
    return frame, names


def _make_file_converter(suffix, write):
    def convert(data, directory):
        frame, names = join_arguments(data)
        for index, rows in enumerate(_list_partition_slices(len(frame))):
            write(frame[rows], directory / f"part{index}.{suffix}")
        return Data(fastlr.scan(directory / f"*.{suffix}"), *names)

    return convert


def _to_libsvm(data, directory):
    for index, rows in enumerate(_list_partition_slices(len(data.y))):
        (path := directory / f"part{index}.svm").touch()
        if len(data.y[rows]):
            dump_svmlight_file(data.X[rows].to_numpy(), data.y[rows], str(path), zero_based=False)
    return Data(fastlr.scan(directory / "*.svm"), None)


def _to_dask_array(data, directory):
    """Chunk X along both axes, and the other arguments at different row boundaries."""
    import dask.array as da

    lengths = tuple(rows.stop - rows.start for rows in _list_partition_slices(len(data.y)))
    others = (None if values is None else da.from_array(values, 777) for values in data[1:])
    return Data(da.from_array(data.X.to_numpy(), (lengths, 3)), *others)


def _to_dask_frame(data, directory):
    import dask.dataframe as dd

    frame, names = join_arguments(data)
    partitions = [frame[rows] for rows in _list_partition_slices(len(frame))]
    return Data(dd.from_map(pd.DataFrame.copy, partitions, meta=frame[:0]), *names)


def _make_memory_converter(convert):
    return lambda data, directory: data._replace(X=convert(data.X))


def _to_polars(frame):
    import polars as pl

    return pl.from_pandas(frame)


KINDS = {
    "dense": _make_memory_converter(np.ascontiguousarray),
    "column-major": _make_memory_converter(np.asfortranarray),
    "sparse": _make_memory_converter(lambda frame: scipy.sparse.csr_array(frame.to_numpy())),
    "pandas": _make_memory_converter(pd.DataFrame.copy),
    "polars": _make_memory_converter(_to_polars),
    "parquet": _make_file_converter(
        "parquet", lambda frame, path: frame.to_parquet(path, index=False)
    ),
    "csv": _make_file_converter("csv", lambda frame, path: frame.to_csv(path, index=False)),
    "libsvm": _to_libsvm,
    "dask array": _to_dask_array,
    "dask frame": _to_dask_frame,
}
"""Converters ``(data, directory) -> Data`` from in-memory data to each input type."""


def _to_device(data, directory):
    return Data(*(None if values is None else to_strict(values) for values in data))


EXACT_KINDS = KINDS | {"device": _to_device}
"""Also the input types that gradient descent does not support."""

NAMED_COLUMN_KINDS = {"pandas", "polars", "parquet", "csv", "dask frame"}


@contextlib.contextmanager
def limit_memory(budget=20_000):
    """Lower the memory limits to `budget` bytes, so that small data stays partitioned."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "RESIDENT_BYTES", budget)
        patch.setattr(opening, "GATHERED_BYTES", 0)
        patch.setattr(opening, "_SPARSE_ALLOWANCE", 1)
        patch.setattr(opening, "SAMPLE_BYTES", budget)
        patch.setattr(epochs, "BUCKET_BYTES", 10 * budget)
        yield
