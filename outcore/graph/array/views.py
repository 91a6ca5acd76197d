"""Views: transposes, slices, new and dropped axes, broadcasts."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.errors import InvalidArgumentError, InvalidIndexError, UnsupportedError
from outcore.base.regions import Grid, Region, Shape, band, ceil_div, extent
from outcore.graph.array.candidates import drop_futile
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint, heaviest_region
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner, TaskTooLargeError
from outcore.graph.core.materialize import Materialize, materialize
from outcore.graph.core.node import Fused, Node, node
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

Needs = Sequence[tuple[Node, Region]]
# `worst_part` measures a node's operands a second time, so nesting such nodes doubles the planning
# time and the bound at each level. They count for many levels, which keeps their chains short.
WORST_PART_LEVELS = 10


def normal_axes(op: str, axes: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """Return `axes` counted from 0, or all axes for None. Errors name `op`."""
    try:
        return np.lib.array_utils.normalize_axis_tuple(range(ndim) if axes is None else axes, ndim)
    except (ValueError, TypeError) as error:
        raise InvalidIndexError(f"{op}: {error}") from None


def broadcast_shape(op: str, *shapes: Shape) -> Shape:
    """Return the shape that `shapes` broadcast to. Errors name `op`."""
    sizes = [
        {s[axis] for s in shapes if len(s) >= -axis} for axis in range(-max(map(len, shapes)), 0)
    ]
    if any(len(found - {1}) > 1 for found in sizes):
        listed = " and ".join(map(str, shapes))
        raise InvalidArgumentError(f"{op}: shapes {listed} do not broadcast; add or resize an axis")
    return tuple(min(found - {1}, default=1) for found in sizes)


def unbroadcast(region: Region, shape: Shape) -> Region:
    """Return the region of an operand with `shape` that is broadcast over `region`."""
    spans = region[len(region) - len(shape) :]
    return tuple(range(1) if size == 1 else span for span, size in zip(spans, shape, strict=True))


@node
class Transpose(Fused):
    """`operand` with its axes in the order `axes`."""

    operand: Node
    axes: tuple[int, ...]
    name = "transpose"

    def __post_init__(self) -> None:
        x = self.operand
        self.shape, self.dtype, self.sparse = self._permute(x.shape), x.dtype, x.sparse
        if x.pattern is not None and self.axes[-2:] == (x.ndim - 1, x.ndim - 2):
            self.pattern = x.pattern.T

    def _permute(self, sizes: Shape) -> Shape:
        return tuple(sizes[axis] for axis in self.axes)

    @property
    def grain(self) -> Shape:
        return self._permute(self.operand.grain)

    def needs(self, region: Region) -> Needs:
        return [(self.operand, tuple(region[self.axes.index(a)] for a in range(self.ndim)))]

    def working_bytes(self, region: Region) -> int:
        return 0

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        return blocks[0].T if self.sparse else blocks[0].transpose(self.axes)

    def gradient(self, upstream: Node, position: int) -> Node:
        return transpose(upstream, [self.axes.index(axis) for axis in range(self.ndim)])


def transpose(x: Node, axes: Sequence[int] | None = None) -> Node:
    """Permute the axes of `x`, or reverse them. Two transposes in a row become one."""
    order = normal_axes("transpose", range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise InvalidArgumentError(f"transpose: axes {order} must name all axes of shape {x.shape}")
    if isinstance(x, Transpose):
        order = tuple(x.axes[axis] for axis in order)
        x = x.operand
    return x if order == tuple(range(x.ndim)) else Transpose(x, order)


def matrix_transpose(x: Node) -> Node:
    """Swap the last two axes."""
    return transpose(x, (*range(x.ndim - 2), -1, -2))


@node
class Slice(Fused):
    """The elements of `operand` at the positions `taken` along each axis."""

    operand: Node
    taken: tuple[range, ...]
    name = "slice"

    def __post_init__(self) -> None:
        x = self.operand
        self.shape, self.dtype, self.sparse = extent(self.taken), x.dtype, x.sparse
        self.pattern = x.pattern and x.pattern.slice(*self.taken[-2:])
        self._spread = math.prod(abs(span.step) for span in self.taken if len(span) > 1)
        self.cost = cost.SIMPLE if self._spread > 1 else 0

    @property
    def grain(self) -> Shape:
        steps = (abs(span.step) for span in self.taken)
        return tuple(map(ceil_div, self.operand.grain, steps))

    def _pick(self, region: Region) -> list[range]:
        return [span[part.start : part.stop] for span, part in zip(self.taken, region, strict=True)]

    def needs(self, region: Region) -> Needs:
        ends = [sorted((span[0], span[-1])) for span in self._pick(region)]
        return [(self.operand, tuple(range(low, high + 1) for low, high in ends))]

    def working_bytes(self, region: Region) -> int:
        return 2 * self.block_bytes(region) if self.sparse else 0

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if all(span.step == 1 for span in self.taken):
            return blocks[0]
        block = blocks[0][tuple(slice(None, None, span.step) for span in self.taken)]
        return block.sorted_indices() if self.sparse else block

    def lower(self, planner: Planner) -> Node:
        # A wide step reads far more than it yields. Storing the slice lets its tiles be small
        # enough for that, whatever size its readers ask for.
        if self._spread <= 16:
            return self
        try:
            return materialize(planner, self)
        except TaskTooLargeError:
            if self.sparse:
                raise
        grids = (Grid.regular(self.shape, band(self.shape, 2**n)) for n in reversed(range(10)))
        stages = (Materialize(self, Layout(grid, self.dtype)) for grid in grids)
        return planner.first_fitting(drop_futile(stages))

    def gradient(self, upstream: Node, position: int) -> Node:
        return Embed(upstream, self.taken, self.operand.shape)


@node
class Embed(Fused):
    """Zeros with `operand` at the places `taken`. This is the gradient of a slice."""

    operand: Node
    taken: tuple[range, ...]
    shape: Shape
    name = "embed"
    levels = WORST_PART_LEVELS
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        self.dtype = self.operand.dtype

    def _find_inside(self, region: Region) -> Region:
        spans = []
        for taken, part in zip(self.taken, region, strict=True):
            first, last = (part[0], part[-1]) if taken.step > 0 else (part[-1], part[0])
            start = max(0, ceil_div(first - taken.start, taken.step))
            spans.append(range(start, min(len(taken), (last - taken.start) // taken.step + 1)))
        return tuple(spans)

    def needs(self, region: Region) -> Needs:
        inside = self._find_inside(region)
        return [(self.operand, inside)] if all(inside) else []

    def working_bytes(self, region: Region) -> int:
        return worst_part(self, region, [self.operand])

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        result = np.zeros(extent(region), self.dtype)
        if blocks:
            spans = zip(self.taken, self._find_inside(region), region, strict=True)
            places = [np.array(taken[i.start : i.stop]) - part.start for taken, i, part in spans]
            result[np.ix_(*places)] = blocks[0]
        return result

    def gradient(self, upstream: Node, position: int) -> Node:
        return Slice(upstream, self.taken)


def worst_part(target: Fused, region: Region, operands: Sequence[Node]) -> int:
    """Bound the memory for any region of this size.

    Other regions may read other operands, so this charges for the costliest one.
    """

    def taken(operand: Node) -> Region:
        if operand.sparse:
            return heaviest_region(operand)
        return tuple(range(min(len(s), n)) for s, n in zip(region, operand.shape, strict=True))

    return target.block_bytes(region) + max(footprint(each, taken(each)) for each in set(operands))


@node
class UnitAxes(Fused):
    """`operand` with axes of size 1 added or dropped."""

    operand: Node
    shape: Shape
    name = "reshape"

    def __post_init__(self) -> None:
        x, self.dtype = self.operand, self.operand.dtype
        if x.shape[-2:] == self.shape[-2:]:
            self.pattern = x.pattern

    @staticmethod
    def _move(items: Sequence[Any], source: Shape, target: Shape, unit: Any) -> tuple[Any, ...]:
        kept = (item for item, size in zip(items, source, strict=True) if size != 1)
        return tuple(unit if size == 1 else next(kept) for size in target)

    @property
    def grain(self) -> Shape:
        return self._move(self.operand.grain, self.operand.shape, self.shape, 1)

    def needs(self, region: Region) -> Needs:
        return [(self.operand, self._move(region, self.shape, self.operand.shape, range(1)))]

    def working_bytes(self, region: Region) -> int:
        return 0

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        return blocks[0].reshape(extent(region))

    def gradient(self, upstream: Node, position: int) -> Node:
        return unit_axes(upstream, self.operand.shape)


def unit_axes(x: Node, shape: Shape) -> Node:
    """Give `x` a `shape` that differs from its own only in axes of size 1."""
    return x if x.shape == shape else UnitAxes(dense(x), shape)


@node
class Broadcast(Fused):
    """`operand` repeated to fill `shape`."""

    operand: Node
    shape: Shape
    name = "broadcast"

    def __post_init__(self) -> None:
        self.dtype = self.operand.dtype

    @property
    def grain(self) -> Shape:
        return (1,) * (self.ndim - self.operand.ndim) + self.operand.grain

    def needs(self, region: Region) -> Needs:
        return [(self.operand, unbroadcast(region, self.operand.shape))]

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        return np.broadcast_to(blocks[0], extent(region))

    def gradient(self, upstream: Node, position: int) -> Node:
        return upstream


def broadcast_to(x: Node, shape: Shape) -> Node:
    """Repeat `x` to fill `shape`, as NumPy does."""
    if broadcast_shape("broadcast_to", x.shape, shape) != shape:
        raise InvalidArgumentError(f"broadcast_to: shape {x.shape} does not fit into {shape}")
    return x if x.shape == shape else Broadcast(dense(x), shape)


@node
class ToDense(Fused):
    """A sparse matrix with its zeros filled in."""

    operand: Node
    name = "todense"
    levels = WORST_PART_LEVELS
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        x = self.operand
        self.shape, self.dtype, self.pattern = x.shape, x.dtype, x.pattern

    @property
    def grain(self) -> Shape:
        # Each read of a sparse operand has a fixed cost that only a sizeable block repays.
        return tuple(max(size, 512) for size in self.operand.grain)

    def needs(self, region: Region) -> Needs:
        empty = self.pattern is not None and self.pattern.misses(region)
        return [] if empty else [(self.operand, region)]

    def working_bytes(self, region: Region) -> int:
        return worst_part(self, region, [self.operand])

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if out is None or not out.flags.c_contiguous:
            out = buffers.empty(extent(region), self.dtype)
        if blocks:
            return blocks[0].toarray(out=out)
        out[...] = 0
        return out

    def gradient(self, upstream: Node, position: int) -> Node:
        return upstream


def dense(x: Node) -> Node:
    """Return `x` with its zeros filled in."""
    return ToDense(x) if x.sparse else x


def undo_dense(x: Node) -> Node:
    """Return the sparse matrix behind `x`, if there is one, for an op that can skip its zeros."""
    return x.operand if isinstance(x, ToDense) else x


def zeros_like(x: Node) -> Node:
    """Return dense zeros with the shape and dtype of `x`."""
    return Full(x.shape, x.dtype, 0)


def getitem(x: Node, key: Any) -> Node:
    """Index `x` with integers, slices, None and an ellipsis, as NumPy does."""
    items = list(key) if isinstance(key, tuple) else [key]
    given = sum(item is not None and item is not ... for item in items)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if given > x.ndim or len(ellipses) > 1:
        raise InvalidIndexError(f"index {key!r} does not fit a tensor of shape {x.shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (x.ndim - given)
    taken: list[range] = []
    shape = []
    for item in items:
        if item is not None:
            taken.append(_parse_index(item, x.shape[len(taken)]))
        if item is None or isinstance(item, slice):
            shape.append(1 if item is None else len(taken[-1]))
    unchanged = all(span == range(size) for span, size in zip(taken, x.shape, strict=True))
    return unit_axes(x if unchanged else Slice(x, tuple(taken)), tuple(shape))


def _parse_index(item: Any, size: int) -> range:
    try:
        if isinstance(item, slice):
            span = range(size)[item]
            return span if len(span) > 1 else range(span[0], span[0] + 1) if span else range(0)
        if isinstance(item, bool | np.bool_):
            raise TypeError
        position = range(size)[operator.index(item)]
    except IndexError:
        raise InvalidIndexError(f"index {item} is outside an axis of size {size}") from None
    except (TypeError, ValueError):
        raise UnsupportedError(
            f"a tensor is indexed by integers, slices, None and ..., not by {item!r}; "
            "for a mask, use oc.where"
        ) from None
    return range(position, position + 1)
