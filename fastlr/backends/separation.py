"""The reductions that detect separation: extremes by class, and violated margin constraints."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fastlr.backends.batches import RowBatch, iter_batches, stack_scaled, to_dense
from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend
from fastlr.data import get_device, to_host
from fastlr.losses import Loss

_ROUNDING = 1e-11  # of the sum of the absolute terms of a raw prediction
_MIN_STRICT_MARGIN = 1e3 * _ROUNDING


def find_extremes(
    backend: Backend, basis: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the minima and maxima of X, or of ``X @ basis``, each of shape (class, column).

    The classes are those of the flattened `Backend.class_totals`.
    """
    return reduce(
        lambda first, second: (np.minimum(first[0], second[0]), np.maximum(first[1], second[1])),
        backend.map(partial(_find_partition_extremes, basis)),
    )


def _find_partition_extremes(
    basis: np.ndarray | None, partition: MemoryBackend
) -> tuple[np.ndarray, np.ndarray]:
    column_count = 1 + len(partition.scaling.scale) if basis is None else basis.shape[1]
    minima = np.full((partition.class_weights.size, column_count), np.inf)
    maxima = -minima
    order = np.argsort(partition.rows.labels, kind="stable")
    for batch in iter_batches(partition, order=order):
        X = batch.X if basis is None else batch.X @ batch.device.upload(basis)
        for label, index in _iter_class_rows(batch):
            rows = batch.device.take(X, index)
            low = to_host(to_dense(batch.device.xp.min(rows, axis=0)))
            high = to_host(to_dense(batch.device.xp.max(rows, axis=0)))
            np.minimum(minima[label], low.ravel(), out=minima[label])
            np.maximum(maxima[label], high.ravel(), out=maxima[label])
    return minima, maxima


def _iter_class_rows(batch: RowBatch) -> Iterator[tuple[int, Any]]:
    """Yield each class that has weight in a `batch` sorted by label, with an index of its rows."""
    if batch.matrix is None:
        labels, starts = np.unique(batch.labels, return_index=True)
        return zip(labels, map(slice, starts, [*starts[1:], None], strict=True), strict=True)
    by_class = enumerate(map(np.flatnonzero, batch.find_members().T))
    return ((label, rows) for label, rows in by_class if len(rows))


class Violations(NamedTuple):
    """How a direction fares under the constraints that no row's odds of its class may fall.

    There is one linear constraint for each row and each class but its own.
    """

    strict_count: int  # the constraints that hold strictly
    constraint_sum: np.ndarray  # (flattened coefficient,)
    amounts: np.ndarray  # (violation,): the largest relative violations, descending
    constraints: Any  # CSR of shape (violation, flattened coefficient)


def find_violations(
    backend: Backend, loss: Loss, assignments: np.ndarray, direction: np.ndarray, max_count: int
) -> Violations:
    """Check a `direction` of shape (output, column), and keep its `max_count` worst violations.

    `assignments` is the result of `Loss.assign_classes`.
    """
    task = partial(_check_partition, loss, assignments, direction, max_count)
    return _merge_violations(backend.map(task), direction.size, max_count)


def _check_partition(
    loss: Loss,
    assignments: np.ndarray,
    direction: np.ndarray,
    max_count: int,
    partition: MemoryBackend,
) -> Violations:
    results: Iterable[Violations]
    if partition.rows.matrix is None:
        order = np.flatnonzero(assignments[partition.rows.labels] >= 0)
        results = (
            _check_rows(loss, batch.X, assignments[batch.labels], direction, max_count)
            for batch in iter_batches(partition, width=len(direction), order=order)
        )
    else:
        results = (
            _check_rows(
                loss,
                batch.device.take(batch.X, rows),
                np.full(len(rows), label),
                direction,
                max_count,
            )
            for batch in iter_batches(partition, width=len(direction))
            for label, rows in _list_assigned_rows(batch, assignments)
        )
    return _merge_violations(results, direction.size, max_count)


def _list_assigned_rows(batch: RowBatch, assignments: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each class of a problem that has weight in `batch`, with the indices of its rows."""
    is_member = batch.find_members()
    labels = range(assignments.max() + 1)
    by_class = (np.flatnonzero(is_member[:, assignments == k].any(axis=1)) for k in labels)
    return [(label, rows) for label, rows in enumerate(by_class) if len(rows)]


def _check_rows(
    loss: Loss, X: Any, labels: np.ndarray, direction: np.ndarray, max_count: int
) -> Violations:
    classes = np.arange(loss.class_count)[:, None]
    outputs = slice(-loss.output_count, None)
    device = get_device(X)
    scores = loss.pad_to_classes(to_host(device.upload(direction) @ X.T))
    log_odds = scores[labels, np.arange(len(labels))] - scores
    log_odds /= to_host(abs(X) @ device.upload(np.abs(direction).sum(axis=0))) + 1e-300
    amounts = -log_odds.min(axis=0)
    worst = _find_largest_violations(amounts, max_count)
    indicators = (classes == labels).astype(np.float64)
    factors = indicators[:, worst] - (classes == log_odds[:, worst].argmin(axis=0))
    worst_rows = scipy.sparse.csr_array(to_host(device.take(X, worst)))
    return Violations(
        int(np.count_nonzero(log_odds > _MIN_STRICT_MARGIN)),
        to_host(device.upload(loss.class_count * indicators[outputs] - 1) @ X).ravel(),
        amounts[worst],
        stack_scaled(itertools.repeat(worst_rows), factors[outputs]),
    )


def _find_largest_violations(amounts: np.ndarray, max_count: int) -> np.ndarray:
    violated = np.flatnonzero(amounts > _ROUNDING)
    return violated[np.argsort(-amounts[violated], kind="stable")[:max_count]]


def _merge_violations(results: Iterable[Violations], size: int, max_count: int) -> Violations:
    merged = Violations(0, np.zeros(size), np.empty(0), scipy.sparse.csr_array((0, size)))
    for result in results:
        amounts = np.append(merged.amounts, result.amounts)
        worst = _find_largest_violations(amounts, max_count)
        merged = Violations(
            merged.strict_count + result.strict_count,
            merged.constraint_sum + result.constraint_sum,
            amounts[worst],
            scipy.sparse.vstack([merged.constraints, result.constraints], "csr")[worst],
        )
    return merged
