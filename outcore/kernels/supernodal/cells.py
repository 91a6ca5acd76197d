"""Cells, which are to a sparse factor what tiles are to a dense one.

A panel is a run of columns that share their rows, and a group is a run of panels. Cell (i, j)
holds the entries in the rows of group i and the columns of group j. It has one dense, row-major
block for each panel that has such rows. In a diagonal cell, each block begins with a square.

A cell is two vectors. Its `values` are the blocks, end to end. Its `index` holds the number of
blocks; then for each block its first column, its width, and where its rows and its values start;
then one more such entry that marks the ends; and then the sorted rows of each block.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Vector

from outcore.kernels.jit.compile import Input, Output, jit, jit_helper


class PanelPart(NamedTuple):
    """One panel's part of a cell. `start` is where its values begin."""

    column: int
    width: int
    rows: Vector
    start: int


@jit_helper
def get_block(index: Vector, position: int) -> PanelPart:
    """Return the block at `position` in a cell."""
    at = 1 + 4 * position
    rows = index[index[at + 2] : index[at + 6]]
    return PanelPart(index[at], index[at + 1], rows, index[at + 3])


@jit_helper
def find_block(index: Vector, column: int) -> PanelPart:
    """Return the last block that starts at or before `column`, or else the first block."""
    low, high = 0, index[0]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if index[1 + 4 * middle] <= column else (low, middle)
    return get_block(index, low)


@jit_helper
def bisect(rows: Vector, row: int, low: int) -> int:
    """Return the first position from `low` on at which the sorted `rows` reach `row`."""
    high = len(rows)
    if low < high and rows[low] >= row:  # Rows mostly come in unbroken runs.
        return low
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if rows[middle] < row else (low, middle)
    return low


@jit_helper
def locate(rows: Vector, among: Vector, places: Vector) -> bool:
    """Write where each of `rows` is `among` more rows. Return whether they lie side by side."""
    place = np.int64(-1)
    for at in range(len(rows)):
        place = places[at] = bisect(among, rows[at], place + 1)
        if place == len(among) or among[place] != rows[at]:
            raise IndexError("a cell has a row that its ancestors lack")
    return place - places[0] == len(rows) - 1


@jit
def assemble(
    index: Input, values: Output, low: int, high: int, rows: Input, columns: Input, data: Input
) -> None:
    """Put into a cell those entries of the matrix whose rows lie from `low` up to `high`."""
    for at in range(len(rows)):
        if low <= rows[at] < high:
            block = find_block(index, np.int64(columns[at]))
            place = bisect(block.rows, rows[at], np.int64(0))
            values[block.start + place * block.width + columns[at] - block.column] = data[at]


@jit
def find_diagonal(index: Input, size: int) -> Vector:
    """Return where the `size` diagonal entries of a diagonal cell are among its values."""
    places, count = np.empty(size, np.int64), 0
    for position in range(index[0]):
        block = get_block(index, position)
        for at in range(block.width):
            places[count], count = block.start + at * (block.width + 1), count + 1
    return places


@jit
def compress(
    index: Input, values: Input, top: int, height: int, left: int, right: int
) -> tuple[Vector, Vector, Vector]:
    """Return the CSR vectors of a cell's non-zeros in the columns from `left` up to `right`."""
    ends = np.zeros(height + 2, np.int32)
    data, columns = np.empty(0, values.dtype), np.empty(0, np.int32)
    for is_writing in (False, True):
        for position in range(index[0]):
            block = get_block(index, position)
            for column in range(max(left, block.column), min(right, block.column + block.width)):
                for at in range(len(block.rows)):
                    value = values[block.start + at * block.width + column - block.column]
                    row = block.rows[at] - top
                    if value != 0 and is_writing:
                        data[ends[row + 1]], columns[ends[row + 1]] = value, column - left
                        ends[row + 1] += 1
                    elif value != 0:
                        ends[row + 2] += 1
        if not is_writing:
            for row in range(height):
                ends[row + 2] += ends[row + 1]
            data, columns = np.empty(ends[-1], values.dtype), np.empty(ends[-1], np.int32)
    return data, columns, ends[:-1]
