"""A tensor that is written once, a tile at a time, wherever the tiles are kept."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from outcore.base import buffers
from outcore.base.errors import IntegrityError
from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Grid, Region, Shape, extent, whole
from outcore.storage.source import Block, Source


@dataclass(frozen=True, eq=False)
class Layout:
    """How a tensor is cut into tiles, and which of them exist."""

    grid: Grid
    dtype: np.dtype
    sparse: bool = False
    pattern: Pattern | None = None  # on this grid's last two axes; required if sparse
    slab: Shape | None = None  # of a dense tile; by default bands of whole rows

    def tiles(self, region: Region | None = None) -> Iterator[Coord]:
        """The tiles that overlap `region` and are not known to be zero."""
        region = whole(self.grid.shape) if region is None else region
        positions = self.grid.touching(region)
        if self.pattern is None:
            return itertools.product(*positions)
        occupied = self.pattern.occupied(region)
        return (batch + tile for batch in itertools.product(*positions[:-2]) for tile in occupied)


class Tiles(Source):
    """The defaults suit tiles in memory, which cost no I/O and do not outlive their run."""

    label = "memory"

    def __init__(self, layout: Layout) -> None:
        self.layout, self.shape, self.dtype = layout, layout.grid.shape, layout.dtype
        self.pattern, self.sparse = layout.pattern, layout.sparse

    def fingerprint(self) -> str:
        raise AssertionError("only a finished store is an input")

    def prepare(self) -> None:
        """Get ready to take tiles, also after `retire`."""

    def buffer(self, coord: Coord) -> np.ndarray | None:
        """Where to compute a dense tile."""
        return (
            None
            if self.sparse
            else buffers.empty(extent(self.layout.grid.region(coord)), self.dtype)
        )

    @abstractmethod
    def write(self, coord: Coord, block: Block) -> None: ...

    def tile_bytes(self, coord: Coord) -> int:
        """The bytes that writing a tile puts on the disk; at most, if sparse."""
        return 0

    def has(self, coord: Coord) -> bool:
        return False

    def committed(self) -> set[Coord]:
        return set()

    def check(self, coord: Coord) -> None:
        """Read a whole committed tile, and raise IntegrityError if it is damaged."""

    def is_sound(self, coord: Coord) -> bool:
        try:
            self.check(coord)
        except IntegrityError:
            return False
        return True

    def discard(self, coord: Coord) -> None:
        """Forget a committed tile."""

    def retire(self) -> None:
        """Free the tiles, which nothing will read again."""

    def is_retired(self) -> bool:
        return False
