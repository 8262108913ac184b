"""The rows that a problem uses, and their labels, weights and offsets."""

from typing import NamedTuple

import numpy as np

from fastlr.backends.cpu.storage import DesignMatrix
from fastlr.interfaces import Problems
from fastlr.kernels.runtime import jit_inline, jit_internal, jit_unit


class MatrixArrays(NamedTuple):
    """A `TargetMatrix`. All arrays are empty if each row has only its label."""

    class_weights: np.ndarray  # (class,), or (2 * label,) with `bits`
    fractions: np.ndarray  # (row, class), or empty
    bits: np.ndarray  # (row, byte) uint8, or empty


class Targets(NamedTuple):
    """The data of each row besides X. Absent weights, offsets and folds are empty arrays."""

    labels: np.ndarray  # (row,) int32: class indices
    class_weights: np.ndarray  # (class,): the factor of each of `labels`
    weights: np.ndarray  # (row,)
    offsets: np.ndarray  # (row, class) or (row, 1)
    folds: np.ndarray  # (fold, row) uint8: the multiplicity of each row in each fold
    matrix: MatrixArrays


class RowSelection(NamedTuple):
    """Rows in memory, and a selection of them."""

    design: DesignMatrix
    targets: Targets
    order: np.ndarray  # the indices of the selected rows; empty selects all
    class_starts: np.ndarray  # (class + 1,), if `order` is sorted by class: where each begins


class RowRanges(NamedTuple):
    """A problem's rows as the concatenation of two ranges of `RowSelection.order`."""

    first_start: int
    first_length: int
    second_start: int
    row_count: int  # of both ranges


@jit_inline
def has_matrix(targets: Targets) -> bool:
    """Tell whether the loss reads `targets.matrix`, rather than the labels."""
    return len(targets.matrix.class_weights) > 0


@jit_internal
def get_row_ranges(block: RowSelection, problems: Problems, problem: int) -> RowRanges:
    """Return all selected rows, or those of a pair's two classes if they are sorted by class."""
    negative = problems.negative_classes[problem]
    if negative < 0 or not len(block.class_starts):
        row_count = len(block.order) if len(block.order) else block.design.n_rows
        return RowRanges(0, row_count, 0, row_count)
    starts = block.class_starts
    positive = problems.classes[problem, 0]
    negative_count = starts[negative + 1] - starts[negative]
    row_count = negative_count + starts[positive + 1] - starts[positive]
    return RowRanges(starts[negative], negative_count, starts[positive], row_count)


@jit_internal
def fill_row_indices(rows: np.ndarray, order: np.ndarray, ranges: RowRanges, start: int) -> None:
    """Fill `rows` with the indices into X of the rows in `ranges`, from position `start` on."""
    second_offset = ranges.second_start - ranges.first_length
    for index in range(len(rows)):
        is_in_first = index < ranges.first_length - start
        rows[index] = start + index + (ranges.first_start if is_in_first else second_offset)
    if len(order):
        for index in range(len(rows)):
            rows[index] = order[np.uint64(rows[index])]


@jit_internal
def gather_targets(
    labels: np.ndarray, weights: np.ndarray, targets: Targets, rows: np.ndarray, fold: int
) -> None:
    """Set the `labels` of `rows`, and ``weights = class weight * row weight * multiplicity``.

    A `fold` of -1 gives every row multiplicity 1.
    """
    for index in range(len(labels)):
        labels[index] = label = targets.labels[np.uint64(rows[index])]
        weights[index] = targets.class_weights[np.uint32(label)]
    if len(targets.weights):
        for index in range(len(labels)):
            weights[index] *= targets.weights[np.uint64(rows[index])]
    if fold >= 0:
        for index in range(len(labels)):
            weights[index] *= targets.folds[fold, np.uint64(rows[index])]


@jit_unit
def add_offsets(
    margins: np.ndarray,
    offsets: np.ndarray,
    rows: np.ndarray,
    problems: Problems,
    first_problem: int,
) -> None:
    """Add to `margins` (output, row) each output's class offset, less its negative class's."""
    for output in range(margins.shape[0]):
        member, position = divmod(output, problems.classes.shape[1])
        positive = min(problems.classes[first_problem + member, position], offsets.shape[1] - 1)
        negative = problems.negative_classes[first_problem + member]
        for index in range(margins.shape[1]):
            negative_offset = offsets[rows[index], negative] if negative >= 0 else 0.0
            margins[output, index] += offsets[rows[index], positive] - negative_offset
