"""Finding the rows of high leverage, which a uniform sample would miss or overweight.

A row's leverage is estimated by one random projection of its standardised dense columns, as in
Drineas, Magdon-Ismail, Mahoney and Woodruff (2012), but with the diagonal of the covariance.
"""

from dataclasses import replace

import numpy as np

from fastlr.backends.interface import Backend
from fastlr.backends.line_margins import compute_margins
from fastlr.backends.memory import MemoryBackend

_OUTLIER_FRACTION = 1 / 64
_MOMENT_ROW_COUNT = 512
_QUANTILE_ROW_COUNT = 20_000
_MAX_LIGHT_TAIL = 8  # standard deviations
_MIN_DEVIATION = 1e-3  # in scaled units, for a column that is constant in the rows of the moments


def mark_outliers(backend: Backend) -> Backend:
    """Return `backend` with the rows that each of its samples will keep.

    This takes a pass if a few rows show a dense column that is constant or has heavy tails.
    Otherwise, or if the rows are not in memory, it returns `backend` itself.
    """
    if not isinstance(backend, MemoryBackend) or backend.n_dense == 1 or len(backend.outliers):
        return backend
    rng = np.random.default_rng(0)
    values = np.empty((_MOMENT_ROW_COUNT, backend.n_dense - 1))
    rows = rng.integers(backend.n_rows, size=_MOMENT_ROW_COUNT)
    backend.scaling.transform_dense(backend.rows.table, rows, slice(values.shape[1]), values)
    means = values.mean(axis=0)
    deviations = values.std(axis=0)
    has_light_tails = (np.abs(values - means) < _MAX_LIGHT_TAIL * deviations).all()
    if has_light_tails and deviations.min() > _MIN_DEVIATION:
        return backend
    # Unequal magnitudes keep the outliers of duplicate columns from cancelling.
    factors = rng.choice([-1, 1], len(means)) * rng.uniform(0.5, 1.5, len(means))
    factors /= np.fmax(deviations, _MIN_DEVIATION)
    distances = np.abs(_project_rows(backend, np.nan_to_num([-means @ factors, *factors])))
    subset = distances[:: len(distances) // _QUANTILE_ROW_COUNT + 1]
    threshold = np.quantile(subset, 1 - _OUTLIER_FRACTION)
    return replace(backend, outliers=np.flatnonzero(distances > threshold))


def _project_rows(backend: MemoryBackend, dense_coefficients: np.ndarray) -> np.ndarray:
    """Return each row's margin, without its offset and its sparse columns."""
    coefficients = np.zeros((1, 1 + backend.rows.table.n_columns))
    coefficients[0, : backend.n_dense] = dense_coefficients
    return compute_margins(backend, coefficients).ravel()
