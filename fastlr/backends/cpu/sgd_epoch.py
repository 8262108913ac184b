"""One epoch of minibatch stochastic gradient descent. Each group of problems is one task.

An epoch is divided into stages. Each stage evaluates the penalty, takes its steps, applies all
pending lazy updates, and adds the coefficients to their average.
"""

from typing import NamedTuple

import numpy as np

from fastlr.backends.cpu import tiles
from fastlr.backends.cpu.accuracy import sum_correct_weights
from fastlr.backends.cpu.rows import (
    RowRanges,
    RowSelection,
    fill_row_indices,
    gather_targets,
    get_row_ranges,
    has_matrix,
)
from fastlr.backends.cpu.updates import (
    UpdateRule,
    apply_lazy_updates,
    apply_proximal_step,
    apply_vector_step,
    compute_penalty,
)
from fastlr.interfaces import EpochResult, EpochSchedule, Problems, Reduction
from fastlr.kernels.random import draw_bits, shuffle
from fastlr.kernels.runtime import (
    get_row,
    jit_inline,
    jit_internal,
    jit_kernel,
    jit_parallel,
    jit_unit,
    prefetch,
    take_next_task,
    view_as_row,
)
from fastlr.kernels.sparse import CsrArrays, get_row_entries

_MAX_STAGES = 16


class EpochWorkspace(NamedTuple):
    """The workers' buffers. The gradients are zero between steps."""

    orders: np.ndarray  # (worker, row): the order of the rows in this epoch
    dense_gradients: np.ndarray  # (worker, output, padded dense column)
    sparse_gradients: np.ndarray  # (worker, column, output)
    columns: np.ndarray  # arange(column_count)
    batch_columns: np.ndarray  # (worker, sparse column): those that occur in the current batch
    step_counts: np.ndarray  # (worker, sparse column): the steps applied to each column so far


@jit_inline
def _prefetch_labels(labels: np.ndarray, tile: tiles.Tile) -> None:
    """Prefetch the labels of the next tile, whose rows are scattered."""
    for row in tile.rows[tile.row_count :]:
        prefetch(np.int64(labels.ctypes.data) + row * labels.itemsize)


@jit_unit
def _update_batch_columns(
    X: CsrArrays | None,
    rows: np.ndarray,
    coefficients: np.ndarray,
    rule: UpdateRule,
    step: int,
    step_counts: np.ndarray,
    columns: np.ndarray,
) -> int:
    """Apply the lazy updates before `step` to the columns that occur in ``X[rows]``.

    Writes those to `columns`, and returns their count. Their `step_counts` then include `step`.
    """
    count = 0
    if X is not None:
        for row in rows:
            for entry in get_row_entries(X, row):
                column = np.int64(X.indices[entry])
                if step_counts[column] <= step:
                    apply_lazy_updates(coefficients, column, step - step_counts[column], rule)
                    step_counts[column] = step + 1
                    columns[count] = column
                    count += 1
    return count


@jit_inline
def _get_update_rule(schedule: EpochSchedule, group: int, start: int, stop: int) -> UpdateRule:
    """Return the rule of `group` for the columns from `start` to `stop`."""
    return UpdateRule(
        schedule.rates[group][start:stop],
        schedule.ridge[start:stop],
        schedule.lasso[start:stop],
        schedule.noise[start:stop],
        schedule.strengths[group],
        start,
    )


@jit_internal
def _add_scaled(total: np.ndarray, values: np.ndarray, factor: float) -> None:
    for column in range(len(values)):
        for output in range(values.shape[1]):
            total[column, output] += factor * values[column, output]


@jit_parallel
def run_epoch(
    worker: int,
    queue: np.ndarray,
    block: RowSelection,
    problems: Problems,
    coefficients: tiles.KernelCoefficients,
    schedule: EpochSchedule,
    is_lazy: bool,
    buffers: tiles.TileBuffers,
    workspace: EpochWorkspace,
    result: EpochResult,
) -> None:
    """Update `coefficients`, and add to the zeroed `result`.

    The averaged coefficients in `result` have shape (group, column, output). If `is_lazy`, a step
    updates only the sparse columns that occur in its batch.
    """
    design = block.design
    targets = block.targets
    output_count = problems.classes.shape[1]
    group_size = len(problems.classes) // len(schedule.rates)
    step_counts = workspace.step_counts[worker]
    dense_gradient = workspace.dense_gradients[worker]
    sparse_gradient = workspace.sparse_gradients[worker]
    columns = workspace.batch_columns[worker] if is_lazy else workspace.columns
    group = take_next_task(queue)
    while group < len(schedule.rates):
        first_problem = group * group_size
        key = draw_bits(schedule.key, group)
        ranges = get_row_ranges(block, problems, first_problem)
        row_count = ranges.row_count
        order = workspace.orders[worker][:row_count]
        fill_row_indices(order, block.order, ranges, np.int64(0))
        if schedule.shuffled and schedule.batch_size < row_count:
            shuffle(order, draw_bits(key, np.int64(-1)))
        shuffled = RowSelection(design, targets, order, block.class_starts)
        ranges = RowRanges(0, row_count, 0, row_count)

        classes = problems.classes[first_problem : first_problem + group_size]
        dense = coefficients.by_output[group][:, : design.n_dense].T
        sparse = coefficients.by_column[group][design.n_dense :, :]
        dense_rule = _get_update_rule(schedule, group, np.int64(0), design.n_dense)
        sparse_rule = _get_update_rule(schedule, group, design.n_dense, len(schedule.ridge))
        step_count = -(-row_count // schedule.batch_size)
        stage_count = max(1, min(step_count, _MAX_STAGES, 4 * row_count // len(schedule.ridge)))
        for column in range(len(step_counts)):
            step_counts[column] = 0

        for stage in range(stage_count):
            steps = range(
                step_count * stage // stage_count, step_count * (stage + 1) // stage_count
            )
            for member in range(group_size):
                outputs = range(member * output_count, (member + 1) * output_count)
                penalty = compute_penalty(dense, dense_rule, outputs)
                penalty += compute_penalty(sparse, sparse_rule, outputs)
                result.losses[first_problem + member] += penalty * len(steps) / step_count
            for step in steps:
                batch_start = step * schedule.batch_size
                batch_stop = min(batch_start + schedule.batch_size, row_count)
                column_count = len(sparse)
                if is_lazy:
                    column_count = _update_batch_columns(
                        design.sparse,
                        order[batch_start:batch_stop],
                        sparse,
                        sparse_rule,
                        step,
                        step_counts,
                        columns,
                    )

                # The accuracy, loss and gradient of the batch.
                for start in range(batch_start, batch_stop, buffers.values.shape[1]):
                    tile = tiles.read_tile(
                        shuffled, ranges, start, batch_stop, buffers, worker, classes.size == 1
                    )
                    _prefetch_labels(targets.labels, tile)
                    tiles.compute_margins(tile, tile.margins, block, problems, coefficients, group)
                    for member in range(group_size):
                        problem = first_problem + member
                        if member == 0 or has_matrix(targets):
                            fold = problems.folds[problem]
                            gather_targets(tile.labels, tile.weights, targets, tile.rows, fold)
                        if member == 0:
                            negative = problems.negative_classes[problem]
                            accuracy = sum_correct_weights(tile, targets, classes, negative)
                            result.accuracies[group] += accuracy / schedule.weights[group]
                        first_output = member * output_count
                        loss = tiles.apply_link(tile, targets, problems, problem, first_output)
                        result.losses[problem] += loss / schedule.weights[group]
                    tiles.add_transposed_product(
                        tile, Reduction.GRADIENT.value, design, dense_gradient, sparse_gradient
                    )

                # Dividing by the batch's own weight instead would bias small batches.
                scale = row_count / ((batch_stop - batch_start) * schedule.weights[group])
                noise_key = draw_bits(key, step)
                if is_lazy and classes.size == 1:
                    apply_vector_step(
                        coefficients.by_output[group, 0][: design.n_dense],
                        dense_gradient[0],
                        get_row(view_as_row(schedule.rates[group]), 0),
                        dense_rule,
                        scale,
                    )
                else:
                    apply_proximal_step(
                        dense,
                        dense_gradient[:, : design.n_dense].T,
                        workspace.columns[: design.n_dense],
                        dense_rule,
                        scale,
                        noise_key,
                    )
                apply_proximal_step(
                    sparse,
                    sparse_gradient[design.n_dense :, :],
                    columns[:column_count],
                    sparse_rule,
                    scale,
                    noise_key,
                )
            if is_lazy:
                for column in range(len(sparse)):
                    apply_lazy_updates(
                        sparse, column, steps.stop - step_counts[column], sparse_rule
                    )
                    step_counts[column] = steps.stop
            _add_scaled(result.coefficients[group], dense, 1 / stage_count)
            _add_scaled(result.coefficients[group][design.n_dense :], sparse, 1 / stage_count)
        group = take_next_task(queue)


@jit_kernel
def apply_full_batch_step(
    coefficients: np.ndarray,
    gradients: np.ndarray,
    columns: np.ndarray,
    schedule: EpochSchedule,
    losses: np.ndarray,
) -> None:
    """Add the penalty to `losses` (problem,), and take one step with precomputed `gradients`.

    `coefficients` and `gradients` have shape (group, column, output); `columns` lists all columns.
    """
    group_size = len(losses) // len(coefficients)
    output_count = coefficients.shape[2] // group_size
    for group in range(len(coefficients)):
        rule = _get_update_rule(schedule, group, np.int64(0), len(columns))
        for member in range(group_size):
            outputs = range(member * output_count, (member + 1) * output_count)
            losses[group * group_size + member] += compute_penalty(
                coefficients[group], rule, outputs
            )
        noise_key = draw_bits(draw_bits(schedule.key, group), np.int64(0))
        apply_proximal_step(coefficients[group], gradients[group], columns, rule, 1.0, noise_key)
