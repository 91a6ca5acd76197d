"""A selection that is fused into its reader, because each part of it lies in a few short spans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from outcore.base import buffers
from outcore.base.pattern import MAX_SPARSE_EDGE, Pattern
from outcore.base.regions import Grid, Region, Shape, ceil_div, extent, index, meet, whole
from outcore.graph.array.views import WORST_PART_LEVELS, Needs
from outcore.graph.core import cost
from outcore.graph.core.footprint import Selective, split_footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.needs import BAND_ELEMENTS
from outcore.graph.core.node import Node, node
from outcore.graph.selection.vectors import is_sorted, list_gaps, replace_at, supply
from outcore.kernels.selection import take_sparse
from outcore.storage.source import Block

# Every task holds the bounds of the segments, and the planner lists a read for each run.
_MOST_SEGMENTS = 2**14
_MOST_RUNS = 64
_MOST_JUMPS = 1024
# A selection that reads more than this many times what it yields is stored, as such a slice is.
_WIDEST_SPREAD = 16
# The bound on a sparse tile's entries grows with the number of times that a line is taken.
_MOST_REPEATS = 4


@dataclass(frozen=True, eq=False)
class Cover:
    """Where the indices point. They are cut into segments, and those are joined into runs.

    Segment `i` holds the indices from position `starts[i]` on, which lie from `lows[i]` up to
    `highs[i]`. One read takes the segments of a run together with the gaps between them.
    """

    starts: np.ndarray  # The last is the number of indices.
    lows: np.ndarray
    highs: np.ndarray
    runs: np.ndarray  # These are the first segments of all runs but the first.

    @classmethod
    def of(cls, indices: np.ndarray, step: int, breaks: np.ndarray) -> Cover:
        """Cut at every `step` positions, and begin a run at each of the positions `breaks`."""
        starts = np.union1d(np.arange(0, len(indices), step), breaks)
        lows, highs = (each.reduceat(indices, starts) for each in (np.minimum, np.maximum))
        return cls(np.append(starts, len(indices)), lows, highs + 1, starts.searchsorted(breaks))

    def widen(self, size: int) -> Cover:
        """Return the cover whose first and last segments reach the ends of an axis of `size`."""
        return replace(
            self, lows=np.append(0, self.lows[1:]), highs=np.append(self.highs[:-1], size)
        )

    def list_runs(self, positions: range) -> list[tuple[range, range]]:
        """List the parts of `positions` that are read together, each with the span to read."""
        first, last = (
            self.starts.searchsorted([positions[0], positions[-1]], "right") - 1
        ).tolist()
        inner = self.runs[slice(*self.runs.searchsorted([first, last], "right"))].tolist()
        return [
            (
                meet(positions, range(self.starts[start], self.starts[stop])),
                range(self.lows[start], self.highs[stop - 1]),
            )
            for start, stop in zip([first, *inner], [*inner, last + 1], strict=True)
        ]

    def measure_reach(self, count: int) -> int:
        """Return the most that any `count` positions in a row read, in all their spans."""
        if count not in self._reaches:
            skipped = np.zeros(len(self.lows), np.int64)
            skipped[self.runs] = self.lows[self.runs] - self.highs[self.runs - 1]
            skipped = skipped.cumsum()
            lasts = self.starts[:-1].searchsorted(self.starts[1:] + count - 2, "right") - 1
            self._reaches[count] = int(((self.highs - skipped)[lasts] - self.lows + skipped).max())
        return self._reaches[count]

    @cached_property
    def _reaches(self) -> dict[int, int]:
        return {}


@node
class TakeView(Selective):
    """`np.take` of a dense operand, or of a sparse one if `pattern` is given."""

    operand: Node
    indices: Node
    axis: int
    cover: Cover
    step: int  # Fewer positions than this are not worth reading alone.
    pattern: Pattern | None = None
    name = "take"
    levels = WORST_PART_LEVELS
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        x = self.operand
        self.shape = replace_at(x.shape, self.axis, self.indices.size)
        self.dtype, self.sparse = x.dtype, x.sparse

    @property
    def grain(self) -> Shape:
        return replace_at(self.operand.grain, self.axis, min(self.step, self.indices.size))

    @property
    def is_column_major(self) -> bool:
        return self.operand.is_column_major

    def needs(self, region: Region) -> Needs:
        spans = (span for _, span in self.cover.list_runs(region[self.axis]))
        reads = [(self.operand, replace_at(region, self.axis, span)) for span in spans]
        return [*reads, (self.indices, (region[self.axis],))]

    def measure_operands(self, region: Region) -> tuple[int, int]:
        if self.sparse:
            return super().measure_operands(region)
        reach = range(self.cover.measure_reach(len(region[self.axis])))
        return split_footprint(self.operand, replace_at(whole(extent(region)), self.axis, reach))

    def working_bytes(self, region: Region) -> int:
        count = len(region[self.axis])
        if self.sparse:
            return 3 * self.block_bytes(region) + 24 * count
        # NumPy first copies a block that is not contiguous. `measure_operands` covers that.
        return 2 * self.block_bytes(region) + 16 * count

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        axis, positions, indices = self.axis, region[self.axis], blocks[-1]
        parts = []
        for (part, span), block in zip(self.cover.list_runs(positions), blocks, strict=False):
            wanted = indices[index((part,), (positions,))].astype(np.intp) - span.start
            if self.sparse:
                parts.append(take_sparse(block, wanted, axis))
            elif self.is_column_major:
                parts.append(_take_dense(block.T, wanted, self.ndim - 1 - axis).T)
            else:
                parts.append(_take_dense(block, wanted, axis))
        if len(parts) == 1:
            return parts[0]
        if self.sparse:
            return (sp.hstack if axis else sp.vstack)(parts, format="csr")
        return np.concatenate(parts, axis, out=out)


def _take_dense(block: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    taken = buffers.empty(replace_at(block.shape, axis, len(indices)), block.dtype)
    return block.take(indices, axis, taken, "clip")


def view_dense(planner: Planner, x: Node, indices: np.ndarray, axis: int) -> Node | None:
    """Return a view that takes `indices`, or None if reading it would cost too much."""
    count, others = len(indices), x.size // x.shape[axis]
    span, grain = int(indices.max() - indices.min()) + 1, min(x.grain[axis], x.shape[axis])
    step = ceil_div(count, _MOST_SEGMENTS)
    faster = x.shape[:axis] if x.is_column_major else x.shape[axis + 1 :]
    least = max(2 * grain, BAND_ELEMENTS // 8 // math.prod(faster), 2)
    is_held = bool(x.streamed) and grain == x.shape[axis]  # One batch has all the slices.
    if (least == 2 or is_held) and (jumps := _find_jumps(indices)) is not None:
        # Each slice is worth a read of its own, as the months of a climatology are.
        cover, step = Cover.of(indices, step, jumps + 1), count if is_held else step
    elif is_sorted(indices):
        cover = Cover.of(indices, step, _find_widest_gaps(indices, least) + 1)
        # The selection's chunks do not line up with the operand's, so a read should take several.
        step = max(step, ceil_div(4 * grain * count, span) if grain > 1 else 1)
        window = min(count, max(step, BAND_ELEMENTS // others))
        if cover.measure_reach(window) > _WIDEST_SPREAD * window:
            return None
    else:
        # Every read takes the whole span, in a box that must not be too thin to read quickly.
        across = max(min(others, 2**10), math.prod(map(min, x.grain, x.shape)) // grain)
        if span > _WIDEST_SPREAD * count or 16 * span * across * x.dtype.itemsize > planner.memory:
            return None
        step, cover = span, Cover.of(indices, count, np.empty(0, int))
    is_inner = axis != (x.ndim - 1 if x.is_column_major else 0)
    if is_inner and 4 * span > 3 * x.shape[axis] and not len(cover.runs):
        # Whole rows are read straight into place, and parts of rows only through a copy.
        cover = cover.widen(x.shape[axis])
    return TakeView(x, supply(planner, indices), axis, cover, step)


def _find_jumps(indices: np.ndarray) -> np.ndarray | None:
    """Return the positions after which the indices fall or skip, or None if they are many."""
    jumps = np.empty(0, int)
    for start, gaps in list_gaps(indices):
        jumps = np.append(jumps, start + np.flatnonzero((gaps < 0) | (gaps > 1)))
        if len(jumps) >= _MOST_JUMPS:
            return None
    return jumps


def _find_widest_gaps(indices: np.ndarray, least: int) -> np.ndarray:
    """Return the positions after which sorted indices skip the most, and at least `least`."""
    widest = np.empty(0, int)
    for start, gaps in list_gaps(indices):
        wide = np.append(widest, start + np.flatnonzero(gaps >= least))
        order = np.argsort(indices[wide] - indices[wide + 1], kind="stable")
        widest = np.sort(wide[order[: _MOST_RUNS - 1]])
    return widest


def view_sparse(planner: Planner, x: Node, indices: np.ndarray, axis: int) -> Node | None:
    """Return a view whose tiles each come from one tile of `x`, or None if there is none."""
    assert x.pattern is not None
    planner.check_room("take", 32 * len(indices))
    count, grid, is_ordered = len(indices), x.pattern.grid, is_sorted(indices)
    tiles = grid.edges(axis).searchsorted(indices, "right") - 1
    starts = np.flatnonzero(np.diff(tiles, prepend=-1))
    repeats = np.unique_counts(indices).counts.max()
    if (len(starts) > 1 and not is_ordered) or repeats > _MOST_REPEATS:
        return None
    if not axis and np.diff(starts, append=count).max() > MAX_SPARSE_EDGE:
        return None
    shape = replace_at(x.shape, axis, count)
    counts = x.pattern.counts[replace_at((slice(None),) * 2, axis, tiles[starts])] * repeats
    pattern = Pattern.of(Grid(shape, replace_at(grid.starts, axis, tuple(starts.tolist()))), counts)
    step = ceil_div(count, _MOST_SEGMENTS) if is_ordered else count
    cover = Cover.of(indices, step, starts[1:])
    step = max(step, pattern.grid.tile[axis] if x.grain[axis] > 1 else 1)
    return TakeView(x, supply(planner, indices), axis, cover, step, pattern)
