"""Dot products of gathered rows: a dense product at the entries of a sparse matrix."""

from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable
from scipy.sparse import csr_array

from outcore.kernels.jit.compile import Input, Loop, Output, StridedInput, jit
from outcore.kernels.jit.lanes import address_of, prefetch
from outcore.kernels.jit.vector import CACHE_LINE
from outcore.kernels.sparse.window import make_plain

_ENTRIES_AHEAD = 48
_SHORT_BYTES = 4 * CACHE_LINE


def multiply_rows(
    left: np.ndarray, right: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with the dot products of `left[rows]` and `right[columns]`. Nothing is checked."""
    size = left.shape[1] * left.itemsize
    is_short = size <= _SHORT_BYTES and not size % CACHE_LINE
    fetched = CACHE_LINE * min(4, -(-size // CACHE_LINE))
    _make_loop(left.shape[1] * is_short, fetched)(left, right, rows, columns, out)


# Reordering the sum lets LLVM use vectors. NaN and infinity still pass through.
@register_jitable(fastmath={"reassoc", "contract"}, forceinline=True)
def _dot(left: Any, right: Any, row: Any, column: Any, length: Any) -> Any:
    total = left.dtype.type(0)
    for at in range(length):
        total += left[row, at] * right[column, at]
    return total


@cache
def _make_loop(fixed_length: int, fetched_bytes: int) -> Loop:
    """Return the loop for rows of a fixed length, which LLVM unrolls, or with 0 for any."""

    def dot_rows(left: Input, right: Input, rows: Input, columns: Input, out: Output) -> None:
        length, step = np.uint64(fixed_length or left.shape[1]), right.strides[0]
        count, ahead = np.uint64(len(out)), np.uint64(_ENTRIES_AHEAD)
        for entry in range(count):
            if entry + ahead < count:  # The CPU cannot guess the order of the rows of `right`.
                coming = address_of(right) + columns[entry + ahead] * step
                prefetch(coming, fetched_bytes)
                prefetch(coming + step - 1, 1)
            row, column = np.uint64(rows[entry]), np.uint64(columns[entry])
            out[entry] = _dot(left, right, row, column, length)

    return jit(dot_rows)


def multiply_sparse_rows(
    left: csr_array, right: Any, rows: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    """Do as `multiply_rows` does, where `left` or both are CSR. Absent entries cancel a NaN."""
    vectors = list(map(make_plain, (left.indptr, left.indices, left.data)))
    if isinstance(right, np.ndarray):
        _dot_with_dense(*vectors, right, rows, columns, out)
    else:
        others = map(make_plain, (right.indptr, right.indices, right.data))
        _dot_with_sparse(*vectors, *others, rows, columns, out)


@jit
def _dot_with_dense(
    indptr: Input,
    indices: Input,
    data: Input,
    right: StridedInput,
    rows: Input,
    columns: Input,
    out: Output,
) -> None:
    for entry in range(len(out)):
        total = data.dtype.type(0)
        for at in range(indptr[rows[entry]], indptr[rows[entry] + 1]):
            total += data[at] * right[columns[entry], indices[at]]
        out[entry] = total


@jit
def _dot_with_sparse(
    indptr: Input,
    indices: Input,
    data: Input,
    other_indptr: Input,
    other_indices: Input,
    other_data: Input,
    rows: Input,
    columns: Input,
    out: Output,
) -> None:
    for entry in range(len(out)):
        at, stop = np.int64(indptr[rows[entry]]), indptr[rows[entry] + 1]
        other, other_stop = np.int64(other_indptr[columns[entry]]), other_indptr[columns[entry] + 1]
        total = data.dtype.type(0)
        while at < stop and other < other_stop:
            first, second = indices[at], other_indices[other]
            if first == second:
                total += data[at] * other_data[other]
            at, other = at + (first <= second), other + (second <= first)
        out[entry] = total
