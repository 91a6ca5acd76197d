"""Letting the reductions of one tensor over the same axes share one pass over it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from outcore.base.regions import Region, Shape
from outcore.graph.array.elementwise import Elementwise
from outcore.graph.array.views import Needs
from outcore.graph.core import cost
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Fused, Node, node
from outcore.graph.core.substitution import substitute
from outcore.graph.reductions.bundle import WORD, Bundle, view_packed
from outcore.graph.reductions.op import Reduce
from outcore.graph.reductions.tiles import collapse, lower_reduction
from outcore.storage.source import Block

# These bound the states and the temporaries that one pass holds.
_MOST_REDUCTIONS = 16
_DEEPEST_EXPRESSION = 8


@node
class SharedPass(Node):
    """The packed results of a bundle of reductions of `operand`."""

    operand: Node
    bundle: Bundle
    axes: tuple[int, ...]
    reads_once = True

    def __post_init__(self) -> None:
        self.name, self.dtype = self.bundle.name, WORD
        self.shape = (*collapse(self.operand.shape, self.axes), self.bundle.words)

    def lower(self, planner: Planner) -> Node:
        return lower_reduction(planner, self.operand, self.bundle, self.axes, WORD)


@node
class Unpack(Fused):
    """One of the `count` results of a shared pass."""

    operand: Node
    position: int
    count: int
    dtype: np.dtype
    name: str
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        self.shape = self.operand.shape[:-1]

    @property
    def grain(self) -> Shape:
        return self.operand.grain[:-1]

    def needs(self, region: Region) -> Needs:
        return [(self.operand, (*region, range(self.operand.shape[-1])))]

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        return view_packed(blocks[0], self.position, self.count, self.dtype).copy()


def share_passes(order: Sequence[Node]) -> dict[Node, Node]:
    """Map each reduction in a graph that can share a pass to its replacement.

    Reductions share a pass if their operands are element-wise expressions of the same tensor,
    as in `x.max(0)` and `(x > 0).sum(0)`. `order` lists the graph's nodes, inputs first.
    """
    origins = _find_origins(order)
    groups: dict[tuple[Node, tuple[int, ...]], list[Reduce]] = defaultdict(list)
    for each in order:
        if isinstance(each, Reduce) and each.operand.size:
            groups[origins[each.operand], each.axes].append(each)
    replacements: dict[Node, Node] = {}
    for (origin, axes), group in groups.items():
        # Packed results that are nearly as large as the input would cost more than they save.
        reduced_bytes = math.prod(origin.shape[axis] for axis in axes) * origin.dtype.itemsize
        most = min(_MOST_REDUCTIONS, reduced_bytes // (2 * WORD.itemsize))
        while len(members := group[:most]) > 1:
            shared, group = SharedPass(origin, _bundle(origin, members), axes), group[most:]
            for at, each in enumerate(members):
                replacements[each] = Unpack(shared, at, len(members), each.dtype, each.name)
    return replacements


def _find_origins(order: Sequence[Node]) -> dict[Node, Node]:
    """Map each node to the earliest tensor of which it is an element-wise expression."""
    origins: dict[Node, Node] = {}
    depths: dict[Node, int] = defaultdict(int)
    for each in order:
        origins[each] = each
        if isinstance(each, Elementwise) and all(x.sparse == each.sparse for x in each.inputs):
            depth = 1 + max(depths[x] for x in each.inputs)
            if len({origins[x] for x in each.inputs}) == 1 and depth <= _DEEPEST_EXPRESSION:
                origins[each], depths[each] = origins[each.inputs[0]], depth
    return origins


def _bundle(origin: Node, members: Sequence[Reduce]) -> Bundle:
    # The expressions are copied onto a stand-in, so that tasks do not carry the original graph.
    copies = substitute([each.operand for each in members], {origin: Full((), origin.dtype, 0)})
    return Bundle(
        tuple(each.reduction for each in members),
        tuple(copies),
        tuple(each.dtype for each in members),
    )
