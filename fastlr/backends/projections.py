"""Linear projections of some rows of X."""

from functools import partial
from typing import Any

import numpy as np

from fastlr.backends.batches import iter_batches, to_dense
from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend
from fastlr.data import to_host


def project_rows(
    backend: Backend, indices: np.ndarray, left: Any, right: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ``left @ X``, ``X @ right`` and the labels, for the rows at the ascending `indices`.

    X is in internal units, `left` is a CSC matrix, and `right` a vector. The rows must have weight.
    """
    size = left.shape[0] * len(right) + 2 * len(indices)
    return backend.sum(partial(_project_rows, indices, left, right), size)


def _project_rows(
    indices: np.ndarray, left: Any, right: np.ndarray, partition: MemoryBackend
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    left_product = np.zeros((left.shape[0], len(right)))
    right_product = np.zeros(len(indices))
    labels = np.zeros(len(indices))
    for batch in iter_batches(partition, order=partition.rows.to_local_indices(indices)):
        X = to_host(batch.X)
        positions = np.searchsorted(indices, partition.rows.first_row + batch.indices)
        left_product += to_dense(left[:, positions] @ X)
        right_product[positions] = X @ right
        labels[positions] = batch.labels
    return left_product, right_product, labels
