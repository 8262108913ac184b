"""Columns of lists of numbers, such as embeddings: the features ``column[0]``, ``column[1]``, ...

Each library supplies the length of each list and all their elements as one flat array.
"""

__lazy_modules__ = ["pyarrow", "pyarrow.compute"]  # optional

import collections
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastlr.data.type_inference import is_missing_object
from fastlr.errors import Column, InputError, Row

_ELEMENT_NAME = re.compile(r"(.*)\[[0-9]+\]", re.DOTALL)
_TRANSPOSE_BLOCK_ROWS = 64  # so that the source rows stay in the cache


class FlatLists(NamedTuple):
    """The lists of one column."""

    lengths: np.ndarray  # (n_rows,); -1 for a null list
    elements: np.ndarray  # of the lists that are not null, in order

    def to_matrix(self, name: str, length: int | None) -> np.ndarray:
        """Return (n_rows, length), with NaN for nulls. By default the first list sets `length`."""
        is_valid = self.lengths >= 0
        length = length or int(self.lengths[is_valid.argmax()])
        if length < 0:
            raise InputError(
                t"Column {Column(name)} has only null lists, so their length is unknown. Cast it "
                t"to a fixed-size list, or drop it."
            )
        if (is_ragged := is_valid & (self.lengths != (length or -1))).any():
            row = int(is_ragged.argmax())
            raise InputError(
                t"Column {Column(name)} has a list of length {self.lengths[row]} at row "
                t"{Row(row)}, expected {length or 'at least 1'}. Lists must have one length."
            )
        values = self.elements.reshape(-1, length)
        if values.dtype.kind not in "biuf":  # decimals, or booleans with nulls
            values = values.astype(np.float64)
        if is_valid.all():
            return values
        matrix = np.full((len(is_valid), length), np.nan, np.result_type(np.float32, values.dtype))
        matrix[is_valid] = values
        return matrix


def count_list_lengths(feature_names: Iterable[str], column_names: Iterable[Any]) -> dict[str, int]:
    """Return the length of each column that a fitted model read as a list."""
    column_names = set(map(str, column_names))
    absent_names = (name for name in map(str, feature_names) if name not in column_names)
    matches = map(_ELEMENT_NAME.fullmatch, absent_names)
    return collections.Counter(match[1] for match in matches if match and match[1] in column_names)


def find_source_columns(feature_names: Iterable[str], column_names: Collection[str]) -> list[str]:
    """Return the columns that hold a fitted model's features: "v" for "v[0]" and "v[1]"."""
    present = set(column_names)
    sources: dict[str, None] = {}
    for name in feature_names:
        match = name not in present and _ELEMENT_NAME.fullmatch(name)
        sources[match[1] if match and match[1] in present else name] = None
    return list(sources)


def is_number_list_type(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is an Arrow list of numbers, booleans or nulls."""
    types = pa.types
    if dtype.num_fields != 1 or not hasattr(dtype, "value_type"):
        return False
    checks = (
        types.is_integer,
        types.is_floating,
        types.is_boolean,
        types.is_decimal,
        types.is_null,
    )
    return any(check(dtype.value_type) for check in checks)


def flatten_arrow_lists(array: Any) -> FlatLists:
    """Flatten an Arrow array of lists, or of nulls, without a copy if it has a single chunk."""
    if not is_number_list_type(array.type):
        return _make_null_lists(len(array))
    lengths = pc.list_value_length(array).fill_null(-1).to_numpy()
    return FlatLists(lengths, pc.list_flatten(array).to_numpy(zero_copy_only=False))


def _make_null_lists(row_count: int) -> FlatLists:
    return FlatLists(np.full(row_count, -1), np.empty(0, np.float32))


def _flatten_polars_lists(series: Any) -> FlatLists:
    lengths = (series.arr if hasattr(series.dtype, "size") else series.list).len()
    return FlatLists(
        lengths.cast(int).fill_null(-1).to_numpy(), series.drop_nulls().explode().to_numpy()
    )


def _flatten_pandas_lists(series: Any) -> FlatLists | None:
    """Return None unless the first value that is not null is a list of numbers."""
    if hasattr(series.dtype, "pyarrow_dtype"):
        return flatten_arrow_lists(series.array.__arrow_array__())
    items = series.to_numpy()
    first = next((item for item in items if not _is_null_object(item)), None)
    if not isinstance(first, list | np.ndarray):
        return None
    is_valid = series.notna().to_numpy()
    lengths = np.full(len(items), -1)
    try:
        lengths[is_valid] = list(map(len, items[is_valid]))
        elements = np.concatenate(items[is_valid])
        if elements.dtype == object:  # None among the numbers
            elements = elements.astype(np.float64)
    except TypeError, ValueError:
        return None
    is_numeric = elements.ndim == 1 and elements.dtype.kind in "biuf"
    return FlatLists(lengths, elements) if is_numeric else None


def _is_null_object(item: Any) -> bool:
    return not isinstance(item, list | np.ndarray) and is_missing_object(item)


def _find_list_candidates(frame: Any) -> list[int]:
    """Return the indices of the columns whose type can hold lists of numbers."""
    native = frame.to_native()
    if frame.implementation.is_pyarrow():
        flags = map(is_number_list_type, native.schema.types)
    elif frame.implementation.is_polars():
        flags = map(_is_polars_number_list, native.dtypes)
    else:
        flags = map(_can_hold_number_lists, native.dtypes)
    return [index for index, flag in enumerate(flags) if flag]


def _is_polars_number_list(dtype: Any) -> bool:
    inner = getattr(dtype, "inner", None)
    return inner is not None and (inner.is_numeric() or str(inner) in ("Boolean", "Null"))


def _can_hold_number_lists(dtype: Any) -> bool:
    if hasattr(dtype, "pyarrow_dtype"):
        return is_number_list_type(dtype.pyarrow_dtype)
    return isinstance(dtype, np.dtypes.ObjectDType)


def _read_matrix(column: Any, fitted_length: int | None) -> np.ndarray | None:
    """Read a narwhals series of lists. Return None if it holds other values."""
    lists: FlatLists | None = None
    native = column.to_native()
    if fitted_length and column.null_count() == len(column):
        lists = _make_null_lists(len(column))
    elif column.implementation.is_pyarrow():
        lists = flatten_arrow_lists(native) if is_number_list_type(native.type) else None
    elif column.implementation.is_polars():
        lists = _flatten_polars_lists(native) if _is_polars_number_list(native.dtype) else None
    elif _can_hold_number_lists(native.dtype):
        lists = _flatten_pandas_lists(native)
    if lists is None:
        return None
    return lists.to_matrix(str(column.name), fitted_length or getattr(column.dtype, "size", None))


def expand_list_columns(frame: Any, feature_names: np.ndarray | None) -> tuple[Any, dict[str, int]]:
    """Replace each list column of a narwhals frame by a column per element.

    Also return the length of each list column, by name. The `feature_names` of a fitted model give
    the lengths, also where all lists are null.
    """
    names = frame.columns
    candidates = set(_find_list_candidates(frame))
    fitted_lengths = {}
    if feature_names is not None and names != (expected := feature_names.tolist()):
        fitted_lengths = count_list_lengths(expected, names)
        candidates.update(index for index, name in enumerate(names) if str(name) in fitted_lengths)
    if not (candidates and len(frame)):
        return frame, {}
    lengths = {}
    pieces = []
    start = 0
    for index in sorted(candidates):
        name = str(names[index])
        matrix = _read_matrix(frame.get_column(names[index]), fitted_lengths.get(name))
        if matrix is not None:
            lengths[name] = matrix.shape[1]
            pieces += [frame[:, start:index], _make_frame(frame, name, matrix)]
            start = index + 1
    if not pieces:
        return frame, {}
    pieces.append(frame[:, start:])
    return nw.concat([piece for piece in pieces if piece.columns], how="horizontal"), lengths


def _make_frame(template: Any, name: str, matrix: np.ndarray) -> Any:
    """Return the columns of `matrix` as a frame of the same library as `template`."""
    names = [f"{name}[{index}]" for index in range(matrix.shape[1])]
    if matrix.dtype == np.float16:
        matrix = matrix.astype(np.float32)
    if template.implementation.is_pandas_like():
        native = template.to_native()
        return nw.from_native(type(native)(matrix, native.index, names, copy=False))
    columns = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), _TRANSPOSE_BLOCK_ROWS):
        rows = slice(start, start + _TRANSPOSE_BLOCK_ROWS)
        columns[:, rows] = matrix[rows].T
    return nw.from_dict(dict(zip(names, columns, strict=True)), backend=template.implementation)
