"""Sparse tiles. Each is a CSR matrix (offsets, column indices, values) packed into one shard."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from outcore.base import buffers
from outcore.base.errors import InvalidArgumentError
from outcore.base.pattern import Pattern
from outcore.base.regions import (
    Coord,
    Region,
    Shape,
    extent,
    index,
    meet,
    overlap,
    shift,
)
from outcore.storage.files.location import Location
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.packed import PackedStore

_OFFSET = np.dtype("<i4")


def index_dtype(size: int) -> np.dtype:
    """Return the narrowest dtype that SciPy takes for indices up to `size`."""
    return np.dtype("<i4" if size < 2**31 else "<i8")


def csr_bytes(shape: tuple[int, ...], entries: int, dtype: np.dtype) -> int:
    """Return the bytes of the three vectors of a CSR matrix."""
    width = index_dtype(max(*shape, entries)).itemsize
    return (shape[0] + 1) * width + entries * (width + dtype.itemsize)


def view_as_csr(vectors: Sequence[np.ndarray], shape: Shape) -> sp.csr_array:
    """Wrap vectors as a matrix. SciPy's constructor would copy those that view a larger array."""
    values, columns, offsets = vectors
    block = sp.csr_array(shape, dtype=values.dtype)
    width = np.result_type(block.indptr, columns, offsets)
    block.data = values
    block.indices, block.indptr = (
        columns.astype(width, copy=False),
        offsets.astype(width, copy=False),
    )
    return block


class SparseStore(PackedStore):
    """The three vectors of a tile need no header, since the offsets give the others' length."""

    pattern: Pattern

    def __init__(
        self, location: Location, layout: Layout, job: str, packing: tuple[int, int] | None = None
    ) -> None:
        assert layout.pattern is not None
        if layout.pattern.most >= 2**31:
            raise InvalidArgumentError(f"{location}: a sparse tile holds at most 2**31 - 1 entries")
        largest = csr_bytes(layout.grid.tile, layout.pattern.most, layout.dtype)
        super().__init__(location, layout, job, largest, packing)
        self._is_finished = packing is not None  # Any program may have written such a store.

    @property
    def grain(self) -> Shape:
        return 1, self.layout.grid.tile[1]

    def _packed_bytes(self, coord: Coord) -> int:
        height, width = extent(self.layout.grid.region(coord))
        entry = index_dtype(width).itemsize + self.dtype.itemsize
        return (height + 1) * _OFFSET.itemsize + self.pattern.count(coord) * entry

    def fetched_bytes(self, region: Region) -> int:
        total = 0
        for coord in self.layout.tiles(region):
            rows = self.layout.grid.span(0, coord[0])
            total += self._packed_bytes(coord) * len(meet(rows, region[0])) // len(rows)
        return total

    def entries_in(self, coord: Coord) -> int:
        """Return how many entries a committed tile really has."""
        height = len(self.layout.grid.span(0, coord[0]))
        with self._shard(coord) as shard:
            return int(self._read_vector(shard, 0, range(height, height + 1), _OFFSET)[0])

    def read_offsets(self, coord: Coord) -> np.ndarray:
        """Return how many entries of a committed tile come before each row, and then the total."""
        height = len(self.layout.grid.span(0, coord[0]))
        with self._shard(coord) as shard:
            return self._read_vector(shard, 0, range(height + 1), _OFFSET)

    def read(self, region: Region, out: np.ndarray | None = None) -> sp.csr_array:
        parts = []
        for coord in self.layout.tiles(region):
            part = overlap(region, self.layout.grid.region(coord))
            parts.append((part, self._read_part(coord, part)))
        return assemble(region, parts, self.dtype)

    def _read_part(self, coord: Coord, part: Region) -> sp.csr_array:
        tile = self.layout.grid.region(coord)
        rows = shift(part[0], -tile[0].start)
        vectors = self._read_all(coord) if part[0] == tile[0] else self._read_rows(coord, rows)
        if self._is_finished:  # Compiled loops follow the indices without looking.
            self._check_indices(coord, vectors[1], vectors[2], len(tile[1]))
        block = view_as_csr(vectors, (len(rows), len(tile[1])))
        return block if part[1] == tile[1] else block[:, index(part, tile)[1]]

    def _check_indices(
        self, coord: Coord, columns: np.ndarray, offsets: np.ndarray, width: int
    ) -> None:
        if offsets[0] or (offsets[1:] < offsets[:-1]).any():
            raise self._describe_nonsense(coord, "an offset")
        if columns.size and columns.view(f"<u{columns.itemsize}").max() >= width:
            raise self._describe_nonsense(coord, "a column")

    def _read_rows(self, coord: Coord, rows: range) -> Sequence[np.ndarray]:
        height, width = extent(self.layout.grid.region(coord))
        column_type = index_dtype(width)
        with self._shard(coord) as shard:
            offsets = self._read_vector(shard, 0, range(rows.start, rows.stop + 1), _OFFSET)
            last = range(height, height + 1)
            total = (
                offsets[-1]
                if rows.stop == height
                else self._read_vector(shard, 0, last, _OFFSET)[0]
            )
            if not 0 <= offsets[0] <= offsets[-1] <= total <= self.pattern.count(coord):
                raise self._describe_nonsense(coord, "an offset")
            taken, start = range(offsets[0], offsets[-1]), (height + 1) * _OFFSET.itemsize
            columns = self._read_vector(shard, start, taken, column_type)
            start += int(total) * column_type.itemsize
            values = self._read_vector(shard, start, taken, self.dtype)
        return values, columns, offsets - offsets[0]

    def _read_all(self, coord: Coord) -> Sequence[np.ndarray]:
        """Read a tile into one buffer, so that no slab is fetched twice."""
        height, width = extent(self.layout.grid.region(coord))
        column_type, size = index_dtype(width), self._packed_bytes(coord)
        start = (height + 1) * _OFFSET.itemsize
        # The vectors are not padded. This lead aligns the values if the tile is as full as planned.
        lead = -(size - self.pattern.count(coord) * self.dtype.itemsize) % 8
        packed = buffers.empty((lead + size,), np.uint8)[lead:]
        with self._shard(coord) as shard:
            step, count = self.slab_bytes, len(shard.stored_slots())
            views = [packed[slot * step : (slot + 1) * step] for slot in range(count)]
            targets = [view if len(view) == step else None for view in views]
            for view, data in zip(views, shard.slabs(range(count), targets), strict=True):
                if data is not view:
                    view[...] = data[: len(view)]
        offsets = packed[:start].view(_OFFSET)
        middle = start + int(offsets[-1]) * column_type.itemsize
        stop = middle + int(offsets[-1]) * self.dtype.itemsize
        if not start <= stop <= min(size, count * step):  # It is not the tile of the pattern.
            return self._read_rows(coord, range(height))
        vectors = packed[middle:stop].view(self.dtype), packed[start:middle].view(column_type)
        return [np.require(vector, requirements="A") for vector in (*vectors, offsets)]

    def _vectors(self, coord: Coord, block: sp.sparray) -> Sequence[np.ndarray]:
        block = block.tocsr()
        if not block.has_canonical_format or block.nnz > self.pattern.count(coord):
            raise AssertionError(f"tile {coord} is not canonical, or exceeds its planned size")
        return (
            block.indptr.astype(_OFFSET, copy=False),
            block.indices.astype(index_dtype(block.shape[1]), copy=False),
            block.data.astype(self.dtype, copy=False),
        )


def assemble(
    region: Region, parts: Sequence[tuple[Region, sp.sparray]], dtype: np.dtype
) -> sp.csr_array:
    """Make one CSR matrix for `region` from blocks that cover disjoint parts of it."""
    if len(parts) == 1 and parts[0][0] == region:
        return parts[0][1].tocsr()
    if not parts:
        return sp.csr_array(extent(region), dtype=dtype)
    total = sum(block.nnz for _, block in parts)
    width = index_dtype(max(*extent(region), total))
    if all(part[1] == region[1] for part, _ in parts):
        return _stack_bands(region, sorted(parts, key=lambda each: each[0][0].start), width, dtype)
    rows, columns, values = np.empty(total, width), np.empty(total, width), np.empty(total, dtype)
    first = 0
    for part, block in parts:
        entries, taken = block.tocoo(copy=False), slice(first, first + block.nnz)
        rows[taken], columns[taken], values[taken] = entries.row, entries.col, entries.data
        rows[taken] += part[0].start - region[0].start
        columns[taken] += part[1].start - region[1].start
        first += block.nnz
    return sp.csr_array((values, (rows, columns)), shape=extent(region))


def _stack_bands(
    region: Region, bands: list[tuple[Region, sp.sparray]], width: np.dtype, dtype: np.dtype
) -> sp.csr_array:
    blocks, offsets = [block.tocsr() for _, block in bands], np.zeros(len(region[0]) + 1, width)
    for (part, _), block in zip(bands, blocks, strict=True):
        offsets[1:][index(part, region)[0]] = np.diff(block.indptr)
    values = np.concatenate([block.data for block in blocks], dtype=dtype)
    columns = np.concatenate([block.indices for block in blocks], dtype=width)
    return sp.csr_array((values, columns, np.cumsum(offsets, out=offsets)), shape=extent(region))
