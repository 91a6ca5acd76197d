"""A scan over very many unsorted ids: deal the rows into buckets, scan each, and put them back.

Planning counts the rows that each chunk gives to each bucket. A bucket with too many for one task
is scanned in *runs* of chunks, each of which hands its states on to the next.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Coord, Grid, extent, volume, whole
from outcore.graph.array.reduce import INT64
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import Arrays, Planner
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.records import SLAB_BYTES, RecordStage, count_slab_bytes, declare_read
from outcore.graph.segments.buckets import (
    RowBuckets,
    find_shift,
    list_bucketings,
    read_checked_ids,
    read_piece,
)
from outcore.graph.segments.table_scan import UnsortedScanRule
from outcore.kernels.reductions.buckets import count_rows, sort_rows
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


class Run(NamedTuple):
    """The rows that some consecutive chunks give to one tile of the buckets' grid."""

    tile: Coord
    chunks: range
    is_first: bool
    is_last: bool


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

    def work(self, coord: Coord) -> Work:
        rows = self.chunks.span(0, coord[0])
        return Work(len(rows), [Read(self.ids, (rows,))], cost.SIMPLE)

    def working_bytes(self) -> int:
        rows = whole(self.chunks.tile[:1])
        return footprint(self.ids, rows) + self.ids.block_bytes(rows) + self.tile_bytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rows = self.chunks.span(0, coord[0])
        ids = read_checked_ids(self.op, reader, self.ids, rows, self.buckets.shape[0])
        out[0] = count_rows(ids, find_shift(self.buckets), self.shape[1])
        return out


def _cut_runs(counts: np.ndarray, most: int) -> list[range]:
    """Group consecutive chunks into runs of at most `most` rows. No chunk alone has more."""
    before, runs, start = np.concatenate([[0], counts.cumsum()]), [], 0
    while start < len(counts):
        stop = int(before.searchsorted(before[start] + most, "right")) - 1
        runs.append(range(start, stop))
        start = stop
    return runs


@node
class RunScans(RecordStage):
    """For each run, its scanned `values` in the order of the rows, and the `states` after it."""

    rule: UnsortedScanRule
    records: RowBuckets
    counts: np.ndarray
    compiled = estimated = True

    def __post_init__(self) -> None:
        self.name, buckets = f"{self.rule.op}_runs", self.records.buckets
        self._dealing = self.records.dealing
        self._before = self.counts.cumsum(axis=1) - self.counts
        self.runs: list[Run] = []
        for tile in buckets.coords():
            spans = _cut_runs(self.counts[:, tile[0]], self.records.chunks.tile[0])[self.rule.order]
            self.runs += [Run(tile, each, each is spans[0], each is spans[-1]) for each in spans]
        planes, dtype = self.rule.arithmetic.state_type(self.rule.dtype)
        bounds = np.array([self._measure(run, planes) for run in self.runs])
        sizes = bounds @ [self.rule.dtype.itemsize, dtype.itemsize]
        self.set_fields({"values": self.rule.dtype, "states": dtype}, bounds, estimates=sizes)

    def _measure(self, run: Run, planes: int) -> tuple[int, int]:
        region = self.records.buckets.region(run.tile)
        rows = int(self.counts[run.chunks.start : run.chunks.stop, run.tile[0]].sum())
        return rows * volume(region[1:]), 0 if run.is_last else planes * volume(region)

    @property
    def op_name(self) -> str:
        return self.rule.op

    @property
    def peers(self) -> list[Stage]:
        return [self]

    def work(self, coord: Coord) -> Work:
        run, (values, _) = self.runs[coord[0]], self._measure(self.runs[coord[0]], 0)
        records = self._dealing.find_pieces(run.tile)[0][run.chunks.start : run.chunks.stop]
        size = values * (self.rule.dtype.itemsize + 4)
        reads = [declare_read(self.records, records, size)]
        reads += [] if run.is_first else [Read(self, (range(coord[0] - 1, coord[0]),))]
        return Work(values, reads, 4 * cost.SIMPLE)

    def working_bytes(self) -> int:
        return _count_run_bytes(self.rule, self.records)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rule, run, bucket = self.rule, self.runs[coord[0]], self.runs[coord[0]].tile[0]
        height, *strip = extent(self._dealing.buckets.region(run.tile))
        width, records = math.prod(strip), self._dealing.find_pieces(run.tile)[0]
        table = rule.arithmetic.start((height, width), rule.dtype)
        if not run.is_first:
            table[...] = reader.record(self, coord[0] - 1, "states").reshape(table.shape)
        edges = [0, *self.counts[run.chunks.start : run.chunks.stop, bucket].cumsum().tolist()]
        result = buffers.empty((edges[-1], width), rule.dtype)
        for at, chunk in list(enumerate(run.chunks))[rule.order]:
            start = int(self._before[chunk, bucket])
            if rows := range(start, start + edges[at + 1] - edges[at]):
                piece = read_piece(reader, self.records, records[chunk], rows, width)
                rule.advance(table, *piece, result[edges[at] : edges[at + 1]])
                del piece
        return {
            "values": result.reshape(-1),
            "states": table.reshape(-1)[: 0 if run.is_last else None],
        }


def _count_run_bytes(rule: UnsortedScanRule, records: RowBuckets) -> int:
    rows, *strip = records.chunks.tile
    tables = 2 * rule.count_state_bytes(math.prod(records.buckets.tile))
    advancing = rule.count_advance_bytes(rows, math.prod(strip))
    return records.tile_bytes + count_slab_bytes(records) + tables + advancing


def _count_return_bytes(rule: UnsortedScanRule, ids: Node, chunks: Grid) -> int:
    size = math.prod(chunks.tile) * rule.dtype.itemsize
    reading = footprint(ids, whole(chunks.tile[:1])) + min(2 * SLAB_BYTES, size + 2**12)
    return reading + size + 16 * chunks.tile[0]


@node
class ReturnedRows(Stage):
    """The result. A tile takes its piece of one run of each bucket, and undoes the dealing."""

    scans: RunScans
    ids: Node
    exhaustive = compiled = estimated = True

    def __post_init__(self) -> None:
        self.name, scans = self.scans.rule.op, self.scans
        self.set_layout(Layout(scans.records.chunks, scans.rule.dtype))
        # A worker knows only the layout of the stage that it reads, so all else is kept here.
        self._rule, self._buckets, self._counts = scans.rule, scans.records.buckets, scans.counts
        self._starts = [run.chunks.start for run in scans.runs]
        self._holders = np.empty((*self.layout.grid.counts, scans.counts.shape[1]), np.int64)
        for position, run in enumerate(scans.runs):
            own: Any = self._holders[run.chunks.start : run.chunks.stop]
            own[:, *run.tile[1:], run.tile[0]] = position

    def _list_pieces(self, coord: Coord) -> list[tuple[int, int, range]]:
        """List each bucket that has rows of a tile, with their run and their place in that."""
        counts, pieces = self._counts, []
        for bucket in np.flatnonzero(counts[coord[0]]).tolist():
            position = int(self._holders[coord][bucket])
            start = int(counts[self._starts[position] : coord[0], bucket].sum())
            pieces.append((bucket, position, range(start, start + int(counts[coord[0], bucket]))))
        return pieces

    def work(self, coord: Coord) -> Work:
        region = self.layout.grid.region(coord)
        row_bytes = volume(region[1:]) * self.dtype.itemsize
        reads = [
            declare_read(self.scans, range(at, at + 1), len(rows) * row_bytes)
            for _, at, rows in self._list_pieces(coord)
        ]
        return Work(volume(region), [Read(self.ids, region[:1]), *reads], 4 * cost.SIMPLE)

    def working_bytes(self) -> int:
        return _count_return_bytes(self.scans.rule, self.ids, self.layout.grid)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        rule, buckets = self._rule, self._buckets
        rows, width = self.layout.grid.span(0, coord[0]), out.size // len(out)
        ids = read_checked_ids(rule.op, reader, self.ids, rows, rule.segments)
        order, edges = sort_rows(ids, find_shift(buckets), buckets.counts[0])
        if len(order) < len(out):
            out[...] = rule.dropped
        for bucket, position, piece in self._list_pieces(coord):
            span = range(piece.start * width, piece.stop * width)
            values = reader.record(self.scans, position, "values", span)
            out[order[edges[bucket] : edges[bucket + 1]]] = values.reshape(-1, *out.shape[1:])
            del values
        return out


def scan_in_buckets(planner: Planner, rule: UnsortedScanRule, x: Node, ids: Node) -> Stage:
    """Return the last stage of the scan. The sizes are chosen first, so rows are counted once."""
    for chunks, buckets in list_bucketings(planner, x, rule.segments):
        records = RowBuckets(x, ids, rule.op, buckets, chunks)
        tile = math.prod(chunks.tile) * rule.dtype.itemsize
        tile += rule.count_state_bytes(math.prod(buckets.tile))
        working = max(_count_run_bytes(rule, records), _count_return_bytes(rule, ids, chunks))
        if (needed := max(records.peak, tile + min(tile, 2**20) + working)) <= planner.memory:
            break
    else:
        planner.refuse(rule.op, needed)

    def count() -> Arrays:
        return {"counts": planner.probe(BucketCounts(ids, rule.op, chunks, buckets))}

    counts = planner.analysis(("buckets", chunks.tile[0], buckets.tile[0]), count)["counts"]
    return ReturnedRows(RunScans(rule, records, counts), ids)
