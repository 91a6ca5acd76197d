"""The compiled loops of products with 8-bit codes.

Each widens a piece of the codes that fits the cache, and multiplies it in blocks of six by `WIDTH`
sums, which stay in registers.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba.extending import register_jitable
from numpy import float32, int16, int32

from outcore.kernels.jit.compile import Input, Loop, Output, StridedInput, View, jit, jit_inline
from outcore.kernels.jit.lanes import address_of, emit_inline, load, prefetch, store
from outcore.kernels.jit.vector import Vector, pointer

HEIGHT = 6
WIDTH = 16  # This many rows of float activations are multiplied at once.
CODE_WIDTH = 32 if get_host_cpu_features().get("avx512bw") else 16
FEW_ROWS = 3  # Up to this many rows are multiplied one by one, since padding them costs more.


def _read(builder: ir.IRBuilder, kind: ir.Type, address: ir.Value) -> ir.Value:
    return builder.load(pointer(builder, address, 0, kind), align=1, typ=kind)


def _step(builder: ir.IRBuilder, address: ir.Value, stride: ir.Value, count: int) -> ir.Value:
    return builder.add(address, builder.mul(stride, stride.type(count)))


@emit_inline
def _start_integers(builder: ir.IRBuilder) -> Any:
    return (Vector.full(builder, 0, int32, CODE_WIDTH // 2),) * (2 * HEIGHT)


@emit_inline
def _start_floats(builder: ir.IRBuilder) -> Any:
    return (Vector.full(builder, 0, float32, WIDTH),) * HEIGHT


@emit_inline
def _spill(builder: ir.IRBuilder, sums: Any, address: ir.Value) -> None:
    for at, each in enumerate(sums):
        each.store(builder.add(address, address.type(4 * each.width * at)))


@emit_inline
def _add_to_memory(builder: ir.IRBuilder, sums: Any, address: ir.Value) -> None:
    for at, each in enumerate(sums):
        place = builder.add(address, address.type(4 * each.width * at))
        (each + each.load(place)).store(place)


@emit_inline
def _add_floats(
    builder: ir.IRBuilder, sums: Any, weights: ir.Value, stride: ir.Value, rows: ir.Value
) -> Any:
    lanes = sums[0].load(rows)
    return tuple(
        lanes.multiply_add(_read(builder, ir.FloatType(), _step(builder, weights, stride, i)), each)
        for i, each in enumerate(sums)
    )


@emit_inline
def _add_pairs(
    builder: ir.IRBuilder, sums: Any, left: ir.Value, stride: ir.Value, right: ir.Value
) -> Any:
    """Add two terms to each sum. LLVM makes this pattern pmaddwd or, with VNNI, vpdpwssd."""
    like, result = sums[0], list[Any]()
    halves = [like.load(builder.add(right, right.type(2 * CODE_WIDTH * at))) for at in (0, 1)]
    for row in range(HEIGHT):
        pair = like.like(_read(builder, ir.IntType(32), _step(builder, left, stride, row)))
        for half in halves:
            terms = pair.view(int16).astype(int32) * half.view(int16).astype(int32)
            even, odd = (terms.pick(range(first, CODE_WIDTH, 2)) for first in (0, 1))
            result.append(sums[len(result)] + (even + odd))
    return tuple(result)


@jit
def pack_pairs(codes: StridedInput, zeros: Input, panels: Output) -> None:
    """Put each code, less its column's zero, in `panels[panel, row // 2, column, row % 2]`."""
    rows, columns = codes.shape
    for panel in range(len(panels)):
        first = panel * CODE_WIDTH
        for row in range(rows):
            for column in range(min(CODE_WIDTH, columns - first)):
                at = np.uint64(first + column)
                panels[panel, row >> 1, column, row & 1] = codes[row, at] - zeros[at]


@jit
def multiply_codes(left: Input, panels: Input, total: View, rows: int, columns: int) -> None:
    """Add the product of padded int16 rows and packed panels to an int64 matrix."""
    block, stride = np.empty((HEIGHT, CODE_WIDTH), int32), left.strides[0]
    for first_row in range(0, rows, 16 * HEIGHT):
        for panel in range(len(panels)):
            right = address_of(panels) + panel * panels.strides[0]
            for row in range(first_row, min(rows, first_row + 16 * HEIGHT), HEIGHT):
                sums, start = _start_integers(), address_of(left) + row * stride
                corner = total[0] + row * total[1] + 8 * CODE_WIDTH * panel
                for i in range(HEIGHT):
                    prefetch(corner + i * total[1], 192)
                for pair in range(panels.shape[1]):
                    sums = _add_pairs(sums, start + 4 * pair, stride, right + 4 * CODE_WIDTH * pair)
                _spill(sums, address_of(block))
                for i in range(min(HEIGHT, rows - row)):
                    for j in range(min(CODE_WIDTH, columns - panel * CODE_WIDTH)):
                        at = i * total[1] + 8 * j
                        store(np.int64(0), corner, at, load(np.int64(0), corner, at) + block[i, j])


@emit_inline
def _widen(builder: ir.IRBuilder, address: ir.Value, dtype: Any) -> Any:
    return Vector.full(builder, 0, dtype, 8).load(address).astype(int32).astype(float32)


@emit_inline
def _scale(builder: ir.IRBuilder, lanes: Any, step: ir.Value) -> Any:
    return lanes * step


@emit_inline
def _shift(builder: ir.IRBuilder, lanes: Any, amount: ir.Value) -> Any:
    return lanes + amount


@jit_inline
def _decode_row(
    like: Any, is_affine: bool, source: int, target: int, count: int, line: Any, group: int, at: int
) -> None:
    """Decode `count` codes, the first of which is `at` places into the first group of `line`."""
    shift, steps, bases = line
    codes, zero = like.dtype.type(0), float32(0)
    if group == 1:
        for i in range(count):
            value, step = float32(load(codes, source, i)), load(zero, steps, 4 * (at + i))
            base = load(zero, bases, 4 * (at + i)) if is_affine else zero
            store(zero, target, 4 * i, (value - shift) * step + base if is_affine else value * step)
        return
    place, stop, start = at // group, group - at % group, 0
    while start < count:
        step, base = load(zero, steps, 4 * place), load(zero, bases, 4 * place)
        end = min(stop, count)
        while start + 8 <= end:
            lanes = _widen(source + start, like.dtype)
            if is_affine:
                lanes = _shift(_scale(_shift(lanes, -shift), step), base)
            else:
                lanes = _scale(lanes, step)
            store(lanes, target, 4 * start, lanes)
            start += 8
        for i in range(start, end):
            store(zero, target, 4 * i, (float32(load(codes, source, i)) - shift) * step + base)
        place, stop, start = place + 1, stop + group, end


@register_jitable(fastmath={"reassoc", "contract"})
def _dot(first: int, second: int, count: int) -> Any:
    total = float32(0)
    for i in range(count):
        total += load(total, first, 4 * i) * load(total, second, 4 * i)
    return total


@register_jitable(fastmath={"contract"})
def _add_multiple(factor: Any, source: int, target: int, count: int) -> None:
    for i in range(count):
        value = load(factor, target, 4 * i) + factor * load(factor, source, 4 * i)
        store(factor, target, 4 * i, value)


@jit_inline
def _multiply_few(rows: Any, total: Any, piece: Any, box: Any, is_transposed: bool) -> None:
    top, left, height, width = box
    for m in range(len(rows)):
        row, sums = address_of(rows) + m * rows.strides[0], address_of(total) + m * total.strides[0]
        for i in range(height):
            weights = address_of(piece) + i * piece.strides[0]
            if is_transposed:
                total[m, top + i, 0] += _dot(weights, row + 4 * left, width)
            else:
                _add_multiple(rows[m, top + i, 0], weights, sums + 4 * left, width)


@jit_inline
def _multiply_panels(rows: Any, total: Any, piece: Any, box: Any, is_transposed: bool) -> None:
    top, left, height, width = box
    first, inner, count, depth = box if is_transposed else (left, top, width, height)
    across, along = (piece.strides[0], 4) if is_transposed else (4, piece.strides[0])
    for panel in range(len(rows)):
        lanes = address_of(rows) + panel * rows.strides[0] + 4 * WIDTH * inner
        place = address_of(total) + panel * total.strides[0] + 4 * WIDTH * first
        for column in range(0, count, HEIGHT):
            sums, weights = _start_floats(), address_of(piece) + column * across
            for k in range(depth):
                sums = _add_floats(sums, weights + k * along, across, lanes + 4 * WIDTH * k)
            _add_to_memory(sums, place + 4 * WIDTH * column)


@cache
def make_weight_product(is_affine: bool, is_transposed: bool) -> Loop:
    """Return the loop that adds `rows @ weights` to `total`, both as (panel, position, row).

    The rows of `codes` are contiguous. If `is_transposed`, they are the weights' columns.
    `groups` has the shape of a group, and then the place of the first code in its group.
    """

    def multiply_weights(
        rows: Input,
        total: Output,
        piece: Output,
        codes: StridedInput,
        shift: float32,
        steps: Input,
        bases: Input,
        groups: Input,
    ) -> None:
        most_rows, most_columns = piece.shape
        ahead = most_rows * codes.strides[0] if is_transposed else most_columns
        across, down = -(-codes.shape[1] // most_columns), -(-codes.shape[0] // most_rows)
        for count in range(across * down):
            i, j = (count % down, count // down) if is_transposed else divmod(count, across)
            top, left = i * most_rows, j * most_columns
            height, width = (
                min(most_rows, len(codes) - top),
                min(most_columns, codes.shape[1] - left),
            )
            for row in range(height):
                source = address_of(codes) + (top + row) * codes.strides[0] + left
                for offset in range(0, width, 64):
                    prefetch(source + ahead + offset, 64)
                at = (top + row + groups[2]) // groups[0] * steps.strides[0]
                line = shift, address_of(steps) + at, address_of(bases) + at
                target = address_of(piece) + row * piece.strides[0]
                _decode_row(
                    codes, is_affine, source, target, width, line, groups[1], groups[3] + left
                )
            if rows.shape[2] == 1:
                _multiply_few(rows, total, piece, (top, left, height, width), is_transposed)
            else:
                _multiply_panels(rows, total, piece, (top, left, height, width), is_transposed)

    return jit(multiply_weights)


@jit
def decode_weights(
    codes: StridedInput, shift: float32, steps: Input, bases: Input, groups: Input, values: Output
) -> None:
    """Decode a whole matrix, given as to `make_weight_product`'s loop."""
    for row in range(len(codes)):
        at = (row + groups[2]) // groups[0] * steps.strides[0]
        line = shift, address_of(steps) + at, address_of(bases) + at
        source = address_of(codes) + row * codes.strides[0]
        target = address_of(values) + row * values.strides[0]
        _decode_row(codes, True, source, target, codes.shape[1], line, groups[1], groups[3])
