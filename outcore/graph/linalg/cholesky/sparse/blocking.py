"""The table that says which cells a factor has, and in which record each of them lies."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import Pattern
from outcore.base.regions import Grid
from outcore.graph.core.records import TreePlaces


def _are_starts(starts: np.ndarray, count: int, least: int) -> bool:
    is_whole = len(starts) == count + 1 > 1 and starts[0] == 0 and starts.min() >= 0
    return bool(is_whole and np.diff(starts).min() >= least)


@dataclass(frozen=True, eq=False)
class Blocking:
    """Cells are numbered down each group in turn, and a record is a run of one group's cells.

    Every field is a vector of int64. Those that give starts end with the total. The fields and
    their order are part of a saved factor's format.
    """

    group_columns: np.ndarray
    group_cells: np.ndarray
    # A group's front is the later rows that it or its descendants have. The first is its parent's.
    front_starts: np.ndarray
    parents: np.ndarray
    widths: np.ndarray  # This is the width of each group's widest panel.
    cell_rows: np.ndarray  # This is the group whose rows each cell has.
    cell_flops: np.ndarray
    index_starts: np.ndarray
    value_starts: np.ndarray
    record_cells: np.ndarray
    # As a sparse tensor, the factor has a tile for each cell and each band of its columns.
    band_columns: np.ndarray
    tile_rows: np.ndarray
    tile_bands: np.ndarray
    tile_entries: np.ndarray

    def pack(self) -> np.ndarray:
        """Return the table as one vector, which begins with the lengths of the fields."""
        vectors = [getattr(self, field.name) for field in fields(self)]
        return np.concatenate([list(map(len, vectors)), *vectors])

    @classmethod
    def unpack(cls, packed: np.ndarray) -> Blocking:
        """Return the table that `pack` turned into a vector."""
        count = len(fields(cls))
        if len(packed) < count or packed[:count].min() < 0 or packed[:count].max() > len(packed):
            return cls(*[packed[:0]] * count)  # This one is not sound.
        return cls(*np.split(packed[count:], np.cumsum(packed[: count - 1])))

    def is_sound(self) -> bool:
        """Whether a table that was read from a store agrees with itself."""
        groups, cells, tiles = len(self.parents), len(self.cell_rows), len(self.tile_rows)
        # Each vector of starts comes with the number of its runs, and the least length of one.
        runs = [
            (self.group_columns, groups, 1),
            (self.group_cells, groups, 1),
            (self.front_starts, groups, 0),
            (self.index_starts, cells, 1),
            (self.value_starts, cells, 1),
            (self.record_cells, len(self.record_cells) - 1, 1),
            (self.band_columns, len(self.band_columns) - 1, 1),
        ]
        if not all(_are_starts(*each) for each in runs):
            return False
        sizes = map(len, (self.widths, self.cell_flops, self.tile_bands, self.tile_entries))
        totals = self.group_cells[-1], self.record_cells[-1], self.band_columns[-1]
        if (*sizes, *totals) != (groups, cells, tiles, tiles, cells, cells, self.size):
            return False
        is_first = np.diff(self.cell_groups, prepend=-1) > 0
        previous, has_front = np.roll(self.cell_rows, 1), np.diff(self.front_starts) > 0
        conditions = [
            np.isin(self.group_cells, self.record_cells),
            np.isin(self.group_columns, self.band_columns),
            np.where(is_first, self.cell_rows == self.cell_groups, self.cell_rows > previous),
            self.cell_rows < groups,
            np.where(has_front, self.parents > self.groups, self.parents == -1),
            self.parents < groups,
            (self.widths > 0) & (self.widths <= np.diff(self.group_columns)),
            self.widths.astype(float) ** 2 <= np.diff(self.value_starts)[is_first],
            (self.tile_rows >= 0) & (self.tile_rows < groups) & (self.tile_entries > 0),
            (self.tile_bands >= 0) & (self.tile_bands < len(self.band_columns) - 1),
        ]
        if not all(each.all() for each in conditions):
            return False
        owners = np.searchsorted(self.group_columns, self.band_columns, "right") - 1
        of_tiles = owners[self.tile_bands] * groups + self.tile_rows
        return np.array_equal(np.unique(of_tiles), self.cell_groups * groups + self.cell_rows)

    @property
    def size(self) -> int:
        return int(self.group_columns[-1])

    @property
    def groups(self) -> range:
        return range(len(self.parents))

    @property
    def records(self) -> range:
        return range(len(self.record_cells) - 1)

    @cached_property
    def widest(self) -> int:
        return int(self.widths.max())

    @cached_property
    def first_records(self) -> np.ndarray:
        """Each group's first record, which has its diagonal cell, and then the total."""
        return np.searchsorted(self.record_cells, self.group_cells)

    @cached_property
    def cell_groups(self) -> np.ndarray:
        return np.repeat(self.groups, np.diff(self.group_cells))

    @cached_property
    def children(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.groups]
        for group in np.flatnonzero(self.parents >= 0).tolist():
            found[self.parents[group]].append(group)
        return found

    @cached_property
    def run_entries(self) -> int:
        """The most entries that are read at once, unless they are one diagonal cell."""
        sizes = np.diff(self.value_starts)
        outer = sizes[self.cell_rows != self.cell_groups].max(initial=0)
        return int(max(outer, np.diff(self.value_starts[self.record_cells]).max() // 4))

    @cached_property
    def _rows(self) -> list[int]:
        return self.cell_rows.tolist()

    @cached_property
    def depths(self) -> list[int]:
        """How many ancestors each group has."""
        found, parents = [0] * len(self.groups), self.parents.tolist()
        for group in reversed(self.groups):
            found[group] = found[parents[group]] + 1 if parents[group] >= 0 else 0
        return found

    @cached_property
    def _by_row(self) -> list[np.ndarray]:
        order = np.lexsort((-np.array(self.depths)[self.cell_groups], self.cell_rows))
        return np.split(order, np.cumsum(np.bincount(self.cell_rows))[:-1])

    def get_columns(self, group: int) -> range:
        return range(self.group_columns[group], self.group_columns[group + 1])

    def get_records(self, group: int) -> range:
        return range(self.first_records[group], self.first_records[group + 1])

    def get_cells(self, record: int) -> range:
        return range(self.record_cells[record], self.record_cells[record + 1])

    def get_group(self, record: int) -> int:
        return int(self.cell_groups[self.record_cells[record]])

    def find_record(self, cell: int) -> int:
        return bisect_right(self.record_cells, cell) - 1

    def find_cells(self, group: int, rows: range | None = None) -> range:
        """Return the cells of `group`, or those of them whose rows are of the groups in `rows`."""
        first, last = self.group_cells[group : group + 2].tolist()
        if rows is None:
            return range(first, last)
        first = bisect_left(self._rows, rows.start, first, last)
        return range(first, bisect_left(self._rows, rows.stop, first, last))

    def find_rows(self, record: int) -> range:
        """Return the groups whose rows `record` is for. A group's records leave no gap."""
        cells, group = self.get_cells(record), self.get_group(record)
        is_last = cells.stop == self.group_cells[group + 1]
        return range(
            self._rows[cells.start], self.groups.stop if is_last else self._rows[cells.stop]
        )

    def find_sources(self, row: int) -> Iterator[tuple[int, int]]:
        """Yield each group that has a cell in the rows of group `row`, deepest first, with it."""
        cells = self._by_row[row]
        return zip(self.cell_groups[cells].tolist(), cells.tolist(), strict=True)

    def count_entries(self, cells: range) -> int:
        return int(self.value_starts[cells.stop] - self.value_starts[cells.start])

    def split_runs(self, cells: range) -> Iterator[range]:
        """Cut `cells` into runs that lie in one record and are small enough to be read at once."""
        start = cells.start
        while start < cells.stop:
            fitting = bisect_right(self.value_starts, self.value_starts[start] + self.run_entries)
            end = self.record_cells[self.find_record(start) + 1]
            stop = min(cells.stop, end, max(start + 1, fitting - 1))
            yield range(start, stop)
            start = stop

    def find_pattern(self) -> Pattern:
        """Return the most non-zeros that L has in each of its tiles as a sparse tensor."""
        starts = (tuple(each[:-1].tolist()) for each in (self.group_columns, self.band_columns))
        grid = Grid((self.size, self.size), tuple(starts))
        places = self.tile_rows, self.tile_bands
        return Pattern.of(grid, sp.coo_array((self.tile_entries, places), grid.counts))

    def place_in_tree(self) -> TreePlaces:
        """Draw each unbranched chain of groups as a bar, with its children's bars below it."""
        weights = np.diff(self.first_records)
        for group, children in enumerate(self.children):
            weights[group] += weights[children].sum()
        places = np.zeros((3, len(self.records)))
        pending = [(np.flatnonzero(self.parents < 0).tolist(), 0, 0.0, 1.0)]
        while pending:
            siblings, level, left, right = pending.pop()
            ends = left + (right - left) * np.cumsum(weights[siblings]) / weights[siblings].sum()
            for top, start, stop in zip(siblings, [left, *ends], ends, strict=False):
                chain = [top]
                while len(below := self.children[chain[-1]]) == 1:
                    chain += below
                own = [record for group in chain[::-1] for record in self.get_records(group)]
                cuts = np.linspace(start, stop, len(own) + 1)
                places[:, own] = np.full(len(own), level), cuts[:-1], cuts[1:]
                if below:
                    pending.append((below, level + 1, start, stop))
        return TreePlaces(places[0].astype(int), places[1], places[2])
