"""Fitting and predicting on Dask arrays and frames."""

__lazy_modules__ = ["fastlr.backends.partitions.cluster", "pandas"]  # Dask's arrays need neither

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from dask.task_spec import Task

from fastlr.backends.interface import Backend, BackendOptions
from fastlr.backends.partitions.cluster import ClusterExecutor
from fastlr.backends.partitions.dask_blocks import AlignedBlocks, concatenate_blocks
from fastlr.backends.partitions.dask_graphs import is_frame, prepare_arguments
from fastlr.backends.partitions.dask_tasks import gather_results, get_client
from fastlr.backends.partitions.executor import LocalExecutor, PartitionExecutor
from fastlr.backends.partitions.opening import open_partitions, sample_resident
from fastlr.data import Schema
from fastlr.data.list_columns import count_list_lengths
from fastlr.errors import InputError, add_error_location
from fastlr.io import Chunk


def open_backend(
    X: Any, y: Any, sample_weight: Any, offset: Any, options: BackendOptions
) -> Backend:
    """Compute the blocks once, and keep them until the backend is closed."""
    names = options.schema and options.schema.names
    arguments = prepare_arguments(
        X, names, y=y, sample_weight=sample_weight, offset=offset, groups=options.groups
    )
    aligned = AlignedBlocks(arguments, should_persist=True)
    chunks = list(itertools.compress(aligned.list_chunks(), aligned.row_counts or ()))
    if not chunks:
        raise InputError("X has no rows.")
    results = aligned.graph.submit([*chunks, *aligned.blocks.get("groups", ())])
    with contextlib.ExitStack() as resources:
        executor = _make_executor(results[: len(chunks)], resources)
        if groups := gather_results(results[len(chunks) :]):
            options = options._replace(groups=concatenate_blocks(groups))
        return open_partitions(executor, sample_resident, options, resources)


def _make_executor(chunks: list[Any], resources: contextlib.ExitStack) -> PartitionExecutor:
    """Return an executor that works in the processes that hold the `chunks`."""
    if not (client := get_client()):
        return LocalExecutor(chunks)
    executor = ClusterExecutor(client, chunks)
    resources.callback(executor.release)
    return executor


def map_partitions(
    function: Callable[..., Any], schema: Schema, X: Any, y: Any, sample_weight: Any, offset: Any
) -> list[Any]:
    """Return ``function(X, y, sample_weight, offset)`` for each block that has rows."""
    arguments = prepare_arguments(X, schema.names, y=y, sample_weight=sample_weight, offset=offset)
    aligned = AlignedBlocks(arguments)
    by_block = gather_results(aligned.graph.submit(_map_lazily(function, aligned, None)))
    results = [result for result in by_block if result is not None]
    if not results:
        raise InputError("X has no rows.")
    return results


def predict_partitions(
    function: Callable[..., np.ndarray], schema: Schema, X: Any, offset: Any
) -> Any:
    """Return the rows of ``function(X, None, None, offset)`` as a lazy Dask array."""
    arguments = prepare_arguments(X, schema.names, offset=offset)
    empty_result = function(_make_example_row(arguments["X"], schema), None, None, None)[:0]
    aligned = AlignedBlocks(arguments)
    tasks = _map_lazily(function, aligned, empty_result)
    row_counts: list[Any] = aligned.row_counts or [np.nan] * len(tasks)
    return aligned.graph.to_array(tasks, row_counts, empty_result)


def _map_lazily(
    function: Callable[..., Any], aligned: AlignedBlocks, empty_result: Any
) -> list[Any]:
    shared = aligned.graph.add_constant(function)
    return [
        Task(None, _call_on_chunk, shared, chunk, empty_result) for chunk in aligned.list_chunks()
    ]


def _call_on_chunk(function: Callable[..., Any], chunk: Chunk, empty_result: Any) -> Any:
    with add_error_location(chunk.file_name):
        return function(*chunk[:4]) if chunk.X.shape[0] else empty_result


def _make_example_row(X: Any, schema: Schema) -> Any:
    """Return a row with the columns of X, to find the result's dtype and any column mismatch."""
    if not is_frame(X):
        return np.zeros((1, X.shape[1]))
    names = X.columns if schema.names is None else schema.names
    values = {names[index]: levels[0] for index, levels in schema.levels.items()}
    for name, length in count_list_lengths(names, X.columns).items():
        values[name] = np.zeros(length)
    return pd.DataFrame([[values.get(name, 0.0) for name in X.columns]], columns=X.columns)
