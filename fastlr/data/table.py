"""X in memory, validated and in a layout that the kernels read in place."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastlr.data.schema import Schema, mark_column
from fastlr.data.used_columns import renumber_columns
from fastlr.errors import Column, InputError, Parameter, Row
from fastlr.kernels.sparse import take_columns

_SEARCH_BATCH_ROWS = 1 << 14


@dataclass(slots=True)
class Table:
    """Dense columns followed by sparse ones."""

    dense: np.ndarray | list[np.ndarray]  # a C-ordered matrix, or contiguous columns
    sparse: Any  # a CSR matrix without repeated entries, or None
    n_rows: int
    n_dense: int
    names: np.ndarray | None = None  # of the features
    levels: dict[int, np.ndarray] = field(default_factory=dict)  # one-hot encoded in `sparse`
    categories: dict[int, Any] = field(default_factory=dict)  # features that are yet to be encoded
    fills: np.ndarray | None = None  # (n_dense,): what a NaN in `dense` stands for
    n_indicators: int = 0  # the last columns of `sparse`, which mark missing numbers
    used_columns: np.ndarray | None = None  # of X, if `sparse` holds only those
    list_lengths: dict[str, int] = field(default_factory=dict)  # see `Schema`

    @property
    def n_columns(self) -> int:
        return self.n_dense + (0 if self.sparse is None else self.sparse.shape[1])

    @property
    def n_features(self) -> int:
        if categorical := self.levels or self.categories:
            return self.n_dense + len(categorical)
        return self.n_columns - self.n_indicators

    @property
    def schema(self) -> Schema:
        return Schema(self.n_features, self.names, self.levels)

    def read_dense_rows(self, rows: Any, columns: slice = slice(None)) -> np.ndarray:
        """Return `rows` of the dense `columns`, as float64."""
        values = self._copy_dense_rows(rows, columns).astype(np.float64, copy=False)
        return (
            values
            if self.fills is None
            else np.where(np.isnan(values), self.fills[columns], values)
        )

    def _copy_dense_rows(self, rows: Any, columns: slice) -> np.ndarray:
        if isinstance(self.dense, list):
            return np.array([column[rows] for column in self.dense[columns]], np.float64).T
        return self.dense[rows, columns]

    def list_wide_columns(self, min_range: float) -> Iterable[int]:
        """Return the dense columns whose non-zero magnitudes may span a ratio over `min_range`."""
        return range(self.n_dense)

    def count_values(self) -> int:
        """Return the number of stored values."""
        return self.n_rows * self.n_dense + (0 if self.sparse is None else self.sparse.nnz)

    def select_columns(self, columns: np.ndarray) -> Table:
        """Keep the ascending `columns`. They are copied, unless each is a separate array."""
        split = int(np.searchsorted(columns, self.n_dense))
        dense: np.ndarray | list[np.ndarray] = np.empty((self.n_rows, 0))
        if split and isinstance(self.dense, list):
            dense = [self.dense[column] for column in columns[:split]]
        elif split:
            dense = np.take(self.dense, columns[:split], axis=1)
        sparse = None
        if split < len(columns):
            sparse = take_columns(self.sparse, columns[split:] - self.n_dense)
        fills = None if self.fills is None else self.fills[columns[:split]]
        return Table(dense, sparse, self.n_rows, split, fills=fills)

    def drop_empty_columns(self, used_columns: np.ndarray | None) -> Table:
        """Keep the `used_columns` of a sparse X, which must hold all entries; None is all."""
        if used_columns is None:
            return self
        sparse = renumber_columns(self.sparse, used_columns)
        return replace(self, sparse=sparse, used_columns=used_columns)

    def require_finite(self) -> None:
        """Raise InputError for the first NaN or infinity, if any. This is slow."""
        for start in range(0, self.n_rows, _SEARCH_BATCH_ROWS):
            values = self.read_dense_rows(slice(start, start + _SEARCH_BATCH_ROWS))
            if not np.isfinite(values).all():
                row, column = np.argwhere(~np.isfinite(values))[0]
                raise self._make_value_error(values[row, column], start + row, column)
        if self.sparse is not None and not np.isfinite(self.sparse.data).all():
            entry = np.isfinite(self.sparse.data).argmin()
            raise self._make_value_error(
                self.sparse.data[entry],
                row=np.searchsorted(self.sparse.indptr, entry, side="right") - 1,
                column=self.n_dense + self.sparse.indices[entry],
            )

    def mark_column(self, column: int) -> Column:
        """Return the mark that identifies the numeric column at index `column` in an error."""
        if self.used_columns is not None:
            return mark_column(self.names, self.used_columns[column])
        numeric_features = np.delete(np.arange(self.n_features), list(self.levels))
        return mark_column(self.names, numeric_features[column])

    def _make_value_error(self, value: float, row: Any, column: Any) -> InputError:
        location = t"in column {self.mark_column(column)}, first at row {Row(row)}"
        if not np.isnan(value):
            return InputError(
                t"X contains infinity {location}. Drop such rows or replace the values."
            )
        return InputError(
            t"X contains NaN {location}: the value is missing. Fit with "
            t"{Parameter('missing', 'indicator')} to impute such values, or with "
            t"{Parameter('missing', 'drop')} to leave their rows out of fits and scores."
        )
