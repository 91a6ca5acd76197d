"""Reducing a dense block over axes, by whichever of NumPy's loops is quick for its shape.

NumPy starts its inner loop anew for each row, which takes as long as adding a hundred numbers. So
short rows are joined or transposed. The order of the operations depends on the block's shape and
on the order of its axes in memory, and is the same for every line.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outcore.base import buffers

SHORT_ROW = 32
_SHORT_SUM = 10
_LONG_ROW = 1024
_NARROW_INTEGERS = np.dtype("int16"), np.dtype("int32")


class Lines(NamedTuple):
    """A block as a `cube` of three axes, of which the middle one is to be reduced."""

    cube: np.ndarray
    shape: tuple[int, ...]  # These are the sizes of the kept axes, in their order in memory.
    order: list[int]  # This permutation puts them back in the block's order.

    def restore(self, results: np.ndarray) -> np.ndarray:
        """Give one result for each line the shape of the block's kept axes."""
        return results.reshape(self.shape).transpose(self.order)


def view_lines(data: np.ndarray, axes: Sequence[int]) -> Lines:
    """Arrange `data` for a reduction. This copies it if no view of three axes will do."""
    by_stride = sorted(range(data.ndim), key=lambda axis: -abs(data.strides[axis]))
    reduced, kept = ([a for a in by_stride if (a in axes) == side] for side in (True, False))
    last = max((by_stride.index(a) for a in reduced if data.shape[a] > 1), default=data.ndim)
    groups = [a for a in kept if a in by_stride[:last]], reduced
    inner = kept[len(groups[0]) :]
    sizes = [math.prod(data.shape[a] for a in group) for group in (*groups, inner)]
    cube = data.transpose(*groups[0], *reduced, *inner).reshape(sizes)
    order = sorted(range(len(kept)), key=kept.__getitem__)
    return Lines(cube, tuple(data.shape[a] for a in kept), order)


def is_thin(cube: np.ndarray) -> bool:
    """Whether the cube is a matrix of short rows. Its transpose has the same lines, in order."""
    outer, depth, inner = cube.shape
    if inner == 1:
        return depth < min(SHORT_ROW, outer)
    return outer == 1 and inner < min(SHORT_ROW, depth)


def copy_as(cube: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a contiguous copy. On a worker, fresh memory would take longer than the reduction."""
    copy = buffers.empty(cube.shape, dtype)
    np.copyto(copy, cube, casting="unsafe")
    return copy


def reduce_axes(
    ufunc: np.ufunc, data: np.ndarray, axes: Sequence[int], dtype: np.dtype
) -> np.ndarray:
    """Do as `ufunc.reduce`, in another order. This allocates up to two copies of `data`."""
    if data.size <= _LONG_ROW:
        return np.asarray(ufunc.reduce(data, tuple(axes), dtype))
    lines = view_lines(data, axes)
    return lines.restore(reduce_lines(ufunc, lines.cube, dtype))


def reduce_lines(ufunc: np.ufunc, cube: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Reduce the middle axis. The result's elements are in the order of the lines."""
    (outer, depth, inner), is_sum = cube.shape, ufunc is np.add
    joined = _LONG_ROW // inner
    if joined >= 4 and depth >= 8 * joined and (inner > 1 or is_sum):
        return _reduce_joined(ufunc, cube, dtype, joined)
    narrow = _narrow_sum(cube.dtype, depth, dtype) if is_sum else dtype
    if inner > 1 or outer < SHORT_ROW:
        results = ufunc.reduce(cube, 1, narrow)
    elif depth < (_SHORT_SUM if is_sum else SHORT_ROW):
        results = ufunc.reduce(copy_as(cube.T, cube.dtype), 1, narrow)
    elif is_sum and (depth <= _LONG_ROW or narrow.kind in "fc"):
        # With gaps between the elements, einsum would add them in another order.
        cube = cube if cube.strides[1] == cube.itemsize else copy_as(cube, cube.dtype)
        results = np.einsum("odi->oi", cube, dtype=narrow, casting="unsafe")
    elif depth < _LONG_ROW and cube.dtype == dtype:
        results = ufunc.reduceat(cube.ravel(), np.arange(0, cube.size, depth), dtype=dtype)
    else:
        results = ufunc.reduce(cube, 1, narrow)
    return results.astype(dtype, copy=False).reshape(outer, inner)


def _reduce_joined(ufunc: np.ufunc, cube: np.ndarray, dtype: np.dtype, joined: int) -> np.ndarray:
    """Take each `joined` rows as one long row, and then reduce the parts of the result."""
    outer, depth, inner = cube.shape
    count, rest = divmod(depth, joined)
    long_rows = cube[:, : depth - rest].reshape(outer, count, joined * inner)
    parts = reduce_lines(ufunc, long_rows, dtype).reshape(outer, joined, inner)
    ufunc(parts[:, :rest], cube[:, depth - rest :].astype(dtype), out=parts[:, :rest])
    return ufunc.reduce(copy_as(parts.mT, dtype), 2, dtype)


def _narrow_sum(source: np.dtype, count: int, dtype: np.dtype) -> np.dtype:
    """Return the quickest dtype in which `count` numbers add up to what they would in `dtype`."""
    if source.kind not in "biu" or dtype.kind not in "iu":
        return dtype
    bound = count if source.kind == "b" else count << 8 * source.itemsize - (source.kind == "i")
    return next((each for each in _NARROW_INTEGERS if bound < 2 ** (8 * each.itemsize - 1)), dtype)
