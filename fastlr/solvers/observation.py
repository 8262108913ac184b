"""Solving with an observer that sees the coefficients of each iteration, and may end the fit."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from fastlr.objective import Objective
from fastlr.solvers.endpoints import solve_from
from fastlr.solvers.exact import choose_polish
from fastlr.solvers.iteration import ignore_overflow
from fastlr.solvers.newton import NewtonMethod
from fastlr.solvers.sampling import draw_sample, include_outliers, solve_sample
from fastlr.solvers.state import Solution, SolverOptions, SolverState


class IterationObserver(Protocol):
    """`coefficients` have shape (problem, output, column), and are valid only during the call."""

    def begin_iteration(self, coefficients: np.ndarray) -> None:
        """Observe the point at which an iteration starts."""

    def end_iteration(self, coefficients: np.ndarray) -> bool:
        """Observe the point after the step, and tell whether to stop."""

    def cancel_iteration(self) -> None:
        """Observe that the iteration takes no step, because the fit is complete."""


class _StopRequest(Exception):
    """Leaves the iteration loop."""


class _ObservedMethod(NewtonMethod):
    """Takes every step in Python. `progress` also holds the problems that have left the batch."""

    def __init__(self, observer: IterationObserver, objective: Objective, *arguments: Any) -> None:
        super().__init__(objective, *arguments)
        self.observer = observer
        self.progress = Solution.allocate(objective.shape)

    def take_regular_steps(
        self, state: SolverState, options: SolverOptions, max_count: int
    ) -> Iterable[np.ndarray]:
        return ()

    def compute_direction(self, state: SolverState) -> None:
        self._record_point(state)
        self.observer.begin_iteration(self.progress.coefficients)
        super().compute_direction(state)

    def take_step(self, state: SolverState) -> None:
        super().take_step(state)
        self._record_point(state)
        self.progress.iterations[state.indices] += 1
        self.progress.history.append(self.progress.values.copy())
        if self.observer.end_iteration(self.progress.coefficients):
            raise _StopRequest

    def _record_point(self, state: SolverState) -> None:
        self.progress.coefficients[state.indices] = state.point.coefficients
        self.progress.values[state.indices] = state.point.value


@ignore_overflow
def solve_with_observer(
    objective: Objective,
    start: np.ndarray | None,
    options: SolverOptions,
    observer: IterationObserver,
) -> Solution:
    """Minimise as `solve` does, but only by iterations that have coefficients for all columns.

    That excludes dual ascent, the row space and working sets.
    """
    if not objective.shape[0]:
        return Solution.allocate(objective.shape)
    options = choose_polish(objective, options)
    objective = include_outliers(objective)
    sample = draw_sample(objective, options.seed)
    warm_start = None
    if start is None and sample is not None:
        start, warm_start = solve_sample(sample, options.seed)
    method = _ObservedMethod(observer, objective, sample, warm_start)
    try:
        solution = solve_from(method, start, options)
    except _StopRequest:
        progress = method.progress
        options = replace(options, max_iter=0)  # only certifies the point
        solution = solve_from(NewtonMethod(objective), progress.coefficients, options)
        return replace(solution, iterations=progress.iterations, history=progress.history)
    observer.cancel_iteration()
    return solution
