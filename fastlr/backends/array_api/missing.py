"""Missing numbers on a device. Only their positions are copied to the host."""

import functools
from dataclasses import replace

import numpy as np
import scipy.sparse

from fastlr.backends.missing import ColumnMeans, append_indicators
from fastlr.data import DeviceTable, Imputation, Table, to_host


class DeviceMissingValues:
    """The methods of `DenseMissingValues`, each of which takes a pass."""

    def __init__(self, table: DeviceTable, weights: np.ndarray) -> None:
        self._table = table
        self._weights = weights if len(weights) else np.ones(table.n_rows)

    @functools.cached_property
    def columns(self) -> ColumnMeans:
        """The statistics under the sample weights."""
        device = self._table.device
        xp = device.xp
        by_block = []
        for rows, values in self._table.iter_blocks():
            weights = device.upload(self._weights[rows])
            is_missing = xp.isnan(values)
            is_used = ~is_missing & (weights > 0)[:, None]
            totals = to_host(weights @ xp.astype(is_used, xp.float64))
            sums = to_host(weights @ xp.where(is_used, values, 0.0))
            means = np.divide(sums, totals, out=np.zeros(len(sums)), where=totals > 0)
            # Rounding must not make a constant column vary: a fit without a penalty would use it.
            low = to_host(xp.min(xp.where(is_used, values, np.inf), axis=0))
            high = to_host(xp.max(xp.where(is_used, values, -np.inf), axis=0))
            counts = to_host(xp.count_nonzero(is_missing, axis=0))
            by_block.append(ColumnMeans(np.where(low == high, low, means), totals, counts))
        return functools.reduce(ColumnMeans.merge, by_block)

    def find_incomplete_rows(self) -> np.ndarray:
        """Return a mask of the rows that have a NaN."""
        xp = self._table.device.xp
        blocks = self._table.iter_blocks()
        return np.concatenate([to_host(xp.any(xp.isnan(values), axis=1)) for _, values in blocks])

    def impute(self, encoded: Table, imputation: Imputation) -> Table:
        """Apply `imputation` to the table."""
        table = replace(encoded, fills=imputation.means)
        if not len(imputation.indicated):
            return table
        device = self._table.device
        masks = (
            to_host(device.xp.isnan(device.take(values, imputation.indicated, axis=1)))
            for _, values in self._table.iter_blocks()
        )
        blocks = [scipy.sparse.csr_array(mask, dtype=np.float32) for mask in masks]
        return append_indicators(table, scipy.sparse.vstack(blocks, "csr"))
