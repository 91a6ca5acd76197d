"""Ops that give the values of a dense matrix at the stored entries of a sparse one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from outcore.base.regions import Region, Shape, band
from outcore.graph.array.elementwise import CAST
from outcore.graph.array.support import find_support
from outcore.graph.array.views import Needs, Transpose
from outcore.graph.core import cost
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import fit_tiles, materialize, store_if_cheaper
from outcore.graph.core.node import Node, node
from outcore.graph.selection.sampling.tiles import (
    TERM_COST,
    SampledDots,
    SampledElements,
    SampledPairs,
    SampledTiles,
    list_edges,
)
from outcore.graph.selection.sampling.views import AtEntries, SampledView
from outcore.kernels import sampling
from outcore.kernels.reductions.entries import locate_entries
from outcore.kernels.stored_entries import with_values
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@node
class Sample(Node):
    """The dense `operand` at the stored entries of `matrix`.

    A gradient makes one only where it knows `operand` to be zero elsewhere.
    """

    matrix: Node
    operand: Node
    name, sparse, reads_once = "sample", True, True

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.matrix.shape, self.operand.dtype
        self.support = find_support(self.matrix)

    def lower(self, planner: Planner) -> Node:
        x, view = self.operand, spread_over(self.matrix, self.operand)
        assert view.pattern is not None
        # Reading all around the entries is cheap only if they are not too few.
        area = view.pattern.counts.nnz * math.prod(view.pattern.grid.tile)
        is_compact = area <= max(2**20, 64 * view.pattern.total) and not x.streamed
        if not self.size or (is_compact and _suits_readers(planner, view)):
            return view
        layout = _choose_layout(planner, self.matrix, self.dtype)
        sizes = (2**power for power in range(20, 7, -2))
        cells = (band(x.shape, size, grain) for size in sizes for grain in (x.grain, None))
        stages = (SampledElements(self.matrix, x, layout, at) for at in _cap(planner, cells))
        return _choose(planner, stages)

    def select_differentiated(self, wanted: Collection[Node]) -> Sequence[int]:
        return [1]

    def gradient(self, upstream: Node, position: int) -> Node:
        return upstream


@node
class SampledProduct(SampledView):
    """`left @ right.T` at the stored entries of `matrix`."""

    matrix: Node
    left: Node
    right: Node
    name, compiled = "sampled_matmul", True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype, self.cost = self.left.dtype, cost.SIMPLE + TERM_COST * self.left.shape[1]

    @property
    def has_many_entries(self) -> bool:
        """Whether it is better made by a stage, which turns to BLAS where the entries are many."""
        assert self.matrix.pattern is not None
        return sampling.FULL_FROM * self.matrix.pattern.total >= self.size

    def needs(self, region: Region) -> Needs:
        (rows, columns), inner = region, range(self.left.shape[1])
        return [(self.matrix, region), (self.left, (rows, inner)), (self.right, (columns, inner))]

    def working_bytes(self, region: Region) -> int:
        # `largest_bytes` covers making the operands contiguous.
        return self.block_bytes(region) + self.count_entries(region) * self.matrix.dtype.itemsize

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        matrix, left, right = blocks[0].tocsr(), *blocks[1:]
        values = sampling.dot_rows(left, right, locate_entries(matrix, 0), matrix.indices)
        return with_values(matrix, values)

    def lower(self, planner: Planner) -> Node:
        assert self.matrix.pattern is not None
        down, across = self.matrix.pattern.grid.counts
        left, right = _prepare(planner, self.left, across), _prepare(planner, self.right, down)
        view, inner = replace(self, left=left, right=right), left.shape[1]
        has_sparse = left.sparse or right.sparse
        if not self.has_many_entries and not has_sparse and _suits_readers(planner, view):
            return view
        layout = _choose_layout(planner, self.matrix, self.dtype)
        cells = _cap(planner, product(*map(list_edges, layout.grid.tile)))
        deep = list_edges(inner) if has_sparse else ()
        wanted = *(each for each in deep if each > 2**14), 2**14, 2**11, 2**8
        depths = dict.fromkeys(planner.cap(min(inner, each)) for each in wanted)
        operands = self.matrix, left, right, layout
        return _choose(planner, (SampledDots(*operands, *each) for each in product(cells, depths)))


@node
class SampledPairwise(Node):
    """A `Pairwise`, or its transpose, at the stored entries of `matrix`."""

    matrix: Node
    function: Callable[..., Any]
    operands: tuple[Node, ...]  # These are the points of the rows, of the columns, and `params`.
    is_transposed: bool
    dtype: np.dtype
    name, sparse = "sampled_pairwise", True

    def __post_init__(self) -> None:
        self.shape, self.support = self.matrix.shape, find_support(self.matrix)

    def lower(self, planner: Planner) -> Node:
        layout = _choose_layout(planner, self.matrix, self.dtype)
        cells = _cap(planner, product(*map(list_edges, layout.grid.tile)))
        given = self.matrix, self.function, self.operands, self.is_transposed, layout
        return _choose(planner, (SampledPairs(*given, cell) for cell in cells))


def spread_over(matrix: Node, x: Node) -> AtEntries:
    """Return the values of `x`, which is broadcast if need be, at the entries of `matrix`."""
    return AtEntries(matrix, CAST, (x,), x.dtype, (("dtype", x.dtype),))


def _choose_layout(planner: Planner, matrix: Node, dtype: np.dtype) -> Layout:
    return replace(fit_tiles(planner, matrix).layout, dtype=dtype)


def _suits_readers(planner: Planner, view: SampledView) -> bool:
    """Whether a view leaves most of a task's memory to the ops that read it."""
    assert view.pattern is not None
    is_uncut = all(planner.cap(edge) >= edge for edge in view.pattern.grid.tile)
    return is_uncut and 16 * view.largest_bytes <= planner.memory


def _prepare(planner: Planner, x: Node, times: int) -> Node:
    """Store an operand whose rows many tiles gather, if they are costly or not contiguous."""
    if times > 8 and isinstance(x, Transpose) and not x.sparse:
        return materialize(planner, x)
    return store_if_cheaper(planner, x, times)


def _cap(planner: Planner, cells: Iterable[Shape]) -> list[Shape]:
    return list(dict.fromkeys(tuple(map(planner.cap, cell)) for cell in cells))


def _choose(planner: Planner, stages: Iterable[SampledTiles]) -> Node:
    return planner.first_fitting(sorted(stages, key=SampledTiles.estimate_reading))
