"""Approximate leave-one-out losses at the solutions of a path, without refitting.

The exact formula takes two passes of ``rows * coefficients**2`` for each solution. With many rows
per coefficient, the leave-one-out loss exceeds the known training loss only slightly, so that
difference is estimated from one sample of the influential rows.
"""

import math
from dataclasses import replace

import numpy as np
import scipy.linalg

from fastlr.backends import (
    InfluenceRequest,
    InfluenceSample,
    LeaveOneOutStep,
    LeftOutRows,
    Selection,
    compute_left_out_rows,
    sample_by_influence,
    sum_hessian_submatrix,
)
from fastlr.objective import Objective
from fastlr.solvers.state import Solution

MAX_SAMPLING_ERROR = 1e-5
"""The largest standard error of a sampled estimate, relative to the loss."""

_MAX_CORRECTION_ERROR = 0.1  # the same, relative to the difference from the training loss
_ROW_VARIATION = 1.3  # the typical coefficient of variation of the sampled rows' terms
_MIN_ROWS_PER_COEFFICIENT = 100
_MIN_UNIFORM_ROW_COUNT = 1000  # for the curvature of solutions other than the one that is sketched
_MIN_PILOT_ROW_COUNT = 4096
_MAX_SAMPLE_FRACTION = 0.25
_MAX_SAMPLE_VALUES = 1 << 25
_PROBE_COUNT = 6
_PILOT_DAMPING = 1e-9  # of the diagonal
_MIN_PILOT_CURVATURE = 1e-30
_RANK_TOLERANCE = 1e-13  # of the diagonal


def find_free_coefficients(objective: Objective, coefficients: np.ndarray) -> np.ndarray:
    """Return a mask, of shape (output, column), of those that a small change of the rows moves."""
    is_free = objective.find_face(coefficients)[0]
    is_free[:, 0] = objective.backend.intercept
    return is_free


def leave_rows_out(
    objective: Objective, coefficients: np.ndarray, probabilities: np.ndarray | None = None
) -> LeftOutRows:
    """Return each row's margins and loss without that row, given the optimum of a single problem.

    `probabilities` are those of an `InfluenceSample`, if the objective's backend is one.
    """
    is_free = find_free_coefficients(objective, coefficients)
    is_used = is_free.any(axis=0) | coefficients[0].any(axis=0)
    is_used[:2] = True  # a backend has the intercept's column, and at least one other
    if is_used.mean() < 0.5 and (selected := objective.select_columns(is_used)):
        objective = selected
        coefficients = coefficients[..., is_used]
        is_free = is_free[:, is_used]
    selection = _select_coefficients(objective, coefficients, is_free)
    hessian = sum_hessian_submatrix(objective.backend, selection, 0.0)
    curvatures = hessian.diagonal().copy()
    hessian += np.diag(objective.ridge[selection.indices % objective.shape[2]])
    resets = None
    if not objective.is_smooth:
        resets = (objective.clip(np.zeros(objective.shape)) - coefficients)[0, is_free]
    step = LeaveOneOutStep(
        selection, _compute_inverse_root(hessian), curvatures, resets, probabilities
    )
    return compute_left_out_rows(objective.backend, step)


def _select_coefficients(
    objective: Objective, coefficients: np.ndarray, mask: np.ndarray
) -> Selection:
    return Selection(objective.loss, objective.problems, coefficients[0], np.flatnonzero(mask))


def _compute_inverse_root(matrix: np.ndarray) -> np.ndarray:
    """Return R of shape (size, rank), where ``R @ R.T`` is a generalised inverse of `matrix`."""
    if not matrix.any():
        return np.empty((len(matrix), 0))
    norms = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1.0))
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(
        matrix / norms / norms[:, None], _RANK_TOLERANCE
    )
    root = np.zeros((len(matrix), rank))
    root[pivots[:rank] - 1] = scipy.linalg.lapack.dtrtri(np.triu(factor[:rank, :rank]))[0]
    return root / norms[:, None]


def compute_left_out_losses(points: list[tuple[Objective, Solution]], seed: int) -> np.ndarray:
    """Return the mean leave-one-out log loss of each solution, all on the same rows."""
    sample = _draw_sample(points, seed)
    losses = np.empty(len(points))
    for index, (objective, solution) in enumerate(points):
        total = sample and _estimate_total_loss(objective, solution, sample)
        if total is None:
            rows = leave_rows_out(objective, solution.coefficients)
            total = rows.weights @ rows.losses
        losses[index] = total / objective.sum_weights()[0]
    return losses


def _compute_training_loss(objective: Objective, solution: Solution) -> float:
    magnitudes = np.abs(solution.coefficients[0])
    penalties = magnitudes * (objective.ridge * magnitudes / 2 + objective.lasso)
    return solution.values[0] - penalties.sum()


def _estimate_total_loss(
    objective: Objective, solution: Solution, sample: InfluenceSample
) -> float | None:
    """Return the Horvitz-Thompson estimate, or None if its standard error is too large."""
    sampled = replace(objective, backend=sample.backend)
    rows = leave_rows_out(sampled, solution.coefficients, sample.probabilities)
    terms = rows.weights * (rows.losses - rows.fitted_losses)
    error = np.sqrt((1 - sample.probabilities[rows.indices]) @ terms**2)
    total = _compute_training_loss(objective, solution) + terms.sum()
    max_error = min(MAX_SAMPLING_ERROR * total, _MAX_CORRECTION_ERROR * abs(terms.sum()))
    return total if error <= max_error else None


def _draw_sample(points: list[tuple[Objective, Solution]], seed: int) -> InfluenceSample | None:
    """Sample by influence at the weakest penalty, or return None if that would save little."""
    objective, solution = max(points, key=lambda point: point[0].penalty.C)
    backend = objective.backend
    is_free = np.zeros(objective.shape[1:], bool)
    for each_objective, each_solution in points:
        is_free |= find_free_coefficients(each_objective, each_solution.coefficients).any(axis=0)
    size = int(is_free.sum())
    # Each coefficient adds about one mean weight to the total loss. Aim at half the error allowed.
    loss = _compute_training_loss(objective, solution) * backend.n_rows / objective.sum_weights()[0]
    max_row_count = min(
        _MAX_SAMPLE_FRACTION * backend.n_rows, _MAX_SAMPLE_VALUES / backend.row_costs.read
    )
    if not (size and loss > 0):
        return None
    relative_error = MAX_SAMPLING_ERROR / 2 * loss / size
    row_count = max(_MIN_ROWS_PER_COEFFICIENT * size, (_ROW_VARIATION / relative_error) ** 2)
    pilot_row_count = max(int(row_count) // 2, _MIN_PILOT_ROW_COUNT)
    if max(row_count + _MIN_UNIFORM_ROW_COUNT, pilot_row_count) > max_row_count:
        return None
    rng = np.random.default_rng(seed)
    pilot = replace(objective, backend=backend.sample_rows(pilot_row_count, size, rng))
    sketch = _sketch_inverse_hessian(pilot, solution.coefficients, is_free, rng)
    request = InfluenceRequest(
        objective.problems,
        solution.coefficients[0],
        sketch * math.sqrt(row_count / (2 * size)),  # the influences sum to about 2 * size
        _MIN_UNIFORM_ROW_COUNT / backend.n_rows,
        int(2 * max_row_count),
        seed,
    )
    return sample_by_influence(backend, request)


def _sketch_inverse_hessian(
    pilot: Objective, coefficients: np.ndarray, mask: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return probes, of shape (probe, output, column), whose covariances sum to ``inverse(H)``.

    H is the loss's Hessian on the `pilot` rows, a uniform sample. It is nearly singular in any
    direction that they miss, so every row with such a component gets a huge influence.
    """
    hessian = sum_hessian_submatrix(
        pilot.backend, _select_coefficients(pilot, coefficients, mask), 0.0
    )
    hessian += np.diag(_PILOT_DAMPING * hessian.diagonal() + _MIN_PILOT_CURVATURE)
    root = _compute_inverse_root(hessian)
    sketch = np.zeros((_PROBE_COUNT, *mask.shape))
    sketch[:, mask] = rng.standard_normal((_PROBE_COUNT, root.shape[1])) @ root.T
    return pilot.loss.centre(sketch) / math.sqrt(_PROBE_COUNT)
