"""Stages that sort a sparse tile's entries into cells, and read what those cells need."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Region, Shape, count_pieces, extent, split, volume, whole
from outcore.graph.array.support import find_support
from outcore.graph.core import cost
from outcore.graph.core.footprint import heaviest_region, joint_footprint, tile_footprint
from outcore.graph.core.node import Fused, Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.core.traffic import count_banded, count_fetched, read_seconds
from outcore.graph.custom.ops import Pairwise
from outcore.kernels import sampling
from outcore.kernels.stored_entries import with_values
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import csr_bytes

# A term of a dot product of gathered rows takes as long as this many flops in BLAS.
TERM_COST = 8.0
# Starting a read takes about as long as this many bytes of it do.
_READ_BYTES = 2**15
# The function of `pairwise` takes about as long for this many elements as it takes to call it.
_CALL_ELEMENTS = 2**12


class SampledTiles(Stage):
    """Each tile has the entries of `matrix`. Those in one `cell` are worked out together."""

    matrix: Node
    layout: Layout
    cell: Shape
    depth = inner = 1  # A sum over `inner` terms is read in slabs of this `depth`.
    estimated = True

    def __post_init__(self) -> None:
        self.set_layout(self.layout)
        self.support = find_support(self.matrix)
        self._largest = whole(tuple(map(min, self.cell, self.layout.grid.tile)))
        # A cell that is as long as any tile must not cut one.
        edges = zip(self.cell, self.layout.grid.tile, self.shape, strict=True)
        self._cuts = tuple(edge if edge < tile else size for edge, tile, size in edges)

    def locate(self, region: Region, slab: range) -> list[Read]:
        """List what the entries in `region` need."""
        raise NotImplementedError

    def pick(self, rows: np.ndarray, columns: np.ndarray, blocks: Sequence[Block]) -> np.ndarray:
        """Return the values at some positions in a region, given the blocks that it needs."""
        raise NotImplementedError

    def count_picking_bytes(self) -> int:
        """Return what `pick` allocates besides its result."""
        return 0

    def _count_cells(self, region: Region) -> int:
        return math.prod(map(count_pieces, region, self._cuts))

    def estimate_reading(self) -> float:
        """Estimate the time of all reads, if the entries are spread evenly."""
        assert self.pattern is not None
        cells = self.tile_count * self._count_cells(whole(self.layout.grid.tile))
        reads = self.locate(self._largest, range(self.depth))
        each = sum(read_seconds(*read[:2]) + cost.seconds(read=_READ_BYTES) for read in reads)
        return min(cells, self.pattern.total) * each * self.inner / self.depth

    def reads(self, coord: Coord) -> Reads:
        assert self.pattern is not None
        region, inner = self.layout.grid.region(coord), range(self.inner)
        yield Read(self.matrix, region)
        cell = tuple(span[:edge] for span, edge in zip(region, self.cell, strict=True))
        # No more cells are read than there are entries, and each takes all the slabs.
        count = min(self.pattern.count(coord), volume(region) / volume(cell))
        count *= self.inner / self.depth
        pairs = zip(self.locate(region, inner), self.locate(cell, inner[: self.depth]), strict=True)
        for (x, needed, _), (_, piece, _) in pairs:
            if x.streamed:  # The planner finds out from the box how often its tiles are made.
                yield Bound(x, needed, count * volume(piece) / volume(needed), extent(piece))
            elif volume(needed):
                share = count_banded(x, piece) / (count_fetched(x, needed) or 1)
                yield Bound(x, needed, count * max(share, volume(piece) / volume(needed)))

    def work(self, coord: Coord) -> Work:
        assert self.pattern is not None
        return Work(self.pattern.count(coord), self.slowness)

    def working_bytes(self) -> int:
        assert self.pattern is not None
        entries, cells = self.pattern.most, math.prod(map(self._count_most_cuts, (0, 1)))
        sorting = sampling.count_sorting_bytes(entries, cells) + 3 * entries * self.dtype.itemsize
        reads = self.locate(self._largest, range(self.depth))
        needs = [(x, heaviest_region(x) if x.sparse else part) for x, part, _ in reads]
        reading = joint_footprint(*needs) + self.count_picking_bytes()
        return tile_footprint(self.matrix, 1) + sorting + reading

    def _count_most_cuts(self, axis: int) -> int:
        edge, tile = self.cell[axis], self.layout.grid.tile[axis]
        return 1 if edge >= tile else tile // edge + 2

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        matrix, slabs = next(reader).tocsr(), split(range(self.inner), self.depth)
        cells = sampling.Cells(matrix, self.layout.grid.region(coord), self._cuts)
        reads = (r for at in cells.list_regions() for slab in slabs for r in self.locate(at, slab))
        blocks, values = reader.stream(reads), np.empty(matrix.nnz, self.dtype)
        count = len(self.locate(self._largest, slabs[0]))
        for positions, rows, columns in cells.list_entries():
            parts = (self.pick(rows, columns, [next(blocks) for _ in range(count)]) for _ in slabs)
            values[positions] = sum(parts, next(parts))
        return with_values(matrix, values)


@node
class SampledElements(SampledTiles):
    """The elements of any dense `operand`."""

    matrix: Node
    operand: Node
    layout: Layout
    cell: Shape
    name, slowness = "sample", 10 * cost.SIMPLE

    def locate(self, region: Region, slab: range) -> list[Read]:
        return [Read(self.operand, region)]

    def pick(self, rows: np.ndarray, columns: np.ndarray, blocks: Sequence[Block]) -> np.ndarray:
        return blocks[0][rows, columns]


@node
class SampledDots(SampledTiles):
    """The elements of `left @ right.T`."""

    matrix: Node
    left: Node
    right: Node
    layout: Layout
    cell: Shape
    depth: int = 1
    name, compiled, slowness = "sampled_matmul", True, TERM_COST / 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.inner = self.left.shape[1]

    def locate(self, region: Region, slab: range) -> list[Read]:
        return [Read(self.left, (region[0], slab)), Read(self.right, (region[1], slab))]

    def work(self, coord: Coord) -> Work:
        sides = self.left, self.right
        lengths = [x.pattern.total / x.shape[0] for x in sides if x.sparse and x.pattern]
        terms = sum(lengths) if lengths else self.inner
        slowness = cost.SPARSE_TERM if lengths else self.slowness
        return Work(2 * terms * super().work(coord).flops, slowness)

    def count_picking_bytes(self) -> int:
        (height, width), sides = extent(self._largest), (self.left, self.right)
        if self.left.sparse or self.right.sparse:
            boxes = (height, self.depth), (width, self.depth)
            return sum(_bound_sparse_read(*each) for each in zip(sides, boxes, strict=True))
        band = max(width, min(height * width, sampling.BAND_ELEMENTS))
        return ((height + width) * self.depth + band) * self.dtype.itemsize

    def pick(self, rows: np.ndarray, columns: np.ndarray, blocks: Sequence[Block]) -> np.ndarray:
        return sampling.pick_products(blocks[0], blocks[1], rows, columns)


@node
class SampledPairs(SampledTiles):
    """The elements of a `Pairwise`, or of its transpose. The points of the rows come first."""

    matrix: Node
    function: Callable[..., Any]
    operands: tuple[Node, ...]
    is_transposed: bool
    layout: Layout
    cell: Shape
    name = "sampled_pairwise"

    @cached_property
    def _pairwise(self) -> Pairwise:
        x, y, *params = self.operands
        x, y = (y, x) if self.is_transposed else (x, y)
        return Pairwise(self.function, x, y, self.dtype, tuple(params))

    def locate(self, region: Region, slab: range) -> list[Read]:
        spans = zip(self.operands, region, strict=False)
        points = [Read(each, (span, *whole(each.shape[1:]))) for each, span in spans]
        return [*points, *(Read(each, whole(each.shape)) for each in self.operands[2:])]

    def work(self, coord: Coord) -> Work:
        # Each call also works out the pairs that lie between a few rows' entries.
        return Work(super().work(coord).flops, 16 * self._pairwise.cost)

    def count_picking_bytes(self) -> int:
        assert self.pattern is not None
        count = min(_CALL_ELEMENTS, self.pattern.most)
        points = sum(x.block_bytes((range(count), *whole(x.shape[1:]))) for x in self.operands[:2])
        calling = self._pairwise.working_bytes(whole((1, _CALL_ELEMENTS)))
        return points + calling + sampling.count_sorting_bytes(self.pattern.most, 1)

    def pick(self, rows: np.ndarray, columns: np.ndarray, blocks: Sequence[Block]) -> np.ndarray:
        (first, second, *params), values = blocks, np.empty(len(rows), self.dtype)
        for run, used, ranks in sampling.cut_runs(rows, _CALL_ELEMENTS):
            points = [first[used], second[columns[run]]][:: -1 if self.is_transposed else 1]
            region = whole(tuple(map(len, points)))
            block = self._pairwise.apply(region, [*points, *params], None)
            values[run] = (block.T if self.is_transposed else block)[ranks, np.arange(len(ranks))]
        return values


def _bound_sparse_read(x: Node, box: Shape) -> int:
    """Bound the bytes of reading any `box` of `x` that spans several tiles, if `x` is sparse."""
    if not x.sparse or x.pattern is None:
        return 0
    bounds = [math.prod(box)]
    for axis, length in enumerate(box):
        edges = x.pattern.grid.edges(axis)
        before = np.append(0, x.pattern.counts.sum(1 - axis).cumsum())
        lasts = np.minimum(edges.searchsorted(edges[1:] + length - 1), len(edges) - 1)
        bounds.append(int((before[lasts] - before[:-1]).max()))
    tiles = min(bounds) / max(1, x.pattern.most)
    # It is joined through coordinates, and may then be converted from columns to rows.
    joining = 5 * csr_bytes((max(box), max(box)), min(bounds), x.dtype)
    return joining + int(max(0, tiles - 1) * tile_footprint(x, 0) * isinstance(x, Fused))


def list_edges(size: int) -> Iterator[int]:
    """Yield the lengths worth trying for a cell along an axis of `size`, from that down to 1."""
    yield from (size, max(1, -(-size // 2)))
    yield from (8**power for power in reversed(range(size.bit_length() // 3 + 1)))
