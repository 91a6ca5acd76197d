"""Joining tensors, and changing their shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base import buffers
from outcore.base.dtypes import promote
from outcore.base.errors import InvalidArgumentError
from outcore.base.pattern import Pattern
from outcore.base.regions import (
    Grid,
    Region,
    Shape,
    band,
    ceil_div,
    extent,
    index,
    meet,
    shift,
    volume,
    whole,
)
from outcore.graph.array.elementwise import cast
from outcore.graph.array.indexing import Slice
from outcore.graph.array.views import (
    WORST_PART_LEVELS,
    Needs,
    dense,
    normal_axes,
    unit_axes,
)
from outcore.graph.core import cost
from outcore.graph.core.footprint import Selective
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import materialize
from outcore.graph.core.node import Fused, Node, node
from outcore.storage.source import Block

# Joining a tensor to itself doubles its parts each time, so flattening has to stop somewhere.
_MOST_FLATTENED = 1024
_MOST_INTERLEAVED = 64


@node
class Concatenate(Selective):
    """`operands` joined along `axis`."""

    operands: tuple[Node, ...]
    axis: int
    name = "concatenate"
    levels = WORST_PART_LEVELS
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        first = self.operands[0]
        self._spans = _lay_end_to_end(each.shape[self.axis] for each in self.operands)
        self.shape, self.dtype = self._put_on_axis(first.shape, self._spans[-1].stop), first.dtype
        self.sparse = all(each.sparse for each in self.operands)
        patterns = [each.pattern for each in self.operands if each.pattern is not None]
        if self.sparse and len(patterns) == len(self.operands):
            self.pattern = self._join_patterns(patterns)

    def _put_on_axis(self, items: Sequence[Any], item: Any) -> tuple[Any, ...]:
        return (*items[: self.axis], item, *items[self.axis + 1 :])

    def _join_patterns(self, patterns: list[Pattern]) -> Pattern:
        across = (tuple(sorted({s for p in patterns for s in p.grid.starts[1 - self.axis]})),) * 2
        grids = [
            Grid(p.grid.shape, self._put_on_axis(across, p.grid.starts[self.axis]))
            for p in patterns
        ]
        counts = [p.regrid(grid).counts for p, grid in zip(patterns, grids, strict=True)]
        pairs = zip(self._spans, grids, strict=True)
        along = tuple(span.start + s for span, grid in pairs for s in grid.starts[self.axis])
        stack = sp.hstack if self.axis else sp.vstack
        return Pattern.of(Grid(self.shape, self._put_on_axis(across, along)), stack(counts))

    @cached_property
    def grain(self) -> Shape:
        return tuple(map(max, zip(*(each.grain for each in self.operands), strict=True)))

    def needs(self, region: Region) -> Needs:
        return [
            (each, self._put_on_axis(region, shift(part, -span.start)))
            for each, span in zip(self.operands, self._spans, strict=True)
            if (part := meet(span, region[self.axis]))
        ]

    def working_bytes(self, region: Region) -> int:
        return 2 * self.block_bytes(region)

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if len(blocks) == 1:
            return blocks[0]
        if self.sparse:
            return (sp.hstack if self.axis else sp.vstack)(blocks, format="csr")
        return np.concatenate(blocks, self.axis, out=out)

    def lower(self, planner: Planner) -> Node:
        parts: list[Node] = []
        # Appending in a loop nests the joins. Left nested, the chain would be cut and stored.
        for each in self.operands:
            nested = isinstance(each, Concatenate) and each.axis == self.axis
            parts += each.inputs if nested else [each]
        return concatenate(parts if len(parts) <= _MOST_FLATTENED else self.operands, self.axis)

    def gradient(self, upstream: Node, position: int) -> Node:
        return Slice(upstream, self._put_on_axis(whole(self.shape), self._spans[position]))


def concatenate(operands: Sequence[Node], axis: int) -> Node:
    """Join tensors along `axis`. The result is sparse if all of them are."""
    if not operands:
        raise InvalidArgumentError("concatenate: expected at least one tensor")
    (axis,) = normal_axes("concatenate", axis, operands[0].ndim)
    if len({(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in operands}) > 1:
        shapes = ", ".join(str(each.shape) for each in operands)
        raise InvalidArgumentError(f"concatenate: shapes {shapes} may differ only in axis {axis}")
    if not all(each.sparse for each in operands):
        operands = [dense(each) for each in operands]
    dtype = promote(*(each.dtype for each in operands))
    return Concatenate(tuple(cast(each, dtype) for each in operands), axis)


@node
class Reshape(Node):
    """The elements of `operand`, in C order, in another shape."""

    operand: Node
    shape: Shape
    is_stored: bool = True
    name = "reshape"

    def __post_init__(self) -> None:
        self.dtype = self.operand.dtype

    def lower(self, planner: Planner) -> Node:
        if not self.size:
            return Full(self.shape, self.dtype, 0)
        largest_grain = min(2**24, planner.memory // (16 * self.dtype.itemsize))
        x, kept = self.operand, self.ndim - 1
        if x.ndim > self.ndim and x.shape[:kept] == self.shape[:kept]:
            count = math.prod(x.shape[self.ndim :])
            if count <= _MOST_INTERLEAVED and count * math.prod(x.grain) <= largest_grain:
                return Interleave(x, self.shape)
        view = ReshapeView(x, self.shape, largest_grain)
        return materialize(planner, view) if self.is_stored else view

    def gradient(self, upstream: Node, position: int) -> Node:
        return reshape(upstream, self.operand.shape)


@node
class Interleave(Fused):
    """`operand` with its short last axes merged into the one before, as when bytes are unpacked.

    Any region lies in one box of the operand that is hardly larger, so this is never stored.
    """

    operand: Node
    shape: Shape
    name = "reshape"
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        self.dtype, self._short = self.operand.dtype, self.operand.shape[self.ndim :]
        self._count = math.prod(self._short)

    @property
    def grain(self) -> Shape:
        *kept, last = self.operand.grain[: self.ndim]
        return (*kept, last * self._count)

    def needs(self, region: Region) -> Needs:
        groups = range(region[-1].start // self._count, ceil_div(region[-1].stop, self._count))
        return [(self.operand, (*region[:-1], groups, *whole(self._short)))]

    def working_bytes(self, region: Region) -> int:
        # A region that starts within a group also takes the rest of the groups at both its ends.
        return self.block_bytes((*region[:-1], range(len(region[-1]) + 4 * self._count)))

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        first = region[-1].start % self._count
        return blocks[0].reshape(*extent(region[:-1]), -1)[..., first : first + len(region[-1])]


@node
class ReshapeView(Fused):
    """A reshape that is evaluated where it is read.

    The axes fall into groups that have the same number of elements before and after, such as
    (14400,) and (1200, 12). In each group, a region is a few runs of elements in C order, and each
    run is a few boxes of the operand.
    """

    operand: Node
    shape: Shape
    largest_grain: int  # The grain grows up to this size to line up with the operand's.
    name = "reshape"
    levels = WORST_PART_LEVELS

    def __post_init__(self) -> None:
        x, self.dtype = self.operand, self.operand.dtype
        self._groups = group_axes(x.shape, self.shape)
        self._merges = any(math.prod(x.shape[old]) > max(x.shape[old]) for old, _ in self._groups)
        self.cost = cost.SIMPLE if self._merges else 0

    @cached_property
    def grain(self) -> Shape:
        x = self.operand
        lengths = [_measure_run(x.shape[old], x.grain[old]) for old, _ in self._groups]
        for at, (_, new) in enumerate(self._groups):
            least, row = lengths[at], math.prod(self.shape[new][1:])
            room = self.largest_grain // (math.prod(lengths) // least)
            # Whole rows are read as one run. If they also end where the operand's grains do, none
            # of those is fetched twice.
            aligned = min(math.lcm(least, row), math.prod(self.shape[new]))
            lengths[at] = aligned if aligned <= room else max(least, room - room % row)
        pairs = zip(self._groups, lengths, strict=True)
        return tuple(size for (_, new), length in pairs for size in band(self.shape[new], length))

    def _list_boxes(self, region: Region) -> list[list[Region]]:
        """List, for each group of axes, the operand's boxes that make up `region`, in order."""
        return [
            [
                box
                for run in _list_runs(self.shape[new], region[new])
                for box in _cut_run(self.operand.shape[old], run.start, run.stop)
            ]
            for old, new in self._groups
        ]

    def needs(self, region: Region) -> Needs:
        return [(self.operand, sum(b, ())) for b in itertools.product(*self._list_boxes(region))]

    def working_bytes(self, region: Region) -> int:
        # NumPy splits axes without a copy, so then only joining several runs takes memory.
        copies = 2 if self._merges else int(len(self.needs(region)) > 1)
        return copies * self.block_bytes(region)

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if len(blocks) == 1:
            return blocks[0].reshape(extent(region))
        spans = [_lay_end_to_end(map(volume, group)) for group in self._list_boxes(region)]
        result = buffers.empty(tuple(group[-1].stop for group in spans), self.dtype)
        for place, block in zip(itertools.product(*spans), blocks, strict=True):
            result[index(place)] = block.reshape(extent(place))
        return result.reshape(extent(region))


def _lay_end_to_end(sizes: Iterable[int]) -> list[range]:
    edges = itertools.accumulate(sizes, initial=0)
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def group_axes(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Pair up the shortest runs of axes that have as many elements in both shapes."""
    before, after = (
        {math.prod(shape[:stop]): stop for stop in range(1, len(shape) + 1)} for shape in (old, new)
    )
    cuts = [(0, 0), *((before[size], after[size]) for size in before if size in after)]
    return [(slice(a, b), slice(c, d)) for (a, c), (b, d) in itertools.pairwise(cuts)]


def _measure_run(shape: Shape, grain: Shape) -> int:
    """Return the length of the shortest run in C order that holds whole grains."""
    for axis, size in enumerate(map(min, shape, grain)):
        if size > 1:
            return size * math.prod(shape[axis + 1 :])
    return 1


def _list_runs(shape: Shape, region: Region) -> list[range]:
    """List the runs of positions in C order that make up `region`."""
    row = math.prod(shape[1:])
    if extent(region[1:]) == shape[1:]:
        return [range(region[0].start * row, region[0].stop * row)]
    within_row = _list_runs(shape[1:], region[1:])
    return [shift(run, at * row) for at in region[0] for run in within_row]


def _cut_run(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """Cut a run of positions in C order into boxes."""
    if len(shape) == 1:
        yield (range(start, stop),)
        return
    row = math.prod(shape[1:])
    while start < stop:
        at, offset = divmod(start, row)
        if rows := 0 if offset else (stop - start) // row:
            yield (range(at, at + rows), *whole(shape[1:]))
            start += rows * row
        else:
            end = min(row, offset + stop - start)
            yield from ((range(at, at + 1), *box) for box in _cut_run(shape[1:], offset, end))
            start += end - offset


def reshape(x: Node, wanted: Shape) -> Node:
    """Reshape `x` in C order. One size may be -1, as in NumPy."""
    known = math.prod(size for size in wanted if size != -1)
    shape = tuple(x.size // known if size == -1 and known else size for size in wanted)
    if wanted.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise InvalidArgumentError(f"reshape: shape {x.shape} cannot become {wanted}")
    if [size for size in shape if size != 1] == [size for size in x.shape if size != 1]:
        return unit_axes(x, shape)
    if x.sparse:
        raise InvalidArgumentError("reshape: the tensor is sparse; call .todense() on it first")
    return Reshape(x, shape)
