"""The forms in which X reaches the kernels, and how rows of it are loaded into a tile.

A design has a dense part and a sparse part. A tile is a few rows of the dense part, centred and
scaled, as float64, after a column of ones. Everything after the load sees only tiles, so it is
written once for every layout and dtype.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlr.interfaces import COLUMN_DTYPES
from fastlr.kernels.runtime import (
    LANES,
    Function,
    gather_block,
    gather_row,
    is_array_type,
    jit_inline,
    jit_unit_overload,
    load,
    load_masked,
    multiply_add,
    prefetch,
    round_up,
    select_nan,
    store,
    view_as_row,
)
from fastlr.kernels.sparse import CsrArrays

_MIN_WIDE_ROW_BYTES = 512
_PREFETCH_DISTANCE = 32  # rows


class ColumnPointers(NamedTuple):
    """Separate contiguous columns, one entry per tile column. Their owner keeps them alive."""

    addresses: np.ndarray
    dtype_indices: np.ndarray  # indices into COLUMN_DTYPES

    @classmethod
    def from_columns(cls, columns: list[np.ndarray]) -> ColumnPointers:
        # The ones and the padding may read any column, as their scale is zero.
        columns = [columns[0], *columns]
        columns += [columns[0]] * (round_up(len(columns)) - len(columns))
        return cls(
            np.array([column.ctypes.data for column in columns], np.int64),
            np.array([COLUMN_DTYPES.index(column.dtype) for column in columns], np.int64),
        )


class DesignMatrix(NamedTuple):
    """The columns ``[1, dense, sparse]``."""

    dense: Any  # a C-ordered matrix, or ColumnPointers
    sparse: CsrArrays | None
    transform: np.ndarray  # (3, padded n_dense): see `apply_transform`
    n_dense: int  # including the column of ones
    n_sparse: int
    n_rows: int


@jit_inline
def load_transform(transform: np.ndarray, column: int) -> tuple[Any, Any, Any]:
    """Return the vectors for `apply_transform` on LANES consecutive columns."""
    return load(transform, 0, column), load(transform, 1, column), load(transform, 2, column)


@jit_inline
def apply_transform(values: Any, transform: tuple[Any, Any, Any]) -> Any:
    """Return ``values * scale + addend``, or where that is NaN the fill value, which may be NaN."""
    scale, addend, fill = transform
    result = multiply_add(values, scale, addend)
    return select_nan(result, fill, result)


@jit_inline
def prefetch_pages(dense: np.ndarray, rows: np.ndarray) -> None:
    """Prefetch the start of shuffled `rows` in one burst, so that their TLB misses overlap."""
    if len(rows) > 2 and rows[2] - rows[0] != 2:
        for row in rows:
            prefetch(np.int64(dense.ctypes.data) + row * dense.shape[1] * dense.itemsize)


@jit_unit_overload(None)
def load_tile(tile: Any, dense: Any, transform: Any, rows: Any) -> Function:
    """Fill `tile`, (height, padded n_dense), from ``rows[:height]``; prefetch the later rows."""
    return _load_rows if is_array_type(dense) else _load_columns


def _load_rows(
    tile: np.ndarray, dense: np.ndarray, transform: np.ndarray, rows: np.ndarray
) -> None:
    prefetch_pages(dense, rows[len(tile) :])
    base_address = np.int64(dense.ctypes.data)
    row_bytes = dense.shape[1] * dense.itemsize
    height = 16 if row_bytes < _MIN_WIDE_ROW_BYTES else 8  # rows loaded together
    for first in range(0, tile.shape[0], height):
        count = min(height, len(tile) - first)
        strip_rows = rows[first:]
        prefetch_rows = rows[min(first + _PREFETCH_DISTANCE, len(rows) - count) :]
        first_row = strip_rows[0]
        # Unmasked loads reach into the adjacent rows, whose values `transform` discards.
        start = first_row * dense.shape[1] - 1
        is_irregular = start < 0 or start + count * dense.shape[1] + LANES > dense.size
        for index in range(count):
            is_irregular |= strip_rows[index] != first_row + index
        address = base_address + prefetch_rows[0] * row_bytes
        for column in range(0, tile.shape[1], LANES):
            lanes = load_transform(transform, column)
            if is_irregular:
                for index in range(count):
                    offset = min(column * dense.itemsize, row_bytes)
                    prefetch(base_address + prefetch_rows[index] * row_bytes + offset)
                    values = load_masked(dense, strip_rows[index], column - 1)
                    store(tile, first + index, column, apply_transform(values, lanes))
            else:
                for index in range(count):
                    prefetch(address)  # consecutive rows load fastest in address order
                    address += LANES * dense.itemsize
                    values = load(view_as_row(dense), 0, start + index * dense.shape[1] + column)
                    store(tile, first + index, column, apply_transform(values, lanes))


def _load_columns(
    tile: np.ndarray, dense: ColumnPointers, transform: np.ndarray, rows: np.ndarray
) -> None:
    count = tile.shape[0]
    descents = 0
    for index in range(count - 1):
        descents += rows[index + 1] <= rows[index]
    for column in range(0, tile.shape[1], LANES):
        lanes = load_transform(transform, column)
        for first in range(0, count, LANES):
            stop = min(first + LANES, count)
            if not descents and stop - first == LANES and rows[stop - 1] == rows[first] + LANES - 1:
                prefetch_row = rows[min(first + count, len(rows) - 1)]
                block = gather_block(dense, rows[first], column, prefetch_row)
                for lane in range(LANES):
                    store(tile, first + lane, column, apply_transform(block[lane], lanes))
            else:
                for index in range(first, stop):
                    prefetch_row = rows[min(index + count, len(rows) - 1)]
                    values = gather_row(dense, rows[index], column, prefetch_row)
                    store(tile, index, column, apply_transform(values, lanes))
