"""Missing numbers: finding them, and hiding them from the reductions without copying X.

The kernels replace a NaN by `Table.fills` as they load it. Under ``missing="indicator"`` the
indicators join the sparse columns, and under ``missing="drop"`` incomplete rows get weight 0.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fastlr.backends.cpu.missing import NanScan
from fastlr.backends.design import ALL_ROWS, make_block, make_design
from fastlr.backends.rows import NO_LABELS, NO_OFFSETS, EncodedRows
from fastlr.data import Imputation, Table


class ColumnMeans(NamedTuple):
    """Statistics of some rows, each of shape (column,)."""

    means: np.ndarray  # weighted, of the values that are present; 0 if none has weight
    weights: np.ndarray  # of those values
    missing_counts: np.ndarray

    def merge(self, other: ColumnMeans) -> ColumnMeans:
        """Pool with the statistics of other rows."""
        weights = self.weights + other.weights
        fractions = np.divide(other.weights, weights, out=np.zeros(len(weights)), where=weights > 0)
        with np.errstate(invalid="ignore", over="ignore"):  # infinity is reported later
            means = self.means + fractions * (other.means - self.means)
        return ColumnMeans(means, weights, self.missing_counts + other.missing_counts)

    def make_imputation(self, has_indicators: bool) -> Imputation:
        """Return the means, with 0 for that of a column with infinity, which is reported later."""
        indicated = np.flatnonzero(self.missing_counts if has_indicators else [])
        return Imputation(np.where(np.isfinite(self.means), self.means, 0.0), indicated)


class DenseMissingValues:
    """The NaNs of the dense columns of a `table`. X is scanned once, when that is first needed."""

    def __init__(self, table: Table, weights: np.ndarray, n_jobs: int | None) -> None:
        self._rows = EncodedRows(table, NO_LABELS, weights, NO_OFFSETS)
        self._n_jobs = n_jobs

    @functools.cached_property
    def _scan(self) -> NanScan:
        return NanScan(
            make_block(make_design(self._rows.table), self._rows, ALL_ROWS), self._n_jobs
        )

    @functools.cached_property
    def columns(self) -> ColumnMeans:
        """The statistics under the sample weights."""
        by_task = map(
            ColumnMeans, self._scan.means, self._scan.weights, self._scan.counts, strict=True
        )
        return functools.reduce(ColumnMeans.merge, by_task)

    def find_incomplete_rows(self) -> np.ndarray:
        """Return a mask of the rows that have a NaN."""
        return functools.reduce(np.bitwise_or, self._scan.masks.T) != 0

    def impute(self, encoded: Table, imputation: Imputation) -> Table:
        """Apply `imputation` to the table, given that with its categories `encoded`."""
        table = replace(encoded, fills=imputation.means)
        if not len(imputation.indicated):
            return table
        return append_indicators(table, self._scan.build_indicators(imputation.indicated))


class SparseMissingValues:
    """The same for a sparse matrix, whose values are copied if any is NaN."""

    def __init__(self, table: Table, weights: np.ndarray) -> None:
        self._matrix = table.sparse
        self._weights = weights if len(weights) else np.ones(table.n_rows)
        self._entries = np.flatnonzero(np.isnan(table.sparse.data))
        rows = np.searchsorted(table.sparse.indptr, self._entries, side="right") - 1
        coordinates = rows.astype(table.sparse.indices.dtype), table.sparse.indices[self._entries]
        self._flags = scipy.sparse.coo_array(
            (np.ones(len(rows), np.float32), coordinates), table.sparse.shape
        )

    def _fill(self, means: np.ndarray) -> Any:
        if not len(self._entries):
            return self._matrix
        data = self._matrix.data.astype(np.float64)
        data[self._entries] = means[self._flags.col]
        return scipy.sparse.csr_array(
            (data, self._matrix.indices, self._matrix.indptr), self._matrix.shape
        )

    @functools.cached_property
    def columns(self) -> ColumnMeans:
        """The statistics under the sample weights."""
        zeros = np.zeros(self._matrix.shape[1])
        weights = np.maximum(self._weights.sum() - self._weights @ self._flags, 0)
        means = np.divide(self._weights @ self._fill(zeros), weights, out=zeros, where=weights > 0)
        # Rounding must not make a constant column vary: without a penalty, the fit would use that.
        if len(columns := self._find_constant_candidates(means)):
            values = self._matrix[:, columns][np.flatnonzero(self._weights)]
            low = values.nanmin(axis=0).toarray().ravel()
            high = values.nanmax(axis=0).toarray().ravel()
            means[columns] = np.where(low == high, low, means[columns])
            weights[columns[np.isnan(low)]] = 0
        return ColumnMeans(means, weights, np.bincount(self._flags.col, minlength=len(means)))

    def _find_constant_candidates(self, means: np.ndarray) -> np.ndarray:
        """Return the columns in which the first row with weight stores NaN or about the mean."""
        row = self._matrix[np.flatnonzero(self._weights)[:1]]
        return row.indices[np.isnan(row.data) | np.isclose(row.data, means[row.indices], atol=0)]

    def find_incomplete_rows(self) -> np.ndarray:
        """Return a mask of the rows that have a NaN."""
        return np.bincount(self._flags.row, minlength=len(self._weights)) > 0

    def impute(self, encoded: Table, imputation: Imputation) -> Table:
        """Apply `imputation` to the table."""
        table = replace(encoded, sparse=self._fill(imputation.means))
        if not len(imputation.indicated):
            return table
        return append_indicators(table, self._flags.tocsc()[:, imputation.indicated].tocsr())


def append_indicators(table: Table, indicators: Any) -> Table:
    """Return `table` with the CSR matrix `indicators` as its last columns."""
    sparse = (
        indicators
        if table.sparse is None
        else scipy.sparse.hstack([table.sparse, indicators], "csr")
    )
    return replace(table, sparse=sparse, n_indicators=indicators.shape[1])
