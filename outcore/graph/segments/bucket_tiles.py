"""A reduction over unsorted ids whose result has many tiles, each of which folds one bucket."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from outcore.base.regions import Region, Shape, extent, split, volume, whole
from outcore.graph.array.reduce_tiles import ReductionFold
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.records import count_slab_bytes
from outcore.graph.exchange.pieces import read_piece
from outcore.graph.exchange.rows import find_strip, locate_strip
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
        self.set_layout(Layout(self.records.buckets, self.dtype))
        self._piece = min(_PIECE_ELEMENTS, self.records.tile_bytes // self.dtype.itemsize)

    def _find_pieces(self, region: Region) -> tuple[range, int]:
        """Return the records that hold a region, and the number of its bucket."""
        grid, records = self.layout.grid, self.records.size
        tile = tuple(at[0] for at in grid.touching(region))
        if self.operand.sparse:
            return range(records), tile[0] * grid.counts[1] + tile[1]
        return locate_strip(find_strip(grid, tile), records // math.prod(grid.counts[1:])), tile[0]

    def spans(self, region: Region) -> Sequence[range]:
        return [self._find_pieces(region)[0]]

    def span_work(self, region: Region, span: range) -> Work:
        size = max(1, self.records.block_bytes((span,)))
        useful = size / self.records.pieces
        fetched = useful + len(span) * count_slab_bytes(self.records) / 2
        reads = [Read(self.records, (span,), min(1, fetched / size))]
        reads += [Read(self.sizes, region[:1])] if self.sizes else []
        return Work(useful / self.dtype.itemsize, reads, cost.SIMPLE)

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
        _, bucket = self._find_pieces(region)
        stored = np.zeros(volume(region) if self.sizes else 0, np.int64)
        for record in span:
            edges = reader.record(self.records, record, "edges", range(bucket, bucket + 2))
            for rows in split(range(*edges.tolist()), max(1, self._piece // width)):
                values, places = read_piece(reader, self.records, record, rows, widths)
                self.arithmetic.absorb_rows(flat, values.reshape(-1, width), places, 0)
                if self.sizes:
                    np.add.at(stored, places, 1)
                del values, places
        if self.sizes:
            zeros = reader.read(self.sizes, region[:1])[:, None] - stored.reshape(extent(region))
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
