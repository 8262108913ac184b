"""Explaining why a fit has no certificate."""

from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastlr.backends import Backend, find_extremes
from fastlr.data import count_unresolved_columns
from fastlr.errors import Argument, Message, Parameter, format_list
from fastlr.inference import Separation
from fastlr.objective import Objective
from fastlr.solvers import Solution, SolverOptions, Status

_MIN_NAMED_FRACTION = 0.05  # of the largest term in a margin; columns with less are not named
_MIN_RESOLVED_RATIO = 1e3  # of a typical cell to the resolution; the gap errs by its inverse square
_MIN_UNRESOLVED_RANGE = 1e11  # of a column that fails that ratio
_SUFFICIENT_ITERATIONS = 500  # to fit around any extreme value that can be fitted
_MAX_HARMLESS_TERM = 1e6  # smaller terms leave a margin ten digits


class SeparationWarning(ConvergenceWarning):
    """No finite optimum exists: some columns tell the classes apart without error."""


class Diagnosis(NamedTuple):
    """The largest relative gap of some fits, and the warning for it if that exceeds ``tol``."""

    gap: float = 0.0
    warning: ConvergenceWarning | None = None

    def merge(self, other: Diagnosis) -> Diagnosis:
        """Return the worse of two; separation is the worst."""
        return max(
            self, other, key=lambda each: (isinstance(each.warning, SeparationWarning), each.gap)
        )


def diagnose_fit(
    objective: Objective, solution: Solution, separation: Separation | None, options: SolverOptions
) -> Diagnosis:
    """Name the cause of a failure and the remedy.

    Raises
    ------
    ValueError
        If X holds a cell beside which float64 loses the rest of its column, and that matters.
    """
    if np.count_nonzero(solution.resolutions):
        _require_resolved_columns(objective.backend, solution.resolutions)
    if separation is not None:
        is_binary = objective.backend.class_totals.shape == (2,)
        return Diagnosis(np.inf, SeparationWarning(separation.explain(allows_firth=is_binary)))
    gap = float(solution.gaps.max(initial=0))
    status = solution.statuses.max(initial=0)
    if status == Status.CONVERGED:
        return Diagnosis(gap)
    if status != Status.OUT_OF_ITERATIONS or options.max_iter >= _SUFFICIENT_ITERATIONS:
        objective.backend.require_moderate_range()
    outcome = t"the relative gap may still be {gap:.1e}, above {Parameter('tol', options.tol)}"
    remedy = objective.penalty.describe_strengthening()
    if status == Status.OUT_OF_ITERATIONS:
        message = (
            t"After {Parameter('max_iter', options.max_iter)} iterations {outcome}. "
            t"Raise {Argument('max_iter')}, or {remedy}."
        )
    elif status == Status.DIVERGING:
        message = (
            t"The coefficients grow without limit, as when the classes of a fold are separated, "
            t"and {outcome}. To limit them, {remedy}."
        )
    elif len(names := _find_cancelling_columns(objective, solution)):
        message = (
            t"The margins need more digits than float64 has in {format_list(names)}, and "
            t"{outcome}. Subtract a typical value from such columns, replace nearly equal ones "
            t"by their differences, and replace any sentinel values."
        )
    else:
        message = (
            t"Rounding errors stopped the fit while {outcome}. "
            t"Raise {Argument('tol')}, or {remedy}."
        )
    return Diagnosis(gap, ConvergenceWarning(Message(message)))


def _require_resolved_columns(backend: Backend, resolutions: np.ndarray) -> None:
    """Refuse a certificate whose allowance for rounding has hidden the typical cells of columns.

    Huge cells with curvature fix the coefficient of one such column, whatever its other cells are.
    In two or more they may fix only a combination.
    """
    thresholds = _MIN_RESOLVED_RATIO * resolutions[1:] / backend.scaling.scale
    if count_unresolved_columns(backend.resident_table, thresholds) > 1:
        backend.require_moderate_range(_MIN_UNRESOLVED_RANGE)


def _find_cancelling_columns(objective: Objective, solution: Solution) -> np.ndarray:
    """Name the columns whose terms ``coef * x`` are so large that the margins lose their digits."""
    backend = objective.backend
    low, high = find_extremes(backend)
    centre = backend.scaling.centre * backend.scaling.scale
    magnitudes = np.maximum(high.max(axis=0)[1:] + centre, -low.min(axis=0)[1:] - centre)
    coefficients = solution.coefficients[solution.statuses == Status.STALLED]
    terms = backend.schema.to_user(np.abs(coefficients).max(axis=(0, 1))[1:] * magnitudes)
    return backend.schema.coef_names[
        terms > max(_MIN_NAMED_FRACTION * terms.max(), _MAX_HARMLESS_TERM)
    ]
