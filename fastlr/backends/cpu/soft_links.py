"""The loss and its derivatives for rows that hold a `TargetMatrix` in place of a label.

A row has the mass ``m_k = weight * class weight * fraction`` in class k. Its weight is
``s = sum(m)``, its loss ``-sum(m log(p))``, and its residuals ``s p - m``. Those are computed as
``p (s - m) - (1 - p) m``, where neither difference is formed by a subtraction that could cancel.
"""

import numpy as np

from fastlr.backends.cpu.links import LinkArrays, split_workspace, sum_other_terms
from fastlr.backends.cpu.rows import MatrixArrays
from fastlr.kernels.runtime import get_row, jit_internal, jit_unit
from fastlr.kernels.stable import exponentiate, log1p_positive, logistic


@jit_internal
def _gather_binary_masses(
    negatives: np.ndarray,
    positives: np.ndarray,
    matrix: MatrixArrays,
    rows: np.ndarray,
    positive_class: int,
    negative_class: int,
) -> None:
    """Set the masses per unit of weight. A `negative_class` of -1 stands for all other classes."""
    class_weights, fractions, bits = matrix
    if len(bits):
        byte = np.uint64(positive_class >> 3)
        negative_weight = class_weights[2 * positive_class]
        positive_weight = class_weights[2 * positive_class + 1]
        for index in range(len(positives)):
            value = np.float64((bits[np.uint64(rows[index]), byte] >> (positive_class & 7)) & 1)
            negatives[index] = negative_weight * (1.0 - value)
            positives[index] = positive_weight * value
        return
    positive = np.uint64(positive_class)
    negative = np.uint64(1 - positive_class if len(class_weights) == 2 else negative_class)
    if negative < len(class_weights):
        for index in range(len(positives)):
            row = np.uint64(rows[index])
            negatives[index] = class_weights[negative] * fractions[row, negative]
            positives[index] = class_weights[positive] * fractions[row, positive]
        return
    for index in range(len(positives)):
        values = get_row(fractions, rows[index])
        total = 0.0
        for k in range(len(values)):
            mass = class_weights[k] * values[k]
            total += 0.0 if k == positive_class else mass
        negatives[index] = total
        positives[index] = class_weights[positive] * values[positive]


@jit_unit
def apply_soft_binary_link(
    link: LinkArrays,
    output: int,
    weights: np.ndarray,
    matrix: MatrixArrays,
    rows: np.ndarray,
    positive_class: int,
    negative_class: int,
) -> float:
    """Set the derivatives and p of one output, replace `weights` by s, and return the loss."""
    negatives, positives, _, _ = split_workspace(link.workspace)
    _gather_binary_masses(
        negatives, positives[: len(weights)], matrix, rows, positive_class, negative_class
    )
    margins = get_row(link.margins, output)
    curvatures = get_row(link.curvatures, output)
    probabilities = get_row(link.probabilities, output)
    loss = 0.0
    for index in range(len(weights)):
        negative = weights[index] * negatives[index]
        positive = weights[index] * positives[index]
        margin = margins[index]
        larger, smaller, log_larger = logistic(abs(margin))
        probability = smaller if margin < 0 else larger
        complement = larger if margin < 0 else smaller
        weights[index] = total = negative + positive
        loss += (positive if margin < 0 else negative) * abs(margin) - total * log_larger
        margins[index] = probability * negative - complement * positive
        curvatures[index] = total * larger * smaller
        probabilities[index] = probability
    return loss


@jit_internal
def _gather_softmax_masses(
    masses: np.ndarray,
    minor_masses: np.ndarray,
    weights: np.ndarray,
    matrix: MatrixArrays,
    rows: np.ndarray,
    classes: np.ndarray,
    max_masses: np.ndarray,
) -> None:
    """Set `masses` (output, row), and their sums: `weights`, and without each row's largest."""
    for index in range(len(weights)):
        minor_masses[index] = 0.0
        max_masses[index] = 0.0
    for output in range(len(classes)):
        k = np.uint64(classes[output])
        class_weight = matrix.class_weights[k]
        values = get_row(masses, output)
        for index in range(len(weights)):
            values[index] = matrix.fractions[np.uint64(rows[index]), k]
        for index in range(len(weights)):
            values[index] = mass = class_weight * weights[index] * values[index]
            largest = max_masses[index]
            minor_masses[index] += largest if mass > largest else mass
            max_masses[index] = mass if mass > largest else largest
    for index in range(len(weights)):
        weights[index] = max_masses[index] + minor_masses[index]


@jit_unit
def apply_soft_softmax_link(
    link: LinkArrays,
    first_output: int,
    weights: np.ndarray,
    matrix: MatrixArrays,
    rows: np.ndarray,
    classes: np.ndarray,
) -> float:
    """Set the derivatives of one output per class, replace `weights` by s, and return the loss."""
    outputs = slice(first_output, first_output + len(classes))
    margins = link.margins[outputs, : len(weights)]
    curvatures = link.curvatures[outputs]
    probabilities = link.probabilities[outputs]  # holds the masses until the last loop
    minor_masses, max_margins, tails, normalisers = split_workspace(link.workspace)
    _gather_softmax_masses(probabilities, minor_masses, weights, matrix, rows, classes, tails)
    for output in range(len(classes)):  # `exponentiate` overwrites the margins
        for index in range(len(weights)):
            get_row(curvatures, output)[index] = get_row(margins, output)[index]
    exponentiate(margins, max_margins, tails, normalisers)
    loss = 0.0
    for index in range(len(weights)):
        loss += weights[index] * log1p_positive(tails[index])
        normalisers[index] = 1.0 / (1.0 + tails[index])
    for output in range(len(classes)):
        masses = get_row(probabilities, output)
        values = get_row(curvatures, output)
        for index in range(len(weights)):
            loss += masses[index] * (max_margins[index] - values[index])
        terms = get_row(margins, output)
        for index in range(len(weights)):
            probability = terms[index] * normalisers[index]
            complement = sum_other_terms(tails[index], terms[index]) * normalisers[index]
            mass = masses[index]
            minor_mass = minor_masses[index]
            total = weights[index]
            others = minor_mass if mass > minor_mass else total - mass
            terms[index] = probability * others - complement * mass
            values[index] = total * probability * complement
            masses[index] = probability
    return loss
