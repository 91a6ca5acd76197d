"""The stages of a segment reduction, in which each tile finds its own rows and folds them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any, NoReturn

import numpy as np

from outcore.base.errors import InputChangedError
from outcore.base.regions import Coord, Grid, Region, extent, meet, overlap, split, volume, whole
from outcore.graph.core import cost
from outcore.graph.core.footprint import footprint, joint_footprint, tile_footprint
from outcore.graph.core.lowering import shorten_slab
from outcore.graph.core.node import Node, Read, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.reductions.tiles import ReductionFold
from outcore.graph.segments.borders import Borders
from outcore.graph.segments.ids import add_next_row, check_order, check_range
from outcore.kernels.reductions.column_products import ColumnProducts
from outcore.kernels.reductions.declared import PROD, is_sum
from outcore.kernels.reductions.entries import Reducer, absorb_zeros, locate_entries
from outcore.kernels.reductions.wrapping import CheckedProduct
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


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
        self.tile, slab = self.grid.tile, None
        if self.tile[1:] != self.grid.shape[1:]:
            # Readers take whole rows, which fetch a slab of every tile across, so those are short.
            slab = shorten_slab(self.tile)
        self.set_layout(Layout(self.grid, self.dtype, slab=slab))

    def enclose(self, region: Region) -> range:
        return self.borders.find_possible(region[0]) if self.borders else range(self.ids.size)

    def _guess_rows(self, segments: range, span: range) -> range:
        """Estimate which rows of `span` are read for `segments`."""
        return (
            (meet(span, self.borders.find_likely(segments)) or span[:1]) if self.borders else span
        )

    def span_reads(self, region: Region, span: range) -> Reads:
        # The borders are known only from a sample, so the ids decide which rows are read.
        used, piece = (self._guess_rows(region[0], span), *region[1:]), (self.step, *self.tile[1:])
        yield Bound(self.operand, (span, *region[1:]), 1, piece, used)
        yield Bound(self.ids, (add_next_row(self.ids, span),), 1, piece[:1], (span,))

    def span_work(self, region: Region, span: range) -> Work:
        return Work(volume((self._guess_rows(region[0], span), *region[1:])), cost.SIMPLE / 2)

    def working_bytes(self) -> int:
        rows = range(min(self.step + 1, self.ids.size))
        data = (rows, *whole(self.tile[1:]))
        reading = joint_footprint((self.operand, data), (self.ids, (rows,)))
        converting = min(2**20, 16 * (volume(data) + math.prod(self.tile)))
        if isinstance(self.arithmetic, CheckedProduct):
            converting += 8 * volume(data) + 9 * math.prod(self.tile)
        return self.state_bytes + reading + self.operand.block_bytes(data) + converting

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        flat = state.reshape(self.planes, len(region[0]), -1)
        for _, ids, data in self._stream_rows(region, span, reader):
            self.arithmetic.absorb_rows(flat, data.reshape(len(ids), -1), ids, region[0].start)
            del data

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        is_column = self.is_sorted and self.size == self.shape[0] and not self.operand.sparse
        if not (is_column and self.arithmetic == PROD and ColumnProducts.takes(self.dtype)):
            return super().compute(coord, reader, out)
        region = self.layout.grid.region(coord)
        products, span = ColumnProducts(out.reshape(-1), region[0].start), self.enclose(region)
        for _, ids, data in self._stream_rows(region, span, reader, checks_own=False):
            if not products.add(data.reshape(-1), ids):
                self._refuse_order(region, span, reader)
            del data
        products.close()
        return out

    def _refuse_order(self, region: Region, span: range, reader: Reader) -> NoReturn:
        deque(self._stream_rows(region, span, reader), maxlen=0)
        raise InputChangedError(f"{self.name}: the ids changed while they were read; rerun")

    def _stream_rows(
        self, region: Region, span: range, reader: Reader, checks_own: bool = True
    ) -> Iterator[tuple[range, np.ndarray, Any]]:
        """Yield the runs of rows that may belong to a tile, with their ids and any dense data."""
        (segments, *rest), pieces, last_id = region, split(span, self.step), None
        certain = self.borders.find_certain(segments) if self.borders else span

        def list_reads(rows: range) -> list[Read]:
            # The last piece has one more id, so the order is checked across the span's end too.
            ids = Read(self.ids, (add_next_row(self.ids, rows) if rows == pieces[-1] else rows,))
            # The data of a piece that may be another tile's has to wait for its ids.
            is_ahead = meet(rows, certain) == rows and not self.operand.sparse
            return [ids, Read(self.operand, (rows, *rest))] if is_ahead else [ids]

        blocks = reader.stream(chain.from_iterable(map(list_reads, pieces)))
        for rows in pieces:
            ids, own = next(blocks), slice(len(rows))
            if self.is_sorted:
                own = _find_own_rows(ids[own], segments)
                self._check_order(ids, rows.start, last_id, None if checks_own else own, certain)
                last_id = ids[-1]
            else:
                check_range(self.name, 0, int(ids.max()), self.shape[0])
            data = next(blocks)[own] if len(list_reads(rows)) > 1 else None
            if rows[own]:
                if data is None and not self.operand.sparse:
                    data = reader.read(self.operand, (rows[own], *rest))
                yield rows[own], ids[own], data
            del data

    def _check_order(
        self, ids: np.ndarray, first: int, last_id: Any, skipped: slice | None, certain: range
    ) -> None:
        """Check the order of the ids from row `first` on, which follow `last_id`.

        If the caller checks the `skipped` part, only the ids around it are checked here. Each
        stretch between two borders is then left to the tile that holds its first id.
        """
        if last_id is not None and last_id > ids[0]:
            check_order(self.name, np.array([last_id, ids[0]]), [first - 1, first])
        parts, start = [slice(None)], max(0, certain.start - first)
        if skipped is not None:
            parts = [slice(start, skipped.start + 1), slice(max(start, skipped.stop - 1), None)]
        for part in parts:
            check_order(self.name, ids[part], range(first, first + len(ids))[part])


@node
class SparseSegmentTiles(SegmentTiles):
    """Reduces the stored entries of a sparse matrix, and then the zeros that remain."""

    def span_work(self, region: Region, span: range) -> Work:
        assert self.operand.pattern is not None
        entries = self.operand.pattern.bound((self._guess_rows(region[0], span), region[1]))
        return Work(entries, 10 * cost.SIMPLE)

    def working_bytes(self) -> int:
        assert self.operand.pattern is not None
        rows = range(min(self.step + 1, self.ids.size))
        ids = footprint(self.ids, (rows,)) + 24 * len(rows)
        entries = tile_footprint(self.operand, 2) + 40 * self.operand.pattern.most
        # A sum needs no zeros. Other reductions count the entries, and merge a second state.
        zeros = 0 if is_sum(self.arithmetic) else self.state_bytes + 18 * math.prod(self.tile)
        return self.state_bytes + zeros + ids + entries + min(2**20, 2 * self.state_bytes)

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        (segments, columns), pattern = region, self.operand.pattern
        assert pattern is not None
        flat = state.reshape(self.planes, -1, 1)
        stored = None if is_sum(self.arithmetic) else np.zeros(volume(region), np.int64)
        sizes = np.zeros(0 if stored is None else len(segments), np.int64)
        for rows, ids, _ in self._stream_rows(region, span, reader):
            behind = rows, columns
            is_own = (ids >= segments.start) & (ids < segments.stop)
            places = np.where(is_own, ids.astype(np.int64) - segments.start, -1)
            if stored is not None:
                np.add.at(sizes, places[is_own], 1)
            pieces = [overlap(behind, pattern.grid.region(at)) for at in pattern.occupied(behind)]
            blocks = reader.stream(Read(self.operand, piece) for piece in pieces)
            for piece in pieces:
                block = next(blocks)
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
    if segments.start <= int(ids[0]) and int(ids[-1]) < segments.stop:
        return slice(0, len(ids))
    ends = np.array([segments.start - 1, segments.stop - 1], np.int64)
    ends = ends.clip(max=np.iinfo(ids.dtype).max).astype(ids.dtype)
    return slice(*np.searchsorted(ids, ends, side="right").tolist())
