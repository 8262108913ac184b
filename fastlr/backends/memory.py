"""Training data in memory, which the CPU kernels read in place."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fastlr.backends.cpu.dual_ascent_plan import DualAscentPlan
from fastlr.backends.cpu.epoch_plan import EpochRunner
from fastlr.backends.cpu.moments import sum_column_moments
from fastlr.backends.cpu.reduction_plan import (
    LINK_COST,
    MIN_FLOAT32_COLUMNS,
    ReductionPlan,
    estimate_row_cost,
)
from fastlr.backends.cpu.rows import RowSelection
from fastlr.backends.cpu.storage import DesignMatrix
from fastlr.backends.design import ALL_ROWS, make_block, make_design
from fastlr.backends.fold_sums import SharedFoldPlan, can_share_sums, split_held_out_rows
from fastlr.backends.interface import Backend, BackendOptions, MemoryPlan, RowCosts
from fastlr.backends.rows import EncodedRows
from fastlr.data import (
    LabelIndicators,
    Scaling,
    Table,
    choose_scaling,
    compute_class_weights,
    make_identity_scaling,
)
from fastlr.errors import InputError
from fastlr.interfaces import GramRequest, Problems, Reduction
from fastlr.kernels.csc import CscArrays

_MIN_FLOAT32_CLASSES = 8  # with fewer, reading X takes most of a pass
# A shuffled row of separate columns misses the cache in each, so SGD copies up to 128 MB of them.
_ROW_MAJOR_VALUE_COUNTS = range(1 << 18, 1 << 24)
_RUN_LENGTH = 16  # a sample takes runs of rows, so that it reads whole cache lines in any layout


def _require_two_classes(classes: np.ndarray, class_totals: np.ndarray) -> None:
    if class_totals.ndim == 2:  # each label has two
        classes = np.arange(2)
        class_totals = class_totals.sum(axis=0)
    present = classes[class_totals > 0].tolist()
    if len(classes) < 2 or not present:
        found = f"one class, {present[0]!r}," if present else "no class"
        raise InputError(f"Fitting needs at least 2 classes, but only {found} has any weight in y.")


class SharedMetadata(NamedTuple):
    """What all partitions of a data set share. It is sent with each request to them."""

    scaling: Scaling
    intercept: bool
    classes: np.ndarray
    class_weights: np.ndarray
    n_jobs: int | None
    target_type: str

    @classmethod
    def from_rows(
        cls, rows: EncodedRows, classes: np.ndarray, totals: np.ndarray, options: BackendOptions
    ) -> Self:
        """Choose the scaling from `rows`, and the class weights from the `totals` of all rows."""
        class_weights = compute_class_weights(options.class_weight, classes, totals)
        if options.classes is None:
            _require_two_classes(classes, totals * class_weights)
        if options.is_scaled:
            scaling = choose_scaling(rows.table, rows.weights, options.intercept)
        else:
            scaling = make_identity_scaling(rows.table.n_columns)
        return cls(
            scaling, options.intercept, classes, class_weights, options.n_jobs, options.target_type
        )

    def make_backend(
        self,
        rows: EncodedRows,
        class_sums: tuple[np.ndarray, np.ndarray] | None = None,
        backend_type: type[MemoryBackend] | None = None,
        **fields: Any,
    ) -> MemoryBackend:
        """Return `rows` as a backend. `fields` override those that follow from the arguments."""
        backend_type = backend_type or MemoryBackend
        counts, totals = class_sums or rows.sum_by_class(
            np.bincount(rows.labels, minlength=len(self.classes))
        )
        derived: dict[str, Any] = {
            "rows": rows,
            "design": backend_type.make_design(rows.table, self.scaling, self.intercept),
            "schema": rows.table.schema,
            "class_counts": counts,
            "class_totals": totals * self.class_weights,
            "has_offset": bool(rows.offsets.size),
        }
        return backend_type(**self._asdict() | derived | fields)


@dataclass(kw_only=True)
class MemoryBackend(Backend):
    """`rows`, or those of them at the indices `order`. Each sample keeps the rows `outliers`."""

    is_in_memory = True
    make_design = staticmethod(make_design)

    rows: EncodedRows
    design: DesignMatrix  # of `rows.table`, under `scaling`
    order: np.ndarray = field(default_factory=lambda: ALL_ROWS)
    outliers: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    label_factors: np.ndarray | float = 1.0  # (class,): a sample's reweighting, by `rows.labels`
    is_reduced: bool = False  # see `with_reduced_precision`

    @property
    def n_rows(self) -> int:
        return len(self.order) or self.rows.table.n_rows

    @property
    def resident_table(self) -> Table:
        return self.rows.table

    @property
    def label_weights(self) -> np.ndarray:
        """The factors of the rows' weights by `rows.labels`. A matrix has its own class weights."""
        weights = self.class_weights if self.rows.matrix is None else np.ones(len(self.classes))
        return weights * self.label_factors

    @cached_property
    def block(self) -> RowSelection:
        """The rows as the kernels take them."""
        return make_block(
            self.design, self.rows, self.order, self.label_weights, self.class_weights
        )

    @cached_property
    def _block_by_class(self) -> RowSelection:
        """`block` with its rows sorted by class, so that a pair reads only its own."""
        if self.rows.matrix is not None:  # any row may have a fraction of any class
            return self.block
        labels = self.rows.labels[self.order] if len(self.order) else self.rows.labels
        ranks = np.argsort(labels.astype(np.min_scalar_type(len(self.classes))), kind="stable")
        starts = np.searchsorted(labels[ranks], np.arange(len(self.classes) + 1))
        return self.block._replace(
            order=self.order[ranks] if len(self.order) else ranks, class_starts=starts
        )

    @cached_property
    def row_costs(self) -> RowCosts:
        dense = self.n_dense
        read = estimate_row_cost(self.block) - LINK_COST
        entries = (read - dense) / 4
        has_fast_float32 = dense >= MIN_FLOAT32_COLUMNS
        dense_gram = 15 + dense * (0.5 + dense / (64 if has_fast_float32 else 18))
        return RowCosts(
            read, dense_gram + entries * (5 + dense / 4 + 1.5 * entries), has_fast_float32
        )

    @cached_property
    def by_column(self) -> CscArrays:
        table = self.rows.table
        columns = np.empty((table.n_dense, table.n_rows))
        if table.n_dense:
            self.scaling.transform_dense(table, slice(None), slice(table.n_dense), columns.T)
        return CscArrays.from_columns(columns, self.scaling.shift_sparse(table))

    def plan(self, problems: Problems, reduction: Reduction, grams: GramRequest) -> MemoryPlan:
        block = self._block_by_class if problems.is_pairwise else self.block
        allows_float32 = self.is_reduced and not problems.is_pairwise
        plan = ReductionPlan(block, self.n_jobs, problems, reduction, grams, allows_float32)
        if not can_share_sums(self.n_rows, problems, reduction, grams):
            return plan
        return SharedFoldPlan(plan, problems, reduction, lambda: self._held_out)

    @cached_property
    def _held_out(self) -> dict[int, Self]:
        assert self.rows.folds is not None
        parts = split_held_out_rows(self.rows.folds, self.order)
        return {fold: replace(self, order=rows) for fold, rows in parts.items()}

    def plan_epochs(self, problems: Problems, batch_size: int) -> EpochRunner:
        if self.rows.is_dropped is not None and 0 < (~self.rows.is_dropped).sum() < self.n_rows:
            kept = replace(self, order=np.flatnonzero(~self.rows.is_dropped))
            return kept.plan_epochs(problems, batch_size)  # so that no batch holds a dropped row
        table = self.rows.table
        is_copied = table.n_rows * table.n_dense in _ROW_MAJOR_VALUE_COUNTS
        if isinstance(table.dense, list) and batch_size < self.n_rows and is_copied:
            table = replace(table, dense=np.stack(table.dense, axis=1, dtype=np.float64))
            return self.with_table(table, self.scaling).plan_epochs(problems, batch_size)
        block = self._block_by_class if problems.is_pairwise else self.block
        return EpochRunner(block, self.n_jobs, problems, batch_size)

    def plan_dual_ascent(self, problem: Problems, C: float, seed: int) -> DualAscentPlan:
        matrix = self.rows.matrix
        masses = None if matrix is None else matrix.compute_masses(self.class_weights, problem)
        return DualAscentPlan(self.block, masses, problem, C, self.intercept, seed)

    def sum_moments(self) -> np.ndarray:
        """Return the result of `statistics.sum_moments`."""
        return sum_column_moments(self.block, self.n_jobs)

    def map[T](self, function: Callable[[Any], T]) -> list[T]:
        return [function(self)]

    def with_reduced_precision(self) -> Self | None:
        is_faster = (
            len(self.classes) >= _MIN_FLOAT32_CLASSES and self.n_dense >= MIN_FLOAT32_COLUMNS
        )
        return replace(self, is_reduced=True) if is_faster and not self.design.n_sparse else None

    def with_table(self, table: Table, scaling: Scaling) -> Self:
        """Return the same targets with other columns."""
        design = self.make_design(table, scaling, self.intercept)
        return replace(self, rows=replace(self.rows, table=table), scaling=scaling, design=design)

    def select_columns(self, columns: np.ndarray) -> Self:
        if len(columns) == self.rows.table.n_columns:
            return self
        scaling = Scaling(self.scaling.centre[columns], self.scaling.scale[columns])
        return self.with_table(self.rows.table.select_columns(columns), scaling)

    def with_centre(self, centre: np.ndarray) -> Self:
        return self.with_table(self.rows.table, self.scaling._replace(centre=centre))

    def with_folds(self, folds: np.ndarray) -> Self:
        return replace(self, rows=self.rows.with_folds(folds))

    def select_fold(self, fold: int) -> Self:
        return replace(self, rows=self.rows.select_fold(fold))

    def _list_kept_rows(self, min_class_rows: float, max_count: int) -> np.ndarray:
        """Return the `outliers`, and up to `max_count` rows with the rare value of a label."""
        if not isinstance(matrix := self.rows.matrix, LabelIndicators):
            return self.outliers
        counts = matrix.value_counts.ravel()
        ranks = np.argsort(counts, kind="stable")
        rare = ranks[(counts[ranks] < min_class_rows) & (counts[ranks].cumsum() <= max_count)]
        rows = matrix.find_rows(rare)
        return np.union1d(
            self.outliers, np.intersect1d(rows, self.order) if len(self.order) else rows
        )

    def sample_rows(self, size: int, min_class_rows: int, rng: np.random.Generator) -> Self:
        run_count = size // _RUN_LENGTH
        stride = self.n_rows // run_count
        starts = np.arange(run_count) * stride + rng.integers(
            stride - _RUN_LENGTH + 1, size=run_count
        )
        order = (starts[:, None] + np.arange(_RUN_LENGTH)).ravel()
        fraction = len(order) / self.n_rows
        order = self.order[order] if len(self.order) else order
        is_rare = self.class_counts * fraction < min_class_rows
        is_rare &= self.class_counts[is_rare].sum() <= size
        if is_rare.any():
            is_rare_row = is_rare[self.rows.labels]
            if self.rows.is_dropped is not None:  # their label is 0, but `class_counts` omits them
                is_rare_row &= ~self.rows.is_dropped
            rare = (
                self.order[is_rare_row[self.order]] if len(self.order) else is_rare_row.nonzero()[0]
            )
            order = np.sort(np.concatenate([order[~is_rare_row[order]], rare]))
        factors = np.where(is_rare, 1.0, 1 / fraction)
        rows = self.rows
        if len(kept := self._list_kept_rows(min_class_rows / fraction, size // 2)):
            is_sampled = np.zeros(len(rows.labels), bool)
            is_sampled[order] = is_sampled[kept] = True
            order = np.flatnonzero(is_sampled)
            weights = rows.weights.copy() if len(rows.weights) else np.ones(len(rows.labels))
            weights[kept] /= factors[rows.labels[kept]]
            rows = replace(rows, weights=weights)
        return replace(
            self,
            rows=rows,
            order=order,
            outliers=self.outliers[:0],  # nested samples must keep shrinking
            label_factors=self.label_factors * factors,
            class_counts=self.class_counts / factors,
            sample_fraction=self.sample_fraction * fraction,
        )
