"""A reduction over unsorted ids whose result has many tiles, each of which folds one bucket."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from outcore.base.regions import Region, Shape, extent, split, volume, whole
from outcore.graph.core import cost
from outcore.graph.core.footprint import count_slab_bytes, footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, FieldRead, Reads
from outcore.graph.exchange.pieces import locate_piece
from outcore.graph.exchange.rows import find_strip, locate_strip
from outcore.graph.reductions.tiles import ReductionFold
from outcore.graph.segments.buckets import Buckets, EntryBuckets, RowBuckets, list_bucketings
from outcore.kernels.reductions.entries import Reducer, absorb_zeros
from outcore.storage.tiles.layout import Layout

_PIECE_ELEMENTS = 2**17


@node
class BucketTiles(ReductionFold):
    """The inner dimension is the records. `sizes` counts the rows of a sparse operand's segments.

    Without `sizes`, the zeros of a sparse operand are left out, which suits a sum.
    """

    records: Buckets
    sizes: Node | None
    arithmetic: Reducer
    dtype: np.dtype
    step = 1
    exhaustive = compiled = estimated = True

    def __post_init__(self) -> None:
        self.name, self.operand = self.records.op, self.records.operand
        self._pieces = self.records.pieces  # A worker knows only the layout of `records`.
        self.set_layout(Layout(self.records.buckets, self.dtype))
        self._piece = min(_PIECE_ELEMENTS, self.records.tile_bytes // self.dtype.itemsize)

    def _find_pieces(self, region: Region) -> tuple[range, int]:
        """Return the records that hold a region, and the number of its bucket."""
        grid, records = self.layout.grid, self.records.size
        tile = tuple(at[0] for at in grid.touching(region))
        if self.operand.sparse:
            return range(records), tile[0] * grid.counts[1] + tile[1]
        return locate_strip(find_strip(grid, tile), records // math.prod(grid.counts[1:])), tile[0]

    def enclose(self, region: Region) -> range:
        return self._find_pieces(region)[0]

    def span_reads(self, region: Region, span: range) -> Reads:
        size, bucket = max(1, self.records.block_bytes((span,))), self._find_pieces(region)[1]
        fetched = size / self._pieces + len(span) * count_slab_bytes(self.records) / 2
        # Each record's edges say where its piece of the bucket is.
        edges = (FieldRead(self.records, at, {"edges": range(bucket, bucket + 2)}) for at in span)
        yield Bound(self.records, (span,), min(1, fetched / size), listed=edges)
        yield from [Read(self.sizes, region[:1])] if self.sizes else []

    def span_work(self, region: Region, span: range) -> Work:
        useful = max(1, self.records.block_bytes((span,))) / self._pieces
        return Work(useful / self.dtype.itemsize, cost.SIMPLE)

    def working_bytes(self) -> int:
        tile: Shape = self.layout.grid.tile
        piece = (self.dtype.itemsize + 20) * self._piece + count_slab_bytes(self.records)
        converting = min(2**20, 16 * math.prod(tile)) + 9 * math.prod(tile)
        zeros = 0
        if self.sizes:
            zeros = self.state_bytes + 18 * math.prod(tile) + footprint(self.sizes, whole(tile[:1]))
        return self.state_bytes + piece + converting + zeros

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        width = 1 if self.operand.sparse else volume(region) // len(region[0])
        flat, widths = state.reshape(self.planes, -1, width), {"values": width, "places": 1}
        stored, step = np.zeros(volume(region) if self.sizes else 0, np.int64), self._piece // width
        pieces = (
            locate_piece(self.records, record, rows, widths)
            for record in span
            for rows in split(range(*next(reader)[0].tolist()), max(1, step))
        )
        for values, places in reader.stream(pieces):
            self.arithmetic.absorb_rows(flat, values.reshape(-1, width), places, 0)
            if self.sizes:
                np.add.at(stored, places, 1)
            del values, places
        if self.sizes:
            zeros = next(reader)[:, None] - stored.reshape(extent(region))
            absorb_zeros(self.arithmetic, state, zeros, self.operand.dtype)


def list_bucket_stages(
    planner: Planner, reduction: Node, operand: Node, ids: Node, sizes: Node | None, rule: Reducer
) -> Iterator[list[Stage]]:
    """Yield ever smaller pairs of stages that compute the op `reduction` by `rule`."""
    for chunks, buckets in list_bucketings(planner, operand, reduction.shape[0]):
        if operand.sparse:
            records: Buckets = EntryBuckets(operand, ids, reduction.name, buckets)
        else:
            records = RowBuckets(operand, ids, chunks, reduction.name, buckets)
        yield [records, BucketTiles(records, sizes, rule, reduction.dtype)]


def choose_fitting(planner: Planner, op: str, candidates: Iterator[list[Stage]]) -> list[Stage]:
    """Return the first list of stages that all fit the budget."""
    needs = []
    for stages in candidates:
        needs.append(max(stage.peak for stage in stages))
        if needs[-1] <= planner.memory:
            return stages
    planner.refuse(op, min(needs))
