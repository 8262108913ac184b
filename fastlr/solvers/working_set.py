"""Solving on a working set of columns, where L1 or bounds hold most coefficients at zero.

A zero coefficient satisfies the KKT conditions if ``|gradient_j| <= lasso_j``. The method repeats:

1. Choose the active (non-zero) columns, and those of the largest ``|gradient_j| / lasso_j``.
2. Solve the subproblem on a copy of these columns, with all other coefficients at zero.
3. In one pass over all columns, compute the dual gradient v of the subproblem's certificate. If
   ``|v_j| <= lasso_j`` outside the set, those columns add nothing to the duality gap, so the
   certificate holds for the whole problem.

The set grows geometrically, as in Blitz (Johnson and Guestrin, 2015) and Celer (Massias,
Gramfort and Salmon, 2018). Past `_MAX_SET_FRACTION` of the columns, the solver uses all of them.
"""

from dataclasses import replace

import numpy as np

from fastlr.kernels.nonsmooth import TINY
from fastlr.objective import Objective
from fastlr.solvers.endpoints import evaluate_start, solve_from
from fastlr.solvers.hessian_structures import ColumnwiseHessian
from fastlr.solvers.newton import NewtonMethod
from fastlr.solvers.state import Solution, SolverOptions, SolverState, WarmStart

_MIN_COLUMN_COUNT = 256
_MIN_SET_SIZE = 48
_MAX_SET_FRACTION = 1 / 3  # of the columns; past it, their copy saves too little
_MIN_TRIAL_SIZE = 1000  # active columns
_TRIAL_DECREMENT = 2e-4  # of F
_MAX_ENTERING_RATIO = 4  # of the entering columns to the active ones
_MAX_WARMUP_ROUNDS = 20
_MIN_ENTERING_FRACTION = 0.1  # of the active columns; if fewer would enter, the set is nearly final
_CONTINUATION_FACTOR = 0.15  # of the largest excluded gradient, as the penalty of a warm-up
_WARMUP_DECREMENT = {True: 0.3, False: 0.03}  # of a round's first, by `has_full_structure`
_TIE_RATIO = 1 - 1e-6  # a duplicate of an active column has a ratio of 1, up to rounding


class WorkingSet:
    """The working set, and the gradients of all columns. One serves all the points of a path.

    Attributes
    ----------
    mask : ndarray of bool, of shape (column,)
    restricted : Objective, optional
        The latest objective on the columns of `mask`; None if that was solved on all columns.
    max_abs_gradients : ndarray of shape (column,)
        From the latest pass over all columns.
    """

    def __init__(self) -> None:
        self.mask = np.zeros(1, bool)
        self.restricted: Objective | None = None
        self.max_abs_gradients = np.empty(0)
        self.warm_start = WarmStart()

    @staticmethod
    def is_applicable(objective: Objective) -> bool:
        """Tell whether the objective is non-smooth, with enough columns for a working set."""
        return not objective.is_smooth and objective.shape[2] > _MIN_COLUMN_COUNT

    def solve(
        self, objective: Objective, start: np.ndarray | None, options: SolverOptions
    ) -> Solution:
        """Minimise on growing sets: by warm-ups while many columns enter, then to the tolerance."""
        coefficients, history = self._run_warmup_rounds(objective, start, options.max_iter)
        solution = None
        while (remaining := options.max_iter - len(history)) > 0:
            ratios = self.compute_violation_ratios(objective, coefficients)
            if not self._include_violators(objective, ratios, must_grow=solution is not None):
                break
            solution = self._solve_subproblem(
                objective, coefficients, replace(options, max_iter=remaining)
            )
            if self._check_solution(objective, solution):
                return solution.prepend_history(history)
            coefficients = solution.coefficients
            history += solution.history
        self.restricted = None
        if not objective.backend.is_in_memory:
            objective = objective.select_columns(np.ones(objective.shape[2], bool)) or objective
        method = NewtonMethod(objective, None, self.warm_start._replace(hessian=None))
        solution = solve_from(method, coefficients, replace(options, max_iter=remaining))
        self.warm_start = solution.warm_start._replace(hessian=None)
        return solution.prepend_history(history)

    def _solve_subproblem(
        self, objective: Objective, start: np.ndarray, options: SolverOptions
    ) -> Solution:
        """Minimise on the present set. The result holds only if `_check_solution` confirms it."""
        self.restricted = self._restrict(objective)
        solution = solve_from(
            NewtonMethod(self.restricted, None, self.warm_start), start[..., self.mask], options
        )
        self.warm_start = solution.warm_start
        solution.warm_start = solution.warm_start._replace(hessian=None)
        return expand_solution(solution, self.mask)

    def _check_solution(self, objective: Objective, solution: Solution) -> bool:
        """Tell, from one pass, whether the certificate holds on the columns outside the set."""
        gradients = objective.compute_dual_gradient(solution.coefficients, solution.dual_steps)
        self.max_abs_gradients = objective.compute_max_abs_gradients(gradients)
        return is_dual_feasible(objective, self.max_abs_gradients, self.mask)

    def _run_warmup_rounds(
        self, objective: Objective, start: np.ndarray | None, max_rounds: int
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Grow the set cheaply while many columns enter; return coefficients and history."""
        point = None
        if start is None or not len(self.max_abs_gradients):
            point = evaluate_start(objective, start)
            start = point.coefficients
            self.max_abs_gradients = objective.compute_max_abs_gradients(point.gradient)
        history: list[np.ndarray] = []
        is_trial = False
        while not is_trial and len(history) < min(max_rounds, _MAX_WARMUP_ROUNDS):
            ratios = self.compute_violation_ratios(objective, start)
            active_count, entering_count = _count_columns(ratios)
            if entering_count <= _MIN_ENTERING_FRACTION * active_count + 2:
                # On a large set the proof is costly, so first find out which columns it needs.
                is_trial = active_count > _MIN_TRIAL_SIZE
                if not is_trial:
                    break
            if not self._include_violators(objective, ratios, must_grow=False):
                break
            candidate = objective.evaluate(self._run_warmup(objective, start, ratios, is_trial))
            if point is not None and not (candidate.value <= point.value).all():
                break
            point = candidate
            start = point.coefficients
            self.max_abs_gradients = objective.compute_max_abs_gradients(point.gradient)
            history.append(point.value)
        return start, history

    def _run_warmup(
        self, objective: Objective, start: np.ndarray, ratios: np.ndarray, is_trial: bool
    ) -> np.ndarray:
        """Take a few steps, under a penalty so strong that the excluded columns hardly matter.

        At the true penalty the set would overfit, and leave its rows without curvature. A
        trial continues until the gradients tell which columns the optimum needs.
        """
        largest = ratios[~self.mask].max()
        factor = max(_CONTINUATION_FACTOR * largest, 1.0) if largest < 1e100 else 1.0  # else no L1
        restricted = self._restrict(objective)
        method = NewtonMethod(replace(restricted, lasso=factor * restricted.lasso))
        fraction = _WARMUP_DECREMENT[method.policy.hessian.has_full_structure]
        slopes = []

        def should_stop(state: SolverState) -> bool:
            if is_trial:
                return bool((state.decrements <= _TRIAL_DECREMENT * state.point.value).all())
            slopes.append(state.slopes.sum())  # new columns would undo any further progress
            return bool(slopes[-1] >= fraction * slopes[0])

        point = method.policy.objective.evaluate(start[..., self.mask])
        end = None if is_trial else method.run_compiled_warmup(point, fraction)
        if end is None:
            end = method.run_warmup(point, should_stop)
        return _expand_columns(end, self.mask)

    def compute_violation_ratios(
        self, objective: Objective, coefficients: np.ndarray
    ) -> np.ndarray:
        """Return each column's largest gradient over its L1 strength; infinity if it is active."""
        ratios = self.max_abs_gradients / (objective.lasso + TINY)
        ratios[objective.clip(coefficients).any(axis=(0, 1))] = ratios[0] = np.inf
        return ratios

    def _include_violators(self, objective: Objective, ratios: np.ndarray, must_grow: bool) -> bool:
        """If other columns violate the KKT conditions, add the worst; False if too many."""
        is_complete = self.restricted is not None and not (ratios[~self.mask] > 1).any()
        return is_complete or self._choose_columns(objective, ratios, must_grow)

    def _choose_columns(self, objective: Objective, ratios: np.ndarray, must_grow: bool) -> bool:
        """Take the active columns and those of the largest `ratios`; fail if they are too many."""
        active_count, entering_count = _count_columns(ratios)
        size = min(entering_count, _MAX_ENTERING_RATIO * active_count) + 3 * active_count // 2
        max_size = int(_MAX_SET_FRACTION * len(ratios))
        if 2 * active_count < max_size:  # a smaller set may suffice
            size = min(size, max_size)
        size = min(max(size, _MIN_SET_SIZE), len(ratios))
        mask = np.zeros(len(ratios), bool)
        mask[np.argpartition(ratios, -size)[-size:]] = True
        if must_grow:  # after a set was solved, it only grows, so the rounds must end
            outside = np.where(self.mask, 0, ratios)
            kept_count = np.count_nonzero(self.mask)
            mask |= self.mask | (
                outside >= max(np.partition(outside, -kept_count)[-kept_count], _TIE_RATIO)
            )
        if np.count_nonzero(mask) > max_size or not (restricted := objective.select_columns(mask)):
            return False
        self.mask = mask
        self.restricted = restricted
        self.warm_start = adapt_warm_start(self.warm_start, restricted)
        return True

    def _restrict(self, objective: Objective) -> Objective:
        """Return `objective` on the columns that are already loaded."""
        restricted = objective.select_columns(self.mask, self.restricted)
        assert restricted is not None
        return restricted


def adapt_warm_start(warm_start: WarmStart, objective: Objective) -> WarmStart:
    """Keep what still holds for `objective`, which has other columns or problems.

    Columnwise steps converge where the explicit Hessian of an earlier, smaller set was slow.
    """
    return WarmStart(is_slow=warm_start.is_slow and not ColumnwiseHessian.supports(objective))


def is_dual_feasible(objective: Objective, max_abs_gradients: np.ndarray, mask: np.ndarray) -> bool:
    """Tell whether the columns outside `mask` add nothing to the duality gap."""
    if not np.isfinite(max_abs_gradients).all():
        objective.backend.raise_non_finite_error()
    return bool(((max_abs_gradients <= objective.lasso) | mask).all())


def expand_solution(solution: Solution, mask: np.ndarray) -> Solution:
    """Insert zeros into `solution` for the columns outside `mask`, and return it."""
    solution.coefficients = _expand_columns(solution.coefficients, mask)
    solution.dual_steps = _expand_columns(solution.dual_steps, mask)
    solution.resolutions = _expand_columns(solution.resolutions, mask)
    return solution


def _expand_columns(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    expanded = np.zeros((*values.shape[:-1], len(mask)))
    expanded[..., np.flatnonzero(mask)] = values
    return expanded


def _count_columns(ratios: np.ndarray) -> tuple[int, int]:
    """Return how many columns are active, and how many others would enter."""
    active_count = int(np.count_nonzero(ratios == np.inf))
    return active_count, int(np.count_nonzero(ratios > 1)) - active_count
