"""The numeric factorization. It is left-looking, so each task makes one record, once.

    L(j, j) = chol(A(j, j) - Σ L(j, k) L(j, k)ᴴ)
    L(i, j) = (A(i, j) - Σ L(i, k) L(j, k)ᴴ) L(j, j)⁻ᴴ

Near the root each group waits for the one before it, which would leave workers idle. So there a
partial takes the terms of all but the last few groups, and starts early. The terms are subtracted
in the same order either way, so the bits do not depend on the cluster.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.errors import NotPositiveDefiniteError
from outcore.base.regions import Coord, split
from outcore.base.warning import warn
from outcore.graph.core.node import Node, Read, Stage, Work
from outcore.graph.core.reader import Reader, footprint
from outcore.graph.core.records import RecordStage
from outcore.graph.linalg.cholesky.sparse import records
from outcore.graph.linalg.cholesky.sparse.blocking import Blocking
from outcore.graph.linalg.cholesky.sparse.records import Cell, CellReader, Structure, read_field
from outcore.kernels.dense import triangular
from outcore.storage.source import Block

# A partial is worth writing and reading back only if it takes this many flops for each entry.
_LEAST_PARTIAL_FLOPS = 1000


class Inputs(NamedTuple):
    """Lowered vectors. The first three are the entries of the reordered lower triangle."""

    rows: Node
    columns: Node
    data: Node
    diagonal: Node
    users: Node
    fronts: Node
    indexes: Node


@dataclass(frozen=True, eq=False)
class Factorization:
    """What the stages of one factorization share."""

    blocking: Blocking
    vectors: Inputs
    entry_starts: np.ndarray  # This is where each group's entries of the matrix begin.
    slots: int

    @property
    def lookahead(self) -> int:
        """How many groups before its own a partial leaves out."""
        return max(2, math.isqrt(self.slots))

    def count_flops(self, record: int) -> tuple[float, float]:
        """Return the flops of a record, and about how many of them a partial could take."""
        table = self.blocking
        cells, group = table.get_cells(record), table.get_group(record)
        total = float(table.cell_flops[cells.start : cells.stop].sum())
        depth = 2 * table.widths[max(0, group - self.lookahead) : group].sum() + table.widths[group]
        return total, max(0.0, total - float(depth) * table.count_entries(cells))

    def choose_partials(self) -> list[int]:
        """Return the records of groups whose subtrees are more than one slot's share of work."""
        table = self.blocking
        below = np.add.reduceat(table.cell_flops.astype(np.float64), table.group_cells[:-1])
        share = 0.75 * below.sum() / self.slots if self.slots > 1 else math.inf
        for group in np.flatnonzero(table.parents >= 0):
            below[table.parents[group]] += below[group]
        return [
            record
            for group in np.flatnonzero(below > share)
            for record in table.get_records(group)
            if self.count_flops(record)[1]
            > _LEAST_PARTIAL_FLOPS * table.count_entries(table.get_cells(record))
        ]


class _Step(NamedTuple):
    record: int
    sources: range  # These are the groups whose terms are subtracted.
    start: int | None  # This is the partial to start from. Without one, it is the matrix.


class _Updates(RecordStage):
    """What the factor and its partials have in common."""

    compiled = True
    shared: Factorization
    factor: RecordStage
    partials: RecordStage

    def _find_step(self, position: int) -> _Step:
        raise NotImplementedError

    @property
    def _value_dtype(self) -> np.dtype:
        return self.shared.vectors.data.dtype

    def _declare_inputs(self, step: _Step) -> list[Read]:
        table, vectors = self.shared.blocking, self.shared.vectors
        cells, group = table.get_cells(step.record), table.get_group(step.record)
        reads = [Read(vectors.indexes, _span(table.index_starts, cells.start, cells.stop))]
        if step.start is not None:
            return [*reads, Read(self.partials, (range(step.start, step.start + 1),))]
        entries = _span(self.shared.entry_starts, group, group + 1)
        return reads + [Read(vector, entries) for vector in vectors[:3] if entries[0]]

    def _declare_sources(self, step: _Step) -> Read:
        table, entries = self.shared.blocking, 0
        for top, cells in self._find_terms(step):
            entries += table.count_entries(range(top, top + 1))
            entries += table.count_entries(cells[top in cells :])
        size = entries * self._value_dtype.itemsize
        return records.declare_read(self.factor, range(step.record), size)

    def _find_terms(self, step: _Step) -> Iterator[tuple[int, range]]:
        """Yield each cell (j, k) that is needed, with the cells (i, k) that it multiplies."""
        table = self.shared.blocking
        rows = table.find_rows(step.record)
        for source, top in table.find_sources(table.get_group(step.record), step.sources):
            if cells := table.find_cells(source, rows):
                yield top, cells

    def waits_for(self, coord: Coord) -> tuple[Sequence[Read], Sequence[tuple[Stage, Coord]]]:
        # A record waits for its children's records of the same rows, and so for all descendants'.
        table, step = self.shared.blocking, self._find_step(coord[0])
        group, rows = table.get_group(step.record), table.find_rows(step.record)
        awaited, pending = [], list(table.children[group])
        while pending:
            if (child := pending.pop()) >= step.sources.stop:
                pending += table.children[child]
                continue
            for record in table.get_records(child):
                theirs = table.find_rows(record)
                if group in theirs or (theirs.start < rows.stop and rows.start < theirs.stop):
                    awaited.append(record)
        if self is self.factor and step.record > table.first_records[group]:
            awaited.append(int(table.first_records[group]))
        return self._declare_inputs(step), [(self.factor, (record,)) for record in awaited]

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

    def _accumulate(self, step: _Step, reader: Reader, tools: Any) -> tuple[Cell, list[Cell]]:
        """Return a record's vectors and its cells, with the step's terms subtracted."""
        from outcore.kernels.supernodal.factor import subtract_product

        table = self.shared.blocking
        own = table.get_cells(step.record)
        index = reader.read(
            self.shared.vectors.indexes, _span(table.index_starts, own.start, own.stop)
        )
        if step.start is None:
            joined = Cell(
                index.copy(), buffers.empty((table.count_entries(own),), self._value_dtype)
            )
        else:
            values = read_field(reader, self.partials, step.start, "values")
            joined = Cell(index.copy(), values if values.flags.writeable else values.copy())
        del index
        cells = records.split_cells(table, own, joined)
        targets = dict(zip(table.cell_rows[own.start : own.stop].tolist(), cells, strict=True))
        if step.start is None:
            joined.values[:] = 0
            self._assemble(table.get_group(step.record), targets, reader)
        source = CellReader(reader, table, self.factor)
        for top, lower in self._find_terms(step):
            right = source.read(top)
            if top in lower:
                subtract_product(*tools, *cells[0], *right, *right, True)
            for cell, left in source.stream(lower[top in lower :]):
                # Without a panel that has rows in both groups, there is no product and no target.
                if (target := targets.get(table.cell_rows[cell])) is not None:
                    subtract_product(*tools, *target, *left, *right, False)
                del left
            del right
        return joined, cells

    def _assemble(self, group: int, targets: dict[int, Cell], reader: Reader) -> None:
        from outcore.kernels.supernodal.cells import assemble

        for span in split(_span(self.shared.entry_starts, group, group + 1)[0], self._chunk):
            entries = [np.array(reader.read(each, (span,))) for each in self.shared.vectors[:3]]
            for row, cell in targets.items():
                rows = self.shared.blocking.get_columns(row)
                assemble(*cell, rows.start, rows.stop, *entries)


class SupernodalPartials(_Updates):
    """For the `chosen` records, the matrix less the terms of all but the last few groups."""

    name = "cho_factor_partial"

    def __init__(self, shared: Factorization, factor: RecordStage, chosen: list[int]) -> None:
        self.shared, self.factor, self.chosen = shared, factor, chosen
        self.inputs = (*shared.vectors, factor)
        sizes = np.diff(shared.blocking.value_starts[shared.blocking.record_cells])
        self.set_fields({"values": self._value_dtype}, sizes[chosen])

    def _find_step(self, position: int) -> _Step:
        group = self.shared.blocking.get_group(self.chosen[position])
        return _Step(self.chosen[position], range(group - self.shared.lookahead), None)

    def work(self, coord: Coord) -> Work:
        step = self._find_step(coord[0])
        flops = self.shared.count_flops(step.record)[1] * (
            4 if self._value_dtype.kind == "c" else 1
        )
        return Work(flops, [*self._declare_inputs(step), self._declare_sources(step)])

    def working_bytes(self) -> int:
        return super().working_bytes() + records.count_index_bytes(self.shared.blocking)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        tools = records.make_tools(self.shared.blocking, self._value_dtype)
        values = self._accumulate(self._find_step(coord[0]), reader, tools)[0].values
        values.flags.writeable = False  # If it stays in memory, its reader then takes a copy.
        return {"values": values}


class SupernodalFactor(_Updates):
    """The records of the factor. `summary` is its line in the plan."""

    name = "cho_factor"
    exhaustive = True

    def __init__(self, shared: Factorization, permutation: np.ndarray, summary: str) -> None:
        self.shared, self.factor, self.summary = shared, self, summary
        self.structure = Structure(shared.blocking, permutation)
        self.set_fields(*records.describe_fields(shared.blocking, self._value_dtype))
        chosen = shared.choose_partials()
        self._starts = {record: position for position, record in enumerate(chosen)}
        self.inputs = (*shared.vectors, self)
        if chosen:
            self.partials = SupernodalPartials(shared, self, chosen)
            self.inputs += (self.partials,)

    def __getstate__(self) -> dict[str, Any]:
        # Only planning needs the permutation, which is too long to be sent with a task.
        return {name: value for name, value in vars(self).items() if name != "structure"}

    def remark(self, bytes_read: int) -> str:
        return self.summary

    def _find_step(self, position: int) -> _Step:
        group, start = self.shared.blocking.get_group(position), self._starts.get(position)
        first = 0 if start is None else group - self.shared.lookahead
        return _Step(position, range(first, group), start)

    def _declare_inputs(self, step: _Step) -> list[Read]:
        table, vectors = self.shared.blocking, self.shared.vectors
        reads, group = super()._declare_inputs(step), table.get_group(step.record)
        if step.record == table.first_records[group]:
            reads += [Read(each, (table.get_columns(group),)) for each in vectors[3:5]]
            if (front := _span(table.front_starts, group, group + 1))[0]:
                reads.append(Read(vectors.fronts, front))
        return reads

    def work(self, coord: Coord) -> Work:
        table, step = self.shared.blocking, self._find_step(coord[0])
        total, early = self.shared.count_flops(step.record)
        flops = (total - early * (step.start is not None)) * (
            4 if self._value_dtype.kind == "c" else 1
        )
        reads = [*self._declare_inputs(step), self._declare_sources(step)]
        group = table.get_group(step.record)
        if step.record > (first := int(table.first_records[group])):
            size = table.count_entries(table.find_cells(group)[:1]) * self._value_dtype.itemsize
            reads.append(records.declare_read(self, range(first, first + 1), size))
        other = records.ENTRY_FLOPS * table.count_entries(table.get_cells(step.record))
        return Work(flops, reads, 1 + other / max(1, flops))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        from outcore.kernels.supernodal.factor import divide_cell

        table, (record,) = self.shared.blocking, coord
        group, tools = table.get_group(record), records.make_tools(table, self._value_dtype)
        joined, cells = self._accumulate(self._find_step(record), reader, tools)
        fields = dict.fromkeys(("blocking", "logdet", "users", "front"), np.empty(0, np.int32))
        if record == table.first_records[group]:
            diagonal = cells.pop(0)
            fields |= self._factor_diagonal(group, diagonal, reader, tools)
        else:
            diagonal = CellReader(reader, table, self).read(table.find_cells(group).start)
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

        table, vectors = self.shared.blocking, self.shared.vectors
        columns = table.get_columns(group)
        failed = factor_cell(*tools, *cell)
        users = np.array(reader.read(vectors.users, (columns,)))
        if failed >= 0:
            raise NotPositiveDefiniteError(
                f"cho_factor: the matrix is not positive definite: the pivot of row "
                f"{users[failed - columns.start]} (counting from 0) is not a positive, finite "
                "number. Check its lower triangle, use float64, or add to its diagonal"
            )
        pivots = cell.values[find_diagonal(cell.index, len(columns))].real.astype(np.float64)
        _warn_if_singular(pivots, reader.read(vectors.diagonal, (columns,)), table.size)
        return {
            "blocking": table.pack() if group == 0 else np.empty(0, np.int64),
            "logdet": 2 * np.log(pivots).sum(keepdims=True),
            "users": users,
            "front": np.array(
                reader.read(vectors.fronts, _span(table.front_starts, group, group + 1))
            ),
        }


def _span(starts: np.ndarray, first: int, last: int) -> tuple[range]:
    return (range(starts[first], starts[last]),)


def _warn_if_singular(pivots: np.ndarray, diagonal: np.ndarray, size: int) -> None:
    # A pivot that should be zero holds the rounding errors of up to `size` earlier columns.
    eps = np.finfo(diagonal.dtype).eps
    if (pivots**2 <= min(4 * size * eps, 4 * math.sqrt(eps)) * diagonal).any():
        warn(
            "cho_factor: a pivot is as small as its rounding error, so the matrix is singular to "
            "working precision and the results may be meaningless. If it is a Laplacian, fix one "
            "unknown of each connected part; otherwise use float64, or add to its diagonal"
        )
