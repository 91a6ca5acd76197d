"""Dot products of gathered rows: a dense product at the entries of a sparse matrix."""

from typing import Any

from numba.extending import register_jitable

from outcore.kernels.jit.compile import Input, Output, jit
from outcore.kernels.jit.lanes import address_of, prefetch

_ENTRIES_AHEAD = 12
_FETCHED_BYTES = 256


# Reordering the sum lets LLVM use vectors. NaN and infinity still pass through.
@register_jitable(fastmath={"reassoc", "contract"}, forceinline=True)  # type: ignore[untyped-decorator]
def _dot(left: Any, right: Any, row: Any, column: Any) -> Any:
    total = left.dtype.type(0)
    for at in range(left.shape[1]):
        total += left[row, at] * right[column, at]
    return total


@jit
def multiply_rows(left: Input, right: Input, rows: Input, columns: Input, out: Output) -> None:
    """Fill `out` with the dot products of `left[rows]` and `right[columns]`."""
    for entry in range(len(out)):
        if entry + _ENTRIES_AHEAD < len(out):
            # The rows of `right` come in an order that the CPU cannot guess.
            offset = columns[entry + _ENTRIES_AHEAD] * right.strides[0]
            prefetch(address_of(right) + offset, _FETCHED_BYTES)
        out[entry] = _dot(left, right, rows[entry], columns[entry])
