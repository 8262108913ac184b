"""The fused pass over X: for each tile, the margins, the loss and the requested sums."""

from typing import NamedTuple

import numpy as np

from fastlr.backends.cpu import column_blocks, dual, float32_tiles, grams, tiles
from fastlr.backends.cpu.rows import RowSelection, gather_targets, get_row_ranges, has_matrix
from fastlr.interfaces import GramKind, Problems, Reduction
from fastlr.kernels.products import fill_zeros
from fastlr.kernels.runtime import jit_parallel, jit_scalar, take_next_task, view_as_row


class Accumulators(NamedTuple):
    """The sums of each task; see `ReductionResult`. Those not requested are empty.

    The last axis of the first three is padded, so that no two tasks share a cache line.
    """

    losses: np.ndarray  # (task, problem of the group)
    scalars: np.ndarray  # (task, scalar)
    dense_vectors: np.ndarray  # (task, output, dense column)
    sparse_vectors: np.ndarray  # (task, column, output); the dense columns are unused
    grams: np.ndarray  # (task, matrix, column, column)


class ReductionRequest(NamedTuple):
    """The sums to accumulate besides the loss."""

    reduction: int  # a `Reduction`
    gram_kind: int  # a `GramKind`
    chunk_count: int  # tasks per group
    has_step: bool  # whether `reduction` multiplies the Hessian by `step`
    step: tiles.KernelCoefficients
    rates: np.ndarray  # (problem, matrix); see `GramRequest`
    min_probability: float
    gram_buffers: grams.GramBuffers
    float32_buffers: float32_tiles.Float32Buffers
    blocks: column_blocks.ColumnBlocks
    # (worker, ...): the first three `Accumulators` of the blocks after the first, which repeat its
    # values.
    unused_sums: tuple[np.ndarray, np.ndarray, np.ndarray]


@jit_scalar
def _get_chunk_start(row_count: int, chunk: int, chunk_count: int) -> int:
    """Round up to a multiple of 16, where the runs of consecutive rows in a sample begin."""
    return min((row_count * chunk // chunk_count + 15) & -16, row_count)


@jit_parallel
def accumulate_rows(
    worker: int,
    queue: np.ndarray,
    block: RowSelection,
    problems: Problems,
    coefficients: tiles.KernelCoefficients,
    request: ReductionRequest,
    buffers: tiles.TileBuffers,
    sums: Accumulators,
) -> None:
    """Overwrite `sums`. A task is one block of the columns, for one chunk of a group's rows."""
    design = block.design
    reduction, gram_kind, chunk_count, has_step, step, rates, min_probability = request[:7]
    blocks = request.blocks
    has_sparse_blocks = len(blocks.entries.data) > 0
    output_count = problems.classes.shape[1]
    group_size = len(problems.classes) // len(coefficients.by_output)
    allows_direct = group_size * output_count == 1 and not (
        gram_kind
        or reduction == Reduction.HESSIAN_DIAGONAL
        or reduction == Reduction.COMPENSATED_GRADIENT
    )
    is_float32 = len(request.float32_buffers.values) > 0
    allows_direct |= is_float32  # which loads a tile of its own
    residual_factor = 1.0 if reduction == Reduction.DUAL_GRADIENT else 0.0
    is_soft = has_matrix(block.targets)
    task = take_next_task(queue)
    while task < len(sums.losses) * (len(blocks.starts) - 1):
        column_block, slot = divmod(task, len(sums.losses))
        group, chunk = divmod(slot, chunk_count)
        columns = range(blocks.starts[column_block], blocks.starts[column_block + 1])
        small_sums = request.unused_sums if column_block else sums[:3]
        small_slot = worker if column_block else slot
        losses = small_sums[0][small_slot]
        scalars = small_sums[1][small_slot]
        dense_sums = small_sums[2][small_slot]
        sparse_sums = sums.sparse_vectors[slot]
        gram_sums = sums.grams[slot]
        fill_zeros(view_as_row(losses))
        fill_zeros(view_as_row(scalars))
        fill_zeros(view_as_row(dense_sums))
        fill_zeros(view_as_row(sparse_sums[columns.start : columns.stop]))
        for matrix in range(len(gram_sums)):
            fill_zeros(view_as_row(gram_sums[matrix][columns.start : columns.stop]))
        ranges = get_row_ranges(block, problems, group * group_size)
        chunk_start = _get_chunk_start(ranges.row_count, chunk, chunk_count)
        chunk_stop = _get_chunk_start(ranges.row_count, chunk + 1, chunk_count)
        for start in range(chunk_start, chunk_stop, buffers.values.shape[1]):
            tile = tiles.read_tile(block, ranges, start, chunk_stop, buffers, worker, allows_direct)
            if is_float32:
                tiles.set_offsets(tile, tile.margins, block, problems, 0)
                float32_tiles.add_margins(tile, design, request.float32_buffers, worker)
            else:
                tiles.compute_margins(tile, tile.margins, block, problems, coefficients, group)
            if has_sparse_blocks:
                column_blocks.add_block_margins(
                    tile.margins, tile, design, coefficients, blocks.margins
                )
            step_margins = buffers.links[worker][3][:, : tile.row_count]
            if has_step:
                fill_zeros(step_margins)
                tiles.add_margins(tile, step_margins, design, step, group)
                if has_sparse_blocks:
                    column_blocks.add_block_margins(
                        step_margins, tile, design, step, blocks.margins[1:]
                    )
            if min_probability < 1:
                grams.compute_sampling_thresholds(tile, min_probability)

            # The loss and the second-order terms of each problem.
            for member in range(group_size):
                problem = group * group_size + member
                outputs = range(member * output_count, (member + 1) * output_count)
                fold = problems.folds[problem]
                if member == 0 or is_soft or fold != problems.folds[problem - 1]:
                    gather_targets(tile.labels, tile.weights, block.targets, tile.rows, fold)
                losses[member] += tiles.apply_link(
                    tile, block.targets, problems, problem, outputs.start
                )
                if has_step:
                    dual.linearise_residuals(
                        tile.link,
                        step_margins,
                        outputs,
                        tile.weights,
                        residual_factor,
                        is_soft,
                        scalars[2 * member :],
                    )
                elif gram_kind == GramKind.INTERCEPTS:
                    grams.add_intercept_block(gram_sums[member], tile, outputs, step_margins)
                elif gram_kind == GramKind.PER_ROW:
                    grams.copy_curvatures(gram_sums[member, 0], tile, outputs.start)
                elif gram_kind:
                    first_matrix = member * rates.shape[1]
                    grams.add_grams(
                        tile,
                        design,
                        gram_kind,
                        outputs,
                        rates[problem],
                        min_probability,
                        gram_sums[first_matrix:],
                        scalars[first_matrix:],
                        request.gram_buffers,
                        worker,
                        columns,
                    )

            # The product with X.T, for all outputs of the group at once.
            if reduction == Reduction.COMPENSATED_GRADIENT:
                dual.add_compensated_dense(dense_sums, tile.values, tile.link, design.n_dense)
                if design.n_sparse:
                    dual.add_compensated_sparse(
                        sparse_sums.T,
                        design.sparse,
                        tile.rows[: tile.row_count],
                        tile.link,
                        design.n_dense,
                    )
            elif is_float32:
                float32_tiles.add_gradient(dense_sums, tile, request.float32_buffers, worker)
            elif reduction != Reduction.LOSS:
                tiles.add_transposed_product(tile, reduction, design, dense_sums, sparse_sums)
                if has_sparse_blocks:
                    column_blocks.add_block_vectors(
                        sparse_sums, tile, design, reduction, columns, blocks.entries, worker
                    )
        task = take_next_task(queue)
