"""The two products of a gradient pass in float32, which is twice as fast with many outputs.

The link function and the sums over tiles stay in float64. X must have only dense columns.
"""

from typing import NamedTuple

import numpy as np

from fastlr.backends.cpu.storage import DesignMatrix, load_tile
from fastlr.backends.cpu.tiles import Tile
from fastlr.kernels.products import add_dot_products, add_product
from fastlr.kernels.runtime import LANES, allocate_aligned, get_row, jit_unit, round_up

_MIN_RESIDUAL = 1e-25  # products of smaller ones could be subnormal, which is slow


class Float32Buffers(NamedTuple):
    """The operands of the products. They are empty in a float64 pass."""

    coefficients: np.ndarray  # (output, column)
    values: np.ndarray  # (worker, row, column padded to whole cache lines)
    residuals: np.ndarray  # (worker, output, row)


def allocate_float32_buffers(
    worker_count: int, height: int, column_count: int, output_count: int
) -> Float32Buffers:
    """Allocate for tiles of `height` rows."""
    values = allocate_aligned((worker_count, height, round_up(column_count, 2 * LANES)), np.float32)
    values.fill(0)
    return Float32Buffers(
        np.empty((output_count, column_count), np.float32),
        values,
        np.empty((worker_count, output_count, height), np.float32),
    )


NO_FLOAT32_BUFFERS = allocate_float32_buffers(0, 0, 0, 0)


@jit_unit
def add_margins(tile: Tile, design: DesignMatrix, buffers: Float32Buffers, worker: int) -> None:
    """Load the rows of `tile`, and add their products with the coefficients to its margins."""
    values = buffers.values[worker][: tile.row_count, : design.transform.shape[1]]
    load_tile(values, design.dense, design.transform, tile.rows)
    add_dot_products(tile.margins, buffers.coefficients, values, 1.0)


@jit_unit
def add_gradient(sums: np.ndarray, tile: Tile, buffers: Float32Buffers, worker: int) -> None:
    """``sums += residuals @ values``, for the rows that `add_margins` has loaded."""
    residuals = buffers.residuals[worker][:, : tile.row_count]
    for output in range(len(residuals)):
        for index in range(tile.row_count):
            residual = get_row(tile.margins, output)[index]
            get_row(residuals, output)[index] = 0.0 if abs(residual) < _MIN_RESIDUAL else residual
    column_count = buffers.coefficients.shape[1]
    values = buffers.values[worker][: tile.row_count, :]
    add_product(sums[:, :column_count], residuals, values, column_count)
