"""SGD epochs over partitioned rows, after an external shuffle.

If the rows are sorted, minibatches taken partition by partition would forget one class while
learning the next. So the rows are distributed once into buckets on disk that each resemble the
whole, and an epoch takes its steps on one bucket at a time.
"""

import collections
import contextlib
import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastlr.backends.cpu.reduction_plan import estimate_row_cost
from fastlr.backends.cpu.sgd_epoch import apply_full_batch_step
from fastlr.backends.interface import Backend, sum_tuples
from fastlr.backends.rows import EncodedRows
from fastlr.interfaces import EpochResult, EpochSchedule, Problems
from fastlr.io import SpillFile

BUCKET_BYTES = 64 << 20
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def _count_group_rows(backend: Backend, problems: Problems) -> np.ndarray:
    """Return the number of rows of each group of problems."""
    if not problems.is_pairwise:
        return np.array([backend.class_counts.sum()])
    counts = backend.class_counts
    if backend.target_type != "classes":  # every pair reads all rows
        return np.full(len(problems.classes), counts.sum())
    return counts[problems.classes[:, 0]] + counts[problems.negative_classes]


def _to_row_major(rows: EncodedRows) -> EncodedRows:
    columns = rows.table.dense
    if not isinstance(columns, list):
        return rows
    dtype = np.result_type(np.float32, *{column.dtype for column in columns})
    return replace(rows, table=replace(rows.table, dense=np.array(columns, dtype).T))


class PartitionedEpochs:
    """An `EpochPlan` for a `PartitionedBackend`, which closes the spill file of the buckets."""

    def __init__(self, backend: Any, problems: Problems) -> None:
        self._backend = backend
        self._problems = problems
        self._row_counts = np.maximum(_count_group_rows(backend, problems), 1)
        self._buckets: list[list[int]] = []  # indices into the spill file
        self.group_count = len(self._row_counts)

    def _fill_buckets(self, schedule: EpochSchedule) -> None:
        """Write buckets of whole minibatches. Unless they are shuffled, the rows keep order."""
        row_count = self._backend.n_rows
        height = int(BUCKET_BYTES / (8 * estimate_row_cost(self._backend.sample.block)))
        height = max(height // schedule.batch_size, 1) * schedule.batch_size
        # A multiplier that permutes the row indices, and spreads any range of them evenly.
        stride = round(_GOLDEN_RATIO * row_count) if schedule.shuffled else 1
        while math.gcd(stride, row_count) > 1:
            stride += 1
        self._spill = self._backend.resources.enter_context(contextlib.closing(SpillFile()))
        records = collections.defaultdict(list)
        for rows in map(_to_row_major, self._backend.partitions):
            positions = rows.first_row * stride % row_count + np.arange(len(rows.labels)) * stride
            buckets = (positions % row_count // height).astype(
                np.min_scalar_type(row_count // height)
            )
            order = np.argsort(buckets, kind="stable")
            if rows.is_dropped is not None:
                order = order[~rows.is_dropped[order]]
            for indices in filter(
                len, np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1)
            ):
                records[buckets[indices[0]]].append(self._spill.append(rows.take(indices)))
        self._buckets = [records[bucket] for bucket in sorted(records)]

    def run(self, coefficients: np.ndarray, schedule: EpochSchedule) -> EpochResult:
        """Run one epoch, updating `coefficients` in place."""
        if schedule.batch_size >= self._backend.class_counts.sum():
            return self._take_full_batch_step(coefficients, schedule)
        if not self._buckets:
            self._fill_buckets(schedule)
        rng = np.random.default_rng(schedule.key)
        order = (
            rng.permutation(len(self._buckets)) if schedule.shuffled else range(len(self._buckets))
        )
        results = (
            self._run_bucket(
                self._buckets[index], coefficients, schedule._replace(key=int(rng.integers(2**63)))
            )
            for index in order
        )
        return EpochResult(*sum_tuples(results))

    def _run_bucket(
        self, records: list[int], coefficients: np.ndarray, schedule: EpochSchedule
    ) -> tuple[np.ndarray, ...]:
        """Take the steps on one bucket, and return its contribution to the epoch's means."""
        bucket = self._backend.metadata.make_backend(
            EncodedRows.stack([self._spill[i] for i in records])
        )
        fractions = _count_group_rows(bucket, self._problems) / self._row_counts
        schedule = schedule._replace(weights=schedule.weights * fractions)
        plan = bucket.plan_epochs(self._problems, schedule.batch_size)
        losses, accuracies, average = plan.run(coefficients, schedule)
        losses = np.where(fractions > 0, losses, 0)  # a pair may have no rows here
        return fractions * losses, fractions * accuracies, fractions[:, None, None] * average

    def _take_full_batch_step(
        self, coefficients: np.ndarray, schedule: EpochSchedule
    ) -> EpochResult:
        """The partitions' gradients add up, but the penalty and the noise must enter only once."""
        zeros = np.zeros_like(schedule.ridge)
        unit_rate = schedule._replace(
            rates=np.ones_like(schedule.rates), ridge=zeros, lasso=zeros, noise=zeros
        )
        task = partial(_compute_gradient, self._problems, coefficients, unit_rate)
        losses, accuracies, gradient = self._backend.sum(task, coefficients.size)
        updated, gradient = (
            values.reshape(schedule.rates.mT.shape).mT.copy() for values in (coefficients, gradient)
        )
        apply_full_batch_step(updated, gradient, np.arange(len(zeros)), schedule, losses)
        coefficients[:] = updated.mT.reshape(coefficients.shape)
        return EpochResult(losses, accuracies, coefficients.copy())


def _compute_gradient(
    problems: Problems, start: np.ndarray, unit_rate: EpochSchedule, partition: Backend
) -> tuple[np.ndarray, ...]:
    """Return a partition's contributions to the loss, the accuracy and the gradient."""
    end = start.copy()
    losses, accuracies, _ = partition.plan_epochs(problems, partition.n_rows).run(end, unit_rate)
    return np.where(_count_group_rows(partition, problems) > 0, losses, 0), accuracies, start - end
