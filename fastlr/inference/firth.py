"""Firth's (1993) bias-reduced fit.

It minimises ``loss - log(det(H)) / 2``, where H is the Fisher information: the penalty is Jeffreys'
prior. As coefficients grow, H vanishes, so the minimiser is finite even under separation.
"""

from dataclasses import replace

import numpy as np

from fastlr.backends import find_max_variance, sum_leverage_gradient, sum_moments
from fastlr.errors import Argument, InputError, Parameter
from fastlr.inference.information import compute_information, require_max_size, select_contrasts
from fastlr.inference.likelihood import FULL_PRECISION, Likelihood, fit_null_model
from fastlr.objective import Objective
from fastlr.solvers import Solution, SolverOptions, Status
from fastlr.solvers.identifiability import project_to_minimum_norm

_START_OPTIONS = replace(FULL_PRECISION, tol=1e-3)
_MAX_CONVEX_VARIANCE = 2.0  # if no row's log-odds has more, the loss is convex at the estimates
_RESTART_SCALES = (0.0, 2.0, 4.0, 6.0, 8.0, 16.0)  # of the estimates
_MAX_RESTART_EXCESS = 1000.0  # of a start's loss; beyond it, the likelihood outweighs the penalty
_MIN_RESTART_GAIN = 1e-6  # a restart that lowers the loss by less has found the same minimum


class FirthLikelihood(Likelihood):
    """The loss with Firth's penalty. Of collinear columns, a maximal independent set is free."""

    has_exact_hessian = False
    penalty_noise = 1e-9  # small pivots of H keep about ten digits

    def __init__(self, objective: Objective, is_free: np.ndarray) -> None:
        # Unless the intercept cancels a large offset, the initial information underflows.
        self.start = fit_null_model(objective, _START_OPTIONS)
        super().__init__(
            objective, compute_information(objective, self.start, is_free).is_independent
        )
        # Relative gaps need positive values, so a bound on log(det(H)) is added. It follows from
        # Hadamard's inequality and p (1 - p) <= 1 / 4.
        squares = sum_moments(objective.backend)[2]
        self._max_log_determinant = np.log(squares[self.is_free[0]] / 4).sum()

    def _compute_penalty(self, contrasts: np.ndarray) -> tuple[float, np.ndarray]:
        if self.information.rank < self.is_free.sum():  # the curvature has underflowed
            return np.inf, np.zeros_like(contrasts)
        gradient = sum_leverage_gradient(
            self.objective.backend,
            select_contrasts(self.objective, contrasts),
            self.information.inverse_factor,
        )
        return (self._max_log_determinant - self.information.log_determinant) / 2, gradient

    def may_have_other_minima(self, minimum: np.ndarray) -> bool:
        """Tell whether the coefficients `minimum` show separation or rows of high leverage."""
        self.evaluate(minimum)
        factor = self.information.inverse_factor
        return find_max_variance(self.objective.backend, factor) > _MAX_CONVEX_VARIANCE

    def list_restarts(self, minimum: np.ndarray) -> list[np.ndarray]:
        """Return points on the ray from the null model through the coefficients `minimum`."""
        return [self.start + scale * (minimum - self.start) for scale in _RESTART_SCALES]

    def is_useful_restart(self, start: np.ndarray, value: float) -> bool:
        """Tell whether a descent from `start` could end below the loss `value`."""
        return self.evaluate(start).value[0] < value + _MAX_RESTART_EXCESS


def solve_firth(objective: Objective, options: SolverOptions) -> Solution:
    """Minimise the penalised loss. It need not be convex, so the starts are always the same."""
    _require_firth_support(objective)
    likelihood = FirthLikelihood(objective, np.ones(objective.shape[2], bool))
    # Fisher scoring gains many digits per step, so full precision is cheap.
    precise_options = replace(options, tol=FULL_PRECISION.tol)
    solution = likelihood.minimise(likelihood.start, precise_options)
    if solution.gaps[0] <= options.tol and likelihood.may_have_other_minima(solution.coefficients):
        for start in likelihood.list_restarts(solution.coefficients)[1:]:  # after the null model
            if likelihood.is_useful_restart(start, solution.values[0]):
                other = likelihood.minimise(start[0], precise_options)
                is_lower = other.values[0] < solution.values[0] - _MIN_RESTART_GAIN
                if is_lower and other.gaps[0] <= options.tol:
                    solution = other
    solution.statuses[solution.gaps <= options.tol] = Status.CONVERGED
    solution.method = "firth"
    if not likelihood.is_free[:, 1:].all():
        project_to_minimum_norm(objective, solution.coefficients)
    return solution


def _require_firth_support(objective: Objective) -> None:
    firth = Parameter("firth", True)
    penalty = objective.penalty
    if np.isfinite(penalty.C):
        raise InputError(
            t"{firth} is a penalty of its own and needs {penalty.describe_strength(np.inf)}, not "
            t"{penalty.describe_strength(penalty.C)}."
        )
    if not penalty.find_free_columns(objective.shape[2] - 1).all():
        raise InputError(t"{firth} cannot be combined with {Argument('bounds')}.")
    if (class_count := len(objective.backend.classes)) > 2:
        raise InputError(
            t"{firth} needs two classes, and y has {class_count}. "
            t"Use {penalty.describe_positive_strength()}."
        )
    if not objective.shape[0]:
        raise InputError(t"{firth} needs two classes, and only one class has any weight.")
    require_max_size(firth, objective.shape[2])
