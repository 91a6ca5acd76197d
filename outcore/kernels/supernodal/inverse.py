"""Takahashi's recurrence, which gives Z = A⁻¹ on the pattern of the factor.

Z L = L⁻ᴴ is upper triangular. So for a panel with the square D, and B in the rows R below it,

    Z[R, panel] = -Z[R, R] B D⁻¹    and    Z[panel, panel] = (D⁻ᴴ - Z[R, panel]ᴴ B) D⁻¹.

A cell of Z has the index of the same cell of L, and its squares hold both of their triangles.
"""

import numpy as np
from numpy import ndarray as Vector

from outcore.kernels.jit.compile import Input, Output, jit, jit_helper
from outcore.kernels.supernodal.cells import bisect, find_block, get_block, locate
from outcore.kernels.supernodal.fortran import ADJOINT, GEMM, LEFT, PLAIN, TRSM, UPPER, call

Side = tuple[Vector, Vector, Vector]  # These are a block's rows, its part of L, and its sums.


@jit_helper
def _subtract_gathered(
    tools: tuple[Vector, Vector, Vector],
    cell: tuple[Vector, Vector],
    low: Side,
    top: Side,
    width: int,
    is_symmetric: bool,
) -> None:
    """With G = Z[low rows, top rows], subtract G L_top and Gᴴ L_low from the sums that exist."""
    (blas, work, places), (index, values) = tools, cell
    (rows, l_low, sums_low), (columns, l_top, sums_top) = low, top
    first = np.int64(0)
    while first < len(columns):
        source = find_block(index, np.int64(columns[first]))
        if not source.column <= columns[first] < source.column + source.width:
            raise IndexError("a cell has a row that is no column of its ancestors")
        last = bisect(columns, np.int32(source.column + source.width), first + 1)
        count, start = last - first, first if is_symmetric else 0
        while start < len(rows):
            height = min(len(rows) - start, len(work) // count, len(places))
            locate(rows[start : start + height], source.rows, places)
            for i in range(height):
                origin = source.start + places[i] * source.width - source.column
                for j in range(count):
                    at = np.uint64(origin + columns[np.uint64(first + j)])
                    work[np.uint64(i * count + j)] = values[at]
            if len(sums_low):
                b, c = l_top[first * width :], sums_low[start * width :]
                sizes = (PLAIN, PLAIN, width, height, count)
                call(blas[GEMM], (*sizes, -1.0, b, width, work, count, 1.0, c, width))
            # The square on the diagonal is whole, so its mirror image has been counted.
            skipped = max(0, last - start) if is_symmetric else 0
            if len(sums_top) and skipped < height:
                b, c = l_low[(start + skipped) * width :], sums_top[first * width :]
                sizes, g = (PLAIN, ADJOINT, width, count, height - skipped), work[skipped * count :]
                call(blas[GEMM], (*sizes, -1.0, b, width, g, count, 1.0, c, width))
            start += height
        first = last


@jit_helper
def _divide(blas: Vector, b: Vector, height: int, square: Vector, width: int, flag: int) -> None:
    call(blas[TRSM], (LEFT, UPPER, flag, PLAIN, width, height, 1.0, square, width, b, width))


@jit
def subtract_products(
    blas: Input,
    work: Output,
    places: Output,
    index: Input,
    values: Input,
    low_index: Input,
    l_low: Input,
    sums_low: Output,
    top_index: Input,
    l_top: Input,
    sums_top: Output,
    is_diagonal: bool,
) -> None:
    """Given Z(i, k), subtract Z(i, k) L(k, j) from S(i, j), and Z(i, k)ᴴ L(i, j) from S(k, j).

    Sums that are not wanted are empty, and so may be the cell of L that only they need.
    """
    for position in range(low_index[0]):
        a = get_block(low_index, position)
        b = find_block(top_index, a.column)
        if a.column == b.column:
            if a.width != b.width:
                raise IndexError("the cells of a panel differ in width")
            low = (a.rows, l_low[a.start :], sums_low[a.start :])
            top = (b.rows, l_top[b.start :], sums_top[b.start :])
            tools, cell = (blas, work, places), (index, values)
            _subtract_gathered(tools, cell, low, top, a.width, is_diagonal)


@jit
def finish_cell(
    blas: Input,
    work: Output,
    places: Output,
    index: Input,
    sums: Output,
    diagonal_index: Input,
    diagonal: Input,
) -> None:
    """Turn S(i, j), which holds the terms of all later groups, into Z(i, j), given L(j, j)."""
    tools, cell, nothing = (blas, work, places), (index, sums), sums[:0]
    for position in range(index[0] - 1, -1, -1):
        column, width, rows, start = get_block(index, position)
        top = find_block(diagonal_index, column)
        if top.column != column or top.width != width:
            raise IndexError("the cells of a panel differ in width")
        square, b = diagonal[top.start :], diagonal[top.start + width * width :]
        if rows[0] != column:
            sides = (rows, nothing, sums[start:]), (top.rows[width:], b, nothing)
            _subtract_gathered(tools, cell, sides[0], sides[1], width, np.bool_(False))
            _divide(blas, sums[start:], len(rows), square, width, PLAIN)
            continue
        corner, below, height = sums[start:], sums[start + width * width :], len(rows) - width
        if height:
            side = (rows[width:], b, below)
            _subtract_gathered(tools, cell, side, side, width, np.bool_(True))
            _divide(blas, below, height, square, width, PLAIN)
            sizes = (PLAIN, ADJOINT, width, width, height)
            call(blas[GEMM], (*sizes, -1.0, b, width, below, width, 1.0, corner, width))
        work[: width * width] = 0
        work[: width * width : width + 1] = 1
        _divide(blas, work, width, square, width, ADJOINT)
        for at in range(width * width):
            corner[at] += work[at]
        _divide(blas, corner, width, square, width, PLAIN)
        # Rounding leaves the square slightly unsymmetric, and that would grow down the tree.
        for i in range(width):
            for j in range(i + 1):
                mean = (corner[i * width + j] + np.conj(corner[j * width + i])) / 2
                corner[i * width + j], corner[j * width + i] = mean, np.conj(mean)
