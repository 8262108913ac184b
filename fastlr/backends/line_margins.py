"""The loss along a line, from cached margins and without reading X.

At ``coefficients + t * step`` the margins are ``z + t * u``. That is a model with the offsets z,
the columns u and the coefficients ``t * I``, so the same kernels evaluate it.
"""

from dataclasses import replace

import numpy as np

from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend
from fastlr.backends.prediction import Predictor
from fastlr.backends.rows import NO_OFFSETS
from fastlr.data import Table, make_identity_scaling
from fastlr.interfaces import NO_GRAMS, Prediction, Problems, Reduction


class LineMargins:
    """One `problem` in memory that is not a pair. The arrays have shape (output, column)."""

    def __init__(
        self, backend: Backend, problem: Problems, coefficients: np.ndarray, step: np.ndarray
    ) -> None:
        assert isinstance(backend, MemoryBackend)
        rows = backend.rows
        count = len(step)
        margins = compute_margins(backend, np.concatenate([coefficients, step]))
        index = backend.order if len(backend.order) else slice(None)
        offsets = np.zeros((rows.table.n_rows, len(backend.classes) if count > 1 else 1))
        columns = np.minimum(problem.classes[0], offsets.shape[1] - 1)
        changes = np.zeros((rows.table.n_rows, count))
        changes[index] = margins[:, count:]
        for output, column in enumerate(columns):
            offsets[index, column] = margins[:, output]
        if len(rows.offsets):
            offsets[:, columns] += rows.offsets.take(problem.classes[0], axis=1, mode="clip")
        # The plan holds addresses, so the backend must outlive it.
        self._backend = replace(backend, rows=replace(rows, offsets=offsets)).with_table(
            Table(changes, None, len(changes), count), make_identity_scaling(count)
        )
        self._plan = self._backend.plan(problem, Reduction.GRADIENT, NO_GRAMS)
        self._unit = np.eye(count, count + 1, 1)[None]

    def evaluate(self, length: float) -> tuple[float, float]:
        """Return the loss at ``t = length``, and its derivative in t."""
        losses, gradient, _, _ = self._plan.run(length * self._unit, NO_GRAMS, None)
        return losses[0], np.trace(gradient[0], 1)


def compute_margins(backend: MemoryBackend, coefficients: np.ndarray) -> np.ndarray:
    """Return the margins of the selected rows without their offsets, of shape (row, output)."""
    coef, intercept = backend.scaling.to_user(coefficients)
    outputs = Problems.from_classes(np.arange(len(coef))[:, None])
    predictor = Predictor(coef, intercept, outputs, len(coef), False, is_multilabel=True)
    rows = replace(backend.rows, offsets=NO_OFFSETS)
    return predictor.predict(Prediction.SCORES, rows, backend.n_jobs, backend.order)
