"""Confidence intervals of predicted probabilities, by the delta method on their log-odds."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from fastlr.backends import is_partitioned, map_partitions, predict_partitions
from fastlr.data import is_on_device, make_device_error
from fastlr.errors import InputError, Row
from fastlr.inference.estimates import Estimates
from fastlr.inference.formulas import Formula


class ProbabilityInterval(NamedTuple):
    """Confidence limits, each shaped like the result of ``predict_proba``."""

    lower: Any
    upper: Any


def compute_intervals(estimates: Estimates, X: Any, offset: Any, alpha: float) -> Any:
    """Return the limits for any kind of X. For Dask they are lazy, unless there is a formula."""
    if is_on_device(X):
        raise make_device_error("predict_interval")
    estimates.encoder.require_offset(offset)
    quantile = estimates.covariance.compute_quantile(alpha)
    formula = estimates.formula
    if formula is not None and (is_partitioned(X) or formula.is_raw_frame(X)):
        function = partial(_compute_formula_limits, estimates, formula, quantile)
        results = map_partitions(function, formula.make_schema(), X, None, None, offset)
        limits = np.concatenate(list(results))
    else:
        function = partial(_compute_limits, estimates, quantile)
        limits = predict_partitions(function, estimates.terms.schema, X, offset)
    return ProbabilityInterval(limits[:, 0], limits[:, 1])


def _compute_formula_limits(
    estimates: Estimates, formula: Formula, quantile: float, X: Any, *columns: Any
) -> np.ndarray:
    dropped_rows: set[int] = set()
    matrix = formula.build_matrix(formula.read_frame(X), dropped_rows)
    if dropped_rows:
        raise InputError(t"X has a missing value, first at row {Row(min(dropped_rows))}.")
    return _compute_limits(estimates, quantile, matrix, *columns)


def _compute_limits(
    estimates: Estimates, quantile: float, X: Any, _: Any, __: Any, offset: Any
) -> np.ndarray:
    """Return an array of shape (row, 2, class), for rows in memory."""
    model = estimates.model
    rows = estimates.encoder.encode_rows(X, offset=offset)
    factors = estimates.covariance.factor.reshape(*model.contrasts.shape, -1)
    weighted_factors = estimates.covariance.apply_meat(factors)
    limits = np.zeros((rows.table.n_rows, 2, len(estimates.class_totals)))
    classes = np.flatnonzero(estimates.class_totals)
    for batch in model.iter_batches(rows, factors[:, 0].size):
        # The covariance of each row's raw predictions, of shape (row, class - 1, class - 1).
        left = np.stack([batch.X @ factor for factor in factors], axis=1)
        right = left
        if estimates.covariance.meat is not None:
            right = np.stack([batch.X @ factor for factor in weighted_factors], axis=1)
        covariances = left @ right.mT
        covariances[~estimates.null_space.find_estimable(batch.X)] = np.nan
        scores = model.loss.pad_to_classes(batch.compute_raw_predictions(model.coefficients)).T
        for index, label in enumerate(classes):
            log_odds, std_err = _compute_log_odds(scores, covariances, index)
            ends = log_odds[:, None] + quantile * std_err[:, None] * [-1, 1]
            limits[batch.indices, :, label] = expit(ends)
    return limits


@np.errstate(invalid="ignore")  # two-way clustering can give a negative variance
def _compute_log_odds(
    scores: np.ndarray, covariances: np.ndarray, index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``z_k - logsumexp(z_l, l != k)`` and its standard error, for z of (row, class)."""
    others = scores.copy()
    others[:, index] = -np.inf
    normalisers = logsumexp(others, axis=1)
    gradients = -np.exp(others - normalisers[:, None])
    gradients[:, index] = 1
    variances = np.einsum("ik,ikl,il->i", gradients[:, 1:], covariances, gradients[:, 1:])
    return scores[:, index] - normalisers, np.sqrt(variances)
