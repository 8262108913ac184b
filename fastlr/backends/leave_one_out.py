"""Each row's margins after one Newton step toward the fit without that row.

A row has the weighted gradient g and Hessian W in its margins z, and ``Q = J @ inverse(H) @ J.T``,
where J is the Jacobian of z and H the objective's Hessian. By the Woodbury identity, the step
changes z by ``inverse(I - Q @ W) @ Q @ g`` (Rad and Maleki, 2020).
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fastlr.backends.batches import RowBatch, compute_row_weights, iter_batches, scale_rows
from fastlr.backends.hessians import Selection
from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend
from fastlr.losses import Loss

_MIN_PROBABILITY = np.finfo(np.float64).eps  # where scikit-learn's log loss clips
_MIN_FITTED_PROBABILITY = np.finfo(np.float64).tiny
_MIN_LEVERAGE_COMPLEMENT = 1e-9  # a leverage closer to 1 is 1, up to rounding


class LeaveOneOutStep(NamedTuple):
    """What the rows' Newton steps share. Arrays are indexed like ``selection.indices``.

    Attributes
    ----------
    selection : Selection
        The optimum, and the coefficients that are free to move.
    root : ndarray of shape (coefficient, rank)
        ``root @ root.T`` is a generalised inverse of H.
    curvatures : ndarray of shape (coefficient,)
        The diagonal of the loss's Hessian.
    resets : ndarray of shape (coefficient,), or None
        Under L1 or bounds, each coefficient's change if its column had no row.
    probabilities : ndarray of shape (row,), or None
        For a sample in memory: the factors that restore the rows' true weights.
    """

    selection: Selection
    root: np.ndarray
    curvatures: np.ndarray
    resets: np.ndarray | None
    probabilities: np.ndarray | None = None


class LeftOutRows(NamedTuple):
    """The rows of positive weight, in ascending order."""

    indices: np.ndarray  # (row,)
    weights: np.ndarray  # (row,): in a sample, divided by the probability
    margins: np.ndarray  # (row, output): from the fit without the row
    losses: np.ndarray  # (row,): the unweighted log loss at `margins`
    fitted_losses: np.ndarray  # (row,): the same at the optimum, without clipping


def compute_left_out_rows(backend: Backend, step: LeaveOneOutStep) -> LeftOutRows:
    """Take the step of each row, in one pass."""
    partitions = backend.map(partial(_compute_partition, step))
    batches = [batch for partition in partitions for batch in partition]
    return LeftOutRows(*map(np.concatenate, zip(*batches, strict=True)))


def _compute_partition(step: LeaveOneOutStep, partition: MemoryBackend) -> list[LeftOutRows]:
    loss, problem, coefficients, _ = step.selection
    results = []
    for batch in iter_batches(partition, problem, len(coefficients) * len(step.root)):
        targets = batch.compute_targets(problem)
        fitted_margins = batch.compute_raw_predictions(coefficients)
        margins = fitted_margins + _compute_margin_changes(step, batch, fitted_margins, targets)
        results.append(
            LeftOutRows(
                batch.indices + partition.rows.first_row,
                batch.weights,
                margins.T,
                _compute_losses(loss, margins, targets, _MIN_PROBABILITY),
                _compute_losses(loss, fitted_margins, targets, _MIN_FITTED_PROBABILITY),
            )
        )
    return results


def _compute_losses(
    loss: Loss, margins: np.ndarray, targets: np.ndarray, min_probability: float
) -> np.ndarray:
    """Return each row's cross-entropy, for `margins` and `targets` of shape (output, row)."""
    probabilities, complements = loss.compute_probabilities(margins)
    if loss.output_count == 1:
        probabilities = np.concatenate([complements, probabilities])
        targets = np.concatenate([1 - targets, targets])
    return -(targets * np.log(np.maximum(probabilities, min_probability))).sum(axis=0)


def _compute_margin_changes(
    step: LeaveOneOutStep, batch: RowBatch, margins: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return the effect of the step on `margins`. All three have shape (output, row)."""
    selection = step.selection
    output_count, column_count = selection.coefficients.shape
    probabilities, complements = selection.loss.compute_probabilities(margins)
    curvatures = probabilities * complements
    columns = selection.indices % column_count
    changes = np.zeros(margins.shape)
    whitened = np.empty((len(batch.indices), output_count, step.root.shape[1]))
    for output, span in enumerate(selection.list_spans()):
        X = batch.X if span.stop - span.start == column_count else batch.X[:, columns[span]]
        if step.resets is not None:
            singletons = _select_singletons(
                X, batch.weights * curvatures[output], step.curvatures[span]
            )
            changes[output] = singletons @ step.resets[span]
            X = X - singletons
        whitened[:, output] = X @ step.root[span]
    weights = batch.weights
    if step.probabilities is not None:
        weights = weights * step.probabilities[batch.indices]
    gradients = weights * (probabilities * (1 - targets) - complements * targets)
    if output_count == 1:
        variances = np.vecdot(whitened, whitened).T
        leverages = variances * weights * curvatures
        return changes + variances * gradients / np.maximum(1 - leverages, _MIN_LEVERAGE_COMPLEMENT)
    selection.loss.centre(whitened)  # a shift of all classes has no effect, but may be huge
    covariances = whitened @ whitened.mT
    hessians = -probabilities.T[:, :, None] * probabilities.T[:, None]
    np.einsum("ikk->ki", hessians)[:] = curvatures
    identity = (1 + _MIN_LEVERAGE_COMPLEMENT) * np.eye(output_count)
    matrices = identity - covariances @ (weights[:, None, None] * hessians)
    return changes + np.linalg.solve(matrices, covariances @ gradients.T[..., None])[..., 0].T


def _select_singletons(X: Any, row_curvatures: np.ndarray, column_curvatures: np.ndarray) -> Any:
    """Return the entries of X that are the only ones of their column, with zeros elsewhere.

    Without its row, such a coefficient stops at its breakpoint, which a Newton step would pass.
    """
    thresholds = (1 - _MIN_LEVERAGE_COMPLEMENT) * column_curvatures
    squares = scale_rows(X**2, row_curvatures)
    if not scipy.sparse.issparse(X):
        return X * (squares > thresholds)
    squares.data = squares.data > thresholds[squares.indices]
    return X * squares


def find_weighted_rows(backend: Backend) -> np.ndarray:
    """Return `LeftOutRows.indices`: the ascending indices of the rows of positive weight."""
    return np.flatnonzero(np.concatenate(list(backend.map(compute_row_weights))))
