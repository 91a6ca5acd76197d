"""The stages of an import: partition the entries, count them by tile, and collect the tiles.

Tiles are numbered down each strip of columns. A chunk is ordered by strip and then by row, so it
stays partitioned by tile wherever the rows are cut afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from outcore.base.regions import Coord, Grid, Region, ceil_div, extent
from outcore.graph.core import cost
from outcore.graph.core.footprint import count_slab_bytes
from outcore.graph.core.node import Leaf, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead, Reads, get_fields
from outcore.graph.core.records import RecordStage
from outcore.graph.exchange.pieces import Exchange
from outcore.graph.importing.grid import BLOCK_ROWS
from outcore.storage.source import Block, Entries, Source, Triplets
from outcore.storage.tiles.layout import Layout
from outcore.storage.triplets.sort import as_csr, list_dtypes, sort_batches, sorting_bytes, taken

# A piece is fetched in whole slabs, so those are small.
_LEAST_SLAB_BYTES = 2**12
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(eq=False)
class ChunkSource(Source):
    """A vector whose elements are the `parts` of a file, each with at most `capacity` entries."""

    entries: Entries
    parts: Sequence[Any]
    capacity: int
    reading_bytes: int

    def __post_init__(self) -> None:
        self.shape, self.dtype = (len(self.parts),), self.entries.dtype
        self.location, self.label = self.entries.location, self.entries.label

    def fingerprint(self) -> str:
        return self.entries.fingerprint()

    def fetched_bytes(self, region: Region) -> int:
        size = sum(x.itemsize for x in list_dtypes(self.entries.shape, self.dtype).values())
        return len(region[0]) * size * self.entries.count // len(self.parts)

    def read(self, region: Region, out: Any = None) -> tuple[Triplets | None, int]:
        """Return a part's sorted entries, or None if they are too many, and how many it lists."""
        listed = 0

        def follow() -> Iterator[Triplets]:
            nonlocal listed
            for batch in self.entries.batches(self.reading_bytes, self.parts[region[0].start]):
                listed += self.entries.count_listed(batch)
                yield batch

        return sort_batches(
            follow(), self.entries.shape, self.dtype, self.label, self.capacity
        ), listed


@node
class PartitionedEntries(RecordStage):
    """A chunk's triplets, and the first columns and the `sizes` of their occupied `strips`.

    A `sample` of one entry in `step`, and the occupied `blocks` of rows, serve to choose the tiles.
    `listed` is empty if the part had too many entries.
    """

    chunks: Leaf
    strips: Grid
    step: int
    name = "partition_entries"
    estimated = True

    def __post_init__(self) -> None:
        source = cast(ChunkSource, self.chunks.source)
        self._size = size = source.capacity
        self._most_bytes = (
            size * sorting_bytes(source.dtype) + source.reading_bytes + source.entries.overhead
        )
        strips = min(size, self.strips.counts[1])
        blocks = min(size, ceil_div(self.strips.shape[0], BLOCK_ROWS))
        small = {"listed": 1, "sample": 2 * ceil_div(size, self.step), "blocks": blocks}
        small |= {"strips": strips, "sizes": strips}
        dtypes = list_dtypes(self.strips.shape, source.dtype)
        bounds = [[*small.values(), size, size, size]] * self.chunks.size
        estimates = np.full(len(bounds), source.fetched_bytes((range(1),)))
        self.set_fields(dict.fromkeys(small, "i8") | dtypes, bounds, estimates=estimates)
        self.set_layout(
            replace(self.layout, slab=(max(_LEAST_SLAB_BYTES, self.tile_bytes // 256),))
        )

    def reads(self, coord: Coord) -> Reads:
        return [Read(self.chunks, self.layout.grid.region(coord))]

    def work(self, coord: Coord) -> Work:
        return Work(self._size, 100 * cost.SIMPLE)

    def working_bytes(self) -> int:
        # The record and the buffers that write it take the place of the sort's temporaries.
        return max(0, self._most_bytes - self.tile_bytes - min(self.tile_bytes, 2**20))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        found, listed = next(reader)
        if found is None:
            return dict.fromkeys(get_fields(self).dtypes, ())
        return partition_chunk(found, self.strips, self.step, coord[0], [listed])


def partition_chunk(
    found: Triplets, grid: Grid, step: int, position: int, listed: Sequence[int]
) -> dict[str, Any]:
    """Return the record of the sorted chunk at `position`, for the strips of `grid`."""
    blocks, _ = _count_equal(found.rows // BLOCK_ROWS)
    strips = _find_spans(grid, 1, found.columns)
    if strips.any():
        # NumPy sorts types of up to 16 bits by radix, in linear time.
        strips = strips.astype(np.min_scalar_type(strips.max()))
        order = np.argsort(strips, kind="stable")
        found, strips = taken(found, order), strips[order]
    strips, sizes = _count_equal(strips)
    # With one first place for all, similar chunks would all give the same rows.
    some = slice(int(position * _GOLDEN_RATIO % 1 * step), None, step)
    sample = np.stack([found.rows[some], found.columns[some]], 1).reshape(-1)
    notes = {"sample": sample, "blocks": blocks, "strips": grid.edges(1)[strips], "sizes": sizes}
    return found._asdict() | notes | {"listed": listed}


def _find_spans(grid: Grid, axis: int, indices: np.ndarray) -> np.ndarray:
    if grid.counts[axis] == 1:
        return np.zeros(len(indices), np.intp)
    return grid.edges(axis)[1:-1].astype(indices.dtype).searchsorted(indices, "right")


def _count_equal(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct elements of a sorted vector, and how often each occurs."""
    firsts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)])
    return ordered[firsts], np.diff(firsts, append=len(ordered))


@node
class EntryCounts(RecordStage):
    """The `tiles` of `grid` to which a chunk gives entries, and the `counts` of those."""

    chunks: Leaf
    grid: Grid
    capacity: int
    name = "count_entries"
    estimated = True

    def __post_init__(self) -> None:
        self.tiles_per_task = min(8, ceil_div(self.chunks.size, 16))
        most = min(self.capacity, self.grid.counts[0] * self.grid.counts[1])
        self.set_fields({"tiles": "i8", "counts": "i8"}, [[most, most]] * self.chunks.size)

    def reads(self, coord: Coord) -> Reads:
        return [FieldRead(self.chunks, coord[0], dict.fromkeys(("strips", "sizes", "rows")))]

    def work(self, coord: Coord) -> Work:
        return Work(self.capacity, 4 * cost.SIMPLE)

    def working_bytes(self) -> int:
        return 48 * self.capacity + count_slab_bytes(self.chunks)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        strips, sizes, rows = next(reader)
        tiles = _find_spans(self.grid, 0, rows)
        tiles += np.repeat(_find_spans(self.grid, 1, strips) * self.grid.counts[0], sizes)
        return dict(zip(("tiles", "counts"), _count_equal(tiles), strict=True))


@node
class CollectedEntries(Stage):
    """The imported matrix. `numbers` has the tile of each bucket of the `exchange`."""

    chunks: Leaf
    exchange: Exchange
    numbers: np.ndarray
    label: str
    layout: Layout
    capacity: int
    name = "collect_entries"
    estimated = True

    def __post_init__(self) -> None:
        self.set_layout(self.layout)

    def _find_buckets(self, coord: Coord) -> range:
        """Return a tile's bucket, or none if it has no entries."""
        number = coord[1] * self.layout.grid.counts[0] + coord[0]
        return range(*self.numbers.searchsorted([number, number + 1]))

    def reads(self, coord: Coord) -> Reads:
        # A tile has at most 7/8 of the capacity once duplicates are summed.
        widths = dict.fromkeys(Triplets._fields, 1)
        for at in self._find_buckets(coord):
            yield from self.exchange.declare(self.chunks, at, widths, most=self.capacity // 8)

    def work(self, coord: Coord) -> Work:
        return Work(int(self.exchange.sizes[self._find_buckets(coord)].sum()), 20 * cost.SIMPLE)

    def working_bytes(self) -> int:
        size = min(self.capacity, int(self.exchange.sizes.max(initial=0)))
        return size * sorting_bytes(self.dtype) + count_slab_bytes(self.chunks)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region, buckets = self.layout.grid.region(coord), self._find_buckets(coord)
        size = min(self.capacity, int(self.exchange.sizes[buckets].sum()))
        found = sort_batches(map(Triplets._make, reader), self.shape, self.dtype, self.label, size)
        assert found is not None, "the tile was counted"
        found.rows[...] -= region[0].start
        found.columns[...] -= region[1].start
        if self.sparse:
            return as_csr(found, extent(region))
        out[...] = 0
        out[found.rows, found.columns] = found.values
        return out
