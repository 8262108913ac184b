"""X on a device, which stays there: only selected rows or columns are copied to the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastlr.data.devices import Device, detach_array, get_device, to_host
from fastlr.data.table import Table
from fastlr.errors import InputError
from fastlr.kernels.sparse import take_columns

BLOCK_VALUE_COUNT = 1 << 25
"""The values in one temporary array on a device: enough to hide the cost of launching a kernel."""


def iter_row_slices(row_count: int, width: float) -> Iterator[slice]:
    """Divide the rows into blocks, for temporary arrays of `width` values per row."""
    height = max(int(BLOCK_VALUE_COUNT / width), 1)
    height -= height % 256 if height > 256 else 0  # matrix products are fastest on aligned sizes
    for start in range(0, row_count, height):
        yield slice(start, min(start + height, row_count))


@dataclass(slots=True)
class DeviceTable(Table):
    """A matrix `dense` on a device, of any real dtype. `sparse` holds only missing indicators."""

    dense: Any

    @classmethod
    def from_array(cls, X: Any) -> Self:
        """Validate an array on a device, without copying it."""
        X = detach_array("X", X)
        xp, handle = get_device(X)
        if X.ndim != 2 or 0 in X.shape:
            raise InputError(
                f"Expected a 2D array with at least one row and one column as X, got the shape "
                f"{tuple(X.shape)}. Reshape your data."
            )
        if "complex" in str(X.dtype):
            raise InputError(f"Complex data not supported: X has the dtype {X.dtype}.")
        try:
            xp.zeros(1, dtype=xp.float64, device=handle)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"X is on {handle}, which has no float64, and the proof of convergence needs it. "
                "Pass X on the CPU."
            ) from error
        return cls(X, None, *X.shape)

    @property
    def device(self) -> Device:
        return get_device(self.dense)

    def iter_blocks(self) -> Iterator[tuple[slice, Any]]:
        """Yield slices of the rows, and their values as float64, with any NaN left in."""
        device = self.device
        for rows in iter_row_slices(self.n_rows, self.n_dense + 1):
            yield rows, device.xp.astype(self.dense[rows, :], device.xp.float64, copy=False)

    def _copy_dense_rows(self, rows: Any, columns: slice) -> np.ndarray:
        device = self.device
        return to_host(device.take(device.take(self.dense, columns, axis=1), rows))

    def select_columns(self, columns: np.ndarray) -> Self:
        split = int(np.searchsorted(columns, self.n_dense))
        sparse = None
        if split < len(columns):
            sparse = take_columns(self.sparse, columns[split:] - self.n_dense)
        dense = self.device.take(self.dense, columns[:split], axis=1)
        fills = None if self.fills is None else self.fills[columns[:split]]
        return type(self)(dense, sparse, self.n_rows, split, fills=fills)

    def require_finite(self) -> None:
        xp = self.device.xp
        for rows, values in self.iter_blocks():
            is_invalid = ~xp.isfinite(values) if self.fills is None else xp.isinf(values)
            if len(invalid := np.flatnonzero(to_host(xp.any(is_invalid, axis=1)))):
                row = int(invalid[0])
                column = int(to_host(is_invalid[row, :]).argmax())
                raise self._make_value_error(float(values[row, column]), rows.start + row, column)

    def list_wide_columns(self, min_range: float) -> list[int]:
        xp = self.device.xp
        largest = np.zeros(self.n_dense)
        smallest = np.full(self.n_dense, np.inf)
        for _, values in self.iter_blocks():
            magnitudes = xp.abs(values)
            is_nonzero = magnitudes > 0  # and not NaN
            largest = np.fmax(
                largest, to_host(xp.max(xp.where(is_nonzero, magnitudes, 0.0), axis=0))
            )
            smallest = np.fmin(
                smallest, to_host(xp.min(xp.where(is_nonzero, magnitudes, np.inf), axis=0))
            )
        return np.flatnonzero(largest / min_range > smallest).tolist()
