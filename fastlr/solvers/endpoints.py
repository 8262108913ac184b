"""The first and the last point of a fit: checking a start, and choosing among equal optima."""

import numpy as np

from fastlr.objective import Objective, Point
from fastlr.solvers.certificate import certify_with_step, compute_relative_gaps
from fastlr.solvers.hessian_structures import DiagonalHessian
from fastlr.solvers.identifiability import project_to_minimum_norm, shift_to_minimum_penalty
from fastlr.solvers.iteration import minimise
from fastlr.solvers.line_search import VALUE_NOISE
from fastlr.solvers.newton import NewtonMethod
from fastlr.solvers.state import Solution, SolverOptions

_MAX_GRADIENT = 1e150  # past this, the Hessian overflows


def evaluate_start(objective: Objective, start: np.ndarray | None) -> Point:
    """Evaluate `start`, or the null model where there is no `start` or it is clearly worse.

    This first pass is where NaN and infinity in X are detected.
    """
    if start is None:
        point = objective.evaluate(objective.fit_null_model())
    else:
        point = objective.evaluate(
            objective.loss.centre(start.copy()) if objective.is_smooth else start
        )
        uniform_values = np.log(objective.loss.class_count) * objective.sum_weights()
        if not (point.value <= uniform_values).all():
            null_point = objective.evaluate(objective.fit_null_model())
            is_worse = ~(point.value <= null_point.value)
            point = point.take(np.arange(len(is_worse)))  # `start` belongs to the caller
            point.put(is_worse, null_point.take(is_worse))
    if not (np.isfinite(point.value).all() and np.abs(point.gradient).max() < _MAX_GRADIENT):
        objective.backend.raise_non_finite_error()
    return point


def certify_point(objective: Objective, point: Point) -> np.ndarray:
    """Return proven relative gaps without a Newton step, for a ridge on every column."""
    unbuilt = DiagonalHessian(objective)  # only a step would use it
    bounds, _ = certify_with_step(objective, objective, point, unbuilt, is_current=False)
    return compute_relative_gaps(bounds, point.value)


def solve_from(method: NewtonMethod, start: np.ndarray | None, options: SolverOptions) -> Solution:
    """Minimise from `start`, and return the canonical one of the optima."""
    objective = method.policy.objective
    method.find_separated = options.find_separated
    point = method.warm_start.reuse_end(objective, start) or evaluate_start(objective, start)
    solution = minimise(method, point, options)
    if not objective.is_smooth and objective.loss.is_shift_invariant:
        shifted = shift_to_minimum_penalty(objective, solution.coefficients)
        if (shifted != solution.coefficients)[..., 1:].any():
            _replace_if_equivalent(objective, solution, shifted, options)
        objective.centre_intercepts(solution.coefficients)
    elif (
        objective.is_smooth and np.inf == objective.penalty.C and method.policy.hessian.was_singular
    ):
        projected = solution.coefficients.copy()
        solution.dependent_counts = project_to_minimum_norm(objective, projected)
        _replace_if_equivalent(objective, solution, projected, options)
    return solution


def _replace_if_equivalent(
    objective: Objective, solution: Solution, candidates: np.ndarray, options: SolverOptions
) -> None:
    """Adopt the `candidates` that do not raise the objective, with their own gaps.

    In exact arithmetic none would, but rounding can: nearly collinear columns look dependent, and
    a shift can erase the tiny coefficient of an extreme value. The dual bound on F* still holds.
    """
    values = objective.evaluate(candidates).value
    increases = np.maximum(values - solution.values, 0)
    bounds = solution.values * (solution.gaps / (1 + solution.gaps))
    gaps = compute_relative_gaps(bounds + increases, solution.values + increases)
    is_equivalent = increases <= 10 * VALUE_NOISE * solution.values
    is_equivalent &= (gaps <= options.tol) | (solution.gaps > options.tol)
    solution.coefficients[is_equivalent] = candidates[is_equivalent]
    solution.values[is_equivalent] = values[is_equivalent]
    solution.gaps[is_equivalent] = gaps[is_equivalent]
