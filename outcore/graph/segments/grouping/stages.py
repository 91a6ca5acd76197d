"""The three passes of the exchange that turns labels into ids. Only the first reads the labels.

1. `ChunkKeys` finds the keys of each chunk of rows, and partitions them by splitters.
2. `BucketRanks` collects each bucket, and ranks its distinct keys.
3. `ChunkIds` collects, for each chunk, the ids of its keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Coord, Grid
from outcore.graph.core import cost
from outcore.graph.core.footprint import count_slab_bytes
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Leaf, Node, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, FieldRead, Reads
from outcore.graph.core.records import RecordStage
from outcore.graph.exchange.pieces import Exchange
from outcore.graph.segments.grouping.reading import NarrowKeysError, read_coded
from outcore.kernels.labels.keys import Numbering, partition_keys, sort_keys, translate
from outcore.storage.formats.tables.labels import Labels
from outcore.storage.source import Block

# A chunk with fewer keys than this has codes of two bytes, which are kept as its ids' stand-ins.
SHORT_CODES = 2**16
_SAMPLED_KEYS = 64
_PIECE_KEYS = 2**16


class _GroupingStage(RecordStage):
    op_name = "group_ids"
    compiled = estimated = True

    def lower(self, planner: Planner) -> Node:
        return planner.first_fitting([self])

    def _set_sizes(self, dtypes: dict[str, str], bounds: Any, most_per_task: int = 1) -> None:
        self.tiles_per_task = max(1, min(most_per_task, len(bounds) // 8))
        # Records are read in pieces and are often below their bounds, which estimates allow for.
        sizes = np.array(bounds) @ [np.dtype(each).itemsize for each in dtypes.values()]
        self.set_fields(dtypes, bounds, estimates=sizes)


@node
class ChunkKeys(_GroupingStage):
    """A chunk's `keys`, the `edges` of their pieces, a `sample` of them, and its rows' `codes`.

    A row without a label has the code that follows the last key. If the keys are too narrow for a
    label, the record has only the `widths` that it needs.
    """

    labels: Leaf
    chunks: Grid
    widths: tuple[int, ...]
    splitters: np.ndarray
    name = "read_labels"

    def __post_init__(self) -> None:
        width, sizes = sum(self.widths), np.diff(self.chunks.edges(0))
        small = [len(self.widths), len(self.splitters) + 1, _SAMPLED_KEYS * width]
        dtypes = {"widths": "i8", "edges": "i8", "sample": "u8", "keys": "u8", "codes": "u2"}
        self._set_sizes(dtypes, [[*small, size * width, 2 * size] for size in sizes], 5)

    def reads(self, coord: Coord) -> Reads:
        return [Bound(self.labels, self.chunks.region(coord))]  # Labels are read from their source.

    def work(self, coord: Coord) -> Work:
        return Work(len(self.chunks.span(0, coord[0])), 20 * cost.SIMPLE)

    def working_bytes(self) -> int:
        rows, width = self.chunks.tile[0], sum(self.widths)
        joining = (16 * width + 8) * rows if len(self.widths) > 1 else 0
        # The tile's own memory is free until the last step, and holds the keys as they are read.
        return (
            Numbering.count_bytes(rows, width) + 12 * rows + joining + self.labels.source.overhead
        )

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        labels, rows = self.labels.source, self.chunks.span(0, coord[0])
        assert isinstance(labels, Labels)
        try:
            keys, codes = read_coded(labels, rows, self.widths, self.chunks.tile[0])
        except NarrowKeysError as error:
            return dict.fromkeys(("edges", "sample", "keys", "codes"), ()) | {
                "widths": error.widths
            }
        keys, places, edges = partition_keys(keys, self.splitters)
        short = buffers.empty(codes.shape, np.uint16 if len(keys) < SHORT_CODES else np.int32)
        return {
            "widths": self.widths,
            "edges": edges,
            "sample": keys[:: len(keys) // _SAMPLED_KEYS + 1].reshape(-1),
            "keys": keys.reshape(-1),
            "codes": translate(codes, places, short).view(np.uint16),
        }


@node
class BucketRanks(_GroupingStage):
    """The sorted distinct `keys` of a bucket, and the `ranks` among them of each chunk's keys.

    A record that meets more than `capacity` distinct keys is left empty.
    """

    chunks: Leaf
    exchange: Exchange
    width: int
    capacity: int
    name = "rank_labels"

    def __post_init__(self) -> None:
        self._totals = self.exchange.sizes.tolist()
        bounds = [(min(total, self.capacity) * self.width, total) for total in self._totals]
        self._set_sizes({"keys": "u8", "ranks": "i4"}, bounds)

    @staticmethod
    def count_key_bytes(width: int) -> int:
        """Return the memory that each distinct key takes, in the task and in its record."""
        return Numbering.count_bytes(1, width) + 8 * width + 32

    def reads(self, coord: Coord) -> Reads:
        return self.exchange.declare(self.chunks, coord[0], {"keys": self.width}, most=_PIECE_KEYS)

    def work(self, coord: Coord) -> Work:
        return Work(self._totals[coord[0]], 20 * cost.SIMPLE)

    def working_bytes(self) -> int:
        keys = min(self.capacity, max(self._totals))
        piece = 8 * self.width * min(_PIECE_KEYS, int(self.exchange.counts.max()))
        held = (self.count_key_bytes(self.width) - 8 * self.width) * keys
        return held + piece + count_slab_bytes(self.chunks)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        total, width = self._totals[coord[0]], self.width
        numbering = Numbering(min(total, self.capacity), width)
        codes = buffers.empty((total,), np.int32)
        for place, _, _ in self.exchange.list_pieces(coord[0], _PIECE_KEYS):
            if not numbering.add(next(reader)[0].reshape(-1, width), codes[place]):
                return {"keys": (), "ranks": ()}
        order = sort_keys(numbering.keys)
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order), dtype=np.int32)
        keys = np.take(numbering.keys, order, 0)
        return {"keys": keys.reshape(-1), "ranks": translate(codes, ranks, codes)}


@node
class ChunkIds(_GroupingStage):
    """The `ids` of a chunk's rows or, if its codes are short, the id for each code."""

    chunks: Leaf
    ranks: Leaf
    way_back: Exchange
    firsts: Sequence[int]  # These are the ids of the first keys of the buckets.
    grid: Grid
    name = "group_ids"

    def __post_init__(self) -> None:
        keys, rows = self.way_back.sizes, np.diff(self.grid.edges(0))
        self._set_sizes({"ids": "i4"}, np.where(keys < SHORT_CODES, keys + 1, rows)[:, None], 16)

    def reads(self, coord: Coord) -> Reads:
        yield from self.way_back.declare(self.ranks, coord[0], {"ranks": 1})
        if self.way_back.sizes[coord[0]] >= SHORT_CODES:
            yield FieldRead(self.chunks, coord[0], {"codes": None})

    def work(self, coord: Coord) -> Work:
        return Work(int(self.way_back.sizes[coord[0]]), 4 * cost.SIMPLE)

    def working_bytes(self) -> int:
        slabs = count_slab_bytes(self.ranks) + count_slab_bytes(self.chunks)
        return 2 * self.tile_bytes + slabs

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        keys = int(self.way_back.sizes[coord[0]])
        table = buffers.empty((keys + 1,), np.int32)
        table[-1] = -1
        for place, bucket, _ in self.way_back.list_pieces(coord[0]):
            np.add(next(reader)[0], self.firsts[bucket], out=table[place])
        if keys < SHORT_CODES:
            return {"ids": table}
        codes = next(reader)[0].view(np.int32)
        return {"ids": translate(codes, table, buffers.empty(codes.shape, np.int32))}
