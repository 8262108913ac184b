"""Exact second-order sums for one problem. Write the Hessian of its loss as ``J.T @ J``."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastlr.backends.batches import iter_batches, scale_rows, stack_scaled, to_dense
from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend
from fastlr.interfaces import GramKind, Problems
from fastlr.losses import Loss

_BATCH_VALUE_COUNT = 1 << 22  # enough to amortise adding each batch's large matrix


class Selection(NamedTuple):
    """Some coefficients of a single problem, and the point at which to take derivatives."""

    loss: Loss
    problem: Problems
    coefficients: np.ndarray  # (output, column)
    indices: np.ndarray  # ascending, into the flattened coefficients

    def list_spans(self) -> list[slice]:
        """Return the range of `indices` that belongs to each output."""
        output_count, column_count = self.coefficients.shape
        starts = np.searchsorted(self.indices, column_count * np.arange(output_count + 1))
        return [slice(*ends) for ends in itertools.pairwise(starts)]


def _iter_blocks(
    selection: Selection, partition: MemoryBackend, width: int
) -> Iterator[tuple[list[Any], np.ndarray, np.ndarray]]:
    """Yield each output's selected columns of X, the weights and the raw predictions."""
    columns = selection.indices % selection.coefficients.shape[1]
    spans = selection.list_spans()
    width = max(width, len(spans))
    for batch in iter_batches(partition, selection.problem, width, value_count=_BATCH_VALUE_COUNT):
        blocks = [batch.device.take(batch.X, columns[span], axis=1) for span in spans]
        weights = batch.device.upload(batch.weights)
        yield blocks, weights, batch.compute_raw_predictions(selection.coefficients)


def sum_hessian_submatrix(backend: Backend, selection: Selection, damping: float) -> np.ndarray:
    """Return ``J.T @ J`` on the selected coefficients. `damping` adds to each row's curvature."""
    return backend.sum(partial(_sum_hessian, selection, damping), len(selection.indices) ** 2)[0]


def _sum_hessian(
    selection: Selection, damping: float, partition: MemoryBackend
) -> tuple[np.ndarray]:
    size = len(selection.indices)
    spans = selection.list_spans()
    xp = partition.device.xp
    total = partition.device.zeros(size, size)
    width = 0 if partition.design.n_sparse else size
    for blocks, weights, raw_predictions in _iter_blocks(selection, partition, width):
        probabilities, complements = selection.loss.compute_probabilities(raw_predictions)
        if selection.loss.gram_kind == GramKind.PER_PAIR:
            scaled = stack_scaled(blocks, probabilities * xp.sqrt(weights))
            couplings = to_dense(scaled.T @ scaled)
            for span in spans:  # p - p**2 would cancel, so these blocks are summed separately
                couplings[span, span] = 0
            total -= couplings
        curvatures = weights * (probabilities * complements + float(damping))
        for span, block, row_weights in zip(spans, blocks, xp.unstack(curvatures), strict=True):
            scaled = scale_rows(block, xp.sqrt(row_weights))
            total[span, span] += to_dense(scaled.T @ scaled)
    return (total,)


def multiply_directions(backend: Backend, selection: Selection, directions: np.ndarray) -> Any:
    """Return ``J.T @ Y`` and ``Y.T @ Y`` for ``Y = J @ directions``.

    `directions` has shape (selected coefficient, direction). Multiplying before squaring keeps the
    digits of nearly null directions, which the Hessian itself has lost.
    """
    return backend.sum(partial(_multiply_directions, selection, directions), 2 * directions.size)


def _multiply_directions(
    selection: Selection, directions: np.ndarray, partition: MemoryBackend
) -> tuple[np.ndarray, np.ndarray]:
    count = directions.shape[1]
    spans = selection.list_spans()
    xp = partition.device.xp
    directions = partition.device.upload(directions)
    products = xp.zeros_like(directions)
    gram = partition.device.zeros(count, count)
    for blocks, weights, raw_predictions in _iter_blocks(selection, partition, len(spans) * count):
        changes = xp.stack([X @ directions[span, :] for X, span in zip(blocks, spans, strict=True)])
        curvatures, changes = selection.loss.factor_hessian(raw_predictions, changes)
        roots = xp.sqrt(weights * curvatures)[..., None]
        changes *= roots
        stacked = xp.reshape(changes, (-1, count))
        gram += stacked.T @ stacked
        for block, span, weighted in zip(blocks, spans, xp.unstack(changes * roots), strict=True):
            products[span, :] += block.T @ weighted
    return products, gram


def sum_leverage_gradient(backend: Backend, selection: Selection, root: np.ndarray) -> np.ndarray:
    """Return ``sum(h (p - 1/2) x)``: the gradient of ``-log(det(H)) / 2`` for a binomial loss.

    ``root @ root.T`` is the inverse of the Hessian H, and h is a row's leverage.
    """
    return backend.sum(partial(_sum_leverage_gradient, selection, root), len(root))[0]


def _sum_leverage_gradient(
    selection: Selection, root: np.ndarray, partition: MemoryBackend
) -> tuple[np.ndarray]:
    device = partition.device
    total = device.zeros(len(root))
    for batch in iter_batches(partition, selection.problem, len(root)):
        raw_predictions = batch.compute_raw_predictions(selection.coefficients)
        positive, negative = selection.loss.compute_probabilities(raw_predictions[0, :])
        whitened = batch.X @ device.upload(root)
        curvatures = device.upload(batch.weights) * positive * negative
        leverages = curvatures * device.xp.vecdot(whitened, whitened)
        total += (leverages * (positive - negative) / 2) @ batch.X
    return (total,)
