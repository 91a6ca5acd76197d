"""Index expressions that hold arrays, as compositions of slices and of `take`."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.base.errors import InvalidIndexError, UnofferedIndexError
from outcore.graph.array.indexing import getitem
from outcore.graph.array.rearrange import Reshape, reshape
from outcore.graph.array.views import dense
from outcore.graph.core.node import Node
from outcore.graph.selection.gaps import IdsWithGaps, select_with_gaps
from outcore.graph.selection.op import take, take_where


def select(x: Node, items: list[Any]) -> Node:
    """Index `x` as NumPy does. An item that is an array must be a NumPy one, with an axis."""
    if any(isinstance(item, IdsWithGaps) for item in items):
        return select_with_gaps(x, items, select)
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    if not arrays:
        return getitem(x, tuple(items))
    _check_unambiguous(items, arrays)
    widths = [_count_axes(item) for item in items]
    if sum(widths) > x.ndim or sum(item is ... for item in items) > 1:
        raise InvalidIndexError(f"the index has too many parts for a tensor of shape {x.shape}")
    basic: list[Any] = []
    axes, axis = [], 0  # These count the axes of the tensor that the basic items give.
    for item, width in zip(items, widths, strict=True):
        if isinstance(item, np.ndarray):
            axes.append(axis)
            basic, axis = basic + [slice(None)] * width, axis + width
        else:
            basic.append(item)
            axis += x.ndim - sum(widths) if item is ... else item is None or type(item) is slice
    result = getitem(x, tuple(basic))
    before, after = result.shape[: axes[0]], result.shape[axes[-1] + _count_axes(arrays[-1]) :]
    if arrays[0].dtype == bool:
        return _apply_mask(result, arrays[0], axes[0])
    for axis, array in zip(axes, arrays, strict=True):
        result = take(result, array.reshape(-1), axis)
    shape = (*before, *np.broadcast_shapes(*(array.shape for array in arrays)), *after)
    return result if shape == result.shape else _regroup(result, shape)


def _regroup(x: Node, shape: tuple[int, ...]) -> Node:
    return reshape(dense(x), shape)


def _count_axes(item: Any) -> int:
    if isinstance(item, np.ndarray) and item.dtype == bool:
        return item.ndim
    return item is not None and item is not ...


def _check_unambiguous(items: list[Any], arrays: list[np.ndarray]) -> None:
    """Refuse the keys in which NumPy pairs up arrays or moves an axis, and other libraries don't.

    xarray relies on this refusal, and then indexes one axis at a time.
    """
    advanced = [
        at
        for at, item in enumerate(items)
        if item is not None and item is not ... and not isinstance(item, slice)
    ]
    if advanced[-1] - advanced[0] >= len(advanced):
        raise UnofferedIndexError(
            "a slice stands between an array of indices and an integer or another array; index "
            "one axis at a time, as in x[0][:, columns]"
        )
    is_grid = all(
        array.dtype != bool and array.ndim == len(arrays) and array.size == array.shape[axis]
        for axis, array in enumerate(arrays)
    )
    if len(arrays) > 1 and not is_grid:
        raise UnofferedIndexError(
            "several arrays of indices are not paired up. For rows and columns, use "
            "x[np.ix_(rows, columns)]; for single elements, np.take(x, flat_positions)"
        )


def _apply_mask(x: Node, mask: np.ndarray, axis: int) -> Node:
    if mask.shape != (covered := x.shape[axis : axis + mask.ndim]):
        raise InvalidIndexError(
            f"a mask of shape {mask.shape} does not fit axes of shape {covered}; give one value "
            "for each element"
        )
    merged = (*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])
    return take_where(merge_axes(x, merged), mask.reshape(-1), axis)


def merge_axes(x: Node, shape: tuple[int, ...]) -> Node:
    """Reshape `x` for an op that reads it in order, and so needs no stored copy."""
    merged = x if shape == x.shape else _regroup(x, shape)
    is_new = isinstance(merged, Reshape) and merged is not x
    return Reshape(merged.inputs[0], shape, is_stored=False) if is_new else merged
