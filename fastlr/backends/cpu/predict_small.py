"""Prediction for a few rows. The arguments are plain arrays, which are the quickest to pass."""

import numpy as np

from fastlr.backends.cpu.predict import allocate_results, compute_scores, write_results
from fastlr.interfaces import Prediction
from fastlr.kernels.runtime import jit_kernel, jit_scalar, make_readonly_view

MAX_PRODUCT_COUNT = 20_000
"""Of rows, features and outputs. Beyond it, the vectorised kernel repays its fixed cost."""

_SOFTMAX_WORKSPACE_ROWS = 3


@jit_scalar
def _sum_products(
    values: np.ndarray, columns: np.ndarray, row: int, coef: np.ndarray, stride: int
) -> float:
    """Return a row's product with every `stride`-th entry of `coef`, summed in order."""
    total = 0.0
    for feature in range(values.shape[1]):
        column = columns[row, feature] if len(columns) else feature
        total += values[row, feature] * coef[column * stride]
    return total


@jit_kernel
def _predict_small(
    values: np.ndarray,
    columns: np.ndarray,
    coef: np.ndarray,
    is_column_major: bool,
    intercept: np.ndarray,
    is_one_vs_rest: bool,
    kind: int,
    workspace: np.ndarray,
    results: np.ndarray,
    labels: np.ndarray,
) -> bool:
    """Fill `labels` or `results`, unless a margin is not finite. `coef` is flattened."""
    output_count = len(intercept)
    margins = workspace[:output_count]
    scores = workspace[output_count:-_SOFTMAX_WORKSPACE_ROWS]
    stride = output_count if is_column_major else 1
    for output in range(output_count):
        start = output if is_column_major else output * (len(coef) // output_count)
        for row in range(len(values)):
            margin = intercept[output] + _sum_products(values, columns, row, coef[start:], stride)
            if not abs(margin) < np.inf:
                return False
            margins[output, row] = margin
    compute_scores(scores, margins, is_one_vs_rest and kind >= Prediction.PROBABILITIES)
    write_results(results, labels, scores, kind, workspace[-_SOFTMAX_WORKSPACE_ROWS:])
    return True


def predict_small(
    rows: tuple[np.ndarray, np.ndarray],
    coef: np.ndarray,
    intercept: np.ndarray,
    is_one_vs_rest: bool,
    kind: Prediction,
) -> np.ndarray | None:
    """Return the result of `predict`, or None if `rows` are too many or a margin is not finite.

    `rows` are the values and column indices of a `SmallInput`. `coef`, of shape (output, column),
    and `intercept` are float64. The outputs are those of a binary, softmax or one-vs-rest model.
    """
    values, columns = rows
    output_count = len(coef)
    if values.size * output_count > MAX_PRODUCT_COUNT or not coef.flags.forc:
        return None
    class_count = max(output_count, 2)
    results, labels = allocate_results(kind, len(values), class_count, output_count)
    is_finite = _predict_small(
        values,
        columns,
        make_readonly_view(coef.ravel("K")),
        coef.flags.f_contiguous,
        intercept.copy(),  # contiguous and writable, for a single signature
        is_one_vs_rest,
        int(kind),
        np.empty((output_count + class_count + _SOFTMAX_WORKSPACE_ROWS, len(values))),
        results,
        labels,
    )
    if not is_finite:
        return None
    return labels if len(labels) else results
