"""Stages that take elements of a dense tensor: in one pass if that is cheap, or else in two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from outcore.base.regions import Coord, Grid, Region, Shape, band, boxes, index, whole
from outcore.base.units import KiB, MiB
from outcore.graph.core import cost
from outcore.graph.core.footprint import joint_footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Node, Read, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.selection.shuffle import split_in_tasks
from outcore.graph.selection.vectors import (
    SPLITTING_BYTES,
    is_sorted,
    replace_at,
    split_shuffle,
    supply,
)
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# Reading on through a gap of this size takes about as long as starting another read.
_GAP_BYTES = 64 * KiB
# Each tile of a shuffle reads a piece of every tile before it, so large tiles pay.
_SHUFFLED_TILE_BYTES = 64 * MiB
_LEAST_SLAB_BYTES = 2 * KiB
_PIECE_ELEMENTS = 2**20
# The driver splits a shuffle of this many indices itself, whatever the budget.
_FEW_INDICES = 2**14


@node
class PickTiles(Stage):
    """Each tile sorts its indices, and streams the spans of the operand that hold any of them."""

    operand: Node
    indices: Node
    axis: int
    layout: Layout
    piece: Shape
    # For each band of tiles, this has the lowest index, the highest, and the share that is read.
    reaches: tuple[tuple[int, int, float], ...] = ()
    name, slowness = "take", cost.SIMPLE

    def __post_init__(self) -> None:
        self.set_layout(self.layout)
        self._line_bytes = math.prod(self.piece[self.axis + 1 :]) * self.dtype.itemsize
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
        for part in np.split(indices, self.layout.grid.edges(self.axis)[1:-1]):
            ordered = np.sort(part)
            cuts = self._cut_spans(ordered)
            lows = ordered[cuts[:-1]] // grain * grain
            highs = np.minimum(size, (ordered[cuts[1:] - 1].astype(np.int64) // grain + 1) * grain)
            fetched = int((highs - lows).sum())
            reaches.append((int(ordered[0]), int(ordered[-1]), fetched / (highs[-1] - lows[0])))
            total += fetched + len(lows) * _GAP_BYTES / self._line_bytes
        return replace(self, reaches=tuple(reaches)), total

    def with_even_reaches(self) -> PickTiles:
        """Return this stage with `reaches` for indices that are spread evenly over the operand."""
        grid, count = self.layout.grid, self.indices.size
        length, tiles = grid.tile[self.axis], grid.counts[self.axis]
        fetched = length + min(length, tiles) * self.operand.grain[self.axis]
        share = min(1, fetched / count) if length > self._gap else 1
        return replace(self, reaches=((0, count - 1, share),) * tiles)

    def reads(self, coord: Coord) -> Reads:
        axis, region = self.axis, self.layout.grid.region(coord)
        low, high, share = self.reaches[coord[axis]]
        behind = replace_at(region, axis, range(low, high + 1))
        box = replace_at(self.piece, axis, high + 1)
        return Read(self.indices, (region[axis],)), Bound(self.operand, behind, share, box)

    def working_bytes(self) -> int:
        count = self.layout.grid.tile[self.axis]
        reading = joint_footprint(
            (self.operand, whole(self.piece)), (self.indices, (range(count),))
        )
        return reading + 2 * math.prod(self.piece) * self.dtype.itemsize + 48 * count

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        axis, region = self.axis, self.layout.grid.region(coord)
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
                target[*before, order[some]] = block[*before, ordered[some] - part[axis].start]
            del block
        return out


def pick_dense(planner: Planner, x: Node, indices: np.ndarray, axis: int) -> Node:
    """Return the stage that takes `indices`. No order of them moves the data more than twice."""
    count, is_ordered = len(indices), is_sorted(indices)
    shape = replace_at(x.shape, axis, count)
    elements = planner.streaming_elements(math.prod(shape), x.dtype.itemsize)
    if not is_ordered:
        largest = min(_SHUFFLED_TILE_BYTES // x.dtype.itemsize, math.prod(shape) // planner.slots)
        elements = max(elements, largest)
    supplied = supply(planner, indices)
    direct, direct_cost = _fit(planner, x, supplied, axis, elements).with_reaches(indices)
    grid = direct.layout.grid
    if is_ordered or grid.counts[axis] == 1:
        return direct
    # Each reader wants one piece of a tile, and should fetch little besides.
    line = math.prod(grid.tile) // grid.tile[axis] * x.dtype.itemsize
    height = max(1, grid.tile[axis] // grid.counts[axis] // 16, _LEAST_SLAB_BYTES // line)
    layout = replace(direct.layout, slab=replace_at(grid.tile, axis, height))
    planner.check_room("take", indices.nbytes + 4 * indices.itemsize * grid.tile[axis])
    ordered = np.sort(indices)
    bands, bands_cost = replace(direct, layout=layout).with_reaches(ordered)
    if direct_cost <= bands_cost + 3 * count:
        return direct

    def chain(first: Node, second: Node) -> PickTiles:
        picked = planner.first_fitting([replace(bands, indices=first)])
        return _fit(planner, picked, second, axis, math.prod(grid.tile))

    if count > max(_FEW_INDICES, planner.memory // SPLITTING_BYTES):
        vectors = split_in_tasks(planner, indices, supplied, ordered, grid.tile[axis])
        return chain(*vectors).with_even_reaches()
    first, second = split_shuffle(indices, grid.edges(axis)[:-1])
    return chain(supply(planner, first), supply(planner, second)).with_reaches(second)[0]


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
        return PickTiles(x, indices, axis, Layout(Grid.regular(shape, tile), x.dtype), piece)

    sizes = [elements >> halvings for halvings in range(max(1, elements.bit_length() - 10))]
    return planner.first_fitting(propose(n, grain) for grain in (x.grain, None) for n in sizes)
