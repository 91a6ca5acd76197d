"""The stages of a segment reduction: each tile finds its own rows, and folds them."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from outcore.base.errors import InputChangedError
from outcore.base.regions import Coord, Grid, Region, Shape, ceil_div, meet, split, volume, whole
from outcore.graph.array.reduce import ReductionFold
from outcore.graph.core import cost
from outcore.graph.core.node import Node, Read, Work
from outcore.graph.core.reader import Reader, footprint
from outcore.graph.segments.ids import check_order, check_range, read_sorted, with_next_row
from outcore.kernels.reductions.column_products import ColumnProducts
from outcore.kernels.reductions.declared import PROD
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

if TYPE_CHECKING:
    from outcore.graph.segments.op import SegmentReduce

Borders = tuple[int, list[int]]  # a step in rows, and the ids at its multiples and at the end


class SegmentTiles(ReductionFold):
    exhaustive = compiled = estimated = True

    def __init__(
        self,
        op: SegmentReduce,
        operand: Node,
        ids: Node,
        tile: Shape,
        step: int,
        borders: Borders | None,
    ) -> None:
        self.name, self.reduction, self.is_sorted = op.name, op.reduction, op.is_sorted
        self.operand, self.ids, self.inputs = operand, ids, (operand, ids)
        self.tile, self.step, self.borders = tile, step, borders
        self.set_layout(Layout(Grid.regular(op.shape, tile), op.dtype))

    def spans(self, region: Region) -> Sequence[range]:
        rows = range(self.ids.size)
        if self.borders is not None:
            step, ids = self.borders
            first, last = bisect_left(ids, region[0].start), bisect_left(ids, region[0].stop)
            rows = rows[max(0, first - 1) * step : last * step]
        return [rows] if rows else []

    def span_work(self, region: Region, span: range) -> Work:
        share = 1.0
        if self.borders is not None:
            step, ids = self.borders
            reach = range(ids[span.start // step], ids[ceil_div(span.stop, step)] + 1)
            share = len(meet(reach, region[0])) / len(reach)
        data, next_too = (span, *region[1:]), with_next_row(self.ids, span)
        reads = [Read(self.operand, data, share), Read(self.ids, (next_too,))]
        return Work(volume(data) * share, reads, cost.SIMPLE / 2)

    def working_bytes(self) -> int:
        rows = range(min(self.step + 1, self.ids.size))
        data = (rows, *whole(self.tile[1:]))
        reading = footprint(self.operand, data) + footprint(self.ids, (rows,))
        converting = min(2**20, 16 * (volume(data) + math.prod(self.tile)))
        return self.state_bytes + reading + self.operand.block_bytes(data) + converting

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        segments = region[0]
        flat = state.reshape(self.planes, len(segments), -1)
        for rows in split(span, self.step):
            if self.is_sorted:
                ids = read_sorted(self.name, reader, self.ids, rows)
                own = _own_rows(ids, segments)
                rows, ids = rows[own], ids[own]
            else:
                ids = reader.read(self.ids, (rows,))
                check_range(self.name, 0, int(ids.max()), self.shape[0])
            if rows:
                data = reader.read(self.operand, (rows, *region[1:]))
                self.reduction.absorb_rows(flat, data.reshape(len(rows), -1), ids, segments.start)
                del data

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        is_column = self.is_sorted and self.size == self.shape[0]
        if not (is_column and self.reduction is PROD and ColumnProducts.takes(self.dtype)):
            return super().compute(coord, reader, out)
        region = self.layout.grid.region(coord)
        products = ColumnProducts(out.reshape(-1), region[0].start)
        for rows, ids in self._pieces(region, reader):
            data = reader.read(self.operand, (rows, *region[1:]))
            if not products.add(data.reshape(-1), ids):
                self._refuse_order(reader, region)
            del data
        products.close()
        return out

    def _refuse_order(self, reader: Reader, region: Region) -> NoReturn:
        for span in self.spans(region):
            for rows in split(span, self.step):
                read_sorted(self.name, reader, self.ids, rows)
        raise InputChangedError(f"{self.name}: the ids changed while they were read; rerun")

    def _pieces(self, region: Region, reader: Reader) -> Iterator[tuple[range, np.ndarray]]:
        """A tile's rows and their ids, whose order is left for the caller to check.

        The order of the rows around them is checked here. Each stretch between two borders is the
        duty of the tile that holds its first id, so no stretch is missed or checked twice.
        """
        step, borders = self.borders or (0, [])
        duty = bisect_left(borders, region[0].start) * step
        for rows in (piece for span in self.spans(region) for piece in split(span, self.step)):
            next_too = with_next_row(self.ids, rows)
            ids = reader.read(self.ids, (next_too,))
            own = _own_rows(ids[: len(rows)], region[0])
            before = slice(max(0, duty - rows.start), own.start + 1)
            after = slice(max(0, duty - rows.start, own.stop - 1), None)
            for part in (before, after):
                check_order(self.name, ids[part], next_too[part])
            if rows[own]:
                yield rows[own], ids[own]


def _own_rows(ids: np.ndarray, segments: range) -> slice:
    ends = np.array([segments.start - 1, segments.stop - 1], np.int64)
    ends = ends.clip(max=np.iinfo(ids.dtype).max).astype(ids.dtype)
    return slice(*np.searchsorted(ids, ends, side="right").tolist())
