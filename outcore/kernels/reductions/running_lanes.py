"""Numba intrinsics that hold a reduction's running values in SIMD registers.

A place is an array and a tuple of indices. The lanes lie along the last axis, which must be
contiguous. A `count` is the number of lanes in use, or None for all. Nothing is bounds-checked.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model
from numba.np.numpy_support import as_dtype

from outcore.base.dtypes import real_of
from outcore.kernels.jit.lanes import INT64, Vector, either, intrinsic, prefetch, vector_type
from outcore.kernels.reductions.lane_arithmetic import ARITHMETICS, Arithmetic, Parts

WINDOW = 64  # The rows whose run ends fit one integer.
# When a row takes several passes, this many rows stay in cache from one pass to the next.
STRIP_ROWS = 16
PLAIN_LANES = 16
PREFETCH_BYTES = 4096
_I64 = ir.IntType(64)


class Running(types.Type):
    """The numba type of `width` running values."""

    def __init__(self, arithmetic: Arithmetic, width: int) -> None:
        self.arithmetic, self.width = arithmetic, width
        super().__init__(f"Running{type(arithmetic).__name__}_{arithmetic.dtype}x{width}")

    def unpack(self, builder: ir.IRBuilder, value: ir.Value) -> Parts:
        dtypes = enumerate(self.arithmetic.part_types)
        return tuple(Vector(builder, builder.extract_value(value, i), dtype) for i, dtype in dtypes)


@register_model(Running)
class _RunningModel(models.PrimitiveModel):
    def __init__(self, manager: Any, running: Running) -> None:
        parts = [vector_type(dtype, running.width) for dtype in running.arithmetic.part_types]
        super().__init__(manager, running, ir.LiteralStructType(parts))


def _pack(parts: Parts) -> ir.Value:
    return cgutils.make_anonymous_struct(parts[0].builder, [part.value for part in parts])


@dataclass(frozen=True)
class _Place:
    """Where `width` lanes start in an array, and which of them are in use."""

    builder: ir.IRBuilder
    address: ir.Value
    strides: list[ir.Value]
    dtype: np.dtype
    width: int
    mask: Vector | None

    @classmethod
    def of(cls, context: Any, builder: Any, signature: Any, arguments: Any) -> "_Place":
        """From an intrinsic's leading arguments: running, array, indices, count."""
        running, array_type, _, count_type = signature.args[:4]
        array = context.make_array(array_type)(context, builder, arguments[1])
        strides = cgutils.unpack_tuple(builder, array.strides)
        indices = cgutils.unpack_tuple(builder, arguments[2])
        address = builder.bitcast(array.data, cgutils.voidptr_t)
        for index, stride in zip(indices, strides[-len(indices) :], strict=True):
            address = builder.gep(address, [builder.mul(index, stride)])
        whole = isinstance(count_type, types.NoneType) or running.width == 1
        mask = None if whole else Vector.leading(builder, arguments[3], running.width)
        return cls(builder, address, strides, as_dtype(array_type.dtype), running.width, mask)

    def unmasked_if_full(self, emit: Callable[["_Place"], Parts]) -> Parts:
        """`emit`, without the mask when every lane is in use: masked access is slow on AMD."""
        if self.mask is None:
            return emit(self)
        whole = replace(self, mask=None)
        return either(self.builder, self.mask.all(), lambda: emit(whole), lambda: emit(self))

    def prefetch(self, steps: int) -> None:
        builder, ahead = self.builder, _I64(PREFETCH_BYTES)
        if len(self.strides) > 1:
            strip = builder.mul(self.strides[0], _I64(STRIP_ROWS))
            ahead = builder.select(builder.icmp_unsigned(">", strip, ahead), strip, ahead)
        prefetch(builder, self._ahead(steps), ahead, self.width * self.dtype.itemsize)

    def _paired_mask(self) -> Vector | None:
        return self.mask and self.mask.pick(lane // 2 for lane in range(2 * self.width))

    def _ahead(self, steps: int) -> ir.Value:
        # A flat array steps by whole vectors, any other along its first axis.
        step = self.strides[0] if len(self.strides) > 1 else _I64(self.width * self.dtype.itemsize)
        return self.builder.gep(self.address, [self.builder.mul(step, _I64(steps))])

    def load(self, steps: int) -> Parts:
        return self.unmasked_if_full(lambda place: place._load(steps))

    def _load(self, steps: int) -> Parts:
        address, lanes = self._ahead(steps), 2 * self.width
        if self.dtype.kind != "c":
            return (Vector.load(self.builder, address, self.dtype, self.width, self.mask),)
        pairs = Vector.load(self.builder, address, real_of(self.dtype), lanes, self._paired_mask())
        return pairs.pick(range(0, lanes, 2)), pairs.pick(range(1, lanes, 2))

    def store(self, steps: int, number: Parts) -> None:
        self.unmasked_if_full(lambda place: place._store(steps, number))

    def _store(self, steps: int, number: Parts) -> Parts:
        if self.dtype.kind == "c":
            order = (lane // 2 + lane % 2 * self.width for lane in range(2 * self.width))
            number[0].pick(order, number[1]).store(self._ahead(steps), self._paired_mask())
        else:
            number[0].store(self._ahead(steps), self.mask)
        return ()

    def load_running(self, arithmetic: Arithmetic, like: Parts) -> Parts:
        planes = len(arithmetic.to_planes(like))
        return arithmetic.from_planes([self.load(plane) for plane in range(planes)])

    def store_running(self, arithmetic: Arithmetic, running: Parts) -> int:
        planes = arithmetic.to_planes(arithmetic.tidy(running))
        for plane, number in enumerate(planes):
            self.store(plane, number)
        return len(planes)


@intrinsic(prefer_literal=True)
def begin(typing: Any, name: Any, state: Any, width: Any) -> Any:
    """`width` running values of no rows, in the dtype of `state`."""
    arithmetic = ARITHMETICS[name.literal_value](as_dtype(state.dtype))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        pairs = zip(arithmetic.neutral, arithmetic.part_types, strict=True)
        return _pack(tuple(Vector.full(builder, *pair, width.literal_value) for pair in pairs))

    return Running(arithmetic, width.literal_value)(name, state, width), emit


@intrinsic(prefer_literal=True)
def take(typing: Any, running: Any, data: Any, at: Any, count: Any, steps: Any) -> Any:
    """`running` after `steps` (1 to 4) rows of a matrix, or vectors of a flat array."""
    arithmetic = running.arithmetic

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        place = _Place.of(context, builder, signature, arguments)
        numbers = []
        for step in range(steps.literal_value):
            place.prefetch(step)
            number = tuple(part.astype(arithmetic.part_types[0]) for part in place.load(step))
            if place.mask and data.ndim == 1:
                # These lanes will be folded together, so the idle ones must change nothing.
                pairs = zip(number, arithmetic.neutral, strict=False)
                number = tuple(part.where(place.mask, neutral) for part, neutral in pairs)
            numbers.append(number)
        lifted = arithmetic.lift(numbers, place.dtype)
        return _pack(arithmetic.combine(running.unpack(builder, arguments[0]), lifted))

    return running(running, data, at, count, steps), emit


@intrinsic
def fold(typing: Any, running: Any) -> Any:
    """All the lanes, combined into one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        parts = running.unpack(builder, arguments[0])
        while half := parts[0].width // 2:
            low, high = (tuple(p.pick(range(i, i + half)) for p in parts) for i in (0, half))
            parts = running.arithmetic.combine(low, high)
        return _pack(parts)

    return Running(running.arithmetic, 1)(running), emit


@intrinsic
def deposit(typing: Any, running: Any, state: Any, at: Any, count: Any, rows: Any) -> Any:
    """Merge `running` into `state`, and add `rows` to the plane of counts unless it is None."""
    arithmetic = running.arithmetic

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _Place.of(context, builder, signature, arguments)
        new = running.unpack(builder, arguments[0])
        merged = arithmetic.combine(place.load_running(arithmetic, new), new)
        counts_plane = place.store_running(arithmetic, merged)
        if not isinstance(rows, types.NoneType):
            counts, *imaginary = place.load(counts_plane)
            added = counts.like(arguments[4], INT64).astype(counts.dtype)
            place.store(counts_plane, (counts + added, *imaginary))

    return types.void(running, state, at, count, rows), emit


@intrinsic
def recall(typing: Any, like: Any, state: Any, at: Any, count: Any) -> Any:
    """The running values that `state` holds."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        place = _Place.of(context, builder, signature, arguments)
        return _pack(place.load_running(like.arithmetic, like.unpack(builder, arguments[0])))

    return like(like, state, at, count), emit


@intrinsic
def record(typing: Any, running: Any, state: Any, at: Any, count: Any) -> Any:
    """Overwrite `state` with `running`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _Place.of(context, builder, signature, arguments)
        place.store_running(running.arithmetic, running.unpack(builder, arguments[0]))

    return types.void(running, state, at, count), emit


@intrinsic
def id_changes(typing: Any, ids: Any, start: Any) -> Any:
    """One bit for each of the `WINDOW` ids from `start` on: whether the next id differs."""
    dtype = as_dtype(ids.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        data = context.make_array(ids)(context, builder, arguments[0]).data
        address = builder.gep(data, [arguments[1]])
        prefetch(builder, address, _I64(PREFETCH_BYTES), WINDOW * dtype.itemsize)
        these = Vector.load(builder, address, dtype, WINDOW)
        following = Vector.load(builder, builder.gep(address, [_I64(1)]), dtype, WINDOW)
        return these.compare("!=", following).bits()

    return types.int64(ids, types.int64), emit


@intrinsic
def plain_product(typing: Any, column: Any, start: Any, count: Any) -> Any:
    """The float64 product of the first `count` of `PLAIN_LANES` elements, which must all exist."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        data = context.make_array(column)(context, builder, arguments[0]).data
        address = builder.gep(data, [arguments[1]])
        lanes = Vector.load(builder, address, as_dtype(column.dtype), PLAIN_LANES)
        lanes = lanes.where(Vector.leading(builder, arguments[2], PLAIN_LANES), 1)
        lanes = lanes.astype(np.dtype("float64"))
        while half := lanes.width // 2:
            lanes = lanes.pick(range(half)) * lanes.pick(range(half, 2 * half))
        return builder.extract_element(lanes.value, _I64(0))

    return types.float64(column, types.int64, types.int64), emit
