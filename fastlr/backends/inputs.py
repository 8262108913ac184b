"""Where X enters: validation, and the choice of the adapter for its kind of storage.

Nothing is validated again after this, except NaN and infinity in X: the first reduction detects
those, which saves a pass.
"""

__lazy_modules__ = ["fastlr.backends.partitions.dask_adapter"]  # Dask is optional

import contextlib
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np

import fastlr.backends.partitions.dask_adapter
from fastlr.backends.array_api.backend import choose_backend_type
from fastlr.backends.encoding import RawRows, build_schema, drop_empty_columns, name_missing_counts
from fastlr.backends.interface import Backend, BackendOptions
from fastlr.backends.memory import SharedMetadata
from fastlr.backends.partitions import file_adapter
from fastlr.backends.rows import NO_OFFSETS, EncodedRows
from fastlr.backends.statistics import read_dropped
from fastlr.data import (
    ColumnUsage,
    Schema,
    SchemaBuilder,
    detach_array,
    find_missing,
    get_device,
    is_on_device,
    move_arguments_to_host,
    narrow_labels,
    require_positive_weight,
)
from fastlr.data.alignment import require_same_row_order
from fastlr.data.groups import read_groups
from fastlr.io import is_scannable

_NO_CONTEXT = contextlib.nullcontext()

type RowFunction = Callable[[Any, Any, Any, Any], Any]
"""A function of X, y, the sample weights and the offset, all in memory."""


def get_input_adapter(X: Any) -> Any:
    """Return the module that reads a partitioned X, or None if X is in memory."""
    if isinstance(X, np.ndarray):
        return None
    if is_scannable(X):
        return file_adapter
    return fastlr.backends.partitions.dask_adapter if hasattr(type(X), "__dask_graph__") else None


def is_partitioned(X: Any) -> bool:
    """Tell whether the rows of X are in files or in a Dask collection."""
    return get_input_adapter(X) is not None


def open_backend(X: Any, y: Any, sample_weight: Any, offset: Any = None, **fields: Any) -> Backend:
    """Validate training data, and return it as a context manager. See `BackendOptions`."""
    options = BackendOptions(**fields)
    adapter = get_input_adapter(X)
    if adapter:
        backend = adapter.open_backend(X, y, sample_weight, offset, options)
    else:
        with _activate_device(X):
            backend = _open_in_memory(X, y, sample_weight, offset, options)
    if backend.dropped_count and np.shape(backend.groups)[:1] == (backend.n_rows,):
        backend.groups = _fill_dropped_groups(backend.groups, read_dropped(backend))
    return backend


def _activate_device(X: Any) -> contextlib.AbstractContextManager[None]:
    return get_device(detach_array("X", X)).activate() if is_on_device(X) else _NO_CONTEXT


def _fill_dropped_groups(groups: Any, is_dropped: np.ndarray) -> np.ndarray:
    """Give each dropped row that lacks a group that of the first complete row."""
    is_replaced = is_dropped & find_missing(groups).reshape(len(groups), -1).any(axis=1)
    return groups[np.where(is_replaced, is_dropped.argmin(), np.arange(len(groups)))]


def _prepare_arguments(X: Any, **arguments: Any) -> list[Any]:
    """Check the `arguments` that have an entry per row of X, and return them on the host."""
    require_same_row_order(X=X, **arguments)
    return move_arguments_to_host(X, **arguments)


def _open_in_memory(
    X: Any, y: Any, sample_weight: Any, offset: Any, options: BackendOptions
) -> Any:
    y, label_dtype = narrow_labels(y) if options.target_type == "classes" else (y, None)
    y, sample_weight, offset, groups = _prepare_arguments(
        X, y=y, sample_weight=sample_weight, offset=offset, groups=options.groups
    )
    raw = RawRows.from_options((X, y, sample_weight, offset), options)
    classes, labels, counts = raw.encode_labels(options.classes)
    if label_dtype is not None and options.classes is None:
        classes = classes.astype(label_dtype)
    rows = EncodedRows(
        raw.table, labels, raw.weights, NO_OFFSETS, is_dropped=raw.is_dropped, matrix=raw.matrix
    )
    counts, totals = rows.sum_by_class(counts)
    require_positive_weight(totals, raw.dropped_count, options.target_type)
    schema = options.schema or build_schema(
        SchemaBuilder.from_table(raw.table, raw.is_dropped), raw.columns, options.missing
    )
    if options.adds_levels:
        schema = SchemaBuilder.from_table(raw.table, raw.is_dropped).extend_schema(schema)
    schema = drop_empty_columns(schema, ColumnUsage.from_matrix(raw.table.sparse), options)
    rows.table = raw.encode_table(schema, options.handle_unknown)
    metadata = SharedMetadata.from_rows(rows, classes, totals, options)
    rows.offsets = raw.encode_offsets(len(classes))
    schema = replace(schema, n_features=raw.table.n_features, names=raw.table.names)
    return metadata.make_backend(
        rows,
        (counts, totals),
        choose_backend_type(rows.table),
        schema=schema,
        groups=read_groups(groups),
        dropped_count=raw.dropped_count,
        missing_counts=raw.columns and name_missing_counts(schema, raw.columns, raw.target_counts),
    )


def map_partitions(
    function: RowFunction, schema: Schema, X: Any, y: Any, sample_weight: Any, offset: Any
) -> Generator[Any]:
    """Yield the result of `function` for each partition, on the columns of a model's `schema`."""
    if adapter := get_input_adapter(X):
        yield from adapter.map_partitions(function, schema, X, y, sample_weight, offset)
    else:
        arguments = _prepare_arguments(X, y=y, sample_weight=sample_weight, offset=offset)
        with _activate_device(X):
            result = function(X, *arguments)
        yield result


def predict_partitions(function: RowFunction, schema: Schema, X: Any, offset: Any) -> Any:
    """Concatenate results that have one entry per row. For Dask, the result is a lazy array."""
    if adapter := get_input_adapter(X):
        return adapter.predict_partitions(function, schema, X, offset)
    if offset is not None:
        (offset,) = _prepare_arguments(X, offset=offset)
    with _activate_device(X):
        return function(X, None, None, offset)
