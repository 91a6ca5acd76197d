"""The stages that partition the rows of a dense tensor, and that put them back in order.

Wide rows are cut into strips of columns. Each strip is exchanged alone, by the same counts.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Region, volume, whole
from outcore.graph.core.footprint import count_slab_bytes, footprint, joint_footprint
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Reads, get_fields
from outcore.graph.core.records import RecordStage
from outcore.graph.exchange.pieces import Exchange
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# Ordering a chunk by bucket takes this many bytes for each of its rows.
ROW_BYTES = 24


def find_strip(grid: Grid, coord: Coord) -> int:
    """Return the number of the strip that holds a tile."""
    return int(np.ravel_multi_index((0, *coord[1:]), grid.counts))


def locate_strip(strip: int, records: int) -> range:
    """Return the positions of a strip's records, if each strip has that many."""
    return range(strip * records, (strip + 1) * records)


@node
class PartitionedRows(RecordStage):
    """Each record has the `values` of a tile of `chunks`, ordered by their buckets, `ids`."""

    operand: Node
    ids: Node
    chunks: Grid
    name = "reorder"

    def __post_init__(self) -> None:
        self.set_fields({"values": self.operand.dtype}, list(map(volume, self.list_regions())))

    def list_regions(self) -> list[Region]:
        """List the region of the operand that each record holds."""
        return list(map(self.locate, range(math.prod(self.chunks.counts))))

    def locate(self, position: int) -> Region:
        """Return the region of the operand that a record holds."""
        counts = self.chunks.counts
        *strip, chunk = map(int, np.unravel_index(position, (*counts[1:], counts[0])))
        return self.chunks.region((chunk, *strip))

    def reads(self, coord: Coord) -> Reads:
        return Read(self.ids, (region := self.locate(coord[0]))[:1]), Read(self.operand, region)

    def work(self, coord: Coord) -> Work:
        return Work(volume(self.locate(coord[0])) if self.slowness else 0, self.slowness)

    def working_bytes(self) -> int:
        tile = whole(self.chunks.tile)
        reading = joint_footprint((self.operand, tile), (self.ids, tile[:1]))
        return reading + self.operand.block_bytes(tile) + ROW_BYTES * len(tile[0])

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        order = np.argsort(next(reader), kind="stable")
        return {"values": next(reader).take(order, axis=0).reshape(-1)}


def count_restoring_bytes(ids: Node, chunks: Grid, dtype: np.dtype) -> int:
    """Return the working bytes of `RestoredRows`, apart from the slabs that it reads."""
    rows = range(chunks.tile[0])
    return footprint(ids, (rows,)) + ROW_BYTES * len(rows) + math.prod(chunks.tile) * dtype.itemsize


@node
class RestoredRows(Stage):
    """The rows that buckets have made, each in the place of the row that it was made from.

    The record `positions[strip, bucket]` has a bucket's rows as its "result", in the order in which
    they were collected. `way_back` is the reverse of the exchange that they came by.
    """

    records: Node
    positions: np.ndarray
    ids: Node
    chunks: Grid
    way_back: Exchange
    name = "reorder"

    def __post_init__(self) -> None:
        self.set_layout(Layout(self.chunks, get_fields(self.records).dtypes["result"]))

    def reads(self, coord: Coord) -> Reads:
        region, own = self.chunks.region(coord), self.positions[find_strip(self.chunks, coord)]
        yield Read(self.ids, region[:1])
        yield from self.way_back.declare(
            self.records, coord[0], {"result": volume(region[1:])}, own
        )

    def working_bytes(self) -> int:
        restoring = count_restoring_bytes(self.ids, self.chunks, self.dtype)
        return restoring + count_slab_bytes(self.records)

    def order_rows(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Return the order in which rows were partitioned, and fill in any that were left out."""
        return np.argsort(ids, kind="stable")

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        order = self.order_rows(next(reader), out)
        for place, _, _ in self.way_back.list_pieces(coord[0]):
            out[order[place]] = next(reader)[0].reshape(-1, *out.shape[1:])
        return out
