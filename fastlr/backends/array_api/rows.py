"""The selected rows of a backend on its device, and their targets for a batch of problems."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastlr.backends.array_api.design import DeviceDesign
from fastlr.backends.rows import EncodedRows
from fastlr.data import ClassFractions, Device, LabelIndicators, iter_row_slices
from fastlr.interfaces import Problems


class DeviceProblems(NamedTuple):
    """`Problems` on a device."""

    device: Device
    classes: Any  # (problem, output)
    negative_classes: Any  # (problem, 1), or None if the problems are not pairs
    folds: Any  # (problem,): 0 for no fold, else its index plus 1; None if all are 0

    @classmethod
    def from_problems(cls, problems: Problems, device: Device) -> DeviceProblems:
        """Upload `problems`."""
        return cls(
            device,
            device.upload(problems.classes),
            device.upload(problems.negative_classes[:, None]) if problems.is_pairwise else None,
            device.upload(problems.folds + 1) if problems.folds.max() >= 0 else None,
        )

    def _select(self, by_class: Any, classes: Any) -> Any:
        """Turn values of shape (class, row) into (problem, output, row)."""
        xp = self.device.xp
        selected = xp.take(by_class, xp.reshape(classes, (-1,)), axis=0)
        return xp.reshape(selected, (*classes.shape, by_class.shape[1]))

    def arrange_offsets(self, offsets: np.ndarray) -> Any:
        """Turn the host's `offsets` of shape (row, class or 1) into (problem, output, row)."""
        by_class = self.device.upload(offsets).T
        if offsets.shape[1] == 1:
            return by_class[None, ...]
        positive = self._select(by_class, self.classes)
        if self.negative_classes is None:
            return positive
        return positive - self._select(by_class, self.negative_classes)

    def arrange_fractions(self, matrix: ClassFractions, class_weights: Any) -> tuple[Any, Any]:
        """Return the targets and the rows' masses: (problem, output, row) and (problem, 1, row)."""
        xp = self.device.xp
        by_class = self.device.upload(matrix.values).T * class_weights[:, None]
        masses = self._select(by_class, self.classes)
        if self.classes.shape[1] > 1:
            totals = xp.sum(masses, axis=1, keepdims=True)
        elif self.negative_classes is None:
            totals = xp.sum(by_class, axis=0)[None, None, :]
        else:
            totals = masses + self._select(by_class, self.negative_classes)
        return masses / xp.where(totals > 0, totals, 1.0), totals

    def arrange_indicators(self, matrix: LabelIndicators, class_weights: Any) -> tuple[Any, Any]:
        """Return the targets and their class weights, both of shape (problem, 1, row)."""
        xp = self.device.xp
        bytes_ = self._select(self.device.upload(matrix.bits).T, self.classes // 8)
        targets = ((bytes_ >> xp.astype(self.classes % 8, xp.uint8)[..., None]) & 1) > 0
        pairs = self._select(class_weights, self.classes)
        return targets, xp.where(targets, pairs[..., 1:], pairs[..., :1])


class RowBlock(NamedTuple):
    """Some rows, for a batch of problems. An axis of problems may have length 1."""

    rows: Any  # an index for `DeviceDesign.read_rows`
    labels: Any  # (row,)
    classes: Any  # (problem, output)
    matrix: Any  # (problem, output, row): the targets, or None if those follow from the labels
    weights: Any  # (problem, 1, row)
    offsets: Any  # (problem, output, row), or None

    @property
    def targets(self) -> Any:
        """The y of `Loss.evaluate`, of shape (problem, output, row)."""
        return self.labels == self.classes[..., None] if self.matrix is None else self.matrix


class DeviceRows:
    """`rows`, or those at `order`.

    Offsets and target matrices may have a column per class, so they are uploaded block by block.
    """

    def __init__(
        self,
        design: DeviceDesign,
        rows: EncodedRows,
        order: np.ndarray,
        label_weights: np.ndarray,
        class_weights: np.ndarray,
    ) -> None:
        self.design = design
        self.device = device = design.device
        index: Any = order if len(order) else slice(None)
        self._offsets = rows.offsets[index] if len(rows.offsets) else None
        self._matrix = rows.matrix and rows.matrix.take(index)
        self._class_weights = device.upload(class_weights)
        self._order = device.upload(order) if len(order) else None
        self._labels = device.upload(rows.labels[index])
        self._weights = device.take(device.upload(label_weights), self._labels)
        if len(rows.weights):
            self._weights *= device.upload(rows.weights[index])
        self._folds: Any = None
        if rows.folds is not None:
            self._folds = device.upload(
                np.pad(rows.folds[:, index], [(1, 0), (0, 0)], constant_values=1)
            )

    def iter_blocks(self, problems: DeviceProblems, width: float, dtype: Any) -> Iterator[RowBlock]:
        """Yield all rows, for a caller that derives arrays of `width` values per row."""
        xp = self.device.xp
        if self._order is not None:  # so that reading X takes a copy
            width = max(width, self.design.column_count)
        if self._matrix is not None or self._offsets is not None:
            width = max(width, self._class_weights.shape[0])
        for rows in iter_row_slices(self._labels.shape[0], width):
            matrix, weights = self._read_targets(problems, rows)
            if matrix is not None and matrix.dtype != xp.bool:
                matrix = xp.astype(matrix, dtype, copy=False)
            offsets = None
            if self._offsets is not None:
                offsets = xp.astype(
                    problems.arrange_offsets(self._offsets[rows]), dtype, copy=False
                )
            index = rows if self._order is None else self._order[rows]
            weights = xp.astype(weights, dtype, copy=False)
            yield RowBlock(index, self._labels[rows], problems.classes, matrix, weights, offsets)

    def _read_targets(self, problems: DeviceProblems, rows: slice) -> tuple[Any, Any]:
        """Return `RowBlock.matrix` and `RowBlock.weights`."""
        xp = self.device.xp
        weights = self._weights[None, None, rows]
        if problems.folds is not None:
            counts = xp.take(self._folds[:, rows], problems.folds, axis=0)
            weights = weights * xp.astype(counts, xp.float64)[:, None, :]
        match self._matrix and self._matrix.take(rows):
            case ClassFractions() as fractions:
                matrix, masses = problems.arrange_fractions(fractions, self._class_weights)
            case LabelIndicators() as indicators:
                matrix, masses = problems.arrange_indicators(indicators, self._class_weights)
            case _ if problems.negative_classes is None:
                return None, weights
            case _:
                labels = self._labels[rows]
                is_used = (labels == problems.classes) | (labels == problems.negative_classes)
                return None, xp.where(is_used[:, None, :], weights, 0.0)
        return matrix, weights * masses
