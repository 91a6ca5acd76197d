"""The ranges of a quantized tensor: their shapes, and how they follow its elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from outcore.api.core.conversion import TensorLike, as_integer, as_node
from outcore.base.dtypes import REAL, check_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import Shape, ceil_div
from outcore.graph.array.elementwise import cast
from outcore.graph.array.rearrange import reshape
from outcore.graph.array.views import broadcast_to, dense, normal_axes, transpose, unit_axes
from outcore.graph.core.leaves import constant, value_of
from outcore.graph.core.node import Node
from outcore.graph.quantized.grouped import count_groups, shape_groups
from outcore.graph.quantized.ops import FLOAT32
from outcore.graph.selection.keys import select


def as_bound(value: TensorLike, op: str, shape: Shape = ()) -> Node:
    """One end of a range as a float32 scalar, or those of many ranges in the given `shape`."""
    bound = as_node(value, op)
    check_dtype(op, "a bound", bound.dtype, REAL)
    if bound.shape != shape:
        wanted = f"one for each range, in shape {shape}" if shape else "a scalar"
        raise InvalidArgumentError(f"{op}: a bound has shape {bound.shape}; pass {wanted}")
    known = value_of(bound)
    with np.errstate(over="ignore"):
        return cast(dense(bound), FLOAT32) if known is None else constant(known, FLOAT32)


class RangeGroups(NamedTuple):
    """Which elements of a tensor of `shape` share a range. With no axis, all of them do."""

    shape: Shape
    axis: int | None = None
    block_size: int | None = None

    @classmethod
    def parse(cls, op: str, shape: Shape, axis: Any, block_size: Any) -> RangeGroups:
        """Check a user's arguments."""
        if axis is None:
            if block_size is not None:
                raise InvalidArgumentError(f"{op}: block_size needs an axis; pass axis=-1, say")
            return cls(shape)
        (axis,) = normal_axes(op, as_integer(axis, op, "axis"), len(shape))
        size = None if block_size is None else as_integer(block_size, op, "block_size", 1)
        return cls(shape, axis, size)

    @property
    def groups(self) -> Shape:
        return shape_groups(*self)

    @property
    def bounds_shape(self) -> Shape:
        """The shape in which users give and get the bounds."""
        if self.axis is None:
            return ()
        return count_groups(*self) if self.block_size else (self.shape[self.axis],)

    def convert(self, value: TensorLike, op: str) -> Node:
        """Return bounds in the users' shape. A scalar serves for every range."""
        if self.axis is None or as_node(value, op).ndim:
            return as_bound(value, op, self.bounds_shape)
        return broadcast_to(as_bound(value, op), self.bounds_shape)

    def align(self, bound: Node) -> Node:
        """Give bounds as many axes as the tensor has."""
        return unit_axes(bound, count_groups(*self))


# These are the axis, the block size and the two bounds of a rearranged tensor.
Moved = tuple[int | None, int | None, Sequence[Node]]


def make_refusal(what: str) -> UnsupportedError:
    """Return the error for an operation that would mix up a tensor's ranges."""
    return UnsupportedError(
        f"{what} cannot keep ranges by axis or by block; use oc.dequantize first, or the .codes"
    )


def transpose_ranges(grouping: RangeGroups, bounds: Sequence[Node], order: Sequence[int]) -> Moved:
    """Return the ranges' axis, block size and bounds after the axes are put in `order`."""
    moved = [transpose(each, order) for each in bounds] if grouping.block_size else bounds
    return list(order).index(grouping.axis or 0), grouping.block_size, moved


def reshape_ranges(grouping: RangeGroups, bounds: Sequence[Node], shape: Shape) -> Moved:
    """As `transpose_ranges`, for a reshape that keeps the ranges' axis, or drops one of size 1."""
    old, axis, block_size = grouping
    assert axis is not None
    for at, size in enumerate(shape):
        if size == old[axis] and math.prod(shape[:at]) == math.prod(old[:axis]):
            counts = RangeGroups(shape, at, block_size).bounds_shape
            return at, block_size, [reshape(each, counts) for each in bounds]
    if old[axis] == 1 and block_size and shape:
        return 0, 1, [reshape(each, shape) for each in bounds]
    if old[axis] == 1:
        return None, None, [unit_axes(each, ()) for each in bounds]
    raise make_refusal(f"reshape: merging or splitting axis {axis}")


def select_ranges(grouping: RangeGroups, bounds: Sequence[Node], items: list[Any]) -> Moved:
    """As `transpose_ranges`, for an index expression that is known to be valid."""
    shape, axis, block_size = grouping
    assert axis is not None
    if any(isinstance(item, np.ndarray) and item.ndim > 1 for item in items):
        raise make_refusal("an index array with several axes")
    items = list(items)
    skipped = len(shape) - sum(item is not None and item is not ... for item in items)
    gap = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[gap : gap + 1] = [slice(None)] * skipped
    at = [at for at, item in enumerate(items) if item is not None][axis]
    stays = [item is None or isinstance(item, slice | np.ndarray) for item in items]
    new_axis = sum(stays[:at]) if stays[at] else None
    if block_size is None:
        return new_axis, None, [select(each, [items[at]]) for each in bounds]
    blocks, block_size = _select_blocks(items[at], shape[axis], block_size)
    # The blocks are taken first, since an array of them could not stand beside every other item.
    bounds = [select(each, [*[slice(None)] * axis, blocks]) for each in bounds]
    items[at : at + 1] = [slice(None)] if stays[at] else []
    bounds = [select(each, items) for each in bounds]
    return (new_axis or 0, block_size, bounds) if any(stays) else (None, None, bounds)


def _select_blocks(item: Any, size: int, block_size: int) -> tuple[Any, int]:
    """Return the index into the blocks, and their new size. If it cuts a block, that size is 1."""
    if block_size == 1:
        return item, 1
    if isinstance(item, slice):
        span = range(size)[item]
        if span and span.step == 1 and span.start % block_size == 0:
            return slice(span.start // block_size, ceil_div(span.stop, block_size)), block_size
        item = np.arange(span.start, span.stop, span.step)
    if not isinstance(item, np.ndarray):
        return range(size)[item] // block_size, 1
    positions = np.flatnonzero(item) if item.dtype == bool else item.astype(np.int64)
    return positions % max(1, size) // block_size, 1
