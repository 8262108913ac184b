"""Per-tile terms of the duality gap: Hessian-vector products and a compensated gradient.

A step changes the margins of a row by u, and to first order its probabilities to
``q_k = p_k (1 + t_k)`` with ``t_k = u_k - p @ u``. Summed over rows, ``x * s * (q - p)`` is the
Hessian times the step, and ``s * p @ t**2`` is the chi-squared divergence of q from p.
"""

import numpy as np

from fastlr.backends.cpu.links import LinkArrays, split_workspace
from fastlr.interfaces import MAX_SHRINKAGE
from fastlr.kernels.runtime import get_row, jit_internal, jit_scalar, jit_unit
from fastlr.kernels.sparse import CsrArrays, get_row_entries

COMPENSATED_SUM_COUNT = 5
"""Per output, with residuals r: the sum of ``r x``, its rounding error, and the sums of ``|r|``
where x != 0, of ``|r x|`` and of ``|r| x**2``. In those three, ``|r|`` is at least the curvature.
That always holds for a label. For a fraction, r is a difference of terms of that size."""


@jit_internal
def _linearise_binary(
    link: LinkArrays,
    step_margins: np.ndarray,
    output: int,
    weights: np.ndarray,
    residual_factor: float,
    is_soft: bool,
) -> tuple[float, float]:
    divergence = infeasible_count = 0.0
    for index in range(len(weights)):
        residual = link.margins[output, index]
        curvature = link.curvatures[output, index]
        change = get_row(step_margins, output)[index]
        product = curvature * change
        if is_soft:  # p falls by the fraction -(1 - p) u, or 1 - p by the fraction p u
            probability = link.probabilities[output, index]
            is_infeasible = (probability * change > MAX_SHRINKAGE) | (
                -product > MAX_SHRINKAGE * weights[index] * probability
            )
        elif (residual < 0) == (change > 0):  # the probability of the other class decreases
            is_infeasible = abs(product) > MAX_SHRINKAGE * abs(residual)
        else:
            is_infeasible = abs(residual * change) > MAX_SHRINKAGE * weights[index]
        infeasible_count += 1.0 if is_infeasible and curvature > 0 else 0.0
        divergence += product * change
        link.margins[output, index] = residual_factor * residual + product
    return divergence, infeasible_count


@jit_scalar
def _subtract_in_order(value: float, first: float, second: float) -> float:
    """Return ``(value - first) - second``, which the compiler may not reassociate."""
    return (value - first) - second


@jit_internal
def _linearise_softmax(
    link: LinkArrays,
    step_margins: np.ndarray,
    outputs: range,
    weights: np.ndarray,
    residual_factor: float,
) -> tuple[float, float]:
    # u is taken relative to that of the most probable class, whose t would otherwise cancel.
    max_probabilities, references, means, _ = split_workspace(link.workspace)
    for index in range(len(weights)):
        max_probabilities[index] = -1.0
        means[index] = 0.0
    for output in outputs:
        changes = get_row(step_margins, output)
        for index in range(len(weights)):
            probability = link.probabilities[output, index]
            is_largest = probability > max_probabilities[index]
            references[index] = changes[index] if is_largest else references[index]
            max_probabilities[index] = probability if is_largest else max_probabilities[index]
    for output in outputs:
        changes = get_row(step_margins, output)
        for index in range(len(weights)):
            means[index] += link.probabilities[output, index] * _subtract_in_order(
                changes[index], references[index], 0.0
            )
    divergence = infeasible_count = 0.0
    for output in outputs:
        changes = get_row(step_margins, output)
        for index in range(len(weights)):
            relative_change = _subtract_in_order(changes[index], references[index], means[index])
            mass = weights[index] * link.probabilities[output, index]
            infeasible_count += 1.0 if relative_change < -MAX_SHRINKAGE and mass > 0 else 0.0
            product = mass * relative_change
            divergence += product * relative_change
            link.margins[output, index] = residual_factor * link.margins[output, index] + product
    return divergence, infeasible_count


@jit_unit
def linearise_residuals(
    link: LinkArrays,
    step_margins: np.ndarray,
    outputs: range,
    weights: np.ndarray,
    residual_factor: float,
    is_soft: bool,
    scalars: np.ndarray,
) -> None:
    """Replace each residual r of one problem's `outputs` by ``residual_factor * r + s (q - p)``.

    `step_margins` holds u, with shape (output, row). Adds the divergence to ``scalars[0]``, and the
    count of infeasible probabilities to ``scalars[1]``. If `is_soft`, the targets are fractions,
    so that p does not follow from r.
    """
    if len(outputs) == 1:
        sums = _linearise_binary(
            link, step_margins, outputs.start, weights, residual_factor, is_soft
        )
    else:
        sums = _linearise_softmax(link, step_margins, outputs, weights, residual_factor)
    scalars[0] += sums[0]
    scalars[1] += sums[1]


@jit_scalar
def _add_compensated_term(
    sums: np.ndarray, output: int, column: int, value: float, residual: float, curvature: float
) -> None:
    """Add one entry of X to the sums of `output`, by Kahan's compensated summation."""
    first = COMPENSATED_SUM_COUNT * output
    previous = sums[first, column]
    term = value * residual
    sums[first, column] = total = previous + term
    sums[first + 1, column] += term - (total - previous)
    magnitude = max(abs(residual), curvature)
    sums[first + 2, column] += magnitude if value != 0 or column == 0 else 0.0
    sums[first + 3, column] += abs(value * magnitude)
    sums[first + 4, column] += value * magnitude * value


@jit_unit
def add_compensated_dense(
    sums: np.ndarray, values: np.ndarray, link: LinkArrays, column_count: int
) -> None:
    """Add a tile to `sums` of shape (5 * output, column). Column 0 counts every row."""
    for output in range(len(link.margins)):
        for index in range(len(values)):
            residual = link.margins[output, index]
            curvature = link.curvatures[output, index]
            for column in range(column_count):
                value = values[index, column]
                _add_compensated_term(sums, output, column, value, residual, curvature)


@jit_unit
def add_compensated_sparse(
    sums: np.ndarray,
    X: CsrArrays | None,
    rows: np.ndarray,
    link: LinkArrays,
    first_column: int,
) -> None:
    """Add sparse rows to `sums` of shape (5 * output, column), from `first_column` on."""
    if X is None:
        return
    for index in range(len(rows)):
        for entry in get_row_entries(X, rows[index]):
            column = first_column + np.int64(X.indices[entry])
            for output in range(len(link.margins)):
                residual = link.margins[output, index]
                curvature = link.curvatures[output, index]
                _add_compensated_term(sums, output, column, X.data[entry], residual, curvature)
