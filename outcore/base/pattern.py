"""Which tiles of a matrix are zero, and how many entries the others can hold."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import scipy.sparse as sp

from outcore.base.regions import Coord, Grid, Region, ceil_div, meet, whole

# A sparse tile carries one offset a row, however few entries it has.
MAX_SPARSE_EDGE = 2**20


@dataclass(frozen=True, eq=False)
class Pattern:
    """An upper bound on the non-zeros in each tile of a tensor's last two axes."""

    grid: Grid
    counts: sp.csr_array

    @classmethod
    def of(cls, grid: Grid, counts: sp.sparray | np.ndarray) -> Pattern:
        """Tidy `counts`, capping each at its tile's area."""
        entries = sp.coo_array(sp.csr_array(counts, dtype=np.float64))
        heights, widths = (np.diff(grid.edges(axis)).astype(np.float64) for axis in (0, 1))
        entries.data = np.minimum(entries.data, heights[entries.row] * widths[entries.col])
        entries.eliminate_zeros()
        return cls(grid, entries.tocsr())

    @classmethod
    def filled(cls, grid: Grid, occupied: sp.sparray | np.ndarray) -> Pattern:
        """The pattern in which every tile marked in `occupied` is full."""
        return cls.of(grid, sp.csr_array(occupied, dtype=bool) * 1e300)

    @cached_property
    def total(self) -> int:
        """The most non-zeros in one whole matrix."""
        return int(self.counts.sum())

    @property
    def most(self) -> int:
        """The most non-zeros in any one tile."""
        return int(self.counts.data.max(initial=0))

    @cached_property
    def T(self) -> Pattern:
        """The pattern of the transposed matrix."""
        return Pattern(self.grid.select((1, 0)), self.counts.T.tocsr())

    @cached_property
    def _lists(self) -> tuple[list[int], list[int]]:
        return self.counts.indptr.tolist(), self.counts.indices.tolist()

    def _positions(self, i: int, columns: range) -> range:
        offsets, indices = self._lists
        first = bisect_left(indices, columns.start, offsets[i], offsets[i + 1])
        return range(first, bisect_left(indices, columns.stop, first, offsets[i + 1]))

    def row(self, i: int, columns: range | None = None) -> list[int]:
        """The columns of the occupied tiles in tile row `i`."""
        found = self._positions(i, range(self.counts.shape[1]) if columns is None else columns)
        return self._lists[1][found.start : found.stop]

    def count(self, coord: Coord) -> int:
        """Return the most non-zeros in the tile at `coord`."""
        found = self._positions(coord[-2], range(coord[-1], coord[-1] + 1))
        return int(self.counts.data[found.start]) if found else 0

    def occupied(self, region: Region | None = None) -> list[Coord]:
        """The occupied tiles that overlap `region`."""
        rows, columns = self.grid.touching((region or whole(self.grid.shape))[-2:])
        return [(i, j) for i in rows for j in self.row(i, columns)]

    def list_runs(self, rows: range) -> list[range]:
        """The longest runs of columns in which the tiles that overlap `rows` are not all empty."""
        if rows not in self._runs:
            is_used = np.zeros(self.counts.shape[1] + 2, bool)
            for i in self.grid.touching((rows, range(self.grid.shape[1])))[0]:
                is_used[np.array(self.row(i), int) + 1] = True
            ends = self.grid.edges(1)[np.flatnonzero(np.diff(is_used))].tolist()
            self._runs[rows] = list(map(range, ends[::2], ends[1::2]))
        return self._runs[rows]

    @cached_property
    def _runs(self) -> dict[range, list[range]]:
        return {}

    def cut_occupied(self, region: Region) -> Iterator[Region]:
        """Cover what is occupied of a matrix's `region` with a few boxes, cut at tiles' edges."""
        (rows, columns), span = self.grid.touching(region[-2:]), self.grid.span
        for used, alike in groupby(rows, lambda i: self.row(i, columns)):
            group = list(alike)
            band = meet(region[-2], range(span(0, group[0]).start, span(0, group[-1]).stop))
            is_run = bool(used) and used[-1] - used[0] < len(used)
            for first, last in [(used[0], used[-1])] if is_run else zip(used, used, strict=True):
                yield band, meet(region[-1], range(span(1, first).start, span(1, last).stop))

    def fills(self, region: Region) -> bool:
        """Whether every tile that overlaps `region` is occupied."""
        rows, columns = self.grid.touching(region[-2:])
        return all(len(self._positions(i, columns)) == len(columns) for i in rows)

    def misses(self, region: Region) -> bool:
        """Whether `region` is known to be all zeros."""
        rows, columns = self.grid.touching(region[-2:])
        return not any(self._positions(i, columns) for i in rows)

    def bound(self, region: Region) -> int:
        """The most non-zeros that one matrix can have in `region`."""
        rows, columns = region[-2:]
        return sum(
            min(
                self.count((i, j)),
                len(meet(rows, self.grid.span(0, i))) * len(meet(columns, self.grid.span(1, j))),
            )
            for i, j in self.occupied(region)
        )

    def regrid(self, grid: Grid) -> Pattern:
        """Return the same bounds for another tiling of the same matrix."""
        rows, columns = (count_overlaps(grid.edges(a), self.grid.edges(a)) > 0 for a in (0, 1))
        return Pattern.of(grid, rows @ self.counts @ columns.T)

    def slice(self, rows: range, columns: range) -> Pattern:
        """The pattern of `matrix[rows][:, columns]`, for ranges of any step."""
        row_tiles, row_starts = _slice_axis(self.grid.edges(0), rows)
        column_tiles, column_starts = _slice_axis(self.grid.edges(1), columns)
        grid = Grid((len(rows), len(columns)), (row_starts, column_starts))
        return Pattern.of(grid, self.counts[row_tiles][:, column_tiles])

    def __add__(self, other: Pattern) -> Pattern:
        starts = zip(self.grid.starts, other.grid.starts, strict=True)
        grid = Grid(self.grid.shape, tuple(tuple(sorted({*a, *b})) for a, b in starts))
        return Pattern.of(grid, self.regrid(grid).counts + other.regrid(grid).counts)


def subdivide(starts: Sequence[int], size: int, longest: int) -> tuple[int, ...]:
    """Return `starts` with more cuts, so that no span is longer than `longest`."""
    cuts: list[int] = []
    for start, stop in zip(starts, [*starts[1:], size], strict=False):
        cuts.extend(range(start, stop, ceil_div(stop - start, ceil_div(stop - start, longest))))
    return tuple(cuts)


def balanced_starts(cumulative: np.ndarray, most: float, longest: int) -> tuple[int, ...]:
    """Cut rows into runs of at most `longest` rows and, a single row aside, `most` entries.

    `cumulative[i]` is the number of entries before row `i`, as in a CSR matrix's offsets.
    """
    starts, start, rows = [], 0, len(cumulative) - 1
    while start < rows:
        starts.append(start)
        limit = cumulative.dtype.type(min(int(cumulative[start]) + most, int(cumulative[-1])))
        stop = int(np.searchsorted(cumulative, limit, side="right")) - 1
        start = max(start + 1, min(stop, start + longest))
    return tuple(starts)


def count_overlaps(first: np.ndarray, second: np.ndarray) -> sp.csr_array:
    """Return how much each span between the edges `first` shares with each between `second`."""
    cuts = np.union1d(first, second)
    spans = [np.searchsorted(edges, cuts[:-1], side="right") - 1 for edges in (first, second)]
    return sp.csr_array((np.diff(cuts), spans), shape=(len(first) - 1, len(second) - 1))


def _slice_axis(edges: np.ndarray, taken: range) -> tuple[np.ndarray, tuple[int, ...]]:
    """The tiles that `taken` visits, in order, and where each visit starts in the result."""
    tiles = np.arange(len(edges) - 1)
    if taken.step < 0:
        tiles, distance = tiles[::-1], taken.start + 1 - edges[::-1]
    else:
        distance = edges - taken.start
    cuts = np.clip(-(-distance // abs(taken.step)), 0, len(taken))
    visited = np.diff(cuts) > 0
    return tiles[visited], tuple(cuts[:-1][visited].tolist())
