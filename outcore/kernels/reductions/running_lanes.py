"""The steps by which compiled loops keep a reduction's state in SIMD registers.

A *running* state is one vector for each plane, and `name` is the name of its accumulator. A
*place* is an address, and the bytes from there to the next row or plane. `count` is the number
of lanes in use, or None for all of them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite.ir import IRBuilder, Value

from outcore.kernels.jit.lanes import emit_inline
from outcore.kernels.jit.vector import I64, Vector, prefetch
from outcore.kernels.reductions import state
from outcore.kernels.reductions.state import Accumulator, Planes

Place = tuple[Value, Value]

# When a row takes several passes, this many rows stay in the cache from one pass to the next.
STRIP_ROWS = 16
PREFETCH_BYTES = 4096


def _find_accumulator(name: str, dtype: np.dtype) -> Accumulator:
    return getattr(state, name)(dtype)


def _list_addresses(builder: IRBuilder, place: Place, count: int) -> list[Value]:
    return [builder.add(place[0], builder.mul(place[1], I64(step))) for step in range(count)]


def _emit_masked(like: Vector, count: Value | None, emit: Callable[[Any], Planes]) -> Planes:
    """Call `emit` with a mask only where some lanes are idle, as masks are slow on AMD CPUs."""
    if count is None or like.width == 1:
        return emit(None)
    mask = Vector.leading(like.builder, count, like.width)
    return mask.branch(lambda: emit(None), lambda: emit(mask))


def _load(like: Planes, place: Place, count: Value | None) -> Planes:
    addresses = _list_addresses(like[0].builder, place, len(like))
    return _emit_masked(
        like[0], count, lambda mask: tuple(like[0].load(a, mask) for a in addresses)
    )


def _store(planes: Planes, place: Place, count: Value | None) -> None:
    addresses = _list_addresses(planes[0].builder, place, len(planes))

    def emit(mask: Any) -> Planes:
        for plane, address in zip(planes, addresses, strict=True):
            plane.store(address, mask)
        return ()

    _emit_masked(planes[0], count, emit)


@emit_inline
def begin(builder: IRBuilder, name: str, dtype: np.dtype, width: int) -> Planes:
    """Return the running state of no data."""
    neutral = _find_accumulator(name, dtype).neutral
    return tuple(Vector.full(builder, number, dtype, width) for number in neutral)


@emit_inline
def take(
    builder: IRBuilder,
    name: str,
    running: Planes,
    source: np.dtype,
    place: Place,
    count: Value | None,
    rows: int,
    will_fold: int,
) -> Planes:
    """Add one to four `rows` of dtype `source`. Idle lanes are spoilt, unless `will_fold` is 1."""
    dtype, width = running[0].dtype, running[0].width
    accumulator, row = _find_accumulator(name, dtype), Vector.full(builder, 0, source, width)
    identity = 1 if accumulator.ufunc is np.multiply else accumulator.neutral[0]
    strip, least = builder.mul(place[1], I64(STRIP_ROWS)), I64(PREFETCH_BYTES)
    ahead = builder.select(builder.icmp_unsigned(">", strip, least), strip, least)
    addresses = _list_addresses(builder, place, rows)
    for address in addresses:
        prefetch(builder, builder.add(address, ahead), width * source.itemsize)

    def emit(mask: Any) -> Planes:
        numbers: Planes = tuple(row.load(address, mask).astype(dtype) for address in addresses)
        if mask is not None and will_fold:
            numbers = tuple(np.where(mask, number, identity) for number in numbers)
        return accumulator.combine(running, accumulator.reduce_vectors(numbers, source))

    return _emit_masked(row, count, emit)


@emit_inline
def fold(builder: IRBuilder, name: str, running: Planes) -> Planes:
    """Combine all the lanes into one."""
    accumulator = _find_accumulator(name, running[0].dtype)
    while running[0].width > 1:
        running = accumulator.combine(*zip(*map(Vector.halves, running), strict=True))
    return running


@emit_inline
def deposit(
    builder: IRBuilder,
    name: str,
    running: Planes,
    place: Place,
    count: Value | None,
    is_counted: int,
    rows: Value,
) -> None:
    """Merge `running` into a stored state, and add `rows` to its counts if it has any."""
    dtype, width = running[0].dtype, running[0].width
    accumulator = _find_accumulator(name, dtype)
    stored = _load(running + running[:is_counted], place, count)
    merged = accumulator.tidy(accumulator.combine(stored, running))
    if is_counted:
        merged += (stored[-1] + Vector.full(builder, rows, np.int64, width).astype(dtype),)
    _store(merged, place, count)


@emit_inline
def recall(builder: IRBuilder, like: Planes, place: Place, count: Value | None) -> Planes:
    """Read a stored state."""
    return _load(like, place, count)


@emit_inline
def record(builder: IRBuilder, name: str, running: Planes, place: Place, count: Value) -> None:
    """Overwrite a stored state."""
    _store(_find_accumulator(name, running[0].dtype).tidy(running), place, count)


@emit_inline
def find_changes(builder: IRBuilder, dtype: np.dtype, address: Value, width: int) -> Value:
    """Return one bit for each of `width` ids, which is set where the next id differs."""
    prefetch(builder, builder.add(address, I64(PREFETCH_BYTES)), width * dtype.itemsize)
    like = Vector.full(builder, 0, dtype, width)
    return (like.load(address) != like.load(builder.add(address, I64(dtype.itemsize)))).bits()


@emit_inline
def multiply_leading(
    builder: IRBuilder, dtype: np.dtype, address: Value, width: int, count: Value
) -> Value:
    """Multiply the first `count` of `width` numbers in float64. All of them must be readable."""
    numbers: Any = Vector.full(builder, 0, dtype, width).load(address)
    numbers = np.where(Vector.leading(builder, count, width), numbers, 1).astype(np.float64)
    while numbers.width > 1:
        numbers = np.multiply(*numbers.halves())
    return builder.extract_element(numbers.value, I64(0))
