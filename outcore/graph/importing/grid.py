"""Choosing the tiles of an import from samples of its entries."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from outcore.base.pattern import MAX_SPARSE_EDGE, Pattern, subdivide
from outcore.base.regions import Grid, Shape, ceil_div
from outcore.graph.exchange.pieces import choose_splitters

# Up to this width, whole rows in one tile make the products with a dense matrix cheapest.
_NARROW = 8192
# A tile stores an offset for each row, so an empty block of this many rows is left out of it.
BLOCK_ROWS = 2**14


def choose_dense_grid(shape: Shape, most: int, max_tile: int | None) -> Grid:
    """Return a grid of square tiles that have at most `most` elements."""
    height, width = shape
    edge = 2 ** int(math.log2(most) / 2)
    tile = edge * edge // min(width, edge), edge * edge // min(height, edge)
    return Grid.regular(shape, [min(size, max_tile or size) for size in tile])


def count_strips(shape: Shape, count: int, most: int) -> int:
    """Return the number of strips of columns that makes tiles of `most` entries about square."""
    tiles, (height, width) = ceil_div(count, most), shape
    across = min(round(math.sqrt(tiles * width / height)), 2 * tiles)
    return 1 if width <= _NARROW or tiles <= 1 else max(1, across)


def estimate_row_share(sample: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """Estimate the longest row's share of all entries, from the rows and columns at a few places.

    In a file that is in order any row may fill one place, so a row's fullest place does not count.
    """
    shares = defaultdict(list)
    for rows, _ in sample:
        for row, count in zip(*np.unique_counts(rows), strict=True):
            shares[row].append(count / len(rows) / len(sample))
    return max((sum(each) - max(each) for each in shares.values()), default=0)


def add_strips(grid: Grid, starts: np.ndarray) -> Grid:
    """Return `grid` with its columns cut at `starts` too."""
    across = np.union1d(grid.starts[1], starts).tolist()
    return Grid(grid.shape, (grid.starts[0], tuple(across)))


class GrowingStrips:
    """Cuts `grid` into about `count` strips while that many `chunks` are read, one after another.

    A new strip begins beyond all the columns of earlier chunks, so those stay partitioned.
    """

    def __init__(self, grid: Grid, count: int, chunks: int) -> None:
        self.grid, self._count, self._chunks, self._made, self._reach = grid, count, chunks, 1, 0

    def bound(self) -> Grid:
        """Return a grid with at least as many strips as there can be in the end."""
        height, width = self.grid.shape
        return Grid.regular((height, width), (height, width // (self.grid.counts[1] + self._count)))

    def extend(self, position: int, columns: np.ndarray) -> None:
        """Add the strips that are due with the chunk at `position`, which has `columns`."""
        sample = columns[:: len(columns) // 4096 + 1]
        if (sample := sample[sample >= self._reach]).size:
            # The first chunk stands for the whole file, unless that works its way across.
            is_spread = not position and np.ptp(sample) > self.grid.shape[1] // 2
            due = self._count if is_spread else ceil_div(self._count * (position + 1), self._chunks)
            added = choose_splitters(sample[:, None], max(0, due - self._made) + 1)[1:]
            self.grid, self._made = add_strips(self.grid, added), self._made + len(added)
        self._reach = max(self._reach, int(columns.max(initial=-1)) + 1)


def choose_sparse_grid(
    strips: Grid, sample: np.ndarray, step: int, blocks: np.ndarray, most: int, max_tile: int | None
) -> Grid:
    """Cut `strips` into tiles that are very likely to have at most `most` entries.

    `sample` has the row and the column of one entry in `step`, and `blocks` the occupied blocks.
    """
    (height, width), (rows, columns), full = strips.shape, sample.T, most / step
    limit = most if step == 1 else int(max(1, full / 4, full - 4 * math.sqrt(full)))
    # Only a row that would overfill a tile by itself adds splitters to the columns.
    across = _add_splitters(strips.starts[1], width, rows, columns, math.ceil(full))
    if len(across) > strips.counts[1]:  # That takes another round, and one more should do.
        across = _add_splitters(strips.starts[1], width, rows, columns, limit)
    gaps = np.union1d([0], np.setxor1d(blocks, blocks + 1) * BLOCK_ROWS)
    owners = np.array(across).searchsorted(sample[:, 1], "right")
    down = _add_splitters(gaps, height, owners, rows, limit)
    tallest = min(max_tile or height, MAX_SPARSE_EDGE)
    return Grid(strips.shape, (subdivide(down, height, tallest), across))


def _add_splitters(
    starts: Sequence[int] | np.ndarray, size: int, groups: np.ndarray, keys: np.ndarray, limit: int
) -> tuple[int, ...]:
    """Cut an axis further, until each span has one key, or at most `limit` keys of any group."""
    order = np.lexsort((keys, groups))
    groups, keys = groups[order], keys[order]
    # Two keys of one group that are `limit` places apart need a splitter between them.
    is_pair = groups[:-limit] == groups[limit:]
    low, high = keys[:-limit][is_pair], keys[limit:][is_pair]
    starts = np.unique(np.concatenate([starts, low[low == high], low[low == high] + 1]))
    is_uncut = (low < high) & (
        np.searchsorted(starts, low, "right") == np.searchsorted(starts, high, "right")
    )
    order = np.argsort(high[is_uncut])
    low, high = np.maximum.accumulate(low[is_uncut][order]), high[is_uncut][order]
    added = [0]
    while (pair := low.searchsorted(added[-1])) < len(low):
        added.append(high[pair])
    return tuple(np.union1d(starts[starts < size], added).tolist())


def halve_full_tiles(pattern: Pattern, most: int) -> Grid:
    """Halve each tile that has over `most` entries: by rows, or by columns if it has one row."""
    grid, counts = pattern.grid, pattern.counts.tocoo()
    starts = [set(each) for each in grid.starts]
    for coord in np.transpose(counts.coords)[counts.data > most].tolist():
        region = grid.region(tuple(coord))
        axis = int(len(region[0]) == 1)
        starts[axis].add(region[axis][len(region[axis]) // 2])
    return Grid(grid.shape, tuple(tuple(sorted(each)) for each in starts))
