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

from outcore.base.regions import (
    Coord,
    Grid,
    Region,
    Shape,
    band,
    boxes,
    count_pieces,
    extent,
    index,
    meet,
    pick_piece,
    whole,
)
from outcore.graph.core import cost
from outcore.graph.core.lowering import Planner
from outcore.graph.core.needs import expand
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.pieces import stream_lazily
from outcore.graph.core.reader import Reader
from outcore.graph.core.traffic import sample_work
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_MANY_TILES = 256


class Fold(Stage):
    """A stage whose tiles are accumulated in a state of shape (planes, *tile)."""

    step: int  # The inner dimension is cut only at multiples of this.
    planes: int
    state_dtype: np.dtype

    def spans(self, region: Region) -> Sequence[range]:
        """List the parts of the inner dimension that contribute to a tile, in order."""
        raise NotImplementedError

    def span_work(self, region: Region, span: range) -> Work:
        """Return the work of absorbing `span` into the tile at `region`."""
        raise NotImplementedError

    def start(self, shape: Shape, out: np.ndarray | None) -> np.ndarray:
        """Return an empty state, which may live in `out`."""
        raise NotImplementedError

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        """Add the contribution of `span` to a tile's state."""
        raise NotImplementedError

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add the state of a later part to `state`."""
        raise NotImplementedError

    def finish(self, state: np.ndarray, region: Region, out: np.ndarray) -> None:
        """Turn a complete state into the tile's values in `out`."""
        raise NotImplementedError

    @property
    def state_bytes(self) -> int:
        return self.planes * math.prod(self.layout.grid.tile) * self.state_dtype.itemsize

    def work(self, coord: Coord) -> Work:
        region = self.layout.grid.region(coord)
        return self.work_over(region, self.spans(region))

    def work_over(self, region: Region, spans: Sequence[range]) -> Work:
        """Return the work of absorbing all of `spans`."""
        works = [self.span_work(region, span) for span in spans]
        reads = [read for work in works for read in work.reads]
        return Work(sum(work.flops for work in works), reads, works[0].slowness if works else 1)

    def state_over(
        self, region: Region, spans: Sequence[range], reader: Reader, out: np.ndarray | None
    ) -> np.ndarray:
        """Return a new state that has absorbed all of `spans`."""
        state = self.start(extent(region), out)
        for span in spans:
            self.absorb(state, region, span, reader)
        return state

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self.layout.grid.region(coord)
        self.finish(self.state_over(region, self.spans(region), reader, out), region, out)
        return out


def _copy_traits(stage: Stage, fold: Fold) -> None:
    stage.exhaustive, stage.estimated = fold.exhaustive, fold.estimated
    stage.compiled = fold.compiled


@node
class Partials(Stage):
    """The states of the parts of split tiles, stacked along a new first axis."""

    fold: Fold
    parts: list[tuple[Coord, Sequence[range]]]

    def __post_init__(self) -> None:
        state = (self.fold.planes, *self.fold.layout.grid.tile)
        grid = Grid.regular((len(self.parts), *state), (1, *state))
        self.set_layout(Layout(grid, self.fold.state_dtype))
        self.name, self.inputs = f"{self.fold.name}_partial", self.fold.inputs
        _copy_traits(self, self.fold)
        self.exhaustive = False  # An exhaustive `Combine` already reads every partial.

    @property
    def op_name(self) -> str:
        return self.fold.name

    def work(self, coord: Coord) -> Work:
        tile, spans = self.parts[coord[0]]
        return self.fold.work_over(self.fold.layout.grid.region(tile), spans)

    def working_bytes(self) -> int:
        return self.fold.working_bytes()

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        tile, spans = self.parts[coord[0]]
        region = self.fold.layout.grid.region(tile)
        used = out[0][index(whole((self.fold.planes, *extent(region))))]
        if used.size < out.size:
            out[...] = 0
        state = self.fold.state_over(region, spans, reader, used[0, ...])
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
        self.set_layout(self.fold.layout)
        self.name, self.inputs = self.fold.name, (*self.fold.inputs, self.partials)
        _copy_traits(self, self.fold)
        self._piece = band(self.layout.grid.tile, math.prod(self.layout.grid.tile) // 8 + 2**12)

    def work(self, coord: Coord) -> Work:
        if coord not in self.positions:
            return self.fold.work(coord)
        state = whole((self.fold.planes, *extent(self.layout.grid.region(coord))))
        return Work(0, [Read(self.partials, (self.positions[coord], *state))])

    def working_bytes(self) -> int:
        return self.fold.working_bytes() + self.fold.state_bytes // 8

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        if coord not in self.positions:
            return self.fold.compute(coord, reader, out)
        region, planes = self.layout.grid.region(coord), range(self.fold.planes)
        state = self.fold.start(extent(region), out)
        parts = [
            (range(position, position + 1), planes, *box)
            for box in boxes(whole(extent(region)), self._piece)
            for position in self.positions[coord]
        ]
        blocks = stream_lazily(reader, (Read(self.partials, part) for part in parts))
        for part in parts:
            self.fold.merge(state[index(part[1:])], next(blocks)[0])
        self.fold.finish(state, region, out)
        return out


def spread(planner: Planner, fold: Fold) -> Node:
    """Return `fold`, with the tiles that are too long for one task split into partials."""
    grid = fold.layout.grid
    if math.prod(grid.counts) > 2**14:
        return fold
    if fold.tile_count > _MANY_TILES:  # Costing them all would delay a refusal.
        works, scale = sample_work(fold)
        sampled = map(_estimate_seconds, works)
        wanted_parts = (_count_parts(planner, each, math.inf, fold.state_bytes) for each in sampled)
        likely = sum(count for count in wanted_parts if count > 1)
        planner.check_tasks(fold.name, fold.inputs[0].shape, int(likely * scale) // 2)
    times = {coord: _estimate_seconds(fold.work(coord)) for coord in fold.tiles()}
    share = sum(times.values()) / planner.slots
    counts = {
        at: _count_parts(planner, time, share, fold.state_bytes) for at, time in times.items()
    }
    planner.check_tasks(fold.name, fold.inputs[0].shape, sum(n for n in counts.values() if n > 1))
    parts: list[tuple[Coord, Sequence[range]]] = []
    positions = {}
    for coord, wanted in counts.items():
        groups = _divide(fold.spans(grid.region(coord)), fold.step, wanted) if wanted > 1 else []
        if len(groups) > 1:
            positions[coord] = range(len(parts), len(parts) + len(groups))
            parts += [(coord, spans) for spans in groups]
    if not parts:
        return fold
    partials = Partials(fold, parts)
    combine = Combine(fold, partials, positions)
    return combine if max(partials.peak, combine.peak) <= planner.memory else fold


def _count_parts(planner: Planner, time: float, share: float, state_bytes: int) -> int:
    """Return how many partials suit a tile that takes `time`, where each slot has `share` to do."""
    overhead = cost.seconds(0, state_bytes, state_bytes, tasks=1)
    count = 1
    if planner.slots > 1 and time > 0.6 * share:
        count = max(2, round(time / share))
        count *= max(1, min(4, int(time / count / (30 * overhead))))
    count = max(count, math.ceil(time / cost.LONGEST_TASK_SECONDS))
    return min(count, int(time / (2 * overhead)))


def _divide(spans: Sequence[range], step: int, wanted: int) -> list[list[range]]:
    """Cut `spans` at multiples of `step` into up to `wanted` equal runs of two pieces or more."""
    before = list(accumulate((count_pieces(span, step) for span in spans), initial=0))
    count = max(1, min(wanted, before[-1] // 2))

    def locate(piece: int) -> tuple[int, range]:
        at = bisect_right(before, piece) - 1
        return at, pick_piece(spans[at], step, piece - before[at])

    groups = []
    for start, stop in pairwise(sorted({before[-1] * part // count for part in range(count + 1)})):
        (i, first), (j, last) = locate(start), locate(stop - 1)
        groups.append([meet(span, range(first.start, last.stop)) for span in spans[i : j + 1]])
    return groups


def _estimate_seconds(work: Work) -> float:
    flops, stored = expand(work.reads)
    size = sum(read.node.block_bytes(read.region) * read.times for read in stored)
    return cost.seconds(work.flops * work.slowness + flops, size)
