"""Sweeping one batch of columns with a sparse factor, one group after another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from outcore.graph.core.node import node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead
from outcore.graph.linalg.cholesky.batches import SweepBatches
from outcore.graph.linalg.cholesky.sparse import records
from outcore.graph.linalg.cholesky.sparse.sweeps import apply_cells, count_cell_bytes


@node
class SparseBatches(SweepBatches):
    """Batches that are swept with a sparse factor."""

    compiled = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._blocking = records.find_structure(self.factor).blocking

    def list_diagonal_records(self) -> Sequence[int]:
        return self._blocking.first_records[:-1].tolist()

    def list_sweep_reads(self, adjoint: bool) -> Iterable[FieldRead]:
        table = self._blocking
        for group in table.groups[:: self.find_step(adjoint)]:
            yield FieldRead(self.factor, table.first_records[group], {"front": None})
            cells = table.find_cells(group)
            yield from records.CellStream(table, self.factor).list_reads(cells, adjoint)

    def count_entries(self) -> float:
        return int(self._blocking.value_starts[-1])

    def count_sweeping_bytes(self) -> int:
        table, row = self._blocking, self.width * self.dtype.itemsize
        rows = int((np.diff(table.group_columns) + np.diff(table.front_starts)).max())
        copies = 2 if self.solves else 3
        return count_cell_bytes(self.factor, table, self.dtype, row) + rows * (copies * row + 32)

    def sweep(self, x: np.ndarray, reader: Reader, adjoint: bool) -> None:
        table = self._blocking
        for group in table.groups[:: self.find_step(adjoint)]:
            (front,), columns = next(reader), table.get_columns(group)
            records.check_front(table, group, front)
            rows = np.concatenate([np.arange(columns.start, columns.stop, dtype=np.int32), front])
            source, own = x.take(rows, axis=0), len(columns)
            if adjoint:  # As in `SparseSweep`, conjugating the vectors turns Lᴴ into Lᵀ.
                np.conjugate(source, out=source)
            target = source if self.solves else np.zeros_like(source)
            if not self.solves and not adjoint:
                target[own:] = source[own:]
            cells = self.factor, table, group
            apply_cells(reader, cells, (rows, source, target), self.solves, adjoint)
            x[columns.start : columns.stop] = target[:own].conj() if adjoint else target[:own]
            if not adjoint:
                x[front] = target[own:]
            del source, target
