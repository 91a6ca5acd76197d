"""Sweeping one batch of columns with a sparse or a low-rank factor, within one task."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from outcore.base.regions import Coord, ceil_div
from outcore.graph.core.node import Node, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead, Reads, bound_records, get_fields
from outcore.graph.linalg.batches import ColumnBatches
from outcore.graph.linalg.cholesky.parts import blame_store
from outcore.storage.source import Block

# Rows go back into the user's order about this many elements at a time.
_MOVED_ELEMENTS = 2**15


@node
class SweepBatches(ColumnBatches):
    """The tiles of `FactorSweeps`. A batch is swept with its rows in the factor's order."""

    factor: Node
    solves: bool
    adjoints: tuple[bool, ...]
    operand: Node
    width: int
    name = "cho_solve"

    def list_diagonal_records(self) -> Sequence[int]:
        """List the records whose `users` make up the permutation."""
        raise NotImplementedError

    def list_sweep_reads(self, adjoint: bool) -> Iterable[FieldRead]:
        """Yield what `sweep` takes."""
        raise NotImplementedError

    def count_entries(self) -> float:
        """Return the entries of the factor that a sweep multiplies by."""
        raise NotImplementedError

    def count_sweeping_bytes(self) -> int:
        """Return the most that `sweep` holds."""
        raise NotImplementedError

    def sweep(self, x: np.ndarray, reader: Reader, adjoint: bool) -> None:
        """Multiply `x` in place by L or Lᴴ, or by its inverse."""
        raise NotImplementedError

    def find_step(self, adjoint: bool) -> int:
        """Return 1 if a sweep in place starts at the first row, and -1 if at the last."""
        return 1 if self.solves != adjoint else -1

    def reads(self, coord: Coord) -> Reads:
        factor, records = self.factor, range(self.factor.size)
        users = (FieldRead(factor, at, {"users": None}) for at in self.list_diagonal_records())
        yield bound_records(factor, records, 8 * self.shape[0], users)
        yield self.declare_operand(coord)
        size = int(get_fields(factor).likely_bytes.sum())
        for adjoint in self.adjoints:
            yield bound_records(factor, records, size, self.list_sweep_reads(adjoint))

    def work(self, coord: Coord) -> Work:
        return Work(self.count_flops(coord, len(self.adjoints) * self.count_entries()))

    def working_bytes(self) -> int:
        moving = 3 * _count_moved_rows(self.width) * (self.width * self.dtype.itemsize + 16)
        steps = self.count_loading_bytes(), self.count_sweeping_bytes(), moving
        return max(steps) + 24 * self.shape[0]

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        with blame_store(self.factor):
            users = np.concatenate([next(reader)[0] for _ in self.list_diagonal_records()])
            places = np.empty(len(out), np.intp)
            places[users] = np.arange(len(out))
            for piece in self.list_piece_rows():
                out[places[piece]] = next(reader)
            for adjoint in self.adjoints:
                self.sweep(out, reader, adjoint)
        _restore_rows(out, users, places, _count_moved_rows(self.width))
        return out


def _count_moved_rows(width: int) -> int:
    return ceil_div(_MOVED_ELEMENTS, width)


def _restore_rows(x: np.ndarray, users: np.ndarray, places: np.ndarray, step: int) -> None:
    """Move row `i` to `users[i]` in place. This changes `users` and its inverse, `places`."""
    for first in range(0, len(x), step):
        rows = slice(first, stop := first + step)
        wanted = x.take(places[rows], axis=0)
        vacated = places[rows][places[rows] >= stop]
        evicted = first + np.flatnonzero(users[rows] >= stop)
        x[vacated], users[vacated] = x.take(evicted, axis=0), users[evicted]
        places[users[vacated]], x[rows] = vacated, wanted
