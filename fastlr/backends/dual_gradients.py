"""The dual gradients of many points on wide dense data, as one matrix product.

The points are zero outside a few columns. So their residuals come from a copy of those, and all of
X is multiplied only once, where a fused pass would multiply it three times.
"""

import numpy as np

from fastlr.backends.batches import iter_batches
from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend
from fastlr.interfaces import Problems
from fastlr.losses import Loss

_BLOCK_VALUE_COUNT = 1 << 19
_MAX_RESIDUAL_COUNT = 1 << 14  # of one point
_MAX_CENTRE = 100  # in scaled units: centring after the product loses this factor of accuracy


def can_multiply_residuals(backend: Backend, problems: Problems) -> bool:
    """Tell whether `compute_dual_gradients` supports these rows, and is accurate on them."""
    centre, scale = backend.scaling
    return (
        backend.is_in_memory
        and backend.resident_table.sparse is None
        and backend.resident_table.n_rows * problems.classes.size <= _MAX_RESIDUAL_COUNT
        and np.abs(centre * scale).max() <= _MAX_CENTRE
    )


def compute_dual_gradients(
    backend: Backend,
    selected: Backend,
    loss: Loss,
    problems: Problems,
    coefficients: np.ndarray,
    steps: np.ndarray,
) -> np.ndarray:
    """Return the loss's gradient plus ``H @ step`` on all columns of `backend`, for each point.

    `selected` is `backend` on some columns. `coefficients` and `steps` are for those, with shape
    (point, problem, output, column), and the result has the same axes.
    """
    assert isinstance(selected, MemoryBackend)
    table = backend.resident_table
    residuals = np.zeros((*coefficients.shape[:3], table.n_rows))
    for index, classes in enumerate(problems.classes):
        problem = problems.take([index])
        for batch in iter_batches(selected, problem):
            # Each pair of a point and a row is a row for `loss`.
            margins = batch.compute_raw_predictions(coefficients[:, index])
            raw_predictions = np.concatenate(margins, axis=1)
            changes = np.concatenate(steps[:, index] @ batch.X.T, axis=1)
            targets = np.tile(batch.compute_targets(problem), len(margins))
            curvatures, values = loss.factor_hessian(raw_predictions, changes[..., None])
            sums = loss.compute_gradient(raw_predictions, targets) + curvatures * values[..., 0]
            sums = sums.reshape(len(classes), len(margins), -1).swapaxes(0, 1)
            residuals[:, index][..., batch.indices] = batch.weights * sums
    residuals = residuals.reshape(-1, table.n_rows)
    gradients = np.empty((len(residuals), 1 + table.n_dense))
    gradients[:, 0] = totals = residuals.sum(axis=1)
    products = gradients[:, 1:]
    width = _BLOCK_VALUE_COUNT // table.n_rows
    for start in range(0, table.n_dense, width):
        columns = slice(start, start + width)
        block = residuals @ table.read_dense_rows(slice(None), columns)
        block -= totals[:, None] * backend.scaling.centre[columns]
        np.multiply(block, backend.scaling.scale[columns], out=products[:, columns])
    return gradients.reshape(*coefficients.shape[:3], -1)
