"""Views: transposes, new and dropped axes, broadcasts, and sparse matrices seen as dense."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.errors import InvalidArgumentError, InvalidIndexError
from outcore.base.regions import Region, Shape, extent
from outcore.graph.core import cost
from outcore.graph.core.footprint import Selective
from outcore.graph.core.leaves import Full
from outcore.graph.core.node import Fused, Node, node
from outcore.kernels.stored_entries import has_negative_zero
from outcore.storage.source import Block

Needs = Sequence[tuple[Node, Region]]
# A `Selective` node's operands are measured a second time, so nesting them doubles the planning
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

    @property
    def is_column_major(self) -> bool:
        is_reversed = self.axes == tuple(reversed(range(self.ndim)))
        return is_reversed and not self.sparse and not self.operand.is_column_major

    def needs(self, region: Region) -> Needs:
        return [(self.operand, tuple(region[self.axes.index(a)] for a in range(self.ndim)))]

    def working_bytes(self, region: Region) -> int:
        return 0

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        return blocks[0].T if self.sparse else blocks[0].transpose(self.axes)

    def gradient(self, upstream: Node, position: int) -> Node:
        return transpose(upstream, [self.axes.index(axis) for axis in range(self.ndim)])


def transpose(x: Node, axes: Sequence[int] | None = None) -> Node:
    """Permute the axes of `x`, or reverse them."""
    order = normal_axes("transpose", range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise InvalidArgumentError(f"transpose: axes {order} must name all axes of shape {x.shape}")
    return x if order == tuple(range(x.ndim)) else Transpose(x, order)


def matrix_transpose(x: Node) -> Node:
    """Swap the last two axes."""
    return transpose(x, (*range(x.ndim - 2), -1, -2))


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
class ToDense(Selective):
    """A sparse matrix with its zeros filled in."""

    operand: Node
    keeps_signs: bool = False  # If it is false, a stored -0.0 becomes 0.0, as in SciPy.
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

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if out is None or not out.flags.c_contiguous:
            out = buffers.empty(extent(region), self.dtype)
        if not blocks:
            out[...] = 0
            return out
        blocks[0].toarray(out=out)
        if self.keeps_signs and has_negative_zero(blocks[0].data):
            entries = blocks[0].tocoo()
            out[entries.coords] = entries.data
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
