"""Boxes of elements, and the grids that cut a tensor into tiles."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Coord = tuple[int, ...]
Region = tuple[range, ...]


def whole(shape: Sequence[int]) -> Region:
    """Return the region that covers all of `shape`."""
    return tuple(map(range, shape))


def extent(region: Region) -> Shape:
    """Return the shape of `region`."""
    return tuple(map(len, region))


def volume(region: Region) -> int:
    """Return the number of elements in `region`."""
    return math.prod(map(len, region))


def meet(a: range, b: range) -> range:
    """Return the part that two spans share, which may be empty."""
    return range(max(a.start, b.start), min(a.stop, b.stop))


def shift(span: range, by: int) -> range:
    """Return `span` moved along its axis."""
    return range(span.start + by, span.stop + by)


def overlap(a: Region, b: Region) -> Region:
    """Return the part that two regions share, which may be empty."""
    return tuple(map(meet, a, b))


def index(region: Region, within: Region | None = None) -> tuple[Any, ...]:
    """The NumPy index that views `region` in an array holding `within`, at rank 0 too."""
    if within is None:
        return (*[slice(span.start, span.stop) for span in region], ...)
    pairs = zip(region, within, strict=True)
    return (*[slice(s.start - w.start, s.stop - w.start) for s, w in pairs], ...)


def ceil_div(a: int, b: int) -> int:
    """Divide, rounding up."""
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    """Round `size` up to a multiple."""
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


def count_pieces(span: range, step: int) -> int:
    """Return `len(split(span, step))` without making the list."""
    return ceil_div(span.stop, step) - span.start // step if span else 0


def pick_piece(span: range, step: int, position: int) -> range:
    """Return `split(span, step)[position]` without making the list."""
    start = (span.start // step + position) * step
    return meet(span, range(start, start + step))


def boxes(region: Region, box: Shape) -> Iterator[Region]:
    """Cut `region` at the multiples of `box`, in C order."""
    return itertools.product(*map(split, region, box)) if all(region) else iter(())


def sample_positions(counts: Shape, most: int) -> list[Coord]:
    """Return all positions in an array of shape `counts`, or `most` that are spread over it."""
    if math.prod(counts) <= most:
        return list(itertools.product(*map(range, counts))) if all(counts) else []
    # Irrational strides cannot fall into step with a pattern that repeats along an axis.
    strides = [2 ** ((axis + 1) / (len(counts) + 1)) for axis in range(len(counts))]
    return [
        tuple(int((0.5 + i * stride) % 1 * n) for stride, n in zip(strides, counts, strict=True))
        for i in range(most)
    ]


def sample_boxes(region: Region, box: Shape, most: int) -> tuple[list[Region], int]:
    """Return up to `most` of `boxes(region, box)`, and how many there are in all."""
    counts = tuple(map(count_pieces, region, box))
    sample = [tuple(map(pick_piece, region, box, at)) for at in sample_positions(counts, most)]
    return sample, math.prod(counts)


def align(size: int, chunk: int) -> int:
    """Round `size` down to a multiple or a divisor of `chunk`, unless that would halve it."""
    if size >= chunk:
        return size - size % chunk
    fewest = ceil_div(chunk, size)
    parts = range(fewest, min(2 * fewest, fewest + 64))
    return next((chunk // count for count in parts if chunk % count == 0), size)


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
        """The number of tiles along each axis."""
        return tuple(map(len, self.starts))

    @cached_property
    def tile(self) -> Shape:
        """The largest tile's shape."""
        return tuple(
            max(1, min(starts.step, self.shape[axis]))
            if isinstance(starts, range)
            else int(np.diff(self.edges(axis)).max(initial=1))
            for axis, starts in enumerate(self.starts)
        )

    def edges(self, axis: int) -> np.ndarray:
        """Return where each tile starts along `axis`, and where the last one ends."""
        return np.append(np.asarray(self.starts[axis], np.int64), self.shape[axis])

    def span(self, axis: int, position: int) -> range:
        """Return the elements that the tiles at `position` cover along `axis`."""
        starts = self.starts[axis]
        stop = starts[position + 1] if position + 1 < len(starts) else self.shape[axis]
        return range(starts[position], stop)

    def region(self, coord: Coord) -> Region:
        """Return the elements that one tile covers."""
        return tuple(map(self.span, range(len(coord)), coord))

    def coords(self) -> Iterator[Coord]:
        """Iterate over all tiles in C order."""
        return itertools.product(*self.touching(whole(self.shape)))

    def touching(self, region: Region) -> Region:
        """The positions, axis by axis, of the tiles that overlap `region`."""
        if not all(region):  # Callers list the positions, and the other axes may be very long.
            return (range(0),) * len(region)
        return tuple(map(_find_touched, self.starts, region))

    def select(self, axes: Sequence[int]) -> Grid:
        """Return the grid of the given axes alone."""
        return Grid(tuple(self.shape[a] for a in axes), tuple(self.starts[a] for a in axes))


def _find_touched(starts: Sequence[int], span: range) -> range:
    if type(starts) is range and span.stop <= starts.stop:  # Dividing is quicker than searching.
        return range(span.start // starts.step, (span.stop - 1) // starts.step + 1)
    return range(bisect_right(starts, span.start) - 1, bisect_right(starts, span.stop - 1))
