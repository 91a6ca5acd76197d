"""Numba intrinsics for raw memory and generic LLVM vectors, which LLVM fits to any CPU.

Addresses are integers and strides are in bytes, so that one compiled loop serves every layout,
read-only or not. A `like` argument only names a type. Nothing here assumes alignment.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model
from numba.np.numpy_support import as_dtype

from outcore.kernels.jit import lanes as lane_values
from outcore.kernels.jit.lanes import Vector, call, intrinsic

SQUARE = 8  # The edge of the blocks that `transpose_square` moves.
_BYTE, _INT64 = ir.IntType(8), ir.IntType(64)


class VectorType(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.count))


def _pointer(builder: Any, address: Any, offset: Any, target: Any) -> Any:
    byte = builder.gep(builder.inttoptr(address, _BYTE.as_pointer()), [offset])
    return builder.bitcast(byte, target.as_pointer())


@intrinsic
def size_of(_: Any, like: Any) -> Any:
    """The bytes of a scalar or vector, as a constant that the optimiser can see."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _INT64(context.get_abi_sizeof(context.get_data_type(like)))

    return types.int64(like), build


@intrinsic(prefer_literal=True)
def zeros(_: Any, like: Any, size: Any) -> Any:
    """A vector of `size` bytes, a constant."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    vector = VectorType(like, size.literal_value * 8 // like.bitwidth)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(context.get_value_type(vector), None)

    return vector(like, size), build


@intrinsic
def load(_: Any, like: Any, address: Any, offset: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _pointer(builder, arguments[1], arguments[2], context.get_data_type(like))
        return context.unpack_value(builder, like, pointer, align=1)

    return like(like, types.int64, types.int64), build


@intrinsic
def store(_: Any, like: Any, address: Any, offset: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _pointer(builder, arguments[1], arguments[2], context.get_data_type(like))
        context.pack_value(builder, like, arguments[3], pointer, align=1)

    return types.void(like, types.int64, types.int64, like), build


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. Any address will do: this never faults."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], _BYTE.as_pointer())
        lane_values.prefetch(builder, pointer, _INT64(0), 1)

    return types.void(types.int64), build


@intrinsic
def add(_: Any, first: Any, second: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments)

    return first(first, first), build


@intrinsic
def multiply_add(_: Any, scalar: Any, vector: Any, total: Any) -> Any:
    """scalar * vector + total"""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        spread = Vector.full(builder, arguments[0], as_dtype(vector.dtype), vector.count).value
        name = f"llvm.fmuladd.v{vector.count}f{vector.dtype.bitwidth}"
        return call(builder, name, spread.type, spread, *arguments[1:])

    return vector(vector.dtype, vector, vector), build


@intrinsic
def nonzero_lanes(_: Any, vector: Any) -> Any:
    """A bit for each of up to 64 lanes that is not zero. NaN is not zero."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = Vector(builder, arguments[0], as_dtype(vector.dtype))
        return builder.zext(lanes.compare("!=", 0).bits(), _INT64)

    return types.int64(vector), build


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.int64), build


@intrinsic
def transpose_square(
    _: Any, like: Any, source: Any, source_step: Any, target: Any, target_step: Any, adding: Any
) -> Any:
    """Copy or add the transpose of a SQUARE x SQUARE block whose rows are contiguous."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def row_pointers(address: Any, step: Any) -> list[Any]:
            offsets = [builder.mul(step, _INT64(row)) for row in range(SQUARE)]
            return [_pointer(builder, address, offset, _BYTE) for offset in offsets]

        def load_row(pointer: Any) -> Vector:
            return Vector.load(builder, pointer, as_dtype(like), SQUARE)

        rows = list(map(load_row, row_pointers(*arguments[1:3])))
        half = SQUARE // 2
        zipped = [lane + side for lane in range(SQUARE) for side in (0, SQUARE)]
        # Interleaving the two halves log2(SQUARE) times is a transposition.
        for _ in range(half.bit_length()):
            rows = [
                rows[row].pick(lanes, rows[row + half])
                for row in range(half)
                for lanes in (zipped[:SQUARE], zipped[SQUARE:])
            ]
        pairs = list(zip(rows, row_pointers(*arguments[3:5]), strict=True))
        with builder.if_else(arguments[5]) as (when_adding, when_copying):
            with when_adding:
                for row, pointer in pairs:
                    (row + load_row(pointer)).store(pointer)
            with when_copying:
                for row, pointer in pairs:
                    row.store(pointer)

    return types.void(like, *[types.int64] * 4, types.boolean), build
