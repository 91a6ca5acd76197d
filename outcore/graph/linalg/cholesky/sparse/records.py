"""A factor's records, and how tasks read cells from them.

Every record has the `index` and the `values` of its cells. A group's first record also has `users`,
the matrix's row for each of its columns; `front`; and `logdet`, its term of that sum. Record 0 has
the packed `blocking`. So the records are all that a stored factor needs.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.graph.core.node import Leaf, Node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead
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


def check_front(blocking: Blocking, group: int, front: np.ndarray) -> None:
    """Raise IndexError unless a group's `front` has its planned size, and ascends within range."""
    bounded = np.concatenate([[blocking.group_columns[group + 1] - 1], front, [blocking.size]])
    size = blocking.front_starts[group + 1] - blocking.front_starts[group]
    if len(front) != size or np.diff(bounded).min() < 1:
        raise IndexError(f"the front of group {group} has a row out of range")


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


def check_index(factor: Node, table: Blocking, cells: range, index: np.ndarray) -> None:
    """Raise IndexError if a stored `index` of `cells` is out of range. Kernels trust it."""
    from outcore.kernels.supernodal.validation import are_cells_sound

    if not isinstance(factor, Leaf):
        return
    first, last = cells.start, cells.stop
    starts = table.index_starts[first : last + 1] - table.index_starts[first]
    groups = table.cell_groups[first:last], table.cell_rows[first:last]
    bounds = np.stack([table.group_columns[each + end] for each in groups for end in (0, 1)], 1)
    entries = np.diff(table.value_starts[first : last + 1])
    if len(index) != starts[-1] or not are_cells_sound(
        index, starts, entries, bounds, table.widest
    ):
        raise IndexError(f"record {table.find_record(first)} has an index out of range")


@dataclass
class CellStream:
    """The cells of `factor`. With `other`, the values come from those records instead.

    One stream lists the reads of some cells, and another takes the same cells in the same order.
    """

    blocking: Blocking
    factor: Node
    other: Node | None = None
    indexed: range = range(0)  # The joined `index` of these cells is at hand.
    index: Any = None

    def list_reads(self, cells: range, backward: bool = False) -> Iterator[FieldRead]:
        """Yield the reads from which `stream` makes `cells`."""
        table = self.blocking
        for run, record, has_index in self._list_runs(cells, backward):
            first = table.record_cells[record]
            spans = {"values": _find_span(table.value_starts, run, first)}
            if self.other:
                yield FieldRead(self.other, record, {"values": spans.pop("values")})
            if has_index:
                spans["index"] = _find_span(table.index_starts, self.indexed, first)
            if spans:
                yield FieldRead(self.factor, record, spans)

    def take(self, reader: Reader, cell: int) -> Cell:
        """Take one cell."""
        return next(self.stream(reader, range(cell, cell + 1)))[1]

    def stream(
        self, reader: Reader, cells: range, backward: bool = False
    ) -> Iterator[tuple[int, Cell]]:
        """Yield each of `cells` with its number. Two runs of them may be held at once."""
        table, step = self.blocking, -1 if backward else 1
        for run, record, has_index in self._list_runs(cells, backward):
            values, *index = next(reader)
            if has_index:
                (self.index,) = index or next(reader)
                check_index(self.factor, table, self.indexed, self.index)
            if len(values) != table.count_entries(run):
                raise IndexError(f"record {record} is too short")
            span = _find_span(table.index_starts, run, self.indexed.start)
            joined = Cell(self.index[span.start : span.stop], values)
            yield from zip(run[::step], split_cells(table, run, joined)[::step], strict=True)
            del values, index, joined

    def _list_runs(self, cells: range, backward: bool) -> Iterator[tuple[range, int, bool]]:
        """Yield each run that is read at once, its record, and whether an index is read with it."""
        runs = [cells] if len(cells) == 1 else list(self.blocking.split_runs(cells))
        for run in runs[:: -1 if backward else 1]:
            record = self.blocking.find_record(run.start)
            if has_index := run.start not in self.indexed:
                # The later cells are mostly wanted next, and each read costs at least a slab.
                self.indexed = range(run.start, self.blocking.get_cells(record).stop)
            yield run, record, has_index


def _find_span(starts: np.ndarray, cells: range, origin: int) -> range:
    first = starts.item(origin)
    return range(starts.item(cells.start) - first, starts.item(cells.stop) - first)
