"""Sparse times sparse with a sparse result, tiled by a bound on each row's entries.

A task reads its rows of the left operand, gathers the rows of the right one that they meet into
one compact matrix, and multiplies the two.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.integers import check_fits
from outcore.base.pattern import MAX_SPARSE_EDGE, Pattern, balanced_starts
from outcore.base.regions import Coord, Grid, Region, index, meet
from outcore.graph.core import cost
from outcore.graph.core.footprint import heaviest_region, tile_footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, Work, check_field, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.linalg.matmul.terms import inner_spans
from outcore.kernels import integers
from outcore.kernels.sparse import products as sparse_products
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import assemble, index_dtype


@node
class SparseProduct(Node):
    """A product of two sparse matrices that is known to stay sparse."""

    a: Node
    b: Node
    name: str
    terms: Any = check_field(None)  # This counts the products of two entries in each row.

    def __post_init__(self) -> None:
        self.shape, self.dtype, self.sparse = (self.a.shape[0], self.b.shape[1]), self.a.dtype, True

    def lower(self, planner: Planner) -> Node:
        columns = self.shape[1]
        bounds = np.minimum(self.terms, columns)
        cumulative = np.concatenate([[0], bounds.cumsum()])

        def propose(most: int, width: int) -> SparseProductTiles:
            starts = tuple(self._cut_rows(cumulative, most, planner.cap(MAX_SPARSE_EDGE)))
            grid = Grid(self.shape, (starts, range(0, columns, planner.cap(width))))
            counts = np.diff(cumulative[grid.edges(0)])[:, None].repeat(grid.counts[1], axis=1)
            pattern = Pattern.of(grid, counts)
            layout = Layout(grid, self.dtype, True, pattern)
            terms, kernel = np.add.reduceat(self.terms, starts), planner.limits.sparse_kernel
            capacity = 2 * max(most, pattern.most)
            return SparseProductTiles(self.a, self.b, self.name, layout, terms, capacity, kernel)

        largest = int(min(2**22, max(2**16, cumulative[-1] // (4 * planner.slots))))
        sizes, fullest = [int(largest / 2 ** (step / 2)) for step in range(15)], int(bounds.max())
        # Cutting the columns for the sake of a few full rows multiplies the work of all the others.
        tilings = [(most, columns) for most in sizes]
        tilings += [(most, most) for most in sizes if most < fullest]
        return planner.first_fitting(propose(*tiling) for tiling in tilings)

    def _cut_rows(self, cumulative: np.ndarray, most: int, longest: int) -> Iterator[int]:
        """Cut each row of the left operand's tiles into even parts of at most `most` entries."""
        assert self.a.pattern is not None
        for first, last in pairwise(self.a.pattern.grid.edges(0).tolist()):
            band = cumulative[first : last + 1]
            total = band[-1] - band[0]
            # The margin of one row keeps a few last rows from getting a tile of their own.
            even = total / max(1, np.ceil(total / most)) + np.diff(band).max()
            yield from (first + at for at in balanced_starts(band, min(most, even), longest))


@node
class SparseProductTiles(Stage):
    """The sparse tiles of a product of two sparse matrices."""

    a: Node
    b: Node
    name: str
    layout: Layout
    terms: np.ndarray  # This counts the products of two entries in each row of tiles.
    capacity: int  # A task multiplies as soon as it has gathered this many entries.
    kernel: str
    compiled = estimated = True

    def __post_init__(self) -> None:
        self.set_layout(self.layout)
        self._task_bytes = self._bound_memory()

    def _bound_memory(self) -> np.ndarray:
        """Return the most bytes that a task holds, for each row of tiles."""
        a, b, pattern, width = self.a, self.b, self.pattern, self.shape[1]
        assert a.pattern is not None and b.pattern is not None and pattern is not None  # noqa: PT018
        entry = self.dtype.itemsize + index_dtype(max(*self.shape, pattern.most)).itemsize
        is_integer = self.dtype.kind in "iu"
        if is_integer:  # Each entry is held in 64 bits, and perhaps estimated in float64 too.
            entry = 3 * (entry - self.dtype.itemsize + 8)
        result = entry * pattern.counts.max(axis=1).toarray() + 8 * np.diff(pattern.grid.edges(0))
        wanted = np.minimum(self.terms, b.pattern.total)
        entries = np.minimum(wanted, self.capacity + b.pattern.most)
        gathered = entry * entries
        # Several products must be added up or joined, and pydata/sparse makes copies of its own.
        is_plain = a.pattern.grid.counts[1] == b.pattern.grid.counts[1] == 1
        is_single = (wanted <= self.capacity) & (is_plain and self.kernel == "compiled")
        earlier = np.where(is_single, 0, 4 * result)
        # A wide operand is renumbered by sorting, and a narrow one gets a row of sums.
        scratch = np.minimum(24 * width, 2**20 + 48 * entries)
        scratch += 0 if self.kernel == "compiled" else 4 * gathered
        steps = [tile_footprint(b, 2) + gathered, 2 * gathered, gathered + scratch + result]
        left = 2 * a.block_bytes(heaviest_region(a)) + (16 + is_integer * entry) * a.pattern.most
        most = np.maximum(tile_footprint(a, 6), left + np.maximum.reduce(steps))
        return (earlier + most + np.minimum(result, 2**20)).astype(np.int64)

    def _list_reads(self, region: Region) -> Iterator[tuple[Read, dict[range, list[Read]]]]:
        """Yield each block of `a`, with the blocks of `b` that it meets, by their columns."""
        (rows, columns), pattern = region, self.b.pattern
        assert pattern is not None
        for span in inner_spans(self.a.pattern, None, region, range(self.a.shape[1])):
            rights = defaultdict(list)
            for inner, stored in map(pattern.grid.region, pattern.occupied((span, columns))):
                rights[stored].append(Read(self.b, (meet(inner, span), stored)))
            if rights:
                yield Read(self.a, (rows, span)), rights

    def reads(self, coord: Coord) -> Reads:
        for left, rights in self._list_reads(self.layout.grid.region(coord)):
            yield left
            # Only the rows of `b` that meet an entry of `a` are read.
            yield from (Bound(*read[:2]) for column in rights.values() for read in column)

    def work(self, coord: Coord) -> Work:
        assert self.pattern is not None
        size = min(self.peak, int(self._task_bytes[coord[0]]))
        return Work(2.0 * self.pattern.count(coord), 10 * cost.SPARSE_TERM, size)

    def working_bytes(self) -> int:
        # `peak` adds the tile and the buffer for writing it, which the bound has counted already.
        return max(0, int(self._task_bytes.max()) - self.tile_bytes - min(self.tile_bytes, 2**20))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        assert self.pattern is not None
        rows, all_columns = region = self.layout.grid.region(coord)
        totals: dict[range, sp.csr_array] = {}
        estimates: dict[range, sp.csr_array] = {}
        room, is_integer = self.pattern.count(coord), self.dtype.kind in "iu"
        multiply = partial(sparse_products.sparse_product, room=room, kernel=self.kernel)
        dtype = integers.widen_integer(self.dtype) if is_integer else self.dtype
        for read, rights in self._list_reads(region):
            left, used = _drop_empty_columns(next(reader))
            left = left.astype(dtype, copy=False)
            used += read.region[1].start
            for stored, reads in rights.items():
                columns = meet(stored, all_columns)
                for taken, right in self._gather(reads, used, columns, reader):
                    part = left if right.shape[0] == len(used) else left[:, taken]
                    right = right.astype(dtype, copy=False)
                    _add_to(totals, columns, multiply(part, right))
                    if is_integer and integers.may_wrap(
                        integers.bound_terms(part, right), self.a.shape[1]
                    ):
                        rough = integers.estimate_product(self.name, dtype, part, right, multiply)
                        _add_to(estimates, columns, rough)
                        del rough
                    del part, right
            del left, used
        for columns, total in totals.items() if is_integer else ():
            if columns in estimates:
                integers.check_estimates(self.name, self.dtype, total, estimates.pop(columns))
            check_fits(self.name, total.data, self.dtype)
            totals[columns] = total.astype(self.dtype, copy=False)
        return assemble(region, [((rows, c), total) for c, total in totals.items()], self.dtype)

    def _gather(
        self, reads: list[Read], used: np.ndarray, columns: range, reader: Reader
    ) -> Iterator[tuple[slice, sp.csr_array]]:
        """Yield runs of the rows `used` of `b`, each with its place in `used`."""
        runs, narrowed = [], []
        for _, (inner, stored), _ in reads:
            first, last = used.searchsorted([inner.start, inner.stop]).tolist()
            if first < last:
                runs.append(slice(first, last))
                narrowed.append(Read(self.b, (range(used[first], used[last - 1] + 1), stored)))
        blocks, pieces, start, entries = reader.stream(narrowed), [], 0, 0
        for run, (_, (_, stored), _) in zip(runs, narrowed, strict=True):
            # The few rows that matter are picked first, which makes all the rest cheap.
            piece = next(blocks).tocsr()[used[run] - used[run.start]]
            piece = piece if columns == stored else piece[:, index((columns,), (stored,))[0]]
            pieces.append(((range(run.start, run.stop), columns), piece))
            entries += piece.nnz
            del piece
            if run is runs[-1] or entries > self.capacity:
                # Rows in the empty tiles of `b` stay in the run, so that `a` seldom needs cutting.
                taken = range(start, len(used) if run is runs[-1] else run.stop)
                right, pieces = assemble((taken, columns), pieces, self.dtype), []
                yield slice(taken.start, taken.stop), right
                start, entries = run.stop, 0
                del right


def _add_to(totals: dict[range, sp.csr_array], columns: range, term: sp.csr_array) -> None:
    totals[columns] = totals[columns] + term if columns in totals else term


def _drop_empty_columns(block: Block) -> tuple[sp.csr_array, np.ndarray]:
    """Return the columns of `block` that have entries, and their numbers."""
    block = block.tocsr()
    if block.shape[1] > 4 * block.nnz:
        used, indices = np.unique(block.indices, return_inverse=True)
    else:  # Marking the columns is several times as fast as sorting the entries.
        is_used = np.zeros(block.shape[1], bool)
        is_used[block.indices] = True
        used = np.flatnonzero(is_used)
        indices = np.cumsum(is_used, dtype=block.indptr.dtype)[block.indices] - 1
    parts = block.data, indices.astype(block.indptr.dtype, copy=False), block.indptr
    return sp.csr_array(parts, shape=(block.shape[0], len(used))), used.astype(np.int64, copy=False)
