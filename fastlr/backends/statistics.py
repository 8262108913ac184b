"""Reductions that need no coefficients: column moments, and facts about the targets."""

from dataclasses import replace
from functools import partial

import numpy as np

from fastlr.backends.batches import compute_row_weights
from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend
from fastlr.data import TargetMatrix


def sum_moments(backend: Backend) -> np.ndarray:
    """Return the weighted sums of ``x != 0``, x and ``x**2``, as an array of shape (3, column)."""
    return backend.sum(_sum_partition_moments, 3 * len(backend.scaling.scale))[0]


def _sum_partition_moments(partition: MemoryBackend) -> tuple[np.ndarray]:
    if partition.rows.matrix is not None:  # the kernel applies class weights only to labels
        rows = replace(partition.rows, weights=compute_row_weights(partition))
        partition = replace(partition, rows=rows, label_factors=1.0)
    return (partition.sum_moments(),)


def count_weighted_rows(backend: Backend) -> int:
    """Return the number of rows whose sample weight is not zero."""
    return sum(backend.map(lambda each: each.n_rows - np.count_nonzero(each.rows.weights == 0)))


def count_class_rows(backend: Backend) -> np.ndarray:
    """Return the number of rows that give weight to each class."""
    return np.sum(list(backend.map(_count_class_rows)), axis=0)


def _count_class_rows(partition: MemoryBackend) -> np.ndarray:
    rows = partition.rows
    has_weight = compute_row_weights(partition) > 0
    if rows.matrix is None:
        return np.bincount(rows.labels[has_weight], minlength=len(partition.class_weights))
    return rows.matrix.find_members()[has_weight].sum(axis=0)


def read_labels(backend: Backend) -> np.ndarray:
    """Return each row's index into the classes."""
    return np.concatenate(list(backend.map(lambda partition: partition.rows.labels)))


def read_dropped(backend: Backend) -> np.ndarray:
    """Return a mask of the rows that were dropped for their missing values."""
    if not backend.dropped_count:
        return np.zeros(backend.n_rows, bool)
    return np.concatenate(list(backend.map(lambda partition: partition.rows.is_dropped)))


def read_targets(backend: Backend, indices: np.ndarray) -> list[np.ndarray]:
    """Return the labels, sample weights and offsets of the ascending `indices`, empty if absent."""
    results = backend.map(lambda each: each.rows.take_targets(each.rows.to_local_indices(indices)))
    return [np.concatenate(values) for values in zip(*results, strict=True)]


def read_target_matrix(backend: Backend, indices: np.ndarray) -> TargetMatrix | None:
    """Return the rows of `EncodedRows.matrix` at the ascending `indices`."""
    if backend.target_type == "classes":
        return None
    parts = list(
        backend.map(lambda each: each.rows.matrix.take(each.rows.to_local_indices(indices)))
    )
    return parts[0].stack(parts)


def find_fold_classes(backend: Backend, folds: np.ndarray) -> np.ndarray:
    """Tell, by fold and class, whether any row with weight has a positive count in `folds`."""
    return np.any(list(backend.map(partial(_find_fold_classes, folds))), axis=0)


def _find_fold_classes(folds: np.ndarray, partition: MemoryBackend) -> np.ndarray:
    rows = partition.rows
    has_weight = compute_row_weights(partition) > 0
    is_present = np.zeros((len(folds), *partition.class_weights.shape), bool)
    for fold, counts in enumerate(folds[:, rows.first_row : rows.first_row + partition.n_rows]):
        is_used = has_weight & (counts > 0)
        if rows.matrix is None:
            is_present[fold, rows.labels[is_used]] = True
        else:
            is_present[fold] = rows.matrix.sum_by_class(is_used * 1.0) * partition.class_weights > 0
    return is_present
