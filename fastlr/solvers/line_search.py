"""The line search: Armijo's condition for the full step, else a bracket for Wolfe's conditions.

For each problem, let ``f(t) = F(start + t * step)``. The first trial is t = 1, or less if that
predicts several times the largest plausible decrease. It is accepted if it satisfies the Armijo
(sufficient decrease) condition

    f(t) < f(0) + ARMIJO_FRACTION * t * f'(0).

Otherwise the search shrinks a bracket around the minimiser by interpolation, until t also satisfies
the curvature condition ``f'(t) > _WOLFE_FRACTION * f'(0)`` (Nocedal and Wright, 2006, section 3.5).
Where the change in f is within its rounding error, ``f'(t) < -_OVERSHOOT_FRACTION * f'(0)``
replaces the Armijo condition: the approximate Wolfe conditions (Hager and Zhang, 2005).

After `_MAX_TRIALS` trials, or over `_MAX_NOISY_TRIALS` that contradict convexity, the search ends
at the bracket's lower end, which may violate the curvature condition.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from fastlr.kernels.iteration import ARMIJO_FRACTION, compute_initial_trial, satisfies_armijo
from fastlr.objective import Objective, Point, dot

VALUE_NOISE = 1e-14
"""Relative changes in the objective below this are rounding errors."""

_WOLFE_FRACTION = 0.7  # a shortened step that retains this fraction of the slope is too short
_OVERSHOOT_FRACTION = 0.9  # the largest final slope, as a fraction of the initial one's magnitude
_EXPANSION_FRACTION = 0.25  # a full step that retains this fraction of the slope is doubled
_MIN_PLAUSIBLE_DECREASE = 0.003  # of the last slope, so that a blocked step limits few others
_CACHED_TRIAL = 2  # from 0; caching takes a read of X, and the trial before usually succeeds
_MAX_TRIALS = 40
_MAX_NOISY_TRIALS = 3
_MAX_DOUBLINGS = 9


class Function(Protocol):
    """What the line search needs of an objective."""

    def evaluate(self, coefficients: np.ndarray) -> Point: ...

    def take(self, indices: np.ndarray) -> Function: ...


def _evaluate_trial(
    function: Function, start: Point, step: np.ndarray, lengths: np.ndarray, mask: np.ndarray
) -> Point:
    """Evaluate the problems in `mask` at ``start + lengths * step``."""
    trial = start.coefficients[mask] + lengths[mask, None, None] * step[mask]
    return (function if mask.all() else function.take(mask)).evaluate(trial)


def search_line(
    function: Function,
    start: Point,
    step: np.ndarray,
    slopes: np.ndarray,
    noise: np.ndarray | None = None,
    decreases: np.ndarray | None = None,
    search_cached: Callable[..., np.ndarray] | None = None,
) -> tuple[Point, np.ndarray]:
    """Run the line search on each problem. Each trial takes one pass.

    Parameters
    ----------
    step : ndarray of shape (problem, output, column)
        The search direction.
    slopes : ndarray of shape (problem,)
        ``f'(0)``, which is negative.
    noise : ndarray of shape (problem,), optional
        The rounding error of F. By default it is ``VALUE_NOISE * F``, and the search ends once the
        bracket is too narrow for a measurable decrease. If it is given, the search continues by
        the sign of f', which finds the minimiser where an extreme value of X makes f nearly kinked.
    decreases : ndarray of shape (problem,), optional
        The largest plausible decreases of F, which limit the first trial. The default is F.
    search_cached : callable, optional
        Like `cached_line.search_cached_lines`. It chooses the third trial.

    Returns
    -------
    end : Point
        Its values never exceed those of `start`.
    lengths : ndarray of shape (problem,)
        The step lengths t. A problem without descent stays at `start`, with length 0.
    """
    lengths = np.empty(len(step))
    trial_point = np.empty(step.shape)
    decreases = start.value if decreases is None else decreases
    compute_initial_trial(start.coefficients, step, decreases, slopes, lengths, trial_point)
    end = function.evaluate(trial_point)
    if satisfies_armijo(start.value, end.value, lengths, slopes):
        return end, lengths
    tolerance = VALUE_NOISE * start.value if noise is None else noise
    is_pending = np.ones(len(lengths), bool)
    noisy_counts = np.zeros(len(lengths))
    low = np.array([0 * lengths, 0 * lengths, slopes])  # t, f(t) - f(0) and f'(t)
    high = np.full_like(low, np.inf)
    for trial in range(_MAX_TRIALS + 1):
        change = end.value - start.value
        end_slopes = slopes + dot(end.gradient - start.gradient, step)
        is_descent = change < np.minimum(ARMIJO_FRACTION * lengths * slopes, -tolerance)
        is_descent |= (change <= tolerance) & (end_slopes < -_OVERSHOOT_FRACTION * slopes)
        is_accepted = is_descent & ((end_slopes > _WOLFE_FRACTION * slopes) | (trial == 0))
        is_pending &= ~is_accepted & (lengths > 0)
        if not is_pending.any():
            break
        noisy_counts += ~is_descent & (end_slopes < 0)  # convexity rules this out
        latest = np.array([lengths, change, end_slopes])
        low = np.where(is_descent, latest, low)
        high = np.where(is_descent, high, latest)
        resolution = tolerance / -slopes if noise is None else 1e-15 * high[0]
        is_exhausted = ~(high[0] - low[0] > resolution) | (noisy_counts > _MAX_NOISY_TRIALS)
        is_exhausted |= trial == _MAX_TRIALS
        candidates = _interpolate_length(low, high)
        if search_cached and trial == _CACHED_TRIAL - 1:
            limits = np.where(is_pending & ~is_exhausted, high[0], 0.0)
            cached = search_cached(function, start, step, slopes, limits)
            candidates = np.where((low[0] < cached) & (cached < high[0]), cached, candidates)
        candidates = np.where(is_exhausted, low[0], candidates)
        lengths = np.where(is_pending, candidates, lengths)
        if (is_moving := is_pending & (lengths > 0)).any():
            end.put(is_moving, _evaluate_trial(function, start, step, lengths, is_moving))
        is_pending &= ~is_exhausted
    if (has_failed := ~(lengths > 0)).any():  # `start` may lack the Gram matrices that `end` has
        end.put(has_failed, function.take(has_failed).evaluate(start.coefficients[has_failed]))
    np.minimum(end.value, start.value, out=end.value)  # a rise here is a rounding error
    return end, np.where(has_failed, 0.0, lengths)


def predict_decreases(
    start: Point, end: Point, slopes: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Return the `decreases` for the line search that follows the one from `start` to `end`.

    A step that outliers have shortened is usually followed by another with a similar decrease
    (Nocedal and Wright, 2006, equation 3.60).
    """
    decreases = np.maximum(start.value - end.value, -_MIN_PLAUSIBLE_DECREASE * slopes)
    return np.where((lengths > 0) & (lengths < 1), np.minimum(decreases, end.value), end.value)


def _interpolate_length(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Estimate the minimiser between a length that is too short and one that is too long.

    `low` and `high` hold t, ``f(t) - f(0)`` and f'(t), with shape (3, problem). Usually one row's
    loss limits the step, by rising exponentially and then linearly. So fit an exponential; if that
    fails, take the intersection of the tangents.
    """
    width, value_change, slope_change = high - low
    to_kink = (value_change - width * low[2]) / slope_change / width
    exponential = 1 - to_kink * np.log(slope_change / -low[2])
    fraction = np.where((exponential > 0.1) & (to_kink < 0.9), exponential, 1 - to_kink)
    return low[0] + width * np.fmin(np.fmax(fraction, np.where(low[0] > 0, 0.2, 1e-3)), 0.8)


def expand_steps(
    objective: Objective,
    start: Point,
    step: np.ndarray,
    slopes: np.ndarray,
    end: Point,
    lengths: np.ndarray,
) -> None:
    """Double full steps while the objective keeps falling, updating `end` and `lengths`.

    On the exponential tail of the loss, a Newton step changes a margin by only 1.
    """
    is_pending = lengths == 1
    is_pending &= slopes + dot(end.gradient - start.gradient, step) < _EXPANSION_FRACTION * slopes
    breakpoints = objective.find_breakpoints(start.coefficients, step)
    max_lengths = np.fmin.reduce(np.abs((breakpoints - start.coefficients) / step), axis=(1, 2))
    for _ in range(_MAX_DOUBLINGS):
        is_pending &= 2 * lengths <= max_lengths
        if not is_pending.any():
            return
        trial = _evaluate_trial(objective, start, step, 2 * lengths, is_pending)
        slope_changes = dot(trial.gradient - start.gradient[is_pending], step[is_pending])
        is_better = slopes[is_pending] + slope_changes <= 0
        is_better &= trial.value <= end.value[is_pending] * (1 + VALUE_NOISE / _MAX_DOUBLINGS)
        np.minimum(trial.value, end.value[is_pending], out=trial.value)  # a rise is rounding error
        is_pending[np.flatnonzero(is_pending)] = is_better
        end.put(is_pending, trial.take(is_better))
        lengths[is_pending] *= 2
