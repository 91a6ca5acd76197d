"""The stages of a segment reduction, in which each tile finds its own rows and folds them."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from outcore.base.errors import InputChangedError
from outcore.base.regions import (
    Coord,
    Grid,
    Region,
    ceil_div,
    extent,
    meet,
    overlap,
    split,
    volume,
    whole,
)
from outcore.graph.array.reduce_tiles import ReductionFold
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint, tile_footprint
from outcore.graph.core.node import Node, Read, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.segments.ids import add_next_row, check_order, check_range, read_sorted
from outcore.kernels.reductions.column_products import ColumnProducts
from outcore.kernels.reductions.declared import PROD, SUM, Reduction
from outcore.kernels.reductions.entries import Reducer, absorb_zeros, locate_entries
from outcore.kernels.reductions.wrapping import WrapCheck
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# A step in rows, with the ids at each multiple of that step and in the last row.
Borders = tuple[int, list[int]]


def watch_wrapping(
    reduction: Reduction, dtype: np.dtype, op: str, warns: bool
) -> Reduction | WrapCheck:
    """Return `reduction`, with a check if it `warns` and its results can wrap around."""
    can_wrap = dtype.kind in "iu" and reduction in (SUM, PROD)
    return WrapCheck(reduction, dtype, op) if warns and can_wrap else reduction


@node
class SegmentTiles(ReductionFold):
    """Each tile holds some segments, and reads the operand `step` rows at a time."""

    operand: Node
    ids: Node
    arithmetic: Reducer
    name: str
    is_sorted: bool
    borders: Borders | None
    dtype: np.dtype
    grid: Grid
    step: int
    exhaustive = compiled = estimated = True

    def __post_init__(self) -> None:
        self.tile = self.grid.tile
        self.set_layout(Layout(self.grid, self.dtype))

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
        data, next_too = (span, *region[1:]), add_next_row(self.ids, span)
        reads = [Read(self.operand, data, share), Read(self.ids, (next_too,))]
        return Work(volume(data) * share, reads, cost.SIMPLE / 2)

    def working_bytes(self) -> int:
        rows = range(min(self.step + 1, self.ids.size))
        data = (rows, *whole(self.tile[1:]))
        reading = footprint(self.operand, data) + footprint(self.ids, (rows,))
        converting = min(2**20, 16 * (volume(data) + math.prod(self.tile)))
        if isinstance(self.arithmetic, WrapCheck):
            converting += 8 * volume(data) + 9 * math.prod(self.tile)
        return self.state_bytes + reading + self.operand.block_bytes(data) + converting

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        flat = state.reshape(self.planes, len(region[0]), -1)
        for rows, ids in self._read_ids(region[0], span, reader):
            data = reader.read(self.operand, (rows, *region[1:]))
            self.arithmetic.absorb_rows(flat, data.reshape(len(rows), -1), ids, region[0].start)
            del data

    def _read_ids(
        self, segments: range, span: range, reader: Reader
    ) -> Iterator[tuple[range, np.ndarray]]:
        """Yield the runs of rows in `span` that may belong to `segments`, and their checked ids."""
        for rows in split(span, self.step):
            if self.is_sorted:
                ids = read_sorted(self.name, reader, self.ids, rows)
                own = _find_own_rows(ids, segments)
                rows, ids = rows[own], ids[own]
            else:
                ids = reader.read(self.ids, (rows,))
                check_range(self.name, 0, int(ids.max()), self.shape[0])
            if rows:
                yield rows, ids

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        is_column = self.is_sorted and self.size == self.shape[0] and not self.operand.sparse
        if not (is_column and self.arithmetic == PROD and ColumnProducts.takes(self.dtype)):
            return super().compute(coord, reader, out)
        region = self.layout.grid.region(coord)
        products = ColumnProducts(out.reshape(-1), region[0].start)
        for rows, ids in self._read_own_ids(region, reader):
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

    def _read_own_ids(self, region: Region, reader: Reader) -> Iterator[tuple[range, np.ndarray]]:
        """Yield a tile's rows and their ids, whose order is left for the caller to check.

        The order of the rows around them is checked here. Each stretch between two borders is the
        duty of the tile that holds its first id, so no stretch is missed or checked twice.
        """
        step, borders = self.borders or (0, [])
        duty = bisect_left(borders, region[0].start) * step
        for rows in (piece for span in self.spans(region) for piece in split(span, self.step)):
            next_too = add_next_row(self.ids, rows)
            ids = reader.read(self.ids, (next_too,))
            own = _find_own_rows(ids[: len(rows)], region[0])
            before = slice(max(0, duty - rows.start), own.start + 1)
            after = slice(max(0, duty - rows.start, own.stop - 1), None)
            for part in (before, after):
                check_order(self.name, ids[part], next_too[part])
            if rows[own]:
                yield rows[own], ids[own]


@node
class SparseSegmentTiles(SegmentTiles):
    """Reduces the stored entries of a sparse matrix, and then the zeros that remain."""

    def span_work(self, region: Region, span: range) -> Work:
        data, ids = super().span_work(region, span).reads
        assert self.operand.pattern is not None
        entries = self.operand.pattern.bound(data.region) * data.times
        return Work(entries, [data, ids], 10 * cost.SIMPLE)

    def working_bytes(self) -> int:
        assert self.operand.pattern is not None
        rows = range(min(self.step + 1, self.ids.size))
        ids = footprint(self.ids, (rows,)) + 24 * len(rows)
        entries = tile_footprint(self.operand, 2) + 40 * self.operand.pattern.most
        # A sum needs no zeros. Other reductions count the entries, and merge a second state.
        zeros = 0 if self.arithmetic == SUM else self.state_bytes + 18 * math.prod(self.tile)
        return self.state_bytes + zeros + ids + entries + min(2**20, 2 * self.state_bytes)

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        (segments, columns), pattern = region, self.operand.pattern
        assert pattern is not None
        flat = state.reshape(self.planes, -1, 1)
        stored = None if self.arithmetic == SUM else np.zeros(volume(region), np.int64)
        sizes = np.zeros(0 if stored is None else len(segments), np.int64)
        for rows, ids in self._read_ids(segments, span, reader):
            is_own = (ids >= segments.start) & (ids < segments.stop)
            places = np.where(is_own, ids.astype(np.int64) - segments.start, -1)
            if stored is not None:
                np.add.at(sizes, places[is_own], 1)
            for tile in pattern.occupied((rows, columns)):
                piece = overlap((rows, columns), pattern.grid.region(tile))
                block = reader.read(self.operand, piece)
                # An entry of another tile's segment gets a negative cell, and so is dropped.
                cells = places[piece[0].start - rows.start :][locate_entries(block, 0)]
                cells *= len(columns)
                cells += locate_entries(block, 1)
                cells += piece[1].start - columns.start
                self.arithmetic.absorb_rows(flat, block.data[:, np.newaxis], cells, 0)
                if stored is not None:
                    np.add.at(stored, cells[cells >= 0], 1)
                del block, cells
        if stored is not None:
            zeros = sizes[:, np.newaxis] - stored.reshape(extent(region))
            absorb_zeros(self.arithmetic, state, zeros, self.operand.dtype)


def _find_own_rows(ids: np.ndarray, segments: range) -> slice:
    ends = np.array([segments.start - 1, segments.stop - 1], np.int64)
    ends = ends.clip(max=np.iinfo(ids.dtype).max).astype(ids.dtype)
    return slice(*np.searchsorted(ids, ends, side="right").tolist())
