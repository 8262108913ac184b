"""Validating sample weights, class weights and offsets."""

import numbers
from typing import Any

import numpy as np
from sklearn.utils import check_array

from fastlr.data.targets import (
    index_classes,
    read_array,
    reject_entries,
    reject_missing,
    require_length,
)
from fastlr.errors import Argument, InputError, Parameter

_MIN_WEIGHT = 1e-100  # the solvers' guards against division by zero must stay negligible


class NoWeightError(InputError):
    """No row has weight, after ``missing="drop"`` has skipped `dropped_count` of them."""

    dropped_count = 0


def _read_numbers(name: str, values: Any, scalar_shape: Any, is_dropped: Any) -> np.ndarray:
    """Return `values` as C-ordered float64, with 0 in dropped rows. A scalar is broadcast."""
    values = np.full(scalar_shape, values) if isinstance(values, numbers.Real) else values
    values = np.atleast_1d(read_array(name, values))
    if values.dtype.kind in "Mm":  # they would convert to counts of some time unit
        raise InputError(t"{Argument(name)} holds dates or times. Convert them to numbers.")
    if is_dropped is not None:
        values = values.copy()
        values[is_dropped] = 0
    reject_missing(name, values)
    try:
        return check_array(
            np.asarray(values),
            dtype=np.float64,
            order="C",
            ensure_2d=False,
            ensure_all_finite=False,
        )
    except (TypeError, ValueError) as error:
        raise InputError(t"{Argument(name)} must hold numbers: {error}") from error


def check_weights(
    sample_weight: Any, n_rows: int, is_dropped: np.ndarray | None = None
) -> np.ndarray:
    """Return float64 weights of shape (n_rows,), with 0 in dropped rows; or (0,) if all are 1."""
    if sample_weight is None:
        return np.empty(0) if is_dropped is None else np.where(is_dropped, 0.0, 1.0)
    weights = _read_numbers("sample_weight", sample_weight, n_rows, is_dropped)
    if weights.ndim != 1:
        raise InputError(
            t"{Argument('sample_weight')} must be one-dimensional; its shape is {weights.shape}."
        )
    require_length("sample_weight", weights, n_rows)
    if not (weights.min() >= 0 and weights.max() < np.inf):
        is_invalid = ~(np.isfinite(weights) & (weights >= 0))
        reject_entries("sample_weight", weights, is_invalid, "expected finite weights >= 0")
    return weights


def require_positive_weight(totals: np.ndarray, dropped_count: int, target_type: str) -> None:
    """Reject data whose `totals` of sample weight are all zero, or negligible."""
    if totals.max(initial=0) > _MIN_WEIGHT:
        return
    if dropped_count:
        error = NoWeightError(
            t"{Parameter('missing', 'drop')} skips {dropped_count:,} rows, and leaves none with "
            t"weight. Exclude the columns with the most missing values, or set "
            t"{Parameter('missing', 'indicator')}."
        )
        error.dropped_count = dropped_count
        raise error
    if target_type == "counts":
        raise NoWeightError(t"{Argument('y')} must contain a positive count in a row with weight.")
    raise NoWeightError(
        t"{Argument('sample_weight')} must contain at least one non-zero weight, above "
        t"{_MIN_WEIGHT:g}."
    )


def check_offsets(
    offset: Any,
    n_rows: int,
    n_classes: int,
    is_dropped: np.ndarray | None = None,
    is_multilabel: bool = False,
) -> np.ndarray:
    """Return offsets of shape (n_rows, 1) for two classes, else (n_rows, n_classes).

    If `is_multilabel`, there is a column per label, or one that all labels share.
    The shape is (0, 0) if `offset` is None.
    """
    if offset is None:
        return np.empty((0, 0))
    n_columns = 1 if n_classes == 2 or is_multilabel else n_classes
    offsets = _read_numbers("offset", offset, (n_rows, n_columns), is_dropped)
    require_length("offset", offsets, n_rows)
    if offsets.size != n_rows * n_columns and not (
        is_multilabel and offsets.shape == (n_rows, n_classes)
    ):
        expected = "one value a row" if n_columns == 1 else "a column per class"
        context = f"{n_classes} classes"
        if is_multilabel:
            expected += " or a column per label"
            context = f"{n_classes} labels"
        raise InputError(
            t"With {context}, {Argument('offset')} needs {expected}; its shape is {offsets.shape}."
        )
    if not (np.isfinite(offsets.min()) and np.isfinite(offsets.max())):
        reject_entries("offset", offsets, ~np.isfinite(offsets), "offsets must be finite")
    return offsets.reshape(n_rows, -1)


def compute_class_weights(class_weight: Any, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the weight of each class. `totals` holds the sum of its rows' sample weights.

    Multilabel `totals` have shape (label, 2), and each label has the classes 0 and 1.
    """
    if totals.ndim == 2:
        return np.array([compute_class_weights(class_weight, np.arange(2), row) for row in totals])
    weights = np.ones(len(classes))
    if isinstance(class_weight, str):  # "balanced"
        mean_total = totals.sum() / np.count_nonzero(totals)
        return np.divide(mean_total, totals, out=weights, where=totals > 0)
    indices = index_classes(classes)
    for label, weight in (class_weight or {}).items():
        if label not in indices:
            raise InputError(
                t"{Argument('class_weight')} names {label!r}; the classes are {list(indices)}."
            )
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < np.inf):
            raise InputError(
                t"Invalid {Argument('class_weight')} for class {label!r}: expected a finite "
                t"number >= 0, got {weight!r}."
            )
        weights[indices[label]] = weight
    return weights
