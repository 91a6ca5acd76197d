"""`np.take`: its checks, its gradient, and the choice between a view and stages."""

from __future__ import annotations

import numpy as np

from outcore.base.errors import InvalidArgumentError, InvalidIndexError
from outcore.base.regions import whole
from outcore.graph.array.indexing import Slice
from outcore.graph.array.views import transpose
from outcore.graph.core.leaves import constant
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, node
from outcore.graph.segments.op import SegmentReduce
from outcore.graph.selection.dense import pick_dense
from outcore.graph.selection.sparse import pick_sparse_rows
from outcore.graph.selection.vectors import is_sorted, replace_at
from outcore.graph.selection.view import view_dense, view_sparse
from outcore.kernels.reductions.declared import SUM
from outcore.storage.tiles.sparse import index_dtype

# Planning holds several vectors of this length in the calling process.
MOST_INDICES = 2**28


@node
class Take(Node):
    """The slices of `operand` along `axis` that the constant `indices` names, in that order."""

    operand: Node
    indices: Node
    axis: int
    is_sorted: bool
    name = "take"

    def __post_init__(self) -> None:
        x = self.operand
        self.shape = replace_at(x.shape, self.axis, self.indices.size)
        self.dtype, self.sparse = x.dtype, x.sparse

    def lower(self, planner: Planner) -> Node:
        x, axis = self.operand, self.axis
        values = planner.peek(self.indices, [whole(self.indices.shape)])
        assert values is not None, "the indices are in memory"
        (indices,) = values
        if not x.sparse:
            return view_dense(planner, x, indices, axis) or pick_dense(planner, x, indices, axis)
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
    if len(indices) > MOST_INDICES:
        raise InvalidArgumentError(
            f"take: there are {len(indices):,} indices, and the limit is {MOST_INDICES:,}; select "
            "from one slice at a time, or use oc.where"
        )
    if not len(indices):
        return Slice(x, replace_at(whole(x.shape), axis, range(0)))
    for index in (int(indices.min()), int(indices.max())):
        if not -size <= index < size:
            raise InvalidIndexError(f"index {index} is outside axis {axis}, of size {size}")
    # This is a copy, so the checks still hold if the user changes the array later.
    indices = indices.astype(index_dtype(size))
    indices[indices < 0] += size
    first = int(indices[0])
    if (np.diff(indices) == 1).all():
        return Slice(x, replace_at(whole(x.shape), axis, range(first, first + len(indices))))
    if not x.size:
        return Slice(x, replace_at(whole(x.shape), axis, range(len(indices))))  # Nothing is read.
    return Take(x, constant(indices), axis, is_sorted(indices))
