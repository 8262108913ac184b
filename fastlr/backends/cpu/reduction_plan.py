"""Reductions over the rows of a block: the cost model, the buffers and the sum over chunks.

Coefficients have shape (problem, output, column). The chunks depend only on the problems and are
added in order, so results do not depend on the thread count. Work is counted in multiply-adds.
"""

import math
from typing import Any

import numpy as np

from fastlr.backends.cpu.accumulate import Accumulators, ReductionRequest, accumulate_rows
from fastlr.backends.cpu.bound_pass import BoundPass
from fastlr.backends.cpu.column_blocks import (
    SINGLE_BLOCK,
    ColumnBlocks,
    make_column_blocks,
    store_sparse_margins,
)
from fastlr.backends.cpu.dual import COMPENSATED_SUM_COUNT
from fastlr.backends.cpu.float32_tiles import NO_FLOAT32_BUFFERS, allocate_float32_buffers
from fastlr.backends.cpu.grams import GramBuffers
from fastlr.backends.cpu.layouts import erase_layout
from fastlr.backends.cpu.rows import RowSelection
from fastlr.backends.cpu.storage import ColumnPointers, DesignMatrix
from fastlr.backends.cpu.tiles import KernelCoefficients, TileBuffers, allocate_tile_buffers
from fastlr.interfaces import NO_GRAMS, GramKind, GramRequest, Problems, Reduction, ReductionResult
from fastlr.kernels.algebra import add_chunks, copy_transposed
from fastlr.kernels.runtime import (
    LANES,
    MIN_PARALLEL_WORK,
    allocate_aligned,
    count_workers,
    round_up,
)

_MAX_TASKS = 64
_MAX_ACCUMULATOR_VALUES = 1 << 22  # over all tasks; two chunks may exceed it
_MAX_SPARSE_BLOCKS = 16  # with more, scanning the entries takes most of each task's time
_TILE_VALUES = 3072  # float64 values that stay in the first-level cache
_MIN_WIDE_COLUMNS = 384  # from which two tiles of 64 rows exceed the second-level cache
_MIN_FLOAT32_HEIGHT = 96  # each tile's product is converted and added in float64
_GRAM_BATCH_ROWS = 128  # sampled rows per update of a Gram matrix
MIN_FLOAT32_COLUMNS = 64  # the dense column count from which float32 Gram products are faster
LINK_COST = 30  # the work of the link function for one output of one row
_NO_GRAM_BUFFERS = GramBuffers(np.empty((0, 0, 0)), np.empty((0, 0, 0), np.float32))
_NO_UNUSED_SUMS = (np.empty((0, 0)), np.empty((0, 0)), np.empty((0, 0, 0)))


def arrange_coefficients(
    coefficients: np.ndarray, group_count: int, has_sparse: bool
) -> KernelCoefficients:
    """Return both kernel layouts. With one output per group, they are views of `coefficients`."""
    by_output = np.ascontiguousarray(coefficients).reshape(group_count, -1, coefficients.shape[-1])
    if not has_sparse:
        return KernelCoefficients(by_output, np.empty((group_count, 0, 0)))
    if by_output.shape[1] == 1:
        return KernelCoefficients(by_output, by_output.reshape(group_count, -1, 1))
    by_column = np.empty(by_output.mT.shape)
    copy_transposed(by_column, by_output)
    return KernelCoefficients(by_output, by_column)


def estimate_row_cost(block: RowSelection) -> float:
    """Return the work of one output on an average row."""
    design = block.design
    nonzeros_per_row = 0 if design.sparse is None else len(design.sparse.data) / design.n_rows
    return design.n_dense + 4 * nonzeros_per_row + LINK_COST


def choose_tile_height(width: int, output_count: int) -> int:
    """Return a multiple of 32 rows that fits the first-level cache, or else the minimum height."""
    cached_height = _TILE_VALUES // (width + output_count) // 32 * 32
    return max(64 if width < _MIN_WIDE_COLUMNS else 32, min(256, cached_height))


def choose_chunk_count(work: float, accumulator_size: int, group_count: int) -> int:
    """Return the chunks per group, a power of two, given one group's work and count of sums."""
    if work * group_count < MIN_PARALLEL_WORK:
        return 1
    # Each chunk's sums take memory, and time to clear and add.
    limit = max(2, min(_MAX_ACCUMULATOR_VALUES / group_count, work / 64) / accumulator_size)
    chunk_count = min(
        (8 * work / MIN_PARALLEL_WORK) ** 0.5,
        _MAX_TASKS / group_count,
        limit if group_count == 1 else limit - 1,
    )
    return 1 << int(max(chunk_count, 1)).bit_length() - 1


class ReductionPlan:
    """A `Reduction` and its Gram matrices over a block, with buffers that every run reuses.

    If `allows_float32`, a plain gradient pass over dense columns multiplies in that precision.
    """

    def __init__(
        self,
        block: RowSelection,
        n_jobs: int | None,
        problems: Problems,
        reduction: Reduction,
        grams: GramRequest,
        allows_float32: bool = False,
    ) -> None:
        self.block = block
        self.erased_block = erase_layout(block)
        self.problems = problems
        self.reduction = reduction
        self.has_step = reduction in (Reduction.HESSIAN_PRODUCT, Reduction.DUAL_GRADIENT)
        self.group_count = 1
        self.row_count = len(block.order) or block.design.n_rows  # of an average group
        if problems.is_pairwise:
            self.group_count = len(problems.classes)
        if len(block.class_starts):
            self.row_count = 2 * self.row_count // (len(block.class_starts) - 1)
        self.output_count = problems.classes.size // self.group_count

        shapes = self._list_accumulator_shapes(block.design, grams)
        has_products = grams.kind not in (GramKind.PER_ROW, GramKind.INTERCEPTS)
        gram_count = shapes[-1][0] if has_products else 0
        cost = estimate_row_cost(block)
        gram_cost = 4 + grams.min_probability * cost**2 / 8
        work = self.row_count * (self.output_count * cost + gram_count * gram_cost)
        self.chunk_count = choose_chunk_count(work, sum(map(math.prod, shapes)), self.group_count)
        task_count = self.group_count * self.chunk_count
        self.sums = Accumulators(*[allocate_aligned((task_count, *shape)) for shape in shapes])
        self.worker_count = count_workers(n_jobs, task_count, work * self.group_count)
        block_count = 1
        if (
            self.worker_count == self.chunk_count > 1
            and has_products
            and self._can_divide_columns()
        ):
            # Every block repeats the work that does not go into its Gram matrices.
            max_block_count = int(gram_count * gram_cost / (self.output_count * cost))
            if not gram_count and self.sums.sparse_vectors.size:
                max_block_count = _MAX_SPARSE_BLOCKS
            max_task_count = min(choose_chunk_count(work, 1, 1), task_count * max_block_count)
            block_count = max(count_workers(n_jobs, max_task_count, work) // task_count, 1)
            self.worker_count *= block_count
        is_float32 = allows_float32 and reduction == Reduction.GRADIENT and not grams.kind
        min_height = _MIN_FLOAT32_HEIGHT if is_float32 else 0
        if gram_count:  # a tile's sample should fill a batch
            min_height = min(1024, int(_GRAM_BATCH_ROWS / grams.min_probability))
        self.buffers = self._allocate_buffers(block.design, min_height)
        self.gram_buffers = (
            self._allocate_gram_buffers(block.design, grams) if gram_count else _NO_GRAM_BUFFERS
        )
        self.float32_buffers = NO_FLOAT32_BUFFERS
        if is_float32:
            self.float32_buffers = allocate_float32_buffers(
                self.worker_count,
                self.buffers.values.shape[1],
                block.design.n_dense,
                self.output_count,
            )
        self.blocks = SINGLE_BLOCK
        self.unused_sums: Any = _NO_UNUSED_SUMS
        if block_count > 1:
            self._divide_columns(block_count, has_grams=gram_count > 0)

    def _can_divide_columns(self) -> bool:
        return self.group_count == 1 and self.reduction != Reduction.COMPENSATED_GRADIENT

    def _divide_columns(self, block_count: int, has_grams: bool) -> None:
        design = self.erased_block.design
        self.blocks = make_column_blocks(self.block.design, block_count, has_grams, self.buffers)
        self.erased_block = self.erased_block._replace(design=design._replace(n_sparse=0))
        self.unused_sums = tuple(
            allocate_aligned((self.worker_count, *sums.shape[1:])) for sums in self.sums[:3]
        )

    def _store_sparse_margins(self, *points: KernelCoefficients) -> ColumnBlocks:
        """Return `blocks` with the sparse margins at `points`, unless those outweigh X."""
        design = self.block.design
        shape = (len(points), design.n_rows, self.output_count)
        if design.sparse is None or math.prod(shape) > len(design.sparse.data):
            return self.blocks
        margins = np.empty(shape)
        for point, result in zip(points, margins, strict=True):
            sparse = point.by_column[0, design.n_dense :]
            store_sparse_margins(self.worker_count, self.erased_block, sparse, self.buffers, result)
        return self.blocks._replace(margins=margins)

    def _list_accumulator_shapes(
        self, design: DesignMatrix, grams: GramRequest
    ) -> list[tuple[int, ...]]:
        """Return the shapes of one task's `Accumulators`."""
        group_size = len(self.problems.classes) // self.group_count
        matrix_count = group_size * grams.rates.shape[1]
        column_count = design.n_dense + design.n_sparse
        sum_counts = {Reduction.LOSS: 0, Reduction.COMPENSATED_GRADIENT: COMPENSATED_SUM_COUNT}
        vector_count = self.output_count * sum_counts.get(self.reduction, 1)
        matrix_shapes = {
            GramKind.PER_ROW: (1, self.row_count),
            GramKind.INTERCEPTS: (self.problems.classes.shape[1],) * 2,
        }
        return [
            (group_size + LANES,),
            ((2 * group_size if self.has_step else matrix_count) + LANES,),
            (vector_count, round_up(design.n_dense) + LANES),
            (column_count if design.n_sparse else 0, vector_count),
            (matrix_count, *matrix_shapes.get(grams.kind, (column_count, column_count))),
        ]

    def _allocate_buffers(self, design: DesignMatrix, min_height: int) -> TileBuffers:
        """Choose the tile height, and allocate for it."""
        width = design.transform.shape[1]
        min_height = min(min_height, (1 << 20) // (width + self.output_count))
        height = max(choose_tile_height(width, self.output_count), min_height)
        if isinstance(design.dense, ColumnPointers):  # long contiguous reads from each column
            height = max(height, min(256, (1 << 15) // width))
        height = min(round_up(height, 32), round_up(self.row_count + 1))
        return allocate_tile_buffers(self.worker_count, height, width, self.output_count)

    def _allocate_gram_buffers(self, design: DesignMatrix, grams: GramRequest) -> GramBuffers:
        """Choose the dtype of the Gram products, and allocate for it."""
        width = design.transform.shape[1]
        uses_float32 = grams.allows_float32 and design.n_dense >= MIN_FLOAT32_COLUMNS
        dtype = "float32" if uses_float32 else "float64"
        shape = (self.worker_count, _GRAM_BATCH_ROWS, round_up(width, 2 * LANES))
        rows = allocate_aligned(shape, dtype)
        rows[..., width:] = 0
        return _NO_GRAM_BUFFERS._replace(**{dtype: rows})

    def _list_arguments(
        self,
        coefficients: KernelCoefficients,
        step: KernelCoefficients,
        grams: GramRequest,
        blocks: ColumnBlocks,
    ) -> tuple[Any, ...]:
        """Return the arguments of `accumulate_rows` that follow the worker count."""
        request = ReductionRequest(
            int(self.reduction),
            int(grams.kind),
            self.chunk_count,
            self.has_step,
            step,
            grams.rates,
            grams.min_probability,
            self.gram_buffers,
            self.float32_buffers,
            blocks,
            self.unused_sums,
        )
        return self.erased_block, self.problems, coefficients, request, self.buffers, self.sums

    def _arrange(self, coefficients: np.ndarray) -> KernelCoefficients:
        return arrange_coefficients(coefficients, self.group_count, self.block.design.n_sparse > 0)

    def bind(self, coefficients: np.ndarray, grams: GramRequest) -> BoundPass:
        """Return a gradient pass that reads the C-ordered `coefficients` whenever it is run."""
        arranged = self._arrange(coefficients)
        arguments = self._list_arguments(arranged, arranged, grams, self.blocks)
        bound = accumulate_rows.bind(self.worker_count, *arguments)
        return BoundPass(bound, arranged, self.sums, self.block.design.n_dense)

    def run(
        self,
        coefficients: np.ndarray,
        grams: GramRequest = NO_GRAMS,
        step: np.ndarray | None = None,
    ) -> ReductionResult:
        """Make one pass over the rows. The next run overwrites the returned Gram matrices."""
        design = self.block.design
        problem_count, _, column_count = coefficients.shape
        arranged = self._arrange(coefficients)
        if self.float32_buffers is not NO_FLOAT32_BUFFERS:
            self.float32_buffers.coefficients[:] = arranged.by_output[0]
        arranged_step = arranged
        points = [arranged]
        if step is not None:  # a shift of the intercepts needs no sparse product
            has_sparse = design.n_sparse > 0 and bool(step[..., design.n_dense :].any())
            arranged_step = arrange_coefficients(step, self.group_count, has_sparse)
            points += [arranged_step] if has_sparse else []
        blocks = self.blocks
        if len(blocks.entries.data):
            blocks = self._store_sparse_margins(*points)
        arguments = self._list_arguments(arranged, arranged_step, grams, blocks)
        accumulate_rows(self.worker_count, *arguments)
        sums = (
            Accumulators(*map(self._sum_chunks, self.sums)) if self.chunk_count > 1 else self.sums
        )
        vectors = np.empty((*sums.dense_vectors.shape[:2], column_count))
        if design.n_sparse:
            copy_transposed(vectors, sums.sparse_vectors)
        vectors[..., : design.n_dense] = sums.dense_vectors[..., : design.n_dense]
        return ReductionResult(
            sums.losses[:, :-LANES].flatten(),
            vectors.reshape(problem_count, -1, column_count) if vectors.size else vectors,
            sums.grams.reshape(problem_count, grams.rates.shape[1], *sums.grams.shape[2:]),
            sums.scalars[:, :-LANES].copy().reshape(problem_count, -1),
        )

    def _sum_chunks(self, sums: np.ndarray) -> np.ndarray:
        """Reduce `sums` from shape (task, ...) to (group, ...)."""
        add_chunks(sums.reshape(1, -1), len(sums), self.chunk_count)
        return np.ascontiguousarray(sums[:: self.chunk_count])
