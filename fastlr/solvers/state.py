"""The options, the state and the result of the exact solver. Arrays are indexed by problem."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Self

import numpy as np

from fastlr.objective import Objective, Point, dot
from fastlr.solvers.hessian import HessianApproximation


@dataclass(frozen=True)
class SolverOptions:
    """The user's settings, and the precision beyond them."""

    tol: float
    max_iter: int
    seed: int = 0
    report: Callable[[float], None] | None = None  # receives each iteration's estimated gap
    find_separated: Callable[[Objective], np.ndarray] | None = None  # a quick test, by problem
    polish: float = np.inf  # iterations also continue until the decrement is this fraction of F


class Status(enum.IntEnum):
    """Why the iterations of a problem ended."""

    CONVERGED = 0
    OUT_OF_ITERATIONS = 1
    STALLED = 2  # rounding errors hide any further descent
    DIVERGING = 3  # the objective approaches its infimum at infinite coefficients


class WarmStart(NamedTuple):
    """What the solver learned about a problem that also holds under another penalty."""

    hessian: HessianApproximation | None = None
    is_slow: bool = False
    end: tuple[Point, np.ndarray] | None = None  # a smooth fit's last point, and its ridge

    def reuse_end(self, objective: Objective, start: np.ndarray | None) -> Point | None:
        """Return `start` as evaluated under the smooth `objective`, if that needs no pass."""
        if self.end is None or objective.grams.kind or not objective.is_smooth:
            return None
        (coefficients, values, gradient, grams), ridge = self.end
        if grams.size or start is None or not np.array_equal(start, coefficients):
            return None
        change = (objective.ridge - ridge) * start
        return Point(coefficients, values + dot(change, start) / 2, gradient + change, grams)


@dataclass(slots=True)
class SolverState:
    """The problems that are still iterating.

    Attributes
    ----------
    indices : ndarray of shape (problem,)
        Their indices in the original batch.
    point : Point
    targets : ndarray of shape (problem,)
        The value of F - F* that meets the tolerance.
    step : ndarray of shape (problem, output, column)
        The search direction.
    slopes : ndarray of shape (problem,)
        `Objective.compute_slope` along `step`.
    decrements : ndarray of shape (problem,)
        The Newton decrements: ``-slopes``, before any scaling of `step`.
    estimates : ndarray of shape (problem,)
        Predictions of `bounds`. They schedule the certificate.
    bounds : ndarray of shape (problem,)
        Proven upper bounds on F - F* at `point`, or infinity.
    value_noise : ndarray of shape (problem,)
        The rounding error of F, during exact steps.
    decreases : ndarray of shape (problem,)
        The largest plausible decreases of F in the next line search.
    stall_counts : ndarray of shape (problem,)
        The weighted count of consecutive steps without a measurable decrease.
    dampings : ndarray of shape (problem,)
        The Levenberg-Marquardt parameter of exact steps under L1 or bounds.
    is_polished : ndarray of bool, of shape (problem,)
        Whether the coefficients have all the digits that were asked for beyond the tolerance.
    is_on_tail : ndarray of bool, of shape (problem,)
        Whether the last certificate failed because its step would make a probability negative.
    is_separated : ndarray of bool, of shape (problem,)
        Whether the problem is known to have no optimum.
    """

    indices: np.ndarray
    point: Point
    decreases: np.ndarray
    step: np.ndarray
    targets: np.ndarray
    slopes: np.ndarray
    decrements: np.ndarray
    estimates: np.ndarray
    bounds: np.ndarray
    value_noise: np.ndarray
    stall_counts: np.ndarray
    dampings: np.ndarray
    is_polished: np.ndarray
    is_on_tail: np.ndarray
    is_separated: np.ndarray

    @classmethod
    def from_point(cls, point: Point) -> Self:
        """Return the state before the first direction is computed."""
        count = len(point.value)
        flags = np.ones(count, bool), *np.zeros((2, count), bool)
        step = np.empty((count, 0, 0))
        return cls(np.arange(count), point, point.value, step, *np.zeros((8, count)), *flags)

    def select_problems(self, mask: np.ndarray) -> None:
        """Drop the problems outside `mask`."""
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            setattr(self, name, value.take(mask) if isinstance(value, Point) else value[mask])


@dataclass
class Solution:
    """The result for each problem of a batch.

    Attributes
    ----------
    values : ndarray of shape (problem,)
        F at `coefficients`.
    gaps : ndarray of shape (problem,)
        Proven upper bounds on (F - F*) / F*.
    history : list of ndarray
        `values` after each iteration.
    dual_steps : ndarray of shape (problem, output, column)
        Under L1 or bounds, the steps that define the dual points behind `gaps`.
    resolutions : ndarray of shape (column,)
        The largest `RoundingErrors.resolutions` that a certificate allowed for, or 0.
    flat_counts : ndarray of shape (problem,)
        The directions in which the final Hessian has almost no curvature; infinity if unknown.
    dependent_counts : ndarray of shape (problem,), or 0
        The columns that are linear combinations of others, in a fit without a penalty.
    """

    coefficients: np.ndarray
    values: np.ndarray
    gaps: np.ndarray
    statuses: np.ndarray
    iterations: np.ndarray
    flat_counts: np.ndarray
    dual_steps: np.ndarray
    resolutions: np.ndarray
    method: str = ""
    history: list[np.ndarray] = field(default_factory=list)
    warm_start: WarmStart = field(default_factory=WarmStart)
    dependent_counts: np.ndarray | int = 0

    @classmethod
    def allocate(cls, shape: tuple[int, ...]) -> Self:
        """Return an uninitialised solution for coefficients of the given `shape`."""
        return cls(
            coefficients=np.empty(shape),
            values=np.full(shape[0], np.inf),
            gaps=np.full(shape[0], np.inf),
            statuses=np.zeros(shape[0], int),
            iterations=np.zeros(shape[0], int),
            flat_counts=np.full(shape[0], np.inf),
            dual_steps=np.zeros(shape),
            resolutions=np.zeros(shape[2]),
        )

    @classmethod
    def from_certified(cls, point: Point, gaps: np.ndarray, method: str) -> Self:
        """Return the solution at a `point` whose proven `gaps` meet the tolerance."""
        solution = cls.allocate(point.coefficients.shape)
        solution.coefficients = point.coefficients
        solution.values = point.value
        solution.gaps = gaps
        solution.method = method
        return solution

    def prepend_history(self, history: list[np.ndarray]) -> Self:
        """Count the iterations that led to this solution's start."""
        self.history[:0] = history
        self.iterations += len(history)
        return self
