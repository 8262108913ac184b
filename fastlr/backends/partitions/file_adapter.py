"""Fitting and predicting on the chunks of files, queries and streams."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastlr.backends.interface import Backend, BackendOptions
from fastlr.backends.partitions.executor import LocalExecutor
from fastlr.backends.partitions.opening import open_partitions, sample_stream
from fastlr.data import Schema
from fastlr.data.groups import stack_groups
from fastlr.errors import InputError, Parameter, add_error_location
from fastlr.io import report_unusable_columns, to_scan


def open_backend(
    X: Any, y: Any, sample_weight: Any, offset: Any, options: BackendOptions
) -> Backend:
    """Take the first scan. The files stay open only if they do not fit in memory."""
    if options.target_type == "classes" and isinstance(y, list | tuple):
        raise InputError(
            t"With a scan, {Parameter('y')} must be the name of a column. For a list of names, "
            t"set {Parameter('target_type')}."
        )
    scan = to_scan(X)
    names = [options.groups] if isinstance(options.groups, str) else options.groups
    if isinstance(names, list) and len(names) in (1, 2) and all(isinstance(n, str) for n in names):
        scan = scan.pin_rows()  # the groups are read in a pass of their own
        options = options._replace(groups=stack_groups([_read_groups(scan, n) for n in names]))
        scan = scan.with_options(exclude=(*scan.options.exclude, *names))
    scan = scan if options.schema is None else scan.match_schema(options.schema)
    with (
        report_unusable_columns(scan, y, sample_weight, offset),
        contextlib.ExitStack() as resources,
    ):
        stream = resources.enter_context(scan.open(y, sample_weight, offset))
        chunks = LocalExecutor(lambda: (chunk for chunk in stream if chunk.X.shape[0]))
        backend = open_partitions(chunks, sample_stream, options, resources)
    if options.schema is None:
        backend.schema.is_zero_based = bool(scan.options.zero_based)
    return backend


def _read_groups(scan: Any, name: str) -> np.ndarray:
    """Read a column of labels, as categories if they are dates or numerals in text."""
    try:
        return read_column(scan, name)
    except InputError:
        return read_column(scan.with_options(categorical=(*scan.options.categorical, name)), name)


def map_partitions(
    function: Callable[..., Any], schema: Schema, X: Any, *columns: Any
) -> Iterator[Any]:
    """Yield ``function(X, y, weights, offset)`` for each chunk; `columns` name the last three."""
    scan = to_scan(X).with_options(keeps_empty_rows=columns[0] is None)  # one prediction per record
    with contextlib.closing(scan.match_schema(schema).read(*columns)) as chunks:
        for chunk in chunks:
            if chunk.X.shape[0]:
                with add_error_location(chunk.file_name, chunk.first_row):
                    yield function(*chunk[:4])


def predict_partitions(
    function: Callable[..., np.ndarray], schema: Schema, X: Any, offset: Any
) -> np.ndarray:
    """Concatenate the results of `map_partitions`."""
    return np.concatenate(list(map_partitions(function, schema, X, None, None, offset)))


def read_column(X: Any, column: Any) -> np.ndarray:
    """Return the values of a named `column`, or those given. None is the labels of LIBSVM files."""
    if not isinstance(column, str | None):
        return np.asarray(column)
    scan = to_scan(X).with_options(validates_labels=False, problems={})  # the fit checks both
    with contextlib.closing(scan.read(column)) as chunks:
        return np.concatenate([np.array(chunk.y) for chunk in chunks])
