"""Each row's influence on a fit, estimated from a random sketch of the inverse Hessian."""

import numpy as np

from fastlr.backends.cpu import tiles
from fastlr.backends.cpu.layouts import erase_layout
from fastlr.backends.cpu.reduction_plan import (
    arrange_coefficients,
    choose_tile_height,
    estimate_row_cost,
)
from fastlr.backends.cpu.rows import RowRanges, RowSelection, gather_targets
from fastlr.interfaces import Problems
from fastlr.kernels.products import fill_zeros
from fastlr.kernels.runtime import count_workers, get_row, jit_parallel, jit_unit, take_next_task

_TILES_PER_TASK = 32


@jit_unit
def _add_weighted_squares(sums: np.ndarray, residuals: np.ndarray, products: np.ndarray) -> None:
    """Add ``|residuals| * products**2``, of shapes (output, row) and (probe * output, row)."""
    for product_index in range(len(products)):
        factors = get_row(residuals, product_index % len(residuals))
        values = get_row(products, product_index)
        for index in range(len(sums)):
            sums[index] += abs(factors[index]) * values[index] * values[index]


@jit_parallel
def _add_influences(
    worker: int,
    queue: np.ndarray,
    block: RowSelection,
    problem: Problems,
    coefficients: tiles.KernelCoefficients,
    sketch: tiles.KernelCoefficients,
    buffers: tiles.TileBuffers,
    influences: np.ndarray,
) -> None:
    row_count = len(influences)
    ranges = RowRanges(0, row_count, 0, row_count)
    height = buffers.values.shape[1]
    task_size = height * _TILES_PER_TASK
    first = np.int64(0)  # the only problem, group and first output; a literal would compile anew
    task = take_next_task(queue)
    while task * task_size < row_count:
        for start in range(task * task_size, min((task + 1) * task_size, row_count), height):
            tile = tiles.read_tile(block, ranges, start, row_count, buffers, worker, False)
            residuals = tile.margins[: problem.classes.size]
            tiles.compute_margins(tile, residuals, block, problem, coefficients, first)
            gather_targets(tile.labels, tile.weights, block.targets, tile.rows, np.int64(-1))
            tiles.apply_link(tile, block.targets, problem, first, first)
            products = buffers.links[worker][3][:, : tile.row_count]
            fill_zeros(products)
            tiles.add_margins(tile, products, block.design, sketch, first)
            _add_weighted_squares(influences[start : start + tile.row_count], residuals, products)
        task = take_next_task(queue)


def compute_influences(
    block: RowSelection,
    n_jobs: int | None,
    problem: Problems,
    coefficients: np.ndarray,
    sketch: np.ndarray,
) -> np.ndarray:
    """Return ``sum_tk |s (p_k - y_k)| (sketch[t, k] @ x)**2`` for each row x, from one pass.

    `coefficients` of the single `problem` have shape (output, column), and `sketch` has shape
    (probe, output, column).
    """
    design = block.design
    width = design.transform.shape[1]
    product_count = len(sketch) * len(coefficients)
    height = choose_tile_height(width, product_count)
    task_count = -(-design.n_rows // (height * _TILES_PER_TASK))
    work = design.n_rows * product_count * estimate_row_cost(block)
    worker_count = count_workers(n_jobs, task_count, work)
    buffers = tiles.allocate_tile_buffers(worker_count, height, width, product_count)
    influences = np.zeros(design.n_rows)
    _add_influences(
        worker_count,
        erase_layout(block),
        problem,
        arrange_coefficients(coefficients, 1, design.n_sparse > 0),
        arrange_coefficients(sketch, 1, design.n_sparse > 0),
        buffers,
        influences,
    )
    return influences
