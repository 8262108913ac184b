"""The epochs of dual coordinate ascent on one problem: its state, and which rows to update."""

from typing import Any, NamedTuple

import numpy as np

from fastlr.backends.cpu.dual_ascent import (
    BLOCK_WIDTH,
    FIRST_OUTPUT,
    GAP,
    WEIGHT,
    DualState,
    Sweeps,
    sweep_binary_rows,
    sweep_softmax_rows,
)
from fastlr.backends.cpu.rows import RowSelection, Targets
from fastlr.interfaces import Problems
from fastlr.kernels.runtime import allocate_aligned, round_up
from fastlr.kernels.sparse import CsrArrays, estimate_squared_norm

_INITIAL_MARGIN = 40.0  # of a row's own class, so that q = y to rounding
_ROW_OVERHEAD = 30.0  # the fixed cost of a row's update, in entries of X

# An intercept's step is a fraction of the mean ``C |x|**2``, plus a term for rare classes.
_INTERCEPT_STEP_FRACTION = 0.03
_RARE_CLASS_STEP = 16.0  # divided by the class's total weight

_HIGH_PRIORITY = 4.0
_LOW_PRIORITY = 0.4
_PRIORITY_DECAY = 0.6
_MAX_EXTRA_COST = 0.5  # of each series of extra sweeps, relative to a sweep over all rows
_DOMINANT_FRACTION = 0.8  # of the priorities
_SWEEP_OVERHEAD = 5000  # the fixed cost of a call, in entries of X


class _ExpandedRows(NamedTuple):
    """An entry for each row and each class of the problem in which it may have weight."""

    rows: Any  # an index into X: a slice if each row has one label
    labels: np.ndarray  # indices into the problem's classes
    weights: np.ndarray


class DualAscentPlan:
    """A `DualPlan`. The intercepts follow the method of multipliers (Hestenes, 1969).

    Parameters
    ----------
    masses : ndarray of shape (row, class of the problem), or None
        The result of `TargetMatrix.compute_masses`, which replaces the labels.

    Attributes
    ----------
    rows : ndarray of shape (row with weight,)
        Indices into X.
    priorities : ndarray of shape (row,)
        A moving average of each row's term of the gap, relative to the mean term.
    multipliers : ndarray of shape (output,)
        ``intercepts = multipliers + intercept_steps * sum(s (y - q))``.
    """

    def __init__(
        self,
        block: RowSelection,
        masses: np.ndarray | None,
        problem: Problems,
        C: float,
        has_intercept: bool,
        seed: int,
    ) -> None:
        assert block.design.sparse is not None
        self.X = block.design.sparse
        self.rng = np.random.default_rng(seed)
        self.is_started = False
        self.expanded, weights = _read_targets(block, masses, problem)
        self.rows = np.flatnonzero(weights)
        self.costs = np.diff(self.X.indptr) + _ROW_OVERHEAD
        self.total_cost = self.costs[self.rows].sum()
        self.priorities = np.zeros(len(weights))
        output_count = problem.classes.shape[1]
        self.multipliers, steps = np.zeros((2, output_count))
        if has_intercept:
            totals = np.bincount(self.expanded.labels, self.expanded.weights, max(output_count, 2))
            self.multipliers, steps = _initialise_intercepts(self.X, C, totals)
        width = 1 if output_count == 1 else round_up(output_count)
        coefficients = allocate_aligned((block.design.n_sparse, width), np.float32)
        coefficients.fill(0)
        self.state = DualState(
            _make_records(self.expanded, weights, output_count),
            _read_offsets(block.targets, problem),
            coefficients,
            self.multipliers.copy(),
            steps,
            C,
        )
        self.vectors = np.zeros((2, round_up(output_count, BLOCK_WIDTH)), np.float32)
        self.workspace = np.empty((5, output_count))

    def run_epoch(self) -> float:
        records, _, coefficients, intercepts, steps, C = self.state
        drifts = intercepts - self.multipliers
        self.multipliers[:] = intercepts
        intercepts += drifts
        self._sweep_all_rows()
        if not self.is_started:  # at q = y, the rows' gaps vanish to first order
            self.is_started = True
            return np.inf
        self._revisit_slow_rows()
        intercept_gap = np.sum((intercepts - self.multipliers) ** 2 / steps, where=steps > 0)
        value = self._sum_losses() + float(np.vdot(coefficients, coefficients)) / (2 * C)
        return (records[:, GAP].sum() + intercept_gap) / value

    def write_coefficients(self, coefficients: np.ndarray) -> None:
        coefficients[:, 0] = self.state.intercepts
        coefficients[:, 1:] = self.state.coefficients[:, : len(coefficients)].T

    def _sweep_rows(self, rows: np.ndarray, max_count: int = 1, target_gap: float = 0.0) -> None:
        sweeps = Sweeps(rows, int(self.rng.integers(1 << 62)), max_count, target_gap)
        if len(self.multipliers) == 1:
            sweep_binary_rows(self.X, sweeps, self.state)
        else:
            sweep_softmax_rows(self.X, sweeps, self.state, self.vectors, self.workspace)

    def _sweep_all_rows(self) -> None:
        """Update each row, and the rows of high priority repeatedly if those dominate the gap.

        The updates of all other rows move the margin of a row with a huge norm. Correcting that
        only between sweeps would take hundreds of epochs on raw word counts.
        """
        dominant = np.flatnonzero(self.priorities > _HIGH_PRIORITY)
        if not self.priorities[dominant].sum() > _DOMINANT_FRACTION * self.priorities.sum():
            return self._sweep_rows(self.rows)
        cost = self.costs[dominant].sum() + _SWEEP_OVERHEAD
        segment_count = 1 + int(_MAX_EXTRA_COST * self.total_cost / cost)
        self.rng.shuffle(self.rows)
        for segment in np.array_split(self.rows, segment_count):
            self._sweep_rows(dominant)
            self._sweep_rows(segment)

    def _revisit_slow_rows(self) -> None:
        """Sweep the rows that hold most of the gap, until they hold less than the others.

        On text they are few, such as very long documents.
        """
        gaps = self.state.records[:, GAP]
        self.priorities *= _PRIORITY_DECAY
        self.priorities += gaps * ((1 - _PRIORITY_DECAY) * len(self.rows) / gaps.sum())
        for threshold in (_HIGH_PRIORITY, _LOW_PRIORITY, _HIGH_PRIORITY):
            if len(rows := np.flatnonzero(self.priorities > threshold)):
                max_count = 1 + int(_MAX_EXTRA_COST * self.total_cost / self.costs[rows].sum())
                self._sweep_rows(rows, max_count, gaps.sum() - gaps[rows].sum())

    def _sum_losses(self) -> float:
        """Return the loss of the dual probabilities, which approaches that of the coefficients."""
        records = self.state.records
        rows, labels, weights = self.expanded
        if len(self.multipliers) == 1:
            likelihoods = np.abs(1 - labels - records[rows, FIRST_OUTPUT + 1])
            log_likelihoods = np.log(likelihoods + np.exp(-_INITIAL_MARGIN))
        else:
            log_likelihoods = records[np.arange(len(records))[rows], FIRST_OUTPUT + labels]
        return -log_likelihoods @ weights


def _initialise_intercepts(
    X: CsrArrays, C: float, class_totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the null model's intercepts, and `DualState.intercept_steps`."""
    steps = (
        _INTERCEPT_STEP_FRACTION * C * estimate_squared_norm(X) + _RARE_CLASS_STEP / class_totals
    )
    log_totals = np.log(class_totals)
    if len(class_totals) == 2:
        return np.diff(log_totals), steps.max(keepdims=True)
    return log_totals - log_totals.mean(), steps


def _read_targets(
    block: RowSelection, masses: np.ndarray | None, problem: Problems
) -> tuple[_ExpandedRows, np.ndarray]:
    """Return the targets in `problem`, and each row's total weight there."""
    targets = block.targets
    (classes,), (negative_class,), (fold,) = problem
    weights = targets.class_weights[targets.labels]
    if len(targets.weights):
        weights *= targets.weights
    if fold >= 0:
        weights *= targets.folds[fold]
    if len(block.order):
        weights *= np.bincount(block.order, minlength=len(weights))
    if masses is not None:
        entries = np.flatnonzero(masses)
        rows, labels = np.divmod(entries, masses.shape[1])
        expanded = _ExpandedRows(rows, labels, masses.take(entries) * weights[rows])
        return expanded, np.bincount(rows, expanded.weights, len(weights))
    if negative_class >= 0:
        weights *= (targets.labels == classes[0]) | (targets.labels == negative_class)
    indices = np.zeros(len(targets.class_weights), np.int64)
    indices[classes] = 1 if len(classes) == 1 else np.arange(len(classes))
    return _ExpandedRows(slice(None), indices[targets.labels], weights), weights


def _read_offsets(targets: Targets, problem: Problems) -> np.ndarray:
    """Return the offsets of the outputs of `problem`, of shape (row, output), or an empty array."""
    if not len(targets.offsets):
        return np.empty((0, 0))
    offsets = targets.offsets.take(problem.classes[0], axis=1, mode="clip")
    if problem.is_pairwise:
        offsets -= targets.offsets[:, problem.negative_classes]
    return np.ascontiguousarray(offsets, np.float64)


def _make_records(expanded: _ExpandedRows, weights: np.ndarray, output_count: int) -> np.ndarray:
    """Return `DualState.records` at q = y, where the coefficients are zero."""
    records = np.zeros((len(weights), FIRST_OUTPUT + 2 * output_count))
    records[:, WEIGHT] = weights
    z, q = np.hsplit(records[:, FIRST_OUTPUT:], 2)
    rows = np.arange(len(weights))[expanded.rows]
    fractions = np.divide(
        expanded.weights, weights[rows], out=np.zeros(len(rows)), where=expanded.weights > 0
    )
    log_ratios = _INITIAL_MARGIN + np.log(fractions.clip(min=np.exp(-_INITIAL_MARGIN)))
    if output_count == 1:
        q[:, 0] = np.bincount(rows, fractions * expanded.labels, len(weights))
        z[:, 0] = np.bincount(rows, log_ratios * (2 * expanded.labels - 1), len(weights))
    else:
        q[rows, expanded.labels] = fractions
        z[rows, expanded.labels] = log_ratios
        z -= _INITIAL_MARGIN
    return records
