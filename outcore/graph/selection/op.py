"""`np.take`: its checks, its gradient, and the choice between a view and stages."""

from __future__ import annotations

import numpy as np

from outcore.base.errors import InvalidArgumentError, InvalidIndexError
from outcore.base.regions import Shape, whole
from outcore.graph.array.indexing import Slice
from outcore.graph.array.views import transpose
from outcore.graph.core.leaves import Upload, constant, value_of
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, node
from outcore.graph.segments.op import SegmentReduce
from outcore.graph.selection.dense import pick_dense, read_in_place
from outcore.graph.selection.sparse import pick_sparse_rows
from outcore.graph.selection.vectors import CHUNK_LENGTH, is_sorted, list_gaps, replace_at
from outcore.graph.selection.view import view_dense, view_sparse
from outcore.kernels.reductions.declared import SUM
from outcore.storage.tiles.sparse import index_dtype

# The calling process holds the indices, and planning may sort a copy of them.
MOST_INDICES = 2**28


@node
class Take(Node):
    """The slices of `operand` along `axis` that the constant `indices` names, in that order."""

    operand: Node
    indices: Node
    axis: int
    is_sorted: bool
    name, reads_once = "take", True

    def __post_init__(self) -> None:
        x = self.operand
        self.shape = replace_at(x.shape, self.axis, self.indices.size)
        self.dtype, self.sparse = x.dtype, x.sparse

    @property
    def grain(self) -> Shape:
        return tuple(map(min, self.operand.grain, self.shape))

    def lower(self, planner: Planner) -> Node:
        x, axis = self.operand, self.axis
        indices = value_of(
            self.indices.operand if isinstance(self.indices, Upload) else self.indices
        )
        assert indices is not None, "the indices are in memory"
        planner.hold(self.name, indices)
        if not x.sparse:
            view = read_in_place(x, indices, axis) or view_dense(planner, x, indices, axis)
            return view or pick_dense(planner, x, indices, axis)
        if view := view_sparse(planner, x, indices, axis):
            return view
        order = (axis, 1 - axis)
        return transpose(pick_sparse_rows(planner, transpose(x, order), indices), order)

    def gradient(self, upstream: Node, position: int) -> Node:
        order = list(range(self.ndim))
        order[0], order[self.axis] = self.axis, 0
        rows, count = transpose(upstream, order), self.operand.shape[self.axis]
        totals = SegmentReduce(rows, self.indices, SUM, count, self.is_sorted, upstream.dtype)
        return transpose(totals, order)


def take(x: Node, indices: np.ndarray, axis: int) -> Node:
    """Take a vector of integer `indices` along `axis`. Negative ones count from the end."""
    size = x.shape[axis]
    _check_count(len(indices))
    extremes = (int(indices.min()), int(indices.max())) if len(indices) else ()
    for index in extremes:
        if not -size <= index < size:
            raise InvalidIndexError(f"index {index} is outside axis {axis}, of size {size}")
    # This is a copy, so the checks still hold if the user changes the array later.
    indices = indices.astype(index_dtype(size))
    if min(extremes, default=0) < 0:
        indices %= size
    return _take_checked(x, indices, axis)


def take_where(x: Node, mask: np.ndarray, axis: int) -> Node:
    """Take the slices along `axis` at which the vector `mask` is true."""
    _check_count(count := int(np.count_nonzero(mask)))
    indices, filled = np.empty(count, index_dtype(len(mask))), 0
    for start in range(0, len(mask), CHUNK_LENGTH):
        found = np.flatnonzero(mask[start : start + CHUNK_LENGTH])
        indices[filled : filled + len(found)] = found + start
        filled += len(found)
    return _take_checked(x, indices, axis)


def _check_count(count: int) -> None:
    if count > MOST_INDICES:
        raise InvalidArgumentError(
            f"take: there are {count:,} indices, and the limit is {MOST_INDICES:,}; select "
            "from one slice at a time, or use oc.where"
        )


def _take_checked(x: Node, indices: np.ndarray, axis: int) -> Node:
    first = int(indices[0]) if len(indices) else 0
    if all((gaps == 1).all() for _, gaps in list_gaps(indices)):
        return Slice(x, replace_at(whole(x.shape), axis, range(first, first + len(indices))))
    if not x.size:
        return Slice(x, replace_at(whole(x.shape), axis, range(len(indices))))  # Nothing is read.
    return Take(x, constant(indices), axis, is_sorted(indices))
