"""Converting X to a `Table`: numbers mostly without copies, categories one-hot and sparse."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from sklearn.utils import check_array

from fastlr.data.columns import (
    CategoricalColumn,
    expand_frame,
    get_feature_names,
    read_categories,
    read_column,
    to_levels,
)
from fastlr.data.device_table import DeviceTable
from fastlr.data.devices import detach_array, is_foreign_array, is_on_device, to_host
from fastlr.data.nulls import find_missing
from fastlr.data.schema import Schema, mark_column
from fastlr.data.schema_builder import SchemaBuilder
from fastlr.data.table import Table
from fastlr.data.type_inference import DATE_ADVICE
from fastlr.errors import Column, InputError, Parameter, Row
from fastlr.interfaces import COLUMN_DTYPES
from fastlr.kernels import sparse as checks

_FLOAT_DTYPES = COLUMN_DTYPES[:2]
_MAX_COPIED_ROWS = 4000  # up to here, copying a pandas frame is faster than accessing its columns


def read_table(X: Any) -> Table:
    """Validate an array, sparse matrix or frame, and encode its categories by their own levels."""
    table = read_columns(to_host(X))
    return encode_categories(table, SchemaBuilder.from_table(table).build_schema(), "error")


def read_columns(X: Any, schema: Schema | None = None) -> Table:
    """Validate X, and leave its categories unencoded. A `schema` decides which columns are such."""
    is_matrix = isinstance(X, np.ndarray) or scipy.sparse.issparse(X)
    frame, list_lengths = (None, {}) if is_matrix else expand_frame(X, schema)
    if frame is not None:
        table = _read_frame(frame, schema)
        table.list_lengths = list_lengths
        return table
    if schema is not None and schema.levels:
        raise InputError(
            "The model was fitted with categorical columns, so X must be a data frame with the "
            f"same columns, not {type(X).__name__}."
        )
    return _read_sparse_matrix(X) if scipy.sparse.issparse(X) else _read_dense_matrix(X)


def _get_lossless_float(dtype: np.dtype[Any]) -> Any:
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def to_kernel_column(values: np.ndarray) -> np.ndarray:
    """Return a contiguous column of a dtype that the kernels read."""
    if values.dtype == bool:
        values = values.view(np.uint8)
    dtype = values.dtype if values.dtype in COLUMN_DTYPES else _get_lossless_float(values.dtype)
    return np.ascontiguousarray(values, dtype)


def _convert_to_numbers(X: Any) -> np.ndarray:
    """Call ``check_array``, with NaN for masked entries and for ``pandas.NA``."""
    if isinstance(X, (list, tuple)) and any(map(np.ma.is_masked, X)):
        X = np.ma.stack(X)
    if np.ma.is_masked(X):
        X = X.astype(np.float64).filled(np.nan)
    try:
        return check_array(X, ensure_all_finite=False, input_name="X")
    except ValueError as error:
        if not str(error).startswith("could not convert string to float"):
            raise
        raise InputError(
            f"X holds text: {error}. Only a data frame may have categorical columns. In a "
            "pipeline, set_output(transform='pandas') keeps the frame."
        ) from error
    except TypeError:  # the search below is too slow to run first
        objects = np.array(X, object)
        if not (is_missing := find_missing(objects)).any():
            raise
    objects[is_missing] = np.nan
    return check_array(objects, ensure_all_finite=False, input_name="X")


def _read_dense_matrix(X: Any) -> Table:
    """Validate an array on a device, or anything that NumPy can convert to a numeric matrix."""
    if not (type(X) is np.ndarray and X.ndim == 2 and X.dtype in _FLOAT_DTYPES and X.size):
        if is_on_device(X):
            return DeviceTable.from_array(X)
        X = _convert_to_numbers(to_host(detach_array("X", X) if is_foreign_array(X) else X))
        if X.dtype.kind in "Mm":
            raise InputError(f"X holds dates or times. {DATE_ADVICE}")
    if X.flags.f_contiguous and not X.flags.c_contiguous:
        return Table([to_kernel_column(column) for column in X.T], None, *X.shape)
    if not (X.dtype in _FLOAT_DTYPES and X.flags.c_contiguous and X.flags.aligned):
        X = np.array(X, _get_lossless_float(X.dtype), order="C")
    return Table(X, None, *X.shape)


def _read_sparse_matrix(X: Any) -> Table:
    """Validate a SciPy sparse matrix or array of any format, without modifying it."""
    if X.ndim != 2 or 0 in X.shape or X.dtype.kind not in "biuf":
        check_array(X, accept_sparse=True, ensure_all_finite=False, input_name="X")
    if X.format not in ("csr", "csc"):
        entries = X.tocoo()  # the constructor below checks the indices
        values = entries.data.astype(_get_lossless_float(X.dtype), copy=False)
        X = scipy.sparse.coo_array((values, entries.coords), shape=X.shape).tocsr()
    if X.dtype not in _FLOAT_DTYPES:
        X = copy.copy(X)  # X.astype would use the indices unchecked, and sort them in place
        X.data = X.data.astype(_get_lossless_float(X.dtype))
    if _check_sparse_structure(X) == checks.DUPLICATE_ENTRIES:
        X = type(X)((X.data, X.indices, X.indptr), shape=X.shape, copy=True)
        X.sum_duplicates()
    return Table(np.empty((X.shape[0], 0)), X.tocsr(), X.shape[0], 0)


def _check_sparse_structure(matrix: Any) -> int:
    """Reject a malformed CSR or CSC matrix: neither SciPy nor the kernels check bounds."""
    n_major, n_minor = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
    status = checks.INVALID_INDPTR
    if matrix.indptr.shape == (n_major + 1,) and matrix.indices.dtype.kind == "i":
        status = checks.validate_csr(
            checks.CsrArrays.from_matrix(matrix), n_minor, np.empty(n_minor, np.int64)
        )
    if status == checks.INVALID_INDPTR:
        raise InputError(
            f"X is a malformed sparse matrix: indptr must hold {n_major + 1} non-decreasing "
            "integers from 0 to the number of stored values."
        )
    if status == checks.INVALID_INDICES:
        raise InputError(f"X is a malformed sparse matrix: an index is outside 0..{n_minor - 1}.")
    return int(status)


def _read_frame(frame: Any, schema: Schema | None) -> Table:
    n_rows, n_features = frame.shape
    if not (n_rows and n_features):
        return _read_dense_matrix(np.empty(frame.shape))  # raises scikit-learn's error
    names = get_feature_names(frame)
    if schema is not None:
        schema.require_names(names)
    if (schema is None or not schema.levels) and (table := _read_pandas_matrix(frame)) is not None:
        table.names = names
        return table
    if schema is not None:
        schema.require_feature_count(n_features)
    columns = list(_iter_columns(frame, schema))
    categories = {j: c for j, c in enumerate(columns) if isinstance(c, CategoricalColumn)}
    dense = [to_kernel_column(c) for c in columns if not isinstance(c, CategoricalColumn)]
    return Table(dense or np.empty((n_rows, 0)), None, n_rows, len(dense), names, {}, categories)


def _iter_columns(frame: Any, schema: Schema | None) -> Iterator[np.ndarray | CategoricalColumn]:
    """Read each column. pandas' NumPy columns skip narwhals, which would triple their time."""
    is_pandas = frame.implementation.is_pandas()
    columns = (each for _, each in frame.to_native().items()) if is_pandas else frame.iter_columns()
    for feature, column in enumerate(columns):
        is_categorical = schema is not None and feature in schema.levels
        if is_pandas and not is_categorical and _is_numpy_number(column.dtype):
            yield column.to_numpy()
            continue
        series = nw.from_native(column, series_only=True) if is_pandas else column
        if is_categorical:
            yield read_categories(series)
        else:
            yield read_column(series) if schema is None else _read_numbers(series)


def _is_numpy_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _read_pandas_matrix(frame: Any) -> Table | None:
    """Read a numeric pandas frame as one matrix. Return None if reading by column is better."""
    if not frame.implementation.is_pandas():
        return None
    native = frame.to_native()
    dtypes = set(native.dtypes)
    if all(dtype.kind in "biuf" and getattr(dtype, "fill_value", None) == 0 for dtype in dtypes):
        return _read_sparse_matrix(native.sparse.to_coo())
    if not all(map(_is_numpy_number, dtypes)):
        return None
    if len(native) <= _MAX_COPIED_ROWS:
        return _read_dense_matrix(native.to_numpy(np.result_type(np.float32, *dtypes)))
    is_row_major = len(dtypes) == 1 and not native.iloc[:, 0].to_numpy().flags.c_contiguous
    return _read_dense_matrix(native.to_numpy()) if is_row_major else None


def _read_numbers(column: Any) -> np.ndarray:
    """Read a column that was numeric in the fit."""
    result = read_column(column)
    if not isinstance(result, CategoricalColumn):
        return result
    if len(codes := result.codes[result.codes >= 0]):
        raise InputError(
            t"Column {Column(column.name)} was numeric in the fit, but now holds text or "
            t"categories, such as {result.values[codes[0]]!r}. Convert it to numbers."
        )
    return np.full(len(column), np.nan)


def encode_categories(
    table: Table, schema: Schema, handle_unknown: str, is_dropped: np.ndarray | None = None
) -> Table:
    """One-hot encode `table.categories` as a CSR matrix, with one entry per row and feature.

    Rows that are `is_dropped` may hold unknown categories.
    """
    if not table.categories:
        return table
    n_rows = table.n_rows
    features = sorted(schema.levels)
    starts = np.cumsum([0, *(len(schema.levels[feature]) for feature in features)])
    index_dtype = np.int32 if max(n_rows * len(features), starts[-1]) < 2**31 else np.int64
    indices = np.empty((n_rows, len(features)), index_dtype)
    data = np.ones(indices.shape, np.float32)
    for entry, feature in enumerate(features):
        codes, values, _ = table.categories[feature]
        if len(values) > n_rows:  # look up the rows' values, not every level of the dtype
            values = np.where(codes < 0, np.array(None), values[codes])
            codes = np.arange(n_rows)
        levels = [*to_levels(values), None]  # code -1 selects the missing category
        found = schema.find_levels(feature, levels)
        indices[:, entry] = (np.maximum(found, 0) + starts[entry]).astype(index_dtype)[codes]
        # The missing category is usually absent from both the schema and the rows.
        if found[:-1].min(initial=0) < 0 or (found[-1] < 0 and codes.min() < 0):
            is_unknown = (found < 0)[codes]
            is_invalid = is_unknown if is_dropped is None else is_unknown & ~is_dropped
            if handle_unknown == "error" and is_invalid.any():
                row = int(is_invalid.argmax())
                raise _make_level_error(levels[codes[row]], row, mark_column(schema.names, feature))
            data[is_unknown, entry] = 0
    indptr = np.arange(0, indices.size + 1, len(features), dtype=index_dtype)
    sparse = scipy.sparse.csr_array((data.ravel(), indices.ravel(), indptr), (n_rows, starts[-1]))
    return replace(table, sparse=sparse, levels=schema.levels, categories={})


def _make_level_error(level: Any, row: int, column: Column) -> InputError:
    category = "a missing category" if level is None else f"the category {level!r}"
    return InputError(
        t"Column {column} holds {category}, first at row {Row(row)}, which was not seen in the "
        t"fit. Set {Parameter('handle_unknown', 'ignore')} to score unknown categories as 0."
    )
