"""The observations that rows stand for: one each, or under counts as many as they count."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastlr.backends.batches import RowBatch, compute_row_weights
from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend
from fastlr.data import ClassFractions, TargetMatrix
from fastlr.interfaces import Problems


class WeightCounts(NamedTuple):
    """Facts about the observations that have weight."""

    observation_count: float
    total: float  # of their sample weights
    fractional_count: float  # of rows whose sample weight is not a whole number
    above_one_count: float  # of rows whose sample weight exceeds 1


def _has_counts(matrix: TargetMatrix | None) -> bool:
    return isinstance(matrix, ClassFractions) and len(matrix.trials) > 0


def read_sample_weights(partition: MemoryBackend) -> np.ndarray:
    """Return the weights that the user gave, without the rows' total counts."""
    rows: Any = partition.rows
    if _has_counts(rows.matrix):
        return rows.weights / np.maximum(rows.matrix.trials, 1)
    return rows.weights if len(rows.weights) else np.broadcast_to(1.0, len(rows.labels))


def count_sample_weights(backend: Backend) -> WeightCounts:
    """Count the observations, and classify their sample weights."""
    return WeightCounts(*map(float, backend.sum(_count_sample_weights, len(WeightCounts._fields))))


def _count_sample_weights(partition: MemoryBackend) -> tuple[Any, ...]:
    matrix: Any = partition.rows.matrix
    has_weight = compute_row_weights(partition) > 0
    counts = has_weight
    if _has_counts(matrix):
        counts = (
            has_weight * (matrix.trials * matrix.sum_masses(partition.class_weights > 0)).round()
        )
    weights = read_sample_weights(partition)
    return (
        counts.sum(),
        (counts * weights).sum(),
        (has_weight & (weights != weights.round())).sum(),
        (has_weight & (weights > 1)).sum(),
    )


def iter_observations(batch: RowBatch, problem: Problems) -> Iterator[tuple[Any, Any, Any]]:
    """Split the rows into groups of equal observations, which under counts is one per class.

    Yields
    ------
    targets : ndarray of shape (output, row) or (output, 1)
    masses : ndarray of shape (row,)
        The total weight of each row's observations in the group.
    counts : ndarray of shape (row,), or 1
        Their number, or 1 where there are none.
    """
    matrix: Any = batch.matrix
    if not _has_counts(matrix):
        yield batch.compute_targets(problem), batch.weights, 1
        return
    weights = batch.weights / matrix.sum_masses(batch.class_weights)
    for label, (fractions, class_weight) in enumerate(
        zip(matrix.values.T, batch.class_weights, strict=True)
    ):
        counts = (fractions * matrix.trials).round().clip(1, None)
        yield label == problem.classes.T, weights * fractions * class_weight, counts
