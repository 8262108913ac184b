"""Sums of outer products of scores, over rows or clusters: the middle of a sandwich covariance."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fastlr.backends.array_api.sums import sum_runs
from fastlr.backends.batches import (
    RowBatch,
    compute_row_weights,
    estimate_row_width,
    iter_batches,
    stack_scaled,
    to_dense,
)
from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend
from fastlr.backends.observations import iter_observations, read_sample_weights
from fastlr.data import is_foreign_array, to_host
from fastlr.interfaces import Problems
from fastlr.losses import Loss

_MAX_SPARSE_DENSITY = 0.05  # above it, a dense product is faster


def find_max_variance(backend: Backend, root: np.ndarray) -> float:
    """Return the largest ``|x @ root|^2`` of a row, for `root` of shape (column, rank)."""
    return max(backend.map(partial(_find_max_variance, root)))


def _find_max_variance(root: np.ndarray, partition: MemoryBackend) -> float:
    device = partition.device
    whitened = (batch.X @ device.upload(root) for batch in iter_batches(partition, width=len(root)))
    return max(
        (float(device.xp.max(device.xp.vecdot(rows, rows))) for rows in whitened), default=0.0
    )


class ScoreRequest(NamedTuple):
    """Defines a row's score: its gradient in the contrasts, times `basis` if there is one."""

    loss: Loss
    problem: Problems
    coefficients: np.ndarray  # (output, column)
    basis: np.ndarray | None  # (flattened contrast, size)
    has_frequencies: bool  # whether a sample weight counts observations, or scales one score

    @property
    def size(self) -> int:
        """The length of a score."""
        if self.basis is not None:
            return self.basis.shape[1]
        return (self.loss.class_count - 1) * self.coefficients.shape[1]

    def compute_scores(self, batch: RowBatch, targets: np.ndarray, factors: np.ndarray) -> Any:
        """Return the scores times the rows' `factors`, as a matrix of shape (row, size)."""
        raw_predictions = to_host(batch.compute_raw_predictions(self.coefficients))
        residuals = self.loss.compute_gradient(raw_predictions, targets)[
            1 - self.loss.class_count :
        ]
        scores = stack_scaled(itertools.repeat(batch.X), residuals * factors)
        return scores if self.basis is None else scores @ batch.device.upload(self.basis)

    def iter_batches(
        self, partition: MemoryBackend, order: np.ndarray | None = None
    ) -> Iterator[RowBatch]:
        """Yield batches whose scores stay in cache."""
        width = max(self.size, self.loss.class_count * estimate_row_width(partition))
        return iter_batches(partition, self.problem, width, order)


def sum_score_products(
    backend: Backend, request: ScoreRequest, clusters: np.ndarray | None
) -> tuple[np.ndarray, int]:
    """Return the sum of the scores' outer products, and the number of clusters with weight.

    With `clusters`, which numbers each row's cluster from 0, the weighted scores are first summed
    by cluster. Only clusters that span partitions leave them.
    """
    if clusters is None:
        return backend.sum(partial(_sum_by_row, request), request.size**2)[0], 0
    sizes = np.bincount(clusters)
    total = np.zeros((request.size, request.size))
    has_weight = np.zeros(len(sizes), bool)
    partial_sums = scipy.sparse.csr_array((len(sizes), request.size))
    for products, incomplete, sums, weighted in backend.map(
        partial(_sum_by_cluster, request, clusters, sizes)
    ):
        total += products
        partial_sums += _sum_rows_by_key(incomplete, sums, len(sizes))
        has_weight[weighted] = True
    _add_gram(total, partial_sums[np.diff(partial_sums.indptr) > 0])
    return total, int(has_weight.sum())


def _sum_by_row(request: ScoreRequest, partition: MemoryBackend) -> tuple[np.ndarray]:
    total = np.zeros((request.size, request.size))
    sample_weights = read_sample_weights(partition)
    for batch in request.iter_batches(partition):
        frequencies = sample_weights[batch.indices] if request.has_frequencies else 1.0
        for targets, masses, counts in iter_observations(batch, request.problem):
            # Each of m observations has the weight masses / m, which m products square.
            factors = masses / np.sqrt(frequencies * counts)
            _add_gram(total, request.compute_scores(batch, targets, factors))
    return (total,)


def _sum_by_cluster(
    request: ScoreRequest, clusters: np.ndarray, sizes: np.ndarray, partition: MemoryBackend
) -> tuple[np.ndarray, np.ndarray, Any, np.ndarray]:
    """Return the products of complete clusters; the others and their sums; those with weight."""
    clusters = clusters[partition.rows.first_row :][: partition.n_rows]
    local, row_keys, counts = np.unique(clusters, return_inverse=True, return_counts=True)
    is_incomplete = counts < sizes[local]
    total = np.zeros((request.size, request.size))
    pending_sums = [scipy.sparse.csr_array((0, request.size))]
    pending_keys = [row_keys[:0]]
    for batch in request.iter_batches(partition, np.argsort(row_keys, kind="stable")):
        keys, inverse = np.unique(row_keys[batch.indices], return_inverse=True)
        scores = request.compute_scores(
            batch, batch.compute_targets(request.problem), batch.weights
        )
        sums = _sum_rows_by_key(inverse, scores, len(keys))
        is_pending = is_incomplete[keys]
        is_pending[[0, -1]] = True  # they may continue in the neighbouring batches
        _add_gram(total, batch.device.take(sums, np.flatnonzero(~is_pending)))
        pending = to_host(batch.device.take(sums, np.flatnonzero(is_pending)))
        pending_sums.append(scipy.sparse.csr_array(pending))
        pending_keys.append(keys[is_pending])
    keys, inverse = np.unique(np.concatenate(pending_keys), return_inverse=True)
    sums = _sum_rows_by_key(inverse, scipy.sparse.vstack(pending_sums, "csr"), len(keys))
    _add_gram(total, sums[~is_incomplete[keys]])
    weighted = local[np.bincount(row_keys, compute_row_weights(partition)) > 0]
    return total, local[keys[is_incomplete[keys]]], sums[is_incomplete[keys]], weighted


def _sum_rows_by_key(keys: np.ndarray, matrix: Any, key_count: int) -> Any:
    """Add up the rows of `matrix` that have the same key, in ``range(key_count)``."""
    if is_foreign_array(matrix):  # a batch, in which all keys occur, in order
        return sum_runs(keys, matrix)
    entries = np.ones(len(keys)), (keys, np.arange(len(keys)))
    return scipy.sparse.csr_array(entries, (key_count, len(keys))) @ matrix


def _add_gram(total: np.ndarray, matrix: Any) -> None:
    """``total += matrix.T @ matrix``."""
    if scipy.sparse.issparse(matrix) and matrix.nnz < _MAX_SPARSE_DENSITY * math.prod(matrix.shape):
        products = (matrix.T @ matrix).tocoo()
        total[products.coords] += products.data
    else:
        matrix = to_dense(matrix)
        total += to_host(matrix.T @ matrix)
