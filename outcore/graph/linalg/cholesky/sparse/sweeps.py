"""Solving and multiplying with a factor. Each sweep reads it once for each batch of columns.

A task is one group. With L it runs after its children, and passes its sums for its front up to its
parent. With Lᴴ it runs after its parent, and takes the values for its front from there.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Coord
from outcore.graph.core.footprint import SLAB_BYTES
from outcore.graph.core.node import Node, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, FieldRead, Reads
from outcore.graph.core.records import RecordStage
from outcore.graph.linalg.cholesky import shuffle
from outcore.graph.linalg.cholesky.parts import blame_store
from outcore.graph.linalg.cholesky.sparse import records
from outcore.graph.linalg.cholesky.sparse.blocking import Blocking
from outcore.graph.linalg.cholesky.sparse.records import CellStream
from outcore.storage.source import Block

_ROWS_AT_ONCE = 512


def _locate(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    places = np.searchsorted(among, rows)
    if (among[places] != rows).any():
        raise IndexError("a group's front is not among its parent's rows")
    return places


@node
class SparseSweep(RecordStage):
    """L or Lᴴ, or its inverse if it `solves`, times the chunks or the sweep that is `operand`.

    A record has the group's rows of the `result`, and the `rows` and `values` that it passes on.
    """

    factor: Node
    blocking: Blocking
    value_dtype: np.dtype
    solves: bool
    adjoint: bool
    operand: Node
    batches: shuffle.Batches
    compiled = True

    def __post_init__(self) -> None:
        table, widths = self.blocking, self.batches.widths[:, None]
        self.name = ("solve" if self.solves else "multiply") + ("_down" if self.adjoint else "_up")
        self._follows_sweep = isinstance(self.operand, SparseSweep)
        own, passed = np.diff(table.group_columns), np.diff(table.front_starts)
        self._most_rows = int((own + passed).max())
        if self.adjoint:
            passed = (own + passed) * np.array(list(map(bool, table.children)))
        dtypes = {"rows": np.int32, "values": self.value_dtype, "result": self.value_dtype}
        sizes = np.broadcast_arrays(passed, passed * widths, own * widths)
        self.set_fields(dtypes, np.stack(sizes, axis=-1))

    def tiles(self) -> Iterable[Coord]:
        return [(at,) for at in range(self.size)[:: -1 if self.adjoint else 1]]

    def _find_neighbours(self, position: int) -> list[int]:
        """Return the records of this stage that the one at `position` reads."""
        table, group = self.blocking, position % len(self.blocking.groups)
        others = [table.parents.item(group)] if self.adjoint else table.children[group]
        return [position - group + other for other in others if other >= 0]

    def reads(self, coord: Coord) -> Reads:
        table, (batch, group) = self.blocking, divmod(coord[0], len(self.blocking.groups))
        yield FieldRead(self.factor, table.first_records[group], {"users": None, "front": None})
        if self._follows_sweep:
            yield FieldRead(self.operand, coord[0], {"result": None})
        else:
            yield from self.batches.declare(self.operand, batch, group)
        for position in self._find_neighbours(coord[0]):
            yield FieldRead(self, position, {"rows": None, "values": None})
        cells = CellStream(table, self.factor).list_reads(table.find_cells(group), self.adjoint)
        yield Bound(self.factor, (table.get_records(group),), listed=cells)

    def work(self, coord: Coord) -> Work:
        table, (batch, group) = self.blocking, divmod(coord[0], len(self.blocking.groups))
        width = int(self.batches.widths[batch])
        flops = 2 * width * table.count_entries(table.find_cells(group))
        return Work(flops * (4 if self.value_dtype.kind == "c" else 1), 1 + 16 / width)

    def working_bytes(self) -> int:
        row = self.batches.grid.tile[1] * self.value_dtype.itemsize
        cells = count_cell_bytes(self.factor, self.blocking, self.value_dtype, row)
        return cells + self._most_rows * (4 * row + 32)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        with blame_store(self.factor):
            return self._sweep_group(coord, reader)

    def _sweep_group(self, coord: Coord, reader: Reader) -> Block:
        table, (batch, group) = self.blocking, divmod(coord[0], len(self.blocking.groups))
        columns, width = table.get_columns(group), int(self.batches.widths[batch])
        (users, front), own = next(reader), len(columns)
        records.check_front(table, group, front)
        by_user = np.argsort(users)
        rows = np.concatenate([np.arange(columns.start, columns.stop, dtype=np.int32), front])
        source = np.zeros((len(rows), width), self.value_dtype)
        target = source if self.solves else np.zeros_like(source)
        given = next(reader)[0] if self._follows_sweep else self.batches.collect(reader, group)
        source[by_user], given = given.reshape(own, width), None
        if self.adjoint:
            # Conjugating the vectors turns Lᴴ into Lᵀ, which BLAS can apply to a row-major matrix.
            np.conjugate(source, out=source)
        for _ in self._find_neighbours(coord[0]):
            theirs, values = next(reader)
            if self.adjoint:
                source[own:] = values.reshape(-1, width)[_locate(front, theirs)]
            else:
                target[_locate(theirs, rows)] += values.reshape(-1, width)
        cells = self.factor, table, group
        apply_cells(reader, cells, (rows, source, target), self.solves, self.adjoint)
        result = target[by_user].reshape(-1)
        if not self.adjoint:
            return {"rows": front, "values": target[own:].flatten(), "result": result}
        passed = len(rows) if table.children[group] else 0
        known = source[:passed].flatten()
        return {"rows": rows[:passed].copy(), "values": known, "result": result.conj()}


def count_cell_bytes(factor: Node, table: Blocking, dtype: np.dtype, row_bytes: int) -> int:
    """Return the most that `apply_cells` holds, for vectors of `dtype` with rows of that size."""
    entry = factor.dtype.itemsize + dtype.itemsize * (factor.dtype != dtype)
    largest = max(table.run_entries, int(np.diff(table.value_starts).max()))
    reading = (largest + table.run_entries) * entry + 2 * records.count_index_bytes(table)
    return reading + min(2 * SLAB_BYTES, largest * entry) + _ROWS_AT_ONCE * (row_bytes + 8)


def apply_cells(
    reader: Reader,
    cells: tuple[Node, Blocking, int],
    vectors: tuple[np.ndarray, np.ndarray, np.ndarray],
    solves: bool,
    adjoint: bool,
) -> None:
    """Take the `cells` of one group of a factor, and apply them as `sweep_cell` does.

    `vectors` are the rows' names, the source and the target.
    """
    from outcore.kernels.supernodal.fortran import find_routines
    from outcore.kernels.supernodal.sweep import sweep_cell

    (factor, table, group), (rows, source, target) = cells, vectors
    dtype, stream = source.dtype, CellStream(table, factor).stream
    work = buffers.empty((_ROWS_AT_ONCE * source.shape[1],), dtype)
    tools = find_routines(dtype), work, np.empty(_ROWS_AT_ONCE, np.int64)
    flat = rows, source.reshape(-1), target.reshape(-1)
    for _, (index, values) in stream(reader, table.find_cells(group), adjoint):
        values = values.astype(dtype, copy=False)
        sweep_cell(*tools, index, values, *flat, solves, adjoint)
        del index, values
