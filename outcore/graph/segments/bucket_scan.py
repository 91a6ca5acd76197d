"""A scan over very many unsorted ids: partition the rows, scan each bucket, and put them back.

Planning counts the rows that each chunk gives to each bucket. A bucket with too many for one task
is split into parts, each of which hands its states on to the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Coord, Grid, extent, whole
from outcore.graph.core import cost
from outcore.graph.core.footprint import SLAB_BYTES, count_slab_bytes, footprint
from outcore.graph.core.lowering import Arrays, Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead, Reads
from outcore.graph.core.records import RecordStage
from outcore.graph.exchange.pieces import Exchange
from outcore.graph.exchange.rows import RestoredRows, count_restoring_bytes, locate_strip
from outcore.graph.reductions.op import INT64
from outcore.graph.segments.buckets import RowBuckets, find_shift, list_bucketings
from outcore.graph.segments.ids import check_unsorted
from outcore.graph.segments.scan_rules import UnsortedScanRule
from outcore.kernels.reductions.buckets import count_rows, sort_rows
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


@node
class BucketCounts(Stage):
    """The number of rows that each chunk gives to each bucket."""

    ids: Node
    op: str
    chunks: Grid
    buckets: Grid
    name = "count_buckets"
    compiled = True

    def __post_init__(self) -> None:
        shape = self.chunks.counts[0], self.buckets.counts[0]
        self.set_layout(Layout(Grid.regular(shape, (1, shape[1])), INT64))

    def reads(self, coord: Coord) -> Reads:
        return [Read(self.ids, (self.chunks.span(0, coord[0]),))]

    def work(self, coord: Coord) -> Work:
        return Work(len(self.chunks.span(0, coord[0])), cost.SIMPLE)

    def working_bytes(self) -> int:
        rows = whole(self.chunks.tile[:1])
        return footprint(self.ids, rows) + self.ids.block_bytes(rows) + self.tile_bytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        ids = check_unsorted(self.op, next(reader), self.buckets.shape[0])
        out[0] = count_rows(ids, find_shift(self.buckets), self.shape[1])
        return out


@node
class PartScans(RecordStage):
    """For each strip and part, its scanned rows as the `result`, and the `states` after them."""

    rule: UnsortedScanRule
    records: RowBuckets
    parts: Exchange
    buckets: np.ndarray  # This has the bucket of each part.
    compiled = estimated = True

    def __post_init__(self) -> None:
        self.name, self._grid = f"{self.rule.op}_parts", self.records.buckets
        self.op_name, self._step = self.rule.op, -1 if self.rule.reverse else 1
        planes, dtype = self.rule.arithmetic.state_type(self.rule.dtype)
        bounds = []
        for position in range(math.prod(self._grid.counts[1:]) * len(self.buckets)):
            part, height, width, _ = self._locate(position)
            states = planes * height * width * self._has_neighbour(part, self._step)
            bounds.append((self.parts.sizes[part] * width, states))
        sizes = np.array(bounds) @ [self.rule.dtype.itemsize, dtype.itemsize]
        self.set_fields({"result": self.rule.dtype, "states": dtype}, bounds, estimates=sizes)

    def _locate(self, position: int) -> tuple[int, int, int, range]:
        """Return a record's part, its bucket's height, and its strip's width and chunks."""
        strip, part = divmod(position, len(self.buckets))
        _, *across = map(int, np.unravel_index(strip, self._grid.counts))
        height, *sizes = extent(self._grid.region((int(self.buckets[part]), *across)))
        return part, height, math.prod(sizes), locate_strip(strip, self.parts.counts.shape[0])

    def _has_neighbour(self, part: int, step: int) -> bool:
        """Whether the part that is `step` further on has the same bucket."""
        buckets = self.buckets
        return 0 <= part + step < len(buckets) and buckets[part + step] == buckets[part]

    def tiles(self) -> Iterable[Coord]:
        return [(at,) for at in range(self.size)[self.rule.order]]

    def reads(self, coord: Coord) -> Reads:
        part, _, width, chunks = self._locate(coord[0])
        if self._has_neighbour(part, -self._step):
            yield FieldRead(self, coord[0] - self._step, {"states": None})
        widths = {"values": width, "places": 1}
        yield from self.parts.declare(self.records, part, widths, chunks, order=self.rule.order)

    def work(self, coord: Coord) -> Work:
        part, _, width, _ = self._locate(coord[0])
        return Work(int(self.parts.sizes[part]) * width, 4 * cost.SIMPLE)

    def working_bytes(self) -> int:
        return _count_scanning_bytes(self.rule, self.records)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rule, (part, height, width, _) = self.rule, self._locate(coord[0])
        table = rule.arithmetic.start((height, width), rule.dtype)
        if self._has_neighbour(part, -self._step):
            table[...] = next(reader)[0].reshape(table.shape)
        result = buffers.empty((int(self.parts.sizes[part]), width), rule.dtype)
        for place, _, _ in self.parts.list_pieces(part)[rule.order]:
            values, places = next(reader)
            rule.advance(table, values.reshape(-1, width), places, result[place])
            del values, places
        passed = table.size * self._has_neighbour(part, self._step)
        return {"result": result.reshape(-1), "states": table.reshape(-1)[:passed]}


def _count_scanning_bytes(rule: UnsortedScanRule, records: RowBuckets) -> int:
    rows, *strip = records.chunks.tile
    tables = 2 * rule.count_state_bytes(math.prod(records.buckets.tile))
    advancing = rule.count_advance_bytes(rows, math.prod(strip))
    return records.tile_bytes + count_slab_bytes(records) + tables + advancing


@node
class ScannedRows(RestoredRows):
    """The result. Rows with a negative id were in no bucket."""

    rule: UnsortedScanRule
    buckets: Grid
    exhaustive = compiled = estimated = True
    slowness = 4 * cost.SIMPLE

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = self.rule.op

    def order_rows(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        check_unsorted(self.rule.op, ids, self.rule.segments)
        order, _ = sort_rows(ids, find_shift(self.buckets), self.buckets.counts[0])
        if len(order) < len(out):
            out[...] = self.rule.dropped
        return order


def scan_in_buckets(planner: Planner, rule: UnsortedScanRule, x: Node, ids: Node) -> Stage:
    """Return the last stage of the scan. The sizes are chosen first, so rows are counted once."""
    for chunks, buckets in list_bucketings(planner, x, rule.segments):
        records = RowBuckets(x, ids, chunks, rule.op, buckets)
        tile = math.prod(chunks.tile) * rule.dtype.itemsize
        tile += rule.count_state_bytes(math.prod(buckets.tile))
        slabs = min(2 * SLAB_BYTES, tile // 8 + 2**10)
        restoring = count_restoring_bytes(ids, chunks.tile, rule.dtype) + slabs
        working = max(_count_scanning_bytes(rule, records), restoring)
        if (needed := max(records.peak, tile + min(tile, 2**20) + working)) <= planner.memory:
            break
    else:
        planner.refuse(rule.op, needed)

    def count() -> Arrays:
        return {"counts": planner.probe(BucketCounts(ids, rule.op, chunks, buckets))}

    counts = planner.analysis(("buckets", chunks.tile[0], buckets.tile[0]), count)["counts"]
    parts, owners = Exchange(counts).split(chunks.tile[0])
    scans = PartScans(rule, records, parts, owners)
    positions = np.arange(scans.size).reshape(-1, len(owners))
    return ScannedRows(scans, positions, ids, chunks, parts.reverse(), rule, buckets)
