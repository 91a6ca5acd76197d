"""Turning a file that can only be read from start to end into tiles, or into an array."""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import BudgetError, InvalidArgumentError
from outcore.base.regions import Grid, Shape, ceil_div, extent
from outcore.base.units import KiB, MiB, format_bytes
from outcore.storage.files.location import Location
from outcore.storage.importing.grid import count_tiles, sparse_grid, tile_entries
from outcore.storage.importing.sort import (
    canonical,
    capacity_of,
    sort_on_disk,
    sorting_bytes,
    taken,
)
from outcore.storage.importing.spill import Spill
from outcore.storage.source import Entries, Triplets
from outcore.storage.tiles import metadata
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import index_dtype
from outcore.storage.tiles.store import TileStore

_MOST_TILES_ALONG = 2**20
# Chunks smaller than this are never refused, because no budget is that precise.
_NEGLIGIBLE = 16 * MiB


def import_entries(
    entries: Entries, folder: Location, job: str, memory: int, most: int, max_tile: int | None
) -> TileStore:
    """Write `entries` as a finished store, growing this process by at most `memory` bytes.

    No sparse tile has more than `most` entries, and no tile an edge longer than `max_tile`. The
    store's notes record `memory` and `most`, since the same two give the same tiles again.
    """
    _check_feasible(entries, memory, max_tile)
    free = max(memory - entries.overhead, memory // 4)
    # A quarter is for the reader, and a quarter for what the allocator does not hand back.
    capacity = capacity_of(free // 2, entries.dtype)
    folder.make_folder()
    scratch = folder.path if folder.is_local else None
    with sort_on_disk(
        entries.batches(free // 4), entries.shape, entries.dtype, scratch, capacity, entries.label
    ) as spill:
        if entries.sparse:
            grid = sparse_grid(spill, max(1, min(most, capacity)), max_tile, capacity)
            store = _write_sparse(spill, grid, folder, job, capacity)
        else:
            grid = _choose_dense_grid(entries.shape, capacity, max_tile)
            store = _write_dense(spill, grid, folder, job, capacity)
    return metadata.finish(store, {"made_for": [memory, most]})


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


def _write_sparse(spill: Spill, grid: Grid, folder: Location, job: str, capacity: int) -> TileStore:
    pattern = count_tiles(spill, grid, capacity)
    store = metadata.new_store(folder, Layout(grid, spill.dtype, True, pattern), job)
    store.prepare()
    for coord, tile in tile_entries(spill, pattern, capacity):
        store.write(coord, _as_csr(tile, extent(grid.region(coord))))
    return store


def _choose_dense_grid(shape: Shape, capacity: int, max_tile: int | None) -> Grid:
    height, width = shape
    edge = 2 ** int(math.log2(capacity) / 2)
    tile = edge * edge // max(1, min(width, edge)), edge * edge // max(1, min(height, edge))
    return Grid.regular(shape, [min(size, max_tile or size) for size in tile])


def _write_dense(spill: Spill, grid: Grid, folder: Location, job: str, capacity: int) -> TileStore:
    pattern = count_tiles(spill, grid, capacity)
    store = metadata.new_store(folder, Layout(grid, spill.dtype), job)
    store.prepare()
    occupied = tile_entries(spill, pattern, capacity)
    for coord in grid.coords():
        block = np.zeros(extent(grid.region(coord)), spill.dtype)
        if pattern.count(coord):
            _, tile = next(occupied)
            block[tile.rows, tile.columns] = tile.values
        store.write(coord, block)
    occupied.close()
    return store


def _as_csr(triplets: Triplets, shape: Shape) -> sp.csr_array:
    width = index_dtype(max(*shape, len(triplets.rows)))
    offsets = np.zeros(shape[0] + 1, width)
    np.add.at(offsets[1:], triplets.rows, width.type(1))
    np.cumsum(offsets, out=offsets)
    columns = triplets.columns.astype(width, copy=False)
    return sp.csr_array((triplets.values, columns, offsets), shape=shape)


def load_entries(entries: Entries) -> np.ndarray | sp.csr_array:
    """Load the whole matrix. If it is sparse, its indices are sorted and unique."""
    batches = entries.batches(_reading_bytes(entries))
    if not entries.sparse:
        dense = np.zeros(entries.shape, entries.dtype)
        for batch in batches:  # A dense file gives each element at most once.
            dense[batch.rows, batch.columns] = batch.values
        return dense
    dtypes = *map(index_dtype, entries.shape), entries.dtype
    found, size = Triplets(*(np.empty(entries.count, dtype) for dtype in dtypes)), 0
    for batch in batches:
        for array, items in zip(found, batch, strict=True):
            array[size : size + len(items)] = items
        size += len(batch.rows)
    found = canonical(taken(found, slice(size)), entries.shape, entries.label)
    return _as_csr(found, entries.shape)


def load_arrays(entries: Entries) -> dict[str, np.ndarray]:
    """The whole matrix as named arrays, in which form it can be kept."""
    matrix = load_entries(entries)
    if isinstance(matrix, np.ndarray):
        return {"values": matrix}
    return {"values": matrix.data, "columns": matrix.indices, "offsets": matrix.indptr}


def loaded_bytes(entries: Entries) -> int:
    """The peak memory of `load_entries`."""
    reading = _reading_bytes(entries) + entries.overhead
    if not entries.sparse:
        return reading + math.prod(entries.shape) * entries.dtype.itemsize
    offsets = (entries.shape[0] + 1) * index_dtype(max(*entries.shape, entries.count)).itemsize
    return reading + entries.count * sorting_bytes(entries.dtype) + offsets


def _reading_bytes(entries: Entries) -> int:
    return min(256 * KiB + 64 * entries.count, 8 * MiB)
