"""Validating a y of probabilities, counts or multilabel indicators, and encoding it."""

from numbers import Real
from typing import Any, NamedTuple, NoReturn

import numpy as np
import scipy.sparse

from fastlr.data.columns import to_frame
from fastlr.data.limits import require_class_limit
from fastlr.data.target_matrices import ClassFractions, LabelIndicators, TargetMatrix
from fastlr.data.targets import read_array, reject_missing, require_length, require_y
from fastlr.errors import Argument, InputError, Parameter, Row, format_list
from fastlr.kernels.fractions import normalise_rows

_SHAPES = {
    "probabilities": "(rows,), or (rows, classes) with at least 2 classes",
    "counts": "(rows, classes) with at least 2 classes, such as failures and successes",
    "multilabel": "(rows, labels)",
}
_VALUES = {
    "probabilities": "numbers from 0 to 1",
    "counts": "whole numbers >= 0",
    "multilabel": "0 or 1",
}


class EncodedMatrix(NamedTuple):
    """The result of `encode_target_matrix`."""

    classes: np.ndarray  # the name of each column
    labels: np.ndarray  # (row,), int32: see `EncodedRows.labels`
    targets: TargetMatrix


def _read_names(y: Any) -> np.ndarray | None:
    """Return the column names of a frame y, if they are all strings or all numbers."""
    if isinstance(y, np.ndarray) or (frame := to_frame(y)) is None:
        return None
    if all(isinstance(name, str) for name in frame.columns):
        return np.array(frame.columns, object)
    are_numbers = all(isinstance(name, (Real, np.bool_)) for name in frame.columns)
    return np.array(frame.columns) if are_numbers else None


def encode_target_matrix(
    y: Any,
    target_type: str,
    n_rows: int,
    known: np.ndarray | None = None,
    is_dropped: np.ndarray | None = None,
) -> EncodedMatrix:
    """Encode `y`, with its columns in the order of the classes `known` if those are given.

    The values in rows that are `is_dropped` are ignored.
    """
    require_y(y)
    if isinstance(y, list) and y and all(isinstance(name, str) for name in y):
        raise InputError(
            t"{Argument('y')} can name columns only of a scan or a Dask frame, and X must have all "
            t"of {format_list(y)}. Otherwise remove those from X, and pass their values."
        )
    values = y if scipy.sparse.issparse(y) else np.atleast_1d(read_array("y", y))
    if scipy.sparse.issparse(y) and (target_type != "multilabel" or y.ndim != 2):
        values = y.toarray()
    names = _read_names(y)
    if target_type == "probabilities" and values.shape[1:] in ((), (1,)):
        values = values.reshape(-1, 1)
        names = None
        class_count = 2
    elif values.ndim == 2 and values.shape[1] >= (1 if target_type == "multilabel" else 2):
        class_count = values.shape[1]
    else:
        raise InputError(
            t"{Argument('y')} has the shape {values.shape}, but "
            t"{Parameter('target_type', target_type)} needs {_SHAPES[target_type]}."
        )
    require_length("y", values, n_rows)
    require_class_limit(class_count)
    classes = np.arange(class_count) if names is None else names
    if known is not None:
        if (order := _match_columns(names, class_count, known)) is not None:
            values = values[:, order]
        classes = known
    if target_type != "multilabel":
        return EncodedMatrix(classes, *_encode_fractions(values, target_type, is_dropped))
    pack = _pack_sparse if scipy.sparse.issparse(values) else _pack_dense
    indicators = LabelIndicators(pack(values, is_dropped), class_count)
    return EncodedMatrix(classes, np.zeros(n_rows, np.int32), indicators)


def _match_columns(names: np.ndarray | None, count: int, known: np.ndarray) -> list[int] | None:
    """Return the column of y for each of the `known` classes, or None if they match by position."""
    if count != len(known):
        raise InputError(
            t"{Argument('y')} has values for {count} classes, but the model has {len(known)}: "
            t"{format_list(known)}."
        )
    if names is None or np.array_equal(names, known):
        return None
    indices = {name: index for index, name in enumerate(names.tolist())}
    if indices.keys() == set(known.tolist()):
        return [indices[name] for name in known.tolist()]
    if list(range(count)) in (names.tolist(), known.tolist()):  # one of them has no names
        return None
    raise InputError(
        t"{Argument('y')} has the columns {format_list(names)}, but the classes of the model "
        t"are {format_list(known)}."
    )


def _read_numbers(values: np.ndarray, target_type: str, is_dropped: np.ndarray | None) -> Any:
    """Return `values` in a real dtype, with 0 in dropped rows. Only a mask or None is missing."""
    if is_dropped is not None:
        values = values.copy()
        values[is_dropped] = 0
    if np.ma.is_masked(values) or values.dtype == object:
        reject_missing("y", values)
    values = np.asarray(values)
    if values.dtype.kind in "biuf":
        return values
    if values.dtype == object:
        for (row, _), value in np.ndenumerate(values):
            if isinstance(value, (str, bytes, complex)) or not hasattr(value, "__float__"):
                _reject_value(repr(value), row, target_type)
        return values.astype(np.float64)
    _reject_value(repr(values.item(0)), 0, target_type)


def _reject_value(value: Any, row: int, target_type: str) -> NoReturn:
    text = str(value).replace("nan", "NaN").replace("inf", "infinity")
    raise InputError(
        t"{Argument('y')} contains {value if isinstance(value, str) else text}, first at row "
        t"{Row(row)}; {Parameter('target_type', target_type)} needs {_VALUES[target_type]}."
    )


def _encode_fractions(
    values: np.ndarray, target_type: str, is_dropped: np.ndarray | None
) -> tuple[np.ndarray, ClassFractions]:
    """Return the labels and the fractions. A single column holds the probability of class 1."""
    values = _read_numbers(values, target_type, is_dropped)
    fractions = np.empty((len(values), max(values.shape[1], 2)))
    fractions[:, -values.shape[1] :] = values
    if values.shape[1] == 1:
        np.subtract(1, fractions[:, 1], out=fractions[:, 0])
    are_counts = target_type == "counts"
    if is_dropped is not None and not are_counts:
        fractions[is_dropped, 0] = 1
    totals = np.empty(len(values))
    labels = np.empty(len(values), np.int32)
    if (row := normalise_rows(fractions, are_counts, totals, labels)) >= 0:
        _reject_fractions(values[: row + 1], target_type)
    return labels, ClassFractions(fractions, totals if are_counts else np.empty(0))


def _reject_fractions(values: np.ndarray, target_type: str) -> NoReturn:
    """Explain why the last row of `values` is invalid."""
    reject_missing("y", values)
    row = len(values) - 1
    for value in values[row]:
        is_valid = float(value).is_integer() if target_type == "counts" else value <= 1
        if not (is_valid and value >= 0):
            _reject_value(value, row, target_type)
    expected = "a finite sum" if target_type == "counts" else "a sum of 1"
    raise InputError(
        t"{Argument('y')} sums to {sum(values[row].tolist()):.7g} in row {Row(row)}; "
        t"{Parameter('target_type', target_type)} needs {expected} in each row."
    )


def _pack_dense(values: np.ndarray, is_dropped: np.ndarray | None) -> np.ndarray:
    values = _read_numbers(values, "multilabel", is_dropped)
    is_set = values == 1
    if np.count_nonzero(is_set) < np.count_nonzero(values):
        row, column = np.argwhere(~is_set & (values != 0))[0]
        reject_missing("y", values[: row + 1])
        _reject_value(values[row, column], row, "multilabel")
    return np.ascontiguousarray(np.packbits(is_set, axis=1, bitorder="little"))


def _pack_sparse(matrix: Any, is_dropped: np.ndarray | None) -> np.ndarray:
    entries = scipy.sparse.coo_array(matrix, copy=True)
    entries.sum_duplicates()  # which also sorts by row
    is_used = entries.data != 0
    if is_dropped is not None:
        is_used &= ~is_dropped[entries.row]
    rows = entries.row[is_used]
    columns = entries.col[is_used]
    values = entries.data[is_used]
    if len(invalid := np.flatnonzero(values != 1)):
        _reject_value(values[invalid[0]], rows[invalid[0]], "multilabel")
    bits = np.zeros((matrix.shape[0], (matrix.shape[1] + 7) // 8), np.uint8)
    np.bitwise_or.at(bits, (rows, columns // 8), (1 << columns % 8).astype(np.uint8))
    return bits
