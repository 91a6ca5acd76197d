"""The largest or smallest elements along an axis, and their positions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from outcore.base import buffers
from outcore.base.dtypes import REAL, check_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Region, extent, volume
from outcore.graph.array.elementwise import cast
from outcore.graph.array.indexing import getitem
from outcore.graph.array.views import Needs, dense, normal_axes, transpose, undo_dense, unit_axes
from outcore.graph.core import cost
from outcore.graph.core.fold import Fold, spread
from outcore.graph.core.footprint import tile_footprint
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Fused, Node, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.reductions.op import INT64
from outcore.graph.reductions.tiles import SparseSumTiles, collapse, lower_reduction
from outcore.kernels.reductions.ranking import Ranking
from outcore.storage.source import Block

_SPARSE_TILE_WORDS = 2**22


def topk(x: Node, k: int, axis: int, is_largest: bool) -> tuple[Node, Node]:
    """Return the best `k` values along `axis`, and their positions."""
    check_dtype("topk", "the tensor", x.dtype, (*REAL, np.dtype(bool)))
    (axis,) = normal_axes("topk", axis, x.ndim)
    if k > x.shape[axis]:
        raise InvalidArgumentError(
            f"topk: k is {k}, and axis {axis} of shape {x.shape} has only {x.shape[axis]} "
            "elements; lower k, or give another axis"
        )
    if not k or not x.size:
        shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
        return Full(shape, x.dtype, 0), Full(shape, INT64, 0)
    ranked = TopK(x, Ranking(k, is_largest), (axis,))
    return cast(ranked.unpack(ranked, 0), x.dtype), cast(ranked.unpack(ranked, 1), INT64)


@node
class TopK(Node):
    """The results of a `Ranking` over its one axis in `axes`, which is kept with size 1."""

    operand: Node
    ranking: Ranking
    axes: tuple[int]
    name, reads_once = "topk", True

    def __post_init__(self) -> None:
        self.shape = (*collapse(self.operand.shape, self.axes), self.ranking.words)
        self.dtype = self.ranking.state_type(self.operand.dtype)[1]

    def unpack(self, packed: Node, part: int) -> Node:
        """Return the values (0) or the positions (1) in `packed`, along the ranked axis."""
        (axis,), k, last = self.axes, self.ranking.k, self.operand.ndim
        order = [last if each == axis else each for each in range(last)]
        moved = transpose(getitem(packed, np.s_[..., part * k : (part + 1) * k]), [*order, axis])
        return unit_axes(moved, moved.shape[:-1])

    def lower(self, planner: Planner) -> Node:
        x, ranking = undo_dense(self.operand), self.ranking
        if not x.sparse:
            return lower_reduction(planner, x, ranking, self.axes, self.dtype)
        assert x.pattern is not None
        piece = x.pattern.grid.tile
        lines = min(piece[1 - self.axes[0]], max(1, _SPARSE_TILE_WORDS // ranking.words))
        sizes = (planner.cap(lines >> halvings) for halvings in range(lines.bit_length()))
        tiles = (collapse((size, size), self.axes) for size in sizes)
        stages = (
            SparseTopKTiles(x, ranking, self.axes, self.dtype, t, piece, piece) for t in tiles
        )
        return spread(planner, planner.first_fitting(stages))

    def gradient(self, upstream: Node, position: int) -> Node:
        values, places = self.unpack(dense(upstream), 0), cast(self.unpack(self, 1), INT64)
        (axis,), x = self.axes, self.operand
        return ScatterAlongAxis(cast(values, x.dtype), places, axis, x.shape[axis])


@node
class SparseTopKTiles(SparseSumTiles):
    """Ranks the stored entries of a sparse matrix, and only those zeros that can be kept."""

    arithmetic: Ranking
    spans = Fold.spans  # Its zeros count too.

    def span_work(self, region: Region, span: range) -> Work:
        assert self.operand.pattern is not None
        return Work(self.operand.pattern.bound(self._find_inputs(region, span)), 10 * cost.SIMPLE)

    def working_bytes(self) -> int:
        assert self.operand.pattern is not None
        return (
            2 * self.state_bytes + tile_footprint(self.operand, 1) + 32 * self.operand.pattern.most
        )

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        (axis,), seen = self.axes, int(state.flat[-1])
        for piece in reader.regions():
            place, first = self._view_place(state, region, piece), piece[axis].start - span.start
            self.arithmetic.absorb_entries(place, next(reader), axis, seen + first)
        self.arithmetic.fill_with_zeros(state, seen + len(span))


@node
class ScatterAlongAxis(Fused):
    """Zeros that are `length` long on `axis`, with `values` at the distinct `places` along it."""

    values: Node
    places: Node
    axis: int
    length: int
    name = "scatter"
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        shape, self.dtype = self.values.shape, self.values.dtype
        self.shape = (*shape[: self.axis], self.length, *shape[self.axis + 1 :])

    @property
    def grain(self) -> tuple[int, ...]:
        # A region reads all the places of its lines, so it should be at least as long.
        return tuple(
            size if axis == self.axis else 1 for axis, size in enumerate(self.values.shape)
        )

    def needs(self, region: Region) -> Needs:
        every = range(self.values.shape[self.axis])
        lines = (*region[: self.axis], every, *region[self.axis + 1 :])
        return [(self.values, lines), (self.places, lines)]

    def working_bytes(self, region: Region) -> int:
        return self.block_bytes(region) + 8 * (self.ndim + 4) * volume(self.needs(region)[0][1])

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        (values, places), span = blocks, region[self.axis]
        out = buffers.empty(extent(region), self.dtype) if out is None else out
        out[...] = 0
        within = (places >= span.start) & (places < span.stop)
        found = list(np.nonzero(within))
        found[self.axis] = places[within] - span.start
        out[tuple(found)] = values[within]
        return out
