"""Running an import. Each step leaves a store, from which an import that is interrupted resumes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import BudgetError, InvalidArgumentError
from outcore.base.pattern import MAX_SPARSE_EDGE, Pattern
from outcore.base.regions import Coord, Grid, ceil_div, split
from outcore.base.units import MiB, format_bytes
from outcore.graph.core.leaves import Constant
from outcore.graph.core.node import Stage
from outcore.graph.exchange.pieces import Exchange, choose_splitters
from outcore.graph.importing import grid as grids
from outcore.graph.importing.stages import (
    ChunkSource,
    CollectedEntries,
    EntryCounts,
    PartitionedEntries,
    partition_chunk,
)
from outcore.storage.files.location import Location
from outcore.storage.source import Entries, Triplets
from outcore.storage.tiles import metadata
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.packed import RecordStore
from outcore.storage.tiles.store import TileStore, chunk_name
from outcore.storage.triplets.sort import capacity_of, regroup, sort_batches

# This makes the tiles of a stage that its store does not have yet.
Fill = Callable[[Stage, TileStore], None]

_MOST_TILES_ALONG = 2**20
# Chunks smaller than this are never refused, because no budget is that precise.
_NEGLIGIBLE = 16 * MiB
_SAMPLES_IN_A_TILE = 1024
_STEPS = "steps"


def import_entries(
    entries: Entries,
    folder: Location,
    job: str,
    memory: int,
    most: int,
    max_tile: int | None,
    fill: Fill,
) -> TileStore:
    """Write `entries` as a finished store, with tasks that each hold at most `memory` bytes.

    No sparse tile has more than `most` entries, and no tile an edge longer than `max_tile`. The
    store's notes record `memory` and `most`, since the same two give the same tiles again.
    """
    _check_feasible(entries, memory, max_tile)
    work = folder / f"{_STEPS}-{memory}-{most}"
    if not work.exists():
        folder.remove()
    work.make_folder()
    if math.prod(entries.shape):
        stage = _Import(entries, work, job, memory, fill).plan_tiles(most, max_tile)
        fill(stage, store := metadata.new_store(folder, stage.layout, job))
    else:
        list(entries.batches(memory))  # Any entry is out of range, which the reader reports.
        grid = Grid.regular(entries.shape, [MAX_SPARSE_EDGE] * 2)
        pattern = Pattern.of(grid, sp.coo_array(grid.counts)) if entries.sparse else None
        store = metadata.new_store(
            folder, Layout(grid, entries.dtype, entries.sparse, pattern), job
        )
    store.sweep()
    store = metadata.finish(store, {"made_for": [memory, most]})
    work.remove()
    return store


def find_started(folder: Location, memory: int) -> list[int] | None:
    """Return the `memory` and `most` of the unfinished import in `folder`, if they still fit."""
    names = (name.split("-") for name in folder.children())
    started = (list(map(int, limits)) for kind, *limits in names if kind == _STEPS)
    return next((limits for limits in started if limits[0] <= memory), None)


def _check_feasible(entries: Entries, memory: int, max_tile: int | None) -> None:
    if entries.overhead > max(memory * 3 // 4, _NEGLIGIBLE):
        raise BudgetError(
            f"{entries.label}: decoding its chunks takes {format_bytes(entries.overhead)}, and "
            f"the import has {format_bytes(memory)}; raise the memory budget, or write the file "
            "with smaller chunks"
        )
    if max_tile and ceil_div(max(entries.shape), max_tile) > _MOST_TILES_ALONG:
        raise InvalidArgumentError(
            f"{entries.label}: tiles of at most {max_tile} cut shape {entries.shape} into more "
            f"than {_MOST_TILES_ALONG} along one axis; allow larger tiles"
        )


class _StoredEntries(Entries):
    """The triplets of an earlier step's records, bucket after bucket."""

    def __init__(self, like: Entries, records: RecordStore, exchange: Exchange) -> None:
        self.shape, self.dtype, self.label = like.shape, like.dtype, like.label
        self.location, self.records, self.exchange = records.location, records, exchange
        self.count = int(exchange.sizes.sum())

    def fingerprint(self) -> str:
        return self.records.job

    def split(self, most: int) -> Sequence[Any]:
        parts, buckets = self.exchange.split(most)
        return [(parts, at) for at in range(len(buckets))]

    def batches(self, memory: int, part: Any = None) -> Iterator[Triplets]:
        exchange, bucket = part
        for _, position, items in exchange.list_pieces(bucket):
            for some in split(items, max(1024, memory // 64)):
                yield Triplets(
                    *(self.records.read_field(position, x, some) for x in Triplets._fields)
                )


class _StepStore(RecordStore):
    """No other program reads it, so its records need no folder each, which is slow to remove."""

    def name(self, coord: Coord) -> str:
        return chunk_name(coord)


class _Import:
    """The steps before the last. They depend only on the file and the limits, so they replay."""

    def __init__(self, entries: Entries, work: Location, job: str, memory: int, fill: Fill) -> None:
        self.entries, self.work, self.job, self.fill, self.steps = entries, work, job, fill, 0
        self.is_read_by_tasks = entries.location is not None and entries.overhead <= memory // 2
        free = max(memory - entries.overhead, memory // 4)
        # An eighth is for the sample, as the allocator may not hand back what tasks have freed.
        self.capacity = capacity_of(free * 5 // 8, entries.dtype)  # A chunk has so many entries.
        self.reading = min(free // 4, 16 * MiB)

    def plan_tiles(self, most: int, max_tile: int | None) -> CollectedEntries:
        """Partition and count the entries, and return the stage that collects them."""
        source, most = self.entries, max(1, min(most, self.capacity * 7 // 8))
        self.step = max(1, most // _SAMPLES_IN_A_TILE, ceil_div(2 * source.count, self.capacity))
        if source.sparse:
            grid = Grid.regular(source.shape, (source.shape[0], max_tile or source.shape[1]))
            strips = grids.count_strips(source.shape, source.count, most)
        else:
            grid, strips = grids.choose_dense_grid(source.shape, self.capacity // 2, max_tile), 1
        if self.is_read_by_tasks and source.split(self.capacity):
            grid_of_strips = grids.add_strips(grid, self._sample_strips(strips, most))
            chunks = self._partition(source, grid_of_strips)
        else:
            chunks = self._partition_in_order(grid, strips)
        if source.sparse:
            grid = self._cut_strips(chunks, most, max_tile)
        while True:
            if grid.counts[1] > self.strips.counts[1]:  # A long row has added splitters.
                sizes = [[chunks.measure_field(at, "values")] for at in range(chunks.shape[0])]
                chunks = self._partition(_StoredEntries(source, chunks, Exchange(sizes)), grid)
            chunks, exchange, numbers = self._count(chunks, grid)
            coords = np.divmod(numbers, grid.counts[0])[::-1]
            pattern = Pattern.of(grid, sp.coo_array((exchange.sizes, coords), shape=grid.counts))
            if not self.entries.sparse or pattern.most <= most:
                break
            grid = grids.halve_full_tiles(pattern, most)
        sparse = self.entries.sparse
        layout = Layout(grid, source.dtype, sparse, pattern if sparse else None)
        return CollectedEntries(
            Constant(chunks), exchange, numbers, source.label, layout, self.capacity
        )

    def _new_store(self, stage: Stage) -> RecordStore:
        self.steps += 1
        folder = self.work / f"{self.steps}-{stage.name}"
        return _StepStore(folder, stage.layout, f"{self.job}/{self.steps}")

    def _run(self, stage: Stage) -> RecordStore:
        self.fill(stage, store := self._new_store(stage))
        return store

    def _describe_chunks(self, source: Entries, parts: Sequence[Any], strips: Grid) -> Stage:
        chunks = Constant(ChunkSource(source, parts, self.capacity, self.reading))
        return PartitionedEntries(chunks, strips, self.step)

    def _sample_strips(self, count: int, most: int) -> np.ndarray:
        """Share the columns among `count` strips, or more if a row would overfill a tile of one."""
        source, width = self.entries, self.entries.shape[1]
        if not source.sparse or (count == 1 and width <= most):
            return np.zeros(0, np.int64)
        size, sample = ceil_div(source.count, max(16, 4 * count)), []
        for part in source.split(size) or source.split(self.capacity):
            for rows, columns, _ in islice(source.batches(min(self.reading, MiB), part), 1):
                # A fixed stride could fall into step with lines of one length.
                some = np.random.default_rng(0).permutation(len(rows))[:256]
                sample.append((rows[some], columns[some]))
        columns = np.concatenate([np.zeros(0, np.int64), *(each[1] for each in sample)])
        # The estimate is rough, so the longest row is given twice the tiles that it seems to need.
        needed = int(2 * source.count * grids.estimate_row_share(sample) / most)
        even = np.arange(0, width, ceil_div(width, needed) if needed > count else width)
        return np.append(choose_splitters(columns[:, None], count)[1:], even)

    def _partition_in_order(self, grid: Grid, count: int) -> RecordStore:
        """Partition a file that tasks cannot share, reading it once from start to end."""
        source, size = self.entries, self.capacity
        chunks = range(max(1, ceil_div(source.count, size)))
        strips = grids.GrowingStrips(grid, count, len(chunks))
        store = self._new_store(self._describe_chunks(source, chunks, strips.bound()))
        store.prepare()
        sound = set(filter(store.is_sound, store.committed()))
        # The last record is committed only after the file's last check.
        if len(sound) < len(chunks):
            runs = regroup(source.batches(self.reading), size)
            for at in chunks:
                found = sort_batches(next(runs, ()), source.shape, source.dtype, source.label, size)
                assert found is not None, "a run has no more entries than that"
                strips.extend(at, found.columns)
                if (at,) not in sound:
                    store.write((at,), partition_chunk(found, strips.grid, self.step, at, ()))
                del found
        used = [store.read_field(at, "strips") for at in chunks]
        self.strips = grids.add_strips(grid, np.concatenate(used))
        return store

    def _partition(self, source: Entries, strips: Grid) -> RecordStore:
        self.strips, size = strips, self.capacity
        # A text file can only guess how many entries its parts have.
        while parts := source.split(size):
            store = self._run(self._describe_chunks(source, parts, strips))
            listed = np.concatenate([store.read_field(at, "listed") for at in range(len(parts))])
            if len(listed) < len(parts):
                size = ceil_div(size, 2)
            elif listed.sum() == source.listed:
                return store
            else:
                break
        # Reading from start to end finds the fault, and says where it is.
        return self._partition_in_order(strips, 1)

    def _cut_strips(self, chunks: RecordStore, most: int, max_tile: int | None) -> Grid:
        samples, blocks = [], np.zeros(0, np.int64)
        for at in range(chunks.shape[0]):
            samples.append(chunks.read_field(at, "sample").reshape(-1, 2))
            blocks = np.union1d(blocks, chunks.read_field(at, "blocks"))
        sample = np.concatenate(samples)
        return grids.choose_sparse_grid(self.strips, sample, self.step, blocks, most, max_tile)

    def _count(self, chunks: RecordStore, grid: Grid) -> tuple[RecordStore, Exchange, np.ndarray]:
        """Return the chunks, their exchange, and the number of each bucket's tile.

        If the pieces are too many to list, and so too small to read quickly, the entries first go
        through an exchange whose buckets are groups of tiles.
        """
        counts = self._run(EntryCounts(Constant(chunks), grid, self.capacity))
        pieces = sum(counts.measure_field(at, "tiles") for at in range(counts.shape[0]))
        if pieces > max(self.capacity // 2, 4 * (tiles := math.prod(grid.counts))):
            coarse, _ = _load_counts(counts, math.isqrt(tiles))
            chunks = self._partition(_StoredEntries(self.entries, chunks, coarse), grid)
            counts = self._run(EntryCounts(Constant(chunks), grid, self.capacity))
        return chunks, *_load_counts(counts, 1)


def _load_counts(store: RecordStore, group: int) -> tuple[Exchange, np.ndarray]:
    """Return the exchange whose buckets are the occupied groups of tiles, and their numbers."""
    numbers, counts = [], []
    for at in range(store.shape[0]):
        own, firsts = np.unique(store.read_field(at, "tiles") // group, return_index=True)
        numbers.append(own)
        counts.append(np.add.reduceat(store.read_field(at, "counts"), firsts))
    occupied = np.unique(np.concatenate(numbers))
    pieces = zip(map(occupied.searchsorted, numbers), counts, strict=True)
    return Exchange.of(pieces, len(occupied)), occupied
