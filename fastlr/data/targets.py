"""Validating and encoding labels and groups, and the checks that all per-row arguments share."""

import numbers
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import column_or_1d

from fastlr.data.columns import is_model_matrix, read_string_series
from fastlr.data.limits import require_class_limit
from fastlr.data.nulls import find_missing, select_present, to_array
from fastlr.errors import Argument, InputError, Parameter, Row

_MAX_COUNTED_RANGE = 1 << 16  # integer labels within this range are counted instead of sorted


def require_y(y: Any) -> None:
    """Raise InputError if `y` is None."""
    if y is None:
        raise InputError(
            t"This method requires {Argument('y')} to be passed, but the target y is None."
        )


def require_length(name: str, values: np.ndarray, n_rows: int) -> None:
    """Raise InputError unless the argument `name` has `n_rows` rows."""
    if values.shape[0] != n_rows:
        raise InputError(
            t"X and {Argument(name)} have inconsistent numbers of samples: {n_rows} and "
            t"{values.shape[0]}."
        )


def read_array(name: str, values: Any) -> np.ndarray:
    """Convert as `to_array` does, but reject a column name."""
    if isinstance(values, str):
        raise InputError(
            t"{Argument(name)} can name a column only if X is a scan or a Dask frame. "
            t"Remove the column {str(values)!r} from X, and pass its values."
        )
    return to_array(values)


def reject_missing(name: str, values: np.ndarray) -> None:
    """Raise InputError for the first missing entry of the argument `name`, if any."""
    is_missing = find_missing(values)
    if is_missing.any():
        index = tuple(np.argwhere(is_missing)[0])
        is_masked = np.ma.getmaskarray(values)[index]
        value = "a null or masked entry" if is_masked else str(values[index]).replace("nan", "NaN")
        raise InputError(
            t"{Argument(name)} contains {value}, first at row {Row(index[0])}; every row needs a "
            t"{'label' if name == 'y' else 'value'}. Set {Parameter('missing', 'drop')} to skip "
            t"rows with a missing one; {Parameter('missing', 'indicator')} imputes only features."
        )


def find_missing_rows(name: str, values: Any, n_rows: int) -> np.ndarray:
    """Return a mask of the rows for which the argument `name` has a missing entry."""
    if values is None or isinstance(values, numbers.Real):
        return np.zeros(n_rows, bool)
    if scipy.sparse.issparse(values):
        require_length(name, values, n_rows)
        entries = values.tocoo()
        return np.bincount(entries.coords[0], np.isnan(entries.data), n_rows) > 0
    array = np.atleast_1d(read_array(name, values))
    require_length(name, array, n_rows)
    return find_missing(array).reshape(n_rows, -1).any(axis=1)


def reject_entries(
    name: str, values: np.ndarray, is_invalid: np.ndarray, reason: Any, prefix: str = ""
) -> None:
    """Raise InputError for the first entry of `values` where `is_invalid` is true, if any."""
    if is_invalid.any():
        index = tuple(np.argwhere(is_invalid)[0])
        value = str(values[index]).replace("nan", "NaN").replace("inf", "infinity")
        raise InputError(
            t"{prefix}{Argument(name)} contains {value}, first at row {Row(index[0])}; {reason}."
        )


def index_classes(classes: np.ndarray) -> dict[Any, int]:
    """Return the index of each of `classes`, by label."""
    return {label: index for index, label in enumerate(classes.tolist())}


def encode_labels(
    y: Any, n_rows: int, known: np.ndarray | None = None, is_dropped: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Encode `y` as indices into its sorted classes, or into the classes `known`.

    Rows that are `is_dropped` get the label 0, and are not counted.

    Returns
    -------
    classes : ndarray of shape (n_classes,)
    labels : int32 ndarray of shape (n_rows,)
    counts : ndarray of shape (n_classes,)
    """
    if is_dropped is not None and y is not None:
        labels = np.zeros(n_rows, np.int32)
        if is_dropped.all():
            classes = np.empty(0) if known is None else known
            return classes, labels, np.zeros(len(classes), np.int64)
        present = select_present(read_array("y", y), is_dropped)
        classes, labels[~is_dropped], counts = encode_labels(present, len(present), known)
        return classes, labels, counts
    classes, labels, counts = _encode_observed_labels(y, n_rows)
    require_class_limit(len(classes))
    if known is None or np.array_equal(known, classes):
        return classes if known is None else known, labels, counts
    indices = index_classes(known)
    if unknown := [label for label in classes.tolist() if label not in indices]:
        raise InputError(
            t"{Argument('y')} holds {unknown[0]!r}, which is not among the classes {list(indices)}."
        )
    labels = np.array([indices[label] for label in classes.tolist()], np.int32)[labels]
    return known, labels, np.bincount(labels, minlength=len(known))


def _encode_observed_labels(y: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    require_y(y)
    if (text := read_string_series(y)) is not None:
        require_length("y", text.codes, n_rows)
        used_codes = np.flatnonzero(np.bincount(text.codes))
        labels_by_code = np.empty(used_codes[-1] + 1, np.int32)
        classes, labels_by_code[used_codes] = _encode_object_labels(text.values[used_codes])
        labels = labels_by_code[text.codes]
        return classes, labels, np.bincount(labels)
    y = _to_label_vector(y)
    require_length("y", y, n_rows)
    if y.dtype.kind in "biuf":
        low = y.min()
        high = y.max()
        if y.dtype.kind == "f":
            if not np.isfinite([low, high]).all():
                reject_missing("y", y)
                reject_entries("y", y, np.isinf(y), "expected finite labels")
            reason = t"classes are discrete, unless {Parameter('target_type', 'probabilities')}"
            prefix = "Unknown label type: continuous. "  # scikit-learn's phrase
            reject_entries("y", y, y != np.rint(y), reason, prefix)
        if int(high) - int(low) < _MAX_COUNTED_RANGE and max(-int(low), int(high)) < 2**31:
            return _encode_integer_labels(y, int(low), int(high))
    if y.dtype.kind in "MmT":
        reject_missing("y", y)
    if y.dtype == object:
        classes, labels = _encode_object_labels(y)
    else:
        classes = np.unique(y)
        labels = np.searchsorted(classes, y).astype(np.int32)
    return classes, labels, np.bincount(labels)


def _to_label_vector(y: Any) -> np.ndarray:
    if is_model_matrix(y) and y.shape[1:] == (1,):  # a formula's left side is always a matrix
        y = (y.toarray() if scipy.sparse.issparse(y) else to_array(y))[:, 0]
    array = y if scipy.sparse.issparse(y) else read_array("y", y)
    if scipy.sparse.issparse(y) or (array.ndim == 2 and array.shape[1] > 1):
        raise InputError(
            t"{Argument('y')} should be a 1d array of labels, but its shape is {array.shape}. For "
            t"a matrix of probabilities, counts or multilabel indicators, set "
            t"{Parameter('target_type')}."
        )
    if np.ma.is_masked(array):
        reject_missing("y", array)
    array = np.asarray(array)
    return column_or_1d(array, warn=True) if array.ndim != 1 or array.dtype.kind == "c" else array


def count_labels(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the number of `labels` that equal each index below `class_count`."""
    if class_count != 2:
        return np.bincount(labels, minlength=class_count)
    positive_count = np.count_nonzero(labels)
    return np.array([len(labels) - positive_count, positive_count])


def _encode_integer_labels(
    y: np.ndarray, low: int, high: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Encode integers in ``[low, high]`` by counting, in linear time."""
    labels = y.astype(np.int32)
    if low:
        labels -= low
    counts = count_labels(labels, high - low + 1)
    present = counts.nonzero()[0]
    if len(present) < len(counts):
        labels = (np.cumsum(counts > 0, dtype=np.int32) - 1)[labels]
    return (present + low).astype(y.dtype), labels, counts[present]


def _encode_object_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encode Python objects by hashing, because they are slow to sort."""
    distinct = set(y)
    label_types = (str, bytes, (numbers.Integral, np.bool_))
    if not any(all(isinstance(label, kind) for label in distinct) for kind in label_types):
        reject_missing("y", y)
        found = ", ".join(sorted({type(label).__name__ for label in distinct}))
        raise InputError(
            t"Unknown label type: {Argument('y')} must hold strings or integers, not {found}."
        )
    classes = np.array(sorted(distinct), dtype=object)
    return classes, np.fromiter(map(index_classes(classes).__getitem__, y), np.int32, len(y))


def encode_groups(groups: np.ndarray, n_rows: int) -> np.ndarray:
    """Encode group labels of any type as 0, 1, ..., with shape (n_rows,)."""
    read_array("groups", groups[()])
    if groups.shape not in ((n_rows,), (n_rows, 1)):
        raise InputError(
            t"{Argument('groups')} must hold one label for each of the {n_rows} rows; its shape is "
            t"{groups.shape}."
        )
    if (is_missing := find_missing(groups)).any():
        raise InputError(
            t"{Argument('groups')} has a missing label, first at row {Row(is_missing.argmax())}."
        )
    groups = np.asarray(groups).ravel()
    if groups.dtype != object:
        return np.unique(groups, return_inverse=True)[1]
    indices: dict[Any, int] = {}  # objects are slow to sort, and possibly of mixed types
    return np.array([indices.setdefault(label, len(indices)) for label in groups])
