"""The compiled loops over rows with segment ids. Matrices must have contiguous rows.

A *run* is a stretch of rows with the same id. The loops find the ends of runs a window of rows at
a time, as the bits of one integer. Indices are unsigned where that spares Numba's test for
negative ones.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from outcore.kernels.jit.compile import (
    Input,
    Loop,
    Output,
    StridedInput,
    StridedOutput,
    jit,
    jit_helper,
    jit_inline,
)
from outcore.kernels.jit.lanes import address_of, lowest_bit, prefetch
from outcore.kernels.jit.vector import CACHE_LINE
from outcore.kernels.reductions.finishers import BEYOND_RANGE
from outcore.kernels.reductions.running_lanes import (
    PREFETCH_BYTES,
    STRIP_ROWS,
    begin,
    deposit,
    find_changes,
    fold,
    multiply_leading,
    recall,
    record,
    take,
)
from outcore.kernels.reductions.state import MOST_UNTIDY

_WINDOW = 64
_LAST_BIT = -(2 ** (_WINDOW - 1))
_STRIP_ENDS = _LAST_BIT + sum(2**bit for bit in range(STRIP_ROWS - 1, _WINDOW - 1, STRIP_ROWS))
_COLUMN_LANES = 8
_SHORT_LANES = 16
# Twice `_SHORT_LANES` factors between this and its inverse stay in float64's range.
_MODERATE = 2.0**31


def choose_lanes(columns: int) -> int:
    """Return how many columns to handle at once."""
    return 1 if columns == 1 else 8 if columns <= 16 else 32


@jit_inline
def _find_run_ends(ids: np.ndarray, window: int, cuts: int) -> int:
    """Return a bit for each row of the window that ends a run. `cuts` and tidying add more."""
    if window + _WINDOW < len(ids):
        changes = find_changes(ids.dtype, address_of(ids) + window * ids.itemsize, _WINDOW)
        return changes | cuts | (_LAST_BIT if (window + _WINDOW) % MOST_UNTIDY == 0 else 0)
    last = len(ids) - 1 - window
    ends = 1 << last
    for bit in range(last):
        ends |= (ids[window + bit] != ids[window + bit + 1]) << bit
    return ends


@jit_inline
def _reduce_run(name: str, running: Any, source: Any, address: int, step: int, rows: int) -> Any:
    """Reduce a run of one column by spreading it across the lanes, which take `step` bytes."""
    while rows >= 4 * _COLUMN_LANES:
        running = take(name, running, source, (address, step), None, 4, 1)
        address, rows = address + 4 * step, rows - 4 * _COLUMN_LANES
    while rows > 0:
        running = take(name, running, source, (address, step), rows, 1, 1)
        address, rows = address + step, rows - _COLUMN_LANES
    return fold(name, running)


@cache
def make_column_absorber(name: str, is_counted: int) -> Loop:
    """Return the loop that adds one column of data to the states of its segments."""

    def absorb_column(state: StridedOutput, data: Input, ids: Input, first: int) -> None:
        source, target, size = (
            address_of(data),
            address_of(state),
            data.itemsize,
        )
        step, end = _COLUMN_LANES * size, 0
        for window in range(0, len(ids), _WINDOW):
            ends = _find_run_ends(ids, window, 0)
            while ends:
                start, end = end, window + lowest_bit(ends) + 1
                ends &= ends - 1
                segment, rows = ids[np.uint64(start)] - first, end - start
                if not 0 <= segment < state.shape[1]:
                    continue
                address = source + start * size
                if rows == 1:
                    single = begin(name, state.dtype, 1)
                    total = take(name, single, data.dtype, (address, size), None, 1, 0)
                else:
                    spread = begin(name, state.dtype, _COLUMN_LANES)
                    total = _reduce_run(name, spread, data.dtype, address, step, rows)
                place = target + segment * state.strides[1], state.strides[0]
                deposit(name, total, place, None, is_counted, rows)

    return jit(absorb_column)


@cache
def make_row_absorber(name: str, is_counted: int, lanes: int) -> Loop:
    """Return the loop that adds rows to the states of their segments, one column in each lane."""

    def absorb_rows(state: StridedOutput, data: StridedInput, ids: Input, first: int) -> None:
        source, target = address_of(data), address_of(state)
        columns, step = data.shape[1], data.strides[0]
        cuts = 0 if columns <= lanes else _STRIP_ENDS
        end = 0
        for window in range(0, len(ids), _WINDOW):
            ends = _find_run_ends(ids, window, cuts)
            while ends:
                start, end = end, window + lowest_bit(ends) + 1
                ends &= ends - 1
                segment = ids[np.uint64(start)] - first
                if not 0 <= segment < state.shape[1]:
                    continue
                for column in range(0, columns, lanes):
                    count, top = min(lanes, columns - column), source + column * data.itemsize
                    running, row = begin(name, state.dtype, lanes), start
                    while row + 4 <= end:
                        running = take(
                            name, running, data.dtype, (top + row * step, step), count, 4, 0
                        )
                        row += 4
                    while row < end:
                        running = take(
                            name, running, data.dtype, (top + row * step, step), count, 1, 0
                        )
                        row += 1
                    address = target + segment * state.strides[1] + column * state.itemsize
                    place = address, state.strides[0]
                    deposit(name, running, place, count, is_counted, end - start)

    return jit(absorb_rows)


@cache
def make_scanner(name: str, lanes: int) -> Loop:
    """Return the loop of a forward scan, which updates `carry`. Reversed views scan backward."""

    def scan(
        out: StridedOutput, data: StridedInput, ids: StridedInput, carry: Output, exclusive: bool
    ) -> None:
        (rows, columns), step = data.shape, data.strides[0]
        longest = MOST_UNTIDY if columns <= lanes else STRIP_ROWS
        neutral = begin(name, out.dtype, lanes)
        for start in range(0, rows, longest):
            for column in range(0, columns, lanes):
                count = min(lanes, columns - column)
                source = address_of(data) + column * data.itemsize
                target = address_of(out) + column * out.itemsize
                carried = address_of(carry) + column * out.itemsize, carry.strides[0]
                running, previous = recall(neutral, carried, count), ids[max(start - 1, 0)]
                for row in range(start, min(start + longest, rows)):
                    current = ids[np.uint64(row)]
                    before = running if current == previous else neutral
                    running = take(
                        name, before, data.dtype, (source + row * step, step), count, 1, 0
                    )
                    place = target + row * out.strides[1], out.strides[0]
                    record(name, before if exclusive else running, place, count)
                    previous = current
                record(name, running, carried, count)

    return jit(scan)


@jit_inline
def _put_product(out: np.ndarray, segment: int, last: int, product: float) -> int:
    """Write the product of `segment`, and 1 for the empty segments since `last`."""
    for empty in range(last + 1, segment):
        out[np.uint64(empty)] = 1
    out[np.uint64(segment)] = product
    return segment


@jit_helper
def _carry_product(
    carry: np.ndarray, continues: bool, data: np.ndarray, start: int, end: int
) -> float:
    """Multiply a run into the state `carry`, or start it anew, and return its value."""
    if not continues:
        carry[0], carry[1] = 0.5, 1
    address, step = (
        address_of(data) + start * data.itemsize,
        _COLUMN_LANES * data.itemsize,
    )
    spread = begin("scaled_product", carry.dtype, _COLUMN_LANES)
    total = _reduce_run("scaled_product", spread, data.dtype, address, step, end - start)
    deposit("scaled_product", total, (address_of(carry), carry.itemsize), None, 0, 0)
    return math.ldexp(carry[0], int(min(max(carry[1], -BEYOND_RANGE), BEYOND_RANGE)))


@jit
def multiply_column(
    out: Output, data: Input, ids: Input, first: int, last: int, carry: Output
) -> int:
    """Write the products of sorted segments. Return the last segment, or -1 for bad ids.

    `carry` is the state of segment `last`. Rows are taken in blocks. Short runs of moderate numbers
    inside a block are multiplied directly, and all other runs go through `carry`.
    """
    least, most = data.dtype.type(1 / _MODERATE), data.dtype.type(_MODERATE)
    source, size, one = address_of(data), data.itemsize, np.uint64(1)
    for top in range(0, len(ids), MOST_UNTIDY):
        bottom = min(top + MOST_UNTIDY, len(ids))
        lowest, highest = ids[top] - first, ids[bottom - 1] - first
        is_one_to_one = 0 < highest - lowest == bottom - 1 - top
        descents = extremes = False
        if is_one_to_one:
            for row in range(np.uint64(top + 1), np.uint64(bottom)):
                is_one_to_one &= ids[row] > ids[row - one]
        if not is_one_to_one:
            for row in range(np.uint64(top + 1), np.uint64(bottom)):
                descents |= ids[row] < ids[row - one]
        # The ids themselves are compared, as `lowest` and `highest` may have overflowed.
        if descents or ids[top] < first + max(last, 0) or ids[bottom - 1] >= first + len(out):
            return -1
        if is_one_to_one:
            product = _carry_product(carry, lowest == last, data, top, top + 1)
            _put_product(out, lowest, last, product)
            for row in range(one, np.uint64(bottom - top)):
                out[np.uint64(lowest) + row] = data[np.uint64(top) + row]
            _carry_product(carry, False, data, bottom - 1, bottom)
            last = highest
            continue
        for row in range(np.uint64(top), np.uint64(bottom if highest - lowest > 1 else top)):
            extremes |= ((abs(data[row]) < least) & (data[row] != 0)) | (abs(data[row]) > most)
        is_direct, end = highest - lowest > 1 and not extremes, top
        direct_until = min(bottom, len(data) - _SHORT_LANES) if is_direct else top
        for window in range(top, bottom, _WINDOW):
            for ahead in range(0, _WINDOW * size, CACHE_LINE):
                prefetch(source + window * size + PREFETCH_BYTES + ahead, CACHE_LINE)
            ends = _find_run_ends(ids, window, 0)
            while ends:
                start, end = end, window + lowest_bit(ends) + 1
                ends &= ends - 1
                segment, rows = ids[np.uint64(start)] - first, end - start
                if top < start and end < direct_until and rows <= 2 * _SHORT_LANES:
                    address = source + start * size
                    product = multiply_leading(data.dtype, address, _SHORT_LANES, rows)
                    if rows > _SHORT_LANES:
                        address, rows = address + _SHORT_LANES * size, rows - _SHORT_LANES
                        product *= multiply_leading(data.dtype, address, _SHORT_LANES, rows)
                else:
                    product = _carry_product(carry, segment == last, data, start, end)
                last = _put_product(out, segment, last, product)
    return last
