"""Predictions on a device, by the formulas of `backends.cpu.predict` and `backends.cpu.pairs`.

Margins have shape (output, row), and scores (class, row).
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastlr.backends.array_api.design import ArrayProducts, DeviceCoefficients, DeviceDesign
from fastlr.backends.array_api.rows import DeviceProblems
from fastlr.backends.rows import EncodedRows
from fastlr.data import HOST, Device, iter_row_slices, to_host
from fastlr.interfaces import (
    CERTAIN_MARGIN,
    MAX_COUPLED_MARGIN,
    MIN_COUPLING_PIVOT_RATIO,
    Prediction,
    Problems,
)
from fastlr.losses import make_loss


class DevicePredictor:
    """A `Predictor`, for `rows` whose table is on a device."""

    def __init__(self, predictor: Any, rows: EncodedRows) -> None:
        self._model = predictor
        self._rows = rows
        self._design = DeviceDesign(rows.table)  # type: ignore[arg-type]
        self.device = device = self._design.device
        self._problems = DeviceProblems.from_problems(predictor.problems, device)
        self._coefficients = DeviceCoefficients(
            device.upload(predictor.coef, device.xp.float64),
            device.upload(np.reshape(predictor.intercept, (-1, 1)), device.xp.float64),
        )

    def predict(self, kind: Prediction, order: np.ndarray, output: Device) -> tuple[Any, bool]:
        """Return the predictions on `output`, and whether all margins were finite."""
        xp = self.device.xp
        row_count = len(order) or self._rows.table.n_rows
        result = None
        nan_flag = 0.0
        for rows, margins in self._iter_margins(order):
            nan_flag += xp.sum(0.0 * margins[0, :])  # a NaN or infinity reaches every margin
            values = self._convert_margins(kind, margins)
            values = to_host(values) if output is HOST else values
            if result is None:
                shape = row_count, *values.shape[1:]
                result = output.xp.empty(shape, dtype=values.dtype, device=output.handle)
            result[rows, ...] = values
        return result, float(nan_flag) == 0

    def _iter_margins(self, order: np.ndarray) -> Iterator[tuple[slice, Any]]:
        xp = self.device.xp
        products = ArrayProducts(self._design, xp.float64)
        class_count = self._model.class_count
        width = max(
            self._design.column_count,
            2 * class_count ** (2 if self._model.problems.is_pairwise else 1),
        )
        for rows in iter_row_slices(len(order) or self._rows.table.n_rows, width):
            index = order[rows] if len(order) else rows
            margins = products.multiply(self._coefficients, products.read_operand(index))
            if len(self._rows.offsets):
                offsets = self._problems.arrange_offsets(self._rows.offsets[index])
                margins += xp.reshape(offsets, (-1, margins.shape[1]))
            yield rows, margins

    def _convert_margins(self, kind: Prediction, margins: Any) -> Any:
        """Return class indices of shape (row,), or values of shape (row, class or 1)."""
        xp = self.device.xp
        if self._model.is_multilabel:
            return _convert_independent_margins(kind, margins, xp).T
        if kind == Prediction.SCORES and self._model.class_count == 2:
            return margins.T
        scores = self._compute_scores(kind, margins)
        if kind == Prediction.LABELS:
            return xp.argmax(scores, axis=0)
        if kind == Prediction.SCORES:
            return scores.T
        loss = make_loss(scores.shape[0])
        if kind == Prediction.PROBABILITIES:
            return loss.compute_probabilities(scores)[0].T
        scores = scores - xp.max(scores, axis=0)  # first, so that the largest cancels exactly
        return (scores - loss.evaluate(scores, scores == 0)[0]).T

    def _compute_scores(self, kind: Prediction, margins: Any) -> Any:
        """Return scores whose softmax is the probabilities, or the votes."""
        xp = self.device.xp
        problems: Problems = self._model.problems
        if self._model.class_count == 2:
            return xp.concat([xp.zeros_like(margins), margins])
        if problems.is_pairwise:
            table = _tabulate_pairs(margins, self._model.class_count, self.device)
            return (_couple_probabilities if self._model.is_coupled else _count_votes)(table, xp)
        if len(problems.classes) > 1 and kind >= Prediction.PROBABILITIES:
            return _convert_independent_margins(Prediction.LOG_PROBABILITIES, margins, xp)
        return margins


def _convert_independent_margins(kind: Prediction, margins: Any, xp: Any) -> Any:
    """Return the predictions of one binary model per output."""
    if kind == Prediction.SCORES:
        return margins
    if kind == Prediction.LABELS:
        return xp.astype(margins > 0, xp.int64)
    if kind == Prediction.PROBABILITIES:
        return make_loss(1).compute_probabilities(margins)[0]
    return -xp.logaddexp(xp.zeros_like(margins), -margins)


def _tabulate_pairs(margins: Any, class_count: int, device: Device) -> Any:
    """Return the margin of class k over class l at (k, l, row), with 0 on the diagonal."""
    first, second = np.triu_indices(class_count, 1)
    pairs = np.zeros((class_count, class_count), np.int64)
    pairs[first, second] = pairs[second, first] = np.arange(len(first))
    signs = np.sign(np.subtract.outer(np.arange(class_count), np.arange(class_count)), dtype=float)
    table = device.xp.reshape(device.take(margins, pairs.ravel()), (*pairs.shape, -1))
    return table * device.upload(signs[..., None])


def _count_votes(table: Any, xp: Any) -> Any:
    confidences = xp.sum(table, axis=1)
    votes = (xp.sum(xp.sign(table), axis=1) + (table.shape[0] - 1)) / 2
    return votes + confidences / (3 * (xp.abs(confidences) + 1))


def _couple_probabilities(table: Any, xp: Any) -> Any:
    """Return log(p) plus a constant, by an elimination that only adds."""
    class_count = table.shape[0]
    is_diagonal = xp.eye(class_count, dtype=xp.float64, device=table.device)[..., None] > 0
    clipped = xp.clip(table, -MAX_COUPLED_MARGIN, MAX_COUPLED_MARGIN)
    losses = 1 / (1 + xp.exp(clipped))  # that k loses to l
    losses = xp.where(is_diagonal, 0.0, losses)
    diagonal = xp.sum(xp.where(table < -CERTAIN_MARGIN, np.inf, losses**2), axis=1)
    Q = -losses * xp.permute_dims(losses, (1, 0, 2))
    solution = xp.ones_like(diagonal)
    pivots = []
    for k in range(class_count):
        pivots.append(
            xp.maximum(diagonal[k, :] + Q[k, k, :], MIN_COUPLING_PIVOT_RATIO * diagonal[k, :])
        )
        if k + 1 < class_count:
            multipliers = Q[k, k + 1 :, :] / pivots[k]
            Q[k + 1 :, k + 1 :, :] -= multipliers[:, None, :] * Q[k, k + 1 :, :]
            solution[k + 1 :, :] -= multipliers * solution[k, :]
    for k in reversed(range(class_count)):
        if k + 1 < class_count:
            solution[k, :] -= xp.sum(Q[k, k + 1 :, :] * solution[k + 1 :, :], axis=0)
        solution[k, :] /= pivots[k]
    is_absent = solution == 0
    return xp.where(is_absent, -10 * CERTAIN_MARGIN, xp.log(xp.where(is_absent, 1.0, solution)))
