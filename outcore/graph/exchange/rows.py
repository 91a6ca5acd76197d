"""The stages that partition the rows of a dense tensor, and that put them back in order.

Wide rows are cut into strips of columns. Each strip is exchanged alone, by the same counts.
If the rows are slices along a later `axis`, a record has that axis first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Region, Shape, volume, whole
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
_PIECE_ELEMENTS = 2**18


def _move_to_front(items: Sequence[Any], axis: int) -> tuple[Any, ...]:
    return (items[axis], *items[:axis], *items[axis + 1 :])


def find_strip(grid: Grid, coord: Coord, axis: int = 0) -> int:
    """Return the number of the strip that holds a tile."""
    across = (0, *_move_to_front(coord, axis)[1:])
    return int(np.ravel_multi_index(across, _move_to_front(grid.counts, axis)))


def find_tile(grid: Grid, position: int, axis: int = 0) -> Coord:
    """Return the tile that a record holds, if there is one for each, strip after strip."""
    length, *across = _move_to_front(grid.counts, axis)
    *strip, along = map(int, np.unravel_index(position, (*across, length)))
    return (*strip[:axis], along, *strip[axis:])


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
        return self.chunks.region(find_tile(self.chunks, position))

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


def _count_piece_rows(tile: Shape, axis: int) -> int:
    return max(1, _PIECE_ELEMENTS * tile[axis] // math.prod(tile))


def count_restoring_bytes(ids: Node, tile: Shape, dtype: np.dtype, axis: int = 0) -> int:
    """Return the working bytes of `RestoredRows`, apart from the slabs that it reads."""
    rows = range(tile[axis])
    piece = len(rows[: _count_piece_rows(tile, axis)]) * math.prod(tile) // len(rows)
    return footprint(ids, (rows,)) + ROW_BYTES * len(rows) + piece * dtype.itemsize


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
    _: KW_ONLY
    axis: int = 0
    name = "reorder"

    def __post_init__(self) -> None:
        self.set_layout(Layout(self.chunks, get_fields(self.records).dtypes["result"]))
        self._most = _count_piece_rows(self.chunks.tile, self.axis)

    def reads(self, coord: Coord) -> Reads:
        rows, *across = _move_to_front(self.chunks.region(coord), self.axis)
        own = self.positions[find_strip(self.chunks, coord, self.axis)]
        yield Read(self.ids, (rows,))
        widths = {"result": volume(tuple(across))}
        yield from self.way_back.declare(self.records, coord[self.axis], widths, own, self._most)

    def working_bytes(self) -> int:
        restoring = count_restoring_bytes(self.ids, self.chunks.tile, self.dtype, self.axis)
        return restoring + count_slab_bytes(self.records)

    def order_rows(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Return the order in which rows were partitioned, and fill in any that were left out."""
        return np.argsort(ids, kind="stable")

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rows = np.moveaxis(out, self.axis, 0)
        order = self.order_rows(next(reader), rows)
        for place, _, _ in self.way_back.list_pieces(coord[self.axis], self._most):
            rows[order[place]] = next(reader)[0].reshape(-1, *rows.shape[1:])
        return out
