"""The subproblem of the proximal Newton method: a quadratic model with an L1 penalty and bounds.

    minimise  g @ (x - w) + (x - w) @ B @ (x - w) / 2 + lasso @ |x|  for  lower <= x <= upper

Sweeps of coordinate descent identify the coordinates that stay at zero or at a bound. Conjugate
gradients then solve for the free ones, where coordinate descent is slow on correlated columns.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlr.kernels.hessian_product import (
    HessianProduct,
    add_to_vector,
    apply_bfgs_updates,
    clear_vector,
    compute_entry,
)
from fastlr.kernels.nonsmooth import TINY, NonsmoothTerms, find_next_breakpoint, minimise_coordinate
from fastlr.kernels.runtime import (
    allocate_aligned,
    count_workers,
    jit_internal,
    jit_kernel,
    jit_parallel,
    round_up,
    take_next_task,
)

_MAX_SWEEPS = 50
_CG_INTERVAL = 2  # sweeps between runs of conjugate gradients
_MAX_CG_ITERATIONS = 60  # in such a run


class QuadraticModels(NamedTuple):
    """A model per problem. B is ``scale * M`` after a BFGS update for each correction pair."""

    blocks: np.ndarray  # (problem, coefficient, block size): the rows of the block-diagonal M
    scales: np.ndarray  # (problem,)
    steps: np.ndarray  # (pair, problem, coefficient): s
    gradient_changes: np.ndarray  # (pair, problem, coefficient): y
    gradients: np.ndarray  # (problem, coefficient): g
    min_decreases: np.ndarray  # (problem,): the absolute tolerance for the decrease of a sweep
    tolerance: float  # stop once a sweep contributes at most this fraction of the total decrease


@jit_internal
def _run_coordinate_descent(
    product: HessianProduct,
    x: np.ndarray,
    gradient: np.ndarray,
    diagonal: np.ndarray,
    limits: NonsmoothTerms,
) -> float:
    """Make one sweep over the coordinates. Return about twice the decrease."""
    decrease = 0.0
    for index in range(len(x)):
        slope = gradient[index] + compute_entry(product, index)
        minimiser = minimise_coordinate(x[index], slope, diagonal[index], limits, index)
        change, x[index] = minimiser - x[index], minimiser
        if change != 0:
            add_to_vector(product, index, change)
            decrease += diagonal[index] * change * change
    return decrease


@jit_internal
def _list_free_coordinates(
    product: HessianProduct,
    x: np.ndarray,
    gradient: np.ndarray,
    limits: NonsmoothTerms,
    free: np.ndarray,
    residuals: np.ndarray,
) -> int:
    """Write to `free` the coordinates that are at no breakpoint, and return their count.

    `residuals` receives their negative gradients, including the L1 term.
    """
    count = 0
    for index in range(len(x)):
        lasso = limits.lasso[index]
        if (x[index] != 0 or lasso == 0) and limits.lower[index] < x[index] < limits.upper[index]:
            residuals[count] = (
                -gradient[index] - compute_entry(product, index) - np.copysign(lasso, x[index])
            )
            free[count] = index
            count += 1
    return count


@jit_internal
def _run_conjugate_gradients(
    product: HessianProduct,
    direction_product: HessianProduct,
    x: np.ndarray,
    diagonal: np.ndarray,
    residuals: np.ndarray,
    direction: np.ndarray,
    hessian_direction: np.ndarray,
    limits: NonsmoothTerms,
    free: np.ndarray,
    tolerance: float,
) -> float:
    """Minimise over the `free` coordinates, preconditioned by B's diagonal.

    A coordinate that reaches a breakpoint is fixed there, and the method restarts. `residuals`
    is indexed like `free`, and so are the workspaces `direction` and `hessian_direction`. Returns
    about twice the decrease.
    """
    free_count = len(free)
    decrease = 0.0
    previous_norm = np.inf  # infinite at a restart
    for _ in range(min(20 + 2 * len(free), _MAX_CG_ITERATIONS)):
        squared_norm = 0.0
        for position in range(free_count):
            squared_norm += residuals[position] ** 2 / diagonal[free[position]]
        if not squared_norm > tolerance:
            break

        # The direction, and the step length to its first breakpoint.
        clear_vector(direction_product)
        step_length = np.inf
        blocking = -1
        for position in range(free_count):
            index = free[position]
            momentum = direction[position] * squared_norm / previous_norm
            component = residuals[position] / diagonal[index] + (
                momentum if previous_norm < np.inf else 0.0
            )
            direction[position] = component
            add_to_vector(direction_product, index, component)
            breakpoint_ = find_next_breakpoint(x[index], component, limits, index)
            if abs(breakpoint_ - x[index]) < step_length * abs(component):
                step_length = abs(breakpoint_ - x[index]) / abs(component)
                blocking = position
                blocking_value = breakpoint_

        # The exact line search, if its step is shorter.
        curvature = TINY
        for position in range(free_count):
            hessian_direction[position] = compute_entry(direction_product, free[position])
            curvature += hessian_direction[position] * direction[position]
        if squared_norm < step_length * curvature:
            step_length = squared_norm / curvature
            blocking = -1
        if step_length == np.inf:
            break

        for position in range(free_count):
            x[free[position]] += step_length * direction[position]
            residuals[position] -= step_length * hessian_direction[position]
        for index in range(len(product.matrix_terms)):
            product.matrix_terms[index] += step_length * direction_product.matrix_terms[index]
        for column in range(product.low_rank_terms.shape[1]):
            product.low_rank_terms[0, column] += (
                step_length * direction_product.low_rank_terms[0, column]
            )
        decrease += step_length * squared_norm
        previous_norm = squared_norm if blocking < 0 else np.inf
        if blocking >= 0:
            x[free[blocking]] = blocking_value
            free_count -= 1
            free[blocking] = free[free_count]
            residuals[blocking] = residuals[free_count]
    return decrease


@jit_parallel
def minimise_models(
    worker: int,
    queue: np.ndarray,
    models: QuadraticModels,
    limits: NonsmoothTerms,
    points: np.ndarray,
    U: np.ndarray,
    vectors: np.ndarray,
    matrix_terms: np.ndarray,
    low_rank_terms: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Overwrite `points` (problem, coefficient), which hold w, by the approximate minimisers.

    A task is one problem. The arrays after `points` are workspace, indexed by worker.
    """
    diagonal = vectors[worker, 0]
    residuals = vectors[worker, 1]
    free = indices[worker]
    task = take_next_task(queue)
    while task < len(points):
        B = models.blocks[task], models.scales[task], U[worker]
        product = HessianProduct(*B, matrix_terms[worker, 0], low_rank_terms[worker][:1])
        direction_product = HessianProduct(*B, matrix_terms[worker, 1], low_rank_terms[worker][1:])
        apply_bfgs_updates(
            product,
            models.steps[:, task],
            models.gradient_changes[:, task],
            diagonal,
        )
        clear_vector(product)  # from here on, v is x - w
        x = points[task]
        gradient = models.gradients[task]
        min_decrease = models.min_decreases[task]
        total_decrease = 0.0
        for sweep in range(_MAX_SWEEPS):
            decrease = _run_coordinate_descent(product, x, gradient, diagonal, limits)
            total_decrease += decrease
            # Near the optimum the relative tolerance shrinks, for superlinear convergence.
            forcing_term = min(models.tolerance, 1e-6 * total_decrease / min_decrease)
            tolerance = total_decrease * forcing_term + min_decrease
            if decrease <= tolerance:
                break
            if (sweep + 1) % _CG_INTERVAL == 0:
                free_count = _list_free_coordinates(product, x, gradient, limits, free, residuals)
                total_decrease += _run_conjugate_gradients(
                    product,
                    direction_product,
                    x,
                    diagonal,
                    residuals,
                    vectors[worker, 2],
                    vectors[worker, 3],
                    limits,
                    free[:free_count],
                    tolerance / 4,
                )
        task = take_next_task(queue)


def list_subproblem_arguments(
    models: QuadraticModels,
    limits: NonsmoothTerms,
    points: np.ndarray,
    n_jobs: int | None,
) -> tuple[Any, ...]:
    """Return the arguments of `minimise_models`, with their workspaces."""
    problem_count, size = points.shape
    rank = round_up(2 * len(models.steps))
    worker_count = count_workers(
        n_jobs, problem_count, 20 * (models.blocks.size + points.size * rank)
    )
    return (
        worker_count,
        models,
        limits,
        points,
        allocate_aligned((worker_count, size, rank)),
        np.empty((worker_count, 4, size)),
        np.empty((worker_count, 2, size)),
        allocate_aligned((worker_count, 2, rank)),
        np.empty((worker_count, size), np.int64),
    )


@jit_kernel
def symmetrise_and_add_ridge(matrices: np.ndarray, ridge: np.ndarray) -> None:
    """Mirror the lower triangles, and add `ridge` and a relative damping to the diagonals."""
    for matrix in matrices:
        for row in range(len(matrix)):
            matrix[row, row] += 1e-14 * matrix[row, row] + ridge[row]
            for column in range(row):
                matrix[column, row] = matrix[row, column]
