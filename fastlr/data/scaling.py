"""The centring and scaling that the kernels apply to each column.

They only keep the arithmetic accurate: a timestamp loses its digits in a product unless it is
centred first. The Hessian approximation handles conditioning, so a small sample of rows suffices.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fastlr.data.device_table import DeviceTable
from fastlr.data.ranges import raise_non_finite_error
from fastlr.data.table import Table

_SAMPLED_ROW_COUNT = 15
_MAX_SCALE_EXPONENT = 200  # beyond it, an L2 penalty or a square could underflow
_MIN_SENTINEL_RATIO = 1e6  # of a median to another value of its column
_MAX_CONSTANT_CENTRE = 1e10  # a larger value in all sampled rows may be a sentinel too
_MAX_INEXACT_SUM = 1e4  # of absolute margins; below it, the errors of summation are negligible
_MIN_CENTRE_TO_RANGE = 10  # above this ratio, a sparse column is centred, which takes a copy


class Scaling(NamedTuple):
    """Column j is transformed to ``(x - centre[j]) * scale[j]``, and the intercept comes first."""

    centre: np.ndarray
    scale: np.ndarray

    def centre_dense(self, table: Table, rows: Any, columns: slice, out: Any = None) -> np.ndarray:
        """Return `rows` of the dense `columns` of `table`, centred, as float64."""
        return np.subtract(table.read_dense_rows(rows, columns), self.centre[columns], out=out)

    def transform_dense(self, table: Table, rows: Any, columns: slice, out: np.ndarray) -> None:
        """Write the result of `centre_dense`, scaled, to `out`."""
        np.multiply(self.centre_dense(table, rows, columns, out), self.scale[columns], out=out)

    def shift_sparse(self, table: Table) -> Any:
        """Return the table's sparse part. Centring any of its columns takes a copy."""
        centre = self.centre[None, table.n_dense :]
        if table.sparse is None or not centre.any():
            return table.sparse
        ones = scipy.sparse.csr_array(np.ones((table.n_rows, 1)))
        return table.sparse - ones @ scipy.sparse.csr_array(centre)

    def to_internal(self, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        """Convert coefficients from the user's units."""
        shifted = intercept + self._compute_centre_margins(coef)
        return np.concatenate([shifted[..., None], coef / self.scale], axis=-1)

    def to_user(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``coef`` and ``intercept`` in the user's units."""
        coef = coefficients[..., 1:] * self.scale
        return coef, coefficients[..., 0] - self._compute_centre_margins(coef)

    def _compute_centre_margins(self, coef: np.ndarray) -> np.ndarray:
        """Return ``coef @ centre``. The certificate allows for rounding only in its products.

        Large terms, as of two timestamps, cancel, and would round off each term added before that.
        """
        if not _MAX_INEXACT_SUM < (np.abs(coef) @ np.abs(self.centre)).max(initial=0) < np.inf:
            return coef @ self.centre
        return np.apply_along_axis(math.fsum, -1, coef * self.centre)


def make_identity_scaling(columns: int) -> Scaling:
    """Return the scaling that leaves `columns` columns unchanged."""
    return Scaling(np.zeros(columns), np.ones(columns))


def choose_scaling(table: Table, weights: np.ndarray, intercept: bool) -> Scaling:
    """Centre at medians and scale by powers of two, both of which are exact."""
    count = min(_SAMPLED_ROW_COUNT, np.count_nonzero(weights) or table.n_rows)
    candidates = (
        weights.nonzero()[0] if len(weights) else np.arange(count) * (table.n_rows // count)
    )
    rows = candidates[:: len(candidates) // count][:count]
    centre, scale = make_identity_scaling(table.n_columns)
    values = _sort_columns(table, table.read_dense_rows(rows))
    dense_centre = centre[: table.n_dense]
    if intercept:  # a median is one of the values, so constant columns become exactly zero
        dense_centre[:] = _choose_centres(values)
    if isinstance(table, DeviceTable) and (np.abs(dense_centre) <= np.ptp(values, axis=0)).all():
        dense_centre[:] = 0  # centring would gain one bit, and takes a copy of each block there
    exponents = np.frexp(np.maximum(values[-1] - dense_centre, dense_centre - values[0]))[1]
    exponents = np.minimum(np.maximum(exponents, -_MAX_SCALE_EXPONENT), _MAX_SCALE_EXPONENT)
    np.ldexp(1.0, -exponents, out=scale[: table.n_dense])
    if intercept and table.sparse is not None:
        _centre_far_columns(table, rows, centre[table.n_dense :])
    return Scaling(centre, scale)


def _choose_centres(values: np.ndarray) -> np.ndarray:
    """Return the medians of sorted columns, or 0 for a sentinel, which would round off the rest."""
    medians = values[len(values) // 2]
    magnitudes = np.abs(medians)
    if magnitudes.max(initial=0) < _MIN_SENTINEL_RATIO:
        return medians
    is_small = (np.abs(values) < magnitudes / _MIN_SENTINEL_RATIO) & (values != 0)
    is_large_constant = (values[0] == values[-1]) & (magnitudes > _MAX_CONSTANT_CENTRE)
    return np.where(is_small.any(axis=0) | is_large_constant, 0, medians)


def _sort_columns(table: Table, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise_non_finite_error(table)
    return np.sort(values, axis=0)


def _find_common_columns(matrix: Any, rows: np.ndarray) -> np.ndarray:
    """Return the columns in which all `rows` of a CSR `matrix` have an entry."""
    row_columns = (matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]] for row in rows)
    common = next(row_columns)
    for columns in row_columns:
        common = np.intersect1d(common, columns, assume_unique=True)
        if not len(common):
            break
    return common


def _centre_far_columns(table: Table, rows: np.ndarray, centre: np.ndarray) -> None:
    """Centre the sparse columns that have no zero in `rows` and a small relative range."""
    matrix = table.sparse
    columns = _find_common_columns(matrix, rows)
    if len(columns):
        values = _sort_columns(table, matrix[rows][:, columns].toarray().astype(np.float64))
        medians = _choose_centres(values)
        # Both sides are halved, so that the difference cannot overflow.
        is_far = np.abs(medians) / _MIN_CENTRE_TO_RANGE / 2 > values[-1] / 2 - values[0] / 2
        # A common level of a one-hot field looks constant too, but has no digits to lose.
        is_far &= (medians != 1) | (values[0] != values[-1])
        centre[columns[is_far]] = medians[is_far]
