"""Prediction in one pass over X: for each tile, the margins, the class scores and the result."""

from typing import NamedTuple

import numpy as np

from fastlr.backends.cpu import tiles
from fastlr.backends.cpu.layouts import erase_layout
from fastlr.backends.cpu.pairs import Voting, compute_pairwise_scores
from fastlr.backends.cpu.reduction_plan import choose_tile_height, estimate_row_cost
from fastlr.backends.cpu.rows import RowRanges, RowSelection
from fastlr.interfaces import Prediction, Problems
from fastlr.kernels.products import fill_zeros
from fastlr.kernels.runtime import (
    count_workers,
    get_row,
    jit_inline,
    jit_internal,
    jit_parallel,
    jit_unit,
    take_next_task,
)
from fastlr.kernels.stable import logistic, softmax_in_place

_TILES_PER_TASK = 32
_MAX_TILE_MARGINS = 1 << 20
_NO_VALUES = np.empty((0, 0))
_NO_LABELS = np.empty(0, np.int64)


class KernelModel(NamedTuple):
    """A fitted model in the form that the kernel reads, as a single group."""

    coefficients: tiles.KernelCoefficients
    problems: Problems
    n_classes: int


@jit_internal
def compute_scores(scores: np.ndarray, margins: np.ndarray, is_one_vs_rest: bool) -> None:
    """Set `scores` (class, row), whose softmax is the probabilities. Binary scores are (0, z)."""
    first_class = len(scores) - len(margins)
    fill_zeros(scores[:first_class])
    for output in range(len(margins)):
        source = get_row(margins, output)
        target = get_row(scores, output + first_class)
        for index in range(len(target)):
            target[index] = logistic(source[index])[2] if is_one_vs_rest else source[index]


@jit_unit
def _write_labels(labels: np.ndarray, scores: np.ndarray, max_scores: np.ndarray) -> None:
    """``labels = scores.argmax(axis=0)``. `max_scores` is workspace of shape (row,)."""
    for index in range(len(labels)):
        max_scores[index] = -np.inf
        labels[index] = 0
    for label in range(len(scores)):
        for index in range(len(labels)):
            score = get_row(scores, label)[index]
            is_larger = score > max_scores[index]
            labels[index] = label if is_larger else labels[index]
            max_scores[index] = score if is_larger else max_scores[index]


@jit_unit
def _write_transposed(result: np.ndarray, scores: np.ndarray) -> None:
    """``result = scores[-result.shape[1]:].T``."""
    first_class = len(scores) - result.shape[1]
    for column in range(result.shape[1]):
        for index in range(len(result)):
            result[index, column] = scores[column + first_class, index]


@jit_unit
def _subtract_logsumexp(scores: np.ndarray, terms: np.ndarray) -> None:
    """Subtract from `scores` (row, class) the `terms` max(z) and ``logsumexp(z) - max(z)``."""
    for term in range(2):  # separately, so that the largest score cancels exactly
        for index in range(len(scores)):
            for column in range(scores.shape[1]):
                scores[index, column] -= terms[term, index]


@jit_inline
def write_results(
    values: np.ndarray, labels: np.ndarray, scores: np.ndarray, kind: int, workspace: np.ndarray
) -> None:
    """Fill `labels` or `values` from `scores` (class, row). `workspace` has shape (3, >= row)."""
    if kind == Prediction.LABELS:
        _write_labels(labels, scores, get_row(workspace, 0))
        return
    if kind == Prediction.PROBABILITIES:
        softmax_in_place(scores, workspace)
    _write_transposed(values, scores)
    if kind == Prediction.LOG_PROBABILITIES:
        softmax_in_place(scores, workspace)
        _subtract_logsumexp(values, workspace)


@jit_parallel
def _predict_rows(
    worker: int,
    queue: np.ndarray,
    block: RowSelection,
    model: KernelModel,
    voting: Voting | None,
    kind: int,
    buffers: tiles.TileBuffers,
    values: np.ndarray,
    labels: np.ndarray,
    nan_flags: np.ndarray,
) -> None:
    """Fill `labels` or `values`. Set ``nan_flags[worker]`` to 0, or NaN for a non-finite margin."""
    row_count = len(block.order) or block.design.n_rows
    height = buffers.values.shape[1]
    ranges = RowRanges(0, row_count, 0, row_count)
    output_count = model.problems.classes.size
    is_one_vs_rest = len(model.problems.classes) > 1 and kind >= Prediction.PROBABILITIES
    task_size = height * _TILES_PER_TASK
    nan_flag = 0.0
    task = take_next_task(queue)
    while task * task_size < row_count:
        for start in range(task * task_size, min((task + 1) * task_size, row_count), height):
            tile = tiles.read_tile(
                block, ranges, start, row_count, buffers, worker, output_count == 1
            )
            stop = start + tile.row_count
            margins = tile.margins[:output_count]
            tiles.compute_margins(
                tile, margins, block, model.problems, model.coefficients, np.int64(0)
            )
            for index in range(margins.shape[1]):  # a NaN or infinity in a row reaches every margin
                nan_flag += 0.0 * get_row(margins, 0)[index]
            scores = tile.link.curvatures[: model.n_classes, : tile.row_count]
            if voting is None:
                compute_scores(scores, margins, is_one_vs_rest)
            else:
                compute_pairwise_scores(scores, margins, voting, worker)
            write_results(values[start:stop], labels[start:stop], scores, kind, tile.workspace)
        task = take_next_task(queue)
    nan_flags[worker] = nan_flag


def allocate_results(
    kind: Prediction, row_count: int, class_count: int, output_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `values` and `labels` of `write_results`. The one that is not needed is empty."""
    if kind == Prediction.LABELS:
        return _NO_VALUES, np.empty(row_count, np.int64)
    column_count = 1 if output_count == 1 and kind == Prediction.SCORES else class_count
    return np.empty((row_count, column_count)), _NO_LABELS


def predict(
    block: RowSelection,
    n_jobs: int | None,
    model: KernelModel,
    kind: Prediction,
    soft: bool = False,
) -> tuple[np.ndarray, bool]:
    """Return the predictions, and whether all margins were finite. `soft` selects soft voting.

    Class indices have shape (row,), binary scores (row, 1), and all other results (row, class).
    """
    row_count = len(block.order) or block.design.n_rows
    width = block.design.transform.shape[1]
    output_count = model.problems.classes.size
    height = min(
        row_count,
        choose_tile_height(width, output_count),
        max(1, _MAX_TILE_MARGINS // output_count),
    )
    task_count = -(-row_count // (height * _TILES_PER_TASK))
    worker_count = count_workers(
        n_jobs, task_count, row_count * output_count * estimate_row_cost(block)
    )
    voting = None
    if model.problems.is_pairwise:
        shape = (worker_count, model.n_classes * (model.n_classes + 1 if soft else 1), height)
        voting = Voting(soft, np.empty(shape))
    values, labels = allocate_results(kind, row_count, model.n_classes, output_count)
    nan_flags = np.zeros(worker_count)
    buffers = tiles.allocate_tile_buffers(
        worker_count, height, width, max(output_count, model.n_classes)
    )
    erased = erase_layout(block)
    _predict_rows(
        worker_count, erased, model, voting, int(kind), buffers, values, labels, nan_flags
    )
    return labels if len(labels) else values, sum(nan_flags.tolist()) == 0
