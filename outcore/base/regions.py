"""Boxes of elements, and the grids that cut a tensor into tiles."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Coord = tuple[int, ...]
Region = tuple[range, ...]


def whole(shape: Sequence[int]) -> Region:
    return tuple(map(range, shape))


def extent(region: Region) -> Shape:
    return tuple(map(len, region))


def volume(region: Region) -> int:
    return math.prod(map(len, region))


def meet(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def shift(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def overlap(a: Region, b: Region) -> Region:
    return tuple(map(meet, a, b))


def index(region: Region, within: Region | None = None) -> tuple[Any, ...]:
    """The NumPy index that views `region` in an array holding `within`, at rank 0 too."""
    if within is None:
        return (*(slice(span.start, span.stop) for span in region), ...)
    pairs = zip(region, within, strict=True)
    return (*(slice(s.start - w.start, s.stop - w.start) for s, w in pairs), ...)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def split(span: range, step: int) -> list[range]:
    """Cut `span` at the multiples of `step`."""
    if not span:
        return []
    first = span.start - span.start % step
    return [
        range(max(start, span.start), min(start + step, span.stop))
        for start in range(first, span.stop, step)
    ]


def boxes(region: Region, box: Shape) -> Iterator[Region]:
    """Cut `region` at the multiples of `box`, in C order."""
    return itertools.product(*map(split, region, box))


def band(shape: Shape, elements: int, grain: Shape | None = None) -> Shape:
    """The box of whole grains, about `elements` in size, that is most contiguous in C order."""
    box = [max(1, min(g, n)) for g, n in zip(grain or (1,) * len(shape), shape, strict=True)]
    for axis in reversed(range(len(shape))):
        grains = max(1, elements // math.prod(box))
        box[axis] = max(1, min(shape[axis], box[axis] * grains))
    return tuple(box)


@dataclass(frozen=True)
class Grid:
    """A tiling: where each tile starts, axis by axis. A regular axis is a `range`."""

    shape: Shape
    starts: tuple[Sequence[int], ...]

    @classmethod
    def regular(cls, shape: Shape, tile: Sequence[int]) -> Grid:
        return cls(shape, tuple(range(0, n, max(1, t)) for n, t in zip(shape, tile, strict=True)))

    @property
    def counts(self) -> Shape:
        return tuple(map(len, self.starts))

    @property
    def tile(self) -> Shape:
        """The largest tile's shape."""
        return tuple(
            max(1, min(starts.step, self.shape[axis]))
            if isinstance(starts, range)
            else int(np.diff(self.edges(axis)).max(initial=1))
            for axis, starts in enumerate(self.starts)
        )

    def edges(self, axis: int) -> np.ndarray:
        return np.append(np.asarray(self.starts[axis], np.int64), self.shape[axis])

    def span(self, axis: int, position: int) -> range:
        starts = self.starts[axis]
        stop = starts[position + 1] if position + 1 < len(starts) else self.shape[axis]
        return range(starts[position], stop)

    def region(self, coord: Coord) -> Region:
        return tuple(self.span(axis, position) for axis, position in enumerate(coord))

    def coords(self) -> Iterator[Coord]:
        return itertools.product(*map(range, self.counts))

    def touching(self, region: Region) -> Region:
        """The positions, axis by axis, of the tiles that overlap `region`."""
        return tuple(
            range(bisect_right(starts, span.start) - 1, bisect_right(starts, span.stop - 1))
            if span
            else range(0)
            for starts, span in zip(self.starts, region, strict=True)
        )

    def select(self, axes: Sequence[int]) -> Grid:
        return Grid(tuple(self.shape[a] for a in axes), tuple(self.starts[a] for a in axes))
