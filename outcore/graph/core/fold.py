"""Stages whose tiles accumulate along an inner dimension, and their splitting into partials.

A tile that is too large a share of its stage, or too long to lose in a crash, is combined in a
fixed order from immutable partial states, each over one part of the inner dimension.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import (
    Coord,
    Grid,
    Region,
    Shape,
    band,
    count_pieces,
    extent,
    index,
    pick_piece,
    whole,
)
from outcore.graph.core import cost
from outcore.graph.core.lowering import Planner
from outcore.graph.core.needs import expand
from outcore.graph.core.node import Node, Stage, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Pieces, Reads
from outcore.graph.core.traffic import plan_reads, sample_tiles
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_MANY_TILES = 256
# A user's function may be slow, so it is taken to give each slot at least so many seconds of work.
_LEAST_OPAQUE_SHARE = 0.05


class Fold(Stage):
    """A stage whose tiles accumulate in a state of shape (planes, *tile), by default a sum."""

    step: int  # The inner dimension is cut only at multiples of this.
    planes = 1
    is_line_whole = False  # If it is true, a state cannot be cut along its last axis.
    state_dtype: np.dtype

    def enclose(self, region: Region) -> range:
        """Return the range of the inner dimension that contributes to a tile."""
        raise NotImplementedError

    def spans(self, region: Region) -> Sequence[range]:
        """List the parts of that range that are worth sharing out, which leaves out known zeros."""
        return [self.enclose(region)]

    def span_reads(self, region: Region, span: range) -> Reads:
        """List what absorbing `span` into the tile at `region` reads."""
        raise NotImplementedError

    def span_work(self, region: Region, span: range) -> Work:
        """Return the arithmetic of absorbing `span` into the tile at `region`."""
        raise NotImplementedError

    def start(self, shape: Shape, out: np.ndarray | None) -> np.ndarray:
        """Return an empty state, which may live in `out`."""
        if out is None or out.dtype != self.state_dtype:
            out = buffers.empty(shape, self.state_dtype)
        out[...] = 0
        return out[None]

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        """Add the contribution of `span` to a tile's state."""
        raise NotImplementedError

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add the state of a later part to `state`."""
        state += other

    def finish(self, state: np.ndarray, region: Region, out: np.ndarray) -> None:
        """Turn a complete state into the tile's values in `out`."""
        if not np.may_share_memory(state, out):
            out[...] = state[0]

    @property
    def state_bytes(self) -> int:
        return self.planes * math.prod(self.layout.grid.tile) * self.state_dtype.itemsize

    def reads(self, coord: Coord) -> Reads:
        region = self.layout.grid.region(coord)
        return self.span_reads(region, span) if (span := self.enclose(region)) else ()

    def work(self, coord: Coord) -> Work:
        region = self.layout.grid.region(coord)
        return self.span_work(region, span) if (span := self.enclose(region)) else Work(0)

    def state_over(
        self, region: Region, span: range, reader: Reader, out: np.ndarray | None
    ) -> np.ndarray:
        """Return a new state that has absorbed `span`."""
        state = self.start(extent(region), out)
        if span:
            self.absorb(state, region, span, reader)
        return state

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self.layout.grid.region(coord)
        self.finish(self.state_over(region, self.enclose(region), reader, out), region, out)
        return out


@node
class Partials(Stage):
    """The states of the parts of split tiles, stacked along a new first axis."""

    fold: Fold
    parts: list[tuple[Region, range]]

    def __post_init__(self) -> None:
        fold, state = self.fold, (self.fold.planes, *self.fold.layout.grid.tile)
        grid = Grid.regular((len(self.parts), *state), (1, *state))
        self.set_layout(Layout(grid, fold.state_dtype))
        self.name, self.inputs = f"{fold.name}_partial", fold.inputs
        self.op_name, self.estimated, self.compiled = fold.name, fold.estimated, fold.compiled

    def reads(self, coord: Coord) -> Reads:
        return self.fold.span_reads(*self.parts[coord[0]])

    def work(self, coord: Coord) -> Work:
        return self.fold.span_work(*self.parts[coord[0]])

    def working_bytes(self) -> int:
        return self.fold.working_bytes()

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region, span = self.parts[coord[0]]
        used = out[0][index(whole((self.fold.planes, *extent(region))))]
        if used.size < out.size:
            out[...] = 0
        state = self.fold.state_over(region, span, reader, used[0, ...])
        if not np.may_share_memory(state, used):
            used[...] = state
        return out


@node
class Combine(Stage):
    """The result of a fold. It merges the partials of split tiles and computes the others."""

    fold: Fold
    partials: Partials
    positions: dict[Coord, range]  # These say where each split tile's partials are.

    def __post_init__(self) -> None:
        self.set_layout((fold := self.fold).layout)
        self.name, self.inputs = fold.name, (*fold.inputs, self.partials)
        self.exhaustive, self.estimated = fold.exhaustive, fold.estimated
        self.compiled = fold.compiled
        tile = self.layout.grid.tile
        line = (*(1 for _ in tile[:-1]), *tile[-1:]) if fold.is_line_whole else None
        self._piece = band(tile, math.prod(tile) // 8 + 2**12, line)

    def reads(self, coord: Coord) -> Reads:
        if coord not in self.positions:
            return self.fold.reads(coord)
        state = whole((self.fold.planes, *extent(self.layout.grid.region(coord))))
        box = (1, self.fold.planes, *self._piece)
        return [Pieces(self.partials, (self.positions[coord], *state), box)]

    def work(self, coord: Coord) -> Work:
        return Work(0) if coord in self.positions else self.fold.work(coord)

    def working_bytes(self) -> int:
        return self.fold.working_bytes() + self.fold.state_bytes // 8

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        if coord not in self.positions:
            return self.fold.compute(coord, reader, out)
        region = self.layout.grid.region(coord)
        state = self.fold.start(extent(region), out)
        for part in reader.regions():
            self.fold.merge(state[index(part[1:])], next(reader)[0])
        self.fold.finish(state, region, out)
        return out


def spread(planner: Planner, fold: Fold) -> Node:
    """Return `fold`, with the tiles that are too long for one task split into partials."""
    grid = fold.layout.grid
    if math.prod(grid.counts) > 2**14:
        return fold
    if fold.tile_count > _MANY_TILES:  # Costing them all would delay a refusal.
        coords, scale = sample_tiles(fold)
        sampled = (_estimate_seconds(fold, coord) for coord in coords)
        wanted_parts = (count_parts(planner, each, math.inf, fold.state_bytes) for each in sampled)
        likely = sum(count for count in wanted_parts if count > 1)
        planner.check_tasks(fold.name, fold.inputs[0].shape, int(likely * scale) // 2)
    times = {coord: _estimate_seconds(fold, coord) for coord in fold.tiles()}
    share = sum(times.values()) / planner.slots
    if 0 < share < _LEAST_OPAQUE_SHARE and any(each.is_opaque for each in fold.inputs):
        times = {coord: time * _LEAST_OPAQUE_SHARE / share for coord, time in times.items()}
        share = _LEAST_OPAQUE_SHARE
    counts = {at: count_parts(planner, time, share, fold.state_bytes) for at, time in times.items()}
    planner.check_tasks(fold.name, fold.inputs[0].shape, sum(n for n in counts.values() if n > 1))
    parts: list[tuple[Region, range]] = []
    positions = {}
    for coord, wanted in counts.items():
        groups = _divide(fold.spans(grid.region(coord)), fold.step, wanted) if wanted > 1 else []
        if len(groups) > 1:
            positions[coord] = range(len(parts), len(parts) + len(groups))
            parts += [(grid.region(coord), span) for span in groups]
    if not parts:
        return fold
    partials = Partials(fold, parts)
    combine = Combine(fold, partials, positions)
    return combine if max(partials.peak, combine.peak) <= planner.memory else fold


def count_parts(planner: Planner, time: float, share: float, state_bytes: int) -> int:
    """Return how many partials suit a tile that takes `time`, where each slot has `share` to do."""
    overhead = cost.seconds(0, state_bytes, state_bytes, tasks=1)
    count = 1
    if planner.slots > 1 and time > 0.6 * share:
        count = max(2, round(time / share))
        count *= max(1, min(4, int(time / count / (30 * overhead))))
    count = max(count, math.ceil(time / cost.LONGEST_TASK_SECONDS))
    return min(count, int(time / (2 * overhead)))


def _divide(spans: Sequence[range], step: int, wanted: int) -> list[range]:
    """Cut `spans` at multiples of `step` into up to `wanted` equal runs of two pieces or more."""
    before = list(accumulate((count_pieces(span, step) for span in spans), initial=0))
    count = max(1, min(wanted, before[-1] // 2))

    def locate(piece: int) -> range:
        at = bisect_right(before, piece) - 1
        return pick_piece(spans[at], step, piece - before[at])

    cuts = sorted({before[-1] * part // count for part in range(count + 1)})
    return [range(locate(start).start, locate(stop - 1).stop) for start, stop in pairwise(cuts)]


def _estimate_seconds(fold: Fold, coord: Coord) -> float:
    work, (flops, stored) = fold.work(coord), expand(plan_reads(fold, coord))
    size = sum(read.node.block_bytes(read.region) * read.times for read in stored)
    return cost.seconds(work.flops * work.slowness + flops, size)
