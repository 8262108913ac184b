"""The margins and gradient of a single output, read directly from the dense part of X.

With one output each value is used only twice, so copying it into a tile would double the work.
T is the tile that would be loaded: `apply_transform` of ``[0, *x]`` for each row x.
`dense` is a row-major matrix or `ColumnPointers`, and each has its own implementation.
"""

from typing import Any

import numpy as np

from fastlr.backends.cpu.storage import (
    ColumnPointers,
    apply_transform,
    load_transform,
    prefetch_pages,
)
from fastlr.kernels.runtime import (
    LANES,
    Function,
    get_row,
    is_array_type,
    jit_inline,
    jit_internal,
    jit_unit,
    jit_unit_overload,
    load,
    load_column_segment,
    load_masked,
    multiply_add,
    prefetch,
    splat,
    store,
    store_masked,
    sum_each_vector,
    sum_lanes,
)

_PREFETCH_BYTES = 5000
_BLOCK_HEIGHT = 4  # rows that share the loads of the coefficients and the transform


@jit_unit_overload(bool)
def is_preferred(dense: Any, rows: Any, row_count: Any) -> Function:
    """Return whether the first `row_count` of `rows` should be read without a tile."""
    return _has_wide_rows if is_array_type(dense) else _has_consecutive_rows


def _has_wide_rows(dense: np.ndarray, rows: np.ndarray, row_count: int) -> bool:
    return dense.shape[1] >= LANES


def _has_consecutive_rows(dense: ColumnPointers, rows: np.ndarray, row_count: int) -> bool:
    """Return whether the rows are consecutive and fill whole vectors."""
    mismatch = row_count % LANES
    for index in range(row_count):
        mismatch |= rows[index] - rows[0] - index
    return not mismatch


@jit_unit_overload(None)
def add_margins(margins: Any, coefficients: Any, dense: Any, transform: Any, rows: Any) -> Function:
    """``margins += coefficients @ T.T``, of shape (1, row). Later `rows` are prefetched."""
    return _add_margins_by_row if is_array_type(dense) else _add_margins_by_column


@jit_unit_overload(None)
def add_gradient(gradient: Any, factors: Any, dense: Any, transform: Any, rows: Any) -> Function:
    """``gradient += factors @ T``, of shape (1, dense column)."""
    return _add_gradient_by_row if is_array_type(dense) else _add_gradient_by_column


@jit_internal
def _load_values(dense: np.ndarray, row: int, column: int, lanes: Any, fills: bool | None) -> Any:
    """Return LANES values of T, from the column of X with index `column`.

    `fills` is None if NaN has no fill values. As a type, it selects code without their registers.
    """
    if fills is None:
        return multiply_add(load(dense, row, column), lanes[0], lanes[1])
    return apply_transform(load(dense, row, column), lanes)


@jit_inline
def _get_row(rows: np.ndarray, index: int) -> int:
    """Return ``rows[index]``, or the last of `rows`."""
    return rows[np.uint64(min(index, len(rows) - 1))]


@jit_inline
def _get_row_address(dense: np.ndarray, rows: np.ndarray, index: int) -> int:
    return np.int64(dense.ctypes.data) + _get_row(rows, index) * dense.shape[1] * dense.itemsize


def _add_margins_by_row(
    margins: np.ndarray,
    coefficients: np.ndarray,
    dense: np.ndarray,
    transform: np.ndarray,
    rows: np.ndarray,
) -> None:
    if np.isnan(transform[2, 1]):
        _sum_margins(margins, coefficients, dense, transform, rows, None)
    else:
        _sum_margins(margins, coefficients, dense, transform, rows, True)


@jit_unit
def _sum_margins(
    margins: np.ndarray,
    coefficients: np.ndarray,
    dense: np.ndarray,
    transform: np.ndarray,
    rows: np.ndarray,
    fills: bool | None,
) -> None:
    """A row's last vector overlaps the one before, since masked loads are slow on AVX2."""
    distance = _BLOCK_HEIGHT + _PREFETCH_BYTES // (dense.shape[1] * dense.itemsize + 32)
    intercept = coefficients[0, 0] * transform[1, 0]
    last_column = dense.shape[1] - LANES
    tail_start = (dense.shape[1] - 1) & -LANES
    last_factors = load_masked(coefficients[:, tail_start + 1 :], 0, last_column - tail_start)
    results = get_row(margins, 0)
    prefetch_pages(dense, rows[len(results) :])
    for index in range(0, len(results), _BLOCK_HEIGHT):
        block = (
            _get_row(rows, index),
            _get_row(rows, index + 1),
            _get_row(rows, index + 2),
            _get_row(rows, index + 3),
        )
        addresses = (
            _get_row_address(dense, rows, index + distance),
            _get_row_address(dense, rows, index + distance + 1),
            _get_row_address(dense, rows, index + distance + 2),
            _get_row_address(dense, rows, index + distance + 3),
        )
        totals = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
        totals = _add_block(
            totals, dense, block, addresses, last_column, last_factors, transform, fills
        )
        for column in range(0, tail_start, LANES):
            factors = load(coefficients, 0, column + 1)
            totals = _add_block(totals, dense, block, addresses, column, factors, transform, fills)
        sums = sum_each_vector(totals)
        if index + _BLOCK_HEIGHT <= len(results):
            block_results = results[index:]
            block_results[0] += sums[0] + intercept
            block_results[1] += sums[1] + intercept
            block_results[2] += sums[2] + intercept
            block_results[3] += sums[3] + intercept
        else:
            for offset in range(len(results) - index):
                results[index + offset] += sums[offset] + intercept


@jit_inline
def _add_block(
    totals: Any,
    dense: np.ndarray,
    rows: Any,
    addresses: Any,
    column: int,
    factors: Any,
    transform: np.ndarray,
    fills: Any,
) -> Any:
    """Add LANES columns times `factors` to the `totals` of four `rows`; prefetch four others."""
    offset = column * dense.itemsize
    prefetch(addresses[0] + offset)
    prefetch(addresses[1] + offset)
    prefetch(addresses[2] + offset)
    prefetch(addresses[3] + offset)
    lanes = load_transform(transform, column + 1)
    return (
        multiply_add(_load_values(dense, rows[0], column, lanes, fills), factors, totals[0]),
        multiply_add(_load_values(dense, rows[1], column, lanes, fills), factors, totals[1]),
        multiply_add(_load_values(dense, rows[2], column, lanes, fills), factors, totals[2]),
        multiply_add(_load_values(dense, rows[3], column, lanes, fills), factors, totals[3]),
    )


def _add_gradient_by_row(
    gradient: np.ndarray,
    factors: np.ndarray,
    dense: np.ndarray,
    transform: np.ndarray,
    rows: np.ndarray,
) -> None:
    if np.isnan(transform[2, 1]):
        _sum_gradient(gradient, factors, dense, transform, rows, None)
    else:
        _sum_gradient(gradient, factors, dense, transform, rows, True)


@jit_unit
def _sum_gradient(
    gradient: np.ndarray,
    factors: np.ndarray,
    dense: np.ndarray,
    transform: np.ndarray,
    rows: np.ndarray,
    fills: bool | None,
) -> None:
    """Also prefetch half of the next tile, so that the memory bus is never idle."""
    row_factors = get_row(factors, 0)
    last_column = dense.shape[1] - LANES
    later_rows = rows[len(rows) - len(row_factors) :]
    gradient[0, 0] += _sum_values(row_factors) * transform[1, 0]
    for start in range(0, dense.shape[1], 2 * LANES):
        first_column = min(start, last_column)
        second_column = min(start + LANES, last_column)
        first_lanes = load_transform(transform, first_column + 1)
        second_lanes = load_transform(transform, second_column + 1)
        first_total = second_total = splat(0.0)
        address = np.int64(dense.ctypes.data) + start * dense.itemsize
        for index in range(len(row_factors)):
            prefetch(address + later_rows[index] * dense.shape[1] * dense.itemsize)
            factor = splat(row_factors[index])
            first = _load_values(dense, rows[index], first_column, first_lanes, fills)
            second = _load_values(dense, rows[index], second_column, second_lanes, fills)
            first_total = multiply_add(factor, first, first_total)
            second_total = multiply_add(factor, second, second_total)
        _add_vector(gradient, start, first_column, first_total)
        _add_vector(gradient, start + LANES, second_column, second_total)


@jit_inline
def _sum_values(values: np.ndarray) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


@jit_inline
def _add_vector(gradient: np.ndarray, start: int, column: int, sums: Any) -> None:
    """Add the `sums` of LANES columns of X from `column` on, except those before `start`."""
    if start == column:
        store(
            gradient, 0, column + 1, multiply_add(splat(1.0), sums, load(gradient, 0, column + 1))
        )
    else:
        tail = gradient[:, start + 1 :]
        total = multiply_add(splat(1.0), sums, load_masked(tail, 0, column - start))
        store_masked(tail, 0, column - start, total)


@jit_inline
def _splat_transform(transform: np.ndarray, column: int) -> tuple[Any, Any, Any]:
    """Return the vectors for `apply_transform` on LANES rows of one column."""
    return splat(transform[0, column]), splat(transform[1, column]), splat(transform[2, column])


def _add_margins_by_column(
    margins: np.ndarray,
    coefficients: np.ndarray,
    dense: ColumnPointers,
    transform: np.ndarray,
    rows: np.ndarray,
) -> None:
    for column in range(coefficients.shape[1]):
        lanes = _splat_transform(transform, column)
        coefficient = splat(coefficients[0, column])
        for index in range(0, margins.shape[1], LANES):
            values = load_column_segment(
                dense, rows[0] + index, column, rows[0] + index + margins.shape[1]
            )
            values = apply_transform(values, lanes)
            store(margins, 0, index, multiply_add(values, coefficient, load(margins, 0, index)))


def _add_gradient_by_column(
    gradient: np.ndarray,
    factors: np.ndarray,
    dense: ColumnPointers,
    transform: np.ndarray,
    rows: np.ndarray,
) -> None:
    for column in range(gradient.shape[1]):
        total = splat(0.0)
        for index in range(0, factors.shape[1], LANES):
            values = load_column_segment(dense, rows[0] + index, column, rows[0] + index)
            values = apply_transform(values, _splat_transform(transform, column))
            total = multiply_add(values, load(factors, 0, index), total)
        gradient[0, column] += sum_lanes(total)
