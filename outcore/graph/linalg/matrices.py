"""Triangles and diagonals of matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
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
from outcore.graph.array.candidates import drop_futile
from outcore.graph.array.elementwise import cast, ufunc
from outcore.graph.array.views import (
    WORST_PART_LEVELS,
    Needs,
    broadcast_to,
    matrix_transpose,
    undo_dense,
)
from outcore.graph.core import cost
from outcore.graph.core.footprint import Selective, footprint, tile_footprint
from outcore.graph.core.lowering import SLAB_EDGE, Planner
from outcore.graph.core.node import Fused, Node, Read, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.linalg.diagonal_pattern import DiagonalPattern
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


def find_float_dtype(*operands: Node) -> np.dtype:
    """Return the dtype in which NumPy's linear algebra gives results for these operands."""
    return np.result_type(
        *(np.float64 if x.dtype.kind in "biu" else widen(x.dtype) for x in operands)
    )


def as_float_matrix(x: Node, op: str) -> Node:
    """Check that `x` is one matrix, and convert it to a type that LAPACK takes."""
    if x.ndim != 2:
        raise InvalidArgumentError(f"{op}: expected one matrix, got shape {x.shape}; reshape it")
    return cast(x, find_float_dtype(x))


def check_matrices(op: str, x: Node, square: bool = False) -> None:
    """Raise unless `x` is a matrix or a batch of matrices."""
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        wanted = "square matrices of shape (..., n, n)" if square else "shape (..., rows, columns)"
        raise InvalidArgumentError(f"{op}: expected {wanted}, got shape {x.shape}")


def _make_coarse_grid(shape: Shape, most: int) -> Grid:
    edge = round_up(max(1, ceil_div(max(shape), most)), SLAB_EDGE)
    return Grid.regular(shape, (edge, edge))


@node
class Tril(Selective):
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
        grid = x.pattern.grid if x.pattern else _make_coarse_grid(x.shape[-2:], 256)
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
        return (4 if self.sparse else 2) * self.block_bytes(region)

    def measure_operands(self, region: Region) -> tuple[int, int]:
        # Memory is measured at the first corner, which reads the operand unless `k` is negative.
        return super().measure_operands(region) if self.k < 0 else (0, 0)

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
    """Keep the elements on and above diagonal `k`."""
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
        grid = _make_coarse_grid(self.shape[-2:], 64 if self.sparse else 1024)
        if self.sparse:
            self.pattern = DiagonalPattern.count_on(grid, self.k)
        elif self.size:
            self.pattern = Pattern(grid, DiagonalPattern.count_on(grid, self.k).counts)

    def _find_diagonal_rows(self, region: Region) -> range:
        return meet(region[-2], shift(region[-1], -self.k))

    def needs(self, region: Region) -> Needs:
        rows = self._find_diagonal_rows(region)
        return [(self.operand, (*region[:-2], shift(rows, min(0, self.k))))] if rows else []

    def working_bytes(self, region: Region) -> int:
        return (4 if self.sparse else 1) * self.block_bytes(region)

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        span = self._find_diagonal_rows(region)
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
    """Return the shape of diagonal `k` of matrices with this shape."""
    return (*shape[:-2], len(meet(range(shape[-2]), shift(range(shape[-1]), -k))))


def add_diagonal(x: Node, values: Node) -> Node:
    """Add `values` to the main diagonal of `x`."""
    check_matrices("add_diagonal", x)
    if x.sparse:  # SciPy has no 16-bit floats.
        values = cast(values, widen(values.dtype))
    spread = broadcast_to(values, diagonal_shape(x.shape, 0))
    return ufunc(np.add, x, DiagonalMatrix(spread, x.shape, 0, x.sparse))


@node
class Diagonal(Node):
    """Diagonal `k` of each matrix."""

    operand: Node
    k: int = 0
    name, reads_once = "diagonal", True

    def __post_init__(self) -> None:
        check_matrices("diagonal", self.operand)
        self.shape, self.dtype = diagonal_shape(self.operand.shape, self.k), self.operand.dtype

    def lower(self, planner: Planner) -> Node:
        stages = self._list_candidates(planner)
        return planner.first_fitting(stages if planner.takes_slow_pieces else drop_futile(stages))

    def _list_candidates(self, planner: Planner) -> Iterator[DiagonalTiles]:
        x = undo_dense(self.operand)
        if x.sparse:
            for tile in planner.bands(self.shape, 2**18):
                yield SparseDiagonalTiles(x, self.k, tile, tile[0])
            return
        # Squares that are smaller than the operand's chunks would fetch each of them many times.
        edge = max(SLAB_EDGE, min(x.grain[-2:]))
        for quarters in range(7):
            elements = max(2**20, edge**2) // 4**quarters
            step = planner.cap(min(self.shape[-1], edge, math.isqrt(elements)))
            batch = next(planner.bands(self.shape[:-1], max(1, elements // step**2), x.grain[:-2]))
            length = planner.cap(step * max(1, 4 * elements // (math.prod(batch) * step**2)))
            yield DiagonalTiles(x, self.k, (*batch, length), step)

    def gradient(self, upstream: Node, position: int) -> Node:
        return DiagonalMatrix(upstream, self.operand.shape, self.k)


@node
class DiagonalTiles(Stage):
    """Reads squares with an edge of `step` along the diagonal."""

    operand: Node
    k: int
    tile: Shape
    step: int
    name = "diagonal"

    def __post_init__(self) -> None:
        shape = diagonal_shape(self.operand.shape, self.k)
        self.set_layout(Layout(Grid.regular(shape, self.tile), self.operand.dtype))

    def _list_spans(self, span: range) -> list[range]:
        """Cut a span of the diagonal into the parts that are read at once."""
        return split(span, self.step)

    def _find_square(self, region: Region, span: range) -> Region:
        return (*region[:-1], shift(span, max(0, -self.k)), shift(span, max(0, self.k)))

    def reads(self, coord: Coord) -> list[Read]:
        region = self.layout.grid.region(coord)
        squares = (self._find_square(region, span) for span in self._list_spans(region[-1]))
        return [Read(self.operand, square) for square in squares]

    def working_bytes(self) -> int:
        tile = whole(self.layout.grid.tile)
        return footprint(self.operand, self._find_square(tile, tile[-1][: self.step]))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self.layout.grid.region(coord)
        out[...] = 0
        for span in self._list_spans(region[-1]):
            block = next(reader)
            values = block.diagonal() if sp.issparse(block) else block.diagonal(0, -2, -1)
            out[index((*region[:-1], span), region)] = values
            del block, values
        return out


@node
class SparseDiagonalTiles(DiagonalTiles):
    """Reads each occupied tile that the diagonal crosses once."""

    def _list_spans(self, span: range) -> list[range]:
        pattern, (rows, columns) = self.operand.pattern, self._find_square((span,), span)
        assert pattern is not None
        tiles = map(pattern.grid.region, pattern.occupied((rows, columns)))
        down, right = span.start - rows.start, span.start - columns.start
        crossings = (meet(span, meet(shift(r, down), shift(c, right))) for r, c in tiles)
        return [crossing for crossing in crossings if crossing]

    def working_bytes(self) -> int:
        return tile_footprint(self.operand, 3) + self.tile_bytes
