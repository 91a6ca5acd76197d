"""The compiled loops of products with 8-bit codes.

Each widens a piece of the codes that fits the cache, and multiplies it in blocks of six by `WIDTH`
sums, which stay in registers.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numpy import float32, int16, int32

from outcore.kernels.jit.compile import Input, Loop, Output, StridedInput, View, jit, jit_inline
from outcore.kernels.jit.lanes import (
    address_of,
    emit_inline,
    load,
    multiply_add,
    prefetch,
    size_of,
    store,
)
from outcore.kernels.jit.vector import I32, Vector, pointer

HEIGHT = 6
WIDTH = 16  # This many rows of float activations are multiplied at once.
CODE_WIDTH = 32 if get_host_cpu_features().get("avx512bw") else 16
_STORE, _DOT, _ADD = range(3)  # This is what can be done with decoded weights.
FEW_ROWS = 4  # Up to this many rows are multiplied one by one, since padding them costs more.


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
def _repeat(builder: ir.IRBuilder, number: ir.Value, width: int) -> Any:
    return Vector.full(builder, number, float32, width)


@emit_inline
def _fill(builder: ir.IRBuilder, like: Any, number: ir.Value) -> Any:
    return like.like(number)


@emit_inline
def _widen(builder: ir.IRBuilder, like: Any, address: ir.Value, dtype: Any) -> Any:
    return Vector.full(builder, 0, dtype, like.width).load(address).astype(int32).astype(float32)


@emit_inline
def _multiply(builder: ir.IRBuilder, lanes: Any, factor: Any) -> Any:
    return lanes * factor


@emit_inline
def _apply_line(builder: ir.IRBuilder, lanes: Any, shift: ir.Value, step: Any, base: Any) -> Any:
    return (lanes - shift) * step + base


@emit_inline
def _sum_lanes(builder: ir.IRBuilder, lanes: Any) -> Any:
    while lanes.width > 1:
        lanes = np.add(*lanes.halves())
    return builder.fpext(builder.extract_element(lanes.value, I32(0)), ir.DoubleType())


@jit_inline
def _use_lanes(sums: Any, run: Any, terms: Any, use: Any, start: int, stop: int) -> Any:
    """Decode and use whole vectors like `sums`. Return the sums, and where the rest starts."""
    (dtype, is_affine, source, ahead), (action, other, factor) = run, use
    shift, steps, bases, is_each = terms
    width = size_of(sums) // 4
    step, base = _fill(sums, load(shift, steps, 0)), _fill(sums, load(shift, bases, 0))
    # A dot product can apply a step that is common to its terms just once, at the end.
    if action == _DOT and not is_affine and not is_each:
        terms_sum = _fill(sums, float32(0))
        while start + width <= stop:
            prefetch(source + start + ahead, 1)
            lanes = _widen(sums, source + start, dtype)
            terms_sum = multiply_add(load(sums, other, 4 * start), lanes, terms_sum)
            start += width
        return multiply_add(step, terms_sum, sums), start
    while start + width <= stop:
        prefetch(source + start + ahead, 1)
        if is_each:
            step, base = load(sums, steps, 4 * start), load(sums, bases, 4 * start)
        lanes = _widen(sums, source + start, dtype)
        lanes = _apply_line(lanes, shift, step, base) if is_affine else _multiply(lanes, step)
        if action == _DOT:
            sums = multiply_add(load(sums, other, 4 * start), lanes, sums)
        elif action == _ADD:
            store(sums, other, 4 * start, multiply_add(factor, lanes, load(sums, other, 4 * start)))
        else:
            store(sums, other, 4 * start, lanes)
        start += width
    return sums, start


@jit_inline
def _use_row(run: Any, count: int, line: Any, group: int, at: int, use: Any) -> Any:
    """Decode `count` codes, the first of which is `at` places into the groups of `line`.

    `run` has their dtype, whether the line is affine, their address, and how far to prefetch.
    `use` has an action, the address of the floats that it works on, and the factor of `_ADD`.
    """
    (shift, steps, bases), (action, other, factor), is_each = line, use, group == 1
    wide, narrow, rest = _repeat(float32(0), 32), _repeat(float32(0), 8), float32(0)
    place, stop, start = 4 * (at // group), count if is_each else group - at % group, 0
    while start < count:
        terms, end = (shift, steps + place, bases + place, is_each), min(stop, count)
        wide, start = _use_lanes(wide, run, terms, use, start, end)
        narrow, start = _use_lanes(narrow, run, terms, use, start, end)
        for i in range(start, end):
            code, own = float32(load(run[0].type(0), run[2], i)), place + 4 * i * is_each
            value = (code - shift) * load(shift, steps, own) + load(shift, bases, own)
            if action == _DOT:
                rest += value * load(shift, other, 4 * i)
            elif action == _ADD:
                store(shift, other, 4 * i, load(shift, other, 4 * i) + factor * value)
            else:
                store(shift, other, 4 * i, value)
        place, stop, start = place + 4, stop + group, end
    return _sum_lanes(wide) + _sum_lanes(narrow) + rest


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
def make_weight_product(is_affine: bool, is_transposed: bool, is_few: bool) -> Loop:
    """Return the loop that adds `rows @ weights` to `total`, both as (panel, position, row).

    The rows of `codes` are contiguous. If `is_transposed`, they are the weights' columns.
    `groups` has the shape of a group, and then the place of the first code in its group.
    With `is_few`, a panel is one row, and `piece` gives only the shape of the loop's steps.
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
        ahead = most_rows * codes.strides[0] if is_transposed or is_few else most_columns
        across, down = -(-codes.shape[1] // most_columns), -(-codes.shape[0] // most_rows)
        for count in range(across * down):
            i, j = (
                (count % down, count // down) if is_transposed or is_few else divmod(count, across)
            )
            top, left = i * most_rows, j * most_columns
            height, width = (
                min(most_rows, len(codes) - top),
                min(most_columns, codes.shape[1] - left),
            )
            for row in range(height):
                source = address_of(codes) + (top + row) * codes.strides[0] + left
                at = (top + row + groups[2]) // groups[0] * steps.strides[0]
                line = shift, address_of(steps) + at, address_of(bases) + at
                run, group, place = (
                    (codes.dtype, is_affine, source, ahead),
                    groups[1],
                    groups[3] + left,
                )
                if not is_few:
                    use = _STORE, address_of(piece) + row * piece.strides[0], shift
                    _use_row(run, width, line, group, place, use)
                for m in range(len(rows) if is_few else 0):
                    if is_transposed:
                        use = _DOT, address_of(rows) + m * rows.strides[0] + 4 * left, shift
                        total[m, top + row, 0] += _use_row(run, width, line, group, place, use)
                    else:
                        sums = address_of(total) + m * total.strides[0] + 4 * left
                        _use_row(
                            run, width, line, group, place, (_ADD, sums, rows[m, top + row, 0])
                        )
            if not is_few:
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
        run = codes.dtype, True, source, codes.strides[0]
        _use_row(run, codes.shape[1], line, groups[1], groups[3], (_STORE, target, shift))
