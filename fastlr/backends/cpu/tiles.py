"""The steps that every pass applies to a tile: load, margins, link function and ``X.T @ v``."""

from typing import NamedTuple

import numpy as np

from fastlr.backends.cpu import direct
from fastlr.backends.cpu.links import LinkArrays, apply_binary_link, apply_softmax_link
from fastlr.backends.cpu.rows import (
    RowRanges,
    RowSelection,
    Targets,
    add_offsets,
    fill_row_indices,
    has_matrix,
)
from fastlr.backends.cpu.soft_links import apply_soft_binary_link, apply_soft_softmax_link
from fastlr.backends.cpu.sparse_products import add_sparse_gradient, add_sparse_margins
from fastlr.backends.cpu.storage import DesignMatrix, load_tile
from fastlr.interfaces import Problems, Reduction
from fastlr.kernels.products import add_dot_products, add_product, fill_zeros
from fastlr.kernels.runtime import (
    LANES,
    allocate_aligned,
    jit_inline,
    jit_unit,
    load,
    multiply,
    store,
)


class KernelCoefficients(NamedTuple):
    """The same coefficients in the layouts of the dense and of the sparse products."""

    by_output: np.ndarray  # (group, output, column)
    by_column: np.ndarray  # (group, column, output), read for the sparse columns; empty skips those


class TileBuffers(NamedTuple):
    """The memory behind each worker's `Tile`."""

    values: np.ndarray  # (worker, row, padded dense column)
    links: np.ndarray  # (worker, 4, output, row): three for `LinkArrays`, one for a step's margins
    vectors: (
        np.ndarray
    )  # (worker, 9, max(row, output)): two workspaces, and the weights between them
    indices: np.ndarray  # (worker, 3, 2 * row)


class Tile(NamedTuple):
    """The rows that a worker is processing."""

    row_count: int
    values: (
        np.ndarray
    )  # (row, padded dense column): ones, then the centred and scaled dense columns
    is_direct: bool  # if so, `values` is not filled and the products read X
    rows: np.ndarray  # indices into X, followed by those of the next tile for prefetching
    labels: np.ndarray  # (row,); set by `gather_targets`
    weights: np.ndarray  # (row,); set by `gather_targets`
    margins: np.ndarray  # (output, row): the part of `link.margins` in use
    link: LinkArrays
    sample: np.ndarray  # workspace for the indices into the tile of a Gram matrix's rows
    workspace: np.ndarray  # (4, max(row, output))


def allocate_tile_buffers(
    worker_count: int, height: int, width: int, output_count: int
) -> TileBuffers:
    """Allocate for tiles of shape (height, width). Unused pages cost no physical memory."""
    return TileBuffers(
        allocate_aligned((worker_count, height, width)),
        allocate_aligned((worker_count, 4, output_count, height)),
        np.empty((worker_count, 9, max(height, output_count))),
        np.empty((worker_count, 3, 2 * height), np.int64),
    )


@jit_inline
def read_tile(
    block: RowSelection,
    ranges: RowRanges,
    start: int,
    stop: int,
    buffers: TileBuffers,
    worker: int,
    allows_direct: bool,
) -> Tile:
    """Load the rows of `ranges` from position `start`, up to `stop` or the tile's height.

    With `allows_direct`, the caller needs only the margins and the gradient of one output.
    """
    height = buffers.values.shape[1]
    row_count = min(height, stop - start)
    links = buffers.links[worker]
    vectors = buffers.vectors[worker]
    indices = buffers.indices[worker]
    values = buffers.values[worker][:row_count]
    rows = indices[0][: min(row_count + height, ranges.row_count - start)]
    fill_row_indices(rows, block.order, ranges, start)
    is_direct = allows_direct and direct.is_preferred(block.design.dense, rows, row_count)
    if not is_direct:
        load_tile(values, block.design.dense, block.design.transform, rows)
    return Tile(
        row_count=row_count,
        values=values,
        is_direct=is_direct,
        rows=rows,
        labels=indices[1][:row_count],
        weights=vectors[4][:row_count],
        margins=links[0][:, :row_count],
        link=LinkArrays(links[0], links[1], links[2], vectors[:4]),
        sample=indices[2],
        workspace=vectors[5:],
    )


@jit_inline
def add_margins(
    tile: Tile,
    margins: np.ndarray,
    design: DesignMatrix,
    coefficients: KernelCoefficients,
    group: int,
) -> None:
    """``margins += coefficients[group] @ X[tile.rows].T``, of shape (output, row)."""
    dense = coefficients.by_output[group][:, : design.n_dense]
    if tile.is_direct:
        direct.add_margins(margins, dense, design.dense, design.transform, tile.rows)
    else:
        add_dot_products(margins, dense, tile.values[:, :], 1.0)
    if design.n_sparse and coefficients.by_column.size:
        sparse = coefficients.by_column[group][-design.n_sparse :]
        add_sparse_margins(margins, design.sparse, tile.rows, sparse, tile.workspace)


@jit_inline
def compute_margins(
    tile: Tile,
    margins: np.ndarray,
    block: RowSelection,
    problems: Problems,
    coefficients: KernelCoefficients,
    group: int,
) -> None:
    """``margins = offsets + coefficients[group] @ X[tile.rows].T``, of shape (output, row)."""
    first_problem = group * (len(problems.classes) // len(coefficients.by_output))
    set_offsets(tile, margins, block, problems, first_problem)
    add_margins(tile, margins, block.design, coefficients, group)


@jit_inline
def set_offsets(
    tile: Tile, margins: np.ndarray, block: RowSelection, problems: Problems, first_problem: int
) -> None:
    """Set `margins` to the offsets, or to 0 if there are none."""
    fill_zeros(margins)
    if len(block.targets.offsets):
        add_offsets(margins, block.targets.offsets, tile.rows, problems, first_problem)


@jit_inline
def apply_link(
    tile: Tile, targets: Targets, problems: Problems, problem: int, first_output: int
) -> float:
    """Replace one problem's margins by residuals, set its curvatures, and return its loss.

    It follows `gather_targets`. A target matrix multiplies `tile.weights` by the rows' masses, so
    the next problem must gather them again.
    """
    classes = problems.classes[problem]
    if has_matrix(targets):
        if len(classes) > 1:
            return apply_soft_softmax_link(
                tile.link, first_output, tile.weights, targets.matrix, tile.rows, classes
            )
        negative = problems.negative_classes[problem]
        return apply_soft_binary_link(
            tile.link, first_output, tile.weights, targets.matrix, tile.rows, classes[0], negative
        )
    if len(classes) == 1:
        return apply_binary_link(tile.link, first_output, tile.labels, tile.weights, classes[0])
    return apply_softmax_link(tile.link, first_output, tile.labels, tile.weights, classes)


@jit_unit
def _square_values(values: np.ndarray) -> None:
    for index in range(len(values)):
        for column in range(0, values.shape[1], LANES):
            vector = load(values, index, column)
            store(values, index, column, multiply(vector, vector))


@jit_inline
def add_transposed_product(
    tile: Tile,
    reduction: int,
    design: DesignMatrix,
    dense_sums: np.ndarray,
    sparse_sums: np.ndarray,
) -> None:
    """Add ``X.T @ residuals``, ``X.T @ curvatures`` or ``(X**2).T @ curvatures``, by `reduction`.

    `dense_sums` has shape (output, column), and `sparse_sums` (column, output). The Hessian
    diagonal squares `tile.values` in place.
    """
    values = tile.values[:, :]  # the array type of the other calls, to share their compiled code
    is_squared = reduction == Reduction.HESSIAN_DIAGONAL
    uses_curvatures = is_squared or reduction == Reduction.INTERCEPT_COLUMN
    factors = tile.link.curvatures[:, : tile.row_count] if uses_curvatures else tile.margins
    if is_squared:
        _square_values(values)
    if tile.is_direct:
        direct.add_gradient(
            dense_sums[:, : design.n_dense], factors, design.dense, design.transform, tile.rows
        )
    else:
        add_product(dense_sums[:, : design.n_dense], factors, values, design.n_dense)
    if design.n_sparse:
        sums = sparse_sums[design.n_dense :]
        add_sparse_gradient(sums, design.sparse, tile.rows, factors, is_squared, tile.workspace)
