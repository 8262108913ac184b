"""Approximate steps under L1 or bounds: the minimum of the quadratic model with those added.

The model and the refresh policy are the smooth method's (Lee, Sun and Saunders, 2014).
"""

import numpy as np

from fastlr.kernels import columnwise, proximal
from fastlr.objective import Point
from fastlr.solvers.hessian import compute_column_means
from fastlr.solvers.hessian_structures import ColumnwiseHessian, DiagonalHessian
from fastlr.solvers.identifiability import shift_to_minimum_penalty
from fastlr.solvers.refresh import RefreshPolicy

# The fraction of the model's decrease that a step may leave.
_COARSE_ACCURACY = 1e-3  # if M lacks the Hessian's full structure
FINE_ACCURACY = 1e-7
_CERTIFICATE_ACCURACY = 1e-13
_RETRY_TARGET_FRACTION = 0.3
MIN_DECREASE = 1e-22  # of F


def compute_proximal_step(policy: RefreshPolicy, point: Point, targets: np.ndarray) -> np.ndarray:
    """Return a step that ends on exact zeros and inside the bounds."""
    hessian = policy.hessian
    if isinstance(hessian, ColumnwiseHessian):
        return _minimise_columnwise(policy, hessian, point, targets)
    pairs = policy.history.copy_pairs(point.gradient.shape)
    accuracy = FINE_ACCURACY if hessian.has_full_structure else _COARSE_ACCURACY
    step = _minimise_blocks(policy, point, pairs, accuracy)
    if hessian.loss.is_shift_invariant and not hessian.has_full_structure:
        # M overestimates the curvature along a shift of all classes, which is zero.
        step = (
            shift_to_minimum_penalty(policy.objective, point.coefficients + step)
            - point.coefficients
        )
    return step


def compute_certificate_step(
    policy: RefreshPolicy, point: Point, step: np.ndarray
) -> np.ndarray | None:
    """Return an accurate minimiser of the model of a current M, without the L-BFGS history.

    The certificate of a smooth objective needs no step.
    """
    if policy.objective.is_smooth:
        return None
    if isinstance(policy.hessian, ColumnwiseHessian):  # a final `step` is accurate enough
        return step
    return _minimise_blocks(
        policy, point, list(np.empty((2, 0, *step.shape))), _CERTIFICATE_ACCURACY
    )


def _minimise_columnwise(
    policy: RefreshPolicy, hessian: ColumnwiseHessian, point: Point, targets: np.ndarray
) -> np.ndarray:
    """Return a step that, once its decrement is below `targets`, also serves the certificate."""
    # If the previous step was as short and did not end the fit, this one must be more accurate.
    targets = np.clip(policy.decrements[0], _RETRY_TARGET_FRACTION * targets, targets)
    means = hessian.matrices.means
    gradient = point.gradient[:, 0]
    models = columnwise.ColumnwiseModels(
        policy.objective.backend.by_column,
        hessian.order,
        hessian.matrices,
        gradient - gradient[:, :1] * means,
        point.value,
        targets,
        hessian.radius,
    )
    step = point.coefficients.copy()
    columnwise.solve_columnwise_subproblems(
        models, policy.objective.nonsmooth_terms, step[:, 0], hessian.n_jobs
    )
    step -= point.coefficients
    step[:, 0, 0] -= np.vecdot(step[:, 0], means)
    return step


def _minimise_blocks(
    policy: RefreshPolicy, point: Point, pairs: list[np.ndarray], accuracy: float
) -> np.ndarray:
    """Return the step to the minimum of the model, with M corrected by the L-BFGS `pairs`."""
    steps, changes = pairs
    gradient = point.gradient
    blocks = policy.hessian.get_matrices()
    means = None
    if isinstance(policy.hessian, DiagonalHessian):  # M is for centred columns
        means = compute_column_means(policy.hessian.intercept_columns).reshape(gradient.shape)
        gradient = gradient - gradient[..., :1] * means
        steps[..., 0] += np.vecdot(steps, means)
        changes -= changes[..., :1] * means
    gradient = gradient.reshape(len(gradient), -1)
    steps, changes = (part.reshape(len(part), *gradient.shape) for part in (steps, changes))
    scales = np.ones(len(gradient))
    if means is not None and len(steps):
        scales = _estimate_scales(blocks[..., 0], steps[-1], changes[-1])
    step = point.coefficients.copy()
    arguments = proximal.list_subproblem_arguments(
        proximal.QuadraticModels(
            blocks, scales, steps, changes, gradient, MIN_DECREASE * point.value, accuracy
        ),
        policy.objective.nonsmooth_terms,
        step.reshape(gradient.shape),
        policy.hessian.n_jobs,
    )
    proximal.minimise_models(*arguments)
    step -= point.coefficients
    if means is not None:
        step[..., 0] -= np.vecdot(step, means)
    return step


def _estimate_scales(diagonal: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Return ``y.inverse(M).y / y.s`` over the coefficients that moved: L-BFGS's usual scale."""
    observed = np.vecdot(change, step)
    implied = np.vecdot(change * (step != 0), change / diagonal)
    return np.divide(implied, observed, out=np.ones(len(observed)), where=observed > 0)
