"""Triangles and diagonals of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.dtypes import widen
from outcore.base.errors import InvalidArgumentError
from outcore.base.pattern import Pattern
from outcore.base.regions import (
    Coord,
    Grid,
    Region,
    Shape,
    ceil_div,
    extent,
    index,
    meet,
    round_up,
    shift,
    split,
    whole,
)
from outcore.graph.array.elementwise import cast, ufunc
from outcore.graph.array.views import (
    WORST_PART_LEVELS,
    Needs,
    broadcast_to,
    matrix_transpose,
    worst_part,
)
from outcore.graph.core import cost
from outcore.graph.core.lowering import SLAB_EDGE, Planner
from outcore.graph.core.node import Fused, Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader, footprint, tile_footprint
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


def check_matrices(op: str, x: Node, square: bool = False) -> None:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        wanted = "square matrices of shape (..., n, n)" if square else "shape (..., rows, columns)"
        raise InvalidArgumentError(f"{op}: expected {wanted}, got shape {x.shape}")


def _coarse_grid(shape: Shape, most: int) -> Grid:
    edge = round_up(max(1, ceil_div(max(shape), most)), SLAB_EDGE)
    return Grid.regular(shape, (edge, edge))


@node
class Tril(Fused):
    """The elements on and below diagonal `k`."""

    operand: Node
    k: int = 0
    name = "tril"
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        x = self.operand
        check_matrices("tril", x)
        self.levels = WORST_PART_LEVELS if self.k < 0 else 1
        self.shape, self.dtype, self.sparse = x.shape, x.dtype, x.sparse
        if x.pattern is None and (x.sparse or max(x.shape[-2:]) <= SLAB_EDGE or not x.size):
            return
        grid = x.pattern.grid if x.pattern else _coarse_grid(x.shape[-2:], 256)
        counts = (x.pattern or Pattern.filled(grid, np.ones(grid.counts))).counts.tocoo(copy=True)
        counts.data *= grid.edges(1)[counts.col] < grid.edges(0)[counts.row + 1] + self.k
        self.pattern = Pattern.of(grid, counts)

    @property
    def grain(self) -> Shape:
        return self.operand.grain

    def needs(self, region: Region) -> Needs:
        above = region[-1].start >= region[-2].stop + self.k
        return [] if above else [(self.operand, region)]

    def working_bytes(self, region: Region) -> int:
        if self.k < 0:
            return self.block_bytes(region) + worst_part(self, region, [self.operand])
        return (4 if self.sparse else 2) * self.block_bytes(region)

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if not blocks:
            return (sp.csr_array if self.sparse else np.zeros)(extent(region), dtype=self.dtype)
        if region[-1].stop - 1 <= region[-2].start + self.k:
            return blocks[0]
        k = self.k + region[-2].start - region[-1].start
        return sp.tril(blocks[0], k, "csr") if self.sparse else np.tril(blocks[0], k)

    def gradient(self, upstream: Node, position: int) -> Node:
        return Tril(upstream, self.k)


def triu(x: Node, k: int = 0) -> Node:
    check_matrices("triu", x)
    return matrix_transpose(Tril(matrix_transpose(x), -k))


@node
class Mirror(Fused):
    """The symmetric or Hermitian matrix whose lower triangle is `operand`'s."""

    operand: Node
    conjugate: bool
    name = "mirror"
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        x = self.operand
        self.shape, self.dtype = x.shape, x.dtype
        self.pattern = x.pattern and x.pattern + x.pattern.T

    @property
    def grain(self) -> Shape:
        return self.operand.grain

    def needs(self, region: Region) -> Needs:
        *batch, rows, columns = region
        below = [(self.operand, region)] if columns.start < rows.stop else []
        above = [(self.operand, (*batch, columns, rows))] if rows.start < columns.stop - 1 else []
        return below + above

    def working_bytes(self, region: Region) -> int:
        return 3 * self.block_bytes(region)

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        rows, columns = region[-2:]
        if columns.stop - 1 <= rows.start:
            return blocks[0]
        above = blocks[-1].mT.conj() if self.conjugate else blocks[-1].mT
        if len(blocks) == 1:
            return above
        below = np.tri(len(rows), len(columns), rows.start - columns.start, dtype=bool)
        return np.where(below, blocks[0], above)


@node
class DiagonalMatrix(Fused):
    """Matrices of `shape` with `operand`'s last axis on diagonal `k`."""

    operand: Node
    shape: Shape
    k: int = 0
    sparse: bool = False
    name = "diagonal_matrix"
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        self.dtype = self.operand.dtype
        grid = _coarse_grid(self.shape[-2:], 64 if self.sparse else 1024)
        if self.size:
            rows = self._on_diagonal(whole(self.shape))
            cuts = np.union1d(grid.edges(0), grid.edges(1) - self.k).clip(rows.start, rows.stop)
            cuts = np.unique(cuts) if rows else cuts[:0]
            tiles = cuts[:-1] // grid.tile[0], (cuts[:-1] + self.k) // grid.tile[1]
            self.pattern = Pattern.of(grid, sp.coo_array((np.diff(cuts), tiles), shape=grid.counts))
        elif self.sparse:
            self.pattern = Pattern.of(grid, np.zeros(grid.counts))

    def _on_diagonal(self, region: Region) -> range:
        return meet(region[-2], shift(region[-1], -self.k))

    def needs(self, region: Region) -> Needs:
        rows = self._on_diagonal(region)
        return [(self.operand, (*region[:-2], shift(rows, min(0, self.k))))] if rows else []

    def working_bytes(self, region: Region) -> int:
        return (4 if self.sparse else 1) * self.block_bytes(region)

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        span = self._on_diagonal(region)
        rows = np.arange(span.start, span.stop)
        places = rows - region[-2].start, rows + self.k - region[-1].start
        values = blocks[0] if blocks else np.empty(0, self.dtype)
        if self.sparse:
            return sp.csr_array((values, places), shape=extent(region))
        result = np.zeros(extent(region), self.dtype)
        result[..., places[0], places[1]] = values
        return result

    def gradient(self, upstream: Node, position: int) -> Node:
        return Diagonal(upstream, self.k)


def diagonal_shape(shape: Shape, k: int) -> Shape:
    return (*shape[:-2], len(meet(range(shape[-2]), shift(range(shape[-1]), -k))))


def add_diagonal(x: Node, values: Node) -> Node:
    check_matrices("add_diagonal", x)
    if x.sparse:  # SciPy has no 16-bit floats
        values = cast(values, widen(values.dtype))
    spread = broadcast_to(values, diagonal_shape(x.shape, 0))
    return ufunc(np.add, x, DiagonalMatrix(spread, x.shape, 0, x.sparse))


@node
class Diagonal(Node):
    operand: Node
    k: int = 0
    name = "diagonal"

    def __post_init__(self) -> None:
        check_matrices("diagonal", self.operand)
        self.shape, self.dtype = diagonal_shape(self.operand.shape, self.k), self.operand.dtype

    def lower(self, planner: Planner) -> Node:
        def candidate(elements: int) -> DiagonalTiles:
            step = planner.cap(min(self.shape[-1], SLAB_EDGE, math.isqrt(elements)))
            batch = next(planner.bands(self.shape[:-1], max(1, elements // step**2)))
            length = planner.cap(step * max(1, 4 * elements // (math.prod(batch) * step**2)))
            return DiagonalTiles(self.operand, self.k, (*batch, length), step)

        return planner.first_fitting(candidate(4**power) for power in range(10, 0, -1))

    def gradient(self, upstream: Node, position: int) -> Node:
        return DiagonalMatrix(upstream, self.operand.shape, self.k)


@node
class DiagonalTiles(Stage):
    operand: Node
    k: int
    tile: Shape
    step: int
    name = "diagonal"

    def __post_init__(self) -> None:
        shape = diagonal_shape(self.operand.shape, self.k)
        self.set_layout(Layout(Grid.regular(shape, self.tile), self.operand.dtype))

    def _squares(self, region: Region) -> list[tuple[range, Region]]:
        up, down = max(0, self.k), max(0, -self.k)
        spans = split(region[-1], self.step)
        return [(span, (*region[:-1], shift(span, down), shift(span, up))) for span in spans]

    def work(self, coord: Coord) -> Work:
        squares = self._squares(self.layout.grid.region(coord))
        return Work(0, [Read(self.operand, square) for _, square in squares])

    def working_bytes(self) -> int:
        if self.operand.sparse:
            return tile_footprint(self.operand, 3)
        return footprint(self.operand, self._squares(whole(self.layout.grid.tile))[0][1])

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self.layout.grid.region(coord)
        for span, square in self._squares(region):
            out[index((*region[:-1], span), region)] = _diagonal_of(
                reader.read(self.operand, square)
            )
        return out


def _diagonal_of(block: Block) -> np.ndarray:
    return block.diagonal() if sp.issparse(block) else block.diagonal(0, -2, -1)
