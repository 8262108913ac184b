"""Rows as small matrices, for the sums that are rare enough to leave to array operations.

A batch's X and offsets are on the device of the backend, and so are its raw predictions.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fastlr.backends.array_api.backend import DeviceBackend
from fastlr.backends.cpu.reduction_plan import LINK_COST
from fastlr.backends.memory import MemoryBackend
from fastlr.data import BLOCK_VALUE_COUNT, Device, TargetMatrix, get_device, to_host
from fastlr.interfaces import Problems

CACHED_VALUE_COUNT = 1 << 18
"""The values in a batch that stays in cache."""

_MIN_ROW_COUNT = 512  # fewer would make matrix products inefficient


class RowBatch(NamedTuple):
    """Some rows of positive weight."""

    X: Any  # dense or CSR of shape (row, column), in internal order and units
    indices: np.ndarray  # (row,): within the partition
    labels: np.ndarray
    weights: np.ndarray  # sample weight times class weight, times the count in the problem's fold
    offsets: Any  # (output, row), or 0
    matrix: TargetMatrix | None  # these rows of `EncodedRows.matrix`
    class_weights: np.ndarray

    @property
    def device(self) -> Device:
        return get_device(self.X)

    def compute_targets(self, problem: Problems) -> np.ndarray:
        """Return the y of `Loss.compute_gradient` in a single `problem`, of shape (output, row)."""
        if self.matrix is None:
            return self.labels == problem.classes.T
        masses = self.matrix.compute_masses(self.class_weights, problem).T
        return masses[-problem.classes.size :] / masses.sum(axis=0)

    def find_members(self) -> np.ndarray:
        """Tell where `matrix` has weight, by row and flattened class."""
        assert self.matrix is not None
        return self.matrix.find_members() & (self.class_weights.ravel() > 0)

    def compute_raw_predictions(self, coefficients: np.ndarray) -> np.ndarray:
        """Return an array of shape (output, row), for `coefficients` of (output, column)."""
        return self.device.upload(coefficients) @ self.X.T + self.offsets

    def multiply_transposed(self, values: np.ndarray) -> np.ndarray:
        """Return ``values @ X`` on the host."""
        return to_host(self.device.upload(values) @ self.X)


def compute_row_weights(partition: MemoryBackend, problem: Problems | None = None) -> np.ndarray:
    """Return each row's weight; within a single `problem`, 0 for the rows that it leaves out."""
    rows = partition.rows
    weights = partition.label_weights[rows.labels]
    if len(rows.weights):
        weights *= rows.weights
    if problem is not None and rows.folds is not None and problem.folds[0] >= 0:
        weights *= rows.folds[problem.folds[0]]
    if rows.matrix is not None and problem is not None:
        weights *= rows.matrix.compute_masses(partition.class_weights, problem).sum(axis=1)
    elif rows.matrix is not None and (partition.class_weights != 1).any():
        weights *= rows.matrix.sum_masses(partition.class_weights)
    elif problem is not None and problem.is_pairwise:
        weights *= np.isin(rows.labels, [problem.negative_classes[0], problem.classes[0, 0]])
    return weights


def iter_batches(
    partition: MemoryBackend,
    problem: Problems | None = None,
    width: float = 0,
    order: np.ndarray | None = None,
    value_count: int = CACHED_VALUE_COUNT,
) -> Iterator[RowBatch]:
    """Yield the rows of a single `problem`, or all rows without offsets, in `order` if given.

    A batch holds about `value_count` values, if the caller derives `width` values from each row.
    """
    weights = compute_row_weights(partition, problem)
    order = partition.order if order is None and len(partition.order) else order
    order = np.flatnonzero(weights) if order is None else order[weights[order] > 0]
    if isinstance(partition, DeviceBackend):
        value_count = BLOCK_VALUE_COUNT // 2
    height = int(value_count / max(estimate_row_width(partition), width))
    height = max(height, _MIN_ROW_COUNT, partition.design.n_sparse // 16)
    sparse = (
        partition.scaling.shift_sparse(partition.rows.table) if partition.design.n_sparse else None
    )
    for start in range(0, len(order), height):
        indices = order[start : start + height]
        is_run = (np.diff(indices) == 1).all()
        index = slice(indices[0], indices[-1] + 1) if is_run else indices
        X = _read_dense_columns(partition, index, len(indices))
        if sparse is not None:
            X = scipy.sparse.hstack([scipy.sparse.csr_array(X), sparse[index]], format="csr")
        offsets = partition.device.upload(_read_offsets(partition.rows.offsets, index, problem))
        matrix = partition.rows.matrix and partition.rows.matrix.take(index)
        labels = partition.rows.labels[index]
        yield RowBatch(X, indices, labels, weights[index], offsets, matrix, partition.class_weights)


def estimate_row_width(partition: MemoryBackend) -> float:
    """Return roughly the values that a row takes in a batch."""
    return partition.row_costs.read + LINK_COST


def _read_dense_columns(partition: MemoryBackend, index: Any, row_count: int) -> Any:
    if isinstance(partition, DeviceBackend):
        return partition.design.read_matrix(index, partition.device.xp.float64)
    table = partition.rows.table
    X = np.empty(
        (row_count, partition.n_dense), order="F" if isinstance(table.dense, list) else "C"
    )
    X[:, 0] = partition.intercept
    if table.n_dense:
        partition.scaling.transform_dense(table, index, slice(table.n_dense), X[:, 1:])
    return X


def _read_offsets(offsets: np.ndarray, index: Any, problem: Problems | None) -> Any:
    """Return the offset of each output's class, minus that of a pair's negative class."""
    if problem is None or not len(offsets):
        return 0.0
    by_class = offsets[index].T
    positive = by_class[np.minimum(problem.classes[0], len(by_class) - 1)]
    return positive - by_class[problem.negative_classes] if problem.is_pairwise else positive


def to_dense(matrix: Any) -> np.ndarray:
    """Return a sparse `matrix` as an array, and a dense one as it is."""
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


def scale_rows(matrix: Any, factors: np.ndarray) -> Any:
    """Multiply each row of a dense or sparse `matrix` by its factor."""
    if scipy.sparse.issparse(matrix):
        return scipy.sparse.diags_array(factors) @ matrix
    return matrix * get_device(matrix).upload(factors)[:, None]


def stack_scaled(matrices: Iterable[Any], factors: np.ndarray) -> Any:
    """Join `matrices` side by side, each with its rows scaled by one row of `factors`."""
    rows = range(factors.shape[0])
    blocks = [
        scale_rows(matrix, factors[row, :]) for row, matrix in zip(rows, matrices, strict=False)
    ]
    if len(blocks) == 1:
        return blocks[0]
    if scipy.sparse.issparse(blocks[0]):
        return scipy.sparse.hstack(blocks, "csr")
    return get_device(blocks[0]).xp.concat(blocks, axis=1)
