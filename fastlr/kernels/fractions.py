"""Validating and normalising rows of counts or probabilities, in one pass."""

import numpy as np

from fastlr.kernels.runtime import get_row, jit_kernel

SUM_TOLERANCE = 1e-4
"""The largest difference between 1 and the sum of a row of probabilities."""


@jit_kernel
def normalise_rows(
    values: np.ndarray, are_counts: bool, totals: np.ndarray, labels: np.ndarray
) -> int:
    """Divide each row of `values` (row, class) by its total, unless that is 0.

    `labels` receives the class of each row's smallest positive value. Returns the index of the
    first invalid row, which stays unchanged, or -1.
    """
    for index in range(len(values)):
        row = get_row(values, index)
        total = 0.0
        smallest = np.inf
        label = 0
        is_valid = True
        for k in range(len(row)):
            value = row[k]
            total += value
            is_valid &= (value >= 0) & (value == np.floor(value) if are_counts else value <= 1)
            candidate = value if value > 0 else np.inf
            label = k if candidate < smallest else label
            smallest = candidate if candidate < smallest else smallest
        if not (is_valid and (total < np.inf if are_counts else abs(total - 1) <= SUM_TOLERANCE)):
            return index
        totals[index] = total
        labels[index] = label
        divisor = total if total > 0 else 1.0
        for k in range(len(row)):
            row[k] /= divisor
    return -1
