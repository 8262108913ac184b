"""Predictions for rows in memory, and for some rows of a backend."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from fastlr.backends.array_api.predict import DevicePredictor
from fastlr.backends.cpu.predict import KernelModel, predict
from fastlr.backends.cpu.tiles import KernelCoefficients
from fastlr.backends.design import ALL_ROWS, make_block, make_design
from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend
from fastlr.backends.rows import EncodedRows
from fastlr.data import (
    BLOCK_VALUE_COUNT,
    HOST,
    Device,
    DeviceTable,
    get_device,
    raise_non_finite_error,
    to_host,
)
from fastlr.interfaces import Prediction, Problems

_MIN_LOG_PROBABILITY = np.log(np.finfo(np.float64).eps)  # where scikit-learn's log loss clips
_BATCH_VALUE_COUNT = 1 << 17
_NO_COEFFICIENTS = np.empty((1, 0, 0))


class Predictor(NamedTuple):
    """The numbers that turn rows into predictions. Its shapes must match: kernels check none."""

    coef: np.ndarray  # (output, column), in the user's units and the internal order of columns
    intercept: np.ndarray  # (output,)
    problems: Problems
    class_count: int
    is_coupled: bool  # whether pairs have their probabilities coupled, or vote
    is_multilabel: bool = False  # if so, each output is an independent binary model

    def predict(
        self,
        kind: Prediction,
        rows: EncodedRows,
        n_jobs: int | None,
        order: np.ndarray = ALL_ROWS,
        output: Device = HOST,
    ) -> np.ndarray:
        """Return class indices of shape (row,), or values of shape (row, class or 1).

        All multilabel results have shape (row, label). `output` is the host or the rows' device.
        """
        if self.is_coupled and kind == Prediction.SCORES:
            kind = Prediction.LOG_PROBABILITIES
        if isinstance(rows.table, DeviceTable):
            result, is_finite = DevicePredictor(self, rows).predict(kind, order, output)
        elif self.is_multilabel:
            margins, is_finite = self._run_kernel(Prediction.SCORES, rows, n_jobs, order)
            result = _convert_margins(kind, margins) if is_finite else margins
        else:
            result, is_finite = self._run_kernel(kind, rows, n_jobs, order)
        if is_finite:
            return output.upload(result)
        if np.isfinite(self.coef).all() and np.isfinite(self.intercept).all():
            raise_non_finite_error(rows.table)
        raise ValueError("coef_ or intercept_ contains NaN or infinity.")

    def _run_kernel(
        self, kind: Prediction, rows: EncodedRows, n_jobs: int | None, order: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        table = rows.table
        dense = np.empty((1, len(self.coef), table.n_dense + 1))
        dense[0, :, 0] = self.intercept
        dense[0, :, 1:] = self.coef[:, : table.n_dense]
        sparse = _NO_COEFFICIENTS
        if table.sparse is not None:
            sparse = np.require(self.coef.T, np.float64, ["C", "W"])[None]
        model = KernelModel(KernelCoefficients(dense, sparse), self.problems, self.class_count)
        block = make_block(make_design(table), rows, order)
        return predict(block, n_jobs, model, kind, self.is_coupled)

    def compute_log_likelihoods(
        self, rows: EncodedRows, n_jobs: int | None, order: np.ndarray, entries: np.ndarray
    ) -> np.ndarray:
        """Return the `entries` of the flattened log-probabilities, of shape (row, class).

        Each label of a multilabel model has two classes.
        """
        device = get_device(rows.table.dense)
        kind = Prediction.SCORES if self.is_multilabel else Prediction.LOG_PROBABILITIES
        values = device.xp.reshape(self.predict(kind, rows, n_jobs, order, device), (-1,))
        if not self.is_multilabel:
            return to_host(device.take(values, entries))
        margins = to_host(device.take(values, entries // 2))
        return log_expit(np.where(entries % 2, margins, -margins))


def _convert_margins(kind: Prediction, margins: np.ndarray) -> np.ndarray:
    """Return the predictions of independent binary models. This may overwrite `margins`."""
    if kind == Prediction.LABELS:
        return (margins > 0).astype(np.int64)
    if kind == Prediction.SCORES:
        return margins
    return (expit if kind == Prediction.PROBABILITIES else log_expit)(margins, out=margins)


def predict_rows(
    backend: Backend, predictor: Predictor, kind: Prediction, indices: np.ndarray
) -> np.ndarray:
    """Predict the training rows at the ascending `indices`, with their offsets."""
    results = backend.map(partial(_predict_partition, predictor, kind, indices))
    return np.concatenate([result for result in results if result is not None])


def _predict_partition(
    predictor: Predictor, kind: Prediction, indices: np.ndarray, partition: MemoryBackend
) -> np.ndarray | None:
    rows = partition.rows
    order = rows.to_local_indices(indices)
    if not len(order):
        return None
    return predictor.predict(kind, rows, partition.n_jobs, order)


def sum_log_likelihoods(
    backend: Backend, predictors: list[list[Predictor]], test_rows: list[np.ndarray]
) -> tuple[np.ndarray, ...]:
    """Return sums over each fold's `test_rows`, from one visit to the rows for all `predictors`.

    They are the weighted log-likelihoods, of shape (fold, predictor), and the weights, (fold, 1).
    A row's weight is its sample weight times its class weight.
    """
    return backend.sum(
        partial(_sum_log_likelihoods, predictors, test_rows), len(test_rows) * len(predictors[0])
    )


def _sum_log_likelihoods(
    predictors: list[list[Predictor]], test_rows: list[np.ndarray], partition: MemoryBackend
) -> tuple[np.ndarray, np.ndarray]:
    rows = partition.rows
    sums = np.zeros((len(test_rows), len(predictors[0])))
    total_weights = np.zeros((len(test_rows), 1))
    value_count = _BATCH_VALUE_COUNT if partition.is_in_memory else BLOCK_VALUE_COUNT
    height = max(value_count // len(partition.classes), 1)
    for fold, indices in enumerate(map(rows.to_local_indices, test_rows)):
        for start in range(0, len(indices), height):
            order = indices[start : start + height]
            positions, labels, weights = rows.expand_targets(order)
            weights *= partition.class_weights.take(labels)
            total_weights[fold] += weights.sum()
            entries = positions * partition.class_weights.size + labels
            previous = None
            for index, predictor in enumerate(predictors[fold]):
                # A path repeats its solution where the penalty has stopped mattering.
                if not (
                    previous and all(map(np.array_equal, predictor[:2], previous[:2], strict=True))
                ):
                    logs = predictor.compute_log_likelihoods(rows, partition.n_jobs, order, entries)
                    total = weights @ np.maximum(logs, _MIN_LOG_PROBABILITY, out=logs)
                sums[fold, index] += total
                previous = predictor
    return sums, total_weights
