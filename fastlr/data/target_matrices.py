"""Targets with several values per row: fractions of classes, and the indicators of many labels.

Within a problem, such a row stands for one row per class, whose weight is the row's weight times
its mass in that class: ``class weight * fraction``. The loss, the null model and the conditions
for separation are those of these expanded rows, which are never stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastlr.interfaces import Problems

_BATCH_VALUE_COUNT = 1 << 17  # of unpacked indicators
_BYTE_BITS = (np.arange(256)[:, None] >> np.arange(8)) & 1


@dataclass(frozen=True)
class ClassFractions:
    """The targets of ``target_type="probabilities"`` and ``"counts"``.

    Attributes
    ----------
    values : float64 ndarray of shape (row, class)
        Each row sums to 1, or to 0 if it has no count.
    trials : float64 ndarray of shape (row,), or empty for probabilities
        Each row's total count. It is also a factor of `EncodedRows.weights`.
    """

    values: np.ndarray
    trials: np.ndarray

    @classmethod
    def stack(cls, parts: list[Self]) -> Self:
        """Concatenate rows."""
        return cls(*map(np.concatenate, zip(*(part.list_arrays() for part in parts), strict=True)))

    def list_arrays(self) -> list[np.ndarray]:
        """Return every array that has entries by row."""
        return [self.values, self.trials]

    def take(self, index: Any) -> Self:
        """Return the rows at `index`."""
        trials = self.trials[index] if len(self.trials) else self.trials
        return type(self)(self.values[index], trials)

    def sum_by_class(self, weights: np.ndarray) -> np.ndarray:
        """Return each class's total of the rows' `weights`, which are empty if all are 1."""
        return (weights if len(weights) else np.ones(len(self.values))) @ self.values

    def sum_masses(self, class_weights: np.ndarray) -> np.ndarray:
        """Return each row's mass in all classes, of shape (row,)."""
        return self.values @ class_weights

    def compute_masses(self, class_weights: np.ndarray, problem: Problems) -> np.ndarray:
        """Return the masses in a single `problem`, of shape (row, `Loss.class_count`)."""
        (classes,), (negative_class,), _ = problem
        if len(classes) > 1:
            return self.values[:, classes] * class_weights[classes]
        indices = np.arange(len(class_weights))
        is_positive = indices == classes[0]
        is_negative = ~is_positive if negative_class < 0 else indices == negative_class
        return self.values @ (class_weights * [is_negative, is_positive]).T

    def find_members(self) -> np.ndarray:
        """Return a mask of shape (row, class): whether the row has a fraction of that class."""
        return self.values > 0

    def list_entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row index, class index and fraction of each expanded row, ordered by row."""
        rows, classes = np.nonzero(self.values)
        return rows, classes, self.values[rows, classes]

    def compute_accuracies(self, predicted: np.ndarray) -> np.ndarray:
        """Return each row's fraction in its `predicted` class index."""
        return self.values[np.arange(len(predicted)), predicted]


@dataclass(frozen=True)
class LabelIndicators:
    """The targets of ``target_type="multilabel"``, at one bit each.

    Each label has two classes, so class totals and class weights have shape (label, 2). Where
    classes need a single index, that of the value v of label l is ``2 l + v``.

    Attributes
    ----------
    bits : uint8 ndarray of shape (row, ceil(label_count / 8))
        Label l is bit ``l % 8`` of byte ``l // 8``, counted from the least significant.
    label_count : int
    """

    bits: np.ndarray
    label_count: int

    @classmethod
    def stack(cls, parts: list[Self]) -> Self:
        """Concatenate rows."""
        return cls(np.concatenate([part.bits for part in parts]), parts[0].label_count)

    @property
    def values(self) -> np.ndarray:
        """The indicators, unpacked to uint8 of shape (row, label)."""
        return np.unpackbits(self.bits, axis=1, count=self.label_count, bitorder="little")

    @cached_property
    def value_counts(self) -> np.ndarray:
        """The number of rows with each value of each label, of shape (label, 2)."""
        histograms = np.array([np.bincount(column, minlength=256) for column in self.bits.T])
        positives = (histograms @ _BYTE_BITS).ravel()[: self.label_count]
        return np.column_stack([len(self.bits) - positives, positives])

    def list_arrays(self) -> list[np.ndarray]:
        """Return every array that has entries by row."""
        return [self.bits]

    def take(self, index: Any) -> Self:
        """Return the rows at `index`."""
        return type(self)(self.bits[index], self.label_count)

    def _iter_batches(self) -> Iterator[tuple[slice, np.ndarray]]:
        height = max(_BATCH_VALUE_COUNT // self.label_count, 1)
        for start in range(0, len(self.bits), height):
            rows = slice(start, start + height)
            yield rows, self.take(rows).values

    def sum_by_class(self, weights: np.ndarray) -> np.ndarray:
        """Return the totals of the rows' `weights`, by label and value. Empty `weights` are 1."""
        if not len(weights):
            return self.value_counts.astype(np.float64)
        totals = np.zeros((self.label_count, 2))
        for rows, values in self._iter_batches():
            totals[:, 0] += weights[rows] @ (1 - values)  # a difference would not be exactly 0
            totals[:, 1] += weights[rows] @ values
        return totals

    def find_rows(self, classes: np.ndarray) -> np.ndarray:
        """Return the ascending indices of the rows that are in any of `classes`."""
        is_member = np.zeros(len(self.bits), bool)
        for label, value in zip(*np.divmod(classes, 2), strict=True):
            is_member |= self._read_label(label) == value
        return np.flatnonzero(is_member)

    def _read_label(self, label: int) -> np.ndarray:
        return (self.bits[:, label // 8] >> int(label % 8)) & 1

    def sum_masses(self, class_weights: np.ndarray) -> np.ndarray:
        """Return each row's class weight, averaged over the labels, of shape (row,)."""
        means = np.empty(len(self.bits))
        for rows, values in self._iter_batches():
            means[rows] = np.where(values, class_weights[:, 1], class_weights[:, 0]).mean(axis=1)
        return means

    def compute_masses(self, class_weights: np.ndarray, problem: Problems) -> np.ndarray:
        """Return the masses in a single `problem`, of shape (row, 2)."""
        label = problem.classes[0, 0]
        return np.diag(class_weights[label]).take(self._read_label(label), axis=0)

    def find_members(self) -> np.ndarray:
        """Return a mask of shape (row, 2 * label): whether the row is in that class."""
        return (self.values[..., None] == [0, 1]).reshape(len(self.bits), -1)

    def list_entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row index, class index and fraction of each expanded row, ordered by row."""
        rows, classes = np.nonzero(self.find_members())
        return rows, classes, np.full(len(rows), 1 / self.label_count)

    def compute_accuracies(self, predicted: np.ndarray) -> np.ndarray:
        """Tell for each row whether all its labels equal those `predicted`, of (row, label)."""
        return (self.values == predicted).all(axis=1)


type TargetMatrix = ClassFractions | LabelIndicators
