"""Compiled passes over dense matrices of any layout, which copy, check or compress them."""

from functools import cache
from typing import Any

import numpy as np
from llvmlite.ir import IRBuilder, Value

from outcore.kernels.jit.compile import Loop, Output, View, jit, jit_helper
from outcore.kernels.jit.lanes import (
    emit_inline,
    find_nonzero,
    load,
    lowest_bit,
    prefetch,
    size_of,
    store,
    zeros,
)
from outcore.kernels.jit.vector import CACHE_LINE, I64, Vector

_STRIP_BYTES = 4 * CACHE_LINE
_ROWS_AHEAD = 8
_SQUARE = 8  # Matrices are transposed in squares with this edge.


def view_of(matrix: np.ndarray) -> View:
    """Describe a matrix to a compiled loop. The caller must keep the matrix alive."""
    return matrix.ctypes.data, matrix.strides[0], matrix.strides[1]


def is_vectorised(dtype: np.dtype) -> bool:
    """Return whether the loops that use vectors take this dtype."""
    return dtype.char in "fd"


@jit_helper
def move_rows(zero: Any, source: View, target: View, rows: int, columns: int, adding: bool) -> None:
    """Copy or add `source` to `target`, where both have contiguous rows."""
    size = size_of(zero)
    for row in range(rows):
        origin, destination = source[0] + row * source[1], target[0] + row * target[1]
        prefetch(origin + _ROWS_AHEAD * source[1], _STRIP_BYTES)
        prefetch(destination + _ROWS_AHEAD * target[1], _STRIP_BYTES)
        for column in range(columns):
            value = load(zero, origin, column * size)
            if adding:
                value += load(zero, destination, column * size)
            store(zero, destination, column * size, value)


@emit_inline
def _transpose_square(
    builder: IRBuilder, like: Vector, source: Any, target: Any, adding: Value
) -> None:
    """Copy or add a square to its transposed place. Each place is an address and a row's step."""
    sources, targets = (
        [builder.add(address, builder.mul(step, I64(row))) for row in range(_SQUARE)]
        for address, step in (source, target)
    )
    like, half = like.pick([0] * _SQUARE), _SQUARE // 2
    rows = list(map(like.load, sources))
    # Interleaving the upper rows with the lower ones log2(edge) times transposes the square.
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [row for upper, lower in pairs for row in upper.interleave(lower).halves()]
    with builder.if_else(adding) as branches:
        for branch, adds in zip(branches, (True, False), strict=True):
            with branch:
                for row, address in zip(rows, targets, strict=True):
                    (row + like.load(address) if adds else row).store(address)


@jit_helper
def move_any(zero: Any, source: View, target: View, rows: int, columns: int, adding: bool) -> None:
    """Copy or add `source` to `target`, whatever their layouts."""
    size = size_of(zero)
    if target[2] != size:
        source, target = (source[0], source[2], source[1]), (target[0], target[2], target[1])
        rows, columns = columns, rows
    if target[2] == size and source[2] == size:
        move_rows(zero, source, target, rows, columns, adding)
        return
    done_rows = done_columns = 0
    if target[2] == size and source[1] == size:
        done_rows, done_columns = rows - rows % _SQUARE, columns - columns % _SQUARE
    # The side with the longer stride is walked along its lines, because they evict one another.
    along_source = abs(source[2]) > abs(target[1])
    for slow in range(0, done_columns if along_source else done_rows, _SQUARE):
        for fast in range(0, done_rows if along_source else done_columns, _SQUARE):
            row, column = (fast, slow) if along_source else (slow, fast)
            origin = source[0] + row * size + column * source[2], source[2]
            destination = target[0] + row * target[1] + column * size, target[1]
            _transpose_square(zeros(zero, CACHE_LINE), origin, destination, adding)
    for row in range(rows):
        for column in range(done_columns if row < done_rows else 0, columns):
            value = load(zero, source[0], row * source[1] + column * source[2])
            offset = row * target[1] + column * target[2]
            if adding:
                value += load(zero, target[0], offset)
            store(zero, target[0], offset, value)


def all_finite(matrix: np.ndarray) -> bool:
    """Return whether the matrix is free of NaN and inf, without allocating."""
    if matrix.dtype.kind == "c":
        return all_finite(matrix.real) and all_finite(matrix.imag)
    if matrix.dtype.kind != "f":
        return True
    if matrix.shape[1] == 1 or abs(matrix.strides[0]) < abs(matrix.strides[1]):
        matrix = matrix.T
    return _all_finite(matrix.dtype.type(0), view_of(matrix), *matrix.shape)


@jit
def _all_finite(zero: Any, matrix: View, rows: int, columns: int) -> bool:
    for row in range(rows):
        address, is_finite = matrix[0] + row * matrix[1], True
        # Zero times anything finite is zero. A constant step lets LLVM vectorise the first loop.
        if matrix[2] == size_of(zero):
            for column in range(columns):
                is_finite &= zero * load(zero, address, column * size_of(zero)) == zero
        else:
            for column in range(columns):
                is_finite &= zero * load(zero, address, column * matrix[2]) == zero
        if not is_finite:
            return False
    return True


@cache
def make_compressor(uses_vectors: bool, is_staged: bool) -> Loop:
    """Return a loop that writes as CSR the leading rows that are sure to fit, and counts them.

    Vectors need contiguous rows, so other rows are first copied to `staging`, a few at a time.
    """

    def compress(
        matrix: View,
        rows: int,
        columns: int,
        indptr: Output,
        indices: Output,
        data: Output,
        staging: View,
        staged_rows: int,
    ) -> int:
        zero, count, one = data.dtype.type(0), np.uint64(0), np.uint64(1)
        size = size_of(zero)
        lanes = _STRIP_BYTES // size
        whole = columns - columns % lanes if uses_vectors else 0
        for row in range(rows):
            if np.int64(count) + columns > len(data):
                return row
            address, step = matrix[0] + row * matrix[1], matrix[2]
            if is_staged:
                if row % staged_rows == 0:
                    source, height = (address, matrix[1], step), min(staged_rows, rows - row)
                    move_any(zero, source, staging, height, columns, np.bool_(False))
                address, step = staging[0] + row % staged_rows * staging[1], size
            if uses_vectors:
                for first in range(0, whole, lanes):
                    found = find_nonzero(load(zeros(zero, _STRIP_BYTES), address, first * size))
                    while found:
                        column = first + lowest_bit(found)
                        indices[count], data[count] = column, load(zero, address, column * size)
                        count += one
                        found &= found - 1
            for column in range(whole, columns):
                value = load(zero, address, column * step)
                if value != zero:
                    indices[count], data[count] = column, value
                    count += one
            indptr[row + 1] = count
        return rows

    return jit(compress)
