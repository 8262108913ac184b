"""Choosing the values of C for a path from the data."""

from dataclasses import replace

import numpy as np

from fastlr.backends import count_weighted_rows
from fastlr.objective import Objective, Point
from fastlr.penalty import Penalty
from fastlr.solvers.endpoints import evaluate_start
from fastlr.solvers.exact import solve
from fastlr.solvers.hessian_structures import DiagonalHessian
from fastlr.solvers.state import SolverOptions

_FALLBACK_C_RANGE = 1e-4, 1e4  # where C changes nothing


def choose_Cs(
    objective: Objective, l1_ratios: np.ndarray, count: int, options: SolverOptions
) -> np.ndarray:
    """Space `count` values evenly in log C, over the range in which C matters.

    With curvature h_j at the model without penalised columns, L2 outweighs the data below
    ``1 / sum(h)``, and lets margins reach a variance of 1,000 at the upper end. L1 starts where the
    first coefficient enters, and ends where its threshold is a twentieth of the noise in a
    gradient, ``sqrt(h_j)``.
    """
    if not objective.shape[0]:  # one class has all the weight
        return np.geomspace(*_FALLBACK_C_RANGE, count)
    ridge, lasso = (
        objective.with_penalty(objective.penalty._replace(C=1.0, l1_ratio=r)) for r in (0, 1)
    )
    point = _fit_unpenalised_terms(objective, options)
    diagonal = DiagonalHessian(ridge)
    diagonal.refresh(replace(ridge, ridge=0 * ridge.ridge), point)
    curvatures = np.mean(1 / diagonal.inverses, axis=(0, 1))
    mask = (ridge.ridge > 0) & (curvatures > 1e-100)
    if not mask.any():  # C changes nothing
        return np.geomspace(*_FALLBACK_C_RANGE, count)
    observation_count = _count_observations(objective)
    ratios = curvatures[mask] / ridge.ridge[mask]
    # A few columns in huge units must not end the grid before the other coefficients have grown.
    typical_ratio = min(np.exp(np.log(ratios).mean()), np.quantile(ratios, 0.1, method="lower"))
    l2_range = 1 / ratios.sum(), 250 * observation_count / (len(ratios) * typical_ratio)
    noise = (
        np.sqrt(curvatures[mask] * objective.sum_weights().mean() / observation_count)
        / lasso.lasso[mask]
    )
    max_gradient = max(
        (lasso.compute_max_abs_gradients(point.gradient)[mask] / lasso.lasso[mask]).max(),
        1e-3 * noise.max(),
    )
    l1_range = (
        (1 - 1e-6) / max_gradient,
        20 / min(np.quantile(noise, 0.1, method="lower"), max_gradient),
    )
    low = min(ratio * l1_range[0] if ratio else l2_range[0] for ratio in l1_ratios)
    high = max(max(ratio * l1_range[1], (1 - ratio) * l2_range[1]) for ratio in l1_ratios)
    return np.geomspace(low, max(high, 20 * low), count)


def _count_observations(objective: Objective) -> float:
    """Count a problem's rows. Weights are frequencies, unless they average less than 1."""
    count = max(objective.backend.total_weight, count_weighted_rows(objective.backend))
    return count * objective.row_count / objective.backend.n_rows


def _fit_unpenalised_terms(objective: Objective, options: SolverOptions) -> Point:
    """Return the limit for small C: only the intercept and unpenalised columns are fitted."""
    bounds = objective.penalty.bounds
    is_unpenalised = objective.penalty._replace(C=1.0).find_unpenalised_columns(
        objective.shape[2] - 1
    )
    if bounds is None:
        bounds = np.array([[-np.inf], [np.inf]])
    constrained = objective.with_penalty(
        Penalty(np.inf, bounds=np.where(is_unpenalised, bounds, np.clip(0, *bounds)))
    )
    start = objective.fit_null_model()
    if is_unpenalised.any() or objective.bounds is not None or objective.backend.has_offset:
        start = solve(constrained, start, replace(options, tol=1e-13, report=None)).coefficients
    return evaluate_start(constrained, start)
