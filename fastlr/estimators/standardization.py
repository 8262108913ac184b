"""The weighted moments behind ``standardize=True`` and the ranking of a path's columns."""

import numpy as np

from fastlr.backends import Backend
from fastlr.data import Schema
from fastlr.solvers import Moments

# Both are ratios of a variance to the squared distance from the mean to the centre of the sums.
_MIN_ACCURATE_RATIO = 1e-3  # below it, cancellation has cost three digits of the variance
_MAX_CONSTANT_RATIO = 1e-9  # below it, the variance is a rounding error


def compute_exact_moments(backend: Backend) -> Moments:
    """Return the moments of all rows, with a variance of exactly 0 for a constant column.

    Columns whose mean is far from the backend's centre take a second pass, centred at their mean.
    """
    moments = Moments.from_backend(backend)
    if not np.isfinite(moments.variance).all():
        backend.raise_non_finite_error()
    centre = backend.scaling.centre
    is_inaccurate = moments.variance < _MIN_ACCURATE_RATIO * (moments.mean - centre) ** 2
    if not is_inaccurate.any():
        return moments
    centre = np.where(is_inaccurate, moments.mean, centre)
    _, _, mean, variance = Moments.from_backend(backend.with_centre(centre))
    variance[variance < _MAX_CONSTANT_RATIO * (mean - centre) ** 2] = 0
    return moments._replace(mean=mean, variance=variance)


def compute_column_deviations(backend: Backend) -> np.ndarray:
    """Return the columns' standard deviations in the order of ``coef_``, from one pass."""
    with np.errstate(over="ignore"):
        return backend.schema.to_user(np.sqrt(Moments.from_backend(backend).variance))


def compute_penalty_scales(moments: Moments, schema: Schema) -> np.ndarray:
    """Return the standard deviations, or 1 for levels, indicators and constant columns."""
    scales = np.sqrt(moments.variance)
    numeric_count = schema.n_features - len(schema.levels)
    columns = np.arange(len(scales)) if schema.used_columns is None else schema.used_columns
    return np.where((columns < numeric_count) & (scales > 0), scales, 1.0)
