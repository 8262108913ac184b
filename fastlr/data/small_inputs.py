"""Reading a few rows for a prediction, where the fixed cost of a `Table` would dominate.

Only plainly valid input is read here. For any other the result is None, and `read_columns` then
converts it, or raises the error.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.schema import Schema

_MAX_FRAME_ROW_COUNT = 32  # their cells may be read one at a time
_MAX_VALUE_COUNT = 20_000  # the kernel for small input takes no more
_NUMERIC_DTYPES = frozenset(map(np.dtype, "?bhilqBHILQefd"))
_IDENTITY_COLUMNS = np.empty((0, 0), np.int64)


class SmallInput(NamedTuple):
    """Rows with one entry per feature. NaN and infinity are not yet detected."""

    values: np.ndarray  # (row, feature): C-ordered float64; 1 for a known category
    columns: np.ndarray = (
        _IDENTITY_COLUMNS  # (row, feature): indices into coef_; empty if 0, 1, ...
    )


def read_small_input(X: Any, schema: Schema, handle_unknown: str) -> SmallInput | None:
    """Read a few rows of a NumPy array or a pandas frame that has the features of `schema`."""
    if type(X) is np.ndarray:
        is_plain = schema.names is None and not schema.levels and X.dtype in _NUMERIC_DTYPES
        if is_plain and _has_small_shape(X, schema):
            return SmallInput(np.array(X, np.float64, order="C"))
    elif type(X) is getattr(sys.modules.get("pandas"), "DataFrame", None):
        is_small = _has_small_shape(X, schema) and len(X) <= _MAX_FRAME_ROW_COUNT
        if is_small and schema.names is not None and X.columns.tolist() == schema.names.tolist():
            return _read_small_frame(X, schema, handle_unknown)
    return None


def _has_small_shape(X: Any, schema: Schema) -> bool:
    shape = X.shape
    return shape[1:] == (schema.n_features,) and 0 < shape[0] * shape[1] <= _MAX_VALUE_COUNT


def _read_small_frame(frame: Any, schema: Schema, handle_unknown: str) -> SmallInput | None:
    dtypes = _list_dtypes(frame)
    if not schema.levels:
        if not _NUMERIC_DTYPES.issuperset(dtypes):
            return None
        return SmallInput(np.array(frame.to_numpy(np.float64), order="C"))
    numeric_dtypes = (dtype for j, dtype in enumerate(dtypes) if j not in schema.levels)
    if not _NUMERIC_DTYPES.issuperset(numeric_dtypes):
        return None
    cells = _read_cells(frame)
    columns = schema.first_columns[None].repeat(len(cells), axis=0)
    for row, row_cells in enumerate(cells):
        for feature in schema.levels:
            value = row_cells[feature]
            if isinstance(value, float) and np.isnan(value):
                value = None
            elif not isinstance(value, (str, int, np.integer, np.bool_, type(None))):
                return None
            index = schema.find_level(feature, value)
            if index < 0 and handle_unknown == "error":
                return None
            row_cells[feature] = index >= 0
            columns[row, feature] += max(index, 0)
    return SmallInput(np.array(cells, np.float64), columns)


def _list_dtypes(frame: Any) -> list[Any]:
    """Return ``frame.dtypes``. Building that series would take half of a prediction's time."""
    try:
        return list(frame._mgr.get_dtypes())
    except AttributeError:  # the manager is private to pandas
        return list(frame.dtypes)


def _read_cells(frame: Any) -> list[list[Any]]:
    """Return the rows of a pandas `frame`, without converting integers to floats."""
    if len(frame) == 1 and (row := frame.iloc[0]).dtype == object:  # 5x faster on categories
        return [row.tolist()]
    return frame.to_numpy(object).tolist()
