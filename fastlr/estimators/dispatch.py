"""Fitted arrays that follow X, under scikit-learn's array API dispatch."""

from typing import Any

import numpy as np

from fastlr.backends import Backend
from fastlr.data import convert_for_dispatch, is_dispatched, is_dispatched_float32
from fastlr.estimators.model import get_compact_model
from fastlr.estimators.strategies import Strategy
from fastlr.objective import Objective
from fastlr.penalty import Penalty

_DISPATCHED_ATTRIBUTES = ("coef_", "intercept_", "n_iter_", "scores_", "coefs_paths_")


def move_coefficients(estimator: Any, X: Any, allows_float32: bool = True) -> None:
    """Give the fitted arrays the device of X, and if `allows_float32` also that dtype."""
    if is_dispatched(X):
        converted = {
            name: convert_for_dispatch(values, X, allows_float32)
            for name in _DISPATCHED_ATTRIBUTES
            if isinstance(values := getattr(estimator, name, None), np.ndarray)
        }
        for name, values in converted.items():
            setattr(estimator, name, values)


def move_certified_coefficients(estimator: Any, X: Any, backend: Backend, penalty: Penalty) -> None:
    """Like `move_coefficients`, but round only if ``gap_`` stays within `tol`, and update it."""
    allows_float32 = True
    if is_dispatched_float32(X):
        # From f <= (1 + gap) f* follows the same bound for the rounded coefficients.
        gap = estimator.gap_ + (1 + estimator.gap_) * _measure_rounding(estimator, backend, penalty)
        if allows_float32 := gap <= estimator.tol or estimator.gap_ > estimator.tol:
            estimator.gap_ = float(np.fmax(gap, estimator.gap_))
    move_coefficients(estimator, X, allows_float32)


def _measure_rounding(estimator: Any, backend: Backend, penalty: Penalty) -> float:
    """Return the largest relative increase of an objective; infinity if a bound is violated."""
    model = get_compact_model(estimator)
    strategy = Strategy(estimator.multi_class, backend.class_totals)
    objective = Objective.from_penalty(backend, strategy.problems, penalty)
    if not objective.shape[0]:  # one class has all the weight
        return 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        coef, intercept = (np.float64(np.float32(each)) for each in (model.coef, model.intercept))
        exact, rounded = (
            each.to_coefficients(backend, strategy)
            for each in (model, model._replace(coef=coef, intercept=intercept))
        )
        if exact is None or rounded is None or (objective.clip(rounded) != rounded).any():
            return np.inf
        ratios = objective.evaluate(rounded).value / objective.evaluate(exact).value
    return max(ratios.max() - 1, 0.0)
