"""The compiled loops over rows with segment ids. Matrices must have contiguous rows."""

from functools import cache

import numpy as np
from numba import types
from numba.extending import register_jitable

from outcore.kernels.lane_arithmetic import MOST_UNTIDY
from outcore.kernels.running_lanes import (
    STRIP_ROWS,
    WINDOW,
    begin,
    deposit,
    fold,
    id_changes,
    recall,
    record,
    take,
)
from outcore.kernels.simd import lowest_bit
from outcore.kernels.specialising import Loop, reads, specialise, writes

_COLUMN_LANES = 8
_LAST_BIT = -(2 ** (WINDOW - 1))
_STRIP_ENDS = _LAST_BIT + sum(2**bit for bit in range(STRIP_ROWS - 1, WINDOW - 1, STRIP_ROWS))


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


@cache
def column_absorber(
    name: str, counted: bool, state_type: np.dtype, data_type: np.dtype, id_type: np.dtype
) -> Loop:
    """For one column, whose runs are spread across the lanes."""
    lanes = _COLUMN_LANES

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
                    running = begin(name, state, lanes)
                    while row + 4 * lanes <= end:
                        running = take(running, data, (row,), None, 4)
                        row += 4 * lanes
                    while row < end:
                        running = take(running, data, (row,), min(lanes, end - row), 1)
                        row += lanes
                    total = fold(running)
                if counted:
                    deposit(total, state, (segment, 0), None, rows)
                else:
                    deposit(total, state, (segment, 0), None, None)

    variant = name, counted, state_type, data_type, id_type
    arrays = writes(state_type, 3, "A"), reads(data_type, 1), reads(id_type, 1)
    return specialise(absorb_column, variant, *arrays, types.int64)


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
