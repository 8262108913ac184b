"""The buffers of SGD epochs over rows in memory."""

import numpy as np

from fastlr.backends.cpu import tiles
from fastlr.backends.cpu.layouts import erase_layout
from fastlr.backends.cpu.reduction_plan import (
    arrange_coefficients,
    choose_tile_height,
    estimate_row_cost,
)
from fastlr.backends.cpu.rows import RowSelection
from fastlr.backends.cpu.sgd_epoch import EpochWorkspace, run_epoch
from fastlr.interfaces import EpochResult, EpochSchedule, Problems
from fastlr.kernels.runtime import count_workers, round_up


class EpochRunner:
    """Runs SGD epochs over a block, with buffers that every epoch reuses."""

    def __init__(
        self, block: RowSelection, n_jobs: int | None, problems: Problems, batch_size: int
    ) -> None:
        self.block = block
        self._erased_block = erase_layout(block)
        self.problems = problems
        design = block.design
        self.group_count = len(problems.classes) if problems.is_pairwise else 1
        class_sizes = np.sort(np.diff(block.class_starts))
        max_rows = class_sizes[-2:].sum() if len(class_sizes) else design.n_rows
        output_count = problems.classes.size // self.group_count
        width = design.transform.shape[1]
        height = min(choose_tile_height(width, output_count), round_up(batch_size, 32))
        self.worker_count = count_workers(
            n_jobs, self.group_count, self.group_count * max_rows * estimate_row_cost(block)
        )
        self.buffers = tiles.allocate_tile_buffers(self.worker_count, height, width, output_count)
        column_count = design.n_dense + design.n_sparse
        self.workspace = EpochWorkspace(
            np.empty((self.worker_count, max_rows), np.int64),
            np.zeros((self.worker_count, output_count, width + 16)),
            np.zeros((self.worker_count, column_count if design.n_sparse else 0, output_count)),
            np.arange(column_count),
            *np.empty((2, self.worker_count, design.n_sparse), np.int64),
        )

    def run(self, coefficients: np.ndarray, schedule: EpochSchedule) -> EpochResult:
        """Run one epoch, in place on the C-ordered `coefficients` (problem, output, column)."""
        design = self.block.design
        arranged = arrange_coefficients(coefficients, self.group_count, design.n_sparse > 0)
        decays = (schedule.rates.mT * schedule.ridge).max(axis=(1, 2)) * schedule.strengths
        is_lazy = bool(decays.max() < 1 and not schedule.noise.any())
        result = EpochResult(
            np.zeros(len(coefficients)),
            np.zeros(self.group_count),
            np.zeros_like(schedule.rates),
        )
        run_epoch(
            self.worker_count,
            self._erased_block,
            self.problems,
            arranged,
            schedule,
            is_lazy,
            self.buffers,
            self.workspace,
            result,
        )
        if design.n_sparse:
            arranged.by_output[..., design.n_dense :] = arranged.by_column[:, design.n_dense :].mT
        return result._replace(coefficients=result.coefficients.mT.reshape(coefficients.shape))
