"""The positions of a sparse matrix's entries, in the order of its rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Region, meet
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint, tile_footprint
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.reductions.op import INT64, Reduce
from outcore.kernels.reductions.declared import SUM
from outcore.kernels.reductions.entries import locate_entries
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@node
class EntryPositions(Node):
    """The rows of the entries, and below them their columns.

    `mask` is a finished store, whose pattern is exact, and all of whose entries are true.
    """

    mask: Node
    name, dtype = "nonzero", INT64

    def __post_init__(self) -> None:
        assert self.mask.pattern is not None
        self.shape = 2, self.mask.pattern.total

    def lower(self, planner: Planner) -> Node:
        assert self.mask.pattern is not None
        if not self.size:
            return Full(self.shape, self.dtype, 0)
        is_cut = self.mask.pattern.grid.counts[1] > 1 and self.mask.pattern.grid.tile[0] > 1
        lengths = Reduce(self.mask, SUM, (1,), INT64).lower(planner) if is_cut else None
        tiles = planner.bands(self.shape[1:], planner.streaming_elements(self.shape[1], 16))
        grids = (Grid.regular(self.shape, (2, *tile)) for tile in tiles)
        return planner.first_fitting(PositionTiles(self.mask, lengths, grid) for grid in grids)


@node
class PositionTiles(Stage):
    """Where tiles lie side by side, the rows' `lengths` say how their entries interleave."""

    mask: Node
    lengths: Node | None
    grid: Grid
    name, slowness = EntryPositions.name, 4 * cost.SIMPLE
    estimated = True

    def __post_init__(self) -> None:
        assert self.mask.pattern is not None
        self.set_layout(Layout(self.grid, INT64))
        self._entries = self.mask.pattern
        # So many entries come before each row of tiles.
        self._before = np.append(0, self._entries.counts.sum(1).cumsum()).astype(np.int64)

    def _find_bands(self, wanted: range) -> range:
        first, last = self._before.searchsorted([wanted[0], wanted[-1]], "right") - 1
        return range(first, last + 1)

    def reads(self, coord: Coord) -> Reads:
        bands, span = (
            self._find_bands(wanted := self.grid.span(1, coord[1])),
            self._entries.grid.span,
        )
        rows = range(span(0, bands[0]).start, span(0, bands[-1]).stop)
        entries = self._before[bands.stop] - self._before[bands.start]
        share = min(1, (len(wanted) + 2 * self._entries.most) / int(entries))
        yield Bound(self.mask, (rows, range(self.mask.shape[1])), share)
        if self.lengths is not None:
            yield Bound(self.lengths, (rows, range(1)))

    def working_bytes(self) -> int:
        rows = range(self._entries.grid.tile[0])
        lengths = footprint(self.lengths, (rows, range(1))) if self.lengths else 0
        return tile_footprint(self.mask, 0) + 48 * (self._entries.most + len(rows)) + lengths

    def _list_parts(self, wanted: range, reader: Reader) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield regions of `mask`, each with the number that its rows' first entries have."""
        pattern = self._entries
        for band in self._find_bands(wanted):
            rows, first = pattern.grid.span(0, band), int(self._before[band])
            if self.lengths is None:
                for column in pattern.row(band):
                    own = range(first, first := first + pattern.count((band, column)))
                    if meet(own, wanted):
                        yield pattern.grid.region((band, column)), np.array([own.start])
            elif pattern.row(band):
                ends = first + np.append(0, reader.read(self.lengths, (rows, range(1))).cumsum())
                top, bottom = ends.searchsorted([wanted[0], wanted[-1]], "right") - 1
                some = slice(max(0, top), min(bottom + 1, len(rows)))
                for column in pattern.row(band):
                    yield (rows[some], pattern.grid.span(1, column)), ends[some]

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        wanted = self.grid.span(1, coord[1])
        for region, firsts in self._list_parts(wanted, reader):
            block = reader.read(self.mask, region).tocsr()
            rows, places = locate_entries(block, 0), np.arange(block.nnz) - wanted.start
            if self.lengths is None:
                places += firsts
            else:
                places += (firsts - block.indptr[:-1])[rows]
                firsts += np.diff(block.indptr)  # The next tile's entries follow these.
            kept = slice(*places.searchsorted([0, len(wanted)]))
            for axis, found in enumerate((rows, block.indices)):
                out[axis, places[kept]] = found[kept] + np.int64(region[axis].start)
            del block, rows, places
        return out
