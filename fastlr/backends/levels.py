"""The levels of the categorical features that occur in the rows."""

import numpy as np

from fastlr.backends.interface import Backend
from fastlr.backends.memory import MemoryBackend


def find_observed_columns(backend: Backend) -> np.ndarray:
    """Return a mask, in internal order, of the dense columns and the sparse ones with an entry.

    Rows of weight 0 count, unless they were dropped for their missing values.
    """
    return np.any(list(backend.map(_find_observed_columns)), axis=0)


def _find_observed_columns(partition: MemoryBackend) -> np.ndarray:
    table = partition.rows.table
    is_dropped = partition.rows.is_dropped
    matrix = table.sparse if is_dropped is None else table.sparse[~is_dropped]
    is_observed = np.arange(table.n_columns) < table.n_dense
    is_observed[table.n_dense + matrix.indices[matrix.data != 0]] = True
    return is_observed
