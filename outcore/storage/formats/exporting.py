"""Reading a matrix as batches of entries, for the formats that list entries in order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from outcore.base.dtypes import widen
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Region, band, boxes, ceil_div, whole
from outcore.storage.source import Source, Triplets
from outcore.storage.triplets.sort import capacity_of
from outcore.storage.triplets.spill import steps


def entry_capacity(source: Source, memory: int, target: str) -> int:
    """Return how many entries an export to the format `target` may hold at once."""
    if len(source.shape) != 2:
        raise InvalidArgumentError(
            f"{target} holds a matrix, and this tensor has shape {source.shape}; reshape it to "
            "two dimensions, or save it as .zarr"
        )
    return capacity_of(max(memory - source.overhead, memory // 4) // 3, widen(source.dtype))


def read_entries(source: Source, capacity: int) -> Iterator[Triplets]:
    """Yield the stored entries, at most `capacity` at a time. A dense source's zeros are left out.

    A sparse product that fills in is stored dense, so every sparse format must take both kinds.
    """
    return (_read_stored if source.sparse else _read_non_zeros)(source, capacity)


def _read_non_zeros(source: Source, capacity: int) -> Iterator[Triplets]:
    for region, block in read_dense_blocks(source, capacity):
        rows, columns = np.nonzero(block)
        yield place_entries(region, rows, columns, block[rows, columns])


def _read_stored(source: Source, capacity: int) -> Iterator[Triplets]:
    pattern = source.pattern
    assert pattern is not None, "a sparse source has a pattern"
    for coord in pattern.occupied():
        tile_rows, columns = pattern.grid.region(coord)
        parts = ceil_div(pattern.count(coord), capacity)
        for rows in steps(tile_rows, ceil_div(len(tile_rows), parts)):
            block = source.read((rows, columns)).tocoo(copy=False)
            for span in steps(range(block.nnz), capacity):
                part = slice(span.start, span.stop)
                yield place_entries(
                    (rows, columns), block.row[part], block.col[part], block.data[part]
                )


def read_dense_blocks(source: Source, capacity: int) -> Iterator[tuple[Region, np.ndarray]]:
    """Yield blocks of at most `capacity` elements, without fetching any chunk twice."""
    for region in boxes(whole(source.shape), band(source.shape, capacity, source.grain)):
        block = source.read(region)
        for rows, columns in boxes(whole(block.shape), band(block.shape, capacity)):
            part = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
            place = region[0][part[0]], region[1][part[1]]
            yield place, block[part].astype(widen(source.dtype), copy=False)


def place_entries(
    region: Region, rows: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> Triplets:
    """Shift a block's entries to the place of its `region` in the matrix."""
    return Triplets(rows + np.int64(region[0].start), columns + np.int64(region[1].start), values)
