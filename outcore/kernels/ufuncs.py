"""Calling a ufunc on broadcast operands in a way that keeps NumPy's inner loop long and quick."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from outcore.base import buffers

_SMALL = 2**12
_SHORT_ROW, _LONG_ROW = 6, 512


def allocate_result(shape: tuple[int, ...], dtype: np.dtype, blocks: Sequence[Any]) -> np.ndarray:
    """Return an empty array that is column-major if the blocks of its shape are."""
    steps = [b.strides for b in blocks if isinstance(b, np.ndarray) and b.shape == shape]
    if len(shape) > 1 and min(shape) > 1 and steps and all(0 < s[0] < s[-1] for s in steps):
        return buffers.empty(shape[::-1], dtype).T
    return buffers.empty(shape, dtype)


def works_in_place(kernel: Any) -> bool:
    """Whether `kernel` is a ufunc whose `out` may be one of its operands."""
    return isinstance(kernel, np.ufunc) and kernel not in (np.maximum, np.minimum)


def call_unary_ufunc(ufunc: np.ufunc, x: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Apply a ufunc so that NumPy's inner loop writes neighbouring elements.

    With gaps between them, NumPy 2.4 leaves most of `isnan`, `isinf`, `isfinite` and `signbit`
    unwritten, and may negate the wrong elements. Some other loops round differently.
    """
    steps = [step for step, size in zip(out.strides, out.shape, strict=True) if size > 1]
    if not steps or out.itemsize in (steps[0], steps[-1]):
        return ufunc(x, out=out, order="C" if steps[-1:] == [out.itemsize] else "F")
    out[...] = ufunc(x)
    return out


def call_exact_ufunc(ufunc: np.ufunc, operands: Sequence[Any], out: np.ndarray) -> np.ndarray:
    """Apply a binary ufunc whose real results are the same bits in each of NumPy's loops."""
    if out.size < _SMALL or out.dtype.kind == "c":
        return ufunc(*operands, out=out)
    if any(type(each) in (int, float) for each in operands):
        if ufunc in (np.maximum, np.minimum) and out.dtype.char in "fd":
            # These have vector loops only for two arrays.
            out[...] = next(each for each in operands if not isinstance(each, np.ndarray))
            operands = [each if isinstance(each, np.ndarray) else out for each in operands]
        return ufunc(*operands, out=out)
    if out.ndim != 2 or all(np.size(each) in (1, out.size) for each in operands):
        return ufunc(*operands, out=out)
    is_row_major = out.strides[0] > out.strides[1]
    if (row := out.shape[is_row_major]) <= _SHORT_ROW:
        return ufunc(*operands, out=out, order="F" if is_row_major else "C")
    with np.errstate():  # Leaving this restores the size of the buffer.
        if row >= _LONG_ROW and all(each.dtype == out.dtype for each in operands):
            np.setbufsize(_LONG_ROW)  # NumPy would copy rows that are shorter than its buffer.
        return ufunc(*operands, out=out)
