"""Solving for many values of C, each from a start that the previous ones suggest."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastlr.objective import Objective, dot
from fastlr.solvers.exact import choose_polish, solve
from fastlr.solvers.hessian import estimate_pass_cost
from fastlr.solvers.path_segment import SegmentEnd, solve_segment
from fastlr.solvers.sampling import include_outliers
from fastlr.solvers.state import Solution, SolverOptions, WarmStart
from fastlr.solvers.working_set import WorkingSet

_MAX_LINEAR_RATIO = 2.0  # of adjacent values of C; below it, the path is nearly linear in log C
# Of the values of C at the ends of a segment, by whether passes are cheap. A longer segment needs
# fewer iterations in all, and more columns.
_MAX_SEGMENT_RATIO = {True: 10.0, False: 3.0}
_NEGLIGIBLE_DISTANCE = 0.03  # of the target
_MIN_ROWS_PER_COEFFICIENT = 100
_MAX_SEGMENT_LENGTH = 32
_MAX_SEGMENT_VALUES = 1 << 21  # the coefficients of all its points
_MAX_BATCHED_PASS_COST = 1e6  # cycles; a cheaper pass is dominated by the overhead of an iteration


def solve_path(objective: Objective, Cs: np.ndarray, options: SolverOptions) -> Iterator[Solution]:
    """Solve at each of the ascending `Cs`, warm-started by the previous solutions and Hessian."""
    if not objective.shape[0]:  # a fold with one class leaves nothing to solve
        yield from (Solution.allocate(objective.shape) for _ in Cs)
        return
    objective = include_outliers(objective)  # all points share the cost of finding them
    solver = _PathSolver(objective, options)
    index = 0
    while index < len(Cs):
        length = solver.choose_segment_length(Cs[index:])
        yield from solver.solve_next_points(Cs[index : index + length])
        index += length


class _PathSolver:
    """Solves a path in segments: the last point of each, and then those before it as batches."""

    def __init__(self, objective: Objective, options: SolverOptions) -> None:
        self.objective = objective
        self.options = options
        self.working_set = WorkingSet()
        self.recent: list[SegmentEnd] = []  # the last two
        self.all_rows = _AllRows(objective, options) if _AllRows.is_useful(objective) else None

    def choose_segment_length(self, Cs: np.ndarray) -> int:
        """Return how many of the remaining `Cs` to solve next.

        Batches pay where the passes are cheap beside the subproblems or the overhead, and where
        they share the passes that check a working set.
        """
        objective = self._make_objective(Cs[0])
        if not self.recent or objective.is_smooth:
            return 1
        is_cheap = objective.shape[0] * estimate_pass_cost(objective) < _MAX_BATCHED_PASS_COST
        if not (is_cheap or self.working_set.restricted):
            return 1
        Cs = Cs[: min(_MAX_SEGMENT_LENGTH, _MAX_SEGMENT_VALUES // math.prod(objective.shape))]
        first_C = self.recent[-1].C
        length = int(np.searchsorted(Cs, _MAX_SEGMENT_RATIO[is_cheap] * first_C))
        return length if length and (np.diff(Cs[:length], prepend=first_C) > 0).all() else 1

    def solve_next_points(self, Cs: np.ndarray) -> list[Solution]:
        """Solve the segment of the ascending `Cs`."""
        objective = self._make_objective(Cs[-1])
        start, warm_start = self._choose_start(objective)
        last = solve(objective, start, self.options, warm_start, self.working_set)
        ratios = np.full(objective.shape[2], np.inf)
        if self.working_set.restricted:
            ratios = self.working_set.compute_violation_ratios(objective, last.coefficients)
        self.recent = [*self.recent[-1:], SegmentEnd(Cs[-1], last, ratios)]
        if len(Cs) == 1:
            return [last]
        solutions = []
        results = solve_segment(
            objective,
            Cs[:-1],
            self.recent[0],
            self.recent[1],
            choose_polish(objective, self.options),
        )
        for C, (solution, is_complete) in zip(Cs[:-1], results, strict=True):
            if not is_complete:
                solution = solve(self._make_objective(C), solution.coefficients, self.options)
            solutions.append(solution)
        return [*solutions, last]

    def _make_objective(self, C: float) -> Objective:
        return self.objective.with_penalty(self.objective.penalty._replace(C=float(C)))

    def _choose_start(self, objective: Objective) -> tuple[np.ndarray | None, WarmStart | None]:
        """Return the previous solution, its extrapolation or the fit on all rows, as is nearest."""
        start = warm_start = None
        distance = np.inf  # an estimate of the previous solution's Newton decrement
        if self.recent:
            last = self.recent[-1].solution
            start = self._extrapolate_start(objective)
            warm_start = last.warm_start
            if objective.is_smooth and start is not last.coefficients:
                ridge_change = objective.ridge - self._make_objective(self.recent[-1].C).ridge
                distances = np.abs(dot(ridge_change * start, start - last.coefficients))
                if (distances < _NEGLIGIBLE_DISTANCE * self.options.tol * last.values).all():
                    return last.coefficients, warm_start  # which saves the first pass
                distance = distances.max()
        if self.all_rows and objective.is_smooth and distance > self.all_rows.fold_distance:
            return self.all_rows.solve(objective.penalty.C), None
        return start, warm_start

    def _extrapolate_start(self, objective: Objective) -> np.ndarray:
        """Extrapolate linearly in log C or, over long steps, in 1 / C. Under L1, stop at zero."""
        previous, last = (self.recent[index].solution.coefficients for index in (0, -1))
        Cs = np.array([self.recent[0].C, self.recent[-1].C, objective.penalty.C])
        is_short = Cs[2] < _MAX_LINEAR_RATIO * Cs[1]
        if not Cs[0] < Cs[1] < Cs[2] or not (is_short or objective.is_smooth):
            return last
        last_interval, next_interval = np.diff(np.log(Cs) if is_short else 1 / Cs)
        start = last + min(next_interval / last_interval, 1.0) * (last - previous)
        return start if objective.is_smooth else np.where(start * last > 0, start, 0.0)


class _AllRows:
    """The path on all rows, from which folds start. There they share their first pass.

    Attributes
    ----------
    fold_distance : float
        About the Newton decrement of a fold at that start, from the sampling error.
    """

    def __init__(self, objective: Objective, options: SolverOptions) -> None:
        problems = objective.problems.take(objective.problems.folds == objective.problems.folds[0])
        self.fold_count = objective.shape[0] // len(problems.folds)
        problems = problems._replace(folds=np.full(len(problems.folds), -1))
        relative_distance = math.prod(objective.shape[1:]) / objective.row_count
        self.fold_distance = relative_distance * objective.sum_weights().mean()
        self.solver = _PathSolver(
            Objective.from_penalty(objective.backend, problems, objective.penalty),
            replace(options, tol=max(options.tol, relative_distance), report=None),
        )

    @staticmethod
    def is_useful(objective: Objective) -> bool:
        """Tell whether there are folds in memory, with so many rows that their optima are near."""
        return (
            objective.backend.is_in_memory
            and np.ptp(objective.problems.folds) > 1
            and objective.row_count > _MIN_ROWS_PER_COEFFICIENT * math.prod(objective.shape[1:])
            and objective.shape[0] * estimate_pass_cost(objective) > _MAX_BATCHED_PASS_COST
        )

    def solve(self, C: float) -> np.ndarray:
        """Return the coefficients at `C`, repeated for each fold."""
        (solution,) = self.solver.solve_next_points(np.array([C]))
        return np.tile(solution.coefficients, (self.fold_count, 1, 1))
