"""The optimality certificate: a duality gap, which is an upper bound on F - F*.

F is the objective and F* its minimum.
Row i has weight s_i, targets y_i and predicted probabilities p_i. Column j has coefficients w_j
and a penalty R_j, with convex conjugate R_j*. Any class probabilities q are a dual point. With the
dual gradient ``v = X.T (s (q - y))``, weak duality gives

    F - F* <= sum_i s_i KL(q_i || p_i) + sum_j [R_j(w_j) + R_j*(-v_j) + v_j w_j].

The choice q = p gives an infinite bound, since v must vanish on the intercept and on other
unpenalised columns. So q is p after the linearised effect of a step d: then v is the loss's
gradient plus ``H d``, and KL is at most the chi-squared divergence ``d H d``. A step from a sample
corrects only the sampled rows, which multiplies their changes and the divergence by the inverse
sampling fraction. The gradient is always over all rows. Under L1, v is scaled into the domain of
the conjugate (`kernels.gap`). A v within `RoundingErrors.tolerances` of its stationary value counts
as equal to it. docs/mathematics.md has the derivation.

`certify_with_factor` and `certify_with_step` return this gap as `bounds`, of shape (problem,).
"""

from typing import NamedTuple

import numpy as np

from fastlr.interfaces import MAX_SHRINKAGE, Reduction
from fastlr.kernels import cholesky, gap
from fastlr.kernels.nonsmooth import TINY
from fastlr.objective import Objective, Point, RoundingErrors, dot
from fastlr.solvers.active_set import MAX_SIZE
from fastlr.solvers.conjugate_gradient import NewtonStep, NewtonSystem
from fastlr.solvers.hessian import MAX_VALUE_COUNT, HessianApproximation
from fastlr.solvers.preconditioner import Preconditioner, invert_ill_conditioned_blocks

_MAX_SHIFT_RANGE = 0.95 - MAX_SHRINKAGE  # keeps q positive after both corrections
_INTERCEPT_TOLERANCE = 1e-11  # of its curvature: the rounding error of a solved intercept gradient
_MIN_CURVATURE = 1e6 * TINY
_MAX_CLEANUP_PASSES = 100
_NO_TOLERANCES = np.empty((0, 0, 0))


class Correction(NamedTuple):
    """The change from p to q: its step d, ``H d``, and the divergence.

    The divergence is infinite if d lowers a probability by more than the fraction `MAX_SHRINKAGE`.
    """

    step: np.ndarray
    product: np.ndarray
    divergences: np.ndarray


def compute_relative_gaps(bounds: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the relative duality gaps ``bounds / (F - bounds)``, which bound (F - F*) / F*."""
    return np.divide(
        bounds, values - bounds, out=np.full(len(values), np.inf), where=bounds < values
    )


def estimate_penalty_gaps(
    objective: Objective, point: Point, intercept_columns: np.ndarray
) -> np.ndarray:
    """Predict the penalty's terms after an intercept shift, from approximate Hessian columns.

    This takes no pass, and is not a bound. For a smooth objective it omits unpenalised columns.
    """
    shifts = point.gradient[..., 0] / (-TINY - intercept_columns[..., 0])
    return _sum_penalty_gaps(objective, point, intercept_columns, shifts, _NO_TOLERANCES)


def certify_with_factor(
    sample: Objective, hessian: HessianApproximation, point: Point
) -> np.ndarray:
    """Return the duality gaps from the Newton step of a current, well-conditioned Cholesky factor.

    That step cancels the whole gradient, so the gap is at most the decrement divided by
    `hessian.bound_factor`. One pass over `sample` checks that q is a probability.
    """
    step = hessian.solve(point.gradient / -hessian.bound_factor)
    is_feasible = sample.multiply_hessian(point.coefficients, step)[2]
    bounds = np.where(is_feasible, np.abs(dot(point.gradient, step)), np.inf)
    diagonal = (hessian.inverses**-2 / hessian.pivot_ratios).reshape(step.shape)
    # A curvature near the factorisation's floor is overstated by it.
    bounds[((diagonal < _MIN_CURVATURE) & (point.gradient != 0)).any(axis=(1, 2))] = np.inf
    return _add_rounding_error(sample, point, bounds, point.coefficients, diagonal)


def certify_with_step(
    objective: Objective,
    sample: Objective,
    point: Point,
    hessian: HessianApproximation,
    is_current: bool,
    newton_step: NewtonStep | np.ndarray | None = None,
    rounding: RoundingErrors | None = None,
) -> tuple[np.ndarray, Correction]:
    """Return the duality gaps from any step, extended to cancel v on unpenalised coefficients.

    Parameters
    ----------
    objective, sample : Objective
        The problems on all rows, and on the rows whose probabilities are corrected.
    hessian : HessianApproximation
        A preconditioner. If it `is_current`, it was built on `sample` at `point`.
    newton_step : NewtonStep or ndarray of shape (problem, output, column), optional
        The default is no step, which suits a ridge.
    rounding : RoundingErrors, optional
        If given, ``point.gradient`` is the compensated one. Unpenalised columns require it.
    """
    if objective.has_unpenalised_columns and not isinstance(newton_step, NewtonStep):
        assert rounding is not None
        newton_step = _cancel_unpenalised(sample, point, hessian, newton_step, rounding)
    correction = None if newton_step is None else _apply_step(sample, point, newton_step)
    tolerances = _NO_TOLERANCES if rounding is None else rounding.tolerances
    slack = 0.0 if rounding is None else tolerances[..., 0]
    if objective.backend.intercept and not objective.has_unpenalised_columns:
        has_exact_columns = not hessian.is_factored and hessian.intercept_fraction == 1
        is_usable = is_current and (correction is None or has_exact_columns)
        correction, curvatures = _shift_intercepts(
            sample, point, correction, hessian if is_usable else None, slack
        )
        slack = slack + _INTERCEPT_TOLERANCE * curvatures
    if correction is None:
        correction = Correction(
            np.zeros(sample.shape), np.zeros(sample.shape), np.zeros(sample.shape[0])
        )
    step, product, divergences = correction
    bounds = _sum_penalty_gaps(objective, point, product, None, tolerances) + divergences
    bounds[~(np.abs(point.gradient[..., 0] + product[..., 0]) <= slack).all(axis=1)] = np.inf
    if rounding is None:
        return _add_rounding_error(objective, point, bounds, point.coefficients, None), correction
    # The step's margins are rounded too, which could hide a negative probability.
    magnitudes = np.abs(point.coefficients) + np.abs(step)
    bounds = _add_rounding_error(objective, point, bounds, magnitudes, rounding.curvature_scales)
    return bounds, correction


def _apply_step(
    sample: Objective, point: Point, newton_step: NewtonStep | np.ndarray
) -> Correction:
    """Take the pass that measures the divergence, and checks that q is a probability."""
    fraction = sample.backend.sample_fraction
    step = newton_step.step if isinstance(newton_step, NewtonStep) else newton_step
    product, divergences, is_feasible = sample.multiply_hessian(point.coefficients, step / fraction)
    # The product that conjugate gradients accumulated has no cancellation along weak directions.
    product = newton_step.product if isinstance(newton_step, NewtonStep) else fraction * product
    return Correction(step, product, np.where(is_feasible, fraction * divergences, np.inf))


def _cancel_unpenalised(
    sample: Objective,
    point: Point,
    hessian: HessianApproximation,
    start: np.ndarray | None,
    rounding: RoundingErrors,
) -> NewtonStep:
    """Extend `start` until v vanishes, to rounding, on unpenalised coefficients inside bounds."""
    step = np.zeros(sample.shape) if start is None else start
    product = step if start is None else sample.multiply_hessian(point.coefficients, start)[0]
    face = sample.find_face(point.coefficients + step) & sample.is_unpenalised
    blocks = (
        []
        if sample.is_smooth
        else invert_ill_conditioned_blocks(sample, point, face, rounding, MAX_SIZE)
    )
    preconditioner = Preconditioner(blocks, hessian.solve if sample.is_smooth else None)
    # A decrement above F cannot give a finite relative gap, so stop there.
    return NewtonSystem(sample, point, face, rounding.tolerances, preconditioner).solve(
        step, product, _MAX_CLEANUP_PASSES, lambda _, __, decrements: decrements > point.value
    )


def _shift_intercepts(
    sample: Objective,
    point: Point,
    correction: Correction | None,
    current_hessian: HessianApproximation | None,
    tolerances: np.ndarray | float,
) -> tuple[Correction, np.ndarray]:
    """Add the intercept step that cancels v there. Also return the intercepts' curvatures."""
    gradients = point.gradient[..., 0] + (0.0 if correction is None else correction.product[..., 0])
    gradients *= (np.abs(gradients) > tolerances).any(axis=1, keepdims=True)
    step = np.zeros(sample.shape)
    fraction = sample.backend.sample_fraction
    if sample.loss.is_shift_invariant:
        is_small = sample.shape[1] ** 2 <= MAX_VALUE_COUNT
        solve = _solve_intercepts_directly if is_small else _solve_intercepts_iteratively
        shifts, curvatures = solve(sample, point, gradients)
        step[..., 0] = shifts
        product = sample.multiply_hessian(point.coefficients, step)[0]
    else:
        if current_hessian is not None and current_hessian.intercept_fraction:
            columns = current_hessian.intercept_columns
            fraction = current_hessian.intercept_fraction
        else:
            columns = sample.reduce(Reduction.INTERCEPT_COLUMN, point.coefficients).vectors
        curvatures = columns[..., 0]
        step[..., 0] = shifts = -gradients / (curvatures + TINY)
        product = shifts[..., None] * columns
    shift_ranges = np.ptp(shifts, 1) if sample.loss.is_shift_invariant else np.abs(shifts[:, 0])
    divergences = np.abs(np.vecdot(shifts, product[..., 0])) / fraction
    divergences[~(shift_ranges <= _MAX_SHIFT_RANGE * fraction)] = np.inf
    if correction is None:
        return Correction(step, product, divergences), curvatures
    # The root of the divergence is a norm, so the triangle inequality applies.
    divergences = (np.sqrt(divergences) + np.sqrt(correction.divergences)) ** 2
    return Correction(step + correction.step, product + correction.product, divergences), curvatures


def _solve_intercepts_directly(
    sample: Objective, point: Point, gradients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the softmax intercept shifts that cancel `gradients`, and the Hessian's diagonal.

    All three have shape (problem, output).
    """
    n_jobs = sample.backend.n_jobs
    matrices = sample.sum_intercept_hessian(point.coefficients)
    curvatures = matrices.diagonal(axis1=1, axis2=2).copy()
    cholesky.remove_shift_invariance(matrices, np.zeros(1), np.ones(1, bool))
    inverses, _ = cholesky.factor_in_place(matrices, np.zeros(matrices.shape[1]), n_jobs)
    shifts = -gradients
    cholesky.solve_in_place(matrices, inverses, shifts, n_jobs)
    return shifts, curvatures


def _solve_intercepts_iteratively(
    sample: Objective, point: Point, gradients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Like `_solve_intercepts_directly`, by conjugate gradients, without a (class, class) matrix.

    The caller verifies the residual, so an inaccurate result gives no bound, never a wrong one.
    """
    curvatures = sample.reduce(Reduction.INTERCEPT_COLUMN, point.coefficients).vectors[..., :1]
    face = np.broadcast_to(np.arange(sample.shape[2]) == 0, sample.shape)
    system = NewtonSystem(
        sample,
        point._replace(gradient=face * gradients[..., None]),
        face,
        face * (_INTERCEPT_TOLERANCE * curvatures),
        Preconditioner([], lambda vectors: vectors / (curvatures + TINY)),
    )
    zeros = np.zeros(sample.shape)
    result = system.solve(zeros, zeros, _MAX_CLEANUP_PASSES, lambda _, squares, __: squares == 0)
    return result.step[..., 0], curvatures[..., 0]


def _sum_penalty_gaps(
    objective: Objective,
    point: Point,
    product: np.ndarray,
    factors: np.ndarray | None,
    tolerances: np.ndarray,
) -> np.ndarray:
    """Return the penalty's terms at ``gradient + factor * product``, with a factor per output."""
    gaps = np.empty(len(point.value))
    factors = np.ones(product.shape[:2]) if factors is None else factors
    if objective.is_smooth and not tolerances.size:
        gap.sum_ridge_gaps(point.gradient, product, factors, objective.ridge, gaps)
    else:
        gap.sum_penalty_gaps(
            point.value,
            point.coefficients,
            point.gradient + factors[..., None] * product,
            tolerances,
            objective.ridge,
            objective.nonsmooth_terms,
            gaps,
        )
    return gaps


def _add_rounding_error(
    objective: Objective,
    point: Point,
    bounds: np.ndarray,
    coefficients: np.ndarray,
    diagonal: np.ndarray | None,
) -> np.ndarray:
    """Allow for the rounding errors of the margins, which add to q - p in the divergence's norm."""
    errors = objective.estimate_margin_errors(coefficients, point.value, diagonal)
    return (np.sqrt(bounds) + errors) ** 2
