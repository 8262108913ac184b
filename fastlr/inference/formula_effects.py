"""Marginal effects of the raw variables of a formula, from model matrices of modified frames."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastlr.backends import FACTUAL, EffectSums, EncodedRows, sum_probabilities
from fastlr.data import check_offsets, check_weights
from fastlr.data.booleans import is_boolean_column
from fastlr.errors import InputError
from fastlr.inference.estimates import Estimates
from fastlr.inference.partial_effects import PartialEffects, stack_effects, subtract_reference

_MAX_MATRIX_VALUES = 1 << 22  # of one model matrix; longer frames are taken in slices
_RELATIVE_STEP = 1e-6  # of a variable's scale, in a difference quotient
_MIN_STEP = 1e-12  # of a value, so that rounding leaves a step
_MIN_JUMP = 1e-4  # of a column's largest value; a smaller change in one step counts as smooth
_MAX_SMOOTH_FRACTION = 0.6  # of a change, that remains if the step is halved


def sum_formula_effects(
    estimates: Estimates, booleans: set[str], X: Any, _: Any, sample_weight: Any, offset: Any
) -> PartialEffects:
    """Sum the effect of each variable over a raw frame, without the rows that formulaic drops."""
    formula = estimates.formula
    assert formula is not None
    if not formula.variables:
        raise InputError("The formula has no variables, and so no marginal effects.")
    frame = formula.read_frame(X)
    booleans = booleans | {name for name in frame.columns if is_boolean_column(frame[name])}
    height = max(_MAX_MATRIX_VALUES // len(formula.column_names), 1)
    is_dropped = _find_dropped_rows(estimates, frame, height)
    weights = check_weights(sample_weight, len(frame), is_dropped)
    offsets = check_offsets(offset, len(frame), len(estimates.class_totals), is_dropped)
    kept = np.flatnonzero(weights)
    slices = (
        _FrameSlice(estimates, frame[rows], weights[rows], offsets[rows] if len(offsets) else None)
        for rows in np.array_split(kept, len(kept) // height + 1)
    )
    return functools.reduce(PartialEffects.add, (each.sum_effects(booleans) for each in slices))


def _find_dropped_rows(estimates: Estimates, frame: Any, height: int) -> np.ndarray:
    """Validate the rows as they are, so that later errors are due to their modification."""
    formula: Any = estimates.formula
    is_dropped = np.zeros(len(frame), bool)
    for start in range(0, len(frame), height):
        rows: set[int] = set()
        matrix = formula.build_matrix(frame[start : start + height], rows)
        if matrix.shape[0]:
            encoded = estimates.encoder.encode_rows(matrix, may_drop=True)
            encoded.table.require_finite()
            if encoded.is_dropped is not None:  # by the model's `missing`, not by formulaic
                kept = np.delete(np.arange(matrix.shape[0] + len(rows)), sorted(rows))
                rows.update(kept[encoded.is_dropped])
        is_dropped[start:][sorted(rows)] = True
    return is_dropped


class _FrameSlice:
    """Complete rows of a raw frame, with positive weights."""

    def __init__(self, estimates: Estimates, frame: Any, weights: np.ndarray, offsets: Any) -> None:
        self.estimates = estimates
        self.formula: Any = estimates.formula
        self.frame = frame
        self.weights = weights
        self.offsets = offsets

    def sum_effects(self, booleans: set[str]) -> PartialEffects:
        """Sum differences for levels and `booleans`, and slopes for the other variables."""
        names = []
        sums = [self._make_constant_sums(0, 0)]
        for name in self.frame.columns:
            levels = [False, True] if name in booleans else self.formula.list_levels(name)
            if levels is None:
                names.append(name)
                sums.append(self._sum_slope(name))
            else:
                names += [name] if name in booleans else [f"{name}[{each}]" for each in levels[1:]]
                by_level = [self._sum_at_level(name, level) for level in levels]
                sums.append(subtract_reference(stack_effects(by_level)))
        return PartialEffects(names, stack_effects(sums), self.weights.sum(), booleans)

    def _make_constant_sums(self, value: float, count: int = 1) -> EffectSums:
        shape = self.estimates.model.contrasts.shape
        return EffectSums(np.full((shape[0], count), value), np.zeros((shape[0], count, *shape)))

    def _encode_rows(self, column: Any) -> EncodedRows:
        """Return the rows of the model matrix, with one `column` of the frame replaced."""
        matrix = self.formula.build_matrix(self.frame.with_columns(column))
        if matrix.shape[0] != len(self.frame):
            raise InputError("The formula gives missing values for some settings of X.")
        return self.estimates.encoder.encode_rows(matrix, offset=self.offsets)

    def _sum_probabilities(self, rows: EncodedRows, weights: np.ndarray) -> EffectSums:
        return sum_probabilities(self.estimates.model, replace(rows, weights=weights), [FACTUAL])[0]

    def _sum_at_level(self, name: str, level: Any) -> EffectSums:
        if not len(self.frame):
            return self._make_constant_sums(0)
        column = nw.lit(level.item() if isinstance(level, np.generic) else level).alias(name)
        if self.frame[name].dtype in (nw.Categorical, nw.Enum):
            column = column.cast(nw.Categorical)
        return self._sum_probabilities(self._encode_rows(column), self.weights)

    def _sum_slope(self, name: str) -> EffectSums:
        """Sum central differences, or one-sided ones at the ends of the range if those fail.

        A spline basis, for one, is undefined beyond its knots. The slope is NaN if the variable is
        not numeric or is imputed, or if a row lies at a discontinuity.
        """
        if not len(self.frame):
            return self._make_constant_sums(0)
        if self.frame[name].dtype.is_numeric() and not self.frame[name].null_count():
            values = self.frame[name].cast(nw.Float64).to_numpy()
            ends = values + np.outer([-1, 1], _choose_steps(values))
            for points in (ends, ends.clip(values.min(), values.max())):
                with contextlib.suppress(InputError), np.errstate(all="ignore"):
                    return self._sum_difference_quotients(name, values, points)
        return self._make_constant_sums(np.nan)

    def _sum_difference_quotients(
        self, name: str, values: np.ndarray, points: np.ndarray
    ) -> EffectSums:
        """Sum ``(p(b) - p(a)) / (b - a)`` for `points` a and b around `values`, of (2, row)."""
        low, high = self._encode_points(name, points)
        steps = points[1] - points[0]
        changes, magnitudes = _compare_rows(low, high)
        is_jump = changes > _MIN_JUMP * magnitudes
        if is_jump.any():
            halved = _compare_rows(*self._encode_points(name, (values + points) / 2))[0]
            is_jump &= halved > _MAX_SMOOTH_FRACTION * changes
        if is_jump.any() or not steps.all():
            raise InputError(f"The model matrix is not differentiable in {name!r}.")
        weights = self.weights / steps
        return self._sum_probabilities(high, weights).add(self._sum_probabilities(low, weights), -1)

    def _encode_points(self, name: str, points: np.ndarray) -> list[EncodedRows]:
        backend = self.frame.implementation
        return [self._encode_rows(nw.new_series(name, row, backend=backend)) for row in points]


def _choose_steps(values: np.ndarray) -> np.ndarray:
    """Scale by the median distance from the median; for a logarithm, by any smaller value too."""
    distances = np.abs(values - np.median(values))
    scale = np.median(distances[distances > 0]) if distances.any() else abs(values[0]) or 1.0
    scales = np.minimum(values, scale) if values.min() > 0 else scale
    return np.maximum(_RELATIVE_STEP * scales, _MIN_STEP * np.abs(values))


def _compare_rows(low: EncodedRows, high: EncodedRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the absolute differences of two model matrices, and each column's largest value."""
    first, second = (
        table.read_dense_rows(slice(None)) if table.n_dense else table.sparse.toarray()
        for table in (low.table, high.table)
    )
    return np.abs(second - first), np.maximum(abs(first), abs(second)).max(axis=0)
