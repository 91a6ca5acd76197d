"""The positions of extremes: `argmax` and its kin."""

from __future__ import annotations

import numpy as np

from outcore.base.dtypes import REAL, check_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.views import dense, normal_axes, unit_axes
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, node
from outcore.graph.reductions.op import INT64
from outcore.graph.reductions.tiles import collapse, lower_reduction
from outcore.graph.selection.keys import merge_axes
from outcore.kernels.reductions.positions import Position


@node
class Locate(Node):
    """Unlike a `Reduce`, this depends on the order of the data, so no rewrite may touch it."""

    operand: Node
    position: Position
    axis: int
    dtype, reads_once = INT64, True

    def __post_init__(self) -> None:
        self.name, self.shape = self.position.name, collapse(self.operand.shape, [self.axis])

    def lower(self, planner: Planner) -> Node:
        axes = (self.axis,)
        return lower_reduction(planner, self.operand, self.position, axes, INT64, skips_zeros=False)


def locate_extreme(x: Node, position: Position, axis: int | None, keepdims: bool) -> Node:
    """Return NumPy's `argmax` or one of its kin."""
    op = position.name
    check_dtype(op, "the tensor", x.dtype, (*REAL, np.dtype(bool)))
    axes = normal_axes(op, axis, x.ndim)
    if axis is not None and len(axes) != 1:
        raise InvalidArgumentError(f"{op}: axis is {axis}; give one axis, or None")
    if not all(x.shape[each] for each in axes):
        raise InvalidArgumentError(f"{op}: axes {axes} of {x.shape} are empty")
    lines, along = (merge_axes(x, (x.size,)), 0) if axis is None else (x, axes[0])
    remaining = tuple(size for each, size in enumerate(x.shape) if each not in axes)
    found = Locate(dense(lines), position, along)
    return unit_axes(found, collapse(x.shape, axes) if keepdims else remaining)
