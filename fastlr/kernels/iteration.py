"""The arithmetic between the passes of an iteration, for each problem of a batch.

On small data, a NumPy call for each of these operations would take longer than the pass. Steps
and coefficients have shape (problem, output, column); all other arrays have shape (problem,).
F is the objective value.
"""

import numpy as np

from fastlr.kernels.runtime import jit_kernel, jit_scalar

ARMIJO_FRACTION = 1e-4
"""The fraction of the predicted decrease that a step must achieve."""

_MAX_PREDICTED_DECREASE = 4  # as a multiple of the largest plausible decrease
_EXTRAPOLATION_SLOPE = 1.5


@jit_kernel
def scale_descent_steps(
    steps: np.ndarray,
    gradients: np.ndarray,
    values: np.ndarray,
    max_scale: float,
    decrements: np.ndarray,
    slopes: np.ndarray,
) -> None:
    """Turn ``inverse(M) @ gradient`` into a descent step, and set its decrement and slope.

    The squared Newton decrement is ``gradient @ inverse(M) @ gradient``. The step is multiplied by
    ``-min(1 + _EXTRAPOLATION_SLOPE * decrement / F, max_scale)``.
    """
    for problem in range(len(values)):
        decrement = 0.0
        for output in range(steps.shape[1]):
            for column in range(steps.shape[2]):
                decrement += steps[problem, output, column] * gradients[problem, output, column]
        decrements[problem] = decrement = abs(decrement)
        scale = 1 + _EXTRAPOLATION_SLOPE * decrement / values[problem]
        scale = scale if scale < max_scale else max_scale
        slopes[problem] = -scale * decrement
        for output in range(steps.shape[1]):
            for column in range(steps.shape[2]):
                steps[problem, output, column] *= -scale


@jit_kernel
def compute_slopes(
    starts: np.ndarray,
    gradients: np.ndarray,
    steps: np.ndarray,
    lasso: np.ndarray,
    slopes: np.ndarray,
) -> None:
    """Set ``slopes = gradient @ step + lasso @ (|start + step| - |start|)``."""
    for problem in range(len(slopes)):
        slope = 0.0
        for output in range(steps.shape[1]):
            for column in range(steps.shape[2]):
                index = problem, output, column
                slope += _compute_slope(
                    starts[index], gradients[index], steps[index], lasso[column]
                )
        slopes[problem] = slope


@jit_scalar
def _compute_slope(start: float, gradient: float, step: float, lasso: float) -> float:
    """Avoid ``|start + step| - |start|``, which would lose the digits of a small step."""
    sign = -1.0 if start < 0 else 1.0
    return gradient * step + lasso * max(sign * step, -sign * step - 2 * sign * start)


@jit_kernel
def compute_initial_trial(
    starts: np.ndarray,
    steps: np.ndarray,
    decreases: np.ndarray,
    slopes: np.ndarray,
    lengths: np.ndarray,
    trials: np.ndarray,
) -> None:
    """Set the initial step `lengths` of a line search, and ``trials = starts + length * steps``."""
    for problem in range(len(lengths)):
        limit = _MAX_PREDICTED_DECREASE * decreases[problem]
        lengths[problem] = length = limit / -slopes[problem] if -slopes[problem] > limit else 1.0
        for output in range(steps.shape[1]):
            for column in range(steps.shape[2]):
                index = problem, output, column
                trials[index] = starts[index] + length * steps[index]


@jit_kernel
def satisfies_armijo(
    before: np.ndarray, after: np.ndarray, lengths: np.ndarray, slopes: np.ndarray
) -> bool:
    """Return whether every problem satisfies the Armijo (sufficient decrease) condition."""
    is_satisfied = True
    for problem in range(len(before)):
        threshold = before[problem] + ARMIJO_FRACTION * lengths[problem] * slopes[problem]
        is_satisfied &= after[problem] < threshold
    return is_satisfied


@jit_kernel
def count_stalled_steps(
    before: np.ndarray,
    after: np.ndarray,
    noise: float,
    weights: np.ndarray,
    stall_counts: np.ndarray,
) -> float:
    """Add `weights` to the `stall_counts` of stalled problems, and reset the other counts.

    A problem has stalled if F decreased by at most ``noise * F``. Returns the largest count.
    """
    largest = 0.0
    for problem in range(len(before)):
        is_stalled = after[problem] >= before[problem] * (1 - noise)
        stall_counts[problem] = stall_counts[problem] + weights[problem] if is_stalled else 0.0
        largest = max(largest, stall_counts[problem])
    return largest


@jit_kernel
def mark_finishing_problems(
    values: np.ndarray,
    decrements: np.ndarray,
    stall_counts: np.ndarray,
    tolerance: float,
    stall_limits: tuple[int, int],
    is_polished: np.ndarray,
    is_final: np.ndarray,
) -> bool:
    """Set which problems may stop (`is_polished`) and which must (`is_final`); return if any.

    A problem may stop once ``decrement <= tolerance * F``, or its stall count reaches
    ``stall_limits[0]``. It must stop at ``stall_limits[1]``, or if `is_final` is already true.
    """
    has_any = False
    for problem in range(len(values)):
        exceeds_tolerance = decrements[problem] > tolerance * values[problem]
        is_polished[problem] = not exceeds_tolerance or stall_counts[problem] >= stall_limits[0]
        is_final[problem] |= stall_counts[problem] >= stall_limits[1]
        has_any |= is_polished[problem] or is_final[problem]
    return has_any
