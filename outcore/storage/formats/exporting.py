"""Reading a stored matrix in the order of its rows, for the formats that list entries in order.

Each tile is in order already, so nothing is sorted: a few rows are read from all tiles across.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from outcore.base.dtypes import widen
from outcore.base.pattern import balanced_starts
from outcore.base.regions import Region, align, band, boxes, index, whole
from outcore.base.units import KiB
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import SparseStore, index_dtype
from outcore.storage.tiles.store import TileStore

_THIN_SLAB_BYTES = 64 * KiB
# Larger blocks of a dense matrix would only miss the cache.
_BLOCK_ELEMENTS = 2**18


def thin_slabs(layout: Layout, by_columns: bool) -> Layout:
    """Return `layout` with slabs that let a few rows, or else columns, of a tile be read alone."""
    if layout.slab:
        return layout
    if layout.sparse:
        return replace(layout, slab=(_THIN_SLAB_BYTES,) if layout.grid.counts[1] > 8 else None)
    step, elements = -1 if by_columns else 1, _THIN_SLAB_BYTES // layout.dtype.itemsize
    return replace(layout, slab=band(layout.grid.tile[::step], elements)[::step])


def count_capacity(store: TileStore, memory: int) -> int:
    """Return how many entries an export may hold at once."""
    free = max(memory - store.overhead, memory // 4)
    return max(1024, free // (80 + 8 * widen(store.dtype).itemsize))


def read_dense_rows(
    store: TileStore, capacity: int, transposes: bool = False
) -> Iterator[tuple[Region, np.ndarray]]:
    """Yield blocks in C order, each with its region. They may be those of the transpose."""
    step = -1 if transposes else 1
    shape, grain = store.shape[::step], store.grain[::step]
    height, width = band(shape, min(4 * capacity, max(_BLOCK_ELEMENTS, grain[0] * shape[1])))
    for region in boxes(whole(shape), (align(height, grain[0]), width)):
        block = store.read(region[::step]).transpose((0, 1)[::step])
        for part in boxes(region, band(shape, min(capacity // 2, _BLOCK_ELEMENTS))):
            yield part, block[index(part, region)].astype(widen(store.dtype), copy=False)


def read_sparse_rows(store: TileStore, capacity: int) -> Iterator[tuple[Region, sp.csr_array]]:
    """Yield sparse blocks in C order, each with its region. A dense store's zeros are left out.

    A sparse product that fills in is stored dense, so every sparse format must take both kinds.
    """
    if isinstance(store, SparseStore):
        return ((region, store.read(region)) for region in _cut_rows(store, capacity))
    return ((region, sp.csr_array(block)) for region, block in read_dense_rows(store, capacity))


def _cut_rows(store: SparseStore, capacity: int) -> Iterator[Region]:
    """Yield bands of at most `capacity` entries. A longer row is yielded a tile at a time."""
    grid = store.layout.grid
    for i in range(grid.counts[0]):
        rows, across = grid.span(0, i), store.pattern.row(i)
        before = np.zeros(len(rows) + 1, np.int64)
        for j in across:
            before += store.read_offsets((i, j))
        # Each tile's part of a band has its own offsets.
        starts = balanced_starts(before, capacity, max(1, capacity // max(1, len(across) // 4)))
        for start, stop in pairwise([*starts, len(rows)]):
            is_long = before[stop] - before[start] > capacity
            for columns in pairwise(grid.edges(1).tolist() if is_long else (0, store.shape[1])):
                yield rows[start:stop], range(*columns)


def count_entries(store: TileStore, capacity: int) -> int:
    """Return how many entries `read_sparse_rows` yields."""
    if isinstance(store, SparseStore):
        return sum(map(store.entries_in, store.layout.tiles()))
    return sum(int(np.count_nonzero(block)) for _, block in read_dense_rows(store, capacity))


def describe_csr(store: TileStore, capacity: int) -> dict[str, tuple[int, np.dtype]]:
    """Return the size and the dtype of each vector of the matrix's CSR form."""
    count = count_entries(store, capacity)
    width = index_dtype(max(*store.shape, count))  # SciPy copies indices of two types.
    sizes = (count, widen(store.dtype)), (count, width), (store.shape[0] + 1, width)
    return dict(zip(("data", "indices", "indptr"), sizes, strict=True))


def read_csr(store: TileStore, capacity: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the parts of those vectors, each after its vector's name."""
    done, (height, width) = 0, store.shape
    yield "indptr", np.broadcast_to(0, 1 if width else height + 1)
    for (_, columns), block in read_sparse_rows(store, capacity) if width else ():
        yield "data", block.data
        yield "indices", block.indices + np.int64(columns.start) if columns.start else block.indices
        if columns.stop == width:
            yield "indptr", block.indptr[1:] + np.int64(done)
        done += block.nnz
