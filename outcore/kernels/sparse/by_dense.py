"""Compiled sparse x dense products. Dense x sparse is the same on transposed views.

Of the two dense matrices, the operand and the accumulator, one is *indexed*: each entry picks a
row of it. The other is *streamed*, one row for each line. CSR *gathers* rows of the operand, and
CSC *scatters* into rows of the accumulator. A narrow *panel* of the indexed matrix is packed so
that it stays in the L2 cache, while a row of the streamed matrix stays in registers.
"""

from functools import cache

import numpy as np

from outcore.kernels.jit.compile import Input, Loop, Output, View, jit
from outcore.kernels.jit.lanes import add, load, multiply_add, prefetch, size_of, store, zeros
from outcore.kernels.jit.vector import CACHE_LINE, allocate_aligned
from outcore.kernels.sparse import strided
from outcore.kernels.sparse.strided import view_of
from outcore.kernels.sparse.window import Window, even_step, first_at_least

_WIDE = 4 * CACHE_LINE  # A panel's row has as many bytes as the registers of common CPUs hold.
_PANEL_BYTES = 2**19
_GROUP = 64  # Streamed rows that cannot be used where they lie are staged this many at a time.
_LINES_AHEAD = 8
_ENTRIES_AHEAD = 64

# These costs are in units of one entry applied to one row of a panel.
_MOVE_COST = 8
_PLAIN_COST = 4
_STRIDED_COST = 40
# Fetching rows ahead beats packing them if each is picked fewer times than this.
_FEW_PICKS = 32


def add_product(acc: np.ndarray, a: Window, b: np.ndarray, overwrite: bool = False) -> None:
    """Add `a @ b` to `acc`, or replace `acc` by it. Both dense matrices may have any strides."""
    indexed, streamed = (b, acc) if a.by_rows else (acc, b)
    width, length = acc.shape[1], len(a.span)
    row_bytes = _WIDE if width * acc.itemsize > 2 * CACHE_LINE else CACHE_LINE
    depth = even_step(length, _PANEL_BYTES // row_bytes)
    contiguous = acc.strides[1] == b.strides[1] == acc.itemsize
    if overwrite and not a.by_rows:
        acc[...], overwrite = 0, False
    is_whole = contiguous and length == a.extent and strided.is_vectorised(acc.dtype)
    fits_registers = width * acc.itemsize in range(CACHE_LINE, _WIDE + 1, CACHE_LINE)
    can_prefetch = is_whole and fits_registers and indexed.nbytes > 4 * _PANEL_BYTES
    written = 0
    for lines, piece in a.pieces():
        entries = piece.density * piece.lines * length
        moves = length + piece.lines * -(-length // depth)
        saving = entries * ((_PLAIN_COST if contiguous else _STRIDED_COST) - 1)
        packs = width > 1 and strided.is_vectorised(acc.dtype) and saving > moves * _MOVE_COST
        prefetches = can_prefetch and entries < _FEW_PICKS * length
        packs = packs and not prefetches
        if overwrite:
            # Empty rows are skipped, and only the panels can write without adding.
            acc[written : lines.start if packs else lines.stop] = 0
            written = lines.stop
        if packs:
            _add_by_panels(piece, indexed, streamed[lines], depth, contiguous, overwrite)
        elif prefetches:
            loop = _make_prefetching_loop(a.by_rows, width * acc.itemsize)
            loop(piece.indptr, a.indices, a.data, view_of(indexed), view_of(streamed[lines]))
        else:
            adjacent = indexed.strides[0] == acc.itemsize if width == 1 else contiguous
            if a.by_rows and width == 1 and adjacent and length == a.extent:
                _add_dots(piece.indptr, a.indices, a.data, view_of(b), view_of(acc[lines]))
                continue
            loop = _make_direct_loop(a.by_rows, width == 1, adjacent)
            sparse = piece.indptr, a.indices, a.data, a.span.start, a.span.stop
            loop(*sparse, view_of(indexed), view_of(streamed[lines]), width)
    if overwrite:
        acc[written:] = 0


@jit
def _add_dots(indptr: Input, indices: Input, data: Input, vector: View, acc: View) -> None:
    """Add the products of whole rows with a contiguous vector, as iterative methods need."""
    zero, last = data.dtype.type(0), np.uint64(len(indices) - 1)
    size, ahead = size_of(zero), np.uint64(_ENTRIES_AHEAD)
    for line in range(len(indptr) - 1):
        total = zero
        for entry in range(np.uint64(indptr[line]), np.uint64(indptr[line + 1])):
            # The vector's elements come in an order that the CPU cannot guess.
            prefetch(vector[0] + indices[entry + ahead if entry + ahead < last else last] * size, 1)
            total += data[entry] * load(zero, vector[0], indices[entry] * size)
        store(zero, acc[0], line * acc[1], load(zero, acc[0], line * acc[1]) + total)


@cache
def _make_prefetching_loop(gathers: bool, row_bytes: int) -> Loop:
    """Return the loop for an indexed matrix that is too large for the cache, and has short rows."""

    def multiply_prefetching(
        indptr: Input, indices: Input, data: Input, indexed: View, streamed: View
    ) -> None:
        row, last = zeros(data.dtype.type(0), row_bytes), np.uint64(len(indices) - 1)
        ahead = np.uint64(_ENTRIES_AHEAD // 2)
        for line in range(len(indptr) - 1):
            own = load(row, streamed[0], line * streamed[1])
            for entry in range(np.uint64(indptr[line]), np.uint64(indptr[line + 1])):
                coming = indices[entry + ahead if entry + ahead < last else last]
                prefetch(indexed[0] + coming * indexed[1], row_bytes)
                # A row that is not aligned reaches into one more line of the cache.
                prefetch(indexed[0] + coming * indexed[1] + row_bytes - 1, 1)
                offset = indices[entry] * indexed[1]
                picked = load(row, indexed[0], offset)
                if gathers:
                    own = multiply_add(data[entry], picked, own)
                else:
                    store(row, indexed[0], offset, multiply_add(data[entry], own, picked))
            if gathers:
                store(row, streamed[0], line * streamed[1], own)

    return jit(multiply_prefetching)


@cache
def _make_direct_loop(gathers: bool, is_vector: bool, is_contiguous: bool) -> Loop:
    """Return the loop for any dtype, for vectors, and for too few entries to repay packing."""

    def multiply_directly(
        indptr: Input,
        indices: Input,
        data: Input,
        low: int,
        high: int,
        indexed: View,
        streamed: View,
        width: int,
    ) -> None:
        zero = data.dtype.type(0)
        # Constant steps let LLVM vectorise. Strided columns go a few at a time to stay cached.
        picked_step = size_of(zero) if is_contiguous else indexed[2]
        own_step = size_of(zero) if is_contiguous else streamed[2]
        row_step = size_of(zero) if is_vector and is_contiguous else indexed[1]
        band = width if is_contiguous else 8
        for column in range(0, width, band):
            count = band if band < width - column else width - column
            origin = indexed[0] - low * indexed[1] + column * picked_step
            for line in range(len(indptr) - 1):
                start = first_at_least(indices, indptr[line], indptr[line + 1], low)
                stop = first_at_least(indices, start, indptr[line + 1], high)
                own, total = streamed[0] + line * streamed[1] + column * own_step, zero
                for entry in range(np.uint64(start), np.uint64(stop)):
                    value, picked = data[entry], origin + indices[entry] * row_step
                    if is_vector and gathers:
                        total += value * load(zero, origin, indices[entry] * row_step)
                        continue
                    source, step = (picked, picked_step) if gathers else (own, own_step)
                    target, target_step = (own, own_step) if gathers else (picked, picked_step)
                    for at in range(1 if is_vector else count):
                        term, offset = value * load(zero, source, at * step), at * target_step
                        store(zero, target, offset, load(zero, target, offset) + term)
                if is_vector and gathers:
                    store(zero, own, 0, load(zero, own, 0) + total)

    return jit(multiply_directly)


def _add_by_panels(
    a: Window, indexed: np.ndarray, streamed: np.ndarray, depth: int, contiguous: bool, fresh: bool
) -> None:
    width, lanes = indexed.shape[1], _WIDE // indexed.itemsize
    # The last few columns are not worth a wide panel.
    wide = width - width % lanes if width % lanes <= lanes // 2 else width
    scratch = allocate_aligned((_GROUP + depth) * (_WIDE if wide else CACHE_LINE))
    sparse = a.indptr, a.indices, a.data, a.span.start, a.span.stop
    room = np.empty((2, a.lines), np.int64), scratch.ctypes.data
    for first, last, row_bytes in (0, wide, _WIDE), (wide, width, CACHE_LINE):
        if first < last:
            dense = view_of(indexed[:, first:]), view_of(streamed[:, first:]), last - first
            _make_panel_loop(a.by_rows, row_bytes, contiguous)(*sparse, *dense, depth, fresh, *room)


@cache
def _make_panel_loop(gathers: bool, row_bytes: int, is_contiguous: bool) -> Loop:
    """Return the loop over panels. A last panel's spare lanes are computed but never used."""
    move = strided.move_rows if is_contiguous else strided.move_any
    fetched_bytes = row_bytes + CACHE_LINE

    def multiply_panels(
        indptr: Input,
        indices: Input,
        data: Input,
        low: int,
        high: int,
        indexed: View,
        streamed: View,
        width: int,
        depth: int,
        fresh: bool,
        bounds: Output,
        scratch: int,
    ) -> None:
        zero, lines = data.dtype.type(0), len(indptr) - 1
        size, row, copying = size_of(zero), zeros(zero, row_bytes), np.bool_(False)
        staging = scratch, size_of(row), size
        panel = scratch + _GROUP * row_bytes, staging[1], size
        for top in range(low, high, depth):
            bottom = top + depth if top + depth < high else high
            origin, adding = panel[0] - top * row_bytes, top > low or not fresh
            for line in range(lines):
                start, stop = indptr[line] if top == low else bounds[1, line], indptr[line + 1]
                bounds[0, line] = start = first_at_least(indices, start, stop, top)
                bounds[1, line] = first_at_least(indices, start, stop, bottom)
            for column in range(0, width, row_bytes // size):
                count = row_bytes // size if (width - column) * size > row_bytes else width - column
                is_staged = streamed[2] != size or count * size != row_bytes
                corner = indexed[0] + (top - low) * indexed[1] + column * indexed[2]
                unpacked = corner, indexed[1], indexed[2]
                if gathers:
                    move(zero, unpacked, panel, bottom - top, count, copying)
                else:
                    for index in range(top, bottom):
                        store(row, origin, index * row_bytes, row)
                for first in range(0, lines, _GROUP):
                    height = _GROUP if first + _GROUP < lines else lines - first
                    corner = streamed[0] + first * streamed[1] + column * streamed[2]
                    group = corner, streamed[1], streamed[2]
                    if not gathers and is_staged:
                        move(zero, group, staging, height, count, copying)
                    own, step = (scratch, staging[1]) if is_staged else (corner, streamed[1])
                    for line in range(np.uint64(first), np.uint64(first + height)):
                        entries = range(np.uint64(bounds[0, line]), np.uint64(bounds[1, line]))
                        prefetch(own + _LINES_AHEAD * step, fetched_bytes)
                        if gathers:
                            total = row
                            for entry in entries:
                                picked = load(row, origin, indices[entry] * row_bytes)
                                total = multiply_add(data[entry], picked, total)
                            if adding and not is_staged:
                                total = add(total, load(row, own, 0))
                            store(row, own, 0, total)
                        else:
                            factors = load(row, own, 0)
                            for entry in entries:
                                offset = indices[entry] * row_bytes
                                total = multiply_add(
                                    data[entry], factors, load(row, origin, offset)
                                )
                                store(row, origin, offset, total)
                        own += step
                    if gathers and is_staged:
                        move(zero, staging, group, height, count, adding)
                if not gathers:
                    move(zero, panel, unpacked, bottom - top, count, not copying)

    return jit(multiply_panels)
