"""What Numba lacks: a vector type, and access to memory by address.

Addresses are integers and offsets are in bytes, so one loop serves every layout. Nothing is
checked, and nothing needs alignment. A `like` argument is there only for its type.

`benchmarks/intrinsics.py` compares each use of vectors with a loop in plain Numba.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.datamodel import default_manager
from numba.np.numpy_support import as_dtype

from outcore.kernels.jit import vector
from outcore.kernels.jit.vector import I64, Vector, pointer

# This is untyped because callers leave out the first parameter, which is Numba's typing context.
_intrinsic: Any = extending.intrinsic


class Lanes(types.Type):
    """The type that a `Vector` has inside a compiled loop."""

    def __init__(self, element: np.dtype, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(f"Lanes_{element}x{width}")


@extending.register_model(Lanes)
class _LanesModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, vector.vector_type(lanes.element, lanes.width))


def emit_inline(function: Callable[..., Any]) -> Any:
    """Let compiled loops call `function`, which emits instructions with the builder it is given.

    It receives lanes as `Vector`s and numbers as LLVM values, with integers widened to int64.
    Dtypes, None, and parameters annotated `int` or `str` are constants, and arrive as such.
    It may return None, an int64, a float64, a vector or a tuple of vectors.
    """
    annotations = [each.annotation for each in inspect.signature(function).parameters.values()]

    def infer(_: Any, *given: Any) -> Any:
        kinds: list[Any] = list(map(_parameter_type, annotations[1:], given))
        if None in kinds:
            return None  # Numba then tries again with constants.

        def run(builder: ir.IRBuilder, values: Any) -> Any:
            return function(builder, *map(partial(_to_python, builder), kinds, values))

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = run(builder, values)
            if isinstance(result, tuple):
                return context.make_tuple(builder, signature.return_type, [v.value for v in result])
            return result.value if isinstance(result, Vector) else result

        # A trial run, whose instructions are thrown away, shows the type of the result.
        trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "trial")
        zeros = [default_manager[kind].get_value_type()(None) for kind in kinds]
        return _result_type(run(ir.IRBuilder(trial.append_basic_block()), zeros))(*kinds), generate

    infer.__name__ = function.__name__
    infer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return _intrinsic(prefer_literal=True)(infer)


def _parameter_type(annotation: Any, kind: types.Type) -> types.Type | None:
    if annotation in (int, str):
        return kind if isinstance(kind, types.Literal) else None
    return types.int64 if isinstance(kind, types.Integer) else types.unliteral(kind)


def _to_python(builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    if isinstance(kind, types.Tuple | types.UniTuple):
        parts = enumerate(kind.types)
        return tuple(
            _to_python(builder, part, builder.extract_value(value, i)) for i, part in parts
        )
    if isinstance(kind, Lanes):
        return Vector(builder, value, kind.element)
    if isinstance(kind, types.DType):
        return as_dtype(kind.dtype)
    return None if kind == types.none else getattr(kind, "literal_value", value)


def _result_type(result: Any) -> types.Type:
    if isinstance(result, tuple):
        return types.Tuple(tuple(map(_result_type, result)))
    if isinstance(result, Vector):
        return Lanes(result.dtype, result.width)
    return types.none if result is None else types.int64 if result.type == I64 else types.float64


@_intrinsic
def address_of(_: Any, array: Any) -> Any:
    """Return where an argument of the loop starts. `array.ctypes` would count a reference."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return types.int64(array), generate


@_intrinsic
def size_of(_: Any, like: Any) -> Any:
    """Return the bytes of a number or a vector, as a constant that the optimiser can see."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        return I64(context.get_abi_sizeof(context.get_data_type(like)))

    return types.int64(like), generate


@_intrinsic
def load(_: Any, like: Any, address: Any, offset: Any) -> Any:
    """Read a number or a vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        source = pointer(builder, values[1], values[2], context.get_data_type(like))
        return context.unpack_value(builder, like, source, align=1)

    return like(like, types.int64, types.int64), generate


@_intrinsic
def store(_: Any, like: Any, address: Any, offset: Any, value: Any) -> Any:
    """Write a number, converted to the type of `like`, or a vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = pointer(builder, values[1], values[2], context.get_data_type(like))
        context.pack_value(builder, like, values[3], target, align=1)

    return types.void(like, types.int64, types.int64, like), generate


@emit_inline
def prefetch(builder: ir.IRBuilder, address: ir.Value, size: int) -> None:
    """Start loading `size` bytes into the cache. An invalid address is harmless."""
    vector.prefetch(builder, address, size)


@emit_inline
def zeros(builder: ir.IRBuilder, like: ir.Value, size: int) -> Vector:
    """Return a vector of `size` bytes of floats."""
    dtype = np.dtype(np.float64 if like.type == ir.DoubleType() else np.float32)
    return Vector.full(builder, 0, dtype, size // dtype.itemsize)


@emit_inline
def add(builder: ir.IRBuilder, first: Vector, second: Vector) -> Vector:
    """Add two vectors."""
    return first + second


@emit_inline
def multiply_add(builder: ir.IRBuilder, factor: ir.Value, lanes: Vector, total: Vector) -> Vector:
    """Return `factor * lanes + total`."""
    return lanes.multiply_add(factor, total)


@emit_inline
def find_nonzero(builder: ir.IRBuilder, lanes: Vector) -> ir.Value:
    """Return one bit for each of up to 64 lanes, which is set where the lane is not zero."""
    return (lanes != 0).bits()


@emit_inline
def lowest_bit(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    """Return the position of the lowest set bit of a word that is not zero."""
    return builder.cttz(word, cgutils.true_bit)
