"""Sums of predicted probabilities, their slopes and their gradients, over rows without labels.

With contrasts B of shape (class - 1, column), a row's probabilities p of the classes after the
first have the derivative ``W = diag(p) - p p^T`` in its raw predictions ``B @ x + offset``.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastlr.backends.array_api.backend import choose_backend_type
from fastlr.backends.batches import RowBatch, iter_batches, to_dense
from fastlr.backends.interface import Backend
from fastlr.backends.memory import SharedMetadata
from fastlr.backends.rows import EncodedRows
from fastlr.data import raise_non_finite_error, to_host
from fastlr.interfaces import Problems
from fastlr.losses import Loss


class InternalModel(NamedTuple):
    """Coefficients in internal units, with what converts new rows to those units."""

    metadata: SharedMetadata
    loss: Loss
    problem: Problems
    coefficients: np.ndarray  # (output, column)

    @classmethod
    def from_backend(
        cls, backend: Backend, loss: Loss, problem: Problems, contrasts: np.ndarray
    ) -> Self:
        """Take the scaling and the classes of `backend`, and none of its rows or class weights."""
        fields = {name: getattr(backend, name) for name in SharedMetadata._fields}
        metadata = SharedMetadata(**fields)._replace(
            class_weights=np.ones(len(backend.classes)), target_type="classes"
        )
        return cls(metadata, loss, problem, loss.from_contrasts(contrasts))

    @property
    def contrasts(self) -> np.ndarray:
        """B, of shape (class - 1, column)."""
        return self.loss.to_contrasts(self.coefficients)

    def iter_batches(self, rows: EncodedRows, width: int) -> Iterator[RowBatch]:
        """Yield the `rows` that have weight, if the caller derives `width` values from each."""
        labelled = replace(rows, labels=np.zeros(rows.table.n_rows, np.int32))
        backend = self.metadata.make_backend(labelled, None, choose_backend_type(rows.table))
        for batch in iter_batches(backend, self.problem, width):
            with np.errstate(invalid="ignore", over="ignore"):
                is_finite = np.isfinite(to_host(batch.device.xp.sum(batch.X)))
            if not is_finite:
                raise_non_finite_error(rows.table)
            yield batch

    def compute_probabilities(self, raw_predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return p and ``1 - p``, of shape (class - 1, ...), for an array of (output, ...)."""
        probabilities, complements = self.loss.compute_probabilities(raw_predictions)
        later = slice(1 - self.loss.class_count, None)
        return probabilities[later], complements[later]


class Counterfactual(NamedTuple):
    """Settings of some internal columns, each of which is applied to all rows in turn."""

    columns: np.ndarray
    settings: Any  # dense or sparse, of shape (setting, len(columns))


FACTUAL = Counterfactual(np.empty(0, np.int64), np.empty((1, 0)))
"""The one setting that leaves the rows as they are."""


class EffectSums(NamedTuple):
    """Weighted sums over rows, and their derivatives in the contrasts."""

    values: np.ndarray  # (class - 1, effect)
    gradients: np.ndarray  # (class - 1, effect, class - 1, column)

    def add(self, other: EffectSums, factor: float = 1.0) -> EffectSums:
        """Return ``self + factor * other``."""
        return EffectSums(
            self.values + factor * other.values, self.gradients + factor * other.gradients
        )


def sum_slopes(model: InternalModel, rows: EncodedRows, columns: np.ndarray) -> EffectSums:
    """Sum ``e = W @ B[:, columns]``, the derivatives of p in the internal `columns`.

    With W fixed, e is linear in B. So if there are fewer classes than `columns`, the rows are
    summed for unit vectors in place of the columns of B.
    """
    slopes = model.contrasts[:, columns]
    size, column_count = model.contrasts.shape
    is_factored = size <= len(columns)
    directions = np.eye(size) if is_factored else slopes
    curvatures = np.zeros((size, size))
    gradients = np.zeros((size, directions.size, column_count))
    for batch in model.iter_batches(rows, directions.size):
        p, complements = model.compute_probabilities(
            to_host(batch.compute_raw_predictions(model.coefficients))
        )
        weighted = p * batch.weights
        curvatures += _sum_curvatures(weighted, p, complements)
        changes = weighted[:, None] * (directions[:, :, None] - directions.T @ p)
        for m in range(size):  # d e_k / d z_m = (delta_km - p_m) e_k - p_k e_m
            derivatives = -p[m] * changes - p[:, None] * changes[m]
            derivatives[m] += changes[m]
            gradients[m] += batch.multiply_transposed(derivatives.reshape(-1, len(batch.weights)))
    gradients = gradients.reshape(size, *directions.shape, column_count).transpose(1, 2, 0, 3)
    if is_factored:
        gradients = np.einsum("klmc,lj->kjmc", gradients, slopes)
    gradients[:, np.arange(len(columns)), :, columns] += curvatures
    return EffectSums(curvatures @ slopes, gradients)


def _sum_curvatures(weighted: np.ndarray, p: np.ndarray, complements: np.ndarray) -> np.ndarray:
    """Return the sum of ``weight * W``. The arguments have shape (class - 1, row)."""
    total = -weighted @ p.T
    np.fill_diagonal(total, np.vecdot(weighted, complements))
    return total


def sum_probabilities(
    model: InternalModel, rows: EncodedRows, counterfactuals: list[Counterfactual]
) -> list[EffectSums]:
    """Sum p under each setting of each of the `counterfactuals`, in one pass."""
    size, column_count = model.contrasts.shape
    counts = [each.settings.shape[0] for each in counterfactuals]
    totals = [
        EffectSums(np.zeros((size, count)), np.zeros((size, count, size, column_count)))
        for count in counts
    ]
    curvatures = [np.zeros((size, count, size)) for count in counts]
    for batch in model.iter_batches(rows, size * max(counts)) if counts else ():
        for each, total, curvature in zip(counterfactuals, totals, curvatures, strict=True):
            _add_probabilities(model, batch, each, total, curvature)
    for (columns, settings), total, curvature in zip(
        counterfactuals, totals, curvatures, strict=True
    ):
        total.gradients[..., columns] = curvature[..., None] * to_dense(settings)[:, None]
    return totals


def _add_probabilities(
    model: InternalModel,
    batch: RowBatch,
    counterfactual: Counterfactual,
    total: EffectSums,
    curvature: np.ndarray,
) -> None:
    """Add p and ``W x`` to `total`, with the rows' own x, and add W to `curvature`."""
    others = model.coefficients.copy()
    others[:, counterfactual.columns] = 0
    shifts = model.coefficients[:, counterfactual.columns] @ counterfactual.settings.T
    p, complements = model.compute_probabilities(
        to_host(batch.compute_raw_predictions(others))[:, None] + shifts[:, :, None]
    )
    weighted = p * batch.weights  # (class - 1, setting, row)
    total.values[:] += weighted.sum(axis=2)
    for m in range(len(p)):
        derivatives = -weighted * p[m]
        derivatives[m] = weighted[m] * complements[m]
        curvature[:, :, m] += derivatives.sum(axis=2)
        products = batch.multiply_transposed(derivatives.reshape(-1, len(batch.weights)))
        total.gradients[:, :, m] += products.reshape(*p.shape[:2], -1)
