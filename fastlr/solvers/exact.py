"""Solving to the optimum: the choice of a start and of the columns to iterate on."""

from dataclasses import replace

import numpy as np

from fastlr.backends import RowSpace
from fastlr.objective import Objective
from fastlr.solvers.dual_ascent import is_dual_ascent_preferred, solve_by_dual_ascent
from fastlr.solvers.endpoints import certify_point, evaluate_start, solve_from
from fastlr.solvers.iteration import ignore_overflow
from fastlr.solvers.newton import NewtonMethod
from fastlr.solvers.reduced_precision import reduce_precision, solve_in_two_precisions
from fastlr.solvers.sampling import draw_sample, has_sample, include_outliers, solve_sample
from fastlr.solvers.state import Solution, SolverOptions, WarmStart
from fastlr.solvers.working_set import WorkingSet

_MAX_POLISHED_SIZE = 1e7  # rows x coefficients^2
# Newton decrements as fractions of F. Their roots are the relative errors of the coefficients.
_FULL_POLISH = 1e-18
_SAMPLED_POLISH = 1e-11  # a sampled Hessian gains only three digits of it in a pass
_MAX_ROW_SPACE_ROWS = 1500


@ignore_overflow
def solve(
    objective: Objective,
    start: np.ndarray | None,
    options: SolverOptions,
    warm_start: WarmStart | None = None,
    working_set: WorkingSet | None = None,
) -> Solution:
    """Minimise each problem of the batch, from `start` and `warm_start` if they are given.

    A path passes the same `working_set` for all its points.
    """
    if not objective.shape[0]:  # a fold with one class leaves nothing to solve
        return Solution.allocate(objective.shape)
    options = choose_polish(objective, options)
    allows_dual = options.max_iter and options.polish == np.inf and _has_uniform_ridge(objective)
    if allows_dual and is_dual_ascent_preferred(objective):
        return solve_by_dual_ascent(objective, start, options)
    objective = include_outliers(objective)
    sample = draw_sample(objective, options.seed)
    if start is None and sample is not None:
        start, warm_start = solve_sample(sample, options.seed)
    elif start is None and _is_wide(objective):
        return _solve_in_row_space(objective, options)
    if (reduced := reduce_precision(objective, options)) is not None:
        return solve_in_two_precisions(objective, reduced, start, options)
    if sample is None and WorkingSet.is_applicable(objective):
        return (working_set or WorkingSet()).solve(objective, start, options)
    return solve_from(NewtonMethod(objective, sample, warm_start), start, options)


def choose_polish(objective: Objective, options: SolverOptions) -> SolverOptions:
    """Request more digits than `options.tol` gives, if the problem is small enough."""
    problem_count, output_count, column_count = objective.shape
    if (
        objective.row_count * (problem_count * output_count * (column_count - 1)) ** 2
        > _MAX_POLISHED_SIZE
    ):
        return options
    return replace(options, polish=_SAMPLED_POLISH if has_sample(objective) else _FULL_POLISH)


def _has_uniform_ridge(objective: Objective) -> bool:
    """Tell whether the optimum is a combination of the rows, and those are in memory."""
    return (
        objective.backend.is_in_memory
        and objective.is_smooth
        and np.inf > objective.penalty.C
        and objective.penalty.is_uniform
    )


def _is_wide(objective: Objective) -> bool:
    """Tell whether X is dense with few rows, and the penalty is a uniform ridge."""
    backend = objective.backend
    return (
        _has_uniform_ridge(objective)
        and backend.n_dense == objective.shape[2]
        and backend.n_rows <= min(_MAX_ROW_SPACE_ROWS, backend.n_dense / 2)
    )


def _solve_in_row_space(objective: Objective, options: SolverOptions) -> Solution:
    """Solve wide problems on as many columns as rows, and certify the result on all columns."""
    space = RowSpace(objective.backend)
    reduced = Objective.from_penalty(space.backend, objective.problems, objective.penalty)
    # Polishing leaves room for the looser certificate that must confirm the result.
    reduced_options = replace(options, report=None, polish=min(options.polish, _SAMPLED_POLISH))
    reduced_solution = solve_from(NewtonMethod(reduced), None, reduced_options)
    history = reduced_solution.history
    start = space.lift(reduced_solution.coefficients)
    if options.polish == np.inf and not options.report:
        point = evaluate_start(objective, start)
        if ((gaps := certify_point(objective, point)) <= options.tol).all():
            solution = Solution.from_certified(point, gaps, reduced_solution.method)
            return solution.prepend_history(history)
    options = replace(options, max_iter=options.max_iter - len(history))
    solution = solve_from(NewtonMethod(objective), start, options)
    # If the row space lost digits, its values are not those of this objective.
    return solution if solution.history else solution.prepend_history(history)
