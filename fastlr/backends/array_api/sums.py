"""Sums over a block of rows that take more than one matrix product."""

from typing import Any

import numpy as np

from fastlr.backends.array_api.design import DeviceDesign
from fastlr.data import get_device, iter_row_slices


def sum_grams(weights: Any, X: Any) -> Any:
    """Return ``X.T @ diag(w) @ X`` as float64, for each w in `weights` of shape (matrix, row)."""
    xp = get_device(X).xp
    row_count, column_count = X.shape
    grams = []
    for matrices in iter_row_slices(weights.shape[0], row_count * column_count):
        scaled = xp.reshape(weights[matrices, :].T[:, :, None] * X[:, None, :], (row_count, -1))
        grams.append(xp.reshape(scaled.T @ X, (-1, column_count, column_count)))
    return xp.astype(xp.concat(grams), xp.float64, copy=False)


class CompensatedSums:
    """The five sums of `Reduction.COMPENSATED_GRADIENT`.

    The error of a matrix product grows with its length, so the gradient comes from products over
    short chunks of rows. These are added pairwise, and the blocks by compensated summation.
    """

    CHUNK_ROW_COUNT = 32

    def __init__(self, design: DeviceDesign) -> None:
        self._design = design
        self._sums: list[Any] = [0.0] * 5

    def add(self, residuals: Any, curvatures: Any, index: Any) -> None:
        """Add values of shape (output, row), for the rows at `index`."""
        xp = self._design.device.xp
        X = self._design.read_matrix(index, xp.float64)
        previous, error, supports, absolute_sums, squares = self._sums
        term = self._multiply_pairwise(residuals, X)
        total = previous + term
        rounded_term = total - previous
        is_counted = X != 0
        is_counted[:, 0] = True
        magnitudes = xp.maximum(xp.abs(residuals), curvatures)
        self._sums = [
            total,
            error + ((previous - (total - rounded_term)) + (term - rounded_term)),
            supports + magnitudes @ xp.astype(is_counted, X.dtype),
            absolute_sums + magnitudes @ xp.abs(X),
            squares + magnitudes @ (X * X),
        ]

    def _multiply_pairwise(self, residuals: Any, X: Any) -> Any:
        xp = self._design.device.xp
        count = X.shape[0] // self.CHUNK_ROW_COUNT
        split = count * self.CHUNK_ROW_COUNT
        terms = xp.zeros((1, residuals.shape[0], X.shape[1]), dtype=X.dtype, device=X.device)
        if split < X.shape[0]:
            terms = (residuals[:, split:] @ X[split:, :])[None, ...]
        if count:
            left = xp.reshape(residuals[:, :split].T, (count, self.CHUNK_ROW_COUNT, -1)).mT
            right = xp.reshape(X[:split, :], (count, self.CHUNK_ROW_COUNT, -1))
            terms = xp.concat([left @ right, terms])
        while (count := terms.shape[0]) > 1:
            half = count // 2
            terms[:half, ...] += terms[count - half :, ...]
            terms = terms[: count - half, ...]
        return terms[0, ...]

    def stack(self) -> Any:
        """Return an array of shape (output, 5, column)."""
        return self._design.device.xp.stack(self._sums, axis=1)


def sum_runs(keys: np.ndarray, matrix: Any) -> Any:
    """Add up the rows of `matrix` with equal `keys`, which are sorted, by a segmented scan."""
    device = get_device(matrix)
    shift = 1
    while (is_same := keys[shift:] == keys[:-shift]).any():
        terms = device.xp.where(device.upload(is_same)[:, None], matrix[:-shift, :], 0.0)
        matrix = device.xp.concat([matrix[:shift, :], matrix[shift:, :] + terms])
        shift *= 2
    return device.take(matrix, np.flatnonzero(np.diff(keys, append=keys[-1] + 1)))
