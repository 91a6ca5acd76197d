"""The three passes of the exchange that turns labels into ids. Only the first reads the labels.

1. `ChunkKeys` finds the keys of each chunk of rows, and partitions them by splitters.
2. `BucketRanks` collects each bucket, and ranks its distinct keys.
3. `ChunkIds` collects, for each chunk, the ids of its keys.

If labels are few, every chunk has much the same. So the keys of the first chunk are *shared*: the
others refer to those, and exchange only the keys that are new.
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
from outcore.graph.segments.grouping.reading import (
    Coded,
    NarrowKeysError,
    count_merged_keys,
    read_coded,
)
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

    The lowest codes stand for the `shared` keys if the record `shares`, and the next for its own. A
    row without a label has the code that follows. If the keys are too narrow for a label, the
    record has only the `widths` that it needs.
    """

    labels: Leaf
    chunks: Grid
    widths: tuple[int, ...]
    splitters: np.ndarray
    shared: np.ndarray  # These are the keys of the first record, or none.
    name = "read_labels"

    def __post_init__(self) -> None:
        width, sizes = sum(self.widths), np.diff(self.chunks.edges(0))
        small = [len(self.widths), 1, len(self.splitters) + 1, _SAMPLED_KEYS * width]
        dtypes = dict.fromkeys(("widths", "shares", "edges"), "i8")
        dtypes |= {"sample": "u8", "keys": "u8", "codes": "u2"}
        self._set_sizes(dtypes, [[*small, size * width, 2 * size] for size in sizes], 8)

    def reads(self, coord: Coord) -> Reads:
        return [Bound(self.labels, self.chunks.region(coord))]  # Labels are read from their source.

    def work(self, coord: Coord) -> Work:
        return Work(len(self.chunks.span(0, coord[0])), 20 * cost.SIMPLE)

    def working_bytes(self) -> int:
        rows, width = self.chunks.tile[0], sum(self.widths)
        joining = (16 * width + 8) * rows if len(self.widths) > 1 else 0
        merging = Numbering.count_bytes(count_merged_keys(rows), width) + 4 * rows
        # The tile's own memory is free until the last step, and holds the keys as they are read.
        partitioning = (8 * width + 8) * rows
        sharing = (Numbering.count_bytes(1, width) + 24) * min(SHORT_CODES, 2 * rows)
        return max(merging, partitioning) + sharing + joining + self.labels.source.overhead

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        try:
            keys, codes = self._read(coord[0])
        except NarrowKeysError as error:
            others = dict.fromkeys(("shares", "edges", "sample", "keys", "codes"), ())
            return {"widths": error.widths, **others}
        # All the buffers are held to the end, or the pool would drop some for the next chunk's.
        numbering, numbers = self._number_after_shared(keys) if coord[0] else (None, None)
        count = 0 if numbering is None else len(self.shared)
        own = keys if numbering is None else numbering.keys[count:]
        own, places, edges = partition_keys(own, self.splitters)
        if numbers is not None:
            new = np.flatnonzero(numbers[:-1] >= count)
            numbers[new], numbers[-1] = count + places[numbers[new] - count], count + len(own)
            places = numbers
        stored = buffers.empty(codes.shape, np.uint16 if len(own) < SHORT_CODES else np.int32)
        return {
            "widths": self.widths,
            "shares": [count > 0],
            "edges": edges,
            "sample": own[:: len(own) // _SAMPLED_KEYS + 1].reshape(-1),
            "keys": own.reshape(-1),
            "codes": translate(codes, places, stored).view(np.uint16),
        }

    def find_shared(self) -> np.ndarray:
        """Return the keys that the first record will have, if they are few and all distinct."""
        keys = self._read(0).keys
        if len(keys) < SHORT_CODES:
            numbering = Numbering(*keys.shape)
            numbering.add(keys, np.empty(len(keys), np.int32))
            if len(numbering.keys) == len(keys):
                return partition_keys(keys, self.splitters)[0]
        return self.shared

    def _read(self, chunk: int) -> Coded:
        labels = self.labels.source
        assert isinstance(labels, Labels)
        return read_coded(labels, self.chunks.span(0, chunk), self.widths, self.chunks.tile[0])

    def _number_after_shared(
        self, keys: np.ndarray
    ) -> tuple[Numbering, np.ndarray] | tuple[None, None]:
        """Number the shared keys and then `keys`, unless that would make the codes long.

        The numbers have room for one more, which is that of a missing label.
        """
        count, width = self.shared.shape
        if count and len(keys) < SHORT_CODES:
            numbering = Numbering(min(SHORT_CODES - 1, count + len(keys)), width)
            numbers = buffers.empty((max(count, len(keys)) + 1,), np.int32)
            if numbering.add(self.shared, numbers) and numbering.add(keys, numbers):
                return numbering, numbers[: len(keys) + 1]
        return None, None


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
    """The `ids` of a chunk's rows or, if its codes are short, those of its keys.

    A chunk that has no keys of its own has no record.
    """

    chunks: Leaf
    ranks: Leaf
    way_back: Exchange
    firsts: Sequence[int]  # These are the ids of the first keys of the buckets.
    grid: Grid
    name = "group_ids"

    def __post_init__(self) -> None:
        keys, rows = self.way_back.sizes, np.diff(self.grid.edges(0))
        self._positions = np.flatnonzero(keys).tolist()
        sizes = np.where(keys < SHORT_CODES, keys, rows)[self._positions]
        self._set_sizes({"ids": "i4"}, sizes[:, None], 16)

    def reads(self, coord: Coord) -> Reads:
        chunk = self._positions[coord[0]]
        yield from self.way_back.declare(self.ranks, chunk, {"ranks": 1})
        if self.way_back.sizes[chunk] >= SHORT_CODES:
            yield FieldRead(self.chunks, chunk, {"codes": None})

    def work(self, coord: Coord) -> Work:
        return Work(int(self.way_back.sizes[self._positions[coord[0]]]), 4 * cost.SIMPLE)

    def working_bytes(self) -> int:
        slabs = count_slab_bytes(self.ranks) + count_slab_bytes(self.chunks)
        return 2 * self.tile_bytes + slabs

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        chunk = self._positions[coord[0]]
        keys = int(self.way_back.sizes[chunk])
        table = buffers.empty((keys + 1,), np.int32)
        table[-1] = -1
        for place, bucket, _ in self.way_back.list_pieces(chunk):
            np.add(next(reader)[0], self.firsts[bucket], out=table[place])
        if keys < SHORT_CODES:
            return {"ids": table[:-1]}
        codes = next(reader)[0].view(np.int32)
        return {"ids": translate(codes, table, buffers.empty(codes.shape, np.int32))}
