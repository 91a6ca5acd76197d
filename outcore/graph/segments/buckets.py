"""Partitioning unsorted rows into buckets of consecutive ids, to read each only once more."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Shape, band, ceil_div, volume, whole
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint, joint_footprint, tile_footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Reads
from outcore.graph.core.records import RecordStage
from outcore.graph.exchange.rows import PartitionedRows
from outcore.graph.segments.ids import check_unsorted
from outcore.kernels.reductions.buckets import partition_rows, sort_rows
from outcore.kernels.reductions.entries import locate_entries
from outcore.storage.source import Block

# Wider rows are cut into strips, so that a bucket still holds many segments.
_WIDEST_STRIP = 2**10
# The states of more elements than this would fall out of the processor's cache.
_MOST_BUCKET_ELEMENTS = 2**19
_MOST_CHUNK_ELEMENTS = 2**22
_LEAST_ELEMENTS = 2**10


def list_bucketings(planner: Planner, x: Node, segments: int) -> Iterator[tuple[Grid, Grid]]:
    """Yield ever smaller grids: of the chunks of `x`, and of the buckets of its segments."""
    strip = tuple(map(planner.cap, band(x.shape[1:], _WIDEST_STRIP))) if x.ndim > 1 else ()
    width, elements = math.prod(strip), _MOST_CHUNK_ELEMENTS
    # Every bucket reads a piece of every chunk, so `max_tile` may not make chunks too many.
    most_rows = max(planner.cap(x.shape[0]), ceil_div(x.shape[0], 16))
    while elements >= _LEAST_ELEMENTS:
        rows = min(most_rows, _round_down(elements // width))
        # Only a result of very many buckets is worth states that are as large as a chunk.
        cached = max(_MOST_BUCKET_ELEMENTS // width, segments // 256)
        wanted = min(cached, elements // 2 // width, ceil_div(segments, planner.slots))
        height = _round_down(planner.cap(wanted))
        buckets = Grid.regular((segments, *x.shape[1:]), (height, *strip))
        chunks = Grid.regular(x.shape, (rows, *strip))
        if not x.sparse:
            planner.check_tasks("partitioning rows into buckets", x.shape, math.prod(chunks.counts))
        yield chunks, buckets
        elements //= 2


def _round_down(size: int) -> int:
    return 1 << max(1, size).bit_length() - 1


def find_shift(buckets: Grid) -> int:
    """Return the bits by which an id is shifted to give its bucket."""
    return (buckets.tile[0] - 1).bit_length()


@node
class Buckets(RecordStage):
    """Each record has `values`, their `places` within their buckets, and the pieces' `edges`.

    A bucket is a tile of `buckets` if the operand is sparse, and otherwise a row of those tiles.
    """

    operand: Node
    ids: Node
    op: str
    buckets: Grid
    exhaustive = compiled = estimated = True

    def _set_sizes(self, rows: Any, values: Any) -> None:
        self.name, self.op_name, counts = f"{self.op}_buckets", self.op, self.buckets.counts
        self.pieces = math.prod(counts) if self.operand.sparse else counts[0]
        dtypes: dict[str, Any] = {"edges": "int64", "places": "int32", "values": self.operand.dtype}
        bounds = np.stack(np.broadcast_arrays(self.pieces + 1, rows, values), axis=1)
        # Pieces are read alone, and the small slabs that go with estimates suit that.
        sizes = bounds @ [np.dtype(each).itemsize for each in dtypes.values()]
        self.set_fields(dtypes, bounds, estimates=sizes)


@node
class RowBuckets(Buckets, PartitionedRows):
    """The buckets of dense rows."""

    slowness = 4 * cost.SIMPLE

    def __post_init__(self) -> None:
        regions = self.list_regions()
        self._set_sizes([len(each[0]) for each in regions], list(map(volume, regions)))

    def working_bytes(self) -> int:
        tile: Shape = self.chunks.tile
        reading = joint_footprint((self.operand, whole(tile)), (self.ids, whole(tile[:1])))
        copying = 0 if len(tile) == 1 else self.operand.block_bytes(whole(tile))
        return reading + copying + 16 * tile[0] + 24 * self.pieces

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        shift = find_shift(self.buckets)
        ids = check_unsorted(self.op, next(reader), self.buckets.shape[0])
        values, places, edges = partition_rows(ids, next(reader), shift, self.pieces)
        return {"edges": edges, "places": places, "values": values.reshape(-1)}


@node
class EntryBuckets(Buckets):
    """The buckets of a sparse matrix's entries. A place is a position in the flattened tile."""

    def __post_init__(self) -> None:
        pattern = self.operand.pattern
        assert pattern is not None
        # Every row of tiles has a record, even if it is empty, so that all the ids are checked.
        rows = range(pattern.grid.counts[0])
        tiles = [(row, int(at)) for row in rows for at in list(pattern.row(row)) or [0]]
        self._regions = list(map(pattern.grid.region, tiles))
        counts = list(map(pattern.count, tiles))
        self._set_sizes(counts, counts)

    def reads(self, coord: Coord) -> Reads:
        return Read(self.ids, (region := self._regions[coord[0]])[:1]), Read(self.operand, region)

    def work(self, coord: Coord) -> Work:
        return Work(self.block_bytes((range(coord[0], coord[0] + 1),)), cost.SIMPLE)

    def working_bytes(self) -> int:
        assert self.operand.pattern is not None
        rows = whole(self.operand.pattern.grid.tile[:1])
        entries = tile_footprint(self.operand, 1) + 40 * self.operand.pattern.most
        return footprint(self.ids, rows) + 8 * len(rows[0]) + entries + 24 * self.pieces

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        (_, columns), (height, width) = self._regions[coord[0]], self.buckets.tile
        ids, block = check_unsorted(self.op, next(reader), self.buckets.shape[0]), next(reader)
        tiles, places = np.divmod(ids[locate_entries(block, 0)].astype(np.int64), height)
        strips, across = np.divmod(locate_entries(block, 1) + np.int64(columns.start), width)
        # A negative id gives a negative tile, and so its entries are dropped.
        tiles *= self.buckets.counts[1]
        tiles += strips
        places *= np.minimum(width, self.buckets.shape[1] - strips * width)
        places += across
        del strips, across
        order, edges = sort_rows(tiles, 0, self.pieces)
        return {
            "edges": edges,
            "places": places[order].astype(np.int32),
            "values": block.data[order],
        }
