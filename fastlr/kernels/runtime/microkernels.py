"""Microkernels of matrix products, which hold a block of the result in vector registers.

Their loops are generated, because the unrolling depends on the processor. Each returns the
(height, width) of its largest block, by which the caller advances.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from fastlr.kernels.runtime.intrinsics import (
    INDEX,
    ArrayEmitter,
    define_intrinsic,
    emit_broadcast,
    emit_lane_sums,
    emit_multiply_add,
    emit_prefetch,
)

OUTER_BLOCK_HEIGHT = 4
_INNER_BLOCK_HEIGHT = 3
_MAX_CACHED_ROWS = 64  # a result with more rows is prefetched while the products are summed
_BLOCK_SHAPE = types.UniTuple(types.int64, 2)


def _get_register_shape(matrix: ArrayEmitter) -> tuple[int, int]:
    """Return how many elements of `matrix` fit in a vector register, and the register count."""
    triple, _, features = matrix.context.codegen().magic_tuple()
    if "+avx512f" in features:
        return 512 // matrix.bits, 32
    if "+avx" in features:
        return 256 // matrix.bits, 16
    return 128 // matrix.bits, 16 if triple.startswith("x86") else 32


def _branch_on_size(
    builder: Any, start: Any, stop: Any, sizes: Sequence[int], step: int = 1
) -> Iterator[int]:
    """Yield each of the descending `sizes`, with `builder` in the branch for that block size.

    At run time the branch taken has the smallest size with ``start + size * step >= stop``, or
    else the largest size.
    """
    if len(sizes) == 1:
        yield sizes[0]
    else:
        smaller_stop = builder.add(start, INDEX(sizes[1] * step))
        with builder.if_else(builder.icmp_signed("<", smaller_stop, stop)) as (largest, smaller):
            with largest:
                yield sizes[0]
            with smaller:
                yield from _branch_on_size(builder, start, stop, sizes[1:], step)


def _clamp_rows(builder: Any, matrix: ArrayEmitter, first_row: Any, count: int) -> list[Any]:
    """Emit `count` consecutive row indices. Those past the end of `matrix` repeat its last row."""
    last_row = builder.add(matrix.shape[0], INDEX(-1))
    rows = (builder.add(first_row, INDEX(offset)) for offset in range(count))
    return [builder.select(builder.icmp_signed("<", row, last_row), row, last_row) for row in rows]


def _allocate_totals(
    builder: Any, matrix: ArrayEmitter, height: int, width: int
) -> list[list[Any]]:
    """Emit (height, width) vector accumulators, which LLVM promotes to registers."""
    zeros = ir.VectorType(matrix.element_type, _get_register_shape(matrix)[0])(None)
    return [
        [cgutils.alloca_once_value(builder, zeros) for _ in range(width)] for _ in range(height)
    ]


def _accumulate(builder: Any, total: Any, first: Any, second: Any) -> None:
    builder.store(emit_multiply_add(builder, first, second, builder.load(total)), total)


def _add_to_result(
    builder: Any,
    result: ArrayEmitter,
    first_row: Any,
    first_column: Any,
    block: Iterable[list[Any]],
) -> None:
    """Add `block`, a list of consecutive vectors per row, within the bounds of `result`."""
    rows = list(block)
    lane_count = rows[0][0].type.count
    stop = builder.add(first_column, INDEX(len(rows[0]) * lane_count))
    # Without AVX-512, a masked store takes tens of cycles.
    with builder.if_else(builder.icmp_signed("<=", stop, result.shape[1])) as branches:
        for branch, is_clipped in zip(branches, (False, True), strict=True):
            with branch:
                for offset, vectors in enumerate(rows):
                    row = builder.add(first_row, INDEX(offset))
                    with builder.if_then(builder.icmp_signed("<", row, result.shape[0])):
                        _add_to_row(builder, result, row, first_column, vectors, is_clipped)


def _add_to_row(
    builder: Any, result: ArrayEmitter, row: Any, start: Any, vectors: list[Any], is_clipped: bool
) -> None:
    for index, vector in enumerate(vectors):
        lane_count = vector.type.count
        is_masked = is_clipped and vector is vectors[-1]
        column = builder.add(start, INDEX(index * lane_count))
        addend = builder.fpext(vector, ir.VectorType(result.element_type, lane_count))
        total = builder.fadd(result.load(row, column, lane_count, is_masked), addend)
        result.store(row, column, total, is_masked)


@define_intrinsic(lambda *args: _BLOCK_SHAPE(*args[:3], types.int64, types.int64, types.int64))
def add_outer_block(
    builder: Any, result: Any, left: Any, right: Any, row: Any, column: Any, stop: Any
) -> Any:
    """Add a block of ``left @ right`` at ``result[row, column]``, as a sum of outer products.

    The block omits the vectors that start at or after the column `stop`.
    """
    lane_count, register_count = _get_register_shape(right)
    max_width = 4 if register_count == 32 else 3
    for height in _branch_on_size(builder, row, result.shape[0], (OUTER_BLOCK_HEIGHT, 1)):
        for width in _branch_on_size(builder, column, stop, range(max_width, 0, -1), lane_count):
            totals = _allocate_totals(builder, right, height, width)
            columns = [builder.add(column, INDEX(index * lane_count)) for index in range(width)]
            rows = _clamp_rows(builder, result, row, height)
            _prefetch_block(builder, result, rows, column, width * lane_count)
            with cgutils.for_range(builder, left.shape[1]) as loop:
                vectors = [right.load(loop.index, start, lane_count) for start in columns]
                for left_row, row_totals in zip(rows, totals, strict=True):
                    pointer = left.get_pointer(left_row, loop.index, is_strided=True)
                    factor = emit_broadcast(builder, builder.load(pointer), lane_count)
                    for total, vector in zip(row_totals, vectors, strict=True):
                        _accumulate(builder, total, factor, vector)
            _add_to_result(
                builder,
                result,
                row,
                column,
                ([*map(builder.load, row_totals)] for row_totals in totals),
            )
    return ir.ArrayType(INDEX, 2)([OUTER_BLOCK_HEIGHT, max_width * lane_count])


def _prefetch_block(
    builder: Any, result: ArrayEmitter, rows: list[Any], column: Any, column_count: int
) -> None:
    with builder.if_then(builder.icmp_signed(">", result.shape[0], INDEX(_MAX_CACHED_ROWS))):
        for row, offset in itertools.product(rows, range(0, column_count + 1, 8)):
            emit_prefetch(builder, result.get_pointer(row, builder.add(column, INDEX(offset))))


@define_intrinsic(lambda *args: _BLOCK_SHAPE(*args[:3], types.int64, types.int64, args[2].dtype))
def add_inner_block(
    builder: Any, result: Any, left: Any, right: Any, row: Any, column: Any, factor: Any
) -> Any:
    """Add a block of ``factor * left @ right.T`` at ``result[row, column]``, as dot products."""
    lane_count, register_count = _get_register_shape(right)
    width = register_count // 4
    for height in _branch_on_size(builder, row, result.shape[0], (_INNER_BLOCK_HEIGHT, 1)):
        totals = _allocate_totals(builder, right, height, width)
        right_rows = _clamp_rows(builder, right, column, width)
        left_rows = _clamp_rows(builder, result, row, height)
        for start, is_masked in _loop_over_vectors(builder, left.shape[1], lane_count):
            left_vectors = [left.load(index, start, lane_count, is_masked) for index in left_rows]
            for index, right_row in enumerate(right_rows):
                right_vector = right.load(right_row, start, lane_count, is_masked)
                for row_totals, left_vector in zip(totals, left_vectors, strict=True):
                    _accumulate(builder, row_totals[index], left_vector, right_vector)
        sums = (emit_lane_sums(builder, [*map(builder.load, row_totals)]) for row_totals in totals)
        block = ([builder.fmul(vector, emit_broadcast(builder, factor, width))] for vector in sums)
        _add_to_result(builder, result, row, column, block)
    return ir.ArrayType(INDEX, 2)([_INNER_BLOCK_HEIGHT, width])


def _loop_over_vectors(builder: Any, length: Any, lane_count: int) -> Iterator[tuple[Any, bool]]:
    """Yield (start, is_masked) in the body of a loop, then for the peeled last iteration."""
    last_start = builder.and_(builder.add(length, INDEX(-1)), INDEX(-lane_count))
    with cgutils.for_range_slice(builder, INDEX(0), last_start, INDEX(lane_count)) as (start, _):
        yield start, False
    yield last_start, True
