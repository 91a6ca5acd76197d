"""The symbolic analysis, which finds the pattern of a Cholesky factor from the matrix's graph.

The graph is symmetric, and is given by CSR `offsets` and `neighbours`. Vertex `order[j]` becomes
column j, and `place` is the inverse of `order`. A root's parent is -1. The algorithms are those of
Davis, "Direct Methods for Sparse Linear Systems" (2006), chapter 4.
"""

import numpy as np
from numpy import ndarray as Vector

from outcore.kernels.jit.compile import Input, jit, jit_helper


@jit
def etree(offsets: Input, neighbours: Input, order: Input, place: Input) -> Vector:
    """Return the elimination tree: each column's parent is its first row below the diagonal."""
    parent, ancestor = np.full(len(order), -1, np.int32), np.full(len(order), -1, np.int32)
    for row in range(len(order)):
        for at in range(offsets[order[row]], offsets[order[row] + 1]):
            column = place[neighbours[at]]
            while 0 <= column < row:
                following, ancestor[column] = ancestor[column], row
                if following < 0:
                    parent[column] = row
                column = following
    return parent


@jit
def postorder(parent: Input, children_in_order: Input) -> Vector:
    """Return the columns with each subtree in one run. Siblings keep the order that is given."""
    size = len(parent)
    span = np.ones(size, np.int32)
    for column in range(size):
        if parent[column] >= 0:
            span[parent[column]] += span[column]
    # A subtree starts after those of its earlier siblings. The last slot serves the roots.
    start, taken = np.empty(size, np.int32), np.zeros(size + 1, np.int32)
    for column in children_in_order:
        start[column] = taken[parent[column]]
        taken[parent[column]] += span[column]
    visited = np.empty(size, np.int32)
    for column in range(size - 1, -1, -1):
        if parent[column] >= 0:
            start[column] += start[parent[column]]
        visited[start[column] + span[column] - 1] = column
    return visited


@jit_helper
def _find_root(ancestor: Vector, column: int) -> int:
    while ancestor[column] != column:
        ancestor[column] = ancestor[ancestor[column]]
        column = ancestor[column]
    return column


@jit
def column_counts(
    offsets: Input, neighbours: Input, order: Input, place: Input, parent: Input, post: Input
) -> Vector:
    """Return the non-zeros in each column of the factor, by Gilbert, Ng and Peyton's method.

    Row i of the factor is a subtree. Each of its leaves adds one, and the common ancestor of two
    successive leaves takes one away, so that sums over subtrees count the rows.
    """
    size = len(order)
    counts, first = np.zeros(size, np.int64), np.full(size, -1, np.int32)
    for rank in range(size):
        column = post[rank]
        counts[column] = first[column] < 0
        while column >= 0 and first[column] < 0:
            first[column], column = rank, parent[column]
    latest_first, last_leaf = np.full(size, -1, np.int32), np.full(size, -1, np.int32)
    ancestor = np.arange(size, dtype=np.int32)
    for column in post:
        for at in range(offsets[order[column]], offsets[order[column] + 1]):
            row = place[neighbours[at]]
            if row > column and first[column] > latest_first[row]:
                counts[column] += 1
                if last_leaf[row] >= 0:
                    counts[_find_root(ancestor, last_leaf[row])] -= 1
                latest_first[row], last_leaf[row] = first[column], column
        if parent[column] >= 0:
            counts[parent[column]] -= 1
            ancestor[column] = parent[column]
    for column in range(size):
        if parent[column] >= 0:
            counts[parent[column]] += counts[column]
    return counts


@jit
def relaxed_supernodes(parent: Input, counts: Input) -> Vector:
    """Return the first column of each supernode, and then the number of columns.

    A run of columns with one pattern joins the supernode after it, if that holds its parent and
    few zeros have to be stored. Narrow supernodes may store more, since BLAS is slow on them.
    """
    size = len(parent)
    is_first = np.ones(size + 1, np.bool_)
    start = stop = size
    nonzeros = 0
    while start > 0:
        first = start - 1
        while first > 0 and parent[first - 1] == first and counts[first - 1] == counts[first] + 1:
            is_first[first], first = False, first - 1
        added, width = counts[first:start].sum(), stop - first
        stored = width * (counts[stop - 1] - 1) + width * (width + 1) // 2
        allowed = 1.0 if width <= 4 else 0.6 if width <= 16 else 0.15 if width <= 48 else 0.02
        if start <= parent[start - 1] < stop and stored - nonzeros - added <= allowed * stored:
            is_first[start], nonzeros = False, nonzeros + added
        else:
            stop, nonzeros = start, added
        start = first
    return np.flatnonzero(is_first)


@jit
def supernode_rows(
    offsets: Input,
    neighbours: Input,
    order: Input,
    place: Input,
    owner: Input,
    parent: Input,
    starts: Input,
) -> Vector:
    """Return the sorted rows of every supernode s, beginning at `starts[s]` with its own columns.

    `owner` gives the supernode of each column, and `parent` that of each supernode.
    """
    rows, ends = np.empty(starts[-1], np.int32), starts.copy()
    last_row = np.full(len(parent), -1, np.int32)
    for row in range(len(order)):
        rows[ends[owner[row]]], last_row[owner[row]] = row, row
        ends[owner[row]] += 1
        for at in range(offsets[order[row]], offsets[order[row] + 1]):
            if place[neighbours[at]] < row:
                supernode = owner[place[neighbours[at]]]
                while last_row[supernode] != row:
                    rows[ends[supernode]], last_row[supernode] = row, row
                    ends[supernode] += 1
                    supernode = parent[supernode]
    return rows
