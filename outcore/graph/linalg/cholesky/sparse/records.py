"""A factor's records, and how tasks read cells from them.

Every record has the `index` and the `values` of its cells. A group's first record also has `users`,
the matrix's row for each of its columns; `front`; and `logdet`, its term of that sum. Record 0 has
the packed `blocking`. So the records are all that a stored factor needs.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.regions import shift
from outcore.graph.core.node import Node
from outcore.graph.core.reader import Leaf, Reader
from outcore.graph.linalg.cholesky.parts import check_metadata, describe_damage, read_permutation
from outcore.graph.linalg.cholesky.shuffle import Groups
from outcore.graph.linalg.cholesky.sparse.blocking import Blocking

# Work that is not multiplying matrices takes as long as this many flops for each entry.
ENTRY_FLOPS = 400


class Cell(NamedTuple):
    """The two vectors that kernels take."""

    index: np.ndarray  # type: ignore[assignment]
    values: np.ndarray


class Structure(NamedTuple):
    """What planning needs to know of a factor."""

    blocking: Blocking
    permutation: np.ndarray

    @property
    def groups(self) -> Groups:
        return Groups(self.permutation, self.blocking.group_columns)


_of_stores: weakref.WeakKeyDictionary[Any, Structure] = weakref.WeakKeyDictionary()


def find_structure(factor: Node) -> Structure:
    """Return the structure of a lowered factor. That of a stored one is read once."""
    if not isinstance(factor, Leaf):
        return factor.structure  # type: ignore[attr-defined]
    store: Any = factor.source
    if store not in _of_stores:
        blocking = read_blocking(store)
        order = read_permutation(store, blocking.first_records[:-1], blocking.group_columns)
        _of_stores[store] = Structure(blocking, order)
    return _of_stores[store]


def read_blocking(store: Any) -> Blocking:
    """Read a stored factor's table. The kernels trust it, so it must agree with the metadata."""
    blocking = Blocking.unpack(store.read_field(0, "blocking"))
    if not blocking.is_sound():
        raise describe_damage(store, "the table of the factor's cells contradicts itself")
    check_metadata(store, blocking.size, describe_fields(blocking, store.dtype)[1])
    return blocking


def read_front(reader: Reader, factor: Node, blocking: Blocking, group: int) -> np.ndarray:
    """Return the later rows that a group or its descendants have."""
    front = reader.record(factor, blocking.first_records[group], "front")
    bounded = np.concatenate([[blocking.group_columns[group + 1] - 1], front, [blocking.size]])
    size = blocking.front_starts[group + 1] - blocking.front_starts[group]
    if len(front) != size or np.diff(bounded).min() < 1:
        raise IndexError(f"the front of group {group} has a row out of range")
    return front


def describe_fields(blocking: Blocking, dtype: np.dtype) -> tuple[dict[str, Any], np.ndarray]:
    """Return the dtypes of a factor's fields, and their lengths in each record."""
    small = {"blocking": np.int64, "logdet": np.float64, "users": np.int32, "front": np.int32}
    lengths, firsts = np.zeros((len(blocking.records), 6), np.int64), blocking.first_records[:-1]
    lengths[0, 0], lengths[firsts, 1] = len(blocking.pack()), 1
    lengths[firsts, 2] = np.diff(blocking.group_columns)
    lengths[firsts, 3] = np.diff(blocking.front_starts)
    lengths[:, 4] = np.diff(blocking.index_starts[blocking.record_cells])
    lengths[:, 5] = np.diff(blocking.value_starts[blocking.record_cells])
    return small | {"index": np.int32, "values": dtype}, lengths


def count_index_bytes(blocking: Blocking) -> int:
    """Return the size of the largest record's index."""
    return 4 * int(np.diff(blocking.index_starts[blocking.record_cells]).max())


def make_tools(blocking: Blocking, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `blas`, `work` and `places` that the factoring and inverting kernels take."""
    from outcore.kernels.supernodal.fortran import find_routines

    work = buffers.empty((max(64, blocking.widest) ** 2,), dtype)
    return find_routines(dtype), work, np.empty(max(1024, blocking.widest), np.int64)


def count_tool_bytes(blocking: Blocking, dtype: np.dtype) -> int:
    """Return the size of what `make_tools` returns."""
    return max(64, blocking.widest) ** 2 * dtype.itemsize + 8 * max(1024, blocking.widest)


def split_cells(blocking: Blocking, cells: range, joined: Cell) -> list[Cell]:
    """Return views of each of `cells`, whose vectors are `joined` end to end."""
    ends = slice(cells.start, cells.stop + 1)
    i, v = (
        (s[ends] - s[cells.start]).tolist() for s in (blocking.index_starts, blocking.value_starts)
    )
    return [
        Cell(joined.index[i[at] : i[at + 1]], joined.values[v[at] : v[at + 1]])
        for at in range(len(cells))
    ]


class CellReader:
    """Reads the cells of `factor`. With `other`, the values come from those records instead."""

    def __init__(
        self, reader: Reader, blocking: Blocking, factor: Node, other: Node | None = None
    ) -> None:
        self.reader, self.blocking, self.factor = reader, blocking, factor
        self.other = factor if other is None else other
        self._indexed, self._index = range(0), np.empty(0, np.int32)

    def read(self, cell: int) -> Cell:
        """Return one cell."""
        return self._read_run(range(cell, cell + 1))[0]

    def stream(self, cells: range, backward: bool = False) -> Iterator[tuple[int, Cell]]:
        """Yield each of `cells` with its number. Two runs of them may be held at once."""
        step = -1 if backward else 1
        for run in list(self.blocking.split_runs(cells))[::step]:
            yield from zip(run[::step], self._read_run(run)[::step], strict=True)

    def read_index(self, cells: range) -> np.ndarray:
        """Return the joined indexes of cells that lie in one record."""
        table = self.blocking
        if cells.start not in self._indexed:
            # The later cells are mostly wanted next, and each read costs at least a slab.
            record = table.find_record(cells.start)
            self._indexed = range(cells.start, table.get_cells(record).stop)
            span = _find_span(table.index_starts, self._indexed, table.record_cells[record])
            self._index = self.reader.record(self.factor, record, "index", span)
            if isinstance(self.factor, Leaf):
                self._check_index()
        span = _find_span(table.index_starts, cells, self._indexed.start)
        return self._index[span.start : span.stop]

    def _check_index(self) -> None:
        """A checksum shows only that a stored index is as it was written, by whatever program."""
        from outcore.kernels.supernodal.validation import are_cells_sound

        table, first, last = self.blocking, self._indexed.start, self._indexed.stop
        starts = table.index_starts[first : last + 1] - table.index_starts[first]
        groups = table.cell_groups[first:last], table.cell_rows[first:last]
        bounds = np.stack([table.group_columns[each + end] for each in groups for end in (0, 1)], 1)
        entries, widest = np.diff(table.value_starts[first : last + 1]), table.widest
        if len(self._index) != starts[-1] or not are_cells_sound(
            self._index, starts, entries, bounds, widest
        ):
            raise IndexError(f"record {table.find_record(first)} has an index out of range")

    def _read_run(self, cells: range) -> list[Cell]:
        table = self.blocking
        record = table.find_record(cells.start)
        span = _find_span(table.value_starts, cells, table.record_cells[record])
        values = self.reader.record(self.other, record, "values", span)
        if len(values) != len(span):
            raise IndexError(f"record {record} is too short")
        return split_cells(table, cells, Cell(self.read_index(cells), values))


def _find_span(starts: np.ndarray, cells: range, origin: int) -> range:
    return shift(range(starts[cells.start], starts[cells.stop]), -int(starts[origin]))
