"""The decorator and IR emitters that define intrinsics, and the intrinsics on scalars."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, config, extending, types
from numba.np.arrayobj import populate_array

from fastlr.kernels.runtime.arguments import INDEX
from fastlr.kernels.runtime.jit import Function
from fastlr.kernels.runtime.linking import emit_call

_INT32 = ir.IntType(32)


def define_intrinsic(get_signature: Function) -> Function:
    """Return a decorator that turns ``emit(builder, *values)`` into a Numba intrinsic.

    `get_signature` maps the types of the arguments to the signature of the call. `emit` receives
    an array as an `ArrayEmitter`, a named tuple as a list, and any other argument as an IR value.
    """

    def decorate(emit: Function) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, *_wrap_values(context, builder, signature.args, values))

        # Numba reads the parameters from the wrapped function, and skips the first.
        return extending.intrinsic(
            functools.wraps(emit)(lambda _, *args: (get_signature(*args), generate))
        )

    return decorate


def _wrap_values(context: Any, builder: Any, value_types: Any, values: Any) -> Iterable[Any]:
    for value_type, value in zip(value_types, values, strict=True):
        if isinstance(value_type, types.Array):
            yield ArrayEmitter(context, builder, value_type, value)
        elif isinstance(value_type, types.BaseNamedTuple):
            yield [
                *_wrap_values(context, builder, value_type, cgutils.unpack_tuple(builder, value))
            ]
        else:
            yield value


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: range | list[int]) -> Any:
    """Emit a vector of the given `lanes` of the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(list(lanes)))


def emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Emit a vector with `scalar` in every lane."""
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT32(0))
    return emit_shuffle(builder, single, single, [0] * lane_count)


def emit_lane_sums(builder: Any, vectors: list[Any]) -> Any:
    """Emit a vector whose lane i is the sum of ``vectors[i]``. Their count is a power of two."""
    while (lane_count := vectors[0].type.count) > len(vectors):
        halves = range(lane_count // 2), range(lane_count // 2, lane_count)
        vectors = [_add_shuffles(builder, vector, vector, halves) for vector in vectors]
    for size in (1 << power for power in range(lane_count.bit_length() - 1)):
        # A step of a transposition. The first ones stay within 128 bits, where shuffles are cheap.
        lower = [lane + (lane_count - size if lane & size else 0) for lane in range(lane_count)]
        lanes = lower, [lane + size for lane in lower]
        pairs = itertools.batched(vectors, 2, strict=True)
        vectors = [_add_shuffles(builder, first, second, lanes) for first, second in pairs]
    while len(vectors) > 1:  # concatenate the sums, which span several registers
        vectors = [
            emit_shuffle(builder, first, second, range(2 * first.type.count))
            for first, second in itertools.batched(vectors, 2, strict=True)
        ]
    return vectors[0]


def _add_shuffles(builder: Any, first: Any, second: Any, lanes: tuple[Any, Any]) -> Any:
    return builder.fadd(*(emit_shuffle(builder, first, second, each) for each in lanes))


def emit_multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    """Emit ``first * second + addend``, fused if the processor supports that."""
    return builder.fadd(builder.fmul(first, second, flags=["contract"]), addend, flags=["contract"])


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Emit a prefetch of data (1) for reading (0) into the L2 cache (2). Any address is safe."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(_INT32, (0, 2, 1)))


class ArrayEmitter:
    """Emits accesses to one array. The methods that take a row and a column need a matrix."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self.context = context
        self.builder = builder
        self.type = array_type
        self.fields = context.make_array(array_type)(context, builder, value)
        self.shape = cgutils.unpack_tuple(builder, self.fields.shape)
        self.element_type = context.get_data_type(array_type.dtype)
        self.bits = array_type.dtype.bitwidth

    def get_pointer(self, row: Any, column: Any, is_strided: bool = False) -> Any:
        """Emit the address of an element. Rows must be contiguous unless `is_strided`."""
        builder = self.builder
        if config.BOUNDSCHECK:
            cgutils.do_boundscheck(self.context, builder, row, self.shape[0])
        row_stride, column_stride = cgutils.unpack_tuple(builder, self.fields.strides)
        step = column_stride if is_strided else INDEX(self.bits // 8)
        offset = builder.add(builder.mul(row, row_stride), builder.mul(column, step))
        address = builder.gep(builder.bitcast(self.fields.data, cgutils.voidptr_t), [offset])
        return builder.bitcast(address, self.element_type.as_pointer())

    def make_view(self, layout: str, data: Any, shape: list[Any], strides: list[Any]) -> Any:
        """Emit an array of the same dtype over `data`, without a reference count."""
        view_type = self.type.copy(ndim=len(shape), layout=layout)
        view = self.context.make_array(view_type)(self.context, self.builder)
        populate_array(view, data, shape, strides, INDEX(self.bits // 8), meminfo=None)
        return view._getvalue()

    def load(self, row: Any, column: Any, lane_count: int, is_masked: bool = False) -> Any:
        """Emit a vector load. If `is_masked`, lanes outside the row read as zero."""
        pointer = self._get_vector_pointer(row, column, lane_count, is_masked)
        if not is_masked:
            return self.builder.load(pointer, align=1)
        zeros = ir.VectorType(self.element_type, lane_count)(None)
        arguments = (pointer, _INT32(1), self._make_mask(column, lane_count), zeros)
        name = f"llvm.masked.load.v{lane_count}f{self.bits}.p0"
        return emit_call(self.builder, name, zeros.type, *arguments)

    def store(self, row: Any, column: Any, value: Any, is_masked: bool = False) -> None:
        """Emit a vector store in the array's dtype. If `is_masked`, skip lanes outside the row."""
        lane_count = value.type.count
        value = self.builder.fptrunc(value, ir.VectorType(self.element_type, lane_count))
        pointer = self._get_vector_pointer(row, column, lane_count, is_masked)
        if is_masked:
            name = f"llvm.masked.store.v{lane_count}f{self.bits}.p0"
            mask = self._make_mask(column, lane_count)
            emit_call(self.builder, name, ir.VoidType(), value, pointer, _INT32(1), mask)
        else:
            self.builder.store(value, pointer, align=1)

    def _get_vector_pointer(self, row: Any, column: Any, lane_count: int, is_masked: bool) -> Any:
        if config.BOUNDSCHECK and not is_masked:
            last_column = self.builder.add(column, INDEX(lane_count - 1))
            cgutils.do_boundscheck(self.context, self.builder, last_column, self.shape[1])
        vector_type = ir.VectorType(self.element_type, lane_count)
        return self.builder.bitcast(self.get_pointer(row, column), vector_type.as_pointer())

    def _make_mask(self, column: Any, lane_count: int) -> Any:
        offsets = ir.VectorType(INDEX, lane_count)(list(range(lane_count)))
        columns = self.builder.add(emit_broadcast(self.builder, column, lane_count), offsets)
        limits = emit_broadcast(self.builder, self.shape[1], lane_count)
        return self.builder.icmp_unsigned("<", columns, limits)


@define_intrinsic(lambda _: types.int64(types.float64))
def float_to_bits(builder: Any, value: Any) -> Any:
    """Return the IEEE 754 encoding of a float64, as an int64."""
    return builder.bitcast(value, INDEX)


@define_intrinsic(lambda _: types.float64(types.int64))
def bits_to_float(builder: Any, bits: Any) -> Any:
    """Return the float64 with the IEEE 754 encoding `bits`."""
    return builder.bitcast(bits, ir.DoubleType())


@define_intrinsic(lambda coefficients, x: x(coefficients, x))
def evaluate_polynomial(builder: Any, coefficients: Any, x: Any) -> Any:
    """Evaluate the polynomial whose `coefficients` start with the highest power, unrolled.

    Horner's rule runs on the odd and the even powers in parallel, which halves its latency. The
    constant term is added last, so that a small x costs no accuracy.
    """
    *leading, constant = cgutils.unpack_tuple(builder, coefficients)
    square = builder.fmul(x, x)
    even, odd = (
        functools.reduce(
            lambda total, coefficient: emit_multiply_add(builder, total, square, coefficient),
            leading[::-1][first::2][::-1],
        )
        for first in (0, 1)
    )
    return emit_multiply_add(builder, emit_multiply_add(builder, odd, x, even), x, constant)


@define_intrinsic(lambda *_: types.uint64(types.uint64, types.uint64))
def multiply_high(builder: Any, left: Any, right: Any) -> Any:
    """Return the upper 64 bits of the unsigned 128-bit product."""
    int128 = ir.IntType(128)
    product = builder.mul(builder.zext(left, int128), builder.zext(right, int128))
    return builder.trunc(builder.lshr(product, int128(64)), INDEX)
