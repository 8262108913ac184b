"""Line searches on cached margins, for wide rows and steps that need many trials."""

from typing import Self

import numpy as np

from fastlr.backends import LineMargins
from fastlr.kernels.algebra import add_penalty
from fastlr.objective import Objective, Point, dot
from fastlr.solvers.hessian import estimate_pass_cost
from fastlr.solvers.line_search import search_line

_MIN_ROW_COST = 100  # of one output; below it, the link function takes much of a pass
_MIN_PASS_COST = 1e6  # cycles; caching the margins costs about this much in Python


class _Line:
    """The objective of one problem as a function of the step length t, of shape (1, 1, 1)."""

    def __init__(self, objective: Objective, start: np.ndarray, step: np.ndarray) -> None:
        self.objective = objective
        self.start = start
        self.step = step
        self.margins = LineMargins(objective.backend, objective.problems, start[0], step[0])

    def evaluate(self, coefficients: np.ndarray) -> Point:
        objective = self.objective
        weights = np.ones(1) if objective.loss_weights is None else objective.loss_weights
        value, slope = np.outer(self.margins.evaluate(coefficients.item()), weights)
        gradient = np.zeros(objective.shape)
        point = self.start + coefficients * self.step
        add_penalty(value, gradient, point, objective.ridge, objective.lasso)
        slope += dot(gradient, self.step)
        return Point(coefficients, value, slope[:, None, None], np.empty((1, 0)))

    def take(self, indices: np.ndarray) -> Self:
        return self


def _is_caching_cheaper(objective: Objective) -> bool:
    """Tell whether a trial on cached margins costs a small part of a pass."""
    backend = objective.backend
    return (
        backend.is_in_memory
        and not objective.problems.is_pairwise
        and backend.row_costs.read >= _MIN_ROW_COST * objective.shape[1] ** 0.5
        and estimate_pass_cost(objective) >= _MIN_PASS_COST
    )


def search_cached_lines(
    objective: Objective, start: Point, step: np.ndarray, slopes: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """Return each problem's step length up to its limit, or 0 if it was not searched.

    Each problem takes one read of X. Cached margins round differently, so a pass must confirm the
    result.
    """
    lengths = np.zeros(len(step))
    if not _is_caching_cheaper(objective):
        return lengths
    for problem in np.flatnonzero(limits):
        index = [problem]
        line = _Line(objective.take(index), start.coefficients[index], step[index])
        origin = line.evaluate(np.zeros((1, 1, 1)))
        limit = limits[index]
        _, fraction = search_line(line, origin, limit[:, None, None], limit * slopes[index])
        lengths[index] = limit * fraction
    return lengths
