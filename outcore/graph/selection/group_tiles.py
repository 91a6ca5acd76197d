"""Reducing known groups of rows in one pass, in which a tile reads only the runs of its groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np

from outcore.base import buffers
from outcore.base.regions import (
    Grid,
    Region,
    Shape,
    band,
    boxes,
    ceil_div,
    extent,
    index,
    volume,
    whole,
)
from outcore.base.units import KiB, MiB
from outcore.graph.array.views import unbroadcast
from outcore.graph.core import cost
from outcore.graph.core.fold import Fold, spread
from outcore.graph.core.footprint import footprint
from outcore.graph.core.lowering import Planner, TaskTooLargeError
from outcore.graph.core.node import Node, Read, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Reads
from outcore.graph.core.streamed import Streamed
from outcore.graph.core.traffic import count_decodings
from outcore.graph.reductions.bundle import WORD, Bundle
from outcore.graph.reductions.tiles import collapse
from outcore.graph.selection.groups import Groups, join_runs
from outcore.graph.selection.vectors import replace_at
from outcore.storage.tiles.layout import Layout

# Reading on through a gap of this size takes about as long as starting another read.
_GAP_BYTES = 64 * KiB
_MOST_HELD_BYTES = 32 * MiB
_CACHED_ELEMENTS = 2**19
_CALL_SECONDS = 1e-4  # A read takes this long however small it is, and so does one group's update.
_TEMPORARY_BYTES = 48  # A reducer allocates up to this much for each element.


@dataclass(frozen=True)
class StandIns:
    """Leaves of expressions, which are wrapped so that they do not count as a node's inputs."""

    nodes: tuple[Node, ...]


@node
class GroupPass(Node):
    """The packed results of reducing each group of rows along `axis`, and over the other `axes`.

    Each group has its own bundle, since a divisor may depend on its size. The leaves of the
    bundles' expressions are `stand_ins`, first for the `data` and then for the `tables`. All of
    those broadcast to `given`, except that a table may have one row for each group.
    """

    data: tuple[Node, ...]
    tables: tuple[Node, ...]
    stand_ins: StandIns
    bundles: tuple[Bundle, ...]
    groups: Groups
    given: Shape
    axis: int
    axes: tuple[int, ...]

    def __post_init__(self) -> None:
        self.name, self.dtype = f"group_{self.bundles[0].name}", WORD
        kept = replace_at(collapse(self.given, self.axes), self.axis, len(self.groups))
        self.shape = (*kept, self.bundles[0].words)

    def lower(self, planner: Planner) -> Node:
        return spread(planner, planner.first_fitting(self._list_candidates(planner)))

    def stream(self, planner: Planner, grain: Shape) -> Iterable[Node]:
        # The packed results are several times as large as what is made of them.
        try:
            stage = planner.first_fitting(self._list_candidates(planner))
        except TaskTooLargeError:
            return []
        return [Streamed(stage)] if stage.tile_count >= 2 * planner.slots else []

    def _list_candidates(self, planner: Planner) -> Iterator[GroupTiles]:
        """Yield tilings, the quickest first. Each has some groups, and a box of the other axes."""
        x, axis, count = max(self.data, key=lambda each: each.size), self.axis, len(self.groups)
        line, grain = replace_at(self.given, axis, 1), band(self.given, 1, x.grain)
        itemsize = sum(each.dtype.itemsize for each in self.data)
        most = min(math.prod(line), _MOST_HELD_BYTES // itemsize)
        sizes = [most >> n for n in range(most.bit_length()) if not n or most >> n >= 2**6]
        bands = (band(line, n, unit) for unit in (grain, None) for n in sizes)
        crossings = dict.fromkeys(tuple(map(planner.cap, each)) for each in bands)
        counts = {planner.cap(ceil_div(count, 2**n)) for n in range(count.bit_length() + 1)}
        room, ranked = min(_MOST_HELD_BYTES, planner.memory // 4), []
        for box, some in product(crossings, sorted(counts)):
            rows = max(1, room // (itemsize * math.prod(box)))
            rows = planner.cap(rows - rows % grain[axis] or rows)
            stage = GroupTiles(self, replace_at(box, axis, rows), some)
            ranked.append((stage.estimate_seconds(grain, planner.slots), stage))
        return (stage for _, stage in sorted(ranked, key=lambda each: each[0]))


@node
class GroupTiles(Fold):
    """Each tile has `count` groups. It holds a `piece` of the data, joined from runs of rows."""

    op: GroupPass
    piece: Shape
    count: int
    is_line_whole = True

    def __post_init__(self) -> None:
        op, self._bundle = self.op, self.op.bundles[0]
        self.name, self.inputs = op.name, op.inputs
        tile = replace_at(collapse(self.piece, op.axes), op.axis, self.count)
        self.set_layout(Layout(Grid.regular(op.shape, (*tile, op.shape[-1])), WORD))
        self.planes, self.state_dtype = self._bundle.state_type(WORD)
        self.step, self._across = self.piece[op.axis], replace_at(self.piece, op.axis, 1)
        self._row_bytes = math.prod(self._across) * sum(x.dtype.itemsize for x in op.data)
        self._grain = min(self.step, max(x.grain[op.axis] for x in op.data))
        self._gap = max(self._grain, _GAP_BYTES // self._row_bytes)
        steps, reductions = self._bundle.steps, self._bundle.reductions
        self._slowness = cost.SIMPLE * len(reductions) + sum(each.cost for each in steps)
        self.compiled = any(each.name.startswith("prod") for each in reductions)
        self.compiled |= any(each.compiled for each in steps)

    def rewire(self, replace: Callable[[Node], Node]) -> Self:
        op = self.op.rewire(replace)
        return self if op is self.op else type(self)(op, self.piece, self.count)

    def estimate_seconds(self, grain: Shape, slots: int) -> float:
        """Estimate the time of all the tiles on `slots`, if the data comes in such chunks."""
        op, grid = self.op, self.layout.grid
        groups, span = grid.span(op.axis, grid.counts[op.axis] // 2), range(op.given[op.axis])
        runs = op.groups.find_runs(groups, span, self._gap, self.step)
        line = replace_at(op.given, op.axis, 1)
        decoded = _count_fetched(runs, grain[op.axis]) * count_decodings(line, grain, self._across)
        updates = min(
            len(op.groups.list_rows(groups)),
            len(groups) * ceil_div(_count_fetched(runs, 1), self.step),
        )
        merged = updates * self.state_bytes / self.count
        seconds = cost.seconds(read=cost.DECODING_SLOWNESS * decoded * self._row_bytes + 2 * merged)
        seconds += _CALL_SECONDS * (len(runs) + updates)
        boxes = math.prod(map(ceil_div, line, self._across)) * len(op.groups) / len(groups)
        # Tiles that are too few for the slots are split, and their states then stored.
        partials = max(0, 2 * slots - self.tile_count) * self.state_bytes
        return boxes * seconds + cost.seconds(0, partials, partials, self.tile_count)

    def enclose(self, region: Region) -> range:
        rows = self.op.groups.list_rows(region[self.op.axis])
        return range(rows.min(), rows.max() + 1)

    def _find_behind(self, region: Region, span: range) -> Region:
        kept = (range(n) if a in self.op.axes else region[a] for a, n in enumerate(self.op.given))
        return replace_at(tuple(kept), self.op.axis, span)

    def _find_runs(self, region: Region, span: range) -> np.ndarray:
        return self.op.groups.find_runs(region[self.op.axis], span, self._gap, self.step)

    def _list_boxes(self, region: Region) -> Iterator[Region]:
        return boxes(self._find_behind(region, range(1)), self._across)

    def _list_reads(self, region: Region, runs: np.ndarray) -> Iterator[Read]:
        op = self.op
        for box in self._list_boxes(region):
            for table in op.tables:
                yield Read(
                    table, unbroadcast(replace_at(box, op.axis, region[op.axis]), table.shape)
                )
            for batch in join_runs(runs, self.step):
                for x, run in product(op.data, batch):
                    yield Read(x, unbroadcast(replace_at(box, op.axis, run), x.shape))

    def span_reads(self, region: Region, span: range) -> Reads:
        op, runs = self.op, self._find_runs(region, span)
        behind, listed = self._find_behind(region, span), self._list_reads(region, runs)
        box = replace_at(self.piece, op.axis, span.stop)
        for at, x in enumerate(op.data):
            grain = min(x.grain[op.axis], x.shape[op.axis])
            share = _count_fetched(runs, grain) / _count_fetched(
                np.array([[span.start, span.stop]]), grain
            )
            yield Bound(x, unbroadcast(behind, x.shape), share, box, listed=() if at else listed)
        for table in op.tables:
            yield Bound(
                table, unbroadcast(replace_at(behind, op.axis, region[op.axis]), table.shape)
            )

    def span_work(self, region: Region, span: range) -> Work:
        rows = self.op.groups.list_rows(region[self.op.axis])
        count = np.count_nonzero((rows >= span.start) & (rows < span.stop))
        return Work(volume(self._find_behind(region, range(count))), self._slowness)

    def working_bytes(self) -> int:
        op, piece = self.op, whole(tuple(map(min, self.piece, self.op.given)))
        reading = max(footprint(x, unbroadcast(piece, x.shape), into=True) for x in op.data)
        own = replace_at(piece, op.axis, range(self.count))
        tables = sum(footprint(table, unbroadcast(own, table.shape)) for table in op.tables)
        held = len(piece[op.axis]) * self._row_bytes + 64 * len(op.groups.rows)
        return self.state_bytes + held + tables + reading + self._batch_bytes

    @property
    def _batch_bytes(self) -> int:
        """The most that updating one group allocates at a time."""
        steps = sum(x.dtype.itemsize + x.function.temporary_bytes for x in self._bundle.steps)
        each_element = _TEMPORARY_BYTES + steps + sum(x.dtype.itemsize for x in self.op.data)
        elements = math.prod(map(min, self.piece, self.op.given))
        batch = min(elements, max(_CACHED_ELEMENTS, self.step))
        merged = min(
            self.state_bytes // self.count, batch * self.planes * WORD.itemsize * self.shape[-1]
        )
        return batch * each_element + 3 * merged

    def start(self, shape: Shape, out: np.ndarray | None) -> np.ndarray:
        return self._bundle.start(shape, WORD)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        self._bundle.merge(state, other)

    def finish(self, state: np.ndarray, region: Region, out: np.ndarray) -> None:
        axis, groups = self.op.axis, region[self.op.axis]
        for at, group in enumerate(groups):
            own = (*(slice(None),) * axis, slice(at, at + 1))
            self.op.bundles[group].finish(state[:, *own], out[own])

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        op, groups, runs = self.op, region[self.op.axis], self._find_runs(region, span)
        buffers.keep_heap(self._batch_bytes)  # Faulting temporaries in again would be slow.
        for box in self._list_boxes(region):
            tables = [next(reader) for _ in op.tables]
            for batch in join_runs(runs, self.step):
                blocks = [self._join(reader, x, box, batch) for x in op.data]
                for group, rows in op.groups.locate(groups, batch):
                    at = group - groups.start
                    own = [x.take([at % x.shape[op.axis]], op.axis) for x in tables]
                    place = state[
                        :, *replace_at((slice(None),) * len(box), op.axis, slice(at, at + 1))
                    ]
                    self._absorb_group(op.bundles[group], place, extent(box), blocks, rows, own)
                del blocks
            del tables

    def _join(self, reader: Reader, x: Node, box: Region, runs: list[range]) -> np.ndarray:
        axis, filled = self.op.axis, 0
        shape = replace_at(extent(unbroadcast(box, x.shape)), axis, sum(map(len, runs)))
        block = buffers.empty(shape, x.dtype)
        for run in runs:
            reader.take(block[*(slice(None),) * axis, filled : (filled := filled + len(run))])
        return block

    def _absorb_group(
        self,
        bundle: Bundle,
        state: np.ndarray,
        across: Shape,
        blocks: list[np.ndarray],
        rows: np.ndarray,
        tables: list[np.ndarray],
    ) -> None:
        """Add some `rows` of the blocks to one group's state, in parts that stay in the cache."""
        op, axis = self.op, self.op.axis
        steps = np.diff(rows) if len(rows) > 1 else [1]
        taken: Any = slice(rows[0], rows[-1] + 1, steps[0]) if np.ptp(steps) == 0 else rows
        for part in boxes(whole(across), band(across, _CACHED_ELEMENTS // len(rows))):
            data = [x[replace_at(index(unbroadcast(part, x.shape)), axis, taken)] for x in blocks]
            data += [x[index(unbroadcast(part, x.shape))] for x in tables]
            kept = (0 if a in op.axes else cut for a, cut in enumerate(index(part)[:-1]))
            shape = replace_at(extent(part), axis, len(rows))
            known = dict(zip(op.stand_ins.nodes, data, strict=True))
            for reduction, own, values in bundle.split(state[:, *kept], data[0], known):
                reduction.absorb_axes(own, np.broadcast_to(values, shape), op.axes)


def _count_fetched(runs: np.ndarray, grain: int) -> int:
    """Count the rows of the whole grains that each run touches."""
    return int((-(-runs[:, 1] // grain) - runs[:, 0] // grain).sum()) * grain
