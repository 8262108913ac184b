"""Which features of X have a boolean dtype. Fits read them as the numbers 0 and 1."""

from typing import Any

import narwhals.stable.v2 as nw

from fastlr.data.columns import to_frame
from fastlr.data.schema import Schema


def is_boolean_column(column: Any) -> bool:
    """Tell whether a narwhals series holds booleans, which pandas stores as objects beside None."""
    if column.dtype == nw.Object and column.implementation.is_pandas_like():
        return column.__native_namespace__().api.types.infer_dtype(column.to_native()) == "boolean"
    return column.dtype == nw.Boolean


def find_boolean_features(X: Any, schema: Schema) -> set[int]:
    """Return the indices of the features in memory that are boolean, and not categorical."""
    frame = to_frame(X, schema)
    if frame is None:
        is_boolean = str(getattr(X, "dtype", None)).endswith("bool")
        return set(range(schema.n_features)) if is_boolean else set()
    columns = enumerate(frame.iter_columns())
    return {index for index, column in columns if is_boolean_column(column)} - schema.levels.keys()
