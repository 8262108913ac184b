"""A SIMD vector of float64 for loops too short or irregular for LLVM to vectorise well.

Matrices may be slices, but their rows must be contiguous. Clipped loads and stores mask the lanes
outside the row, which read as zero and are not written, so loops need no scalar remainder.
Callers omit the `builder` parameter of each intrinsic.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, extending, types

from fastlr.interfaces import COLUMN_DTYPES
from fastlr.kernels.runtime.intrinsics import (
    INDEX,
    ArrayEmitter,
    define_intrinsic,
    emit_broadcast,
    emit_lane_sums,
    emit_multiply_add,
    emit_prefetch,
    emit_shuffle,
)

LANES = 8
"""The float64 values in one cache line. LLVM splits a vector over narrower registers."""

_IR_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _VectorType(types.Type):
    """The Numba type of a vector."""


_vector = _VectorType("Vector")
extending.register_model(_VectorType)(
    lambda *arguments: extending.models.PrimitiveModel(*arguments, _IR_VECTOR)
)


def round_up(count: int, lanes: int = LANES) -> int:
    """Round `count` up to a multiple of `lanes`."""
    return -(-count // lanes) * lanes


@define_intrinsic(lambda matrix, *_: _vector(matrix, types.int64, types.int64))
def load(builder: Any, matrix: ArrayEmitter, row: Any, column: Any) -> Any:
    """Return ``matrix[row, column : column + LANES]`` as float64."""
    return builder.fpext(matrix.load(row, column, LANES), _IR_VECTOR)


@define_intrinsic(lambda matrix, *_: _vector(matrix, types.int64, types.int64))
def load_masked(builder: Any, matrix: ArrayEmitter, row: Any, column: Any) -> Any:
    """Like `load`, with zeros in the lanes before or after the row."""
    return builder.fpext(matrix.load(row, column, LANES, is_masked=True), _IR_VECTOR)


@define_intrinsic(lambda matrix, *_: types.void(matrix, types.int64, types.int64, _vector))
def store(builder: Any, matrix: ArrayEmitter, row: Any, column: Any, value: Any) -> None:
    """Set ``matrix[row, column : column + LANES]``."""
    matrix.store(row, column, value)


@define_intrinsic(lambda matrix, *_: types.void(matrix, types.int64, types.int64, _vector))
def store_masked(builder: Any, matrix: ArrayEmitter, row: Any, column: Any, value: Any) -> None:
    """Like `store`, but skip the lanes before or after the row."""
    matrix.store(row, column, value, is_masked=True)


@define_intrinsic(lambda _: _vector(types.float64))
def splat(builder: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    return emit_broadcast(builder, scalar, LANES)


@define_intrinsic(lambda *_: _vector(_vector, _vector, _vector))
def multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return ``first * second + addend``, lane by lane."""
    return emit_multiply_add(builder, first, second, addend)


@define_intrinsic(lambda *_: _vector(_vector, _vector))
def multiply(builder: Any, first: Any, second: Any) -> Any:
    """Return ``first * second``, lane by lane."""
    return builder.fmul(first, second)


@define_intrinsic(lambda _: types.float64(_vector))
def sum_lanes(builder: Any, value: Any) -> Any:
    """Return the sum of a vector's lanes."""
    return builder.extract_element(emit_lane_sums(builder, [value]), INDEX(0))


@define_intrinsic(lambda vectors: types.UniTuple(types.float64, len(vectors))(vectors))
def sum_each_vector(builder: Any, vectors: Any) -> Any:
    """Return `sum_lanes` of each vector in a tuple, whose length is a power of two."""
    sums = emit_lane_sums(builder, cgutils.unpack_tuple(builder, vectors))
    lanes = map(INDEX, range(sums.type.count))
    return cgutils.pack_array(builder, [builder.extract_element(sums, lane) for lane in lanes])


@define_intrinsic(lambda *_: _vector(_vector, _vector, _vector))
def select_nan(builder: Any, values: Any, if_nan: Any, otherwise: Any) -> Any:
    """Return `if_nan` in the lanes where `values` is NaN, and `otherwise` in the others."""
    return builder.select(builder.fcmp_unordered("uno", values, values), if_nan, otherwise)


@define_intrinsic(lambda *_: types.int64(_vector, _vector))
def compare_less_mask(builder: Any, first: Any, second: Any) -> Any:
    """Return a bit mask of the lanes in which ``first < second``."""
    mask = builder.bitcast(builder.fcmp_ordered("<", first, second), ir.IntType(LANES))
    return builder.zext(mask, INDEX)


@define_intrinsic(lambda matrix, _: matrix.copy(ndim=1, layout="C")(matrix, types.int64))
def get_row(builder: Any, matrix: ArrayEmitter, row: Any) -> Any:
    """Return ``matrix[row]``, typed as contiguous so that plain loops over it vectorise."""
    data = matrix.get_pointer(row, INDEX(0))
    return matrix.make_view("C", data, matrix.shape[1:], [INDEX(matrix.bits // 8)])


@define_intrinsic(lambda array: array.copy(ndim=2, layout="A")(array))
def view_as_row(builder: Any, array: ArrayEmitter) -> Any:
    """Return a view of shape (1, size) of a C-ordered array."""
    shape = [INDEX(1), array.fields.nitems]
    return array.make_view("A", array.fields.data, shape, [INDEX(0), array.fields.itemsize])


@define_intrinsic(lambda _: types.void(types.int64))
def prefetch(builder: Any, address: Any) -> None:
    """Prefetch the cache line at `address`, which need not be valid."""
    emit_prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))


def _emit_column_load(
    builder: Any, columns: Any, row: Any, column: Any, prefetch_row: Any, row_count: int
) -> Any:
    """Emit a float64 vector of `row_count` consecutive rows of one column.

    `columns` holds two arrays: each column's address, and its dtype as an index into
    `COLUMN_DTYPES`. The load switches on that index at run time.
    """
    address, dtype_index = (
        builder.load(builder.gep(array.fields.data, [column])) for array in columns
    )
    result = cgutils.alloca_once(builder, ir.VectorType(ir.DoubleType(), row_count))
    end_block = builder.append_basic_block()
    cases = [builder.append_basic_block() for _ in COLUMN_DTYPES]
    switch = builder.switch(dtype_index, cases[0])
    for index, dtype in enumerate(COLUMN_DTYPES):
        switch.add_case(INDEX(index), cases[index])
        builder.position_at_end(cases[index])
        element_type = columns[0].context.get_data_type(getattr(types, dtype.name))
        data = builder.inttoptr(address, element_type.as_pointer())
        emit_prefetch(builder, builder.gep(data, [prefetch_row]))
        pointer_type = ir.VectorType(element_type, row_count).as_pointer()
        values = builder.load(builder.bitcast(builder.gep(data, [row]), pointer_type), align=1)
        convert = {"f": builder.fpext, "i": builder.sitofp, "u": builder.uitofp}[dtype.kind]
        builder.store(convert(values, result.allocated_type), result)
        builder.branch(end_block)
    builder.position_at_end(end_block)
    return builder.load(result)


@define_intrinsic(lambda columns, *_: _vector(columns, types.int64, types.int64, types.int64))
def load_column_segment(
    builder: Any, columns: Any, row: Any, column: Any, prefetch_row: Any
) -> Any:
    """Return ``X[row : row + LANES, column]`` from `ColumnPointers`."""
    return _emit_column_load(builder, columns, row, column, prefetch_row, LANES)


@define_intrinsic(lambda columns, *_: _vector(columns, types.int64, types.int64, types.int64))
def gather_row(builder: Any, columns: Any, row: Any, column: Any, prefetch_row: Any) -> Any:
    """Return ``X[row, column : column + LANES]`` from `ColumnPointers`."""
    result = _IR_VECTOR(None)
    for lane in map(INDEX, range(LANES)):
        value = _emit_column_load(builder, columns, row, builder.add(column, lane), prefetch_row, 1)
        result = builder.insert_element(result, builder.extract_element(value, INDEX(0)), lane)
    return result


@define_intrinsic(
    lambda columns, *_: types.UniTuple(_vector, LANES)(
        columns, types.int64, types.int64, types.int64
    )
)
def gather_block(builder: Any, columns: Any, row: Any, column: Any, prefetch_row: Any) -> Any:
    """Return ``X[row : row + LANES, column : column + LANES]`` as a tuple of row vectors."""
    vectors = [
        _emit_column_load(builder, columns, row, builder.add(column, lane), prefetch_row, LANES)
        for lane in map(INDEX, range(LANES))
    ]
    half = LANES // 2
    interleaved = [lane + offset for lane in range(LANES) for offset in (0, LANES)]
    for _ in range(half.bit_length()):  # log2(LANES) perfect shuffles transpose the block
        vectors = [
            emit_shuffle(builder, vectors[index], vectors[index + half], lanes)
            for index in range(half)
            for lanes in (interleaved[:LANES], interleaved[LANES:])
        ]
    return cgutils.pack_array(builder, vectors)
