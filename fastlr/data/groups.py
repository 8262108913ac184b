"""The argument `groups` of a summary: one column of cluster labels, or two."""

from typing import Any

import numpy as np

from fastlr.data.columns import to_frame
from fastlr.data.nulls import to_array
from fastlr.data.targets import encode_groups
from fastlr.errors import Argument, InputError


def stack_groups(columns: list[Any]) -> np.ndarray:
    """Join several columns into shape (row, column), as objects if their dtypes differ."""
    arrays = list(map(to_array, columns))
    if len(arrays) == 1:
        return arrays[0]
    if len({array.shape for array in arrays}) > 1:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise InputError(t"The columns of {Argument('groups')} differ in shape: {shapes}.")
    if len({array.dtype for array in arrays}) > 1:
        arrays = [array.astype(object) for array in arrays]
    return np.ma.column_stack(arrays)


def read_groups(groups: Any) -> np.ndarray | None:
    """Convert as `to_array` does, but allow frames whose columns have no common dtype."""
    if groups is None:
        return None
    if (frame := to_frame(groups)) is not None and frame.columns:
        return stack_groups([column.to_native() for column in frame.iter_columns()])
    return to_array(groups)


def encode_clusterings(groups: np.ndarray | None, row_count: int) -> list[np.ndarray]:
    """Return each row's cluster, numbered from 0, for each column of `groups`."""
    if groups is None:
        return []
    if groups.shape == (row_count, 2):
        return [encode_groups(column, row_count) for column in groups.T]
    if groups.shape[:1] == (row_count,) and groups.size != row_count:
        raise InputError(
            t"{Argument('groups')} must have one or two columns; its shape is {groups.shape}."
        )
    return [encode_groups(groups, row_count)]
