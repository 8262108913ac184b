"""Selecting columns from Dask collections, so that all of them come from one computation.

Optimised one by one, collections that share an operation each get their own copy of it. A shuffle
then runs twice, and returns its rows in two different orders. Unoptimised graphs share their keys.
"""

__lazy_modules__ = ["dask.dataframe.dask_expr", "dask.dataframe.dask_expr._expr"]  # need pandas

import collections
import numbers
import re
from typing import Any

import dask
import dask.array
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import Projection, are_co_aligned

from fastlr.data.list_columns import find_source_columns
from fastlr.errors import Argument, Column, InputError

type Arguments = dict[str, Any]
"""X, then those of y, sample_weight, offset and groups that are not None, by parameter name."""

# The tasks that return rows in their order of arrival. The task-based shuffle is deterministic.
_UNORDERED_TASK_NAME = re.compile(r"diskshuffle|p2pshuffle|hashjoinp2p")


def is_frame(values: Any) -> bool:
    """Tell whether `values` is a Dask frame or series, whose columns may shadow any attribute."""
    return dask.is_dask_collection(values) and not isinstance(values, dask.array.Array)


def prepare_arguments(X: Any, feature_names: Any, **columns: Any) -> Arguments:
    """Return X and the `columns`, with names resolved, whole rows per block and a shared graph.

    A frame may have more columns than a fitted model, so its `feature_names` are selected too.
    """
    if getattr(X, "ndim", None) != 2:
        raise InputError("X must be a two-dimensional Dask array or a Dask frame.")
    arguments = {"X": X} | {name: values for name, values in columns.items() if values is not None}
    excluded = []
    for name, values in columns.items():
        if getattr(values, "ndim", None) == 0 and not isinstance(values, numbers.Real | str):
            raise InputError(t"{Argument(name)} has no rows. Pass a number, or a value per row.")
        if column_names := _list_column_names(X, values):
            arguments[name] = X[values]
            excluded += column_names
    has_features = is_frame(X) and feature_names is not None
    sources = find_source_columns(feature_names, X.columns) if has_features else []
    if has_features and set(sources) <= set(X.columns):
        arguments["X"] = X[sources]
    elif excluded:
        arguments["X"] = X[[name for name in X.columns if name not in excluded]]
    for name, values in arguments.items():
        if isinstance(values, dask.array.Array) and values.numblocks[1:] > (1,):
            arguments[name] = values.rechunk({1: -1})
    return arguments | _optimise_jointly(arguments)


def _list_column_names(X: Any, values: Any) -> list[str]:
    """Return the columns of X that `values` names; none if it holds data."""
    if isinstance(values, str):
        if not is_frame(X):
            raise InputError(t"A Dask array has no column {Column(values)}; pass the values.")
        if values not in X.columns:
            raise InputError(t"X has no column {Column(values)}; it has {list(X.columns)}.")
        return [values]
    if not (is_frame(X) and isinstance(values, list) and len(values) <= len(X.columns)):
        return []
    return values if all(isinstance(name, str) and name in X.columns for name in values) else []


def _optimise_jointly(arguments: Arguments) -> Arguments:
    """Return the frames, if they can be optimised without duplicating any operation."""
    frames = {name: values for name, values in arguments.items() if is_frame(values)}
    if not frames:
        return {}
    original = dask.base.collections_to_expr(list(frames.values()))
    simplified = original.simplify()  # skips unused columns, but may copy a shuffle to do so
    counts = collections.Counter(map(type, original.walk()))
    added = collections.Counter(map(type, simplified.walk())) - counts
    if added.keys() & counts.keys() - {Projection}:
        return {}
    return dict(zip(frames, map(new_collection, simplified.operands), strict=True))


def has_same_partitions(X: Any, values: Any) -> bool:
    """Tell whether both are frames that derive, partition by partition, from the same frame."""
    return is_frame(X) and is_frame(values) and are_co_aligned(X.expr, values.expr)


def find_unordered_shuffles(values: Any) -> set[str]:
    """Return the names of the shuffles that make the row order of `values` vary between runs."""
    if not dask.is_dask_collection(values):
        return set()
    names = {str(key[0]) for key in values.__dask_graph__() if isinstance(key, tuple)}
    return set(filter(_UNORDERED_TASK_NAME.search, names))
