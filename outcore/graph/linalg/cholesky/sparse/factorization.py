"""The numeric factorization. It is left-looking, so each task makes one record, once.

L(j, j) = chol(A(j, j) - Σ L(j, k) L(j, k)ᴴ)
L(i, j) = (A(i, j) - Σ L(i, k) L(j, k)ᴴ) L(j, j)⁻ᴴ
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Coord, split
from outcore.graph.core.footprint import footprint
from outcore.graph.core.node import Node, Read, Stage, Waits, Work
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead, Reads, Slabs, bound_records
from outcore.graph.core.records import RecordStage, TreePlaces
from outcore.graph.linalg.cholesky.checks import (
    Checks,
    describe_bad_row,
    find_bad_pivot,
    find_floors,
)
from outcore.graph.linalg.cholesky.sparse import records
from outcore.graph.linalg.cholesky.sparse.blocking import Blocking
from outcore.graph.linalg.cholesky.sparse.records import Cell, CellStream, Structure
from outcore.graph.linalg.cholesky.sparse.steps import Update, find_awaited, find_terms, plan_steps
from outcore.kernels.dense import triangular
from outcore.storage.formats.in_memory.arrays import hash_arrays
from outcore.storage.source import Block


class SparseInputs(NamedTuple):
    """Lowered vectors. The first three are the entries of the reordered lower triangle."""

    rows: Node
    columns: Node
    data: Node
    diagonal: Node
    users: Node
    fronts: Node
    indexes: Node


@dataclass(frozen=True, eq=False)
class SparseFactorization:
    """What the stages of one factorization share."""

    blocking: Blocking
    vectors: SparseInputs
    entry_starts: np.ndarray  # This is where each group's entries of the matrix begin.
    checks: Checks


class _Updates(RecordStage):
    """What the factor and its partials have in common."""

    compiled = True
    shared: SparseFactorization
    factor: RecordStage
    partials: RecordStage
    steps: list[Update]
    op_name = "cho_factor"

    @property
    def peers(self) -> Sequence[Stage]:
        return self.factor, self

    @property
    def _value_dtype(self) -> np.dtype:
        return self.shared.vectors.data.dtype

    def _find_diagonal(self, step: Update) -> int | None:
        """Return the record with the diagonal cell by which `step` divides, unless it has it."""
        table = self.shared.blocking
        first = int(table.first_records[table.get_group(step.record)])
        return first if self is self.factor and first < step.record else None

    def reads(self, coord: Coord) -> Reads:
        table, vectors, step = self.shared.blocking, self.shared.vectors, self.steps[coord[0]]
        cells, group = table.get_cells(step.record), table.get_group(step.record)
        yield Read(vectors.indexes, _span(table.index_starts, cells.start, cells.stop))
        if step.link.start is not None:
            yield FieldRead(self.partials, step.link.start, {"values": None})
        elif entries := _span(self.shared.entry_starts, group, group + 1)[0]:
            yield Slabs(lambda span: [Read(x, (span,)) for x in vectors[:3]], entries, self._chunk)
        spans: list[range] = []
        for _, top, lower in find_terms(table, step):
            spans += range(top, top + 1), lower[top in lower :]
        if (first := self._find_diagonal(step)) is not None:
            spans.append(table.get_cells(first)[:1])
        size = sum(map(table.count_entries, spans)) * self._value_dtype.itemsize
        listed = chain.from_iterable(map(CellStream(table, self.factor).list_reads, spans))
        yield bound_records(self.factor, range(step.record), size, listed)
        if self is self.factor and first is None:
            yield from (Read(each, (table.get_columns(group),)) for each in vectors[3:5])
            if (front := _span(table.front_starts, group, group + 1))[0]:
                yield Read(vectors.fronts, front)

    def work(self, coord: Coord) -> Work:
        table, step = self.shared.blocking, self.steps[coord[0]]
        flops = step.flops * (4 if self._value_dtype.kind == "c" else 1)
        other = records.ENTRY_FLOPS * table.count_entries(table.get_cells(step.record))
        held = self.peak - self.tile_bytes + self.block_bytes((range(coord[0], coord[0] + 1),))
        return Work(flops, 1 + other / max(1, flops), held)

    def waits_for(self, coord: Coord) -> Waits:
        step = self.steps[coord[0]]
        awaited = [*find_awaited(self.shared.blocking, step), self._find_diagonal(step)]
        return Waits(self.factor, [(record,) for record in awaited if record is not None])

    def working_bytes(self) -> int:
        table, itemsize = self.shared.blocking, self._value_dtype.itemsize
        chunk = (range(min(self._chunk, self.shared.vectors.data.size)),)
        assembling = 2 * sum(footprint(vector, chunk) for vector in self.shared.vectors[:3])
        updating = 3 * (table.run_entries * itemsize + records.count_index_bytes(table))
        checking = 64 * int(np.diff(table.group_columns).max())
        tools = records.count_tool_bytes(table, self._value_dtype) + 2 * min(self.tile_bytes, 2**20)
        return tools + max(assembling, updating, checking)

    @property
    def _chunk(self) -> int:
        return max(64, self.shared.blocking.run_entries // 4)

    def _accumulate(
        self, step: Update, reader: Reader, source: CellStream, tools: Any
    ) -> tuple[Cell, list[Cell]]:
        """Return a record's vectors and its cells, with the step's terms subtracted."""
        from outcore.kernels.supernodal.factor import subtract_product

        table = self.shared.blocking
        own = table.get_cells(step.record)
        index = next(reader).copy()
        if step.link.start is None:
            values = buffers.empty((table.count_entries(own),), self._value_dtype)
        else:
            values = np.require(next(reader)[0], requirements="W")
        joined = Cell(index, values)
        cells = records.split_cells(table, own, joined)
        targets = dict(zip(table.cell_rows[own.start : own.stop].tolist(), cells, strict=True))
        if step.link.start is None:
            joined.values[:] = 0
            self._assemble(table.get_group(step.record), targets, reader)
        for _, top, lower in find_terms(table, step):
            right = source.take(reader, top)
            if top in lower:
                subtract_product(*tools, *cells[0], *right, *right, True)
            for cell, left in source.stream(reader, lower[top in lower :]):
                # Without a panel that has rows in both groups, there is no product and no target.
                if (target := targets.get(table.cell_rows[cell])) is not None:
                    subtract_product(*tools, *target, *left, *right, False)
                del left
            del right
        return joined, cells

    def _assemble(self, group: int, targets: dict[int, Cell], reader: Reader) -> None:
        from outcore.kernels.supernodal.cells import assemble

        for _ in split(_span(self.shared.entry_starts, group, group + 1)[0], self._chunk):
            entries = [np.array(next(reader)) for _ in range(3)]
            for row, cell in targets.items():
                rows = self.shared.blocking.get_columns(row)
                assemble(*cell, rows.start, rows.stop, *entries)


class SupernodalPartials(_Updates):
    """Records of the matrix, less the terms of distant descendants."""

    name = "cho_factor_partial"

    def __init__(
        self, shared: SparseFactorization, factor: RecordStage, steps: list[Update]
    ) -> None:
        self.shared, self.factor, self.partials, self.steps = shared, factor, self, steps
        self.inputs = tuple(shared.vectors)
        sizes = np.diff(shared.blocking.value_starts[shared.blocking.record_cells])
        self.set_fields({"values": self._value_dtype}, sizes[[step.record for step in steps]])

    def working_bytes(self) -> int:
        return super().working_bytes() + records.count_index_bytes(self.shared.blocking)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        tools = records.make_tools(self.shared.blocking, self._value_dtype)
        source = CellStream(self.shared.blocking, self.factor)
        values = self._accumulate(self.steps[coord[0]], reader, source, tools)[0].values
        values.flags.writeable = False  # If it stays in memory, its reader then takes a copy.
        return {"values": values}


class SupernodalFactor(_Updates):
    """The records of the factor. `summary` is its line in the plan."""

    name = "cho_factor"
    exhaustive = True

    def __init__(
        self, shared: SparseFactorization, permutation: np.ndarray, slots: int, summary: str
    ) -> None:
        self.shared, self.factor, self.summary = shared, self, summary
        self.structure = Structure(shared.blocking, permutation)
        self.set_fields(
            *records.describe_fields(shared.blocking, self._value_dtype), self._value_dtype
        )
        self.arrangement = hash_arrays(permutation, shared.blocking.pack())
        early, self.steps = plan_steps(shared.blocking, slots)
        self.inputs = tuple(shared.vectors)
        if early:
            self.partials = SupernodalPartials(shared, self, early)
            self.inputs += (self.partials,)

    def __getstate__(self) -> dict[str, Any]:
        # Only planning needs the permutation, which is too long to be sent with a task.
        return {name: value for name, value in vars(self).items() if name != "structure"}

    def remark(self, bytes_read: int) -> str:
        return self.summary

    def place_in_tree(self) -> TreePlaces:
        return self.shared.blocking.place_in_tree()

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        from outcore.kernels.supernodal.factor import divide_cell

        table, (record,) = self.shared.blocking, coord
        group, tools = table.get_group(record), records.make_tools(table, self._value_dtype)
        source = CellStream(table, self)
        joined, cells = self._accumulate(self.steps[record], reader, source, tools)
        fields = dict.fromkeys(("blocking", "logdet", "users", "front"), np.empty(0, np.int32))
        if record == table.first_records[group]:
            diagonal = cells.pop(0)
            fields |= self._factor_diagonal(group, diagonal, reader, tools)
        else:
            diagonal = source.take(reader, table.find_cells(group).start)
        if diagonal.index[0] == 1 and cells:
            # The cells of one panel are one matrix, for which the dense kernel is faster.
            width = len(table.get_columns(group))
            below = joined.values[-sum(len(cell.values) for cell in cells) :].reshape(-1, width)
            triangular.divide_by_adjoint(below, diagonal.values.reshape(width, width))
        else:
            for cell in cells:
                divide_cell(*tools, *cell, *diagonal)
        return fields | joined._asdict()

    def _factor_diagonal(self, group: int, cell: Cell, reader: Reader, tools: Any) -> Block:
        """Factor a diagonal cell, and return the fields that only a group's first record has."""
        from outcore.kernels.supernodal.cells import find_diagonal
        from outcore.kernels.supernodal.factor import factor_cell

        table, checks = self.shared.blocking, self.shared.checks
        columns = table.get_columns(group)
        failed = factor_cell(*tools, *cell)
        diagonal, users = next(reader), np.array(next(reader))
        pivots = cell.values[find_diagonal(cell.index, len(columns))].real
        floors = 0 if checks.allow_singular else find_floors(np.array(columns), self.dtype)
        if bad := find_bad_pivot(pivots, diagonal, max(0, failed + 1 - columns.start), floors):
            raise describe_bad_row(checks.op, users[bad[0]], bad[1], self.dtype)
        return {
            "blocking": table.pack() if group == 0 else np.empty(0, np.int64),
            "logdet": 2 * np.log(pivots.astype(np.float64)).sum(keepdims=True),
            "users": users,
            "front": np.array(next(reader, ()), np.int32),
        }


def _span(starts: np.ndarray, first: int, last: int) -> tuple[range]:
    return (range(starts[first], starts[last]),)
