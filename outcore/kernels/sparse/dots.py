"""Dot products of gathered rows: a dense product at the entries of a sparse matrix."""

from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable

from outcore.kernels.jit.compile import Input, Loop, Output, jit
from outcore.kernels.jit.lanes import address_of, prefetch
from outcore.kernels.jit.vector import CACHE_LINE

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
