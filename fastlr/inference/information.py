"""The Fisher information H, which is the Hessian of the log loss, and a factor of its inverse.

The parameters are contrasts of shape (class - 1, column): each later class's coefficients minus the
first's, in internal units. Two classes have one row of them, which is the usual model.
"""

import math
from typing import NamedTuple

import numpy as np

from fastlr.backends import Selection, multiply_directions
from fastlr.errors import InputError, Parameter
from fastlr.interfaces import GramKind, GramRequest, Reduction
from fastlr.kernels.cholesky import assemble_softmax_hessians
from fastlr.objective import Objective
from fastlr.solvers.submatrix import factor_with_pivoting

_MAX_COEFFICIENTS = 5000  # H then takes 200 MB, and some seconds to invert
_MIN_PIVOT = 1e-13  # below this fraction of its diagonal entry, a pivot is rounding error
_MIN_ACCURATE_PIVOT = 1e-6  # a smaller pivot has lost too many digits to the rounding of H


class Information(NamedTuple):
    """The loss and its derivatives at one point.

    Attributes
    ----------
    gradient : ndarray of shape (class - 1, column)
    is_independent : ndarray of bool, of shape (class - 1, column)
        A maximal set of free contrasts on which H is nonsingular. `rank` is their number, and
        `log_determinant` is ``log(det(H))`` on them.
    inverse_factor : ndarray of shape (flattened contrast, rank)
        R, such that ``R @ R.T`` is the inverse of H on that set.
    null_basis : ndarray of shape (flattened contrast, nullity)
        The directions in which no probability changes.
    column_norms : ndarray of shape (flattened contrast,)
        ``sqrt(diag(H))``, or 0 for a constant column.
    is_ill_conditioned : bool
        Whether some independent columns are nearly collinear.
    """

    loss: float
    gradient: np.ndarray
    is_independent: np.ndarray
    rank: int
    log_determinant: float
    inverse_factor: np.ndarray
    null_basis: np.ndarray
    column_norms: np.ndarray
    is_ill_conditioned: bool


def require_max_size(
    operation: str | Parameter, coefficient_count: int, max_count: int = _MAX_COEFFICIENTS
) -> None:
    """Raise if there are too many coefficients for an `operation` that factors the dense H."""
    if coefficient_count > max_count:
        raise InputError(
            t"{operation} is limited to {max_count:,} coefficients, and this model has "
            t"{coefficient_count:,}. Drop columns, or merge rare levels."
        )


def select_contrasts(objective: Objective, contrasts: np.ndarray) -> Selection:
    """Return the coefficients that have these `contrasts`, with the contrasts' entries selected."""
    coefficients = objective.loss.from_contrasts(contrasts)
    indices = np.arange(coefficients.size - contrasts.size, coefficients.size)
    return Selection(objective.loss, objective.problems, coefficients, indices)


def compute_information(
    objective: Objective, contrasts: np.ndarray, is_free: np.ndarray
) -> Information:
    """Sum H, scale it to a unit diagonal, and factor it by Cholesky's method with pivoting.

    `is_free` marks the parameters, and is broadcast to the shape of `contrasts`.
    """
    loss, gradient, hessian = _sum_derivatives(objective, contrasts)
    norms = _compute_column_norms(hessian, contrasts.shape[1])
    indices = np.flatnonzero(is_free & (norms.reshape(contrasts.shape) > 0))
    hessian = hessian[np.ix_(indices, indices)]
    hessian /= norms[indices]
    hessian /= norms[indices, None]
    factor, null_basis, order, pivots = factor_with_pivoting(hessian, _MIN_ACCURATE_PIVOT)
    accurate_count = len(pivots)
    basis = np.zeros((contrasts.size, len(indices)))
    basis[indices] = np.hstack([factor, null_basis]) / norms[indices, None]
    factor, null_basis = map(np.ascontiguousarray, np.hsplit(basis, [accurate_count]))
    if null_basis.size:  # a second pass recovers the small pivots, by multiplying before squaring
        _, gram = multiply_directions(
            objective.backend, select_contrasts(objective, contrasts), null_basis
        )
        gram_factor, gram_null, gram_order, gram_pivots = factor_with_pivoting(gram, _MIN_PIVOT)
        factor = np.hstack([factor, null_basis @ gram_factor])
        null_basis = null_basis @ gram_null
        order[accurate_count:] = order[accurate_count:][gram_order]
        pivots = np.append(pivots, gram_pivots)
    is_independent = np.zeros(contrasts.size, bool)
    is_independent[indices[order[: len(pivots)]]] = True
    return Information(
        loss=loss,
        gradient=gradient,
        is_independent=is_independent.reshape(contrasts.shape),
        rank=len(pivots),
        log_determinant=2 * np.log(pivots).sum() + 2 * np.log(norms[is_independent]).sum(),
        inverse_factor=factor,
        null_basis=null_basis,
        column_norms=norms,
        is_ill_conditioned=len(pivots) > accurate_count,
    )


def _sum_derivatives(
    objective: Objective, contrasts: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the loss, its gradient and the lower triangle of H in the contrasts, from one pass."""
    losses, gradients, grams, _ = objective.reduce(
        Reduction.GRADIENT,
        objective.loss.from_contrasts(contrasts)[None],
        GramRequest(
            objective.loss.gram_kind, np.zeros((1, math.comb(objective.loss.class_count, 2))), 1.0
        ),
    )
    if not np.isfinite(gradients).all():
        objective.backend.raise_non_finite_error()
    hessians = grams[0]
    if objective.loss.gram_kind == GramKind.PER_PAIR:
        hessians = np.zeros((1, gradients.size, gradients.size))
        assemble_softmax_hessians(hessians, grams, np.empty(objective.shape))
    span = slice(-contrasts.size, None)
    return losses[0], gradients[0, -len(contrasts) :], hessians[0, span, span]


def _compute_column_norms(hessian: np.ndarray, column_count: int) -> np.ndarray:
    """Return ``sqrt(diag(H))``, or 0 for a column that is collinear with the intercept."""
    norms = np.sqrt(hessian.diagonal())
    indices = np.arange(len(hessian))
    intercepts = indices - indices % column_count
    is_parallel = abs(hessian[indices, intercepts]) > (1 - _MIN_PIVOT) * norms * norms[intercepts]
    return np.where(is_parallel & (indices > intercepts), 0.0, norms)
