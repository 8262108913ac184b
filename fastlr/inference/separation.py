"""Detecting complete and quasi-complete separation, and naming the columns that cause it.

No finite optimum exists if the unpenalised coefficients are unbounded along a direction that
decreases no row's odds of its own class and increases some (Albert and Anderson, 1984).
"""

from typing import NamedTuple

import numpy as np

from fastlr.backends import find_extremes
from fastlr.errors import Message, Parameter, format_list
from fastlr.inference.linear_program import find_separating_direction
from fastlr.interfaces import MAX_SHRINKAGE
from fastlr.objective import Objective
from fastlr.penalty import Penalty
from fastlr.solvers import Solution, Status

_MAX_SEPARATED_LOSS_FRACTION = 1e-2  # of the gap: the loss that separated rows retain
_MIN_NAMED_FRACTION = 0.15  # of the largest effect in a direction; columns with less are not named


class Separation(NamedTuple):
    """The columns that separate the classes."""

    names: np.ndarray
    is_univariate: bool  # whether each does so without the others
    penalty: Penalty

    def explain(self, allows_firth: bool) -> Message:
        """Return the cause and the remedies, which include Firth's fit if `allows_firth`."""
        cause = "a combination of columns, chiefly"
        if self.is_univariate:
            cause = "column" if len(self.names) == 1 else "each of the columns"
        firth_remedy = t"or {Parameter('firth', True)} for finite estimates with intervals, "
        return Message(
            t"The classes are separated, completely or in some rows, by {cause} "
            t"{format_list(self.names)}, so no finite optimum exists. Use "
            t"{self.penalty.describe_positive_strength()} that penalises every column, "
            t"{firth_remedy if allows_firth else ''}or drop such "
            t"columns and merge levels that lack a class."
        )


def detect_separation(objective: Objective, solution: Solution) -> Separation | None:
    """Test all rows for separation, unless the fit or two more passes rule it out."""
    is_candidate = _screen_problems(objective, solution)
    return _test_problems(objective, solution, is_candidate) if is_candidate.any() else None


def find_separated_folds(objective: Objective, solution: Solution) -> np.ndarray:
    """Return a mask of the problems that belong to a fold whose training rows are separated."""
    folds = objective.problems.folds
    if folds.max() < 0:
        return np.zeros(len(folds), bool)
    is_candidate = (folds >= 0) & _screen_problems(objective, solution)
    separated_folds = [
        fold
        for fold in np.unique(folds[is_candidate])
        if _test_problems(
            objective.with_backend(objective.backend.select_fold(fold)),
            solution,
            is_candidate & (folds == fold),
        )
    ]
    return np.isin(folds, separated_folds)


def _screen_problems(objective: Objective, solution: Solution) -> np.ndarray:
    """Return a mask of the problems that may be separated.

    Under separation the certificate bounds the distance to the infimum, and it holds only once the
    separated rows have lost their curvature. So a certified problem is not separated if collinear
    columns account for the whole null space of its final Hessian.
    """
    if not objective.penalty.find_unpenalised_columns(objective.shape[2] - 1).any():
        return np.zeros(len(solution.gaps), bool)
    is_flat = solution.flat_counts > solution.dependent_counts * (objective.loss.class_count - 1)
    has_failed = solution.statuses != Status.CONVERGED
    if is_flat.any() and not has_failed.any() and not _has_saturated_rows(objective, solution):
        return has_failed
    return is_flat | has_failed


def _test_problems(objective: Objective, solution: Solution, mask: np.ndarray) -> Separation | None:
    """Run `find_separation` on the problems in `mask`."""
    return find_separation(
        objective.take(mask),
        solution.coefficients[mask],
        solution.statuses[mask] == Status.DIVERGING,
    )


def _has_saturated_rows(objective: Objective, solution: Solution) -> bool:
    """Return whether any row's loss may be as small as that of a separated row at convergence."""
    max_loss = _MAX_SEPARATED_LOSS_FRACTION * max(solution.gaps.max(), 1e-7) * objective.row_count
    if max_loss > 0.1 or objective.backend.has_offset:
        return True
    # From zero coefficients, a step is infeasible if it lowers a centred margin by MAX_SHRINKAGE,
    # and the log-odds of a row are at most twice its largest centred margin.
    step = solution.coefficients * (2 * MAX_SHRINKAGE / -np.log(max_loss))
    return not all(
        objective.multiply_hessian(np.zeros_like(step), sign * step)[2].all() for sign in (1, -1)
    )


def find_separation(
    objective: Objective, coefficients: np.ndarray, is_diverging: np.ndarray
) -> Separation | None:
    """Test a fit without a certificate: first each column, then by linear programming.

    Parameters
    ----------
    coefficients : ndarray of shape (problem, output, column)
    is_diverging : ndarray of bool, of shape (problem,)
        Whether the solver observed divergence. That decides if all tests are inconclusive.
    """
    minima, maxima = find_extremes(objective.backend)
    is_separating = _find_separating_columns(objective, minima, maxima).any(axis=0)
    schema = objective.backend.schema
    if is_separating.any():
        return Separation(
            schema.coef_names[schema.to_user(is_separating[1:])],
            is_univariate=True,
            penalty=objective.penalty,
        )
    allowed_signs = _find_allowed_signs(objective)
    magnitudes = np.maximum(maxima.max(axis=0), -minima.min(axis=0))
    for assignments, fitted, has_diverged in zip(
        _list_class_assignments(objective), coefficients, is_diverging, strict=True
    ):
        direction, is_conclusive = find_separating_direction(
            objective, assignments, fitted, allowed_signs & (magnitudes > 0), magnitudes
        )
        if direction is None and not is_conclusive:
            direction = _find_separating_output(
                objective, assignments, fitted * allowed_signs.all(axis=0)
            )
        if direction is None and not is_conclusive and has_diverged:
            direction = fitted * allowed_signs.any(axis=0)
        if direction is not None:
            scales = (
                maxima.max(axis=0) - minima.min(axis=0)
                if objective.backend.intercept
                else magnitudes
            )
            return Separation(
                _name_dominant_columns(objective, direction, scales),
                is_univariate=False,
                penalty=objective.penalty,
            )
    return None


def detect_univariate_separation(objective: Objective) -> np.ndarray:
    """Return a mask of the problems that a single column separates. It takes one pass."""
    return _find_separating_columns(objective, *find_extremes(objective.backend)).any(axis=1)


def _find_separating_columns(
    objective: Objective, minima: np.ndarray, maxima: np.ndarray
) -> np.ndarray:
    """Return a mask, of shape (problem, column), of the columns that each separate the classes."""
    allowed_signs = _find_allowed_signs(objective)
    if objective.loss.is_shift_invariant:  # raising one class is the same as lowering all others
        allowed_signs |= allowed_signs[::-1]
    return np.array(
        [
            _has_separating_threshold(objective, assignments, minima, maxima, allowed_signs)
            for assignments in _list_class_assignments(objective)
        ]
    )


def _find_allowed_signs(objective: Objective) -> np.ndarray:
    """Return which coefficients may diverge to -inf and which to +inf, with shape (2, column)."""
    is_allowed = np.tile(objective.ridge + objective.lasso == 0, (2, 1))
    is_allowed[:, 0] = objective.backend.intercept
    return is_allowed if objective.bounds is None else is_allowed & np.isinf(objective.bounds)


def _list_class_assignments(objective: Objective) -> list[np.ndarray]:
    """Return `Loss.assign_classes` for each problem."""
    return [
        objective.loss.assign_classes(classes, negative_class, objective.backend.class_totals > 0)
        for classes, negative_class in zip(
            objective.problems.classes, objective.problems.negative_classes, strict=True
        )
    ]


def _has_separating_threshold(
    objective: Objective,
    assignments: np.ndarray,
    minima: np.ndarray,
    maxima: np.ndarray,
    allowed_signs: np.ndarray,
) -> np.ndarray:
    """Return, by column, whether each assigned class lies on one side of some threshold.

    `minima` and `maxima` have shape (class, column). Without an intercept, the threshold is 0.
    """
    labels = range(objective.loss.class_count)
    minima = np.array([minima[assignments == label].min(axis=0) for label in labels])
    maxima = np.array([maxima[assignments == label].max(axis=0) for label in labels])
    order = np.lexsort((maxima, minima), axis=0)
    below = np.maximum.accumulate(np.take_along_axis(maxima, order, axis=0))[:-1]
    above = np.take_along_axis(minima, order, axis=0)[1:]
    has_gap = below <= above if objective.backend.intercept else (below <= 0) & (above >= 0)
    is_allowed = np.where(order[-1] == 1, allowed_signs[1], allowed_signs[0])
    return has_gap.any(axis=0) & (maxima.max(axis=0) > minima.min(axis=0)) & is_allowed


def _find_separating_output(
    objective: Objective, assignments: np.ndarray, coefficients: np.ndarray
) -> np.ndarray | None:
    """Return a row of `coefficients` whose margins separate the classes, with shape (1, column)."""
    basis = coefficients.T.copy()
    basis[0] = 0  # an intercept only shifts the threshold, and would round tiny margins to ties
    is_separating = _has_separating_threshold(
        objective,
        assignments,
        *find_extremes(objective.backend, basis),
        np.ones((2, len(coefficients)), bool),
    )
    return coefficients[is_separating][:1] if is_separating.any() else None


def _name_dominant_columns(
    objective: Objective, direction: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Name the columns whose ``direction * scales`` changes the log-odds most, largest first."""
    changes = np.ptp(objective.loss.pad_to_classes(direction), axis=0)
    effects = objective.backend.schema.to_user((changes * scales)[1:])
    order = np.argsort(-effects, kind="stable")
    return objective.backend.schema.coef_names[
        order[effects[order] >= _MIN_NAMED_FRACTION * effects.max()]
    ]
