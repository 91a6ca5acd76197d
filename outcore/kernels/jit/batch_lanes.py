"""Numba intrinsics that give each item of a batch one SIMD lane.

`work` is a C-contiguous `(elements, lanes)` array: row `e` holds element `e` of every item.
`items` is a C-contiguous `(batch, elements)` array. Nothing is bounds-checked.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model
from numba.np.numpy_support import as_dtype

from outcore.kernels.jit.lanes import CACHE_LINE, Vector, intrinsic, prefetch, vector_type

_I64 = ir.IntType(64)


def lane_count(dtype: np.dtype) -> int:
    return CACHE_LINE // dtype.itemsize


class Lanes(types.Type):
    """The numba type of one row of `work`. It supports +, -, * and /."""

    def __init__(self, dtype: np.dtype) -> None:
        self.element = dtype
        super().__init__(f"Lanes_{dtype}")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, vector_type(lanes.element, lane_count(lanes.element)))


def _support(operation: Callable[[Any, Any], Any]) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
            return operation(*(Vector(builder, value, a.element) for value in arguments)).value

        return a(a, b), emit

    @overload(operation, inline="always")
    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda.
        return (lambda a, b: apply(a, b)) if isinstance(a, Lanes) and a == b else None


for _operation in (operator.add, operator.sub, operator.mul, operator.truediv):
    _support(_operation)


def _row(context: Any, builder: Any, kind: Any, work: ir.Value, row: ir.Value) -> ir.Value:
    data = context.make_array(kind)(context, builder, work).data
    return builder.gep(data, [builder.mul(row, _I64(lane_count(as_dtype(kind.dtype))))])


@intrinsic
def get(typing: Any, work: Any, row: Any) -> Any:
    dtype = as_dtype(work.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        address = _row(context, builder, work, *arguments)
        return Vector.load(builder, address, dtype, lane_count(dtype)).value

    return Lanes(dtype)(work, types.int64), emit


@intrinsic
def put(typing: Any, work: Any, row: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _row(context, builder, work, *arguments[:2])
        Vector(builder, arguments[2], lanes.element).store(address)

    return types.void(work, types.int64, lanes), emit


@intrinsic
def splat(typing: Any, work: Any, number: Any) -> Any:
    """`number` in every lane, in the dtype of `work`."""
    dtype = as_dtype(work.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        return Vector.full(builder, arguments[1], dtype, lane_count(dtype)).value

    return Lanes(dtype)(work, work.dtype), emit


@intrinsic
def sqrt(typing: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        return Vector(builder, arguments[0], lanes.element).sqrt().value

    return lanes(lanes), emit


@intrinsic
def all_positive_and_finite(typing: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        values = Vector(builder, arguments[0], lanes.element)
        good = values.compare(">", 0) & values.compare("<", np.inf)
        return good.all()

    return types.boolean(lanes), emit


@intrinsic
def fetch_soon(typing: Any, items: Any, first: Any, line: Any) -> Any:
    """Prefetch the given cache line of the items from `first` on, whether or not it exists."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(items)(context, builder, arguments[0])
        length = builder.extract_value(array.shape, 1)
        address = builder.gep(array.data, [builder.mul(arguments[1], length)])
        prefetch(builder, address, builder.mul(arguments[2], _I64(CACHE_LINE)), CACHE_LINE)

    return types.void(items, types.int64, types.int64), emit


def _transposed(rows: list[Vector]) -> list[Vector]:
    """A square transposed by log2(width) perfect shuffles."""
    width, half = len(rows), len(rows) // 2
    zipped = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.pick(order, b) for a, b in pairs for order in (zipped[:width], zipped[width:])]
    return rows


def _square(
    context: Any, builder: Any, signature: Any, arguments: Any
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Addresses in `work` and in `items`, lane by lane. The last item stands in for any beyond."""
    work, items, first, element, _ = arguments
    array = context.make_array(signature.args[1])(context, builder, items)
    batch, length = (builder.extract_value(array.shape, axis) for axis in (0, 1))
    last = builder.sub(batch, _I64(1))
    for lane in range(lane_count(as_dtype(signature.args[0].dtype))):
        item = builder.add(first, _I64(lane))
        item = builder.select(builder.icmp_signed("<", item, last), item, last)
        yield (
            _row(context, builder, signature.args[0], work, builder.add(element, _I64(lane))),
            builder.gep(array.data, [builder.add(builder.mul(item, length), element)]),
        )


@intrinsic
def interleave(typing: Any, work: Any, items: Any, first: Any, element: Any, count: Any) -> Any:
    """Copy `count` elements of the items from `first` on. Writes a full square of `work`."""
    dtype = as_dtype(work.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        targets, sources = zip(*_square(context, builder, signature, arguments), strict=True)
        mask = Vector.leading(builder, arguments[4], len(sources))
        rows = [Vector.load(builder, source, dtype, len(sources), mask) for source in sources]
        for row, target in zip(_transposed(rows), targets, strict=True):
            row.store(target)

    return types.void(work, items, types.int64, types.int64, types.int64), emit


@intrinsic
def deinterleave(typing: Any, work: Any, items: Any, first: Any, element: Any, count: Any) -> Any:
    """The inverse of `interleave`."""
    dtype = as_dtype(work.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sources, targets = zip(*_square(context, builder, signature, arguments), strict=True)
        mask = Vector.leading(builder, arguments[4], len(sources))
        rows = [Vector.load(builder, source, dtype, len(sources)) for source in sources]
        for row, target in zip(_transposed(rows), targets, strict=True):
            row.store(target, mask)

    return types.void(work, items, types.int64, types.int64, types.int64), emit
