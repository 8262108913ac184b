"""Detecting values, such as sentinels, so large that float64 loses the rest of their column."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from fastlr.data.table import Table
from fastlr.errors import InputError, Row

MAX_RANGE = 1e15
"""Beside a value this many times its column's typical magnitude, the others round to zero."""

_TYPICAL_QUANTILE = 0.1  # of the non-zero magnitudes, most of which may be sentinels
_SAMPLED_ROW_COUNT = 4096


def raise_non_finite_error(table: Table) -> NoReturn:
    """Raise an InputError that explains why a reduction over `table` was not finite."""
    table.require_finite()
    require_moderate_range(table, MAX_RANGE)
    raise InputError("X or the weights hold values so large that sums of them overflow.")


def require_moderate_range(table: Table, max_range: float) -> None:
    """Reject a value over `max_range` times its column's typical magnitude. This is slow."""
    for column, rows, values in _iterate_columns(table, max_range):
        magnitudes = np.abs(values[values != 0])
        if not len(magnitudes) or magnitudes.max() / max_range <= magnitudes.min():
            continue
        typical = np.quantile(magnitudes, _TYPICAL_QUANTILE, method="lower")
        if magnitudes.max() / max_range > typical:
            index = np.abs(values).argmax()
            raise InputError(
                t"X contains {values[index]:.6g} in column {table.mark_column(column)}, first at "
                t"row {Row(rows[index])}, which is too large to fit beside values like "
                t"{typical:.2g} in float64. If it marks a missing value, drop such rows or fill "
                t"them in."
            )


def count_unresolved_columns(table: Table, thresholds: np.ndarray) -> int:
    """Count the columns whose typical values differ, but lie below their entry of `thresholds`."""
    dense = table.read_dense_rows(slice(None, None, -(-table.n_rows // _SAMPLED_ROW_COUNT)))
    count = sum(map(_is_unresolved, dense.T, thresholds, strict=False))
    if table.sparse is None or table.levels:
        return count
    matrix = table.sparse
    thresholds = thresholds[table.n_dense :]
    is_small = (np.abs(matrix.data) < thresholds[matrix.indices]) & (matrix.data != 0)
    candidates = np.unique(matrix.indices[is_small])
    columns = (column.toarray().ravel() for column in matrix[:, candidates].T.tocsr())
    return count + sum(map(_is_unresolved, columns, thresholds[candidates], strict=False))


def _is_unresolved(values: np.ndarray, threshold: float) -> bool:
    small = values[np.abs(values) < threshold]
    is_typical = np.count_nonzero(small) > _TYPICAL_QUANTILE * np.count_nonzero(values)
    return bool(is_typical and small.min() < small.max())


def _iterate_columns(table: Table, min_range: float) -> Iterator[tuple[int, Any, np.ndarray]]:
    """Yield the index, rows and stored values of each numeric column that may span `min_range`."""
    for column in table.list_wide_columns(min_range):
        values = table.read_dense_rows(slice(None), slice(column, column + 1))
        yield column, range(table.n_rows), values[:, 0]
    if table.sparse is not None and not table.levels:
        matrix = table.sparse.tocsc()
        for column in np.flatnonzero(np.diff(matrix.indptr) > 1).tolist():
            entries = slice(*matrix.indptr[column : column + 2])
            yield table.n_dense + column, matrix.indices[entries], matrix.data[entries]
