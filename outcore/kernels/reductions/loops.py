"""The compiled loops over rows with segment ids. Matrices must have contiguous rows."""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from outcore.kernels.jit.compile import Loop, reads, specialise, writes
from outcore.kernels.jit.lanes import CACHE_LINE
from outcore.kernels.jit.memory import lowest_bit, prefetch
from outcore.kernels.reductions.finishers import BEYOND_RANGE
from outcore.kernels.reductions.lane_arithmetic import MOST_UNTIDY
from outcore.kernels.reductions.running_lanes import (
    PLAIN_LANES,
    PREFETCH_BYTES,
    STRIP_ROWS,
    WINDOW,
    begin,
    deposit,
    fold,
    id_changes,
    plain_product,
    recall,
    record,
    take,
)

_COLUMN_LANES = 8
_LAST_BIT = -(2 ** (WINDOW - 1))
_STRIP_ENDS = _LAST_BIT + sum(2**bit for bit in range(STRIP_ROWS - 1, WINDOW - 1, STRIP_ROWS))

# Twice `PLAIN_LANES` numbers, each zero or within this factor of one, stay in float64's range.
_MODERATE = 2.0**31


def lanes_for(columns: int) -> int:
    return 1 if columns == 1 else 8 if columns <= 16 else 32


@register_jitable(forceinline=True)
def _run_ends(ids: np.ndarray, window: int, cuts: int) -> int:
    """A bit for each row of the window that ends a run. `cuts` and tidying add some."""
    if window + WINDOW < len(ids):
        tidying_is_due = (window + WINDOW) % MOST_UNTIDY == 0
        return id_changes(ids, window) | cuts | (_LAST_BIT if tidying_is_due else 0)
    last = len(ids) - 1 - window
    ends = 1 << last
    for bit in range(last):
        ends |= (ids[window + bit] != ids[window + bit + 1]) << bit
    return ends


@register_jitable(forceinline=True)
def _run_total(running: Any, column: np.ndarray, row: int, end: int) -> Any:
    while row + 4 * _COLUMN_LANES <= end:
        running = take(running, column, (row,), None, 4)
        row += 4 * _COLUMN_LANES
    while row < end:
        running = take(running, column, (row,), min(_COLUMN_LANES, end - row), 1)
        row += _COLUMN_LANES
    return fold(running)


@cache
def column_absorber(
    name: str, counted: bool, state_type: np.dtype, data_type: np.dtype, id_type: np.dtype
) -> Loop:
    """For one column, whose runs are spread across the lanes."""

    def absorb_column(state: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int) -> None:
        end = 0
        for window in range(0, len(ids), WINDOW):
            ends = _run_ends(ids, window, 0)
            while ends:
                row, end = end, window + lowest_bit(ends) + 1
                ends &= ends - 1
                segment, rows = ids[np.uint64(row)] - first, end - row
                if not 0 <= segment < state.shape[1]:
                    continue
                if rows == 1:
                    total = take(begin(name, state, 1), data, (row,), None, 1)
                else:
                    total = _run_total(begin(name, state, _COLUMN_LANES), data, row, end)
                if counted:
                    deposit(total, state, (segment, 0), None, rows)
                else:
                    deposit(total, state, (segment, 0), None, None)

    variant = name, counted, state_type, data_type, id_type
    arrays = writes(state_type, 3, "A"), reads(data_type, 1), reads(id_type, 1)
    return specialise(absorb_column, variant, *arrays, types.int64)


@register_jitable(forceinline=True)
def _put_product(out: np.ndarray, segment: int, last: int, product: float) -> int:
    for empty in range(last + 1, segment):
        out[np.uint64(empty)] = 1
    out[np.uint64(segment)] = product
    return segment


@register_jitable
def _carried_product(
    carry: np.ndarray, continues: bool, data: np.ndarray, start: int, end: int
) -> float:
    if not continues:
        carry[0, 0, 0], carry[1, 0, 0] = 0.5, 1
    running = begin("scaled_product", carry, _COLUMN_LANES)
    deposit(_run_total(running, data, start, end), carry, (0, 0), None, None)
    return math.ldexp(carry[0, 0, 0], int(min(max(carry[1, 0, 0], -BEYOND_RANGE), BEYOND_RANGE)))


@cache
def column_multiplier(data_type: np.dtype, id_type: np.dtype) -> Loop:
    """`carry` is the state of segment `last`. Returns the new `last`, or -1 for bad ids.

    Rows are taken in blocks. A block's first and last runs may go on outside it, so they are
    always carried.
    """
    least, most = data_type.type(1 / _MODERATE), data_type.type(_MODERATE)
    size, one = data_type.itemsize, np.uint64(1)

    def multiply_column(
        out: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int, last: int, carry: np.ndarray
    ) -> int:
        for top in range(0, len(ids), MOST_UNTIDY):
            bottom = min(top + MOST_UNTIDY, len(ids))
            descents = repeats = extremes = False
            for row in range(np.uint64(top + 1), np.uint64(bottom)):
                descents |= ids[row] < ids[row - one]
                repeats |= ids[row] == ids[row - one]
            # Compared before subtracting, which could overflow.
            if descents or ids[top] < first + max(last, 0) or ids[bottom - 1] >= first + len(out):
                return -1
            lowest, highest = ids[top] - first, ids[bottom - 1] - first
            if not repeats and 0 < highest - lowest == bottom - 1 - top:  # a segment a row
                product = _carried_product(carry, lowest == last, data, top, top + 1)
                _put_product(out, lowest, last, product)
                for row in range(one, np.uint64(bottom - top)):
                    out[np.uint64(lowest) + row] = data[np.uint64(top) + row]
                _carried_product(carry, False, data, bottom - 1, bottom)
                last = highest
                continue
            for row in range(np.uint64(top), np.uint64(bottom if highest - lowest > 1 else top)):
                extremes |= ((abs(data[row]) < least) & (data[row] != 0)) | (abs(data[row]) > most)
            is_plain, end = highest - lowest > 1 and not extremes, top
            plain_until = min(bottom, len(data) - PLAIN_LANES) if is_plain else top
            for window in range(top, bottom, WINDOW):
                for ahead in range(0, WINDOW * size, CACHE_LINE):
                    prefetch(np.int64(data.ctypes.data) + window * size + PREFETCH_BYTES + ahead)
                ends = _run_ends(ids, window, 0)
                while ends:
                    start, end = end, window + lowest_bit(ends) + 1
                    ends &= ends - 1
                    segment, rows = ids[np.uint64(start)] - first, end - start
                    if top < start and end < plain_until and rows <= 2 * PLAIN_LANES:
                        product = plain_product(data, start, rows)
                        if rows > PLAIN_LANES:
                            product *= plain_product(data, start + PLAIN_LANES, rows - PLAIN_LANES)
                    else:
                        product = _carried_product(carry, segment == last, data, start, end)
                    last = _put_product(out, segment, last, product)
        return last

    arrays = writes(data_type, 1), reads(data_type, 1), reads(id_type, 1)
    rest = types.int64, types.int64, writes(np.dtype("float64"), 3)
    return specialise(multiply_column, (data_type, id_type), *arrays, *rest)


@cache
def row_absorber(
    name: str,
    counted: bool,
    state_type: np.dtype,
    data_type: np.dtype,
    id_type: np.dtype,
    lanes: int,
) -> Loop:
    """For several columns, each with a lane of its own."""

    def absorb_rows(state: np.ndarray, data: np.ndarray, ids: np.ndarray, first: int) -> None:
        columns = data.shape[1]
        cuts = 0 if columns <= lanes else _STRIP_ENDS
        end = 0
        for window in range(0, len(ids), WINDOW):
            ends = _run_ends(ids, window, cuts)
            while ends:
                start, end = end, window + lowest_bit(ends) + 1
                ends &= ends - 1
                segment = ids[np.uint64(start)] - first
                if not 0 <= segment < state.shape[1]:
                    continue
                for column in range(0, columns, lanes):
                    count = min(lanes, columns - column)
                    running = begin(name, state, lanes)
                    row = start
                    while row + 4 <= end:
                        running = take(running, data, (row, column), count, 4)
                        row += 4
                    while row < end:
                        running = take(running, data, (row, column), count, 1)
                        row += 1
                    if counted:
                        deposit(running, state, (segment, column), count, end - start)
                    else:
                        deposit(running, state, (segment, column), count, None)

    variant = name, counted, state_type, data_type, id_type, lanes
    arrays = writes(state_type, 3, "A"), reads(data_type, 2, "A"), reads(id_type, 1)
    return specialise(absorb_rows, variant, *arrays, types.int64)


@cache
def scanner(
    name: str, state_type: np.dtype, data_type: np.dtype, id_type: np.dtype, lanes: int
) -> Loop:
    """A forward scan that updates `carry`; reversed views give the reverse scan."""

    def scan(
        out: np.ndarray, data: np.ndarray, ids: np.ndarray, carry: np.ndarray, exclusive: bool
    ) -> None:
        rows, columns = data.shape
        longest = MOST_UNTIDY if columns <= lanes else STRIP_ROWS
        neutral = begin(name, out, lanes)
        for start in range(0, rows, longest):
            for column in range(0, columns, lanes):
                count = min(lanes, columns - column)
                running = recall(neutral, carry, (column,), count)
                previous = ids[max(start - 1, 0)]
                for row in range(start, min(start + longest, rows)):
                    current = ids[np.uint64(row)]
                    before = running if current == previous else neutral
                    running = take(before, data, (row, column), count, 1)
                    record(before if exclusive else running, out, (row, column), count)
                    previous = current
                record(running, carry, (column,), count)

    arrays = writes(state_type, 3, "A"), reads(data_type, 2, "A"), reads(id_type, 1, "A")
    variant = name, state_type, data_type, id_type, lanes
    return specialise(scan, variant, *arrays, writes(state_type, 2), types.boolean)
