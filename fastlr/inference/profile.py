"""Tests and intervals from Firth's profile penalised likelihood (Heinze and Schemper, 2002)."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastlr.inference.firth import FirthLikelihood
from fastlr.inference.likelihood import FULL_PRECISION
from fastlr.objective import Point

MAX_PROFILED_COEFFICIENTS = 500
"""Each coefficient takes twenty evaluations of the full Hessian, or hundreds with restarts."""

_TARGET_GAP = 1e-10  # of a constrained minimum, in units of log-likelihood
_MAX_GAP = 1e-6  # a constrained fit that ends with a larger gap has not converged
_MIN_RELATIVE_GAP = 1e-12  # on many rows, rounding errors prevent a smaller one
_LIMIT_TOLERANCE = 1e-4  # in standard errors; the final Newton step squares it
_MAX_ITERATIONS = 100
_RESTART_GAP = 1e-3  # suffices to tell whether a restart leads to a lower minimum


class _ProfileError(ArithmeticError):
    """A constrained fit, or the search for a limit, has not converged."""


def profile_coefficients(
    likelihood: FirthLikelihood, optimum: Point, combinations: np.ndarray, quantile: float
) -> tuple[np.ndarray, bool]:
    """Profile the `combinations`, of shape (coefficient, flattened contrast).

    Returns
    -------
    results : ndarray of shape (coefficient, 3)
        The signed root statistic of 0, and the lower and upper confidence limit. A value whose
        fits do not converge is NaN.
    has_lower_point : bool
        Whether the profiles show that `optimum` is not the global minimum.
    """
    likelihood.evaluate(optimum.coefficients)
    factor = likelihood.information.inverse_factor
    may_have_other_minima = likelihood.may_have_other_minima(optimum.coefficients)
    results = np.full((len(combinations), 3), np.nan)
    has_lower_point = False
    for result, combination in zip(results, combinations, strict=True):
        profile = ProfileLikelihood(likelihood, optimum, combination, may_have_other_minima)
        with contextlib.suppress(_ProfileError):
            result[0] = profile.compute_signed_root(0.0)
        std_err = np.linalg.norm(combination @ factor)
        for index, sign in ((1, -1), (2, 1)):
            with contextlib.suppress(_ProfileError):
                result[index] = profile.find_confidence_limit(quantile, sign * std_err)
        has_lower_point |= profile.has_lower_point
    return results, has_lower_point


class ProfileLikelihood:
    """The profile ``P(b)``: the minimum of the penalised loss with one coefficient fixed at b.

    The likelihood ratio statistic of b is ``2 (P(b) - P(estimate))``. Its signed root is
    asymptotically standard normal. The profile is continued from the estimate. Under separation or
    high leverage that may follow a local minimum, so each result is then checked by restarts.

    Parameters
    ----------
    optimum : Point
        The unconstrained minimum.
    combination : ndarray of shape (flattened contrast,)
        The coefficient is ``combination @ contrasts``.
    """

    def __init__(
        self,
        likelihood: FirthLikelihood,
        optimum: Point,
        combination: np.ndarray,
        may_have_other_minima: bool,
    ) -> None:
        self.likelihood = likelihood
        self.optimum = optimum
        self.combination = combination
        self.may_have_other_minima = may_have_other_minima
        self.estimate = self._get_coefficient(optimum.coefficients)
        self.has_lower_point = False
        self._min_gap = _MIN_RELATIVE_GAP * optimum.value[0]
        self._max_gap = _MAX_GAP + self._min_gap

    def compute_signed_root(self, value: float) -> float:
        """Return the root of the likelihood ratio statistic, signed like ``estimate - value``."""
        point = self._continue_to(value, self.optimum)
        point = self._find_lower_minimum(point) or point
        return np.copysign(self._compute_root(point), self.estimate - value)

    def find_confidence_limit(self, quantile: float, signed_std_err: float) -> float:
        """Return the ``estimate + distance * signed_std_err`` whose root statistic is `quantile`.

        If a restart finds a lower minimum at that limit, the search goes on from there.
        """
        point = self.optimum
        for _ in range(_MAX_ITERATIONS):
            limit, point = self._find_crossing(quantile, signed_std_err, point)
            if (lower_point := self._find_lower_minimum(point)) is None:
                return limit
            point = lower_point
        raise _ProfileError

    def _find_crossing(
        self, quantile: float, signed_std_err: float, point: Point
    ) -> tuple[float, Point]:
        """Continue outwards from `point` to the root `quantile`, by safeguarded Newton steps."""
        inner = point
        lower = (self._get_coefficient(point.coefficients) - self.estimate) / signed_std_err
        upper = np.inf
        distance = max(lower, quantile) if point is self.optimum else lower
        for _ in range(_MAX_ITERATIONS):
            point = self._continue_to(self.estimate + signed_std_err * distance, inner)
            root = self._compute_root(point)
            slope = signed_std_err * (point.gradient.ravel() @ self._compute_tangent(point))
            step = (quantile - root) * root / slope if slope * root > 0 else np.inf
            if max(abs(root - quantile), abs(step) / max(distance, 1)) < _LIMIT_TOLERANCE:
                return self.estimate + signed_std_err * (distance + step), point
            if root < quantile:
                lower = distance
                inner = point
            else:
                upper = distance
            if upper - lower < _LIMIT_TOLERANCE**2:
                return self.estimate + signed_std_err * distance, point
            distance = min(distance + step, 3 * distance)
            if not lower < distance < upper:
                distance = (lower + upper) / 2
        raise _ProfileError

    def _get_coefficient(self, contrasts: np.ndarray) -> float:
        return float(self.combination @ contrasts.ravel())

    def _compute_root(self, point: Point) -> float:
        return np.sqrt(2 * max(point.value[0] - self.optimum.value[0], 0.0))

    def _compute_tangent(self, point: Point) -> np.ndarray:
        """Return ``H^-1 a / (a @ H^-1 @ a)`` for the combination a: d(contrasts) / db."""
        self.likelihood.evaluate(point.coefficients)
        normal = self.combination @ self.likelihood.information.inverse_factor
        return self.likelihood.information.inverse_factor @ normal / (normal @ normal)

    def _continue_to(self, value: float, point: Point) -> Point:
        """Continue the profile from `point` to `value`, by predictor and corrector steps.

        A predictor step along the tangent is halved until the corrector converges from its end.
        """
        fraction = 1.0
        for _ in range(_MAX_ITERATIONS):
            change = fraction * (value - self._get_coefficient(point.coefficients))
            corrected = self._minimise(point.coefficients + change * self._compute_tangent(point))
            if corrected is None:
                fraction /= 2
            elif fraction == 1:
                return corrected
            else:
                point = corrected
                fraction = min(2 * fraction, 1.0)
        raise _ProfileError

    def _minimise(self, start: np.ndarray, gap: float = _TARGET_GAP) -> Point | None:
        """Return the constrained minimum from `start`, or None if the fit does not converge."""
        if not np.isfinite(self.likelihood.evaluate(start).value[0]):  # the information underflows
            return None
        tol = max(gap, self._min_gap) / self.optimum.value[0]
        solution = self.likelihood.minimise(
            start[0], replace(FULL_PRECISION, tol=tol), self.combination
        )
        if not solution.gaps[0] * solution.values[0] <= gap + self._max_gap:
            return None
        self.has_lower_point |= solution.values[0] < self.optimum.value[0] - self._max_gap
        return self.likelihood.evaluate(solution.coefficients)

    def _find_lower_minimum(self, point: Point) -> Point | None:
        """Return the lowest minimum of the restarts, if it is below `point` at the same b."""
        if not self.may_have_other_minima:
            return None
        minima = (self._minimise(start, _RESTART_GAP) for start in self._iter_restarts(point))
        lowest = min(filter(None, minima), key=lambda each: each.value[0], default=point)
        if lowest.value[0] >= point.value[0] - self._max_gap:
            return None
        if (refined := self._minimise(lowest.coefficients)) is None:
            raise _ProfileError
        return refined

    def _iter_restarts(self, point: Point) -> Iterator[np.ndarray]:
        """Yield multiples of the estimates, moved along their tangent to the b of `point`."""
        value = self._get_coefficient(point.coefficients)
        tangent = self._compute_tangent(self.optimum)
        for start in self.likelihood.list_restarts(self.optimum.coefficients):
            start += (value - self._get_coefficient(start)) * tangent
            if self.likelihood.is_useful_restart(start, point.value[0]):
                yield start
