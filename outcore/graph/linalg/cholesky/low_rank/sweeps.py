"""Solving and multiplying with a low-rank factor. A task is one row of tiles, or one column."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from outcore.base.regions import Coord
from outcore.graph.core.node import Node, Read, Waits, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.records import RecordStage, declare_read, get_fields
from outcore.graph.linalg.cholesky import shuffle
from outcore.graph.linalg.cholesky.low_rank.records import TileReader, Tiling, count_reading_bytes
from outcore.storage.source import Block


@node
class Sweep(RecordStage):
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
        self._follows_sweep = isinstance(self.operand, Sweep)
        sizes = np.outer(self.batches.widths, np.diff(self.tiling.starts)).ravel()
        dtypes = dict.fromkeys(("values", "result"), self.value_dtype)
        self.set_fields(dtypes, np.transpose([sizes, sizes]))

    @property
    def peers(self) -> tuple[Sweep]:
        return (self,)

    def tiles(self) -> Iterable[Coord]:
        return [(at,) for at in range(self.size)[:: -1 if self.adjoint else 1]]

    def _find_others(self, i: int) -> range:
        """Return the tiles of the vector that go into tile `i`, besides itself."""
        if self.adjoint is None:
            return range(0)
        return range(i + 1, self.tiling.count) if self.adjoint else range(i)

    def _declare_inputs(self, position: int) -> list[Read]:
        tiling, (batch, i) = self.tiling, divmod(position, self.tiling.count)
        others, first = self._find_others(i), position - i
        records = [tiling.find_record(max(i, k), min(i, k)) for k in (i, *others)]
        size = 0 if self.adjoint is None else get_fields(self.factor).likely_bytes[records].sum()
        reads = [declare_read(self.factor, range(self.factor.size), size)]
        if not self._follows_sweep:
            return [*reads, *self.batches.declare(self.operand, batch, i)]
        read = [i] if self.solves else [i, *others]
        return [*reads, Read(self.operand, (range(first + min(read), first + max(read) + 1),), 0.5)]

    def work(self, coord: Coord) -> Work:
        batch, i = divmod(coord[0], self.tiling.count)
        width, reads = int(self.batches.widths[batch]), self._declare_inputs(coord[0])
        size = reads[0].times * get_fields(self.factor).likely_bytes.sum()
        flops = 2 * width * float(size) / self.factor.dtype.itemsize
        if self.solves and (others := self._find_others(i)):
            first = coord[0] - i
            reads.append(Read(self, (range(first + others.start, first + others.stop),), 0.5))
        return Work(flops * (4 if self.value_dtype.kind == "c" else 1), reads, 1 + 16 / width)

    def waits_for(self, coord: Coord) -> Waits:
        is_chained = self.solves and self._find_others(coord[0] % self.tiling.count)
        before = [(self, (coord[0] + (1 if self.adjoint else -1),))] if is_chained else []
        return Waits(self._declare_inputs(coord[0]), before)

    def working_bytes(self) -> int:
        reading = count_reading_bytes(self.factor, self.tiling, self.value_dtype)
        return reading + 2 * self.tile_bytes + 24 * self.tiling.edge

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        (batch, i), source = (
            divmod(coord[0], self.tiling.count),
            TileReader(reader, self.tiling, self.factor),
        )
        width, first = int(self.batches.widths[batch]), coord[0] - i
        by_user = np.argsort(source.read_users(i))
        values = np.zeros((len(by_user), width), self.value_dtype)

        def read(stage: Node, k: int) -> np.ndarray:
            return reader.record(stage, first + k, "values").reshape(-1, width)

        if not self._follows_sweep:
            rows = self.batches.collect(reader, self.operand, batch, i)
            values[by_user] = rows.reshape(-1, width)
            del rows
        elif self.solves:
            values[...] = read(self.operand, i)
        if self.adjoint is not None:
            known, sign = (self, -1) if self.solves else (self.operand, 1)
            for k in (*self._find_others(i), *(() if self.solves else (i,))):
                source.add_product(values, max(i, k), min(i, k), read(known, k), self.adjoint, sign)
            if self.solves:
                source.divide(values, i, self.adjoint)
        return {"values": values.reshape(-1), "result": values[by_user].reshape(-1)}
