"""Compiled passes over dense 2-D views of any layout: copying, checking and compressing."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from outcore.base import buffers
from outcore.kernels.jit import memory as simd

# A view as compiled loops see it: its address, then the bytes to the next row and next column.
View = tuple[int, int, int]

LINE = 64  # The bytes of a cache line.
_STRIP = 4 * LINE
_ROWS_AHEAD = 8


def compiled(function: Callable[..., Any]) -> Any:
    return numba.njit(cache=True, nogil=True, error_model="numpy")(function)


def view_of(matrix: np.ndarray) -> View:
    return matrix.ctypes.data, matrix.strides[0], matrix.strides[1]


def is_vectorised(dtype: np.dtype) -> bool:
    return dtype.char in "fd"


def read_only(vector: np.ndarray) -> np.ndarray:
    """Numba compiles again for each mix of writable and read-only arrays; this avoids that."""
    vector = np.require(np.asarray(vector), requirements=["C", "A"]).view()
    vector.flags.writeable = False
    return vector


def aligned_zeros(size: int) -> np.ndarray:
    """Bytes that start on a cache line: a vector that straddles two takes twice as long to load."""
    buffer = buffers.empty((size + LINE,), np.uint8)
    buffer[...] = 0
    return buffer[-buffer.ctypes.data % LINE :][:size]


@compiled
def shift(view: View, row: int, column: int) -> View:
    return view[0] + row * view[1] + column * view[2], view[1], view[2]


@compiled
def _move_scalars(
    zero: Any, source: View, target: View, rows: int, columns: int, adding: bool
) -> None:
    for row in range(rows):
        for column in range(columns):
            value = simd.load(zero, source[0], row * source[1] + column * source[2])
            offset = row * target[1] + column * target[2]
            if adding:
                value += simd.load(zero, target[0], offset)
            simd.store(zero, target[0], offset, value)


@compiled
def move(zero: Any, source: View, target: View, rows: int, columns: int, adding: bool) -> None:
    """target = source, or target += source, for floats."""
    size = simd.size_of(zero)
    if target[2] != size:
        source, target = (source[0], source[2], source[1]), (target[0], target[2], target[1])
        rows, columns = columns, rows
    done_rows = done_columns = 0
    if target[2] == size and source[2] == size:
        line = simd.zeros(zero, LINE)
        done_rows, done_columns = rows, columns - columns % (LINE // size)
        for row in range(rows):
            origin, destination = source[0] + row * source[1], target[0] + row * target[1]
            for offset in range(0, done_columns * size, LINE):
                simd.prefetch(origin + _ROWS_AHEAD * source[1] + offset)
                vector = simd.load(line, origin, offset)
                if adding:
                    simd.prefetch(destination + _ROWS_AHEAD * target[1] + offset)
                    vector = simd.add(vector, simd.load(line, destination, offset))
                simd.store(line, destination, offset, vector)
    elif target[2] == size and source[1] == size:
        done_rows, done_columns = rows - rows % simd.SQUARE, columns - columns % simd.SQUARE
        # Finish whole lines of the side with the longer stride: its rows evict one another.
        along_source = abs(source[2]) > abs(target[1])
        outer, inner = (done_columns, done_rows) if along_source else (done_rows, done_columns)
        for slow in range(0, outer, simd.SQUARE):
            for fast in range(0, inner, simd.SQUARE):
                row, column = (fast, slow) if along_source else (slow, fast)
                origin = source[0] + row * size + column * source[2]
                destination = target[0] + row * target[1] + column * size
                simd.transpose_square(zero, origin, source[2], destination, target[1], adding)
    for row, column, height, width in (
        (0, done_columns, done_rows, columns - done_columns),
        (done_rows, 0, rows - done_rows, columns),
    ):
        if width:
            rest, rest_target = shift(source, row, column), shift(target, row, column)
            _move_scalars(zero, rest, rest_target, height, width, adding)


def all_finite(matrix: np.ndarray) -> bool:
    if matrix.dtype.kind == "c":
        return all_finite(matrix.real) and all_finite(matrix.imag)
    if matrix.dtype.kind != "f":
        return True
    if matrix.shape[1] == 1 or abs(matrix.strides[0]) < abs(matrix.strides[1]):
        matrix = matrix.T
    return _all_finite(matrix.dtype.type(0), view_of(matrix), *matrix.shape)


@compiled
def _all_finite(zero: Any, matrix: View, rows: int, columns: int) -> bool:
    size, strip = simd.size_of(zero), simd.zeros(zero, _STRIP)
    whole = columns - columns % (_STRIP // size) if matrix[2] == size else 0
    for row in range(rows):
        # Zero times anything finite is zero, and NaN otherwise.
        address, products = matrix[0] + row * matrix[1], strip
        for offset in range(0, whole * size, _STRIP):
            products = simd.multiply_add(zero, simd.load(strip, address, offset), products)
        if simd.nonzero_lanes(products):
            return False
        for column in range(whole, columns):
            if not np.isfinite(simd.load(zero, address, column * matrix[2])):
                return False
    return True


def sampled_density(matrix: np.ndarray) -> float:
    """The share of non-zeros among scattered elements, always the same ones for a shape."""
    samples = min(2048, 16 + matrix.size // 64)
    return _count_sample(matrix.dtype.type(0), view_of(matrix), *matrix.shape, samples) / samples


@compiled
def _count_sample(zero: Any, matrix: View, rows: int, columns: int, samples: int) -> int:
    count = 0
    for sample in range(samples):
        # Irrational steps cover the matrix evenly, and fall in with no period of the data.
        down, across = sample * 0.7548776662466927, sample * 0.5698402909980532
        row, column = int((down - int(down)) * rows), int((across - int(across)) * columns)
        count += simd.load(zero, matrix[0], row * matrix[1] + column * matrix[2]) != zero
    return count


@compiled
def compress_scalars(
    matrix: View, rows: int, columns: int, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray
) -> int:
    """Write as CSR as many leading rows as are sure to fit. Returns how many."""
    zero, count = data.dtype.type(0), 0
    for row in range(rows):
        if count + columns > len(data):
            return row
        for column in range(columns):
            value = simd.load(zero, matrix[0], row * matrix[1] + column * matrix[2])
            if value != zero:
                indices[count], data[count] = column, value
                count += 1
        indptr[row + 1] = count
    return rows


@compiled
def compress_floats(
    matrix: View,
    rows: int,
    columns: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    staging: View,
    staged_rows: int,
) -> int:
    """Like `compress_scalars`. Rows that are not contiguous are first copied to `staging`."""
    zero, count = data.dtype.type(0), 0
    size, strip = simd.size_of(zero), simd.zeros(zero, _STRIP)
    lanes = _STRIP // size
    whole = columns - columns % lanes
    for row in range(rows):
        if count + columns > len(data):
            return row
        address = matrix[0] + row * matrix[1]
        if matrix[2] != size:
            if row % staged_rows == 0:
                height = min(staged_rows, rows - row)
                move(zero, shift(matrix, row, 0), staging, height, columns, np.bool_(False))
            address = staging[0] + row % staged_rows * staging[1]
        for first in range(0, whole, lanes):
            found = simd.nonzero_lanes(simd.load(strip, address, first * size))
            while found:
                column = first + simd.lowest_bit(found)
                indices[np.uint64(count)] = column
                data[np.uint64(count)] = simd.load(zero, address, column * size)
                count += 1
                found &= found - 1
        for column in range(whole, columns):
            value = simd.load(zero, address, column * size)
            indices[count], data[count] = column, value
            count += value != zero
        indptr[row + 1] = count
    return rows
