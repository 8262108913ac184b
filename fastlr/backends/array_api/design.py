"""Reading blocks of a `DeviceTable` in internal units, and multiplying by them.

The scales are powers of two, so products apply them exactly to the coefficients and the sums. Where
no column needs centring, a float64 block is therefore a view of X.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlr.data import DeviceTable, Scaling, make_identity_scaling


class DeviceCoefficients(NamedTuple):
    """Rows of coefficients, for unscaled columns."""

    slopes: Any  # (output, column without the intercept's), or None if all are 0
    intercepts: Any  # (output, 1)


def _is_contiguous(X: Any) -> bool:
    """Tell whether X is known to be row-major, so that a matrix product does not copy it."""
    if hasattr(X, "is_contiguous"):
        return bool(X.is_contiguous())
    return hasattr(X, "flags") and bool(X.flags.c_contiguous)


class DeviceDesign:
    """A table under a scaling. An `index` is a slice, or row indices on the device."""

    n_sparse = 0  # indicators of missing values are read as dense columns

    def __init__(
        self, table: DeviceTable, scaling: Scaling | None = None, intercept: bool = True
    ) -> None:
        self.device = device = table.device
        centre, scale = scaling or make_identity_scaling(table.n_columns)
        self.X = table.dense
        self.intercept = intercept
        self.column_count = 1 + table.n_columns
        self.factors = device.upload(np.r_[float(intercept), scale])
        self.scale = self.factors[1:]
        self.centre = device.upload(centre) if centre.any() else None
        self.fills = None if table.fills is None else device.upload(table.fills)
        self.indicators = None
        if table.sparse is not None:
            self.indicators = device.upload(table.sparse.astype(bool).toarray())
        self.is_transformed = any(
            each is not None for each in (self.centre, self.fills, self.indicators)
        )

    def read_rows(self, index: Any, dtype: Any) -> Any:
        """Return rows that are imputed and centred but not scaled, without the intercept's 1."""
        xp = self.device.xp
        X = self.device.take(self.X, index)
        if self.is_transformed:
            X = xp.astype(X, xp.float64, copy=False)
        if self.fills is not None:
            X = xp.where(xp.isnan(X), self.fills, X)
        if self.indicators is not None:
            X = xp.concat([X, xp.astype(self.device.take(self.indicators, index), X.dtype)], axis=1)
        if self.centre is not None:
            X = X - self.centre
        return xp.astype(X, dtype, copy=False)

    def read_matrix(self, index: Any, dtype: Any) -> Any:
        """Return rows of the design matrix: also scaled, and after the intercept's column."""
        rows = self.read_rows(index, dtype)
        xp, handle = self.device
        constants = xp.full((rows.shape[0], 1), self.intercept, dtype=rows.dtype, device=handle)
        return xp.concat([constants, rows * xp.astype(self.scale, rows.dtype)], axis=1)


class ArrayProducts:
    """The two products with a design matrix, in the precision `dtype`.

    Attributes
    ----------
    is_in_place : bool
        Whether the operand for a slice of the rows is a view of X.
    """

    def __init__(self, design: DeviceDesign, dtype: Any) -> None:
        self.design = design
        self.dtype = dtype
        self.is_in_place = (
            design.X.dtype == dtype and _is_contiguous(design.X) and not design.is_transformed
        )

    def upload_coefficients(self, coefficients: np.ndarray) -> Any:
        """Prepare `coefficients` of shape (..., column) for `multiply`."""
        device = self.design.device
        flat = coefficients.reshape(-1, self.design.column_count)
        intercepts = device.upload(flat[:, :1] * self.design.intercept, self.dtype)
        if not (flat[0, 1:].any() or flat[:, 1:].any()):  # the first row usually decides
            return DeviceCoefficients(None, intercepts)
        slopes = device.upload(flat)[:, 1:] * self.design.scale
        return DeviceCoefficients(device.xp.astype(slopes, self.dtype, copy=False), intercepts)

    def read_operand(self, index: Any) -> Any:
        """Return the `rows` of both products."""
        return self.design.read_rows(index, self.dtype)

    def multiply(self, coefficients: DeviceCoefficients, rows: Any) -> Any:
        """Return margins of shape (output, row)."""
        slopes, intercepts = coefficients
        if slopes is None:
            shape = intercepts.shape[0], rows.shape[0]
            return self.design.device.xp.broadcast_to(intercepts, shape)
        margins = slopes @ rows.T
        margins += intercepts
        return margins

    def multiply_transposed(self, values: Any, rows: Any) -> Any:
        """Return `values` of shape (output, row) times the design matrix, as float64."""
        return self.complete_sums(values, values @ rows)

    def complete_sums(self, values: Any, products: Any) -> Any:
        """Prepend the intercept's column to `products` with unscaled rows, and scale them."""
        xp = self.design.device.xp
        totals = xp.sum(values, axis=1, keepdims=True)
        return xp.concat([totals, products], axis=1) * self.design.factors
