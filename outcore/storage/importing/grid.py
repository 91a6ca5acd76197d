"""Choosing tiles for sorted triplets on disk, and fetching the triplets tile by tile."""

from __future__ import annotations

import math
from bisect import bisect_right, insort
from collections.abc import Generator

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import MAX_SPARSE_EDGE, Pattern, subdivide
from outcore.base.regions import Coord, Grid, ceil_div, shift
from outcore.storage.importing.sort import taken
from outcore.storage.importing.spill import Spill, steps
from outcore.storage.source import Triplets

# Up to this width, whole rows in one tile make the products with a dense matrix cheapest.
_NARROW = 8192
# A tile stores an offset for each row, so a longer run of empty rows is left out of it.
_LONGEST_GAP = 2**14
_SAMPLE = 2**16


def sparse_grid(spill: Spill, most: int, max_tile: int | None, capacity: int) -> Grid:
    """A grid in which no tile has more than `most` entries."""
    height, width = spill.shape
    if not height or not width:
        return Grid(spill.shape, tuple(subdivide([0][:n], n, MAX_SPARSE_EDGE) for n in spill.shape))
    columns = list(subdivide(_balance_columns(spill, most, capacity), width, max_tile or width))
    _split_long_rows(spill, columns, most, capacity)
    tallest = min(max_tile or height, MAX_SPARSE_EDGE)
    rows = _choose_row_starts(spill, np.array(columns), most, tallest, capacity)
    return Grid(spill.shape, (subdivide(rows, height, tallest), tuple(columns)))


def _balance_columns(spill: Spill, most: int, capacity: int) -> list[int]:
    """Choose column starts that share the entries equally and make the tiles about square."""
    height, width = spill.shape
    tiles = ceil_div(spill.size, most)
    across = min(round(math.sqrt(tiles * width / height)), tiles)
    if width <= _NARROW or across <= 1:
        return [0]
    random, share = np.random.default_rng(0), min(1.0, _SAMPLE / spill.size)
    sample = np.concatenate(
        [
            random.choice(spill.columns.read(span), math.ceil(share * len(span)))
            for span in steps(range(spill.size), capacity)
        ]
    )
    sample.sort()
    return sorted({0, *sample[np.arange(1, across) * len(sample) // across].tolist()})


def _split_long_rows(spill: Spill, starts: list[int], most: int, capacity: int) -> None:
    """Add column starts until no row has more than `most` entries in one tile."""
    half = ceil_div(most, 2)
    for span in steps(range(max(0, spill.size - most)), capacity):
        # A tile's row is too long exactly if it holds two entries that are `most` places apart.
        far = shift(span, most)
        suspects = np.flatnonzero(spill.rows.read(span) == spill.rows.read(far))
        if not suspects.size:
            continue
        low, high = spill.columns.read(span), spill.columns.read(far)
        edges = np.array(starts)
        suspects = suspects[_tile_of(low[suspects], edges) == _tile_of(high[suspects], edges)]
        position = 0
        while position < len(suspects):
            entry = int(suspects[position])
            if bisect_right(starts, int(low[entry])) == bisect_right(starts, int(high[entry])):
                insort(starts, spill.columns[span.start + entry + half])
                position = int(suspects.searchsorted(entry + half))
            else:
                position += 1


def _choose_row_starts(
    spill: Spill, columns: np.ndarray, most: int, tallest: int, capacity: int
) -> list[int]:
    starts, position = [0], 0
    while position < spill.size:
        if spill.rows[position] - starts[-1] >= min(_LONGEST_GAP, tallest):
            starts.append(spill.rows[position])
        rows = range(starts[-1], min(starts[-1] + tallest, spill.shape[0]))
        stop = _find_band_stop(spill, rows, spill.row_span(rows, position), columns, most, capacity)
        starts.append(stop)
        position = spill.row_span(range(rows.start, stop), position).stop
    return [start for start in starts if start < spill.shape[0]]


def _find_band_stop(
    spill: Spill, rows: range, span: range, columns: np.ndarray, most: int, capacity: int
) -> int:
    """The first of `rows` that would overfill a tile, or that starts a long gap."""
    room = np.full(len(columns), most)
    last, step = rows.start, 512
    while span:
        step = min(2 * step, capacity)  # Doubling keeps the work in proportion to the band.
        part, span = span[:step], span[step:]
        found, tiles = spill.rows.read(part), _tile_of(spill.columns.read(part), columns)
        counts = np.bincount(tiles, minlength=len(columns))
        stops = []
        if (full := np.flatnonzero(counts > room)).size:
            surplus = _order_by_tile(tiles, len(columns))[(counts.cumsum() - counts + room)[full]]
            stops.append(int(found[surplus.min()]))
        if (gaps := np.flatnonzero(np.diff(found, prepend=last) > _LONGEST_GAP)).size:
            stops.append(int(found[gaps[0] - 1] if gaps[0] else last) + 1)
        if stops:
            return min(stops)
        room -= counts
        last = int(found[-1])
    return last + 1 if rows.stop - last > _LONGEST_GAP else rows.stop


def _tile_of(columns: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return starts[1:].searchsorted(columns, "right")


def _order_by_tile(tiles: np.ndarray, count: int) -> np.ndarray:
    # NumPy sorts types of up to 16 bits by radix, in linear time.
    return np.argsort(tiles.astype(np.min_scalar_type(count)), kind="stable")


def count_tiles(spill: Spill, grid: Grid, capacity: int) -> Pattern:
    """The exact number of entries in each tile."""
    rows, columns = grid.edges(0)[:-1], grid.edges(1)[:-1]
    found = [np.empty((2, 0), np.int64)]
    for span in steps(range(spill.size), capacity):
        tiles = _tile_of(spill.rows.read(span), rows) * len(columns)
        tiles += _tile_of(spill.columns.read(span), columns)
        found.append(np.array(np.unique(tiles, return_counts=True)))
    tiles, counts = np.concatenate(found, axis=1)
    positions = np.divmod(tiles, max(1, len(columns)))
    return Pattern.of(grid, sp.coo_array((counts, positions), shape=grid.counts))


def tile_entries(
    spill: Spill, pattern: Pattern, capacity: int
) -> Generator[tuple[Coord, Triplets]]:
    """Each occupied tile's entries, in canonical order and counted from the tile's corner."""
    grid, table, position = pattern.grid, pattern.counts, 0
    columns = grid.edges(1)[:-1]
    with spill.empty_like() as grouped:
        for i in np.flatnonzero(np.diff(table.indptr)).tolist():
            stored = slice(table.indptr[i], table.indptr[i + 1])
            across, counts = table.indices[stored], table.data[stored].astype(np.int64)
            band = range(position, position + int(counts.sum()))
            position, holder, first = band.stop, spill, band.start
            if len(across) > 1:
                _group_band(spill, band, columns[across], counts, grouped, capacity)
                holder, first = grouped, 0
            for j, count in zip(across.tolist(), counts.tolist(), strict=True):
                tile = holder.read(range(first, first + count))
                tile.rows[...] -= grid.starts[0][i]
                tile.columns[...] -= grid.starts[1][j]
                first += count
                yield (i, j), tile


def _group_band(
    spill: Spill, band: range, starts: np.ndarray, counts: np.ndarray, out: Spill, capacity: int
) -> None:
    """Copy a row of tiles, which may be larger than memory, so that each tile is contiguous."""
    positions = counts.cumsum() - counts
    for span in steps(band, capacity):
        block = spill.read(span)
        tiles = _tile_of(block.columns, starts)
        block = taken(block, _order_by_tile(tiles, len(starts)))
        sizes, first = np.bincount(tiles, minlength=len(starts)), 0
        for tile in np.flatnonzero(sizes):
            out.write(int(positions[tile]), taken(block, slice(first, first + sizes[tile])))
            first += sizes[tile]
        positions += sizes
