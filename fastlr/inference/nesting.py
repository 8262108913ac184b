"""Checking that one model's columns are linear combinations of another's, without keeping rows."""

from typing import NamedTuple, Self

import numpy as np
import scipy.linalg
import scipy.sparse

from fastlr.backends import Backend, find_weighted_rows, project_rows
from fastlr.inference.information import Information

_MAX_ROW_COUNT = 8192
_EXTRA_BUCKET_COUNT = 32  # beyond the columns: the degrees of freedom of a residual
_MAX_RESIDUAL = 1e-5  # relative; it allows for columns that were rounded to float32
_RANK_TOLERANCE = 1e-12


class ColumnSketch(NamedTuple):
    """The column space of a design, on a sample that depends only on how many rows have weight.

    If a model is nested in this one, its `probe` is a combination of these columns, and stays one
    under any linear `projection` of the rows.

    Attributes
    ----------
    projection : sparse array of shape (bucket, sampled row)
        Adds each row, times a random factor, to one bucket.
    columns : ndarray of shape (bucket, column)
        The projected columns.
    probe : ndarray of shape (sampled row,)
        A random combination of the whitened columns.
    labels : ndarray of shape (sampled row,)
    """

    projection: scipy.sparse.csc_array
    columns: np.ndarray
    probe: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_information(cls, backend: Backend, information: Information) -> Self:
        """Sketch the design of `backend`, whose columns `information` whitens."""
        rng = np.random.default_rng(0)
        rows = find_weighted_rows(backend)
        rows = np.sort(rng.choice(rows, min(len(rows), _MAX_ROW_COUNT), replace=False))
        column_count = information.gradient.shape[1]
        bucket_count = column_count + _EXTRA_BUCKET_COUNT
        indices = np.arange(len(rows))
        projection = scipy.sparse.csc_array(
            (rng.standard_normal(len(rows)), (indices % bucket_count, indices)),
            (bucket_count, len(rows)),
        )
        direction = information.inverse_factor[:column_count] @ rng.normal(size=information.rank)
        return cls(projection, *project_rows(backend, rows, projection, direction))

    def is_aligned(self, other: ColumnSketch) -> bool:
        """Tell whether the labels suggest that both have their rows in the same order."""
        return np.array_equal(self.labels, other.labels)

    def contains(self, other: ColumnSketch) -> bool:
        """Tell whether these columns span those of an aligned sketch."""
        norms = np.linalg.norm(self.columns, axis=0)
        columns = self.columns / np.where(norms > 0, norms, 1)
        probe = self.projection @ other.probe
        factors = scipy.linalg.lstsq(columns, probe, _RANK_TOLERANCE, lapack_driver="gelsy")[0]
        residual = probe - columns @ factors
        return bool(np.linalg.norm(residual) <= _MAX_RESIDUAL * np.linalg.norm(probe))
