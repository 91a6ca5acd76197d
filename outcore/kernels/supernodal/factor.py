"""The three steps of a tiled Cholesky factorization, on cells.

`work` has room for the square of the widest panel, and `places` for at least its width.
"""

import numpy as np
from numpy import ndarray as Vector

from outcore.kernels.jit.compile import Input, Output, jit, jit_helper
from outcore.kernels.supernodal.cells import bisect, find_block, get_block, locate
from outcore.kernels.supernodal.fortran import (
    ADJOINT,
    GEMM,
    HERK,
    LEFT,
    PLAIN,
    POTRF,
    TRSM,
    UPPER,
    call,
)

# A narrower square is multiplied in full, together with the rows below it.
_LEAST_SYMMETRIC = 32


@jit_helper
def _subtract_blocks(
    tools: tuple[Vector, Vector, Vector],
    cell: tuple[Vector, Vector],
    left: tuple[Vector, Vector],
    right: tuple[Vector, Vector],
    depth: int,
    is_symmetric: bool,
) -> None:
    """Subtract left rightᴴ from a cell. Each operand is the rows and the values of one block."""
    (blas, work, places), (index, values), (rows, a), (columns, b) = tools, cell, left, right
    first = np.int64(0)
    while first < len(columns):
        target = find_block(index, np.int64(columns[first]))
        last = bisect(columns, np.int32(target.column + target.width), first + 1)
        count, start = last - first, first if is_symmetric else 0
        while start < len(rows):
            is_square = is_symmetric and start == first and count >= _LEAST_SYMMETRIC
            height = count if is_square else min(len(rows) - start, len(work) // count, len(places))
            is_direct = locate(rows[start : start + height], target.rows, places)
            is_direct &= columns[last - 1] - columns[first] == count - 1
            corner = target.start + places[0] * target.width + columns[first] - target.column
            c, step, kept = (
                (values[corner:], target.width, 1.0) if is_direct else (work, count, 0.0)
            )
            x, y = a[start * depth :], b[first * depth :]
            if is_square:
                call(blas[HERK], (UPPER, ADJOINT, count, depth, -1.0, x, depth, kept, c, step))
            else:
                sizes = (ADJOINT, PLAIN, count, height, depth)
                call(blas[GEMM], (*sizes, -1.0, y, depth, x, depth, kept, c, step))
            for i in range(0 if is_direct else height):
                origin = target.start + places[i] * target.width - target.column
                for j in range(i + 1 if is_square else count):
                    # Unsigned positions spare the check for negative ones.
                    at = np.uint64(origin + columns[np.uint64(first + j)])
                    values[at] += work[np.uint64(i * count + j)]
            start += height
        first = last


@jit
def subtract_product(
    blas: Input,
    work: Output,
    places: Output,
    index: Input,
    values: Output,
    left_index: Input,
    left: Input,
    right_index: Input,
    right: Input,
    is_diagonal: bool,
) -> None:
    """A(i, j) -= L(i, k) L(j, k)ᴴ. Entries above the diagonal are left undefined."""
    for position in range(left_index[0]):
        a = get_block(left_index, position)
        b = find_block(right_index, a.column)
        if a.column == b.column:
            x, y = (a.rows, left[a.start :]), (b.rows, right[b.start :])
            _subtract_blocks((blas, work, places), (index, values), x, y, a.width, is_diagonal)


@jit
def factor_cell(blas: Input, work: Output, places: Output, index: Input, values: Output) -> int:
    """L(j, j) = chol A(j, j), in place. Return the column of the first bad pivot, or else -1."""
    info = np.zeros(1, np.int32)
    for position in range(index[0]):
        column, width, rows, start = get_block(index, position)
        square, below = values[start:], values[start + width * width :]
        call(blas[POTRF], (UPPER, width, square, width, info))
        for i in range(width):
            # LAPACK lets NaN and infinite pivots through.
            if i + 1 == info[0] or not np.isfinite(square[i * width + i].real):
                return column + i
            square[i * width + i + 1 : (i + 1) * width] = 0
        if len(rows) > width:
            sizes = (LEFT, UPPER, ADJOINT, PLAIN, width, len(rows) - width)
            call(blas[TRSM], (*sizes, 1.0, square, width, below, width))
            x = (rows[width:], below)
            _subtract_blocks((blas, work, places), (index, values), x, x, width, np.bool_(True))
    return -1


@jit
def divide_cell(
    blas: Input,
    work: Output,
    places: Output,
    index: Input,
    values: Output,
    diagonal_index: Input,
    diagonal: Input,
) -> None:
    """L(i, j) = A(i, j) L(j, j)⁻ᴴ, in place."""
    for position in range(index[0]):
        column, width, rows, start = get_block(index, position)
        top = find_block(diagonal_index, column)
        sizes = (LEFT, UPPER, ADJOINT, PLAIN, width, len(rows))
        call(blas[TRSM], (*sizes, 1.0, diagonal[top.start :], width, values[start:], width))
        x, y = (rows, values[start:]), (top.rows[width:], diagonal[top.start + width * width :])
        _subtract_blocks((blas, work, places), (index, values), x, y, width, np.bool_(False))
