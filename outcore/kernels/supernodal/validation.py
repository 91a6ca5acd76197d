"""Checking the index of a stored cell, which the other loops follow without looking."""

import numpy as np
from numpy import ndarray as Vector

from outcore.kernels.jit.compile import Input, jit, jit_helper


@jit_helper
def _is_sound(index: Vector, entries: int, bounds: Vector, widest: int) -> bool:
    left, right, top, bottom = bounds[0], bounds[1], bounds[2], bounds[3]
    if len(index) < 10 or not 1 <= index[0] <= (len(index) - 5) // 5:
        return False
    is_diagonal, free, row_at, value_at = left == top, left, 5 + 4 * index[0], 0
    for at in range(1, 4 * index[0], 4):
        column, width, stop = index[at], index[at + 1], index[at + 6]
        if index[at + 2] != row_at or index[at + 3] != value_at or not row_at < stop <= len(index):
            return False
        if not 1 <= width <= widest or not free <= column <= right - width:
            return False
        is_wrong = index[row_at] < top or index[stop - 1] >= bottom
        for row in range(np.uint64(row_at), np.uint64(stop - 1)):
            is_wrong |= index[row] >= index[row + np.uint64(1)]
        if is_wrong:
            return False
        # The panels of a diagonal cell leave no gap, and each begins with its square.
        last = row_at + width - 1
        has_square = last < stop and index[row_at] == column == index[last] - width + 1
        if is_diagonal and (column != free or not has_square):
            return False
        free, row_at, value_at = column + width, stop, value_at + width * (stop - row_at)
    return row_at == len(index) and value_at == entries and (free == right or not is_diagonal)


@jit
def are_cells_sound(
    index: Input, starts: Input, entries: Input, bounds: Input, widest: int
) -> bool:
    """Whether the cells whose indexes are joined at `starts` have so many `entries` each.

    A row of `bounds` has the first and the end of a cell's columns, and then of its rows.
    """
    for cell in range(len(entries)):
        if not _is_sound(
            index[starts[cell] : starts[cell + 1]], entries[cell], bounds[cell], widest
        ):
            return False
    return True
