"""The inverse on the factor's pattern, from the root down, for the sake of its diagonal.

`kernels/supernodal/inverse.py` gives the recurrence. The records of Z are cut as those of L are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.dtypes import real_of
from outcore.base.regions import Coord
from outcore.graph.core.footprint import SLAB_BYTES
from outcore.graph.core.node import Node, Waits, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead, Reads, bound_records
from outcore.graph.core.records import RecordStage
from outcore.graph.linalg.cholesky.parts import blame_store
from outcore.graph.linalg.cholesky.sparse import records
from outcore.graph.linalg.cholesky.sparse.blocking import Blocking
from outcore.graph.linalg.cholesky.sparse.records import Cell, CellStream
from outcore.storage.source import Block


@node
class SelectedInverse(RecordStage):
    """A record has the `values` of Z. A group's first also has its diagonal, as the `result`."""

    factor: Node
    blocking: Blocking
    name = "inverse_diagonal"
    compiled = True

    def __post_init__(self) -> None:
        table, self._dtype = self.blocking, self.factor.dtype
        sizes = np.zeros((len(table.records), 2), np.int64)
        sizes[table.first_records[:-1], 0] = np.diff(table.group_columns)
        sizes[:, 1] = [table.count_entries(self._find_kept(at)) for at in table.records]
        self.set_fields({"result": real_of(self._dtype), "values": self._dtype}, sizes)

    def _find_kept(self, record: int) -> range:
        """Return the cells that another task reads. A whole leaf of the tree has none."""
        table, group = self.blocking, self.blocking.get_group(record)
        is_read = table.children[group] or record > table.first_records[group]
        return table.get_cells(record) if is_read else range(0)

    def tiles(self) -> Iterable[Coord]:
        return [(at,) for at in reversed(self.blocking.records)]

    def _find_terms(self, record: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Yield each cell (k, j), with every (i, j) and (i, k) that make a term for `record`."""
        table, own = self.blocking, self.blocking.get_cells(record)
        outer = table.find_cells(table.get_group(record))[1:]
        rows = table.cell_rows[outer.start : outer.stop].tolist()
        for top, k in zip(range(outer.start, own.stop), rows, strict=False):
            lows = range(top, outer.stop) if top in own else own
            theirs = table.find_cells(k)
            cells = dict(
                zip(table.cell_rows[theirs.start : theirs.stop].tolist(), theirs, strict=True)
            )
            pairs = [(low, cells[i]) for low in lows if (i := rows[low - outer.start]) in cells]
            if pairs:
                yield top, pairs

    def waits_for(self, coord: Coord) -> Waits:
        # A group's first record is made last, so it stands for the group and all its ancestors.
        table, (record,) = self.blocking, coord
        group = table.get_group(record)
        own, parent = table.get_records(group), table.parents[group]
        awaited = [*own[1:]] if record == own.start else []
        awaited += [int(table.first_records[parent])] if parent >= 0 else []
        return Waits(self, [(at,) for at in awaited])

    def _list_cells(self, record: int) -> Iterator[tuple[int, bool]]:
        """Yield the cells that a task takes, in order, each with whether it is one of Z."""
        table, own = self.blocking, self.blocking.get_cells(record)
        for top, pairs in self._find_terms(record):
            yield top, False
            for low, cell in pairs:
                yield from [(low, False)] * (low != top and top in own)
                yield cell, True
        cells = table.find_cells(table.get_group(record))
        yield cells.start, False
        for cell in cells[1:] if cells.start in own else ():
            yield from [(cell, True)] * (cell not in own)
            yield cell, False

    def reads(self, coord: Coord) -> Reads:
        table, (record,), own = self.blocking, coord, self.blocking.get_cells(coord[0])
        streams = CellStream(table, self.factor, None, own), CellStream(table, self.factor, self)
        cells, sizes = list(self._list_cells(record)), [0, 0]
        for at, is_z in cells:
            sizes[is_z] += table.count_entries(range(at, at + 1)) * self._dtype.itemsize
        listed = (r for at, is_z in cells for r in streams[is_z].list_reads(range(at, at + 1)))
        yield FieldRead(self.factor, record, {"index": None, "users": None})
        # The indexes of the ancestors' cells come from the factor too.
        later = range(table.first_records[table.get_group(record)], self.size)
        yield bound_records(self.factor, later, sizes[0], listed)
        yield bound_records(self, range(record + 1, self.size), sizes[1])

    def work(self, coord: Coord) -> Work:
        table, own = self.blocking, self.blocking.get_cells(coord[0])
        cells = table.find_cells(group := table.get_group(coord[0]))
        # Each entry meets every row of its panel. A group's mean height is exact for one panel.
        height = table.count_entries(cells) / len(table.get_columns(group))
        flops = 2 * height * table.count_entries(own) * (4 if self._dtype.kind == "c" else 1)
        return Work(flops, 1 + 2 * records.ENTRY_FLOPS / height)

    def working_bytes(self) -> int:
        table, itemsize = self.blocking, self._dtype.itemsize
        largest = int(np.diff(table.value_starts).max())
        record = int(np.diff(table.value_starts[table.record_cells]).max()) * itemsize
        cells = max(largest + 2 * table.run_entries, 3 * table.run_entries) * itemsize
        widest = int(np.diff(table.group_columns).max())
        indexes = 5 * records.count_index_bytes(table) + 48 * widest
        tools = records.count_tool_bytes(table, self._dtype) + min(record, 2 * SLAB_BYTES)
        return max(0, record - self.tile_bytes) + cells + indexes + tools

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        with blame_store(self.factor):
            return self._invert_record(coord, reader)

    def _invert_record(self, coord: Coord, reader: Reader) -> Block:
        from outcore.kernels.supernodal.cells import find_diagonal
        from outcore.kernels.supernodal.inverse import finish_cell, subtract_products

        table, (record,) = self.blocking, coord
        group, own = table.get_group(record), table.get_cells(record)
        cells, tools = table.find_cells(group), records.make_tools(table, self._dtype)
        index, users = next(reader)
        records.check_index(self.factor, table, own, index)
        factor = partial(CellStream(table, self.factor, None, own, index).take, reader)
        inverse = partial(CellStream(table, self.factor, self).take, reader)
        joined = Cell(index, buffers.empty((table.count_entries(own),), self._dtype))
        joined.values[:] = 0
        sums = dict(zip(own, records.split_cells(table, own, joined), strict=True))
        nothing = joined.values[:0]

        # S(i, j) = -Σ Z(i, k) L(k, j), over the later groups k.
        for top, pairs in self._find_terms(record):
            l_top, s_top = factor(top), sums[top].values if top in own else nothing
            for low, cell in pairs:
                s_low = sums[low].values if low in own else nothing
                l_low = l_top if low == top else factor(low) if top in own else None
                l_low = l_low or Cell(sums[low].index, nothing)
                subtract_products(*tools, *inverse(cell), *l_low, s_low, *l_top, s_top, low == top)
                del l_low
            del l_top
        diagonal = factor(cells.start)
        for cell in own[cells.start in own :]:
            finish_cell(*tools, *sums[cell], *diagonal)
        result = nothing.real
        if cells.start in own:
            # S(j, j) = -Σ Z(i, j)ᴴ L(i, j), over the later groups i.
            index, values = sums[cells.start]
            for cell in cells[1:]:
                z = sums[cell] if cell in own else inverse(cell)
                subtract_products(*tools, *z, *factor(cell), nothing, index, nothing, values, False)
                del z
            finish_cell(*tools, index, values, *diagonal)
            by_user = np.argsort(users)
            result = values[find_diagonal(index, len(by_user))[by_user]].real
        kept = joined.values if self._find_kept(record) else np.empty(0, self._dtype)
        return {"result": result.copy(), "values": kept}
