"""Compiled sparse x dense products. Dense x sparse is the same on transposed views.

Of the two dense matrices (the operand and the accumulator) one is *indexed*: each entry picks a
row of it. The other is *streamed*, a row for each line. A narrow panel of the indexed matrix is
packed so that it stays in the L2 cache, and a row of the streamed one stays in registers. CSR
*gathers* rows of the operand; CSC *scatters* into rows of the accumulator.
"""

from typing import Any

import numpy as np

from outcore.kernels.jit import memory as simd
from outcore.kernels.sparse import strided
from outcore.kernels.sparse.strided import LINE, View, compiled, move, shift, view_of
from outcore.kernels.sparse.window import Window, even_step, first_at_least

_WIDE = 4 * LINE  # The bytes of a panel's row: as many as the registers of common CPUs hold.
_PANEL_BYTES = 2**19
_GROUP = 64  # The streamed rows staged at a time, when they cannot be used where they lie.
_LINES_AHEAD = 8

# Costs, in units of one entry applied to one row of a panel.
_MOVE_COST = 8
_PLAIN_COST = 4
_STRIDED_COST = 40


def add_product(acc: np.ndarray, a: Window, b: np.ndarray) -> None:
    """acc += a @ b, where acc too may have any strides."""
    indexed, streamed = (b, acc) if a.by_rows else (acc, b)
    width, length = acc.shape[1], len(a.span)
    row_bytes = _WIDE if width * acc.itemsize > 2 * LINE else LINE
    depth = even_step(length, _PANEL_BYTES // row_bytes)
    contiguous = acc.strides[1] == b.strides[1] == acc.itemsize
    for lines, piece in a.pieces():
        entries = piece.density * piece.lines * length
        moves = length + piece.lines * -(-length // depth)
        saving = entries * ((_PLAIN_COST if contiguous else _STRIDED_COST) - 1)
        sparse = piece.indptr, a.indices, a.data, a.span.start, a.span.stop, a.by_rows
        dense = view_of(indexed), view_of(streamed[lines]), width
        if width > 1 and strided.is_vectorised(acc.dtype) and saving > moves * _MOVE_COST:
            scratch = strided.aligned_zeros((_GROUP + depth) * row_bytes)
            _by_panels(*sparse, *dense, depth, scratch)
        else:
            _in_place(*sparse, *dense)


@compiled
def _in_place(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    low: int,
    high: int,
    gathering: bool,
    indexed: View,
    streamed: View,
    width: int,
) -> None:
    """For any dtype, for vectors, and for blocks with too few entries to repay packing."""
    zero = data.dtype.type(0)
    size = simd.size_of(zero)
    contiguous = indexed[2] == size and streamed[2] == size
    step = width if contiguous else 8
    for column in range(0, width, step):
        count = min(step, width - column)
        origin = shift(indexed, -low, column)[0]
        for line in range(len(indptr) - 1):
            start = first_at_least(indices, indptr[line], indptr[line + 1], low)
            stop = first_at_least(indices, start, indptr[line + 1], high)
            entries = range(np.uint64(start), np.uint64(stop))
            own = shift(streamed, line, column)[0]
            if count == 1 and gathering:
                total = zero
                for entry in entries:
                    total += data[entry] * simd.load(zero, origin, indices[entry] * indexed[1])
                simd.store(zero, own, 0, simd.load(zero, own, 0) + total)
            elif count == 1:
                factor = simd.load(zero, own, 0)
                for entry in entries:
                    _add_to(zero, origin, indices[entry] * indexed[1], data[entry] * factor)
            else:
                for entry in entries:
                    value, picked = data[entry], origin + indices[entry] * indexed[1]
                    source, target = (picked, indexed[2]), (own, streamed[2])
                    if not gathering:
                        source, target = target, source
                    if contiguous:
                        for at in range(count):
                            term = value * simd.load(zero, source[0], at * size)
                            _add_to(zero, target[0], at * size, term)
                    else:
                        for at in range(count):
                            term = value * simd.load(zero, source[0], at * source[1])
                            _add_to(zero, target[0], at * target[1], term)


@compiled
def _add_to(zero: Any, address: int, offset: int, term: Any) -> None:
    simd.store(zero, address, offset, simd.load(zero, address, offset) + term)


@compiled
def _by_panels(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    low: int,
    high: int,
    gathering: bool,
    indexed: View,
    streamed: View,
    width: int,
    depth: int,
    scratch: np.ndarray,
) -> None:
    zero = data.dtype.type(0)
    size, lines = simd.size_of(zero), len(indptr) - 1
    starts, stops = np.empty(lines, np.int64), np.empty(lines, np.int64)
    for line in range(lines):
        stops[line] = first_at_least(indices, indptr[line], indptr[line + 1], low)
    for top in range(low, high, depth):
        bottom = min(top + depth, high)
        starts, stops = stops, starts
        for line in range(lines):
            stops[line] = first_at_least(indices, starts[line], indptr[line + 1], bottom)
        sparse, column = (starts, stops, indices, data, top, bottom, gathering), 0
        while column < width:
            wide = (width - column) * size > 2 * LINE
            count = min(width - column, (_WIDE if wide else LINE) // size)
            dense = shift(indexed, top - low, column), shift(streamed, 0, column), count
            if wide:
                _one_panel(simd.zeros(zero, _WIDE), sparse, dense, scratch)
            else:
                _one_panel(simd.zeros(zero, LINE), sparse, dense, scratch)
            column += count


@compiled
def _one_panel(row: Any, sparse: Any, dense: Any, scratch: np.ndarray) -> None:
    """`row` is a vector of zeros. Its lanes past `count` are computed, but never copied out."""
    starts, stops, indices, data, top, bottom, gathering = sparse
    indexed, streamed, count = dense
    zero = data.dtype.type(0)
    size, row_bytes = simd.size_of(zero), simd.size_of(row)
    staging = np.int64(scratch.ctypes.data), row_bytes, size
    panel = shift(staging, _GROUP, 0)
    origin = panel[0] - top * row_bytes
    staged = streamed[2] != size or count * size != row_bytes
    if gathering:
        move(zero, indexed, panel, bottom - top, count, not gathering)
    else:
        for index in range(top, bottom):
            simd.store(row, origin, index * row_bytes, row)
    for first in range(0, len(starts), _GROUP):
        height, group = min(_GROUP, len(starts) - first), shift(streamed, first, 0)
        if staged and not gathering:
            move(zero, group, staging, height, count, gathering)
        for line in range(height):
            entries = range(np.uint64(starts[first + line]), np.uint64(stops[first + line]))
            own = staging[0] + line * row_bytes if staged else group[0] + line * group[1]
            if not staged:
                for offset in range(0, row_bytes + 1, LINE):
                    simd.prefetch(own + _LINES_AHEAD * group[1] + offset)
            if gathering:
                total = row
                for entry in entries:
                    picked = simd.load(row, origin, indices[entry] * row_bytes)
                    total = simd.multiply_add(data[entry], picked, total)
                if not staged:
                    total = simd.add(total, simd.load(row, own, 0))
                simd.store(row, own, 0, total)
            else:
                factors = simd.load(row, own, 0)
                for entry in entries:
                    offset = indices[entry] * row_bytes
                    total = simd.multiply_add(data[entry], factors, simd.load(row, origin, offset))
                    simd.store(row, origin, offset, total)
        if staged and gathering:
            move(zero, staging, group, height, count, gathering)
    if not gathering:
        move(zero, panel, indexed, bottom - top, count, not gathering)
