"""Gathering a factor's panels into groups, and cutting their rows where the groups meet."""

import numpy as np
from numpy import ndarray as Vector

from outcore.kernels.jit.compile import Input, jit


@jit
def group_panels(parent: Input, weights: Input, most: int) -> Vector:
    """Return each group's first panel, and then the number of panels.

    A group is one panel, or a run of panels that weigh at most `most`. Small subtrees stay whole.
    They also stay apart from the panels above them, which have to wait for other groups.
    """
    size = len(parent)
    below = weights.copy()
    for panel in range(size):
        if parent[panel] >= 0:
            below[parent[panel]] += below[panel]
    is_first = np.zeros(size + 1, np.bool_)
    is_first[0] = is_first[size] = True
    start, load, waits = 0, 0, False
    while start < size:
        stop, is_upper = start + 1, below[start] > most
        while stop < size and parent[stop - 1] >= 0 and below[parent[stop - 1]] <= most:
            stop += 1
        weight = weights[start:stop].sum()
        subtrees = load if is_upper else weight
        if load + weight > most or (is_upper != waits and subtrees > most // 16):
            is_first[start], load, waits = True, 0, False
        for panel in range(start, stop):
            if load + weights[panel] > most:
                is_first[panel], load = True, 0
            load += weights[panel]
        start, waits = stop, waits or is_upper
    return np.flatnonzero(is_first)


@jit
def cut_rows(rows: Input, starts: Input, stops: Input, group_of: Input) -> Vector:
    """Cut each panel's `rows[start:stop]` by group. Return (panel, start, stop) for each block."""
    blocks = np.empty((0, 3), np.int64)
    for is_writing in (False, True):
        count = 0
        for panel in range(len(starts)):
            first = starts[panel]
            for at in range(starts[panel] + 1, stops[panel] + 1):
                if at == stops[panel] or group_of[rows[at]] != group_of[rows[first]]:
                    if is_writing:
                        blocks[count, 0], blocks[count, 1], blocks[count, 2] = panel, first, at
                    count, first = count + 1, at
        if not is_writing:
            blocks = np.empty((count, 3), np.int64)
    return blocks


@jit
def write_indexes(
    cell_blocks: Input,
    columns: Input,
    widths: Input,
    starts: Input,
    stops: Input,
    rows: Input,
) -> Vector:
    """Return the indexes of all cells, end to end, in the form that `cells.get_block` reads."""
    index = np.zeros(
        5 * (len(cell_blocks) - 1) + 4 * len(columns) + (stops - starts).sum(), np.int32
    )
    origin = 0
    for cell in range(len(cell_blocks) - 1):
        count = cell_blocks[cell + 1] - cell_blocks[cell]
        index[origin], entry, row_at, value_at = count, origin + 1, 5 + 4 * count, 0
        for block in range(cell_blocks[cell], cell_blocks[cell + 1]):
            index[entry], index[entry + 1] = columns[block], widths[block]
            index[entry + 2], index[entry + 3] = row_at, value_at
            for at in range(starts[block], stops[block]):
                index[origin + row_at], row_at = rows[at], row_at + 1
            entry, value_at = entry + 4, value_at + widths[block] * (stops[block] - starts[block])
        index[entry + 2], index[entry + 3] = row_at, value_at
        origin += row_at
    return index
