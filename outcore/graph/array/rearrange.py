"""Joining tensors, and changing their shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.dtypes import promote
from outcore.base.errors import InvalidArgumentError
from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Grid, Region, Shape, band, meet, shift, volume, whole
from outcore.graph.array.elementwise import cast
from outcore.graph.array.views import (
    WORST_PART_LEVELS,
    Needs,
    Slice,
    dense,
    normal_axes,
    unit_axes,
    worst_part,
)
from outcore.graph.core import cost
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Fused, Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader, footprint
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_MOST_FLATTENED = 1024  # joining a tensor to itself doubles the parts each time


@node
class Concatenate(Fused):
    operands: tuple[Node, ...]
    axis: int
    name = "concatenate"
    levels = WORST_PART_LEVELS
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        first = self.operands[0]
        stops = list(itertools.accumulate(each.shape[self.axis] for each in self.operands))
        self._spans = list(itertools.starmap(range, itertools.pairwise([0, *stops])))
        self.shape, self.dtype = self._along(first.shape, stops[-1]), first.dtype
        self.sparse = all(each.sparse for each in self.operands)
        patterns = [each.pattern for each in self.operands if each.pattern is not None]
        if self.sparse and len(patterns) == len(self.operands):
            self.pattern = self._joined(patterns)

    def _along(self, items: Sequence[Any], item: Any) -> tuple[Any, ...]:
        return (*items[: self.axis], item, *items[self.axis + 1 :])

    def _joined(self, patterns: list[Pattern]) -> Pattern:
        across = (tuple(sorted({s for p in patterns for s in p.grid.starts[1 - self.axis]})),) * 2
        grids = [
            Grid(p.grid.shape, self._along(across, p.grid.starts[self.axis])) for p in patterns
        ]
        counts = [p.regrid(grid).counts for p, grid in zip(patterns, grids, strict=True)]
        pairs = zip(self._spans, grids, strict=True)
        along = tuple(span.start + s for span, grid in pairs for s in grid.starts[self.axis])
        stack = sp.hstack if self.axis else sp.vstack
        return Pattern.of(Grid(self.shape, self._along(across, along)), stack(counts))

    @cached_property
    def grain(self) -> Shape:
        return tuple(map(max, zip(*(each.grain for each in self.operands), strict=True)))

    def needs(self, region: Region) -> Needs:
        return [
            (each, self._along(region, shift(part, -span.start)))
            for each, span in zip(self.operands, self._spans, strict=True)
            if (part := meet(span, region[self.axis]))
        ]

    def working_bytes(self, region: Region) -> int:
        return self.block_bytes(region) + worst_part(self, region, self.operands)

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        if len(blocks) == 1:
            return blocks[0]
        if self.sparse:
            return (sp.hstack if self.axis else sp.vstack)(blocks, format="csr")
        return np.concatenate(blocks, self.axis, out=out)

    def lower(self, planner: Planner) -> Node:
        parts: list[Node] = []
        for each in self.operands:  # appending in a loop nests joins, which would be cut and stored
            nested = isinstance(each, Concatenate) and each.axis == self.axis
            parts += each.inputs if nested else [each]
        return concatenate(parts if len(parts) <= _MOST_FLATTENED else self.operands, self.axis)

    def gradient(self, upstream: Node, position: int) -> Node:
        return Slice(upstream, self._along(whole(self.shape), self._spans[position]))


def concatenate(operands: Sequence[Node], axis: int) -> Node:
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
    operand: Node
    shape: Shape
    name = "reshape"

    def __post_init__(self) -> None:
        self.dtype = self.operand.dtype

    def lower(self, planner: Planner) -> Node:
        elements = planner.streaming_elements(self.size, self.dtype.itemsize)
        if planner.max_tile:
            elements = min(elements, planner.max_tile**2)
        sizes = (elements >> halvings for halvings in range(elements.bit_length()))
        grids = (Grid.regular(self.shape, band(self.shape, size)) for size in sizes)
        return planner.first_fitting(ReshapeTiles(self.operand, grid) for grid in grids)

    def gradient(self, upstream: Node, position: int) -> Node:
        return reshape(upstream, self.operand.shape)


@node
class ReshapeTiles(Stage):
    """Each tile is one run of elements in C order, which a few boxes of the operand make up."""

    operand: Node
    grid: Grid
    name = "reshape"

    def __post_init__(self) -> None:
        self.set_layout(Layout(self.grid, self.operand.dtype))

    def _boxes(self, coord: Coord) -> Iterator[Region]:
        region = self.grid.region(coord)
        first = sum(s.start * math.prod(self.shape[axis + 1 :]) for axis, s in enumerate(region))
        return _boxes_of_run(self.operand.shape, first, first + volume(region))

    def work(self, coord: Coord) -> Work:
        return Work(0, [Read(self.operand, box) for box in self._boxes(coord)])

    def working_bytes(self) -> int:
        largest = whole(band(self.operand.shape, math.prod(self.grid.tile)))
        return 2 * self.tile_bytes + footprint(self.operand, largest)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        runs = [reader.read(self.operand, box).reshape(-1) for box in self._boxes(coord)]
        out[...] = np.concatenate(runs).reshape(out.shape)
        return out


def _boxes_of_run(shape: Shape, start: int, stop: int) -> Iterator[Region]:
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
            yield from ((range(at, at + 1), *box) for box in _boxes_of_run(shape[1:], offset, end))
            start += end - offset


def reshape(x: Node, wanted: Shape) -> Node:
    known = math.prod(size for size in wanted if size != -1)
    shape = tuple(x.size // known if size == -1 and known else size for size in wanted)
    if wanted.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise InvalidArgumentError(f"reshape: shape {x.shape} cannot become {wanted}")
    if [size for size in shape if size != 1] == [size for size in x.shape if size != 1]:
        return unit_axes(x, shape)
    if x.sparse:
        raise InvalidArgumentError("reshape: the tensor is sparse; call .todense() on it first")
    return Reshape(x, shape)
