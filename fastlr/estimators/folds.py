"""Splitting rows into folds, and posing the folds as one batch of problems on the same rows."""

__lazy_modules__ = ["sklearn.model_selection"]  # slow to import

import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import PredefinedSplit, StratifiedGroupKFold, StratifiedKFold, check_cv

from fastlr.backends import (
    Backend,
    find_fold_classes,
    is_partitioned,
    read_dropped,
    read_labels,
    read_target_matrix,
)
from fastlr.data import encode_groups
from fastlr.errors import InputError, Parameter
from fastlr.estimators.search_routing import take_argument_rows
from fastlr.estimators.strategies import Strategy
from fastlr.interfaces import Problems

_MAX_BATCH_SIZE = 10  # folds that share their passes; more would only take more memory
_MAX_ROW_COUNT = np.iinfo(np.uint8).max
_CV = Parameter("cv")


class Folds(NamedTuple):
    """The splits of a cross-validation."""

    training_counts: np.ndarray  # (fold, row): uint8
    test_rows: list[np.ndarray]  # ascending indices


class FoldBatch(NamedTuple):
    """Folds that train on the same classes."""

    folds: np.ndarray
    strategy: Strategy
    backend: Backend
    problems: Problems  # the strategy's, fold by fold


def make_folds(cv: Any, backend: Backend, X: Any, arguments: dict[str, Any]) -> Folds:
    """Run a splitter. An integer `cv` means stratified folds, which keep any groups together.

    scikit-learn's splitters get only the complete rows, so that dropped ones affect no stratum or
    fold size. Any other `cv` may hold row indices, so it numbers all rows of X.
    The splitter gets the backend's groups, and the other keyword `arguments`.
    """
    y = read_labels(backend)
    groups = backend.groups
    if groups is not None:
        encode_groups(groups, len(y))  # only to validate: a splitter may depend on their order
    if cv is None or isinstance(cv, Integral):
        cv = (StratifiedKFold if groups is None else StratifiedGroupKFold)(cv or 5)
    elif groups is not None and not hasattr(cv, "split"):
        raise InputError(
            t"{Parameter('groups')} has no meaning when {_CV} is a list of splits. Leave it out."
        )
    splitter = check_cv(cv)
    arguments = {name: value for name, value in arguments.items() if name != "groups"}
    is_dropped = read_dropped(backend)
    if _computes_indices(splitter):
        kept = np.flatnonzero(~is_dropped)
        arguments = take_argument_rows({"groups": groups, **arguments}, kept, len(y))
        strata = y[kept]
        if backend.target_type != "classes":
            strata = _merge_small_strata(strata, getattr(splitter, "n_splits", 1))
        splits = splitter.split(kept, strata, **arguments)
        if backend.dropped_count:
            splits = ((kept[train], kept[test]) for train, test in splits)
    else:
        rows = np.empty((len(y), 0)) if is_partitioned(X) else X
        targets = backend.classes[y]
        if backend.target_type == "multilabel" and (
            matrix := read_target_matrix(backend, np.arange(len(y)))
        ):
            targets = matrix.values
        splits = splitter.split(rows, targets, groups, **arguments)
    training_counts = []
    test_rows = []
    for train, test in splits:
        counts = np.bincount(_check_indices(train, len(y)), minlength=len(y))
        if counts.max() > _MAX_ROW_COUNT:
            raise InputError(
                t"A split in {_CV} repeats a training row over 255 times; use weights."
            )
        training_counts.append(counts.astype(np.uint8))
        test = np.sort(_check_indices(test, len(y)), kind="stable")
        test_rows.append(test[~is_dropped[test]])
    if not test_rows:
        raise InputError(t"{_CV} gave no splits. A generator can be used only once: pass a list.")
    return Folds(np.array(training_counts), test_rows)


def _merge_small_strata(labels: np.ndarray, min_count: int) -> np.ndarray:
    """Move the rows of rare `labels` to the commonest one. They are no classes to warn about."""
    counts = np.bincount(labels)
    return np.where(counts[labels] < min_count, counts.argmax(), labels)


def _computes_indices(splitter: Any) -> bool:
    """Return whether `splitter` is one of scikit-learn's that holds no row indices."""
    holds_indices = isinstance(splitter, (PredefinedSplit, type(check_cv([]))))
    return type(splitter).__module__.startswith("sklearn.") and not holds_indices


def _check_indices(selection: Any, row_count: int) -> np.ndarray:
    indices = np.asarray(selection)
    if indices.dtype == bool and indices.shape == (row_count,):
        indices = np.flatnonzero(indices)
    if not (indices.dtype.kind in "iu" and indices.ndim == 1 and indices.size):
        raise InputError(t"Each split in {_CV} needs row numbers to train on and to test on.")
    if not 0 <= indices.min() <= indices.max() < row_count:
        raise InputError(t"A split in {_CV} names a row outside 0..{row_count - 1}.")
    return indices.astype(np.int64, copy=False)


def iter_fold_batches(folds: Folds, backend: Backend, multi_class: str) -> Iterator[FoldBatch]:
    """Group the folds. One that lacks a class must leave it out, or it would have no optimum."""
    is_present = find_fold_classes(backend, folds.training_counts)
    if not all(classes.any() for classes in is_present):
        raise InputError(t"A split in {_CV} trains only on rows without weight.")
    for classes in np.unique(is_present, axis=0):
        strategy = Strategy(multi_class, classes)
        count = len(strategy.problems.classes)
        alike = np.flatnonzero([np.array_equal(each, classes) for each in is_present])
        for members in np.array_split(alike, math.ceil(len(alike) / _MAX_BATCH_SIZE)):
            problems = strategy.problems.take(np.tile(np.arange(count), len(members)))
            problems = problems._replace(folds=np.repeat(np.arange(len(members)), count))
            yield FoldBatch(
                members, strategy, backend.with_folds(folds.training_counts[members]), problems
            )
