"""Iterating in float32 where that is much faster, and proving the result in float64.

A pass with many outputs is limited by arithmetic rather than by reading X. In float32 that is twice
as fast on a CPU, and on most consumer GPUs some 30 times.
"""

import math
from dataclasses import replace

import numpy as np

from fastlr.objective import Objective
from fastlr.solvers.endpoints import certify_point, evaluate_start, solve_from
from fastlr.solvers.iteration import minimise
from fastlr.solvers.newton import NewtonMethod
from fastlr.solvers.state import Solution, SolverOptions, SolverState

_MIN_OUTPUT_COUNT = 8
_MIN_PRODUCT_SIZE = 2e8  # rows x coefficients; a shorter pass is limited by its overhead
_MIN_DECREMENT = 1e-10  # of F: float32 hides any smaller decrease
_ESTIMATE_SAFETY = 0.8  # of the target


class _UnprovenMethod(NewtonMethod):
    """Ends where a certificate is likely to succeed, or where approximate steps no longer help."""

    is_exhausted = False

    def certify(self, state: SolverState, is_final: np.ndarray) -> None:
        is_ready = state.estimates <= _ESTIMATE_SAFETY * state.targets
        is_noise = (state.decrements < _MIN_DECREMENT * state.point.value) | (
            state.stall_counts > 0
        )
        is_final |= is_ready | is_noise | self.is_exhausted

    def _escalate(self, state: SolverState) -> None:
        self.is_exhausted = True


def reduce_precision(objective: Objective, options: SolverOptions) -> Objective | None:
    """Return the problems with float32 passes, if those pay off and a ridge gives a cheap proof."""
    problem_count, output_count, _ = objective.shape
    if (
        problem_count * output_count < _MIN_OUTPUT_COUNT
        or objective.backend.n_rows * math.prod(objective.shape) < _MIN_PRODUCT_SIZE
        or objective.problems.is_pairwise  # a row meets few of the outputs
        or not objective.is_smooth
        or objective.has_unpenalised_columns
        or not options.max_iter
    ):
        return None
    backend = objective.backend.with_reduced_precision()
    return None if backend is None else objective.with_backend(backend)


def solve_in_two_precisions(
    objective: Objective, reduced: Objective, start: np.ndarray | None, options: SolverOptions
) -> Solution:
    """Minimise `reduced`, and continue on `objective` unless that proves the result at once."""
    try:
        point = evaluate_start(reduced, start)
    except ValueError:  # float32 may overflow; float64 raises again if X is invalid
        return solve_from(NewtonMethod(objective), start, options)
    unproven = minimise(_UnprovenMethod(reduced), point, options)
    point = evaluate_start(objective, unproven.coefficients)
    if ((gaps := certify_point(objective, point)) <= options.tol).all():
        solution = Solution.from_certified(point, gaps, unproven.method)
    else:
        options = replace(options, max_iter=options.max_iter - len(unproven.history))
        solution = solve_from(NewtonMethod(objective), point.coefficients, options)
    return solution.prepend_history(unproven.history)
