"""Stages that take elements of a dense tensor: in one pass if that is cheap, or else in two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Coord, Grid, Region, Shape, band, boxes, index, volume, whole
from outcore.base.units import KiB, MiB
from outcore.graph.core import cost
from outcore.graph.core.footprint import joint_footprint
from outcore.graph.core.leaves import Constant
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Leaf, Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.core.records import RecordStage
from outcore.graph.exchange.pieces import Exchange
from outcore.graph.exchange.rows import RestoredRows, find_tile
from outcore.graph.selection.vectors import is_sorted, replace_at, supply
from outcore.storage.formats.taken_rows import TakenRows, has_plain_rows
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# Reading on through a gap of this size takes about as long as starting another read.
_GAP_BYTES = 256 * KiB
# Beside the passes of a shuffle, each separate read costs as much as moving this many bytes.
_READ_BYTES = 96 * KiB
# One more request within a read costs only as much as this does.
_REQUEST_BYTES = 16 * KiB
# Rows that are read in place have their indices sent with every stage that reads them.
_MOST_SENT_INDICES = 2**18
# Each tile of a shuffle reads a piece of every tile before it, so large tiles pay.
_SHUFFLED_TILE_BYTES = 64 * MiB
_LEAST_SLAB_BYTES = 2 * KiB
_PIECE_ELEMENTS = 2**18
# The driver holds this much for each piece of an exchange, at the most.
_PIECE_TABLE_BYTES = 64


@node
class PickTiles(Stage):
    """Each tile sorts its indices, and streams the spans of the operand that hold any of them."""

    operand: Node
    indices: Node
    axis: int
    grid: Grid
    piece: Shape
    # For each band of tiles, this has the lowest index, the highest, and the share that is read.
    reaches: tuple[tuple[int, int, float], ...] = ()
    name, slowness = "take", cost.SIMPLE

    def __post_init__(self) -> None:
        self.set_layout(Layout(self.grid, self.operand.dtype))
        self._line_bytes = math.prod(self.piece[self.axis + 1 :]) * self.dtype.itemsize
        self.read_cost = _READ_BYTES / self._line_bytes
        self._gap = max(self.operand.grain[self.axis], _GAP_BYTES // self._line_bytes)

    def _cut_spans(self, ordered: np.ndarray) -> np.ndarray:
        """Return the positions at which each read of sorted indices starts, and their number."""
        is_apart = (np.diff(ordered) > self._gap) | (np.diff(ordered // self.piece[self.axis]) > 0)
        return np.concatenate([[0], np.flatnonzero(is_apart) + 1, [len(ordered)]])

    def with_reaches(self, indices: np.ndarray) -> tuple[PickTiles, float]:
        """Return this stage with `reaches` filled in, and its cost.

        That is the slices which it reads along the axis, plus a charge for each read.
        """
        grain, size = self.operand.grain[self.axis], self.operand.shape[self.axis]
        reaches, total = [], 0.0
        for part in np.split(indices, self.grid.edges(self.axis)[1:-1]):
            ordered = np.sort(part)
            cuts = self._cut_spans(ordered)
            lows = ordered[cuts[:-1]] // grain * grain
            highs = np.minimum(size, (ordered[cuts[1:] - 1].astype(np.int64) // grain + 1) * grain)
            fetched = int((highs - lows).sum())
            reaches.append((int(ordered[0]), int(ordered[-1]), fetched / (highs[-1] - lows[0])))
            total += fetched + len(lows) * self.read_cost
        return replace(self, reaches=tuple(reaches)), total

    def reads(self, coord: Coord) -> Reads:
        axis, region = self.axis, self.grid.region(coord)
        low, high, share = self.reaches[coord[axis]]
        behind = replace_at(region, axis, range(low, high + 1))
        box = replace_at(self.piece, axis, high + 1)
        return Read(self.indices, (region[axis],)), Bound(self.operand, behind, share, box)

    def working_bytes(self) -> int:
        count = self.grid.tile[self.axis]
        reading = joint_footprint(
            (self.operand, whole(self.piece)), (self.indices, (range(count),))
        )
        return reading + 2 * math.prod(self.piece) * self.operand.dtype.itemsize + 48 * count

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        axis, region = self.axis, self.grid.region(coord)
        order = np.argsort(indices := next(reader))
        ordered = indices[order]
        cuts = self._cut_spans(ordered)

        def list_parts() -> Iterator[tuple[Region, int, int]]:
            for box in boxes(replace_at(region, axis, range(1)), self.piece):
                for start, stop in pairwise(cuts):
                    span = range(ordered[start], ordered[stop - 1] + 1)
                    yield replace_at(box, axis, span), start, stop

        blocks = reader.stream(Read(self.operand, part) for part, _, _ in list_parts())
        before, step = (slice(None),) * axis, self.piece[axis]
        for part, start, stop in list_parts():
            target, block = out[replace_at(index(part, region), axis, slice(None))], next(blocks)
            # An index that is repeated often would otherwise make a copy larger than the piece.
            for some in (slice(at, min(at + step, stop)) for at in range(start, stop, step)):
                target[*before, order[some]] = _pick(block, ordered[some] - part[axis].start, axis)
            del block
        return out


def _pick(block: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    # `take` is quicker for short lines, but first copies a block that is not contiguous.
    if block.flags.c_contiguous:
        return block.take(indices, axis)
    return block[replace_at((slice(None),) * block.ndim, axis, indices)]


@node
class PickedBuckets(PickTiles, RecordStage):
    """The same tiles as records, whose readers each take one of that many `pieces`."""

    pieces: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        tiles = [find_tile(self.grid, at, self.axis) for at in range(self.tile_count)]
        self._sizes = [volume(self.grid.region(tile)) for tile in tiles]
        self.set_fields({"result": self.operand.dtype}, self._sizes)
        slab = max(_LEAST_SLAB_BYTES, self.tile_bytes // self.pieces // 8)
        self.set_layout(replace(self.layout, slab=(slab,)))

    def reads(self, coord: Coord) -> Reads:
        return super().reads(find_tile(self.grid, coord[0], self.axis))

    def work(self, coord: Coord) -> Work:
        return Work(self._sizes[coord[0]], self.slowness)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        tile = find_tile(self.grid, coord[0], self.axis)
        across = list(map(len, self.grid.region(tile)))
        rows = buffers.empty((across.pop(self.axis), *across), self.operand.dtype)
        super().compute(tile, reader, np.moveaxis(rows, 0, self.axis))
        return {"result": rows.reshape(-1)}


def read_in_place(x: Node, indices: np.ndarray, axis: int) -> Node | None:
    """Return a leaf that reads each row of a flat file alone, if they lie far enough apart."""
    if axis or not isinstance(x, Leaf) or len(indices) > _MOST_SENT_INDICES:
        return None
    if not has_plain_rows(file := x.source):
        return None
    row, span = abs(file.strides[0]), int(indices.max() - indices.min()) + 1
    # Reading a part of a row would fetch all of it, so long rows are left to the other ways.
    is_quicker = row <= _GAP_BYTES and len(indices) * (_REQUEST_BYTES + row) < span * row
    return Constant(TakenRows(file, indices)) if is_quicker else None


def pick_dense(planner: Planner, x: Node, indices: np.ndarray, axis: int) -> Node:
    """Return the stage that takes `indices`. No order of them moves the data more than twice."""
    count, is_ordered = len(indices), is_sorted(indices)
    shape = replace_at(x.shape, axis, count)
    elements = planner.streaming_elements(math.prod(shape), x.dtype.itemsize)
    if not is_ordered:
        largest = min(_SHUFFLED_TILE_BYTES // x.dtype.itemsize, math.prod(shape) // planner.slots)
        elements = max(elements, largest)
    direct = _fit(planner, x, supply(planner, indices), axis, elements)
    direct, direct_cost = direct.with_reaches(indices)
    length = direct.grid.tile[axis]
    if is_ordered or length == count:
        return direct
    planner.check_room("take", indices.nbytes + 4 * indices.itemsize * length)
    ordered = np.sort(indices)
    pieces = min(count, direct.grid.counts[axis] ** 2)
    if direct_cost <= direct.with_reaches(ordered)[1] + 3 * count + pieces * direct.read_cost:
        return direct
    # Copies of an index share a bucket, so each has room for a few more.
    splitters = np.unique(ordered[:: length - length // 16])[1:]
    del ordered
    return _exchange_rows(planner, direct, indices, splitters)


def _exchange_rows(
    planner: Planner, direct: PickTiles, indices: np.ndarray, splitters: np.ndarray
) -> Node:
    """Return the result of `direct`, by picking the rows of each bucket and putting them back.

    The driver has the indices, so it partitions and collects those itself.
    """
    axis, chunks, buckets = direct.axis, direct.grid, len(splitters) + 1
    ids, edges = np.empty(len(indices), np.min_scalar_type(buckets)), chunks.edges(axis)
    table = _PIECE_TABLE_BYTES * min(len(indices), buckets * chunks.counts[axis])
    planner.check_room("take", indices.nbytes + ids.nbytes + table + 32 * chunks.tile[axis])
    for start, stop in pairwise(edges):
        ids[start:stop] = splitters.searchsorted(indices[start:stop], "right")
    # This is a stable sort by bucket, a chunk at a time, so that it needs no long permutation.
    exchange, collected = Exchange.count(ids, edges, buckets), np.empty_like(indices)
    filled = exchange.sizes.cumsum() - exchange.sizes
    for start, stop in pairwise(edges):
        order = np.argsort(own := ids[start:stop], kind="stable")
        sizes = np.bincount(own, minlength=buckets)
        filled += sizes
        places = (filled - sizes.cumsum()).repeat(sizes) + np.arange(stop - start)
        collected[places] = indices[start:stop][order]
    parts, _ = exchange.split(chunks.tile[axis])
    starts = tuple((parts.sizes.cumsum() - parts.sizes).tolist())
    grid = Grid(chunks.shape, replace_at(chunks.starts, axis, starts))
    fields = direct.operand, supply(planner, collected), axis, grid, direct.piece
    picked, _ = PickedBuckets(*fields, pieces=chunks.counts[axis]).with_reaches(collected)
    positions = np.arange(picked.size).reshape(-1, len(starts))
    rows = RestoredRows(picked, positions, supply(planner, ids), chunks, parts.reverse(), axis=axis)
    planner.first_fitting([picked])
    return planner.first_fitting([rows])


def _fit(planner: Planner, x: Node, indices: Node, axis: int, elements: int) -> PickTiles:
    shape, trailing = replace_at(x.shape, axis, indices.size), math.prod(x.shape[axis + 1 :])

    def propose(size: int, grain: Shape | None) -> PickTiles:
        # A tile is as long as can be, while its lines stay wide enough to read quickly.
        width = max(1, size // indices.size, min(trailing, 2**13, size // 16))
        across = band(replace_at(shape, axis, 1), width, grain)
        length = max(1, size // math.prod(across))
        if length < indices.size:  # With many divisors, a slab of about any height divides it.
            length -= length % 2 ** max(0, length.bit_length() - 3)
        tile = tuple(map(planner.cap, replace_at(across, axis, min(length, indices.size))))
        piece = band(replace_at(tile, axis, x.shape[axis]), min(size // 2, _PIECE_ELEMENTS), grain)
        return PickTiles(x, indices, axis, Grid.regular(shape, tile), piece)

    halvings = range(max(1, elements.bit_length() - 10))
    sizes = [size >> each for each in halvings for size in (elements, elements * 3 // 4)]
    return planner.first_fitting(propose(n, grain) for grain in (x.grain, None) for n in sizes)
