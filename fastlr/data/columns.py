"""The columns of a pandas, polars or Arrow frame, as numbers or as integer-coded categories."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from fastlr.data.list_columns import expand_list_columns
from fastlr.data.schema import Schema
from fastlr.data.type_inference import DATE_ADVICE
from fastlr.errors import Column, InputError

# Results of pandas.api.types.infer_dtype.
_NUMBER_KINDS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean")
_DATE_KINDS = ("date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period")
_UNNAMED_INDEX_PREFIXES = ("__index_level_", "__null_dask_index__")


class CategoryKind(IntEnum):
    """What a column's dtype declares about its categories."""

    TEXT = 0  # nothing
    UNORDERED = 1
    ORDERED = 2  # the dtype gives the order of the levels


class CategoricalColumn(NamedTuple):
    """A dictionary-encoded column."""

    codes: np.ndarray  # (n_rows,) indices into `values`; -1 for a missing category
    values: np.ndarray
    kind: CategoryKind


def to_frame(X: Any, schema: Schema | None = None) -> Any:
    """Return the frame of `expand_frame`."""
    return expand_frame(X, schema)[0]


def expand_frame(X: Any, schema: Schema | None) -> tuple[Any, dict[str, int]]:
    """Return X as a narwhals frame, or None if it is no data frame, and its lists' lengths by name.

    Stored index columns are dropped, and list columns are expanded. `schema` is that of a fitted
    model.
    """
    feature_names = None if schema is None else schema.names
    index_names = []
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(X, (arrow.Table, arrow.RecordBatch)):
        X = arrow.table(X)
        index_names = list_index_columns(X.schema)
    elif nw.dependencies.is_polars_dataframe(X):
        index_names = _find_unnamed_indices(X.columns)
    if not nw.dependencies.is_into_dataframe(X):
        return None, {}
    frame = nw.from_native(X, eager_only=True)
    if dropped := [
        name for name in index_names if feature_names is None or name not in feature_names
    ]:
        frame = frame.drop(dropped, strict=False)
    return expand_list_columns(frame, feature_names)


def is_model_matrix(values: Any) -> bool:
    """Tell whether `values` is formulaic's proxy of a frame, an array or a sparse matrix."""
    return type(values).__module__.startswith("formulaic.")


def list_index_columns(schema: Any) -> list[str]:
    """Return the columns of an Arrow schema that store the index of a pandas or Dask frame."""
    declared = (schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in declared if isinstance(name, str)] + _find_unnamed_indices(
        schema.names
    )


def _find_unnamed_indices(names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(_UNNAMED_INDEX_PREFIXES)]


def get_feature_names(frame: Any) -> np.ndarray | None:
    """Return the column names, or None if none is a string, as in scikit-learn."""
    names = frame.columns
    has_names = any(isinstance(name, str) for name in names)
    return np.array(list(map(str, names)), object) if has_names else None


def to_levels(values: np.ndarray) -> list[Any]:
    """Convert categories to the Python strings, numbers and None that a schema stores."""
    items = values.tolist()
    return items if set(map(type, items)) <= {str, int} else list(map(_to_level, items))


def _to_level(value: Any) -> Any:
    if isinstance(value, (np.number, np.bool_)):
        value = value.item()
    if isinstance(value, float):  # pandas converts integers to floats when one is missing
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    return value if value is None or type(value) in (bool, int) else str(value)


def read_column(column: Any) -> np.ndarray | CategoricalColumn:
    """Read a narwhals series according to its dtype. Missing numbers become NaN."""
    dtype = column.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        values: Any = None if dtype in (nw.Decimal, nw.Int128, nw.UInt128) else column.to_numpy()
        is_native = values is not None and values.dtype.kind in "biuf"
        return values if is_native else column.cast(nw.Float64).to_numpy()
    object_kind = ""
    if column.implementation.is_pandas_like() and dtype in (nw.String, nw.Object, nw.Unknown):
        object_kind = column.__native_namespace__().api.types.infer_dtype(column.to_native())
    if object_kind in _NUMBER_KINDS:
        return column.to_native().to_numpy(np.float64, na_value=np.nan)
    if dtype.is_temporal() or object_kind in _DATE_KINDS:
        raise InputError(t"Column {Column(column.name)} holds dates or times. {DATE_ADVICE}")
    is_text = dtype in (nw.String, nw.Categorical, nw.Enum) or object_kind.startswith("mixed")
    if is_text or column.null_count() == len(column):
        return read_categories(column)
    raise _make_dtype_error(column)


def _make_dtype_error(column: Any) -> InputError:
    dtype = getattr(column.to_native(), "dtype", None) or column.to_native().type
    return InputError(
        t"Column {Column(column.name)} has the dtype {dtype}, and holds neither numbers nor "
        t"categories. Convert it, or drop it."
    )


def read_categories(column: Any) -> CategoricalColumn:
    """Read a narwhals series as categories, using its library's own codes or hash table."""
    if column.dtype == nw.Unknown and column.null_count() == len(column):
        return CategoricalColumn(np.full(len(column), -1), np.empty(0, object), CategoryKind.TEXT)
    try:
        if column.implementation.is_polars():
            return _read_polars_categories(column.to_native(), column.__native_namespace__())
        if column.implementation.is_pyarrow():
            return _read_arrow_categories(column.to_native())
        return _read_pandas_categories(column.to_native(), column.dtype)
    except (TypeError, NotImplementedError) as error:  # unhashable values
        raise _make_dtype_error(column) from error


def read_string_series(series: Any) -> CategoricalColumn | None:
    """Encode a series of strings without a Python object per row. Return None for other input."""
    if isinstance(series, np.ndarray) or not nw.dependencies.is_into_series(series):
        return None
    column = nw.from_native(series, series_only=True)
    if column.dtype not in (nw.String, nw.Categorical, nw.Enum):
        return None
    text = read_categories(column)
    return text if set(map(type, text.values)) == {str} and (text.codes >= 0).all() else None


def _read_pandas_categories(series: Any, dtype: Any) -> CategoricalColumn:
    if series.dtype.name == "category":
        values = np.asarray(series.dtype.categories, object)
        return CategoricalColumn(series.array.codes, values, CategoryKind.ORDERED)
    if dtype == nw.Categorical:
        return _read_arrow_categories(series.array.__arrow_array__())
    codes, values = series.factorize()
    return CategoricalColumn(codes, np.asarray(values, object), CategoryKind.TEXT)


def _read_polars_categories(series: Any, polars: Any) -> CategoricalColumn:
    codes = series.to_physical()
    if isinstance(series.dtype, polars.Enum):
        values = series.dtype.categories
        kind = CategoryKind.ORDERED
    else:  # the codes of a Categorical are shared with other columns, so they declare no levels
        values = series.unique().drop_nulls()
        kind = CategoryKind.UNORDERED if series.dtype == polars.Categorical else CategoryKind.TEXT
        indices = polars.Series(np.arange(len(values), dtype=np.int32))
        codes = codes.replace_strict(values.to_physical(), indices, default=None)
    codes = codes.cast(polars.Int32).fill_null(-1).to_numpy()
    return CategoricalColumn(codes, np.array(values.to_list(), object), kind)


def _read_arrow_categories(array: Any) -> CategoricalColumn:
    kinds = {None: CategoryKind.TEXT, False: CategoryKind.UNORDERED, True: CategoryKind.ORDERED}
    encoded = array.dictionary_encode().combine_chunks()
    return CategoricalColumn(
        codes=encoded.indices.cast("int32").fill_null(-1).to_numpy(),
        values=np.array(encoded.dictionary.to_pylist(), object),
        kind=kinds[getattr(array.type, "ordered", None)],
    )
