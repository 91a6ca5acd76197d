"""Solving and multiplying with a low-rank factor. A task is one row of tiles, or one column."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from outcore.base.regions import Coord
from outcore.graph.core.node import Node, Waits, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, FieldRead, Reads, bound_records, get_fields
from outcore.graph.core.records import RecordStage
from outcore.graph.linalg.cholesky import shuffle
from outcore.graph.linalg.cholesky.low_rank.records import TileReader, Tiling, count_reading_bytes
from outcore.storage.source import Block


@node
class LowRankSweep(RecordStage):
    """L or Lᴴ, or its inverse if it `solves`, times the chunks or the sweep that is `operand`.

    A record has one batch of a tile's rows: as `values` in the factor's order, and as `result` in
    the user's. A product cannot go back to the chunks for the rows of other tiles, so it follows a
    sweep that only reorders, for which `adjoint` is None.
    """

    factor: Node
    tiling: Tiling
    value_dtype: np.dtype
    solves: bool
    adjoint: bool | None
    operand: Node
    batches: shuffle.Batches
    estimated = True

    def __post_init__(self) -> None:
        self.name = ("solve" if self.solves else "multiply") + ("_up" if self.adjoint else "_down")
        if self.adjoint is None:
            self.name = "reorder"
        # On a worker the operand is only a stand-in, whose type says nothing.
        self._follows_sweep = isinstance(self.operand, LowRankSweep)
        sizes = np.outer(self.batches.widths, np.diff(self.tiling.starts)).ravel()
        dtypes = dict.fromkeys(("values", "result"), self.value_dtype)
        self.set_fields(dtypes, np.transpose([sizes, sizes]))

    def tiles(self) -> Iterable[Coord]:
        return [(at,) for at in range(self.size)[:: -1 if self.adjoint else 1]]

    def _find_others(self, i: int) -> range:
        """Return the tiles of the vector that go into tile `i`, besides itself."""
        if self.adjoint is None:
            return range(0)
        return range(i + 1, self.tiling.count) if self.adjoint else range(i)

    def _list_terms(self, i: int) -> list[int]:
        """List the tiles of the vector that are multiplied. A solve divides by the diagonal."""
        return [*self._find_others(i), *[i] * (not self.solves and self.adjoint is not None)]

    def _count_factor_bytes(self, i: int) -> float:
        tiles = () if self.adjoint is None else (i, *self._find_others(i))
        records = [self.tiling.find_record(max(i, k), min(i, k)) for k in tiles]
        return float(get_fields(self.factor).likely_bytes[records].sum())

    def reads(self, coord: Coord) -> Reads:
        tiling, factor, (batch, i) = self.tiling, self.factor, divmod(coord[0], self.tiling.count)
        first, terms = coord[0] - i, self._list_terms(i)
        known = self if self.solves else self.operand

        def list_reads() -> Iterator[FieldRead]:
            for k in terms:
                yield FieldRead(known, first + k, {"values": None})
                yield from tiling.list_reads(factor, max(i, k), min(i, k))
            if self.solves and self.adjoint is not None:
                yield from tiling.list_reads(factor, i, i, self.adjoint)

        yield FieldRead(factor, tiling.find_record(i, i), {"users": None})
        if not self._follows_sweep:
            yield from self.batches.declare(self.operand, batch, i)
        elif self.solves:
            yield FieldRead(self.operand, coord[0], {"values": None})
        if terms:
            yield Bound(known, (range(first + min(terms), first + max(terms) + 1),), 0.5)
        yield bound_records(factor, range(factor.size), self._count_factor_bytes(i), list_reads())

    def work(self, coord: Coord) -> Work:
        batch, i = divmod(coord[0], self.tiling.count)
        width = int(self.batches.widths[batch])
        flops = 2 * width * self._count_factor_bytes(i) / self.factor.dtype.itemsize
        return Work(flops * (4 if self.value_dtype.kind == "c" else 1), 1 + 16 / width)

    def waits_for(self, coord: Coord) -> Waits:
        is_chained = self.solves and self._find_others(coord[0] % self.tiling.count)
        return Waits(self, [(coord[0] + (1 if self.adjoint else -1),)] if is_chained else [])

    def working_bytes(self) -> int:
        reading = count_reading_bytes(self.factor, self.tiling, self.value_dtype)
        return reading + 2 * self.tile_bytes + 24 * self.tiling.edge

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        batch, i = divmod(coord[0], self.tiling.count)
        source, by_user = TileReader(reader, self.tiling, self.factor), np.argsort(next(reader)[0])
        width = int(self.batches.widths[batch])
        values = np.zeros((len(by_user), width), self.value_dtype)
        if not self._follows_sweep:
            values[by_user] = self.batches.collect(reader, i).reshape(-1, width)
        elif self.solves:
            values[...] = next(reader)[0].reshape(-1, width)
        adjoint, sign = bool(self.adjoint), -1 if self.solves else 1
        for k in self._list_terms(i):
            known = next(reader)[0].reshape(-1, width)
            source.add_product(values, max(i, k), min(i, k), known, adjoint, sign)
            del known
        if self.solves and self.adjoint is not None:
            source.divide(values, i, adjoint)
        return {"values": values.reshape(-1), "result": values[by_user].reshape(-1)}
