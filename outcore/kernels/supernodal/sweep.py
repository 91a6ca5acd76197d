"""Solving and multiplying with one cell of a factor."""

import numpy as np
from numpy import ndarray as Vector

from outcore.kernels.jit.compile import Input, Output, jit, jit_helper
from outcore.kernels.supernodal.cells import get_block, locate
from outcore.kernels.supernodal.fortran import (
    GEMM,
    GEMV,
    PLAIN,
    RIGHT,
    TRANSPOSE,
    TRSM,
    TRSV,
    UPPER,
    call,
)


@jit_helper
def _substitute(blas: Vector, t: Vector, size: int, x: Vector, count: int, flipped: bool) -> None:
    """x = t⁻¹ x, or t⁻ᵀ x if `flipped`, for `count` columns."""
    if count == 1:
        call(blas[TRSV], (UPPER, PLAIN if flipped else TRANSPOSE, PLAIN, size, t, size, x, 1))
    else:
        flag = TRANSPOSE if flipped else PLAIN
        call(blas[TRSM], (RIGHT, UPPER, flag, PLAIN, count, size, 1.0, t, size, x, count))


@jit_helper
def _multiply(
    blas: Vector,
    a: Vector,
    shape: tuple[int, int, int],
    x: Vector,
    y: Vector,
    sign: float,
    flipped: bool,
) -> None:
    """y = sign a x, or y += sign aᵀ x if `flipped`."""
    (height, width, count), kept = shape, 1.0 if flipped else 0.0
    if count == 1:
        flag = PLAIN if flipped else TRANSPOSE
        call(blas[GEMV], (flag, width, height, sign, a, width, x, 1, kept, y, 1))
    else:
        flag, rows, depth = (TRANSPOSE, width, height) if flipped else (PLAIN, height, width)
        call(
            blas[GEMM], (PLAIN, flag, count, rows, depth, sign, x, count, a, width, kept, y, count)
        )


@jit
def sweep_cell(
    blas: Input,
    work: Output,
    places: Output,
    index: Input,
    values: Input,
    names: Input,
    source: Input,
    target: Output,
    solves: bool,
    flipped: bool,
) -> None:
    """Add a cell's product with `source` to `target`. The cell is transposed if `flipped`.

    Both are row-major matrices for the rows in `names`, which begin with the group's own columns.
    If it `solves`, they are one matrix, and the cell does its part of a substitution instead.
    """
    count, sign = len(source) // len(names), -1.0 if solves else 1.0
    for step in range(index[0]):
        column, width, rows, start = get_block(index, index[0] - 1 - step if flipped else step)
        own, is_diagonal = (column - names[0]) * count, rows[0] == column
        skipped = width if solves and is_diagonal else 0
        if skipped and not flipped:
            _substitute(blas, values[start:], width, target[own:], count, flipped)
        for first in range(skipped, len(rows), len(places)):
            height = min(len(rows) - first, len(places))
            if is_diagonal:
                for i in range(height):
                    places[i] = rows[first + i] - names[0]
            else:
                locate(rows[first : first + height], names, places)
            a, shape = values[start + first * width :], (height, width, count)
            if flipped:
                for i in range(height):
                    for j in range(count):
                        work[np.uint64(i * count + j)] = source[np.uint64(places[i] * count + j)]
                _multiply(blas, a, shape, work, target[own:], sign, flipped)
            else:
                _multiply(blas, a, shape, source[own:], work, sign, flipped)
                for i in range(height):
                    for j in range(count):
                        target[np.uint64(places[i] * count + j)] += work[np.uint64(i * count + j)]
        if skipped and flipped:
            _substitute(blas, values[start:], width, target[own:], count, flipped)
