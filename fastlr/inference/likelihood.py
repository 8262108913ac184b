"""The negative log-likelihood in the contrasts, and its minimisation by Fisher scoring."""

import numpy as np

from fastlr.inference.information import compute_information
from fastlr.objective import Objective, Point, dot
from fastlr.solvers import Solution, SolverOptions
from fastlr.solvers.iteration import MAX_STALLED_ITERATIONS, ignore_overflow, minimise
from fastlr.solvers.lbfgs import LbfgsHistory
from fastlr.solvers.line_search import VALUE_NOISE, search_line
from fastlr.solvers.state import SolverState

FULL_PRECISION = SolverOptions(tol=1e-17, max_iter=200)
"""The error of the coefficients is then about the square root of `tol`."""

_GAP_PER_DECREMENT = 10  # a safety factor: for a quadratic, the gap is half the Newton decrement


class Likelihood:
    """The log loss as a function of the contrasts that `is_free` marks.

    Attributes
    ----------
    information : Information
        At the point that was evaluated last.
    has_exact_hessian : bool
        Whether the information is the Hessian of the whole function, including any penalty.
    penalty_noise : float
        The absolute rounding error of the penalty.
    """

    has_exact_hessian = True
    penalty_noise = 0.0
    _last_point: Point | None = None

    def __init__(self, objective: Objective, is_free: np.ndarray) -> None:
        self.objective = objective
        self.is_free = is_free

    def evaluate(self, coefficients: np.ndarray) -> Point:
        """Return the value and the gradient at contrasts of shape (1, class - 1, column)."""
        if not (self._last_point and np.array_equal(coefficients, self._last_point.coefficients)):
            self.information = compute_information(self.objective, coefficients[0], self.is_free)
            penalty, penalty_gradient = self._compute_penalty(coefficients[0])
            self._last_point = Point(
                coefficients,
                np.array([self.information.loss + penalty]),
                self.information.gradient[None] + penalty_gradient,
                np.empty((1, 0)),
            )
        return self._last_point.take([0])  # a copy, as the line search writes to its points

    def take(self, which: np.ndarray) -> Likelihood:
        """Return the only problem of the batch."""
        return self

    def _compute_penalty(self, contrasts: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the penalty's value and gradient."""
        return 0.0, np.zeros_like(contrasts)

    @ignore_overflow
    def minimise(
        self,
        start: np.ndarray,
        options: SolverOptions = FULL_PRECISION,
        constraint: np.ndarray | None = None,
    ) -> Solution:
        """Minimise from the contrasts `start`, with ``constraint @ contrasts.ravel()`` fixed."""
        return minimise(_FisherScoring(self, constraint), self.evaluate(start[None]), options)


def fit_null_model(objective: Objective, options: SolverOptions = FULL_PRECISION) -> np.ndarray:
    """Return the contrasts, of shape (class - 1, column), for the intercept and offset alone."""
    contrasts = objective.loss.to_contrasts(objective.fit_null_model()[0])
    if objective.backend.intercept and objective.backend.has_offset:
        return (
            Likelihood(objective, np.arange(contrasts.shape[1]) == 0)
            .minimise(contrasts, options)
            .coefficients[0]
        )
    return contrasts


class _FisherScoring:
    """The solver `Method` with steps ``-H^-1 g``. L-BFGS adds the curvature of a penalty.

    Firth's objective is not convex, so the bounds on the gap are local: a multiple of the Newton
    decrement ``g @ H^-1 @ g``. The unpenalised likelihood is convex, and its fits are certified
    before they are refined here.
    """

    def __init__(self, likelihood: Likelihood, constraint: np.ndarray | None) -> None:
        self.likelihood = likelihood
        self.constraint = constraint
        self.history = LbfgsHistory(1, likelihood.is_free.size, likelihood.objective.backend.n_jobs)

    def take_regular_steps(self, *_: object) -> tuple[()]:
        return ()

    def compute_direction(self, state: SolverState) -> None:
        self.likelihood.evaluate(state.point.coefficients)  # a failed line search ends elsewhere
        state.step = -self.history.apply_inverse(state.point.gradient, self._apply_inverse, False)
        if self.constraint is not None:  # L-BFGS amplifies the rounding errors of its short steps
            state.step = self._project(state.step)
        state.decrements = np.abs(dot(state.point.gradient, state.step))
        state.slopes = -state.decrements
        state.estimates = _GAP_PER_DECREMENT * state.decrements

    def certify(self, state: SolverState, is_final: np.ndarray) -> None:
        state.bounds[:] = state.estimates

    def is_diverging(self, state: SolverState) -> bool:
        return False

    def finalise_problems(
        self, state: SolverState, is_done: np.ndarray, solution: Solution
    ) -> None:
        """Record nothing: this method has no results of its own."""

    def _apply_inverse(self, vector: np.ndarray) -> np.ndarray:
        """Multiply in place by ``H^-1``, projected on the null space of the constraint."""
        factor = self.likelihood.information.inverse_factor
        whitened = vector.ravel() @ factor
        if self.constraint is not None:
            normal = self.constraint @ factor
            whitened -= normal * (normal @ whitened) / (normal @ normal)
        vector[:] = (factor @ whitened).reshape(vector.shape)
        return vector

    def _project(self, step: np.ndarray) -> np.ndarray:
        """Return the nearest step, in the norm of H, that satisfies the constraint."""
        factor = self.likelihood.information.inverse_factor
        normal = self.constraint @ factor
        return step - (step.ravel() @ self.constraint) / (normal @ normal) * (factor @ normal)

    def take_step(self, state: SolverState) -> None:
        start = state.point
        noise = self.likelihood.penalty_noise
        state.point, (length,) = search_line(
            self.likelihood,
            start,
            state.step,
            state.slopes,
            noise + VALUE_NOISE * start.value if noise else None,
        )
        if not length:
            state.stall_counts[:] = 0 if self.history.count else MAX_STALLED_ITERATIONS
            self.history.clear()
        elif not self.likelihood.has_exact_hessian:
            self.history.append(start, state.point)
