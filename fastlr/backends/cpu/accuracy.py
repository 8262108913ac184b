"""The accuracy of the margins of one tile, which SGD records in its history."""

import numpy as np

from fastlr.backends.cpu.rows import MatrixArrays, Targets, has_matrix
from fastlr.backends.cpu.tiles import Tile
from fastlr.kernels.runtime import jit_inline, jit_unit


@jit_inline
def _predict_class(margins: np.ndarray, index: int, classes: np.ndarray) -> int:
    """Return the class of the largest margin of row `index`."""
    best = 0
    for output in range(1, len(margins)):
        best = output if margins[output, index] > margins[best, index] else best
    # The first output, which is the only one of a binary problem, needs no division.
    return classes[divmod(best, classes.shape[1])] if best else classes[0, 0]


@jit_unit
def _sum_correct_masses(
    tile: Tile, matrix: MatrixArrays, classes: np.ndarray, negative_class: int
) -> float:
    """Return the rows' total mass in their predicted classes; for many labels, its mean."""
    total = 0.0
    for index in range(tile.row_count):
        row = tile.rows[index]
        mass = 0.0
        if len(matrix.bits):
            for output in range(len(classes)):
                label = classes[output, 0]
                value = np.int64(matrix.bits[row, label >> 3] >> (label & 7)) & 1
                is_correct = value == (tile.margins[output, index] > 0)
                mass += is_correct * matrix.class_weights[2 * label + value] / len(classes)
        else:
            is_predicted = len(tile.margins) > 1 or tile.margins[0, index] > 0
            label = _predict_class(tile.margins, index, classes)
            label = label if is_predicted else max(negative_class, 0)
            mass = matrix.class_weights[label] * matrix.fractions[row, label]
        total += tile.weights[index] * mass
    return total


@jit_inline
def sum_correct_weights(
    tile: Tile, targets: Targets, classes: np.ndarray, negative_class: int
) -> float:
    """Return the total weight of the correctly classified rows. `classes` is (problem, output)."""
    if has_matrix(targets):
        return _sum_correct_masses(tile, targets.matrix, classes, negative_class)
    total = 0.0
    for index in range(tile.row_count):
        label = _predict_class(tile.margins, index, classes)
        is_predicted = len(tile.margins) > 1 or tile.margins[0, index] > 0
        total += tile.weights[index] * ((tile.labels[index] == label) == is_predicted)
    return total
